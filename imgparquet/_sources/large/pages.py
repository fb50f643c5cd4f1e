"""The tasks on a page, which is the images in one range of names, and those that turn pages into slices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128

from imgparquet._build.rejections import Rejections
from imgparquet._build.runs import KEY, KeyRange, Run, RunBytes, gather, read_blocks, write_run
from imgparquet._build.source import Request
from imgparquet._digests.fingerprint import InParts, digest, part_of_digest
from imgparquet._format.workspace import Workspace, new_id
from imgparquet._read.threads import map_ahead
from imgparquet._schema.buffers import number_column, numbers_in
from imgparquet._sources.fetching import order_hashes
from imgparquet._sources.image_chunks import KEPT, ImageSettings
from imgparquet._sources.inventory import Inventory, group_numbers, identity_text
from imgparquet._sources.large.table import Leftovers
from imgparquet._sources.large.walk import paths_of
from imgparquet._sources.large.witnesses import Labeller

_OTHER, _FILES = "other ", "files as "
_READ_AHEAD = 4


class Page(NamedTuple):
    rows: RunBytes
    images: int
    with_rows: int  # the images that a table has a row for
    deeper: int  # those below the folders that have a meaning


class PageReport(NamedTuple):
    page: Page | None
    witnesses: pa.Table | None
    leftovers: Leftovers


class Mark(NamedTuple):
    """A page's share of something that the fingerprint holds."""

    bytes: RunBytes
    length: int


class Labelled(NamedTuple):
    run: Run | None  # the rows to write, sorted as the dataset's will be
    file_bytes: int
    with_labels: int
    filtered: int
    rejections: Rejections
    marks: dict[str, Mark]


@dataclass(frozen=True)
class PageJob:
    workspace: Workspace
    labeller: Labeller
    settings: ImageSettings
    request: Request
    witnesses: pa.Table
    other_types: list[pa.DataType]  # of a label table's other columns, as the witnesses have them


def gather_page(job: tuple[Workspace, Labeller], _index: int, part: tuple[KeyRange, KeyRange]) -> PageReport:
    """Gather one range of names from all runs, and find what each image's label is made from."""
    workspace, labeller = job
    rows, leftovers = gather(workspace, part[0]), Leftovers()
    if labeller.table:
        paths = [] if rows is None else paths_of(rows)
        rows, leftovers = labeller.table.join(rows, paths, gather(workspace, part[1]))
    if rows is None:
        return PageReport(None, None, leftovers)
    rows = labeller.with_results(rows)
    page = Page(
        write_run(workspace, rows, is_sorted=True).whole,
        len(rows),
        len(rows) - rows["line"].null_count if labeller.table else 0,
        sum(lies_deeper for _, lies_deeper in labeller.folders_of(rows))
        if labeller.labelling.by_folder
        else 0,
    )
    return PageReport(page, labeller.witnesses_among(rows), leftovers)


def label_page(job: PageJob, _index: int, part: tuple[Page, int, int]) -> Labelled:
    """Label a page, and sort it into the order of the rows. So many images come before it, and so many with rows."""
    page, images_before, rows_before = part
    workspace, labeller, own = job.workspace, job.labeller, slice(len(job.witnesses), None)
    rows = pa.concat_tables([job.witnesses, read_blocks(workspace, [page.rows])], promote_options="default")
    inventory = labeller.inventory_of(rows)
    sifted = inventory.sift(job.request.known, job.settings)
    table = sifted.table
    if labeller.table:
        table = labeller.table.with_other_cells(table, rows, inventory.labels.others, job.other_types)

    keys = np.zeros(len(rows), [("group", ">u4"), ("place", ">u8")])
    if groups := inventory.groups(job.request):
        keys["group"] = group_numbers(groups)
    seed = job.settings.seed
    keys["place"][own] = (
        np.arange(page.images) + images_before if seed is None else order_hashes(inventory.names[own], seed)
    )
    key_column = pa.Array.from_buffers(
        pa.binary(keys.itemsize), len(keys), [None, pa.py_buffer(keys.tobytes())]
    )
    kept = np.setdiff1d(np.arange(own.start, len(rows)), [*inventory.reasons, *sifted.skipped])
    table = table.append_column(KEY, [key_column]).take(number_column(kept.astype(np.int64)))

    known = job.request.known
    rejected = [rejection for position, rejection in sifted.rejections.items() if position >= own.start]
    new = [rejection for rejection in rejected if not (known and known.is_on_record(rejection, None))]
    parts = _label_parts(inventory, rows, own.start, images_before, rows_before)
    parts |= {_FILES + role: identity_text(files[own]) for role, files in inventory.files.items()}
    return Labelled(
        write_run(workspace, table) if len(table) else None,
        int(numbers_in(table, "image size").sum()) if len(table) else 0,
        page.images - sum(position >= own.start for position in inventory.labels.missing),
        sum(position >= own.start for position in sifted.skipped) + len(rejected) - len(new),
        Rejections.of(new).holding(0, workspace),
        _write_marks(workspace, parts),
    )


class FingerprintJob(NamedTuple):
    marks: list[dict[str, Mark]]
    examples: dict[str, Any]  # the witnesses' own parts, which have the types of the pages'
    source: str
    roles: list[str]
    classes: list[str] | None
    other_classes: list[list[str] | None]


def fingerprint_job(inventory: Inventory, witnesses: pa.Table, pages: Sequence[Labelled]) -> FingerprintJob:
    labels, parts = inventory.labels, _label_parts(inventory, witnesses, 0, 0, 0)
    return FingerprintJob(
        [page.marks for page in pages],
        {name: part[:0] for name, part in parts.items()},
        inventory.fetchers["image"].folder.url_of(),
        list(inventory.files),
        labels.classes,
        [hint.classes for hint in labels.others.hints.values()] if labels.others else [],
    )


def sort_bucket(workspace: Workspace, _index: int, part: KeyRange | FingerprintJob) -> Any:
    """Gather one range of the order. The fingerprint takes one task, which runs beside these."""
    if isinstance(part, FingerprintJob):
        return _fingerprint(workspace, part)
    rows = gather(workspace, part)
    return None if rows is None else write_run(workspace, rows, is_sorted=True)


def _label_parts(
    inventory: Inventory, rows: pa.Table, witnesses: int, images_before: int, rows_before: int
) -> dict[str, Any]:
    """Return a page's share of all that `ImageOrigin.listing_of` digests of its labels."""
    labels = inventory.labels
    parts: dict[str, Any] = {name: numbers[witnesses:] for name, numbers in labels.numbers.items()}
    if labels.others:
        has_row = np.array(rows["line"].is_valid().to_pylist())
        first = int(has_row[:witnesses].sum())
        parts["row"] = np.where(has_row[witnesses:], parts["row"] - first + rows_before, 0)
        parts |= {_OTHER + name: cells[first:] for name, cells in labels.others.columns.items()}
    if "values of split" in inventory.digests:
        splits = inventory.columns[f"{KEPT}split"][witnesses:].to_pylist()
        parts["values of split"] = "\0".join([""] * bool(images_before) + splits).encode()
    if labels.several is not None:
        parts["lists of labels"] = inventory.columns[f"{KEPT}labels"][witnesses:].to_pylist()
    return parts


def _write_marks(workspace: Workspace, parts: dict[str, Any]) -> dict[str, Mark]:
    name, shares = workspace.name(f"{new_id()}.marks"), list(map(part_of_digest, parts.values()))
    workspace.folder.write(name, b"".join(shares))
    spans = zip(parts.items(), pairwise([0, *accumulate(map(len, shares))]), strict=True)
    return {what: Mark(RunBytes(name, *span), len(part)) for (what, part), span in spans}


def _fingerprint(workspace: Workspace, job: FingerprintJob) -> dict[str, str]:
    def shares(what: str) -> Iterator[bytes]:
        filled = [blocks for blocks, _ in (marks[what] for marks in job.marks) if blocks.end > blocks.start]
        yield from map_ahead(
            lambda blocks: workspace.folder.read(*blocks), filled, threads=_READ_AHEAD, ahead=_READ_AHEAD
        )

    whole = {
        what: InParts(example, sum(marks[what].length for marks in job.marks), shares(what))
        for what, example in job.examples.items()
    }
    identities = {role: xxh3_128() for role in job.roles}
    for role, identity in identities.items():
        for share in shares(_FILES + role):
            identity.update(share)
    numbers = {name: whole.pop(name) for name in ("label", "row") if name in whole}
    others = {what.removeprefix(_OTHER): whole.pop(what) for what in list(whole) if what.startswith(_OTHER)}
    return {
        "inputs": digest(job.source, *(identity.hexdigest() for identity in identities.values())),
        "labels": digest(numbers, job.classes, digest(others, job.other_classes) if others else None),
        **{what: digest(parts) for what, parts in whole.items()},
    }
