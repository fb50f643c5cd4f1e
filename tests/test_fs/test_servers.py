"""Servers that allow less, do less or say less than the usual one."""

import json
import re
import socket
import threading
from contextlib import suppress
from types import SimpleNamespace

import fsspec
import pytest
from support import ROOT
from support.faults import (
    assert_glob_sees_the_dataset,
    assert_no_litter,
    facts,
    files_in,
    ids_in,
    is_commit,
    kill,
    write,
)
from support.numbered_datasets import ids_of
from support.services import LOOPBACK, Place

import imgparquet as ip
from imgparquet._fs import retry
from imgparquet._fs.urls import open_folder
from imgparquet.errors import ImgParquetWarning, StorageError


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=lambda _: None))


def documented(task):
    """Return the permissions that the manual lists for a task."""
    [row] = re.findall(rf"^\| {task} \|[^|]*", (ROOT / "docs/storage.md").read_text(), re.MULTILINE)
    return set(re.findall(r"s3:\w+", row))


def allowing(actions, place):
    """Return the folder `ds` of a place on MinIO, with credentials for these actions under `ds/*` alone."""
    import botocore.session

    root, prefix = place.storage_options, f"{place.path.partition('/')[2]}/ds/*"
    statements = [
        {"Effect": "Allow", "Action": action, "Resource": f"arn:aws:s3:::bucket/{prefix}"}
        if action != "s3:ListBucket"
        else {
            "Effect": "Allow",
            "Action": action,
            "Resource": "arn:aws:s3:::bucket",
            "Condition": {"StringLike": {"s3:prefix": prefix}},
        }
        for action in actions
    ]
    tokens = botocore.session.Session().create_client(
        "sts",
        "us-east-1",
        endpoint_url=root["endpoint_url"],
        aws_access_key_id=root["key"],
        aws_secret_access_key=root["secret"],
    )
    policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
    granted = tokens.assume_role(RoleArn="arn:minio:iam:::role/any", RoleSessionName="test", Policy=policy)
    names = {"key": "AccessKeyId", "secret": "SecretAccessKey", "token": "SessionToken"}
    return Place(
        place.join("ds"), root | {ours: granted["Credentials"][name] for ours, name in names.items()}
    )


def test_the_permissions_that_the_manual_lists_for_writing_are_enough(s3_place):
    place = allowing(documented("Writing"), s3_place)
    write([0, 1], place, partition_by="odd")
    kill(lambda: write([2, 3], place, mode="append"), is_commit)
    write([2, 3], place, mode="append", resume=True)
    assert ids_in(place) == [0, 1, 2, 3]
    ip.delete_rows(
        ip.open_dataset(place.url, storage_options=place.storage_options).subset([0]), scheduler="sync"
    )
    kill(lambda: write([8], place, mode="append"), is_commit)
    facts("vacuum", place, "--older-than", 0)
    write([4], place, mode="overwrite")
    assert ids_in(place) == [4]
    assert_glob_sees_the_dataset(Place(place.url, s3_place.storage_options))


@pytest.mark.parametrize("lacking", ["s3:ListBucket", "s3:PutObject", "s3:DeleteObject"])
def test_a_build_that_lacks_a_permission_names_it_and_writes_nothing(s3_place, lacking):
    with pytest.raises(StorageError, match=lacking):
        write([0, 1], allowing(documented("Writing") - {lacking}, s3_place))
    assert files_in(s3_place) == []


def test_the_permissions_that_the_manual_lists_for_reading_are_enough(s3_place, photos, tmp_path):
    own = Place(s3_place.join("ds"), s3_place.storage_options)
    for number in range(5):
        write([number], own, mode="append")
    getting, listing = allowing(documented("Reading"), s3_place), allowing(documented("Listing"), s3_place)
    options = {"storage_options": getting.storage_options}
    assert ids_of(ip.open_dataset(own.url, **options)) == [0, 1, 2, 3, 4]
    assert ids_of(ip.open_dataset(own.url, snapshot=2, **options)) == [0, 1]
    part = next(name for name in files_in(own) if name.endswith(".parquet"))
    assert len(ip.open_dataset(own.join(part), **options)) == 1
    assert facts("verify", listing)["ok"] and facts("info", listing)["rows"] == 5

    own.fs.pipe_file(f"{own.path}/cats/0.jpg", (photos / "cat/cat-000.jpg").read_bytes())
    assert (
        len(ip.write_dataset(ip.from_images([own.join("cats/0.jpg")], **options), tmp_path / "listed")) == 1
    )
    for attempt in (
        ip.open_dataset,
        lambda url, **o: ip.write_dataset(ip.from_images(url, **o), tmp_path / "no"),
    ):
        with pytest.raises(StorageError, match="s3:ListBucket"):
            attempt(own.join("cats"), **options)
    source = ip.from_images(own.url, storage_options=listing.storage_options)
    assert len(ip.write_dataset(source, tmp_path / "found")) == 1


def test_one_writer_works_where_a_condition_is_answered_with_501(s3_place, monkeypatch):
    from aiobotocore.client import AioBaseClient
    from botocore.exceptions import ClientError

    async def refuse_conditions(self, operation, parameters):
        if "IfNoneMatch" in parameters:
            error = {
                "Code": "NotImplemented",
                "Message": "A header implies functionality that is not implemented",
            }
            raise ClientError({"Error": error, "ResponseMetadata": {"HTTPStatusCode": 501}}, operation)
        return await call(self, operation, parameters)

    call = AioBaseClient._make_api_call
    monkeypatch.setattr(AioBaseClient, "_make_api_call", refuse_conditions)
    with pytest.warns(ImgParquetWarning, match="must be the only writer"):
        write([0, 1], s3_place)
        write([2], s3_place, mode="append")
    assert ids_in(s3_place) == [0, 1, 2]
    assert_no_litter(s3_place)


def test_fsspecs_configuration_is_kept_and_express_buckets_choose_their_own_signature(minio, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"user_agent_extra": "mine"}})
    plain, express = (
        open_folder(url, minio.storage_options).fs.config_kwargs
        for url in ("s3://bucket/ds", "s3://data--use1-az4--x-s3/ds")
    )
    assert plain["user_agent_extra"] == express["user_agent_extra"] == "mine"
    assert plain["signature_version"] == "s3v4" and "signature_version" not in express


@pytest.mark.slow
def test_folders_with_the_same_options_share_one_client(s3_place):
    options = s3_place.storage_options | {"config_kwargs": {"retries": {"max_attempts": 3}}}
    for given in (s3_place.storage_options, options):
        first, second = open_folder(s3_place.join("a"), given), open_folder(s3_place.join("b"), given)
        assert first.stat() is None
        assert second.fs is first.fs
    assert options["config_kwargs"] == {"retries": {"max_attempts": 3}}


def test_a_silent_s3_server_is_given_up_after_four_requests(monkeypatch):
    pytest.importorskip("s3fs")
    monkeypatch.setattr(retry, "_SILENCE_SECONDS", 0.1)
    accepted = []

    def accept():
        with suppress(OSError):
            while True:
                accepted.append(server.accept()[0])

    with socket.create_server((LOOPBACK, 0)) as server:
        threading.Thread(target=accept, daemon=True).start()
        options = {"endpoint_url": f"http://{LOOPBACK}:{server.getsockname()[1]}", "key": "k", "secret": "s"}
        with pytest.raises(StorageError, match=r"timeout.*reachable"):
            ip.open_dataset("s3://b/ds", storage_options=options | {"config_kwargs": {"read_timeout": 0.2}})
        server.shutdown(socket.SHUT_RDWR)
    for connection in accepted:
        connection.close()
    assert len(accepted) == 4


def test_a_wrong_azure_key_is_blamed_on_the_credentials(azure):
    wrong = re.sub("AccountKey=[^;]*", "AccountKey=d3Jvbmc=", azure.storage_options["connection_string"])
    place = Place(azure.join("ds"), {"connection_string": wrong})
    for attempt in (lambda: write([0], place), lambda: ids_in(place)):
        with pytest.raises(StorageError, match="credentials in storage_options") as caught:
            attempt()
        assert "d3Jvbmc" not in str(caught.value)


@pytest.mark.filterwarnings("error::imgparquet.errors.ImgParquetWarning")
def test_the_probe_tells_a_server_that_honours_the_condition_from_one_that_ignores_it(azure, gcs):
    write([0], azure.new_folder())
    with pytest.warns(ImgParquetWarning, match="must be the only writer"):
        write([0], gcs.new_folder())


@pytest.fixture
def viewfs(hdfs_place):
    table = {"link./data": hdfs_place.url, "linkFallback": hdfs_place.join("elsewhere")}
    return Place(
        "viewfs://company/data/ds", {f"fs.viewfs.mounttable.company.{k}": v for k, v in table.items()}
    )


def test_viewfs_commits_as_hdfs_does(viewfs, hdfs_place):
    write([0, 1], viewfs, partition_by="odd")
    write([2], viewfs, mode="append")
    assert ids_in(viewfs) == ids_in(Place(hdfs_place.join("ds"))) == [0, 1, 2]
    write([3], viewfs, mode="overwrite")
    assert_no_litter(Place(hdfs_place.join("ds")))


@pytest.mark.slow
@pytest.mark.framework
def test_a_loaders_worker_reads_viewfs(viewfs):
    pytest.importorskip("torch")
    from imgparquet.torch import loader

    assert ids_of(loader(write([0, 1], viewfs), batch_size=1, num_workers=1, timeout=120)) == [0, 1]
