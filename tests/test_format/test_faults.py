"""Whichever storage call fails or is the last, a reader sees the old rows or the new, and a resume ends right."""

import errno
import itertools
import math
import os
import resource
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pytest
from support.faults import (
    READS,
    WRITES,
    Fault,
    Killed,
    assert_glob_sees_the_dataset,
    assert_no_litter,
    facts,
    files_in,
    ids_in,
    intercepted,
    is_commit,
    is_receipt,
    kill,
    write,
)

import imgparquet as ip
from imgparquet._format.vacuum import vacuum as vacuum_folder
from imgparquet._fs.urls import open_folder
from imgparquet.errors import StorageError

pytestmark = pytest.mark.filterwarnings("ignore:The build is committed")

OLD, NEW, DEAD = [0, 1], [10, 11, 12, 13], [90, 91]


class Story(NamedTuple):
    prepare: Callable
    act: Callable  # with again=True, it is what the user runs after a fault
    before: list | None
    after: list
    look: Callable = ids_in


def build(mode, **options):
    return lambda place, again=False: write(NEW, place, mode=mode, resume=again, **options)


def write_old(place):
    write(OLD, place, num_files=1)


def half_an_append(place):
    write_old(place)
    kill(lambda: build("append")(place), is_receipt, 1)


def dead_in_mid_commit(place):
    write_old(place)
    kill(lambda: write(DEAD, place, mode="append", num_files=1), is_commit)


def vacuum(place, again=False):
    vacuum_folder(open_folder(place.url, place.storage_options), idle_seconds=0, dry_run=False)


STORIES = {
    "create": Story(lambda place: None, build("create"), None, NEW),
    "create partitioned": Story(lambda place: None, build("create", partition_by="odd"), None, NEW),
    "append": Story(write_old, build("append"), OLD, OLD + NEW),
    "overwrite": Story(write_old, build("overwrite"), OLD, NEW),
    "resume": Story(half_an_append, lambda place, again=False: build("append")(place, True), OLD, OLD + NEW),
    "vacuum": Story(dead_in_mid_commit, vacuum, OLD, OLD),
}
KINDS = ["kill", "outage", "refusal", "blip", "lost reply"]
# Remote calls are slow, so by default each backend gets the sweeps that differ most from a local disk's.
SWEEPS = [
    sweep
    for sweep in itertools.product(["local", "s3", "hdfs"], STORIES, KINDS)
    if os.environ.get("IMGPARQUET_ALL_FAULTS") == "1"
    or (sweep[0] == "local" and (sweep[1] != "create partitioned" or sweep[2] == "kill"))
    or sweep[1:] in [("overwrite", "kill"), ("vacuum", "lost reply")]
    or sweep in [("s3", "vacuum", "kill"), ("s3", "create", "lost reply")]
]


def assert_no_call_was_missed(seen, place, before):
    """A sweep proves nothing about the calls that get past `intercepted`, so each change needs one that it saw."""

    def named_by(operations):
        return {path for operation, paths in seen if operation in operations for path in paths.split()}

    before, after = ({f"{place.path}/{name}" for name in names} for names in (before, files_in(place)))
    assert before != after
    assert after - before <= named_by(WRITES)
    removed = named_by({"unlink", "rmtree", "rm", "rm_file", "replace", "mv"})
    assert all(path in removed or os.path.dirname(path) in removed for path in before - after)
    assert named_by(READS)
    assert "://" in place.url or "fsync" in dict(seen)


def sweep(parent, story, kind, check):
    """Strike each call of the story in turn, in a folder of its own. Return the rows that each fault left."""
    # Dying before a read leaves what dying before the next write does, and a read's lost reply is a blip.
    counted = WRITES if kind in ("kill", "lost reply") else WRITES | READS
    faults = {}
    original = parent.new_folder()
    story.prepare(original)
    files = {name: original.fs.cat_file(f"{original.path}/{name}") for name in files_in(original)}

    def route(operation, paths, call):
        # An fsync names no path, but only a local disk has them, and its folders take one turn at a time.
        concerned = (fault for name, fault in list(faults.items()) if name in paths or operation == "fsync")
        fault = next(concerned, None)
        return fault(operation, paths, call) if fault else call()

    def strike(number):
        place = parent.new_folder()
        for name, data in files.items():
            open_folder(place.url, place.storage_options).write(name, data)
        name, succeeded = place.url.rpartition("/")[2], False
        fault = faults[name] = Fault(kind, number, lambda operation, paths: operation in counted)
        with suppress(Killed, StorageError):
            story.act(place)
            succeeded = True
        del faults[name]
        rows = story.look(place)
        assert rows == story.after or (rows == story.before and not succeeded), fault.struck
        # After a failed fsync, the kernel may have dropped the data, so asking again would prove nothing.
        if not fault.struck or (kind in ("blip", "lost reply") and not fault.struck.startswith("fsync")):
            assert succeeded, fault.struck
        if fault.struck:
            check(story, place, rows)
        else:
            assert_no_call_was_missed(fault.seen, place, files)
        return fault, rows

    with intercepted(route):
        calls = strike(math.inf)[0].calls
        # HDFS spends most of a write waiting, so its folders take their turns at the same time.
        with ThreadPoolExecutor(calls if parent.url.startswith("hdfs") else 1) as pool:
            seen = [rows for fault, rows in pool.map(strike, range(calls)) if fault.struck]
    assert len(seen) == calls > 3
    return seen


def resume_ends_right(story, place, rows):
    story.act(place, again=True)
    assert ids_in(place) == story.after
    assert_glob_sees_the_dataset(place)
    vacuum(place)
    assert_no_litter(place)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def no_hard_links(monkeypatch):
    def refuse(source, target):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)


@pytest.mark.parametrize(("backend", "story", "kind"), SWEEPS)
def test_a_fault_at_any_call_leaves_the_old_rows_or_the_new(request, backend, story, kind):
    story = STORIES[story]
    seen = sweep(request.getfixturevalue(f"{backend}_place"), story, kind, resume_ends_right)
    if kind == "kill":
        assert (seen[0], seen[-1]) == (story.before, story.after)


def test_without_hard_links_a_kill_at_any_call_leaves_whole_snapshots(local_place, no_hard_links):
    def check(story, place, rows):
        story.act(place, again=True)
        assert ids_in(place) == story.after
        assert_glob_sees_the_dataset(place)

    sweep(local_place, STORIES["append"], "kill", check)


def test_a_vacuum_in_place_of_a_resume_leaves_only_committed_rows(local_place):
    def check(story, place, rows):
        vacuum(place)
        assert ids_in(place) == rows
        assert_no_litter(place)

    sweep(local_place, STORIES["overwrite"], "kill", check)


def test_an_overwrite_deletes_what_a_killed_overwrite_before_it_could_not(local_place):
    write_old(local_place)
    kill(lambda: write(DEAD, local_place, mode="overwrite"), lambda _, paths: "000001.json" in paths, 1)
    assert ids_in(local_place) == DEAD
    write(NEW, local_place, mode="overwrite")
    assert_no_litter(local_place)


def test_a_commit_whose_outcome_stays_unknown_deletes_nothing_and_is_not_repeated(place):
    write_old(place)
    down = []

    def lose_the_reply_and_go_down(operation, paths, call):
        if not down:
            result = call()
            if not is_commit(operation, paths):
                return result
            down.append(True)
        raise ConnectionResetError("no answer")

    with intercepted(lose_the_reply_and_go_down), pytest.raises(StorageError) as caught:
        write(NEW, place, mode="append")
    assert "may or may not have committed" in caught.value.__notes__[0]
    assert ids_in(place) == OLD + NEW
    assert write(NEW, place, mode="append", resume=True).snapshot == 2
    assert ids_in(place) == OLD + NEW
    assert_glob_sees_the_dataset(place)


def test_flaky_storage_costs_no_row_and_makes_no_rejection(place, photos):
    paths = sorted(photos.glob("*/*-00[01].jpg"))
    place.fs.makedirs(f"{place.path}/photos", exist_ok=True)
    for path in paths:
        place.fs.pipe_file(f"{place.path}/photos/{path.name}", path.read_bytes())
    failed = set()

    def fail_each_call_once(operation, paths, call):
        if operation != "fsync" and ".draft-" not in paths and (operation, paths) not in failed:
            failed.add((operation, paths))
            raise TimeoutError("timed out")
        return call()

    options = {"storage_options": place.storage_options}
    with intercepted(fail_each_call_once):
        source = ip.from_images(place.join("photos"), size=8, shuffle=False, **options)
        ds = ip.write_dataset(source, place.join("ds"), scheduler="sync", **options)
        rows = ds[:]
    assert ds.rejected() == []
    assert rows["path"].tolist() == [path.name for path in paths]
    expected = [ip.decode_image(path.read_bytes(), size=8) for path in paths]
    np.testing.assert_array_equal(rows["image"], expected)
    assert len(failed) > 10


@pytest.mark.parametrize("backend", ["s3", "hdfs"])
@pytest.mark.parametrize("unreachable", ["photos/b", "b/2.jpg"])
def test_an_input_that_stays_unreachable_fails_the_build(request, backend, unreachable, photos, tmp_path):
    place = request.getfixturevalue(f"{backend}_place")
    for name in ("a/1.jpg", "b/2.jpg"):
        place.fs.pipe_file(f"{place.path}/photos/{name}", (photos / "cat/cat-000.jpg").read_bytes())

    def time_out(operation, paths, call):
        if paths.endswith(unreachable) or (operation == "call_s3" and unreachable == "photos/b"):
            raise TimeoutError("timed out")
        return call()

    source = ip.from_images(place.join("photos"), storage_options=place.storage_options)
    with intercepted(time_out), pytest.raises(StorageError, match=r"photos.*timed out"):
        ip.write_dataset(source, tmp_path / "ds", scheduler="sync")
    assert not (tmp_path / "ds").exists()


def test_a_full_disk_is_named_at_once_and_a_resume_carries_on(local_place, monkeypatch):
    write_old(local_place)
    staged = []

    def fill_up(operation, paths, call):
        staged.extend([paths] * (operation == "open to write" and paths.endswith(".staged wb")))
        return open("/dev/full", "wb") if staged[1:] and operation == "open to write" else call()

    with intercepted(fill_up), pytest.raises(StorageError, match=r"No space left.*Free some space") as caught:
        write(NEW, local_place, mode="append")
    assert "resume=True" in caught.value.__notes__[-1]
    assert (len(staged), ids_in(local_place)) == (2, OLD)
    assert facts("info", local_place)["unfinished_builds"][0]["tasks_done"] == 1
    write(NEW, local_place, mode="append", resume=True)
    assert ids_in(local_place) == OLD + NEW
    assert_no_litter(local_place)


def test_a_write_that_stops_midway_names_the_disk_that_refused_it(place, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    source = ip.from_arrays(id=np.arange(64), image=np.zeros((64, 2**20), np.uint8))
    disk = tmp_path if "://" in place.url else place.url
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20 * 2**20, limits[1]))
    try:
        with pytest.raises(StorageError, match=f"{disk}.*File too large"):
            write(source, place)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ids_in(place) is None
    assert_no_litter(place)
