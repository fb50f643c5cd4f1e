"""What `_read/io/layout.py` assumes of pyarrow's undocumented ParquetReader."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from imgparquet._read.io.layout import ParquetReader

TABLE = pa.table({"a.b": [b"needle"], "c": [{"d": 1, "e": 2}], "time": np.array([1001], "datetime64[ns]")})


@pytest.fixture
def data():
    file = io.BytesIO()
    options = {"compression": None, "write_statistics": False, "use_deprecated_int96_timestamps": True}
    pq.write_table(TABLE, file, write_page_checksum=True, **options)
    return file.getvalue()


def opened(data, **options):
    reader = ParquetReader()
    reader.open(pa.BufferReader(data), **options)
    return reader


def test_it_is_the_class_that_pyarrow_exports():
    assert ParquetReader is pq.ParquetReader


def test_a_footer_opens_by_itself_and_names_each_leaf(data):
    reader = opened(data[-8 - int.from_bytes(data[-8:-4], "little") :])
    assert reader.metadata.num_rows == 1
    assert reader.column_paths == [["a.b"], ["c", "d"], ["c", "e"], ["time"]]


def test_leaves_are_read_by_number_without_the_footer(data):
    without_footer = data[:-8] + bytes(8)
    reader = opened(without_footer, metadata=opened(data).metadata, pre_buffer=False)
    table = reader.read_row_group(0, column_indices=[0, 2], use_threads=False)
    assert table.to_pydict() == {"a.b": [b"needle"], "c": [{"e": 2}]}


@pytest.mark.parametrize("unit", ["us", "ns"])
def test_old_timestamps_come_in_the_unit_asked_for(data, unit):
    assert opened(data, coerce_int96_timestamp_unit=unit).read_row_group(0)["time"].type.unit == unit


def test_checksums_are_checked_only_on_request(data):
    damaged = data.replace(b"needle", b"noodle")
    assert opened(damaged, page_checksum_verification=False).read_row_group(0)[0].to_pylist() == [b"noodle"]
    with pytest.raises(OSError, match="CRC"):
        opened(damaged, page_checksum_verification=True).read_row_group(0)
