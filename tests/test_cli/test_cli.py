import json
import os
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from click.testing import CliRunner
from support.shortcuts import run

import imgparquet as ip
from imgparquet._cli import main
from imgparquet._sample import FOLDER


def facts(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status).stdout)


@pytest.fixture
def built(photos, tmp_path):
    (photos / "cat/half \x1b[31m.jpg").write_bytes((photos / "cat/cat-000.jpg").read_bytes()[:700])
    (photos / "notes.txt").write_text("not an image")
    summary = run(
        "build", photos, tmp_path / "ds", "--labels", "folder", "--size", "16x12", "--num-files", 2
    ).stdout
    return tmp_path / "ds", summary


def test_a_build_ends_with_a_summary_whose_python_runs(built):
    _, summary = built
    for fact in (
        "Wrote 40 rows",
        "2: 'cat', 'dog'",
        "rejected  1 file",
        "ignored   1 file",
        "in 2 files",
        "rows/s",
    ):
        assert fact in summary
    code, names = summary.partition("Read it with:\n")[2], {}
    exec("if True:\n" + code, names)
    assert names["batch"]["image"].shape == (40, 16, 12, 3)


def test_info_head_and_rejected_print_facts_and_no_pixels_or_escapes(built):
    url, summary = built
    info = facts("info", url)
    assert (info["rows"], info["classes"], info["rejected"], info["ignored"]) == (40, ["cat", "dog"], 1, 1)
    assert [entry["operation"] for entry in info["snapshots"]] == ["create"]
    assert facts("head", url, "-n", 2)[1]["image"] == {"dtype": "uint8", "shape": [16, 12, 3]}
    assert [entry["path"] for entry in facts("rejected", url)] == ["cat/half \x1b[31m.jpg"]

    assert "uint8 (16, 12, 3)" in run("info", url).stdout
    assert len(run("head", url).stdout.splitlines()) == 6
    for text in (summary, run("rejected", url).stdout):
        assert r"cat/half \x1b[31m.jpg" in text


def test_append_overwrite_resume_and_classes(built, photos, tmp_path):
    url, _ = built
    shutil.rmtree(photos / "cat")
    flags = ["--labels", "folder", "--size", "16x12"]
    assert facts("build", photos, url, *flags, "--append")["total_rows"] == 60
    assert "Nothing to do" in run("build", photos, url, *flags, "--append", "--resume").stdout
    run("build", photos, tmp_path / "val", *flags, "--classes", url, "--partition-by", "label")
    assert set(ip.open_dataset(tmp_path / "val")[:]["label"]) == {1}
    assert facts("build", photos, url, "--overwrite", "--store", "png")["total_rows"] == 20


def test_build_takes_archives_idx_libsvm_and_datasets(photos, tmp_path):
    with tarfile.open(tmp_path / "photos.tar.gz", "w:gz") as archive:
        archive.add(photos, "photos")
    (tmp_path / "rows.libsvm").write_text("1 1:0.5 3:2\n0 2:1\n")
    idx = [FOLDER / "t10k-images-idx3-ubyte.gz", "--labels", FOLDER / "t10k-labels-idx1-ubyte.gz"]

    assert facts("build", tmp_path / "photos.tar.gz", tmp_path / "a", "--labels", "folder")["rows"] == 40
    assert facts("build", idx[0], tmp_path / "b", *idx[1:])["rows"] == 500
    run("build", tmp_path / "rows.libsvm", tmp_path / "c", "--num-features", 4)
    run("build", tmp_path / "c", tmp_path / "d")
    np.testing.assert_array_equal(
        ip.open_dataset(tmp_path / "d")[:]["features"], [[0.5, 0, 2, 0], [0, 1, 0, 0]]
    )


def test_verify_names_each_damaged_or_missing_file(tmp_path):
    ip.write_dataset(ip.from_arrays(x=np.zeros((40, 100))), tmp_path, num_files=4)
    assert facts("verify", tmp_path)["ok"]
    missing, cut, flipped, _ = sorted(tmp_path.glob("*.parquet"))
    missing.unlink()
    cut.write_bytes(cut.read_bytes()[:-1])
    data = bytearray(flipped.read_bytes())
    data[500] ^= 1
    flipped.write_bytes(data)

    problems = {entry["path"]: entry["problem"] for entry in facts("verify", tmp_path, status=1)["problems"]}
    assert list(problems) == [missing.name, cut.name, flipped.name]
    for file, word in ((missing, "missing"), (cut, "bytes"), (flipped, "checksum")):
        assert word in problems[file.name]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build", "nowhere", "out"], "nowhere"),
        (["build", "a.jpg", "b.jpg", "out"], "quotes around a glob"),
        (["build", "photos", "photos"], "not an imgparquet dataset"),
        (["build", "photos", "out", "--size", "big"], "224x160"),
        (["build", "photos", "out", "--append", "--overwrite"], "Choose one"),
        (["build", "photos", "out", "--zero-based"], "takes no --zero-based"),
        (["build", "photos", "out", "--storage-options", "secret"], "KEY=VALUE"),
        (["build", "photos", "nosuchfs://out"], "nosuchfs"),
        (["info", "nowhere"], "nowhere"),
        (["head", "photos"], "photos"),
        (["vacuum", "photos"], "no imgparquet dataset"),
    ],
)
def test_a_mistake_gets_a_short_message(photos, monkeypatch, arguments, message):
    monkeypatch.chdir(photos.parent)
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code != 0
    assert message in result.stderr
    assert not result.stdout
    assert not (photos.parent / "out").exists()


def test_the_demo_builds_and_checks_the_sample(tmp_path):
    assert "2,000 of 2,000 rows" in run("demo", tmp_path / "kept").stdout
    assert len(ip.open_dataset(tmp_path / "kept").classes) == 10


def test_names_that_the_locale_cannot_spell_are_built_and_printed(photos, tmp_path):
    (photos / "cat").rename(photos / "猫")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": "latin-1"}

    def output_of(*arguments):
        command = [sys.executable, "-m", "imgparquet", *arguments]
        return subprocess.run(command, env=os.environ | locale, capture_output=True, check=True).stdout

    output_of("build", photos, tmp_path / "ds", "--labels", "folder", "--size", "8", "--scheduler", "sync")
    assert ip.open_dataset(tmp_path / "ds").classes == ["dog", "猫"]
    assert rb"\u732b" in output_of("info", tmp_path / "ds")


def test_columns_line_up_beside_wide_characters(tmp_path):
    ip.write_dataset([{"name": "猫猫猫", "n": 1}, {"name": "dog", "n": 2}], tmp_path)
    assert run("head", tmp_path).stdout.splitlines() == ["name    n", "猫猫猫  1", "dog     2"]
