"""Rows from anything with a length and an index, such as a torchvision dataset."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from imgparquet._build.chunk import Chunk, Rejection
from imgparquet._build.source import Listing, Origin, Request, Source
from imgparquet._build.steps import Reject, function_failure, reason_of
from imgparquet._check import function
from imgparquet._digests.fingerprint import digest, function_digest
from imgparquet._schema.values import array_with_mask, is_masked_array
from imgparquet.errors import OptionError, UserFunctionError

_SECONDS_PER_ITEM = 0.002
_TRIED_ITEMS = 16  # for one that is not rejected, whose size stands for all


def from_indexable(dataset: Any, to_row: Callable[[Any], Mapping[str, Any]]) -> Source:
    """Make the rows `to_row(dataset[i])`, in order. PIL images and tensors in a row become arrays.

    The dataset is sent to each worker once.
    """
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__") or isinstance(dataset, str):
        raise OptionError(
            f"from_indexable needs an object with a length and an index, not {type(dataset).__name__}. "
            "An iterable of dicts can go straight to write_dataset."
        )
    function("to_row", to_row, "a function that makes a dict from one item")
    return Source(_Indexable(dataset, to_row))


@dataclass(frozen=True)
class _Indexable(Origin):
    dataset: Any
    to_row: Callable[[Any], Mapping[str, Any]]

    def list(self, request: Request) -> Listing:
        count = len(self.dataset)
        first = next((chunk.columns for chunk in self._read(range(count)[:_TRIED_ITEMS]) if len(chunk)), {})
        size = count * sum(getattr(value, "nbytes", 8) for (value,) in first.values())
        cuts = request.cut(count, seconds=count * _SECONDS_PER_ITEM, output_bytes=size)
        return Listing(
            slices=cuts,
            read=self._read,
            fingerprint={
                "inputs": digest(type(self.dataset).__qualname__, count, *_contents(self.dataset)),
                "to_row functions": function_digest(self.to_row),
            },
            sizes=[len(cut) for cut in cuts],
        )

    def holders(self) -> dict[str, Any]:
        return {f"the dataset {type(self.dataset).__name__}": self.dataset, "to_row": self.to_row}

    def _read(self, indices: range) -> Iterator[Chunk]:
        for index in indices:
            where = f"item {index}"
            try:
                yield Chunk.of_row(where, self._row(self._item(index, where), where))
            except Reject as reject:
                yield Chunk({}, (), rejections=[Rejection(where, reason_of(reject))])

    def _item(self, index: int, where: str) -> Any:
        try:
            return self.dataset[index]
        except Reject:
            raise
        except Exception as error:
            raise UserFunctionError(
                f"The dataset {type(self.dataset).__name__} raised {type(error).__name__} on {where}: {error}"
            ) from error

    def _row(self, item: Any, where: str) -> dict[str, Any]:
        try:
            row = self.to_row(item)
            if isinstance(row, Mapping):
                return {name: _as_numpy(value) for name, value in row.items()}
        except Reject:
            raise
        except Exception as error:
            raise function_failure("to_row", self.to_row, where, error) from error
        raise UserFunctionError(
            f"The to_row function gave {type(row).__name__} for {where}. It must return a dict, "
            'as in lambda item: {"image": item[0], "label": item[1]}.'
        )


def _as_numpy(value: Any) -> Any:
    """Return arrays as copies: the dataset may reuse its buffer, and a function may work in place."""
    if not _is_array(value):
        return value
    array = _viewed_as_array(value)
    if is_masked_array(array):
        return array.copy()
    if array.dtype == bool:
        return array.view(np.uint8) != 0  # Pillow's True is the byte 255
    return array.astype(array.dtype.newbyteorder("=") if array.dtype.kind in "iuf" else array.dtype)[()]


def _is_array(value: Any) -> bool:
    is_scalar = isinstance(value, np.generic)
    return not is_scalar and (
        hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__")
    )


def _viewed_as_array(value: Any) -> np.ndarray:
    if not _is_torch_tensor(value):
        return array_with_mask(value)
    is_bfloat = str(value.dtype) == "torch.bfloat16"  # NumPy has none, and float32 holds it exactly
    return (value.float() if is_bfloat else value).numpy(force=True)


def _is_torch_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _contents(value: Any, depth: int = 4) -> Iterator[Any]:
    """Yield the plain data that a dataset holds, such as paths and labels, for a resume's main fingerprint.

    Its items are no guide, since a random transform changes them. The rest of it counts among the details.
    """
    if isinstance(value, str | bytes | int | float | np.generic | range | os.PathLike):
        yield value
    elif isinstance(value, np.memmap):
        yield value.filename, value.shape
    elif isinstance(value, np.ndarray) or _is_torch_tensor(value):
        yield array.shape if (array := _viewed_as_array(value)).dtype.kind == "O" else array
    elif depth and isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _contents(item, depth - 1)
    elif hasattr(value, "__getitem__") and hasattr(value, "__dict__"):
        # Private attributes, numbers and dicts are often counters and caches.
        public = [held for name, held in vars(value).items() if not name.startswith("_")]
        yield from _contents([held for held in public if not isinstance(held, int | float | dict)], depth)
