"""The lists in one large JSON object, read an item at a time.

Python's own scanner reads each item. Unlike the streaming libraries, it can say on which line a fault lies, and
it takes the NaN that Python programs write.
"""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from imgparquet._fs.compression import DAMAGE
from imgparquet.errors import ImgParquetError, SourceError

_BLOCK_CHARACTERS = 2**20
# The scanner may stop this far before the end of a text that is merely cut off, as in "-Infinit" or "\ud83d\ude0".
_LONGEST_TOKEN = 16
_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder(strict=False)


class JsonItems:
    """Yields (key, item) for each item of each list. `where` and `text` describe the latest."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._name = name
        self._held = ""
        self._start = self._end = 0  # of the latest item in `_held`; all before it may be dropped
        self._lines = self._columns = 0  # that were dropped
        self._is_whole = False
        self.keys: list[str] = []
        with self._explaining_damage():
            buffered = io.BufferedReader(stream)  # type: ignore[type-var]
            encoding = json.detect_encoding(buffered.peek(4)[:4])
        # A byte that is no text stays, to be refused with its place if it stands where it matters.
        self._stream = io.TextIOWrapper(buffered, encoding, "surrogateescape", newline="")

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        if self._next_letter() != "{":
            raise self.fault('this is not a JSON object, such as {"images": […], "annotations": […]}')
        for _ in self._members("}"):
            key = self._value()
            if not isinstance(key, str) or self._next_letter() != ":":
                raise self.fault("this is not valid JSON (expecting a name in double quotes, and a colon)")
            self._end += 1
            self.keys.append(key)
            if self._next_letter() == "[":
                yield from ((key, self._value()) for _ in self._members("]"))
            else:
                self._value()
        if self._next_letter():
            raise self.fault("this is not valid JSON (more follows the end of its object)")

    @property
    def text(self) -> str:
        return self._held[self._start : self._end]

    def where(self) -> str:
        lines, columns = self._place(self._start)
        return f"{self._name}, line {lines + 1}, column {columns + 1}"

    def fault(self, what: str) -> SourceError:
        return SourceError(f"{self.where()}: {what}. Mend the file, or export it again.")

    def _members(self, closing: str) -> Iterator[None]:
        """Stop before each member of the list or object that opens here."""
        self._end += 1
        if self._next_letter() != closing:
            yield
            while (letter := self._next_letter()) == ",":
                self._end += 1
                yield
            if letter != closing:
                raise self.fault(
                    f"this is not valid JSON (expecting ',' or {closing!r})"
                    if letter
                    else "the file is cut short"
                )
        self._end += 1

    def _next_letter(self) -> str:
        """Skip spaces, and return what follows them without taking it."""
        while True:
            self._start = self._end = _SPACE.match(self._held, self._end).end()  # type: ignore[union-attr]
            if self._end < len(self._held) or not self._read_more():
                return self._held[self._end : self._end + 1]

    def _value(self) -> Any:
        self._next_letter()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._held, self._start)
            except json.JSONDecodeError as error:
                left = 0 if error.msg.startswith("Unterminated") else len(self._held) - error.pos
                if self._is_whole or left >= _LONGEST_TOKEN:
                    self._start = error.pos
                    cause = "; it may be cut short" * (not left)
                    raise self.fault(f"this is not valid JSON ({error.msg}){cause}") from None
            except (ValueError, RecursionError) as error:
                raise self.fault(f"this JSON cannot be read ({error})") from None
            else:
                if self._is_whole or end < len(self._held) - _LONGEST_TOKEN:
                    self._end = end
                    return value
            self._read_more()

    def _read_more(self) -> bool:
        self._lines, self._columns = self._place(self._start)
        kept = self._held[self._start :]
        with self._explaining_damage():
            block = self._stream.read(max(_BLOCK_CHARACTERS, len(kept)))
        self._held, self._is_whole = kept + block, not block
        self._start = self._end = 0
        return bool(block)

    def _place(self, index: int) -> tuple[int, int]:
        if lines := self._held.count("\n", 0, index):
            return self._lines + lines, index - self._held.rfind("\n", 0, index) - 1
        return self._lines, self._columns + index

    @contextmanager
    def _explaining_damage(self) -> Iterator[None]:
        try:
            yield
        except ImgParquetError:
            raise
        except DAMAGE as error:
            raise SourceError(
                f"{self.where()}: the file is damaged or cut short ({error}). Fetch it again."
            ) from None
