"""`imgparquet verify` and `vacuum`."""

from typing import Any

import click

from imgparquet._cli import console
from imgparquet._cli.console import print_json, print_table, say, size_text
from imgparquet._text import counted, some_of


@click.command()
@click.argument("url")
@console.snapshot
@console.scheduler
@console.storage_options
@console.as_json
def verify(
    url: str,
    snapshot: int | str | None,
    scheduler: str | None,
    workers: int | None,
    storage_options: dict[str, Any] | None,
    as_json: bool,
) -> None:
    """Check each file's size, checksum and row counts.

    The exit status is 1 if any file is damaged or missing.
    """
    from imgparquet._edit.upkeep import verify as run_verify
    from imgparquet._read.dataset import open_dataset, view_of

    ds = open_dataset(url, snapshot=snapshot, storage_options=storage_options)
    files = view_of(ds).snapshot.files
    result = run_verify(ds, scheduler=scheduler, workers=workers)
    problems = [(problem["path"], problem["problem"]) for problem in result["problems"]]
    if as_json:
        print_json(result)
    elif problems:
        print_table(problems)
        say(
            f"{counted(len(problems), 'file')} damaged or missing. Restore from a copy, or build again.",
            err=True,
        )
    else:
        size = size_text(files.bytes)
        say(f"Sound: {counted(len(files), 'file')}, {counted(len(ds), 'row')}, {size}.")
        if view_of(ds).snapshot.is_foreign:
            say("Another tool wrote these files and recorded no checksums, so they were only read through.")
    if problems:
        raise SystemExit(1)


@click.command()
@click.argument("url")
@click.option(
    "--older-than",
    type=click.FloatRange(min=0),
    default=7,
    show_default=True,
    metavar="DAYS",
    help="Spare builds that were active more recently. With 0, a running build is stopped from committing.",
)
@click.option(
    "--keep-history",
    type=click.FloatRange(min=0),
    metavar="DAYS",
    help="End the untagged snapshots that were superseded longer ago.  [default: keep them all]",
)
@click.option("--dry-run", is_flag=True, help="List what would be deleted, and change nothing.")
@console.storage_options
@console.as_json
def vacuum(
    url: str,
    older_than: float,
    keep_history: float | None,
    dry_run: bool,
    storage_options: dict[str, Any] | None,
    as_json: bool,
) -> None:
    """Delete what dead builds left behind, and old history if asked.

    The current rows and tagged snapshots are never touched.
    """
    from imgparquet._edit.upkeep import vacuum as run_vacuum

    result = run_vacuum(
        url,
        older_than=older_than,
        keep_history=keep_history,
        dry_run=dry_run,
        storage_options=storage_options,
    )
    if as_json:
        print_json(result)
        return
    if dry_run:
        print_table([name] for name in result["files"])
    what = f"{counted(len(result['files']), 'file')} ({size_text(result['bytes'])})"
    builds = counted(len(result["abandoned"]), "unfinished build")
    say(
        f"Would abandon {builds} and delete {what}." if dry_run else f"Abandoned {builds} and deleted {what}."
    )
    if keep_history is not None:
        ended = f": {some_of(result['ended'], 20)}" if result["ended"] else ""
        say(f"{'Would end' if dry_run else 'Ended'} {counted(len(result['ended']), 'snapshot')}{ended}.")
    if result["spared"]:
        spared = counted(len(result["spared"]), "build")
        say(f"Spared {spared} active in the last {older_than:g} days; see --older-than.")
