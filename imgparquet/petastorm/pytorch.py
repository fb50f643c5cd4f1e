"""Petastorm's PyTorch loaders, which batch the rows of a reader from `make_reader` or `make_batch_reader`."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import islice
from typing import Any, Self

import numpy as np

from imgparquet._check import whole_number
from imgparquet.errors import MissingExtraError, SchemaError

try:
    import torch
    from torch.utils.data import default_collate
except ImportError as error:
    raise MissingExtraError("This needs PyTorch. Run: pip install 'imgparquet[torch]'") from error

__all__ = ["BatchedDataLoader", "DataLoader", "decimal_friendly_collate"]

_WIDER = {np.uint16: np.int32, np.uint32: np.int64, np.bool_: np.uint8}


def decimal_friendly_collate(batch: list) -> Any:
    """Collate as PyTorch does, except that Decimals and text stay lists."""
    first = batch[0]
    if isinstance(first, Mapping):
        return {key: decimal_friendly_collate([row[key] for row in batch]) for key in first}
    if isinstance(first, list | tuple):
        return [decimal_friendly_collate(list(values)) for values in zip(*batch, strict=True)]
    return batch if isinstance(first, Decimal | str | bytes) else default_collate(batch)


class _Batching:
    def __init__(self, reader: Any, batch_size: int, shuffling_queue_capacity: int) -> None:
        self.reader = reader
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self._capacity = whole_number("shuffling_queue_capacity", shuffling_queue_capacity, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.reader.stop()
        self.reader.join()

    def _read(self) -> Iterator[dict[str, Any]]:
        if self.reader.last_row_consumed:
            self.reader.reset()
        for item in self.reader:
            yield {name: _for_torch(name, value) for name, value in zip(item._fields, item, strict=True)}


class DataLoader(_Batching):
    """Yields `collate_fn(rows)`, where the rows are dicts. Each pass reads the reader again."""

    def __init__(
        self,
        reader: Any,
        batch_size: int = 1,
        collate_fn: Callable[[list], Any] = decimal_friendly_collate,
        shuffling_queue_capacity: int = 0,
    ) -> None:
        super().__init__(reader, batch_size, shuffling_queue_capacity)
        self._collate = collate_fn

    def __iter__(self) -> Iterator[Any]:
        rows = self._read()
        if self.reader.batched_output:
            rows = (dict(zip(b, row, strict=True)) for b in rows for row in zip(*b.values(), strict=True))
        if self._capacity:
            rows = _shuffled(rows, self._capacity)
        return map(self._collate, _groups(rows, self.batch_size))


class BatchedDataLoader(_Batching):
    """Yields dicts of `transform_fn(array)`, tensors by default. It batches whole columns, which is faster."""

    def __init__(
        self,
        reader: Any,
        batch_size: int = 1,
        transform_fn: Callable[[np.ndarray], Any] | None = None,
        shuffling_queue_capacity: int = 0,
    ) -> None:
        super().__init__(reader, batch_size, shuffling_queue_capacity)
        self._convert = transform_fn or torch.as_tensor

    def __iter__(self) -> Iterator[dict[str, Any]]:
        chunks = self._read()
        if not self.reader.batched_output:
            chunks = (_joined(rows, np.stack) for rows in _groups(chunks, self.batch_size))
        held: list[dict[str, np.ndarray]] = []
        count = 0
        for chunk in chunks:
            held.append(chunk)
            count += len(next(iter(chunk.values())))
            # Waiting for twice the capacity keeps the copying per row constant.
            if count >= 2 * self._capacity + self.batch_size:
                ready = (count - self._capacity) // self.batch_size * self.batch_size
                columns = self._mixed(held, count)
                yield from self._batches(columns, ready)
                held, count = [{name: values[ready:] for name, values in columns.items()}], count - ready
        if count:
            yield from self._batches(self._mixed(held, count), count)

    def _mixed(self, chunks: list[dict[str, np.ndarray]], count: int) -> dict[str, np.ndarray]:
        order = np.random.permutation(count) if self._capacity else slice(None)
        return {name: values[order] for name, values in _joined(chunks, np.concatenate).items()}

    def _batches(self, columns: dict[str, np.ndarray], count: int) -> Iterator[dict[str, Any]]:
        for start in range(0, count, self.batch_size):
            yield {name: self._convert(v[start : start + self.batch_size]) for name, v in columns.items()}


def _for_torch(name: str, value: Any) -> Any:
    if value is None or (isinstance(value, np.ndarray) and value.dtype.kind in "OSU"):
        raise _not_a_tensor(name, "None" if value is None else "an array of text or objects")
    wider = _WIDER.get(value.dtype.type) if isinstance(value, np.ndarray | np.generic) else None
    return value.astype(wider) if wider else value


def _joined(parts: list[dict[str, Any]], join: Callable[[list], np.ndarray]) -> dict[str, np.ndarray]:
    joined = {}
    for name in parts[0]:
        try:
            joined[name] = _for_torch(name, join([part[name] for part in parts]))
        except ValueError as error:
            raise _not_a_tensor(name, "text, or arrays of different shapes") from error
    return joined


class _NotATensorError(SchemaError, TypeError):
    """Petastorm raises a TypeError here."""


def _not_a_tensor(name: str, found: str) -> Exception:
    return _NotATensorError(
        f"Field {name!r} holds {found}, which cannot become a tensor. "
        "Leave it out of schema_fields, or change it with a TransformSpec."
    )


def _groups(rows: Iterator[Any], size: int) -> Iterator[list]:
    while group := list(islice(rows, size)):
        yield group


def _shuffled(rows: Iterable[Any], capacity: int) -> Iterator[Any]:
    # Seeded from NumPy's global generator, so that np.random.seed fixes the order, as it does in Petastorm.
    rng = random.Random(np.random.bytes(16))
    rows = iter(rows)
    queue = list(islice(rows, capacity))
    for row in rows:
        position = rng.randrange(capacity)
        yield queue[position]
        queue[position] = row
    rng.shuffle(queue)
    yield from queue
