"""Lack of memory, a missing decoder and an I/O error are not called damage, and reject no file."""

import errno
import io
import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import simplejpeg
from support import SCRIPTS
from support.input_files import write_files
from support.sample_images import build, gradient, saved

import imgparquet as ip
from imgparquet._schema.decoding import decode_cell
from imgparquet.errors import DamagedDatasetError, MissingExtraError, StorageError

RGB = gradient(20, 30)
JPEG = saved(RGB, "JPEG")


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_real_decoders_under_a_memory_limit_give_the_pixels_or_a_memory_error(tmp_path):
    large = gradient(1200, 1600)
    files = {
        "progressive.jpg": saved(large, "JPEG", progressive=True),
        "lossless.webp": saved(large, "WEBP", lossless=True, method=0, quality=0),
        "a.avif": saved(large, "AVIF", speed=10),
        "a.jp2": saved(large, "JPEG2000"),
    }
    script, folder = SCRIPTS / "short_of_memory.py", write_files(tmp_path / "in", files)
    # glibc then takes each large block from the system, and keeps none in reserve.
    environment = os.environ | {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "100000"}
    spare_mb = ["1", "4", "7", "10", "14", "20", "1000"]
    output = subprocess.check_output([sys.executable, script, folder, *spare_mb], env=environment)
    for name, outcomes in json.loads(output).items():
        assert {outcome.split(":")[0] for outcome in outcomes} == {"right", "MemoryError"}, name


def failing_with(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.mark.parametrize(
    ("fault", "in_build", "in_reader"),
    [
        (MemoryError(), MemoryError, MemoryError),
        (ValueError("Insufficient memory (case 4)"), MemoryError, MemoryError),
        (ImportError("libjpeg.so: cannot open shared object file"), MissingExtraError, MissingExtraError),
        (OSError(errno.EIO, "Input/output error"), OSError, StorageError),
    ],
    ids=str,
)
@pytest.mark.parametrize("store", ["original", "jpeg"])
def test_a_fault_of_the_machine_is_raised_as_such(fault, in_build, in_reader, store, tmp_path, monkeypatch):
    ds = build(write_files(tmp_path / "before" / "in", {"a.jpg": JPEG}), store=store)
    monkeypatch.setattr(simplejpeg, "decode_jpeg", failing_with(fault))
    with pytest.raises(in_reader):
        ds[0]
    with pytest.raises(in_reader), ds.reader(batch_size=1) as reader:
        next(reader)
    with pytest.raises(in_build):
        build(write_files(tmp_path / "after" / "in", {"a.jpg": JPEG, "b.png": saved(RGB, "PNG")}))
    assert not (tmp_path / "after" / "dataset").exists()


def test_without_the_heif_extra_builds_and_readers_name_it(tmp_path, monkeypatch):
    file = io.BytesIO()
    pytest.importorskip("pillow_heif").encode("RGB", (30, 20), RGB.tobytes(), file)
    files = {"a.heic": file.getvalue(), "b.jpg": JPEG}
    ds = build(write_files(tmp_path / "before" / "in", files), store="original")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(MissingExtraError, match=r"imgparquet\[heif\]"):
        ds[:]
    with pytest.raises(MissingExtraError, match=r"a\.heic.*imgparquet\[heif\]"):
        build(write_files(tmp_path / "after" / "in", files))


def test_a_compressed_array_whose_header_asks_for_petabytes_is_damage():
    field = ip.UnischemaField("x", np.uint8, (None,), ip.CompressedNdarrayCodec())
    cell = io.BytesIO()
    with zipfile.ZipFile(cell, "w") as archive, archive.open("arr.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "|u1", "fortran_order": False, "shape": (2**55,)}
        )
    with pytest.raises(DamagedDatasetError, match="0 bytes cannot be"):
        decode_cell(field, cell.getvalue())
