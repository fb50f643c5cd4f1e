"""`imgparquet info`, `head` and `rejected`."""

import json
import math
from typing import TYPE_CHECKING, Any

import click

from imgparquet._cli import console
from imgparquet._cli.console import print_json, print_table, say, size_text
from imgparquet._text import counted, some_of

if TYPE_CHECKING:
    from imgparquet._fs.folder import Folder
    from imgparquet._schema.unischema import UnischemaField

_SNAPSHOTS_SHOWN = 20
_VALUES_SHOWN = 8
_TEXT_SHOWN = 60


@click.command()
@click.argument("url")
@console.snapshot
@console.storage_options
@console.as_json
def info(url: str, snapshot: int | str | None, storage_options: dict[str, Any] | None, as_json: bool) -> None:
    """Show a dataset's size, schema, snapshots and unfinished builds."""
    from imgparquet._format.snapshot import latest_snapshot
    from imgparquet._fs.urls import open_folder
    from imgparquet._read.dataset import open_dataset, view_of

    folder = open_folder(url, storage_options)
    entry = folder.stat()
    history = _history(folder) if entry and entry.is_folder else {"snapshots": [], "unfinished_builds": []}
    if history["unfinished_builds"] and not ((latest := latest_snapshot(folder)) and latest.schema):
        if as_json:
            print_json({"url": folder.url_of(), "snapshot": None, "rows": None, **history})
        else:
            say(f"{folder.url_of()}\n  No build has committed here yet.")
            _print_history(history)
        return
    ds = open_dataset(url, snapshot=snapshot, storage_options=storage_options)
    current = view_of(ds).snapshot
    facts: dict[str, Any] = {
        "url": folder.url_of(),
        "snapshot": ds.snapshot,
        "rows": len(ds),
        "files": len(current.files),
        "row_groups": len(current.files.row_groups),
        "bytes": current.files.bytes,
        "partition_by": current.partition_by,
        "classes": ds.classes,
        "rejected": sum(build.rejected for build in current.builds),
        "ignored": sum(build.ignored for build in current.builds),
        "filtered": sum(build.filtered for build in current.builds),
        "notes": [note for build in current.builds for note in build.notes],
    }
    if as_json:
        print_json({**facts, "schema": json.loads(ds.schema.to_json()), **history})
        return
    say(facts["url"])
    layout = f"{counted(facts['files'], 'file')} and {counted(facts['row_groups'], 'row group')}"
    lines = [("rows", f"{len(ds):,}"), ("size", f"{size_text(facts['bytes'])} in {layout}")]
    lines += [("partitioned by", ", ".join(current.partition_by))] if current.partition_by else []
    lines += [("classes", f"{len(ds.classes):,}: {some_of(ds.classes, 10)}")] if ds.classes else []
    lines += [
        (fate, counted(facts[fate], "input")) for fate in ("rejected", "ignored", "filtered") if facts[fate]
    ]
    print_table(lines + [("note", note) for note in facts["notes"]], indent=2)
    say(f"\n{ds.schema}")
    _print_history(history)


@click.command()
@click.argument("url")
@click.option(
    "-n", "--rows", "count", type=click.IntRange(min=0), default=5, show_default=True, help="How many."
)
@console.snapshot
@console.storage_options
@console.as_json
def head(
    url: str, count: int, snapshot: int | str | None, storage_options: dict[str, Any] | None, as_json: bool
) -> None:
    """Show the first rows. A large array appears as its dtype and shape."""
    from imgparquet._read.dataset import open_dataset

    ds = open_dataset(url, snapshot=snapshot, storage_options=storage_options)
    rows = [
        {name: _brief(value) for name, value in ds[index].items()} for index in range(min(count, len(ds)))
    ]
    if as_json:
        print_json(rows)
    else:
        fields = ds.schema.fields
        print_table(
            ([_cell(field, row[name]) for name, field in fields.items()] for row in rows), list(fields)
        )


@click.command()
@click.argument("url")
@console.snapshot
@console.storage_options
@console.as_json
def rejected(
    url: str, snapshot: int | str | None, storage_options: dict[str, Any] | None, as_json: bool
) -> None:
    """List the inputs that builds rejected, with the reasons."""
    from imgparquet._read.dataset import open_dataset

    rejections = open_dataset(url, snapshot=snapshot, storage_options=storage_options).rejected()
    if as_json:
        print_json(rejections)
    elif rejections:
        print_table((entry["path"], entry["reason"]) for entry in rejections)
    else:
        say("Nothing was rejected.", err=True)


def _history(folder: "Folder") -> dict[str, list[dict[str, Any]]]:
    from imgparquet._format.finding import history_of
    from imgparquet._format.workspace import unfinished_builds

    return {"snapshots": history_of(folder, _SNAPSHOTS_SHOWN), "unfinished_builds": unfinished_builds(folder)}


def _print_history(history: dict[str, list[dict[str, Any]]]) -> None:
    if snapshots := history["snapshots"]:
        say("\nSnapshots" + f" (the newest {len(snapshots)})" * (snapshots[0]["snapshot"] > 1))
        print_table(
            (
                (
                    each["snapshot"],
                    each["operation"],
                    each["created"],
                    counted(each["rows"], "row"),
                    ", ".join(each["tags"]),
                )
                for each in snapshots
            ),
            indent=2,
        )
    if builds := history["unfinished_builds"]:
        say("\nUnfinished builds (continue one with build --resume, or delete them with vacuum)")
        print_table(
            (
                (
                    b["id"],
                    f"{b['tasks_done']} of {b['tasks'] or '?'} tasks done",
                    f"last active {b['last_active']}",
                )
                for b in builds
            ),
            indent=2,
        )


def _brief(value: Any) -> Any:
    """Return a value as JSON, with no pixels."""
    import numpy as np

    if isinstance(value, np.ndarray) and value.size > _VALUES_SHOWN:
        return {"dtype": value.dtype.name, "shape": list(value.shape)}
    if isinstance(value, bytes):
        return {"dtype": "bytes", "shape": [len(value)]}
    if isinstance(value, np.ndarray) and value.ndim:
        return [_brief(item) for item in value]
    plain = (
        value.item() if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU" else value
    )
    is_json = (
        plain is None or isinstance(plain, int | str) or (isinstance(plain, float) and math.isfinite(plain))
    )
    return plain if is_json else str(plain)


def _cell(field: "UnischemaField", value: Any) -> str:
    if isinstance(value, dict):
        return f"{value['dtype']} {tuple(value['shape'])}"
    if field.classes and isinstance(value, int) and 0 <= value < len(field.classes):
        return f"{value} ({field.classes[value]})"
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _TEXT_SHOWN else f"{text[: _TEXT_SHOWN // 2]}…{text[-_TEXT_SHOWN // 2 :]}"
