"""Edit 5,000 photos beside Lance: bytes written, speed against a plain copy, `skip_existing`, and reading afterwards.

Each edit starts from a fresh dataset of hard links. It takes about 3 GB of disk while it runs.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from comparison.environments import CONTENDERS, SCRIPTS
from harness import (
    Samples,
    Workload,
    argument_parser,
    files_under,
    hardware,
    interleave,
    note,
    photos,
    print_table,
    run,
    seconds,
    verdict,
    warm,
)

import imgparquet as ip

LANCE = next(contender for contender in CONTENDERS if contender.name == "lance")
MB = 1e6
DIMENSIONS = 512
EDITS = 100
NOISE = 0.95  # of the speed before, which counts as as fast


def linked(source: Path, target: Path) -> Path:
    shutil.rmtree(target, ignore_errors=True)
    return shutil.copytree(source, target, copy_function=os.link)


def bytes_beyond(folder: Path, original: Path) -> int:
    """Return the size of the files that are not links to the original's."""
    known = {os.stat(name).st_ino for name in files_under(original)}
    return sum(status.st_size for status in map(os.stat, files_under(folder)) if status.st_ino not in known)


def copy(files: list[Path], target: Path, *, durably: bool) -> float:
    def copy_all() -> None:
        for file in files:
            shutil.copyfile(file, target / file.name)
            if durably:
                with open(target / file.name, "rb+") as copied:
                    os.fsync(copied.fileno())

    target.mkdir()
    elapsed = seconds(copy_all)
    shutil.rmtree(target)
    return elapsed


class Bench:
    def __init__(self, work: Path, scratch: Path, workload: Workload, repeats: int, with_lance: bool) -> None:
        self.scratch, self.workload, self.repeats = scratch, workload, repeats
        self.source = ip.from_images(workload.folder, **workload.options)
        self.original, self.lance_original = scratch / "original", scratch / "lance-original"
        self.ds = ip.write_dataset(self.source, self.original)
        self.paths = self.ds.select("path")[:]["path"]
        self.lance = [LANCE.python(work), SCRIPTS / "edit_with_lance.py"] if with_lance else None
        if self.lance:
            LANCE.install(work)
            run([*self.lance, self.lance_original, "convert", self.original])
        warm(self.original)

    def fresh(self) -> ip.Dataset:
        return ip.open_dataset(linked(self.original, self.scratch / "edited"))

    def timed(self, edit: Callable[[ip.Dataset], object]) -> float:
        ds = self.fresh()
        return seconds(lambda: edit(ds))

    def with_lance(self, name: str, argument: object) -> list[str]:
        if not self.lance:
            return ["", ""]
        edited = self.scratch / "lance-edited"
        runs = (run([*self.lance, linked(self.lance_original, edited), name, argument]) for _ in range(3))
        times = Samples([float(each.stdout) for each in runs])
        return [f"{times:.3f}", f"{bytes_beyond(edited, self.lance_original) / MB:.3f}"]

    def adding(self) -> list[str]:
        vectors = np.random.default_rng(0).random((len(self.ds), DIMENSIONS), np.float32)
        np.save(self.scratch / "vectors.npy", vectors)
        times = [
            self.timed(lambda ds: ip.add_columns(ds, {"embedding": vectors})) for _ in range(self.repeats)
        ]
        np.testing.assert_array_equal(
            ip.open_dataset(self.scratch / "edited").select("embedding")[:]["embedding"], vectors
        )
        written, allowed = bytes_beyond(self.scratch / "edited", self.original), 1.1 * vectors.nbytes + MB
        ours = [
            f"add {vectors.nbytes / MB:.2f} MB of embeddings",
            f"{Samples(times):.3f}",
            f"{written / MB:.2f}",
        ]
        target = f"≤ {allowed / MB:.2f} MB: {verdict(written <= allowed)}"
        return [*ours, "", "", *self.with_lance("add", self.scratch / "vectors.npy"), target]

    def rewriting(self, name: str, count: int) -> list[str]:
        paths = np.random.default_rng(count).choice(
            self.paths, min(count, len(self.paths) // 2), replace=False
        )
        files = sorted(self.original.glob("*.parquet"))
        holders = [
            f for f in files if set(pq.read_table(f, columns=["path"])["path"].to_pylist()) & set(paths)
        ]

        def edit(ds: ip.Dataset) -> None:
            view = ds.where([("path", "in", paths.tolist())])
            ip.delete_rows(view) if name == "delete" else ip.update_rows(view, {"label": 0})

        contenders = {
            "edit": lambda: self.timed(edit),
            "copy": lambda: copy(holders, self.scratch / "copies", durably=False),
            "durable": lambda: copy(holders, self.scratch / "copies", durably=True),
        }
        times, edited = interleave(contenders, self.repeats), self.scratch / "edited"
        are_only_holders = [file for file in files if not (edited / file.name).exists()] == holders
        plain, durable = (times[kind].median / times["edit"].median for kind in ("copy", "durable"))
        return [
            f"{name} {len(paths)}, in {len(holders)} of {len(files)} files",
            f"{times['edit']:.3f}",
            f"{bytes_beyond(edited, self.original) / MB:.1f}",
            f"{times['copy']:.3f}",
            f"{times['durable']:.3f}",
            *self.with_lance(name, ",".join(paths)),
            f"{durable:.2f} of a synced copy's speed, {plain:.2f} of an unsynced one's: "
            + verdict(are_only_holders and durable >= 1 / 3),
        ]

    def skipping(self) -> str:
        opened: list[str] = []
        sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
        url = self.fresh().url
        options = {"mode": "append", "skip_existing": True, "scheduler": "sync"}
        elapsed = seconds(lambda: ip.write_dataset(self.source, url, **options))
        images = sum(name.endswith(".jpg") for name in opened)
        is_met = not images and ip.open_dataset(url).snapshot == 1
        return f"skip_existing with nothing new took {elapsed:.2f} s, and opened {images} images: {verdict(is_met)}"

    def reading(self) -> str:
        rng, ds = np.random.default_rng(0), self.fresh()
        for step in range(EDITS):
            view = ds.subset([rng.integers(len(ds))])
            if step % 3 == 0:
                ds = ip.update_rows(view, {"label": step % 10})
            elif step % 3 == 1:
                ds = ip.delete_rows(view)
            else:
                ds = ip.write_dataset(ip.from_dataset(view), ds.url, mode="append")
            if step % 10 == 0:
                ip.vacuum(ds.url, keep_history=0)  # only to spare the disk
                ds = ip.open_dataset(ds.url)
        edited = ip.compact(ds).url
        warm(Path(edited))

        def speed(url: object) -> float:
            def epoch() -> None:
                with ip.open_dataset(url).reader(batch_size=self.workload.batch_size, shuffle=True) as reader:
                    assert sum(len(batch["image"]) for batch in reader) == len(self.ds)

            return len(self.ds) / seconds(epoch)

        speeds = interleave(
            {"before": lambda: speed(self.original), "after": lambda: speed(edited)}, 3 * self.repeats
        )
        ratio = speeds["after"].median / speeds["before"].median
        return (
            f"A shuffled epoch read {speeds['before']:,.0f} images/s before, and {speeds['after']:,.0f} after {EDITS} "
            f"edits and a compact, or {ratio:.2f} times that: {verdict(ratio >= NOISE)}"
        )


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--no-peers", action="store_true", help="leave Lance out")
    parser.add_argument("--only", choices=["writing", "reading"])
    args = parser.parse_args()
    workload = photos(args)
    print(f"{workload.rows:,} photos. {hardware()}\n")
    with tempfile.TemporaryDirectory(dir=args.work) as scratch:
        note("Building")
        bench = Bench(
            args.work, Path(scratch), workload, args.repeats, not args.no_peers and args.only != "reading"
        )
        if args.only != "reading":
            rows = [
                bench.adding(),
                *(bench.rewriting(name, n) for name in ("delete", "update") for n in (1, 50)),
            ]
            header = [
                "Edit",
                "Seconds",
                "MB written",
                "Copy, s",
                "Synced copy, s",
                "Lance, s",
                "Lance, MB",
                "Target",
            ]
            print_table(header, rows)
        if args.only != "writing":
            print(bench.reading())
        print(bench.skipping())


if __name__ == "__main__":
    main()
