"""`make_reader` and `make_batch_reader`, with Petastorm's arguments and defaults."""

import os
import secrets
from collections.abc import Callable, Generator, Iterable, Sized
from threading import Lock
from typing import Any, Self

from xxhash import xxh32_intdigest

from imgparquet._check import one_of, whole_number
from imgparquet._fs.folder import StorageOptions
from imgparquet.errors import ImgParquetError, OptionError, UnsupportedError
from imgparquet.petastorm._tuples import batch_pass, row_pass
from imgparquet.petastorm._views import filtered, matching, open_urls, shard
from imgparquet.petastorm.predicates import PredicateBase
from imgparquet.petastorm.transform import TransformSpec, transform_schema
from imgparquet.petastorm.unischema import Unischema, UnischemaField

__all__ = ["Reader", "make_batch_reader", "make_reader"]


class _StoppedError(ImgParquetError, RuntimeError):
    pass


class Reader:
    """An iterator of named tuples, and a context manager. Get one from `make_reader` or `make_batch_reader`."""

    def __init__(
        self,
        schema: Unischema,
        start: Callable[[int], Generator],
        batched_output: bool,
        num_epochs: int | None,
    ) -> None:
        self.schema = schema
        self.batched_output = batched_output
        self.num_epochs = num_epochs
        self.last_row_consumed = self.stopped = False
        self._start = start
        self._resets = 0
        self._items = start(0)
        self._lock = Lock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._lock:
            if self.stopped:
                raise _StoppedError(
                    "This reader has stopped, after stop(), an error or the end of its `with`."
                )
            try:
                return next(self._items)
            except StopIteration:
                self.last_row_consumed = True
                raise
            except BaseException:
                # The pass is over, and must not look as if it had been read to its end.
                self.stopped = True
                raise

    next = __next__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def reset(self) -> None:
        """Start again after the last row. A shuffling reader takes a new order."""
        if not self.last_row_consumed:
            raise UnsupportedError("A reader can be reset only after its last row. Make a new one instead.")
        self._resets += 1
        self._items = self._start(self._resets)
        self.last_row_consumed = False

    def stop(self) -> None:
        """End the reader's threads."""
        self.stopped = True
        self.join()

    def join(self) -> None:
        """Wait until a stopped reader's threads have ended."""
        if self.stopped:
            with self._lock:
                self._items.close()


def make_reader(
    dataset_url: Any,
    schema_fields: Iterable[UnischemaField | str] | None = None,
    reader_pool_type: str = "thread",
    workers_count: int = 10,
    pyarrow_serialize: bool = False,
    results_queue_size: int = 50,
    seed: int | None = None,
    shuffle_rows: bool = False,
    shuffle_row_groups: bool = True,
    shuffle_row_drop_partitions: int = 1,
    predicate: PredicateBase | None = None,
    rowgroup_selector: None = None,
    num_epochs: int | None = 1,
    cur_shard: int | None = None,
    shard_count: int | None = None,
    shard_seed: int | None = None,
    cache_type: str | None = "null",
    cache_location: Any = None,
    cache_size_limit: int | None = None,
    cache_row_size_estimate: int | None = None,
    cache_extra_settings: Any = None,
    hdfs_driver: str = "libhdfs3",
    transform_spec: TransformSpec | None = None,
    filters: Any = None,
    storage_options: StorageOptions = None,
    zmq_copy_buffers: bool = True,
    filesystem: Any = None,
    convert_early_to_numpy: bool = False,
) -> Reader:
    """Return a reader of rows, as named tuples. docs/petastorm.md says what each argument does here."""
    return _make(dataset_url, batched=False, **locals())


def make_batch_reader(
    dataset_url_or_urls: Any,
    schema_fields: Iterable[UnischemaField | str] | None = None,
    reader_pool_type: str = "thread",
    workers_count: int = 10,
    results_queue_size: int = 50,
    seed: int | None = None,
    shuffle_rows: bool = False,
    shuffle_row_groups: bool = True,
    shuffle_row_drop_partitions: int = 1,
    predicate: PredicateBase | None = None,
    rowgroup_selector: None = None,
    num_epochs: int | None = 1,
    cur_shard: int | None = None,
    shard_count: int | None = None,
    shard_seed: int | None = None,
    cache_type: str | None = "null",
    cache_location: Any = None,
    cache_size_limit: int | None = None,
    cache_row_size_estimate: int | None = None,
    cache_extra_settings: Any = None,
    hdfs_driver: str = "libhdfs3",
    transform_spec: TransformSpec | None = None,
    filters: Any = None,
    storage_options: StorageOptions = None,
    zmq_copy_buffers: bool = True,
    filesystem: Any = None,
    convert_early_to_numpy: bool = False,
) -> Reader:
    """Return a reader of named tuples of columns, each batch as long as the largest row group."""
    return _make(dataset_url_or_urls, batched=True, **locals())


def _make(urls: Any, *, batched: bool, **given: Any) -> Reader:
    if given["rowgroup_selector"] is not None:
        raise UnsupportedError("rowgroup_selector is not supported. Use filters= or predicate= instead.")
    spec = given["transform_spec"] or TransformSpec()
    if not isinstance(spec, TransformSpec):
        raise OptionError(f"transform_spec must be an imgparquet.petastorm.TransformSpec, not {spec!r}.")
    options = _reading_options(**given)
    seed = secrets.randbits(32) if given["seed"] is None else whole_number("seed", given["seed"])

    storage = ("storage_options", "filesystem", "cache_type", "cache_location", "cache_size_limit")
    ds = open_urls(urls, **{name: given[name] for name in storage})
    schema = Unischema(ds.schema.name, ds.schema.fields.values())
    wanted = given["schema_fields"]
    if wanted is not None and not (isinstance(wanted, Sized) and len(wanted) == 0):
        schema = schema.create_schema_view(wanted)
    ds = matching(filtered(ds, given["filters"]), given["predicate"], by_frame=batched)
    ds = shard(ds, given["cur_shard"], given["shard_count"]).select(schema.fields)
    if given["transform_spec"]:
        schema = transform_schema(schema, spec)

    def start(resets: int) -> Generator:
        pass_seed = xxh32_intdigest(f"{seed} {resets}".encode())
        return (batch_pass if batched else row_pass)(ds, schema, spec.func, seed=pass_seed, **options)

    return Reader(schema, start, batched, given["num_epochs"])


def _reading_options(
    reader_pool_type: str,
    workers_count: int,
    num_epochs: int | None,
    shuffle_rows: bool,
    shuffle_row_groups: bool,
    **_: Any,
) -> dict[str, Any]:
    one_of("reader_pool_type", reader_pool_type, ("thread", "process", "dummy"))
    # These threads only decode, so more than there are cores would not help.
    threads = min(whole_number("workers_count", workers_count, 0), os.cpu_count() or 1)
    return {
        "threads": 0 if reader_pool_type == "dummy" else threads,
        "epochs": None if num_epochs is None else whole_number("num_epochs", num_epochs, 1),
        "shuffle": bool(shuffle_rows or shuffle_row_groups),
    }
