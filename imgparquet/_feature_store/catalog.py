"""A store's entries: one JSON file per version, which is created once and never changed.

feature_groups/NAME/v1.json
training_datasets/NAME/v1.json
data/NAME-v1-TOKEN/             the dataset that an entry names
"""

import json
import re
from dataclasses import asdict, dataclass, field
from difflib import get_close_matches
from typing import Any

from imgparquet._check import text, whole_number
from imgparquet._format.workspace import new_id
from imgparquet._fs.folder import Folder
from imgparquet._text import some_of
from imgparquet.errors import (
    AlreadyExistsError,
    DamagedDatasetError,
    FormatVersionError,
    NotFoundError,
    OptionError,
)

FORMAT_VERSION = 1
KINDS = FEATURE_GROUP, TRAINING_DATASET = "feature_group", "training_dataset"

_NAME = re.compile(r"\w([\w.-]{0,98}\w)?", re.ASCII)
_ENTRY_FILE = re.compile(r"v([1-9][0-9]*)\.json")
_DATA_FOLDER = re.compile(rf"data/(?P<name>{_NAME.pattern})-v(?P<version>[1-9][0-9]*)-[0-9a-f]+", re.ASCII)


@dataclass(frozen=True)
class CatalogEntry:
    kind: str
    name: str
    version: int
    description: str
    folder: str  # relative, so that a store can be moved and no URL's password is kept
    created: str = ""
    rows: int = 0
    primary_key: list[str] = field(default_factory=list)
    splits: dict[str, int] = field(default_factory=dict)  # rows in each
    sources: list[dict[str, Any]] = field(default_factory=list)
    statistics: dict[str, Any] | None = None


class Catalog:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def draft(self, kind: str, name: str, version: int, description: str) -> CatalogEntry:
        """Return an entry with a folder of its own, so that racing creators never share files."""
        check_name(name, f"A {spoken(kind)}")
        version = whole_number("version", version, 1)
        text("description", description)
        entry = CatalogEntry(kind, name, version, description, f"data/{name}-v{version}-{new_id()}")
        if version in self._versions(kind, name):
            raise self.taken(entry)
        return entry

    def add(self, entry: CatalogEntry) -> bool:
        """Commit an entry. Return False if another creator was first."""
        stored = json.dumps({"format_version": FORMAT_VERSION, **asdict(entry)}, allow_nan=False)
        created = self.folder.create(_file_of(entry.kind, entry.name, entry.version), stored.encode())
        self.folder.sync([f"{entry.kind}s/{entry.name}", f"{entry.kind}s", "data", ""])
        return created

    def taken(self, entry: CatalogEntry) -> AlreadyExistsError:
        free = max([entry.version, *self._versions(entry.kind, entry.name)]) + 1
        return AlreadyExistsError(
            f"Version {entry.version} of the {spoken(entry.kind)} {entry.name!r} already exists in "
            f"{self.folder.url_of()!r}. Versions are never replaced: pass version={free}."
        )

    def find(self, kind: str, name: str, version: int | None) -> CatalogEntry:
        check_name(name, f"A {spoken(kind)}")
        versions = self._versions(kind, name)
        if not versions:
            raise self.unknown(name, [kind])
        version = versions[-1] if version is None else whole_number("version", version, 1)
        if version not in versions:
            raise NotFoundError(
                f"The {spoken(kind)} {name!r} has no version {version}. It has {some_of(versions[::-1], 20)}."
            )
        return self._read(kind, name, version)

    def unknown(self, name: str, kinds: list[str]) -> NotFoundError:
        """Return the error for a name that none of these kinds has."""
        names = {kind: sorted({known for _, known, _ in self._keys([kind])}) for kind in KINDS}
        known = sorted({known for kind in kinds for known in names[kind]})
        lowered = {each.lower(): each for each in known}
        if other := next((kind for kind in KINDS if name in names[kind]), None):
            hint = f"That is a {spoken(other)}: use get_{other}."
        elif near := get_close_matches(name.lower(), lowered):
            hint = f"Did you mean {' or '.join(repr(lowered[each]) for each in near)}?"
        else:
            hint = f"It has {some_of(known, 10) or 'none yet'}."
        wanted = " or ".join(map(spoken, kinds))
        return NotFoundError(f"The store {self.folder.url_of()!r} has no {wanted} named {name!r}. {hint}")

    def entries(self, name: str | None = None) -> list[CatalogEntry]:
        keys = [key for key in self._keys(list(KINDS)) if name in (None, key[1])]
        return self.folder.each(lambda key: self._read(*key), keys)

    def owner_of(self, url: str) -> CatalogEntry | None:
        """Return the entry whose data is at this URL, however the URL spells the store."""
        for match in _DATA_FOLDER.finditer(url):
            name, version = match["name"], int(match["version"])
            for kind in (kind for kind in KINDS if version in self._versions(kind, name)):
                if (entry := self._read(kind, name, version)).folder == match[0]:
                    return entry
        return None

    def _keys(self, kinds: list[str]) -> list[tuple[str, str, int]]:
        named = [
            (kind, child.name)
            for kind in kinds
            for child in sorted(self.folder.entries(f"{kind}s"))
            if child.is_folder and _NAME.fullmatch(child.name)
        ]
        versions = self.folder.each(lambda pair: self._versions(*pair), named)
        return [(*pair, version) for pair, found in zip(named, versions, strict=True) for version in found]

    def _versions(self, kind: str, name: str) -> list[int]:
        matches = (_ENTRY_FILE.fullmatch(child.name) for child in self.folder.entries(f"{kind}s/{name}"))
        return sorted(int(match[1]) for match in matches if match)

    def _read(self, kind: str, name: str, version: int) -> CatalogEntry:
        file = _file_of(kind, name, version)
        data = self.folder.read(file)
        try:
            stored = dict(json.loads(data))
            if (found := stored.pop("format_version")) > FORMAT_VERSION:
                raise FormatVersionError(
                    f"{self.folder.url_of(file)!r} has format version {found}, which a newer release wrote. "
                    "Upgrade with: pip install --upgrade imgparquet"
                )
            entry = CatalogEntry(**stored)
            if not _DATA_FOLDER.fullmatch(entry.folder) or not all(map(_NAME.fullmatch, entry.splits.keys())):
                raise ValueError("it names a folder outside the store's data")
        except FormatVersionError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedDatasetError(
                f"The entry {self.folder.url_of(file)!r} is damaged ({type(error).__name__}: {error}). "
                "Restore it from a copy, or delete it and create that version again."
            ) from None
        return entry


def spoken(kind: str) -> str:
    return kind.replace("_", " ")


def check_name(name: object, owner: str) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise OptionError(
            f"{owner} cannot be named {name!r}. A name becomes a folder, so use up to 100 ASCII letters, "
            "digits and '_', with '-' and '.' only between them."
        )


def _file_of(kind: str, name: str, version: int) -> str:
    return f"{kind}s/{name}/v{version}.json"
