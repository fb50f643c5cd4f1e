"""A pandas or Dask DataFrame as a source."""

import datetime
import warnings

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import imgparquet as ip
from imgparquet.errors import ImgParquetWarning, SourceError, UserFunctionError


@pytest.fixture(params=["pandas", "dask"])
def as_frame(request):
    with dask.config.set({"dataframe.convert-string": False}):
        yield (
            (lambda frame: frame) if request.param == "pandas" else lambda f: dd.from_pandas(f, 2, sort=False)
        )


def write(frame, folder, **options):
    return ip.write_dataset(frame, folder / "out", **{"scheduler": "sync", **options})


def test_each_kind_of_column_keeps_its_values(as_frame, tmp_path):
    images = np.arange(4 * 6, dtype=np.uint8).reshape(4, 2, 3)
    frame = pd.DataFrame(
        {
            "image": list(images),
            "label": np.array([3, 1, 4, 1], np.int16),
            "score": [0.5, np.nan, 1.5, 2.0],
            "caption": ["a", None, "é", ""],
            "big": pd.array([2**62 + 1, None, 3, 4], "Int64"),
            "kind": pd.Categorical(["cat", "dog", None, "cat"]),
            "data": [b"\0", b"a\0", b"", None],
            "taken": pd.to_datetime(["2020-01-01 12:00", None, "2020-06-01 12:00", None]).tz_localize(
                "Europe/Paris"
            ),
        }
    )
    ds = write(as_frame(frame), tmp_path)
    rows = ds[:]
    assert list(rows) == list(frame.columns)
    assert np.array_equal(rows["image"], images) and rows["image"].dtype == np.uint8
    assert rows["label"].tolist() == [3, 1, 4, 1] and rows["label"].dtype == np.int16
    assert np.array_equal(rows["score"], frame["score"], equal_nan=True)
    assert list(rows["caption"]) == ["a", None, "é", ""]
    assert list(rows["big"]) == [2**62 + 1, None, 3, 4]
    assert list(rows["kind"]) == ["cat", "dog", None, "cat"]
    assert list(rows["data"]) == [b"\0", b"a\0", b"", None]
    assert ds[0]["taken"] == np.datetime64(datetime.datetime(2020, 1, 1, 11))
    assert ds[1]["taken"] is None or np.isnat(ds[1]["taken"])


def test_a_named_index_is_a_column_and_a_nameless_one_is_not(as_frame, tmp_path):
    frame = pd.DataFrame({"path": ["a", "b", "c"], "n": [1, 2, 3]})
    assert list(write(as_frame(frame[frame.n > 1]), tmp_path).schema.fields) == ["path", "n"]
    rows = write(as_frame(frame.set_index("path")), tmp_path, mode="overwrite")[:]
    assert list(rows["path"]) == ["a", "b", "c"]


@pytest.mark.parametrize("scheduler", ["threads", "processes"])
def test_a_lazy_frame_with_empty_partitions_is_computed_by_the_tasks(tmp_path, scheduler):
    pd.DataFrame({"n": range(40), "name": list("ab") * 20}).to_csv(tmp_path / "in.csv", index=False)
    frame = dd.read_csv(tmp_path / "in.csv").repartition(npartitions=4)
    ds = write(frame[frame.n >= 15], tmp_path, scheduler=scheduler, workers=2, partition_by="name")
    assert sorted(ds[:]["n"]) == list(range(15, 40))
    assert len(ds.where([("name", "==", "a")])) == 12


def test_a_resume_knows_the_same_frame_from_another(as_frame, tmp_path):
    def frame(last):
        return as_frame(pd.DataFrame({"n": [1, 2, last], "text": ["a", None, "c"]}))

    write(frame(3), tmp_path, mode="append", resume=True)
    with pytest.warns(ImgParquetWarning, match="Nothing was written"):
        assert len(write(frame(3), tmp_path, mode="append", resume=True)) == 3
    assert len(write(frame(4), tmp_path, mode="append", resume=True)) == 6


@pytest.mark.parametrize("value", [np.eye(2, dtype=np.uint8), np.arange(3.0) / 2])
def test_arrays_that_dask_made_into_text_are_warned_of(tmp_path, value):
    frame = dd.from_pandas(pd.DataFrame({"image": [value, value]}), 1)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        stored = write(frame, tmp_path)[0]["image"]
    assert isinstance(stored, str) == any("convert-string" in str(warning.message) for warning in said)


def test_columns_without_distinct_names_are_refused(tmp_path):
    with pytest.raises(SourceError, match="named by text"):
        write(pd.DataFrame(np.eye(2)), tmp_path)
    with pytest.raises(SourceError, match="several columns named 'a'"):
        write(pd.DataFrame(np.eye(2), columns=["a", "a"]), tmp_path)


def test_an_error_in_a_frames_function_is_named_and_leaves_nothing(tmp_path):
    frame = dd.from_pandas(pd.DataFrame({"n": [1, 0]}), 2)
    frame = frame.assign(inverse=frame.n.map(lambda n: 1 // int(n), meta=("n", int)))
    with pytest.raises(UserFunctionError, match="Computing the DataFrame raised ZeroDivisionError"):
        write(frame, tmp_path)
    assert not (tmp_path / "out").exists()
