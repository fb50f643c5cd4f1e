"""Adding and dropping columns, appending to a dataset that has added ones, and compacting."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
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
    rows_of,
    write_animals,
)
from support.faults import is_commit, kill
from support.numbered_datasets import pixels
from support.shortcuts import write

import imgparquet as ip
from imgparquet.errors import ColumnError, ImgParquetWarning, OptionError, SchemaError, UserFunctionError


@pytest.fixture
def ds(tmp_path):
    return write_animals(tmp_path / "ds")


def schemas(folder):
    return {str(pq.read_schema(path)) for path in Path(folder).rglob("*.parquet")}


def embed(batch):
    return {"embedding": batch["image"][:, 0, :3].astype(np.float32), "total": batch["image"].sum((1, 2))}


def embedded(ds):
    return [
        row | {"embedding": row["image"][0][:3], "total": int(np.sum(row["image"]))} for row in rows_of(ds)
    ]


def test_adding_and_updating_a_column_leaves_the_data_files_alone(ds):
    before = data_files(ds.url)
    vectors = np.arange(48, dtype=np.float32).reshape(24, 2)
    ds = ip.add_columns(ds, {"vector": vectors, "source": "web"})
    ds = ip.update_rows(having(ds, 1, 9), {"source": [None, "own"]})
    assert column(ds, "vector") == vectors.tolist()
    assert by_id(ds, "source") == dict.fromkeys(range(24), "web") | {1: None, 9: "own"}
    assert column(ds.where([("source", "==", "own")]), "id") == [9]
    assert (ds.schema.vector.numpy_dtype, ds.schema.vector.shape) == (np.float32, (2,))
    assert data_files(ds.url) == before


def test_an_edited_dataset_keeps_direct_access_to_its_own_and_its_added_arrays(tmp_path, monkeypatch):
    ds = write(ip.from_arrays(id=np.arange(40), image=pixels(range(40), 64)), tmp_path, num_files=1)
    ds = ip.add_columns(ds, {"mask": pixels(range(1, 41), 64)})
    ds = ip.update_rows(having(ip.delete_rows(having(ds, 3)), 5), {"id": 50})
    with_null = ip.update_rows(having(ds, 9), {"mask": None})
    assert column(with_null.subset([7, 8, 9]), "mask") == [
        pixels(9, 64).tolist(),
        None,
        pixels(11, 64).tolist(),
    ]
    monkeypatch.delattr("imgparquet._read.io.layout.Layout.read")  # the way through Parquet
    batch = ip.open_dataset(tmp_path, snapshot=ds.snapshot).select(["image", "mask"])[[20, 2]]
    np.testing.assert_array_equal([batch["image"], batch["mask"]], pixels([[21, 2], [22, 3]], 64))


def test_rows_that_get_no_value_get_null(ds, tmp_path):
    (tmp_path / "notes.csv").write_text("file,note,stars\n003.jpg,007,2\n020.jpg,,5\n")
    ds = ip.add_columns(ds, tmp_path / "notes.csv", on="path")
    ds = ip.add_columns(ds.subset([5, 2]), {"rank": [1, 2]})
    ds = ip.add_columns(having(ds, 7), embed, **SYNC)
    for name, values in {"note": {3: "007"}, "stars": {3: 2, 20: 5}, "rank": {5: 1, 2: 2}}.items():
        assert by_id(ds, name) == dict.fromkeys(range(24)) | values
    assert by_id(ds, "embedding") == dict.fromkeys(range(24)) | {7: pixels(7)[0, :3].tolist()}
    assert by_id(ip.update_rows(having(ds, 12), {"rank": 9}), "rank")[12] == 9


def test_another_datasets_columns_keep_their_fields(ds, tmp_path):
    fields = [
        ip.UnischemaField("mask", np.uint8, (8, 8), ip.CompressedImageCodec("png")),
        ip.UnischemaField("kind", np.int8, (), classes=["wild", "tame"]),
    ]
    other = write(
        [{"id": n, "mask": pixels(n + 1), "kind": n % 2} for n in (9, 2)], tmp_path / "other", fields
    )
    ds = ip.add_columns(ds, other, on="id")
    assert (ds.schema.mask.codec, ds.schema.kind.classes) == (fields[0].codec, fields[1].classes)
    assert (by_id(ds, "mask")[9], by_id(ds, "kind")[9], ds[0]["mask"]) == (pixels(10).tolist(), 1, None)


@pytest.mark.parametrize("scheduler", ["sync", "threads", pytest.param("processes", marks=pytest.mark.slow)])
def test_a_function_makes_columns_from_batches(ds, scheduler):
    def checked(batch):
        assert list(batch) == ["image"] and len(batch["image"]) <= 3
        return {"embedding": batch["image"][:, 0, :3].astype(np.float32), "total": batch["image"].sum((1, 2))}

    after = ip.add_columns(ds.select("image"), checked, batch_size=3, scheduler=scheduler)
    assert rows_of(after) == embedded(ds)


@pytest.mark.parametrize("petastorm", [False, True])
def test_a_functions_results_are_widened_to_hold_them_all(tmp_path, petastorm):
    ds, reused = write_animals(tmp_path, petastorm=petastorm), np.zeros(1, int)

    def uneven(batch):
        reused[:] = number = int(batch["id"][0])
        score = None if number < 5 else number if number < 14 else number + 0.5
        return {"score": [score], "tags": [np.arange(number // 10)], "same": reused}

    ds = ip.add_columns(ds, uneven, batch_size=1, **SYNC)
    assert column(ds, "score") == [None] * 5 + [*range(5, 14)] + [n + 0.5 for n in range(14, 24)]
    assert column(ds, "tags") == [list(range(number // 10)) for number in range(24)]
    assert column(ds, "same") == column(ds, "id")
    assert ip.verify(ds)["ok"]


class Model:
    """Fails at one row while a file exists, as a job does when it runs out of time, and logs its calls."""

    def __init__(self, folder, scale=1):
        self.fuse, self.log, self.scale = str(folder / "fuse"), str(folder / "log"), scale

    def __call__(self, batch):
        if 20 in batch["id"] and os.path.exists(self.fuse):
            raise RuntimeError("out of time")
        with open(self.log, "a") as log:
            print(*batch["id"], file=log)
        return {"double": batch["id"] * 2 * self.scale}

    def seen(self):
        return sorted(map(int, Path(self.log).read_text().split()))


def test_the_same_call_continues_after_a_failure(ds, tmp_path):
    (tmp_path / "fuse").touch()
    with pytest.raises(
        UserFunctionError, match="RuntimeError on the batch that starts with row 16"
    ) as caught:
        ip.add_columns(ds, Model(tmp_path), **SYNC)
    assert "make the same call again" in caught.value.__notes__[-1]
    assert ip.open_dataset(ds.url).schema == ds.schema
    (tmp_path / "fuse").unlink()
    ip.tag(ds, "meanwhile")
    after = ip.add_columns(ip.open_dataset(ds.url), Model(tmp_path), **SYNC)
    assert (column(after, "double"), Model(tmp_path).seen()) == (list(range(0, 48, 2)), list(range(24)))
    assert not [name for name in contents(ds.url) if "build-" in name]


@pytest.mark.parametrize("petastorm", [False, True])
def test_a_crash_in_the_commit_costs_no_call_of_the_function(tmp_path, petastorm):
    ds = write_animals(tmp_path / "ds", petastorm=petastorm)
    kill(lambda: ip.add_columns(ds, Model(tmp_path), **SYNC), is_commit)
    after = ip.add_columns(ds, Model(tmp_path), **SYNC)
    assert (column(after, "double"), Model(tmp_path).seen()) == (list(range(0, 48, 2)), list(range(24)))


def test_another_function_or_other_rows_start_afresh(ds, tmp_path):
    for change in ("function", "rows"):
        (tmp_path / "fuse").touch()
        with pytest.raises(UserFunctionError):
            ip.add_columns(ds, Model(tmp_path), **SYNC)
        (tmp_path / "fuse").unlink()
        if change == "function":
            with pytest.warns(ImgParquetWarning, match="is not continued"):
                ds = ip.add_columns(ds, Model(tmp_path, scale=5), **SYNC)
            assert column(ds, "double") == list(range(0, 240, 10))
        else:
            ds = ip.add_columns(ip.update_rows(having(ds, 0), {"id": 50}), Model(tmp_path), **SYNC)
            assert column(ds, "double")[:2] == [100, 2]
        ds = ip.drop_columns(ds, "double")


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"label": 1}, SchemaError, "already a column 'label'.*update_rows"),
        ({"LABEL": 1}, SchemaError, "already a column 'label'"),
        ({7: 1}, SchemaError, "must be non-empty text"),
        ({"new": np.zeros((23, 4))}, OptionError, "23 values, but the view has 24 rows"),
        ({"new": [1] * 23 + ["a"]}, SchemaError, "in row 23"),
        ({"new": None}, SchemaError, "type cannot be told"),
        ({"new": object()}, SchemaError, "cannot be stored"),
        (pd.DataFrame({"new": range(24)}), OptionError, "together with on="),
        (lambda batch: batch["id"], UserFunctionError, "gave ndarray .* must return a dict"),
        (lambda batch: {"new": [1]}, UserFunctionError, "1 value of 'new' .* which has 8 rows"),
        (lambda batch: {"new": 1}, UserFunctionError, "a single value"),
        (lambda batch: batch, SchemaError, "already a column 'id'"),
        (lambda batch: {"new": [None] * 8}, SchemaError, "type cannot be told"),
        (lambda batch: {f"c{batch['id'][0]}": batch["id"]}, SchemaError, "lacks 'c0'"),
    ],
)
def test_columns_that_cannot_be_added_change_nothing(ds, values, error, message):
    before = contents(ds.url)
    with pytest.raises(error, match=message):
        ip.add_columns(ds, values, **SYNC)
    assert contents(ds.url) == before


def test_a_column_too_large_for_a_row_group_is_refused(ds, monkeypatch):
    monkeypatch.setattr("imgparquet._edit.cells.MAX_CHUNK_BYTES", 2**20)
    with pytest.raises(SchemaError, match="more than 1 MiB, which is the limit"):
        ip.add_columns(ds, {"big": bytes(2**19)}, **SYNC)


def test_only_dropping_a_column_of_the_data_files_rewrites_them(ds):
    ds, before = ip.add_columns(ds, {"a": 1, "b": 2}), data_files(ds.url)
    ds = ip.drop_columns(ds, "a")
    assert (list(ds[0]), data_files(ds.url)) == (["id", "path", "image", "label", "b"], before)
    ds = ip.drop_columns(ds, ["path", "image"])
    assert rows_of(ds) == [{"id": n, "label": n % 3, "b": 2} for n in range(24)]
    assert globbed(ds.url, "*") == [(n, n % 3) for n in range(24)]
    ds = ip.add_columns(having(ds, 0), {"a": "again", "path": 0.5})
    assert (column(ds, "a")[:2], column(ds, "path")[:2]) == (["again", None], [0.5, None])


def test_dropping_a_partition_column_drops_its_folders(tmp_path):
    ds = write_animals(tmp_path, partition_by="label")
    after = ip.drop_columns(ds, "label")
    assert rows_of(after) == rows_of(ds.select(["id", "path", "image"]))
    assert not list(tmp_path.glob("label=*"))
    assert len(write([{"id": 50, "path": "", "image": pixels(0)}], tmp_path, mode="append")) == 25


def test_columns_that_cannot_be_dropped_change_nothing(ds):
    ds = ip.add_columns(ds, {"a": 1})
    before = contents(ds.url)
    for view, names, error, message in [
        (ds, ["id", "nope"], ColumnError, "no column 'nope'"),
        (ds, [], OptionError, "a column's name"),
        (ds, ["id", "path", "image", "label"], SchemaError, "Compact the dataset first"),
        (having(ds, 1), "a", OptionError, "needs the whole dataset"),
    ]:
        with pytest.raises(error, match=message):
            ip.drop_columns(view, names)
    assert contents(ds.url) == before


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("partition_by", [None, "label"])
def test_an_append_may_give_added_columns_or_leave_them_out(tmp_path, folded, partition_by):
    ds = ip.add_columns(
        write_animals(tmp_path, range(3), partition_by=partition_by), {"a": 1, "b": [[2.0]] * 3}
    )
    if folded:
        ip.compact(ds)
    write_animals(tmp_path, [3, 4], mode="append")
    rows = [animal(5) | {"a": 7}, animal(6), animal(7) | {"a": None, "b": [8]}]
    ds = write(rows, tmp_path, mode="append", num_files=1)
    assert by_id(ds, "a") == {0: 1, 1: 1, 2: 1, 3: None, 4: None, 5: 7, 6: None, 7: None}
    assert by_id(ds, "b") == {0: [2], 1: [2], 2: [2], 3: None, 4: None, 5: None, 6: None, 7: [8]}
    assert len(schemas(tmp_path)) == 1
    assert ip.verify(ds)["ok"]
    with pytest.raises(SchemaError, match="'a' expects int64"):
        write([animal(8) | {"a": "text"}], tmp_path, mode="append")


def test_compact_merges_files_and_folds_columns_in(tmp_path):
    ds = write_animals(tmp_path, partition_by="label")
    write_animals(tmp_path, range(24, 30), mode="append")
    ds = ip.add_columns(ip.open_dataset(tmp_path).subset(range(9)), {"score": range(9)})
    ds = ip.update_rows(having(ip.delete_rows(having(ds, 4)), 0), {"label": "owl"})
    after = ip.compact(ds)
    for label in range(len(CLASSES)):
        assert rows_of(after.where([("label", "==", label)])) == rows_of(ds.where([("label", "==", label)]))
    assert (len(data_files(tmp_path)), len(schemas(tmp_path))) == (3, 1)
    assert dict(globbed(tmp_path, "id", "score")) == by_id(ds, "score")
    assert not any(map(len, ip.diff(ds, after).values()))
    assert ip.compact(after).snapshot == after.snapshot


def test_compact_leaves_full_files_alone_and_keeps_the_size_of_row_groups(ds, monkeypatch):
    write_animals(ds.url, range(24, 26), mode="append", num_files=2)
    sizes = {path.name: path.stat().st_size for path in Path(ds.url).glob("*.parquet")}
    monkeypatch.setattr("imgparquet._edit.compact._MERGED_FILE_BYTES", max(sizes.values()) * 2 - 200)
    after = ip.compact(ip.open_dataset(ds.url))
    assert column(after, "id") == list(range(26))
    assert len(data_files(ds.url) & sizes.keys()) == 2
    groups = [pq.read_metadata(path).num_row_groups for path in Path(ds.url).glob("*.parquet")]
    assert min(groups) >= 2


def test_a_readers_state_survives_an_added_column_but_not_a_compaction(ds):
    with ds.reader(shuffle=True) as reader:
        next(reader)
        state, unread = reader.state_dict(), [row["id"] for row in reader]
    ds = ip.add_columns(ds, {"score": 1})
    assert [row["id"] for row in ds.reader(shuffle=True, state=state)] == unread
    with pytest.raises(OptionError):
        ip.compact(ds).reader(shuffle=True, state=state)


def test_with_petastorm_columns_are_folded_in_at_once(tmp_path):
    ds = write_animals(tmp_path, petastorm=True)
    with pytest.raises(SchemaError, match="Petastorm could not read field 'my score'"):
        ip.add_columns(ds, {"my score": 1})
    ds = ip.add_columns(having(ds, 1), {"score": 5})
    write_animals(tmp_path, [24], mode="append")
    assert dict(globbed(tmp_path, "id", "score")) == dict.fromkeys(range(25)) | {1: 5}
    assert len(schemas(tmp_path)) == 1


def test_an_append_cannot_bring_petastorm_to_side_files(ds):
    ip.add_columns(ds, {"score": 1})
    with pytest.raises(SchemaError, match="compact first"):
        write_animals(ds.url, [24], mode="append", petastorm=True)


def test_petastorm_itself_reads_an_edited_dataset(tmp_path, petastorm_python):
    ds = ip.add_columns(write_animals(tmp_path, petastorm=True, partition_by="label"), embed, **SYNC)
    ds = ip.update_rows(having(ip.delete_rows(having(ds, 1, 2)), 3), {"label": "fox"})
    ds = ip.compact(ip.drop_columns(ds, ["path", "total"]))
    script = """if True:
        import sys, petastorm
        with petastorm.make_reader("file://" + sys.argv[1], reader_pool_type="dummy") as reader:
            print(sorted((int(row.id), int(row.label), row.embedding.tolist(), len(row)) for row in reader))
    """
    printed = subprocess.check_output([petastorm_python, "-c", script, ds.url], text=True)
    assert next(line for line in printed.splitlines() if line.startswith("[")) == str(
        sorted((r["id"], r["label"], r["embedding"], 4) for r in rows_of(ds))
    )


@pytest.mark.slow
def test_every_edit_runs_on_a_cluster_and_any_storage(place, dask_cluster):
    running = {"scheduler": dask_cluster}
    options = {"partition_by": "label", "num_files": 1, "storage_options": place.storage_options}
    ds = write_animals(place.url, [0, 1, 3, 4, 7], **options)
    ds = ip.add_columns(ds, lambda batch: {"double": batch["id"] * 2}, **running)
    ds = ip.add_columns(ds, {"note": "a"}, **running)
    ds = ip.delete_rows(having(ds, 0, 4), **running)
    ds = ip.update_rows(having(ds, 1), {"label": "cat", "double": -1}, **running)
    ds = ip.compact(ip.drop_columns(ds, ["image", "path"], **running), **running)
    assert sorted(rows_of(ds), key=lambda row: row["id"]) == [
        {"id": n, "label": 0 if n == 1 else n % 3, "double": -1 if n == 1 else n * 2, "note": "a"}
        for n in (1, 3, 7)
    ]
    assert ip.verify(ds)["ok"]
