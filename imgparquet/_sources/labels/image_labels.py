"""Pairing listed images with their labels and masks."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from imgparquet._sources.fetching import File
from imgparquet._sources.labels.classes import Pinned, number_classes
from imgparquet._sources.listing import shared_folders
from imgparquet._text import composed, counted, some_of
from imgparquet.errors import SourceError

if TYPE_CHECKING:
    from imgparquet._tables.table import Table

_NUMBERS = re.compile(r"[\[(]?-?[0-9][0-9 ,;|.-]*[\])]?")
_MOST_CLASSES_PER_IMAGE, _MOST_SENTENCES_PER_IMAGE, _FEW_IMAGES = 0.8, 0.5, 10
_SPLIT = r"(?:train(?:ing|val)?|val(?:id|idation)?|test(?:ing)?|dev|eval(?:uation)?)"
_PICTURES = r"(?:images?|imgs?|photos|pictures|pics|frames|jpe?g|png|data(?:set)?)"
_IS_SPLIT = re.compile(_SPLIT)
_HAS_SPLIT = re.compile(rf"(?<![a-z]){_SPLIT}(?:ing|set|data|images|[ab])?(?![a-z])")
_HAS_PICTURES = re.compile(rf"{_PICTURES}(?![a-z])")
_NO_CLASS = re.compile(
    rf"(?:{_SPLIT}|{_PICTURES}|masks?|labels|annotations|segmentations?|fold|split|part|batch|shard)"
    r"[ _.-]*(?:set|data|images)?[0-9_]*"
)


@dataclass
class Labels:
    """Each array has a value for every image, which means nothing for those in `missing`."""

    numbers: dict[str, np.ndarray] = field(default_factory=dict)  # "label", and "row" in `others`
    classes: list[str] | None = None
    missing: dict[int, str] = field(default_factory=dict)  # reasons, by the image's position
    others: "Table | None" = None
    notes: list[str] = field(default_factory=list)

    def values_of(self, column: str) -> list[object] | None:
        """Return each image's value of a scalar column, if it is known before decoding."""
        if column == "label" and column in self.numbers:
            return self.numbers[column].tolist()
        if self.others is None or column not in self.others.columns:
            return None
        values = self.others.columns[column]
        return [str(values[row]) for row in self.numbers["row"]]


def labels_from_folders(paths: Sequence[str], pinned: Pinned | None, source: str) -> Labels:
    shared: dict[str, str] = {}  # one string per class, not per image
    names = [
        shared.setdefault(name := path.partition("/")[0], name) or None if "/" in path else None
        for path in paths
    ]
    if not any(names):
        raise SourceError(
            f'labels="folder" needs a folder per class, but all images lie directly in {source!r}, such as '
            f"{paths[0]!r}. Give the folder above as the source or as root, or take labels from a table."
        )
    labels = labels_from_names(paths, names, pinned)
    reason = "it lies directly in the root, so no folder names its class"
    if None in names:
        labels.missing = {position: reason for position, name in enumerate(names) if name is None}
    if pinned is None and _are_no_classes(sorted(filter(None, shared)), paths):
        labels.notes.append(
            f'labels="folder" gives the classes {some_of(sorted(filter(None, shared)))}, as in {max(paths)!r}, so '
            f"{source!r} may be a level too high. Give the folder that holds the class folders as the source or "
            "as root, or take labels from a table. If these are the classes, give them as classes."
        )
    return labels


def _are_no_classes(folders: list[str], paths: Sequence[str]) -> bool:
    """Whether the first folders look like splits, or like a wrapping around the images."""
    names = [folder.lower() for folder in folders]
    if all(map(_NO_CLASS.fullmatch, names)):
        return True
    if len(names) == 1:
        # One plain folder of images is how a class is appended.
        lie_deeper = 2 * sum(path.count("/") > 1 for path in paths) > len(paths)
        return lie_deeper or bool(_HAS_SPLIT.search(names[0]) or _HAS_PICTURES.search(names[0]))
    # A train is also a class, and so are a train_station and a test_tube among many others.
    splits = [match[0] for name in names if (match := _HAS_SPLIT.search(name))]
    is_mostly_splits = len(set(splits)) > 1 and 2 * len(splits) > len(names)
    return is_mostly_splits or sum(bool(_IS_SPLIT.fullmatch(name)) for name in names) > 1


def labels_from_names(paths: Sequence[str], names: list[str | None], pinned: Pinned | None) -> Labels:
    distinct = [name for name in dict.fromkeys(names) if name is not None]
    number_of, classes = number_classes(distinct, pinned)
    if unknown := [name for name in distinct if name not in number_of]:
        raise SourceError(
            f"{paths[names.index(unknown[0])]!r} has the class {unknown[0]!r}, but classes holds only "
            f"{some_of(classes or (), 10)}. Add {some_of(unknown)} at the end of classes, or leave those images out."
        )
    numbers = np.array([0 if name is None else number_of[name] for name in names], np.int64)
    notes = [] if pinned else _doubts_on_names(distinct, len(names) - names.count(None))
    return Labels({"label": numbers}, classes, notes=notes)


def _doubts_on_names(names: list[str], images: int) -> list[str]:
    are_sentences = len(names) > 2 and 2 * sum(name.count(" ") > 2 for name in names) > len(names)
    most = _MOST_SENTENCES_PER_IMAGE if are_sentences else _MOST_CLASSES_PER_IMAGE
    if len(names) > most * images and (images >= _FEW_IMAGES or are_sentences):
        found = f"{counted(images, 'image')} get {len(names):,} classes, such as {names[0]!r}, as captions or ids would"
    elif all(map(_NUMBERS.fullmatch, names)) and (lists := [n for n in names if re.search("[ ,;|]", n)]):
        found = f"Labels such as {lists[0]!r} are lists of numbers, and each list becomes one class"
    else:
        return []
    return [
        f"{found}. Check where the labels come from: join(table, on='path') keeps a column as it is. "
        "If these are the classes, give them as classes."
    ]


def pair_masks(
    images: Sequence[File], masks: Sequence[File], source: str
) -> tuple[list[list[File]], list[str]]:
    """Return the masks that share each image's relative stem, and notes on the masks left over."""
    # An archive's wrapping folder is no part of the stem, which shows when nothing pairs with it on.
    for unwrap in (False, True):
        by_stem: dict[str, list[File]] = {}
        for stem, mask in zip(_stems(masks, unwrap), masks, strict=True):
            by_stem.setdefault(stem, []).append(mask)
        stems = list(_stems(images, unwrap))
        if not by_stem.keys().isdisjoint(stems):
            break
    else:
        raise SourceError(
            f"No image has a mask in {source!r}. A mask has its image's relative path, with any extension, "
            f"but these are named like {images[0].name!r} and {masks[0].name!r}."
        )
    spare = [mask.name for stem in sorted(by_stem.keys() - stems) for mask in by_stem[stem]]
    notes = [f"No image was found for {counted(len(spare), 'mask')}: {some_of(spare)}."] if spare else []
    return [by_stem.get(stem, []) for stem in stems], notes


def _stems(files: Sequence[File], unwrap: bool) -> Iterable[str]:
    depth = len(shared_folders([file.name for file in files])) if unwrap else 0
    return (composed(file.name.split("/", depth)[-1].rpartition(".")[0]) for file in files)
