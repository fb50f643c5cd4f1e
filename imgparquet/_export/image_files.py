"""Image files in class folders."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from pathlib import PurePosixPath

from xxhash import xxh3_64_intdigest

from imgparquet._export.export_job import ExportJob
from imgparquet._images.formats.dispatch import format_of
from imgparquet._images.options import IMAGE_EXTENSIONS
from imgparquet._text import counted, some_of
from imgparquet.errors import SchemaError

# What some filesystem, shell or URL takes for more than a name; and ends that hide a file, or that Windows drops.
_UNSAFE = re.compile(r'[\x00-\x1f\x7f-\x9f/\\:*?"<>|#]|^[. ]|[. ]$')
_WINDOWS_DEVICE = re.compile(r"^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))", re.IGNORECASE)
_MOST_NAME_BYTES = 200
_SUFFIXES = {b"\x89PNG": (".png", ".apng"), b"\xff\xd8\xff": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo")}


def write_image_files(job: ExportJob) -> None:
    roles, fields = job.roles, job.ds.schema.fields
    if roles.label and fields[roles.label].shape:
        raise SchemaError(f"{roles.label!r} gives a row several labels, and a file is in one folder only.")
    texts = [name for name in dict.fromkeys([roles.label, roles.path]) if name]
    job.note_left_out([name for name in fields if name not in (roles.image, *texts)])
    names = FileNames(roles.class_names.get(roles.label or "", []), has_folders=roles.label is not None)
    digits = len(str(len(job.ds)))
    for portion in job.portions(texts, [roles.image]):
        columns = (
            portion.rows,
            portion.files[roles.image],
            job.label_names(portion),
            portion.column(roles.path),
        )
        files = [
            (names.of_file(label, path or f"{row:0{digits}}", data), data)
            for row, data, label, path in zip(*columns, strict=True)
            if data is not None
        ]
        job.write_files(files)
        job.rows += len(files)
    job.notes += names.notes("classes")


class FileNames:
    """Gives out names of one path component each, distinct also where letter case and accents are folded."""

    def __init__(self, classes: list[str], *, has_folders: bool, has_distinct_stems: bool = False) -> None:
        self._renamed_folders: list[str] = []
        self._renamed_files = 0
        self._has_folders, self._has_distinct_stems = has_folders, has_distinct_stems
        self._folders: dict[str | None, str] = {}
        self._names = DistinctNames(lambda name: unicodedata.normalize("NFD", name).casefold())
        # Names that need no change go first, so that none of them loses its place to a changed one.
        for name in sorted(classes, key=lambda name: _safe(name) != name):
            self._folder(name)

    def of_file(self, label: str | None, path: str, data: bytes) -> str:
        given = PurePosixPath(path.replace("\\", "/"))
        is_suffix = given.suffix.lower() in IMAGE_EXTENSIONS
        stem, suffix = (given.stem, given.suffix) if is_suffix else (given.name, "")
        fitting = next((suffixes for start, suffixes in _SUFFIXES.items() if data.startswith(start)), None)
        if fitting and suffix.lower() not in fitting:
            suffix = fitting[0]
        prefix = f"{self._folder(label)}/" if self._has_folders else ""
        suffix = suffix or suffix_of(data)
        if self._has_distinct_stems:
            name = self._names.claim(prefix + _safe(stem)) + suffix
        else:
            name = self._names.claim(prefix + _safe(stem), suffix)
        self._renamed_files += name != prefix + stem + suffix
        return name

    def notes(self, folders_stand_for: str) -> list[str]:
        notes = []
        if self._renamed_folders:
            renamed = some_of(self._renamed_folders)
            notes.append(f"Renamed {folders_stand_for}, to make safe and distinct folders: {renamed}.")
        if self._renamed_files:
            notes.append(f"Renamed {counted(self._renamed_files, 'file')}, to make safe and distinct names.")
        return notes

    def _folder(self, label: str | None) -> str:
        if label not in self._folders:
            self._folders[label] = self._names.claim("unlabelled" if label is None else _safe(label))
            if label not in (None, self._folders[label]):
                self._renamed_folders.append(f"{label} → {self._folders[label]}")
        return self._folders[label]


class DistinctNames:
    """Numbers each name that was given out before. Names that `fold` makes equal count as one."""

    def __init__(self, fold: Callable[[str], str] = str) -> None:
        self._fold = fold
        self._uses: Counter[int] = Counter()  # by hash, which is smaller than the name

    def claim(self, stem: str, suffix: str = "") -> str:
        while True:
            key = xxh3_64_intdigest(self._fold(stem + suffix).encode())
            self._uses[key] += 1
            if self._uses[key] == 1:
                return stem + suffix
            stem = f"{stem}-{self._uses[key]}"


def _safe(name: str) -> str:
    shortened = name.encode(errors="replace")[:_MOST_NAME_BYTES].decode(errors="ignore")
    return _WINDOWS_DEVICE.sub("_", _UNSAFE.sub("_", shortened)) or "_"


def suffix_of(data: bytes) -> str:
    name = format_of(data) or "bin"
    return "." + {"JPEG": "jpg", "JPEG2000": "jp2", "Netpbm": "pnm"}.get(name, name.lower())
