"""The coco and yolo exports, and the way back from them."""

import numpy as np
import pytest
import yaml
from support.detection_sets import annotation, built, coco_set, image_entry, picture
from support.shortcuts import run, write

import imgparquet as ip

coco_tools = pytest.importorskip("pycocotools.coco")


def round_trip(ds, layout, folder):
    said = run("export", ds.url, folder / layout, "--format", layout).output
    masks = ["--masks"] * (layout == "coco" and "masks" in ds.schema.fields)
    assert "Warning" not in run("build", folder / layout, folder / "back", "--scheduler=sync", *masks).output
    return ip.open_dataset(folder / "back"), said


def assert_same_objects(ds, back, *columns):
    def in_order(rows):
        return sorted(rows.reader(), key=lambda row: (row["image"].tobytes(), len(row["boxes"])))

    assert back.classes == ds.classes
    for ours, theirs in zip(in_order(ds), in_order(back), strict=True):
        assert np.allclose(ours["boxes"], theirs["boxes"], atol=1e-4, rtol=0)
        assert all(np.array_equal(ours[name], theirs[name]) for name in ("image", "labels", *columns))


@pytest.mark.parametrize("layout", ["coco", "yolo"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"store": "original"},
        {"store": "original", "size": 33, "fit": "pad"},
        {"store": "original", "exif": False},
    ],
)
def test_a_round_trip_keeps_every_box(tmp_path, layout, options):
    files = {
        "a.png": picture(),
        "a.jpg": picture(image_format="jpeg", orientation=6),
        "x/a.png": picture([0, 0, 9, 9]),
    }
    lists = {
        "images": [image_entry(7 + n, name) for n, name in enumerate(files)],
        "annotations": [
            annotation([0.125, 1 / 3, 79.99, 40], 7, 1, iscrowd=1),
            annotation([5, 5, 5.01, 5.01], 7, 4),
            annotation(image_id=8),
        ],
        "categories": [
            {"id": 1, "name": "no"},
            {"id": 4, "name": "café: au lait"},
            {"id": 6, "name": "unused"},
        ],
    }
    ds = write(ip.from_coco(*coco_set(tmp_path, files, **lists), masks=True, **options), tmp_path / "ds")
    back, said = round_trip(ds, layout, tmp_path)
    assert_same_objects(ds, back, *["masks", "crowd", "image_id"] * (layout == "coco"))
    if layout == "coco":
        coco = coco_tools.COCO(tmp_path / "coco/annotations.json")
        assert sorted(coco.cats) == [1, 4, 6] and len(coco.anns) == 3
        assert all(coco.annToMask(entry).sum() == entry["area"] for entry in coco.anns.values())
    else:
        assert "no place for the columns 'crowd', 'masks', 'image_id'" in said


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["coco", "yolo"])
@pytest.mark.parametrize("name", ["yolo", "voc"])
def test_the_real_sets_make_the_round_trip(tmp_path, shared_data, name, layout):
    source = getattr(ip, f"from_{name}")(shared_data / "annotated" / name, store="original")
    ds, _ = built(source, tmp_path / "ds")
    assert_same_objects(ds, round_trip(ds, layout, tmp_path)[0], *["split"] * (layout == "yolo"))


def test_splits_become_safe_folders_and_keys(tmp_path):
    row = {"image": np.zeros((9, 9, 3), np.uint8), "boxes": np.array([[1, 2, 3, 4]]), "labels": np.array([2])}
    ds = write([row | {"split": split} for split in ("train", "valid", "../up", "names")], tmp_path / "ds")
    back, _ = round_trip(ds, "yolo", tmp_path)
    assert sorted(back[:]["split"]) == ["_._up", "names split", "train", "val"]
    assert yaml.safe_load((tmp_path / "yolo/data.yaml").read_text())["names"] == {0: "0", 1: "1", 2: "2"}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "needs the columns 'boxes'"),
        ({"boxes": np.ones((2, 4)), "labels": np.array([1])}, "Row 0 has 2 boxes"),
    ],
)
@pytest.mark.parametrize("layout", ["coco", "yolo"])
def test_rows_that_are_no_detections_are_refused_and_leave_nothing(tmp_path, layout, columns, message):
    ds = write([{"image": np.zeros((9, 9, 3), np.uint8), **columns}], tmp_path / "ds")
    assert message in run("export", ds.url, tmp_path / "out", "--format", layout, status=1).output
    assert not list((tmp_path / "out").glob("*"))


@pytest.mark.parametrize("layout", ["huggingface", "spark-image"])
def test_other_exports_take_a_detection_set(tmp_path, layout):
    ds = write(ip.from_coco(*coco_set(tmp_path), masks=True), tmp_path / "ds")
    assert "Exported 1 row" in run("export", ds.url, tmp_path / "out", "--format", layout).output
