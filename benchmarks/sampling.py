"""What balancing classes and mixing datasets cost: in speed, in bytes fetched from S3, and in memory."""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness
import numpy as np

import imgparquet as ip
from imgparquet._fs.folder import Folder

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support import services

CLASSES = 1000
SHARES = {"web": 0.7, "own": 0.3}
SIMULATED_ROWS = 100_000_000
BALANCE_TARGET, MIX_TARGET, FETCH_TARGET, PLANNING_TARGET = 0.7, 0.8, 1.5, 10**9
BALANCED = {"balance": "label"}

# The labels are real Parquet, in one small file that is listed many times. Only images are left out.
PLANNING = """
import json, sys, time
import imgparquet as ip

one, copies, window_mb = ip.open_dataset(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
start = time.process_time()
ds = ip.concat([one] * copies)
with ds.reader(shuffle=True, balance="label", batch_size=256, rank=5, world_size=8, window_mb=window_mb) as reader:
    for _ in range(int(sys.argv[4])):
        next(reader, None)
with open("/proc/self/status") as status:
    peak = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
print(json.dumps({"rows": len(ds), "seconds": time.process_time() - start, "peak": peak}))
"""


def long_tail(rows: int, classes: int) -> np.ndarray:
    """Class n has 1 / n of the first one's rows, and at least one."""
    rng, classes = np.random.default_rng(0), min(classes, rows)
    odds = 1 / np.arange(1, classes + 1)
    return rng.permutation(
        np.append(np.arange(classes), rng.choice(classes, rows - classes, p=odds / odds.sum()))
    )


def with_long_tail(workload: harness.Workload, work: Path, *, times: int = 1, **options: object) -> Path:
    """Build the workload's images, so many times over, with new labels."""

    def fill(folder: Path) -> None:
        source = ip.from_images(workload.folder, **workload.options, **options)
        plain = ip.concat([ip.write_dataset(source, folder / "plain", progress=False)] * times)
        labels = iter(long_tail(len(plain), CLASSES))
        rows = ip.from_dataset(plain.select(["image", "path"]), keep_encoded=True)
        relabelled = rows.map(lambda row: row | {"label": next(labels)})
        ip.write_dataset(relabelled, folder / "tail", scheduler="sync", progress=False)
        shutil.rmtree(folder / "plain")

    name = "-".join(map(str, [workload.name, workload.rows * times, *options.values()]))
    return harness.prepare(work / "sampling" / name, fill) / "tail"


def rate(make: Callable[[], ip.Dataset], **options: object) -> float:
    """Rows a second over one epoch, counting opening the dataset and the scan of its labels."""
    rows = []

    def epoch() -> None:
        with (ds := make()).reader(shuffle=True, **options) as reader:
            rows.extend(len(batch["image"]) for batch in reader)
        if sum(rows) != len(ds):
            raise RuntimeError(f"The epoch gave {sum(rows):,} rows of {len(ds):,}.")

    seconds = harness.seconds(epoch)
    return sum(rows) / seconds


def speed(datasets: dict[str, tuple[Path, dict]], repeats: int) -> None:
    rows = []
    for title, (path, options) in datasets.items():
        harness.warm(path)
        one = partial(ip.open_dataset, path)

        def two(one: Callable[[], ip.Dataset] = one) -> ip.Dataset:
            return ip.concat({name: one() for name in SHARES})

        contenders = {
            "shuffled": partial(rate, one, **options),
            "balanced": partial(rate, one, **options, **BALANCED),
            "mixed": partial(rate, two, **options, balance="source", shares=SHARES),
        }
        harness.interleave(contenders, 1)
        rates = harness.interleave(contenders, repeats)
        rows.append([title, "shuffled", f"{rates['shuffled']:,.0f}", "", ""])
        for name, target in (("balanced", BALANCE_TARGET), ("mixed", MIX_TARGET)):
            ratio = rates[name].median / rates["shuffled"].median
            verdict = f"{target}×: {harness.verdict(ratio >= target)}"
            rows.append(["", name, f"{rates[name]:,.0f}", f"{ratio:.2f}×", verdict])
    harness.print_table(["Dataset", "Epoch", "Rows/s", "Ratio", "Target"], rows)


def fetched(datasets: dict[str, Path], work: Path) -> None:
    sizes, rows, read = [], [], Folder.read

    def counting(*arguments: object) -> bytes:
        sizes.append(len(data := read(*arguments)))
        return data

    with tempfile.TemporaryDirectory(dir=work) as folder, services.minio_server(Path(folder)) as bucket:
        for number, (title, path) in enumerate(datasets.items()):
            bucket.fs.put(str(path), f"bucket/{number}", recursive=True)
            row_bytes = harness.size_on_disk(path) / len(ip.open_dataset(path))
            for windows in (1, 10):
                sizes.clear()
                Folder.read = counting
                ds = ip.open_dataset(f"s3://bucket/{number}", storage_options=bucket.storage_options)
                window_mb = 1.01 * harness.size_on_disk(path) / windows / 2**20
                with ds.reader(batch_size=64, shuffle=True, window_mb=window_mb, **BALANCED) as reader:
                    delivered = sum(len(batch["image"]) for batch in reader) * row_bytes
                Folder.read = read
                ratio = sum(sizes) / delivered
                verdict = f"≤ {FETCH_TARGET}×: {harness.verdict(ratio <= FETCH_TARGET)}"
                rows.append([title, windows, f"{len(sizes):,}", f"{ratio:.2f}×", verdict])
    harness.print_table(
        ["Balanced, on S3", "Windows", "Requests", "Fetched / delivered, as stored", "Target"], rows
    )


def planning(work: Path, scale: float) -> None:
    per_file, rows = max(1000, round(1_000_000 * scale)), []

    def planned(classes: int, copies: int, window_mb: float) -> dict:
        def fill(folder: Path) -> None:
            source = ip.from_arrays(label=long_tail(per_file, classes))
            ip.write_dataset(source, folder, row_group_mb=0.08, scheduler="sync", progress=False)

        path = harness.prepare(work / "sampling" / f"labels-{per_file}-{classes}", fill)
        return json.loads(harness.run([sys.executable, "-c", PLANNING, path, copies, window_mb, 1000]).stdout)

    # A row counts as 128 bytes here, so the default window has the most rows that a window can have.
    many = SIMULATED_ROWS // 1_000_000
    cases = [(CLASSES, many, 512), (CLASSES, many, 16), (10, 5, 16), (CLASSES, 5, 16), (100_000, 5, 16)]
    for classes, copies, window_mb in cases:
        result = planned(classes, copies, window_mb)
        verdict = f"< 1 GB: {harness.verdict(result['peak'] < PLANNING_TARGET)}" if copies == many else ""
        figures = f"{window_mb * 2**13:,}", f"{result['seconds']:.1f}", f"{result['peak'] / 1e6:,.0f}"
        rows.append([f"{result['rows']:,}", f"{classes:,}", *figures, verdict])
    harness.print_table(
        ["Rows", "Classes", "Rows in a window", "Planning and 1,000 batches, CPU s", "Peak MB", "Target"],
        rows,
    )


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parts = ["speed", "fetched", "planning"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="run some of the parts")
    args = parser.parse_args()
    harness.compile_package()
    print(f"{harness.hardware()}\n")
    if {"speed", "fetched"} & {*args.only}:
        photos = harness.photos(args)
        arrays = with_long_tail(photos, args.work)
        stored = {
            f"{photos.rows:,} photos as arrays": arrays,
            f"{photos.rows:,} photos as JPEGs": with_long_tail(photos, args.work, store="jpeg"),
        }
    if "speed" in args.only:
        digits = harness.digits(args)
        many = with_long_tail(digits, args.work, times=10)
        cases = {f"{digits.rows * 10:,} digits": (many, {"batch_size": digits.batch_size})}
        cases |= {title: (path, {"batch_size": photos.batch_size}) for title, path in stored.items()}
        cases["The arrays, window_mb=128"] = (arrays, {"batch_size": photos.batch_size, "window_mb": 128})
        speed(cases, args.repeats)
    if "fetched" in args.only:
        fetched(stored, args.work)
    if "planning" in args.only:
        planning(args.work, args.scale)


if __name__ == "__main__":
    main()
