import bz2
import gzip
import lzma
import struct

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import imgparquet as ip
from imgparquet._sources import pieces
from imgparquet.errors import ConflictError, NotFoundError, SourceError, UserFunctionError

TYPE_CODES = {"uint8": 8, "int8": 9, "int16": 11, "int32": 12, "float32": 13, "float64": 14}
PACKERS = [
    bytes,
    gzip.compress,
    bz2.compress,
    lzma.compress,
    lambda data: pa.compress(data, "zstd", asbytes=True),
]
IMAGES = np.arange(30 * 6, dtype=np.uint8).reshape(30, 2, 3)
LABELS = np.arange(30, dtype=np.uint8) % 4


def header(code, *sizes):
    return struct.pack(f">HBB{len(sizes)}I", 0, code, len(sizes), *sizes)


def idx_bytes(array):
    values = array.astype(array.dtype.newbyteorder(">")).tobytes()
    return header(TYPE_CODES[array.dtype.name], *array.shape) + values


def save(path, data):
    path.write_bytes(data)
    return path


def rows_of(source):
    return source.to_bag().compute(scheduler="sync")


def test_mnist_gives_its_known_digits(shared_data, tmp_path):
    images, labels = sorted((shared_data / "mnist").glob("*.gz"))
    everything = ip.write_dataset(ip.from_idx(images, labels), tmp_path / "out")[:]
    assert everything["label"].dtype == np.int64
    assert everything["label"][:10].tolist() == [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]
    assert everything["image"].shape == (10_000, 28, 28)
    assert everything["image"].tobytes() == gzip.decompress(images.read_bytes())[16:]


@given(
    array=npst.arrays(st.sampled_from(list(TYPE_CODES)), npst.array_shapes(max_dims=4, max_side=4)),
    pack=st.sampled_from(PACKERS[:3]),
)
def test_any_array_comes_back_exactly(tmp_path_factory, array, pack):
    path = save(tmp_path_factory.getbasetemp() / "any.idx", pack(idx_bytes(array)))
    images = [row["image"] for row in rows_of(ip.from_idx(path))]
    assert {image.dtype for image in images} == {array.dtype}
    np.testing.assert_array_equal(np.stack(images), array, strict=True)


@given(at=st.integers(0, 24), removed=st.integers(0, 4), added=st.binary(max_size=4))
def test_damage_gives_an_error_or_every_byte(tmp_path_factory, at, removed, added):
    data = idx_bytes(IMAGES)
    data = data[:at] + added + data[at + removed :]
    try:
        rows = rows_of(ip.from_idx(save(tmp_path_factory.getbasetemp() / "damaged.idx", data)))
    except SourceError as error:
        assert "damaged.idx" in str(error)
        assert "offset" in str(error)
    else:
        assert idx_bytes(np.stack([row["image"] for row in rows])) == data


@pytest.mark.parametrize("pack", PACKERS)
@pytest.mark.parametrize("num_files", [1, 7])
def test_num_files_holds_whatever_the_compression(tmp_path, pack, num_files):
    images = save(tmp_path / "images.gz", pack(idx_bytes(IMAGES)))  # the name plays no part
    labels = save(tmp_path / "labels", gzip.compress(idx_bytes(LABELS)))
    ds = ip.write_dataset(
        ip.from_idx(images, labels), tmp_path / "out", num_files=num_files, scheduler="sync"
    )
    assert len(list((tmp_path / "out").glob("*.parquet"))) == num_files
    np.testing.assert_array_equal(ds[:]["image"], IMAGES)
    np.testing.assert_array_equal(ds[:]["label"], LABELS)


def test_slices_too_large_to_travel_give_the_same_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_MAX_TRAVELLING_BYTES", 10)
    images = save(tmp_path / "images", gzip.compress(idx_bytes(IMAGES)))
    ds = ip.write_dataset(ip.from_idx(images), tmp_path / "out", num_files=3, scheduler="processes")
    assert len(list((tmp_path / "out").glob("*.parquet"))) == 3
    np.testing.assert_array_equal(ds[:]["image"], IMAGES)


def test_workers_read_from_any_filesystem(place, tmp_path):
    place.fs.pipe_file(f"{place.path}/images", idx_bytes(IMAGES))
    place.fs.pipe_file(f"{place.path}/labels", gzip.compress(idx_bytes(LABELS.astype(np.float32))))
    source = ip.from_idx(place.join("images"), place.join("labels"), storage_options=place.storage_options)
    ds = ip.write_dataset(source, tmp_path / "out", num_files=2, scheduler="processes", workers=1)
    np.testing.assert_array_equal(ds[:]["image"], IMAGES, strict=True)
    np.testing.assert_array_equal(ds[:]["label"], LABELS.astype(np.float32), strict=True)


def test_a_resume_goes_on_unless_the_file_changed(tmp_path):
    images = save(tmp_path / "images", gzip.compress(idx_bytes(IMAGES)))
    calls = []

    def stumble(row):
        calls.append(row)
        if len(calls) in (20, 40):
            raise OSError("not yet")
        return row

    def build(name):
        source = ip.from_idx(images).map(stumble)
        return ip.write_dataset(source, tmp_path / name, num_files=5, resume=True, scheduler="sync")

    for name in ("same", "changed"):
        with pytest.raises(UserFunctionError):
            build(name)
    np.testing.assert_array_equal(build("same")[:]["image"], IMAGES)
    assert len(calls) == 40 + 12  # three slices of six rows were kept
    save(images, idx_bytes(IMAGES))
    with pytest.raises(ConflictError, match="inputs"):
        build("changed")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "not an IDX file.*<html>"),
        (header(10, 1) + b"x", "not an IDX file"),
        (header(8, 5, 5)[:9], "offset 9, inside its header"),
        (header(8, 2**32 - 1, 2**32 - 1, 2**32 - 1) + b"abc", "ends at offset 19"),
        (header(8, 2**32 - 1, 0), "size of 0 at offset 8"),
        (idx_bytes(IMAGES)[:-1], r"ends at offset 195.*30 rows of uint8 \(2, 3\)"),
        (idx_bytes(IMAGES) + b"\0", "goes on past offset 196"),
    ],
)
def test_a_malformed_file_is_named_with_the_offset(tmp_path, pack, data, message):
    with pytest.raises(SourceError, match=f"bad.idx.*{message}"):
        ip.from_idx(save(tmp_path / "bad.idx", pack(data))).to_bag()


@pytest.mark.parametrize("pack", PACKERS[1:])
def test_half_a_download_is_refused(tmp_path, pack):
    with pytest.raises(SourceError, match=r"half.*damaged or cut short"):
        ip.from_idx(save(tmp_path / "half", pack(idx_bytes(IMAGES))[:-6])).to_bag()


def test_files_that_do_not_belong_together_are_refused(tmp_path):
    images = save(tmp_path / "images", idx_bytes(IMAGES))
    labels = save(tmp_path / "labels", idx_bytes(LABELS[:9]))
    with pytest.raises(SourceError, match=r"30 images.*9 labels"):
        ip.from_idx(images, labels).to_bag()
    with pytest.raises(SourceError, match="image file first"):
        ip.from_idx(labels, images).to_bag()
    with pytest.raises(SourceError, match="is a folder"):
        ip.from_idx(tmp_path).to_bag()
    with pytest.raises(NotFoundError, match="absent"):
        ip.from_idx(images, tmp_path / "absent").to_bag()
