"""The decode stage of every source of images: its settings, and the way from files' bytes to chunks."""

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
from imgparquet._sources.attachments import Attachment, MaskFile, Subject
from imgparquet._sources.fetching import Fetched, File, FileFetcher, files_in, path_of
from imgparquet.errors import ImageError, MissingExtraError, OptionError

if TYPE_CHECKING:
    from imgparquet._images.decode import Decoded
    from imgparquet._tables.table import Table

KEPT = "column "  # starts the names of the columns that go from a slice into the rows as they are
FILES_AT_ONCE = 1024

_PHOTOS_AT_ONCE, _PHOTOS_AT_ONCE_BYTES = 16, 64 * 2**20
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
    size: int | Sequence[int] | None,
    fit: str,
    color: str,
    store: str,
    shuffle: bool,
    seed: int,
    geometry: bool,
    exif: bool,
    max_pixels: int,
    quality: int,
    mask_fill: int = 0,
) -> ImageSettings:
    """Check a source's options, which come in the order of its signature."""
    options = decode_options(size=size, fit=fit, color=color, exif=exif, max_pixels=max_pixels)
    seed = whole_number("seed", seed)
    return ImageSettings(
        options,
        store,
        _codec(store, options, quality),
        seed if flag("shuffle", shuffle, takes_numbers=False) else None,
        flag("geometry", geometry, takes_numbers=False),
        whole_number("mask_fill", mask_fill, -(2**31), 2**31 - 1),
    )


@dataclass(slots=True)
class DecodedFiles:
    """A few megabytes of images, and what goes with each."""

    images: Values = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # among the files that were given
    paths: list[str] = field(default_factory=list)
    original_sizes: list[Any] = field(default_factory=list)
    attached: dict[str, list[Any]] = field(default_factory=dict)
    rejections: list[Rejection] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)

    def geometry(self, settings: ImageSettings) -> dict[str, Values]:
        if not settings.geometry:
            return {}
        return {
            "original_size": np.array(self.original_sizes, np.int64),
            "affine": np.array([affine(size, settings.decoding) for size in self.original_sizes]),
        }

    def chunk(self, others: dict[str, Values]) -> Chunk:
        columns = {"image": self.images, "path": self.paths, **others}
        return Chunk(columns, self.paths, self.rejections, self.doubts)


@dataclass(frozen=True)
class ImageChunks:
    """Reads a slice of an inventory. It goes to workers, so it holds no listing."""

    settings: ImageSettings
    fetchers: dict[str, FileFetcher]  # for "image", and for what the attachments fetch
    others: "Table | None"  # attached columns; a slice's "row" says which of their rows is each image's
    attachments: Sequence[Attachment] = ()

    def __call__(self, part: pa.Table) -> Iterator[Chunk]:
        files = files_in(part, "image")
        contents = self.fetchers["image"].fetch(files)
        inputs = [iter(attachment.inputs(part, self.fetchers)) for attachment in self.attachments]
        for start in range(0, len(files), FILES_AT_ONCE):
            some = files[start : start + FILES_AT_ONCE]
            rows, fetched = part.slice(start, len(some)), islice(contents, len(some))
            for decoded in decode_files(self.settings, some, fetched, self.attachments, inputs):
                yield decoded.chunk(self._other_columns(decoded, rows))

    def _other_columns(self, decoded: DecodedFiles, part: pa.Table) -> dict[str, Values]:
        columns: dict[str, Values] = {}
        if "label" in part.column_names:
            columns["label"] = numbers_in(part, "label")[decoded.positions]
        columns |= decoded.attached
        for name in part.column_names:
            if name.startswith(KEPT):
                columns[name.removeprefix(KEPT)] = _kept_values(part, name, decoded.positions)
        columns |= decoded.geometry(self.settings)
        if self.others:
            rows = [self.others.row(row) for row in numbers_in(part, "row")[decoded.positions]]
            columns |= {name: [row[name] for row in rows] for name in self.others.columns}
        return columns


def decode_files(
    settings: ImageSettings,
    files: Sequence[File],
    contents: Iterable[Fetched],
    attachments: Sequence[Attachment] = (),
    inputs: Sequence[Iterator[Any]] = (),
) -> Iterator[DecodedFiles]:
    """Decode up to FILES_AT_ONCE files. For each, one of each attachment's `inputs` is taken."""
    from imgparquet._images.together import SMALL_BYTES, decode_small_pngs

    largest, needs_only_pixels = max([file.size for file in files]), settings.store != "original"
    if needs_only_pixels and not attachments and largest <= SMALL_BYTES:
        contents = list(contents)
        if (stack := decode_small_pngs(contents, settings.decoding)) is not None:
            paths, sizes = [path_of(file.name) for file in files], [stack.shape[1:3]] * len(files)
            return iter([DecodedFiles(stack, list(range(len(files))), paths, sizes)])
    ready: Iterable[tuple[Fetched, Decoded | None]] = ((data, None) for data in contents)
    if needs_only_pixels and not any(isinstance(attachment, MaskFile) for attachment in attachments):
        ready = _with_photos_decoded(contents, largest, settings.decoding)
    return _one_by_one(settings, attachments, zip(files, ready, *inputs, strict=False))


def _with_photos_decoded(
    contents: Iterable[Fetched], largest: int, options: DecodeOptions
) -> Iterator[tuple[Fetched, "Decoded | None"]]:
    from imgparquet._images.together import decode_photos

    remaining = iter(contents)
    count = _PHOTOS_AT_ONCE_BYTES // max(1, largest, 3 * prod(options.size)) if options.size else 1
    while some := list(islice(remaining, max(1, min(count, _PHOTOS_AT_ONCE)))):
        yield from zip(some, decode_photos(some, options), strict=True)


def _one_by_one(
    settings: ImageSettings, attachments: Sequence[Attachment], images: Iterable[tuple[Any, ...]]
) -> Iterator[DecodedFiles]:
    """Each of `images` is a file, its bytes and any pixels that are ready, and an input for each attachment."""
    from imgparquet._images.decode import decode

    options, keeps_files = settings.decoding, settings.store == "original"
    arrays: list[np.ndarray] = []
    done, size = DecodedFiles(arrays), 0
    for position, (file, (data, ready), *inputs) in enumerate(images):
        path = path_of(file.name)
        try:
            if isinstance(data, ImageError):
                raise data
            decoded = ready or decode(data, options)
            if inputs:
                size += _attach(
                    done, zip(attachments, inputs, strict=True), path, Subject(data, options, decoded)
                )
        except (ImportError, MemoryError) as error:
            has_mask = any(isinstance(attachment, MaskFile) for attachment in attachments)
            raise _cannot_decode(error, f"{path!r} or its mask" if has_mask else repr(path)) from error
        except ImageError as error:
            done.rejections.append(Rejection(path, str(error)))
        else:
            pixels = decoded.pixels
            arrays.append(remember_file(pixels, data, options, decoded.revised) if keeps_files else pixels)
            done.paths.append(path)
            done.positions.append(position)
            done.original_sizes.append(decoded.original_size)
            size += pixels.nbytes
            if decoded.doubt:
                done.doubts.append(Doubt(path, decoded.doubt))
        # Files count as well as pixels, so that a task soon notices when its build has been stopped.
        size += file.size
        if size >= CHUNK_BYTES:
            yield done
            arrays = []
            done, size = DecodedFiles(arrays), 0
    yield done


def _attach(done: DecodedFiles, inputs: Iterable[tuple[Attachment, Any]], path: str, image: Subject) -> int:
    """Return the size of the attached values."""
    values: dict[str, Any] = {}
    doubts: list[str] = []
    for attachment, given in inputs:
        values |= attachment.values(given, image, doubts)
    for name, value in values.items():
        done.attached.setdefault(name, []).append(value)
    done.doubts += [Doubt(path, doubt) for doubt in doubts]
    return weight_of(values.values())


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
