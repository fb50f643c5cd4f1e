"""`from_images`: image files in folders or archives, with the labels and masks that belong to them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from imgparquet._build.source import Source
from imgparquet._fs.folder import Folder, StorageOptions, Url
from imgparquet._fs.urls import open_folder
from imgparquet._images.options import DEFAULT_MAX_PIXELS
from imgparquet._sources.fetching import File, Found
from imgparquet._sources.image_chunks import image_settings
from imgparquet._sources.inventory import ImageOrigin, Inventory
from imgparquet._sources.labels.classes import check_classes, load_classes
from imgparquet._sources.labels.image_labels import Labels, labels_from_folders, pair_masks
from imgparquet._sources.listing import Root, find_files, only_images, unreadable_in
from imgparquet._text import some_of
from imgparquet.errors import OptionError, SourceError

if TYPE_CHECKING:
    from imgparquet._sources.labels.label_table import LabelTable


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
    settings = image_settings(
        size=size,
        fit=fit,
        color=color,
        exif=exif,
        max_pixels=max_pixels,
        store=store,
        quality=quality,
        shuffle=shuffle,
        seed=seed,
        geometry=geometry,
        mask_fill=mask_fill,
    )
    if labels is None and classes is not None:
        raise OptionError('classes numbers the labels, so it needs labels="folder" or a table.')
    return Source(
        _Images(
            settings=settings,
            places=_places(urls, storage_options),
            root=None if root is None else _root(root, storage_options),
            by_folder=isinstance(labels, str) and labels == "folder",
            table=_label_table(labels, key_column, label_column, storage_options),
            classes=check_classes(classes, storage_options),
            masks=None if masks is None else open_folder(masks, storage_options),
        )
    )


@dataclass(frozen=True)
class _Images(ImageOrigin):
    places: Folder | list[Folder]
    root: Root | None
    by_folder: bool
    table: "LabelTable | None"
    classes: list[str] | Folder | None
    masks: Folder | None

    def take_inventory(self) -> Inventory:
        images, masks = self._find()
        if self.settings.seed is not None or isinstance(self.places, Folder):  # a list keeps its own order
            images.files.sort(key=attrgetter("name"))
        inventory = Inventory(images)
        inventory.attach_labels(self._labels(inventory.paths, images.fetcher.folder.url_of()))
        if masks:
            _attach_masks(inventory, images.files, masks)
        return inventory

    def _find(self) -> tuple[Found, Found | None]:
        images = find_files(self.places, root=self.root, class_folders=self.by_folder)
        if self.masks is None:
            return only_images(images), None
        masks = only_images(find_files(self.masks))
        # Masks that are kept inside the source are not its images.
        source, inner = (found.fetcher.folder.url + "/" for found in (images, masks))
        taken = {inner + file.name for file in masks.files} if inner.startswith(source) else set()
        return only_images(images, {url.removeprefix(source) for url in taken}), masks

    def _labels(self, paths: Sequence[str], source: str) -> Labels:
        if not self.by_folder and self.table is None:
            return Labels()
        pinned = load_classes(self.classes)
        if self.table is None:
            return labels_from_folders(paths, pinned, source)
        added = ["mask"] * bool(self.masks) + ["original_size", "affine"] * self.settings.geometry
        return self.table.match(paths, pinned, taken=["image", "path", "label", *added])


def _attach_masks(inventory: Inventory, images: Sequence[File], masks: Found) -> None:
    """Give each image its mask. One without a single usable mask is rejected."""
    masks.files.sort()
    unusable = {masks.files[position].name: reason for position, reason in unreadable_in(masks).items()}
    candidates, notes = pair_masks(images, masks.files, masks.fetcher.folder.url_of())
    for position, paired in enumerate(candidates):
        if not paired:
            inventory.reject(position, "its mask is missing")
        elif len(paired) > 1:
            inventory.reject(position, f"it has several masks: {some_of(mask.name for mask in paired)}")
        elif paired[0].name in unusable:
            inventory.reject(position, f"its mask is unusable: {unusable[paired[0].name]}")
    inventory.attach_files(
        "mask", [paired[0] if paired else File("", 0) for paired in candidates], masks.fetcher
    )
    inventory.notes += notes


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
    from imgparquet._sources.labels.label_table import LabelTable

    return LabelTable(labels, key_column, label_column, storage_options)
