"""What snapshots cost: the 1,000th append against the 10th, and opening a simulated billion photos."""

import statistics
import sys
import tempfile
from pathlib import Path

import harness
import numpy as np

import imgparquet as ip
from imgparquet._format.manifest import Manifest
from imgparquet._format.records import BuildRecord
from imgparquet._format.snapshot import Snapshot
from imgparquet._format.snapshot_writer import create_snapshot
from imgparquet._fs.urls import open_folder

APPENDS = 1000
EARLY = 10
AROUND = 8  # appends; one in about this many also writes a manifest
CLASSES = 100
MOST_GROWTH = 2
PHOTOS = 10**9
PHOTO_BYTES = 224 * 224 * 3 + 200
ROWS_PER_GROUP, GROUPS_PER_FILE = 111, 16
MOST_SECONDS_TO_OPEN = 2

OPEN = """
import sys, time
start = time.perf_counter()
import imgparquet as ip
rows = len(ip.open_dataset(sys.argv[1]))
print(time.perf_counter() - start, rows)
"""
LABEL = ip.UnischemaField("label", np.int64, (), classes=[f"class {number}" for number in range(CLASSES)])


def metadata_in(folder: Path) -> dict[str, tuple[int, int]]:
    files = (path for path in (folder / "_imgparquet").rglob("*") if path.is_file())
    return {str(path): (path.stat().st_size, path.stat().st_mtime_ns) for path in files}


def append(folder: Path) -> float:
    source = ip.from_arrays(image=np.zeros((10, 28, 28), np.uint8), label=np.arange(10))
    return harness.seconds(lambda: ip.write_dataset(source, folder, [LABEL], mode="append", scheduler="sync"))


def measured_append(folder: Path) -> tuple[float, int]:
    before = metadata_in(folder)
    seconds = append(folder)
    return seconds, sum(
        size for name, (size, at) in metadata_in(folder).items() if before.get(name) != (size, at)
    )


def appends(work: Path, last: int) -> list[list[object]]:
    """Two datasets take turns, so that whatever else the machine does slows both alike."""
    young, old = work / "young", work / "old"
    for folder, middle in ((young, EARLY), (old, last)):
        for _ in range(middle - AROUND // 2 - 1):
            append(folder)
    early, late = zip(
        *[(measured_append(young), measured_append(old)) for _ in range(AROUND + 1)], strict=True
    )
    rows = []
    for name, pick, unit in [
        ("Time, median of nine", lambda each: statistics.median(one[0] for one in each) * 1000, "ms"),
        ("Time, mean of nine", lambda each: statistics.mean(one[0] for one in each) * 1000, "ms"),
        ("Metadata written", lambda each: each[AROUND // 2][1] / 1000, "kB"),
        ("Metadata, mean of nine", lambda each: statistics.mean(one[1] for one in each) / 1000, "kB"),
    ]:
        first, then = pick(early), pick(late)
        verdict = f"≤ {MOST_GROWTH}: {harness.verdict(then <= MOST_GROWTH * first)}"
        rows.append([name, f"{first:.1f} {unit}", f"{then:.1f} {unit}", f"{then / first:.2f}", verdict])
    return rows


def simulate(folder: Path, photos: int) -> int:
    """Commit a snapshot of files that do not exist, since opening reads none. Return its rows."""
    count, rng = -(-photos // (ROWS_PER_GROUP * GROUPS_PER_FILE)), np.random.default_rng(0)
    groups = ROWS_PER_GROUP + rng.integers(0, 2, (count, GROUPS_PER_FILE))
    build, rows = "0123456789abcdef", int(groups.sum())
    files = Manifest(
        paths=[f"part-{build}-{number:05d}.parquet" for number in range(count)],
        sizes=groups.sum(axis=1) * PHOTO_BYTES + rng.integers(0, 10**4, count),
        checksums=[f"xxh3_64:{number:016x}" for number in rng.integers(0, 2**63, count).tolist()],
        group_bounds=np.arange(count + 1) * GROUPS_PER_FILE,
        row_groups=groups.reshape(-1),
        partitions={},
        run_bounds=np.arange(count + 1),
        runs=np.zeros((count, 2), np.int64),
        sides=[""] * count,
    ).renumbered()
    fields = [
        ip.UnischemaField("image", np.uint8, (224, 224, 3)),
        LABEL,
        ip.UnischemaField("path", np.str_, ()),
    ]
    snapshot = Snapshot(
        number=1,
        id=build,
        schema=ip.Unischema("photos", fields),
        files=files,
        builds=[BuildRecord(build, "", rows, 0, 0, 0, [])],
        lineage=build,
        next_row_id=rows,
        field_ids={field.name: number for number, field in enumerate(fields)},
        next_field_id=len(fields),
    )
    create_snapshot(open_folder(folder), snapshot, None)
    return rows


def opening(folder: Path, photos: int, repeats: int) -> list[object]:
    rows, times, memory = simulate(folder, photos), [], 0
    for _ in range(repeats):
        run = harness.run([sys.executable, "-c", OPEN, folder], sample_every=0.05)
        seconds, found = run.stdout.split()
        if int(found) != rows:
            raise RuntimeError(f"The dataset opened with {int(found):,} rows of {rows:,}.")
        times.append(float(seconds))
        memory = max(memory, run.peak_client_memory)
    seconds = statistics.median(times)
    verdict = f"< {MOST_SECONDS_TO_OPEN} s: {harness.verdict(seconds < MOST_SECONDS_TO_OPEN)}"
    size = harness.size_on_disk(folder)
    return [f"{rows:,}", f"{size / 1e6:.1f}", f"{seconds:.2f}", f"{memory / 1e6:,.0f}", verdict]


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--only", choices=["appends", "opening"])
    args = parser.parse_args()
    harness.compile_package()
    args.work.mkdir(parents=True, exist_ok=True)
    print(f"{harness.hardware()}\n")
    with tempfile.TemporaryDirectory(dir=args.work) as work:
        if args.only != "opening":
            last = max(EARLY, round(APPENDS * args.scale))
            header = ["", f"Append {EARLY}", f"Append {last:,}", "Ratio", "Target"]
            harness.print_table(header, appends(Path(work), last))
        if args.only != "appends":
            row = opening(Path(work, "billion"), round(PHOTOS * args.scale), args.repeats)
            harness.print_table(
                ["Photos", "Metadata, MB", "Seconds to import and open", "Peak, MB", "Target"], [row]
            )


if __name__ == "__main__":
    main()
