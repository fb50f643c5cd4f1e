"""Listed images' labels and splits, from their folders, from names, or from a function."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from imgparquet._build.steps import Reject, function_failure, reason_of
from imgparquet._check import is_real, is_whole
from imgparquet._sources.labels.classes import Pinned, number_classes
from imgparquet._text import counted, some_of
from imgparquet.errors import SourceError, UserFunctionError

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
    several: list[list[int]] | None = None  # in place of "label"
    classes: list[str] | None = None
    missing: dict[int, str] = field(default_factory=dict)  # reasons, by the image's position
    others: "Table | None" = None
    notes: list[str] = field(default_factory=list)
    doubted: tuple[list[str], int] | None = None  # what the first notes came from; see `doubts_on_names`

    def values_of(self, column: str) -> list[object] | None:
        """Return each image's value of a scalar column, if it is known before decoding."""
        if column == "label" and column in self.numbers:
            return self.numbers[column].tolist()
        if self.others is None or column not in self.others.columns:
            return None
        values = self.others.columns[column]
        return [str(values[row]) for row in self.numbers["row"]]


def first_folders(paths: Sequence[str]) -> list[str | None]:
    shared: dict[str, str] = {}  # one string per folder, not per image
    return [
        shared.setdefault(name := path.partition("/")[0], name) or None if "/" in path else None
        for path in paths
    ]


def is_split_name(name: str) -> bool:
    return _HAS_SPLIT.search(name.lower()) is not None


def splits_from_folders(paths: Sequence[str], source: str) -> tuple[list[str | None], list[str]]:
    """Return each image's first folder, and a note if those do not look like splits."""
    splits = first_folders(paths)
    if not (names := sorted(filter(None, set(splits)))):
        raise SourceError(
            f'splits="folder" needs a folder per split, but all images lie directly in {source!r}, such as '
            f"{paths[0]!r}. Give the folder above as the source or as root."
        )
    note = (
        f'splits="folder" gives the splits {some_of(names)}, and none is named like train, val or test. '
        f"Check that {source!r} is the folder that holds them."
    )
    return splits, [] if any(map(is_split_name, names)) else [note]


def labels_from_folders(
    paths: Sequence[str], pinned: Pinned | None, source: str, *, separator: str | None, in_splits: bool
) -> Labels:
    inner = [path.partition("/")[2] for path in paths] if in_splits else paths
    names = first_folders(inner)
    if not any(names):
        raise SourceError(
            f'labels="folder" needs a folder per class, but all images lie directly in '
            f"{'the splits of ' * in_splits}{source!r}, such as {paths[0]!r}. "
            "Give the folder above as the source or as root, or take labels from a table."
        )
    if separator is None:
        labels = labels_from_names(paths, names, pinned)
    else:
        labels = labels_from_lists(paths, [names_in_label(name, separator) for name in names], pinned)
    reason = f"it lies directly in {'its split' if in_splits else 'the root'}, so no folder names its class"
    if None in names:
        labels.missing = {position: reason for position, name in enumerate(names) if name is None}
    folders = sorted(filter(None, set(names)))
    if pinned is None and _are_no_classes(folders, inner):
        labels.notes.append(
            f'labels="folder" gives the classes {some_of(folders)}, as in {max(paths)!r}, so '
            f"{source!r} may be a level too high. Give the folder that holds the class folders as the source or "
            "as root, or take labels from a table. If these are the classes, give them as classes."
            + ' If they are splits, add splits="folder".'
            * (not in_splits and any(map(is_split_name, folders)))
        )
    return labels


def labels_from_function(
    function: Callable[[str], Any], paths: Sequence[str], pinned: Pinned | None, separator: str | None
) -> Labels:
    from imgparquet._tables.table import is_missing

    results: list[Any] = []
    missing: dict[int, str] = {}
    for position, path in enumerate(paths):
        try:
            result = function(path)
        except Reject as reject:
            result, missing[position] = None, reason_of(reject)
        except Exception as error:
            raise function_failure("labels", function, path, error) from error
        result = result.tolist() if isinstance(result, np.ndarray) else result
        parts = result if isinstance(result, list | tuple) else [result]
        # A look-up in pandas gives NaN for a blank cell. Among several labels, blank text says that there are none.
        if is_missing(result) and (separator is None or not isinstance(result, str)):
            missing.setdefault(position, f"the labels function gave {result!r} for it")
            result = None
        elif not (is_real(result) or all(isinstance(p, str | bool | np.bool_) or is_whole(p) for p in parts)):
            raise UserFunctionError(
                f"The labels function gave {result!r:.100} for {path!r}. "
                "It must return a class name, a number, or a list of classes."
            )
        results.append(result)
    present = [result for result in results if result is not None]
    if separator is not None or any(isinstance(result, list | tuple) for result in present):
        labels = labels_from_lists(paths, [names_in_label(result, separator) for result in results], pinned)
    elif pinned is None and all(map(is_real, present)) and not all(map(is_whole, present)):
        labels = Labels({"label": np.array([float(result or 0) for result in results])})
    else:
        labels = labels_from_names(paths, [None if r is None else str(r) for r in results], pinned)
    labels.missing = missing
    return labels


def names_in_label(label: Any, separator: str | None) -> list[str]:
    """Return the different classes in a label, which is a list, or text that `separator` divides."""
    if label is None:
        return []
    if isinstance(label, list | tuple | np.ndarray):
        parts = list(label)
    else:
        parts = [label] if separator is None else str(label).split(None if separator == " " else separator)
    return list(dict.fromkeys(filter(None, (str(part).strip() for part in parts))))


def labels_from_lists(paths: Sequence[str], lists: Sequence[list[str]], pinned: Pinned | None) -> Labels:
    owners = [path for path, names in zip(paths, lists, strict=True) for _ in names]
    flat = labels_from_names(owners, [name for names in lists for name in names], pinned)
    numbers = iter(flat.numbers["label"].tolist())
    return Labels(several=[[next(numbers) for _ in names] for names in lists], classes=flat.classes)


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
    doubted = None if pinned else (distinct, len(names) - names.count(None))
    notes = doubts_on_names(*doubted) if doubted else []
    return Labels({"label": numbers}, classes=classes, notes=notes, doubted=doubted)


def doubts_on_names(names: list[str], images: int) -> list[str]:
    are_sentences = len(names) > 2 and 2 * sum(name.count(" ") > 2 for name in names) > len(names)
    most = _MOST_SENTENCES_PER_IMAGE if are_sentences else _MOST_CLASSES_PER_IMAGE
    if len(names) > most * images and (images >= _FEW_IMAGES or are_sentences):
        found = f"{counted(images, 'image')} get {len(names):,} classes, such as {names[0]!r}, as captions or ids would"
    elif all(map(_NUMBERS.fullmatch, names)) and (lists := [n for n in names if re.search("[ ,;|]", n)]):
        found = f"Labels such as {lists[0]!r} are lists of numbers, each one class without label_separator"
    else:
        return []
    return [
        f"{found}. Check where the labels come from: join(table, on='path') keeps a column as it is. "
        "If these are the classes, give them as classes."
    ]
