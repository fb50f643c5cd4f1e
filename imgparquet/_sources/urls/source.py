"""`from_urls`: the images that a table's URLs point to, with the table's other columns."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from itertools import accumulate, compress
from math import ceil, inf, prod
from operator import attrgetter
from typing import Any, NamedTuple

from imgparquet._build.chunk import Chunk
from imgparquet._build.known import Known
from imgparquet._build.source import MAX_SLICE_BYTES, Listing, Origin, Request, Source
from imgparquet._check import column_name, flag, is_real, whole_number
from imgparquet._digests.fingerprint import digest
from imgparquet._fs.folder import StorageOptions
from imgparquet._images.options import DEFAULT_MAX_PIXELS
from imgparquet._schema.unischema import Hint
from imgparquet._sources.image_chunks import ImageSettings, image_settings
from imgparquet._sources.streamed_images import decode_stream, own_columns, settings_digest, shuffled
from imgparquet._sources.urls.rules import WebOptions, storable_url
from imgparquet._sources.urls.url_table import (
    MemoryRows,
    TablePiece,
    UrlTable,
    open_url_table,
    storable,
    url_text,
)
from imgparquet._tables.reading import check_table
from imgparquet._tables.table import Table, free_name
from imgparquet.errors import MissingExtraError, OptionError, SourceError

_MAX_CONNECTIONS = 4096
# A task waits for its first answers and for its slowest URL, so it must be long enough to make up for both.
_LEAST_SLICE_ROWS, _MOST_SLICE_ROWS, _ENOUGH_SLICES = 500, 10_000, 64
_USUAL_FILE_BYTES, _USUAL_PIXELS = 150_000, 600 * 600
_STORED_BYTES_PER_PIXEL = {"array": 3, "png": 1.8, "jpeg": 0.45}
_STRANGERS = 8


def from_urls(
    table: Any,
    *,
    url_column: str | None = None,
    timeout: float = 30,
    connections: int = 64,
    allow_private: bool = False,
    size: int | Sequence[int] | None = None,
    fit: str = "crop",
    color: str = "rgb",
    store: str = "array",
    shuffle: bool = True,
    seed: int = 0,
    geometry: bool = False,
    exif: bool = True,
    max_pixels: int = DEFAULT_MAX_PIXELS,
    quality: int = 90,
    storage_options: StorageOptions = None,
) -> Source:
    """Download the image of each row of a table, and keep the table's columns. `path` is the URL.

    The table is a Parquet, CSV, TSV, JSON Lines or text file, a glob of them, a folder of Parquet files, a
    DataFrame, a Dataset or a list of URLs. A dead link is rejected with its status, and an outage fails the
    build. Passwords and signatures are never stored. The other options are those of `from_images`.

    Args:
        url_column: The column of URLs, where that is not evident.
        timeout: The seconds that one attempt at a URL may take in all.
        connections: How many downloads each task runs at once. One host gets at most half of them.
        allow_private: Also fetch from loopback, private and link-local addresses.
        storage_options: For the table's filesystem.
    """
    settings = image_settings(size, fit, color, store, shuffle, seed, geometry, exif, max_pixels, quality)
    if not is_real(timeout) or not 0 < timeout < inf:
        raise OptionError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    web = WebOptions(
        float(timeout),
        whole_number("connections", connections, 1, _MAX_CONNECTIONS),
        flag("allow_private", allow_private, takes_numbers=False),
    )
    column = None if url_column is None else column_name("url_column", url_column)
    source = _checked_table(table, storage_options)
    if not find_spec("aiohttp"):
        raise MissingExtraError('from_urls needs an HTTP client. Run: pip install "imgparquet[urls]"')
    return Source(_Urls(settings, source, column, web))


def _checked_table(table: Any, storage_options: StorageOptions) -> Any:
    if not isinstance(table, list | tuple):
        return check_table(table, "from_urls", storage_options)
    if not all(isinstance(url, str | None) for url in table):
        advice = (
            "For several files, give a glob." if isinstance(table[0], os.PathLike) else "Give a DataFrame."
        )
        raise OptionError(f"A list for from_urls holds the images' URLs, as text. {advice}")
    return Table("the list", {"url": list(table)})


@dataclass(frozen=True)
class _Urls(Origin):
    settings: ImageSettings
    table: Any
    url_column: str | None
    web: WebOptions

    lists_many_files = True

    def list(self, request: Request) -> Listing:
        table, seed = open_url_table(self.table, self.url_column), self.settings.seed
        pieces = [piece for piece in table.pieces if len(piece)]
        if not pieces:
            raise SourceError("The table has no rows. It needs one for each URL.")
        if isinstance(held := pieces[0], MemoryRows) and seed is not None:
            paths = [storable_url(url_text(url)) for url in held.columns[table.url_column]]
            pieces = [held.take(shuffled(range(len(held)), paths.__getitem__, seed))]
        starts = [0, *accumulate(map(len, pieces))]
        count = starts[-1]
        cuts = Request(request.num_slices or self._slices(count)).cut(count, seconds=0, output_bytes=0)
        cuts = shuffled(cuts, repr, seed)
        spread = sorted({n * (count - 1) // (_STRANGERS - 1) for n in range(_STRANGERS)})
        strangers = [part for row in spread for part in _parts(pieces, starts, range(row, row + 1))]
        names = self._stored_names(table)
        renamed = [
            f"The table's column {old!r} is stored as {new!r}." for old, new in names.items() if old != new
        ]
        known = request.known.for_tasks() if request.known else None
        return Listing(
            slices=[_parts(pieces, starts, cut) for cut in cuts],
            read=_UrlChunks(self.settings, self.web, table.url_column, names, strangers, known),
            fingerprint={
                "inputs": digest(table.identity, table.url_column),
                "image options": settings_digest(self.settings),
                "allow_private": str(self.web.allow_private),
            },
            sizes=[len(cut) for cut in cuts],
            hints={names[name]: hint for name, hint in table.hints.items() if name in names}
            | {"image": Hint(codec=self.settings.codec)},
            notes=table.notes + renamed,
            needs=table.needs,
        )

    def _slices(self, count: int) -> int:
        size, store = self.settings.decoding.size, self.settings.store
        pixels = prod(size) if size else _USUAL_PIXELS
        row_bytes = _USUAL_FILE_BYTES if store == "original" else pixels * _STORED_BYTES_PER_PIXEL[store]
        most = min(_MOST_SLICE_ROWS, max(_LEAST_SLICE_ROWS, MAX_SLICE_BYTES / row_bytes))
        # A power of two divides evenly among most numbers of cores.
        even = 2 ** (max(1, count // _LEAST_SLICE_ROWS).bit_length() - 1)
        return max(min(even, _ENOUGH_SLICES), ceil(count / most))

    def _stored_names(self, table: UrlTable) -> dict[str, str]:
        """A column makes way for one of ours. If it is the URLs', `path` holds them already."""
        ours, names = own_columns(self.settings), {}
        for name in table.columns:
            stored = free_name(name, ours, table.columns)
            if name != table.url_column or stored == name:
                names[name] = stored
        return names


def _parts(pieces: Sequence[TablePiece], starts: list[int], rows: range) -> list[TablePiece]:
    first, last = (bisect_right(starts, row) - 1 for row in (rows[0], rows[-1]))
    return [
        pieces[n].part(max(0, rows.start - starts[n]), rows.stop - starts[n]) for n in range(first, last + 1)
    ]


class _UrlRow(NamedTuple):
    url: str
    path: str  # the URL without its secrets
    values: list[Any]  # to store


@dataclass(frozen=True)
class _UrlChunks:
    settings: ImageSettings
    web: WebOptions
    url_column: str
    names: dict[str, str]  # by which the table's columns are stored
    strangers: list[TablePiece]  # single rows, to try when none of a task's own URLs answers
    known: Known | None

    def __call__(self, pieces: list[TablePiece]) -> Iterator[Chunk]:
        from imgparquet._sources.urls.downloads import downloads

        rows = shuffled(self._rows(pieces), attrgetter("path"), self.settings.seed)
        names = list(self.names.values())
        if self.known and (key := self.known.column) in ("path", *names):
            paths = [row.path for row in rows]
            keys = paths if key == "path" else [row.values[names.index(key)] for row in rows]
            is_known = self.known.holds(keys, paths)
            yield Chunk({}, (), filtered=int(is_known.sum()))
            rows = list(compress(rows, ~is_known))
        strangers = cache(lambda: [row.url for row in self._rows(self.strangers)])
        with closing(downloads([row.url for row in rows], self.web, strangers)) as files:
            images = ((row.path, data, row.values) for row, data in zip(rows, files, strict=True))
            yield from decode_stream(self.settings, images, names)

    def _rows(self, pieces: list[TablePiece]) -> list[_UrlRow]:
        rows = []
        for piece in pieces:
            columns = piece.read()
            urls = [url_text(cell) for cell in columns[self.url_column]]
            paths = [storable_url(url) for url in urls]
            stored = [paths if name == self.url_column else storable(columns[name]) for name in self.names]
            rows += [
                _UrlRow(url, path, values) for url, path, *values in zip(urls, paths, *stored, strict=True)
            ]
        return rows
