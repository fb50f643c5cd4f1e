"""Rows from LIBSVM files.

A quick scan of each line's two ends finds the rows, their width and the labels' type. Tasks parse the rest.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from imgparquet._build.chunk import Chunk
from imgparquet._build.source import Listing, Origin, Request, Source
from imgparquet._check import flag, whole_number
from imgparquet._digests.fingerprint import digest
from imgparquet._fs.folder import Entry, Folder, StorageOptions, Url
from imgparquet._fs.urls import open_folder
from imgparquet._sources.libsvm_text import MAX_FEATURES, Parser, data_lines
from imgparquet._sources.pieces import (
    FilePiece,
    InputFiles,
    contents,
    copying_seconds,
    entry_of,
    suits_threads,
)
from imgparquet.errors import SourceError

_MAX_LINE_BYTES = 256 * 2**20
# One mistyped index widens every row. Past both of these, the user has to ask for that width.
_MAX_UNASKED_BYTES = 4 * 2**30
_MAX_UNASKED_GROWTH = 1000
_SECONDS_PER_TEXT_BYTE = 1.5e-8


def from_libsvm(
    url: Url,
    *,
    num_features: int | None = None,
    zero_based: bool = False,
    storage_options: StorageOptions = None,
) -> Source:
    """Make rows of dense float64 `features` and a `label` from a LIBSVM file, or a folder of them.

    Files may be compressed. The label is int64 if all are whole numbers, else float64.
    Without `num_features`, the highest index sets the width.
    """
    if num_features is not None:
        num_features = whole_number("num_features", num_features, 1, MAX_FEATURES)
    flag("zero_based", zero_based, takes_numbers=False)
    place = open_folder(url, storage_options)
    return Source(_Libsvm(place, num_features, first_index=0 if zero_based else 1))


@dataclass(frozen=True)
class _Libsvm(Origin):
    place: Folder
    num_features: int | None
    first_index: int

    def list(self, request: Request) -> Listing:
        files, ignored = _files_at(self.place)
        inputs = InputFiles(files)
        parsers = [Parser(place.url_of(), self.first_index, self.num_features) for place in inputs.places]
        scan = _Scan()
        for file, parser in enumerate(parsers):
            for piece, lines in _whole_lines(inputs, file, parser):
                scan.add(piece, lines, parser)
        width = self._width(scan)

        size = scan.rows * width * 8
        seconds = copying_seconds(scan.rows, size) + scan.text_bytes * _SECONDS_PER_TEXT_BYTE
        cuts = request.cut(scan.rows, seconds=seconds, output_bytes=max(size, scan.text_bytes))
        slices, in_turn = inputs.pack(_slices(inputs, scan, cuts), request)
        return Listing(
            slices=slices,
            read=partial(
                _read,
                inputs.places,
                [replace(parser, num_features=width) for parser in parsers],
                np.int64 if scan.whole_labels else np.float64,
            ),
            fingerprint={
                "inputs": digest(inputs.identity),
                "LIBSVM options": digest(width, self.first_index),
            },
            sizes=[len(cut) for cut in cuts],
            ignored=ignored,
            needs=inputs.needed_by_workers(),
            in_turn=in_turn,
            in_memory=suits_threads(request, seconds),
        )

    def _width(self, scan: "_Scan") -> int:
        url = self.place.url_of()
        if not scan.rows:
            raise SourceError(f"{url!r} holds no rows. LIBSVM has one a line, like '1 3:0.5 7:2'.")
        if self.num_features:
            return self.num_features
        if scan.widest is None:
            raise SourceError(
                f"{url!r} has labels, but no index:value pair. If that is so, pass num_features."
            )
        size = scan.rows * scan.width * 8
        if size > max(_MAX_UNASKED_BYTES, scan.text_bytes * _MAX_UNASKED_GROWTH):
            parser, line_number = scan.widest
            raise parser.fault(
                line_number,
                f"its last index makes every row {scan.width:,} features wide, which is "
                f"{size / 2**30:,.0f} GiB in all. Correct it, or confirm with num_features={scan.width}.",
            )
        return scan.width


@dataclass
class _Scan:
    pieces: list[tuple[FilePiece, range]] = field(default_factory=list)  # each with the numbers of its rows
    rows: int = 0
    text_bytes: int = 0
    width: int = 0
    widest: tuple[Parser, int] | None = None  # a file and a line number
    whole_labels: bool = True

    def add(self, piece: FilePiece, lines: list[bytes], parser: Parser) -> None:
        first_row = self.rows
        for line in data_lines(lines, piece.first):
            self.rows += 1
            self.whole_labels &= type(parser.label(line)) is int
            if (width := parser.width(line)) > self.width:
                self.width, self.widest = width, (parser, line.number)
        self.text_bytes += piece.end - piece.start
        if self.rows > first_row:
            self.pieces.append((piece, range(first_row, self.rows)))


def _files_at(place: Folder) -> tuple[list[tuple[Folder, Entry]], int]:
    """Return the files to read, and how many were left out, such as Spark's `_SUCCESS`."""
    entry = entry_of(place)
    if not entry.is_folder:
        return [(place, entry)], 0
    found = sorted(place.walk())
    shown = [entry for entry in found if not any(part[0] in "._" for part in entry.name.split("/"))]
    return [(place.child(entry.name), entry) for entry in shown], len(found) - len(shown)


def _whole_lines(inputs: InputFiles, file: int, parser: Parser) -> Iterator[tuple[FilePiece, list[bytes]]]:
    """Yield a file in pieces that end where a line does, each with its lines."""
    pending = bytearray()
    start, line_number = 0, 1
    blocks = inputs.blocks(file)
    while (block := next(blocks, b"")) or pending:
        pending += block
        if b"\0" in block:
            raise parser.fault(
                line_number - 1 + len(pending[: pending.index(0) + 1].splitlines()),
                "this is binary data or UTF-16. Give UTF-8 text, plain or compressed with gzip, bzip2 or xz.",
            )
        # A carriage return at the very end may be the first half of a line break.
        after_lines = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1
        if after_lines or not block:
            size = len(pending) - len(block) + after_lines
            lines = bytes(pending[:size]).splitlines()
            yield FilePiece(file, start, start + size, line_number), lines
            del pending[:size]
            start, line_number = start + size, line_number + len(lines)
        elif len(pending) > _MAX_LINE_BYTES:
            raise parser.fault(line_number, "it is longer than the limit of 256 MiB. Give one row a line.")


def _slices(inputs: InputFiles, scan: _Scan, cuts: Sequence[range]) -> list[list[FilePiece]]:
    starts = [cut.start for cut in cuts]
    slices: list[list[FilePiece]] = [[] for _ in cuts]
    for piece, rows in scan.pieces:
        after_first = bisect_right(starts, rows.start)
        inner = [start - rows.start for start in starts[after_first : bisect_left(starts, rows.stop)]]
        for number, part in enumerate(_split(inputs, piece, inner) if inner else [piece], after_first - 1):
            slices[number].append(part)
    return slices


def _split(inputs: InputFiles, piece: FilePiece, before_rows: Sequence[int]) -> list[FilePiece]:
    lines = inputs.read(piece).splitlines(keepends=True)
    offsets = list(accumulate(map(len, lines), initial=piece.start))
    line_of_row = [line.number for line in data_lines(lines, 0)]
    bounds = [0, *(line_of_row[row] for row in before_rows), len(lines)]
    return [FilePiece(piece.file, offsets[a], offsets[b], piece.first + a) for a, b in pairwise(bounds)]


def _read(places: Sequence[Folder], parsers: Sequence[Parser], label_type: Any, part: Any) -> Iterator[Chunk]:
    for piece, text in contents(places, part):
        parser = parsers[piece.file]
        name = parser.url.rpartition("/")[2]
        lines = list(data_lines(text.splitlines(), piece.first))
        for line, features in zip(lines, parser.features(lines), strict=True):
            label = label_type(parser.label(line))
            yield Chunk.of_row(f"{name}, line {line.number}", {"features": features, "label": label})
