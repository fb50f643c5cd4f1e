"""Giving class names their numbers."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Set
from numbers import Integral
from typing import Any, NamedTuple

from imgparquet._fs.folder import Folder, StorageOptions, open_folder
from imgparquet._text import INTEGER, composed, some_of
from imgparquet.errors import OptionError

# Past this, numbers far apart are ids, and a list with a name for each gap would be mostly filler.
_MAX_SPARSE_CLASS = 2**16

# Names by their numbers, in each way that `classes` can be read, the likeliest first.
Pinned = list[dict[int, str]]


class Numbering(NamedTuple):
    number_of: dict[str, int]
    classes: list[str] | None


def number_classes(names: Iterable[str], pinned: Pinned | None) -> Numbering:
    """Number different names. One that `pinned` lacks gets no number."""
    spelled = {name: composed(name) for name in names}
    distinct = sorted(set(spelled.values()))
    own = {name: int(name) for name in distinct if INTEGER.fullmatch(name)}
    are_numbers = len(set(own.values())) == len(distinct)

    def numbers_by(name_of: dict[int, str]) -> dict[str, int]:
        # Either the list says what the numbers mean, or it spells them, perhaps with other leading zeros.
        if are_numbers and all(int(name) == n for n, name in name_of.items() if INTEGER.fullmatch(name)):
            return {name: number for name, number in own.items() if number in name_of}
        return {composed(name): number for number, name in name_of.items()}

    classes: list[str] | None
    if pinned is not None:
        best = max(pinned, key=lambda name_of: len(numbers_by(name_of).keys() & distinct))
        classes, numbers = without_gaps(best), numbers_by(best)
    elif are_numbers and own:
        name_of, numbers = {number: name for name, number in own.items()}, own
        classes = without_gaps(name_of) if is_listable(name_of) else None
    else:
        classes, numbers = distinct, {name: number for number, name in enumerate(distinct)}
    return Numbering({name: numbers[same] for name, same in spelled.items() if same in numbers}, classes)


def is_listable(numbers: Collection[int]) -> bool:
    return min(numbers) >= 0 and max(numbers) < max(_MAX_SPARSE_CLASS, 4 * len(numbers))


def without_gaps(name_of: dict[int, str]) -> list[str]:
    return [name_of.get(number, str(number)) for number in range(max(name_of) + 1)]


def check_classes(classes: Any, storage_options: StorageOptions) -> list[str] | Folder | None:
    """Return the names, or the file or dataset that holds them."""
    if classes is None:
        return None
    if isinstance(classes, str | os.PathLike):
        return open_folder(classes, storage_options)
    if hasattr(classes, "snapshot"):
        return _classes_of(classes)
    if isinstance(classes, dict) and any(isinstance(names, list) for names in classes.values()):
        from imgparquet._sources.labels.class_files import names_in_entries

        classes = next(iter(names_in_entries(classes)), classes)
    return checked_names(classes, "classes")


def load_classes(classes: list[str] | Folder | None) -> Pinned | None:
    if not isinstance(classes, Folder):
        return None if classes is None else [dict(enumerate(classes))]
    from imgparquet._sources.labels.class_files import read_class_file
    from imgparquet._tables.reading import open_if_dataset

    dataset = open_if_dataset(classes)
    return read_class_file(classes) if dataset is classes else load_classes(_classes_of(dataset))


def _classes_of(dataset: Any) -> list[str]:
    if not dataset.classes:
        raise OptionError(f"The dataset {dataset.url!r} has no classes. Give a list of names instead.")
    return list(dataset.classes)


def checked_names(given: Any, origin: str) -> list[str]:
    if isinstance(given, Mapping):
        given = _in_number_order(given, origin)
    # A set has no order to number by.
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Set)
    names = list(given) if is_list else []
    if not names or not all(isinstance(name, str | Integral) for name in names):
        raise OptionError(f"{origin} must be a list of one or more names, not {given!r:.200}.")
    names = [str(name) for name in names]
    if repeated := [name for name, count in Counter(map(composed, names)).items() if count > 1]:
        raise OptionError(f"{origin} must all differ. Rename the repeats of {some_of(repeated)}.")
    return names


def _in_number_order(given: Mapping[Any, Any], origin: str) -> list[Any]:
    """Take {name: number}, like torchvision's `class_to_idx`, or {number: name}."""
    numbers = [str(number) for number in range(len(given))]
    for name_of in ({str(n): name for name, n in given.items()}, {str(n): name for n, name in given.items()}):
        if name_of.keys() == set(numbers):
            return [name_of[number] for number in numbers]
    raise OptionError(f"{origin} must be numbered from 0 to {len(given) - 1}, each number once.")
