"""HTML from the templates: a Dataset in a notebook, and the report, which needs no network and runs no script.

Charts are worked out here as percentages of their area, and the templates draw them as SVG.
"""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import islice, pairwise, zip_longest
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from imgparquet._explore.findings import FINDING_TITLES, members
from imgparquet._explore.mending import Mend
from imgparquet._explore.previews import present, sample_rows, short_name_of, values_at
from imgparquet._explore.thumbnails import Thumbnail, legend_of, needs_room, thumbnails
from imgparquet._read.dataset import Dataset, name_of
from imgparquet._schema.dtypes import dtype_name
from imgparquet._schema.roles import class_name, class_names, image_fields, label_field, object_labels_field
from imgparquet._schema.unischema import UnischemaField
from imgparquet._text import counted, figure, printable, share
from imgparquet.errors import ImgParquetError

_NOTEBOOK_ROWS = 8
_NOTEBOOK_SIDE = 192  # twice the size shown, for dense screens

# These keep the report small enough to send. The page says wherever it leaves something out.
_CLASSES_PICTURED = 40
_CLASSES_LISTED = 1000
_SAMPLES_PER_CLASS = 8
_UNLABELLED_SAMPLES = 32
_ROWS_SEARCHED = 50_000
_TYPICAL_PER_CLUSTER = 4
_GROUPS_PICTURED = 12
_COLUMNS_PLOTTED = 60
_COLUMNS_CORRELATED = 20
_REJECTIONS_LISTED = 1000
_SIDE = 144
# Pictures with words on or under them are twice as wide, and so half as many.
_ROOMY_SIDE = 384
_ROOMY_TEXT_SIZE = 21  # a page shows them at about half size
_ROOMY_CLASSES_PICTURED = 12
# Look-alikes must be seen side by side to be judged. Where they abound, more would only bury the other findings.
_VERSIONS_PICTURED = 3
_NEAR_GROUPS_LISTED = 100

# A background's bin can be a hundred times the others. One this far above the rest is cut off.
_TOWERING = 3
_LEAST_BINS_TO_CUT = 32


class Plot(NamedTuple):
    low: float
    high: float
    outlines: list[str]  # an SVG path per histogram
    is_cut: bool


def dataset_html(ds: Dataset) -> str:
    """Return the schema and the first few images. No other row is read."""
    side = _ROOMY_SIDE if needs_room(ds.schema) else _NOTEBOOK_SIDE
    try:
        rows = range(min(len(ds), _NOTEBOOK_ROWS))
        tiles, problem = thumbnails(ds, rows, side, text_size=_ROOMY_TEXT_SIZE), None
    except ImgParquetError as error:  # looking at a variable should not raise
        tiles, problem = [], str(error)
    return _render(
        "notebook.html", ds=ds, url=name_of(ds), rows=len(ds), tiles=tiles, side=side // 2, problem=problem
    )


def report_html(
    ds: Dataset,
    statistics: dict[str, Any],
    *,
    against: Dataset | None,
    mends: dict[str, Mend],
    filters: Iterable[str],
    seed: int,
) -> str:
    """Lay out what `describe` returned for this dataset, with pictures from it."""
    label = label_field(ds.schema)
    classes = statistics["columns"][label.name].get("classes", {}) if label else {}
    counts_objects = "objects" in statistics and label is not None and label == object_labels_field(ds.schema)
    if counts_objects:  # such sets have many unused numbers among their classes
        classes = dict(sorted(classes.items(), key=lambda item: -item[1]))
    is_roomy = needs_room(ds.schema)
    pictured = [name for name, count in classes.items() if count or not counts_objects]
    samples = _samples(ds, pictured[: _ROOMY_CLASSES_PICTURED if is_roomy else _CLASSES_PICTURED], seed)
    rejected = ds.rejected()
    return _render(
        "report.html",
        ds=ds,
        url=name_of(ds),
        name=short_name_of(ds),
        date=datetime.now(UTC).date().isoformat(),
        version=version("imgparquet"),
        filters=filters,
        stats=statistics,
        main_image=next((statistics["columns"][field.name] for field in image_fields(ds.schema)), None),
        label_name=label.name if label and classes else None,
        classes=classes,
        samples=samples,
        is_roomy=is_roomy,
        member="object" if counts_objects else "row",
        regions=legend_of(tile for tiles in samples.values() for tile in tiles),
        findings=_findings(ds, against, statistics.get("findings", {})),
        clusters=_clusters(ds, statistics.get("clusters")),
        mends=mends,
        rejected=rejected,
        limits={
            "classes": _CLASSES_LISTED,
            "plots": _COLUMNS_PLOTTED,
            "correlated": _COLUMNS_CORRELATED,
            "rejections": _REJECTIONS_LISTED,
        },
        histogram_plot=histogram_plot,
        members=members,
    )


def _samples(ds: Dataset, classes: list[str], seed: int) -> dict[str | None, list[Thumbnail]]:
    """Return random images of each class; or, under None, of the whole dataset."""
    if not image_fields(ds.schema) or not len(ds):
        return {}
    label = label_field(ds.schema)
    side, fewer = (_ROOMY_SIDE, 2) if needs_room(ds.schema) else (_SIDE, 1)
    if not (label and classes):
        return {None: _pictures(ds, [sample_rows(ds, _UNLABELLED_SAMPLES // fewer, seed)], side)[0]}
    rows_of: dict[str, list[int]] = {name: [] for name in classes}
    unfilled, names = set(classes), class_names(label)
    for row, value in _labels_at_random(ds, label, seed):
        if (name := class_name(names, value)) in unfilled:
            rows_of[name].append(row)
            if len(rows_of[name]) == _SAMPLES_PER_CLASS // fewer:
                unfilled.remove(name)
                if not unfilled:
                    break
    return dict(zip(classes, _pictures(ds, list(rows_of.values()), side), strict=True))


def _labels_at_random(ds: Dataset, label: UnischemaField, seed: int) -> Iterator[tuple[int, Any]]:
    """Yield every (row, label), reading a block at a time: a rare class may be anywhere."""
    rng, blocks = np.random.default_rng(seed), ceil(len(ds) / _ROWS_SEARCHED)
    for block in rng.permutation(blocks):
        rows = rng.permutation(np.arange(block, len(ds), blocks)).tolist()
        for index, cell in present(values_at(ds, label, rows)):
            yield from ((rows[index], value) for value in set(np.ravel(cell).tolist()))


def _findings(ds: Dataset, against: Dataset | None, findings: dict[str, Any]) -> list[dict[str, Any]]:
    shown = []
    for key, finding in findings.items():
        is_near = key.startswith("near_")
        groups = finding["groups"][: _NEAR_GROUPS_LISTED if is_near else None]
        tiles = [_versions(ds, against, group, is_near) for group in groups[:_GROUPS_PICTURED]]
        unlisted = finding["count"] - sum(len(group["rows"]) for group in groups)
        about = {"key": key, "title": FINDING_TITLES[key], "is_near": is_near, "unlisted": unlisted}
        shown.append({**finding, **about, "groups": list(zip_longest(groups, tiles))})
    return shown


def _versions(ds: Dataset, against: Dataset | None, group: dict[str, Any], is_near: bool) -> list[Thumbnail]:
    """Return a picture of a finding's group, or several where its images differ. The other dataset's is last."""
    theirs = group.get("other_rows", [])[:1] if is_near else []
    ours = group["rows"][: _VERSIONS_PICTURED - len(theirs) if is_near else 1]
    tiles = thumbnails(ds, ours, _SIDE, column=group["column"], masks=False, boxes=False)
    return tiles + (thumbnails(against, theirs, _SIDE, masks=False, boxes=False) if against else [])


def _clusters(ds: Dataset, clusters: dict[str, Any] | None) -> dict[str, Any] | None:
    if clusters is None:
        return None
    rows = [group["rows"][:_TYPICAL_PER_CLUSTER] for group in clusters["groups"]]
    typical = _pictures(ds, rows, _SIDE, boxes=False)  # too small for names
    groups = [{**group, "tiles": tiles} for group, tiles in zip(clusters["groups"], typical, strict=True)]
    return {**clusters, "groups": groups, "points": scatter_plot(clusters["points"])}


def _pictures(
    ds: Dataset, groups: list[list[int]], side: int, *, boxes: bool = True
) -> list[list[Thumbnail]]:
    wanted = [row for rows in groups for row in rows]
    tiles = iter(thumbnails(ds, wanted, side, boxes=boxes, text_size=_ROOMY_TEXT_SIZE))
    return [list(islice(tiles, len(rows))) for rows in groups]


def _render(template: str, **values: Any) -> str:
    """Every value is escaped, so names stay text."""
    environment = Environment(
        loader=PackageLoader("imgparquet._explore"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.filters.update(figure=figure, share=share, counted=counted, dtype_name=dtype_name)
    return environment.get_template(template).render(values)


def _shown(value: Any) -> Any:
    # A file name may hold bytes that are not UTF-8, or characters that turn the text around.
    is_plain_text = isinstance(value, str) and not isinstance(value, Markup)
    return printable(value) if is_plain_text and not value.isprintable() else value


def histogram_plot(histograms: Sequence[dict[str, list[Any]]]) -> Plot | None:
    """Lay histograms over one axis. Heights are densities, since their bins may differ in width."""
    filled = [histogram for histogram in histograms if histogram["counts"]]
    if not filled:
        return None
    low, high = min(h["edges"][0] for h in filled), max(h["edges"][-1] for h in filled)

    def place(histogram: dict[str, list[Any]]) -> tuple[list[float], np.ndarray]:
        edges = histogram["edges"] or [low]
        # Halved, since the range of two floats can be too large for one.
        xs = [
            (x - low) / (high - low) if isinstance(x, int) else (x / 2 - low / 2) / (high / 2 - low / 2 or 1)
            for x in edges
        ]
        if len(xs) == 2 and xs[0] == xs[1]:
            xs = [min(xs[0], 0.99), min(xs[0], 0.99) + 0.01]
        return xs, np.array(histogram["counts"]) / max(xs[-1] - xs[0], 1e-9) * (len(xs) - 1)

    placed = [place(histogram) for histogram in histograms]
    densities = np.concatenate([density[density > 0] for _, density in placed])
    top = densities.max()
    if len(densities) >= _LEAST_BINS_TO_CUT * len(filled):
        top = min(top, _TOWERING * np.quantile(densities, 0.98, method="lower"))
    outlines = [_outline(xs, np.minimum(density / top, 1)) for xs, density in placed]
    is_whole = isinstance(high, int)  # the last edge is then past the last value
    return Plot(low, high - is_whole, outlines, bool(top < densities.max()))


def scatter_plot(points: Sequence[dict[str, Any]]) -> list[tuple[float, float, int]]:
    """Return each point's (x, y, cluster)."""
    xy = np.array([(point["x"], -point["y"]) for point in points])
    spread = np.ptp(xy, axis=0)
    placed = 50 + 94 * (xy - xy.min(axis=0) - spread / 2) / np.where(spread, spread, 1)
    return [(x, y, point["cluster"]) for (x, y), point in zip(placed.round(1).tolist(), points, strict=True)]


def _outline(xs: Sequence[float], heights: np.ndarray) -> str:
    # A bin that holds anything must be visible.
    tops = np.where(heights > 0, np.minimum(100 - 97 * heights, 98.5), 100)
    steps = (f"V{top:.1f}H{100 * right:.2f}" for top, (_, right) in zip(tops, pairwise(xs), strict=True))
    return f"M{100 * xs[0]:.2f} 100{''.join(steps)}V100"
