"""The names of `key=value` folders, which other tools take the partition columns from."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote, unquote

from imgparquet._text import some_of

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
MAX_FOLDER_BYTES = 255
SPLIT_COLUMN = "dataset_split"  # a feature store finds these folders by their plain names

Partition = dict[str, Any]
_UNSAFE = r'\x00-\x1f\x7f"%*/:<=>?\\|'
# DuckDB undoes no escape in a key. pyarrow skips a folder that begins with "_" or ".".
_ESCAPED_IN_KEY = re.compile(rf"[{_UNSAFE}]|^[_.]")
# Spark takes each escape for one character, so only ASCII can have one. Windows drops a last space or dot,
# and Spark skips what Hadoop is still copying.
_ESCAPED_IN_VALUE = re.compile(rf"[{_UNSAFE}#'\[\]^{{]|[ .]\Z|\.(?=_COPYING_\Z)|^_(?={HIVE_NULL[1:]}\Z)")
_NON_ASCII_ESCAPE = re.compile(r"%[89A-F][0-9A-F]")


def text_of(value: Any) -> str:
    return HIVE_NULL if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def folder_name(key: str, value: Any) -> str:
    """Return the name that a value gets in a new dataset, unless another differs from it only by case."""
    # Spark refuses an empty value, and writes it as null itself.
    text = HIVE_NULL if value in (None, "") else _ESCAPED_IN_VALUE.sub(_escape, text_of(value))
    return f"{_ESCAPED_IN_KEY.sub(_escape, key)}={text}"


def names_value(name: str, value: Any) -> bool:
    """Whether a folder's name stands for this value, in any release's spelling."""
    text = unquote(name.partition("=")[2])
    return text == text_of(value) or (text, value) == (HIVE_NULL, "")


class FolderNames:
    """Names the folders of new files, beside those that a dataset has.

    `existing` gives each file's path and partition. With `keep`, those files stay, and so does their spelling.
    Petastorm undoes no escape and knows no null, so for it neither stands in for a plain name.
    """

    def __init__(self, existing: Sequence[tuple[str, Partition]], *, keep: bool, petastorm: bool) -> None:
        self._petastorm = petastorm
        self._kept: dict[tuple[str, Any], str] = {}  # by the folder above, and the value
        self._taken: dict[str, str] = {}  # by the path as a disk that ignores case sees it
        self._escapes_all = False
        self._misread: dict[str, dict[Any, None]] = defaultdict(dict)
        for path, partition in existing:
            above = ""
            for name, (key, value) in zip(path.split("/")[:-1], partition.items(), strict=False):
                if keep and (above, value) not in self._kept and names_value(name, value):
                    self._kept[above, value] = name
                    self._escapes_all |= _fully_escaped(key, value) == name and (
                        name not in _spellings(folder_name(key, value))
                    )
                above += f"{name}/"
                self._taken.setdefault(_folded(above), above)

    @classmethod
    def beside(cls, files: Any, *, keep: bool, petastorm: bool) -> "FolderNames":
        """Take the existing folders from a Manifest."""
        rows = zip(files.paths, zip(*files.partitions.values(), strict=True), strict=False)
        folders = dict.fromkeys((path[: path.rfind("/") + 1], values) for path, values in rows)
        existing = [(folder, dict(zip(files.partitions, values, strict=True))) for folder, values in folders]
        return cls(existing, keep=keep, petastorm=petastorm)

    def folder_of(self, partition: Partition) -> str:
        """Return `key=value/` for each column."""
        above = ""
        for key, value in partition.items():
            if (above, value) not in self._kept:
                self._kept[above, value] = self._new_name(above, key, value)
            above += f"{self._kept[above, value]}/"
        return above

    def doubts(self) -> list[str]:
        """Return a sentence for each way in which other tools will misread the new folders."""
        return [
            f"{problem.format(some_of(names))} imgparquet reads them right. "
            "If other tools must too, change that with map(), or do not partition by this column."
            for problem, names in self._misread.items()
        ]

    def _new_name(self, above: str, key: str, value: Any) -> str:
        usual = folder_name(key, value)
        if self._escapes_all or key == SPLIT_COLUMN:
            escaped = _fully_escaped(key, None if value == "" else value)
            usual = escaped if len(escaped) <= MAX_FOLDER_BYTES else usual
        if self._petastorm and value == "":
            usual = usual.removesuffix(HIVE_NULL)

        def is_free(name: str) -> bool:
            path = f"{above}{name}/"
            return self._taken.setdefault(_folded(path), path) == path

        stays_plain = self._petastorm or key == SPLIT_COLUMN
        name = next(filter(is_free, [usual] if stays_plain else _spellings(usual)), None)
        spelled_key, _, text = usual.partition("=")
        problems = {
            "On a disk that ignores letter case, the partitions {} share a folder with others.": not name,
            "Spark refuses a dataset with the empty partition values in {}.": not text,
            "Other tools take the text in the partitions {} for null.": text and value in ("", HIVE_NULL),
            "Spark garbles the partitions {}, which keep this dataset's older spelling until an overwrite.": (
                _NON_ASCII_ESCAPE.search(usual)
            ),
        }
        for problem in filter(problems.get, problems):
            self._misread[problem][f"{key}={value}"] = None
        if spelled_key != key and not self._escapes_all:
            self._misread["DuckDB shows the partition columns {} with escapes in their names."][key] = None
        return name or usual


def _spellings(name: str) -> Iterator[str]:
    """Yield the name, and then the same with ever more of its value's ASCII characters escaped."""
    key, _, text = name.partition("=")
    while len((name := f"{key}={text}").encode()) <= MAX_FOLDER_BYTES:
        yield name
        plain = re.match(r"(?:%..|[^\x00-\x7f])*+(.)", text)
        if not plain:
            return
        text = f"{text[: plain.start(1)]}%{ord(plain[1]):02X}{text[plain.end() :]}"


def _fully_escaped(key: str, value: Any) -> str:
    """The first release's spelling."""
    return f"{quote(key, safe='')}={quote(text_of(value), safe='')}"


def _escape(match: re.Match[str]) -> str:
    return f"%{ord(match[0]):02X}"


def _folded(path: str) -> str:
    return unicodedata.normalize("NFD", path).casefold()
