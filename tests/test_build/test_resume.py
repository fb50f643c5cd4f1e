"""A build that was killed or interrupted continues where it stopped, and only if nothing has changed."""

import os
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from support import slow_build
from support.faults import (
    assert_no_litter,
    facts,
    ids_in,
    intercepted,
    is_commit,
    is_receipt,
    kill,
    numbered,
    staged_by,
    write,
)
from support.services import Place
from support.slow_build import ROWS, held_at_nine_tenths, started, wait_until

import imgparquet as ip
from imgparquet._cli import main
from imgparquet.errors import AlreadyExistsError, ConflictError


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["kill -9", "Ctrl-C"])
def test_a_build_stopped_at_nine_tenths_leaves_no_worker_and_redoes_one_task(tmp_path, stop):
    with held_at_nine_tenths(tmp_path) as (client, _):
        children = psutil.Process(client.pid).children(recursive=True)
        # A terminal sends Ctrl-C to the workers too.
        (os.killpg if stop == signal.SIGINT else os.kill)(client.pid, stop)
        assert client.wait(120) == -stop  # while the last task is still held
        wait_until(lambda: all(map(has_ended, children)))
    assert len(children) >= 2
    assert list((tmp_path / "temporary").iterdir()) == []
    if stop == signal.SIGINT:
        said = (tmp_path / "stderr").read_text()
        assert (said.count("KeyboardInterrupt"), said.count("resume=True")) == (1, 1), said
    place = Place(str(tmp_path / "ds"))
    assert ids_in(place) is None

    ds = slow_build.build(tmp_path, resume=True, scheduler="sync")
    assert ds[:]["id"].tolist() == ROWS
    assert [row for row, _ in started(tmp_path)] == [*ROWS, 9]
    assert_no_litter(place)


def test_a_build_outlives_a_killed_local_worker(tmp_path):
    with held_at_nine_tenths(tmp_path) as (client, worker):
        os.kill(worker, signal.SIGKILL)
        (tmp_path / "hold").unlink()
        assert client.wait(120) == 0, (tmp_path / "stderr").read_text()
    assert ip.open_dataset(tmp_path / "ds")[:]["id"].tolist() == ROWS
    assert [row for row, _ in started(tmp_path)] == [*ROWS, 9]
    assert_no_litter(Place(str(tmp_path / "ds")))


def test_ctrl_c_on_the_command_line_says_how_to_continue(photos, tmp_path):
    command = ["build", str(photos), str(tmp_path / "ds"), "--size=8", "--num-files=4", "--workers=1"]

    def interrupt_the_third_task(operation, paths, call):
        if is_receipt(operation, paths) and len(list(tmp_path.glob("ds/*/*/receipt-*"))) == 2:
            raise KeyboardInterrupt
        return call()

    with intercepted(interrupt_the_third_task):
        result = CliRunner().invoke(main, command)
    assert (result.exit_code, "--resume" in result.stderr, "Traceback" in result.stderr) == (130, True, False)
    assert staged_by(lambda: CliRunner().invoke(main, [*command, "--resume"])) == 2
    assert len(set(ip.open_dataset(tmp_path / "ds")[:]["path"])) == 40
    assert "Nothing to do" in CliRunner().invoke(main, [*command, "--resume"]).stdout


def test_a_resumed_build_equals_an_undisturbed_one_rejections_included(place, photos, tmp_path):
    for number in range(4):
        (photos / f"cat/broken-{number}.jpg").write_bytes(b"not a JPEG")
    source = ip.from_images(photos, labels="folder", size=8)
    kill(lambda: write(source, place, num_files=3), is_receipt, 2)
    with pytest.warns(ip.errors.ImgParquetWarning, match="Rejected 4"):
        assert staged_by(lambda: write(source, place, num_files=3, resume=True)) == 1
        expected = write(source, Place(str(tmp_path / "whole")), num_files=3)
    ds = ip.open_dataset(place.url, storage_options=place.storage_options)
    np.testing.assert_equal(ds[:], expected[:])
    assert ds.rejected() == expected.rejected()


def rewrite_in_place(path):
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, (0, path.stat().st_mtime + 1))


def adding(amount):
    return lambda row: {**row, "extra": amount}


CHANGES = {
    "added file": ("inputs", lambda photos: {"_": (photos / "cat/new.jpg").write_bytes(b"new")}),
    "deleted file": ("inputs", lambda photos: {"_": (photos / "cat/cat-003.jpg").unlink()}),
    "rewritten file": ("inputs", lambda photos: {"_": rewrite_in_place(photos / "cat/cat-003.jpg")}),
    "classes": ("labels", lambda photos: {"classes": ["dog", "cat"]}),
    "size": ("image options", lambda photos: {"size": 9}),
    "seed": ("image options", lambda photos: {"seed": 1}),
    "function's code": ("functions", lambda photos: {"function": lambda row: {**row, "extra": 1, "more": 2}}),
    "function's constant": ("functions", lambda photos: {"function": adding(2)}),
    "num_files": ("num_files", lambda photos: {"num_files": 3}),
    "compression": ("compression", lambda photos: {"compression": "zstd"}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_resume_names_what_has_changed_and_keeps_the_work(local_place, photos, change):
    def build(*, classes=None, size=8, seed=0, function=None, _=None, **options):
        source = ip.from_images(photos, labels="folder", classes=classes, size=size, seed=seed)
        return write(source.map(function or adding(1)), local_place, **options)

    kill(build, is_receipt, 1)
    named, apply = CHANGES[change]
    with pytest.raises(ConflictError, match=f"have changed since: .*{named}"):
        build(**apply(photos), resume=True)
    assert [each["tasks_done"] for each in facts("info", local_place)["unfinished_builds"]] == [1]


def test_a_resume_starts_what_never_began_and_repeats_nothing_that_committed(local_place):
    assert write([0, 1], local_place, resume=True).snapshot == 1
    write([2, 3], local_place, mode="append")
    assert staged_by(lambda: write([0, 1], local_place, resume=True)) == 0
    assert staged_by(lambda: write([2, 3], local_place, mode="append", resume=True)) == 0
    with pytest.raises(AlreadyExistsError):
        write([4], local_place, resume=True)
    assert ids_in(local_place) == [0, 1, 2, 3]


def test_rows_that_a_second_run_committed_are_not_added_again_by_a_resume(local_place):
    kill(lambda: write([0, 1], local_place, mode="append"), is_commit)
    write([0, 1], local_place, mode="append")
    write([0, 1], local_place, mode="append", resume=True)
    assert ids_in(local_place) == [0, 1]


def test_a_resume_picks_the_attempt_that_got_furthest(local_place):
    for done in (1, 0, 3, 2):
        kill(lambda: write(range(4), local_place, num_files=4), is_receipt, done)
    assert staged_by(lambda: write(range(4), local_place, num_files=4, resume=True)) == 1


def test_a_resumed_append_joins_the_appends_that_came_between(local_place):
    kill(lambda: write([0, 1], local_place, mode="append"), is_receipt, 1)
    write([5], local_place, mode="append")
    assert write([0, 1], local_place, mode="append", resume=True)[:]["id"].tolist() == [5, 0, 1]


def test_a_resume_redoes_the_task_whose_staged_file_was_deleted(local_place):
    kill(lambda: write(numbered([0, 1]), local_place), is_receipt, 1)
    for path in Path(local_place.url).glob("*/*/*.staged"):
        path.unlink()
    assert staged_by(lambda: write([0, 1], local_place, resume=True)) == 2
    assert ids_in(local_place) == [0, 1]
