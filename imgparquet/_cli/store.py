"""`imgparquet store`."""

from typing import TYPE_CHECKING, Any

import click

from imgparquet._cli import console
from imgparquet._cli.console import print_json, print_table, say
from imgparquet._cli.statistics import print_statistics
from imgparquet._text import counted
from imgparquet.errors import NotFoundError

if TYPE_CHECKING:
    from imgparquet._explore.mending import Mend
    from imgparquet._fs.folder import Folder


@click.command()
@click.argument("url")
@click.argument("name", required=False)
@click.option("--version", type=int, help="With NAME: inspect this version instead of the newest.")
@console.storage_options
@console.as_json
def store(
    url: str, name: str | None, version: int | None, storage_options: dict[str, Any] | None, as_json: bool
) -> None:
    """List a feature store, or inspect its feature group or training dataset NAME."""
    from imgparquet._feature_store.catalog import KINDS, Catalog, spoken
    from imgparquet._feature_store.feature_store import facts_of
    from imgparquet._fs.urls import open_folder

    if name is None and version is not None:
        raise click.UsageError("--version needs the NAME of a feature group or training dataset.")
    catalog = Catalog(open_folder(url, storage_options))
    if not any(catalog.folder.stat(f"{kind}s") for kind in KINDS):
        raise NotFoundError(
            f"There is no feature store at {catalog.folder.url_of()!r}, or nothing is in it yet."
        )
    entries = catalog.entries(name)
    if name is not None:
        if not entries:
            raise catalog.unknown(name, list(KINDS))
        # A feature group and a training dataset may share a name.
        chosen = {entry.kind: entry for entry in entries if version in (None, entry.version)}
        entries = list(chosen.values()) or [catalog.find(entries[0].kind, name, version)]
    listed = [facts_of(catalog, entry) for entry in entries]
    if as_json:
        print_json(listed)
    elif name is None:
        print_table(
            ((spoken(e.kind), e.name, e.version, f"{e.rows:,}", e.created, e.description) for e in entries),
            ("kind", "name", "version", "rows", "created", "description"),
        )
    else:
        for entry, facts in zip(entries, listed, strict=True):
            say(f"{spoken(entry.kind)} {entry.name}, version {entry.version}")
            _print_entry(facts, catalog.folder.child(entry.folder))


def _print_entry(facts: dict[str, Any], data: "Folder") -> None:
    lines = [(key, facts[key]) for key in ("description", "created", "url")]
    lines += [("rows", f"{facts['rows']:,}"), ("primary key", ", ".join(facts["primary_key"]))]
    lines += [
        (f"split {name}", f"{counted(split['rows'], 'row')} at {split['url']}")
        for name, split in facts["splits"].items()
    ]
    lines += [("made from", _source_text(source)) for source in facts["sources"]]
    print_table([line for line in lines if line[1]], indent=2)
    if facts["statistics"]:
        say()
        print_statistics(facts["statistics"], _mends(data, facts["statistics"].get("findings", {})))


def _mends(data: "Folder", findings: dict[str, Any]) -> dict[str, "Mend"]:
    from imgparquet._explore.mending import mends_of
    from imgparquet._read.dataset import open_dataset

    if not any(finding["count"] for finding in findings.values()):
        return {}
    return mends_of(open_dataset(data.url, storage_options=data.options), findings)


def _source_text(source: dict[str, Any]) -> str:
    known = (f"{key} {source[key]}" for key in ("version", "split", "snapshot") if source.get(key))
    return ", ".join([source.get("name") or source["url"], *known])
