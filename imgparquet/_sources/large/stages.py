"""A large listing as the client sees it. It holds counts, a key for each thousand images, and the witnesses.

1. Tasks walk the source into runs that are sorted by name, and read a label table into others. With sidecars,
   the walk sorts by stem, and further tasks pair the files.
2. Each gathers a range of names as a page, joins it to the table, and finds its witnesses.
3. Each labels a page, and sorts it by partition and by the order's hash.
4. Each gathers a range of that order as a bucket. A slice is a stretch of the buckets.

The slices, the classes, the notes and the fingerprint are those that the client would have made alone.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import pyarrow as pa

from imgparquet._build.rejections import Rejections
from imgparquet._build.runs import Run, cuts_for, key_ranges, stored_rows
from imgparquet._build.scratch import ScratchSpace
from imgparquet._build.source import Listing, Request
from imgparquet._dask.tasks import pickled
from imgparquet._schema.buffers import number_column
from imgparquet._sources.attachments import Sidecar
from imgparquet._sources.fetching import Found
from imgparquet._sources.inventory import ImageOrigin, Inventory
from imgparquet._sources.labels.classes import Pinned
from imgparquet._sources.labels.image_labels import doubts_on_names
from imgparquet._sources.labels.labelling import Labelling
from imgparquet._sources.large.pages import (
    Labelled,
    Page,
    PageJob,
    PageReport,
    fingerprint_job,
    gather_page,
    label_page,
    sort_bucket,
)
from imgparquet._sources.large.sidecars import pair_sidecars
from imgparquet._sources.large.table import Leftovers, NeedsWholeListingError, TableChunks, large_table
from imgparquet._sources.large.walk import walk_the_rest
from imgparquet._sources.large.witnesses import Labeller
from imgparquet._tables.keys import note_on_unused
from imgparquet.errors import StorageError, UserFunctionError


@dataclass
class _Pages:
    labeller: Labeller
    pages: list[Page]
    witnesses: pa.Table
    leftovers: Leftovers
    ignored: int


def list_on_workers(
    origin: ImageOrigin,
    first: Found,
    labelling: Labelling,
    pinned: Pinned | None,
    sidecars: Sequence[Sidecar],
    request: Request,
) -> Listing | None:
    """Go on from the client's `first` look. Return None if the labels turn out to need the whole listing."""
    scratch, table = request.scratch, None
    assert scratch is not None
    if labelling.table and not (table := large_table(labelling.table, first.fetcher.folder)):
        return None
    try:
        pickled(labelling.function)
    except UserFunctionError:
        return None
    scratch.open([first.fetcher.folder])
    if table:
        try:
            scratch.runner.check_visible([table.place])
        except StorageError:
            return None
    labeller = Labeller(
        first.fetcher, replace(labelling, table=None), pinned, table, request.group_by, sidecars
    )
    with suppress(NeedsWholeListingError), scratch.runner.keeping_workers():
        return _listing(origin, scratch, _gather(scratch, first, labeller), replace(request, scratch=None))
    return None


def _gather(scratch: ScratchSpace, first: Found, labeller: Labeller) -> _Pages:
    walked = walk_the_rest(scratch, first, tuple(sidecar.suffix.lower() for sidecar in labeller.sidecars))
    if labeller.sidecars and walked.runs:
        walked.runs = pair_sidecars(scratch, walked.runs, labeller.sidecars, first.fetcher.folder)
    label_runs: list[Run] = []
    if not walked.runs:
        raise NeedsWholeListingError  # it may be a glob of archives
    if labeller.table:
        table, label_runs = labeller.table.sort(scratch, walked.files)
        labeller = replace(labeller, table=table)
    cuts = cuts_for([*walked.runs, *label_runs])
    parts = list(zip(key_ranges(walked.runs, cuts), key_ranges(label_runs, cuts), strict=True))
    pages, leftovers = {}, Leftovers()
    witnesses: list[pa.Table] = []

    def add(index: int, gathered: PageReport) -> None:
        leftovers.add(gathered.leftovers)
        if gathered.page:
            pages[index] = gathered.page
            witnesses[:] = [labeller.merged(*witnesses, gathered.witnesses)]

    scratch.run("Gathering", gather_page, (scratch.workspace, labeller), parts, add)
    if labeller.table and (leftovers.may_match() or not any(page.with_rows for page in pages.values())):
        raise NeedsWholeListingError
    return _Pages(
        labeller, [pages[index] for index in sorted(pages)], witnesses[0], leftovers, walked.ignored
    )


def _listing(origin: ImageOrigin, scratch: ScratchSpace, found: _Pages, request: Request) -> Listing:
    workspace, labeller, pages = scratch.workspace, found.labeller, found.pages
    inventory = labeller.inventory_of(found.witnesses)
    are_measurements = (
        "label" in inventory.labels.numbers and inventory.labels.numbers["label"].dtype.kind == "f"
    )
    if labeller.has_measurements(found.witnesses) and not are_measurements:
        raise NeedsWholeListingError  # each is a class after all
    model = origin.listing_of(inventory, replace(request, known=None))

    images, rows = (
        accumulate(counts, initial=0) for counts in ([p.images for p in pages], [p.with_rows for p in pages])
    )
    types = (
        [cells.type for cells in labeller.table.typed(found.witnesses, inventory.labels.others)]
        if labeller.table
        else []
    )
    job = PageJob(workspace, labeller, origin.settings, request, found.witnesses, types)
    labelled: list[Labelled] = scratch.map(
        "Labelling", label_page, job, zip(pages, images, rows, strict=False)
    )
    runs = [page.run for page in labelled if page.run]
    parts = [fingerprint_job(inventory, found.witnesses, labelled), *key_ranges(runs, cuts_for(runs))]
    fingerprint, *buckets = scratch.map("Sorting", sort_bucket, workspace, parts)

    count, file_bytes = sum(run.rows for run in runs), sum(page.file_bytes for page in labelled)
    cuts = origin.cut(request, inventory, count, file_bytes)
    rejections = Rejections()
    for page in labelled:
        rejections.add(page.rejections)
    return replace(
        model,
        slices=stored_rows([*filter(None, buckets)], cuts) if count else [inventory.table().slice(0, 0)],
        read=TableChunks.around(model.read),
        fingerprint=model.fingerprint | fingerprint,
        sizes=list(map(len, cuts)),
        details={},
        rejections=[],
        stored_rejections=rejections,
        ignored=found.ignored,
        filtered=sum(page.filtered for page in labelled),
        notes=_notes(found, inventory, sum(page.with_labels for page in labelled)),
        paths=(),
    )


def _notes(found: _Pages, witnesses: Inventory, with_labels: int) -> list[str]:
    """Return the witnesses' notes, with those that depend on counts made anew."""
    labeller, inventory = found.labeller, witnesses
    if labeller.labelling.by_folder:
        # One note asks whether most images lie deeper, so most witnesses must.
        mostly = 2 * sum(page.deeper for page in found.pages) > sum(page.images for page in found.pages)
        depths = [lies_deeper for _, lies_deeper in labeller.folders_of(found.witnesses)]
        if mostly in depths:
            positions = np.sort([*range(len(depths)), *[depths.index(mostly)] * len(depths)])
            inventory = labeller.inventory_of(found.witnesses.take(number_column(positions)))
    labels, notes = inventory.labels, list(inventory.notes)
    first = len(notes) - len(labels.notes)
    if labels.doubted is not None:
        notes[first : first + len(doubts_on_names(*labels.doubted))] = doubts_on_names(
            labels.doubted[0], with_labels
        )
    if table := labeller.table:
        keys = [key for _, key in found.leftovers.first_keys]
        notes += note_on_unused(found.leftovers.rows, keys, table.head.name)
    return notes
