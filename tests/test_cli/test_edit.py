"""The commands that edit."""

import json

import pytest
from support.edited import by_id, column, contents, data_files, write_animals
from support.shortcuts import run

import imgparquet as ip


@pytest.fixture
def url(tmp_path):
    return write_animals(tmp_path / "ds").url


def test_delete_takes_filters_or_a_list(url, tmp_path):
    assert "Deleted 4 rows" in run("delete", url, "--where", "label=cat", "--where", "id<12").stdout
    (tmp_path / "bad.txt").write_text("001.jpg\n002.jpg\n")
    (tmp_path / "bad.csv").write_text("id,why\n4,dark\n4,blurred\n")
    assert "Deleted 2 rows" in run("delete", url, "--table", tmp_path / "bad.txt").stdout
    facts = json.loads(run("delete", url, "--table", tmp_path / "bad.csv", "--on=id", "--json").stdout)
    assert (facts["rows"], facts["files"], facts["snapshot"]) == (1, 1, 4)
    assert column(ip.open_dataset(url), "id")[:5] == [5, 7, 8, 10, 11]
    assert "line 1: no row" in run("delete", url, "--table", tmp_path / "bad.txt", status=1).stderr
    assert "No row matches" in run("delete", url, "--where", "id=1").stdout


def test_a_list_needs_no_header_and_its_first_key_is_never_taken_for_one(url, tmp_path):
    (keys := tmp_path / "keys.txt").write_text("4\n5\n")
    assert "Deleted 2 rows" in run("delete", url, "--table", keys, "--on=id").stdout
    run("update", url, "--where=id=1", "--set=path=scan")
    keys.write_text("scan\n002.jpg\n003.jpg\n")
    assert "looks like a header but is the path" in run("delete", url, "--table", keys, status=1).stderr


def test_a_list_that_is_run_twice_deletes_no_namesake(url, tmp_path):
    run("update", url, "--where=id=1", "--set=path=other/002.jpg")
    (keys := tmp_path / "keys.txt").write_text("002.jpg\n")
    run("delete", url, "--table", keys)
    assert "no row" in run("delete", url, "--table", keys, status=1).stderr
    assert column(ip.open_dataset(url), "id")[:3] == [0, 1, 3]


def test_a_filter_says_that_it_picks_nulls_too(url):
    ip.add_columns(ip.open_dataset(url).subset([0, 1]), {"checked": [True, False]})
    result = run("delete", url, "--where=checked!=true", "--dry-run")
    assert "Would delete 23 rows" in result.stdout and "also picks 22 rows with no checked" in result.stderr


def test_delete_purges_rows_that_were_deleted_before(url):
    run("delete", url, "--where=id=5")
    assert "add --snapshot" in run("delete", url, "--where=id=5", "--purge").stderr
    assert "ends snapshots  1" in run("delete", url, "--where=id=5", "--purge", "--snapshot=1").stdout
    assert not any(b"005.jpg" in data for data in contents(url).values())


def test_update_takes_values_or_a_table(url, tmp_path):
    said = run("update", url, "--where=id=1,2", "--set", "label='fox'", "--set", "path = 007").stdout
    assert "Updated 2 rows" in said and "new classes  'fox'" in said
    (tmp_path / "fixes.csv").write_text("path,label\n004.jpg,fox\n")
    run("update", url, "--table", tmp_path / "fixes.csv")
    ds = ip.open_dataset(url)
    assert (column(ds, "label")[:5], column(ds, "path")[1]) == ([0, 3, 3, 0, 3], "007")


def test_columns_come_from_a_table_and_go_by_name(url, tmp_path):
    (tmp_path / "more.csv").write_text("id,score,note\n3,0.5,a\n4,1,b\n")
    assert (
        "Added 'score', 'note'" in run("add-columns", url, "--table", tmp_path / "more.csv", "--on=id").stdout
    )
    run("update", url, "--where=id=4", "--set=score=")
    assert "Dropped 'note', 'image'" in run("drop-columns", url, "note,image").stdout
    assert "Compacted 3 files into 1" in run("compact", url).stdout
    assert "nothing to merge" in run("compact", url).stdout
    assert by_id(ip.open_dataset(url), "score") == dict.fromkeys(range(24)) | {3: 0.5}
    assert len(data_files(url)) == 1


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["delete", "--where=id=1,20"], ["Would delete 2 rows", "in 2 files", "'001.jpg', '020.jpg'"]),
        (["delete", "--where=id=1", "--purge"], ["Would purge 1 row", "ends snapshots  1"]),
        (["update", "--where=id=1", "--set=label=fox"], ["Would update 1 row", "'fox'", "'001.jpg'"]),
        (["drop-columns", "path"], ["Would drop 'path'", "in 3 files"]),
        (["compact"], ["Would compact 3 files into 1"]),
    ],
)
def test_a_dry_run_says_what_would_happen_and_changes_nothing(url, words, said):
    before, (command, *flags) = contents(url), words
    output = run(command, url, *flags, "--dry-run").stdout
    assert all(phrase in output for phrase in said), output
    assert json.loads(run(command, url, *flags, "--dry-run", "--json").stdout)["dry_run"]
    assert contents(url) == before


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["delete"], 2, "Say which rows"),
        (["delete", "--purge"], 2, "Say which rows"),
        (["delete", "--where="], 1, "is not a filter"),
        (["delete", "--where=path!=00*.jpg"], 1, "spares none of the 24 rows"),
        (["delete", "--where=label=cat", "--where=path!=000.jpg AND id<5"], 1, "several filters"),
        (["delete", "--where=path!=000.jpg,id<5"], 1, "several filters"),
        (["delete", "--where=id=1", "--on=id"], 2, "needs --table"),
        (["update", "--set=label=cat"], 2, "Say which rows"),
        (["update", "--where=id=1"], 2, "either --set"),
        (["update", "--where=id=1", "--set=label"], 2, "COLUMN=VALUE"),
        (["update", "--where=id=1", "--set=nope=1"], 1, "no column 'nope'"),
        (["update", "--where=id=1", "--set=id=x"], 1, "'x' is not that"),
        (["update", "--where=id=1", "--set=image=[1]", "--dry-run"], 1, "expects uint8 (8, 8)"),
        (["add-columns", "--table=absent.csv"], 1, "does not exist"),
        (["drop-columns", "nope"], 1, "no column 'nope'"),
    ],
)
def test_a_wrong_command_changes_nothing(url, words, status, said):
    before = contents(url)
    assert said in run(words[0], url, *words[1:], status=status).stderr
    assert contents(url) == before
