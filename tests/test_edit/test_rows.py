"""Deleting and updating rows."""

import datetime
import io
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support.edited import (
    CLASSES,
    SYNC,
    animal,
    by_id,
    column,
    contents,
    data_files,
    globbed,
    having,
    plain,
    rows_of,
    write_animals,
)
from support.numbered_datasets import pixels
from support.shortcuts import write

import imgparquet as ip
from imgparquet.errors import (
    ColumnError,
    ConflictError,
    DamagedDatasetError,
    ImgParquetWarning,
    OptionError,
    SchemaError,
    SourceError,
)


@pytest.fixture
def ds(tmp_path):
    return write_animals(tmp_path / "ds")


def table_file(ds, text, name="table.csv"):
    with open(path := f"{ds.url}-{name}", "w", encoding="utf-8", newline="") as file:
        file.write(text)
    return path


def cells(folder, name):
    return dict(globbed(folder, "id", name))


def test_a_delete_rewrites_only_the_files_that_hold_its_rows(ds):
    before = data_files(ds.url)
    after = ip.delete_rows(having(ds, 1, 2))
    kept = [number for number in range(24) if number not in (1, 2)]
    assert rows_of(after) == [row for row in rows_of(ds) if row["id"] in kept]
    assert (after.snapshot, len(before & data_files(ds.url))) == (2, 2)
    assert globbed(ds.url, "id") == [(number,) for number in kept]
    assert len(ip.open_dataset(ds.url, snapshot=1)[:]["id"]) == 24


def test_a_delete_takes_any_view_and_returns_the_whole_dataset(ds):
    after = ip.delete_rows(ds.select("path").subset([23, *range(4, 16), 4, 4]))
    assert column(after, "id") == [0, 1, 2, 3, *range(16, 23)]
    assert after.schema == ds.schema


def test_a_large_file_is_edited_as_a_small_one_is(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (600, 64, 64), np.uint8)
    ds = write(ip.from_arrays(id=np.arange(600), image=images), tmp_path, num_files=1, row_group_mb=1)
    ds = ip.update_rows(
        ip.delete_rows(ds.subset(range(0, 600, 2))).subset(range(0, 300, 2)), {"image": images[0]}
    )
    images[1::4] = images[0]
    np.testing.assert_array_equal(ds[:]["image"], images[1::2])
    assert ip.verify(ds)["ok"]


def test_a_dataset_can_be_emptied_and_filled_again(ds):
    empty = ip.delete_rows(ds)
    assert (len(empty), rows_of(ip.open_dataset(ds.url)), data_files(ds.url)) == (0, [], set())
    assert column(write_animals(ds.url, [30], mode="append"), "id") == [30]


def test_an_edit_of_no_rows_commits_nothing(ds):
    before, nobody = contents(ds.url), having(ds, 99)
    assert ip.delete_rows(nobody).snapshot == ip.delete_rows(nobody, purge=True).snapshot == 1
    assert ip.update_rows(nobody, {"label": "fox", "id": []}).classes == CLASSES
    assert contents(ds.url) == before


def test_an_update_takes_one_value_or_one_for_each_row_of_the_view(ds):
    changes = {"label": "owl", "path": ["c", "a", "b"], "image": pixels([50, 51, 52])}
    after = ip.update_rows(ds.subset([20, 0, 1]), changes)
    expected = rows_of(ds)
    for row, path, seed in [(20, "c", 50), (0, "a", 51), (1, "b", 52)]:
        expected[row] |= {"label": 2, "path": path, "image": pixels(seed).tolist()}
    assert rows_of(after) == expected
    assert column(ip.update_rows(after, {"image": pixels(9)}), "image") == [pixels(9).tolist()] * 24


@pytest.mark.parametrize(
    "make",
    [
        np.array,
        tuple,
        iter,
        pd.Series,
        pd.Index,
        pd.Categorical,
        lambda v: pd.Series(v, [7, 3], "Int64"),
        pa.array,
    ],
)
def test_values_may_come_in_any_kind_of_sequence(ds, make):
    assert column(ip.update_rows(ds.subset([1, 0]), {"id": make([70, 71])}), "id")[:3] == [71, 70, 2]


def test_new_class_names_go_last_and_earlier_snapshots_keep_theirs(ds):
    after = ip.update_rows(ds.subset(range(4)), {"label": ["fox", "cat", 1, "ant"]})
    assert (after.classes, column(after, "label")[:4]) == ([*CLASSES, "ant", "fox"], [4, 0, 1, 3])
    assert ip.open_dataset(ds.url, snapshot=1).classes == CLASSES
    with pytest.warns(ImgParquetWarning, match="'Cat' becomes a new class of 'label', beside 'cat'"):
        ip.update_rows(after.subset([0]), {"label": "Cat"})


def test_classes_that_are_their_own_numbers_stay_so(tmp_path):
    ds = write(
        [{"label": 0}, {"label": 1}], tmp_path, [ip.UnischemaField("label", int, (), classes=["0", "1"])]
    )
    after = ip.update_rows(ds, {"label": ["4", 2]})
    assert (column(after, "label"), after.classes) == ([4, 2], list("01234"))


def test_lists_of_labels_and_boxes_are_one_value_or_one_for_each_row(tmp_path):
    fields = [
        ip.UnischemaField("labels", np.int64, (None,), classes=CLASSES),
        ip.UnischemaField("boxes", np.float32, (None, 4)),
    ]
    ds = write([{"labels": [0], "boxes": [[0, 0, 1, 1]]}] * 2, tmp_path, fields)
    ds = ip.update_rows(ds, {"labels": ["dog", "fox"], "boxes": [[0, 0, 2, 2], [1, 1, 3, 3]]})
    assert rows_of(ds) == [{"labels": [1, 3], "boxes": [[0, 0, 2, 2], [1, 1, 3, 3]]}] * 2
    ds = ip.update_rows(ds, {"labels": [[], ["owl"]], "boxes": [[], [[5, 5, 6, 6]]]})
    assert rows_of(ds) == [{"labels": [], "boxes": []}, {"labels": [2], "boxes": [[5, 5, 6, 6]]}]
    assert column(ip.update_rows(ds, {"boxes": []}), "boxes") == [[], []]


CODECS = [
    ip.NdarrayCodec(),
    ip.CompressedNdarrayCodec(),
    ip.CompressedImageCodec("png"),
    ip.CompressedImageCodec("jpeg", 50),
    ip.ImageFileCodec(size=8),
]


@pytest.mark.parametrize("compression", [None, "zstd", "lz4"])
@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_every_edit_copies_the_cells_that_it_does_not_change(tmp_path, monkeypatch, codec, compression):
    images = np.random.default_rng(0).integers(0, 256, (7, 8, 8, 3), np.uint8)
    rows = [{"id": number, "image": images[number], "note": ""} for number in range(6)]
    field = ip.UnischemaField("image", np.uint8, (8, 8, 3), codec)
    ds = write(rows, tmp_path, [field], num_files=2, compression=compression)
    before, codecs = cells(tmp_path, "image"), compressions(tmp_path)
    with monkeypatch.context() as patch:
        for method in ("_decode", "_encode"):
            patch.setattr(type(codec), method, None, raising=False)
        ds = ip.delete_rows(having(ds, 1), **SYNC)
        ds = ip.update_rows(having(ds, 4), {"note": "odd"}, **SYNC)
        ds = ip.add_columns(ds, {"score": 1}, **SYNC)
        ds = ip.compact(ip.drop_columns(ds, "note", **SYNC), **SYNC)
    del before[1]
    assert cells(tmp_path, "image") == before
    assert compressions(tmp_path)["image"] == codecs["image"]
    ds = ip.update_rows(having(ds, 2), {"image": images[6]})
    assert cells(tmp_path, "image") | {2: before[2]} == before
    fresh = write([{"image": images[6]}], tmp_path.with_name(f"{tmp_path.name}-fresh"), [field])
    np.testing.assert_array_equal(ds[1]["image"], fresh[0]["image"])


def compressions(folder):
    group = pq.read_metadata(next(folder.glob("*.parquet"))).row_group(0)
    return {group.column(n).path_in_schema: group.column(n).compression for n in range(group.num_columns)}


def test_an_original_is_replaced_by_a_files_bytes(photos, tmp_path):
    ds = write(ip.from_images(photos, size=16, store="original"), tmp_path / "ds")
    Image.new("RGB", (30, 20), "red").save(file := io.BytesIO(), "PNG")
    for values in (file.getvalue(), [file.getvalue()] * 2):
        ds = ip.update_rows(ds.subset([0, 1]), {"image": values})
        assert (ds[:2]["image"] == [255, 0, 0]).all()
    assert [cell for (cell,) in globbed(ds.url, "image")].count(file.getvalue()) == 2
    with pytest.raises(SchemaError, match="cannot be stored"):
        ip.update_rows(ds.subset([0]), {"image": b"not an image"})


@pytest.mark.parametrize("petastorm", [False, True])
def test_changing_a_partition_column_moves_the_row(tmp_path, petastorm):
    ds = write_animals(tmp_path, partition_by="label", petastorm=petastorm)
    ds = ds if petastorm else ip.add_columns(ds, {"score": column(ds, "id")})
    split = {name: set(column(part, "id")) for name, part in ds.split({"a": 0.5, "b": 0.5}).items()}
    expected = {row["id"]: row for row in rows_of(ds)}
    ds = ip.update_rows(having(ds, 0, 3, 6, 9), {"label": ["dog", "cat", "fox", "dog"], "path": "moved"})
    ds = ip.update_rows(ds.where([("label", "==", 2)]), {"label": "cat"})
    for number, row in expected.items():
        row["label"] = {0: 1, 3: 0, 6: 3, 9: 1}.get(number, row["label"] % 2)
        row["path"] = "moved" if number in (0, 3, 6, 9) else row["path"]
    assert {row["id"]: row for row in rows_of(ds)} == expected
    assert cells(tmp_path, "label") == by_id(ds, "label")
    assert sorted(path.name for path in tmp_path.glob("label=*")) == ["label=0", "label=1", "label=3"]
    assert {name: set(column(part, "id")) for name, part in ds.split({"a": 0.5, "b": 0.5}).items()} == split


def test_rows_that_move_are_written_out_before_they_fill_the_memory(tmp_path, monkeypatch):
    ds = write_animals(tmp_path, range(0, 48, 3), partition_by="label", num_files=1)
    monkeypatch.setattr("imgparquet._edit.rewrite._MAX_MOVING_BYTES", 0)
    after = ip.update_rows(ds, {"label": [1, 2] * 8}, **SYNC)
    assert sorted(rows_of(after), key=lambda row: row["id"]) == [
        row | {"label": 1 + number % 2} for number, row in enumerate(rows_of(ds))
    ]
    assert len(data_files(tmp_path)) > 2


@pytest.mark.parametrize(
    "text",
    [
        "path,label\n002.jpg,cat\n017.jpg,fox\n",
        "\ufeffPath ; LABEL\r\n017.jpg;fox\r\n\r\n002.jpg;0\r\n002.jpg;0\r\n",
        "filename\tlabel\nC:\\photos\\002.jpg\tcat\n017\tfox\n",
        '{"path": "002.jpg", "label": 0}\n{"path": "017.jpg", "label": "fox"}\n',
    ],
)
def test_a_table_is_read_as_people_save_it(ds, text):
    after = ip.update_rows(ds, table_file(ds, text), on="path")
    assert by_id(after, "label") == by_id(ds, "label") | {2: 0, 17: 3}
    assert after.classes == [*CLASSES, "fox"]


def test_a_table_may_be_a_dataframe_or_a_dataset_with_its_own_class_numbers(ds, tmp_path):
    ds = ip.update_rows(ds, pd.DataFrame({"id": [5, 1], "label": ["cat", "owl"]}), on="id")
    fixes = [{"id": 9, "label": 0, "image": pixels(70)}, {"id": 0, "label": 1, "image": pixels(71)}]
    other = write(fixes, tmp_path / "fixes", [ip.UnischemaField("label", int, (), classes=["owl", "bee"])])
    ds = ip.update_rows(ds, other, on="id")
    assert [ds.classes[ds[number]["label"]] for number in (0, 1, 5, 9)] == ["bee", "owl", "cat", "owl"]
    np.testing.assert_array_equal(ds[[9, 0, 1]]["image"], pixels([70, 71, 1]))


def test_a_text_file_is_read_as_the_types_of_the_columns(tmp_path):
    row = {"id": 1, "code": "a", "score": np.float32(0), "ok": False, "size": [1, 2], "price": Decimal(1)}
    row |= {"day": datetime.date(2020, 1, 1), "note": "x"}
    ds = write([row, row | {"id": 2, "note": None}], tmp_path / "ds")
    text = 'id,code,score,ok,size,price,day,note\n1,1.50,0.1,yes,"[3, 4]",2.25,2024-02-29,\n'
    assert rows_of(ip.update_rows(ds, table_file(ds, text), on="id"))[0] == {
        "id": 1,
        "code": "1.50",
        "score": plain(np.float32(0.1)),
        "ok": True,
        "size": [3, 4],
        "price": Decimal("2.25"),
        "day": datetime.date(2024, 2, 29),
        "note": None,
    }


def test_pythons_floats_become_the_nearest_float32_and_numpys_must_fit(tmp_path):
    ds = write([{"score": np.float32(0), "box": np.zeros(2, np.float32)}] * 2, tmp_path)
    ds = ip.update_rows(ds, {"score": [0.1, 2], "box": (0.2, 1)})
    assert rows_of(ds)[0] == {"score": plain(np.float32(0.1)), "box": plain(np.float32([0.2, 1]))}
    for value in (np.float64(0.1), np.array([0.1, 0.2]), 1e39, 2**24 + 1):
        with pytest.raises(SchemaError, match="A cast would change it"):
            ip.update_rows(ds, {"score": value})


def test_a_key_that_is_a_whole_path_fits_no_other(tmp_path):
    ds = write(
        [{"path": path, "n": 0} for path in ("a/1.jpg", "b/a/1.jpg", "1.jpg", "c/2.jpg")], tmp_path / "ds"
    )
    after = ip.update_rows(ds, table_file(ds, "path,n\na/1.jpg,1\nb/a/1.jpg,2\n2.jpg,3\n"), on="path")
    assert column(after, "n") == [1, 2, 0, 3]


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"label": [0, 1]}, OptionError, "'label' has 2 values, but the view has 3 rows"),
        ({"image": pixels([1, 2])}, OptionError, "2 values, but the view has 3 rows"),
        ({"label": [0, 3, 0]}, SchemaError, "row 1 has the label 3, but there are only 3 classes"),
        ({"label": np.array([0, 0, 9])}, SchemaError, "row 2 has the label 9"),
        ({"label": ""}, SchemaError, "blank label"),
        ({"id": [1, 2, 2.5]}, SchemaError, "row 2 has 2.5"),
        ({"id": "seven"}, SchemaError, "'id' expects int64"),
        ({"id": 2**70}, SchemaError, "'id'"),
        ({"id": [1, None, 2]}, SchemaError, "row 1 has no value for 'id'"),
        ({"path": 5}, SchemaError, "'path' expects str"),
        ({"image": np.zeros((4, 4), np.uint8)}, SchemaError, r"expects uint8 \(8, 8\)"),
        ({"image": np.full((8, 8), 300)}, SchemaError, "A cast would change it"),
        ({"lable": 1}, ColumnError, "no column 'lable'.*add_columns"),
        ({"id": {0: 1}}, OptionError, "cannot be stored"),
        ({}, OptionError, "takes a dict"),
        ("table.csv", OptionError, 'on="path"'),
    ],
)
def test_a_value_that_does_not_fit_changes_nothing(ds, values, error, message):
    before = contents(ds.url)
    with pytest.raises(error, match=message):
        ip.update_rows(ds.subset([0, 10, 20]), values)
    assert contents(ds.url) == before


@pytest.mark.parametrize(
    ("text", "on", "error", "message"),
    [
        (
            "path,id\n001.jpg,1\n77.jpg,2\n78.jpg,3",
            "path",
            SourceError,
            "line 3: no row .* '77.jpg', nor 1 more",
        ),
        ("label,id\n1,5", "label", SourceError, "line 2: the key '1' fits 8 rows"),
        ("path,id\n001.jpg,1\n001.jpg,2", "path", SourceError, "lines 2 and 3: .* rows that differ"),
        ("path,id\n001.jpg,1\n,2", "path", SourceError, "line 3: the key is blank"),
        ("path,id\n001.jpg,1\n002.jpg,x", "path", SchemaError, "line 3: 'id' holds int64, and 'x'"),
        ("path,id\n001.jpg,1\n002.jpg,1.5", "path", SchemaError, "line 3 has 1.5"),
        ("path,label\n001.jpg,cat\n002.jpg,", "path", SchemaError, "line 3 has no value for 'label'"),
        ("path,colour\n001.jpg,red", "path", ColumnError, "'colour' .* is none of the dataset's"),
        ("path\n001.jpg", "path", ColumnError, "only keys"),
        ("path,id\n001.jpg,1", "name", ColumnError, "no column 'name'"),
        ("path,id\n001.jpg,1", "image", OptionError, "column of scalars"),
    ],
)
def test_a_table_that_does_not_fit_changes_nothing(ds, text, on, error, message):
    before = contents(ds.url)
    with pytest.raises(error, match=message):
        ip.update_rows(ds, table_file(ds, text), on=on)
    assert contents(ds.url) == before


def test_a_table_names_rows_of_the_view_alone(ds):
    with pytest.raises(SourceError, match="no row of this view"):
        ip.update_rows(having(ds, 1), pd.DataFrame({"id": [2], "label": [0]}), on="id")


def test_a_row_that_a_view_repeats_cannot_get_two_values(ds):
    with pytest.raises(OptionError, match="Rows 0 and 2 of the view are one row"):
        ip.update_rows(ds.subset([5, 1, 5]), {"id": [50, 10, 51]})
    assert column(ip.update_rows(ds.subset([5, 1, 5]), {"id": [50, 10, 50]}), "id")[:6] == [
        0,
        10,
        2,
        3,
        4,
        50,
    ]


def test_an_edit_through_a_stale_view_never_undoes_a_newer_one(ds):
    ip.update_rows(having(ds, 1), {"label": "owl"})
    before = contents(ds.url)
    for edit in (lambda view: ip.update_rows(view, {"path": "x"}), ip.delete_rows, ip.compact):
        with pytest.raises(ConflictError, match="same files"):
            edit(having(ds, 2))
    assert contents(ds.url) == before
    after = ip.delete_rows(having(ds, 23))
    assert (len(after), after[1]["label"]) == (23, 2)


def test_a_job_that_is_reading_carries_on_through_edits(ds):
    with ds.reader(window_mb=0.001, threads=0) as reader:
        seen = [next(reader)]
        edited = ip.update_rows(ip.delete_rows(having(ds, 3, 12, 20)), {"image": pixels(0)})
        ip.compact(ip.add_columns(edited, {"score": 1}))
        seen += reader
    assert [row["image"].tolist() for row in seen] == [animal(n)["image"].tolist() for n in range(24)]


@pytest.mark.parametrize("large_bytes", [0, 2**20])
def test_damage_is_never_copied_into_a_sound_file(tmp_path, monkeypatch, large_bytes):
    monkeypatch.setattr("imgparquet._edit.cells._LARGE_FILE_BYTES", large_bytes)
    ds = write_animals(tmp_path, num_files=1)
    [path] = tmp_path.glob("*.parquet")
    path.write_bytes(path.read_bytes().replace(pixels(5).tobytes(), bytes(64)))
    before = contents(tmp_path)
    with pytest.raises(DamagedDatasetError, match=path.name):
        ip.update_rows(having(ds, 20), {"label": 0})
    assert contents(tmp_path) == before


EDITS = {
    "delete_rows": ip.delete_rows,
    "update_rows": lambda ds: ip.update_rows(ds, {"id": 1}),
    "add_columns": lambda ds: ip.add_columns(ds, {"new": 1}),
    "drop_columns": lambda ds: ip.drop_columns(ds, "id"),
    "compact": ip.compact,
}


@pytest.mark.parametrize("edit", EDITS)
def test_what_is_not_ours_to_edit_is_refused_with_advice(ds, tmp_path, edit):
    pq.write_table(pa.table({"id": [1], "n": [2]}), tmp_path / "other.parquet")
    store = ip.FeatureStore(tmp_path / "store")
    store.create_feature_group("animals", [animal(1)], **SYNC)
    stored = store.get_feature_group("animals")
    before = contents(tmp_path)
    for refused, advice in [
        (ip.open_dataset(tmp_path / "other.parquet"), "from_dataset"),
        (stored, "version"),
        (ip.open_dataset(stored.url), "version"),
        (ip.concat([ds, ds]), "concat"),
        (ds.url, "open_dataset"),
        (ds[:2], "subset"),
    ]:
        with pytest.raises(ip.ImgParquetError, match=advice):
            EDITS[edit](refused)
    assert contents(tmp_path) == before
