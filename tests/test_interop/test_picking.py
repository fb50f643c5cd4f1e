"""Opening a glob or a list of another tool's files."""

import json
import pickle
import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.numbered_datasets import ids_of, upload, write_numbered
from support.shortcuts import run

import imgparquet as ip
from imgparquet import errors

FILES = ["train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"]


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "repo [v2]" / "data"
    folder.mkdir(parents=True)
    for number, name in enumerate(FILES):
        pq.write_table(pa.table({"id": [2 * number, 2 * number + 1]}), folder / f"{name}.parquet")
    (folder / "train-notes.txt").write_text("not data")
    return folder


def test_a_glob_opens_one_split_without_a_warning(data):
    with warnings.catch_warnings(action="error"):
        ds = ip.open_dataset(data / "train-*")
        assert ids_of(ip.open_dataset(data.parent / "**" / "test-*.parquet")) == [4, 5]
        assert ids_of(ip.open_dataset(data / "train-00001*")) == [2, 3]
    assert (
        ids_of(pickle.loads(pickle.dumps(ds))) == ids_of(ip.open_dataset(ds.select("id").url)) == [0, 1, 2, 3]
    )
    assert json.loads(run("info", data / "train-*", "--json").stdout)["rows"] == 4


def test_a_list_keeps_its_order_and_takes_each_file_once(data):
    last = data / f"{FILES[2]}.parquet"
    assert ids_of(ip.open_dataset([last, str(data / "train-*"), last])) == [4, 5, 0, 1, 2, 3]
    assert ids_of(ip.open_dataset([last])) == [4, 5]
    assert ids_of(ip.open_dataset(data.glob("train-*.parquet"))) == [0, 1, 2, 3]


def test_a_glob_works_on_s3_and_its_state_serves_a_copy(data, s3_place):
    upload(data, s3_place)
    reader = ip.open_dataset(data / "train-*").reader()
    next(reader)
    far = ip.open_dataset(s3_place.join("train-*"), storage_options=s3_place.storage_options)
    assert ids_of(far.reader(state=reader.state_dict())) == [1, 2, 3]


def test_partition_folders_stay_columns(tmp_path):
    for year in (2023, 2024):
        (tmp_path / f"year={year}").mkdir()
        pq.write_table(pa.table({"id": [year]}), tmp_path / f"year={year}" / "part.parquet")
    assert ip.open_dataset(tmp_path / "year=*4")[0] == {"id": 2024, "year": 2024}


def test_mixed_splits_and_missing_files_are_spoken_of(data):
    with pytest.warns(errors.ImgParquetWarning, match="splits 'test', 'train'.*'train-\\*'"):
        ip.open_dataset(data / "*.parquet")
    (data / f"{FILES[0]}.parquet").unlink()
    with pytest.warns(errors.ImgParquetWarning, match="missing 1 of its 2 files"):
        ip.open_dataset(data / "train-*")


def test_mistakes_are_explained(data, tmp_path):
    own = [write_numbered(tmp_path / "own" / name, 2).url for name in "ab"]
    for url, options, message in [
        (data / "val-*", {}, "no Parquet file matches"),
        ([data / "train-*", tmp_path / "gone.parquet"], {}, "gone.parquet': it does not exist"),
        ([], {}, "is empty"),
        ([data / "train-*", 3], {}, "a path or URL, not 3"),
        (data / "train-*", {"snapshot": 1}, "has no snapshots"),
        (own, {}, "join them with concat"),
        (tmp_path / "own" / "*", {}, "join them with concat"),
        ([data / "train-*", "memory://elsewhere/x.parquet"], {}, "on one host or in one bucket"),
    ]:
        with pytest.raises(errors.ImgParquetError, match=message):
            ip.open_dataset(url, **options)
