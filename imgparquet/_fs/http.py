"""A web server, which may lack ranges and index pages. fsspec takes each of its failures for a missing file."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from imgparquet._fs.folder import Folder
from imgparquet.errors import ImgParquetWarning

T = TypeVar("T")

_SILENCE_SECONDS = 30
_ABSENT = (404, 410)
_SKIPPED_AT_ONCE = 2**20


class HttpFolder(Folder):
    may_hide_names = True
    _has_warned = False

    def _call(self, action: str, name: str, call: Callable[[str], T]) -> T:
        def truthfully(path: str) -> T:
            try:
                return call(path)
            except Exception as error:
                cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
                if cause is None or getattr(cause, "status", None) in _ABSENT:
                    raise FileNotFoundError(path) from None
                raise cause from None

        return super()._call(action, name, truthfully)

    def _get(self, path: str, start: int | None, end: int | None) -> bytes:
        from fsspec.asyn import sync

        if end is None and not start:
            return self.fs.cat_file(path)
        if (start or 0) < 0:
            start = max(0, self.fs.info(path)["size"] + start)
        return b"" if end == (start or 0) else sync(self.fs.loop, self._get_range, path, start or 0, end)

    async def _get_range(self, url: str, start: int, end: int | None) -> bytes:
        options = dict(self.fs.kwargs)
        wanted = {"Range": f"bytes={start}-{'' if end is None else end - 1}", "Accept-Encoding": "identity"}
        headers, session = options.pop("headers", {}) | wanted, await self.fs.set_session()
        async with session.get(self.fs.encode_url(url), headers=headers, **options) as reply:
            reply.raise_for_status()
            if reply.status == 206:
                return await reply.read()
            self.ignores_ranges = True
            if start > _SKIPPED_AT_ONCE:
                self._warn_of_no_ranges()
            data, position = bytearray(), 0
            async for block in reply.content.iter_chunked(_SKIPPED_AT_ONCE):
                data += block[max(0, start - position) : None if end is None else end - position]
                position += len(block)
                if end is not None and position >= end:
                    break
            return bytes(data)

    def _warn_of_no_ranges(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The server of {self.url_of()!r} ignores range requests, so each read downloads its file from "
                "the start. Put simplecache:: before the URL to download each file once, or use another server.",
                ImgParquetWarning,
                stacklevel=1,
            )

    def _connect(self) -> tuple[Any, str]:
        import aiohttp
        import fsspec.config

        patience = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
        given = (fsspec.config.conf.get(self.protocol, {}) | self.options).get("client_kwargs") or {}
        return fsspec.url_to_fs(self.url, **self.options | {"client_kwargs": {"timeout": patience} | given})
