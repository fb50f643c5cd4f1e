"""What `build` makes of a folder or an archive that is both plain images and something more."""

import io
import json
import shutil
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.detection_sets import BOX, coco_set, picture, voc_xml
from support.input_files import write_files
from support.shortcuts import run, write

import imgparquet as ip

IMAGE, XML = picture(), voc_xml(("dog", BOX))
VOC = {"Annotations/a.xml": XML, "JPEGImages/a.png": IMAGE}
SHARD = {"cat/a.png": IMAGE, "cat/a.txt": b"a cat", "cat/b.png": IMAGE, "cat/b.txt": b"another"}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def packed(files):
    with tarfile.open("all.tar", "w") as archive:
        for name, data in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return "all.tar"


def build(source, *flags):
    """Return the columns, and what was said about the choice."""
    said = run("build", source, "out", "--scheduler=sync", *flags).stderr
    return list(ip.open_dataset("out").schema.fields), said


@pytest.mark.parametrize(("files", "column"), [(VOC, "boxes"), (SHARD, "caption")])
def test_the_command_says_how_to_get_the_images_alone(files, column):
    columns, said = build(packed(files))
    assert column in columns and "--format images" in said
    assert build("all.tar", "--format=images", "--overwrite") == (["image", "path"], "")


@pytest.mark.parametrize("files", [VOC, SHARD])
@pytest.mark.parametrize("flag", ["--append", "--resume"])
def test_a_dataset_of_plain_images_is_continued_as_one(files, flag):
    write(ip.from_images(packed(files)), "out")
    columns, said = build("all.tar", flag)
    assert columns == ["image", "path"] and "DEST holds images alone" in said


def test_a_dataset_of_boxes_is_continued_as_one():
    for _ in range(2):
        assert "boxes" in build(packed(VOC), "--append")[0]


def test_a_tar_is_no_shard_if_its_captions_lie_apart_from_their_images():
    files = dict(sorted(SHARD.items(), key=lambda pair: pair[0][-3:]))
    assert build(packed(files)) == (["image", "path"], "")


@pytest.mark.parametrize(("last", "has_boxes"), [("Annotations/0.xml", True), ("Annotations/0.png", False)])
def test_a_tar_with_vocs_folders_is_a_set_only_with_xml(last, has_boxes):
    files = {f"JPEGImages/{n}.png": IMAGE for n in range(210)} | {last: XML if has_boxes else IMAGE}
    assert ("boxes" in build(packed(files), "--size=4")[0]) == has_boxes


def test_a_gallerys_index_is_no_coco_file(tmp_path):
    index = json.dumps({"images": [{"file": "a.png", "title": "A"}]}).encode()
    assert build(write_files(tmp_path / "set", {"a.png": IMAGE, "index.json": index})) == (
        ["image", "path"],
        "",
    )


def test_a_zip_may_hold_other_json_beside_its_coco_file(tmp_path):
    file, _ = coco_set(tmp_path / "set")
    file.with_name("notes.json").write_text("{}")
    assert "boxes" in build(shutil.make_archive("all", "zip", "set"))[0]


def test_a_tar_with_a_coco_file_says_how_to_get_its_boxes(tmp_path):
    file, _ = coco_set(tmp_path / "set")
    columns, said = build(shutil.make_archive("all", "tar", "set"))
    assert columns == ["image", "path"] and "unpack 'set.json'" in said
    assert "boxes" in build(file, "--images=all.tar", "--overwrite")[0]


def test_a_copy_of_the_tables_beside_shards_is_continued_as_one(tmp_path):
    (tmp_path / "set").mkdir()
    shutil.move(packed(SHARD), "set")
    pq.write_table(pa.table({"key": ["a", "b"]}), "set/all.parquet")
    columns, said = build("set")
    assert "caption" in columns and "--format dataset" in said
    assert build("set", "--format=dataset", "--overwrite")[0] == build("set", "--append")[0] == ["key"]
