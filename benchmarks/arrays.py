"""`from_arrays` against an earlier commit of imgparquet, on digits in memory.

Each build runs in a new process, and is timed after its imports. Its rows are then compared with the arrays.
"""

from __future__ import annotations

import gzip
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import harness
import numpy as np

ROOT = Path(__file__).resolve().parents[1]
TARGET = 4
BUILD = """
import sys, time
import dask, loky  # earlier commits import these only once a build needs them
import numpy as np
from imgparquet import from_arrays, open_dataset, write_dataset

images, labels = np.load(sys.argv[1]).values()
start = time.perf_counter()
write_dataset(from_arrays(image=images, label=labels), sys.argv[2])
print(len(images) / (time.perf_counter() - start))
rows = open_dataset(sys.argv[2])[:]
if not (np.array_equal(rows["image"], images) and np.array_equal(rows["label"], labels)):
    sys.exit("The dataset differs from the arrays.")
"""


def checkout(commit: str, work: Path) -> Path:
    def fill(folder: Path) -> None:
        tar = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "imgparquet"])
        subprocess.run(["tar", "-x", "-C", folder], input=tar, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)

    return harness.prepare(work / f"commit-{commit}", fill)


def rows_per_second(code: Path, arrays: Path, destination: Path) -> float:
    shutil.rmtree(destination, ignore_errors=True)
    os.sync()  # the last run's files must not be written out during this one
    command = [sys.executable, "-c", BUILD, arrays, destination]
    return float(harness.run(command, sample_every=60, cwd=code).stdout)


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--against", default="673b53b", help="the commit (default: the first release)")
    args = parser.parse_args()
    harness.compile_package()
    earlier = checkout(args.against, args.work)

    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((args.fashion_mnist / name).read_bytes())[header:], np.uint8)

    images, labels = read("train-images-idx3-ubyte.gz", 16), read("train-labels-idx1-ubyte.gz", 8)
    table = []
    for times in (1, 10):
        rows = round(harness.DIGITS * times * args.scale)
        arrays = args.work / "arrays.npz"
        np.savez(arrays, np.resize(images, (rows, 28, 28)), np.resize(labels, rows).astype(np.int64))
        measure = partial(rows_per_second, arrays=arrays, destination=args.work / "from-arrays")
        contenders = {"now": partial(measure, ROOT), "earlier": partial(measure, earlier)}
        now, before = harness.interleave(contenders, args.repeats).values()
        ratio = now.median / before.median
        verdict = f"≥ {TARGET}: {harness.verdict(ratio >= TARGET)}"
        table.append([f"{rows:,} digits", f"{now:,.0f}", f"{before:,.0f}", f"{ratio:.2f}", verdict])
    print(f"{harness.hardware()}. Median (range) of {args.repeats} runs.\n")
    harness.print_table(["from_arrays, rows/s", "Now", args.against, "Ratio", "Target"], table)


if __name__ == "__main__":
    main()
