"""The same promises on every kind of storage, and clear errors when storage is out of reach."""

import gzip
import json
import sys
import uuid
import zipfile

import fsspec
import numpy as np
import pytest
from click.testing import CliRunner
from fsspec.implementations.memory import MemoryFileSystem
from support.faults import (
    assert_no_litter,
    facts,
    files_in,
    ids_in,
    intercepted,
    is_commit,
    is_receipt,
    kill,
    run,
    write,
)
from support.services import LOOPBACK, Place, free_port

import imgparquet as ip
from imgparquet._cli import main
from imgparquet._fs import hdfs
from imgparquet._fs.urls import open_folder
from imgparquet.errors import AlreadyExistsError, MissingExtraError, NotFoundError, OptionError, StorageError

pytestmark = pytest.mark.filterwarnings("ignore:.*must be the only writer")

ODD = "a#b?c%20d=e [f]*+&é"


def inside(place, name):
    return Place(place.join(name), place.storage_options)


def upload(photos, place):
    for path in sorted(photos.glob("*/*-00[0-3].jpg")):
        place.fs.makedirs(f"{place.path}/{path.parent.name}", exist_ok=True)
        place.fs.pipe_file(f"{place.path}/{path.relative_to(photos)}", path.read_bytes())


def assert_holds_the_photos(ds, photos):
    rows = ds[:]
    assert (len(ds), ds.classes) == (8, ["cat", "dog"])
    expected = [ip.decode_image((photos / path).read_bytes(), size=8) for path in rows["path"]]
    np.testing.assert_array_equal(rows["image"], expected)


def test_create_append_and_overwrite_keep_partitions_and_credentials_apart(any_place):
    place = any_place
    write([0, 1, 2], place, partition_by="odd")
    write([3, 4], place, mode="append")
    assert ids_in(place) == [0, 1, 2, 3, 4]
    assert {name.partition("/")[0] for name in files_in(place)} == {"odd=0", "odd=1", "_imgparquet"}
    with pytest.raises(AlreadyExistsError):
        write([5], place)
    write([5], place, mode="overwrite")
    assert ids_in(place) == [5]
    assert_no_litter(place)
    stored = b"".join(place.fs.cat_file(f"{place.path}/{name}") for name in files_in(place))
    assert place.storage_options.get("secret", place.url).encode() not in stored


def test_odd_names_are_taken_literally_in_sources_destinations_and_partitions(any_place, photos):
    place = any_place
    options, data = {"storage_options": place.storage_options}, (photos / "cat/cat-000.jpg").read_bytes()
    forbidden = dict.fromkeys(map(ord, "?*" if "/exfat/" in place.url else ""))
    name_of_odd, inputs = ODD.translate(forbidden), "in#?%=".translate(forbidden)
    folder = open_folder(place.url, place.storage_options)
    names = [f"{name_of_odd}/{name_of_odd}.jpg", "plain/a#1.jpg"]
    for name in names:
        folder.write(f"{inputs}/{name}", data)
    neighbour, odd = inside(place, "a"), inside(place, name_of_odd)
    write([7], neighbour)

    source = ip.from_images(place.join(inputs), size=8, shuffle=False, **options)
    source = source.map(lambda row: {**row, "kind": row["path"]})
    for mode in ("create", "overwrite"):
        ds = write(source, odd, mode=mode, partition_by="kind")
    assert ds[:]["kind"].tolist() == ds[:]["path"].tolist() == names
    np.testing.assert_array_equal(ds[0]["image"], ip.decode_image(data, size=8))
    assert facts("verify", odd)["ok"]
    assert len(list(folder.walk(name_of_odd))) == 4  # two snapshots and two data files
    assert sorted(entry.name for entry in folder.entries()) == ["a", name_of_odd, inputs]
    assert ids_in(neighbour) == [7]


def test_a_build_killed_at_its_commit_is_resumed(any_place):
    write([0, 1], any_place)
    kill(lambda: write([2, 3], any_place, mode="append"), is_commit)
    assert ids_in(any_place) == [0, 1]
    write([2, 3], any_place, mode="append", resume=True)
    assert ids_in(any_place) == [0, 1, 2, 3]


def test_an_edit_keeps_the_earlier_rows_readable(any_place):
    before = write(range(4), any_place)
    ip.delete_rows(before.where([("id", "==", 1)]), scheduler="sync")
    assert (ids_in(any_place), before[:]["id"].tolist()) == ([0, 2, 3], [0, 1, 2, 3])
    assert facts("verify", any_place)["ok"]


def test_a_destination_that_is_a_file_is_refused(any_place):
    place = any_place
    place.fs.pipe_file(f"{place.path}/taken", b"mine")
    with pytest.raises(AlreadyExistsError, match="is a file"):
        write([0], inside(place, "taken"), mode="overwrite")
    assert "no imgparquet dataset" in run("vacuum", inside(place, "taken"), status=1).stderr
    assert place.fs.cat_file(f"{place.path}/taken") == b"mine"


def test_worker_processes_build_from_s3_into_hdfs(s3_place, hdfs_place, photos):
    upload(photos, s3_place)
    source = ip.from_images(s3_place.url, labels="folder", size=8, storage_options=s3_place.storage_options)
    assert_holds_the_photos(write(source, hdfs_place, scheduler="processes", workers=1), photos)


def test_the_command_line_takes_options_for_each_side(s3_place, hdfs_place, photos, tmp_path):
    def build(*arguments):
        result = CliRunner().invoke(main, ["build", *arguments, "--labels=folder", "--size=8", "--workers=1"])
        assert result.exit_code == 0, result.output
        assert s3_place.storage_options["secret"] not in result.output

    upload(photos, hdfs_place)
    target, source = inside(s3_place, "ds"), inside(s3_place, "photos")
    pairs = [f"--storage-options={key}={value}" for key, value in s3_place.storage_options.items()]
    build(
        hdfs_place.url, target.url, *pairs, "--source-storage-options=dfs.client.use.datanode.hostname=true"
    )
    assert_holds_the_photos(ip.open_dataset(target.url, storage_options=target.storage_options), photos)
    upload(photos, source)
    build(source.url, str(tmp_path / "ds"), "--source-storage-options", json.dumps(source.storage_options))
    assert_holds_the_photos(ip.open_dataset(tmp_path / "ds"), photos)


@pytest.mark.parametrize(
    "extra", [{}, {"client_kwargs": {"verify": True}}], ids=["signed URLs", "s3fs alone"]
)
def test_s3_gives_the_same_bytes_by_either_route(s3_place, extra):
    data, calls = gzip.compress(bytes(range(200))), []
    s3_place.fs.pipe_file(f"{s3_place.path}/a b+é", data, ContentEncoding="gzip")
    folder = open_folder(s3_place.url, s3_place.storage_options | extra)
    with intercepted(lambda operation, paths, call: calls.append(operation) or call()):
        for start, end in [(None, None), (0, 1), (5, 9), (None, 4), (7, None), (100, 9999)]:
            assert folder.read("a b+é", start, end) == data[start:end]
    assert calls.count("cat_file") == (6 if extra else 0)
    assert folder.read("a b+é", -4) == data[-4:]


def test_a_read_past_the_end_of_an_s3_file_is_not_retried(s3_place):
    folder, calls = open_folder(s3_place.url, s3_place.storage_options), []
    folder.write("short", b"abc")
    with (
        intercepted(lambda operation, _, call: calls.append(operation) or call()),
        pytest.raises(StorageError),
    ):
        folder.read("short", 10, 20)
    assert calls.count("cat_file") == 1


def test_a_listing_longer_than_one_page_is_whole(s3_place, monkeypatch):
    names = [f"{number % 2}/{number}.jpg" for number in range(7)]
    s3_place.fs.pipe({f"{s3_place.path}/{name}": b"x" for name in names})
    s3_place.fs.pipe_file(f"{s3_place.path}-beside/7.jpg", b"x")
    folder = open_folder(s3_place.url, s3_place.storage_options)
    monkeypatch.setattr(folder.fs, "req_kw", {"MaxKeys": 3})
    assert sorted(entry.name for entry in folder.walk()) == sorted(names)


@pytest.mark.parametrize(
    "template", ["memory://{name}", "simplecache::memory://{name}", "dir://{name}::file://{tmp}"]
)
def test_other_fsspec_backends_build_resume_and_vacuum(template, tmp_path):
    place = Place(template.format(name=uuid.uuid4().hex, tmp=tmp_path))
    write([0, 1], place, scheduler=None)
    kill(lambda: write([2, 3], place, mode="append"), is_commit)
    kill(lambda: write([8, 9], place, mode="append"), is_receipt, 1)
    assert ids_in(place) == [0, 1]
    write([2, 3], place, mode="append", resume=True)
    assert facts("vacuum", place)["abandoned"] == []
    assert len(facts("vacuum", place, "--older-than", 0)["abandoned"]) == 1
    assert ids_in(place) == [0, 1, 2, 3]
    assert facts("verify", place)["ok"]
    assert facts("info", place)["unfinished_builds"] == []


def test_a_chained_url_is_a_source(photos, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for path in photos.glob("*/*-00[0-3].jpg"):
            archive.write(path, path.relative_to(tmp_path))
    source = ip.from_images(f"zip://photos::{tmp_path}/all.zip", labels="folder", size=8)
    assert_holds_the_photos(ip.write_dataset(source, tmp_path / "ds", scheduler="sync"), photos)


def test_a_driver_that_breaks_off_in_a_snapshot_leaves_no_torn_one():
    class Brittle(MemoryFileSystem):
        protocol, broke = "brittle", False

        @classmethod
        def _strip_protocol(cls, path):
            return MemoryFileSystem._strip_protocol(path.removeprefix("brittle://"))

        def pipe_file(self, path, value, **ignored):
            breaks = "/snapshot-" in path and not Brittle.broke
            super().pipe_file(path, value[:20] if breaks else value)
            if breaks:
                Brittle.broke = True
                raise ConnectionResetError

    fsspec.register_implementation("brittle", Brittle, clobber=True)
    place = Place(f"brittle://{uuid.uuid4().hex}")
    with pytest.warns(ip.errors.ImgParquetWarning, match="ignores the condition"):
        write([0, 1], place, scheduler=None)
    assert (Brittle.broke, ids_in(place)) == (True, [0, 1])


def attempts(place, photos, tmp_path):
    """Each way to meet storage for the first time."""
    options = {"storage_options": place.storage_options}
    return [
        lambda: write(ip.from_images(photos), place),
        lambda: ip.write_dataset(ip.from_images(place.url, **options), tmp_path / "ds"),
        lambda: ip.open_dataset(place.url, **options),
    ]


def assert_each_fails(place, photos, tmp_path, error, message, most_calls):
    calls = []
    for attempt in attempts(place, photos, tmp_path):
        calls.clear()

        def count(operation, paths, call):
            calls.extend([operation] * (str(tmp_path) not in paths))
            return call()

        with intercepted(count), pytest.raises(error, match=message) as caught:
            attempt()
        assert len(calls) <= most_calls, calls
        assert place.storage_options.get("secret", "\0") not in str(caught.value)


@pytest.mark.parametrize(("protocol", "module"), [("s3", "s3fs"), ("hdfs", "hdfs_native.fsspec")])
def test_a_missing_driver_names_its_extra(protocol, module, photos, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, protocol, raising=False)
    monkeypatch.setattr(hdfs, "_hdfs_driver", hdfs._hdfs_driver.__wrapped__)
    address = f"{LOOPBACK}:{free_port()}"
    place = Place(f"{protocol}://{address}/ds", {"endpoint_url": f"http://{address}"})
    assert_each_fails(
        place, photos, tmp_path, MissingExtraError, rf"pip install 'imgparquet\[{protocol}\]'", 0
    )


@pytest.mark.parametrize("url", ["nonesuch://folder/ds", "s3://", "hdfs://127.0.0.1:port/ds"])
def test_a_url_that_makes_no_sense_is_named(url, photos, tmp_path):
    assert_each_fails(Place(url), photos, tmp_path, OptionError, "Check the URL", 0)


@pytest.mark.parametrize("wrong", [{"key": "nobody"}, {"secret": "not-the-secret"}])
def test_bad_credentials_are_not_retried(s3_place, wrong, photos, tmp_path):
    place = Place(s3_place.url, {**s3_place.storage_options, **wrong})
    assert_each_fails(place, photos, tmp_path, StorageError, "credentials in storage_options", 1)


def test_a_misspelt_option_is_named(s3_place, photos, tmp_path):
    place = Place(s3_place.url, {**s3_place.storage_options, "secert": "x"})
    assert_each_fails(place, photos, tmp_path, OptionError, "secert.*storage_options", 1)


def test_a_missing_bucket_is_named_before_any_work_and_never_made(minio, photos, tmp_path):
    place = Place("s3://nonesuch/ds", minio.storage_options)
    assert_each_fails(place, photos, tmp_path, NotFoundError, "nonesuch.*its bucket does not exist", 1)
    assert minio.fs.ls("") == ["bucket"]


def test_a_missing_folder_is_not_blamed_on_its_bucket(s3_place):
    with pytest.raises(NotFoundError, match="it does not exist"):
        open_folder(s3_place.url, s3_place.storage_options).read("absent")


@pytest.mark.parametrize("protocol", ["s3", "hdfs"])
def test_a_closed_port_fails_after_one_round_of_retries(protocol, photos, tmp_path):
    pytest.importorskip({"s3": "s3fs", "hdfs": "hdfs_native"}[protocol])
    address = f"{LOOPBACK}:{free_port()}"
    options = {"endpoint_url": f"http://{address}", "key": "key", "secret": "hunter2"}
    place = Place("s3://bucket/ds", options) if protocol == "s3" else Place(f"hdfs://{address}/ds")
    assert_each_fails(place, photos, tmp_path, StorageError, f"{address}.*storage is reachable", 7)


def test_a_password_or_signature_in_a_url_stays_out_of_messages():
    pytest.importorskip("aiohttp")
    address = f"{LOOPBACK}:{free_port()}"
    folder = open_folder(f"http://me:hunter2@{address}/labels.csv?signature=hunter2")

    def refuse(operation, paths, call):
        raise OSError(f"400, url='{paths}'")

    with intercepted(refuse), pytest.raises(StorageError, match=f"{address}/labels.csv'.*400") as caught:
        folder.read("")
    assert "hunter2" not in str(caught.value)


def test_verify_names_each_damaged_or_missing_file(any_place):
    place = any_place
    write(range(10), place, num_files=5)
    assert "Sound: 5 files, 10 rows" in run("verify", place).stdout
    names = [name for name in files_in(place) if name.endswith(".parquet")]
    paths = [f"{place.path}/{name}" for name in names]
    place.fs.rm_file(paths[0])
    place.fs.pipe_file(paths[1], place.fs.cat_file(paths[1])[:-1])
    flipped = bytearray(place.fs.cat_file(paths[2]))
    flipped[30] ^= 1
    place.fs.pipe_file(paths[2], bytes(flipped))
    snapshot_path = f"{place.path}/_imgparquet/snapshot-000001.json"
    snapshot = json.loads(place.fs.cat_file(snapshot_path))
    snapshot["files"][3]["row_groups"] = [1, 1]
    place.fs.pipe_file(snapshot_path, json.dumps(snapshot).encode())

    problems = facts("verify", place, status=1)["problems"]
    assert [problem["path"] for problem in problems] == names[:4]
    for problem, word in zip(problems, ["missing", "bytes", "checksum", "row counts"], strict=True):
        assert word in problem["problem"]


def test_info_lists_unfinished_builds_and_vacuum_deletes_what_its_dry_run_named(any_place):
    place = any_place
    kill(lambda: write([8, 9], place), is_commit)
    assert "No build has committed" in run("info", place).stdout
    write([0, 1], place)
    kill(lambda: write(range(4, 8), place, mode="append", num_files=4), is_receipt, 3)
    place.fs.pipe_file(f"{place.path}/part-0123456789abcdef-00000.parquet", b"not of any build here")
    unfinished = facts("info", place)["unfinished_builds"]
    assert sorted((build["tasks_done"], build["tasks"]) for build in unfinished) == [(2, 2), (3, 4)]

    before = files_in(place)
    assert "Spared 2 builds" in run("vacuum", place).stdout
    planned = facts("vacuum", place, "--older-than", 0, "--dry-run")
    assert files_in(place) == before
    assert sorted(planned["abandoned"]) == sorted(build["id"] for build in unfinished)
    assert facts("vacuum", place, "--older-than", 0)["files"] == planned["files"]
    assert sorted(set(before) - set(files_in(place))) == planned["files"]
    assert "part-0123456789abcdef-00000.parquet" in files_in(place)
    after = facts("info", place)
    assert [snapshot["operation"] for snapshot in after["snapshots"]] == ["create", "vacuum"]
    assert (after["unfinished_builds"], ids_in(place)) == ([], [0, 1])
