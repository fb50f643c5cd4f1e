"""Appending only what is new."""

import json
import os
import shutil
import warnings

import numpy as np
import pytest
from support.edited import animal, column, contents, having, write_animals
from support.faults import is_commit, is_receipt, just_before, kill
from support.shortcuts import run, write

import imgparquet as ip
from imgparquet._sources.fetching import FileFetcher
from imgparquet.errors import ColumnError, ConflictError, ImgParquetWarning, OptionError


@pytest.fixture
def fetched(monkeypatch):
    """The names of the images that builds in this process open."""
    names, fetch = [], FileFetcher.fetch

    def recording(self, files):
        names.extend(file.name for file in files)
        return fetch(self, files)

    monkeypatch.setattr(FileFetcher, "fetch", recording)
    return names


def top_up(photos, step=lambda source: source, labels="folder", **options):
    source = step(ip.from_images(photos, labels=labels, size=8))
    return write(source, photos.parent / "ds", **{"mode": "append", "skip_existing": True, **options})


def add_photo(photos, name):
    (photos / name).parent.mkdir(exist_ok=True)
    shutil.copy(photos / "cat/cat-000.jpg", photos / name)


def last_build(ds):
    with open(f"{ds.url}/_imgparquet/snapshot-{ds.snapshot:06d}.json") as file:
        return json.load(file)["builds"][-1]


def test_only_new_files_are_opened_and_the_rest_count_as_filtered(photos, fetched):
    first = top_up(photos)
    add_photo(photos, "ant/new.jpg")
    fetched.clear()
    ds = top_up(photos)
    assert (column(ds, "path"), fetched) == ([*column(first, "path"), "ant/new.jpg"], ["ant/new.jpg"])
    assert (ds.classes, ds[40]["label"], last_build(ds)["filtered"]) == (["cat", "dog", "ant"], 2, 40)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("resume", [False, True])
def test_nothing_new_is_success_and_commits_nothing(photos, fetched, resume):
    def same(source):
        return source.map(lambda row: row)

    before = contents(top_up(photos, same, resume=resume).url)
    fetched.clear()
    ds = top_up(photos, same, resume=resume)
    assert (len(ds), fetched, contents(ds.url)) == (40, [], before)


@pytest.mark.parametrize("purge", [False, True])
def test_deleted_rows_stay_deleted_until_an_overwrite(photos, purge):
    ds = top_up(photos)
    ds = ip.compact(ip.delete_rows(ds.subset(range(5)), purge=purge))
    assert (len(top_up(photos)), top_up(photos).snapshot) == (35, ds.snapshot)
    write(ip.from_dataset(ds.subset([0])), ds.url, mode="overwrite")
    assert len(top_up(photos)) == 40


def test_a_rejected_file_is_tried_again_only_once_it_has_changed(photos, fetched):
    broken = photos / "cat/broken.jpg"
    for count in (1, 2):
        broken.write_bytes(b"x" * count)
        with pytest.warns(ImgParquetWarning, match="Rejected 1 input"):
            ds = top_up(photos)
        assert [set(entry) for entry in ds.rejected()] == [{"path", "reason"}] * count
        fetched.clear()
        assert (top_up(photos).snapshot, fetched) == (ds.snapshot, [])
    add_photo(photos, "cat/broken.jpg")
    assert column(top_up(photos), "path")[40:] == ["cat/broken.jpg"]


@pytest.mark.parametrize("joined", [False, True])
def test_a_file_that_lacked_a_label_comes_in_once_it_has_one(photos, fetched, joined):
    table, paths = (
        photos.parent / "labels.csv",
        sorted(str(p.relative_to(photos)) for p in photos.glob("*/*")),
    )

    def build(listed):
        table.write_text("path,label\n" + "".join(f"{path},{path[:3]}\n" for path in listed))
        if joined:
            return top_up(photos, lambda source: source.join(table, on="path"), None)
        return top_up(photos, labels=table)

    with pytest.warns(ImgParquetWarning, match="Rejected 2 inputs"):
        build(paths[2:])
    fetched.clear()
    with warnings.catch_warnings(action="error"):
        assert (build(paths[2:]).snapshot, fetched) == (1, [])
        # The table need not list the rows that the dataset has.
        ds = build(paths[:1])
    assert (column(ds, "path")[38:], len(ds.rejected())) == (paths[:1], 2)


def test_any_source_is_filtered_by_the_named_column(tmp_path):
    ds = write_animals(tmp_path, range(6))
    ip.delete_rows(having(ds, 2))
    skipping = {"mode": "append", "skip_existing": "id"}
    assert column(write_animals(tmp_path, range(8), **skipping), "id") == [0, 1, 3, 4, 5, 6, 7]
    shifted = ip.from_arrays(id=np.arange(3, dtype=np.int8)).map(lambda row: animal(int(row["id"]) + 7))
    ds = write(shifted, tmp_path, **skipping)
    assert column(ds, "id")[-3:] == [7, 8, 9]
    before = contents(tmp_path)
    assert write(iter([animal(1)]), tmp_path, **skipping).snapshot == ds.snapshot
    assert contents(tmp_path) == before


@pytest.mark.filterwarnings("ignore:Rejected")
def test_a_column_of_the_label_table_is_known_before_fetching(photos, fetched):
    table = photos.parent / "labels.csv"
    table.write_text("path,label,serial\ncat-001.jpg,cat,1\n")
    top_up(photos / "cat", labels=table, skip_existing="serial", max_rejected=100)
    table.write_text("path,label,serial\ncat-002.jpg,cat,1\ncat-003.jpg,cat,2\n")
    fetched.clear()
    ds = top_up(photos / "cat", labels=table, skip_existing="serial", max_rejected=100)
    assert (column(ds, "serial"), fetched) == ([1, 2], ["cat-003.jpg"])


def test_a_function_that_changes_paths_is_matched_by_its_results_and_doubted_if_both_match(photos):
    def prefixed(source):
        return source.map(lambda row: row | {"path": f"2024/{row['path']}"})

    top_up(photos, prefixed)
    assert top_up(photos, prefixed).snapshot == 1
    assert len(top_up(photos)) == 80
    add_photo(photos, "cat/new.jpg")
    with pytest.warns(ImgParquetWarning, match="a function changed its path"):
        top_up(photos, prefixed)


def test_an_interrupted_append_resumes(photos, fetched):
    top_up(photos)
    for name in "ab":
        add_photo(photos, f"cat/{name}.jpg")
    fetched.clear()
    kill(lambda: top_up(photos, num_files=2), is_receipt, 1)
    assert (len(top_up(photos, num_files=2, resume=True)), len(fetched)) == (42, 3)


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_appends_of_the_same_keys_the_later_conflicts(tmp_path, exists):
    def append(*numbers):
        return write(list(map(animal, numbers)), tmp_path, mode="append", skip_existing=True)

    if exists:
        append(0)
    with just_before(is_commit, lambda: append(1, 2)), pytest.raises(ConflictError, match=r"'002\.jpg'"):
        append(2, 3)
    with just_before(is_commit, lambda: append(4)):
        ds = append(2, 3)
    assert column(ds, "id")[-4:] == [1, 2, 4, 3]


def test_a_key_that_cannot_serve_is_refused(tmp_path):
    write_animals(tmp_path / "ds")
    for name in ("nope", "image", "label", ""):
        for folder in ("ds", "new"):
            with pytest.raises(ColumnError, match=r"names each row.*Give it one of 'id', 'path'"):
                write(
                    [animal(1)],
                    tmp_path / folder,
                    mode="append",
                    skip_existing=name if folder == "ds" else "x",
                )
    with pytest.raises(OptionError, match='needs mode="append"'):
        write([animal(1)], tmp_path / "ds", skip_existing=True)
    assert not os.path.exists(tmp_path / "new")


def test_the_command_says_what_it_skipped(photos):
    build = ["build", photos, photos.parent / "ds", "--size=8", "--workers=1"]
    run(*build, "--skip-existing")
    assert "Nothing is new" in run(*build, "--append", "--skip-existing").stdout
    add_photo(photos, "cat/new.jpg")
    facts = json.loads(run(*build, "--skip-by=path", "--json").stdout)
    assert (facts["rows"], facts["filtered"], facts["total_rows"]) == (1, 40, 41)
    assert json.loads(run(*build, "--skip-existing", "--json").stdout)["rows"] == 0
    assert "cannot go with --overwrite" in run(*build, "--skip-existing", "--overwrite", status=2).stderr
