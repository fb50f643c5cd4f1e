"""Reading a pickle as plain data. Nothing that it names is imported or called."""

import pickletools
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE"),
    *("BINBYTES", "SHORT_BINBYTES"),
}
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class RefusedNameError(Exception):
    """The pickle names a class or function that is not on the list."""


@dataclass(eq=False, repr=False)
class StandIn:
    """A name, or what calling it would have made."""

    name: str
    args: Any = ()
    state: Any = None
    items: dict[str, Any] = field(default_factory=dict)

    def __setitem__(self, key: str, value: Any) -> None:
        self.items[key] = value


def load_inert(data: bytes, allowed: Container[str]) -> Any:
    """Return the pickled value, with a StandIn for each object.

    Damage raises ValueError, LookupError, TypeError or AttributeError.
    """
    machine = _Machine(allowed)
    for opcode, argument, _ in pickletools.genops(data):
        machine.step(opcode.name, argument)
    return machine.stack.pop()


class _Machine:
    # `pickle.Unpickler` can be kept from importing, but a few bytes can still exhaust its memory.

    def __init__(self, allowed: Container[str]) -> None:
        self.stack: list[Any] = []
        self._allowed = allowed
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._marks.append(len(stack))
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BUILD":
                (state,) = self._pop(1)
                stack[-1].state = state
            case "APPEND" | "APPENDS":
                values = self._pop(1 if opcode == "APPEND" else None)
                stack[-1].extend(values)
            case "SETITEM" | "SETITEMS":
                values = self._pop(2 if opcode == "SETITEM" else None)
                _set_items(stack[-1], values)
            case _:
                stack.append(self._make(opcode, argument))

    def _make(self, opcode: str, argument: Any) -> Any:
        if opcode in _LITERALS:
            return argument
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        match opcode:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(_TUPLE_SIZES.get(opcode)))
            case "LIST" | "EMPTY_LIST":
                return self._pop(None if opcode == "LIST" else 0)
            case "DICT" | "EMPTY_DICT":
                return _set_items({}, self._pop(None if opcode == "DICT" else 0))
            case "GLOBAL" | "STACK_GLOBAL" | "INST":
                name = ".".join(argument.split(" ") if argument else self._pop(2))
                if name not in self._allowed:
                    raise RefusedNameError(name)
                return StandIn(name, tuple(self._pop(None)) if opcode == "INST" else ())
            case "REDUCE" | "NEWOBJ":
                called, args = self._pop(2)
                return StandIn(called.name, args)
        raise ValueError(f"no schema uses the instruction {opcode}")

    def _pop(self, count: int | None) -> list[Any]:
        """Take `count` values off the stack, or with None all since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        values = self.stack[start:]
        del self.stack[start:]
        return values


def _set_items(target: Any, flat: list[Any]) -> Any:
    for key, value in zip(flat[::2], flat[1::2], strict=True):
        if not isinstance(key, str):
            raise TypeError("a key is not text")
        target[key] = value
    return target
