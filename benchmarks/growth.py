"""Does ten times the data take at most 1.2 times the memory, and eleven times the time?

Each case once grew faster than its job. It runs at two sizes, each time in a new process, whose peak resident
memory counts. To see another release fail, put its checkout on PYTHONPATH.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import Samples, argument_parser, hardware, note, print_table, size_on_disk, verdict
from PIL import Image

import imgparquet as ip

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import far_storage

MOST_MEMORY, MOST_TIME = 1.2, 11


class Case(NamedTuple):
    title: str
    size: int
    prepare: Callable[[Path, int], object]  # fills a folder, once
    run: Callable[[Path, Path, int], object]  # given that folder, and an empty one


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 64, shape, np.uint8)


def drain(steps: object, rows: int) -> None:
    found = sum(len(next(iter(batch.values()))) for batch in steps)
    if found != rows:
        raise RuntimeError(f"Read {found} rows instead of {rows}.")


def write_photos(folder: Path, rows: int) -> None:
    images = np.broadcast_to(noise(112, 112, 3), (rows, 112, 112, 3))
    source = ip.from_arrays(image=images, label=np.arange(rows) % 50)
    ip.write_dataset(source, folder, row_group_mb=4, scheduler="sync")


def read_filtered(folder: Path, empty: Path, rows: int) -> None:
    view = ip.open_dataset(f"far://{folder}", cache_dir=empty).where([("label", "==", 0)])
    drain(view.reader(batch_size=4, shuffle=True, window_mb=8), len(view))


def write_masks(folder: Path, rows: int) -> None:
    masks = ({"mask": np.full((500 + n % 7, 500), n % 20, np.uint8)} for n in range(rows))
    schema = [ip.UnischemaField("mask", np.uint8, (None, None))]
    ip.write_dataset(masks, folder, schema, compression="zstd", row_group_mb=2)


def read_masks(folder: Path, empty: Path, rows: int) -> None:
    drain(ip.open_dataset(folder).reader(batch_size=4, shuffle=True, window_mb=8), rows)


def link_copies(image: Image.Image, paths: list[Path]) -> None:
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        image.save(path) if path is paths[0] else path.hardlink_to(paths[0])


def write_large_photos(folder: Path, rows: int) -> None:
    link_copies(Image.new("RGB", (1500, 1000), "teal"), [folder / "in" / f"{n}.jpg" for n in range(rows)])
    Image.new("RGB", (30, 20)).save(folder / "in/small.jpg")
    ip.write_dataset(ip.from_images(folder / "in", store="original"), folder / "ds")


def read_slowly(folder: Path, empty: Path, rows: int) -> None:
    """Stand still after the first batch, as a training loop does, until the threads have run ahead."""
    reader, used = ip.open_dataset(folder / "ds").reader(batch_size=2, threads=64), -1.0
    first = next(reader)
    while time.process_time() - used > 0.005:
        used = time.process_time()
        time.sleep(0.1)
    drain(reader, rows + 1 - len(first["image"]))


def write_bitmaps(folder: Path, rows: int) -> None:
    link_copies(Image.fromarray(noise(600, 600, 3)), [folder / f"{n}.bmp" for n in range(rows)])


def build_originals(folder: Path, empty: Path, rows: int) -> None:
    ip.write_dataset(ip.from_images(folder, store="original", size=32), empty, num_files=1, scheduler="sync")


def write_classes(folder: Path, rows: int) -> None:
    link_copies(Image.new("RGB", (8, 8)), [folder / f"n{n:08}_species_name/0.png" for n in range(rows)])


def build_partitions(folder: Path, empty: Path, rows: int) -> None:
    source = ip.from_images(folder, labels="folder")
    drain(ip.write_dataset(source, empty, partition_by="label", scheduler="sync").reader(batch_size=64), rows)


def append_often(folder: Path, empty: Path, appends: int) -> None:
    for number in range(appends):
        ip.write_dataset(ip.from_arrays(id=[number]), empty, mode="append", scheduler="sync")


def write_small(folder: Path, rows: int, **options: object) -> None:
    ip.write_dataset(
        ip.from_arrays(image=noise(rows, 32, 32, 3)), folder, row_group_mb=1, num_files=1, **options
    )


def write_compressed(folder: Path, rows: int) -> None:
    write_small(folder, rows, compression="zstd")


def read_permuted(folder: Path, empty: Path, rows: int) -> None:
    view = ip.open_dataset(folder).subset(np.random.default_rng(0).permutation(rows))
    drain(view.reader(batch_size=64, window_mb=2), rows)


def index_at_random(ds: ip.Dataset) -> None:
    for row in np.random.default_rng(0).integers(0, len(ds), 1 + len(ds) // 100).tolist():
        ds[row]


def index_through_cache(folder: Path, empty: Path, rows: int) -> None:
    index_at_random(
        ip.open_dataset(f"far://{folder}", cache_dir=empty, cache_mb=size_on_disk(folder) / 2**21)
    )


def index_reading_ahead(folder: Path, empty: Path, rows: int) -> None:
    index_at_random(ip.open_dataset(f"ahead://{folder}"))


def load_with_workers(folder: Path, empty: Path, rows: int) -> None:
    from imgparquet.torch import loader

    options = {"num_workers": 4, "multiprocessing_context": "fork", "window_mb": 2}
    drain(loader(ip.open_dataset(f"far://{folder}"), batch_size=64, shuffle=True, **options), rows)


CASES = {
    "filtered": Case("A 2% view through a cold cache", 2000, write_photos, read_filtered),
    "masks": Case("Compressed masks, window_mb=8", 150, write_masks, read_masks),
    "ahead": Case("Decoding ahead on 64 threads", 300, write_large_photos, read_slowly),
    "originals": Case("Originals of 1 MB with size=32", 50, write_bitmaps, build_originals),
    "classes": Case("A partition for each class", 100, write_classes, build_partitions),
    "appends": Case("Appends of one row", 100, lambda *_: None, append_often),
    "permuted": Case("A permuted subset, compressed", 4000, write_compressed, read_permuted),
    "indexing": Case("Indexing through a cache of half the data", 4000, write_small, index_through_cache),
    "workers": Case("Four loader workers on remote storage", 2000, write_small, load_with_workers),
    "driver": Case("Indexing on a driver that reads ahead", 4000, write_small, index_reading_ahead),
}


def measure_here(name: str, folder: Path, empty: Path, size: int) -> dict[str, float]:
    if name == "workers":
        import imgparquet.torch  # noqa: F401
    ip.write_dataset if name in ("originals", "classes", "appends") else ip.open_dataset  # noqa: B018
    start = time.perf_counter()
    CASES[name].run(folder, empty, size)
    seconds = time.perf_counter() - start
    # This process's own figure in getrusage would include its parent's.
    own = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    peak = max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) / 1024
    return {"MB": peak, "seconds": seconds, "moved": (far_storage.fetched() or size_on_disk(empty)) / 2**20}


def measure(name: str, sizes: tuple[int, int], work: Path, repeats: int) -> list[dict[str, float]]:
    """Return the median of each figure, for each size.

    The sizes take turns. Nothing is deleted until the end, since ext4 without a journal is slow after that.
    """
    runs: dict[int, list[dict[str, float]]] = {size: [] for size in sizes}
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        inputs = {size: Path(scratch, f"input-{size}") for size in sizes}
        for size, folder in inputs.items():
            folder.mkdir()
            CASES[name].prepare(folder, size)
        for turn, size in product(range(repeats), sizes):
            empty = Path(scratch, f"output-{size}-{turn}")
            command = [sys.executable, __file__, "--here", name, inputs[size], empty, str(size)]
            runs[size].append(json.loads(subprocess.check_output(command)))
    return [{key: Samples([run[key] for run in each]).median for key in each[0]} for each in runs.values()]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    args, rows = parser.parse_args(), []
    os.makedirs(args.work, exist_ok=True)
    for name in args.only:
        note(CASES[name].title)
        size = max(2, round(CASES[name].size * args.scale))
        small, large = measure(name, (size, 10 * size), args.work, args.repeats)
        memory, duration = large["MB"] / small["MB"], large["seconds"] / small["seconds"]
        rows.append(
            [
                CASES[name].title,
                f"{size:,} → {10 * size:,}",
                f"{small['MB']:.0f} → {large['MB']:.0f} ({memory:.2f}×)",
                f"{small['seconds']:.2f} → {large['seconds']:.2f} ({duration:.1f}×)",
                f"{small['moved']:.1f} → {large['moved']:.1f}" if large["moved"] else "",
                verdict(memory <= MOST_MEMORY and duration <= MOST_TIME),
            ]
        )
    print(hardware(), end="\n\n")
    print_table(["Case", "Rows", "Peak MB", "Seconds", "MB fetched or stored", "Target"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:2] == ["--here"]:
        print(json.dumps(measure_here(sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]), int(sys.argv[5]))))
    else:
        main()
