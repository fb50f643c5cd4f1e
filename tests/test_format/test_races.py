"""Writers that meet: each commits whole, or fails and leaves nothing."""

import errno
import os
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from support.faults import (
    assert_no_litter,
    facts,
    ids_in,
    intercepted,
    is_commit,
    is_receipt,
    just_before,
    kill,
    write,
)
from support.services import Place

import imgparquet as ip
from imgparquet._build import stages
from imgparquet.errors import ConflictError, ImgParquetWarning

WRITERS = 8
MOMENTS = {
    "first file": lambda operation, paths: operation == "open to write" and ".staged" in paths,
    "receipt": is_receipt,
    "move": lambda operation, paths: "part-" in paths,
    "commit": is_commit,
}


def race(place, mode, writers=WRITERS):
    """Run builds, held until all are about to create the same snapshot. Return what each raised."""
    barrier, waited = threading.Barrier(writers, timeout=120), set()

    def line_up(operation, paths, call):
        if is_commit(operation, paths) and threading.get_ident() not in waited:
            waited.add(threading.get_ident())
            barrier.wait()
        return call()

    with intercepted(line_up), ThreadPoolExecutor(writers) as pool:
        builds = [
            pool.submit(write, [2 * n, 2 * n + 1], place, mode=mode, num_files=1) for n in range(writers)
        ]
    assert len(waited) == writers
    return [build.exception() for build in builds]


@pytest.mark.parametrize("old", [[], [100]], ids=["empty", "existing"])
def test_eight_racing_appends_all_commit_once(place, old):
    if old:
        write(old, place)
    assert race(place, "append") == [None] * WRITERS
    assert ids_in(place) == [*range(2 * WRITERS), *old]
    assert facts("info", place)["snapshot"] == WRITERS + len(old)
    assert_no_litter(place)


@pytest.mark.filterwarnings("ignore:.*must be the only writer")
@pytest.mark.parametrize("backend", ["azure", "gcs", "exfat"])
def test_racing_appends_all_commit_on_the_emulators_and_on_exfat(backend, request):
    place = request.getfixturevalue(backend).new_folder()
    assert race(place, "append", writers=4) == [None] * 4
    assert ids_in(place) == list(range(8))


def test_eight_racing_appends_need_no_hard_links(local_place, monkeypatch):
    def refuse(source, target):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, "link", refuse)
    assert race(local_place, "append") == [None] * WRITERS
    assert ids_in(local_place) == list(range(2 * WRITERS))


@pytest.fixture
def careless_s3(s3_place, monkeypatch):
    """MinIO as a server that ignores the condition on a PUT."""
    pipe_file = type(s3_place.fs)._pipe_file

    async def unconditionally(self, path, data, *args, mode=None, **kwargs):
        return await pipe_file(self, path, data, *args, **kwargs)

    monkeypatch.setattr(type(s3_place.fs), "_pipe_file", unconditionally)
    # Each filesystem binds its methods when it is made.
    return Place(s3_place.url, {**s3_place.storage_options, "default_block_size": 6 * 2**20})


@pytest.mark.filterwarnings("error::imgparquet.errors.ImgParquetWarning")
@pytest.mark.parametrize("prefix", ["simplecache::", "filecache::", "dir://inner::"])
def test_racing_appends_through_a_chained_url_all_commit(s3_place, prefix):
    place = Place(prefix + s3_place.url, {"s3": s3_place.storage_options})
    assert race(place, "append", writers=3) == [None] * 3
    assert ids_in(place) == list(range(6))


def test_a_chained_url_sees_another_writers_commit(s3_place):
    chained = Place(f"dir://inner::{s3_place.url}", {"s3": s3_place.storage_options})
    direct = Place(s3_place.join("inner"), s3_place.storage_options)
    write([0], chained)
    assert ids_in(chained) == [0]
    write([1], direct, mode="append")
    assert ids_in(chained) == [0, 1]
    with just_before(is_commit, lambda: write([2], direct, mode="append")):
        write([3], chained, mode="append")
    assert ids_in(direct) == [0, 1, 2, 3]


def test_racing_appends_all_commit_on_a_server_that_ignores_preconditions(careless_s3):
    with pytest.warns(ImgParquetWarning, match="ignores the condition"):
        assert race(careless_s3, "append", writers=4) == [None] * 4
    assert ids_in(careless_s3) == list(range(8))
    assert_no_litter(careless_s3)


def test_racing_writers_agree_where_the_driver_has_no_atomic_create():
    appended, created = (Place(f"memory://{uuid.uuid4().hex}") for _ in range(2))
    assert race(appended, "append") == [None] * WRITERS
    assert ids_in(appended) == list(range(2 * WRITERS))
    errors = race(created, "create")
    assert sum(isinstance(error, ConflictError) for error in errors) == WRITERS - 1
    assert ids_in(created) == [2 * errors.index(None), 2 * errors.index(None) + 1]


@pytest.mark.filterwarnings("ignore:Nothing was written")
@pytest.mark.parametrize("votes", range(1, 4))
def test_a_writer_that_dies_in_an_election_blocks_nobody_and_commits_at_most_once(votes):
    place = Place(f"memory://{uuid.uuid4().hex}")
    kill(lambda: write([0], place, mode="append"), is_commit, votes)
    write([1], place, mode="append")
    write([0], place, mode="append", resume=True)
    assert ids_in(place) == [0, 1]


def test_of_eight_racing_creates_one_wins_and_the_rest_leave_nothing(place):
    errors = race(place, "create")
    assert sum(isinstance(error, ConflictError) for error in errors) == WRITERS - 1
    winner = errors.index(None)
    assert ids_in(place) == [2 * winner, 2 * winner + 1]
    assert_no_litter(place)


@pytest.mark.parametrize(
    ("loser", "winner", "rows"), [("append", "overwrite", [5]), ("overwrite", "append", [0, 5])]
)
def test_of_an_append_and_an_overwrite_the_later_fails(place, loser, winner, rows):
    write([0], place)
    with (
        just_before(is_commit, lambda: write([5], place, mode=winner)),
        pytest.raises(ConflictError, match=f"another writer's {winner} came first"),
    ):
        write([1, 2], place, mode=loser)
    assert ids_in(place) == rows
    assert_no_litter(place)


def test_racing_appends_never_give_one_class_number_two_names(local_place, photos):
    def append(name):
        source = ip.from_images(photos / "cat/*-000.jpg", root=photos, labels="folder", size=8)
        if name != "cat":
            (photos / name).mkdir()
            (photos / name / "1.jpg").write_bytes((photos / "cat/cat-000.jpg").read_bytes())
            source = ip.from_images(photos / name / "*.jpg", root=photos, labels="folder", size=8)
        return write(source, local_place, mode="append")

    append("cat")
    with just_before(is_commit, lambda: append("emu")), pytest.raises(ConflictError, match="class numbers"):
        append("fox")
    ds = ip.open_dataset(local_place.url)
    assert (ds.classes, ds[:]["label"].tolist()) == (["cat", "emu"], [0, 1])
    assert_no_litter(local_place)


def test_racing_first_appends_with_different_fields_do_not_mix(local_place):
    other = ip.from_arrays(id=np.array([0.5]))
    with (
        just_before(is_commit, lambda: write([5], local_place, mode="append")),
        pytest.raises(ConflictError, match="different schema"),
    ):
        write(other, local_place, mode="append")
    assert ids_in(local_place) == [5]


def test_a_vacuum_spares_a_live_build_whose_files_are_already_in_place(place):
    reports = []
    with just_before(is_commit, lambda: reports.append(facts("vacuum", place))):
        write([1, 2], place, num_files=1)
    assert (len(reports[0]["spared"]), reports[0]["files"]) == (1, [])
    assert ids_in(place) == [1, 2]


@pytest.mark.parametrize(("backend", "moment"), [*product(["local", "s3"], MOMENTS), ("hdfs", "move")])
def test_a_live_build_that_a_vacuum_abandons_never_commits(request, backend, moment):
    place = request.getfixturevalue(f"{backend}_place")
    write([0], place)
    with (
        just_before(MOMENTS[moment], lambda: facts("vacuum", place, "--older-than", 0)),
        pytest.raises(ConflictError, match="vacuum"),
    ):
        write([1, 2], place, mode="append", num_files=1)
    assert ids_in(place) == [0]
    assert_no_litter(place)


def test_a_build_that_commits_just_before_a_vacuum_keeps_its_files(place):
    kill(lambda: write([1, 2], place), is_commit)
    with just_before(is_commit, lambda: write([1, 2], place, resume=True)):
        assert facts("vacuum", place, "--older-than", 0)["abandoned"] == []
    assert ids_in(place) == [1, 2]
    assert_no_litter(place)


def test_a_vacuum_keeps_the_rows_of_an_append_that_commits_just_before_it(place):
    write([0], place)
    kill(lambda: write([1], place, mode="append"), is_commit)
    with just_before(is_commit, lambda: write([2], place, mode="append")):
        assert len(facts("vacuum", place, "--older-than", 0)["abandoned"]) == 1
    assert [each["operation"] for each in facts("info", place)["snapshots"]] == ["create", "append", "vacuum"]
    assert ids_in(place) == [0, 2]
    assert_no_litter(place)


def test_a_vacuum_takes_builds_idle_for_a_week_and_spares_one_that_is_starting(local_place):
    kill(lambda: write([1, 2], local_place), is_receipt, 1)
    (old,) = Path(local_place.url).glob("_imgparquet/build-*")
    for path in [old, *old.iterdir()]:
        os.utime(path, (0, time.time() - 8 * 86_400))
    (old.parent / "build-00000000000000ff").mkdir()
    report = facts("vacuum", local_place)
    assert (report["abandoned"], report["spared"]) == (
        [old.name.removeprefix("build-")],
        ["00000000000000ff"],
    )
    assert ids_in(local_place) is None
    write([3], local_place)
    assert ids_in(local_place) == [3]


def test_a_task_that_runs_twice_adds_its_rows_once(place, monkeypatch):
    write_slice, runs = stages.write_slice, []

    def twice(*arguments):
        runs.append(arguments)
        write_slice(*arguments)
        return write_slice(*arguments)

    monkeypatch.setattr(stages, "write_slice", twice)
    write(range(4), place)
    assert (len(runs), ids_in(place)) == (2, [0, 1, 2, 3])
    with pytest.raises(ConflictError):
        write_slice(*runs[0])  # a straggler, after the commit
    assert_no_litter(place)


@pytest.mark.parametrize("moment", ["move", "commit"])
def test_two_processes_that_finish_one_build_add_its_rows_once(local_place, moment):
    with just_before(MOMENTS[moment], lambda: write([1, 2], local_place, mode="append", resume=True)):
        assert write([1, 2], local_place, mode="append").snapshot == 1
    assert ids_in(local_place) == [1, 2]
    assert_no_litter(local_place)


def test_a_build_that_another_process_finished_is_not_told_to_run_again(local_place):
    with (
        just_before(is_receipt, lambda: write([1, 2], local_place, mode="append", resume=True)),
        pytest.raises(ConflictError, match="All its rows are there"),
    ):
        write([1, 2], local_place, mode="append")
    assert ids_in(local_place) == [1, 2]
