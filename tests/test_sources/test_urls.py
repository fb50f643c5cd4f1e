"""`from_urls`. Every URL that is fetched leads to a server on the loopback that the test has started."""

import json
import threading
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.input_files import png
from support.shortcuts import run, write
from support.web_server import web_server

import imgparquet as ip
from imgparquet._sources.urls import client, downloads, rules, url_table
from imgparquet.errors import OptionError, SourceError, StorageError, TooManyRejectedError

pytestmark = pytest.mark.filterwarnings("ignore::imgparquet.errors.ImgParquetWarning")


@pytest.fixture
def web(monkeypatch, tmp_path):
    monkeypatch.setattr(client, "_FIRST_WAIT_SECONDS", 0.005)
    monkeypatch.chdir(tmp_path)
    with web_server() as server:
        yield server


def source(table, **options):
    return ip.from_urls(table, **{"allow_private": True, "shuffle": False, **options})


def reasons(web, names, **options):
    """Build these beside two good images, and return why each is rejected, or None."""
    urls = [f"{web.url}/{name}" for name in names]
    ds = write(source([*web.images(2), *urls], **options), "out", max_rejected=100)
    found = {entry["path"]: entry["reason"] for entry in ds.rejected()}
    assert len(ds) + len(found) == len(urls) + 2
    return [found.get(url) for url in urls]


def test_rows_keep_their_columns_and_order_however_the_answers_come(web, monkeypatch):
    monkeypatch.setattr(downloads, "_MEMORY_BYTES", 300)  # so that the rest wait on disk
    last_was_asked = threading.Event()
    web.routes["0.png"] = lambda request: last_was_asked.wait(60) and request.answer(200, png(0))
    web.before = lambda request: request.path == "/39.png" and last_was_asked.set()
    frame = pd.DataFrame({"URL": web.images(40), "n": range(40), "image": "theirs"})
    ds = write(source(frame, size=3, color="gray", connections=8), "out")
    assert list(ds.schema.fields) == ["image", "path", "URL", "n", "table_image"]
    assert ds[:]["image"][:, 0, 0].tolist() == ds[:]["n"].tolist() == list(range(40))
    assert ds[:]["path"].tolist() == web.images(40)


def test_a_column_makes_way_whatever_its_case(web):
    ds = write(source(pd.DataFrame({"url": web.images(2), "Path": "theirs"})), "out")
    assert list(ds.schema.fields) == ["image", "path", "url", "table_Path"]


def test_the_shuffle_repeats_and_originals_are_kept(web):
    first, again = (write(source(web.images(20), shuffle=True, store="original"), name) for name in "ab")
    assert first[:]["path"].tolist() == again[:]["path"].tolist() != web.images(20)
    assert set(pq.read_table(next(Path("a").glob("*.parquet")))["image"].to_pylist()) == set(
        map(png, range(20))
    )


def test_what_is_no_image_is_rejected_with_its_status_and_asked_once(web):
    web.routes |= {
        "page": lambda request: request.answer(200, b"<html>" * 50, Content_Type="text/html"),
        "empty": lambda request: request.answer(200),
        "locked": lambda request: request.answer(403),
        "noai": lambda request: request.answer(200, png(1), X_Robots_Tag="noindex, noai"),
        "noimageai": lambda request: request.answer(200, png(1), X_Robots_Tag="noimageai"),
        "mislabelled": lambda request: request.answer(200, png(1), Content_Type="text/html"),
    }
    assert reasons(web, ["gone", *web.routes]) == [
        "HTTP 404 Not Found",
        "HTTP 200 OK, but not an image in a supported format (text/html)",
        "HTTP 200 OK, but not an image in a supported format (empty)",
        "HTTP 403 Forbidden",
        "its server opts out with X-Robots-Tag: noai",
        "its server opts out with X-Robots-Tag: noimageai",
        None,
    ]
    assert set(map(len, web.requests.values())) == {1}


def test_passing_failures_are_retried_and_lasting_ones_rejected(web):
    def once(status, **headers):
        return lambda r: r.answer(200, png(1)) if web.requests[r.path][1:] else r.answer(status, **headers)

    web.routes |= {
        "busy": once(429, Retry_After="1"),
        "flaky": once(502),
        "broken": lambda request: request.answer(500),
        "cut": lambda request: request.answer(200, png(1), length=999),
        "tomorrow": lambda request: request.answer(503, Retry_After="86400"),
    }
    assert reasons(web, web.routes) == [
        None,
        None,
        "HTTP 500 Internal Server Error, in 3 attempts",
        "its response was cut short or malformed, in 3 attempts",
        "HTTP 503 Service Unavailable, with a Retry-After of more than 120 s",
    ]
    assert [len(web.requests[f"/{name}"]) for name in ("broken", "cut", "tomorrow")] == [3, 3, 1]
    assert web.requests["/busy"][1] - web.requests["/busy"][0] >= 1


def test_a_response_is_limited_in_bytes(web, monkeypatch):
    def endless(request):
        request.answer(200, png(1), length=None)
        while not web.closing.is_set():
            request.wfile.write(bytes(2**16))

    monkeypatch.setattr(client, "_MAX_BYTES", 2**20)
    web.routes |= {"endless": endless, "huge": lambda request: request.answer(200, length=2**40)}
    assert reasons(web, web.routes) == ["HTTP 200 OK, but larger than 1 MiB"] * 2


@pytest.mark.slow
def test_a_response_is_limited_in_time(web):
    def dripping(request):
        request.answer(200, png(1), length=None)
        while not web.closing.wait(0.05):
            request.wfile.write(b"\0")

    web.routes |= {"dripping": dripping, "silent": lambda request: web.closing.wait()}
    assert reasons(web, web.routes, timeout=1) == ["it timed out after 1 s, in 3 attempts"] * 2


def test_one_host_gets_half_of_the_connections(web):
    three_at_once, slots, excess = threading.Barrier(3), threading.Semaphore(3), []

    def count(request):
        if not slots.acquire(blocking=False):
            excess.append(request.path)
        three_at_once.wait(60)
        web.closing.wait(0.02)
        slots.release()

    web.before = count
    assert len(write(source(web.images(18), connections=6), "out")) == 18
    assert excess == []


def test_only_http_is_taken_also_after_a_redirect(web, tmp_path):
    (tmp_path / "own.png").write_bytes(png(1))
    web.routes |= {
        "to/image": lambda request: request.answer(301, Location="../5.png?a=%2F%3d"),
        "to-file": lambda request: request.answer(302, Location=(tmp_path / "own.png").as_uri()),
        "loop": lambda request: request.answer(307, Location="/loop"),
        "a%20b/%C3%A9": lambda request: request.answer(200, png(1)),
    }
    assert reasons(web, ["to/image", "to-file", "loop", "a b/é"]) == [
        None,
        "it redirects to a URL that is not an http or https URL",
        "it redirects more than 10 times",
        None,
    ]
    assert "/5.png?a=%2F%3d" in web.requests
    others = [
        (tmp_path / "own.png").as_uri(),
        "own.png",
        web.url.replace("http", "ftp"),
        None,
        "http://[",
        "http://",
    ]
    ds = write(source(web.images(1) + others), "others", max_rejected=10)
    assert (len(ds), len(ds.rejected())) == (1, 6)


def test_a_private_address_is_refused_by_number_and_by_name(web):
    urls = [*web.images(1), f"http://localhost:{web.server_port}/1.png"]
    with pytest.raises(
        TooManyRejectedError, match="and 1 more: it has a private address, which needs allow_private"
    ):
        write(ip.from_urls(urls), "out")
    assert not web.requests


def test_a_redirect_to_a_private_address_is_refused_and_no_proxy_is_used(web, monkeypatch):
    monkeypatch.setattr(rules, "is_public", lambda address: address == "127.0.0.2")
    monkeypatch.setenv("http_proxy", web.url)
    monkeypatch.setenv("no_proxy", "")
    with web_server("127.0.0.2") as public:
        public.routes["in"] = lambda request: request.answer(302, Location=web.images(1)[0])
        (reason,) = reasons(public, ["in"], allow_private=False)
    assert reason.startswith("it redirects to a URL that has a private address")
    assert not web.requests


def test_secrets_are_sent_and_never_stored(web):
    def private(request):
        is_allowed = request.headers["Authorization"] and request.path.endswith("X-Amz-Signature=s3cret%2F")
        request.answer(200, png(1)) if is_allowed else request.answer(403)

    def look(row):  # while the build's own files are there
        assert not any(b"s3cret" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
        return row

    web.routes |= {
        "private": private,
        "echo": lambda request: request.answer(200, request.path[-9:].encode()),
    }
    signed = web.url.replace("//", "//me:s3cret@") + "/{}?w=1&X-Amz-Signature=s3cret%2F"
    urls = [signed.format(name) for name in ("private", "gone", "echo")]
    table = pa.table(
        {"url": urls, "note": [f"see {url} too" for url in urls], "sizes": [[url] for url in urls]}
    )
    ds = write(source(table).map(look), "out", max_rejected=2)
    look(None)
    assert ds[0]["path"] == ds[0]["url"] == ds[0]["sizes"][0] == f"{web.url}/private?w=1"
    assert ds[0]["note"] == f"see {web.url}/private?w=1 too"


@pytest.mark.parametrize("failure", [lambda request: True, lambda request: request.answer(503)])
@pytest.mark.parametrize("fails_from", [0, 10, 15])
def test_an_outage_fails_the_build_and_a_resume_fetches_again(web, failure, fails_from):
    web.before = lambda request: len(web.requests) > fails_from and failure(request)
    rows = source(web.images(30), connections=1)
    with pytest.raises(StorageError, match="outage"):
        write(rows, "out", num_files=3)
    web.before = lambda request: None
    web.requests.clear()
    ds = write(rows, "out", num_files=3, resume=True)
    assert (ds[:]["path"].tolist(), ds.rejected()) == (web.images(30), [])
    assert len(web.requests) == 30 - fails_from // 10 * 10


def test_a_dead_host_is_no_outage_even_if_it_fills_a_task(web):
    with web_server() as dead:
        dead.before = lambda request: True
        ds = write(source(dead.images(5) + web.images(15)), "out", num_files=4)
    assert (len(ds), len(ds.rejected())) == (15, 5)


def test_a_main_host_that_stops_answering_is_an_outage(web):
    with web_server() as main, pytest.raises(StorageError, match="outage"):
        main.before = lambda request: len(main.requests) > 3
        write(source(web.images(5) + main.images(10), connections=1), "out")


def test_parquet_is_read_by_the_tasks_a_few_rows_each(web, monkeypatch):
    table = pa.table({"url": web.images(25), "n": range(25), "size": [[{"w": n}] * n for n in range(25)]})
    Path("meta").mkdir()
    for name, rows in {"a": table[:11], "b": table[:0], "c": table[11:]}.items():
        pq.write_table(rows, f"meta/{name}.parquet", row_group_size=4)
    reads, read = [], url_table._ParquetRows.read
    monkeypatch.setattr(url_table, "_BATCH_ROWS", 3)
    monkeypatch.setattr(url_table._ParquetRows, "read", lambda self: reads.append(self.rows) or read(self))
    bag = source("meta/*.parquet").to_bag()
    assert reads == []
    assert bag.count().compute(scheduler="sync") == 25
    ds = write(source("meta"), "out", num_files=4)
    assert [(row["n"], len(json.loads(row["size"])), row["image"][0, 0, 0]) for row in ds] == [
        (n, n, n) for n in range(25)
    ]


@pytest.mark.parametrize("key", [True, "n"])
def test_skip_existing_fetches_only_the_new_urls(web, key):
    def append(count, signature):
        web.requests.clear()
        table = pa.table({"url": [f"{url}?sig={signature}" for url in web.images(count)], "n": range(count)})
        return write(source(table), "out", mode="append", skip_existing=key)

    append(3, "old")
    assert append(5, "new")[:]["n"].tolist() == list(range(5))
    assert sorted(web.requests) == ["/3.png?sig=new", "/4.png?sig=new"]
    assert (append(5, "newer").snapshot, len(web.requests)) == (2, 0)


def test_a_view_of_a_dataset_is_a_table(web):
    table = write([{"link": url, "n": n} for n, url in enumerate(web.images(6))], "table")
    assert write(source(table.where([("n", ">", 3)])), "out")[:]["n"].tolist() == [4, 5]


@pytest.mark.parametrize(
    ("name", "text", "other"),
    [
        ("a.txt", "{0}\r\n\r\n{1}\r\n", None),
        ("a.csv", "url\n{0}\n{1}\n", None),
        ("a.csv", '\ufeffcaption;Image URL\n"a; b";{0}\nc;{1}\n', ["a; b", "c"]),
        ("a.csv", 'url,caption\n"{0}",a\n"{1}",c\n', ["a", "c"]),
        ("a.tsv", '"a" cat, 2\t{0}\n"c\t{1}\n', ['"a" cat, 2', '"c']),
        ("a.tsv", "{0}\ta cat.jpg\n{1}\tc\n", ["a cat.jpg", "c"]),
        ("a.jsonl", '{{"url": "{0}", "text": "a"}}\n{{"url": "{1}"}}\n', ["a", None]),
    ],
)
def test_text_tables_are_read_as_published(web, name, text, other):
    urls = [f"{url}?w=1,h=2" for url in web.images(2)]
    Path(name).write_bytes(text.format(*urls).encode())
    columns = [list(values) for name, values in write(source(name), "out")[:].items() if name != "image"]
    assert [values for values in columns if values != urls] == [other] * bool(other)
    assert columns[0] == urls


def test_mistakes_are_named(web):
    with pytest.raises(SourceError, match=r"Several columns .* 'small', 'large'"):
        write(source(pa.table({"small": web.images(1), "large": web.images(1)})), "out")
    with pytest.raises(SourceError, match="no rows"):
        write(source([]), "out")
    for options in ({"timeout": 0}, {"connections": 0}, {"allow_private": "no"}, {"url_column": 1}):
        with pytest.raises(OptionError, match=next(iter(options))):
            source([], **options)


def test_the_command_recognises_tables_of_urls(web):
    frame = pd.DataFrame({"url": web.images(3), "caption": "a"})
    frame.to_csv("urls.csv", index=False)
    frame.to_parquet("urls.parquet")
    Path("urls.txt").write_text("\n".join(web.images(3)))
    for name in ("urls.csv", "urls.parquet", "urls.txt"):
        run("build", name, f"{name}-out", "--size=2", "--allow-private", "--timeout=20", "--scheduler=sync")
        assert ip.open_dataset(f"{name}-out")[:]["image"].shape == (3, 2, 2, 3)
    web.requests.clear()
    assert "--format urls" in run("build", "urls.parquet", "copy", "--scheduler=sync").output
    assert list(ip.open_dataset("copy").schema.fields) == ["url", "caption"] and not web.requests


@pytest.mark.slow
@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_a_cluster_reads_a_remote_table(web, place, dask_cluster, tmp_path):
    with place.fs.open(f"{place.path}/urls.parquet", "wb") as file:
        pq.write_table(pa.table({"url": web.images(20)}), file)
    rows = source(place.join("urls.parquet"), storage_options=place.storage_options)
    ds = write(rows, tmp_path / "out", scheduler=dask_cluster, num_files=3)
    assert ds[:]["path"].tolist() == web.images(20)
