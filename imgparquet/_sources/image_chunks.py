"""The decode stage of every source of images: its settings, and the task's way from a slice to chunks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from imgparquet._build.chunk import CHUNK_BYTES, Chunk, Doubt, Rejection, Values, weight_of
from imgparquet._check import flag, one_of, whole_number
from imgparquet._images.geometry import affine
from imgparquet._images.options import DecodeOptions, decode_options
from imgparquet._schema.buffers import numbers_in
from imgparquet._schema.codecs import Codec, CompressedImageCodec, NdarrayCodec, image_file_codec
from imgparquet._schema.original import remember_file
from imgparquet._sources.attachments import Attachment, Subject
from imgparquet._sources.fetching import Fetched, FileFetcher, files_in, path_of
from imgparquet.errors import ImageError, MissingExtraError, OptionError

if TYPE_CHECKING:
    from imgparquet._images.decode import Decoded
    from imgparquet._tables.table import Table

KEPT = "column "  # starts the names of the columns that go from a slice into the rows as they are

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
    fetchers: dict[str, FileFetcher]  # for "image", and for what the attachments fetch
    others: "Table | None"  # attached columns; a slice's "row" says which of their rows is each image's
    attachments: Sequence[Attachment] = ()

    def __call__(self, part: pa.Table) -> Iterator[Chunk]:
        from imgparquet._images.together import SMALL_BYTES, decode_small_pngs

        files = files_in(part, "image")
        images = self.fetchers["image"].fetch(files)
        attached = [iter(attachment.inputs(part, self.fetchers)) for attachment in self.attachments]
        needs_only_pixels = self.settings.store != "original" and not self.attachments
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
                    if self.settings.store != "original" and "mask" not in self.fetchers
                    else ((data, None) for data in fetched)
                )
                yield from self._one_by_one(zip(some, ready, *attached, strict=False), rows)
            else:
                paths, sizes = [path_of(file.name) for file in some], [stack.shape[1:3]] * len(some)
                yield self._chunk(stack, _Unchunked(list(range(len(some))), paths, sizes), rows)

    def _decoded_ahead(self, fetched: Iterable[Fetched], largest: int) -> Iterator[_Ready]:
        from imgparquet._images.together import decode_photos

        options, remaining = self.settings.decoding, iter(fetched)
        count = _PHOTOS_AT_ONCE_BYTES // max(1, largest, 3 * prod(options.size)) if options.size else 1
        while some := list(islice(remaining, max(1, min(count, _PHOTOS_AT_ONCE)))):
            yield from zip(some, decode_photos(some, options), strict=True)

    def _one_by_one(self, fetched: Iterable[tuple[Any, ...]], part: pa.Table) -> Iterator[Chunk]:
        """`fetched` has each image's file, what is ready of it, and an input for each attachment."""
        from imgparquet._images.decode import decode

        options, keeps_files = self.settings.decoding, self.settings.store == "original"
        images: list[np.ndarray] = []
        pending, size = _Unchunked(), 0
        for position, (file, (data, ready), *inputs) in enumerate(fetched):
            path = path_of(file.name)
            try:
                if isinstance(data, ImageError):
                    raise data
                decoded = ready or decode(data, options)
                if inputs:
                    size += self._attach(pending, inputs, path, Subject(data, options, decoded))
            except (ImportError, MemoryError) as error:
                raise _cannot_decode(
                    error, f"{path!r}{' or its mask' * ('mask' in self.fetchers)}"
                ) from error
            except ImageError as error:
                pending.rejections.append(Rejection(path, str(error)))
            else:
                pixels = decoded.pixels
                images.append(
                    remember_file(pixels, data, options, decoded.revised) if keeps_files else pixels
                )
                pending.paths.append(path)
                pending.positions.append(position)
                pending.original_sizes.append(decoded.original_size)
                size += pixels.nbytes
                if decoded.doubt:
                    pending.doubts.append(Doubt(path, decoded.doubt))
            # Files count as well as pixels, so that a task soon notices when its build has been stopped.
            size += file.size
            if size >= CHUNK_BYTES:
                yield self._chunk(images, pending, part)
                images, pending, size = [], _Unchunked(), 0
        yield self._chunk(images, pending, part)

    def _attach(self, pending: "_Unchunked", inputs: Sequence[Any], path: str, image: Subject) -> int:
        """Return the size of the attached values."""
        values: dict[str, Any] = {}
        doubts: list[str] = []
        for attachment, given in zip(self.attachments, inputs, strict=True):
            values |= attachment.values(given, image, doubts)
        for name, value in values.items():
            pending.attached.setdefault(name, []).append(value)
        pending.doubts += [Doubt(path, doubt) for doubt in doubts]
        return weight_of(values.values())

    def _chunk(self, images: Values, pending: "_Unchunked", part: pa.Table) -> Chunk:
        columns: dict[str, Values] = {"image": images, "path": pending.paths}
        if "label" in part.column_names:
            columns["label"] = numbers_in(part, "label")[pending.positions]
        columns |= pending.attached
        for name in part.column_names:
            if name.startswith(KEPT):
                columns[name.removeprefix(KEPT)] = _kept_values(part, name, pending.positions)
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
    attached: dict[str, list[Any]] = field(default_factory=dict)
    rejections: list[Rejection] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)


def _kept_values(part: pa.Table, name: str, positions: list[int]) -> Values:
    """Return numbers, text, or arrays of class numbers, which a slice holds as bytes."""
    column = part[name]
    if column.type == pa.large_string():
        return [column[position].as_py() for position in positions]
    if column.type == pa.large_binary():
        return [np.frombuffer(column[position].as_py(), np.int64).copy() for position in positions]
    return numbers_in(part, name)[positions]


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
