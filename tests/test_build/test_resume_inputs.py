"""`resume=True` takes no other input for the committed one, adds no row twice unwarned, and voices its doubts."""

import argparse
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import time
import warnings
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import TESTS
from support.faults import is_commit, is_receipt, kill, staged_by
from support.resume_inputs import SOURCES, Wrapper, closure, indexable, mapped

import imgparquet as ip
from imgparquet.errors import (
    AlreadyExistsError,
    ConflictError,
    ImgParquetWarning,
    SourceError,
    TooManyRejectedError,
)

pytestmark = pytest.mark.filterwarnings("error::imgparquet.errors.ImgParquetWarning")


def resume(source, url, mode="append", **options):
    return ip.write_dataset(source, url, mode=mode, resume=True, scheduler="sync", **options)


def values(ds):
    return ds[:]["v"].tolist()


def does_nothing():
    return pytest.warns(ImgParquetWarning, match="Nothing was written")


@pytest.mark.parametrize("kind", SOURCES)
def test_another_input_is_appended_and_the_same_is_not(tmp_path, kind):
    for shard in ([0, 1], [2, 3]):
        ds = resume(SOURCES[kind](shard), tmp_path)
    assert values(ds) == [0, 1, 2, 3]
    with does_nothing():
        assert staged_by(lambda: resume(SOURCES[kind]([0, 1]), tmp_path)) == 0


def test_each_input_is_known_again_in_another_process(tmp_path):
    def files_staged(hash_seed):
        append = f"lambda: resume_inputs.append_all({str(tmp_path)!r})"
        code = f"from support import faults, resume_inputs; print(faults.staged_by({append}))"
        path = os.pathsep.join([str(TESTS), *sys.path])
        environment = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": path}
        return int(subprocess.check_output([sys.executable, "-W", "ignore", "-c", code], env=environment))

    assert files_staged("1") >= len(SOURCES)
    assert files_staged("2") == 0


@pytest.mark.parametrize("limit", [2**28, 0], ids=["small", "too large to hash"])
def test_slices_of_one_memory_map_differ(tmp_path, monkeypatch, limit):
    monkeypatch.setattr("imgparquet._digests.captured._MAX_HASHED_MAP_BYTES", limit)
    np.save(tmp_path / "all.npy", np.arange(4))
    for part in (slice(0, 2), slice(2, 4), slice(0, 4, 2)):
        ds = resume(indexable(Wrapper(np.load(tmp_path / "all.npy", "r")[part])), tmp_path / "out")
    assert values(ds) == [0, 1, 2, 3, 0, 2]
    with does_nothing():
        resume(indexable(Wrapper(np.load(tmp_path / "all.npy", "r")[2:])), tmp_path / "out")


@pytest.mark.framework
def test_tensors_and_seeded_generators_differ(tmp_path):
    torch = pytest.importorskip("torch")
    for start in (0, 2):
        ds = resume(indexable(Wrapper(torch.arange(start, start + 2).bfloat16())), tmp_path / "tensors")
        rng = np.random.default_rng(start)
        drawn = resume(mapped(lambda row, rng=rng: {"v": rng.random()}), tmp_path / "drawn")
    assert (values(ds), len(set(values(drawn)))) == ([0, 1, 2, 3], 4)


@pytest.mark.parametrize("source_of", [lambda v: ip.from_arrays(v=v), lambda v: [{"v": v}]])
def test_lists_with_the_same_digits_differ(tmp_path, source_of):
    resume(source_of([1, 23]), tmp_path)
    assert np.ravel(resume(source_of([12, 3]), tmp_path)[:]["v"]).tolist() == [1, 23, 12, 3]


@pytest.mark.parametrize("joined", [True, False], ids=["join", "labels"])
def test_tables_with_the_same_digits_differ(photos, tmp_path, joined):
    files = sorted(photos.glob("cat/*"))[:2]
    for first, second in [(1, 23), (12, 3)]:
        table = tmp_path / "table.csv"
        table.write_text(f"path,label,v\n{files[0].name},0,{first}\n{files[1].name},1,{second}\n")
        source = ip.from_images(files, labels=None if joined else table, size=8, shuffle=False)
        with warnings.catch_warnings(action="ignore"):  # the images repeat
            ds = resume(source.join(table, on="path") if joined else source, tmp_path / "out")
    assert values(ds) == [1, 23, 12, 3]


def write_vectors(path, middle):
    """Whatever `middle` is, the file has the same size and the same end."""
    cells = np.arange(60_000.0).reshape(3, -1)
    cells[1] = middle
    table = pa.table({"n": [0, 1, 2], "v": list(cells)})
    pq.write_table(table, path, compression="none", use_dictionary=False)
    os.utime(path, (middle, middle))


def test_another_tools_file_that_was_rewritten_differs(tmp_path):
    for middle in (7, 8):
        write_vectors(tmp_path / "in.parquet", middle)
        ds = resume(ip.from_dataset(ip.open_dataset(tmp_path / "in.parquet")), tmp_path / "out")
    assert ds[[1, 4]]["v"][:, 0].tolist() == [7, 8]


def test_a_joined_parquet_table_that_was_rewritten_leaves_no_stale_arrays(tmp_path):
    (tmp_path / "table").mkdir()

    def build(middle=None):
        if middle:
            write_vectors(tmp_path / "table/part.parquet", middle)
        source = ip.from_arrays(n=np.array([1, 1])).join(tmp_path / "table", on="n")
        return resume(source, tmp_path / "out", num_files=2)[:]["v"][:, 0].tolist()

    kill(lambda: build(7), is_receipt, 1)
    with pytest.warns(ImgParquetWarning, match="not resumed.*the joined dataset"):
        assert build(8) == [8, 8]
    assert build(9) == [8, 8, 9, 9]
    with does_nothing():
        assert staged_by(build) == 0


def test_a_joined_dataset_counts_by_its_view_and_not_by_its_url(tmp_path):
    def build(ds):
        return values(resume(ip.from_arrays(n=np.array([0])).join(ds, on="n"), tmp_path / "out"))

    for first in (1, 3):
        shutil.rmtree(tmp_path / "table", ignore_errors=True)
        table = ip.write_dataset([{"n": 0, "v": [first]}, {"n": 0, "v": [first + 1]}], tmp_path / "table")
        written = [build(table.subset([row])) for row in (0, 1)]
    assert written[-1] == [[1], [2], [3], [4]]


def test_a_scripts_own_resume_flag_does_not_undo_its_work(tmp_path):
    def build(**flags):
        args = argparse.Namespace(**flags)
        return resume(mapped(lambda row: {"v": row["n"] + args.offsets[0]}), tmp_path, num_files=2)

    kill(lambda: build(offsets=[10], resume=False), is_receipt, 1)
    assert staged_by(lambda: build(offsets=[10], resume=True)) == 1
    assert values(build(offsets=[20], resume=True)) == [10, 11, 20, 21]


def test_a_changed_dict_never_gives_one_dataset_two_mappings(tmp_path):
    table = {0: 10, 1: 11}
    kill(lambda: resume(closure(table), tmp_path, num_files=2), is_receipt, 1)
    table.update({0: 20, 1: 21})
    with pytest.warns(
        ImgParquetWarning, match="not resumed.*contents of the map function <lambda> have changed"
    ):
        assert values(resume(closure(table), tmp_path, num_files=2)) == [20, 21]
    assert values(resume([{"v": 5}], tmp_path)) == [20, 21, 5]  # and the dead build is not in the way


def test_a_cache_that_the_build_itself_filled_changes_nothing(tmp_path):
    cache = {}
    source = mapped(lambda row: {"v": cache.setdefault(row["n"], row["n"])})
    kill(lambda: resume(source, tmp_path, num_files=2), is_receipt, 1)
    assert staged_by(lambda: resume(source, tmp_path, num_files=2)) == 1
    with does_nothing():
        assert staged_by(lambda: resume(source, tmp_path, num_files=2)) == 0


@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
def test_an_object_that_differs_but_gives_the_same_rows_commits_nothing(tmp_path, mode):
    def source(numbers):
        return indexable(Wrapper({"made": time.perf_counter_ns(), **dict(enumerate(numbers))}))

    resume(source([0, 1]), tmp_path, mode)
    with does_nothing():
        ds = resume(source([0, 1]), tmp_path, mode)
    assert (values(ds), ds.snapshot) == ([0, 1], 1)
    if mode == "create":
        with pytest.raises(AlreadyExistsError):
            resume(source([0, 9]), tmp_path, mode)
    else:
        assert values(resume(source([0, 9]), tmp_path, mode)) == [0, 1] * (mode == "append") + [0, 9]
    assert list(tmp_path.glob("_imgparquet/build-*")) == []


def test_a_lookalike_that_was_edited_is_not_taken_for_a_build_that_only_begins_as_it_does(tmp_path):
    def source(numbers):
        return indexable(Wrapper(dict(enumerate(numbers))))

    ds = resume(source([0, 1]), tmp_path, num_files=2)
    ip.delete_rows(ds.subset([1]), scheduler="sync")
    with pytest.warns(ImgParquetWarning, match="repeats rows"):
        assert values(resume(source([0, 9]), tmp_path, num_files=2)) == [0, 0, 9]


def test_a_lookalike_that_died_in_its_commit_is_finished(tmp_path):
    resume(indexable(Wrapper([0, 1])), tmp_path)
    kill(lambda: resume(indexable(Wrapper([2, 3])), tmp_path), is_commit)
    assert values(resume(indexable(Wrapper([2, 3])), tmp_path)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: sqlite3.connect(":memory:"), "Connection"),
        (np.random.default_rng, "random number generator"),
        (random.Random, "random number generator"),
    ],
)
def test_what_cannot_be_compared_is_named(tmp_path, make, name):
    def build():
        held = make()
        return resume(mapped(lambda row: {"v": row["n"] * (held is not None)}), tmp_path, num_files=2)

    doubt = f"cannot tell for certain.* the {name} in the map function"
    kill(build, is_receipt, 1)
    with pytest.warns(ImgParquetWarning, match=doubt):
        assert staged_by(build) == 1
    with does_nothing(), pytest.warns(ImgParquetWarning, match=doubt):
        assert values(build()) == [0, 1]


def test_open_files_differ_by_their_names(tmp_path):
    for name, data in {"a": [0, 1], "b": [2, 3]}.items():
        (tmp_path / name).write_bytes(bytes(data))
        with closing(open(tmp_path / name, "rb")) as file:
            ds = resume(
                indexable(Wrapper(file, lambda f, n: os.pread(f.fileno(), 1, n)[0])), tmp_path / "out"
            )
    assert values(ds) == [0, 1, 2, 3]


def test_an_iterator_is_said_to_be_beyond_telling(tmp_path):
    resume(iter([{"v": 0}]), tmp_path)
    with pytest.warns(ImgParquetWarning, match="cannot tell one iterator from another"):
        assert values(resume(iter([{"v": 1}]), tmp_path)) == [0, 1]
    kill(lambda: resume(iter([{"v": 2}]), tmp_path), is_commit)
    with pytest.raises(ConflictError, match="no telling whether an iterator"):
        resume(iter([{"v": 2}]), tmp_path)


GROWING = {
    "images": lambda photos: ip.from_images(photos, labels="folder", size=8),
    "originals": lambda photos: ip.from_images(photos, store="original"),
    "without paths": lambda photos: ip.from_images(photos, size=8).select("image"),
    "random map": lambda photos: ip.from_images(photos, size=8).map(
        lambda row: {**row, "image": row["image"] * random.random()}
    ),
    "arrays": lambda photos: ip.from_arrays(v=np.arange(len(list(photos.glob("*/*"))))),
}


@pytest.mark.parametrize("kind", GROWING)
def test_an_append_of_an_input_that_has_grown_says_that_it_repeats_rows(photos, tmp_path, kind):
    resume(GROWING[kind](photos), tmp_path / "out")
    shutil.copy(photos / "cat/cat-000.jpg", photos / "cat/new.jpg")
    with pytest.warns(ImgParquetWarning, match=r"repeats rows of .* 40 (paths|rows).*Snapshot 1 holds"):
        assert len(resume(GROWING[kind](photos), tmp_path / "out")) == 81


def test_other_images_of_the_same_names_are_no_repeats(photos, tmp_path):
    for file in photos.glob("*/*"):
        file.rename(file.with_name(file.name[4:]))
    for folder in ("cat", "dog"):
        ds = resume(ip.from_images(photos / folder, size=8), tmp_path / "out")
    assert len(ds) == 2 * len(set(ds[:]["path"])) == 40


@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
def test_a_run_that_gave_no_rows_is_not_in_the_way_of_the_next(tmp_path, mode):
    def build(count):
        return resume(
            ip.from_arrays(v=np.arange(count)).filter(lambda row: row["v"] > 1), tmp_path / "out", mode
        )

    for count in (0, 2):
        with pytest.raises(SourceError, match="no rows") as caught:
            build(count)
        assert not hasattr(caught.value, "__notes__") and not (tmp_path / "out").exists()
    assert values(build(3)) == [2]


def test_a_run_that_rejected_everything_is_not_in_the_way_of_the_next(photos, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jpg").write_bytes(b"still being copied")
    with pytest.raises(TooManyRejectedError):
        resume(ip.from_images(tmp_path / "in"), tmp_path / "out")
    shutil.copy(photos / "cat/cat-000.jpg", tmp_path / "in/a.jpg")
    assert len(resume(ip.from_images(tmp_path / "in"), tmp_path / "out")) == 1
