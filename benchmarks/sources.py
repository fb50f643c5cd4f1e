"""Shards against the same files in a folder, and `from_urls` against img2dataset on a slow loopback server."""

import argparse
import asyncio
import io
import json
import os
import shutil
import socket
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import Process
from pathlib import Path

import harness
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from aiohttp import web
from comparison.environments import IMG2DATASET
from PIL import Image

import imgparquet as ip

SHARDS = 16
DELAY_SECONDS = 0.1
SIZE, QUALITY = 256, 95
COMMAND = [sys.executable, "-m", "imgparquet", "build"]

# img2dataset's logger wakes every five seconds, and the program waits for it. So its time ends with its last shard.
IMG2DATASET_FLAGS = (
    f"--input_format=parquet --output_format=webdataset --image_size={SIZE} --resize_mode=center_crop "
    f"--encode_quality={QUALITY} --processes_count={harness.CORES} --extract_exif=False --compute_hash=None "
    "--enable_wandb=False"
)


def write_shards(workload: harness.Workload, folder: Path) -> None:
    """As the webdataset package writes them, with an extended header before each member."""
    files = sorted(workload.folder.glob("*/*"), key=lambda path: path.name)
    for number in range(SHARDS):
        with tarfile.open(folder / f"{number:03}.tar", "w") as shard:
            for path in files[number::SHARDS]:
                for suffix, data in {
                    ".cls": path.parent.name.encode(),
                    path.suffix: path.read_bytes(),
                }.items():
                    header = tarfile.TarInfo(path.stem + suffix)
                    header.size, header.mtime = len(data), time.time()
                    shard.addfile(header, io.BytesIO(data))


def build_rate(source: Path, flags: list[str], output: Path, rows: int) -> float:
    shutil.rmtree(output, ignore_errors=True)
    seconds = harness.run([*COMMAND, source, output, *flags], sample_every=60).seconds
    assert len(ip.open_dataset(output)) == rows
    return rows / seconds


def compare_shards(args: argparse.Namespace, scratch: Path) -> None:
    results = []
    for workload in harness.workloads(args):
        shards = harness.prepare(
            args.work / f"{workload.folder.name}-shards", partial(write_shards, workload)
        )
        decoding = [flag for flag in workload.flags if not flag.startswith("--labels")]
        builds = {"folder": (workload.folder, workload.flags), "shards": (shards, decoding)}
        for source, _ in builds.values():
            harness.warm(source)
        rates = harness.interleave(
            {
                name: partial(build_rate, *build, scratch / name, workload.rows)
                for name, build in builds.items()
            },
            args.repeats,
        )
        theirs, ours = (ip.open_dataset(scratch / name) for name in builds)
        for row in ours.subset(range(10)):
            path = f"{row['label']}/{row['path']}{Path(theirs[0]['path']).suffix}"
            np.testing.assert_array_equal(row["image"], theirs.where([("path", "=", path)])[0]["image"])
        ratio = rates["shards"].median / rates["folder"].median
        verdict = f"{ratio:.2f}× (≥ 0.9: {harness.verdict(ratio >= 0.9)})"
        results.append(
            [f"{workload.rows:,} {workload.name}", *(f"{r:,.0f}" for r in rates.values()), verdict]
        )
    harness.print_table(["Images a second", "Folder", f"{SHARDS} shards", "Speed"], results)


def serve(listener: socket.socket, files: list[Path]) -> None:
    contents = [path.read_bytes() for path in files]

    async def answer(request: web.Request) -> web.Response:
        await asyncio.sleep(DELAY_SECONDS)
        return web.Response(
            body=contents[int(request.match_info["n"]) % len(files)], content_type="image/jpeg"
        )

    app = web.Application()
    app.router.add_get("/{n}.jpg", answer)
    web.run_app(app, sock=listener, backlog=2048, print=None, access_log=None)


@contextmanager
def slow_server(files: list[Path]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        server = Process(target=serve, args=(listener, files), daemon=True)
        server.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.kill()


def img2dataset_rate(args: argparse.Namespace, table: Path, output: Path, rows: int, threads: int) -> float:
    shutil.rmtree(output, ignore_errors=True)
    command = [IMG2DATASET.python(args.work), "-m", "img2dataset.main", table, f"--output_folder={output}"]
    tuning = [f"--thread_count={threads}", f"--number_sample_per_shard={-(-rows // harness.CORES)}"]
    started = time.time()
    environment = IMG2DATASET.variables(args.work) | {"no_proxy": "*"}
    harness.run([*command, *IMG2DATASET_FLAGS.split(), *tuning], env=environment, sample_every=60)
    stats = list(output.glob("*_stats.json"))
    assert sum(json.loads(path.read_text())["successes"] for path in stats) == rows
    return rows / (max(map(os.path.getmtime, stats)) - started)


def compare_urls(args: argparse.Namespace, scratch: Path) -> None:
    photos = sorted(path for path in args.photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    rows, table = max(1, round(len(photos) * harness.PHOTO_COPIES * args.scale)), scratch / "urls.parquet"
    flags = [f"--size={SIZE}", "--store=jpeg", f"--quality={QUALITY}", "--allow-private"]
    contenders = {"`from_urls`": partial(build_rate, table, flags, scratch / "ours", rows)}
    for threads in args.threads:
        IMG2DATASET.install(args.work)
        rate = partial(img2dataset_rate, args, table, scratch / "theirs", rows, threads)
        contenders[f"img2dataset, {threads} threads a process"] = rate
    with slow_server(photos) as url:
        pq.write_table(pa.table({"url": [f"{url}/{n}.jpg" for n in range(rows)]}), table)
        rates = harness.interleave(contenders, args.repeats)
    harness.print_table([f"{rows:,} URLs", "Images a second"], [[n, f"{r:,.0f}"] for n, r in rates.items()])
    if args.threads:
        ours, *theirs = (rate.median for rate in rates.values())
        ratio = ours / max(theirs)
        print(f"{ratio:.2f}× img2dataset's best (≥ 1.3: {harness.verdict(ratio >= 1.3)}).")
        print(f"The two tools' pixels differ by {difference(scratch):.1f} of 255 on average.")


def difference(scratch: Path) -> float:
    ds, differences = ip.open_dataset(scratch / "ours"), []
    position_of = {path: n for n, path in enumerate(ds.select("path")[:]["path"])}
    with tarfile.open(scratch / "theirs/00000.tar") as shard:
        for name in [name for name in shard.getnames() if name.endswith(".jpg")][:200]:
            url = json.load(shard.extractfile(name.replace(".jpg", ".json")))["url"]
            theirs = np.asarray(Image.open(shard.extractfile(name)).convert("RGB"), float)
            differences.append(np.abs(theirs - ds[position_of[url]]["image"]).mean())
    return float(np.mean(differences))


def main() -> None:
    parts = {"shards": compare_shards, "urls": compare_urls}
    parser = harness.argument_parser(__doc__, repeats=3)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--threads", nargs="*", type=int, default=[32, 64, 256], help="img2dataset's, to try")
    args = parser.parse_args()
    harness.compile_package()
    args.work.mkdir(parents=True, exist_ok=True)
    print(harness.hardware(), end="\n\n")
    for name in args.only:
        with tempfile.TemporaryDirectory(dir=args.work) as scratch:
            parts[name](args, Path(scratch))


if __name__ == "__main__":
    main()
