"""Digests of all that users' functions and objects hold, from their code to their private attributes."""

import copyreg
import dis
import marshal
import os
import random
import re
import sys
import threading
import types
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, pairwise
from pickle import PickleBuffer
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from imgparquet._check import is_instance
from imgparquet._digests.fingerprint import digest

_PLAIN_TYPES = frozenset({type(None), type(...), bool, int, float, complex, str, bytes})
_LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_FEW_ITEMS = 32
_MAX_DEPTH = 100
_MAX_HASHED_MAP_BYTES = 256 * 2**20
_MAX_CHOSEN_SEED = 2**64  # NumPy draws 128 bits where none is given
_MARSHAL_VERSION = 2  # later ones mark shared objects, so that equal values may give different bytes

# From the digests that a build left behind to those that it began with.
_before_builds: dict[tuple[str, ...], tuple[str, ...]] = {}


class Captured(NamedTuple):
    digests: dict[str, str]  # by holder, such as "the map function relabel"
    unseen: list[str]  # what could not be looked into
    has_objects: bool  # there is more than code, constants and arrays


def contents_digest(value: Any) -> str:
    """Hash any value by what it holds."""
    return digest(_Walk(()).mark(value))


def details_of_lists(lists: list[Any]) -> dict[str, str]:
    """The main fingerprint runs a list's numbers together, so that it takes [1, 23] for [12, 3]."""
    return {"the lists in the rows": contents_digest(lists)} if lists else {}


@contextmanager
def capturing(holders: Mapping[str, Any]) -> Iterator[Captured]:
    """Give the digests of what a build is about to run.

    A build in this process may fill caches and move counters. If the next finds them as this one left them,
    it gets the same digests.
    """
    captured = _capture_now(holders)
    found = tuple(captured.digests.values())
    before = _before_builds.get(found, found)
    try:
        yield captured._replace(digests=dict(zip(holders, before, strict=True)))
    finally:
        if captured.has_objects and (after := tuple(_capture_now(holders).digests.values())) != found:
            _before_builds[after] = before


def _capture_now(holders: Mapping[str, Any]) -> Captured:
    digests, unseen, has_objects = {}, [], False
    for name, value in holders.items():
        walk = _Walk({getattr(value, "__module__", None), type(value).__module__})
        digests[name] = digest(walk.mark(value))
        unseen += [f"the {kind} in {name}" for kind in sorted(walk.unseen)]
        has_objects |= walk.has_objects
    return Captured(digests, unseen, has_objects)


class _Walk:
    """Follows what pickling would, and the globals that code names. Installed code counts by its name alone."""

    def __init__(self, own_modules: Iterable[str | None]) -> None:
        self.unseen: set[str] = set()
        self.has_objects = False
        self._is_own = dict.fromkeys(set(own_modules) - {None, "builtins", "functools"}, True)
        self._marks: dict[int, tuple[Any, bytes | None]] = {}  # with the object, so that its id stays its own

    def mark(self, value: Any, depth: int = 0) -> Any:
        """Return something that `marshal` takes, and that is equal for equal values."""
        kind = type(value)
        if kind in _PLAIN_TYPES:
            return value
        is_small = kind in (tuple, list, dict) and len(value) <= _FEW_ITEMS
        if is_small and kind is tuple and _PLAIN_TYPES.issuperset(map(type, value)):
            return value
        if id(value) in self._marks:
            return self._marks[id(value)][1]
        if depth > _MAX_DEPTH:
            self.unseen.add(f"deeply nested {kind.__name__}")
            return None
        self._marks[id(value)] = value, None  # a cycle ends here
        try:
            parts = list(self._parts(value, depth + 1))
        except Exception:  # a connection, an open file, or any other object that refuses to be pickled
            parts = self._outline(value)
        marks = [part if type(part) in _PLAIN_TYPES else self.mark(part, depth + 1) for part in parts]
        mark = xxh3_128_digest(marshal.dumps((kind.__name__, marks), _MARSHAL_VERSION))
        if is_small:
            del self._marks[id(value)]  # there may be millions
        else:
            self._marks[id(value)] = value, mark
        return mark

    def _parts(self, value: Any, depth: int) -> Iterable[Any]:
        kind = type(value)
        if kind is tuple:
            return value
        if kind is types.CodeType:
            return value.co_code, value.co_names, value.co_consts
        if kind is types.FunctionType:
            return self._parts_of_function(value)
        if isinstance(value, type):
            return self._parts_of_class(value)
        if isinstance(value, types.ModuleType):
            return (value.__name__,)
        if isinstance(value, np.generic):
            return str(value.dtype), value.tobytes()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return _place_in_file(value) or (digest(value),)
        self.has_objects |= kind is not frozenset
        if kind is list:
            return value
        if kind in (dict, types.MappingProxyType):
            return chain.from_iterable(value.items())
        if isinstance(value, set | frozenset):
            return sorted(marshal.dumps(self.mark(item, depth), _MARSHAL_VERSION) for item in value)
        return self._parts_of_object(value)

    def _parts_of_function(self, function: types.FunctionType) -> Iterator[Any]:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        # Comparing is the one way to ask whether a cell is empty.
        enclosed = [(name, cell.cell_contents) for name, cell in cells if cell != types.CellType()]
        if not self._has_own_code(function.__globals__.get("__name__")):
            yield from (function.__module__, function.__name__, *enclosed)
            return
        # Its module's name is left out: a script that is imported is no longer `__main__`.
        yield function.__code__, function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        steps = list(_instructions(function.__code__))
        names = dict.fromkeys(step.argval for step in steps if step.opname in _GLOBAL_LOADS)
        named = [(name, function.__globals__.get(name)) for name in names]
        used = [_part_in_use(name, value, steps) for name, value in enclosed + named]
        attributes = dict.fromkeys(step.argval for step in steps if step.opcode in dis.hasname)
        modules = set()
        for held in used:  # which grows, to follow package.module.name
            if (
                isinstance(held, types.ModuleType)
                and held not in modules
                and self._has_own_code(held.__name__)
            ):
                modules.add(held)
                used += [vars(held).get(name) for name in attributes]
        yield from used

    def _parts_of_class(self, kind: type) -> Iterator[Any]:
        yield kind.__qualname__
        if not self._has_own_code(kind.__module__):
            yield kind.__module__
            return
        yield kind.__bases__
        for name, member in vars(kind).items():
            if isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc_")):
                yield name, member

    def _parts_of_object(self, value: Any) -> Iterable[Any]:
        if isinstance(value, _LOCK_TYPES) or is_instance(value, "tqdm.std", "tqdm"):
            return ()  # these differ from run to run, and decide no row
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, staticmethod | classmethod):
            return (value.__func__,)
        if isinstance(value, property):
            return (value.fget,)
        if isinstance(value, memoryview | PickleBuffer):
            return (digest(np.asarray(memoryview(value))),)
        if isinstance(value, np.ndarray):
            return value.shape, value.tolist()
        if is_instance(value, "torch", "Tensor"):
            flat = value.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8)
            return str(value.dtype), tuple(value.shape), digest(flat.numpy())
        if is_instance(value, "imgparquet._read.dataset", "Dataset"):
            return _identity_of_dataset(value)
        if _may_be_unseeded(value):
            self.unseen.add("random number generator")
            return ()
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(5)
        if isinstance(reduced, str):
            return reduced, getattr(value, "__wrapped__", None)
        return type(value), *reduced[:3], *(list(items or ()) for items in reduced[3:5])

    def _outline(self, value: Any) -> list[Any]:
        """Return what can be seen from outside, which is often the name of a file."""
        self.unseen.add(type(value).__name__)
        with suppress(Exception):
            return [re.sub(r"0x[0-9a-fA-F]+", "", repr(value)), getattr(value, "__dict__", None)]
        return []

    def _has_own_code(self, module: str | None) -> bool:
        if module not in self._is_own:
            self._is_own[module] = not _is_installed(module or "")
        return self._is_own[module]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _part_in_use(name: str, value: Any, steps: list[dis.Instruction]) -> Any:
    """Code that reads only `args.size` does not depend on `args.resume`, which differs in the run that resumes."""
    if isinstance(value, type | types.ModuleType):
        return value
    loads = (*_GLOBAL_LOADS, "LOAD_DEREF")
    uses = [after for step, after in pairwise(steps) if step.opname in loads and step.argval == name]
    attributes = getattr(value, "__dict__", {})
    if uses and all(use.opname == "LOAD_ATTR" and use.argval in attributes for use in uses):
        return [attributes[use.argval] for use in uses]
    return value


def _is_installed(module: str) -> bool:
    if module.partition(".")[0] in ("imgparquet", *sys.stdlib_module_names):
        return True
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module != "__main__" and not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def _place_in_file(array: np.ndarray) -> tuple[Any, ...] | None:
    """A large memory map counts by where it lies, since a build may use only a little of it."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    is_mapped = isinstance(whole, np.memmap) and whole.filename and whole.mode != "c"
    if not is_mapped or array.nbytes <= _MAX_HASHED_MAP_BYTES:
        return None
    file, start = os.stat(whole.filename), whole.offset + array.ctypes.data - whole.ctypes.data
    return os.fspath(whole.filename), file.st_mtime_ns, start, array.shape, array.strides, str(array.dtype)


def _identity_of_dataset(ds: Any) -> tuple[Any, ...]:
    from imgparquet._read.dataset import view_of

    view = view_of(ds)
    # Another tool's files are known by their sizes and footers, which a change of arrays can leave as they were.
    foreign = [(source.folder, source.snapshot) for source in view.sources if source.snapshot.is_foreign]
    entries = [
        entry for folder, snapshot in foreign for entry in folder.each(folder.stat, snapshot.files.paths)
    ]
    return view.snapshot_id, view.digest, *(entry and entry.modified for entry in entries)


def _may_be_unseeded(value: Any) -> bool:
    """Such a generator differs in every run, and no run would ever resume another."""
    if is_instance(value, "numpy.random", "Generator"):
        entropy = getattr(value.bit_generator.seed_seq, "entropy", None)
        return entropy is None or (isinstance(entropy, int) and entropy >= _MAX_CHOSEN_SEED)
    return isinstance(value, random.Random) or is_instance(value, "numpy.random", "RandomState")
