"""Parsing LIBSVM text: `label [qid:n] index:value … [# comment]`, one row a line."""

import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.csv

from imgparquet.errors import SourceError

MAX_FEATURES = 2**24

_NUMBER = rb"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?|nan|inf|infinity)"
_IS_NUMBER = re.compile(_NUMBER, re.IGNORECASE).fullmatch
_IS_PAIR = re.compile(rb"(\d++):" + _NUMBER, re.IGNORECASE).fullmatch
_IS_INTEGER = re.compile(rb"[-+]?\d{1,19}").fullmatch
_BLANK = b" \t\v\f\r\n"
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"  # also inside a file, where several were joined
_HEAD = re.compile(rb"(\S+)\s*(?:qid:-?\d+(?!\S)\s*)?", re.IGNORECASE).match
# With a line break after each pair, the pairs are a CSV table. Any byte that no pair has becomes one
# that Arrow refuses, since it would take hexadecimal, for one.
_PAIR_BYTES = b"0123456789:+-.eEnNaAiIfFtTyY"
_AS_CSV = bytes(byte if byte in _PAIR_BYTES else ord("\n" if byte in _BLANK else "?") for byte in range(256))
_CSV_LAYOUT = pyarrow.csv.ParseOptions(delimiter=":", quote_char=False)
_CSV_TYPES = pyarrow.csv.ConvertOptions(
    column_types={"index": pa.uint32(), "value": pa.float64()}, null_values=[]
)


class Line(NamedTuple):
    number: int
    label: bytes
    pairs: bytes


def data_lines(lines: Sequence[bytes], first_number: int) -> Iterator[Line]:
    """Yield the lines that are neither blank nor comments."""
    for number, line in enumerate(lines, first_number):
        text = line.removeprefix(_BYTE_ORDER_MARK).partition(b"#")[0].strip(_BLANK + b"\x1a")
        if head := _HEAD(text):
            yield Line(number, head[1], text[head.end() :])


def starts_like_libsvm(head: bytes) -> bool:
    """Whether any of the first lines is a label and a pair. The parser says what is wrong with the others."""
    lines = islice(data_lines(head.splitlines(), 1), 20)
    starts = [(line.label, line.pairs.split(None, 1)[0]) for line in lines if line.pairs]
    return b"\0" not in head and any(_IS_NUMBER(label) and _IS_PAIR(pair) for label, pair in starts)


@dataclass(frozen=True)
class Parser:
    """Parses the lines of one file, and names the first fault."""

    url: str
    first_index: int
    num_features: int | None  # None while it is being found

    def label(self, line: Line) -> int | float:
        """Return the label, as an int if it is a whole number that int64 holds."""
        if _IS_INTEGER(line.label) and -(2**63) <= (whole := int(line.label)) < 2**63:
            return whole
        if not _IS_NUMBER(line.label):
            if b":" in line.label and _IS_PAIR(line.label):
                advice = "Start each line with its label."
            elif b"," in line.label or b";" in line.label:
                advice = "Give one label a line, with a decimal point if any, and separate items by spaces."
            else:
                advice = "LIBSVM lines look like '1 3:0.5 7:2'. Start a title or a header with #."
            raise self.fault(line.number, f"the label {_shown(line.label)} is not a number. {advice}")
        number = float(line.label)
        return int(number) if number.is_integer() and abs(number) < 2**63 else number

    def width(self, line: Line) -> int:
        """Return how many features a line needs. Indices ascend, so only the last is looked at."""
        if not line.pairs:
            return 0
        index = line.pairs.rsplit(None, 1)[-1].partition(b":")[0]
        width = int(index) + 1 - self.first_index if index.isdigit() and len(index) < 10 else 0
        return width if 0 < width <= (self.num_features or MAX_FEATURES) else self._check(line)

    def features(self, lines: Sequence[Line]) -> Iterator[np.ndarray]:
        """Yield a dense row for each line. All pairs are converted at once."""
        assert self.num_features is not None
        ends = np.cumsum([line.pairs.count(b":") for line in lines], dtype=np.int64)
        try:
            indices, values = _convert(b" ".join([line.pairs for line in lines]))
        except pa.ArrowInvalid:
            self._refuse(lines)
        indices -= self.first_index
        ascends = np.diff(indices, prepend=-1, append=self.num_features) > 0
        ascends[ends] = True  # each line starts afresh
        if not ascends.all() or (indices < 0).any() or (indices >= self.num_features).any():
            self._refuse(lines)
        start = 0
        for end in ends.tolist():
            row = np.zeros(self.num_features)
            row[indices[start:end]] = values[start:end]
            start = end
            yield row

    def fault(self, line_number: int, problem: str) -> SourceError:
        return SourceError(f"{self.url!r}, line {line_number}: {problem}")

    def _refuse(self, lines: Sequence[Line]) -> NoReturn:
        for line in lines:
            self._check(line)
        raise self.fault(lines[0].number, "a number on or after this line cannot be read. Shorten it.")

    def _check(self, line: Line) -> int:
        """Return a line's width, going through it pair by pair to say what is wrong with it."""
        width = 0
        for item in line.pairs.split():
            pair = _IS_PAIR(item)
            if pair is None:
                advice = (
                    "Separate pairs by spaces, and write decimals with a point."
                    if b"," in item or b";" in item
                    else "Write it like 7:0.5, with no space inside."
                )
                raise self.fault(line.number, f"{_shown(item)} is not an index:value pair. {advice}")
            previous, width = width, int(pair[1].lstrip(b"0")[:20] or b"0") + 1 - self.first_index
            if width == 0:
                problem = "is 0, but indices start at 1. If they start at 0, pass zero_based=True."
            elif width <= previous:
                problem = "is not above the one before it. Sort each line's pairs, and give an index once."
            elif width > MAX_FEATURES:
                problem = f"is past the limit of {MAX_FEATURES:,} features, as rows are stored dense."
            else:
                continue
            raise self.fault(line.number, f"the index of {_shown(item)} {problem}")
        if self.num_features and width > self.num_features:
            raise self.fault(
                line.number,
                f"index {width - 1 + self.first_index} needs {width} features, "
                f"but num_features is {self.num_features}. Raise that, or leave it out.",
            )
        return width


def _convert(pairs: bytes) -> tuple[np.ndarray, np.ndarray]:
    if not pairs.strip():
        return np.zeros(0, np.int64), np.zeros(0)
    options = pyarrow.csv.ReadOptions(
        column_names=["index", "value"], use_threads=False, block_size=len(pairs) + 1
    )
    table = pyarrow.csv.read_csv(
        pa.py_buffer(pairs.translate(_AS_CSV) + b"\n"), options, _CSV_LAYOUT, _CSV_TYPES
    )
    # `to_numpy` would import pandas.
    indices, values = (np.from_dlpack(column.combine_chunks()) for column in table.columns)
    return indices.astype(np.int64), values


def _shown(item: bytes) -> str:
    return reprlib.repr(item[:200].decode(errors="replace"))
