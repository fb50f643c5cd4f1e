"""One export: its rows, a bounded number at a time, and an account of what became of them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tqdm import tqdm

from imgparquet._fs.folder import Folder
from imgparquet._images.encode import encode_image
from imgparquet._interop.image_codecs import HuggingFaceImageCodec
from imgparquet._read.dataset import Dataset, view_of
from imgparquet._schema.codecs import CompressedImageCodec, ImageFileCodec
from imgparquet._schema.decoding import Column
from imgparquet.errors import ImageError, ImgParquetError, SchemaError

_CHUNK_BYTES = 2**24
_MOST_CHUNK_ROWS = 4096


@dataclass(frozen=True)
class Roles:
    """What the columns mean, which a schema does not say."""

    # The main image first, each with the function that makes a value (height, width, channels).
    images: dict[str, Callable[[np.ndarray], np.ndarray]]
    label: str | None
    path: str | None
    class_names: dict[str, list[str]]  # by column; no name stands twice

    @property
    def image(self) -> str:
        return next(iter(self.images))


@dataclass(frozen=True)
class Chunk:
    rows: range
    values: dict[str, Column]
    files: dict[str, list[bytes | None]]  # image columns, encoded


@dataclass
class ExportJob:
    ds: Dataset
    destination: Folder
    roles: Roles
    rows: int = 0
    notes: list[str] = field(default_factory=list)
    created: set[str] = field(default_factory=set)  # names at the top of the destination

    def chunks(self, decoded: list[str], encoded: list[str]) -> Iterator[Chunk]:
        """Yield all rows: some columns as values, and some image columns as the bytes of files."""
        stored = [name for name in encoded if self.keeps_files(name)]
        to_encode = [name for name in encoded if name not in stored]
        view = self.ds.select([*decoded, *to_encode]) if decoded or to_encode else None
        start, count = 0, 1
        with tqdm(total=len(self.ds), unit=" rows", disable=None, leave=False) as progress:
            while rows := range(start, min(start + count, len(self.ds))):
                values = {} if view is None else view[rows.start : rows.stop]
                files = {name: self._stored_files(name, rows) for name in stored}
                size = sum(map(_size_of, [*values.values(), *files.values()]))
                for name in to_encode:
                    files[name] = [
                        self._png(name, *pair) for pair in zip(rows, values.pop(name), strict=True)
                    ]
                yield Chunk(rows, values, files)
                progress.update(len(rows))
                # Rows can be of any size, so chunks grow only as far as those just seen allow.
                start = rows.stop
                count = min(_CHUNK_BYTES * count // (size + 1) + 1, 2 * count, _MOST_CHUNK_ROWS)

    def keeps_files(self, name: str) -> bool:
        codec = self.ds.schema.fields[name].codec
        if isinstance(codec, ImageFileCodec):
            # A mask or an affine matrix describes the resized image, and not the original.
            return codec.size is None or (
                len(self.roles.images) == 1 and "affine" not in self.ds.schema.fields
            )
        return isinstance(codec, CompressedImageCodec | HuggingFaceImageCodec)

    def column(self, chunk: Chunk, name: str | None) -> Any:
        return [None] * len(chunk.rows) if name is None else chunk.values[name]

    def label_names(self, chunk: Chunk) -> list[str | None]:
        names = dict(enumerate(self.roles.class_names.get(self.roles.label or "", [])))
        labels = self.column(chunk, self.roles.label)
        return [None if label is None else names.get(label, str(label)) for label in labels]

    def note_left_out(self, names: list[str]) -> None:
        if names:
            self.notes.append(f"This format has no place for the columns {', '.join(map(repr, names))}.")

    def remove_output(self) -> None:
        with suppress(ImgParquetError):
            for entry in self.destination.entries():
                if entry.name in self.created:
                    (self.destination.remove_tree if entry.is_folder else self.destination.remove)(entry.name)

    def _stored_files(self, name: str, rows: range) -> list[bytes | None]:
        cells = view_of(self.ds).stored_cells(name, np.arange(rows.start, rows.stop))
        return [cell["bytes"] if isinstance(cell, dict) else cell for cell in cells]

    def _png(self, name: str, row: int, value: np.ndarray | None) -> bytes | None:
        try:
            return None if value is None else encode_image(self.roles.images[name](value), "png")
        except ImageError as error:
            raise SchemaError(f"Column {name!r} of row {row} cannot be exported: {error}.") from None


def _size_of(column: Any) -> int:
    if isinstance(column, np.ndarray) and column.dtype != object:
        return column.nbytes
    return sum(len(v) if isinstance(v, bytes | str) else getattr(v, "nbytes", 8) for v in column)
