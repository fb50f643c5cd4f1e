"""One pass over a view, as named tuples of rows or of columns."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from imgparquet._read.dataset import Dataset, view_of
from imgparquet._text import some_of
from imgparquet.errors import SchemaError, UserFunctionError
from imgparquet.petastorm._values import array_of, frame_of, rows_per_read, values_of
from imgparquet.petastorm.unischema import Unischema

Function = Callable[[Any], Any] | None


def row_pass(ds: Dataset, schema: Unischema, func: Function, **options: Any) -> Generator[tuple, None, None]:
    make, stored = schema._row_type()._make, ds.schema.fields
    if func is None:
        _check_has_fields(stored, schema)
        ds = ds.select(schema.fields)
        with ds.reader(batch_size=rows_per_read(ds), **options) as reader:
            for batch in reader:
                yield from map(make, zip(*(values_of(stored[n], batch[n]) for n in batch), strict=True))
        return

    def transform(row: dict[str, Any], _rng: object) -> Any:
        return func({name: value for name in row for value in values_of(stored[name], [row[name]])})

    with ds.reader(transform=transform, **options) as reader:
        for row in reader:
            _check_has_fields(row, schema)
            yield make([row[name] for name in schema.fields])


def batch_pass(
    ds: Dataset, schema: Unischema, func: Function, **options: Any
) -> Generator[tuple, None, None]:
    make = schema._row_type()._make

    def convert(batch: Any) -> tuple:
        if func is not None:
            batch = _transformed_columns(func, batch)
        _check_has_fields(batch, schema)
        return make(array_of(batch[name]) for name in schema.fields)

    with ds.reader(batch_size=max(map(len, view_of(ds).cut_by_row_group()), default=1), **options) as reader:
        batches = map(convert, reader) if func is None else _map_ahead(convert, reader, options["threads"])
        # A transform may drop all the rows of a batch.
        yield from (batch for batch in batches if len(batch[0]))


def _transformed_columns(func: Callable[[Any], Any], batch: dict[str, Any]) -> dict[str, np.ndarray]:
    frame = frame_of(batch)
    try:
        result = func(frame)
    except Exception as error:
        raise UserFunctionError(
            f"The TransformSpec's function raised {type(error).__name__}: {error}"
        ) from error
    if not isinstance(result, type(frame)):
        raise UserFunctionError(
            f"The TransformSpec's function must return a DataFrame, not {type(result).__name__}."
        )
    return {name: result[name].to_numpy(copy=True) for name in result.columns}


def _check_has_fields(found: Any, schema: Unischema) -> None:
    if missing := [name for name in schema.fields if name not in found]:
        raise SchemaError(
            f"The TransformSpec's result lacks {some_of(missing)}. Return them, or list them in removed_fields."
        )


def _map_ahead(call: Callable[[Any], Any], items: Iterable[Any], threads: int) -> Iterator[Any]:
    """Like `map`, with a few calls running at once. `Executor.map` would first read all the items."""
    running: deque[Future] = deque()
    with ThreadPoolExecutor(max(threads, 1)) as pool:
        for item in items:
            running.append(pool.submit(call, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
