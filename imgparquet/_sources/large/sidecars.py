"""Pairing images with their sidecars. The walk sorts both by stem, and tasks sort the pairs by the image's name."""

import json
from collections.abc import Sequence
from itertools import chain

import pyarrow as pa

from imgparquet._build.runs import KeyRange, Run, cuts_for, gather, key_ranges, write_run
from imgparquet._build.scratch import ScratchSpace
from imgparquet._format.workspace import Workspace
from imgparquet._fs.folder import Folder
from imgparquet._fs.names import is_image
from imgparquet._schema.buffers import bytes_column, cells_in
from imgparquet._sources.attachments import Sidecar
from imgparquet._sources.fetching import File, Found, path_of
from imgparquet._sources.inventory import Inventory
from imgparquet._sources.large.walk import NAME, files_in_rows, rows_of_files
from imgparquet._sources.pairing import attach_sidecar_files, no_sidecars, sidecars_of


def pair_sidecars(
    scratch: ScratchSpace, runs: list[Run], sidecars: Sequence[Sidecar], root: Folder
) -> list[Run]:
    """Return runs of the images alone, with a column of each one's candidates for each sidecar."""
    ranges = key_ranges(runs, cuts_for(runs))
    results = scratch.map("Pairing", pair_range, (scratch.workspace, sidecars), ranges)
    paired = [run for run, _ in results if run]
    found = {column for _, columns in results for column in columns}
    for sidecar in sidecars if paired else ():
        if sidecar.column not in found:
            first = min(run.firsts[0] for run in paired).decode("utf-8", "surrogatepass")
            raise no_sidecars(sidecar, root, path_of(first))
    return paired


def pair_range(
    job: tuple[Workspace, Sequence[Sidecar]], _index: int, stems: KeyRange
) -> tuple[Run | None, list[str]]:
    """Return the range's images, and the columns of the sidecars that any of them has."""
    workspace, sidecars = job
    rows = gather(workspace, stems)
    files = [] if rows is None else files_in_rows(rows, NAME)
    if not (images := [file for file in files if is_image(file.name)]):
        return None, []
    rows, found = rows_of_files(images), []
    for sidecar in sidecars:
        candidates = sidecars_of((image.name for image in images), sidecar, files)
        rows = rows.append_column(sidecar.role, [bytes_column([json.dumps(c).encode() for c in candidates])])
        found += [sidecar.column] * any(candidates)
    return write_run(workspace, rows), found


def attach_paired(inventory: Inventory, sidecar: Sidecar, rows: pa.Table) -> None:
    stored = json.loads(b"[%b]" % b",".join(cells_in(rows[sidecar.role])))
    candidates = [list(map(File._make, files)) for files in stored]
    found = Found(inventory.fetchers["image"], list(chain.from_iterable(candidates)))
    attach_sidecar_files(inventory, sidecar, candidates, found)
