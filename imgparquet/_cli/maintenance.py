"""`imgparquet verify` and `vacuum`."""

from typing import Any

import click

from imgparquet._cli import console
from imgparquet._cli.console import print_json, print_table, say, size_text
from imgparquet._text import counted

_SECONDS_PER_DAY = 86_400


@click.command()
@click.argument("url")
@console.snapshot
@console.scheduler
@console.storage_options
@console.as_json
def verify(
    url: str,
    snapshot: int | None,
    scheduler: str | None,
    workers: int | None,
    storage_options: dict[str, Any] | None,
    as_json: bool,
) -> None:
    """Check each file's size, checksum and row counts.

    The exit status is 1 if any file is damaged or missing.
    """
    from imgparquet._dask.runner import Runner
    from imgparquet._format.verify import find_damage
    from imgparquet._read.dataset import open_dataset, view_of

    ds = open_dataset(url, snapshot=snapshot, storage_options=storage_options)
    files = view_of(ds).snapshot.files
    with Runner(scheduler, workers) as runner:
        problems = find_damage(view_of(ds).folder, view_of(ds).snapshot, runner)
    if as_json:
        found = [{"path": path, "problem": problem} for path, problem in problems]
        print_json({"ok": not problems, "files": len(files), "rows": len(ds), "problems": found})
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
@click.option("--dry-run", is_flag=True, help="List what would be deleted, and change nothing.")
@console.storage_options
@console.as_json
def vacuum(
    url: str, older_than: float, dry_run: bool, storage_options: dict[str, Any] | None, as_json: bool
) -> None:
    """Delete what dead builds left behind. Committed rows are never touched."""
    from imgparquet._format.vacuum import vacuum as run_vacuum
    from imgparquet._fs.urls import open_folder

    result = run_vacuum(
        open_folder(url, storage_options), idle_seconds=older_than * _SECONDS_PER_DAY, dry_run=dry_run
    )
    if as_json:
        print_json({"dry_run": dry_run, **vars(result)})
        return
    if dry_run:
        print_table([name] for name in result.files)
    what = f"{counted(len(result.files), 'file')} ({size_text(result.bytes)})"
    builds = counted(len(result.abandoned), "unfinished build")
    say(
        f"Would abandon {builds} and delete {what}." if dry_run else f"Abandoned {builds} and deleted {what}."
    )
    if result.spared:
        say(
            f"Spared {counted(len(result.spared), 'build')} active in the last {older_than:g} days; see --older-than."
        )
