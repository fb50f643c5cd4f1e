"""Rows from image files: `from_images` checks its options, and its Origin lists and slices the files."""

import os
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_128

from imgparquet._build.chunk import Rejection
from imgparquet._build.listing import Listing, Origin, Request
from imgparquet._build.source import Source
from imgparquet._check import flag, one_of, whole_number
from imgparquet._digests.fingerprint import digest
from imgparquet._fs.folder import Folder, StorageOptions, Url, open_folder
from imgparquet._fs.names import is_image
from imgparquet._images.options import DEFAULT_MAX_PIXELS, IMAGE_EXTENSIONS, DecodeOptions, decode_options
from imgparquet._schema.codecs import Codec, CompressedImageCodec, NdarrayCodec, image_file_codec
from imgparquet._schema.unischema import Hint
from imgparquet._sources.files import File, Found, path_of, to_bytes
from imgparquet._sources.finding import Root, find_files
from imgparquet._sources.image_order import row_order, with_few_passes, within_windows
from imgparquet._sources.image_rows import ImageRows
from imgparquet._sources.labels.classes import check_classes, load_classes
from imgparquet._sources.labels.image_labels import Labels, labels_from_folders, pair_masks
from imgparquet._text import counted, printable, some_of
from imgparquet.errors import OptionError, SourceError

if TYPE_CHECKING:
    from imgparquet._sources.labels.table import LabelTable

_STORES = ("array", "original", "jpeg", "png")
# An uncompressed 16-bit RGBA image at the default pixel limit still fits.
_MAX_FILE_BYTES = 2**32
_SECONDS_PER_FILE, _SECONDS_PER_REQUEST, _SECONDS_PER_BYTE = 50e-6, 1e-3, 25e-9
_PIXEL_BYTES_PER_FILE_BYTE = 10
_SHARE_OF_PIXEL_BYTES = {"array": 1, "png": 0.6, "jpeg": 0.15}


def from_images(
    urls: Url | Iterable[Url],
    *,
    labels: Any = None,
    classes: Any = None,
    masks: Url | None = None,
    size: int | Sequence[int] | None = None,
    fit: str = "crop",
    color: str = "rgb",
    store: str = "array",
    shuffle: bool = True,
    seed: int = 0,
    root: Url | None = None,
    key_column: str | None = None,
    label_column: str | None = None,
    mask_fill: int = 255,
    geometry: bool = False,
    exif: bool = True,
    max_pixels: int = DEFAULT_MAX_PIXELS,
    quality: int = 90,
    storage_options: StorageOptions = None,
) -> Source:
    """Make a row of `image` and `path` for each image in a folder, a glob, a list, or a zip or tar archive.

    `labels` is "folder" (the first folder under the root) or a table, and adds `label`. `classes` pins the
    numbers, from a list, a file or a dataset. `masks` is a folder of masks, paired by relative stem.
    `size`, `fit`, `color`, `exif` and `max_pixels` are those of `decode_image`. `store` is "array",
    "original", "jpeg" (at `quality`) or "png". `geometry` adds `original_size` and `affine`.

    Rows are shuffled by `seed` and their path, because folders come sorted by class. A file that cannot be
    decoded is rejected; hidden files and other extensions are ignored. Nothing is read before the build.
    """
    options = decode_options(size=size, fit=fit, color=color, exif=exif, max_pixels=max_pixels)
    shuffle = flag("shuffle", shuffle, takes_numbers=False)
    geometry = flag("geometry", geometry, takes_numbers=False)
    whole_number("seed", seed)
    whole_number("mask_fill", mask_fill, -(2**31), 2**31 - 1)
    if labels is None and classes is not None:
        raise OptionError('classes numbers the labels, so it needs labels="folder" or a table.')
    return Source(
        _Images(
            places=_places(urls, storage_options),
            root=None if root is None else _root(root, storage_options),
            by_folder=isinstance(labels, str) and labels == "folder",
            table=_label_table(labels, key_column, label_column, storage_options),
            classes=check_classes(classes, storage_options),
            masks=None if masks is None else open_folder(masks, storage_options),
            mask_fill=int(mask_fill),
            options=options,
            store=store,
            codec=_codec(store, options, quality),
            geometry=geometry,
            seed=int(seed) if shuffle else None,
        )
    )


@dataclass(frozen=True)
class _Images(Origin):
    places: Folder | list[Folder]
    root: Root | None
    by_folder: bool
    table: "LabelTable | None"
    classes: list[str] | Folder | None
    masks: Folder | None
    mask_fill: int
    options: DecodeOptions
    store: str
    codec: Codec
    geometry: bool
    seed: int | None
    lists_many_files = True

    def _find(self) -> tuple[Found, Found | None]:
        images = find_files(self.places, root=self.root, class_folders=self.by_folder)
        if self.masks is None:
            return _keep_images(images), None
        masks = _keep_images(find_files(self.masks))
        # Masks that are kept inside the source are not its images.
        source, inner = (found.fetcher.folder.url + "/" for found in (images, masks))
        taken = {inner + file.name for file in masks.files} if inner.startswith(source) else set()
        return _keep_images(images, {url.removeprefix(source) for url in taken}), masks

    def _labels(self, paths: Sequence[str], source: str) -> Labels:
        if not self.by_folder and self.table is None:
            return Labels()
        pinned = load_classes(self.classes)
        if self.table is None:
            return labels_from_folders(paths, pinned, source)
        added = ["mask"] * bool(self.masks) + ["original_size", "affine"] * self.geometry
        return self.table.match(paths, pinned, taken=["image", "path", "label", *added])

    def _cut(self, request: Request, files: Sequence[File], rows: ImageRows) -> Sequence[range]:
        count, file_bytes = len(files), sum(file.size for file in files)
        seconds = count * _SECONDS_PER_FILE + file_bytes * _SECONDS_PER_BYTE
        if not rows.images.folder.local_path():
            seconds += count * _SECONDS_PER_REQUEST
        pixel_bytes = file_bytes * _PIXEL_BYTES_PER_FILE_BYTE
        if size := self.options.size:
            pixel_bytes = count * size[0] * size[1] * {"gray": 1, "rgba": 4}.get(self.options.color, 3)
        stored = file_bytes if rows.keeps_files else pixel_bytes * _SHARE_OF_PIXEL_BYTES[self.store]
        cuts = request.cut(count, seconds=seconds, output_bytes=stored + pixel_bytes / 3 * bool(rows.masks))
        is_stream = rows.images.is_stream or (rows.masks is not None and rows.masks.is_stream)
        return with_few_passes(request, cuts) if is_stream else cuts

    def list(self, request: Request) -> Listing:
        images, masks = self._find()
        files = images.files
        if self.seed is not None or isinstance(self.places, Folder):  # a list keeps its own order
            files.sort(key=attrgetter("name"))
        paths = [path_of(file.name) for file in files]
        labels = self._labels(paths, images.fetcher.folder.url_of())
        reasons = labels.missing | _unreadable(images)
        mask_files, notes = _masks_of(files, masks, reasons) if masks else ([], [])
        rows = ImageRows(
            images=images.fetcher,
            options=self.options,
            keeps_files=self.store == "original",
            geometry=self.geometry,
            masks=masks.fetcher if masks else None,
            mask_fill=self.mask_fill,
            others=labels.others,
        )

        groups = [values for name in request.group_by if (values := labels.values_of(name)) is not None]
        grouped = bool(groups) and len(groups) == len(request.group_by)
        order = row_order(files, self.seed, groups)
        order = order[~np.isin(order, list(reasons))]
        parts = [order[cut.start : cut.stop] for cut in self._cut(request, [files[n] for n in order], rows)]
        if images.fetcher.is_stream and len(order):
            parts = [within_windows(part, files) for part in parts]
            grouped = grouped and np.array_equal(np.concatenate(parts), order)
        slices = [
            rows.make_slice(
                [files[n] for n in part.tolist()],
                [mask_files[n] for n in part.tolist()] if masks else [],
                {name: values[part] for name, values in labels.numbers.items()},
            )
            for part in parts
        ]

        hints = {"image": Hint(codec=self.codec), **(labels.others.hints if labels.others else {})}
        if labels.classes:
            hints["label"] = Hint(classes=labels.classes)
        return Listing(
            slices=slices,
            read=rows,
            fingerprint={
                "inputs": digest(images.fetcher.folder.url_of(), _identity(files), _identity(mask_files)),
                "labels": digest(labels.numbers, labels.classes, labels.others and labels.others.digest()),
                "image options": digest(self.options, self.codec, self.geometry, self.mask_fill, self.seed),
            },
            sizes=[len(part) for part in parts],
            details=labels.others.details() if labels.others else {},
            hints=hints,
            rejections=[Rejection(paths[n], reason) for n, reason in sorted(reasons.items())],
            ignored=images.ignored,
            notes=images.notes + labels.notes + notes,
            grouped=grouped,
            paths=paths,
            needs=[found.fetcher.folder for found in (images, masks) if found],
        )


def _places(urls: Any, storage_options: StorageOptions) -> Folder | list[Folder]:
    is_list = isinstance(urls, Iterable) and not isinstance(urls, str | bytes | Mapping)
    if not is_list:
        return open_folder(urls, storage_options)
    places = [open_folder(url, storage_options) for url in urls]
    if not places:
        raise SourceError("from_images was given an empty list of files. Check what made the list.")
    return sorted(places, key=lambda place: place.url) if isinstance(urls, set | frozenset) else places


def _root(root: Url, storage_options: StorageOptions) -> Root:
    folder = open_folder(root, storage_options)
    return Root(os.fspath(root), folder)


def _label_table(
    labels: Any, key_column: str | None, label_column: str | None, storage_options: StorageOptions
) -> "LabelTable | None":
    if labels is None or (isinstance(labels, str) and labels == "folder"):
        if key_column is not None or label_column is not None:
            raise OptionError(
                "key_column and label_column name a table's columns, so they need labels=TABLE."
            )
        return None
    from imgparquet._sources.labels.table import LabelTable

    return LabelTable(labels, key_column, label_column, storage_options)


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


def _keep_images(found: Found, except_for: Container[str] = ()) -> Found:
    images = [file for file in found.files if is_image(file.name) and file.name not in except_for]
    if not images:
        raise SourceError(f"{found.fetcher.folder.url_of()!r} holds no images. {_what_is_there(found.files)}")
    return replace(found, files=images, ignored=found.ignored + len(found.files) - len(images))


def _what_is_there(files: list[File]) -> str:
    if not files:
        return "It has no files at all. Check the path."
    kinds = Counter(os.path.splitext(file.name)[1].lower() or "without an extension" for file in files)
    if kinds.keys() & IMAGE_EXTENSIONS:
        advice = "Hidden files and folders, those such as __MACOSX and @eaDir, and the masks are ignored."
    elif kinds.keys() & {".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst"}:
        advice = (
            "To read an archive, give that one file as the source. IDX and LIBSVM files are given singly too."
        )
    else:
        advice = f"An image's name ends with one of {' '.join(sorted(IMAGE_EXTENSIONS))}."
    found = ", ".join(f"{count:,} {printable(kind)}" for kind, count in kinds.most_common(5))
    return f"It has {counted(len(files), 'file')} ({found}), such as {files[0].name!r}. {advice}"


def _unreadable(found: Found) -> dict[int, str]:
    too_large = f"the file is larger than {_MAX_FILE_BYTES // 2**30} GiB"
    return {
        position: found.unreadable.get(file.name, too_large)
        for position, file in enumerate(found.files)
        if file.size > _MAX_FILE_BYTES or file.name in found.unreadable
    }


def _masks_of(images: list[File], masks: Found, reasons: dict[int, str]) -> tuple[list[File], list[str]]:
    """Return each image's mask, and notes. An image without one usable mask is added to `reasons`."""
    source = masks.fetcher.folder.url_of()
    masks.files.sort()
    unusable = {masks.files[position].name: reason for position, reason in _unreadable(masks).items()}
    candidates, notes = pair_masks(images, masks.files, source)
    for position, paired in enumerate(candidates):
        if not paired:
            reasons.setdefault(position, "its mask is missing")
        elif len(paired) > 1:
            reasons.setdefault(position, f"it has several masks: {some_of(mask.name for mask in paired)}")
        elif paired[0].name in unusable:
            reasons.setdefault(position, f"its mask is unusable: {unusable[paired[0].name]}")
    return [paired[0] if paired else File("", 0) for paired in candidates], notes


def _identity(files: Sequence[File]) -> str:
    # `digest` is made for a few large parts, not a million small ones.
    hasher = xxh3_128()
    for name, size, offset, _, _, stamp in files:
        hasher.update(b"%b\0%d %d %d\0" % (to_bytes(name), size, offset, stamp))
    return hasher.hexdigest()
