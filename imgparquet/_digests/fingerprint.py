"""The digests of a build's main fingerprint. Stored builds hold them, so they must never change."""

import functools
import io
import os
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_128

from imgparquet._schema.values import is_masked_array

_PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, range, np.generic, os.PathLike)


@dataclass(frozen=True)
class InParts:
    """Stands for a flat array, a list or bytes that no process holds whole."""

    example: Any  # of the same type
    length: int
    parts: Iterable[bytes]  # from `part_of_digest`


def part_of_digest(part: np.ndarray | list[Any] | bytes) -> bytes:
    if not isinstance(part, list):
        return part if isinstance(part, bytes) else part.tobytes()
    fed = io.BytesIO()
    recorder: Any = types.SimpleNamespace(update=fed.write)
    for item in part:
        _feed(recorder, item)
    return fed.getvalue()


def digest(*parts: Any) -> str:
    """Hash arrays and bytes by content, containers by their items, and the rest by `repr`."""
    hasher = xxh3_128()
    _feed(hasher, parts)
    return hasher.hexdigest()


def function_digest(function: Any) -> str:
    """Hash a function's code, its own module's functions that it names, and the constants that they use.

    Lists, dicts and other objects that it refers to are left to `captured`: they may be only caches and counters.
    """
    return digest(*_ingredients(function, set()))


def _feed(hasher: xxh3_128, part: Any) -> None:
    if is_masked_array(part) and np.ma.getmask(part) is not np.ma.nomask and not part.dtype.names:
        _feed(hasher, part.data)
        if part.mask.any():
            _feed(hasher, part.mask)
    elif isinstance(part, np.ndarray) and part.dtype.kind not in "OT":
        hasher.update(f"{part.dtype}{part.shape}".encode())
        # In pieces, so that a strided or memory-mapped array is never copied whole.
        for piece in np.array_split(np.atleast_1d(part), part.nbytes // 2**24 + 1):
            hasher.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
    elif isinstance(part, bytes):
        hasher.update(b"%d:" % len(part) + part)
    elif isinstance(part, InParts):
        if isinstance(part.example, np.ndarray):
            hasher.update(f"{part.example.dtype}{(part.length,)}".encode())
        else:
            hasher.update((b"[%d" if isinstance(part.example, list) else b"%d:") % part.length)
        for data in part.parts:
            hasher.update(data)
    elif isinstance(part, dict):
        _feed(hasher, list(part.items()))
    elif isinstance(part, list | tuple):
        hasher.update(b"[%d" % len(part))
        for item in part:
            _feed(hasher, item)
    elif (hasattr(part, "__array_interface__") or hasattr(part, "__array__")) and not isinstance(
        part, np.generic
    ):
        array = np.asarray(part)
        _feed(hasher, array.tolist() if array.dtype.kind in "OT" else array)
    else:
        hasher.update(ascii(part).encode())


def _ingredients(value: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, _PLAIN_TYPES):
        yield value
    elif isinstance(value, np.ndarray):
        yield value if value.dtype.kind != "O" else value.shape
    elif isinstance(value, tuple):
        for item in value:
            yield from _ingredients(item, seen)
    elif isinstance(value, frozenset):
        yield sorted(digest(*_ingredients(item, seen)) for item in value)
    elif isinstance(value, types.CodeType):
        yield value.co_code, value.co_names
        yield from _ingredients(value.co_consts, seen)
    elif callable(value) and id(value) not in seen:
        seen.add(id(value))
        yield from _ingredients(_parts_of_callable(value), seen)


def _parts_of_callable(function: Any) -> tuple[Any, ...]:
    if isinstance(function, functools.partial):
        return function.func, function.args, tuple(function.keywords.items())
    if isinstance(function, types.MethodType):
        return function.__func__, tuple(getattr(function.__self__, "__dict__", {}).items())
    if isinstance(function, types.FunctionType):
        named = [function.__globals__.get(name) for name in _names_in(function.__code__)]
        own = [v for v in named if not callable(v) or getattr(v, "__module__", None) == function.__module__]
        keyword_defaults = tuple((function.__kwdefaults__ or {}).items())
        return function.__code__, function.__defaults__, keyword_defaults, _closure(function), tuple(own)
    if isinstance(function.__call__, types.MethodType):
        return (function.__call__,)
    return (getattr(function, "__name__", type(function).__name__),)


def _closure(function: types.FunctionType) -> tuple[Any, ...]:
    # Comparing is the one way to ask whether a cell is empty.
    return tuple(cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType())


def _names_in(code: types.CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for nested in inner for name in _names_in(nested))]
