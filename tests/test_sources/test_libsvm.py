import bz2
import gzip
import lzma

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import imgparquet as ip
from imgparquet._sources import libsvm, pieces
from imgparquet._sources.recognition import file_kind
from imgparquet.errors import OptionError, SourceError

CLEAN = b"1 1:0.5 3:-2\n-1\n2 2:1000 4:7\n"
FEATURES = [[0.5, 0, -2, 0], [0, 0, 0, 0], [0, 1000, 0, 7]]


def parse(folder, text, **options):
    (folder / "train.svm").write_bytes(text)
    rows = ip.from_libsvm(folder / "train.svm", **options).to_bag().compute(scheduler="sync")
    return np.stack([row["features"] for row in rows]), np.array([row["label"] for row in rows])


def as_text(features, labels, first_index=1):
    return [
        " ".join([repr(label), *(f"{n}:{value!r}" for n, value in enumerate(row, first_index) if value)])
        for label, row in zip(labels, features.tolist(), strict=True)
    ]


def test_gives_what_spark_gave(shared_data, tmp_path):
    folder = shared_data / "spark-written"
    source = ip.from_libsvm(folder / "fashion-100.libsvm.bz2", num_features=784)
    everything = ip.write_dataset(source, tmp_path / "out")[:]
    expected = np.load(folder / "libsvm-arrays.expected.npz")
    np.testing.assert_array_equal(everything["features"], expected["source_features"], strict=True)
    np.testing.assert_array_equal(everything["label"], expected["source_label"])
    assert everything["label"].dtype == np.int64


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        gzip.compress(CLEAN, mtime=0),  # a time would give each test worker another id
        bz2.compress(CLEAN[:8]) + bz2.compress(CLEAN[8:]),
        lzma.compress(CLEAN),
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b"\r"),
        CLEAN.replace(b" ", b"\t").replace(b"\n", b"\t\t\n"),
        CLEAN.replace(b" ", b"   "),
        CLEAN.rstrip(),
        CLEAN + b"\x1a",
        b"\xef\xbb\xbf" + CLEAN,
        b"# caf\xe9 9:9\n\n  1 1:0.5 3:-2 # 9:9\n \n-1#\n2 2:1000 4:7\n\n",
        b"1 qid:1 1:0.5 3:-2\n-1 qid:1\n2 QID:20 2:1000 4:7\n",
        b"+1 01:.5 3:-2.\n-1.0\n2e0 1:0 2:+1E3 4:7.000\n",
    ],
)
def test_every_way_to_save_a_file_gives_the_same_rows(tmp_path, text):
    features, labels = parse(tmp_path, text)
    np.testing.assert_array_equal(features, np.array(FEATURES), strict=True)
    np.testing.assert_array_equal(labels, np.array([1, -1, 2]), strict=True)


@given(
    features=npst.arrays(float, npst.array_shapes(min_dims=2, max_dims=2), fill=st.just(0.0)),
    label=st.floats() | st.integers(-(2**63), 2**63 - 1),
    zero_based=st.booleans(),
)
def test_any_numbers_come_back_exactly(tmp_path_factory, features, label, zero_based):
    text = "\n".join(as_text(features, [label] * len(features), 0 if zero_based else 1)).encode()
    parsed, labels = parse(
        tmp_path_factory.getbasetemp(), text, num_features=features.shape[1], zero_based=zero_based
    )
    np.testing.assert_array_equal(parsed, features)
    np.testing.assert_equal(labels.tolist(), [label] * len(features))


@given(at=st.integers(0, len(CLEAN)), removed=st.integers(0, 3), added=st.text("019:.-+ex, \n", max_size=3))
def test_damage_gives_an_error_or_the_plain_reading(tmp_path_factory, at, removed, added):
    text = CLEAN[:at] + added.encode() + CLEAN[at + removed :]
    try:
        features, labels = parse(tmp_path_factory.getbasetemp(), text)
    except SourceError as error:
        assert "train.svm', line " in str(error)
        return
    lines = [line.split() for line in text.splitlines() if line.strip()]
    assert labels.tolist() == [float(line[0]) for line in lines]
    for row, line in zip(features, lines, strict=True):
        pairs = {int(index): float(value) for index, value in (item.split(b":") for item in line[1:])}
        assert row.tolist() == [pairs.pop(index, 0) for index in range(1, len(row) + 1)]
        assert not pairs


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("chunk_bytes", "num_files"), [(2**20, 7), (100, 40), (7, 3)])
def test_rows_keep_their_order_however_they_are_cut(tmp_path, monkeypatch, pack, chunk_bytes, num_files):
    monkeypatch.setattr(pieces, "_BLOCK_BYTES", chunk_bytes)
    features = np.random.default_rng(0).integers(0, 3, (40, 5)).astype(float)
    labels = [*range(39), 0.5]  # the last one makes them all floats
    text = "\r\n# between\r\n\r\n".join(as_text(features, labels)).encode()
    (tmp_path / "in").write_bytes(pack(text))
    ds = ip.write_dataset(
        ip.from_libsvm(tmp_path / "in"), tmp_path / "out", num_files=num_files, scheduler="sync"
    )
    assert len(list((tmp_path / "out").glob("*.parquet"))) == num_files
    np.testing.assert_array_equal(ds[:]["features"], features, strict=True)
    np.testing.assert_array_equal(ds[:]["label"], np.array(labels), strict=True)

    (tmp_path / "in").write_bytes(pack(text + b"\r\n1 1:x 2:1"))
    with pytest.raises(SourceError, match="line 119: '1:x'"):
        ip.write_dataset(ip.from_libsvm(tmp_path / "in"), tmp_path / "bad", num_files=3, scheduler="sync")


def test_a_folder_of_spark_parts_is_one_source(place, tmp_path):
    files = {
        "part-00002.libsvm.gz": gzip.compress(b"2.0 2:1000.0 4:7.0\n"),
        "part-00001.libsvm": b"",
        "part-00000.libsvm": b"1.0 1:0.5 3:-2.0\n-1.0",
        ".part-00000.libsvm.crc": b"crc\0",
        "_SUCCESS": b"",
    }
    for name, data in files.items():
        place.fs.pipe_file(f"{place.path}/{name}", data)
    source = ip.from_libsvm(place.url, storage_options=place.storage_options)
    ds = ip.write_dataset(source, tmp_path / "out", num_files=2, scheduler="sync")
    assert ds[:]["features"].tolist() == FEATURES
    np.testing.assert_array_equal(ds[:]["label"], np.array([1, -1, 2]), strict=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"label features", "'label' is not a number.*title or a header"),
        (b"1,2 3:1", "one label a line"),
        (b"1;3:1;4:1", "separate items by spaces"),
        (b"3:1 4:1", "Start each line with its label"),
        (b"1_0 3:1", "not a number"),
        (b"1 1:0,5 2:1", "decimals with a point"),
        (b"1 1: 5 2:1", "'1:' is not an index:value pair"),
        (b"1 1:1:1 2 3:1", "'1:1:1' is not"),
        (b"1 0x1:1 2:1", "'0x1:1' is not"),
        (b"1 -1:1 2:1", "'-1:1' is not"),
        (b"1 1:\x1b[2J 2:1", r"'1:\\x1b\[2J' is not"),
        (b"1 0:1 2:1", "zero_based=True"),
        (b"1 9:1 2:1", "'2:1' is not above"),
        (b"1 2:1 2:1", "'2:1' is not above"),
        (b"1 99999999999:1", "limit of 16,777,216 features"),
        (b"1 " + b"9" * 5000 + b":1", "limit of 16,777,216 features"),
        ("1 2:1".encode("utf-16"), "binary data or UTF-16"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, line, message):
    with pytest.raises(SourceError, match=f"train.svm', line 5: .*{message}"):
        parse(tmp_path, CLEAN + b"\n" + line + b"\n" + CLEAN)


def test_one_mistyped_index_cannot_fill_the_disk(tmp_path):
    with pytest.raises(SourceError, match=r"line 301: .*9,999,999 features.*num_features=9999999"):
        parse(tmp_path, CLEAN * 100 + b"1 9999999:1\n")


def test_a_line_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(libsvm, "_MAX_LINE_BYTES", 2**20)
    with pytest.raises(SourceError, match="line 4: it is longer than the limit"):
        parse(tmp_path, gzip.compress(CLEAN + b"1" * 2**22))


def test_num_features_pads_and_bounds(tmp_path):
    assert parse(tmp_path, CLEAN, num_features=6)[0].tolist() == [[*row, 0, 0] for row in FEATURES]
    with pytest.raises(SourceError, match="line 3: index 4 needs 4 features, but num_features is 3"):
        parse(tmp_path, CLEAN, num_features=3)


@pytest.mark.parametrize(("text", "message"), [(b"# none\n", "no rows"), (b"1\n2\n", "pass num_features")])
def test_a_file_without_data_is_refused(tmp_path, text, message):
    with pytest.raises(SourceError, match=message):
        parse(tmp_path, text)


@pytest.mark.parametrize(
    "options", [{"num_features": n} for n in (0, -1, 2.0, "3", True, 2**40)] + [{"zero_based": "auto"}]
)
def test_options_are_checked_at_once(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        ip.from_libsvm("absent", **options)


@pytest.mark.parametrize(
    ("name", "data", "kind"),
    [
        ("a9a", b"# adult\n" + CLEAN, "libsvm"),
        ("mnist.bz2", bz2.compress(CLEAN), "libsvm"),
        ("empty.LIBSVM", b"", "libsvm"),
        ("digits.svm", gzip.compress(b"\0\0\x08\x01\0\0\0\x01x"), "idx"),
        ("train-images.idx3-ubyte", b"<html>", "idx"),
        ("paths.txt", b"1 photo.jpg\n", None),
        ("photos.tar", b"1 2:3".ljust(512, b"\0"), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_command_line_knows_a_file_by_content_then_by_name(tmp_path, name, data, kind):
    (tmp_path / name).write_bytes(data)
    assert file_kind(tmp_path / name) == kind
