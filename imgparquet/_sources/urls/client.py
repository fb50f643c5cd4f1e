"""Fetching one URL: its redirects, limits and retries, and telling a dead link from an outage."""

import asyncio
import errno
import random
import socket
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from itertools import islice
from typing import Any

import aiohttp
from yarl import URL

from imgparquet._images.formats.dispatch import format_of
from imgparquet._sources.fetching import Fetched
from imgparquet._sources.urls import rules
from imgparquet._text import printable
from imgparquet.errors import ImageError, StorageError

_MAX_BYTES = 64 * 2**20
_SIGNATURE_BYTES = 64
_REDIRECTS, _MAX_REDIRECTS = (301, 302, 303, 307, 308), 10
_ATTEMPTS, _FIRST_WAIT_SECONDS, _MAX_WAIT_SECONDS = 3, 0.5, 120
_MAX_HEADER_BYTES = 2**16
_MAIN_HOST_SHARE = 0.25
_WITNESSES = 4
_OUR_OWN_FAULTS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_HEADERS = {
    "User-Agent": f"Mozilla/5.0 (compatible; {rules.AGENT})",
    "Accept": "image/jpeg,image/png,image/*;q=0.8,*/*;q=0.5",
    "Accept-Encoding": "identity",
}


class _Unanswered(Exception):
    """A failure that may pass, and that says nothing about the link."""

    def __init__(self, reason: str, wait: float = 0) -> None:
        super().__init__(reason)
        self.wait = wait


class _PrivateAddress(OSError):
    """An OSError, so that the client goes on to the host's other addresses."""


@dataclass
class _Host:
    slots: asyncio.Semaphore
    not_before: float = 0.0  # as it asked with Retry-After


class WebClient:
    """Serves one task, inside its event loop. `strangers` returns URLs from all over the table."""

    def __init__(
        self, options: rules.WebOptions, urls: Sequence[str], strangers: Callable[[], list[str]]
    ) -> None:
        self._options, self._strangers = options, strangers
        self._hosts: dict[str, _Host] = {}
        shares = Counter(map(_host_of, urls))
        self._main_hosts = {host for host, count in shares.items() if count >= _MAIN_HOST_SHARE * len(urls)}
        self._answers: dict[str, tuple[float, str]] = {}  # each host's last time and URL, the latest last
        self._checking = asyncio.Lock()
        connector = aiohttp.TCPConnector(
            limit=0,  # the callers keep the limits, so that waiting for a turn takes none of a URL's time
            resolver=aiohttp.ThreadedResolver(),
            keepalive_timeout=2,  # idle connections to many hosts would use up the descriptors
            socket_factory=None if options.allow_private else _public_socket,
        )
        # Proxies and .netrc stay unused, as by default: a proxy would connect to addresses that we never see.
        self._session = aiohttp.ClientSession(
            connector=connector,
            headers=_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            max_field_size=_MAX_HEADER_BYTES,
        )

    async def close(self) -> None:
        await self._session.close()

    async def fetch(self, url: str) -> Fetched:
        """Return the image's file, or the reason to reject it. An outage raises StorageError."""
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                return await self._attempt(url)
            except _Unanswered as error:
                reason, wait = str(error), error.wait
            if wait > _MAX_WAIT_SECONDS:
                reason += f", with a Retry-After of more than {_MAX_WAIT_SECONDS} s"
                break
            if attempt < _ATTEMPTS:
                await asyncio.sleep(_FIRST_WAIT_SECONDS * 2 ** (attempt - 1) * random.uniform(1, 1.5))
        else:
            reason += f", in {_ATTEMPTS} attempts"
        if not await self._others_answer(_host_of(url)):
            raise StorageError(
                f"Could not fetch {rules.storable_url(url)!r} ({reason}), nor the other URLs that were tried. "
                "That is taken for an outage, so nothing is rejected. Check the network and the server."
            )
        return ImageError(reason)

    async def _others_answer(self, host: str) -> bool:
        """Whether anything answers after this failure. A main host that has answered before must do so itself."""
        since = time.monotonic()
        is_main = host in self._main_hosts and host in self._answers

        def has_answered() -> bool:
            latest = self._answers[host] if is_main else next(reversed(self._answers.values()), None)
            return latest is not None and latest[0] >= since

        async def ask(witnesses: list[str]) -> None:
            # In a busy task, some other URL's answer comes by itself, and no request is needed.
            for _ in range(_ATTEMPTS - 1):
                await asyncio.sleep(0 if has_answered() else _FIRST_WAIT_SECONDS)
                if not has_answered():
                    await asyncio.gather(*map(self._try, witnesses))

        async with self._checking:
            known = [self._answers[host]] if is_main else islice(reversed(self._answers.values()), _WITNESSES)
            await ask([url for _, url in known])
            if not is_main and not has_answered():
                await ask(await asyncio.to_thread(self._strangers))
            return has_answered()

    async def _try(self, url: str) -> None:
        with suppress(_Unanswered):
            await self._attempt(url)

    async def _attempt(self, given: str) -> Fetched:
        seconds_left, location, url = self._options.timeout, given, None
        for redirects in range(_MAX_REDIRECTS + 1):
            subject = "it redirects to a URL that" if redirects else "it"
            try:
                url = _parsed(location) if url is None else url.join(_parsed(location))
                if url.scheme not in ("http", "https") or not url.raw_host:
                    return ImageError(f"{subject} is not an http or https URL")
                host = self._host(url.raw_host)
                async with host.slots:
                    while (pause := host.not_before - time.monotonic()) > 0:
                        await asyncio.sleep(pause)
                    started = time.monotonic()
                    async with asyncio.timeout(seconds_left):
                        outcome = await self._get(url, host)
                    seconds_left -= time.monotonic() - started
            except TimeoutError:
                raise _Unanswered(f"it timed out after {self._options.timeout:g} s") from None
            except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
                if isinstance(getattr(error, "os_error", None), _PrivateAddress):
                    return ImageError(
                        f"{subject} has a private address, which needs allow_private=True (--allow-private)"
                    )
                if not isinstance(error, aiohttp.InvalidURL):
                    raise _explained(error) from error
                return ImageError(f"{subject} is not a valid URL")
            except ValueError:
                return ImageError(f"{subject} is not a valid URL")
            if not isinstance(outcome, str):
                break
            location = outcome
        else:
            outcome = ImageError(f"it redirects more than {_MAX_REDIRECTS} times")
        self._answers.pop(name := _host_of(given), None)
        self._answers[name] = time.monotonic(), given
        return outcome

    async def _get(self, url: URL, host: _Host) -> Fetched | str:
        """Return text for a redirect."""
        async with self._session.get(url, allow_redirects=False) as response:
            code, headers = response.status, response.headers
            if code in _REDIRECTS and "Location" in headers:
                return headers["Location"]
            if code in (408, 429) or code >= 500:
                wait = rules.seconds_to_wait(headers.get("Retry-After", ""), time.time())
                if wait <= _MAX_WAIT_SECONDS:
                    host.not_before = max(host.not_before, time.monotonic() + wait)
                raise _Unanswered(_status(code), wait)
            if code not in (200, 203):
                return ImageError(_status(code))
            if directive := rules.opt_out(headers.getall("X-Robots-Tag", ())):
                return ImageError(f"its server opts out with X-Robots-Tag: {directive}")
            return await _image_in(response)

    def _host(self, name: str) -> _Host:
        if name not in self._hosts:
            self._hosts[name] = _Host(asyncio.Semaphore(max(1, self._options.connections // 2)))
        return self._hosts[name]


async def _image_in(response: aiohttp.ClientResponse) -> Fetched:
    """Stop reading as soon as the body proves too large, or no image."""
    blocks, size, is_image = [], 0, False
    while max(size, response.content_length or 0) <= _MAX_BYTES:
        blocks.append(block := await response.content.readany())
        size += len(block)
        if not is_image and (size >= _SIGNATURE_BYTES or not block):
            is_image = format_of(b"".join(blocks)) is not None
            if not is_image:
                # Its first bytes are not quoted, since a page may repeat the URL's secrets.
                kind = printable(response.content_type[:60]) if size else "empty"
                return ImageError(
                    f"{_status(response.status)}, but not an image in a supported format ({kind})"
                )
        if not block:
            return b"".join(blocks)
    return ImageError(f"{_status(response.status)}, but larger than {_MAX_BYTES / 2**20:g} MiB")


def _public_socket(address: Any) -> socket.socket:
    """Check each address as its socket is made, so that no name, second look-up or redirect gets around the rule."""
    family, kind, protocol, _, (ip, *_) = address
    if not rules.is_public(ip):
        raise _PrivateAddress("the address is private")
    return socket.socket(family, kind, protocol)


def _parsed(text: str) -> URL:
    """Escapes are kept as they were written, since a signature covers them."""
    url = URL(text)
    if not text.isascii() or not text.isprintable() or " " in text:
        return url
    exact = URL(text, encoded=True)
    return URL.build(
        scheme=url.scheme,
        authority=url.raw_authority,
        path=exact.raw_path,
        query_string=exact.raw_query_string,
        encoded=True,
    )


def _host_of(url: str) -> str:
    with suppress(ValueError):
        return URL(url).host_port_subcomponent or ""
    return ""


def _status(code: int) -> str:
    with suppress(ValueError):
        return f"HTTP {code} {HTTPStatus(code).phrase}"
    return f"HTTP {code}"


def _explained(error: Exception) -> Exception:
    """The client's own words are not used: they hold the URL, and differ for each host."""
    if isinstance(error, OSError) and error.errno in _OUR_OWN_FAULTS:
        return StorageError(
            f"Could not open a connection: {error.strerror}. Lower connections (--connections)."
        )
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return _Unanswered("its host's name was not found")
    if isinstance(error, aiohttp.ClientSSLError):
        return _Unanswered("its host's certificate or TLS failed")
    if isinstance(error, aiohttp.ClientConnectorError):
        return _Unanswered("no connection could be made to its host")
    return _Unanswered("its response was cut short or malformed")
