"""What a build is asked to do, what its destination allows, and what it inherits or loses on the way."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

from imgparquet._build.inference import Blueprint
from imgparquet._build.source import Source, column_names, parts_of
from imgparquet._check import flag, is_real, is_whole, one_of, whole_number
from imgparquet._format.partitions import SPLIT_COLUMN
from imgparquet._format.snapshot import Snapshot, latest_snapshot
from imgparquet._fs.folder import Folder
from imgparquet._fs.names import METADATA, is_housekeeping
from imgparquet._fs.urls import open_folder
from imgparquet._read.dataset import Dataset, name_of
from imgparquet._schema.codecs import ImageFileCodec, MixedCodec, codecs_in
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.revision import revised
from imgparquet._schema.unischema import Hint, Unischema, UnischemaField
from imgparquet._text import some_of
from imgparquet.errors import AlreadyExistsError, OptionError, SchemaError

DEFAULT_ROW_GROUP_MB = 16
DEFAULT_MAX_REJECTED = 0.5

_MODES = ("create", "append", "overwrite")
_COMPRESSIONS = ("zstd", "lz4", "snappy", "gzip", "brotli")
_MAX_ROW_GROUP_MB = 512

# What a build that crashed in mid-commit leaves in a folder.
_PUBLISHED = re.compile(r"part-[0-9a-f]{16}-\d+\.parquet|[^=]+=.*|_common_metadata")

_SPLIT_FOLDER = f"{SPLIT_COLUMN}="
_ADVICE = "Call create_training_dataset with a new version, or write to another folder."


@dataclass(frozen=True)
class WriteOptions:
    schema: Unischema | None
    complete: bool  # the schema names every field; if not, the rest are inferred
    mode: str
    partition_by: list[str] | None
    num_files: int | None
    row_group_bytes: int
    compression: str | None
    resume: bool
    max_rejected: float
    petastorm: bool
    skip_by: str | None  # the column of keys for `skip_existing`


def write_options(
    schema: Any,
    *,
    mode: Any = "create",
    partition_by: Any = None,
    num_files: Any = None,
    row_group_mb: Any = DEFAULT_ROW_GROUP_MB,
    compression: Any = None,
    resume: bool = False,
    max_rejected: Any = DEFAULT_MAX_REJECTED,
    petastorm: bool = False,
    skip_existing: Any = False,
) -> WriteOptions:
    one_of("mode", mode, _MODES)
    if not isinstance(skip_existing, str):
        skip_existing = "path" if flag("skip_existing", skip_existing) else None
    if skip_existing is not None and mode != "append":
        raise OptionError('skip_existing leaves out rows that the dataset has, so it needs mode="append".')
    if not (is_real(row_group_mb) and 0 < row_group_mb <= _MAX_ROW_GROUP_MB):
        raise OptionError(
            f"row_group_mb must be above 0 and at most {_MAX_ROW_GROUP_MB}, not {row_group_mb!r}."
        )
    codec = str(compression).lower()
    if codec not in ("none", "uncompressed", *_COMPRESSIONS):
        raise OptionError(
            f"compression must be None or one of {', '.join(_COMPRESSIONS)}, not {compression!r}."
        )
    is_count = is_whole(max_rejected) and max_rejected >= 0
    if not is_count and not (is_real(max_rejected) and 0 <= max_rejected < 1):
        raise OptionError(
            f"max_rejected must be a count, such as 10, or a fraction below 1, such as 0.05, not {max_rejected!r}."
        )
    if not isinstance(schema, Unischema | list | tuple | None):
        example = (
            "[field]" if isinstance(schema, UnischemaField) else "a Unischema or a list of UnischemaField"
        )
        raise SchemaError(f"schema must be {example}, not {type(schema).__name__}.")
    is_partitioned = len(partition_by) > 0 if isinstance(partition_by, Sized) else partition_by is not None
    return WriteOptions(
        schema=Unischema("dataset", schema)
        if schema and not isinstance(schema, Unischema)
        else schema or None,
        complete=isinstance(schema, Unischema),
        mode=mode,
        partition_by=list(column_names(partition_by, "partition_by")) if is_partitioned else None,
        num_files=None if num_files is None else whole_number("num_files", num_files, 1),
        row_group_bytes=max(1, int(row_group_mb * 2**20)),
        compression=codec if codec in _COMPRESSIONS else None,
        resume=flag("resume", resume),
        max_rejected=max_rejected,
        petastorm=flag("petastorm", petastorm),
        skip_by=skip_existing,
    )


def inspect_destination(folder: Folder) -> Snapshot | None:
    """Return the newest snapshot, if any. Refuse a destination that holds something other than a dataset."""
    own = folder.stat()
    if own is not None and not own.is_folder:
        raise AlreadyExistsError(
            f"{folder.url_of()!r} is a file, and a dataset is a folder. Choose another name."
        )
    # A dataset's own folder is not listed, since it may hold a million files.
    if (latest := own and latest_snapshot(folder)) and latest.schema:
        return latest
    names = [entry.name for entry in folder.entries() if not is_housekeeping(entry.name)]
    latest = None
    # Looked up apart, since a listing that runs beside another writer can show its files and not yet this folder.
    if names and (METADATA in names or folder.stat(METADATA)):
        latest = latest_snapshot(folder)
        names = [name for name in names if name != METADATA and not _PUBLISHED.fullmatch(name)]
    if names and not (latest and latest.schema):
        raise AlreadyExistsError(
            f"{folder.url_of()!r} holds files that are not an imgparquet dataset ({some_of(sorted(names), 3)}), "
            "so nothing is written there. Choose a new or empty folder."
        )
    return latest


def check_mode(folder: Folder, base: Snapshot | None, options: WriteOptions) -> None:
    if base is None or base.schema is None:
        return
    url = folder.url_of()
    if options.mode == "create":
        raise AlreadyExistsError(
            f"{url!r} already holds a dataset of {base.rows:,} rows. "
            'Choose another folder, or pass mode="append" or mode="overwrite" (--append or --overwrite).'
        )
    if options.mode != "append":
        return
    if options.partition_by not in (None, base.partition_by):
        raise SchemaError(
            f"{url!r} is partitioned by {base.partition_by}, not {options.partition_by}. "
            "Leave partition_by out: an append inherits it."
        )
    if options.petastorm and base.added:
        raise SchemaError(
            f"Petastorm could not read the added columns of {url!r}: {some_of(base.added)}. "
            "Fold them in with compact first, or drop petastorm=True."
        )
    given = options.schema.fields if options.schema else {}
    required = [name for name in base.schema.fields if name not in base.optional]
    for name in dict.fromkeys([*required, *given]) if options.complete else given:
        ours, theirs = given.get(name), base.schema.fields.get(name)
        if ours is None or theirs is None or _as_declared(ours) != _as_declared(theirs):
            raise SchemaError(
                f"The schema given has {ours or f'no field {name!r}'}, but {url!r} has {theirs or 'no such field'}. "
                "Leave the schema out: an append inherits it."
            )


def _as_declared(field: UnischemaField) -> UnischemaField:
    """Leave out of a comparison what a build adds to a declared field."""
    return replace(revised(field), classes=None)


def inherited(base: Snapshot | None, options: WriteOptions) -> WriteOptions:
    """Return the options with what an append takes over from the dataset."""
    if options.mode != "append" or base is None or base.schema is None:
        return options
    for name, field in options.schema.fields.items() if options.schema else ():
        known = base.schema.fields[name].classes or []
        if field.classes and field.classes != known[: len(field.classes)]:
            raise SchemaError(
                f"The schema given numbers the classes of {name!r} as {some_of(field.classes)}, "
                f"but the dataset has {some_of(known) or 'none'}. Leave the schema out: an append inherits it."
            )
    petastorm = options.petastorm or base.petastorm
    return replace(
        options, schema=base.schema, complete=True, partition_by=base.partition_by, petastorm=petastorm
    )


def declared_fields(options: WriteOptions) -> dict[str, UnischemaField]:
    return dict(options.schema.fields) if options.schema else {}


def blueprint_for(options: WriteOptions, hints: dict[str, Hint], *, appending: bool) -> Blueprint:
    """`hints` already number their classes as the declared fields do."""
    declared, hints = declared_fields(options), dict(hints)
    for name, field in declared.items():
        classes = hints[name].classes if name in hints else None
        if not classes or kind_of(field.numpy_dtype) not in "iu":
            continue
        if field.classes and not appending and len(classes) > len(field.classes):
            raise SchemaError(
                f"The source has the classes {some_of(classes[len(field.classes) :])}, "
                f"which the field {name!r} does not list. Add them to its classes."
            )
        if appending and not field.classes:
            if not all(label.isdecimal() and int(label) == number for number, label in enumerate(classes)):
                raise SchemaError(
                    f"The dataset's {name!r} has no class names, so the source's classes ({some_of(classes)}) "
                    "cannot be matched to its numbers. Append rows whose labels are numbers already."
                )
            hints[name] = replace(hints[name], classes=None)
    return Blueprint(options.schema.name if options.schema else "dataset", declared, options.complete, hints)


def check_shared_files(folder: Folder, latest: Snapshot | None, mode: str) -> list[str]:
    """A training dataset and its splits are several datasets over the same files.

    Refuse to delete files that another one lists. Return a warning for a write that only adds some.
    """
    if _has_splits(latest):
        what = "a training dataset that shares its files with its splits"
    elif _has_splits(_snapshot_above_split(folder)):
        what = "inside a training dataset whose splits share their files with the whole"
    else:
        return []
    if latest and mode != "append":
        raise AlreadyExistsError(f"{folder.url_of()!r} is {what}, so it cannot be replaced. {_ADVICE}")
    return [f"{folder.url_of()!r} is {what}. After this write, the whole and its splits disagree. {_ADVICE}"]


def _snapshot_above_split(folder: Folder) -> Snapshot | None:
    local = folder.local_path()
    above, found, _ = (os.path.realpath(local) if local else folder.url).rpartition(_SPLIT_FOLDER)
    if not (found and above.endswith(("/", os.sep))):
        return None
    return latest_snapshot(open_folder(above, folder.options))


def _has_splits(snapshot: Snapshot | None) -> bool:
    if snapshot is None or SPLIT_COLUMN in snapshot.partition_by:
        return False
    return any(path.startswith(_SPLIT_FOLDER) for path in snapshot.files.paths)


def lost_originals(
    source: Source,
    written: Mapping[str, UnischemaField],
    declared: Collection[str],
    *,
    appending: bool,
) -> Iterator[str]:
    """Yield a warning for each column of originals that the `written` fields do not keep as they were."""
    origin, steps = parts_of(source)
    for part in (origin, *steps):
        if not isinstance(ds := getattr(part, "dataset", None), Dataset):
            continue
        for field in ds.schema.fields.values():
            if not any(isinstance(codec, ImageFileCodec) for codec in codecs_in(field.codec)):
                continue
            copy = written.get(field.name) or _renamed(field, written, ds.schema.fields)
            is_file = copy is not None and isinstance(copy.codec, ImageFileCodec)
            if copy is None or (copy.name in declared and not appending and not is_file):
                continue  # the user has dropped it, or has said how to store it
            loss = (
                f"Column {field.name!r} of {name_of(ds)!r} holds original image files, but only their decoded pixels "
                f"of shape {field.shape} are written."
            )
            if isinstance(field.codec, MixedCodec):
                yield f"{loss} Its datasets store them in different ways; to keep the files, copy each by itself."
            elif part is not origin:
                yield f"{loss} To keep the files, start from from_dataset(ds, keep_encoded=True), and join the rest."
            elif appending and not is_file:
                yield f"{loss} An append takes the destination's codec; to keep the files, write a new dataset."
            elif not getattr(part, "keep_encoded", False):
                yield f"{loss} To keep the files, use from_dataset(ds, keep_encoded=True) (--keep-encoded)."
            elif appending and vars(copy.codec) != vars(field.codec):
                yield (
                    f"The files of {field.name!r} are copied, but will be read with the destination's {copy.codec}, "
                    f"not with {field.codec}. Masks, boxes and `affine` do not follow."
                )


def _renamed(
    field: UnischemaField, written: Mapping[str, UnischemaField], before: Collection[str]
) -> UnischemaField | None:
    """Return a new column that looks like this one."""
    for new in written.values():
        is_alike = new.numpy_dtype == field.numpy_dtype and len(new.shape) == len(field.shape)
        if is_alike and new.name not in before:
            return new
    return None
