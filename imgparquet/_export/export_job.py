"""One export: what its columns mean, its rows, a bounded number at a time, and an account of what became of them."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from imgparquet._fs.folder import Folder
from imgparquet._fs.retry import with_retries
from imgparquet._images.encode import encode_image
from imgparquet._interop.image_codecs import HuggingFaceImageCodec
from imgparquet._read.dataset import Dataset, view_of
from imgparquet._schema.codecs import Codec, ImageFileCodec, MixedCodec, codecs_in
from imgparquet._schema.decoding import Column
from imgparquet._schema.roles import (
    channels_last,
    class_names,
    fields_of_kind,
    image_fields,
    label_field,
    path_field,
)
from imgparquet._schema.unischema import Unischema, UnischemaField
from imgparquet._text import some_of
from imgparquet.errors import ColumnError, ImageError, ImgParquetError, SchemaError

_PORTION_BYTES = 2**24
_MOST_PORTION_ROWS = 4096


@dataclass(frozen=True)
class Roles:
    """What the columns mean in this export."""

    images: dict[str, UnischemaField]  # the main image first
    label: str | None
    path: str | None
    class_names: dict[str, list[str]]  # by column; no name stands twice

    @classmethod
    def of(cls, schema: Unischema, image_column: str | None, label_column: str | None) -> "Roles":
        fields = schema.fields
        if unknown := [
            name for name in (image_column, label_column) if name is not None and name not in fields
        ]:
            raise ColumnError(f"There is no column {unknown[0]!r}. The columns are {some_of(fields, 30)}.")
        chosen = [fields[image_column]] if image_column else []
        images = list(filter(_fits_a_file, [*chosen, *image_fields(schema), *fields_of_kind(schema, "mask")]))
        if not images or (chosen and not _fits_a_file(chosen[0])):
            subject = f"Column {image_column!r} holds no" if image_column else "The dataset has no column of"
            raise SchemaError(
                f"{subject} uint8 or uint16 images. Name one of two or three dimensions with --image-column, "
                "or make one with from_dataset(ds).map(...)."
            )
        label = fields[label_column] if label_column else label_field(schema)
        path = path_field(schema) or fields.get(f"{images[0].name}.origin")
        return cls(
            images={field.name: field for field in images},
            label=label.name if label else None,
            path=path.name if path and not path.shape else None,
            class_names={name: class_names(field) for name, field in fields.items() if field.classes},
        )

    @property
    def image(self) -> str:
        return next(iter(self.images))


@dataclass(frozen=True)
class Portion:
    rows: range
    values: dict[str, Column]
    files: dict[str, list[bytes | None]]  # image columns, encoded

    def column(self, name: str | None) -> Any:
        """Return a column's values, or nulls for one that the dataset lacks."""
        return [None] * len(self.rows) if name is None else self.values[name]


@dataclass
class ExportJob:
    ds: Dataset
    destination: Folder
    roles: Roles
    rows: int = 0
    notes: list[str] = dataclasses.field(default_factory=list)
    created: set[str] = dataclasses.field(default_factory=set)  # names at the top of the destination

    def portions(self, decoded: list[str], encoded: list[str]) -> Iterator[Portion]:
        """Yield all rows: some columns as values, and some image columns as the bytes of files."""
        stored = [name for name in encoded if self._keeps_files(name)]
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
                yield Portion(rows, values, files)
                progress.update(len(rows))
                # Rows can be of any size, so portions grow only as far as those just seen allow.
                start = rows.stop
                count = min(_PORTION_BYTES * count // (size + 1) + 1, 2 * count, _MOST_PORTION_ROWS)

    def _keeps_files(self, name: str) -> bool:
        field = self.ds.schema.fields[name]
        if isinstance(field.codec, MixedCodec) and field.classes is not None:
            return False  # its members' files hold their own class numbers
        return all(map(self._keeps_files_of, codecs_in(field.codec)))

    def _keeps_files_of(self, codec: Codec) -> bool:
        if isinstance(codec, ImageFileCodec):
            # Masks, boxes and an affine matrix describe the image as it is read, and not the original.
            fields = self.ds.schema.fields
            if "boxes" in fields:
                return codec.size is None and codec.exif
            return codec.size is None or (len(self.roles.images) == 1 and "affine" not in fields)
        return codec._holds_files or isinstance(codec, HuggingFaceImageCodec)

    def label_names(self, portion: Portion) -> list[str | None]:
        names = dict(enumerate(self.roles.class_names.get(self.roles.label or "", [])))
        labels = portion.column(self.roles.label)
        return [None if label is None else names.get(label, str(label)) for label in labels]

    def note_left_out(self, names: list[str]) -> None:
        if names:
            self.notes.append(f"This format has no place for the columns {', '.join(map(repr, names))}.")

    def write_files(self, files: list[tuple[str, bytes]]) -> None:
        self.created.update(name.partition("/")[0] for name, _ in files)
        self.destination.each(lambda file: _write_new(self.destination, *file), files)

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
            return (
                None if value is None else encode_image(channels_last(self.roles.images[name], value), "png")
            )
        except ImageError as error:
            raise SchemaError(f"Column {name!r} of row {row} cannot be exported: {error}.") from None


def _write_new(folder: Folder, name: str, data: bytes) -> None:
    path = folder.local_path(name)
    if path is None:
        folder.write(name, data)
        return

    # `Folder.write` waits for the disk, which would take most of the time. "x" also refuses a link.
    def write() -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "xb") as stream:
            stream.write(data)

    with_retries("write", path, write)


def _fits_a_file(field: UnischemaField) -> bool:
    """Other types stay arrays, since no image file would hold them exactly."""
    is_stack = (
        field.name == "masks"
        and len(field.shape) == 3
        and field.shape[0] is None
        and field.shape[2] not in (1, 3, 4)
    )
    return not is_stack and len(field.shape) in (2, 3) and field.numpy_dtype in (np.uint8, np.uint16)


def _size_of(column: Any) -> int:
    if isinstance(column, np.ndarray) and column.dtype != object:
        return column.nbytes
    return sum(len(v) if isinstance(v, bytes | str) else getattr(v, "nbytes", 8) for v in column)
