"""S3, through s3fs, with as few requests as each operation needs."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import cache
from typing import Any

from imgparquet._fs.folder import Branch, Entry, Folder, draft_beside
from imgparquet._fs.retry import DeniedError
from imgparquet._fs.s3_pages import KeyPage, KeyStretch, page_of_reply, page_of_xml
from imgparquet._fs.walking import TreeWalk, Unlisted
from imgparquet.errors import OptionError

_CONNECTIONS = 128
# botocore would allow 10 connections, and retry inside each of our retries, for minutes in all.
_CLIENT_SETTINGS = {"max_pool_connections": _CONNECTIONS, "retries": {"total_max_attempts": 1}}
_DRIVER_ATTEMPTS = 2  # s3fs would make five
# Requests to ordinary buckets use this anyway, but their signed URLs would get the retired version 2.
_SIGNATURE = {"signature_version": "s3v4"}
_SIGNED_OTHERWISE = re.compile(r"arn:|[^/]*(--xa?-s3|\.mrap)(/|$)")  # S3 Express, and access points
# A signed URL carries all that these say. Other options, on TLS or encryption say, need s3fs's own requests.
_PLAIN_OPTIONS = {"key", "secret", "token", "profile", "anon", "endpoint_url", "region_name", "client_kwargs"}


class S3Folder(Folder):
    _signed_urls_work: bool | None = None  # unknown until the first read
    _signed_lists_work: bool | None = None
    _takes_conditions = True

    def stat(self, name: str = "") -> Entry | None:
        """A policy on `folder/*` refuses a look at the bare name, and one that limits listing hides what is absent."""
        if not name:
            try:
                if self._first_key(name, "/") is not None:
                    return Entry(name, True, 0, 0)
            except DeniedError:
                with suppress(DeniedError):
                    return super().stat(name)  # one file can be read without listing
                raise
            with suppress(DeniedError):
                return super().stat(name)
            return None
        try:
            return super().stat(name)
        except DeniedError:
            with suppress(DeniedError):
                if self._first_key(name, "/") is not None:
                    return Entry(name, True, 0, 0)
                if self._first_key(name, "") != "":
                    return None
            raise

    def check_may_delete(self, name: str) -> None:
        try:
            self.remove(draft_beside(f"{name}/"))  # S3 asks for the right even where there is no such file
        except DeniedError as error:
            raise DeniedError(
                f"Nothing was written to {self.url_of()!r}, since these credentials may not delete there. "
                "Writing needs s3:PutObject, and s3:DeleteObject to clear away its unfinished files."
            ) from error.__cause__

    def _first_key(self, name: str, ending: str) -> str | None:
        """Return the rest of the first key that starts with this name and ending."""
        bucket, _, key = self.path_of(name).partition("/")
        prefix = key and key + ending
        page = self._page(name, {"Bucket": bucket, "Prefix": prefix, "MaxKeys": 1})
        return next((found.removeprefix(prefix) for found, _, _ in page.objects), None)

    def walk(self, name: str = "") -> Iterator[Entry]:
        """Go page by page: `find` holds a large dict for every object, and starts over after a failure."""
        yield from TreeWalk(self.child(name), [Unlisted(Branch())]).files()

    def visit(self, branch: Branch, *, most: int | None, divide: bool) -> Iterable[Entry | Branch]:
        """Take one page. The branches that follow it are ranges of keys, so even one flat prefix divides."""
        bucket, _, key = self.path_of().partition("/")
        root = f"{key.removesuffix('/')}/" if key else ""
        stretch = KeyStretch(*branch.place or [root + branch.folder + branch.starts_with])
        request = {"Bucket": bucket, **stretch.parameters(), **({} if branch.is_deep else {"Delimiter": "/"})}
        # The first page goes through s3fs, which follows a bucket to its region, and explains failures.
        page = self._signed_page(request) if branch.place else None
        page = page or self._page(branch.folder.rstrip("/"), request)
        is_sorted = not bucket.endswith("--x-s3")  # a directory bucket lists in no order
        found = [
            *(
                Entry(key[len(root) :], False, size, time)
                for key, size, time in page.objects
                if key[-1] != "/"
            ),
            *(Entry(prefix[len(root) : -1], True, 0, 0) for prefix in page.folders),
        ]
        if passed := stretch.passed[len(root) :]:
            found = [entry for entry in found if not entry.name.startswith(passed)]
        following = stretch.following(page, divide=divide) if is_sorted else stretch.undivided(page)
        return [*found, *(branch._replace(place=tuple(rest)) for rest in following)]

    def _page(self, name: str, request: dict[str, Any]) -> KeyPage:
        request = request | self.fs.req_kw
        return page_of_reply(
            self._call("list", name, lambda _: self.fs.call_s3("list_objects_v2", **request))
        )

    def _signed_page(self, request: dict[str, str]) -> KeyPage | None:
        from fsspec.asyn import sync

        if self._signed_lists_work is False or _SIGNED_OTHERWISE.match(self.path_of()):
            return None
        sign, parameters = self.fs.s3.generate_presigned_url, {**request, "EncodingType": "url"}
        url = self._call("list", "", lambda _: sync(self.fs.loop, sign, "list_objects_v2", Params=parameters))
        is_plain = self._signed_lists_work or _is_plain(url, self._all_options())
        data = _fetch(url, None, None) if is_plain else None
        page = page_of_xml(data) if data else None
        self._signed_lists_work = self._signed_lists_work or page is not None
        return page

    def few_names(self, name: str, most: int) -> list[str] | None:
        bucket, _, key = self.path_of(name).partition("/")
        prefix = f"{key}/" if key else ""
        page = self._page(name, {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/", "MaxKeys": most})
        keys = [*(found for found, _, _ in page.objects), *page.folders]
        return None if page.token else [key.removeprefix(prefix).rstrip("/") for key in keys if key != prefix]

    def _get(self, path: str, start: int | None, end: int | None) -> bytes:
        """Fetch a signed URL where that works: reads wait on CPU time, and s3fs takes nearly twice as much."""
        is_simple_range = (start or 0) >= 0 and (end is None or (start or 0) < end)
        tries_url = (
            is_simple_range and self._signed_urls_work is not False and not _SIGNED_OTHERWISE.match(path)
        )
        if tries_url:
            url = self.fs.url(path)
            is_plain = self._signed_urls_work or _is_plain(url, self._all_options())
            if is_plain and (data := _fetch(url, start, end)) is not None:
                self._signed_urls_work = True
                return data
        # s3fs follows a bucket to its region, and explains failures. With concurrency, it would ask the size first.
        data = self.fs.cat_file(path, start=start, end=end, max_concurrency=1)
        if tries_url and self._signed_urls_work is None:
            self._signed_urls_work = False
        return data

    def _create(self, path: str, data: bytes) -> bool:
        created = self._put_conditionally(path, data)
        return super()._create(path, data) if created is None else created

    def _put_if_absent(self, path: str, data: bytes) -> bool:
        if (created := self._put_conditionally(path, data)) is None:
            self.fs.pipe_file(path, data)
        return created is not False

    def _put_conditionally(self, path: str, data: bytes) -> bool | None:
        """Return None, having written nothing, if the server answers that it lacks this."""
        try:
            return super()._put_if_absent(path, data) if self._takes_conditions else None
        except OSError as error:
            reply = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {})
            if error.errno != errno.ENOSYS and reply.get("HTTPStatusCode") != 501:
                raise
        self._takes_conditions = False
        return None

    def _all_options(self) -> dict[str, Any]:
        from fsspec.config import conf

        return {**conf.get("s3", {}), **conf.get("s3a", {}), **self.options}

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        path = self.url.partition("://")[2]
        if not path.partition("/")[0]:
            raise OptionError("it names no bucket, as s3://bucket/folder does")
        settings = _CLIENT_SETTINGS | ({} if _SIGNED_OTHERWISE.match(path) else _SIGNATURE)
        settings |= self._all_options().get("config_kwargs") or {}
        # botocore adds to what it is given. fsspec would then see other options next time, and make a second client.
        settings = deepcopy(settings)
        fs = fsspec.filesystem(
            "s3", **self.options | {"config_kwargs": settings, "use_listings_cache": False}
        )
        fs.retries = _DRIVER_ATTEMPTS
        return fs, path


def _is_plain(url: str, options: dict[str, Any]) -> bool:
    from botocore.utils import get_environ_proxies

    given = {*options, *(options.get("client_kwargs") or ())}
    return given <= _PLAIN_OPTIONS and not get_environ_proxies(url)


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
