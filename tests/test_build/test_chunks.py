"""Whole columns and single rows take one path through a build, and give the same dataset."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import imgparquet as ip

DTYPES = st.sampled_from(["u1", "<i4", ">i4", "f4", "?", "U3", "datetime64[s]"])
TIMES = st.sampled_from([np.datetime64("2020-02-29T01:02:03"), np.datetime64("NaT", "s")])


@st.composite
def columns(draw):
    rows = draw(st.integers(1, 9))
    drawn = {"key": draw(arrays.arrays("i8", rows, elements=st.integers(0, 2)))}
    for name in "ab":
        dtype, shape = np.dtype(draw(DTYPES)), draw(st.sampled_from([(), (2,), (1, 3)]))
        elements = {"M": TIMES, "U": st.text("aé ", max_size=3)}.get(dtype.kind)
        drawn[name] = draw(arrays.arrays(dtype, (rows, *shape), elements=elements))
    return drawn


@settings(max_examples=30)
@given(columns(), st.sampled_from([None, "key"]))
def test_arrays_give_what_their_rows_give(tmp_path_factory, columns, partition_by):
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    first, *others = (
        ip.write_dataset(source, tmp_path_factory.mktemp("out"), scheduler="sync", partition_by=partition_by)
        for source in (ip.from_arrays(**columns), ip.from_arrays(**columns).map(dict), rows)
    )
    for other in others:
        assert other.schema == first.schema
        assert repr(other[:]) == repr(first[:])


def test_a_column_longer_than_a_chunk_keeps_its_order(tmp_path):
    numbers = np.arange(10_000)
    wide = np.repeat(numbers, 200).reshape(-1, 200)
    source = ip.from_arrays(wide=wide, text=[str(n) for n in numbers]).select(["text", "wide"])
    rows = ip.write_dataset(source, tmp_path, scheduler="sync", num_files=1)[:]
    assert np.array_equal(rows["wide"], wide)
    assert list(rows["text"]) == [str(n) for n in numbers]


def test_each_row_passes_all_functions_before_the_next_is_begun(tmp_path):
    calls = []

    def noting(name):
        return lambda row: calls.append((name, int(row["n"]))) or row

    source = ip.from_arrays(n=np.arange(3)).map(noting("open")).select("n").map(noting("close"))
    ip.write_dataset(source, tmp_path, scheduler="sync", num_files=1)
    assert calls == [(name, n) for n in range(3) for name in ("open", "close")]
