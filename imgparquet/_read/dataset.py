"""Opening a dataset, and the views and rows that it gives."""

import inspect
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from imgparquet import _read
from imgparquet._check import megabytes, whole_number
from imgparquet._format.finding import find_snapshot
from imgparquet._format.footer import check_longest_file
from imgparquet._format.numbering import newest_number
from imgparquet._format.records import rejections_of
from imgparquet._format.snapshot import Snapshot
from imgparquet._fs.folder import Folder, StorageOptions, Url
from imgparquet._fs.globs import has_wildcard
from imgparquet._fs.names import METADATA
from imgparquet._fs.retry import DeniedError
from imgparquet._fs.urls import open_folder
from imgparquet._read.io.columns import rows_of
from imgparquet._read.io.row_groups import RowGroups
from imgparquet._read.plan import DEFAULT_WINDOW_MB, Plan, make_plan
from imgparquet._read.reader import Reader
from imgparquet._read.transform import Transform
from imgparquet._read.views import ListedRows, View, positions_of
from imgparquet._schema.decoding import stack
from imgparquet._schema.unischema import Unischema
from imgparquet._text import counted, printable
from imgparquet.errors import NotFoundError, OptionError

if TYPE_CHECKING:
    import pyarrow as pa
    from PIL import Image

    from imgparquet._read.crops import Crop

_DEFAULT_CACHE_MB = 20 * 1024


class Dataset:
    """An immutable, picklable view of one snapshot. Get one from `open_dataset` or `write_dataset`."""

    def __init__(self, view: View) -> None:
        if not isinstance(view, View):
            raise OptionError(f"To open a dataset, call open_dataset({reprlib.repr(view)}).")
        self._view = view

    @property
    def schema(self) -> Unischema:
        return Unischema(self._view.source.schema.name, self._view.fields)

    @property
    def classes(self) -> list[str] | None:
        """`classes[n]` names label n. They are the `label` field's, else those of the only field with any."""
        field = self._view.label_field
        return list(field.classes or ()) if field else None

    @property
    def url(self) -> str | None:
        """Where it lies. A concatenation has None."""
        return self._view.name if isinstance(self._view.source, RowGroups) else None

    @property
    def snapshot(self) -> int | None:
        """The number that `open_dataset` takes. Another tool's dataset has 0, and a concatenation None."""
        return self._view.snapshot.number if isinstance(self._view.source, RowGroups) else None

    def rejected(self) -> list[dict[str, str]]:
        """Return the inputs that builds could not use, as dicts with `path` and `reason`."""
        return [
            one
            for source in self._view.sources
            for one in rejections_of(source.folder, source.snapshot.builds)
        ]

    def __len__(self) -> int:
        return len(self._view.rows)

    def __getitem__(self, index: Any) -> dict[str, Any]:
        """Return a row for one index, and a batch for a slice, a list of indices or a mask."""
        positions = positions_of(index, len(self))
        if not positions.size:
            return {field.name: stack(field, []) for field in self._view.fields}
        loaded, indices = self._view.load(self._view.columns, positions.reshape(-1))
        batch = loaded.take(indices)
        return batch if positions.ndim else rows_of(batch)[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Return rows; PyTorch's DataLoader fetches a batch this way."""
        return rows_of(self[indices])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self.reader()

    def __repr__(self) -> str:
        rows, total = counted(len(self), "row"), int(self._view.source.bounds[-1])
        part = "" if len(self) == total else f" of {total:,}"
        snapshot = f", snapshot {self.snapshot}" if self.snapshot else ""
        fields = repr(self.schema).partition("\n")[2]
        return f"Dataset {printable(self._view.name)}{snapshot}: {rows}{part}\n{fields}"

    def _repr_html_(self) -> str:
        return _read.dataset_html(self)

    def show(
        self,
        n: int = 24,
        *,
        crop: "Crop | None" = None,
        seed: int = 0,
        size: int | None = None,
        column: str | None = None,
        font: str | os.PathLike[str] | None = None,
    ) -> "Image.Image":
        """Return a contact sheet of `n` random rows, with their classes, boxes, masks and captions.

        With `crop`, each row looks as `reader(crop=crop, seed=seed)` gives it in the first epoch.
        `size` is a tile's side in pixels, and `font` a font file for scripts beyond Latin, Greek and Cyrillic.
        """
        return _read.contact_sheet(self, n, crop=crop, seed=seed, size=size, column=column, font=font)

    def select(self, columns: str | Iterable[str]) -> "Dataset":
        """Return a view of these columns, in this order. The others are never fetched."""
        names = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]
        if not names:
            raise OptionError("select needs at least one column.")
        chosen = dict.fromkeys(self._view.field(name).name for name in names)
        return Dataset(replace(self._view, columns=tuple(chosen)))

    def where(self, filters: Sequence[Any]) -> "Dataset":
        """Return a view of the rows that match, reading the filter's columns now.

        All tuples of a list must hold, as in `[("label", "in", [0, 1]), ("width", ">", 100)]`.
        Of a list of such lists, one must hold. `("labels", "contains", "cat")` looks into a column of lists.
        In a column with classes, text is a class name.
        """
        from imgparquet._read.filters import filtered

        return Dataset(filtered(self._view, filters))

    def subset(self, indices: Any) -> "Dataset":
        """Return a view whose row i is `self[indices[i]]`. It also takes a slice or a mask."""
        positions = positions_of(indices, len(self))
        if not positions.ndim:
            raise OptionError(f"subset takes a list of indices. For the first rows, pass range({indices}).")
        rows = ListedRows(self._view.source.bounds, self._view.rows.at(positions))
        return Dataset(replace(self._view, rows=rows))

    def split(
        self,
        fractions: Mapping[str, float],
        *,
        by: str | None = None,
        seed: int = 0,
        stratify: str | None = None,
    ) -> dict[str, "Dataset"]:
        """Divide the rows by a hash of their ids, or of the column `by`.

        Sizes are approximate. Rows with one value of `by` stay together, and no append or edit moves a row.
        With `stratify`, each value of that column is instead divided as closely as its rows allow, and an append
        or an edit may move rows.
        """
        from imgparquet._read.splits import split_view

        return {
            name: Dataset(view)
            for name, view in split_view(self._view, fractions, by, seed, stratify).items()
        }

    def to_arrow(self) -> "pa.RecordBatchReader":
        """Return a stream of the rows as Arrow batches, with arrays as nested lists. It can be read once.

        Every column is decoded, images too, so `select` the ones that you need first.
        """
        from imgparquet._read.arrow import record_batches

        return record_batches(list(self.schema.fields.values()), len(self), self.reader)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Give DuckDB, Polars and pandas a new `to_arrow()` each time that they ask."""
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def reader(
        self,
        *,
        batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        epochs: int | None = 1,
        balance: str | None = None,
        shares: Mapping[Any, float] | None = None,
        epoch_rows: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        uneven_ranks: str | None = None,
        drop_last: bool = False,
        crop: "Crop | None" = None,
        transform: Transform | None = None,
        state: Mapping[str, Any] | None = None,
        window_mb: float = DEFAULT_WINDOW_MB,
        threads: int | None = None,
        verify: bool = False,
    ) -> Reader:
        """Return an iterator of batches, or of rows if `batch_size` is None.

        Args:
            epochs: The total, counting those that a state has behind it. None never ends.
            balance: A column, each of whose values gets its share of every epoch. It needs `shuffle=True`.
            shares: Weights by value or class name, such as `{"web": 0.7, "own": 0.3}`. By default they are equal.
            epoch_rows: The rows of a balanced epoch, on all ranks together. By default, `len(self)`.
            uneven_ranks: What becomes of rows that do not divide among ranks: "drop" (the default when
                shuffling), "pad" with repeats, or "exact" (each row once; one epoch only).
            crop: A `RandomResizedCrop`, `RandomCrop` or `CenterCrop`. Masks and boxes follow the image.
            transform: `transform(row, rng)` returns a row, after the crop. `rng` depends on seed, epoch and
                row alone, and on which repeat it is of a row that `subset` or `balance` repeats.
            state: A `state_dict()` to continue from, at any world size or batch size.
            window_mb: How much stored data is shuffled together. Up to two windows are held at once.
            threads: How many decode and transform; by default one per core. With 0, the caller's does.
            verify: Check the page checksums of what is read, which gives up direct access.
        """
        plan = make_plan(
            self._view,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            epochs=epochs,
            balance=balance,
            shares=shares,
            epoch_rows=epoch_rows,
            uneven_ranks=uneven_ranks,
            drop_last=drop_last,
            crop=crop,
            transform=transform,
            state=state,
            window_mb=window_mb,
            threads=threads,
            verify=verify,
        )
        return Reader(plan.for_rank(rank, world_size))


def open_dataset(
    url: Url | Sequence[Url],
    *,
    snapshot: int | str | None = None,
    cache_dir: Url | None = None,
    cache_mb: float = _DEFAULT_CACHE_MB,
    storage_options: StorageOptions = None,
) -> Dataset:
    """Open the latest snapshot, or the one with this number or tag. Petastorm and plain Parquet folders open too.

    So does a glob or a list of another tool's Parquet files, such as "data/train-*".
    With `cache_dir`, what is fetched from remote storage is kept in that local folder, up to `cache_mb`.
    """
    places, limit = _places(url, storage_options), megabytes("cache_mb", cache_mb)
    number = snapshot if isinstance(snapshot, str | None) else whole_number("snapshot", snapshot, 0)
    cache = None
    if cache_dir is not None:
        from imgparquet._read.io.cache import open_cache

        cache = open_cache(cache_dir, limit)
    found: Snapshot
    folder, pattern = places[0], None
    if len(places) == 1 and has_wildcard(folder) and folder.stat() is None:
        pattern = folder.url_of()
    if pattern or len(places) > 1:
        if number:
            raise OptionError(f"A glob or a list of files has no snapshots. Leave snapshot={number!r} out.")
        from imgparquet._interop.picking import picked_snapshot

        folder, found = picked_snapshot(places)
    else:
        found = _find_snapshot(folder, number)
    check_longest_file(folder, found)
    return Dataset(replace(View.whole(RowGroups(folder, found, cache)), pattern=pattern))


def dataset_of(folder: Folder, snapshot: Snapshot) -> Dataset:
    return Dataset(View.whole(RowGroups(folder, snapshot)))


def view_of(ds: Dataset) -> View:
    return ds._view


def name_of(ds: Dataset) -> str:
    """Return its URL, or for a concatenation what stands for one in messages."""
    return ds._view.name


def plan_of(ds: Dataset, /, **options: Any) -> Plan:
    """Return what `ds.reader(**options)` would read, for an adapter to carry out in its own way."""
    known = list(inspect.signature(ds.reader).parameters)
    if unknown := [name for name in options if name not in known]:
        raise OptionError(f"There is no option {unknown[0]!r}. The reader's options are {', '.join(known)}.")
    return ds.reader(**options)._plan


def checked_dataset(value: Any, taker: str) -> Dataset:
    if not isinstance(value, Dataset):
        raise OptionError(
            f"{taker} takes a Dataset, not {type(value).__name__}. Get one with open_dataset(url)."
        )
    return value


def _places(url: Any, storage_options: StorageOptions) -> list[Folder]:
    if isinstance(url, str | bytes | os.PathLike | Mapping | Dataset) or not isinstance(url, Iterable):
        return [open_folder(url, storage_options)]  # type: ignore[arg-type]
    if not (places := [open_folder(one, storage_options) for one in url]):
        raise OptionError("The list of files is empty. Give at least one.")
    # A set, or what `Path.glob` yields, comes in an order that differs from one process or machine to the next.
    return places if isinstance(url, Sequence) else sorted(places, key=lambda place: place.url)


def _find_snapshot(folder: Folder, number: int | str | None) -> Snapshot:
    url, local_path = folder.url_of(), folder.local_path()
    is_file = local_path is not None and os.path.isfile(local_path)
    try:
        newest = 0 if is_file else newest_number(folder)
    except DeniedError:
        if (own := folder.stat()) is None or own.is_folder:
            raise
        is_file, newest = True, 0  # which needs no listing
    if not newest:
        if not is_file and folder.stat(METADATA):
            raise NotFoundError(
                f"{url!r} cannot be read yet: no build has committed there. "
                "Wait for the build, or if it has stopped, run it again with resume=True."
            )
        if number:
            raise NotFoundError(f"{url!r} has no snapshots, so snapshot={number!r} cannot be opened.")
        from imgparquet._interop.opening import foreign_snapshot

        return foreign_snapshot(folder)
    return find_snapshot(folder, number, newest)
