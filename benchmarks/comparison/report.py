"""The tables and the chart of `peers.py`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import harness
from comparison.entry import Entry, Result
from matplotlib.figure import Figure

# How many times as fast as the fastest peer imgparquet aims to be.
TARGETS = {
    ("build", "digits"): 1.6,
    ("build", "photos"): 1.4,
    ("read", "digits"): None,
    ("read", "photos"): None,
}
COLORS = {"imgparquet": "tab:blue", "limit": "lightgray"}

Column = tuple[str, str, Callable[[Entry], str]]  # a heading, a workload's name, and what its cells show


@dataclass(frozen=True)
class Extras:
    """Figures that only imgparquet has."""

    compressed_sizes: dict[str, int]
    first_progress: harness.Samples | None


def _columns(heading: str, task: str, show: Callable[[Result], str]) -> list[Column]:
    def cell(entry: Entry) -> str:
        return show(entry.results[task]) if task in entry.results else ""

    return [(f"{heading} {workload}", workload, cell) for workload in ("digits", "photos")]


def _table(entries: list[Entry], corner: str, columns: list[Column]) -> str:
    by_title: dict[str, dict[str, Entry]] = {}
    for entry in entries:
        by_title.setdefault(entry.contender.title, {})[entry.workload.name] = entry
    rows = [[title, *(cell(own[name]) for _, name, cell in columns)] for title, own in by_title.items()]
    return harness.table([corner, *(column[0] for column in columns)], [row for row in rows if any(row[1:])])


def _measured(entries: list[Entry], task: str, workload: str) -> list[tuple[Entry, harness.Samples]]:
    """Return the entries that have this figure, slowest first."""
    having = [entry for entry in entries if entry.workload.name == workload and task in entry.results]
    return sorted(((entry, entry.results[task].rate) for entry in having), key=lambda pair: pair[1].median)


def _ratios(entries: list[Entry]) -> str:
    rows = []
    for task, workload in product(("build", "read", "cold read", "single rows"), ("digits", "photos")):
        measured = _measured(entries, task, workload)
        peers = [(entry, rate) for entry, rate in measured if entry.contender.is_peer]
        if not peers:
            continue
        fastest, peer_rate = peers[-1]
        ratios = {entry.contender.name: rate.median / peer_rate.median for entry, rate in measured}
        cells = [f"{ratios[name]:.2f}" if name in ratios else "" for name in ("imgparquet", "limit")]
        target = TARGETS.get((task, workload))
        outcome = ""
        if target and "imgparquet" in ratios:
            outcome = f"{target}: {harness.verdict(ratios['imgparquet'] >= target)}"
        rows.append([f"{task.capitalize()}, {workload}", fastest.contender.title, *cells, outcome])
    return harness.table(["Times the fastest peer", "That peer", "imgparquet", "Limit", "Target"], rows)


def _sizes(entries: list[Entry], extras: Extras) -> str:
    def size(entry: Entry) -> str:
        return "" if entry.failure else f"{harness.size_on_disk(entry.dataset) / 1e6:,.1f}"

    table = _table(
        entries, "Size on disk, MB", [(name.capitalize(), name, size) for name in ("digits", "photos")]
    )
    sizes = [f"{name} {size / 1e6:,.1f} MB" for name, size in extras.compressed_sizes.items()]
    return table + (f'\n\nimgparquet with `compression="zstd"`: {", ".join(sizes)}.' if sizes else "")


def markdown(entries: list[Entry], extras: Extras) -> str:
    def build_and_read(show: Callable[[Result], str]) -> list[Column]:
        return _columns("Build", "build", show) + _columns("Read", "read", show)

    def once(result: Result) -> str:
        return f"{result.rate.median:,.0f}"

    workloads = dict.fromkeys(f"{entry.workload.rows:,} {entry.workload.name}" for entry in entries)
    failures = [f"{e.contender.title} failed on {e.workload.name}: {e.failure}" for e in entries if e.failure]
    sections = [
        f"{harness.hardware()}. {' and '.join(workloads)}. Median (range) of the runs, from the page cache.",
        *(failures or ["Every contender gave the rows that Pillow gives."]),
        _table(entries, "Images per second", build_and_read(lambda result: f"{result.rate:,.0f}")),
        _ratios(entries),
        _table(
            entries,
            "Images per second, one run",
            _columns("Cold read,", "cold read", once) + _columns("Single rows,", "single rows", once),
        ),
        "A cold read starts with the files dropped from this machine's page cache.",
        _table(entries, "Peak memory, MB", build_and_read(lambda result: f"{result.peak_memory / 1e6:,.0f}")),
        "Memory is that of all of a tool's processes. It counts the pages of mapped files, which the kernel "
        "can take back.",
        _sizes(entries, extras),
        _table(
            entries,
            "Fastest setting (runs)",
            [
                ("Versions", "digits", lambda entry: entry.versions),
                *build_and_read(lambda result: f"{result.setting} ({len(result.rates)})"),
            ],
        ),
    ]
    if extras.first_progress:
        what = "Seconds from `imgparquet build` to its first progress, for 100 photos"
        sections.append(f"{what}: {extras.first_progress:.2f}.")
    return "\n\n".join(sections) + "\n"


def draw_chart(entries: list[Entry], path: Path) -> None:
    figure = Figure(figsize=(13, 7.5), layout="constrained")
    for axes, (task, workload) in zip(figure.subplots(2, 2).flat, TARGETS, strict=True):
        for entry, rate in _measured(entries, task, workload):
            name, fastest = entry.contender.name, max(rate.values)
            spread = [[rate.median - min(rate.values)], [fastest - rate.median]]
            axes.barh(entry.contender.title, rate.median, xerr=spread, color=COLORS.get(name, "tab:orange"))
            axes.text(fastest, entry.contender.title, f" {rate.median:,.0f}", va="center")
        axes.set_title(f"{task.capitalize()} {workload}", loc="left")
        axes.margins(x=0.2)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Images per second, median and range. {harness.hardware()}")
    versions = dict.fromkeys(entry.versions.split(",")[0] for entry in entries if entry.versions)
    figure.supxlabel(", ".join(versions), fontsize="small")
    figure.savefig(path, dpi=100)
