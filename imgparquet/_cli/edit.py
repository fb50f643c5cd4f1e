"""`imgparquet delete`, `update`, `add-columns`, `drop-columns` and `compact`."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from imgparquet._cli import console
from imgparquet._cli.console import print_json, print_table, say, size_text
from imgparquet._text import composed, counted, some_of
from imgparquet.errors import ImgParquetWarning, OptionError

if TYPE_CHECKING:
    from imgparquet._edit.proposal import Proposal
    from imgparquet._read.dataset import Dataset

_EXAMPLE_ROWS = 10
_FINDINGS = ("duplicates", "conflicting_labels", "blank", "near_duplicates", "shared", "near_shared")
# What is said of each operation: in a dry run, and once it is done.
_VERBS = {
    "delete": ("delete", "Deleted"),
    "purge": ("purge", "Purged"),
    "update": ("update", "Updated"),
    "drop_columns": ("drop", "Dropped"),
    "compact": ("compact", "Compacted"),
}

_where = click.option(
    "--where",
    multiple=True,
    metavar="FILTER",
    help='Pick these rows, as in label=cat,dog or "score<0.5". May be repeated.',
)
_on = click.option("--on", metavar="COLUMN", help="The column that the table's keys match.  [default: path]")
_dry_run = click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")


def _table(help: str, *, required: bool = False) -> Callable[[Any], Any]:
    return click.option("--table", metavar="FILE", required=required, help=help)


def _common(command: Any) -> Any:
    progress = click.option(
        "--progress/--no-progress", default=None, help="Show a progress bar.  [default: in a terminal]"
    )
    return console.scheduler(console.storage_options(progress(console.as_json(command))))


@click.command()
@click.argument("url")
@_where
@_table("Pick the rows whose keys this table or list holds.")
@_on
@click.option(
    "--finding",
    type=click.Choice(_FINDINGS),
    help="Pick the rows that `stats` finds. Of duplicates and near-duplicates, one of each group stays.",
)
@click.option("--against", metavar="URL", help="The other dataset, for the findings shared and near_shared.")
@click.option("--purge", is_flag=True, help="Also erase the rows from history. This cannot be undone.")
@click.option(
    "--snapshot",
    type=console.number_or_tag,
    metavar="NUMBER|TAG",
    help="Pick the rows here, to purge some already deleted.",
)
@_dry_run
@_common
def delete(
    url: str,
    where: tuple[str, ...],
    table: str | None,
    on: str | None,
    finding: str | None,
    against: str | None,
    purge: bool,
    snapshot: int | str | None,
    **flags: Any,
) -> None:
    """Delete rows. Only the files that hold them are rewritten.

    \b
    Examples:
      imgparquet delete train/ --where label=blurry --dry-run
      imgparquet delete train/ --table unwanted.txt
      imgparquet delete train/ --finding shared --against val/
    """
    from imgparquet._edit.keys import rows_in_table
    from imgparquet._edit.rows import propose_delete

    if not where and table is None and finding is None:
        raise click.UsageError(
            "Say which rows to delete, with --where, --table or --finding. To replace them all, use build --overwrite."
        )
    if (finding in ("shared", "near_shared")) != (against is not None):
        raise click.UsageError("--against URL goes with --finding shared or near_shared, and both need it.")
    key = _key_column(table, on)
    ds = _picked(_open(url, flags, snapshot), where, is_only_choice=table is None and finding is None)
    ds = rows_in_table(ds, table, key) if key else ds
    if finding:
        from imgparquet._explore.mending import rows_to_delete

        other = None if against is None else _open(against, flags)
        ds = ds.subset(
            rows_to_delete(ds, finding, other, scheduler=flags["scheduler"], workers=flags["workers"])
        )
    _conclude(propose_delete(ds, purge), counted(len(ds), "row"), flags)
    if purge and not len(ds):
        say(
            "Earlier snapshots were not searched. To purge rows that are already deleted, add --snapshot.",
            err=True,
        )


@click.command()
@click.argument("url")
@_where
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="COLUMN=VALUE",
    help="Give the picked rows this value; nothing after = is null. May be repeated.",
)
@_table("A table of keys and new values, in place of --set.")
@_on
@_dry_run
@_common
def update(
    url: str,
    where: tuple[str, ...],
    settings: tuple[str, ...],
    table: str | None,
    on: str | None,
    **flags: Any,
) -> None:
    """Change values, such as labels. A class name that is new becomes the last class.

    \b
    Examples:
      imgparquet update train/ --where path=cat/001.jpg --set label=dog
      imgparquet update train/ --table corrections.csv
    """
    from imgparquet._edit.rows import check_values, propose_update

    if bool(settings) == (table is not None):
        raise click.UsageError("Give the new values with either --set COLUMN=VALUE or --table.")
    if settings and not where:
        raise click.UsageError("Say which rows to update, with --where.")
    key, ds = _key_column(table, on), _picked(_open(url, flags), where)
    proposal = propose_update(ds, table if key else _parse_settings(ds, settings), key)
    if flags["dry_run"]:
        check_values(proposal)
    _conclude(proposal, counted(proposal.rows, "row"), flags)


@click.command("add-columns")
@click.argument("url")
@_table("A table of keys and the new columns.", required=True)
@_on
@_common
def add_columns(url: str, table: str, on: str | None, **flags: Any) -> None:
    """Add a table's columns, without rewriting the images. Rows that it leaves out get null."""
    from imgparquet._edit import columns

    before = _open(url, flags)
    running = {name: flags[name] for name in ("scheduler", "workers", "progress")}
    after = columns.add_columns(before, table, on=_key_column(table, on), **running)
    names = [name for name in after.schema.fields if name not in before.schema.fields]
    if flags["as_json"]:
        print_json({"url": after.url, "snapshot": after.snapshot, "columns": names, "total_rows": len(after)})
    else:
        say(f"Added {some_of(names, 20)} to {after.url}, as snapshot {after.snapshot}.")


@click.command("drop-columns")
@click.argument("url")
@click.argument("columns", nargs=-1, required=True)
@_dry_run
@_common
def drop_columns(url: str, columns: tuple[str, ...], **flags: Any) -> None:
    """Drop columns. Unless they were added since the last compact, every file is rewritten."""
    from imgparquet._edit.columns import propose_drop

    ds = _open(url, flags)
    names = [
        name for given in columns for name in ([given] if given in ds.schema.fields else given.split(","))
    ]
    _conclude(propose_drop(ds, names), some_of(names, 20), flags)


@click.command()
@click.argument("url")
@_dry_run
@_common
def compact(url: str, **flags: Any) -> None:
    """Merge small files, and fold added columns into them, where other tools see them."""
    from imgparquet._edit.compact import propose_compaction

    proposal = propose_compaction(_open(url, flags))
    what = f"{counted(len(proposal.touched), 'file')} into {len(proposal.parts):,}"
    _conclude(proposal, what, flags)


def _key_column(table: str | None, on: str | None) -> str | None:
    if table is None and on is not None:
        raise click.UsageError("--on names the column that a table's keys match, so it needs --table.")
    return None if table is None else on or "path"


def _open(url: str, flags: dict[str, Any], snapshot: Any = None) -> "Dataset":
    from imgparquet._read.dataset import open_dataset

    return open_dataset(url, snapshot=snapshot, storage_options=flags["storage_options"])


def _picked(ds: "Dataset", where: tuple[str, ...], *, is_only_choice: bool = False) -> "Dataset":
    """A slip in a filter with != picks too many rows, where any other picks none."""
    from imgparquet._cli.where import parse_condition

    conditions = [parse_condition(ds.schema, text) for text in where]
    view = ds.where(conditions) if conditions else ds
    for text, (column, operator, _) in zip(where, conditions, strict=True):
        if operator != "not in":
            continue
        if is_only_choice and len(view) == len(ds) > 0:
            raise OptionError(
                f"The filter {text!r} spares none of the {counted(len(ds), 'row')}, so nothing was deleted. "
                "Values are compared whole, without wildcards. To replace all rows, use build --overwrite."
            )
        if ds.schema.fields[column].nullable and (nulls := len(view.where([(column, "in", [None])]))):
            message = f"The filter {text!r} also picks {counted(nulls, 'row')} with no {column}."
            warnings.warn(message, ImgParquetWarning, stacklevel=1)
    return view


def _parse_settings(ds: "Dataset", settings: tuple[str, ...]) -> dict[str, Any]:
    from imgparquet._cli.where import unquoted
    from imgparquet._edit.typed import value_of_text
    from imgparquet._edit.values import Same

    values: dict[str, Any] = {}
    for setting in settings:
        name, equals, text = (part.strip() for part in setting.partition("="))
        if not equals or name in values:
            raise click.UsageError(f"--set takes COLUMN=VALUE, once for each column, not {setting!r}.")
        if field := ds.schema.fields.get(name):
            classes = set(map(composed, field.classes or ()))
            values[name] = Same(value_of_text(field, unquoted(text), f"--set {name}", classes))
        else:
            values[name] = text  # the update says which columns there are
    return values


def _conclude(proposal: "Proposal", what: str, flags: dict[str, Any]) -> None:
    from imgparquet._edit.proposal import carry_out

    view, dry_run = proposal.view, flags["dry_run"]
    if dry_run and not proposal.changes_nothing:
        proposal.check()
    after = None if dry_run else carry_out(proposal, flags["scheduler"], flags["workers"], flags["progress"])
    facts: dict[str, Any] = {
        "url": view.folder.url_of(),
        "dry_run": dry_run,
        "snapshot": view.snapshot.number if after is None else after.snapshot,
        "rows": proposal.rows,
        "files": len(proposal.touched),
        "bytes": proposal.replaced_bytes,
        "new_classes": proposal.new_classes,
        "ended_snapshots": list(proposal.purge.ended) if proposal.purge else [],
    }
    if flags["as_json"]:
        print_json(facts)
    elif proposal.changes_nothing:
        why = "There is nothing to merge or fold in" if proposal.name == "compact" else "No row matches"
        say(f"{why}, so {facts['url']} stays as it is.")
    else:
        _print_outcome(proposal, what, facts)


def _print_outcome(proposal: "Proposal", what: str, facts: dict[str, Any]) -> None:
    verb, done = _VERBS[proposal.name]
    if facts["dry_run"]:
        say(f"Would {verb} {what} in {facts['url']}")
    else:
        say(f"{done} {what} in {facts['url']}, as snapshot {facts['snapshot']}.")
    lines = []
    if facts["bytes"]:
        lines.append(("replaces", f"{size_text(facts['bytes'])} in {counted(facts['files'], 'file')}"))
    lines += [("new classes", some_of(names, 20)) for names in facts["new_classes"].values()]
    if facts["ended_snapshots"]:
        lines.append(("ends snapshots", some_of(facts["ended_snapshots"], 20)))
    if facts["dry_run"] and verb in ("delete", "purge", "update") and len(proposal.view.rows):
        lines.append(("rows", some_of(proposal.examples(_EXAMPLE_ROWS + 1), _EXAMPLE_ROWS)))
    print_table(lines, indent=2)
