"""A tf.data.Dataset with static shapes and a known cardinality."""

import atexit
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import count, islice
from math import prod
from typing import Any
from weakref import WeakSet

import numpy as np

from imgparquet._read.dataset import Dataset, checked_dataset, plan_of
from imgparquet._read.plan import Plan
from imgparquet._read.reader import stream
from imgparquet._read.threads import JOIN_SECONDS
from imgparquet._schema.dtypes import cast_exactly, kind_of
from imgparquet._schema.roles import may_be_ragged
from imgparquet._schema.values import as_array, shape_fits
from imgparquet.errors import ImgParquetWarning, MissingExtraError, SchemaError

try:
    import tensorflow as tf
except ModuleNotFoundError as error:
    raise MissingExtraError(
        f"imgparquet.tensorflow needs TensorFlow ({error}). Run: pip install 'imgparquet[tensorflow]'"
    ) from error

__all__ = ["dataset"]

_SAMPLED_ROWS = 32
_LEAVING_SECONDS = 0.25  # TensorFlow runs some Python of its own after each step, which we cannot see

_exiting = threading.Event()
_generators: "WeakSet[Any]" = WeakSet()


def dataset(ds: Dataset, **reader_options: Any) -> "tf.data.Dataset":
    """Return a tf.data.Dataset of dicts of tensors. It takes the options of `Dataset.reader`.

    Each pass over it is the next epoch. In a batch, a field with a varying dimension is a RaggedTensor.
    """
    plan = plan_of(checked_dataset(ds, "dataset"), **reader_options)
    first = plan.for_pass(plan.first_pass, plan.schedule.start)
    columns = _columns(ds, first)
    steps, numbers = first.schedule.steps, count(plan.first_pass)
    is_remainder = first.schedule.start != plan.for_pass(plan.first_pass).schedule.start

    def one_pass() -> Iterator[dict[str, Any]]:
        number = next(numbers)
        if is_remainder and number > plan.first_pass:
            message = (
                "This dataset holds only what was left after its state, and gives that again. "
                "For whole epochs, make one without a state, or pass their total as epochs."
            )
            warnings.warn(message, ImgParquetWarning, stacklevel=1)
        for step in stream(first if is_remainder else plan.for_pass(number)):
            if first.transform and step.keys() != columns.keys():
                raise SchemaError(
                    f"transform returned the keys {list(step)}, but {list(columns)} for the first rows. "
                    "Return the same keys for every row."
                )
            yield {
                name: column.batch(step[name]) if first.batch_size else column.array(step[name], column.shape)
                for name, column in columns.items()
            }

    signature = {name: column.spec(_batch_shape(first)) for name, column in columns.items()}
    made = tf.data.Dataset.from_generator(lambda: _until_exit(one_pass()), output_signature=signature)
    if "rank" in reader_options or first.schedule.world_size > 1:
        # A distribution strategy would otherwise divide this rank's rows among the ranks again.
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        made = made.with_options(options)
    return made.apply(
        tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY if steps is None else steps)
    )


@dataclass(frozen=True)
class _TensorColumn:
    name: str
    dtype: Any
    shape: tuple[int | None, ...]  # of one row

    @property
    def ragged_rank(self) -> int:
        return max((axis + 1 for axis, size in enumerate(self.shape) if size is None), default=0)

    def spec(self, batch_shape: tuple[int | None, ...]) -> Any:
        kind = kind_of(self.dtype)
        if self.dtype in (np.longdouble, np.clongdouble):
            raise SchemaError(f"TensorFlow has no type for column {self.name!r}. Convert it in a transform.")
        dtype = tf.string if kind in "USO" else tf.int64 if kind in "Mm" else tf.as_dtype(self.dtype)
        if not (batch_shape and self.ragged_rank):
            return tf.TensorSpec((*batch_shape, *self.shape), dtype)
        shape = (*batch_shape, *[None] * self.ragged_rank, *self.shape[self.ragged_rank :])
        return tf.RaggedTensorSpec(shape, dtype, self.ragged_rank)

    def batch(self, values: Any) -> Any:
        if not self.ragged_rank and not isinstance(values, list):
            return self.array(values, (len(values), *self.shape))
        rows, rank = [self.array(value, self.shape) for value in values], self.ragged_rank
        if not rank:
            return np.stack(rows)
        flat = np.concatenate([row.reshape(prod(row.shape[:rank]), *row.shape[rank:]) for row in rows])
        lengths = [
            np.repeat([row.shape[axis] for row in rows], [prod(row.shape[:axis]) for row in rows])
            for axis in range(rank)
        ]
        values = tf.constant(flat, self.spec(()).dtype)
        return tf.RaggedTensor.from_nested_row_lengths(values, lengths, validate=False)

    def array(self, value: Any, shape: tuple[int | None, ...]) -> np.ndarray:
        if value is None:
            raise SchemaError(
                f"Column {self.name!r} holds None, which no tensor can. "
                "Leave the column out with select, or fill it in a transform."
            )
        kind = kind_of(self.dtype)
        array = np.asarray(value, object if kind in "USO" else None)
        cast = array if kind in "USO" else cast_exactly(array, self.dtype)
        if cast is None or not shape_fits(array.shape, shape):
            raise SchemaError(
                f"transform gave {array.dtype} {array.shape} for {self.name!r}, but the first rows made it "
                f"{np.dtype(self.dtype)} {shape}. Return one type and shape for every row."
            )
        if kind == "O":
            return np.vectorize(lambda item: str(item) if isinstance(item, Decimal) else item, [object])(cast)
        return cast.astype(np.int64) if kind in "Mm" else cast


def _columns(ds: Dataset, plan: Plan) -> dict[str, _TensorColumn]:
    declared = {
        field.name: _TensorColumn(field.name, field.numpy_dtype, field.shape) for field in plan.fields
    }
    if plan.transform is None or not len(ds):
        for field in filter(may_be_ragged, plan.fields):
            message = (
                f"Column {field.name!r} is left out, since the images in one of its lists can differ in size. "
                "To keep it, give them one size in a transform."
            )
            warnings.warn(message, ImgParquetWarning, stacklevel=3)
            del declared[field.name]
        return declared
    # Only running a transform shows what it returns.
    first_rows, crop = ds.subset(slice(_SAMPLED_ROWS)), plan.cropping.crop if plan.cropping else None
    with first_rows.reader(batch_size=_SAMPLED_ROWS, crop=crop, transform=plan.transform) as reader:
        sample = next(reader)
    return {name: _observed(name, values, declared.get(name)) for name, values in sample.items()}


def _observed(name: str, values: Any, declared: _TensorColumn | None) -> _TensorColumn:
    if not isinstance(values, list):
        return _TensorColumn(name, values.dtype, values.shape[1:])
    try:
        rows = [as_array(value, name, "a transformed row") for value in values]
    except SchemaError:
        rows = []
    if len({row.ndim for row in rows}) != 1:
        raise SchemaError(
            f"transform returned values for {name!r} that make no tensor, such as None or a dict. "
            "Return numbers, text, or arrays with the same number of dimensions."
        )
    shapes: list[Sequence[int | None]] = [row.shape for row in rows]
    if declared and all(shape_fits(row.shape, declared.shape) for row in rows):
        shapes.append(declared.shape)
    shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))
    return _TensorColumn(name, np.result_type(*{row.dtype for row in rows}), shape)


def _batch_shape(plan: Plan) -> tuple[int | None, ...]:
    """Return the leading dimension, which is static if every batch is full."""
    if plan.batch_size is None:
        return ()
    epochs = islice(plan.schedule.epochs_left(), 2)  # every epoch after the first is like the second
    return (
        plan.batch_size if all((one.stop - one.start) % plan.batch_size == 0 for one in epochs) else None,
    )


def _until_exit(steps: Iterable[Any]) -> Iterator[Any]:
    """Get TensorFlow's threads out of a generator before the interpreter ends.

    Python kills a foreign thread that wants the GIL after that, and tf.data then waits for it for ever.
    """

    def generate() -> Iterator[Any]:
        if not _exiting.is_set():
            for step in steps:
                yield step
                if _exiting.is_set():
                    return

    _generators.add(generator := generate())
    return generator


@atexit.register  # after the pools' handler, so it runs first and no step fails
def _let_threads_leave() -> None:
    _exiting.set()
    time.sleep(_LEAVING_SECONDS)
    deadline, generators = time.monotonic() + JOIN_SECONDS, list(_generators)

    def in_a_step() -> bool:
        return any(generator.gi_running for generator in generators)

    if in_a_step():
        while in_a_step() and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(_LEAVING_SECONDS)
