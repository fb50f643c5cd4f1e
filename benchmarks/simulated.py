"""The client's memory in a build of 20 million simulated photos.

The files' names and sizes are made up, and no pixels are read or stored. All else is a real build: the listing, the
slices, as many tasks, receipts, files and row groups as photos of 224×224 would make, and the commit.
"""

import dataclasses
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import harness
import pyarrow as pa

import imgparquet as ip
from imgparquet._build.chunk import Chunk, RowNames
from imgparquet._build.source import Listing, Origin, Request, parts_of
from imgparquet._fs.folder import Branch, Entry, Folder
from imgparquet._schema.buffers import numbers_in

IMAGES = 20_000_000
CLASSES = 1000
FILE_BYTES = 110_000
LABELS_IN_A_ROW_GROUP = 111  # as many as photos in 16 MB
LIMIT_BYTES = 500e6


class MadeUpPhotos(Folder):
    def stat(self, name: str = "") -> Entry:
        return Entry(name, True, 0, 0)

    def visit(self, branch: Branch, *, most: int | None, divide: bool) -> Iterator[Entry | Branch]:
        if not branch.folder:
            return (Branch(f"n{number:08}/") for number in range(CLASSES))
        stem = branch.folder + branch.folder[:-1]
        return (
            Entry(f"{stem}_{n}.JPEG", False, FILE_BYTES + n, 1e9 + n) for n in range(self.options["each"])
        )


def only_labels(part: pa.Table) -> list[Chunk]:
    return [Chunk({"label": numbers_in(part, "label")}, RowNames(range(len(part))))]


@dataclasses.dataclass
class WithoutPixels(Origin):
    images: Origin

    def list(self, request: Request) -> Listing:
        return dataclasses.replace(self.images.list(request), read=only_labels)


def peak_bytes() -> int:
    (line,) = [line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line]
    return int(line.split()[1]) * 1024


def main() -> None:
    args = harness.argument_parser(__doc__, repeats=1).parse_args()
    each = max(1, round(IMAGES * args.scale / CLASSES))
    images, _ = parts_of(ip.from_images("photos", labels="folder", size=224))
    images = dataclasses.replace(images, places=MadeUpPhotos("file:///made-up", {"each": each}))
    args.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.work) as folder:
        start, row_group_mb = time.perf_counter(), 8 * LABELS_IN_A_ROW_GROUP / 2**20
        ds = ip.write_dataset(ip.Source(WithoutPixels(images)), folder, row_group_mb=row_group_mb)
        seconds, peak, files = (
            time.perf_counter() - start,
            peak_bytes(),
            len([*Path(folder).glob("*.parquet")]),
        )
    if len(ds) != each * CLASSES:
        raise RuntimeError(f"The build gave {len(ds):,} rows of {each * CLASSES:,}.")
    print(f"{harness.hardware()}\n")
    target = f"< {LIMIT_BYTES / 1e6:.0f} MB: {harness.verdict(peak < LIMIT_BYTES)}"
    harness.print_table(
        ["Simulated photos", "Files", "Seconds", "Client's peak, MB", "Target"],
        [[f"{len(ds):,}", f"{files:,}", f"{seconds:,.0f}", f"{peak / 1e6:,.0f}", target]],
    )


if __name__ == "__main__":
    main()
