"""A reader's memory over 20 epochs, and the cost of planning one rank of a very large dataset.

Each measurement runs in a new process, which reports its own resident memory.
"""

from __future__ import annotations

import argparse
import json
import shutil
import sys
from pathlib import Path

import harness
import numpy as np
from harness import verdict

import imgparquet as ip
from imgparquet._build.plan import DEFAULT_ROW_GROUP_MB
from imgparquet._format.manifest import DataFile, Manifest
from imgparquet._format.records import BuildRecord
from imgparquet._format.snapshot import Snapshot
from imgparquet._format.snapshot_writer import create_snapshot
from imgparquet._fs.urls import open_folder

EPOCHS = 20
WINDOW_MB = 64
# Beyond the two windows: the batches in flight, and what the allocators keep.
WORKING_MB = 150
FLAT = 1.1

SIMULATED_ROWS = 1_000_000_000
WORLD_SIZE = 1024
PLANNING_MB, PLANNING_SECONDS = 953, 60  # a gigabyte, in units of 2**20 bytes

MEMORY = """
def megabytes(name):
    (line,) = [line for line in open("/proc/self/status") if line.startswith(name)]
    return int(line.split()[1]) / 1024
"""
READ_EPOCHS = """
import json, sys
import imgparquet as ip
ds, options = ip.open_dataset(sys.argv[1]), json.loads(sys.argv[2])
before, reader = megabytes("VmRSS"), ds.reader(shuffle=True, **options)
resident = [megabytes("VmRSS") - before for _ in reader]
quarter = len(resident) // 4  # the allocators are still warming up in the first
means = [sum(resident[part]) / quarter for part in (slice(quarter, 2 * quarter), slice(-quarter, None))]
print(json.dumps([*means, megabytes("VmHWM") - before]))
"""
# No data file exists, so it computes the rows that the reader would fetch, and stops there.
PLAN_RANK = """
import json, sys
import imgparquet as ip
from imgparquet._read.dataset import plan_of
ds, world_size, consumed = ip.open_dataset(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3])
state = ds.reader(shuffle=True).state_dict() | {"consumed": consumed}
plan = plan_of(ds, batch_size=256, rank=world_size // 2, world_size=world_size, state=state)
rows = sum(len(window.draw()[1]) for window in plan.order.windows(0, 1))
print(json.dumps([rows, megabytes("VmHWM")]))
"""


def run_python(script: str, *arguments: object) -> tuple[list[float], float]:
    """Return what the script printed, and its seconds."""
    result = harness.run([sys.executable, "-c", MEMORY + script, *arguments], sample_every=60)
    return json.loads(result.stdout), result.seconds


def memory(args: argparse.Namespace, folder: Path) -> None:
    budget, rows = 2 * (WINDOW_MB + DEFAULT_ROW_GROUP_MB) + WORKING_MB, []
    for workload in (harness.digits(args, times=10), harness.photos(args)):
        dataset = folder / workload.name
        harness.run([harness.COMMAND_LINE, "build", workload.folder, dataset, *workload.flags])
        for path, verify in (("direct access", False), ("Parquet", True)):
            options = {"batch_size": workload.batch_size, "epochs": EPOCHS, "window_mb": WINDOW_MB}
            (early, last, peak), _ = run_python(
                READ_EPOCHS, dataset, json.dumps(options | {"verify": verify})
            )
            rows.append(
                [
                    f"{workload.rows:,} {workload.name}, {path}",
                    *(f"{megabytes:.0f}" for megabytes in (early, last, peak)),
                    f"≤ {FLAT}×: {verdict(last <= FLAT * early)}",
                    f"≤ {budget}: {verdict(peak <= budget)}",
                ]
            )
    title = f"MB added over {EPOCHS} epochs, window_mb={WINDOW_MB}"
    harness.print_table([title, "Second quarter, mean", "Last quarter, mean", "Peak", "Flat", "Budget"], rows)


def simulate(folder: Path, rows: int, shape: tuple[int, ...]) -> int:
    """Write the snapshot that a default build would, but no data files. Return its row groups."""
    row_bytes = int(np.prod(shape)) + 150
    group_rows, groups_per_file = DEFAULT_ROW_GROUP_MB * 2**20 // row_bytes, 256 // DEFAULT_ROW_GROUP_MB
    file_rows = group_rows * groups_per_file
    files = [
        DataFile(
            f"part-0123456789abcdef-{n:05}.parquet",
            file_rows * row_bytes,
            [group_rows] * groups_per_file,
            f"xxh3_64:{n:016x}",
        )
        for n in range(-(-rows // file_rows))
    ]
    fields = [ip.UnischemaField("image", np.uint8, shape), ip.UnischemaField("label", np.int64, ())]
    build = BuildRecord("0123456789abcdef", "", len(files) * file_rows, 0, 0, 0, [])
    create_snapshot(
        open_folder(folder),
        Snapshot(
            1,
            build.id,
            ip.Unischema("simulated", fields),
            Manifest.of(files),
            builds=[build],
            lineage=build.id,
            next_row_id=build.rows,
            field_ids={"image": 0, "label": 1},
            next_field_id=2,
        ),
        None,
    )
    return len(files) * groups_per_file


def planning(args: argparse.Namespace, folder: Path) -> None:
    total, rows = round(SIMULATED_ROWS * args.scale), []
    for name, shape in (("digits", (28, 28)), ("photos", (224, 224, 3))):
        groups = simulate(folder / f"simulated-{name}", total, shape)
        half_way = [[WORLD_SIZE // 2, max(1, total // WORLD_SIZE)]]
        for start, consumed in (("fresh", []), (f"half-way from {WORLD_SIZE // 2} ranks", half_way)):
            arguments = (folder / f"simulated-{name}", WORLD_SIZE, json.dumps(consumed))
            (planned, peak), seconds = run_python(PLAN_RANK, *arguments)
            is_met = peak < PLANNING_MB and seconds < PLANNING_SECONDS
            target = f"< {PLANNING_MB} MB, < {PLANNING_SECONDS} s: {verdict(is_met)}"
            rows.append(
                [f"{name}, {start}", f"{groups:,}", f"{planned:,}", f"{seconds:.1f}", f"{peak:.0f}", target]
            )
    title = f"{total:,} rows, one rank of {WORLD_SIZE:,}"
    harness.print_table([title, "Row groups", "Rows planned", "Seconds", "Peak MB", "Target"], rows)


def main() -> None:
    parts = {"memory": memory, "planning": planning}
    parser = harness.argument_parser(__doc__, repeats=1)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="the parts to run")
    args = parser.parse_args()
    harness.compile_package()
    print(f"{harness.hardware()}. One run each.\n")
    folder = args.work / "reading"
    shutil.rmtree(folder, ignore_errors=True)
    for name in args.only:
        parts[name](args, folder)


if __name__ == "__main__":
    main()
