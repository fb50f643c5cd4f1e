import os
import pickle
import shutil
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.numbered_datasets import assert_whole, data_files, ids_of, pixels, write_numbered, write_rows

import imgparquet as ip
from imgparquet import errors


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("read") / "ds", 100, per_group=12, num_files=3)


def same(first, second):
    if isinstance(first, list):
        return isinstance(second, list) and len(first) == len(second) and all(map(same, first, second))
    return type(first) is type(second) and np.array_equal(first, second)


def test_an_index_gives_a_row_of_numpy_values(ds):
    row = ds[41]
    assert list(row) == ["id", "image", "label", "name"]
    assert (row["id"], type(row["id"]), row["name"]) == (41, np.int64, "row-41")
    assert_whole(row)
    assert [ds[index]["id"] for index in (-1, np.uint8(3), np.array(5))] == [99, 3, 5]


@pytest.mark.parametrize(
    "index",
    [
        slice(10, 70),
        slice(None, None, -7),
        slice(90, 900),
        [99, 0, 0, -2],
        range(3),
        np.arange(100) % 9 == 0,
        [],
    ],
)
def test_indices_give_a_batch_as_numpy_would(ds, index):
    batch = ds[index]
    assert batch["id"].tolist() == np.arange(100)[index].tolist()
    assert batch["image"].shape == (len(batch["id"]), 8, 8)
    assert_whole(batch)


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (100, IndexError, "no row 100 in a dataset of 100 rows"),
        ([0, -101], IndexError, "no row -101"),
        (10**30, IndexError, "no row 1000"),
        ([True, False], IndexError, "mask has 2 values"),
        ("image", ValueError, "select"),
        (1.5, ValueError, "Expected a row's index"),
        (True, ValueError, "Expected a row's index"),
        (slice(0, 5, 0), ValueError, "Expected a row's index"),
        ([[1], [2, 3]], ValueError, "Expected a row's index"),
    ],
)
def test_a_bad_index_is_explained(ds, index, error, message):
    with pytest.raises(error, match=message) as caught:
        ds[index]
    assert isinstance(caught.value, ip.ImgParquetError)


def test_a_dataset_iterates_pickles_and_describes_itself(ds):
    assert ids_of(ds) == list(range(100))
    assert ids_of(ds.__getitems__([7, 3])) == [7, 3]
    view = pickle.loads(pickle.dumps(ds.where([("label", "==", 1)]).select("id")))
    assert ids_of(view) == list(range(1, 100, 5))
    assert (ds.snapshot, ds.classes, ds.rejected()) == (1, None, [])
    assert repr(view).splitlines()[0] == f"Dataset {ds.url}, snapshot 1: 20 rows of 100"


@pytest.mark.parametrize("side", [8, 150, 1100])
def test_batches_are_the_callers_to_change_and_keep(tmp_path, side):
    ds = write_numbered(tmp_path / "ds", 10, side=side, per_group=3)
    batches = list(ds.reader(batch_size=4, shuffle=True, epochs=2))
    assert [len(batch["id"]) for batch in batches] == [4, 4, 2] * 2
    for batch in batches:
        assert_whole(batch)
        assert all(column.flags.writeable and column.flags.c_contiguous for column in batch.values())
        batch["image"][:] = 0
    ds[0]["image"][:] = 0
    assert_whole(ds[:])


def test_direct_access_and_parquet_agree_on_every_kind_of_field(tmp_path):
    field = ip.UnischemaField
    schema = ip.Unischema(
        "all",
        [
            field("fixed.array", np.float32, (2, 3)),
            field("boxes", np.int16, (None, 4)),
            field("nothing", np.uint8, (0, 3)),
            field("zipped", np.int64, (3,), ip.CompressedNdarrayCodec()),
            field("png", np.uint8, (8, 8), ip.CompressedImageCodec("png")),
            field("maybe", np.uint8, (2,), nullable=True),
            field("score", np.float64, (), nullable=True),
            field("text", np.str_, (), nullable=True),
            field("blob", np.bytes_, ()),
            field("price", Decimal, ()),
            field("day", "datetime64[D]", ()),
            field("even", np.bool_, ()),
        ],
    )
    rows = [
        {
            "fixed.array": np.full((2, 3), n, np.float32),
            "boxes": np.full((n % 3, 4), n, np.int16),
            "nothing": np.empty((0, 3), np.uint8),
            "zipped": np.arange(3) + n,
            "png": pixels(n),
            "maybe": None if n == 7 else np.full(2, n, np.uint8),
            "score": None if n == 8 else np.float64(n / 2),
            "text": None if n == 9 else "é" * n,
            "blob": bytes([n, 0]),
            "price": Decimal(n) / 4,
            "day": np.datetime64("2020-01-01") + n,
            "even": np.bool_(n % 2 == 0),
        }
        for n in range(30)
    ]
    layout = {"num_files": 2, "row_group_mb": 0.005}
    plain = write_rows(tmp_path / "plain", rows, schema, **layout)
    packed = write_rows(tmp_path / "packed", rows, schema, compression="zstd", **layout)
    for read in (
        plain.reader(),
        plain.reader(verify=True),
        packed.reader(),
        map(plain.__getitem__, range(30)),
    ):
        for found, row in zip(read, rows, strict=True):
            assert [name for name in row if not same(found[name], row[name])] == []
    direct, general = (plain.reader(batch_size=7, shuffle=True, verify=verify) for verify in (False, True))
    for first, second in zip(direct, general, strict=True):
        assert all(same(first[name], second[name]) for name in schema.fields)
    assert isinstance(plain[[1, 4]]["boxes"], list)
    assert plain[:7]["maybe"].shape == (7, 2) and plain[6:8]["maybe"][1] is None
    assert plain[:3]["text"].dtype == object


@settings(max_examples=20)
@given(st.lists(st.text(max_size=6) | st.sampled_from(["a\0", "x" * 300]), min_size=1, max_size=8))
def test_any_text_comes_back(tmp_path_factory, texts):
    ds = write_rows(tmp_path_factory.mktemp("text") / "ds", [{"text": text} for text in texts], num_files=2)
    assert ds[:]["text"].tolist() == texts == [row["text"] for row in ds]


def test_partition_columns_have_their_fields_types(tmp_path):
    rows = [{"id": n, "site": ["007", "a/b", None][n % 3], "fold": np.int8(n % 2)} for n in range(12)]
    ds = write_rows(tmp_path / "ds", rows, partition_by=["site", "fold"])
    found = sorted(ds, key=lambda row: row["id"])
    assert found == rows and type(found[0]["fold"]) is np.int8


def test_classes_are_the_labels_or_the_only_ones(tmp_path):
    fields = [ip.UnischemaField(name, np.int64, (), classes=[name]) for name in ("kind", "label", "site")]
    ds = write_rows(tmp_path / "ds", [{"kind": 0, "label": 0, "site": 0}], fields)
    assert [ds.select(names).classes for names in (["kind", "label"], "site", ["kind", "site"])] == [
        ["label"],
        ["site"],
        None,
    ]


def test_earlier_snapshots_open_until_an_overwrite(tmp_path):
    first = write_numbered(tmp_path / "ds", 10)
    write_numbered(tmp_path / "ds", 5, start=10, mode="append")
    assert [len(ip.open_dataset(tmp_path / "ds", snapshot=n)) for n in (1, 2, None)] == [10, 15, 15]
    with pytest.raises(errors.NotFoundError, match=r"no snapshot 9\. Its snapshots are 1 to 2"):
        ip.open_dataset(tmp_path / "ds", snapshot=9)
    write_numbered(tmp_path / "ds", 3, mode="overwrite")
    with pytest.raises(errors.NotFoundError, match="later overwrite deleted"):
        ip.open_dataset(tmp_path / "ds", snapshot=1)
    with pytest.raises(errors.NotFoundError, match="an overwrite replaced snapshot 1"):
        first[0]


def test_what_is_not_a_dataset_is_refused(tmp_path):
    with pytest.raises(errors.NotFoundError, match="nowhere"):
        ip.open_dataset(tmp_path / "nowhere")
    write_numbered(tmp_path / "ds", 3)
    (tmp_path / "ds" / "_imgparquet" / "snapshot-000001.json").unlink()
    with pytest.raises(errors.NotFoundError, match="no build has committed"):
        ip.open_dataset(tmp_path / "ds")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: os.truncate(path, 500), "truncated, and has 500 bytes"),
        (lambda path: os.truncate(path, 0), "truncated, and has 0 bytes"),
        (lambda path: path.write_bytes(path.read_bytes() + b"more"), "changed"),
        (lambda path: path.write_bytes(bytes(path.stat().st_size)), "Parquet footer"),
        (
            lambda path: path.write_bytes(path.read_bytes()[:-300] + b"\xff" * 292 + path.read_bytes()[-8:]),
            "damaged",
        ),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    ds = write_numbered(tmp_path / "ds", 40, num_files=2)
    victim = data_files(tmp_path)[1]
    if message.startswith("truncated"):
        ds[:]  # maps the file while it is whole
    damage(victim)
    for read in (lambda: ds[:], lambda: list(ds.reader(batch_size=8, shuffle=True))):
        with pytest.raises(ip.ImgParquetError, match=message) as caught:
            read()
        assert victim.name in str(caught.value)


def test_a_file_with_other_rows_than_the_snapshot_lists_is_refused(tmp_path):
    write_numbered(tmp_path / "ds", 10)
    snapshot = tmp_path / "ds" / "_imgparquet" / "snapshot-000001.json"
    snapshot.write_text(snapshot.read_text().replace('"row_groups": [10]', '"row_groups": [4, 6]'))
    with pytest.raises(errors.DamagedDatasetError, match="rows that the snapshot lists"):
        ip.open_dataset(tmp_path / "ds")[0]


def test_every_cells_header_is_honoured(tmp_path):
    ds = write_numbered(tmp_path / "ds", 5)
    (path,) = data_files(tmp_path)
    parts = path.read_bytes().split(b"'fortran_order': False, 'shape': (8, 8)")
    headers = [b"'fortran_order': False, 'shape': (8, 8)"] * 5
    headers[2], headers[3] = (
        b"'fortran_order': True , 'shape': (8, 8)",
        b"'fortran_order': False, 'shape': (4,16)",
    )
    path.write_bytes(b"".join(part + header for part, header in zip(parts, [*headers, b""], strict=True)))
    assert np.array_equal(ds[1:3]["image"], [pixels(1), pixels(2).T])
    with pytest.raises(errors.DamagedDatasetError, match=rf"row 3 \(in .*{path.name}.*\(4, 16\)"):
        list(ds.reader(batch_size=5))


def test_verify_finds_a_flipped_pixel(tmp_path):
    ds = write_numbered(tmp_path / "ds", 5)
    (path,) = data_files(tmp_path)
    path.write_bytes(path.read_bytes().replace(pixels(2).tobytes(), bytes(64)))
    assert not list(ds)[2]["image"].any()
    with pytest.raises(errors.DamagedDatasetError, match=rf"{path.name}.*checksum"):
        list(ds.reader(verify=True))


def test_a_plain_parquet_folder_with_an_empty_row_group_reads(tmp_path):
    table = pa.table({"id": range(9)})
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema) as writer:
        for part in (table[:5], table[:0], table[5:9]):
            writer.write_table(part)
    foreign = ip.open_dataset(tmp_path)
    assert foreign.snapshot == 0
    assert sorted(ids_of(foreign.reader(shuffle=True))) == ids_of(foreign) == list(range(9))


def test_a_moved_dataset_reads(tmp_path, ds):
    shutil.copytree(ds.url, tmp_path / "copy")
    assert_whole(ip.open_dataset(tmp_path / "copy")[:])


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"shuffle": "no"},
        {"seed": None},
        {"epochs": -1},
        {"rank": 2, "world_size": 2},
        {"world_size": 0},
        {"uneven_ranks": "keep"},
        {"uneven_ranks": "exact", "world_size": 2, "epochs": 2},
        {"epochs": None, "batch_size": 101, "drop_last": True},
        {"transform": 3},
        {"state": "saved"},
        {"state": {"version": 1}},
        {"window_mb": float("nan")},
        {"threads": -1},
    ],
    ids=str,
)
def test_a_bad_option_is_named_before_reading(ds, options):
    with pytest.raises(errors.OptionError, match=next(iter(options))):
        ds.reader(**options)


def test_reading_imports_nothing_heavy_and_holds_no_descriptors(tmp_path):
    write_numbered(tmp_path / "ds", 120, side=300, num_files=120)
    script = """if True:
        import resource, sys
        import imgparquet as ip
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        ds = ip.open_dataset(sys.argv[1])
        print(len(next(ds.reader(batch_size=120, shuffle=True))["name"]), len(ds[:]["image"]))
        print(len(ds.where([("id", "<", 9), ("name", "!=", "row-1")])))
        print(sorted({"dask", "pandas", "fsspec", "pyarrow.compute", "pyarrow.dataset", "PIL"} & set(sys.modules)))
    """
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "ds"], text=True)
    assert output.splitlines() == ["120 120", "8", "[]"]


def test_dotted_names_and_lists_of_other_tools_read(tmp_path):
    pq.write_table(pa.table({"id": [0, 1], "a.b": [5, 6], "tags": [[1], [2, 3]]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"id": [2], "a.b": [7], "tags": [[4]]}), tmp_path / "1.parquet")
    batch = ip.open_dataset(tmp_path)[[2, 1]]
    assert batch["a.b"].tolist() == [7, 6] and [tags.tolist() for tags in batch["tags"]] == [[4], [2, 3]]


@pytest.mark.framework
def test_tensors_serve_as_indices(ds):
    torch = pytest.importorskip("torch")
    assert ds[torch.tensor([4, 2])]["id"].tolist() == [4, 2] and ds[torch.tensor(7)]["id"] == 7
