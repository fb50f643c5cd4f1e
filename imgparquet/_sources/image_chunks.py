"""The decode stage of every source of images: its settings, and the task's way from a slice to chunks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, repeat
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from imgparquet._build.chunk import CHUNK_BYTES, Chunk, Doubt, Rejection, Values
from imgparquet._check import flag, one_of, whole_number
from imgparquet._images.geometry import affine
from imgparquet._images.options import DecodeOptions, decode_options
from imgparquet._schema.codecs import Codec, CompressedImageCodec, NdarrayCodec, image_file_codec
from imgparquet._schema.original import remember_file
from imgparquet._sources.fetching import Fetched, File, FileFetcher, files_in, numbers_in, path_of
from imgparquet.errors import ImageError, MissingExtraError, OptionError

if TYPE_CHECKING:
    from imgparquet._images.decode import Decoded
    from imgparquet._tables.table import Table

_FILES_AT_ONCE = 1024
_PHOTOS_AT_ONCE, _PHOTOS_AT_ONCE_BYTES = 16, 64 * 2**20
# A file, and its pixels if they were decoded together with others.
_Ready = tuple[Fetched, "Decoded | None"]
_STORES = ("array", "original", "jpeg", "png")


@dataclass(frozen=True)
class ImageSettings:
    """The options that all sources of images take."""

    decoding: DecodeOptions
    store: str
    codec: Codec
    seed: int | None  # None keeps the listed order
    geometry: bool
    mask_fill: int


def image_settings(
    *, store: str, quality: int, shuffle: bool, seed: int, geometry: bool, mask_fill: int, **decoding: Any
) -> ImageSettings:
    options = decode_options(**decoding)
    seed = whole_number("seed", seed)
    return ImageSettings(
        options,
        store,
        _codec(store, options, quality),
        seed if flag("shuffle", shuffle, takes_numbers=False) else None,
        flag("geometry", geometry, takes_numbers=False),
        whole_number("mask_fill", mask_fill, -(2**31), 2**31 - 1),
    )


@dataclass(frozen=True)
class ImageChunks:
    """Reads a slice of an inventory. It goes to workers, so it holds no listing."""

    settings: ImageSettings
    fetchers: dict[str, FileFetcher]  # for "image", and perhaps "mask"
    others: "Table | None"  # attached columns; a slice's "row" says which of their rows is each image's

    def __call__(self, part: pa.Table) -> Iterator[Chunk]:
        from imgparquet._images.together import SMALL_BYTES, decode_small_pngs

        files = files_in(part, "image")
        images = self.fetchers["image"].fetch(files)
        masks = (
            self.fetchers["mask"].fetch(files_in(part, "mask")) if "mask" in self.fetchers else repeat(None)
        )
        needs_only_pixels = self.settings.store != "original" and "mask" not in self.fetchers
        for start in range(0, len(files), _FILES_AT_ONCE):
            some = files[start : start + _FILES_AT_ONCE]
            rows, stack = part.slice(start, len(some)), None
            fetched: Iterable[Fetched] = islice(images, len(some))
            largest = numbers_in(rows, "image size").max()
            if needs_only_pixels and largest <= SMALL_BYTES:
                fetched = list(fetched)
                stack = decode_small_pngs(fetched, self.settings.decoding)
            if stack is None:
                ready = (
                    self._decoded_ahead(fetched, largest)
                    if needs_only_pixels
                    else ((data, None) for data in fetched)
                )
                yield from self._one_by_one(zip(some, ready, masks, strict=False), rows)
            else:
                paths, sizes = [path_of(file.name) for file in some], [stack.shape[1:3]] * len(some)
                yield self._chunk(stack, _Unchunked(list(range(len(some))), paths, sizes), rows)

    def _decoded_ahead(self, fetched: Iterable[Fetched], largest: int) -> Iterator[_Ready]:
        from imgparquet._images.together import decode_photos

        options, remaining = self.settings.decoding, iter(fetched)
        count = _PHOTOS_AT_ONCE_BYTES // max(1, largest, 3 * prod(options.size)) if options.size else 1
        while some := list(islice(remaining, max(1, min(count, _PHOTOS_AT_ONCE)))):
            yield from zip(some, decode_photos(some, options), strict=True)

    def _one_by_one(
        self, fetched: Iterable[tuple[File, _Ready, Fetched | None]], part: pa.Table
    ) -> Iterator[Chunk]:
        from imgparquet._images.decode import decode

        options, keeps_files = self.settings.decoding, self.settings.store == "original"
        images: list[np.ndarray] = []
        pending, size = _Unchunked(), 0
        for position, (file, (data, ready), mask) in enumerate(fetched):
            path = path_of(file.name)
            try:
                if isinstance(data, ImageError):
                    raise data
                pixels, original_size, revised, doubt = ready or decode(data, options)
                if mask is not None:
                    size += self._add_mask(pending, mask, path, original_size)
            except (ImportError, MemoryError) as error:
                raise _cannot_decode(error, f"{path!r}{' or its mask' * (mask is not None)}") from error
            except ImageError as error:
                pending.rejections.append(Rejection(path, str(error)))
            else:
                images.append(remember_file(pixels, data, options, revised) if keeps_files else pixels)
                pending.paths.append(path)
                pending.positions.append(position)
                pending.original_sizes.append(original_size)
                size += pixels.nbytes
                if doubt:
                    pending.doubts.append(Doubt(path, doubt))
            # Files count as well as pixels, so that a task soon notices when its build has been stopped.
            size += file.size
            if size >= CHUNK_BYTES:
                yield self._chunk(images, pending, part)
                images, pending, size = [], _Unchunked(), 0
        yield self._chunk(images, pending, part)

    def _add_mask(self, pending: "_Unchunked", data: Fetched, path: str, image_size: tuple[int, int]) -> int:
        """Return the size of the decoded mask."""
        from imgparquet._images.masks import decode_mask

        try:
            if isinstance(data, ImageError):
                raise data
            mask, doubt = decode_mask(
                data, self.settings.decoding, image_size=image_size, fill=self.settings.mask_fill
            )
        except MissingExtraError:
            raise
        except ImageError as error:
            # The reason stands beside the image's name, so it must say which file is at fault.
            reason = str(error)
            raise ImageError(reason if "mask" in reason else f"its mask is unusable: {reason}") from error
        pending.masks.append(mask)
        if doubt:
            pending.doubts.append(Doubt(path, doubt))
        return mask.nbytes

    def _chunk(self, images: Values, pending: "_Unchunked", part: pa.Table) -> Chunk:
        columns: dict[str, Values] = {"image": images, "path": pending.paths}
        if "label" in part.column_names:
            columns["label"] = numbers_in(part, "label")[pending.positions]
        if "mask" in self.fetchers:
            columns["mask"] = pending.masks
        if self.settings.geometry:
            columns["original_size"] = np.array(pending.original_sizes, np.int64)
            columns["affine"] = np.array(
                [affine(size, self.settings.decoding) for size in pending.original_sizes]
            )
        if self.others:
            rows = [self.others.row(row) for row in numbers_in(part, "row")[pending.positions]]
            columns |= {name: [row[name] for row in rows] for name in self.others.columns}
        return Chunk(columns, pending.paths, pending.rejections, pending.doubts)


@dataclass(slots=True)
class _Unchunked:
    """What goes with the images that a task has decoded since its last chunk."""

    positions: list[int] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    original_sizes: list[Any] = field(default_factory=list)
    masks: list[np.ndarray] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)


def _cannot_decode(error: ImportError | MemoryError, what: str) -> Exception:
    if isinstance(error, ImportError):
        return MissingExtraError(
            f"Cannot decode {what}: {error}. "
            "To build without that decoder, give a glob or a list that leaves such files out."
        )
    return MemoryError(
        f"Memory ran out while decoding {what}. Allow the build more "
        "memory or fewer workers, or lower max_pixels to leave out the largest images."
    )


def _codec(store: str, options: DecodeOptions, quality: int) -> Codec:
    one_of("store", store, _STORES)
    whole_number("quality", quality, 0, 100)
    if store == "jpeg" and options.color == "rgba":
        raise OptionError('A JPEG has no alpha, so color="rgba" needs store="png", "array" or "original".')
    if store == "original":
        return image_file_codec(options)
    if store == "array":
        return NdarrayCodec()
    return CompressedImageCodec("jpeg", quality) if store == "jpeg" else CompressedImageCodec("png")
