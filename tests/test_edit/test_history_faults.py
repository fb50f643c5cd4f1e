"""A crash at any storage call of a tag, a restore, a vacuum or a purge loses nothing, and a vacuum finishes it."""

import errno
import os

import pytest
from support.faults import files_in, intercepted, is_commit, is_receipt, kill
from support.histories import SYNC, build, delete, ids, ids_in_glob, opened, traces_of, with_scores
from test_format.test_faults import Story, sweep

import imgparquet as ip

pytestmark = pytest.mark.filterwarnings("ignore:The .* is committed")

FIRST, NOW = [0, 1, 2, 3], [1, 2, 3]


def edited(place):
    delete(with_scores(build(FIRST, place)), 0)


STORIES = {
    "tag": Story(edited, lambda place: ip.tag(opened(place, 1), "v1"), NOW, NOW),
    "restore": Story(edited, lambda place: ip.restore(opened(place, 2)), NOW, FIRST),
    "overwrite": Story(edited, lambda place: build([7], place, mode="overwrite", num_files=1), NOW, [7]),
    "vacuum": Story(edited, lambda place: ip.vacuum(opened(place), keep_history=0), NOW, NOW),
    "purge": Story(edited, lambda place: delete(opened(place), 1, purge=True), NOW, [2, 3]),
}
SWEEPS = [
    ("local", "purge", "kill"),
    *(pytest.param("local", story, "kill", marks=pytest.mark.slow) for story in STORIES if story != "purge"),
    *(pytest.param("local", story, "lost reply", marks=pytest.mark.slow) for story in ("restore", "purge")),
    pytest.param("s3", "restore", "kill", marks=pytest.mark.slow),
]


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def assert_history_is_whole(place):
    for entry in ip.history(opened(place)):
        ds = opened(place, entry["snapshot"])
        assert len(ds[:]["id"]) == entry["rows"]


@pytest.mark.parametrize(("backend", "name", "kind"), SWEEPS)
def test_a_fault_at_any_call_leaves_the_old_rows_or_the_new_and_all_that_history_lists(
    request, backend, name, kind
):
    def check(story, place, rows):
        assert_history_is_whole(place)
        ds = opened(place)
        ip.vacuum(ds, older_than=0)
        assert ids(opened(place)) == ids_in_glob(place) == rows
        assert_history_is_whole(place)
        assert not [file for file in files_in(place) if "/build-" in file or ".draft-" in file]
        if name == "purge":
            assert bool(traces_of(1, place)) == (rows == story.before)
            assert ip.verify(opened(place), **SYNC)["ok"]
        elif name == "vacuum" and ds.snapshot == 4:
            assert not [file for file in files_in(place) if "/retired/" in file]
        elif name != "vacuum":
            assert ids(opened(place, 1)) == FIRST

    seen = sweep(request.getfixturevalue(f"{backend}_place"), STORIES[name], kind, check)
    if kind == "kill":
        assert (seen[0], seen[-1]) == (STORIES[name].before, STORIES[name].after)


def is_deletion(operation, paths):
    return operation == "unlink" and paths.endswith(".parquet")


def test_any_later_commit_deletes_the_originals_that_a_killed_edit_left(local_place):
    ds = build(FIRST, local_place)
    kill(lambda: delete(ds, 0), is_deletion)
    assert ids_in_glob(local_place) == [0, 1, 1, 2, 3]
    ip.tag(ds, "v1")
    assert ids_in_glob(local_place) == NOW


def test_an_original_that_cannot_be_deleted_blocks_no_commit_and_goes_once_it_can(local_place):
    def in_use(operation, paths, call):
        if is_deletion(operation, paths):
            raise PermissionError(errno.EACCES, "in use")
        return call()

    ds = build(FIRST, local_place)
    with intercepted(in_use):
        ds = ip.tag(delete(ds, 0), "v1")
    assert 0 in ids_in_glob(local_place)
    build([4], local_place, mode="append")
    assert ids_in_glob(local_place) == [*NOW, 4]


def test_without_hard_links_files_are_retired_and_restored_by_copying(local_place, monkeypatch):
    def refuse(source, target):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    first = build(FIRST, local_place)
    delete(first, 0)
    assert ip.verify(ip.restore(first), **SYNC)["ok"]
    assert ids_in_glob(local_place) == FIRST


def test_a_vacuum_spares_the_retired_copy_of_a_current_file_which_any_edit_may_count_on(local_place):
    ds = build(FIRST, local_place)
    before = files_in(local_place)
    kill(lambda: delete(ds, 0), is_commit)
    assert ip.vacuum(ds)["files"] == []
    ip.vacuum(ds, older_than=0)
    copy, snapshot = sorted(set(files_in(local_place)) - set(before))
    assert (copy.endswith(".retired"), snapshot) == (True, "_imgparquet/snapshot-000002.json")
    build([7], local_place, mode="overwrite")
    assert ip.vacuum(ds)["files"] == [copy]


def test_a_vacuum_frees_a_disk_that_has_no_room_for_its_snapshot(local_place):
    ds = build(FIRST, local_place)
    kill(lambda: build([8, 9], local_place, mode="append"), is_receipt, 1)

    def full(operation, paths, call):
        if operation == "open to write" and any(name.endswith(".staged") for name in files_in(local_place)):
            raise OSError(errno.ENOSPC, "No space left on device")
        return call()

    with intercepted(full):
        assert len(ip.vacuum(ds, older_than=0)["abandoned"]) == 1
    assert not [name for name in files_in(local_place) if "/build-" in name]
