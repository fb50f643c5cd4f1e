"""The splits of a detection set."""

from collections.abc import Collection, Sequence

from imgparquet._sources.labels.image_labels import is_split_name
from imgparquet._text import counted, some_of
from imgparquet.errors import OptionError

UNDIVIDED = "train"  # the split of a set that names none

_ALIASES = {"valid": "val", "validation": "val", "training": "train", "testing": "test"}


def usual_name(split: str) -> str:
    return _ALIASES.get(split.lower(), split.lower())


def chosen_split(wanted: str, splits: Collection[str], source: str) -> str:
    """Return the set's own name for a split, which may be "valid" for "val"."""
    alike = [split for split in splits if usual_name(split) == usual_name(wanted)]
    if wanted not in splits and len(alike) != 1:
        raise OptionError(f"{source} has no split {wanted!r}. Its splits are {some_of(sorted(splits), 10)}.")
    return wanted if wanted in splits else alike[0]


def note_on_shared(shared: Sequence[tuple[str, str, str]]) -> list[str]:
    """`shared` has an image's name, the split that took it, and another that lists it."""
    return [
        f"Splits share {counted(len(shared), 'image')}, and each is taken once, for its first split. "
        f"For one, {name!r} is in {first!r} and {second!r}."
        for name, first, second in shared[:1]
    ]


def split_of_path(name: str) -> str:
    """Return the first folder that is named like a split."""
    return next(filter(is_split_name, name.split("/")[:-1]), UNDIVIDED)
