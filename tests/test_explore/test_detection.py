"""Boxes, instance masks and captions in sheets, reports and notebooks, and the statistics of objects."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.shortcuts import run, write

import imgparquet as ip
from imgparquet._explore.overlays import color_of
from imgparquet.errors import ColumnError, OptionError

from .test_report import Page, picture_of, report

GREY = 77
CLASSES = ["unused", "cat", "Größe"]
LABELS = ip.UnischemaField("labels", np.int64, (None,), classes=CLASSES)
OBJECTS = [
    [((8, 16, 24, 48), 1), ((32, 8, 64, 40), 2)],
    [((0, 0, 128, 100), 1), ((5, 5, 5, 9), 1), ((70, 60, 110, 100), 1)],
    [],
]


def row_of(objects, height=128):
    masks = np.zeros((len(objects), height, 128), bool)
    for mask, ((left, top, right, bottom), _) in zip(masks, objects, strict=True):
        mask[top:bottom, left:right] = True
    return {
        "image": np.full((height, 128, 3), GREY, np.uint8),
        "boxes": np.float32([box for box, _ in objects]).reshape(-1, 4),
        "labels": np.int64([label for _, label in objects]),
        "masks": masks,
        "caption": f"A picture <b>of</b>\n{len(objects)} things" + ", and more" * 20 * (not objects),
    }


@pytest.fixture(params=[128, 100], ids=["one size", "several sizes"])
def scenes(request, tmp_path):
    rows = [row_of(objects, request.param if n else 128) for n, objects in enumerate(OBJECTS)]
    return write(rows, tmp_path / "scenes", [LABELS])


@pytest.fixture
def words(monkeypatch):
    drawn, draw = [], ImageDraw.ImageDraw.text

    def record(self, place, text, *style):
        drawn.append(text)
        draw(self, place, text, *style)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record)
    return drawn


def first_tile(sheet, side=128):
    return np.asarray(sheet)[37 : 37 + side, 10 : 10 + side]


def extent(is_inside):
    rows, columns = np.nonzero(is_inside)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


@pytest.mark.parametrize("scale", [0.5, 1, 2])
def test_a_box_is_drawn_where_it_is_in_its_classs_colour(scenes, scale):
    side = int(128 * scale)
    tile = first_tile(scenes.select(["image", "boxes", "labels"]).subset([0]).show(size=side), side)
    for box, label in OBJECTS[0]:
        left, top, right, bottom = (int(scale * n) for n in box)
        assert (tile[bottom - 1, left:right] == color_of(label)).all()
        assert (tile[top:bottom, left] == color_of(label)).all(axis=1).any()
    assert (tile[int(49 * scale) :] == GREY).all() or scale < 1  # there, a name has no room above


def test_names_and_captions_are_written(scenes, words):
    assert isinstance(scenes.show(), Image.Image)
    assert {"cat", "Größe", "cat, Größe", "cat ×3", "A picture <b>of</b> 2 things"} <= set(words)
    assert sum("and more" in line for line in words) == 3 and "unused" not in words


def test_each_instance_mask_tints_its_own_pixels(scenes):
    tile = first_tile(scenes.select(["image", "masks", "labels"]).subset([0]).show(size=128))
    assert np.array_equal((tile != GREY).any(axis=2), scenes[0]["masks"].any(axis=0))
    assert [extent((tile == color_of(label)).all(axis=2)) for _, label in OBJECTS[0]] == [
        box for box, _ in OBJECTS[0]
    ]
    unlabelled = first_tile(scenes.select(["image", "masks"]).subset([0]).show(size=128))
    assert (unlabelled[30, 16] != unlabelled[30, 48]).any()


def test_a_crop_shows_what_the_reader_gives(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (5, 90, 70, 3), np.uint8)
    ds, crop = write(ip.from_arrays(image=images), tmp_path / "d"), ip.RandomResizedCrop(64, flip=0.5)
    given = next(ds.reader(batch_size=5, crop=crop, seed=3))["image"]
    assert np.array_equal(first_tile(ds.subset([4, 2]).show(crop=crop, seed=3, size=64), 64), given[4])


def test_boxes_and_masks_follow_the_crop(scenes):
    view, crop = scenes.subset([0]), ip.RandomCrop(128, flip=1)
    tile = first_tile(view.select(["image", "masks", "labels"]).show(crop=crop, size=128))
    assert extent((tile == color_of(1)).all(axis=2)) == (104, 16, 120, 48)
    tile = first_tile(view.select(["image", "boxes", "labels"]).show(crop=crop, size=128))
    assert (tile[47, 104:120] == color_of(1)).all()


def test_odd_boxes_and_labels_do_not_stop_a_sheet_or_a_report(tmp_path):
    boxes = np.float32([[np.nan, 0, 5, 5], [9, 9, 2, 2], [-1e30, -5, 1e30, 99], [0, 0, np.inf, 1]])
    image = np.zeros((16, 16), np.uint8)
    rows = [
        {"image": image, "boxes": boxes, "labels": np.int64([7, -1, 1, 1]), "caption": "字" * 10_000},
        {"image": image, "boxes": boxes, "labels": np.int64([1]), "caption": ""},
        {"image": image, "boxes": boxes, "labels": None, "caption": None},
        {"image": image, "boxes": None, "labels": None, "caption": "\x1b\u202e"},
        {"image": None, "boxes": boxes, "labels": None, "caption": None},
    ]
    ds = write(
        rows, tmp_path / "d", [ip.UnischemaField("labels", np.int64, (None,), nullable=True, classes=CLASSES)]
    )
    assert ds.show().size and ds.show(size=16).size
    assert "16 boxes" in report(ds.url).section("objects").text


def test_objects_are_counted_by_class_and_image_and_boxes_are_measured(scenes):
    objects = ip.describe(scenes)["objects"]
    assert (objects["count"], objects["images_without"]) == (5, 1)
    assert objects["classes"] == {
        "unused": {"objects": 0, "images": 0},
        "cat": {"objects": 4, "images": 2},
        "Größe": {"objects": 1, "images": 1},
    }
    assert objects["per_image"]["histogram"] == {"edges": [0, 1, 2, 3, 4], "counts": [1, 0, 1, 1]}
    assert objects["sizes"] == {"empty": 1, "small": 1, "medium": 2, "large": 1}
    assert (objects["width"]["max"], objects["height"]["mean"]) == (128, pytest.approx(41.6))
    assert "objects" not in ip.describe(scenes, summary=False)
    assert "objects" not in ip.describe(scenes.select(["image", "labels"]))
    assert ip.describe(scenes.subset([]))["objects"]["count"] == 0
    assert "5 boxes; 1 image without any" in run("stats", scenes.url).stdout


def test_a_cluster_counts_its_rows_that_hold_each_class(tmp_path):
    ds = write(
        [row_of(objects) | {"weight": n} for n, objects in enumerate(OBJECTS)], tmp_path / "d", [LABELS]
    )
    (group,) = ip.describe(ds, num_clusters=1)["clusters"]["groups"]
    assert group["labels"] == {"cat": 2, "Größe": 1}


def test_the_report_and_the_notebook_draw_boxes_and_show_captions(scenes, words):
    page = report(scenes.url)
    assert "cat 4 · in 2 images Größe 1 · in 1 image" in page.section("objects").text
    assert len(page.section("objects").all("path")) == 3
    for shown in (page.section("samples"), Page(scenes._repr_html_())):
        assert "A picture <b>of</b> 2 things" in shown.text
        pixels = np.array(picture_of(next(img for img in shown.all("img") if img["alt"] == "row 0")))
        assert np.abs(pixels[143, 30:66].astype(int) - color_of(1)).max() < 40
    assert "Größe" in words
    assert not report(scenes.url, "--no-histograms").all("path")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n": 0}, OptionError, "n must be"),
        ({"size": 5000}, OptionError, "size must be"),
        ({"crop": 224}, OptionError, "RandomResizedCrop"),
        ({"font": 3}, OptionError, "font must be"),
        ({"column": "caption"}, ColumnError, "It has 'image'"),
        ({"column": "image", "crop": ip.CenterCrop(8, column="masks")}, OptionError, "only one"),
    ],
)
def test_a_mistake_in_show_is_named(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        write([row_of(OBJECTS[0])], tmp_path / "d").show(**options)
