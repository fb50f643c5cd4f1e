"""A task's downloads: many at once on a thread of their own, handed over in the order of their rows."""

import asyncio
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO

from imgparquet._dask.tasks import stop_requested
from imgparquet._fs.retry import temporary_file_error
from imgparquet._sources.fetching import Fetched
from imgparquet._sources.urls.client import WebClient
from imgparquet._sources.urls.rules import WebOptions

_MEMORY_BYTES = 64 * 2**20
# While one slow URL holds up the rows behind it, their files wait on disk, and the connections stay busy.
_SPILLED_BYTES = 2**31
_POLL_SECONDS = 0.02


def downloads(
    urls: Sequence[str], options: WebOptions, strangers: Callable[[], list[str]]
) -> Generator[Fetched, None, None]:
    arrivals = _Arrivals()
    loop = asyncio.new_event_loop()
    # Names are looked up on these threads, and by default there would be too few for many hosts.
    loop.set_default_executor(ThreadPoolExecutor(options.connections))
    work = loop.create_task(_fetch_all(urls, options, strangers, arrivals))

    def run() -> None:
        try:
            loop.run_until_complete(work)
        except BaseException as error:
            arrivals.fail(error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error)

    thread = threading.Thread(target=run, name="imgparquet-downloads", daemon=True)
    thread.start()
    try:
        yield from map(arrivals.take, range(len(urls)))
        thread.join()
    finally:
        loop.call_soon_threadsafe(work.cancel)
        thread.join()
        loop.close()
        arrivals.close()


async def _fetch_all(
    urls: Sequence[str], options: WebOptions, strangers: Callable[[], list[str]], arrivals: "_Arrivals"
) -> None:
    client, remaining = WebClient(options, urls, strangers), enumerate(urls)
    first_in_line = asyncio.Lock()  # so that only one looks for room again and again

    async def fetch_in_turn() -> None:
        for position, url in remaining:
            async with first_in_line:
                while not arrivals.has_room_for(position):
                    await asyncio.sleep(_POLL_SECONDS)
            arrivals.put(position, await client.fetch(url))

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(options.connections, len(urls))):
                group.create_task(fetch_in_turn())
    finally:
        await client.close()


class _Arrivals:
    """Files that wait for their turn. One thread puts, and another takes."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._files: dict[int, Fetched | range] = {}  # a range of the spill file
        self._spill: IO[bytes] | None = None
        self._held = self._spilled = 0
        self._awaited: int | None = None
        self._error: BaseException | None = None

    def has_room_for(self, position: int) -> bool:
        awaited = self._awaited
        is_held_up = awaited is not None and awaited not in self._files
        return (
            position == awaited
            or self._held < _MEMORY_BYTES
            or (is_held_up and self._spilled < _SPILLED_BYTES)
        )

    def put(self, position: int, data: Fetched) -> None:
        with self._changed:
            if not isinstance(data, bytes):
                self._files[position] = data
            elif self._held < _MEMORY_BYTES:
                self._files[position] = data
                self._held += len(data)
            else:
                self._files[position] = self._written(data)
            if position == self._awaited:
                self._changed.notify()

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = error
            self._changed.notify()

    def take(self, position: int) -> Fetched:
        with self._changed:
            self._awaited = position
            while position not in self._files and not self._error:
                if stop_requested():
                    raise InterruptedError
                self._changed.wait(10 * _POLL_SECONDS)
            if self._error:
                raise self._error
            self._awaited, data = None, self._files.pop(position)
            if not isinstance(data, range):
                self._held -= len(data) if isinstance(data, bytes) else 0
                return data
            assert self._spill is not None
            self._spill.seek(data.start)
            self._spilled -= len(data)
            stored = self._spill.read(len(data))
            if not self._spilled:
                self._spill.truncate(0)
            return stored

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported
            if self._spill:
                self._spill.close()

    def _written(self, data: bytes) -> range:
        try:
            self._spill = self._spill or TemporaryFile()  # noqa: SIM115
            start = self._spill.seek(0, 2)
            self._spill.write(data)
            self._spill.flush()  # so that a full disk shows here
        except OSError as error:
            raise temporary_file_error(error) from error
        self._spilled += len(data)
        return range(start, start + len(data))
