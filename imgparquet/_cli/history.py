"""`imgparquet history`, `diff`, `tag` and `restore`."""

from typing import TYPE_CHECKING, Any

import click

from imgparquet._cli import console
from imgparquet._cli.console import number_or_tag, print_json, print_table, say
from imgparquet._text import counted, some_of

if TYPE_CHECKING:
    from imgparquet._read.dataset import Dataset

_PATHS_SHOWN = 5


@click.command()
@click.argument("url")
@console.storage_options
@console.as_json
def history(url: str, storage_options: dict[str, Any] | None, as_json: bool) -> None:
    """List a dataset's snapshots and their tags."""
    from imgparquet._edit.history import history as list_snapshots

    snapshots = list_snapshots(url, storage_options=storage_options)
    if as_json:
        print_json(snapshots)
    elif snapshots:
        rows = ({**each, "rows": f"{each['rows']:,}", "tags": ", ".join(each["tags"])} for each in snapshots)
        print_table((list(row.values()) for row in rows), list(snapshots[0]))
    else:
        say("Another tool wrote this dataset, so it has no snapshots.", err=True)


@click.command()
@click.argument("url")
@click.argument("old", type=number_or_tag)
@click.argument("new", type=number_or_tag, required=False)
@console.storage_options
@console.as_json
def diff(
    url: str, old: int | str, new: int | str | None, storage_options: dict[str, Any] | None, as_json: bool
) -> None:
    """Count the rows added, deleted and changed between two snapshots.

    OLD and NEW are numbers or tags. NEW is the newest by default.
    """
    from imgparquet._read.dataset import open_dataset

    before, after = (open_dataset(url, snapshot=each, storage_options=storage_options) for each in (old, new))
    facts, views = _compared(before, after)
    if as_json:
        print_json(facts)
    else:
        say(f"From snapshot {before.snapshot} to {after.snapshot}:")
        _print_differences(facts, views)


@click.command()
@click.argument("url")
@click.argument("name")
@click.option("--remove", is_flag=True, help="Free the name. The snapshot stays until a vacuum ends it.")
@click.option("--dry-run", is_flag=True, help="Say what would be done, and change nothing.")
@console.snapshot
@console.storage_options
@console.as_json
def tag(
    url: str,
    name: str,
    remove: bool,
    dry_run: bool,
    snapshot: int | str | None,
    storage_options: dict[str, Any] | None,
    as_json: bool,
) -> None:
    """Name a snapshot, so that overwrites and vacuums keep it."""
    from imgparquet._edit.history import commit_tag, plan_tag
    from imgparquet._read.dataset import open_dataset

    ds = open_dataset(url, snapshot=snapshot, storage_options=storage_options)
    planned = plan_tag(ds, name, remove)
    number = planned.base.tags[name] if remove else ds.snapshot
    if not dry_run:
        commit_tag(planned)
    if as_json:
        print_json({"tag": name, "snapshot": number, "removed": remove, "dry_run": dry_run})
    elif remove:
        say(f"{'Would remove' if dry_run else 'Removed'} the tag {name!r} from snapshot {number}.")
    else:
        say(f"{'Would tag' if dry_run else 'Tagged'} snapshot {number} as {name!r}.")


@click.command()
@click.argument("url")
@click.argument("snapshot", type=number_or_tag)
@click.option(
    "--dry-run", is_flag=True, help="Count the rows that would come, go and change, and change nothing."
)
@console.storage_options
@console.as_json
def restore(
    url: str, snapshot: int | str, dry_run: bool, storage_options: dict[str, Any] | None, as_json: bool
) -> None:
    """Make an earlier snapshot's rows current, as a new snapshot.

    SNAPSHOT is a number or a tag, as `imgparquet history` lists them.
    """
    from imgparquet._edit.history import restore as run_restore
    from imgparquet._edit.target import editable_view
    from imgparquet._read.dataset import open_dataset

    ds = open_dataset(url, snapshot=snapshot, storage_options=storage_options)
    if dry_run:
        editable_view(ds, "restore")
        facts, views = _compared(open_dataset(url, storage_options=storage_options), ds)
        if as_json:
            print_json({"dry_run": True, "restored": ds.snapshot, "rows": len(ds), **facts})
        else:
            say(f"Would restore snapshot {ds.snapshot}, of {counted(len(ds), 'row')}:")
            _print_differences(facts, views)
        return
    restored = run_restore(ds)
    if as_json:
        print_json(
            {"dry_run": False, "restored": ds.snapshot, "rows": len(ds), "snapshot": restored.snapshot}
        )
    elif restored.snapshot == ds.snapshot:
        say(f"Nothing to do: snapshot {ds.snapshot} is the newest.")
    else:
        say(
            f"Restored the {counted(len(ds), 'row')} of snapshot {ds.snapshot}, as snapshot {restored.snapshot}."
        )


def _compared(old: "Dataset", new: "Dataset") -> tuple[dict[str, Any], dict[str, "Dataset"]]:
    from imgparquet._edit.diff import diff as compare

    views, before, after = compare(old, new), old.schema.fields, new.schema.fields
    return {
        "old": old.snapshot,
        "new": new.snapshot,
        **{fate: len(view) for fate, view in views.items()},
        "added_columns": [name for name in after if name not in before],
        "dropped_columns": [name for name in before if name not in after],
    }, views


def _print_differences(facts: dict[str, Any], views: dict[str, "Dataset"]) -> None:
    from imgparquet._schema.roles import path_field

    lines = []
    for fate, view in views.items():
        path = path_field(view.schema)
        paths = view.select(path.name)[: _PATHS_SHOWN + 1][path.name] if path else ()
        lines.append((fate, counted(len(view), "row"), some_of(map(str, paths), _PATHS_SHOWN)))
    for key in ("added_columns", "dropped_columns"):
        if names := facts[key]:
            lines.append((key.partition("_")[0], counted(len(names), "column"), some_of(names, 20)))
    print_table(lines, indent=2)
