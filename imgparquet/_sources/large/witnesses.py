"""The few images that settle what the labels of all the others mean.

Which numbers the classes get, whether a column holds numbers, and in which order partitions come, all depend on
the whole listing. But they depend only on the first image of each kind: of each class, say, or of each way to write
a number. A task that labels those witnesses together with its own images gets the labels that the client would,
from the same code.
"""

import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from imgparquet._build.runs import KEY
from imgparquet._build.steps import Reject
from imgparquet._check import is_real, is_whole
from imgparquet._schema.buffers import bytes_column, cells_in, number_column
from imgparquet._sources.attachments import Sidecar
from imgparquet._sources.fetching import FileFetcher, Found
from imgparquet._sources.inventory import Inventory
from imgparquet._sources.labels.classes import Pinned
from imgparquet._sources.labels.image_labels import labels_from_function, names_in_label
from imgparquet._sources.labels.labelling import Labelling
from imgparquet._sources.large.sidecars import attach_paired
from imgparquet._sources.large.table import LargeTable
from imgparquet._sources.large.walk import files_in_rows, paths_of
from imgparquet._tables.cell_values import is_fraction, manner_of

_RESULT = "result"  # of the labels function, as JSON
_REJECTED = "rejected"  # the key of a result that is a reason
_MEASUREMENT = "measurement"


@dataclass(frozen=True)
class Labeller:
    """Labels any rows of pages. It goes to workers."""

    fetcher: FileFetcher
    labelling: Labelling
    pinned: Pinned | None
    table: LargeTable | None
    group_by: Sequence[str]
    sidecars: Sequence[Sidecar]

    def with_results(self, rows: pa.Table) -> pa.Table:
        """Call the labels function, once for each image."""
        function = self.labelling.function
        if function is None:
            return rows
        paths, results = paths_of(rows), {}

        def record(path: str) -> Any:
            results[path] = function(path)
            return results[path]

        missing = labels_from_function(record, paths, None, self.labelling.separator).missing
        outcomes = (
            {_REJECTED: missing[n]} if n in missing else results[path] for n, path in enumerate(paths)
        )
        cells = [json.dumps(outcome, default=_plain).encode() for outcome in outcomes]
        return rows.append_column(_RESULT, [bytes_column(cells)])

    def inventory_of(self, rows: pa.Table) -> Inventory:
        inventory, labelling = Inventory(Found(self.fetcher, files_in_rows(rows))), self.labelling
        if labelling.function:
            results = dict(zip(inventory.paths, _results_in(rows), strict=True))
            labelling = replace(labelling, function=lambda path: _replayed(results[path]))
        if self.table:
            labelling = replace(labelling, table=self.table.labels_of(rows))
        labelling.attach(inventory, self.pinned)
        for sidecar in self.sidecars:
            attach_paired(inventory, sidecar, rows)
        return inventory

    def witnesses_among(self, rows: pa.Table) -> pa.Table:
        """Return the first of these sorted rows of each kind, and the last row, which a note may name."""
        seen: set[Hashable] = set()
        positions = {len(rows) - 1}
        for number, kinds in enumerate(self._aspects(rows)):
            for position, kind in kinds:
                if (number, kind) not in seen:
                    seen.add((number, kind))
                    positions.add(position)
        return rows.take(number_column(np.array(sorted(positions), np.int64)))

    def merged(self, *witnesses: pa.Table) -> pa.Table:
        return self.witnesses_among(pa.concat_tables(witnesses, promote_options="default").sort_by(KEY))

    def has_measurements(self, witnesses: pa.Table) -> bool:
        """Whether some labels were taken for numbers such as 0.25, of which only a few are witnesses."""
        return any(kind[0] == _MEASUREMENT for _, kind in _kinds(self._labels_in(witnesses), self._of_label))

    def folders_of(self, rows: pa.Table) -> Iterator[tuple[tuple[bytes, ...], bool]]:
        """Yield the folders of each image that have a meaning, and whether it lies deeper."""
        levels = self.labelling.levels

        @cache
        def meaning(folder: bytes) -> tuple[tuple[bytes, ...], bool]:
            parts = folder.split(b"/") if folder else []
            return tuple(parts[:levels]), len(parts) > levels

        return (meaning(name.rpartition(b"/")[0]) for name in cells_in(rows[KEY]))

    def _aspects(self, rows: pa.Table) -> Iterator[Iterator[tuple[int, Hashable]]]:
        folders = list(self.folders_of(rows)) if self.labelling.levels else [None] * len(rows)
        labels = self._labels_in(rows)
        yield _kinds(folders)
        if self.table or self.labelling.function:
            yield _kinds(labels, self._of_label)
        others = self.table.other_cells(rows) if self.table else {}
        if self.table and self.table.head.delimiter:
            for cells in others.values():
                yield _kinds(cells, lambda cell: [cell and manner_of(cell)])
        if self.group_by:
            grouping = [
                map(str, cells) for name, cells in others.items() if _may_be_named(name, self.group_by)
            ]
            by_label = map(repr, labels) if "label" in self.group_by else repeat(None)
            yield _kinds(list(zip(folders, by_label, *grouping, strict=False)))

    def _labels_in(self, rows: pa.Table) -> list[Any]:
        if self.table:
            # A row whose label is blank differs from no row.
            cells = zip(self.table.label_cells(rows), rows["line"].is_valid().to_pylist(), strict=True)
            return ["" if cell is None and has_row else cell for cell, has_row in cells]
        results = _results_in(rows) if self.labelling.function else [None] * len(rows)
        return [None if isinstance(result, dict) else result for result in results]

    def _of_label(self, label: Any) -> list[tuple[Hashable, ...]]:
        separator = self.labelling.separator
        if label is not None and (separator is not None or isinstance(label, list)):
            return [
                ("several", type(label).__name__),
                *(("class", name) for name in names_in_label(label, separator)),
            ]
        if self.pinned is None and is_real(label) and not is_whole(label):
            return [(_MEASUREMENT, label != label)]
        if self.pinned is None and self.table and isinstance(label, str) and is_fraction(label):
            return [(_MEASUREMENT, manner_of(label))]
        return [("label", repr(label))]


def _kinds(
    values: Sequence[Any], kinds_of: Callable[[Any], Sequence[Hashable]] = lambda value: [value]
) -> Iterator[tuple[int, Any]]:
    """Yield the kinds of each different value, with its first position."""
    firsts: dict[Hashable, int] = {}
    for position, value in enumerate(values):
        firsts.setdefault(value if type(value) in (str, tuple) else (None, repr(value)), position)
    return ((position, kind) for position in firsts.values() for kind in kinds_of(values[position]))


def _may_be_named(column: str, names: Sequence[str]) -> bool:
    """A column whose name is taken gets "table_" before it."""
    return any(name == column or name.endswith(f"table_{column}") for name in names)


def _results_in(rows: pa.Table) -> list[Any]:
    return json.loads(b"[%b]" % b",".join(rows[_RESULT].to_pylist()))


def _replayed(result: Any) -> Any:
    if isinstance(result, dict):
        raise Reject(result[_REJECTED])
    return result


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else float(value)
