"""`from_voc`: an XML file of boxes for each image, as Pascal VOC and labelling tools lay them out."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from imgparquet._build.source import Source
from imgparquet._check import text
from imgparquet._fs.folder import Folder, StorageOptions, Url
from imgparquet._fs.names import has_image_extension, is_hidden, is_image
from imgparquet._fs.urls import open_folder
from imgparquet._images.options import DEFAULT_MAX_PIXELS
from imgparquet._sources.detection.file_names import tidy_path
from imgparquet._sources.detection.objects import Boxes, Objects
from imgparquet._sources.detection.splits import chosen_split, note_on_shared, split_of_path
from imgparquet._sources.detection.tree import text_in
from imgparquet._sources.detection.voc_files import VocFile, parse_voc
from imgparquet._sources.fetching import File, Found, path_of
from imgparquet._sources.image_chunks import image_settings
from imgparquet._sources.inventory import ImageOrigin, Inventory
from imgparquet._sources.labels.classes import check_classes, load_classes, number_classes
from imgparquet._sources.listing import find_files
from imgparquet._text import composed, counted, some_of
from imgparquet.errors import SourceError

# An image's path and its annotation's are alike without these folders.
_KIND_OF_FILE = re.compile(
    r"(?<![^/])(annotations?|annots?|labels?|xmls?|(jpeg|png)?images?|imgs?|data)/", re.I
)
_MASK_FOLDER = re.compile(r"(?<![^/])Segmentation(Class|Object)\w*/", re.IGNORECASE)
_LIST = re.compile(
    r"(?P<root>.*/|)ImageSets/(?P<task>Main/|Segmentation/|)(?P<split>[^/.][^/]*)\.txt", re.IGNORECASE
)
_HAS_VERDICT = re.compile(r".*\s(-1|0|1)")

_Members = dict[str, dict[str, None]]  # the names of each split's images, in order and each once


def from_voc(
    root: Url,
    *,
    split: str | None = None,
    classes: Any = None,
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
    """Make a row of `image`, `path`, `boxes`, `labels` and `difficult` for each image of a Pascal VOC set.

    `root` is the folder or archive that holds the XML files and the images. Without `split`, all splits are taken,
    and a column `split` names each row's. `boxes` are x1, y1, x2, y2 in the pixels of `image`. The classes of all
    splits are numbered in sorted order, unless `classes` pins them. The other options are those of `from_images`.
    """
    settings = image_settings(size, fit, color, store, shuffle, seed, geometry, exif, max_pixels, quality)
    split = None if split is None else text("split", split, 'a name such as "train", or None')
    return Source(
        _Voc(settings, open_folder(root, storage_options), split, check_classes(classes, storage_options))
    )


@dataclass(frozen=True)
class _Voc(ImageOrigin):
    root: Folder
    split: str | None
    classes: list[str] | Folder | None

    def take_inventory(self) -> Inventory:
        found, source, notes = find_files(self.root), repr(self.root.url_of()), list[str]()
        found.files.sort()
        images = _ImageIndex([f for f in found.files if is_image(f.name) and not _MASK_FOLDER.search(f.name)])
        annotation_of = _pair(_annotations_in(found, source), images, source, notes)
        split_of = self._choose(found, images, annotation_of, notes)
        files = [images.by_name.get(name) or File(name, 0) for name in split_of]
        ignored = found.ignored + len(found.files) - len(split_of.keys() & images.by_name.keys())
        inventory = Inventory(replace(found, files=files, ignored=ignored))
        if self.split is None:
            inventory.attach_values("split", list(map(path_of, split_of.values())))

        # All splits settle the classes, so that each is numbered alike.
        names = {item.name for annotation in annotation_of.values() for item in annotation.objects}
        number_of, classes = number_classes(names, load_classes(self.classes))
        objects, sizes = Objects(), []
        for position, name in enumerate(split_of):
            if name not in images.by_name:
                inventory.reject(position, "the image is missing")
            _, size, items = annotation_of.get(name) or VocFile("", (0, 0), [])
            sizes.append(size)
            for item in items:
                if item.name not in number_of:
                    raise SourceError(
                        f"{name!r} has the class {item.name!r}, but classes holds only {some_of(classes or (), 10)}. "
                        f"Add {some_of(sorted(names - number_of.keys()))} at the end of classes."
                    )
                objects.add(position, item.box, number_of[item.name], item.is_difficult)
        objects.attach(inventory, Boxes("difficult"), classes or None, self.settings, sizes)
        if bare := [name for name in split_of if name in images.by_name and name not in annotation_of]:
            notes.append(
                f"No XML file was found for {counted(len(bare), 'image')}, so none has objects: {some_of(bare, 3)}."
            )
        inventory.notes += notes
        return inventory

    def _choose(
        self, found: Found, images: "_ImageIndex", annotation_of: dict[str, VocFile], notes: list[str]
    ) -> dict[str, str]:
        """Return the split of each image to take, by its name."""
        members = _listed_images(found, images) or _images_by_folder(images, annotation_of)
        if self.split is not None:
            split = chosen_split(self.split, members, repr(self.root.url_of()))
            return dict.fromkeys(members[split], split)
        split_of: dict[str, str] = {}
        # An image of both train and trainval belongs to train.
        is_union = {split: "train" in split.lower() and "val" in split.lower() for split in members}
        shared = []
        for split in sorted(members, key=lambda split: (is_union[split], split.lower() != "train", split)):
            taken = [name for name in members[split] if split_of.setdefault(name, split) != split]
            shared += [(name, split_of[name], split) for name in taken if not is_union[split]]
        notes += note_on_shared(shared)
        if unlisted := [name for name in annotation_of if name not in split_of]:
            notes.append(
                f"No list in ImageSets has {counted(len(unlisted), 'annotated image')}, which were ignored: "
                f"{some_of(unlisted, 3)}."
            )
        return dict(sorted(split_of.items()))


class _ImageIndex:
    def __init__(self, files: list[File]) -> None:
        self.by_name = {file.name: file for file in files}
        self._by_key: dict[str, list[str]] = {}
        self._by_stem: dict[str, list[str]] = {}
        for name in self.by_name:
            self._by_key.setdefault(key := _key(_without_extension(name)), []).append(name)
            self._by_stem.setdefault(posixpath.basename(key), []).append(name)

    def at(self, stem: str, filename: str = "") -> str | None:
        """Return the image whose path is like this one. `filename` chooses between 1.jpg and 1.png."""
        names = self._by_key.get(_key(stem), [])
        return next(
            (name for name in names if posixpath.basename(name) == filename), names[0] if names else None
        )

    def only(self, stem: str) -> str | None:
        """Return the only image of this stem, in whatever folder."""
        names = self._by_stem.get(posixpath.basename(_key(stem)), [])
        return names[0] if len(names) == 1 else None


def _key(stem: str) -> str:
    return composed(_KIND_OF_FILE.sub("", stem))


def _without_extension(name: str) -> str:
    return name.rpartition(".")[0] if has_image_extension(name) else name


def _annotations_in(found: Found, source: str) -> dict[str, VocFile]:
    files = [file for file in found.files if file.name.lower().endswith(".xml") and not is_hidden(file.name)]
    fetched = zip(files, found.fetcher.fetch(files), strict=True)
    parsed = {
        file.name: parse_voc(data, repr(found.fetcher.folder.url_of(file.name))) for file, data in fetched
    }
    if not (annotations := {name: content for name, content in parsed.items() if content}):
        there = (
            f"has XML files, such as {files[0].name!r}, but none with <annotation>"
            if files
            else "has no XML files"
        )
        raise SourceError(f"{source} {there}. Give the folder that holds Annotations and JPEGImages.")
    return annotations


def _pair(
    annotations: dict[str, VocFile], images: _ImageIndex, source: str, notes: list[str]
) -> dict[str, VocFile]:
    """Return the annotations by their images. <filename> is often stale, so it counts last."""
    paired: dict[str, VocFile] = {}
    for find in (
        lambda stem, filename: images.at(stem, filename),
        lambda stem, filename: images.only(stem),
        lambda stem, filename: images.only(_without_extension(filename)),
    ):
        left = {}
        for name, content in annotations.items():
            image = find(
                _without_extension(name[: -len(".xml")]), posixpath.basename(tidy_path(content.filename))
            )
            if image is None or paired.setdefault(image, content) is not content:
                left[name] = content
        annotations = left
    if not paired:
        raise SourceError(
            f"No image in {source} is named like an XML file, such as {next(iter(annotations))!r}. "
            "Give the folder that holds both the annotations and the images."
        )
    if annotations:
        notes.append(
            f"No image was found for {counted(len(annotations), 'XML file')}: {some_of(annotations, 3)}."
        )
    return paired


def _listed_images(found: Found, images: _ImageIndex) -> _Members:
    """Return the names in each list of ImageSets. One that has no image stands as it is listed."""
    matches = [(file, match) for file in found.files if (match := _LIST.fullmatch(file.name))]
    main = [(file, match) for file, match in matches if match["task"].lower() != "segmentation/"]
    lists = [(file, match) for file, match in main or matches if not is_hidden(file.name)]
    members: _Members = {}
    is_one_set = len({match["root"] for _, match in lists}) == 1  # VOCdevkit may hold several years
    for (file, match), data in zip(lists, found.fetcher.fetch([file for file, _ in lists]), strict=True):
        content = text_in(data, repr(found.fetcher.folder.url_of(file.name)))
        lines = list(filter(None, map(str.strip, content.splitlines())))
        # A list such as cat_train.txt says which images show one class.
        if not lines or ("_" in match["split"] and all(map(_HAS_VERDICT.fullmatch, lines))):
            continue
        for line in lines:
            stem = _without_extension(name := tidy_path(line.strip('"')))
            image = images.at(match["root"] + stem, posixpath.basename(name))
            if image is None and is_one_set:
                image = images.only(stem)
            members.setdefault(match["split"], {})[image or match["root"] + name] = None
    return members


def _images_by_folder(images: _ImageIndex, annotated: Iterable[str]) -> _Members:
    """Where no list says, take JPEGImages and each folder that has an annotated image."""
    members: _Members = {}
    folders = set(map(posixpath.dirname, annotated))
    for name in images.by_name:
        if posixpath.dirname(name) in folders or "jpegimages/" in name.lower():
            members.setdefault(split_of_path(name), {})[name] = None
    return members
