"""Building from small files, and a shuffled epoch of photos, on MinIO behind 20 ms of added latency."""

import io
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import harness
import s3fs

import imgparquet as ip

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support import services

LATENCY_MS = 20
SMALL_FILES = 20_000
FETCHED_IN_TURN = 100
DOWNLOADS_AT_ONCE = 32
BUILD_TARGET, EPOCH_TARGET = 10, 0.7


@contextmanager
def far_away(options: dict, folder: Path) -> Iterator[dict]:
    """Give storage options that reach the same server through the proxy."""
    port, server_port = services.free_port(), options["endpoint_url"].rpartition(":")[2]
    command = [
        sys.executable,
        Path(__file__).resolve().with_name("latency.py"),
        port,
        server_port,
        LATENCY_MS,
    ]
    ready = partial(services.accepts_connections, port)
    with services.running(list(map(str, command)), folder / "proxy.log", until=ready):
        yield {**options, "endpoint_url": f"http://{services.LOOPBACK}:{port}"}


def plain_client(options: dict) -> s3fs.S3FileSystem:
    """s3fs at its best for these jobs: one request per file, and enough connections."""
    return s3fs.S3FileSystem(**options, max_concurrency=1, config_kwargs={"max_pool_connections": 64})


def build_from_small_files(workload: harness.Workload, near: dict, far: dict, repeats: int) -> None:
    harness.note(f"Uploading {workload.rows:,} files")
    files = sorted(workload.folder.glob("*/*"))
    names = [f"bucket/digits/{path.relative_to(workload.folder)}" for path in files]
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        tar.add(workload.folder, "digits")
    # MinIO unpacks it, which is far quicker than a request per file.
    unpack = {"snowball-auto-extract": "true"}
    plain_client(near).pipe_file("bucket/digits.tar", archive.getvalue(), Metadata=unpack)
    client, some = plain_client(far), names[:FETCHED_IN_TURN]
    client.cat_file(names[0])

    def one_by_one() -> float:
        return len(some) / harness.seconds(lambda: [client.cat_file(name) for name in some])

    def build() -> None:
        source = ip.from_images("s3://bucket/digits", **workload.options, storage_options=far)
        ds = ip.write_dataset(
            source, "s3://bucket/built", mode="overwrite", progress=False, storage_options=far
        )
        if len(ds) != workload.rows:
            raise RuntimeError(f"The build gave {len(ds):,} rows of {workload.rows:,}.")

    contenders = {
        "fetching one by one": one_by_one,
        "`write_dataset`, S3 to S3": lambda: workload.rows / harness.seconds(build),
    }
    report(f"{workload.rows:,} digits", "Files/s", harness.interleave(contenders, repeats), BUILD_TARGET)


def read_an_epoch(workload: harness.Workload, near: dict, far: dict, repeats: int) -> None:
    harness.note(f"Building {workload.rows:,} photos")
    source, url = ip.from_images(workload.folder, **workload.options), "s3://bucket/photos"
    ip.write_dataset(source, url, progress=False, storage_options=near)
    client = plain_client(far)
    names = client.glob(f"{url}/*.parquet")

    def download() -> None:
        client.cat(names, batch_size=DOWNLOADS_AT_ONCE)

    def epoch() -> None:
        with ip.open_dataset(url, storage_options=far).reader(
            batch_size=workload.batch_size, shuffle=True
        ) as reader:
            rows = sum(len(batch["image"]) for batch in reader)
        if rows != workload.rows:
            raise RuntimeError(f"The epoch gave {rows:,} rows of {workload.rows:,}.")

    actions = {
        f"downloading its {len(names)} files concurrently": download,
        "opening, and a shuffled epoch": epoch,
    }
    for action in actions.values():
        action()  # opens the connections, and warms the server's cache
    contenders = {
        name: lambda action=action: workload.rows / harness.seconds(action)
        for name, action in actions.items()
    }
    report(f"{workload.rows:,} photos", "Rows/s", harness.interleave(contenders, repeats), EPOCH_TARGET)


def report(title: str, unit: str, rates: dict[str, harness.Samples], target: float) -> None:
    (baseline_name, baseline), (name, ours) = rates.items()
    ratio = ours.median / baseline.median
    harness.print_table(
        [title, unit, "Ratio", "Target"],
        [
            [baseline_name, f"{baseline:,.0f}", "", ""],
            [name, f"{ours:,.0f}", f"{ratio:.2f}×", f"{target}×: {harness.verdict(ratio >= target)}"],
        ],
    )


def main() -> None:
    parser = harness.argument_parser(__doc__, repeats=2)
    parser.add_argument("--only", choices=["build", "epoch"], help="run one of the two")
    args = parser.parse_args()
    harness.compile_package()
    args.work.mkdir(parents=True, exist_ok=True)
    print(f"{harness.hardware()}; MinIO and the proxy share these cores.\n")
    with (
        tempfile.TemporaryDirectory(dir=args.work) as folder,
        services.minio_server(Path(folder)) as bucket,
        far_away(bucket.storage_options, Path(folder)) as far,
    ):
        if args.only != "epoch":
            digits = harness.digits(args, times=SMALL_FILES / harness.DIGITS)
            build_from_small_files(digits, bucket.storage_options, far, args.repeats)
        if args.only != "build":
            read_an_epoch(harness.photos(args), bucket.storage_options, far, args.repeats)


if __name__ == "__main__":
    main()
