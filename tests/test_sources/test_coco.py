"""`from_coco`, and the way that boxes and masks follow their image, which all detection sources share."""

import gzip
import io
import json
import shutil
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support.detection_sets import (
    BOX,
    HEIGHT,
    WIDTH,
    annotation,
    built,
    coco_set,
    frame_of,
    image_entry,
    objects_by_path,
    picture,
)
from support.input_files import rows_of
from support.sample_images import FITS
from support.shortcuts import run, write

import imgparquet as ip
from imgparquet import errors
from imgparquet._sources.detection import json_items

mask_tools = pytest.importorskip("pycocotools.mask")


def assert_aligned(row, slack=1):
    white = frame_of(row["image"][..., 0] > 127)
    assert np.abs(row["boxes"][0] - white).max() <= slack
    assert np.abs(np.subtract(frame_of(row["masks"][0]), white)).max() <= slack
    assert row["masks"].shape[1:] == row["image"].shape[:2]


def test_the_real_set_is_what_pycocotools_reads(tmp_path, shared_data):
    from pycocotools.coco import COCO

    file, images = (
        shared_data / "annotated/coco" / n for n in ("instances_train2017_small.json", "train_2017_small")
    )
    coco, ds = COCO(file), write(ip.from_coco(file, images, masks=True, store="original"), tmp_path / "out")
    assert len(ds) == 16 and (ds.classes[1], ds.classes[12], ds.classes[90]) == ("person", "12", "toothbrush")
    for row in ds.reader():
        expected = coco.imgToAnns[row["image_id"]]
        assert row["path"] == coco.imgs[row["image_id"]]["file_name"]
        assert row["labels"].tolist() == [a["category_id"] for a in expected]
        assert row["crowd"].tolist() == [bool(a["iscrowd"]) for a in expected]
        boxes = np.array([a["bbox"] for a in expected]).reshape(-1, 4)
        assert np.allclose(row["boxes"], np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]), atol=0.02)
        assert all(
            np.array_equal(mask, coco.annToMask(a)) for mask, a in zip(row["masks"], expected, strict=True)
        )


@pytest.mark.parametrize("store", ["array", "original", "jpeg", "png"])
@pytest.mark.parametrize("fit", FITS)
def test_boxes_and_masks_follow_the_size_and_then_a_crop(tmp_path, fit, store):
    source = ip.from_coco(*coco_set(tmp_path), masks=True, size=(64, 48), fit=fit, store=store)
    ds = write(source, tmp_path / "out")
    assert_aligned(ds[0])
    assert (ds[0]["boxes"].dtype, ds[0]["labels"].dtype) == (np.float32, np.int64)
    assert ds.schema.boxes.shape == (None, 4) and ds.schema.masks.codec == ip.CompressedNdarrayCodec()
    crop = ip.RandomResizedCrop(56, scale=(0.9, 1), ratio=(0.5, 2), flip=1)
    (row,) = ds.reader(crop=crop)
    assert_aligned(row, slack=2)


def test_a_crop_takes_an_object_with_all_its_entries(tmp_path):
    annotations = [annotation([0, 0, 5, 5], iscrowd=1), annotation()]
    images = [image_entry(), image_entry(2)]
    source = ip.from_coco(
        *coco_set(tmp_path, annotations=annotations, images=images), masks=True, shuffle=False
    )
    (batch,) = write(source, tmp_path / "out").reader(batch_size=2, crop=ip.CenterCrop(40))
    assert [boxes.tolist() for boxes in batch["boxes"]] == [[[4, 4, 24, 20]], []]
    assert batch["crowd"][0].tolist() == [False]
    assert [masks.shape for masks in batch["masks"]] == [(1, 40, 40), (0, 40, 40)]


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("drawn_upright", [True, False])
@pytest.mark.parametrize("exif", [True, False])
def test_the_declared_size_tells_which_way_up_boxes_were_drawn(tmp_path, orientation, drawn_upright, exif):
    (tmp_path / "a.png").write_bytes(data := picture(orientation=orientation))
    seen = Image.open(tmp_path / "a.png")
    seen = ImageOps.exif_transpose(seen) if drawn_upright else seen
    lists = {
        "images": [image_entry(height=seen.height, width=seen.width)],
        "annotations": [annotation(list(map(int, frame_of(np.asarray(seen)[..., 0]))))],
    }
    source = ip.from_coco(
        *coco_set(tmp_path, {"a.png": data}, **lists), masks=True, exif=exif, size=80, fit="pad"
    )
    ds, said = built(source, tmp_path / "out")
    assert ("use exif=False" in said) == (orientation < 5 and exif)
    if orientation >= 5 or drawn_upright == exif:
        assert_aligned(ds[0], slack=0)


def test_whatever_is_left_out_is_counted(tmp_path):
    boxes = [BOX, [5, 5, 5, 9], [9, 9, 3, 3], [90, 0, 99, 9], [30, 30, 50, 50], [0, 0, 9, 9]]
    annotations = [*map(annotation, boxes), annotation(image_id=4), *[annotation(image_id=99)] * 3]
    images = [
        image_entry(),
        image_entry(2, "bare.png"),
        image_entry(3, "gone.png"),
        image_entry(4, "small.png", width=9),
    ]
    files = dict.fromkeys(["a.png", "bare.png", "small.png", "spare.png"], picture())
    source = ip.from_coco(*coco_set(tmp_path, files, images=images, annotations=annotations), size=40)
    ds, said = built(source, tmp_path / "out")
    assert objects_by_path(ds) == {
        "a.png": [("cat", [4, 4, 24, 20]), ("cat", [10, 30, 30, 40])],
        "bare.png": [],
    }
    reasons = {row["path"]: row["reason"] for row in ds.rejected()}
    assert reasons["gone.png"] == "the image is missing" and "9 wide and 40 high" in reasons["small.png"]
    for count in (
        *(
            "empty were left out: 2",
            "off their image were left out: 1",
            "were clipped: 1",
            "would keep, were left out: 1",
        ),
        *("No image is listed for 3 annotations", "does not list 1 image"),
    ):
        assert count in said


def test_polygons_and_both_kinds_of_run_lengths_give_the_masks_of_pycocotools(tmp_path):
    rng = np.random.default_rng(0)
    annotations, expected = [], []
    for share in rng.random(20) ** 4:
        mask = np.asfortranarray(rng.random((HEIGHT, WIDTH)) < share, np.uint8)
        mask[0, 0] = 1
        ends = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0, append=2))
        polygons = (rng.random((2, 5, 2)) * (WIDTH, HEIGHT)).reshape(2, 10).tolist()
        for segmentation in (
            {"size": [HEIGHT, WIDTH], "counts": np.diff(ends, prepend=0).tolist()},
            {"size": [HEIGHT, WIDTH], "counts": mask_tools.encode(mask)["counts"].decode()},
            [*polygons, [1, 1, 9, 9]],
        ):
            annotations.append(annotation(segmentation=segmentation))
        expected += [
            mask,
            mask,
            mask_tools.decode(mask_tools.frPyObjects(polygons, HEIGHT, WIDTH)).max(axis=2),
        ]
    (row,) = rows_of(ip.from_coco(*coco_set(tmp_path, annotations=annotations), masks=True))
    assert np.array_equal(row["masks"], expected)


def test_a_polygon_that_would_exhaust_memory_rejects_its_image(tmp_path):
    lists = {
        "images": [image_entry(), image_entry(2)],
        "annotations": [annotation(segmentation=[[0, 0, 1e6, 9] * 50])],
    }
    ds, _ = built(ip.from_coco(*coco_set(tmp_path, **lists), masks=True), tmp_path / "out")
    assert "longer than the limit" in ds.rejected()[0]["reason"]


@pytest.mark.framework
@pytest.mark.slow
def test_the_loader_gives_each_image_its_boxes(tmp_path):
    pytest.importorskip("torch")
    from imgparquet.torch import loader

    source = ip.from_coco(
        *coco_set(tmp_path, images=[image_entry(), image_entry(2)]), masks=True, shuffle=False
    )
    (batch,) = loader(
        write(source, tmp_path / "out"), batch_size=2, crop=ip.CenterCrop(40), normalize="imagenet"
    )
    assert batch["image"].shape == (2, 3, 40, 40)
    assert [boxes.tolist() for boxes in batch["boxes"]] == [[[4, 4, 24, 20]], []]


def test_skip_existing_tries_an_image_again_once_its_declared_size_is_mended(tmp_path):
    file, images = coco_set(tmp_path, dict.fromkeys(["a.png", "b.png"], picture()))
    whole = json.loads(file.read_text())
    for width, rows in ((9, 1), (WIDTH, 2)):
        file.write_text(json.dumps(whole | {"images": [image_entry(width=width), image_entry(2, "b.png")]}))
        assert (
            len(built(ip.from_coco(file, images), tmp_path / "out", mode="append", skip_existing=True)[0])
            == rows
        )


def test_a_box_or_a_segmentation_may_be_absent(tmp_path):
    annotations = [annotation(segmentation=[]), annotation(bbox=None)]
    ds, said = built(ip.from_coco(*coco_set(tmp_path, annotations=annotations), masks=True), tmp_path / "out")
    assert ds[0]["boxes"].tolist() == [BOX, BOX] and ds[0]["masks"].sum(axis=(1, 2)).tolist() == [0, 320]
    assert "got an empty mask: 1" in said


@pytest.mark.parametrize(
    ("entry", "stored"),
    [
        ({"file_name": "images\\a.png"}, "a.png"),
        ({"file_name": "../../media/upload/3/a b.png", "width": None, "height": None}, "a b.png"),
        ({"file_name": "/data/local-files/?d=set/a%20b.png"}, "a b.png"),
        ({"file_name": "a.PNG", "id": "1", "width": "80"}, "default/a.png"),
        ({"file_name": None, "coco_url": "http://images.example/val2017/a.png"}, "val2017/a.png"),
    ],
)
def test_images_are_found_as_other_tools_name_them(tmp_path, entry, stored):
    files = {stored: picture()} | ({"train2017/a.png": b""} if "coco_url" in entry else {})
    ds = write(ip.from_coco(*coco_set(tmp_path, files, images=[image_entry() | entry])), tmp_path / "out")
    assert objects_by_path(ds) == {stored: [("cat", BOX)]} and ds[0]["image_id"] == 1


def test_a_namesake_in_another_folder_is_not_taken(tmp_path):
    images = [image_entry(1, "east/1.png"), image_entry(2, "east/2.png"), image_entry(3, "3.png")]
    files = dict.fromkeys(["east/1.png", "west/2.png", "east/3.png", "west/3.png"], picture())
    ds, _ = built(ip.from_coco(*coco_set(tmp_path, files, images=images)), tmp_path / "out")
    assert [row["reason"][:22] for row in ds.rejected()] == ["its name fits several ", "the image is missing"]


@pytest.mark.parametrize(
    ("categories", "classes"),
    [
        (
            [
                {"id": 0, "name": "cat", "supercategory": "none"},
                {"id": 1, "name": "cat", "supercategory": "cat"},
            ],
            ["cat (0)", "cat"],
        ),
        ([{"id": 3, "name": "crane"}, {"id": 1, "name": "crane"}], ["0", "crane (1)", "2", "crane (3)"]),
        ([{"id": 1, "name": "cafe\u0301\u00a0noir"}, {"id": 2, "name": None}], ["0", "café noir", "2"]),
        ([{"id": 1, "name": "0"}, {"id": 2, "name": 1}], ["0 (0)", "0", "1"]),
        ([{"id": 1, "name": "cat"}, {"id": 10**9, "name": "dog"}], None),
    ],
)
def test_labels_keep_the_files_numbers(tmp_path, categories, classes):
    ds, _ = built(ip.from_coco(*coco_set(tmp_path, categories=categories)), tmp_path / "out")
    assert ds.classes == classes and ds[0]["labels"].tolist() == [1]


def test_an_append_matches_classes_by_name_and_a_resume_sees_a_changed_box(tmp_path):
    categories = [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}]
    for lists in (
        {},
        {},
        {"annotations": [annotation(category_id=0)] * 2 + [annotation()], "categories": categories},
    ):
        file, images = tmp_path / "set.json", tmp_path / "images"
        if lists or not file.exists():
            coco_set(tmp_path, **lists)
        ds = write(ip.from_coco(file, images, masks=True), tmp_path / "out", mode="append", resume=True)
    assert ds.classes == ["0", "cat", "dog"]
    assert [labels.tolist() for labels in ds[:]["labels"]] == [[1], [1, 1, 2]]


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        (
            {"annotations": [annotation(), annotation(bbox=[1, 2, 3])]},
            r"line 33, column 3: in annotations\[1\], bbox must",
        ),
        ({"annotations": [annotation(bbox=[1, 2, 3, float("nan")])]}, "bbox must be four numbers"),
        (
            {"annotations": [{"image_id": 1, "caption": "A cat"}]},
            r"line 11, column 3: annotations\[0\] has no 'category_id'",
        ),
        (
            {"annotations": [annotation(category_id=7)]},
            "line 11, column 3: an annotation has the category_id 7",
        ),
        ({"annotations": [annotation(segmentation={"size": [40, 80], "counts": [5]})]}, "do not add up"),
        ({"annotations": [annotation(segmentation={"size": [40, 80], "counts": "o"})]}, "not COCO's text"),
        ({"annotations": [annotation(segmentation=[[0, 0, 1e12, 0, 5, 5]])]}, "pairs of numbers within"),
        ({"images": [image_entry(), image_entry()]}, "has the id 1 too"),
        ({"images": [{"id": 1}]}, "line 3, column 3: .* has no 'file_name'"),
        ({"images": []}, "lists no images"),
        ({"images": [image_entry(name="b.png")]}, "No image of"),
    ],
)
def test_a_fault_is_named_with_its_file_and_place(tmp_path, lists, message):
    with pytest.raises(errors.SourceError, match=message) as caught:
        rows_of(ip.from_coco(*coco_set(tmp_path, **lists), masks=True))
    assert "set.json" in str(caught.value)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=20),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=4),
    max_leaves=8,
)


@given(st.dictionaries(st.text(max_size=3), JSON), st.integers(1, 40), st.sampled_from([None, 1]), st.data())
def test_items_come_as_json_reads_them_wherever_blocks_end(whole, block, indent, data):
    def items(text):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(json_items, "_BLOCK_CHARACTERS", block)
            return list(json_items.JsonItems(io.BytesIO(text.encode("utf-8-sig")), "'f'"))

    text = json.dumps(whole, indent=indent)
    assert items(text) == [
        (key, item) for key, value in whole.items() if isinstance(value, list) for item in value
    ]
    with pytest.raises(errors.SourceError, match=r"'f', line \d+, column \d+"):
        items(text[: data.draw(st.integers(0, len(text) - 1))])


def test_the_place_of_bad_json_is_that_which_python_gives(tmp_path, monkeypatch):
    monkeypatch.setattr(json_items, "_BLOCK_CHARACTERS", 7)
    file, images = coco_set(tmp_path)
    for text in (file.read_text(), json.dumps(json.loads(file.read_text()))):
        file.write_text(broken := text.replace('"cat"', "cat"))
        with pytest.raises(json.JSONDecodeError) as expected:
            json.loads(broken)
        with pytest.raises(
            errors.SourceError, match=f"line {expected.value.lineno}, column {expected.value.colno}:"
        ):
            rows_of(ip.from_coco(file, images))


def test_any_value_in_any_field_gives_rows_or_a_clear_error(tmp_path):
    @given(st.sampled_from(["images", "annotations", "categories"]), st.data(), JSON)
    def check(name, data, value):
        item = {
            "images": image_entry(),
            "annotations": annotation(iscrowd=0),
            "categories": {"id": 1, "name": "a"},
        }[name]
        item[data.draw(st.sampled_from(sorted(item)))] = value
        try:
            rows = rows_of(ip.from_coco(*coco_set(tmp_path, **{name: [item]}), masks=True))
        except errors.SourceError as error:
            assert "set.json" in str(error)
        else:
            assert all(len(row["boxes"]) == len(row["masks"]) == len(row["labels"]) for row in rows)

    check()


@pytest.mark.parametrize("form", ["file", "gzip", "folder", "zip", "member"])
def test_the_command_recognises_a_set(tmp_path, form):
    file, images = coco_set(tmp_path / "set")
    source = {"file": file, "folder": file.parent}.get(form)
    if form == "gzip":
        (source := tmp_path / "set.json.gz").write_bytes(gzip.compress(file.read_bytes()))
    source = source or "zip://set.json::" * (form == "member") + shutil.make_archive(
        tmp_path / "all", "zip", file.parent
    )
    run(
        "build",
        source,
        tmp_path / "out",
        "--scheduler=sync",
        *["--images", images] * (form == "gzip"),
        "--masks",
    )
    assert_aligned(ip.open_dataset(tmp_path / "out")[0], slack=0)


def test_the_command_still_takes_only_the_images_when_told(tmp_path):
    coco_set(tmp_path / "set")
    for number, flag in enumerate(["--format=images", "--labels=folder"]):
        run("build", tmp_path / "set", tmp_path / str(number), "--scheduler=sync", flag)
        assert "boxes" not in ip.open_dataset(tmp_path / str(number)).schema.fields
    assert (
        "takes no --split"
        in run("build", tmp_path / "set/set.json", tmp_path / "out", "--split=a", status=2).output
    )


def test_stray_files_do_not_make_a_set_of_plain_images(tmp_path, photos):
    (photos / "classes.txt").write_text("cat\ndog")
    (photos / "settings.yaml").write_text("camera: left")
    (photos / "info.json").write_text('{"images": 40}')
    (photos / "gone.xml").symlink_to("nowhere")
    run("build", photos, tmp_path / "out", "--scheduler=sync", "--size=8")
    assert list(ip.open_dataset(tmp_path / "out").schema.fields) == ["image", "path"]


def test_only_masks_need_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools", None)
    assert rows_of(ip.from_coco(*coco_set(tmp_path)))[0]["boxes"].tolist() == [BOX]
    with pytest.raises(errors.MissingExtraError, match=r"imgparquet\[coco\]"):
        ip.from_coco("set.json", "images", masks=True)


@pytest.mark.slow
def test_a_cluster_builds_the_same_rows(tmp_path, dask_cluster):
    images = [image_entry(number) for number in range(6)]
    source = ip.from_coco(*coco_set(tmp_path, images=images), masks=True)
    ds = write(source, tmp_path / "out", scheduler=dask_cluster, num_files=3)
    assert [len(masks) for masks in ds[:]["masks"]] == [0, 1, 0, 0, 0, 0]
