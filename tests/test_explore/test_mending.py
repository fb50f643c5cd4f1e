"""The line under each finding runs in a shell as it is printed, and mends."""

import html
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support.shortcuts import run, write

import imgparquet as ip

from .test_near_duplicates import ALTERATIONS, recompressed, scene
from .test_report import report

AWKWARD = """it's a "$(touch x)" `set`  [1];&*é"""
FLAWS = {
    "copy-a": (scene(1), 0),
    "copy-b": (scene(1), 0),
    "copy-c": (scene(1), 0),
    "cat": (scene(2), 0),
    "dog": (scene(2), 1),
    "blank": (np.zeros((9, 9, 3), np.uint8), 0),
    "thumbnail": (ALTERATIONS["halved"](scene(3)), 1),
    "original": (scene(3), 1),
    "leak": (scene(4), 1),
    "near-leak": (recompressed(scene(5)), 1),
    "sound": (scene(6), 1),
}
DELETED = {
    "duplicates": {"copy-b", "copy-c", "dog"},
    "conflicting_labels": {"cat", "dog"},
    "blank": {"blank"},
    "near_duplicates": {"thumbnail"},
    "shared": {"leak"},
    "near_shared": {"near-leak"},
}


def flawed(url):
    rows = [
        {"image": np.asarray(image), "label": label, "path": path} for path, (image, label) in FLAWS.items()
    ]
    return write(
        rows, url, [ip.UnischemaField("label", np.int64, (), classes=[AWKWARD, "dog"])], num_files=2
    ).url


def validation(url):
    return write([{"image": np.asarray(image)} for image in (scene(4), scene(5), scene(9, (9, 9)))], url).url


def lines_of(*words):
    return re.findall(r"^    (imgparquet .*)", run("stats", *words).stdout, re.M)


def run_here(line):
    for command in line.split(" && "):
        run(*shlex.split(command)[1:])


def deleted_from(url):
    return set(FLAWS) - set(ip.open_dataset(url)[:]["path"])


@pytest.mark.parametrize("finding", DELETED)
def test_each_line_deletes_its_own_rows_even_if_none_are_listed(tmp_path, finding):
    url, other = flawed(tmp_path / "train"), validation(tmp_path / "val")
    (line,) = (line for line in lines_of(url, "--against", other, "--max-listed", 0) if f" {finding}" in line)
    run_here(f"{line} --dry-run")
    assert not deleted_from(url)
    run_here(line)
    assert deleted_from(url) == DELETED[finding]
    assert line not in lines_of(url, "--against", other)
    assert len(ip.open_dataset(other)) == 3


def test_the_report_has_the_same_lines_and_all_run_in_a_row(tmp_path):
    url, other = flawed(tmp_path / AWKWARD), validation(tmp_path / "<val>")
    page = report(url, "--against", other).source
    lines = [html.unescape(line) for line in re.findall(r"<pre><code>(.*?)</code>", page)]
    assert lines == lines_of(url, "--against", other) and len(lines) == len(DELETED)
    for line in lines:
        run_here(line)
    assert not lines_of(url, "--against", other)
    assert set(FLAWS) - deleted_from(url) == {"copy-a", "original", "sound"}


@pytest.mark.parametrize(
    "names",
    [
        ["copy.png", "0008.png"],
        ["copy.jpg", "microscopy of a leaf.jpg"],
        ["IMG_7 (1).jpg", "Copy of IMG_7.jpg", "IMG_7 - Kopie.jpg", "backup/IMG_7.jpg", "IMG_7.jpg"],
        ["b.jpg", "a.jpg"],
    ],
)
def test_of_duplicates_the_plainest_name_stays(tmp_path, names):
    url = write([{"image": np.asarray(scene(1)), "path": name} for name in names], tmp_path / "d").url
    run("delete", url, "--finding", "duplicates")
    assert list(ip.open_dataset(url)[:]["path"]) == names[-1:]


@pytest.mark.slow
def test_a_photo_outlives_its_poorer_copies_that_were_built_to_the_same_size(shared_data, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    with Image.open(shared_data / "photos" / "n02129604_tiger.JPEG") as photo:
        photo.save(folder / "the original.png")
        photo.reduce(4).save(folder / "a.png")
        photo.convert("L").save(folder / "b.png")
    url = write(ip.from_images(folder, size=224), tmp_path / "d").url
    run("delete", url, "--finding", "near_duplicates")
    assert list(ip.open_dataset(url)[:]["path"]) == ["the original.png"]


def test_no_picture_is_lost_when_two_columns_have_duplicates(tmp_path):
    left, right = (np.stack([scene(seed) for seed in seeds]) for seeds in ((1, 1, 2), (3, 4, 4)))
    url = write(ip.from_arrays(left_image=left, right_image=right, id=np.arange(3)), tmp_path / "d").url
    run("delete", url, "--finding", "duplicates")
    assert list(ip.open_dataset(url)[:]["id"]) == [0, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [AWKWARD, "two\nlines\x1b'\\"], ids=["shell characters", "control characters"]
)
def test_a_shell_runs_the_line_of_a_view_whatever_the_names(tmp_path, name):
    url = flawed(tmp_path / name)
    (line, _) = lines_of(url, "--where", f"label={AWKWARD}", "--where", "path>b")
    command = f'imgparquet() {{ "$PYTHON" -m imgparquet "$@"; }}; {line}'
    subprocess.run(
        ["bash", "-c", command], cwd=tmp_path, env=os.environ | {"PYTHON": sys.executable}, check=True
    )
    assert deleted_from(url) == {"copy-b", "copy-c"}
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("kind", ["feature store", "another tool"])
def test_a_dataset_that_cannot_be_edited_is_mended_in_a_copy(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    images = np.stack([scene(seed, (12, 12)) for seed in (1, 2, 1)] + [np.zeros((12, 12, 3), np.uint8)])
    if kind == "feature store":
        source = ip.from_arrays(image=images, id=np.arange(4))
        url = ip.FeatureStore("store").create_feature_group("scenes", source, scheduler="sync").url
    else:
        table = pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(images), "id": range(4)})
        pq.write_table(table, url := str(tmp_path / "it's theirs.parquet"))
    lines = lines_of(url)
    assert len(lines) == 2 and "cannot be edited" in run("stats", url).stdout
    if kind == "feature store":
        assert all(line in run("store", "store", "scenes").stdout for line in lines)
    for line in lines:
        run_here(line)
    (copy,) = tmp_path.glob("*-mended")
    assert sorted(ip.open_dataset(copy)[:]["id"]) == [0, 1]
    assert len(ip.open_dataset(url)) == 4


def test_a_dataset_is_never_mended_against_itself(tmp_path):
    url = flawed(tmp_path / "train")
    (link := tmp_path / "link").symlink_to(url)
    assert not any("shared" in line for line in lines_of(url, "--against", link))
    assert "itself" in run("delete", url, "--finding", "shared", "--against", link, status=1).stderr
    assert "--against" in run("delete", url, "--finding", "shared", status=2).stderr
    assert "--against" in run("delete", url, "--finding", "blank", "--against", link, status=2).stderr
    assert not deleted_from(url)
