"""A column that comes as one array is encoded exactly as the list of its rows is."""

import subprocess
import sys
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import pytest

import imgparquet as ip
from imgparquet._schema.encoding import encode_column
from imgparquet.errors import SchemaError

TYPES = [bool, "u1", "i2", ">i4", "i8", "u8", "f2", "f4", "f8", "c8", "M8[D]", "M8[ns]", "U", "S", "T", "O"]
NUMBERS = [0, 1, 1, 7, 255, -1, 0.5, 2**40, 2**53 + 2, np.nan]
TEXTS = ["", "a", "cat\0s", "end\0", "é猫🐈", "\ud800"]


class Names(Sequence):
    def __init__(self, rows):
        self.rows, self.asked = rows, []

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        self.asked.append(row)
        return f"row {row}"


def random_stack(rng, dtype, shape):
    if dtype in ("U", "S", "T", "O"):
        texts = {"S": [text.encode() for text in TEXTS[:-1]], "T": TEXTS[:-1], "O": [*TEXTS, None, 3]}
        choices = np.array(texts.get(dtype, TEXTS), dtype)
    elif np.dtype(dtype).kind == "M":
        choices = np.array(["2020-01-01", "1969-12-31", "2021-02-03T04:05", "NaT"], "M8[m]").astype(dtype)
    else:
        with np.errstate(all="ignore"):
            choices = np.array(NUMBERS).astype(dtype)
    stack = choices[rng.integers(0, rng.integers(1, len(choices) + 1), shape)]
    layouts = [stack, stack, np.asfortranarray(stack), stack[::-1]]
    if dtype != "T":
        layouts.append(np.ma.array(stack, mask=rng.random(shape) < 0.05))
    return layouts[rng.integers(len(layouts))]


def random_field(rng, dtype, shape):
    if dtype == "O" or rng.random() < 0.4:
        dtype = [*TYPES[:-1], Decimal][rng.integers(len(TYPES))]
    if rng.random() < 0.1:
        shape = (2,)
    shape = tuple(None if rng.random() < 0.2 else size for size in shape)
    codec = [None, None, None, ip.NdarrayCodec()][rng.integers(4)]
    return ip.UnischemaField("value", dtype, shape, codec, nullable=bool(rng.integers(2)))


def outcome(field, values):
    names = Names(len(values))
    try:
        cells = encode_column(field, values, names)
    except SchemaError as error:
        assert len(names.asked) == 1
        return str(error)
    assert not names.asked
    cells.validate(full=True)
    return cells.type, len(cells), [buffer and buffer.to_pybytes() for buffer in cells.buffers()]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_an_array_gives_the_cells_or_the_error_that_its_rows_give(dtype):
    rng = np.random.default_rng(TYPES.index(dtype))
    kinds = set()
    for _ in range(300):
        shape = [(), (), (), (3,), (0,), (2, 3), (2, 1, 3)][rng.integers(7)]
        stack = random_stack(rng, dtype, (rng.integers(1, 6), *shape))
        try:
            field = random_field(rng, dtype, shape)
        except SchemaError:
            continue
        expected = outcome(field, list(stack))
        assert outcome(field, stack) == expected, (field, stack)
        kinds.add(type(expected))
    assert kinds == {str, tuple}


def test_a_stack_of_images_is_compressed_row_by_row():
    stack = np.random.default_rng(0).integers(0, 256, (3, 4, 5, 3), np.uint8)
    field = ip.UnischemaField("image", np.uint8, (4, 5, 3), ip.CompressedImageCodec("png"))
    cells = encode_column(field, stack, Names(3)).to_pylist()
    np.testing.assert_array_equal([ip.decode_image(cell) for cell in cells], stack)


@pytest.mark.parametrize("shape", [(), (2,)])
def test_cells_do_not_change_when_the_array_is_filled_again(shape):
    stack = np.ones((3, *shape), np.int64)
    cells = encode_column(ip.UnischemaField("value", np.int64, shape), stack, Names(3))
    before = cells.to_pylist()
    stack[:] = 2
    assert cells.to_pylist() == before


def test_encoding_arrays_imports_no_pandas():
    script = """
import sys, numpy as np, imgparquet as ip
from imgparquet._schema.encoding import encode_column
for stack in np.ones((2, 3), "u1"), np.ones(2), np.ones(2, bool), np.array(["a", "b"]), np.ones(2, "M8[s]"):
    encode_column(ip.UnischemaField("value", stack.dtype, stack.shape[1:]), stack, ["a", "b"])
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
