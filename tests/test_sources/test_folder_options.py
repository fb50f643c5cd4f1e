"""Splits, sidecars, masks' suffixes and colours, several labels, a labels function, and sets of archives."""

import io
import json
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support.input_files import build, class_names, png, rows_of, write_files
from support.sample_images import saved
from support.shortcuts import run, write

import imgparquet as ip
from imgparquet import errors

SPLIT_FILES = {
    name: png(n)
    for n, name in enumerate(["train/cat/1.png", "train/dog/1.png", "train/dog/2.png", "val/dog/1.png"])
}
COLORS = {"road": (128, 64, 128), "car": (64, 0, 128), "void": (0, 0, 0)}
NUMBERS = np.arange(24).reshape(4, 6) % 3


def column(ds, name):
    return {row["path"]: row[name] for row in ds.select(["path", name]).reader()}


def reasons(ds):
    return {row["path"]: row["reason"] for row in ds.rejected()}


def pack(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return path
    with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w") as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


@pytest.mark.parametrize("form", ["folder", "zip", "list"])
def test_splits_share_their_classes(tmp_path, form):
    source = write_files(tmp_path / "data", SPLIT_FILES)
    if form == "zip":
        source = pack(tmp_path / "data.zip", {f"data/{name}": data for name, data in SPLIT_FILES.items()})
    elif form == "list":
        source = [source / "train", source / "val"]
    ds = build(ip.from_images(source, splits="folder", labels="folder"), tmp_path, partition_by="split")
    assert ds.classes == ["cat", "dog"]
    assert column(ds.where([("split", "==", "val")]), "label") == {"val/dog/1.png": 1}
    assert column(ds, "split") == {name: name.split("/")[0] for name in SPLIT_FILES}


def test_an_image_outside_a_split_or_a_class_is_rejected(tmp_path):
    folder = write_files(tmp_path / "data", SPLIT_FILES | {"logo.png": png(9), "test/1.png": png(9)})
    found = reasons(build(ip.from_images(folder, splits="folder", labels="folder"), tmp_path))
    assert "names its split" in found["logo.png"] and "names its class" in found["test/1.png"]


def test_class_folders_taken_for_splits_get_a_warning(tmp_path, photos):
    with pytest.warns(errors.ImgParquetWarning, match="none is named like train"):
        build(ip.from_images(photos, splits="folder", size=8), tmp_path)


@pytest.mark.parametrize("form", ["folder", "glob", "a.zip", "a.tgz"])
def test_sidecars_become_text(tmp_path, form):
    files = {f"{name}.png": png(1) for name in ("a.1", "b", "alone", "latin", "broken")}
    files |= {
        "a.1.txt": "\ufeffa café\r\nat night\r\n".encode(),
        "b.png.TXT": b"007",
        "latin.txt": b"caf\xe9",
    }
    files |= {f"{name}.json": b'{"n": 1}' for name in ("a.1", "b", "alone", "latin")}
    files |= {"broken.txt": b"", "broken.json": b"{"}
    folder = write_files(tmp_path / "data", files)
    source = {"folder": folder, "glob": folder / "*.png"}.get(form) or pack(tmp_path / form, files)
    ds = build(ip.from_images(source, sidecars={"caption": ".txt", "meta": "json"}), tmp_path)
    assert column(ds, "caption") == {"a.1.png": "a café\nat night", "b.png": "007"}
    assert json.loads(ds[0]["meta"]) == {"n": 1}
    found = reasons(ds)
    assert found["alone.png"] == "its .txt file is missing"
    assert "not UTF-8" in found["latin.png"] and "not valid JSON" in found["broken.png"]


def test_a_resume_notices_a_changed_sidecar(tmp_path):
    folder = write_files(tmp_path / "data", {"a.png": png(1), "a.txt": b"one"})
    source = ip.from_images(folder, sidecars={"caption": ".txt"})
    for caption in (b"one", b"other", None):
        if caption:
            (folder / "a.txt").write_bytes(caption)
        ds = write(source, tmp_path / "out", mode="append", resume=True)
    assert list(ds[:]["caption"]) == ["one", "other"]


def test_masks_are_found_by_the_suffixes_of_cityscapes(tmp_path):
    files = {}
    for n in (1, 2):
        files[f"left/ulm/ulm_{n}_leftImg8bit.png"] = png(0)
        files[f"fine/ulm/ulm_{n}_gtFine_labelIds.png"] = png(n)
        files[f"fine/ulm/ulm_{n}_gtFine_instanceIds.png"] = png(9)
    write_files(tmp_path, files)
    run(
        *("build", tmp_path / "left", tmp_path / "out", "--scheduler=sync", "--no-shuffle"),
        *("--masks", tmp_path / "fine", "--mask-suffix", "_leftImg8bit,_gtFine_labelIds"),
    )
    assert ip.open_dataset(tmp_path / "out")[:]["mask"][:, 0, 0].tolist() == [1, 2]


def test_masks_with_a_suffix_may_lie_among_the_images(tmp_path):
    folder = write_files(tmp_path / "data", {"1.png": png(0), "1_mask.png": png(5)})
    (row,) = rows_of(ip.from_images(folder, masks=folder, mask_suffix="_mask"))
    assert (row["path"], row["mask"][0, 0]) == ("1.png", 5)
    with pytest.raises(errors.SourceError, match="Check mask_suffix"):
        rows_of(ip.from_images(folder, masks=folder, mask_suffix="_seg"))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_colours_become_class_numbers(tmp_path, mode):
    drawn = Image.fromarray(np.array(list(COLORS.values()), np.uint8)[NUMBERS])
    mask = drawn.quantize(3) if mode == "P" else drawn.convert(mode)
    files = {
        "images/a.png": png(1),
        "images/b.png": png(1),
        "masks/a.png": saved(mask, "png"),
        "masks/b.png": png(7),
    }
    write_files(tmp_path, files)
    source = ip.from_images(
        tmp_path / "images", masks=tmp_path / "masks", mask_colors=COLORS, size=6, fit="pad"
    )
    ds = build(source, tmp_path)
    assert ds.classes == list(COLORS) and ds[0]["mask"].dtype == np.uint8
    assert np.array_equal(ds[0]["mask"], np.pad(NUMBERS, [(1, 1), (0, 0)], constant_values=255))
    assert "(7, 7, 7)" in reasons(ds)["b.png"]


@pytest.mark.parametrize("form", ["csv", "list", "frame", "function"])
def test_an_image_may_have_several_labels(tmp_path, form):
    given = {"a.png": "haze primary", "b.png": "water", "c.png": ""}
    folder = write_files(tmp_path / "data", dict.fromkeys(given, png(1)))
    labels = tmp_path / "labels.txt"
    if form == "csv":
        labels.write_text(
            "image_name,tags\n" + "".join(f"{name[0]},{tags}\n" for name, tags in given.items())
        )
    elif form == "list":
        labels.write_text("".join(f"{name} {tags}\n" for name, tags in given.items()))
    elif form == "frame":
        labels = pd.DataFrame({"file": list(given), "labels": [tags.split() for tags in given.values()]})
    else:
        labels = given.get
    ds = build(ip.from_images(folder, labels=labels, label_separator=" "), tmp_path)
    assert ds.classes == ["haze", "primary", "water"]
    assert {path: v.tolist() for path, v in column(ds, "labels").items()} == {
        "a.png": [0, 1],
        "b.png": [2],
        "c.png": [],
    }
    assert ds.schema.labels.numpy_dtype == np.int64 and "label" not in ds.schema.fields


def test_several_labels_keep_their_numbers_and_take_an_append(tmp_path):
    folder = write_files(tmp_path / "data", {"a.png": png(1)})
    for tags in ("16|0", "3|5|20"):
        (tmp_path / "labels.csv").write_text(f"Id,Target\na,{tags}\n")
        source = ip.from_images(folder, labels=tmp_path / "labels.csv", label_separator="|")
        ds = write(source, tmp_path / "out", mode="append")
    assert [labels.tolist() for labels in ds[:]["labels"]] == [[16, 0], [3, 5, 20]]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda path: path.split(".")[0], [0, 1]),
        (lambda path: int(path[4]), [7, 3]),
        (lambda path: 0.5, [0.5, 0.5]),
    ],
)
def test_a_function_gives_names_or_numbers(tmp_path, function, expected):
    folder = write_files(tmp_path / "data", {"cat.7.png": png(1), "dog.3.png": png(1)})
    assert [
        row["label"] for row in rows_of(ip.from_images(folder, labels=function, shuffle=False))
    ] == expected


def test_a_function_may_reject_an_image(tmp_path):
    def label_of(path):
        if path == "b.png":
            raise ip.Reject("it has no class")
        return "cat"

    folder = write_files(tmp_path / "data", {"a.png": png(1), "b.png": png(1)})
    assert reasons(build(ip.from_images(folder, labels=label_of), tmp_path)) == {"b.png": "it has no class"}


def test_skip_existing_tries_a_mask_again_once_its_colour_is_listed(tmp_path):
    write_files(tmp_path, {f"{folder}/{n}.png": png(n) for folder in ("images", "masks") for n in (1, 2)})
    for count in (1, 2):
        source = ip.from_images(
            tmp_path / "images", masks=tmp_path / "masks", mask_colors=[(1, 1, 1), (2, 2, 2)][:count]
        )
        assert len(build(source, tmp_path, mode="append", skip_existing=True)) == count


def test_a_function_that_fails_names_the_image(tmp_path):
    folder = write_files(tmp_path / "data", {"a.png": png(1), "b.png": png(1)})
    with pytest.raises(errors.UserFunctionError, match=r"KeyError on b\.png"):
        rows_of(ip.from_images(folder, labels={"a.png": "cat"}.__getitem__))
    with pytest.raises(errors.UserFunctionError, match="must return a class name"):
        rows_of(ip.from_images(folder, labels=lambda path: {}))
    assert list(reasons(build(ip.from_images(folder, labels={"a.png": "cat"}.get), tmp_path))) == ["b.png"]


@pytest.mark.parametrize("blank", ["", " ", float("nan")])
def test_a_blank_from_a_function_is_no_class(tmp_path, blank):
    folder = write_files(tmp_path / "data", {"a.png": png(1), "b.png": png(1)})
    ds = build(ip.from_images(folder, labels={"a.png": "cat", "b.png": blank}.get), tmp_path)
    assert ds.classes == ["cat"] and reasons(ds) == {"b.png": f"the labels function gave {blank!r} for it"}


@pytest.mark.parametrize("suffixes", [(".zip", ".tar"), (".tgz", ".tgz"), (".zip", ".tgz")])
@pytest.mark.parametrize("as_glob", [False, True])
def test_several_archives_give_what_their_folder_would(tmp_path, suffixes, as_glob):
    files = {f"{label}/{n}.png": png(n + 20 * len(label)) for label in ("cat", "horse") for n in range(9)}
    parts = [
        pack(tmp_path / f"part{n}{suffix}", {f"part{n}/{name}": files[name] for name in list(files)[n::2]})
        for n, suffix in enumerate(suffixes)
    ]
    found, expected = (
        [
            (row["path"], row["label"], row["image"][0, 0, 0])
            for row in rows_of(ip.from_images(source, labels="folder"))
        ]
        for source in (tmp_path / "part*" if as_glob else parts, write_files(tmp_path / "data", files))
    )
    assert found == expected


def test_an_archive_is_named_where_a_folder_is_missing_or_names_collide(tmp_path):
    flat = [pack(tmp_path / f"{label}.tar", {"1.png": png(1)}) for label in ("cat", "dog")]
    assert class_names(build(ip.from_images(flat, labels="folder"), tmp_path)) == {
        "cat/1.png": "cat",
        "dog/1.png": "dog",
    }
    alike = [pack(tmp_path / f"{name}.zip", {"cat/1.png": png(1)}) for name in ("train", "val")]
    rows = rows_of(ip.from_images(alike, labels="folder", shuffle=False))
    assert [row["path"] for row in rows] == ["cat/train/1.png", "cat/val/1.png"]
    rows = rows_of(ip.from_images(alike, labels="folder", splits="folder", shuffle=False))
    assert [(row["split"], row["label"]) for row in rows] == [("train", 0), ("val", 0)]


def test_masks_may_be_archives_beside_those_of_the_images(tmp_path):
    for n in (1, 2):
        pack(tmp_path / f"images{n}.zip", {f"{n}.png": png(0)})
        pack(tmp_path / f"masks{n}.zip", {f"{n}.png": png(n)})
    rows = rows_of(ip.from_images(tmp_path / "images*.zip", masks=tmp_path / "masks*.zip", shuffle=False))
    assert [row["mask"][0, 0] for row in rows] == [1, 2]


def test_the_flags_reach_the_source(tmp_path):
    mask = saved(np.array(list(COLORS.values()), np.uint8)[NUMBERS], "png")
    write_files(tmp_path, {"data/val/a-b.png": png(1), "data/val/a-b.txt": b"two", "masks/val/a-b.png": mask})
    (tmp_path / "naming.py").write_text("def tags(path):\n    return path[4:-4]\n")
    run(
        *("build", tmp_path / "data", tmp_path / "out", "--scheduler=sync", "--splits=folder"),
        *("--sidecars=caption=.txt", f"--labels={tmp_path}/naming.py:tags", "--label-separator=-"),
        *(
            "--masks",
            tmp_path / "masks",
            "--mask-colors=road=128,64,128; car=#400080",
            "--mask-colors=void=0,0,0",
        ),
    )
    row = ip.open_dataset(tmp_path / "out")[0]
    assert (row["split"], row["caption"], row["labels"].tolist()) == ("val", "two", [0, 1])
    assert np.array_equal(row["mask"], NUMBERS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"splits": "train"}, "splits must be"),
        ({"sidecars": ".txt"}, "from a column to an extension"),
        ({"sidecars": {"Path": ".txt"}}, "Choose another name"),
        ({"label_separator": " "}, "needs labels="),
        ({"mask_suffix": "_m"}, "need masks="),
        ({"masks": "m", "mask_suffix": ("a", "b", "c")}, "or a pair"),
        ({"masks": "m", "mask_colors": [(0, 0, 256)]}, "from 0 to 255"),
        ({"masks": "m", "mask_colors": [(0, 0, 1), (0, 0, 1)]}, "twice"),
    ],
)
def test_wrong_options_are_refused_at_once(options, message):
    with pytest.raises(errors.OptionError, match=message):
        ip.from_images("nowhere", **options)
