"""S3, through s3fs, with as few requests as each operation needs."""

import os
from collections.abc import Iterator
from functools import cache
from typing import Any

from imgparquet._fs.folder import Entry, Folder
from imgparquet.errors import OptionError

_CONNECTIONS = 128
# botocore would allow 10 connections, and retry inside each of our retries, for minutes in all.
_CLIENT_SETTINGS = {
    "max_pool_connections": _CONNECTIONS,
    "retries": {"total_max_attempts": 1},
    "signature_version": "s3v4",  # what requests use anyway; signed URLs would get the retired version 2
}
# A signed URL carries all that these say. Other options, on TLS or encryption say, need s3fs's own requests.
_PLAIN_OPTIONS = {"key", "secret", "token", "profile", "anon", "endpoint_url", "region_name", "client_kwargs"}


class S3Folder(Folder):
    _signed_urls_work: bool | None = None  # unknown until the first read

    def walk(self, name: str = "") -> Iterator[Entry]:
        """Go page by page: `find` holds a large dict for every object, and starts over after a failure."""
        bucket, _, key = self.path_of(name).partition("/")
        prefix = f"{key}/" if key else ""
        request = {"Bucket": bucket, "Prefix": prefix, **self.fs.req_kw}
        while True:
            page = self._call("list", name, lambda _: self.fs.call_s3("list_objects_v2", **request))
            for found in page.get("Contents", ()):
                if not found["Key"].endswith("/"):  # a folder's marker
                    modified = found["LastModified"].timestamp()
                    yield Entry(found["Key"].removeprefix(prefix), False, found["Size"], modified)
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def few_names(self, name: str, most: int) -> list[str] | None:
        bucket, _, key = self.path_of(name).partition("/")
        prefix = f"{key}/" if key else ""
        request = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/", "MaxKeys": most, **self.fs.req_kw}
        page = self._call("list", name, lambda _: self.fs.call_s3("list_objects_v2", **request))
        keys = [found["Key"] for found in page.get("Contents", ())]
        keys += [found["Prefix"] for found in page.get("CommonPrefixes", ())]
        names = [key.removeprefix(prefix).rstrip("/") for key in keys if key != prefix]
        return None if page.get("IsTruncated") else names

    def _get(self, path: str, start: int | None, end: int | None) -> bytes:
        """Fetch a signed URL where that works: reads wait on CPU time, and s3fs takes nearly twice as much."""
        is_simple_range = (start or 0) >= 0 and (end is None or (start or 0) < end)
        tries_url = is_simple_range and self._signed_urls_work is not False
        if tries_url:
            url = self.fs.url(path)
            is_plain = self._signed_urls_work or _is_plain(url, self.options)
            if is_plain and (data := _fetch(url, start, end)) is not None:
                self._signed_urls_work = True
                return data
        # s3fs follows a bucket to its region, and explains failures. With concurrency, it would ask the size first.
        data = self.fs.cat_file(path, start=start, end=end, max_concurrency=1)
        if tries_url and self._signed_urls_work is None:
            self._signed_urls_work = False
        return data

    def _create(self, path: str, data: bytes) -> bool:
        return self._put_if_absent(path, data)

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        path = self.url.partition("://")[2]
        if not path.partition("/")[0]:
            raise OptionError("it names no bucket, as s3://bucket/folder does")
        settings = {**_CLIENT_SETTINGS, **(self.options.get("config_kwargs") or {})}
        options = {**self.options, "config_kwargs": settings, "use_listings_cache": False}
        return fsspec.filesystem("s3", **options), path


def _is_plain(url: str, options: dict[str, Any]) -> bool:
    from botocore.utils import get_environ_proxies

    return {*options, *(options.get("client_kwargs") or ())} <= _PLAIN_OPTIONS and not get_environ_proxies(
        url
    )


def _fetch(url: str, start: int | None, end: int | None) -> bytes | None:
    """Return the bytes, or None after any other outcome."""
    import urllib3

    is_range = bool(start) or end is not None
    headers = {"Range": f"bytes={start or 0}-{'' if end is None else end - 1}"} if is_range else {}
    try:
        reply = _connections(os.getpid()).urlopen(
            "GET", url, redirect=False, headers=headers, decode_content=False
        )
    except urllib3.exceptions.HTTPError:
        return None
    return reply.data if reply.status == (206 if is_range else 200) else None


@cache  # per process, since a forked child must not share its parent's sockets
def _connections(_pid: int) -> Any:
    import urllib3

    return urllib3.PoolManager(
        maxsize=_CONNECTIONS, retries=False, timeout=urllib3.Timeout(connect=5, read=15)
    )
