import io
import os
import random
import struct
import tarfile
import threading
import zipfile
import zlib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pytest
from support.input_files import build, class_names, png, rows_of, write_files

import imgparquet as ip
from imgparquet import errors
from imgparquet._fs.local import LocalFolder
from imgparquet._sources import inventory

FILES = {f"{label}/{n} é.png": png(n + 100 * (label == "dog")) for label in ("cat", "dog") for n in range(12)}
ZIP_METHODS = {"zip": zipfile.ZIP_DEFLATED, "stored": zipfile.ZIP_STORED, "lzma": zipfile.ZIP_LZMA}
KINDS = [*ZIP_METHODS, "tar", "gz", "bz2", "xz", "zst"]

pytestmark = pytest.mark.filterwarnings("ignore::imgparquet.errors.ImgParquetWarning")


def archive(kind, files):
    buffer = io.BytesIO()
    if kind == "zst":
        return pa.compress(archive("tar", files), "zstd", asbytes=True)
    if kind in ZIP_METHODS:
        with zipfile.ZipFile(buffer, "w", ZIP_METHODS[kind]) as opened:
            for name, data in files.items():
                opened.writestr(name, data)
        return buffer.getvalue()
    with tarfile.open(fileobj=buffer, mode="w" if kind == "tar" else f"w:{kind}") as opened:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            opened.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def saved(tmp_path, data):
    return write_files(tmp_path, {"archive": data}) / "archive"


def summary(url, **options):
    rows = rows_of(ip.from_images(url, labels="folder", **options))
    return [(row["path"], row["label"], row["image"][0, 0, 0]) for row in rows]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wrapping", ["", "./", "data/photos/"])
def test_an_archive_gives_the_rows_of_its_folder(tmp_path, kind, wrapping):
    litter = {"__MACOSX/cat/._0.png": b"?", "README.txt": b"", "cat/.DS_Store": b"?"}
    url = saved(tmp_path, archive(kind, {wrapping + name: data for name, data in FILES.items()} | litter))
    assert summary(url) == summary(write_files(tmp_path / "folder", FILES))


@pytest.mark.parametrize("kind", ["zip", "tar", "gz"])
def test_archives_are_read_where_they_lie(place, tmp_path, kind):
    place.fs.pipe_file(f"{place.path}/photos.bin", archive(kind, FILES))
    found = summary(place.join("photos.bin"), storage_options=place.storage_options)
    assert found == summary(write_files(tmp_path, FILES))


def test_root_picks_a_folder_in_the_archive(tmp_path):
    url = saved(tmp_path, archive("zip", {"all\\train\\cat\\1.png": png(1), "all/val/dog/2.png": png(2)}))
    assert summary(url, root="all/val") == summary(url, root=url / "all/val") == [("dog/2.png", 0, 2)]
    assert summary(url, root="all/train/") == [("cat/1.png", 0, 1)]
    assert {row["path"] for row in rows_of(ip.from_images(url))} == {
        "all/train/cat/1.png",
        "all/val/dog/2.png",
    }
    with pytest.raises(errors.SourceError, match="has no folder 'test/'"):
        summary(url, root="test")


def windows_zip(names, code_page, *, says_unicode=False):
    class InCodePage(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode(code_page), self.flag_bits

    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as opened:
        for number, name in enumerate(names):
            info = InCodePage(name)
            if says_unicode:
                field = struct.pack("<BI", 1, zlib.crc32(name.encode(code_page))) + name.encode()
                info.extra = struct.pack("<HH", 0x7075, len(field)) + field
            opened.writestr(info, png(number))
    return buffer.getvalue()


@pytest.mark.parametrize("separator", ["/", "\\"])
@pytest.mark.parametrize(
    ("code_page", "folders"),
    [
        ("cp932", ["ソファ", "ソース", "表"]),
        ("big5", ["功夫", "功課", "許"]),
        ("cp850", ["café", "thé", "ö"]),
    ],
)
def test_a_letter_in_a_code_page_is_no_folder_separator(tmp_path, code_page, folders, separator):
    names = [f"{folder}{separator}1.png" for folder in ["cat", *folders]]
    found = summary(saved(tmp_path, windows_zip(names, code_page)), shuffle=False)
    assert len({label for _, label, _ in found}) == 4
    assert all(path.split("/")[1:] == ["1.png"] for path, _, _ in found)
    told = summary(saved(tmp_path, windows_zip(names, code_page, says_unicode=True)))
    assert {pixel: path for path, _, pixel in told} == {n: v.replace("\\", "/") for n, v in enumerate(names)}


def test_a_zip_whose_separators_stay_unclear_says_so(tmp_path):
    url = saved(tmp_path, windows_zip(["ソファ\\1.png", "ソース\\1.png"], "cp932"))
    with pytest.warns(errors.ImgParquetWarning, match="does not say how its names are encoded"):
        build(ip.from_images(url), tmp_path)


def test_an_archive_of_one_class_keeps_it(tmp_path):
    assert summary(saved(tmp_path, archive("tar", {"pets/cat/1.png": png(1)}))) == [("cat/1.png", 0, 1)]


def test_masks_may_be_an_archive(tmp_path):
    masks = saved(tmp_path, archive("gz", {f"masks/{name}": data for name, data in FILES.items()}))
    rows = rows_of(ip.from_images(write_files(tmp_path / "images", FILES), masks=masks, color="gray"))
    assert len(rows) == len(FILES)
    assert all(np.array_equal(row["image"], row["mask"]) for row in rows)


def test_a_large_compressed_tar_still_puts_every_class_in_every_file(tmp_path, monkeypatch):
    monkeypatch.setattr(inventory, "_WINDOW_BYTES", 3 * len(png(0)))
    ds = build(ip.from_images(saved(tmp_path, archive("gz", FILES)), labels="folder"), tmp_path, num_files=2)
    assert class_names(ds) == {name: name[:3] for name in FILES}
    assert [set(ds[part]["label"]) for part in (slice(12), slice(12, 24))] == [{0, 1}, {0, 1}]
    # No row comes more than a window before one that precedes it in the archive.
    stored = [list(FILES).index(path) for path in ds[:12]["path"]]
    assert max(abs(sorted(stored).index(place) - row) for row, place in enumerate(stored)) <= 3


@pytest.mark.parametrize(("kind", "passes"), [("stored", 2), ("tar", 2), ("gz", 9)])
def test_an_archive_is_not_read_again_for_each_image(tmp_path, monkeypatch, kind, passes):
    files = {f"{n}.png": png(n) + random.Random(n).randbytes(100_000) for n in range(60)}
    url = saved(tmp_path, archive(kind, files))
    read, lengths = LocalFolder.read, []
    monkeypatch.setattr(LocalFolder, "read", lambda *args: lengths.append(len(data := read(*args))) or data)
    assert len(rows_of(ip.from_images(url))) == 60
    assert url.stat().st_size * 0.9 < sum(lengths) < url.stat().st_size * passes


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_links_in_a_tar_lead_to_its_files_and_never_out_of_it(tmp_path, mode):
    folder = write_files(tmp_path / "in", {"cat/1.png": png(1), "../outside.png": png(2)})
    os.link(folder / "cat/1.png", folder / "cat/2.png")
    (folder / "cat/3.png").symlink_to("../cat/2.png")
    (folder / "cat/4.png").symlink_to(tmp_path / "outside.png")
    with tarfile.open(tmp_path / "a.tar", mode) as opened:
        opened.add(folder, "in")
    ds = build(ip.from_images(tmp_path / "a.tar", labels="folder"), tmp_path)
    assert ds[:]["image"][:, 0, 0, 0].tolist() == [1, 1, 1]
    assert [entry["path"] for entry in ds.rejected()] == ["cat/4.png"]


def test_a_damaged_or_encrypted_file_in_a_zip_is_rejected_by_name(tmp_path):
    data = bytearray(archive("stored", {f"{n}.png": png(n) for n in range(3)}))
    data[data.index(png(1)) + 45] ^= 1
    data[data.rindex(b"PK\1\2") + 8] |= 1
    ds = build(ip.from_images(saved(tmp_path, data)), tmp_path)
    reasons = {entry["path"]: entry["reason"] for entry in ds.rejected()}
    assert list(ds[:]["path"]) == ["0.png"]
    assert "CRC" in reasons["1.png"]
    assert "encrypted" in reasons["2.png"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_archive_is_refused(tmp_path, kind):
    data = archive(kind, FILES)
    # For a plain tar, this is where one file ends and the next begins.
    for length in (len(data) // 3, 2048 if kind == "tar" else len(data) - 3):
        with pytest.raises(errors.SourceError, match="damaged or truncated"):
            summary(saved(tmp_path, data[:length]))


@pytest.mark.parametrize("kind", ["zip", "lzma", "tar", "gz"])
def test_random_damage_gives_our_error_or_the_right_pixels(tmp_path, kind):
    whole, rng = archive(kind, {f"{n}.png": png(n) for n in range(3)}), random.Random(0)
    for _ in range(40):
        data = bytearray(whole)
        data[rng.randrange(min(len(data), 3072))] = rng.randrange(256)
        try:
            rows = rows_of(ip.from_images(saved(tmp_path, data)))
        except errors.SourceError:
            continue
        assert all(row["image"].max() < 3 for row in rows)


def test_a_web_server_that_sends_no_ranges_is_named_as_the_cause(tmp_path):
    pytest.importorskip("aiohttp")
    name = saved(tmp_path, archive("zip", {"cat/1.png": png(1)})).name
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            with pytest.raises(errors.SourceError, match="cannot send part of a file"):
                summary(f"http://127.0.0.1:{server.server_port}/{name}")
        finally:
            server.shutdown()
