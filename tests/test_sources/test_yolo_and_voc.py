"""`from_yolo` and `from_voc`, on the layouts that labelling tools export."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.detection_sets import (
    BOX,
    HEIGHT,
    WIDTH,
    built,
    frame_of,
    objects_by_path,
    picture,
    voc_xml,
    yolo_line,
)
from support.input_files import rows_of, write_files
from support.shortcuts import run, write

import imgparquet as ip
from imgparquet import errors

IMAGE, LINE, NAMES = picture(), yolo_line(), b"names: [cat, dog]\n"
XML = voc_xml(("dog", BOX))
USUAL = {"images/train/a.png": IMAGE, "labels/train/a.txt": LINE}
BY_SPLIT = {"train/images/a.png": IMAGE, "train/labels/a.txt": LINE}

# The first file of each is the one that describes the set.
YOLO_LAYOUTS = {
    "ultralytics": {
        "data.yaml": b"path: ../datasets/pets\ntrain: images/train\ntest:\nnames:\n  0: cat\n  1: dog",
        **USUAL,
    },
    "roboflow": {
        "data.yaml": b"train: ../train/images\nnc: 2\n" + NAMES + b"roboflow:\n  version: 1",
        **BY_SPLIT,
    },
    "fiftyone": {"dataset.yaml": NAMES + b"path: /home/ann/export\ntrain: ./images/train/", **USUAL},
    "windows": {"data.yaml": b"\xef\xbb\xbftrain: [C:\\Users\\ann\\train\\images]\r\n" + NAMES, **BY_SPLIT},
    "cvat": {
        "data.yaml": b"path: .\ntrain: train.txt\n" + NAMES,
        "train.txt": b"data/images/train/a.png\n",
        **USUAL,
    },
    "cvat darknet": {
        "obj.data": b"classes = 2\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/",
        "obj.names": b"cat\ndog\n",
        "train.txt": b"data/obj_train_data/a.png\n",
        "obj_train_data/a.png": IMAGE,
        "obj_train_data/a.txt": LINE,
    },
    "label studio": {
        "classes.txt": b"cat\ndog\n",
        "notes.json": b"{}",
        "images/a.png": IMAGE,
        "labels/a.txt": LINE,
    },
    "labelimg": {"classes.txt": b"cat\r\ndog\r\n", "a.png": IMAGE, "a.txt": LINE},
    "labelimg apart": {"labels/classes.txt": b"cat\ndog", "images/a.png": IMAGE, "labels/a.txt": LINE},
}
VOC_LAYOUTS = {
    "devkit": {
        "VOCdevkit/VOC2007/Annotations/a.xml": XML,
        "VOCdevkit/VOC2007/JPEGImages/a.png": IMAGE,
        "VOCdevkit/VOC2007/SegmentationClass/a.png": IMAGE,
        "VOCdevkit/VOC2007/ImageSets/Main/train.txt": b"a\r\n\r\n",
        "VOCdevkit/VOC2007/ImageSets/Main/trainval.txt": b"a\n",
        "VOCdevkit/VOC2007/ImageSets/Main/dog_train.txt": b"a  1\n",
    },
    "roboflow": {"train/a.xml": XML, "train/a.png": IMAGE},
    "labelimg": {"a.xml": voc_xml(("dog", BOX), size=(0, 0)), "a.png": IMAGE},
    "label studio": {
        "Annotations/a.xml": b'\n<?xml version="1.0" encoding="utf-8"?>' + XML,
        "images/a.png": IMAGE,
    },
    "fiftyone": {"labels/a.xml": XML, "data/a.png": IMAGE},
    "by filename": {
        "annotations/1.xml": voc_xml(("dog", BOX), filename="C:\\x\\a.png"),
        "photos/a.png": IMAGE,
    },
}


def yolo_set(folder, lines=LINE, description=b""):
    files = {
        **USUAL,
        "labels/train/a.txt": lines,
        "data.yaml": b"train: images/train\n" + NAMES + description,
    }
    return write_files(folder, files) / "data.yaml"


@pytest.mark.parametrize("form", ["file", "folder", "zip", "gztar"])
@pytest.mark.parametrize(
    "layout", [*(f"yolo {name}" for name in YOLO_LAYOUTS), *(f"voc {name}" for name in VOC_LAYOUTS)]
)
def test_the_command_takes_each_tools_export(tmp_path, layout, form):
    kind, name = layout.split(" ", 1)
    files = (YOLO_LAYOUTS if kind == "yolo" else VOC_LAYOUTS)[name]
    source = write_files(tmp_path / ".cache/set", files)
    if form == "file" and kind == "yolo":
        source /= next(iter(files))
    elif form in ("zip", "gztar"):
        source = shutil.make_archive(tmp_path / "all", form, source.parent, "set")
    assert "Warning" not in run("build", source, tmp_path / "out", "--scheduler=sync").output
    ds = ip.open_dataset(tmp_path / "out")
    assert list(objects_by_path(ds).values()) == [[("dog", BOX)]] and ds[0]["split"] == "train"


@pytest.mark.parametrize("place", ["s3", "hdfs"], indirect=True)
def test_sets_are_built_and_exported_on_other_storage(place):
    options = ["--storage-options", json.dumps(place.storage_options)]
    layouts = [YOLO_LAYOUTS["roboflow"], YOLO_LAYOUTS["cvat darknet"], VOC_LAYOUTS["devkit"]]
    for number, files in enumerate(layouts):
        for name, data in (files | {"empty.txt": b""}).items():
            place.fs.makedirs(f"{place.path}/{number}/{name}".rpartition("/")[0], exist_ok=True)
            place.fs.pipe_file(f"{place.path}/{number}/{name}", data)
        run("build", place.join(number), place.join("ds"), "--overwrite", "--scheduler=sync", *options)
    for layout in ("coco", "yolo"):
        run("export", place.join("ds"), place.join(layout), "--format", layout, *options)
        run("build", place.join(layout), place.join(f"{layout}-ds"), "--scheduler=sync", *options)
        ds = ip.open_dataset(place.join(f"{layout}-ds"), storage_options=place.storage_options)
        assert list(objects_by_path(ds).values()) == [[("dog", BOX)]]


def test_the_real_yolo_set(tmp_path, shared_data):
    root = shared_data / "annotated/yolo"
    ds = write(ip.from_yolo(root / "data.yaml", store="original"), tmp_path / "out")
    assert len(ds.classes) == 80 and len(ds.where([("split", "==", "val")])) == 6 and len(ds) == 18
    for row in ds.reader():
        lines = np.loadtxt(root / row["path"].replace("images", "labels").replace(".jpg", ".txt"), ndmin=2)
        middle, sides = (lines[:, n : n + 2] * row["image"].shape[1::-1] for n in (1, 3))
        assert np.allclose(row["boxes"], np.hstack([middle - sides / 2, middle + sides / 2]), atol=0.02)
        assert row["labels"].tolist() == lines[:, 0].tolist()


def test_the_real_voc_set(tmp_path, shared_data):
    root = shared_data / "annotated/voc"
    ds, _ = built(ip.from_voc(root, store="original"), tmp_path / "out")
    assert ds.classes == ["Platelets", "RBC", "WBC"]
    assert [len(ds.where([("split", "==", name)])) for name in ("train", "val", "test")] == [15, 6, 7]
    for path, objects in objects_by_path(ds).items():
        tree = ElementTree.parse(root / path.replace("JPEGImages", "Annotations").replace(".jpg", ".xml"))
        assert objects == [
            (o.findtext("name"), [int(n.text) for n in o.find("bndbox")]) for o in tree.iter("object")
        ]


def test_yolo_accounts_for_splits_labels_and_images(tmp_path):
    files = {
        "data.yaml": b"train: images/train\nvalid: valid.txt\ntest: ../test/images\nnames: [no, 010]",
        "valid.txt": b"./images/valid/c.png\n./images/valid/gone.png\n./images/train/a.png",
        **{f"images/{name}.png": IMAGE for name in ("train/a", "train/bare", "valid/c")},
        **{f"labels/{name}.txt": LINE for name in ("train/a", "train/spare", "valid/c")},
    }
    ds, said = built(
        ip.from_yolo(write_files(tmp_path / "set", files)), tmp_path / "out", partition_by="split"
    )
    found = {
        "images/train/a.png": [("010", BOX)],
        "images/train/bare.png": [],
        "images/valid/c.png": [("010", BOX)],
    }
    assert objects_by_path(ds) == found and ds.classes == ["no", "010"]
    assert [row["path"] for row in ds.rejected()] == ["images/valid/gone.png"]
    assert all(
        text in said for text in ("'test' in '../test/images'", "share 1 image", "1 label file: 'spare.txt'")
    )
    rows = rows_of(ip.from_yolo(tmp_path / "set", split="val"))
    assert len(rows) == 2 and "split" not in rows[0]
    with pytest.raises(errors.OptionError, match="Its splits are 'test', 'train', 'valid'"):
        rows_of(ip.from_yolo(tmp_path / "set", split="dev"))


def test_yolo_labels_are_found_without_resolving_links(tmp_path):
    description = yolo_set(tmp_path / "set")
    (tmp_path / "set/images").rename(tmp_path / "elsewhere")
    (tmp_path / "set/images").symlink_to(tmp_path / "elsewhere")
    assert rows_of(ip.from_yolo(description))[0]["boxes"].tolist() == [BOX]


def test_a_yolo_description_may_lie_apart_from_its_images(tmp_path):
    write_files(tmp_path / "datasets/pets", USUAL)
    write_files(tmp_path, {"configs/pets.yaml": b"path: ../datasets/pets\ntrain: images/train\n" + NAMES})
    assert rows_of(ip.from_yolo(tmp_path / "configs/pets.yaml"))[0]["boxes"].tolist() == [BOX]


@pytest.mark.parametrize(
    ("lines", "description"),
    [
        (b"1 0.3 0.1 0.55 0.2 0.4 0.5", b""),
        (LINE.strip() + b" 0.93", b""),
        (LINE.strip() + b" 0.9 0.9 2 0 0 0", b"kpt_shape: [2, 3]"),
        (b"\xef\xbb\xbf\r\n# boxes\r\n" + LINE.replace(b" ", b"\t").replace(b".", b","), b""),
        (LINE.replace(b" ", b",").replace(b"1,", b"1.000e+00,", 1), b""),
    ],
)
def test_each_kind_of_yolo_line_gives_its_box(tmp_path, lines, description):
    (row,) = rows_of(ip.from_yolo(yolo_set(tmp_path, lines, description)))
    assert np.allclose(row["boxes"], [BOX]) and row["labels"].tolist() == [1]


def test_yolo_boxes_are_of_the_upright_image(tmp_path):
    description = yolo_set(tmp_path, b"1 0.7 0.425 0.4 0.25")
    (tmp_path / "images/train/a.png").write_bytes(picture(orientation=6))
    (row,) = rows_of(ip.from_yolo(description))
    assert np.allclose(row["boxes"], [frame_of(row["image"][..., 0])])


@pytest.mark.parametrize(
    ("lines", "description", "message"),
    [
        (LINE + b"dog 0.5 0.5 0.1 0.1", b"", r"a\.txt', line 2: a line starts with its class"),
        (b"2 0.5 0.5 0.1 0.1", b"", "line 1: .* names 2 classes"),
        (b"1 0.5 0.5 0.1", b"", "line 1: 3 numbers after the class"),
        (b"1 0.5 nan 0.1 0.1", b"", "line 1: only numbers"),
        (b"1 34 12 20 16", b"", "line 1: these look like pixels"),
        (LINE, b"val: [a\n", r"data\.yaml', line 4: this is not valid YAML"),
        (LINE, b"val: [[a]]", r"data\.yaml', line 3: expected one name"),
    ],
)
def test_a_yolo_fault_is_named_with_its_file_and_line(tmp_path, lines, description, message):
    with pytest.raises(errors.SourceError, match=message):
        rows_of(ip.from_yolo(yolo_set(tmp_path, lines, description)))


def test_nothing_in_a_yaml_is_run(tmp_path):
    mark = tmp_path / "ran"
    scripts = f"download: |\n  open('{mark}', 'w')\nextra: !!python/object/apply:os.mkdir ['{mark}']\n"
    description = yolo_set(tmp_path, description=scripts.encode())
    assert len(rows_of(ip.from_yolo(description))) == 1
    shutil.rmtree(tmp_path / "images")
    with pytest.raises(errors.SourceError, match="never run"):
        rows_of(ip.from_yolo(description))
    assert not mark.exists()


def test_voc_splits_share_their_classes_and_account_for_all(tmp_path):
    part = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part><difficult>1</difficult>"
    files = {
        "Annotations/a.xml": voc_xml(("dog", [0, 1.5, WIDTH, HEIGHT], part), ("cat", BOX)),
        **{f"Annotations/{name}.xml": XML for name in ("b", "gone", "unlisted")},
        **{f"JPEGImages/{name}.png": IMAGE for name in ("a", "b", "bare", "unlisted")},
        "ImageSets/Main/train.txt": b"a\nbare\ngone",
        "ImageSets/Main/val.txt": b"b.png",
        "ImageSets/Main/trainval.txt": b"a\nb",
    }
    ds, said = built(ip.from_voc(write_files(tmp_path / "set", files), shuffle=False), tmp_path / "out")
    assert list(ds[:]["split"]) == ["train", "val", "train"] and ds.classes == ["cat", "dog"]
    assert ds[0]["boxes"].tolist() == [[0, 1.5, WIDTH, HEIGHT], BOX] and ds[0]["difficult"].tolist() == [
        True,
        False,
    ]
    assert [(row["path"], row["reason"]) for row in ds.rejected()] == [("gone", "the image is missing")]
    for text in (
        "No image was found for 1 XML file",
        "1 annotated image",
        "No XML file was found for 1 image",
    ):
        assert text in said
    assert rows_of(ip.from_voc(tmp_path / "set", split="val"))[0]["labels"].tolist() == [1]
    pinned = ip.from_voc(tmp_path / "set", split="val", classes=["background", "cat", "dog"])
    assert rows_of(pinned)[0]["labels"].tolist() == [2]


def test_voc_years_keep_their_namesakes_apart(tmp_path):
    files = {}
    for year, label in (("2007", "cat"), ("2012", "dog")):
        files |= {f"VOC{year}/Annotations/a.xml": voc_xml((label, BOX)), f"VOC{year}/JPEGImages/a.png": IMAGE}
        files[f"VOC{year}/ImageSets/Main/val.txt"] = b"a"
    found = objects_by_path(write(ip.from_voc(write_files(tmp_path / "set", files)), tmp_path / "out"))
    assert found == {"VOC2007/JPEGImages/a.png": [("cat", BOX)], "VOC2012/JPEGImages/a.png": [("dog", BOX)]}


@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-8"])
def test_voc_text_is_read_in_its_declared_encoding(tmp_path, encoding):
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + voc_xml(("猫 &amp; 狗", BOX)).decode()
    folder = write_files(tmp_path / "set", {"a.xml": text.encode(encoding), "a.png": IMAGE})
    assert write(ip.from_voc(folder), tmp_path / "out").classes == ["猫 & 狗"]


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        (b'<!DOCTYPE a [<!ENTITY e "dog">]>' + voc_xml(("&e;", BOX)), "line 1: it has the entity 'e'"),
        (
            b'<!DOCTYPE a [<!ENTITY e SYSTEM "name.txt">]>' + voc_xml(("&e;", BOX)),
            "line 1: it has the entity 'e'",
        ),
        (b'<!DOCTYPE a SYSTEM "name.txt">' + voc_xml(("&e;", BOX)), "line 3: it has the entity 'e'"),
        (XML[:-5], "line 4, column 1: this is not valid XML"),
        (voc_xml(("dog", [1, "x", 3, 4])), "line 3: <ymin> must be a number"),
        (voc_xml(("", BOX)), "line 3: <object> has no <name>"),
        (XML.replace(b"xmax", b"right"), "line 3: <bndbox> has no <xmax>"),
    ],
)
def test_a_voc_fault_is_named_with_its_file_and_line(tmp_path, xml, message):
    folder = write_files(tmp_path, {"a.xml": xml, "a.png": IMAGE, "name.txt": b"dog"})
    with pytest.raises(errors.SourceError, match=rf"a\.xml', {message}"):
        rows_of(ip.from_voc(folder))


@pytest.mark.parametrize("name", ["a.xml", "labels/train/a.txt", "data.yaml"])
def test_any_damage_gives_rows_or_an_error_that_names_a_file(tmp_path, name):
    yolo_set(tmp_path)
    whole = (write_files(tmp_path, {"a.xml": XML}) / name).read_bytes()
    source = (ip.from_voc if name == "a.xml" else ip.from_yolo)(tmp_path)

    @given(st.integers(0, len(whole)), st.integers(0, 9), st.text("01.,e-<>/&:[]{}#*! \n\té\0", max_size=4))
    def check(start, length, inserted):
        (tmp_path / name).write_bytes(whole[:start] + inserted.encode() + whole[start + length :])
        try:
            rows = rows_of(source)
        except errors.SourceError as error:
            assert tmp_path.name in str(error)
        else:
            assert all(
                (row["boxes"] >= 0).all() and (row["boxes"] <= [WIDTH, HEIGHT] * 2).all() for row in rows
            )

    check()


def test_any_boxes_come_back_as_they_were_written(tmp_path):
    def ends(length):
        return st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True).map(sorted)

    @given(st.lists(st.tuples(ends(WIDTH), ends(HEIGHT)), max_size=4))
    def check(spans):
        boxes = [[x1, y1, x2, y2] for (x1, x2), (y1, y2) in spans]
        yolo_set(tmp_path, b"".join(map(yolo_line, boxes)))
        (tmp_path / "a.xml").write_bytes(voc_xml(*(("dog", box) for box in boxes)))
        for source in (ip.from_yolo(tmp_path), ip.from_voc(tmp_path)):
            assert rows_of(source)[0]["boxes"].round(3).tolist() == boxes

    check()
