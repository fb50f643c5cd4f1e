"""What a build may do at its destination, and what it inherits from it."""

import re
from dataclasses import replace

from imgparquet._build.inference import Blueprint
from imgparquet._build.options import WriteOptions
from imgparquet._format.snapshot import METADATA, Snapshot, latest_snapshot
from imgparquet._fs.folder import Folder
from imgparquet._fs.housekeeping import is_housekeeping
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.revision import revised
from imgparquet._schema.unischema import Hint, UnischemaField
from imgparquet._text import some_of
from imgparquet.errors import AlreadyExistsError, SchemaError

# What a build that crashed in mid-commit leaves in a folder.
_PUBLISHED = re.compile(r"part-[0-9a-f]{16}-\d+\.parquet|[^=]+=.*|_common_metadata")


def inspect_destination(folder: Folder) -> Snapshot | None:
    """Return the newest snapshot, if any. Refuse a destination that holds something other than a dataset."""
    own = folder.stat()
    if own is not None and not own.is_folder:
        raise AlreadyExistsError(
            f"{folder.url_of()!r} is a file, and a dataset is a folder. Choose another name."
        )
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
    given = options.schema.fields if options.schema else {}
    for name in {**base.schema.fields, **given} if options.complete else given:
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
