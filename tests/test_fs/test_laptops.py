"""Everyday work, with paths as this system's users type them. `.ci/windows` runs this file under Wine too."""

import json
import os
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import imgparquet as ip

NAMES = [f"{label}/{number}.png" for label in ("cat", "кот") for number in range(3)]


def picture(name):
    return np.random.default_rng(NAMES.index(name)).integers(0, 256, (12, 16, 3), np.uint8)


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    """Every PNG holds a line ending and Ctrl-Z, which a file opened as text on Windows would lose."""
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "my data" / "photos"
    for name in NAMES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(name)).save(folder / name)
    return folder


def build(source, url="out", **options):
    return ip.write_dataset(source, url, **{"scheduler": "sync", "progress": False, **options})


def assert_holds_the_photos(ds, times=1):
    with ds.reader(shuffle=True) as reader:
        rows = list(reader)
    assert sorted(row["path"] for row in rows) == sorted(NAMES * times)
    for row in rows:
        assert np.array_equal(row["image"], picture(row["path"]))
        assert row["path"].startswith(ds.classes[row["label"]] + "/")


def command(*arguments):
    """Run with the encoding that Western Windows gives a pipe."""
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    line = [sys.executable, "-m", "imgparquet", *map(str, arguments)]
    done = subprocess.run(line, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode("cp1252")


SPELLINGS = {
    "path": lambda folder: folder,
    "forward slashes": Path.as_posix,
    "relative": lambda folder: os.path.join(".", "my data", "photos", ""),
    "url": lambda folder: f"file:///{folder.as_posix().lstrip('/')}",
    "glob": lambda folder: os.path.join(folder, "*", "*.png"),
    "deep glob": lambda folder: os.path.join("my data", "photos", "**", "*.png"),
    "list": lambda folder: [folder / name for name in NAMES],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_stored_paths_use_slashes_however_the_source_is_spelled(photos, spelling):
    assert_holds_the_photos(build(ip.from_images(SPELLINGS[spelling](photos), labels="folder")))


def test_a_root_is_a_folder_on_disk_or_in_an_archive(photos):
    assert_holds_the_photos(build(ip.from_images(list(photos.glob("*/*")), labels="folder", root=photos)))
    with zipfile.ZipFile("photos.zip", "w") as archive:
        for name in NAMES:
            archive.write(photos / name, f"all/train/{name}")
    source = ip.from_images("photos.zip", labels="folder", root=os.path.join("all", "train"))
    assert_holds_the_photos(build(source, "zipped"))


@pytest.mark.parametrize("scheduler", ["threads", "processes"])
def test_workers_build_and_append_partitions_while_a_reader_is_open(photos, tmp_path, scheduler):
    source, url = ip.from_images(photos, labels="folder"), tmp_path / "sets" / "train"
    first = build(source, url, partition_by="label", scheduler=scheduler, workers=2)
    with first.reader() as reader:
        next(reader)
        build(source, url, mode="append", scheduler=scheduler, workers=2)
        assert len(list(reader)) == len(NAMES) - 1
    assert_holds_the_photos(ip.open_dataset(url), times=2)
    files = json.loads(max(url.glob("_imgparquet/snapshot-*")).read_bytes())["files"]
    assert {file["path"].count("/") for file in files} == {1}
    assert sum(pq.read_metadata(url / file["path"]).num_rows for file in files) == 2 * len(NAMES)


def test_an_overwrite_replaces_the_rows(photos):
    build(ip.from_arrays(id=np.arange(3)))
    assert_holds_the_photos(build(ip.from_images(photos, labels="folder"), mode="overwrite"))


def test_an_overwrite_commits_although_the_old_files_are_in_use(photos):
    source = ip.from_images(photos, labels="folder")
    old = build(ip.from_arrays(image=np.zeros((3, 64, 64), np.uint8)))
    assert not old[0]["image"].any()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ip.errors.ImgParquetWarning)  # Windows cannot delete them yet
        assert_holds_the_photos(build(source, mode="overwrite"))


def test_photos_are_resized_and_cropped_as_pillow_does(tmp_path):
    small = Image.fromarray(picture(NAMES[0]))
    small.resize((333, 250), Image.BICUBIC).save("photo.jpg", quality=95)
    expected = np.asarray(Image.open("photo.jpg").resize((112, 112), Image.BILINEAR, (41.5, 0, 291.5, 250)))
    resized = build(ip.from_images(["photo.jpg"], size=112))[0]["image"]
    with build(ip.from_images(["photo.jpg"], store="original"), "kept").reader(
        crop=ip.CenterCrop(112)
    ) as reader:
        cropped = next(reader)["image"]
    for pixels in (resized, cropped):
        assert np.abs(pixels.astype(int) - expected).mean() < 1


def test_the_commands_work_where_the_console_is_not_utf8(photos):
    url = os.path.join("sets", "train")
    command("build", os.path.join("my data", "photos", "*", "*.png"), url, "--labels", "folder")
    assert_holds_the_photos(ip.open_dataset(url))
    assert "cat" in command("info", url)
    assert "cat/0.png" in command("head", url)
    assert "кот" in json.dumps(json.loads(command("info", url, "--json")), ensure_ascii=False)
    command("verify", url)
    command("vacuum", url)
    command("show", url, "-o", "sheet.png")
    assert Image.open("sheet.png").width > 100
    command("export", url, "exported", "--format", "folder")
    assert len(list(Path("exported").rglob("*.png"))) == len(NAMES)
