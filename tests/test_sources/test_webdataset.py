"""`from_webdataset` and the export to shards, against the real `webdataset` package."""

import gzip
import io
import json
import os
import pickle
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.input_files import png
from support.shortcuts import run, write
from support.web_server import web_server

import imgparquet as ip
from imgparquet._export import shards as export
from imgparquet._sources.shards import webdataset
from imgparquet._sources.shards.tar_stream import parse_tar
from imgparquet.errors import NotFoundError, OptionError, SourceError

pytestmark = pytest.mark.filterwarnings("ignore::imgparquet.errors.ImgParquetWarning")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def wds():
    return pytest.importorskip("webdataset")


def tar(members, tar_format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w", format=tar_format) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            header = tarfile.TarInfo(name)
            header.size, header.mtime = len(data), 1.5
            archive.addfile(header, io.BytesIO(data))
    return stream.getvalue()


def numbered(numbers):
    return tar(
        {f"{n:03}.{ext}": data for n in numbers for ext, data in [("png", png(n)), ("cls", b"%d" % n)]}
    )


def three_shards():
    for shard in range(3):
        Path(f"s-{shard:02}.tar").write_bytes(numbered(range(10 * shard, 10 * shard + 10)))


def built(members, **options):
    Path("one.tar").write_bytes(tar(members))
    return write(ip.from_webdataset("one.tar", shuffle=False, **options), "out", max_rejected=99)


@pytest.mark.parametrize("name", ["{a,b}/s-{0..1}.tar", "{a,b}", "{a,b}/*.tar", "all {0..1}.tar"])
def test_braces_in_the_name_of_a_file_or_folder_that_exists_are_not_expanded(name):
    Path("{a,b}").mkdir()
    for shard in range(2):
        Path(f"{{a,b}}/s-{shard}.tar").write_bytes(numbered([shard]))
    Path("all {0..1}.tar").write_bytes(numbered(range(2)))
    assert sorted(write(ip.from_webdataset(name), "out")[:]["path"]) == ["000", "001"]


@pytest.mark.framework  # webdataset imports PyTorch where that is installed
def test_shards_of_the_real_package_give_its_samples(wds):
    with wds.ShardWriter("s-%02d.tar", maxcount=4, verbose=0) as writer:
        for n in range(10):
            image = np.full((4, 6, 3), n, np.uint8)
            members = {
                "png": image,
                "cls": n % 3,
                "txt": f"é {n}",
                "json": {"n": n},
                "vector.npy": np.arange(n),
            }
            writer.write({"__key__": f"{'long.er/' * 20}{n}", **members, "pyd": {"n": n}, "seg.png": image})
    ds = write(ip.from_webdataset("s-{00..02}.tar", shuffle=False), "out")
    assert len(list(Path("out").glob("*.parquet"))) == 3
    for row, sample in zip(
        ds, wds.WebDataset("s-{00..02}.tar", shardshuffle=False).decode("rgb8"), strict=True
    ):
        assert (row["path"], row["label"], row["caption"]) == (
            sample["__key__"],
            sample["cls"],
            sample["txt"],
        )
        assert json.loads(row["json"]) == pickle.loads(row["pyd"]) == sample["json"]
        np.testing.assert_array_equal(row["vector.npy"], sample["vector.npy"])
        np.testing.assert_array_equal(row["image"], sample["png"])
        np.testing.assert_array_equal(ip.decode_image(row["seg.png"]), sample["seg.png"])


def test_the_published_sample_gives_what_tarfile_and_pillow_do(shared_data):
    path = shared_data / "annotated/webdataset/sample.tgz"
    run("build", path, "out", "--color=gray", "--scheduler=sync")
    ds = ip.open_dataset("out")
    assert len(ds) == 90
    with tarfile.open(path) as archive:
        for row in ds:
            assert row["label"] == int(archive.extractfile(f"{row['path']}.cls").read())
            np.testing.assert_array_equal(
                row["image"], Image.open(archive.extractfile(f"{row['path']}.png")).convert("L")
            )


@pytest.mark.slow
def test_the_output_folder_of_img2dataset_builds(img2dataset_python):
    with web_server() as web:
        Path("urls.csv").write_text(
            "url,text\n" + "".join(f"{url},is {n}\n" for n, url in enumerate(web.images(7)))
        )
        options = (
            "--input_format=csv --caption_col=text --output_format=webdataset --number_sample_per_shard=4"
        )
        command = [
            img2dataset_python,
            "-m",
            "img2dataset.main",
            "urls.csv",
            "--thread_count=2",
            *options.split(),
        ]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"no_proxy": "*"})
    run("build", "images", "out", "--size=8", "--scheduler=sync")
    rows = sorted(ip.open_dataset("out"), key=lambda row: row["path"])
    assert [row["caption"] for row in rows] == [f"is {n}" for n in range(7)]
    assert [json.loads(row["json"])["url"] for row in rows] == web.images(7)


@pytest.mark.parametrize(
    "urls", ["s-{00..02}.tar", "s-0{0,1,2}.tar", "s-*", ".", ["s-00.tar", "s-{01..02}.tar"]]
)
def test_shards_are_named_in_any_way(urls):
    three_shards()
    Path("s-00_stats.json").write_text("{}")
    rows = write(ip.from_webdataset(urls, shuffle=False), "out")[:]
    assert rows["label"].tolist() == [image[0, 0, 0] for image in rows["image"]] == list(range(30))


def test_the_shuffle_follows_the_seed_and_loses_nothing_between_windows(monkeypatch):
    three_shards()
    monkeypatch.setattr(webdataset, "_WINDOW_BYTES", 3000)
    orders = [
        write(ip.from_webdataset("*.tar", seed=seed), f"out{n}", num_files=files)[:]["label"].tolist()
        for n, (seed, files) in enumerate([(0, None), (0, 1), (1, None)])
    ]
    assert orders[0] == orders[1] != orders[2] != sorted(orders[2]) == list(range(30))


def test_bad_samples_are_rejected_and_missing_members_are_null():
    np.save(pickled := io.BytesIO(), np.array([{}]))
    members = {
        "./a.PNG": png(1),
        "./a.cls": b"2\n",
        "./a.txt": b"\xef\xbb\xbfhi",
        "./._a.PNG": b"",
        "README": b"",
    }
    members |= {"b.jpg": png(2), "c.jpg": b"<html>", "d.txt": b"", "e.png": png(1), "e.cls": b"cat"}
    members |= {
        "f.png": png(1),
        "f.txt": b"\xff",
        "g.png": png(1),
        "g.npy": pickled.getvalue(),
        "a.bin": b"\0",
    }
    ds = built(members)
    assert [(row["path"], row["label"], row["caption"], row["bin"]) for row in ds] == [
        ("a", 2, "hi", b"\0"),
        ("b", None, None, None),
    ]
    expected = [
        "not an image",
        "no image, only .txt",
        "'cat' is not a whole number",
        "not UTF-8",
        "never loaded",
    ]
    assert all(words in entry["reason"] for words, entry in zip(expected, ds.rejected(), strict=True))


@pytest.mark.parametrize(("image", "other"), [("jpg", "png"), ("png", "seg.png"), ("rgb.png", "depth.png")])
def test_a_second_image_never_stands_in_for_the_first(image, other):
    ds = built(
        {f"a.{other}": png(9), f"a.{image}": png(1), f"b.{image}": png(2), f"b.{other}": png(9)}
        | {f"c.{other}": png(9)}
    )
    assert [(row["image"][0, 0, 0], row[other]) for row in ds] == [(1, png(9)), (2, png(9))]
    assert [entry["path"] for entry in ds.rejected()] == ["c"]


def test_classes_name_the_numbers_and_number_the_names():
    labels = {"a.cls": b"1", "b.cls": b"cat", "c.cls": b"7"}
    ds = built({f"{key}.png": png(1) for key in "abc"} | labels, classes=["cat", "dog"])
    assert (ds.classes, ds[:]["label"].tolist(), len(ds.rejected())) == (["cat", "dog"], [1, 0], 1)


def test_a_member_that_gets_no_column_is_spoken_of(monkeypatch):
    monkeypatch.setattr(webdataset, "_SAMPLED_BYTES", 1)
    with pytest.warns(UserWarning, match=r"b: its \.txt is left out"):
        built({"a.png": png(1), "b.png": png(2), "b.txt": b"late"})


def test_members_far_apart_are_an_error(monkeypatch):
    monkeypatch.setattr(webdataset, "_WINDOW_BYTES", 1)
    with pytest.raises(SourceError, match="--sort=name"):
        built({"a.png": png(1), "b.png": png(2), "a.cls": b"1"})


@pytest.mark.parametrize(
    "damaged",
    [
        lambda data: data[:5000],
        lambda data: data[:4096],
        lambda data: data[:4100] + b"!" + data[4101:],
        lambda data: gzip.compress(data)[:-9],
        lambda data: b"<html>" * 200,
        lambda data: b"",
    ],
)
def test_a_damaged_shard_fails_the_build_by_name(damaged):
    three_shards()
    Path("s-01.tar").write_bytes(damaged(numbered(range(9))))
    with pytest.raises(SourceError, match=r"s-01\.tar' is not a whole tar"):
        write(ip.from_webdataset("*.tar"), "out")


def test_mistakes_are_named():
    three_shards()
    with pytest.raises(NotFoundError, match=r"s-03\.tar"):
        write(ip.from_webdataset("s-{00..03}.tar"), "out")
    for urls, words in {"pipe:cat s-00.tar": "never run", "{0..9999999999}.tar": "limit"}.items():
        with pytest.raises(OptionError, match=words):
            ip.from_webdataset(urls)


def test_a_resume_reads_only_the_unfinished_shards():
    three_shards()
    seen = []

    def step(row):
        seen.append(row["label"])
        if row["label"] == 25 and Path("down").exists():
            raise OSError("the disk is gone")
        return row

    source = ip.from_webdataset("*.tar", shuffle=False).map(step)
    Path("down").touch()
    with pytest.raises(ip.ImgParquetError):
        write(source, "out")
    Path("down").unlink()
    seen.clear()
    assert write(source, "out", resume=True)[:]["label"].tolist() == list(range(30))
    assert seen == list(range(20, 30))


def test_skip_existing_takes_only_new_keys():
    three_shards()
    write(ip.from_webdataset("s-01.tar"), "out")
    ds = write(ip.from_webdataset("*.tar"), "out", mode="append", skip_existing=True)
    assert sorted(ds[:]["label"].tolist()) == list(range(30))


def test_shards_stream_from_any_filesystem(place):
    place.fs.pipe_file(f"{place.path}/a.tar", numbered(range(5)))
    place.fs.pipe_file(f"{place.path}/b.tgz", gzip.compress(numbered(range(5, 9))))
    source = ip.from_webdataset(place.join("*"), shuffle=False, storage_options=place.storage_options)
    assert write(source, "out")[:]["label"].tolist() == list(range(9))


def test_a_web_server_need_not_send_parts(monkeypatch):
    with web_server() as web:
        web.routes |= {
            "0.tar": lambda r: r.answer(200, numbered([0, 1])),
            "1.tar": lambda r: r.answer(200, numbered([2])),
        }
        ds = write(ip.from_webdataset(web.url + "/{0..1}.tar?token=s", shuffle=False), "out")
    assert ds[:]["label"].tolist() == [0, 1, 2]


@pytest.mark.slow
def test_a_cluster_builds_shards(dask_cluster, tmp_path):
    three_shards()
    assert len(write(ip.from_webdataset("*.tar"), tmp_path / "out", scheduler=dask_cluster)) == 30


def test_the_command_tells_shards_from_an_archive_of_images():
    three_shards()
    Path("photos.tgz").write_bytes(gzip.compress(tar({"cat/a.png": png(1), "notes.txt": b""})))
    for n, src in enumerate(["s-{00..02}.tar", "s-*.tar", "s-01.tar", "photos.tgz"]):
        run("build", src, f"out/{n}", "--size=2", "--scheduler=sync")
        assert ("label" in ip.open_dataset(f"out/{n}").schema.fields) == src.startswith("s-")
    assert ip.open_dataset("out/3")[0]["path"] == "cat/a.png"


names = st.text(st.characters(codec="utf-8", exclude_characters="\0/"), min_size=1, max_size=60)
members = st.lists(
    st.tuples(st.lists(names, min_size=1, max_size=3).map("/".join), st.binary(max_size=600)), max_size=4
)


@given(members, members, st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]))
def test_the_parser_reads_what_tarfile_wrote_also_joined_end_to_end(first, second, tar_format):
    deep = [("folder/" * 18 + "a.png", b"1")]
    joined = tar(first, tar_format) + tar(deep, tarfile.USTAR_FORMAT) + tar(second, tar_format)
    assert [(name.decode(), data) for name, data in parse_tar(io.BytesIO(joined))] == first + deep + second


@given(st.integers(0, 4095), st.integers(1, 255), st.booleans())
def test_damage_never_loses_a_member_in_silence(position, change, is_cut):
    data = bytearray(tar({"é.png": b"1" * 512, "b.png": b"2" * 512}))
    data[position] ^= change
    try:
        found = list(parse_tar(io.BytesIO(data[:position] if is_cut else data)))
    except (ValueError, EOFError):
        return
    assert not is_cut and [len(content) for _, content in found] == [512, 512]


@pytest.mark.framework
def test_the_real_package_reads_an_export(wds, monkeypatch):
    monkeypatch.setattr(export, "_SHARD_SAMPLES", 2)
    paths = ["../a.b.jpg", "../a_b.png", "https://host/c.jpg", None, "é/d.jpg"]
    rows = [
        {"image": np.full((9, 9, 3), n, np.uint8), "mask": np.eye(9, dtype=np.uint8) * n, "path": path}
        | {
            "label": n,
            "caption": f"é {n}",
            "boxes": np.ones((n, 4), np.float32),
            "score": n / 2,
            "raw": b"\0",
        }
        for n, path in enumerate(paths)
    ]
    write(rows, "ds")
    run("export", "ds", "shards", "--format=webdataset")
    samples = list(wds.WebDataset("shards/shard-{000000..000002}.tar", shardshuffle=False).decode("rgb8"))
    assert [sample["__key__"] for sample in samples] == ["_/a_b", "_/a_b-2", "000000002", "000000003", "é/d"]
    for row, sample in zip(rows, samples, strict=True):
        assert (sample["cls"], sample["txt"], sample["raw"]) == (row["label"], row["caption"], b"\0")
        assert sample["json"] == {"path": row["path"], "score": row["score"]}
        np.testing.assert_array_equal(sample["png"], row["image"])
        np.testing.assert_array_equal(sample["mask.png"][..., 0], row["mask"])
        np.testing.assert_array_equal(sample["boxes.npy"], row["boxes"])


def test_a_round_trip_keeps_files_labels_and_classes(photos):
    write(ip.from_images(photos, labels="folder", store="original"), "ds")
    run("export", "ds", "shards", "--format=webdataset")
    with tarfile.open("shards/shard-000000.tar") as shard:
        assert shard.extractfile("dog/dog-003.jpg").read() == (photos / "dog/dog-003.jpg").read_bytes()
    run("build", "shards", "back", "--classes=shards/classes.json", "--scheduler=sync")
    back = ip.open_dataset("back")
    assert len(back) == 40
    assert all(row["path"].startswith(back.classes[row["label"]]) for row in back)
