"""`from_yolo`: a text file of boxes for each image, as Ultralytics, Darknet and labelling tools lay them out."""

import math
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from imgparquet._build.source import Source
from imgparquet._check import text
from imgparquet._fs.folder import Folder, StorageOptions, Url
from imgparquet._fs.names import has_image_extension, is_image
from imgparquet._fs.urls import open_folder
from imgparquet._images.options import DEFAULT_MAX_PIXELS
from imgparquet._sources.detection.objects import Boxes, Corners, Objects, listed_classes
from imgparquet._sources.detection.splits import chosen_split, note_on_shared, split_of_path
from imgparquet._sources.detection.tree import Tree, joined, text_in
from imgparquet._sources.detection.yolo_layout import YoloLayout, exists, read_layout
from imgparquet._sources.fetching import File, path_of
from imgparquet._sources.image_chunks import image_settings
from imgparquet._sources.inventory import ImageOrigin, Inventory
from imgparquet._sources.listing import shared_folders
from imgparquet._text import composed, counted, some_of
from imgparquet.errors import SourceError

_LAST_IMAGES = re.compile(r"(.*/|)(?:images|JPEGImages)(/.*|)", re.IGNORECASE | re.DOTALL)
_NO_LABELS = re.compile(r"(classes|images|train|val|valid|test|readme.*|licen[cs]e)\.txt", re.IGNORECASE)
_WHOLE = re.compile(r"[0-9]+(\.[0-9]*)?(e\+[0-9]+)?")
# A box that is this many times as wide and as high as its image was written in pixels.
_LARGEST_SHARE = 2.5


def from_yolo(
    data_yaml: Url,
    *,
    split: str | None = None,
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
    """Make a row of `image`, `path`, `boxes` and `labels` for each image of a YOLO set.

    `data_yaml` may also be Darknet's `obj.data`, a `classes.txt`, or the folder or archive of the whole set.
    Without `split`, all splits are taken, and a column `split` names each row's. `boxes` are x1, y1, x2, y2 in the
    pixels of `image`; a polygon gives its box. Nothing in the YAML is run. The other options are those of
    `from_images`.
    """
    settings = image_settings(size, fit, color, store, shuffle, seed, geometry, exif, max_pixels, quality)
    split = None if split is None else text("split", split, 'a name such as "train", or None')
    return Source(_Yolo(settings, open_folder(data_yaml, storage_options), split))


@dataclass(frozen=True)
class _Yolo(ImageOrigin):
    place: Folder
    split: str | None

    def take_inventory(self) -> Inventory:
        tree = Tree(self.place)
        layout, notes = read_layout(tree), list[str]()
        split_of, others = _images_among(self._files_by_split(layout, notes), layout.folder, notes)
        if not (present := [file.name for file in split_of if exists(file)]):
            listed = f" It lists {next(iter(split_of)).name!r}, which is missing." if split_of else ""
            raise SourceError(
                f"No image of {layout.name} was found.{listed} Put the images where it says they are."
            )
        root = "/".join(shared_folders([*present, joined(layout.folder, "")]))
        found = tree.rooted([file._replace(size=max(file.size, 0)) for file in split_of], root)
        found.ignored += others
        inventory = Inventory(found)
        for position, file in enumerate(split_of):
            if not exists(file):
                inventory.reject(position, "the image is missing")
        if self.split is None:
            inventory.attach_values("split", list(map(path_of, split_of.values())))

        label_files = _label_files(tree, list(split_of), notes)
        objects, contents = Objects(), tree.fetcher.fetch(list(label_files.values()))
        for (position, file), data in zip(label_files.items(), contents, strict=True):
            name = repr(tree.url_of(file.name))
            for label, box in _objects_in(text_in(data, name), name, layout):
                objects.add(position, box, label)
        name_of = layout.name_of or {label: str(label) for label in set(objects.labels.tolist())}
        objects.attach(inventory, Boxes(is_relative=True), listed_classes(name_of), self.settings)
        inventory.notes += notes
        return inventory

    def _files_by_split(self, layout: YoloLayout, notes: list[str]) -> dict[str, list[File]]:
        found: dict[str, list[File]] = {}
        if not layout.splits:
            for file in layout.tree.under(layout.folder):
                if has_image_extension(file.name):
                    found.setdefault(split_of_path(file.name.removeprefix(layout.folder)), []).append(file)
        splits = list(layout.splits or found)
        if self.split is not None:
            splits = [chosen_split(self.split, splits, layout.name)]
        absent = []
        for split in splits:
            for entry in layout.splits.get(split, ()):
                if (files := layout.images_of(entry)) is None:
                    absent.append(f"{layout.name} has {split!r} in {entry!r}, which does not exist.")
                elif not files:
                    absent.append(f"{layout.name} has {split!r} in {entry!r}, which is empty.")
                found.setdefault(split, []).extend(files or ())
        if absent and (self.split is not None or not any(found.values())):
            raise SourceError(
                f"{absent[0]} Mend that line, or download the images; a download script is never run."
            )
        notes += absent
        return {split: found[split] for split in splits}


def _images_among(files: dict[str, list[File]], folder: str, notes: list[str]) -> tuple[dict[File, str], int]:
    """Return each image's split, and how many other files lie among them."""
    split_of: dict[File, str] = {}
    others, shared = set(), []
    for split, some in files.items():
        # The set itself may lie in a hidden folder, such as ~/.cache.
        depth = len(shared_folders([file.name for file in some if exists(file)] + [joined(folder, "")]))
        for file in some:
            if exists(file) and not is_image(file.name.split("/", depth)[-1]):
                others.add(file.name)
            elif split_of.setdefault(file, split) != split:
                shared.append((posixpath.basename(file.name), split_of[file], split))
    notes += note_on_shared(shared)
    return split_of, len(others)


def _label_files(tree: Tree, images: list[File], notes: list[str]) -> dict[int, File]:
    """Return the label file of each image that has one, by its position. Links are not resolved."""
    by_folder: dict[str, dict[str, File]] = {}  # by the images' folder, then by stem
    spare = []
    for folder in dict.fromkeys(posixpath.dirname(file.name) for file in images if exists(file)):
        match = _LAST_IMAGES.fullmatch(folder)
        places = [f"{match[1]}{name}{match[2]}" for name in ("labels", "Labels")] if match else []
        places += [folder, joined(folder, "labels")]
        texts = (_texts_in(tree, place) for place in places)
        by_folder[folder] = next(filter(None, texts), {})
        stems = set(map(_stem, filter(is_image, tree.inside(folder))))
        spare += [file.name for stem, file in by_folder[folder].items() if stem not in stems]
    paired = (by_folder.get(posixpath.dirname(file.name), {}).get(_stem(file.name)) for file in images)
    found = {position: file for position, file in enumerate(paired) if file}
    if spare:
        examples = some_of(map(posixpath.basename, sorted(spare)), 3)
        notes.append(f"No image was found for {counted(len(spare), 'label file')}: {examples}.")
    if not found:
        notes.append("No image has a label file, so none has objects. That of images/1.jpg is labels/1.txt.")
    return found


def _texts_in(tree: Tree, folder: str) -> dict[str, File]:
    """Return the label files of a folder by stem, without the other text files that sets come with."""
    files = tree.inside(folder)
    stems = set(map(_stem, filter(is_image, files)))
    names = (name for name in files if name.lower().endswith(".txt") and not name.startswith("."))
    return {
        _stem(name): files[name] for name in names if _stem(name) in stems or not _NO_LABELS.fullmatch(name)
    }


def _stem(name: str) -> str:
    return composed(name.rpartition("/")[2].rpartition(".")[0])


def _objects_in(content: str, name: str, layout: YoloLayout) -> Iterator[tuple[int, Corners]]:
    for number, line in enumerate(content.splitlines(), 1):
        if not (words := _words(line.partition("#")[0])):
            continue
        try:
            yield _label(words[0], layout), _box(words[1:], layout.has_key_points)
        except ValueError as error:
            raise SourceError(f"{name}, line {number}: {error}. The line is {line.strip()!r:.80}.") from None


def _words(line: str) -> list[str]:
    """A spreadsheet may have saved the numbers with commas between them, or in them."""
    if "," not in line and ";" not in line:
        return line.split()
    words = [word.strip(",") for word in line.replace(";", " ").split()]
    if len(words) >= 5:
        return [word.replace(",", ".") for word in words]
    return re.sub("[,;]", " ", line).split()


def _label(word: str, layout: YoloLayout) -> int:
    # NumPy and pandas save it as a float.
    if not _WHOLE.fullmatch(word) or not (number := float(word)).is_integer() or number > 2**53:
        raise ValueError("a line starts with its class's number, from 0")
    if layout.name_of and number not in layout.name_of:
        raise ValueError(
            f"{layout.name} names {counted(len(layout.name_of), 'class')}, and none has the number {word}"
        )
    return int(number)


def _box(words: list[str], has_key_points: bool) -> Corners:
    try:
        numbers = list(map(float, words))
    except ValueError:
        numbers = [math.nan]
    if not math.isfinite(sum(numbers)):
        raise ValueError("only numbers may follow the class")
    # A confidence or a track's id may follow a box.
    if len(numbers) in (4, 5) or (has_key_points and len(numbers) > 4):
        x, y, width, height = numbers[:4]
        box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif len(numbers) >= 6 and len(numbers) % 2 == 0:
        box = [min(numbers[::2]), min(numbers[1::2]), max(numbers[::2]), max(numbers[1::2])]
    else:
        raise ValueError(
            f"{counted(len(numbers), 'number')} after the class are neither a box (x, y, width, height) nor a "
            "polygon's points. Key points need kpt_shape in the YAML"
        )
    if min(box[2] - box[0], box[3] - box[1]) > _LARGEST_SHARE:
        raise ValueError(
            "these look like pixels, but YOLO's numbers are shares of the image's sides, from 0 to 1"
        )
    return box
