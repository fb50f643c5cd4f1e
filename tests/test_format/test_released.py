"""The released commit itself, from git: this release edits what it wrote, and it refuses the result unharmed."""

import io
import os
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from support import ROOT
from support.histories import SYNC, contents, delete, ids, ids_in_glob, rows, with_scores
from support.services import Place
from support.shortcuts import write

import imgparquet as ip

RELEASE = "673b53b"
BUILD = """
import numpy as np, imgparquet as ip
for first in (0, 4):
    numbers = np.arange(first, first + 4)
    source = ip.from_arrays(id=numbers, odd=numbers % 2, image=np.ones((4, 2, 2, 3), np.uint8))
    ip.write_dataset(source, "ds", mode="append", partition_by="odd", scheduler="sync")
"""
READ = """
import imgparquet as ip
ds = ip.open_dataset("ds")
print(ds[:]["id"].tolist(), ds.split({"a": 0.5, "b": 0.5})["a"][:]["id"].tolist(), sep="\\n")
"""
TRY_EVERYTHING = """
import numpy as np, imgparquet as ip
from click.testing import CliRunner
from imgparquet._cli import main
source = ip.from_arrays(id=np.arange(2))
writes = [lambda mode=mode: ip.write_dataset(source, "ds", mode=mode) for mode in ("append", "overwrite")]
for call in [lambda: ip.open_dataset("ds"), lambda: ip.open_dataset("ds", snapshot=1), *writes]:
    try:
        call()
    except ip.errors.FormatVersionError as error:
        print(error)
for words in (["vacuum", "ds", "--older-than", "0"], ["verify", "ds"]):
    print(CliRunner().invoke(main, words).output.strip())
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE, "imgparquet"])
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Python 3.11.4 brought it
        tar.extractall(folder)

    def run(code, cwd):
        code = f"import imgparquet; assert imgparquet.__file__.startswith({str(folder)!r})\n{code}"
        environment = {**os.environ, "PYTHONPATH": str(folder)}
        result = subprocess.run(
            [sys.executable, "-c", code], cwd=cwd, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    return run


@pytest.mark.slow
def test_what_the_release_wrote_can_be_edited_and_it_then_refuses_without_harm(release, tmp_path):
    place = Place(str(tmp_path / "ds"))
    release(BUILD, tmp_path)
    source = ip.from_arrays(id=np.array([8]), odd=np.array([0]), image=np.ones((1, 2, 2, 3), np.uint8))
    ds = write(source, place.url, mode="append")
    part = ids(ds.split({"a": 0.5, "b": 0.5})["a"])
    assert release(READ, tmp_path) == [str(ids(ds)), str(part)]

    ds = ip.update_rows(rows(with_scores(delete(ds, part[0])), 5), {"odd": 0}, **SYNC)
    assert sorted(ids(ds.split({"a": 0.5, "b": 0.5})["a"])) == sorted(part[1:])
    assert ids_in_glob(place) == [number for number in range(9) if number != part[0]]

    before = contents(place)
    answers = release(TRY_EVERYTHING, tmp_path)
    assert ["format version 2" in answer and "Upgrade" in answer for answer in answers] == [True] * 6, answers
    assert contents(place) == before
