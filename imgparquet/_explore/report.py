"""The report: one HTML file, which needs no network and runs no script."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import islice, zip_longest
from math import ceil
from typing import Any

import numpy as np

from imgparquet._explore.charts import histogram_plot, scatter_plot
from imgparquet._explore.columns import class_name, present, values_at
from imgparquet._explore.pages import render
from imgparquet._explore.thumbnails import Thumbnail, legend_of, sample_rows, thumbnails
from imgparquet._explore.wording import FINDING_TITLES, members
from imgparquet._read.dataset import Dataset
from imgparquet._schema.roles import class_names, image_fields, label_field
from imgparquet._schema.unischema import UnischemaField

# These keep the file small enough to send. The page says wherever it leaves something out.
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


def report_html(ds: Dataset, statistics: dict[str, Any], *, filters: Iterable[str], seed: int) -> str:
    """Lay out what `describe` returned for this dataset, with pictures from it."""
    label = label_field(ds.schema)
    classes = statistics["columns"][label.name].get("classes", {}) if label else {}
    samples = _samples(ds, list(classes)[:_CLASSES_PICTURED], seed)
    rejected = ds.rejected()
    return render(
        "report.html",
        ds=ds,
        name=ds.url.rstrip("/").rpartition("/")[2],
        date=datetime.now(UTC).date().isoformat(),
        version=version("imgparquet"),
        filters=filters,
        stats=statistics,
        main_image=next((statistics["columns"][field.name] for field in image_fields(ds.schema)), None),
        classes=classes,
        samples=samples,
        regions=legend_of(tile for tiles in samples.values() for tile in tiles),
        findings=_findings(ds, statistics.get("findings", {})),
        clusters=_clusters(ds, statistics.get("clusters")),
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
    if not (label and classes):
        return {None: thumbnails(ds, sample_rows(ds, _UNLABELLED_SAMPLES, seed), _SIDE)}
    rows_of: dict[str, list[int]] = {name: [] for name in classes}
    unfilled, names = set(classes), class_names(label)
    for row, value in _labels_at_random(ds, label, seed):
        if (name := class_name(names, value)) in unfilled:
            rows_of[name].append(row)
            if len(rows_of[name]) == _SAMPLES_PER_CLASS:
                unfilled.remove(name)
                if not unfilled:
                    break
    return dict(zip(classes, _pictures(ds, list(rows_of.values())), strict=True))


def _labels_at_random(ds: Dataset, label: UnischemaField, seed: int) -> Iterator[tuple[int, Any]]:
    """Yield every (row, label), reading a block at a time: a rare class may be anywhere."""
    rng, blocks = np.random.default_rng(seed), ceil(len(ds) / _ROWS_SEARCHED)
    for block in rng.permutation(blocks):
        rows = rng.permutation(np.arange(block, len(ds), blocks)).tolist()
        for index, cell in present(values_at(ds, label, rows)):
            yield from ((rows[index], value) for value in set(np.ravel(cell).tolist()))


def _findings(ds: Dataset, findings: dict[str, Any]) -> list[dict[str, Any]]:
    shown = []
    for key, finding in findings.items():
        groups = finding["groups"]
        tiles = [
            thumbnails(ds, group["rows"][:1], _SIDE, column=group["column"], masks=False)[0]
            for group in groups[:_GROUPS_PICTURED]
        ]
        unlisted = finding["count"] - sum(len(group["rows"]) for group in groups)
        about = {"key": key, "title": FINDING_TITLES[key], "unlisted": unlisted}
        shown.append({**finding, **about, "groups": list(zip_longest(groups, tiles))})
    return shown


def _clusters(ds: Dataset, clusters: dict[str, Any] | None) -> dict[str, Any] | None:
    if clusters is None:
        return None
    typical = _pictures(ds, [group["rows"][:_TYPICAL_PER_CLUSTER] for group in clusters["groups"]])
    groups = [{**group, "tiles": tiles} for group, tiles in zip(clusters["groups"], typical, strict=True)]
    return {**clusters, "groups": groups, "points": scatter_plot(clusters["points"])}


def _pictures(ds: Dataset, groups: list[list[int]]) -> list[list[Thumbnail]]:
    tiles = iter(thumbnails(ds, [row for rows in groups for row in rows], _SIDE))
    return [list(islice(tiles, len(rows))) for rows in groups]
