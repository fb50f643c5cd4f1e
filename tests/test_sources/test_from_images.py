import gzip
import io
import json
import os
import stat
import subprocess
import sys
import threading
import tracemalloc
import unicodedata

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from PIL import Image
from support.input_files import build, class_names, png, rows_of, write_files

import imgparquet as ip
from imgparquet import errors
from imgparquet._fs.urls import open_folder

PETS = {"cat/1.png": png(1), "cat/kitten/2.png": png(2), "dog/3.PNG": png(3)}


@pytest.fixture
def pets(tmp_path):
    return write_files(tmp_path / "pets", PETS)


def paths_of(urls, **options):
    return [row["path"] for row in rows_of(ip.from_images(urls, **options))]


def accounts_of(folder):
    snapshot = json.loads((folder / "_imgparquet" / "snapshot-000001.json").read_text())
    (record,) = snapshot["builds"]
    return [record[name] for name in ("rows", "rejected", "ignored", "filtered")]


def test_class_folders_come_back_with_their_pixels_and_labels(pets, tmp_path):
    ds = build(ip.from_images(pets, labels="folder", shuffle=False), tmp_path)
    batch = ds[:]
    assert list(batch) == ["image", "path", "label"]
    assert list(batch["path"]) == list(PETS)
    assert batch["image"].shape == (3, 4, 6, 3)
    assert batch["image"][:, 0, 0, 0].tolist() == [1, 2, 3]
    assert (batch["label"].dtype, batch["label"].tolist(), ds.classes) == (
        np.int64,
        [0, 0, 1],
        ["cat", "dog"],
    )


def test_every_listed_file_is_written_rejected_ignored_or_filtered(pets, tmp_path):
    ignored = [".a.png", "cat/._1.png", "__MACOSX/cat/1.png", ".git/x/1.png", "cat/notes.txt", "README"]
    bad = {"cat/empty.png": b"", "cat/cut.png": png(1)[:-20], "dog/page.jpg": b"<html>", "loose.png": png(9)}
    write_files(pets, dict.fromkeys(ignored, png(0)) | bad)
    source = ip.from_images(pets, labels="folder").filter(lambda row: row["path"] != "dog/3.PNG")
    ds = build(source, tmp_path)
    reasons = {entry["path"]: entry["reason"] for entry in ds.rejected()}
    assert reasons.keys() == bad.keys()
    assert "directly in the root" in reasons["loose.png"]
    assert accounts_of(tmp_path / "out") == [2, 4, 6, 1]
    assert ds.classes == ["cat", "dog"]


def test_order_depends_on_seed_and_path_alone(tmp_path):
    names = [f"{label}/{number}.png" for label in "ab" for number in range(20)]
    first, second = (write_files(tmp_path / name, dict.fromkeys(names, png(0))) for name in "xy")
    order = paths_of(first)
    assert sorted(order) == sorted(names) == paths_of(first, shuffle=False)
    assert {path[0] for path in order[:10]} == {"a", "b"}
    assert order == paths_of([second / name for name in reversed(names)]) != paths_of(first, seed=1)
    assert order == list(build(ip.from_images(second), tmp_path, num_files=7)[:]["path"])
    (second / order[0]).unlink()
    assert paths_of(second) == order[1:]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*/*.png", ["cat/1.png"]),
        ("**/*.png", ["cat/1.png", "cat/kitten/2.png"]),
        ("[d]o?", ["dog/3.PNG"]),
        ("cat/*", ["1.png", "kitten/2.png"]),
        ("cat/1.png", ["1.png"]),
    ],
)
def test_a_glob_is_rooted_above_its_first_wildcard(tmp_path, pattern, expected):
    folder = write_files(tmp_path / "pets [2024]", PETS)
    assert paths_of(f"{folder}/{pattern}", shuffle=False) == expected


def test_a_list_keeps_its_order_and_names_each_file_once(pets, tmp_path):
    files = [pets / "dog/3.PNG", str(pets / "cat/1.png"), pets / "dog/3.PNG"]
    assert list(build(ip.from_images(files, shuffle=False), tmp_path)[:]["path"]) == [
        "dog/3.PNG",
        "cat/1.png",
    ]
    assert accounts_of(tmp_path / "out") == [2, 0, 1, 0]
    assert sorted(paths_of(pets.rglob("*"))) == list(PETS)
    assert paths_of([pets / "cat/1.png"], labels="folder") == ["cat/1.png"]


def test_root_decides_paths_and_classes(pets):
    assert paths_of(pets / "dog", root=pets, labels="folder") == ["dog/3.PNG"]
    with pytest.raises(errors.OptionError, match=r"3\.PNG' is not under the root"):
        paths_of(pets, root=pets / "cat")


def test_a_relative_root_survives_a_change_of_directory(pets, monkeypatch):
    monkeypatch.chdir(pets)
    source = ip.from_images("cat/1.png", root=".")
    monkeypatch.chdir("dog")
    assert [row["path"] for row in rows_of(source)] == ["cat/1.png"]


def test_odd_names_work_as_paths_classes_and_partitions(place, tmp_path):
    names = ["a b", "é", "[x]", "100%", "%41", "n#1", "k=v", "q?"]
    for number, name in enumerate(names):
        open_folder(place.url, place.storage_options).write(f"{name}/{name}.png", png(number))
    source = ip.from_images(place.url, labels="folder", storage_options=place.storage_options)
    ds = build(source, tmp_path, partition_by="label")
    assert class_names(ds) == {f"{name}/{name}.png": name for name in names}
    assert {row["path"].split("/")[0]: row["image"][0, 0, 0] for row in ds.reader()} == {
        name: number for number, name in enumerate(names)
    }
    for urls in (place.join("*/*#*.png"), place.join("n#1/n#1.png"), [place.join("n#1/n#1.png")]):
        assert paths_of(urls, labels="folder", storage_options=place.storage_options) == ["n#1/n#1.png"]
    with pytest.raises(errors.NotFoundError, match="absent"):
        paths_of(place.join("absent"), storage_options=place.storage_options)


def test_accents_are_one_class_however_spelled_and_other_bytes_are_spelled_out(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café")
    names = ["café/1.png", f"{decomposed}/2.png", os.fsdecode(b"th\xe9/3.png")]
    folder = write_files(tmp_path / "in", dict.fromkeys(names, png(0)))
    ds = build(ip.from_images(folder, labels="folder"), tmp_path)
    assert class_names(ds) == {names[0]: "café", names[1]: "café", r"th\xe9/3.png": r"th\xe9"}


def test_links_are_followed_and_broken_ones_rejected(pets, tmp_path):
    (pets / "bird").symlink_to(write_files(tmp_path / "elsewhere", {"4.png": png(4)}))
    (pets / "cat/loop").symlink_to(pets)
    (pets / "cat/gone.png").symlink_to("nowhere.png")
    (pets / "cat/self.png").symlink_to("self.png")
    os.mkfifo(pets / "cat/pipe.png")
    ds = build(ip.from_images(pets, labels="folder"), tmp_path)
    assert sorted(class_names(ds)) == ["bird/4.png", *PETS]
    reasons = {entry["path"]: entry["reason"] for entry in ds.rejected()}
    assert reasons.keys() == {"cat/gone.png", "cat/self.png", "cat/pipe.png"}
    assert "broken symbolic link to 'nowhere.png'" in reasons["cat/gone.png"]


def test_a_file_that_cannot_be_fetched_fails_the_build(pets):
    bag = ip.from_images(pets).to_bag()
    (pets / "cat/1.png").unlink()
    with pytest.raises(errors.NotFoundError, match=r"cat/1\.png"):
        bag.compute(scheduler="sync")


def test_remote_files_are_fetched_together(tmp_path):
    together = threading.Barrier(8, timeout=20)

    class Waiting(MemoryFileSystem):
        protocol = "waiting"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("waiting://"))

        def cat_file(self, path, **options):
            together.wait()
            return super().cat_file(path, **options)

    fsspec.register_implementation("waiting", Waiting, clobber=True)
    Waiting().pipe({f"{tmp_path}/{number:02}.png": png(number) for number in range(16)})
    rows = rows_of(ip.from_images(f"waiting://{tmp_path}", shuffle=False))
    assert [row["image"][0, 0, 0] for row in rows] == list(range(16))


@pytest.mark.parametrize(
    ("folders", "labels", "classes"),
    [
        (["b", "B", "10", "9"], [3, 2, 0, 1], ["10", "9", "B", "b"]),
        (["3", "01"], [3, 1], ["0", "01", "2", "3"]),
        (["7", "07"], [1, 0], ["07", "7"]),
        (["-1", "1"], [-1, 1], None),
        (["20240101", "5"], [20240101, 5], None),
    ],
)
def test_classes_are_sorted_unless_all_are_integers(tmp_path, folders, labels, classes):
    files = [write_files(tmp_path / "in", {f"{name}/a.png": png(0)}) / name / "a.png" for name in folders]
    ds = build(ip.from_images(files, labels="folder", shuffle=False), tmp_path)
    assert (ds[:]["label"].tolist(), ds.classes) == (labels, classes)


def test_classes_are_pinned_by_a_list_a_file_or_a_dataset(pets, tmp_path):
    names = ["dog", "bird", "cat"]
    first = build(ip.from_images(pets, labels="folder", classes=names), tmp_path)
    files = {"a.txt": b"\xef\xbb\xbfdog \r\nbird\r\ncat\r\n\r\n", "b.json": json.dumps(names).encode()}
    write_files(tmp_path, files | {"c.json": b'{"2": "cat", "0": "dog", "1": "bird"}'})
    given = [first, first.url, {"cat": 2, "dog": 0, "bird": 1}, *tmp_path.glob("[abc].*")]
    for classes in given:
        rows = rows_of(ip.from_images(pets, labels="folder", classes=classes, shuffle=False))
        assert [row["label"] for row in rows] == [2, 2, 0]
    assert (first.classes, len(given)) == (names, 6)
    with pytest.raises(errors.SourceError, match=r"'dog/3\.PNG' has the class 'dog'"):
        paths_of(pets, labels="folder", classes=["cat"])


def test_zero_padded_classes_keep_their_numbers_in_an_append_and_when_pinned(tmp_path):
    first = write_files(tmp_path / "first", {"02/a.png": png(0)})
    second = write_files(tmp_path / "second", {"01/b.png": png(0), "04/c.png": png(0)})
    for folder in (first, second):
        ds = build(ip.from_images(folder, labels="folder", shuffle=False), tmp_path, mode="append")
    assert ds[:]["label"].tolist() == [2, 1, 4]
    assert [int(name) for name in ds.classes] == [0, 1, 2, 3, 4]
    pinned = ip.from_images(second, labels="folder", classes=ds, shuffle=False)
    assert [row["label"] for row in rows_of(pinned)] == [1, 4]


@pytest.mark.parametrize(
    ("folders", "is_doubted"),
    [
        ("train/cat val/cat test/dog", True),
        ("seg_train/cat seg_test/cat seg_pred", True),
        ("train2017 val2017", True),
        ("PetImages/cat PetImages/dog", True),
        ("trainA trainB testA testB", True),
        ("images", True),
        ("cat", False),
        ("train car bus", False),
        ("cat/indoors dog/outdoors", False),
    ],
)
def test_a_root_that_is_a_level_too_high_gets_a_warning(tmp_path, recwarn, folders, is_doubted):
    root = write_files(tmp_path / "in", {f"{folder}/1.png": png(0) for folder in folders.split()})
    ds = build(ip.from_images(root, labels="folder"), tmp_path)
    assert any("a level too high" in str(warning.message) for warning in recwarn) == is_doubted
    recwarn.clear()
    ip.from_images(root, labels="folder", classes=ds).to_bag()
    assert not recwarn


def test_thumbnails_and_bins_of_file_servers_are_ignored(tmp_path):
    litter = ["cat/@eaDir/1.png/THUMB_M.jpg", "#recycle/cat/2.png", "$RECYCLE.BIN/3.png", "@Recycle/4.png"]
    root = write_files(tmp_path / "@eaDir", dict.fromkeys(["cat/1.png", "@home/1.png", *litter], png(0)))
    assert sorted(paths_of(root, labels="folder")) == ["@home/1.png", "cat/1.png"]


def test_folders_that_share_an_inode_number_are_all_listed(tmp_path, monkeypatch):
    """Over NFS, the top of every Btrfs subvolume has the number 256."""
    root = write_files(tmp_path / "in", dict.fromkeys(["cat/1.png", "dog/old/2.png"], png(0)))
    (root / "dog/old/loop").symlink_to(root / "dog")

    def as_subvolume(read_status):
        def read(*args, **options):
            status = read_status(*args, **options)
            if not stat.S_ISDIR(status.st_mode):
                return status
            return os.stat_result((status.st_mode, 256, *status[2:]), {"st_mtime": status.st_mtime})

        return read

    monkeypatch.setattr(os, "stat", as_subvolume(os.stat))
    monkeypatch.setattr(os.DirEntry, "stat", as_subvolume(os.DirEntry.stat))
    assert sorted(paths_of(root, labels="folder")) == ["cat/1.png", "dog/old/2.png"]


def test_classes_can_name_numbered_folders(tmp_path):
    folder = write_files(tmp_path / "in", {"0/a.png": png(0), "2/b.png": png(0)})
    ds = build(ip.from_images(folder, labels="folder", classes=["coat", "bag", "boot"]), tmp_path)
    assert class_names(ds) == {"0/a.png": "coat", "2/b.png": "boot"}


@pytest.mark.parametrize("store", ["array", "original", "jpeg", "png"])
def test_each_store_reads_back_as_the_decoded_image(photos, tmp_path, store):
    ds = build(ip.from_images(photos / "cat", size=(16, 24), fit="pad", store=store, quality=100), tmp_path)
    codecs = {"array": ip.NdarrayCodec, "original": ip.ImageFileCodec}
    assert type(ds.schema.image.codec) is codecs.get(store, ip.CompressedImageCodec)
    for row in ds.reader():
        expected = ip.decode_image((photos / "cat" / row["path"]).read_bytes(), size=(16, 24), fit="pad")
        assert np.abs(row["image"].astype(int) - expected).mean() <= (15 if store == "jpeg" else 0)


def test_masks_pair_by_stem_and_follow_the_geometry(pets, tmp_path):
    def mask(value, size=(6, 4)):
        Image.new("L", size, value).save(buffer := io.BytesIO(), "png")
        return buffer.getvalue()

    write_files(pets, {"dog/4.png": png(4), "dog/5.png": png(5)})
    masks = {
        "cat/1.png": mask(7),
        "cat/kitten/2.png": mask(8, (5, 5)),
        "dog/4.png": b"?",
        "spare.png": mask(0),
    }
    write_files(pets / "masks", masks | {"dog/5.png": mask(1), "dog/5.gif": mask(1)})
    source = ip.from_images(pets, masks=pets / "masks", size=12, fit="pad", mask_fill=9, geometry=True)
    with pytest.warns(errors.ImgParquetWarning, match=r"1 mask: 'spare\.png'"):
        ds = build(source, tmp_path)
    (row,) = ds.reader()
    assert row["mask"][:, 0].tolist() == [9] * 2 + [7] * 8 + [9] * 2
    assert (row["original_size"].tolist(), row["affine"].tolist()) == ([4, 6], [[2, 0, 0], [0, 2, 2]])
    reasons = [entry["reason"] for entry in sorted(ds.rejected(), key=lambda entry: entry["path"])]
    for reason, expected in zip(reasons, ["5 wide", "missing", "mask is unusable", "several"], strict=True):
        assert expected in reason


def test_a_source_whose_every_image_is_rejected_says_why(pets, tmp_path):
    masks = write_files(tmp_path / "masks", {"cat/1.png": b"", "cat/1.gif": b""})
    with pytest.raises(errors.ImgParquetError, match="its mask is missing"):
        build(ip.from_images(pets, masks=masks), tmp_path)


def test_partitioning_by_label_writes_few_files(photos, tmp_path):
    build(ip.from_images(photos, labels="folder", size=8), tmp_path, partition_by="label", num_files=8)
    assert len(list((tmp_path / "out").rglob("*.parquet"))) == 8


@pytest.mark.parametrize(
    ("urls", "options", "error", "message"),
    [
        ("absent", {}, errors.NotFoundError, "absent' does not exist"),
        ("*.webp", {}, errors.NotFoundError, "matches"),
        (["cat/1.png", "cat/9.png"], {}, errors.NotFoundError, r"9\.png"),
        ([], {}, errors.SourceError, "empty list"),
        (["cat/1.png", "memory://a.png"], {}, errors.OptionError, "different filesystems"),
        (["zip://cat/1.png::pets.zip"], {}, errors.OptionError, "Give the archive itself"),
        (["http://127.0.0.1/a.png?signature=1"], {}, errors.OptionError, "of 'a.png' has a query"),
        ("more/page.zip", {}, errors.SourceError, "is a web page"),
        (".", {"labels": "more/labels.csv.gz"}, errors.SourceError, "no rows"),
        (".", {"labels": "more/coco.json"}, errors.SourceError, "as in a COCO file"),
        ("empty", {}, errors.SourceError, "no files at all"),
        ("papers", {}, errors.SourceError, r"no images.*2 files \(2 \.pdf\)"),
        ("papers/a.pdf", {}, errors.SourceError, "not an image, a folder, or a whole zip"),
        ("dog", {"labels": "folder"}, errors.SourceError, "folder per class"),
        ("cat", {"masks": "dog"}, errors.SourceError, "No image has a mask"),
        (".", {"labels": "folders"}, errors.NotFoundError, 'labels is "folder" or a table'),
        (".", {"labels": ["cat"]}, errors.OptionError, "not list"),
        (".", {"classes": ["cat"]}, errors.OptionError, "needs labels"),
        (".", {"labels": "folder", "classes": ["a", "a"]}, errors.OptionError, "repeats of 'a'"),
        (".", {"labels": "folder", "classes": {"a", "b"}}, errors.OptionError, "must be a list"),
        (".", {"key_column": "id"}, errors.OptionError, "labels=TABLE"),
        (".", {"store": "webp"}, errors.OptionError, "store must be"),
        (".", {"store": "jpeg", "color": "rgba"}, errors.OptionError, "no alpha"),
        (".", {"quality": 101}, errors.OptionError, "quality"),
        (".", {"seed": 0.5}, errors.OptionError, "seed"),
        (".", {"shuffle": "no"}, errors.OptionError, "shuffle"),
        (3, {}, errors.OptionError, "path or URL"),
    ],
)
def test_mistakes_get_a_clear_error(pets, monkeypatch, urls, options, error, message):
    write_files(pets, {"papers/a.pdf": b"%PDF", "papers/b.pdf": b"%PDF"})
    write_files(pets, {"more/page.zip": b"<!DOCTYPE html>", "more/labels.csv.gz": gzip.compress(b"id,label")})
    (pets / "more/coco.json").write_text(json.dumps({"images": []}, indent=1))
    (pets / "empty").mkdir()
    monkeypatch.chdir(pets)
    with pytest.raises(error, match=message):
        paths_of(urls, **options)


def test_a_build_with_a_label_table_does_not_import_pandas(pets, tmp_path):
    (tmp_path / "labels.csv").write_text("id,label,age\n1,a,1\n2,a,2\n3,b,3\n")
    script = (
        "import sys, imgparquet as ip\n"
        "ds = ip.write_dataset(ip.from_images('pets', labels='labels.csv'), 'out', scheduler='sync')\n"
        "print(len(ds), 'pandas' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "3 False\n"


def test_originals_with_small_thumbnails_are_weighed_by_their_files(tmp_path):
    (tmp_path / "in").mkdir()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (600, 600, 3), np.uint8)).save(
        tmp_path / "0.bmp"
    )
    for number in range(60):
        os.link(tmp_path / "0.bmp", tmp_path / "in" / f"{number}.bmp")
    source = ip.from_images(tmp_path / "in", store="original", size=8)
    for name, rows in (("plain", source), ("mapped", source.map(lambda row: row))):
        tracemalloc.start()
        try:
            ds = ip.write_dataset(rows, tmp_path / name, num_files=1, row_group_mb=2, scheduler="sync")
            assert len(ds) == 60 and tracemalloc.get_traced_memory()[1] < 30 * 2**20  # of 62
        finally:
            tracemalloc.stop()
