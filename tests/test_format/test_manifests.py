"""Long histories and long lists: a commit writes what it adds, and finds the newest snapshot without a long listing."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.faults import facts, ids_in, intercepted, numbered, write
from support.services import Place

import imgparquet as ip
from imgparquet._format.manifest import DataFile, Manifest
from imgparquet._format.segments import SegmentWriter, read_segment
from imgparquet._fs.urls import open_folder
from imgparquet.errors import DamagedDatasetError, ImgParquetWarning

APPENDS = 100
CLASSES = [f"a species with a long name, number {number}" for number in range(400)]
LABEL = ip.UnischemaField("odd", np.int64, (), classes=CLASSES)


def size_of_metadata(folder):
    return sum(path.stat().st_size for path in Path(folder).glob("_imgparquet/**/*") if path.is_file())


def append(number, place, **options):
    return write([number], place, schema=[LABEL], mode="append", num_files=1, partition_by="odd", **options)


@pytest.fixture(scope="module")
def appended(tmp_path_factory):
    """Return the folder, and how much metadata it had after each append."""
    folder, sizes = tmp_path_factory.mktemp("appended"), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr("imgparquet._format.snapshot_writer._OVERSIZED_BYTES", 2**18)
        for number in range(APPENDS):
            append(number, Place(str(folder)))
            sizes.append(size_of_metadata(folder))
    return folder, sizes


@pytest.fixture
def copy(appended, tmp_path):
    return Path(shutil.copytree(appended[0], tmp_path / "copy"))


def test_an_often_appended_dataset_moves_to_manifests_and_then_writes_little(appended):
    folder, sizes = appended
    stored = [json.loads(path.read_text()) for path in sorted(folder.glob("_imgparquet/snapshot-*"))]
    assert (stored[9]["format_version"], stored[-1]["features"]) == (1, ["manifests"])
    assert (sizes[-1] - sizes[-33]) / 32 < (sizes[9] - sizes[8]) / 4
    ds = ip.open_dataset(folder)
    assert (ds[:]["id"].tolist(), ds.classes) == (list(range(APPENDS)), CLASSES)
    assert [len(ip.open_dataset(folder, snapshot=number)) for number in (1, 50, 99)] == [1, 50, 99]
    assert ip.verify(ds, scheduler="sync")["ok"]
    assert ip.vacuum(ds, older_than=0, dry_run=True)["files"] == []


def test_manifests_alone_change_neither_a_resume_nor_an_overwrite(copy):
    place = Place(str(copy))
    with pytest.warns(ImgParquetWarning, match="already committed"):
        assert append(40, place, resume=True).snapshot == APPENDS
    ds = write([7], place, mode="overwrite")
    assert len(list(copy.rglob("part-*"))) == 1
    ip.vacuum(ds, keep_history=0)
    assert (ids_in(place), len(list(copy.glob("_imgparquet/manifests/*")))) == ([7], 1)


@pytest.mark.parametrize("hint", [None, "", "8", "88", "5000", "-3"])
def test_a_missing_stale_or_wrong_hint_still_leads_to_the_newest_snapshot(copy, hint):
    (copy / "_imgparquet/recent").unlink()
    if hint is not None:
        (copy / "_imgparquet/recent").write_text(hint)
    (copy / "_imgparquet/snapshot-000097.json").unlink()
    assert ip.open_dataset(copy).snapshot == APPENDS


@pytest.mark.parametrize("is_lost", [False, True])
def test_an_append_to_a_long_history_sees_those_that_committed_meanwhile(copy, is_lost):
    def rows():
        for number in (100, 101):
            append(number, Place(str(copy)))
        if is_lost:
            (copy / "_imgparquet/snapshot-000101.json").unlink()
        yield ip.open_dataset(copy)[0] | {"id": 102}

    ds = ip.write_dataset(rows(), copy, mode="append")
    assert (ds.snapshot, ds[:]["id"].tolist()) == (APPENDS + 3, list(range(APPENDS + 3)))


def test_on_s3_the_newest_of_many_snapshots_is_found_without_listing_them(appended, s3_place):
    s3_place.fs.put(str(appended[0] / "_imgparquet"), f"{s3_place.path}/_imgparquet", recursive=True)
    calls = []
    with intercepted(lambda operation, paths, call: calls.append(operation) or call()):
        assert ip.open_dataset(s3_place.url, storage_options=s3_place.storage_options).snapshot == APPENDS
    assert "ls" not in calls and "find" not in calls


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[::-1])])
def test_a_missing_or_damaged_manifest_is_named(copy, damage):
    name = json.loads(max(copy.glob("_imgparquet/snapshot-*")).read_text())["manifests"]["files"][-1][0]
    damage(copy / "_imgparquet/manifests" / name)
    with pytest.raises(DamagedDatasetError, match=name):
        ip.open_dataset(copy)
    assert len(ip.open_dataset(copy, snapshot=5)) == 5


def test_the_advice_on_a_torn_snapshot_works(local_place):
    for number in range(2):
        write([number], local_place, mode="append")
    os.truncate(Path(local_place.url, "_imgparquet/snapshot-000002.json"), 100)
    with pytest.raises(DamagedDatasetError, match="snapshot=1"):
        ip.open_dataset(local_place.url)
    assert len(ip.open_dataset(local_place.url, snapshot=1)) == 1
    assert facts("info", local_place, "--snapshot", 1)["rows"] == 1


def test_small_files_leave_many_classes_to_the_snapshot_and_are_still_checked_against_it(tmp_path):
    ip.write_dataset(numbered(range(4)), tmp_path / "ds", [LABEL], partition_by="odd", scheduler="sync")
    file = next(tmp_path.glob("ds/odd=1/*"))
    assert CLASSES[0].encode() not in file.read_bytes()
    ip.write_dataset(numbered(range(4)), tmp_path / "flat", [LABEL], num_files=1, scheduler="sync")
    file = next(tmp_path.glob("flat/*.parquet"))
    assert ip.open_dataset(file).classes == CLASSES
    with pytest.warns(ImgParquetWarning, match="without their classes' names"):
        assert ip.open_dataset(shutil.copy(file, tmp_path)).classes is None

    path = tmp_path / "flat/_imgparquet/snapshot-000001.json"
    first, second = json.dumps(CLASSES[0]), json.dumps(CLASSES[1])
    path.write_text(path.read_text().replace(f"{first}, {second}", f"{second}, {first}"))
    with pytest.raises(DamagedDatasetError, match="numbers the classes"):
        ip.open_dataset(tmp_path / "flat")[0]


@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 12), st.integers(0, 25)), max_size=12))
def test_a_list_of_files_comes_back_whole_after_any_changes(tmp_path_factory, changes):
    folder = open_folder(f"memory://{tmp_path_factory.mktemp('segments').name}")
    files, before, segments, made = [], Manifest.of([]), [], 0
    for number, (place, removed, added) in enumerate(changes):
        at = round(place * len(files))
        files[at : at + removed] = [
            DataFile(f"k={n % 3}/{n}.parquet", n + 1, [1, 2], f"sum {n}", {"k": n % 3}).with_ids(
                [9 * n, 9 * n + 1, 9 * n + 5]
            )
            for n in range(made, made + added)
        ]
        made, writer, manifest = made + added, SegmentWriter(folder, number), Manifest.of(files)
        segments, tail = writer.cut(manifest, before, segments)
        writer.save()
        before = Manifest.joined(
            [*(read_segment(folder, each) for each in segments), Manifest.from_json(tail, ["k"])]
        )
        assert list(before) == files
        ids = np.array([row for file in files for row in file.row_ids], np.int64)
        assert before.row_ids(np.arange(len(ids))).tolist() == ids.tolist()
        assert before.positions_of(ids).tolist() == list(range(len(ids)))
        assert (before.positions_of(ids[2::3] + 1) == -1).all()
