"""`from_images`: image files in folders or archives, with the labels and masks that belong to them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from imgparquet._build.source import Listing, Request, Source
from imgparquet._check import one_of, text
from imgparquet._fs.folder import Folder, StorageOptions, Url
from imgparquet._fs.globs import has_wildcard
from imgparquet._fs.urls import open_folder
from imgparquet._images.options import DEFAULT_MAX_PIXELS
from imgparquet._sources.attachments import Sidecar
from imgparquet._sources.fetching import Found
from imgparquet._sources.image_chunks import image_settings
from imgparquet._sources.inventory import ImageOrigin, Inventory
from imgparquet._sources.labels.classes import check_classes, load_classes
from imgparquet._sources.labels.labelling import Labelling
from imgparquet._sources.listing import Root, find_files, only_images, places_of
from imgparquet._sources.pairing import MaskFolder, attach_sidecar, check_masks, check_sidecars
from imgparquet.errors import OptionError

if TYPE_CHECKING:
    from imgparquet._sources.labels.label_table import LabelTable

# Up to here, the client lists alone sooner than workers could start.
_LISTED_BY_THE_CLIENT = 2**16


def from_images(
    urls: Url | Iterable[Url],
    *,
    labels: Any = None,
    classes: Any = None,
    masks: Url | Iterable[Url] | None = None,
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
    splits: str | None = None,
    sidecars: Mapping[str, str] | None = None,
    label_separator: str | None = None,
    mask_suffix: str | Sequence[str] | None = None,
    mask_colors: Any = None,
) -> Source:
    """Make a row of `image` and `path` for each image in a folder, a glob, a list, or zip or tar archives.

    `labels` is "folder" (the first folder under the root), a table, or a function of the relative path, and adds
    `label`. With `label_separator`, an image has several, in `labels`. `classes` pins the numbers, from a list,
    a file or a dataset. `splits="folder"` makes the first folder a column `split`, and the second the class.
    `sidecars`, such as {"caption": ".txt"}, adds the text of the files that share each image's stem.

    `masks` is a folder of masks, paired by relative stem. `mask_suffix` is what a mask's stem adds, or a pair of
    the image's suffix and the mask's. `mask_colors` lists each class's RGB colour, or is a dict by class name.

    `size`, `fit`, `color`, `exif` and `max_pixels` are those of `decode_image`. `store` is "array",
    "original", "jpeg" (at `quality`) or "png". `geometry` adds `original_size` and `affine`.

    Rows are shuffled by `seed` and their path, because folders come sorted by class. A file that cannot be
    decoded is rejected; hidden files and other extensions are ignored. Nothing is read before the build.
    """
    settings = image_settings(
        size, fit, color, store, shuffle, seed, geometry, exif, max_pixels, quality, mask_fill
    )
    if labels is None and classes is not None:
        raise OptionError('classes numbers the labels, so it needs labels="folder" or a table.')
    if label_separator is not None and (labels is None or not text("label_separator", label_separator)):
        raise OptionError(
            'label_separator divides each label, so it needs labels=, and text such as " " or "|".'
        )
    taken = ["image", "path", "label"] + ["labels"] * (label_separator is not None) + ["split"] * bool(splits)
    taken += ["mask"] * (masks is not None) + ["original_size", "affine"] * settings.geometry
    checked_sidecars = check_sidecars(sidecars, taken)
    return Source(
        _Images(
            settings=settings,
            places=places_of(urls, storage_options),
            root=None if root is None else _root(root, storage_options),
            labelling=Labelling(
                by_folder=isinstance(labels, str) and labels == "folder",
                function=labels if callable(labels) else None,
                table=_label_table(labels, key_column, label_column, storage_options),
                separator=label_separator,
                has_splits=splits is not None and bool(one_of("splits", splits, ["folder"])),
                taken=taken + [sidecar.column.casefold() for sidecar in checked_sidecars],
            ),
            classes=check_classes(classes, storage_options),
            masks=check_masks(
                None if masks is None else places_of(masks, storage_options), mask_suffix, mask_colors
            ),
            sidecars=checked_sidecars,
        )
    )


@dataclass(frozen=True)
class _Images(ImageOrigin):
    places: Folder | list[Folder]
    root: Root | None
    labelling: Labelling
    classes: list[str] | Folder | None
    masks: MaskFolder | None
    sidecars: Sequence[Sidecar]

    def list(self, request: Request) -> Listing:
        # Pairing masks takes all names at once, and the walk of a glob passes over the sidecars.
        is_glob = isinstance(self.places, Folder) and has_wildcard(self.places)
        if request.scratch is None or self.masks or (self.sidecars and is_glob):
            return super().list(request)
        first = find_files(
            self.places, root=self.root, levels=self.labelling.levels, enough=_LISTED_BY_THE_CLIENT
        )
        if not first.rest:
            return self.listing_of(self._inventory_of(first), request)
        from imgparquet._sources.large.stages import list_on_workers

        listing = list_on_workers(
            self, first, self.labelling, load_classes(self.classes), self.sidecars, request
        )
        return listing or super().list(request)

    def take_inventory(self) -> Inventory:
        return self._inventory_of(find_files(self.places, root=self.root, levels=self.labelling.levels))

    def _inventory_of(self, listed: Found) -> Inventory:
        images, masks = self._tell_apart(listed)
        if self.settings.seed is not None or isinstance(self.places, Folder):  # a list keeps its own order
            images.files.sort(key=attrgetter("name"))
        inventory = Inventory(images)
        self.labelling.attach(inventory, load_classes(self.classes))
        if self.masks and masks:
            self.masks.attach(inventory, images.files, masks, self.settings.mask_fill)
        for sidecar in self.sidecars:
            attach_sidecar(inventory, sidecar, listed)
        return inventory

    def _tell_apart(self, listed: Found) -> tuple[Found, Found | None]:
        """Return the images, and the masks."""
        if self.masks is None:
            return only_images(listed), None
        beside = only_images(find_files(self.masks.places))
        masks = self.masks.with_suffix(beside)
        # Masks that are kept inside the source are not its images. In one folder, only the suffix tells them.
        source, inner = (found.fetcher.folder.url + "/" for found in (listed, masks))
        taken: set[str] = set()
        if inner.startswith(source) and _share_storage(listed, masks):
            files = masks.files if inner == source else beside.files
            taken = {(inner + file.name).removeprefix(source) for file in files}
        return only_images(listed, taken), masks


def _share_storage(first: Found, second: Found) -> bool:
    """Whether equal URLs mean the same file. Two sets of archives may lie in one folder."""
    ours, theirs = (
        {member.folder.url for member in getattr(found.fetcher, "members", ())} for found in (first, second)
    )
    return ours == theirs


def _root(root: Url, storage_options: StorageOptions) -> Root:
    folder = open_folder(root, storage_options)
    return Root(os.fspath(root), folder)


def _label_table(
    labels: Any, key_column: str | None, label_column: str | None, storage_options: StorageOptions
) -> "LabelTable | None":
    if labels is None or callable(labels) or (isinstance(labels, str) and labels == "folder"):
        if key_column is not None or label_column is not None:
            raise OptionError(
                "key_column and label_column name a table's columns, so they need labels=TABLE."
            )
        return None
    from imgparquet._sources.labels.label_table import LabelTable

    return LabelTable(labels, key_column, label_column, storage_options)
