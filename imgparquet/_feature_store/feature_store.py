"""FeatureStore: named, versioned datasets under one URL."""

import builtins
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from imgparquet._build.source import Source, column_names, parts_of
from imgparquet._explore.describe import describe
from imgparquet._explore.findings import repeated_rows
from imgparquet._feature_store.catalog import FEATURE_GROUP, TRAINING_DATASET, Catalog, CatalogEntry
from imgparquet._feature_store.split_datasets import (
    assign_splits,
    separate_splits,
    split_folder,
    with_split_field,
)
from imgparquet._format.partitions import SPLIT_COLUMN
from imgparquet._format.workspace import now
from imgparquet._fs.folder import Folder, StorageOptions, Url
from imgparquet._fs.urls import open_folder
from imgparquet._read.dataset import Dataset, open_dataset, view_of
from imgparquet._schema.unischema import Unischema, UnischemaField
from imgparquet._sources.rows import as_source
from imgparquet._text import counted, some_of
from imgparquet._write_dataset import write_dataset
from imgparquet.errors import (
    ColumnError,
    ImgParquetError,
    ImgParquetWarning,
    NotFoundError,
    OptionError,
    SchemaError,
)

_STATISTICS_KINDS = ("summary", "histograms", "correlation", "clusters", "findings")
_BATCH_ROWS = 2**16


class FeatureStore:
    """Feature groups and training datasets under one URL. It needs no server, and makes its folder when first used.

    A version appears whole or not at all, and is never replaced. Of two creators of one version, one wins.
    """

    def __init__(self, url: Url, *, storage_options: StorageOptions = None) -> None:
        self._catalog = Catalog(open_folder(url, storage_options))

    def create_feature_group(
        self,
        name: str,
        source: Any,
        *,
        version: int = 1,
        description: str = "",
        primary_key: str | Sequence[str] | None = None,
        statistics: bool | Mapping[str, bool] = True,
        **write_options: Any,
    ) -> Dataset:
        """Write a Dataset, or anything that `write_dataset` takes, as a new version of a group.

        The `primary_key` columns must be unique together, and never null. `statistics` stores what `describe`
        returns; a dict such as `{"clusters": False}` switches kinds off. Other options go to `write_dataset`.
        """
        key = [] if primary_key is None else list(column_names(primary_key, "primary_key"))
        switches = _statistics_switches(statistics)
        rows = as_source(source)
        entry = self._catalog.draft(FEATURE_GROUP, name, version, description)
        with self._removed_on_failure(entry) as folder:
            ds = _write(rows, folder, write_options)
            if key:
                _check_primary_key(ds, key)
            running: dict[str, Any] = {
                option: write_options.get(option) for option in ("scheduler", "workers")
            }
            described = None if switches is None else describe(ds, **switches, **running)
            entry = replace(
                entry, rows=len(ds), primary_key=key, sources=self._sources(rows), statistics=described
            )
        self._commit(entry)
        return ds

    def get_feature_group(self, name: str, version: int | None = None) -> Dataset:
        """Open a group, at its newest version by default."""
        return _open(self._folder_of(self._catalog.find(FEATURE_GROUP, name, version)))

    def create_training_dataset(
        self,
        name: str,
        source: Any,
        schema: Unischema | Sequence[UnischemaField] | None = None,
        *,
        version: int = 1,
        description: str = "",
        splits: Mapping[str, float] | None = None,
        split_by: str | None = None,
        seed: int = 0,
        **write_options: Any,
    ) -> Dataset:
        """Write a new version of a training dataset, record what it was made from, and return all its rows.

        `splits` gives each split's fraction. Rows are assigned by a hash of `seed` and the `split_by` column,
        or of the input that they came from, so sizes are approximate. Other options go to `write_dataset`.
        """
        rows = as_source(source)
        assign = None if splits is None and split_by is None else assign_splits(splits, split_by, seed)
        if assign:
            origin, steps = parts_of(rows)
            rows, schema = Source(origin, (*steps, assign)), with_split_field(schema)
            keys = write_options.get("partition_by")
            write_options["partition_by"] = [
                SPLIT_COLUMN,
                *(column_names(keys, "partition_by") if keys else ()),
            ]
        entry = self._catalog.draft(TRAINING_DATASET, name, version, description)
        with self._removed_on_failure(entry) as folder:
            built = view_of(_write(rows, folder, {**write_options, "schema": schema})).snapshot
            sizes = separate_splits(folder, built, assign.names) if assign else {}
            entry = replace(entry, rows=built.rows, splits=sizes, sources=self._sources(rows))
        self._commit(entry)
        if empty := [split for split, size in sizes.items() if not size]:
            message = (
                f"No row of {name!r} fell into {some_of(empty)}. Give it a larger fraction, or more rows."
            )
            warnings.warn(message, ImgParquetWarning, stacklevel=2)
        return _open(folder)

    def get_training_dataset(
        self, name: str, version: int | None = None, split: str | None = None
    ) -> Dataset:
        """Open a training dataset or one split of it. The result's `url` holds exactly those rows."""
        entry = self._catalog.find(TRAINING_DATASET, name, version)
        if split is None:
            return _open(self._folder_of(entry))
        if not isinstance(split, str) or split not in entry.splits:
            raise NotFoundError(
                f"Version {entry.version} of {name!r} has no split {split!r}. "
                f"It has {some_of(entry.splits, 10) or 'none'}."
            )
        return _open(split_folder(self._folder_of(entry), split))

    def list(self) -> builtins.list[dict[str, Any]]:
        """Return a JSON-able dict for every version, sorted by kind, name and version."""
        return [facts_of(self._catalog, entry) for entry in self._catalog.entries()]

    def __repr__(self) -> str:
        return f"FeatureStore({self._catalog.folder.url_of()!r})"

    def _folder_of(self, entry: CatalogEntry) -> Folder:
        return self._catalog.folder.child(entry.folder)

    @contextmanager
    def _removed_on_failure(self, entry: CatalogEntry) -> Iterator[Folder]:
        try:
            yield self._folder_of(entry)
        except BaseException as error:
            with suppress(ImgParquetError):
                self._catalog.folder.remove_tree(entry.folder)
            # A build's advice to resume does not hold here.
            error.__notes__ = [note for note in getattr(error, "__notes__", []) if "resume=True" not in note]
            raise

    def _commit(self, entry: CatalogEntry) -> None:
        # If this call fails, the entry may exist all the same, so its data must stay.
        if not self._catalog.add(replace(entry, created=now())):
            with self._removed_on_failure(entry):
                raise self._catalog.taken(entry)

    def _sources(self, source: Source) -> builtins.list[dict[str, Any]]:
        """Return the datasets that a source reads or joins."""
        origin, steps = parts_of(source)
        datasets = (getattr(part, "dataset", None) for part in (origin, *steps))
        sources = []
        for stored in (one for ds in datasets if isinstance(ds, Dataset) for one in view_of(ds).sources):
            url = stored.folder.url_of()
            found: dict[str, Any] = {"kind": "dataset", "url": url}
            url = url.replace(os.sep, "/")  # as entries spell their folders
            if owner := self._catalog.owner_of(url):
                found = {"kind": owner.kind, "name": owner.name, "version": owner.version}
                if split := url.partition(f"{owner.folder}/{SPLIT_COLUMN}=")[2]:
                    found["split"] = split
            found["snapshot"] = stored.snapshot.number
            if found not in sources:
                sources.append(found)
        return sources


def facts_of(catalog: Catalog, entry: CatalogEntry) -> dict[str, Any]:
    facts = asdict(entry)
    folder = catalog.folder.child(facts.pop("folder"))
    splits = {
        name: {"rows": rows, "url": split_folder(folder, name).url_of()}
        for name, rows in entry.splits.items()
    }
    return {**facts, "url": folder.url_of(), "splits": splits}


def _write(source: Source, folder: Folder, options: dict[str, Any]) -> Dataset:
    if "storage_options" in options:
        raise OptionError(
            "Give storage_options to FeatureStore(url, storage_options=...), which uses them throughout."
        )
    if options.get("mode", "create") != "create" or options.get("resume"):
        raise OptionError(
            "A version is written once, from the start, so mode and resume do not apply. Pass a new version."
        )
    return write_dataset(source, folder.url, storage_options=folder.options, **options)


def _open(folder: Folder) -> Dataset:
    return open_dataset(folder.url, storage_options=folder.options)


def _statistics_switches(statistics: object) -> dict[str, Any] | None:
    if isinstance(statistics, bool):
        return {} if statistics else None
    if isinstance(statistics, Mapping) and all(
        kind in _STATISTICS_KINDS and isinstance(switch, bool) for kind, switch in statistics.items()
    ):
        return dict(statistics)
    raise OptionError(
        f"statistics takes True, False, or a dict from {some_of(_STATISTICS_KINDS)} to either, not {statistics!r}."
    )


def _check_primary_key(ds: Dataset, columns: Sequence[str]) -> None:
    for name in columns:
        if name not in ds.schema.fields:
            raise ColumnError(
                f"The primary key {name!r} is not a column. There are {some_of(ds.schema.fields, 20)}."
            )
        if shape := ds.schema.fields[name].shape:
            raise SchemaError(
                f"The primary key {name!r} holds arrays of shape {shape}. Choose a scalar column."
            )
    view = ds.select(list(columns))
    # Only hashes are held for all rows. Keys whose hashes are equal are then compared themselves.
    hashes = np.fromiter((hash(key) or 1 for key in _key_values(view)), np.int64, len(view))
    suspects = repeated_rows(hashes)
    uses = Counter(_key_values(view.subset(suspects))) if len(suspects) else Counter()
    if repeated := [key[0] if len(key) == 1 else key for key, count in uses.items() if count > 1]:
        raise SchemaError(
            f"The primary key {some_of(columns)} is not unique: more than one row has "
            f"{some_of(repeated)} ({counted(len(repeated), 'such value')}). "
            "Drop the repeated rows, or add a column to the key."
        )


def _key_values(view: Dataset) -> Iterator[tuple[Any, ...]]:
    with view.reader(batch_size=_BATCH_ROWS) as reader:
        for batch in reader:
            columns = [cells.tolist() if isinstance(cells, np.ndarray) else cells for cells in batch.values()]
            for name, values in zip(batch, columns, strict=True):
                if any(value is None or value != value for value in values):
                    raise SchemaError(
                        f"The primary key {name!r} is null or NaN in some rows. Give each a value."
                    )
            yield from zip(*columns, strict=True)
