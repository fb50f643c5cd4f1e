"""What a snapshot remembers beside its rows: the fate of each build's inputs, and the keys of deleted rows."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from imgparquet._fs.folder import Folder
from imgparquet._fs.names import METADATA
from imgparquet.errors import DamagedDatasetError

REJECTIONS = re.compile(rf"{METADATA}/rejected-(?P<build>[0-9a-f]{{16}})\.jsonl")
KEYS = re.compile(rf"{METADATA}/manifests/(?P<build>[0-9a-f]{{16}})\.keys")


@dataclass(frozen=True)
class BuildRecord:
    """What became of one build's inputs: rows + rejected + ignored + filtered were listed."""

    id: str
    fingerprint: str
    rows: int
    rejected: int
    ignored: int
    filtered: int
    notes: list[str]

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "BuildRecord":
        build = cls(**stored)
        counts = (build.rows, build.rejected, build.ignored, build.filtered)
        if {*map(type, counts)} != {int} or min(counts) < 0 or not isinstance(build.notes, list):
            raise ValueError(f"the entry for the build {build.id} is not valid")
        checked_id(build.id)
        return build

    def to_json(self) -> dict[str, Any]:
        return vars(self)


@dataclass(frozen=True)
class KeyFile:
    """The hashed keys of the rows that one edit deleted."""

    id: str  # the edit's
    checksum: str
    purged: bool
    forgotten: bool = False  # by an overwrite; those of a purge stay listed, for a restore

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "KeyFile":
        return cls(**{**stored, "id": checked_id(stored["id"])})

    @property
    def path(self) -> str:
        return f"{METADATA}/manifests/{self.id}.keys"

    def to_json(self) -> dict[str, Any]:
        return vars(self)


def rejections_name(build_id: str) -> str:
    return f"{METADATA}/rejected-{build_id}.jsonl"


def rejections_of(folder: Folder, builds: Iterable[BuildRecord]) -> list[dict[str, str]]:
    stamped = stamped_rejections_of(folder, builds)
    return [{key: text for key, text in entry.items() if key != "stamp"} for entry in stamped]


def stamped_rejections_of(folder: Folder, builds: Iterable[BuildRecord]) -> list[dict[str, str]]:
    rejections = []
    for name in (rejections_name(build.id) for build in builds if build.rejected):
        try:
            rejections += [dict(json.loads(line)) for line in folder.read(name).splitlines()]
        except (ValueError, TypeError) as error:
            raise DamagedDatasetError(
                f"{folder.url_of(name)!r} is damaged ({error}). Restore it from a copy."
            ) from None
    return rejections


def checked_id(stored: Any) -> str:
    if not re.fullmatch(r"[0-9a-f]+", stored):
        raise ValueError("a build's id is not valid")
    return stored
