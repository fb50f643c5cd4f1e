"""Listing 200,000 keys on MinIO behind 20 ms of added latency, against the first release.

Each run is a new process. It is timed from `from_images` until the slices are known, with the start of any workers.
The build's destination, which holds what the tasks pass on, is behind the same delay.
"""

import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import harness
from arrays import ROOT, checkout
from remote import LATENCY_MS, far_away, services

KEYS = 200_000
MOST_LINKS = 50_000
TARGET = 4

START = """
import json, sys, time
from imgparquet import from_images, write_dataset
from imgparquet._build import write

def list_inputs(*arguments, real=write.list_inputs):
    listing = real(*arguments)
    print(json.dumps([time.perf_counter() - start, listing.sizes, listing.fingerprint]))
    sys.exit()

write.list_inputs, options, start = list_inputs, json.loads(sys.argv[1]), time.perf_counter()
source = from_images("s3://bucket/keys", labels="folder", storage_options=options)
write_dataset(source, "s3://bucket/built", storage_options=options)
"""


def fill(count: int, folder: Path) -> None:
    """MinIO keeps a small object as a folder with one file, so links make in seconds what uploads would in an hour."""
    with services.minio_server(folder) as bucket:
        bucket.fs.pipe_file("bucket/model", b"x")
    for number in range(count):
        stored = folder / f"data/bucket/keys/{number % harness.CLASSES}/{number:07}.png/xl.meta"
        stored.parent.mkdir(parents=True)
        if number % MOST_LINKS == 0:
            original = shutil.copyfile(folder / "data/bucket/model/xl.meta", stored)
        else:
            stored.hardlink_to(original)


def seconds_to_list(code: Path, options: dict, listings: list) -> float:
    environment = {**os.environ, "PYTHONPATH": str(code)}
    run = harness.run(
        [sys.executable, "-c", START, json.dumps(options)], env=environment, cwd=code, sample_every=60
    )
    seconds, *listing = json.loads(run.stdout)
    listings.append(listing)
    return seconds


def main() -> None:
    parser = harness.argument_parser(__doc__, repeats=2)
    parser.add_argument("--against", default="673b53b", help="the commit (default: the first release)")
    args = parser.parse_args()
    harness.compile_package()
    count, listings = round(KEYS * args.scale), []
    folder = harness.prepare(args.work / f"keys-{count}", partial(fill, count))
    harness.warm(folder)
    codes = {args.against: checkout(args.against, args.work), "This checkout": ROOT}
    with (
        tempfile.TemporaryDirectory(dir=args.work) as logs,
        services.minio_server(folder) as bucket,
        far_away(bucket.storage_options, Path(logs)) as far,
    ):
        contenders = {name: partial(seconds_to_list, code, far, listings) for name, code in codes.items()}
        before, after = harness.interleave(contenders, args.repeats).values()
    if sum(listings[0][0]) != count or any(listing != listings[0] for listing in listings):
        raise RuntimeError(f"The listings differ, or do not hold {count:,} keys: {listings}")
    ratio = before.median / after.median
    print(f"{harness.hardware()}; MinIO and the proxy share these cores.\n")
    harness.print_table(
        [f"{count:,} keys, {LATENCY_MS} ms away", "Seconds", "Ratio", "Target"],
        [
            [args.against, f"{before:.1f}", "", ""],
            [
                "This checkout",
                f"{after:.1f}",
                f"{ratio:.1f}×",
                f"{TARGET}×: {harness.verdict(ratio >= TARGET)}",
            ],
        ],
    )


if __name__ == "__main__":
    main()
