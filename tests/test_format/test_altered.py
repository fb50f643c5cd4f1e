"""A dataset that was copied in part, or whose snapshot was edited, never gives wrong rows in silence."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.faults import facts, files_in, ids_in, run, write
from support.services import Place

import imgparquet as ip
from imgparquet.errors import DamagedDatasetError, ImgParquetError, ImgParquetWarning

pytestmark = pytest.mark.filterwarnings("error::imgparquet.errors.ImgParquetWarning")

ROWS = [
    {"v": 100 * n, "label": n % 2, "image": np.full((2, 3), n, np.uint8), "site": "ab"[n // 2]}
    for n in range(4)
]


def built(folder):
    label = ip.UnischemaField("label", np.int64, (), classes=["cat", "dog"])
    ip.write_dataset(ROWS, folder, [label], partition_by="site", scheduler="sync")
    return folder / "_imgparquet/snapshot-000001.json"


def edited(folder, edit):
    path = built(folder)
    snapshot = json.loads(path.read_text())
    edit(snapshot)
    path.write_text(json.dumps(snapshot))
    return Place(str(folder))


def read(folder):
    with ip.open_dataset(folder).reader(batch_size=4, shuffle=True) as reader:
        batch = next(reader)
    order = np.argsort(batch["v"])
    return {name: np.asarray(values)[order].tolist() for name, values in batch.items()}


def field(name, /, **changes):
    return lambda s: next(f for f in s["unischema"]["fields"] if f["name"] == name).update(changes)


def counted(rows, path=None):
    def edit(snapshot):
        snapshot["builds"][0]["rows"] += rows - 2
        snapshot["files"][0].update(row_groups=[rows], path=path or snapshot["files"][0]["path"])

    return edit


EDITS = {
    "a narrower type": field("v", dtype="int8"),
    "another shape": field("image", shape=[3, 2]),
    "another name": field("v", name="w"),
    "classes swapped": field("label", classes=["dog", "cat"]),
    "a class dropped": field("label", classes=["dog"]),
    "a file twice": lambda s: s["files"].__setitem__(1, s["files"][0]),
    "a file dropped": lambda s: s["files"].pop(),
    "another partition": lambda s: s["files"][0]["partition"].update(site="b"),
    "a row fewer": counted(1),
    "a billion rows": counted(10**9),
    "a billion rows in no file": counted(10**9, "site=a/none.parquet"),
    "more rows than any number holds": counted(10**30),
    "rows whose sum wraps round": lambda s: s["files"][0]["row_groups"].extend([2**52] * 2**12),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_that_would_change_rows_stops_readers_and_fails_verify(tmp_path, edit):
    place = edited(tmp_path, EDITS[edit])
    with pytest.raises(DamagedDatasetError):
        read(tmp_path)
    run("verify", place, status=1)


@pytest.mark.parametrize("edit", [field("label", classes=["Cat", "Dog"]), field("v", nullable=True)])
def test_an_edit_that_changes_no_value_is_read_with_a_warning(tmp_path, edit):
    edited(tmp_path, edit)
    with pytest.warns(ImgParquetWarning, match="seems to have been edited"):
        rows = read(tmp_path)
    assert (rows["v"], rows["label"]) == ([0, 100, 200, 300], [0, 1, 0, 1])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    path = built(folder)
    return path, path.read_text(), read(folder)


def places_in(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places_in(value[key])]]


@given(st.data())
def test_any_one_edit_gives_the_same_rows_or_one_of_our_errors(original, data):
    path, text, rows = original
    snapshot = json.loads(text)
    places = places_in(snapshot)
    parent, key = places[data.draw(st.integers(0, len(places) - 1))]
    parent[key] = data.draw(st.sampled_from([None, True, -1, 0, 1, 2**40, 0.5, "", "b", "int8", [], [1], {}]))
    path.write_text(json.dumps(snapshot))
    try:
        assert read(path.parents[1]) == rows
    except ImgParquetWarning as doubt:
        assert "edited" in str(doubt)
    except ImgParquetError as error:
        assert str(path.parents[1]) in str(error)


@pytest.mark.parametrize("backend", ["local", "s3"])
def test_a_copy_without_its_snapshots_warns_and_does_not_verify(request, backend):
    place = request.getfixturevalue(f"{backend}_place")
    write(range(4), place)
    names = files_in(place)
    for name in names[:-1]:
        place.fs.rm_file(f"{place.path}/{name}")
    if backend == "local":
        place.fs.rmdir(f"{place.path}/_imgparquet")
    with pytest.warns(ImgParquetWarning, match="unfinished copy"):
        assert ids_in(place) == [2, 3]
        assert [problem["path"] for problem in facts("verify", place, status=1)["problems"]] == [
            "_imgparquet"
        ]


def test_a_copy_without_its_newest_snapshot_does_not_verify(local_place):
    write([0], local_place)
    write([1], local_place, mode="append")
    Path(local_place.url, "_imgparquet/snapshot-000002.json").unlink()
    (problem,) = facts("verify", local_place, status=1)["problems"]
    assert "a later one is missing" in problem["problem"]


def test_one_partition_or_file_opens_quietly_only_if_it_is_whole(local_place):
    for ids in ([0, 1], [2, 3]):
        write(ids, local_place, mode="append", partition_by="odd")
    partition = Path(local_place.url, "odd=1")
    assert ids_in(Place(str(partition))) == [1, 3]
    first, second = partition.iterdir()
    first.unlink()
    assert len(ip.open_dataset(second)) == 1
    with pytest.warns(ImgParquetWarning, match=f"{first.name}' is missing"):
        ip.open_dataset(partition)


def numbered_shards(folder):
    for number in range(2):
        pq.write_table(pa.table({"id": [number]}), folder / f"train-{number:05d}-of-00002.parquet")


def summarised(folder):
    footers, table = [], pa.table({"id": [0, 1], "odd": [0, 1]})
    pq.write_to_dataset(table, folder, partition_cols=["odd"], metadata_collector=footers)
    pq.write_metadata(table.select(["id"]).schema, folder / "_metadata", metadata_collector=footers)


def petastorms(folder):
    ip.write_dataset(ip.from_arrays(id=np.arange(2)), folder, num_files=2, petastorm=True, scheduler="sync")
    shutil.rmtree(folder / "_imgparquet")
    for path in folder.glob("*.parquet"):
        pq.write_table(pq.read_table(path).replace_schema_metadata(), path)


@pytest.mark.parametrize("make", [numbered_shards, summarised, petastorms])
def test_another_tools_dataset_that_lacks_a_file_says_so(tmp_path, make):
    make(tmp_path)
    assert ids_in(Place(str(tmp_path))) == [0, 1]
    next(tmp_path.rglob("*.parquet")).unlink()
    with pytest.warns(ImgParquetWarning, match="unfinished copy.*is missing"):
        assert len(ip.open_dataset(tmp_path)) == 1
        assert not facts("verify", Place(str(tmp_path)), status=1)["ok"]
