"""`from_coco`: one JSON file of images, annotations and categories, as COCO, LVIS and labelling tools write it."""

import io
import math
import posixpath
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np

from imgparquet._build.source import Source
from imgparquet._check import flag
from imgparquet._fs.compression import DAMAGE, decompressed
from imgparquet._fs.folder import Folder, StorageOptions, Url
from imgparquet._fs.names import is_hidden, is_image
from imgparquet._fs.ranges import RangeFile
from imgparquet._fs.urls import open_folder
from imgparquet._images.options import DEFAULT_MAX_PIXELS
from imgparquet._sources.detection.file_names import match_names
from imgparquet._sources.detection.json_items import JsonItems
from imgparquet._sources.detection.objects import Boxes, Objects, listed_classes
from imgparquet._sources.detection.outlines import checked_outline, mask_tools, outline_box
from imgparquet._sources.fetching import File, path_of
from imgparquet._sources.image_chunks import image_settings
from imgparquet._sources.inventory import ImageOrigin, Inventory
from imgparquet._sources.listing import find_files, places_of
from imgparquet._sources.pieces import entry_of
from imgparquet._text import INTEGER, counted, some_of
from imgparquet.errors import ImgParquetError, SourceError

HEAD_BYTES = 2**16  # of a file, to tell what it is

_REQUEST_BYTES = 8 * 2**20
_NAME_KEYS = ("file_name", "filename", "coco_url", "path")  # LVIS has only the URL
_STARTS_LIST = re.compile(rb'"(images|annotations|categories|licenses)"\s*:\s*\[\s*\{')


def from_coco(
    annotations: Url,
    images: Url | Iterable[Url],
    *,
    masks: bool = False,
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
    """Make a row of `image`, `path`, `boxes`, `labels`, `crowd` and `image_id` for each image of a COCO file.

    `images` is the folder, archive, glob or list that holds them. `boxes` are x1, y1, x2, y2 in the pixels of
    `image`, and `labels` are the file's category ids. `masks=True` adds `masks`, one for each box, and needs the
    `coco` extra. The other options are those of `from_images`.
    """
    settings = image_settings(size, fit, color, store, shuffle, seed, geometry, exif, max_pixels, quality)
    if has_masks := flag("masks", masks, takes_numbers=False):
        mask_tools()
    return Source(
        _Coco(
            settings, open_folder(annotations, storage_options), places_of(images, storage_options), has_masks
        )
    )


def starts_like_coco(head: bytes) -> bool:
    """In a long file, one list may fill the head. A short one must show both images and annotations."""
    has_lists = len(head) >= HEAD_BYTES or (b'"images"' in head and b'"annotations"' in head)
    return has_lists and _STARTS_LIST.search(head) is not None


@dataclass(frozen=True)
class _Coco(ImageOrigin):
    annotations: Folder
    images: Folder | list[Folder]
    has_masks: bool

    def take_inventory(self) -> Inventory:
        name = repr(self.annotations.url_of())
        coco = _read_coco(JsonItems(_open_json(self.annotations), name), name, self.has_masks)
        inventory = self._find_images(coco, name)
        if all(INTEGER.fullmatch(key) and key == str(int(key)) for key in coco.position_of):
            inventory.attach_values("image_id", np.array(list(map(int, coco.position_of)), np.int64))
        else:
            inventory.attach_values("image_id", list(map(path_of, coco.position_of)))

        owners = coco.objects.owners
        owners[:] = np.array([coco.position_of.get(key, -1) for key in coco.owner_of], np.int64)[owners]
        if orphans := int((owners < 0).sum()):
            ids = some_of(key for key in coco.owner_of if key not in coco.position_of)
            inventory.notes.append(
                f"No image is listed for {counted(orphans, 'annotation')} of {name}: image_id {ids}."
            )
        if (classes := listed_classes(coco.name_of)) is None and coco.name_of:
            inventory.notes.append(
                f"The category ids of {name} are negative or far apart, so `labels` has no class names."
            )
        boxes = Boxes("crowd", has_masks=self.has_masks)
        coco.objects.attach(inventory, boxes, classes, self.settings, coco.sizes)
        return inventory

    def _find_images(self, coco: "_CocoFile", name: str) -> Inventory:
        found = find_files(self.images)
        matches, source = match_names(coco.names, found), found.fetcher.folder.url_of()
        if not (used := {match.name for match in matches if isinstance(match, File)}):
            there = some_of((file.name for file in found.files if is_image(file.name)), 3) or "nothing"
            raise SourceError(
                f"No image of {name} was found in {source!r}. It names {coco.names[0][0]!r} ({matches[0]}), and "
                f"that place has {there}. Give the folder that holds its images as images (--images)."
            )
        files = [
            m if isinstance(m, File) else File(n[0], 0) for m, n in zip(matches, coco.names, strict=True)
        ]
        inventory = Inventory(
            replace(found, files=files, ignored=found.ignored + len(found.files) - len(used))
        )
        for position, match in enumerate(matches):
            if isinstance(match, str):
                inventory.reject(position, match)
        folders = set(map(posixpath.dirname, used))
        beside = {file.name for file in found.files if posixpath.dirname(file.name) in folders}
        if spare := sorted(filter(is_image, beside - used)):
            inventory.notes.append(
                f"{name} does not list {counted(len(spare), 'image')} of {source!r}, which were ignored: "
                f"{some_of(spare, 3)}."
            )
        return inventory


@dataclass
class _CocoFile:
    """The three lists may come in any order, so an object's owner first counts the ids in `owner_of`."""

    position_of: dict[str, int] = field(default_factory=dict)  # by the image's id
    names: list[list[str]] = field(default_factory=list)
    sizes: list[tuple[int, int]] = field(default_factory=list)
    name_of: dict[int, str] = field(default_factory=dict)
    objects: Objects = field(default_factory=Objects)
    owner_of: dict[str, int] = field(default_factory=dict)
    first_use: dict[int, str] = field(default_factory=dict)  # of each category

    def add_image(self, image: dict[str, Any]) -> None:
        names = [name for key in _NAME_KEYS if isinstance(name := image.get(key), str) and name.strip()]
        if not names:
            raise KeyError("file_name")
        if (key := _id_text(image["id"])) in self.position_of:
            raise ValueError(f"an earlier image has the id {key} too")
        path_of(key + names[0])  # which refuses half of a surrogate pair
        self.position_of[key] = len(self.names)
        self.names.append(names)
        self.sizes.append(
            (_whole(image.get("height") or 0, "height"), _whole(image.get("width") or 0, "width"))
        )

    def add_category(self, category: dict[str, Any]) -> None:
        number = _whole(category["id"], "id")
        name = str(number if category.get("name") is None else category["name"]).strip()
        if name != path_of(name):
            raise ValueError("its name is not UTF-8 text")
        if self.name_of.setdefault(number, name) != name:
            raise ValueError(f"the category {self.name_of[number]!r} has the id {number} too")
        # Roboflow puts the project's name first, as the parent of all, and a class often has the same.
        if number and self.name_of.get(0) == name == category.get("supercategory"):
            self.name_of[0] = f"{name} (0)"

    def add_annotation(self, annotation: dict[str, Any], items: JsonItems, has_masks: bool) -> None:
        label, bbox = _whole(annotation["category_id"], "category_id"), annotation.get("bbox")
        outline = checked_outline(annotation.get("segmentation")) if has_masks or not bbox else None
        if bbox:
            box = _corners(bbox)
        elif outline is None and "bbox" not in annotation:
            raise KeyError("bbox")
        else:
            box = [0.0] * 4 if outline is None else outline_box(outline)
        if label not in self.first_use:
            self.first_use[label] = items.where()
        owner = self.owner_of.setdefault(_id_text(annotation["image_id"]), len(self.owner_of))
        text = items.text.encode(errors="replace").replace(b"\0", b"") if has_masks and outline else b""
        self.objects.add(owner, box, label, annotation.get("iscrowd") in (1, "1", "true", "True"), text)


def _read_coco(items: JsonItems, name: str, has_masks: bool) -> _CocoFile:
    coco, counts = _CocoFile(), Counter[str]()
    for key, item in items:
        if key not in ("images", "annotations", "categories"):
            continue
        try:
            if not isinstance(item, dict):
                raise ValueError(f"it must be an object, not {item!r:.40}")
            if key == "annotations":
                coco.add_annotation(item, items, has_masks)
            else:
                (coco.add_image if key == "images" else coco.add_category)(item)
        except KeyError as error:
            raise items.fault(f"{key}[{counts[key]}] has no {error}") from None
        except (ValueError, TypeError, OverflowError) as error:
            raise items.fault(f"in {key}[{counts[key]}], {error}") from None
        counts[key] += 1
    if not coco.names:
        raise SourceError(
            f"{name} lists no images. A COCO file has the lists images, annotations and categories, "
            f"and this one has {some_of(items.keys, 10) or 'nothing'}."
        )
    coco.name_of = coco.name_of or {label: str(label) for label in coco.first_use}
    if unknown := [label for label in coco.first_use if label not in coco.name_of]:
        raise SourceError(
            f"{coco.first_use[unknown[0]]}: an annotation has the category_id {unknown[0]}, but the categories are "
            f"{some_of(coco.name_of, 10)}. Add {some_of(unknown)} to categories."
        )
    return coco


def _corners(bbox: Any) -> list[float]:
    try:
        x, y, width, height = map(float, bbox if isinstance(bbox, list) else ())
    except (ValueError, TypeError):
        x = y = width = height = math.nan
    if not math.isfinite(x + y + width + height):
        raise ValueError(f"bbox must be four numbers, as x, y, width and height, not {bbox!r:.80}")
    return [x, y, x + width, y + height]


def _whole(value: Any, key: str) -> int:
    if type(value) is int and abs(value) < 2**63:
        return value
    if not INTEGER.fullmatch(text := str(value).strip().removesuffix(".0")):
        raise ValueError(f"{key} must be a whole number, not {value!r:.40}")
    return int(text)


def _id_text(value: Any) -> str:
    """Tools write one id as 7, 7.0 or "7"."""
    if not isinstance(value, int | float | str):
        raise ValueError(f"an image's id must be a number or text, not {value!r:.40}")
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _open_json(file: Folder) -> IO[bytes]:
    """Open a plain or compressed file, or the only COCO file in a zip."""
    if (entry := entry_of(file)).is_folder:
        raise SourceError(f"{file.url_of()!r} is a folder. Give the JSON file first, and then the images.")
    stream = io.BufferedReader(RangeFile(file, "", entry.size), _REQUEST_BYTES)
    if not (head := stream.peek()).startswith(b"PK\3\4"):
        return decompressed(stream, head)
    try:
        archive = zipfile.ZipFile(stream)
        names = [
            name for name in archive.namelist() if name.lower().endswith(".json") and not is_hidden(name)
        ]
        if len(names) > 1:
            names = [name for name in names if starts_like_coco(archive.open(name).read(HEAD_BYTES))] or names
        if len(names) == 1:
            return archive.open(names[0])
    except ImgParquetError:
        raise
    except (*DAMAGE, RuntimeError) as error:  # zipfile's, for a password
        raise SourceError(f"{file.url_of()!r} cannot be unpacked ({error}). Fetch it again.") from None
    raise SourceError(
        f"{file.url_of()!r} holds {counted(len(names), 'JSON file')}, not one. Unpack it, or name one as in "
        f"{'zip://' + next(iter(names), 'annotations.json') + '::' + file.url_of()!r}."
    )
