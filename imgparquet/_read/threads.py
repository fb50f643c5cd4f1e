"""A thread pool whose threads end when idle, so that a forgotten reader leaves none behind.

The standard executor keeps its threads until shutdown, and finishes its whole queue at exit.
"""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from imgparquet.errors import OptionError

T = TypeVar("T")
Cost = Callable[[Any], int]

_IDLE_SECONDS = 0.25
JOIN_SECONDS = 3.0  # a request or transform that hangs must not hang the program

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


def closed_error() -> OptionError:
    return OptionError("The reader is closed. Make a new one; state=reader.state_dict() continues this one.")


class PendingCall(Generic[T]):
    _value: T

    def __init__(self, call: Callable[[], T]) -> None:
        self._call: Callable[[], T] | None = call
        self._error: BaseException | None = None
        self._done = threading.Event()

    def run(self, *, cancel: bool = False) -> None:
        call, self._call = self._call, None
        try:
            if cancel or call is None:
                raise closed_error()
            self._value = call()
        except BaseException as error:
            self._error = error
        self._done.set()

    @property
    def has_succeeded(self) -> bool:
        return self._done.is_set() and self._error is None

    def result(self) -> T:
        if not self._done.is_set():  # which is much quicker than waiting for what is done
            self._done.wait()
        if self._error is not None:
            raise self._error
        return self._value


class Pool:
    """Runs calls in the order given, on up to `size` threads; with size 0, on the caller's."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._queue: deque[PendingCall[Any]] = deque()
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._running = self._idle = 0
        self._closed = False

    def submit(self, call: Callable[[], T]) -> PendingCall[T]:
        pending = PendingCall(call)
        with self._changed:
            if self._closed:
                raise closed_error()
            if self._size:
                self._queue.append(pending)
                self._changed.notify()
                if len(self._queue) > self._idle and self._running < self._size:
                    self._start_thread()
                return pending
        pending.run()
        return pending

    def map(self, call: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """The calling thread does a single item itself."""
        if self._size and len(items) > 1:
            return [pending.result() for pending in [self.submit(partial(call, item)) for item in items]]
        results = []
        for item in items:
            if self._closed:
                raise closed_error()
            results.append(call(item))
        return results

    def map_ahead(
        self, call: Callable[[Any], T], items: Iterable[Any], ahead: int, cost: Cost = lambda item: 1
    ) -> Iterator[T]:
        """Yield the results in order, having started on further items that cost up to `ahead` together.

        With 0 it uses no thread.
        """
        if not ahead:
            yield from map(call, items)
            return
        started: deque[tuple[PendingCall[T], int]] = deque()
        for item in items:
            started.append((self.submit(partial(call, item)), cost(item)))
            ahead -= started[-1][1]
            while ahead < 0:
                ahead += started[0][1]
                yield started.popleft()[0].result()
        while started:
            yield started.popleft()[0].result()

    def cancel(self) -> None:
        with self._changed:
            self._closed = True
            while self._queue:
                self._queue.popleft().run(cancel=True)
            self._changed.notify_all()

    def disown(self) -> None:
        """Forget the threads, which a forked process does not inherit."""
        self._changed, self._threads, self._closed = threading.Condition(), [], True
        self._queue.clear()

    def join(self, deadline: float) -> None:
        _pools.discard(self)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._work, name="imgparquet-reader", daemon=True)
        thread.start()
        self._running += 1
        self._threads = [*(other for other in self._threads if other.is_alive()), thread]
        _pools.add(self)

    def _work(self) -> None:
        while pending := self._next_call():
            pending.run()
            del pending  # its result is not ours to keep while we wait

    def _next_call(self) -> PendingCall[Any] | None:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._queue or self._closed, _IDLE_SECONDS)
            self._idle -= 1
            if self._queue:
                return self._queue.popleft()
            self._running -= 1
            return None


def map_ahead(
    call: Callable[[Any], T], items: Iterable[Any], *, threads: int, ahead: int, cost: Cost = lambda item: 1
) -> Generator[T, None, None]:
    """Like `Pool.map_ahead`, on threads that end with the generator."""
    pool = Pool(threads)
    try:
        yield from pool.map_ahead(call, items, ahead, cost)
    finally:
        close_pools(pool)


def close_pools(*pools: Pool) -> None:
    """Drop the calls that wait, and let those under way finish."""
    for pool in pools:
        pool.cancel()
    deadline = time.monotonic() + JOIN_SECONDS
    for pool in pools:
        pool.join(deadline)


def _disown_pools() -> None:
    for pool in _pools:
        pool.disown()


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_disown_pools)
# A thread that is still inside Arrow when the interpreter goes down can abort the process.
atexit.register(lambda: close_pools(*_pools))
