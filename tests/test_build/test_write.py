import io
import json
import os
import subprocess
import sys
import threading

import dask.bag
import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageSequence
from support.shortcuts import write

import imgparquet as ip
from imgparquet import errors


def numbered(count, start=0):
    ids = np.arange(start, start + count)
    return ip.from_arrays(id=ids, image=np.broadcast_to(ids[:, None, None], (count, 4, 4)).astype(np.uint8))


def ids(ds):
    return ds[:]["id"].tolist()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("scheduler", ["sync", "threads", "processes"])
@pytest.mark.parametrize("kind", ["source", "bag", "list", "generator"])
def test_every_kind_of_source_gives_the_same_rows(tmp_path, kind, scheduler):
    rows = [{"id": n, "image": np.full((4, 4), n, np.uint8)} for n in range(30)]
    source = {
        "source": numbered(30),
        "bag": dask.bag.from_sequence(rows, npartitions=4),
        "list": rows,
        "generator": iter(rows),
    }[kind]
    ds = write(source, tmp_path, scheduler=scheduler, num_files=3)
    assert ids(ds) == list(range(30))
    assert ds[:]["image"][:, 0, 0].tolist() == list(range(30))
    assert len(list(tmp_path.glob("*.parquet"))) == 3


def test_map_flat_map_filter_and_select_compose(tmp_path):
    source = (
        numbered(6)
        .filter(lambda row: row["id"] % 2)
        .flat_map(lambda row: [row, {**row, "id": -row["id"]}])
        .map(lambda row: {**row, "twice": row["id"] * 2})
        .select(["twice"])
    )
    expected = [{"twice": value} for value in (2, -2, 6, -6, 10, -10)]
    assert list(write(source, tmp_path)) == expected == source.to_bag().compute(scheduler="sync")


def test_a_reused_array_is_stored_as_it_was_when_yielded(tmp_path):
    def counting(_row=None):
        buffer = np.zeros(1, int)
        for _ in range(3):
            buffer += 1
            yield {"x": buffer}

    for name, source in (("generator", counting()), ("flat_map", numbered(1).flat_map(counting))):
        assert write(source, tmp_path / name)[:]["x"].tolist() == [[1], [2], [3]]


@pytest.mark.parametrize("num_files", [1, 2, 4])
def test_inference_covers_every_row(tmp_path, num_files):
    rows = [
        {"n": 1, "late": None, "boxes": [], "image": np.ones((2, 3), np.uint8)},
        {"n": 2, "late": None, "boxes": [], "image": np.ones((2, 3), np.uint8)},
        {"n": 3, "late": "x", "boxes": [[1, 2]], "image": np.ones((5, 3), np.uint8)},
        {"n": 4.5, "late": "y", "boxes": [[3, 4]], "image": np.full((2, 3), -1, np.int8)},
    ]
    ds = write(rows, tmp_path, num_files=num_files)
    assert list(ds.schema.fields.values()) == [
        ip.UnischemaField("n", np.float64, ()),
        ip.UnischemaField("late", np.str_, (), nullable=True),
        ip.UnischemaField("boxes", np.int64, (None, 2)),
        ip.UnischemaField("image", np.int16, (None, 3)),
    ]
    for row, given in zip(ds, rows, strict=True):
        assert (row["n"], row["late"], row["boxes"].tolist()) == (given["n"], given["late"], given["boxes"])
        np.testing.assert_array_equal(row["image"], given["image"])
    for file in tmp_path.glob("*.parquet"):
        assert ip.Unischema.from_json(pq.read_metadata(file).metadata[b"imgparquet.unischema"]) == ds.schema


def test_a_schema_that_widens_late_in_a_slice_still_makes_one_file(tmp_path):
    values = [*range(10_000), 0.5]
    assert write(({"id": value} for value in values), tmp_path)[:]["id"].tolist() == values
    assert len(list(tmp_path.glob("*.parquet"))) == 1


@pytest.mark.parametrize("num_files", [1, 2])
@pytest.mark.parametrize(
    "rows",
    [
        [{"x": 1}, {"x": "one"}],
        [{"x": 1}, {"x": [1]}],
        [{"x": 1}, {"x": []}],
        [{"x": 1}, {"y": 1}],
        [{"x": 0.5}, {"x": 2**53 + 1}],
        [{"x": 1}, {"x": {"nested": 1}}],
    ],
)
def test_rows_that_cannot_share_a_schema_fail_the_build(tmp_path, rows, num_files):
    with pytest.raises(errors.SchemaError, match=r"(?=.*'x')(?=.*row 1)"):
        write(rows, tmp_path / "out", num_files=num_files)
    assert not (tmp_path / "out").exists()


def test_some_fields_are_declared_and_the_rest_inferred(tmp_path):
    ds = write(numbered(3), tmp_path, [ip.UnischemaField("id", np.int8, ())])
    assert (ds.schema.id.numpy_dtype, ds.schema.image.shape) == (np.int8, (4, 4))


def test_a_misfit_names_the_file_the_field_and_both_shapes(photos, tmp_path):
    with pytest.raises(
        errors.SchemaError, match=r"'image' expects uint8 \(60, 40, 3\).*cat-001.jpg.*\(59, 41, 3\)"
    ):
        write(
            ip.from_images(photos, shuffle=False),
            tmp_path / "out",
            [ip.UnischemaField("image", "u1", (60, 40, 3))],
        )


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_duckdb_and_pandas_read_the_folder(photos, tmp_path, compression):
    source = ip.from_images(photos, labels="folder", size=8)
    ds = write(source, tmp_path / "out", partition_by="label", compression=compression)
    expected = {row["path"]: (row["label"], row["image"].tobytes()) for row in ds}
    by_duckdb = duckdb.sql(f"select path, label, image from '{tmp_path}/out/**/*.parquet'").fetchall()
    by_pandas = pd.read_parquet(tmp_path / "out")[["path", "label", "image"]].itertuples(index=False)
    for rows in (by_duckdb, by_pandas):
        assert {path: (label, cell[128:]) for path, label, cell in rows} == expected
    assert len(expected) == 40


def test_partition_values_stay_text_and_files_do_not_multiply(tmp_path):
    keys = ["a b", "é/..", "50%#=[x]", "", "007", None, "__HIVE_DEFAULT_PARTITION__"]
    source = numbered(700).map(lambda row: {**row, "key": keys[row["id"] % 7]})
    ds = write(source, tmp_path / "out", partition_by="key", num_files=10)
    assert {row["id"]: row["key"] for row in ds} == {n: keys[n % 7] for n in range(700)}
    assert len(list(tmp_path.glob("out/key=*/*.parquet"))) == len(list(tmp_path.rglob("*.parquet"))) == 7


def test_row_groups_are_sized_in_bytes(tmp_path):
    write(ip.from_arrays(image=np.zeros((4000, 28, 28), np.uint8)), tmp_path, row_group_mb=1, num_files=1)
    footer = pq.read_metadata(next(tmp_path.glob("*.parquet")))
    sizes = [footer.row_group(n).total_byte_size / 2**20 for n in range(footer.num_row_groups)]
    assert len(sizes) == 4
    assert all(0.99 < size < 1.01 for size in sizes[:-1])


def test_empty_slices_write_nothing(tmp_path):
    ds = write(numbered(100).filter(lambda row: row["id"] < 15), tmp_path, num_files=10)
    assert (len(ds), len(list(tmp_path.glob("*.parquet")))) == (15, 2)


def test_an_append_keeps_earlier_snapshots_and_an_overwrite_deletes_only_their_files(place):
    url, options = place.join("ds"), {"storage_options": place.storage_options}
    write(numbered(3), url, mode="append", partition_by="id", **options)
    assert ids(write(numbered(2, 3), url, mode="append", **options)) == [0, 1, 2, 3, 4]
    assert ids(ip.open_dataset(url, snapshot=1, **options)) == [0, 1, 2]

    place.fs.pipe_file(f"{place.path}/ds/notes.txt", b"mine")
    assert list(write([{"other": 1}], url, mode="overwrite", **options)) == [{"other": 1}]
    place.fs.invalidate_cache()
    left = [name for name in place.fs.find(f"{place.path}/ds") if "_imgparquet" not in name]
    assert sorted(name.rpartition(".")[2] for name in left) == ["parquet", "txt"]


def test_an_append_keeps_class_numbers_and_puts_new_classes_last(photos, tmp_path):
    write(ip.from_images(photos, labels="folder", size=4), tmp_path / "out")
    (photos / "cat").rename(photos / "ant")
    ds = write(ip.from_images(photos, labels="folder", size=4), tmp_path / "out", mode="append")
    assert ds.classes == ["cat", "dog", "ant"]
    assert all(ds.classes[row["label"]] == row["path"].split("/")[0] for row in ds)


def test_class_names_are_dropped_when_a_function_changes_labels(photos, tmp_path):
    source = ip.from_images(photos, labels="folder", size=4)
    assert write(source.map(lambda row: {**row, "x": 1}), tmp_path / "kept").classes == ["cat", "dog"]
    with pytest.warns(errors.ImgParquetWarning, match="class names"):
        assert (
            write(source.map(lambda row: {**row, "label": 1 - row["label"]}), tmp_path / "swapped").classes
            is None
        )


def test_a_function_that_changes_original_images_has_its_pixels_stored(photos, tmp_path):
    def blank_the_cats(row):
        row["image"] *= "dog" in row["path"]
        return row

    ds = write(ip.from_images(photos, size=8, store="original").map(blank_the_cats), tmp_path / "out")
    assert all(row["image"].any() == ("dog" in row["path"]) for row in ds)
    table = pq.read_table(tmp_path / "out").to_pylist()
    assert all(
        (row["image"] == (photos / row["path"]).read_bytes()) == ("dog" in row["path"]) for row in table
    )


def fails_on_seven(row):
    return {**row, "id": 1 // (int(row["id"]) - 7)}


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (numbered(3), {"mode": "create"}, FileExistsError, "already holds"),
        ([], {}, errors.SourceError, "no rows"),
        (
            numbered(3).filter(lambda row: False),
            {"mode": "overwrite"},
            errors.SourceError,
            "3 inputs were filtered",
        ),
        ([{"id": 1}], {}, errors.SchemaError, "lacks 'image'"),
        ([(1, 2)], {}, errors.SourceError, "row 0 is tuple"),
        ("photos/", {}, errors.SourceError, "from_images"),
        (
            numbered(9).map(fails_on_seven),
            {"num_files": 9},
            errors.UserFunctionError,
            "ZeroDivisionError on row 7",
        ),
        (numbered(9).map(fails_on_seven), {"scheduler": "processes"}, errors.UserFunctionError, "on row 7"),
        (numbered(9).to_bag().map(fails_on_seven), {}, errors.UserFunctionError, "ZeroDivisionError"),
        (numbered(3).map(print), {}, errors.UserFunctionError, "must return a dict"),
        (numbered(3).select("idd"), {}, KeyError, "'idd'"),
        (numbered(3), {"partition_by": "id"}, errors.SchemaError, "inherits"),
        (numbered(3), {"partition_by": "image", "mode": "overwrite"}, errors.SchemaError, "Cannot partition"),
        (numbered(3), {"mode": "replace"}, errors.OptionError, "mode"),
        (numbered(3), {"max_rejected": 1.5}, errors.OptionError, "max_rejected"),
        (numbered(3), {"scheduler": "spark"}, errors.OptionError, "scheduler"),
    ],
)
def test_bad_input_gets_a_clear_error_and_changes_nothing(tmp_path, source, options, error, message):
    write(numbered(3), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(error, match=message) as caught:
        write(source, tmp_path, **{"mode": "append", **options})
    assert isinstance(caught.value, ip.ImgParquetError)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
def test_a_folder_of_other_files_is_refused(tmp_path, mode):
    (tmp_path / "thesis.txt").write_text("years of work")
    for url in (tmp_path, tmp_path / "thesis.txt"):
        with pytest.raises(errors.AlreadyExistsError, match=r"thesis\.txt"):
            write(numbered(3), url, mode=mode)
    assert os.listdir(tmp_path) == ["thesis.txt"]


def test_max_rejected_is_a_count_or_a_fraction(photos, tmp_path):
    for number in range(10):
        (photos / f"cat/broken-{number}.jpg").write_bytes(b"not a picture")
    source = ip.from_images(photos, size=4)
    for limit in (0, 9, 0.19):
        with pytest.raises(errors.TooManyRejectedError, match=r"10 of 50.*\n.*cat/broken-0\.jpg"):
            write(source, tmp_path / "out", max_rejected=limit)
    for limit in (10, 0.2):
        with pytest.warns(errors.ImgParquetWarning, match="Rejected 10 inputs"):
            assert len(write(source, tmp_path / "out", max_rejected=limit, mode="overwrite").rejected()) == 10


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda text: text[:50], errors.DamagedDatasetError, "snapshot-000001.json"),
        (lambda text: text.replace('"path": "', '"path": "../'), errors.DamagedDatasetError, "not valid"),
        (
            lambda text: json.dumps({**json.loads(text), "format_version": 3}),
            errors.FormatVersionError,
            "Upgrade",
        ),
    ],
)
def test_an_unusable_snapshot_stops_readers_and_writers(tmp_path, edit, error, message):
    write(numbered(3), tmp_path)
    snapshot = tmp_path / "_imgparquet/snapshot-000001.json"
    snapshot.write_text(edit(snapshot.read_text()))
    before = contents(tmp_path)
    with pytest.raises(error, match=message):
        ip.open_dataset(tmp_path)
    with pytest.raises(error, match=message):
        write(numbered(3), tmp_path, mode="overwrite")
    assert contents(tmp_path) == before


def test_a_script_with_no_main_guard_builds_in_other_processes(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, imgparquet as ip\n"
        "print('started')\n"
        "source = ip.from_arrays(id=range(200)).map(lambda row: {**row, 'pid': os.getpid()})\n"
        "ds = ip.write_dataset(source, 'out', workers=2, progress=True)\n"
        "print(len(ds), os.getpid() in ds[:]['pid'])\n"
    )
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "started\n200 False\n", result.stderr
    assert "200/200" in result.stderr
    assert "rows/s" in result.stderr


def test_a_function_that_cannot_be_sent_says_what_to_do(tmp_path):
    lock = threading.Lock()
    source = numbered(4).filter(lambda row: not lock.locked())
    with pytest.raises(errors.UserFunctionError, match='scheduler="threads"'):
        write(source, tmp_path, scheduler="processes")
    assert len(write(source, tmp_path, scheduler="threads")) == 4


def test_an_in_memory_filesystem_works_with_the_default_scheduler(tmp_path):
    url = f"memory://{tmp_path.name}/ds"
    ip.write_dataset(numbered(200).map(dict), url, workers=2)
    assert ids(ip.open_dataset(url)) == list(range(200))


@pytest.mark.parametrize("through", ["generator", "flat_map"])
def test_frames_of_one_open_image_and_a_growing_list_are_stored_as_yielded(tmp_path, through):
    first, *others = (Image.new("L", (2, 2), value) for value in (10, 20, 30))
    first.save(tmp_path / "pages.tif", save_all=True, append_images=others)

    def frames(_=None):
        seen = []
        with Image.open(tmp_path / "pages.tif") as pages:
            for frame in ImageSequence.Iterator(pages):
                seen.append(frame.tell())
                yield {"image": frame, "seen": seen}

    batch = write(frames() if through == "generator" else numbered(1).flat_map(frames), tmp_path / "ds")[:]
    assert batch["image"][:, 0, 0].tolist() == [10, 20, 30]
    assert [seen.tolist() for seen in batch["seen"]] == [[0], [0, 1], [0, 1, 2]]


@pytest.mark.framework
def test_tensors_are_stored_as_yielded_or_refused_with_the_cause(tmp_path):
    torch = pytest.importorskip("torch")
    total = torch.zeros(1)
    assert write(({"x": total.add_(1)} for _ in range(2)), tmp_path / "a")[:]["x"].tolist() == [[1], [2]]
    learning = torch.ones(2, requires_grad=True)
    with pytest.raises(errors.SchemaError, match="detach"):
        write([{"x": learning}], tmp_path / "b")
    with pytest.raises(errors.SourceError, match="detach"):
        ip.from_arrays(x=learning)


def test_a_truncated_pil_image_names_its_row(photos, tmp_path):
    half = (photos / "cat/cat-000.jpg").read_bytes()[:700]
    with pytest.raises(errors.SchemaError, match=r"row 0 .*truncated"):
        write([{"image": Image.open(io.BytesIO(half))}], tmp_path / "a")
    with pytest.raises(errors.UserFunctionError, match=r"row 0.*truncated"):
        write(numbered(1).map(lambda _: {"image": Image.open(io.BytesIO(half))}), tmp_path / "b")


def test_pandas_times_keep_their_nanoseconds_and_an_index_names_partitions(tmp_path):
    moment = pd.Timestamp("2020-01-01 00:00:00.000000001")
    ds = write([{"at": moment, "a": 1, "b": 2}], tmp_path / "a", partition_by=pd.Index(["a", "b"]))
    assert ds[0]["at"] == np.datetime64("2020-01-01T00:00:00.000000001")
    assert (tmp_path / "a/a=1/b=2").is_dir()


def test_a_missing_time_is_a_null(tmp_path):
    frame = pd.DataFrame({"at": pd.to_datetime(["2020-01-01", None])})
    for name, source in (("rows", frame.to_dict("records")), ("columns", ip.from_arrays(**frame))):
        ds = write(source, tmp_path / name, num_files=2)
        assert [ds[0]["at"], ds[1]["at"]] == [np.datetime64("2020-01-01"), None]


def test_a_bilevel_pil_image_is_stored_as_zeros_and_ones(tmp_path):
    ds = write([{"mask": Image.new("1", (2, 1), 1)}], tmp_path)
    assert ds[0]["mask"].view(np.uint8).tolist() == [[1, 1]]


def test_an_append_that_does_not_fit_says_that_the_schema_is_fixed(photos, tmp_path):
    write(ip.from_images(photos, size=8), tmp_path / "ds")
    with pytest.raises(errors.SchemaError, match="An append cannot change the schema"):
        write(ip.from_images(photos, size=4), tmp_path / "ds", mode="append")
