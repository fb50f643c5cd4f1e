"""After a purge, nothing in the folder holds the row's bytes or its path."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.faults import is_commit, is_receipt, kill
from support.histories import (
    SYNC,
    build,
    contents,
    delete,
    ids,
    ids_in_glob,
    opened,
    rows,
    traces_of,
    with_scores,
)
from support.services import Place
from support.shortcuts import write

import imgparquet as ip
from imgparquet.errors import ConflictError, ImgParquetWarning, NotFoundError

pytestmark = pytest.mark.filterwarnings(
    "error::imgparquet.errors.ImgParquetWarning", "ignore:Rejected", "ignore:Nothing"
)


def test_a_purge_erases_every_copy_and_ends_only_the_snapshots_that_held_the_row(place):
    build([0, 1], place, num_files=1)
    ds = build([2, 3], place, mode="append", num_files=1)
    ds = ip.add_columns(ds, {"again": ds[:]["path"].tolist()}, **SYNC)
    ds = ip.update_rows(rows(ds, 3), {"odd": 5}, **SYNC)
    assert len(traces_of(2, place)) == 3

    purged = delete(ds, 2, purge=True)
    assert traces_of(2, place) == []
    assert ids(purged) == ids_in_glob(place) == [0, 1, 3]
    assert purged[:]["again"].tolist() == purged[:]["path"].tolist()
    assert [(each["snapshot"], each["operation"]) for each in ip.history(purged)] == [
        (1, "create"),
        (5, "purge"),
    ]
    assert ids(opened(place, 1)) == [0, 1]
    for call in (lambda: opened(place, 3), lambda: ip.restore(ds), lambda: ip.tag(ds, "late")):
        with pytest.raises(NotFoundError, match="a purge"):
            call()


def test_a_purge_takes_rows_that_are_already_deleted_and_refuses_while_a_tag_holds_them(local_place):
    first = build(range(4), local_place)
    ds = delete(ip.tag(first, "v1"), 1)
    before = contents(local_place)
    with pytest.raises(ConflictError, match=r"held by 1 tag: 'v1'"):
        delete(first, 1, purge=True)
    assert contents(local_place) == before
    ip.tag(ds, "v1", remove=True)
    assert ids(delete(first, 1, purge=True)) == ids(opened(local_place, ds.snapshot)) == [0, 2, 3]
    assert traces_of(1, local_place) == []


def test_a_purge_finds_the_same_image_before_an_overwrite_and_in_unfinished_work(local_place):
    delete(build(range(4), local_place), 3)
    ds = with_scores(build(range(4), local_place, mode="overwrite"))
    kill(lambda: build([1, 8], local_place, mode="append"), is_receipt, 1)
    kill(lambda: delete(ds, 0), is_commit)
    delete(ds, 1, purge=True)
    assert traces_of(1, local_place) == []
    assert ids_in_glob(local_place) == [0, 2, 3]


def test_a_purge_says_where_the_image_may_still_be(local_place, tmp_path):
    build([0, 1], local_place)
    ds = build([1], local_place, mode="append")
    with pytest.warns(ImgParquetWarning, match="still holds 1 row with the path"):
        assert (
            ids(ip.delete_rows(ds.subset([2]), purge=True, **SYNC)) == ids(opened(local_place, 1)) == [0, 1]
        )

    source = ip.from_arrays(id=np.arange(2))
    ip.tag(write(source, tmp_path), "v1")
    with pytest.warns(ImgParquetWarning, match="without a `path` column"):
        delete(write(source, tmp_path, mode="overwrite"), 1, purge=True)


def test_a_purge_says_that_it_left_a_file_behind_a_link(local_place, tmp_path):
    ds = build(range(4), local_place, partition_by="odd")
    partition = Path(local_place.url, "odd=1")
    partition.symlink_to(partition.rename(tmp_path / "elsewhere"))
    with pytest.warns(ImgParquetWarning, match="lie behind a link, so they were not deleted"):
        assert sorted(ids(delete(ds, 1, purge=True))) == [0, 2, 3]


def test_a_purge_strikes_the_path_from_rejections_and_no_restore_lets_it_back(photos, tmp_path):
    place, secret = Place(str(tmp_path / "ds")), photos / "cat/secret.jpg"

    def append():
        return write(ip.from_images(photos, size=8), place.url, mode="append", skip_existing=True)

    for broken in (secret, photos / "cat/top_secret.jpg"):
        broken.write_bytes(b"not an image")
    first = append()
    shutil.copy(photos / "cat/cat-000.jpg", secret)
    ds = ip.delete_rows(append().where([("path", "==", "cat/secret.jpg")]), purge=True, **SYNC)
    assert [name for name, data in contents(place).items() if b"cat/secret.jpg" in data] == []
    assert [each["path"] for each in ds.rejected() if each["path"] != "(purged)"] == ["cat/top_secret.jpg"]
    assert ip.verify(ds, **SYNC)["ok"]

    write(ip.from_images(photos / "dog", size=8), place.url, mode="overwrite")
    ip.restore(first)
    assert len(append()) == 40


def test_a_purge_strikes_the_path_from_notes(local_place):
    build([0, 1], local_place)
    snapshot = f"{local_place.path}/_imgparquet/snapshot-000001.json"
    notes = b'"notes": ["people/person-001.jpg has odd colours.", "All is well."]'
    local_place.fs.pipe_file(snapshot, local_place.fs.cat_file(snapshot).replace(b'"notes": []', notes))
    delete(opened(local_place), 1, purge=True)
    assert traces_of(1, local_place) == []
    assert b"All is well." in contents(local_place)["_imgparquet/snapshot-000002.json"]
