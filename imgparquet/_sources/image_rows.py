"""The task's half of `from_images`: a slice of the listing, and the rows that it gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from imgparquet._build.chunk import Chunk, Doubt, Rejection
from imgparquet._images.geometry import affine
from imgparquet._images.options import DecodeOptions
from imgparquet._schema.original import remember_file
from imgparquet._sources.files import Fetched, Fetcher, File, path_of
from imgparquet.errors import ImageError, MissingExtraError

if TYPE_CHECKING:
    from imgparquet._tables.table import Table


@dataclass(frozen=True)
class ImageRows:
    images: Fetcher
    options: DecodeOptions
    keeps_files: bool
    geometry: bool
    masks: Fetcher | None
    mask_fill: int
    others: "Table | None"  # the label table's other columns

    def make_slice(
        self, images: Sequence[File], masks: Sequence[File], numbers: dict[str, np.ndarray]
    ) -> pa.Table:
        """`numbers` may hold each image's "label", and its "row" in `others`."""
        columns = _file_columns("image", images, self.images)
        if self.masks:
            columns |= _file_columns("mask", masks, self.masks)
        columns |= {name: _number_column(values) for name, values in numbers.items()}
        return pa.Table.from_arrays(list(columns.values()), names=list(columns))

    def __call__(self, part: pa.Table) -> Iterator[Chunk]:
        from imgparquet._images.decode import decode

        files = _files_in(part, "image", self.images)
        masks = self.masks.fetch(_files_in(part, "mask", self.masks)) if self.masks else repeat(None)
        labels, rows = (
            np.array(part[name].to_pylist()) if name in part.column_names else repeat(None)
            for name in ("label", "row")
        )
        options = self.options
        for file, data, mask, label, row in zip(
            files, self.images.fetch(files), masks, labels, rows, strict=False
        ):
            path = path_of(file.name)
            try:
                if isinstance(data, ImageError):
                    raise data
                pixels, size, revised, doubt = decode(data, options)
                image = remember_file(pixels, data, options, revised) if self.keeps_files else pixels
                values: dict[str, Any] = {"image": image, "path": path}
                if label is not None:
                    values["label"] = label
                mask_doubt = None
                if mask is not None:
                    values["mask"], mask_doubt = self._decode_mask(mask, size)
            except ImportError as error:
                raise MissingExtraError(
                    f"Cannot decode {path!r}{' or its mask' * bool(mask)}: {error}. "
                    "To build without that decoder, give a glob or a list that leaves such files out."
                ) from None
            except MemoryError as error:
                raise MemoryError(
                    f"Memory ran out while decoding {path!r}{' or its mask' * bool(mask)}. Allow the build more "
                    "memory or fewer workers, or lower max_pixels to leave out the largest images."
                ) from error
            except ImageError as error:
                yield Chunk({}, (), [Rejection(path, str(error))])
                continue
            if self.geometry:
                values.update(original_size=np.array(size, np.int64), affine=affine(size, options))
            if self.others and row is not None:
                values.update(self.others.row(row))
            if doubt or mask_doubt:
                yield Chunk({}, (), doubts=[Doubt(path, reason) for reason in (doubt, mask_doubt) if reason])
            yield Chunk.of_row(path, values)

    def _decode_mask(self, data: Fetched, image_size: tuple[int, int]) -> tuple[np.ndarray, str | None]:
        from imgparquet._images.masks import decode_mask

        try:
            if isinstance(data, ImageError):
                raise data
            return decode_mask(data, self.options, image_size=image_size, fill=self.mask_fill)
        except MissingExtraError:
            raise
        except ImageError as error:
            # The reason stands beside the image's name, so it must say which file is at fault.
            reason = str(error)
            raise ImageError(reason if "mask" in reason else f"its mask is unusable: {reason}") from error


def _file_columns(role: str, files: Sequence[File], fetcher: Fetcher) -> dict[str, pa.Array]:
    # Arrays are made from buffers, because `pa.array` imports pandas.
    # Surrogates pass as they are, so that each name comes back the same under any locale.
    names = [file.name.encode("utf-8", "surrogatepass") for file in files]
    offsets = np.cumsum([0, *map(len, names)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(names))]
    columns = {f"{role} name": pa.Array.from_buffers(pa.large_binary(), len(names), buffers)}
    for position, field in enumerate(fetcher.fields[1:], 1):
        columns[f"{role} {field}"] = _number_column(np.array([file[position] for file in files], np.int64))
    return columns


def _number_column(values: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def _files_in(part: pa.Table, role: str, fetcher: Fetcher) -> list[File]:
    names, *numbers = (part[f"{role} {field}"].to_pylist() for field in fetcher.fields)
    return list(map(File, (name.decode("utf-8", "surrogatepass") for name in names), *numbers))
