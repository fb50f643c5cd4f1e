"""What `describe` returns, laid out for a terminal."""

from math import ceil
from typing import TYPE_CHECKING, Any

from imgparquet._cli.console import print_table, say
from imgparquet._text import counted, figure, share

if TYPE_CHECKING:
    from imgparquet._explore.mending import Mend

_FIGURES = ("min", "max", "mean", "std")
_LINES_SHOWN = 20
_NEAR_GROUPS_SHOWN = 8
_NAMES_SHOWN = 4
_TEXT_SHOWN = 24
_BARS = " ▁▂▃▄▅▆▇█"
_BARS_SHOWN = 32


def print_statistics(statistics: dict[str, Any], mends: dict[str, "Mend"]) -> None:
    say(f"{counted(statistics['rows'], 'row')}\n")
    columns = statistics["columns"]
    lines = [line for name, column in columns.items() for line in _column_lines(name, column)]
    print_table(lines, ("column", "type", "count", "nulls", *_FIGURES, "histogram"))
    for name, column in columns.items():
        if column.get("non_finite"):
            say(f"\n{name!r} has {counted(column['non_finite'], 'NaN or infinite value')}, left out above.")
        if sizes := column.get("sizes"):
            counts = {f"{size['height']}×{size['width']}": size["count"] for size in sizes}
            _print_counts(f"Sizes of {name!r}", counts, column["count"], column["distinct_sizes"])
        if classes := column.get("classes"):
            _print_counts(f"Classes of {name!r}", classes, sum(classes.values()), len(classes))
    if objects := statistics.get("objects"):
        _print_objects(objects)
    if correlation := statistics.get("correlation"):
        _print_correlation(correlation["columns"], correlation["matrix"])
    if clusters := statistics.get("clusters"):
        say(f"\nClusters of {counted(len(clusters['points']), 'sampled row')}")
        print_table((_cluster_line(group) for group in clusters["groups"]), indent=2)
    if any(column["kind"] == "image" for column in columns.values()):
        say()
        for key, finding in statistics.get("findings", {}).items():
            _print_finding(key, finding)
            if mend := mends.get(key):
                say(f"  {mend.effect}, run this. {mend.remark}".rstrip() + f"\n    {mend.line}")


def _column_lines(name: str, column: dict[str, Any]) -> list[list[str]]:
    shape = tuple(column["shape"])
    about = [name, f"{column['dtype']} {shape or ''}", figure(column["count"]), figure(column["nulls"])]
    if column["kind"] != "image":
        return [about + _cells(column)]
    keys = [key for key in (*_FIGURES, "histogram") if key in column]
    channels = [
        dict(zip(keys, values, strict=True)) for values in zip(*(column[key] for key in keys), strict=True)
    ]
    if len(channels) == 1:
        return [about + _cells(channels[0])]
    return [
        about + _cells({}),
        *([f"  channel {n}", "", "", "", *_cells(each)] for n, each in enumerate(channels)),
    ]


def _cells(figures: dict[str, Any]) -> list[str]:
    texts = [figure(figures[key]) if key in figures else "" for key in _FIGURES]
    short = [text if len(text) <= _TEXT_SHOWN else f"{text[: _TEXT_SHOWN - 1]}…" for text in texts]
    return [*short, _bars(figures["histogram"]["counts"]) if "histogram" in figures else ""]


def _bars(counts: list[int]) -> str:
    step = ceil(len(counts) / _BARS_SHOWN) or 1
    sums = [sum(counts[start : start + step]) for start in range(0, len(counts), step)]
    return "".join(_BARS[ceil(total / max(sums) * (len(_BARS) - 1))] for total in sums)


def _print_counts(title: str, counts: dict[str, int], total: int, distinct: int) -> None:
    say(f"\n{title}")
    lines = [(name, figure(count), share(count, total)) for name, count in counts.items()]
    if len(lines) > _LINES_SHOWN:  # the extremes are what matters of a balance
        lines.sort(key=lambda line: -counts[line[0]])
        lines[_LINES_SHOWN // 2 : -_LINES_SHOWN // 2] = [(f"({distinct - _LINES_SHOWN:,} more)", "", "")]
    elif distinct > len(lines):
        lines.append((f"({distinct - len(lines):,} more)", "", ""))
    print_table(lines, indent=2)


def _print_objects(objects: dict[str, Any]) -> None:
    say(f"\n{counted(objects['count'], 'box')}; {counted(objects['images_without'], 'image')} without any")
    titles = {"per_image": "objects per image", "width": "box width", "height": "box height"}
    lines = [[title, *_cells(objects[key])] for key, title in titles.items()]
    print_table(lines, ("", *_FIGURES, "histogram"), indent=2)
    _print_counts("Sizes of boxes", objects["sizes"], objects["count"], len(objects["sizes"]))


def _print_correlation(names: list[str], matrix: list[list[float | None]]) -> None:
    pairs = [
        (r, names[j], names[i])
        for i, row in enumerate(matrix)
        for j, r in enumerate(row[:i])
        if r is not None
    ]
    if pairs:
        say("\nStrongest correlations")
        strongest = sorted(pairs, key=lambda pair: -abs(pair[0]))[:_LINES_SHOWN]
        print_table(((f"{r:+.3f}", first, second) for r, first, second in strongest), indent=2)


def _cluster_line(group: dict[str, Any]) -> tuple[str, str]:
    size, labels = len(group["rows"]), list(group["labels"].items())[:3]
    return counted(size, "row"), ", ".join(f"{name} {count / size:.0%}" for name, count in labels)


def _print_finding(key: str, finding: dict[str, Any]) -> None:
    from imgparquet._explore.findings import FINDING_TITLES, members

    def some(names: list[str], count: int) -> str:
        more = count - len(names[:_NAMES_SHOWN])
        return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more else "")

    nothing = "none" if finding.get("comparable", True) else "not comparable"
    say(f"{FINDING_TITLES[key]}: {figure(finding['count'] or nothing)}")
    groups = finding["groups"][: _NEAR_GROUPS_SHOWN if key.startswith("near_") else _LINES_SHOWN]
    for group in groups:
        theirs = (
            f"; there: {some(members(group, 'other_'), group['other_count'])}"
            if "other_rows" in group
            else ""
        )
        print_table([[some(members(group), group["count"]) + theirs]], indent=2)
    if rest := finding["count"] - sum(group["count"] for group in groups):
        say(f"  and {rest:,} more; --json lists up to --max-listed")
