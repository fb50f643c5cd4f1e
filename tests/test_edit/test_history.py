"""Tags, restores, `history`, `diff` and `vacuum(keep_history=)`."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.faults import facts, files_in, is_commit, is_receipt, just_before, kill, run
from support.histories import (
    SYNC,
    build,
    contents,
    delete,
    ids,
    ids_in_glob,
    image_of,
    opened,
    rows,
    with_scores,
)

import imgparquet as ip
from imgparquet.errors import (
    AlreadyExistsError,
    ConflictError,
    DamagedDatasetError,
    NotFoundError,
    OptionError,
)

pytestmark = pytest.mark.filterwarnings("error::imgparquet.errors.ImgParquetWarning")


def numbers(ds):
    return [entry["snapshot"] for entry in ip.history(ds)]


def changes(old, new):
    return {fate: ids(view) for fate, view in ip.diff(old, new).items() if len(view)}


def test_a_tag_survives_an_overwrite_and_a_vacuum_and_can_be_restored(place):
    ip.tag(build(range(4), place, partition_by="odd"), "märz 1")
    build([9], place, mode="overwrite", num_files=1)
    assert ip.vacuum(opened(place), older_than=0, keep_history=0)["ended"] == [2]
    assert ids_in_glob(place) == [9]
    tagged = opened(place, "märz 1")
    assert (tagged.snapshot, ids(tagged), ip.verify(tagged, **SYNC)["ok"]) == (1, [0, 2, 1, 3], True)

    restored = ip.restore(tagged)
    np.testing.assert_equal(restored[:], tagged[:])
    assert ids_in_glob(place) == [0, 1, 2, 3]
    assert ids(opened(place, 3)) == [9]
    assert [(each["operation"], each["rows"], each["tags"]) for each in ip.history(restored)] == [
        ("create", 4, ["märz 1"]),
        ("overwrite", 1, []),
        ("vacuum", 1, []),
        ("restore", 4, []),
    ]


def test_an_overwrite_keeps_history_only_once_the_dataset_has_been_edited(local_place):
    build([0], local_place)
    ds = build([1, 2], local_place, mode="overwrite")
    delete(ds, 1)
    build([3], local_place, mode="overwrite")
    assert [ids(opened(local_place, number)) for number in (2, 3, 4)] == [[1, 2], [2], [3]]
    with pytest.raises(NotFoundError, match="later overwrite deleted"):
        opened(local_place, 1)


def test_a_restore_never_reuses_a_name_or_a_row_id(local_place):
    first = build(range(4), local_place)
    names = set(files_in(local_place))
    appended = build([4], local_place, mode="append")
    ip.tag(appended, "kept")
    build([7], local_place, mode="overwrite")
    ip.restore(first)
    assert names.isdisjoint(name for name in files_in(local_place) if name.endswith(".parquet"))
    ds = build([5], local_place, mode="append")
    assert changes(appended, ds) == {"added": [5], "deleted": [4]}


def test_a_restore_brings_back_columns_and_leaves_current_files_alone(local_place):
    scored = with_scores(build(range(4), local_place))
    untouched = next(name for name in files_in(local_place) if name.endswith("00001.parquet"))
    ip.drop_columns(delete(scored, 0), "score", **SYNC)
    restored = ip.restore(scored)
    ip.vacuum(restored, keep_history=0)
    np.testing.assert_equal(opened(local_place)[:]["score"], [0, 0.5, 1, 1.5])
    assert untouched in files_in(local_place)
    assert ip.restore(opened(local_place)).snapshot == opened(local_place).snapshot


def test_a_restore_of_a_damaged_file_changes_nothing(local_place):
    first = build(range(4), local_place)
    delete(first, 0)
    (retired,) = Path(local_place.url).glob("_imgparquet/retired/*")
    os.truncate(retired, 100)
    before = contents(local_place)
    with pytest.raises(DamagedDatasetError, match=f"not restored.*{retired.name}"):
        ip.restore(first)
    assert contents(local_place) == before
    assert "100 bytes" in ip.verify(first, **SYNC)["problems"][0]["problem"]


def test_what_cannot_be_a_tag_or_be_tagged_changes_nothing(local_place):
    first = build(range(4), local_place)
    ds = ip.tag(first, "v1")
    before = contents(local_place)
    for name in ("", "12", "-1", " v2", "a\nb", "x" * 201, 3, None):
        with pytest.raises(OptionError, match=r"cannot be a tag|must be text"):
            ip.tag(ds, name)
    for view in (rows(ds, 1), ds.select("id")):
        for call in (lambda view: ip.tag(view, "part"), ip.restore):
            with pytest.raises(OptionError, match="whole snapshot"):
                call(view)
    with pytest.raises(AlreadyExistsError, match="already names snapshot 1"):
        ip.tag(ds, "v1")
    for call in (lambda: ip.tag(ds, "v2", remove=True), lambda: opened(local_place, "v2")):
        with pytest.raises(NotFoundError, match=r"no tag 'v2'. Its tags are 'v1'"):
            call()
    for options in ({"keep_history": -1}, {"keep_history": True}, {"older_than": "7"}, {"dry_run": "no"}):
        with pytest.raises(OptionError, match=next(iter(options))):
            ip.vacuum(ds, **options)
    assert ip.tag(first, "v1").snapshot == 2
    assert contents(local_place) == before


def test_other_tools_and_feature_stores_datasets_cannot_be_tagged(tmp_path):
    pq.write_table(pa.table({"id": [1]}), tmp_path / "plain.parquet")
    plain, store = ip.open_dataset(tmp_path / "plain.parquet"), ip.FeatureStore(tmp_path / "store")
    store.create_feature_group("g", ip.from_arrays(id=np.arange(3)), statistics=False, **SYNC)
    for ds, why in [(plain, "another tool"), (store.get_feature_group("g", 1), "feature store")]:
        with pytest.raises(OptionError, match=f"{why}.*copy"):
            ip.tag(ds, "v1")
    assert (ip.history(plain), changes(plain, plain)) == ([], {})
    assert ip.history(tmp_path / "plain.parquet") == []
    (tmp_path / "empty").mkdir()
    for name in ("nothing", "empty"):
        with pytest.raises(NotFoundError):
            ip.history(tmp_path / name)


def test_a_dataset_that_was_deleted_and_built_again_is_not_changed_through_the_old_one(local_place):
    old = build([0], local_place)
    shutil.rmtree(local_place.url)
    build([1], local_place)
    with pytest.raises(ConflictError, match="no longer holds"):
        ip.tag(old, "v1")


def test_a_diff_follows_rows_through_edits_and_compares_values(local_place):
    first = build(range(8), local_place, partition_by="odd")
    ds = ip.update_rows(rows(delete(first, 0), 2), {"odd": 1}, **SYNC)
    ds = ip.update_rows(rows(ds, 3, 5), {"image": np.stack([image_of(3), image_of(50)])}, **SYNC)
    ds = build([8], local_place, mode="append")
    assert changes(first, ds) == {"added": [8], "deleted": [0], "changed": [2, 5]}
    assert changes(ds, first) == {"added": [0], "deleted": [8], "changed": [2, 5]}
    assert changes(first.select(["id", "odd"]), ds)["changed"] == [2]
    assert changes(rows(first, 1, 2), rows(first, 2, 3)) == {"added": [3], "deleted": [1]}

    compacted = ip.compact(ds, **SYNC)
    assert changes(ds, compacted) == {}
    scored = ip.add_columns(compacted, pa.table({"id": [4, 6], "x": [np.nan, 1.0]}), on="id", **SYNC)
    assert 6 in changes(compacted, scored)["changed"] and 1 not in changes(compacted, scored)["changed"]
    assert changes(scored, ip.compact(scored, **SYNC)) == {}
    assert changes(rows(ds, 1), build([1], local_place, mode="overwrite")) == {"added": [1], "deleted": [1]}


def test_a_vacuum_ends_snapshots_by_when_they_were_superseded(local_place):
    ds = build(range(6), local_place, num_files=1)
    for number in range(3):
        ds = delete(ds, number)
    # The second is old, but was current until today.
    for number in (1, 2):
        path = Path(local_place.url, f"_imgparquet/snapshot-{number:06d}.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"created": "2001-01-01T00:00:00+00:00"}))
    assert ip.vacuum(ds, older_than=0)["files"] == []

    before = contents(local_place)
    planned = ip.vacuum(ds, keep_history=30, dry_run=True)
    assert (contents(local_place), planned["ended"], len(planned["files"])) == (before, [1], 1)
    assert ip.vacuum(local_place.url, keep_history=30) == planned | {"dry_run": False}
    assert (numbers(ds), ids(opened(local_place, 2))) == ([2, 3, 4, 5], [1, 2, 3, 4, 5])
    with pytest.raises(NotFoundError, match="keep_history, has ended it"):
        opened(local_place, 1)

    ip.vacuum(ds, keep_history=0)
    assert not [name for name in files_in(local_place) if "retired" in name]
    assert ip.vacuum(ds, keep_history=0)["ended"] == []
    assert ids(opened(local_place)) == [3, 4, 5]


def test_a_vacuum_keeps_the_snapshot_that_an_unfinished_build_began_on(local_place):
    ds = build(range(4), local_place)
    kill(lambda: build([8, 9], local_place, mode="append"), is_receipt, 1)
    delete(delete(ds, 0), 1)
    assert ip.vacuum(ds, keep_history=0)["ended"] == []
    assert ids(build([8, 9], local_place, mode="append", resume=True)) == [2, 3, 8, 9]


def test_a_vacuum_deletes_no_history_while_a_snapshot_is_damaged(local_place):
    ds = delete(delete(build(range(4), local_place, num_files=1), 0), 1)
    os.truncate(Path(local_place.url, "_imgparquet/snapshot-000002.json"), 100)
    with pytest.warns(ip.errors.ImgParquetWarning, match="were kept"):
        assert ip.vacuum(ds, older_than=0)["files"] == []


def test_a_vacuum_that_another_overtakes_deletes_nothing_that_is_needed(local_place):
    ds = with_scores(build(range(4), local_place))

    def overtake():
        ip.vacuum(delete(ip.tag(ds, "v1"), 0), keep_history=0)
        ip.vacuum(ip.tag(ds, "v1", remove=True), keep_history=0)

    with just_before(lambda operation, paths: operation == "scandir" and paths == local_place.url, overtake):
        ip.vacuum(ds)
    np.testing.assert_equal(opened(local_place)[:]["score"], [0.5, 1, 1.5])


ACTIONS = {
    "append": lambda ds, place: build([9], place, mode="append"),
    "overwrite": lambda ds, place: build([7], place, mode="overwrite"),
    "delete": lambda ds, place: delete(ds, 1),
    "other delete": lambda ds, place: delete(ds, 4),
    "same file": lambda ds, place: delete(ds, 2),
    "add column": lambda ds, place: with_scores(ds),
    "restore": lambda ds, place: ip.restore(opened(place, 1)),
    "purge": lambda ds, place: delete(ds, 4, purge=True),
    "tag": lambda ds, place: ip.tag(ds, "v1"),
    "vacuum": lambda ds, place: ip.vacuum(ds, keep_history=0),
}
NOW = [1, 2, 3, 4, 5]
RACES = [
    ("append", "delete", True, [2, 3, 4, 5, 9]),
    ("delete", "append", True, [2, 3, 4, 5, 9]),
    ("other delete", "delete", True, [2, 3, 5]),
    ("tag", "overwrite", True, [7]),
    ("overwrite", "tag", True, [7]),
    ("tag", "delete", True, [2, 3, 4, 5]),
    ("tag", "restore", True, [0, *NOW]),
    ("vacuum", "delete", True, [2, 3, 4, 5]),
    ("restore", "vacuum", True, [0, *NOW]),
    ("same file", "delete", False, [1, 3, 4, 5]),
    ("append", "add column", False, [*NOW, 9]),
    ("add column", "append", False, NOW),
    ("add column", "delete", False, NOW),
    ("overwrite", "delete", False, [7]),
    ("delete", "overwrite", False, [2, 3, 4, 5]),
    ("append", "restore", False, [*NOW, 9]),
    ("restore", "append", False, [0, *NOW]),
    ("restore", "other delete", False, [0, *NOW]),
    ("vacuum", "restore", False, NOW),
    ("append", "purge", False, [*NOW, 9]),
    ("tag", "purge", False, NOW),
    ("purge", "append", False, [1, 2, 3, 5]),
    ("purge", "delete", False, [1, 2, 3, 5]),
    ("purge", "tag", False, [1, 2, 3, 5]),
]


@pytest.mark.parametrize(("first", "second", "both_commit", "expected"), RACES)
def test_of_two_writers_both_commit_or_the_later_fails_and_leaves_no_rows(
    local_place, first, second, both_commit, expected
):
    ds = delete(build(range(6), local_place), 0)
    with just_before(is_commit, lambda: ACTIONS[first](ds, local_place)):
        if both_commit:
            ACTIONS[second](ds, local_place)
        else:
            with pytest.raises(ConflictError, match="was not committed"):
                ACTIONS[second](ds, local_place)
    assert ids(opened(local_place)) == ids_in_glob(local_place) == expected
    ip.vacuum(ds, older_than=0)
    for entry in ip.history(ds):
        assert ip.verify(opened(local_place, entry["snapshot"]), **SYNC)["ok"]


def test_a_tag_that_comes_just_before_an_overwrite_or_a_vacuum_keeps_its_rows(local_place):
    first = build([0, 1], local_place)
    with just_before(is_commit, lambda: ip.tag(first, "v1")):
        second = build([2], local_place, mode="overwrite")
    build([3], local_place, mode="overwrite")
    with just_before(is_commit, lambda: ip.tag(second, "v2")):
        ip.vacuum(first, keep_history=0)
    assert [ids(opened(local_place, name)) for name in ("v1", "v2")] == [[0, 1], [2]]


def test_the_commands_take_numbers_and_tags(local_place):
    first = build(range(4), local_place)
    assert "Tagged snapshot 1 as 'v1'" in run("tag", local_place, "v1").output
    with_scores(delete(first, 2))
    assert facts("history", local_place) == ip.history(local_place.url)
    assert "v1" in run("history", local_place).output
    assert facts("info", local_place, "--snapshot", "v1")["rows"] == 4
    assert facts("verify", local_place) == ip.verify(local_place.url, **SYNC)
    assert "people/person-002.jpg" in run("diff", local_place, "v1", 3).output
    assert facts("diff", local_place, "v1")["added_columns"] == ["score"]

    before = contents(local_place)
    assert facts("restore", local_place, "v1", "--dry-run")["added"] == 1
    assert "Would remove" in run("tag", local_place, "v1", "--remove", "--dry-run").output
    assert "Would end 2 snapshots" in run("vacuum", local_place, "--keep-history", 0, "--dry-run").output
    assert "no tag 'v2'" in run("restore", local_place, "v2", status=1).output
    assert contents(local_place) == before
    assert "as snapshot 5" in run("restore", local_place, "v1").output
    assert facts("tag", local_place, "v1", "--remove")["snapshot"] == 1
    assert ids(opened(local_place)) == [0, 1, 2, 3]
