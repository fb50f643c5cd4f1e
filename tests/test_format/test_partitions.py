"""Other tools take partition values from the folders' names. test_petastorm_real.py asks Spark."""

import json
import os
import subprocess
import sys
import unicodedata
from urllib.parse import quote

import duckdb
import pyarrow.dataset
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.other_tools.partition_values import AWKWARD_ROWS, DOUBTFUL_ROWS

import imgparquet as ip
from imgparquet.errors import ImgParquetWarning

pytestmark = pytest.mark.filterwarnings("error::imgparquet.errors.ImgParquetWarning")


def write(rows, folder, key="k", **options):
    rows = [row if isinstance(row, dict) else {"id": n, key: row} for n, row in enumerate(rows)]
    return ip.write_dataset(rows, folder, partition_by=key, scheduler="sync", **options)


def folders(root):
    return sorted(path.name for path in root.iterdir() if "=" in path.name)


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


def pyarrows(folder):
    return by_id(pyarrow.dataset.dataset(folder, partitioning="hive").to_table().to_pylist())


def duckdbs(folder):
    found = duckdb.sql(f"from read_parquet('{folder}/**/*.parquet', hive_partitioning=true)")
    return by_id(dict(zip(found.columns, row, strict=True)) for row in found.fetchall())


def in_first_spelling(folder):
    """Rename the folders as the first release named them."""
    path = folder / "_imgparquet/snapshot-000001.json"
    snapshot = json.loads(path.read_text())
    for file in snapshot["files"]:
        ((key, value),) = file["partition"].items()
        new, name = f"{quote(key, safe='')}={quote(value, safe='')}", file["path"].partition("/")
        (folder / name[0]).rename(folder / new)
        file["path"] = f"{new}/{name[2]}"
    path.write_text(json.dumps(snapshot))


@pytest.mark.parametrize("tool", [pyarrows, duckdbs])
def test_other_tools_read_awkward_keys_and_values(tmp_path, tool):
    write(AWKWARD_ROWS, tmp_path, "my clé")
    assert tool(tmp_path) == AWKWARD_ROWS


def test_awkward_values_come_back_from_any_storage(place):
    rows = AWKWARD_ROWS if "://" not in place.url else [AWKWARD_ROWS[n] for n in (1, 9, 14, 17)]
    ds = write(rows, place.url, "my clé", storage_options=place.storage_options)
    assert by_id(ds) == rows


def test_what_some_tool_must_misread_is_said_and_read_right_here(tmp_path):
    with pytest.warns(ImgParquetWarning) as said:
        ds = write(DOUBTFUL_ROWS, tmp_path, "_key")
    assert [word in str(w.message) for word, w in zip(["null", "DuckDB"], said, strict=True)] == [True, True]
    assert by_id(ds) == DOUBTFUL_ROWS
    assert pyarrows(tmp_path) == [{"id": 0, "_key": None}, {"id": 1, "_key": "a"}]


def test_values_that_differ_by_case_get_folders_that_differ_by_more(tmp_path):
    write(["Cat"], tmp_path)
    ds = write(["cat", "Cat"], tmp_path, mode="append")
    assert folders(tmp_path) == ["k=%63at", "k=Cat"]
    assert sorted(ds[:]["k"]) == sorted(row["k"] for row in pyarrows(tmp_path)) == ["Cat", "Cat", "cat"]
    with pytest.warns(ImgParquetWarning, match="ignores letter case"):
        write(["É", "é"], tmp_path, mode="append")


def test_an_append_keeps_the_first_releases_spelling_and_an_overwrite_mends_it(tmp_path):
    write(["café", "a b"], tmp_path, "my key")
    in_first_spelling(tmp_path)
    with pytest.warns(ImgParquetWarning, match="Spark garbles"):
        ds = write(["café", "a b", "thé"], tmp_path, "my key", mode="append")
    assert folders(tmp_path) == ["my%20key=a%20b", "my%20key=caf%C3%A9", "my%20key=th%C3%A9"]
    assert sorted(ds[:]["my key"]) == ["a b", "a b", "café", "café", "thé"]
    write(["café"], tmp_path, "my key", mode="overwrite")
    assert folders(tmp_path) == ["my key=café"]


def test_folders_are_in_utf8_even_where_the_locale_is_ascii(tmp_path):
    write(["café"], tmp_path)
    script = r"""
import sys, imgparquet as ip
from imgparquet._cli import main
assert ip.open_dataset(sys.argv[1])[0]["k"] == "caf\xe9"
ip.write_dataset([{"id": 0, "k": "th\xe9"}], sys.argv[1], mode="overwrite", partition_by="k", scheduler="sync")
main(["verify", sys.argv[1], "--scheduler", "sync"])
"""
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", script, tmp_path], env=os.environ | locale, check=True)
    assert folders(tmp_path) == ["k=thé"]


@given(st.lists(st.text("aA .%/=_\\'é\n41", min_size=1, max_size=5), min_size=1, max_size=4, unique=True))
def test_any_text_gets_a_folder_of_its_own_that_stands_for_it(tmp_path_factory, texts):
    folder, values = tmp_path_factory.mktemp("texts"), [*texts, "text"]
    write(values, folder)
    assert len({unicodedata.normalize("NFD", name).casefold() for name in folders(folder)}) == len(values)
    assert [row["k"] for row in pyarrows(folder)] == values
    assert [row["k"] for row in by_id(ip.open_dataset(folder))] == values
