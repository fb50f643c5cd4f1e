"""Datasets and images on a web server, which may refuse, fail, or lack ranges and index pages."""

import io
import re
import threading
from collections import defaultdict
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.numbered_datasets import assert_whole, ids_of, write_numbered
from support.services import LOOPBACK

import imgparquet as ip
from imgparquet.errors import ImgParquetWarning, NotFoundError, StorageError

pytest.importorskip("aiohttp")


class Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        if status := self.server.status_of(self.path):
            return self.send_error(status)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (wanted and self.server.has_ranges):
            return super().send_head()
        data = Path(self.translate_path(self.path)).read_bytes()[int(wanted[1]) : int(wanted[2]) + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return io.BytesIO(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=lambda _: None))
    with ThreadingHTTPServer((LOOPBACK, 0), partial(Handler, directory=tmp_path)) as server:
        server.url = f"http://{LOOPBACK}:{server.server_port}"
        server.status_of, server.has_ranges, server.handle_error = lambda path: None, True, lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("index", [None, 403, 404])
def test_a_dataset_opens_with_or_without_index_pages(server, tmp_path, index):
    for start in range(0, 30, 5):
        write_numbered(tmp_path / "ds", 5, start=start, mode="append")
    server.status_of = lambda path: None if (tmp_path / path[1:]).is_file() else index
    ds = ip.open_dataset(f"{server.url}/ds")
    assert (ds.snapshot, ids_of(ds)) == (6, list(range(30)))
    assert len(ip.open_dataset(ds.url, snapshot=2)) == 10
    with pytest.raises(StorageError if index == 403 else NotFoundError, match="nothing"):
        ip.open_dataset(f"{server.url}/nothing")


def test_a_server_without_ranges_is_read_with_a_warning_whose_advice_works(server, tmp_path):
    write_numbered(tmp_path / "ds", 20, side=300, per_group=4)
    server.has_ranges = False
    with pytest.warns(ImgParquetWarning, match="ignores range requests.*simplecache::"):
        assert_whole(ip.open_dataset(f"{server.url}/ds")[:])
    options = {"simplecache": {"cache_storage": str(tmp_path / "cache")}}
    assert_whole(ip.open_dataset(f"simplecache::{server.url}/ds", storage_options=options)[:])


@pytest.mark.parametrize(("status", "said"), [(503, "503.*reachable"), (403, "403.*permissions")])
def test_a_failing_server_is_taken_neither_for_damage_nor_for_absence(server, photos, tmp_path, status, said):
    write_numbered(tmp_path / "ds", 5)
    ds = ip.open_dataset(f"{server.url}/ds")
    server.status_of = lambda path: status
    source = ip.from_images([f"{server.url}/photos/cat/cat-000.jpg"])
    for attempt in (
        lambda: ds[0],
        lambda: ip.open_dataset(ds.url),
        lambda: ip.write_dataset(source, tmp_path / "new"),
    ):
        with pytest.raises(StorageError, match=said):
            attempt()


def test_a_passing_failure_is_retried(server, tmp_path):
    write_numbered(tmp_path / "ds", 5)
    statuses = defaultdict(lambda: iter([503, 502, 500]))
    server.status_of = lambda path: next(statuses[path], None)
    assert_whole(ip.open_dataset(f"{server.url}/ds")[:])


def test_listed_urls_without_an_extension_are_spoken_of(server, photos, tmp_path):
    (photos / "cat/cat-001.jpg").rename(photos / "cat/12345")
    urls = [f"{server.url}/photos/cat/{name}" for name in ("cat-000.jpg", "12345")]
    with pytest.warns(ImgParquetWarning, match=r"'12345'.*extension"):
        assert len(ip.write_dataset(ip.from_images(urls), tmp_path / "ds", scheduler="sync")) == 1
