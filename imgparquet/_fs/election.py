"""Creating a file only if it is absent, on storage that cannot do that itself.

Contenders agree on whose bytes the file gets, and then all write those. This is Aspnes's "lean consensus".
It needs only that a listing shows every file written before it began. No lock is held, so a contender that
dies blocks nobody.
"""

import random
import re
import time
from collections.abc import Callable, Iterable
from hashlib import sha256
from itertools import count
from typing import Any, Protocol

from imgparquet.errors import NotFoundError

# Round 0 holds a contender's bytes. In later rounds, the name alone counts.
VOTE = re.compile(r"\.vote-(?P<name>.+)-(?P<round>\d+)-(?P<digest>[0-9a-f]{32})")

_PAUSE_SECONDS = 0.05


class BallotBox(Protocol):
    """What an election asks of a `Folder`."""

    def stat(self, name: str) -> object: ...
    def entries(self, name: str) -> Iterable[Any]: ...
    def read(self, name: str) -> bytes: ...
    def write(self, name: str, data: bytes) -> None: ...
    def remove(self, name: str) -> None: ...
    def each(self, call: Callable[[str], None], items: Iterable[str]) -> object: ...


def elect(folder: BallotBox, name: str, data: bytes) -> bytes | None:
    """Return the bytes that every contender must write to `name`, or None if the file exists."""
    if folder.stat(name):
        return None
    ours = choice = sha256(data).hexdigest()[:32]
    folder.write(_vote_name(name, 0, ours), data)
    votes = _votes(folder, name)
    for number in count(1):
        choice = min((digest for cast, digest in votes if cast == number), default=choice)
        folder.write(_vote_name(name, number, choice), b"vote")
        votes = _votes(folder, name)
        # Votes are deleted only once the file exists, so if it does not, the listing had them all.
        if folder.stat(name):
            return None
        # A rival that is yet to vote in the round before will then see this vote, and follow it.
        if number > 1 and all(digest == choice for cast, digest in votes if cast == number - 1):
            break
        if any(digest != choice for cast, digest in votes if cast == number):
            time.sleep(random.SystemRandom().uniform(0, _PAUSE_SECONDS * number))  # let one get ahead
            votes = _votes(folder, name)
    try:
        return data if choice == ours else folder.read(_vote_name(name, 0, choice))
    except NotFoundError:
        if folder.stat(name):
            return None
        raise


def drop_votes(folder: BallotBox, name: str) -> None:
    """Call this only once the file exists."""
    folder.each(folder.remove, [_vote_name(name, *vote) for vote in _votes(folder, name)])


def _votes(folder: BallotBox, name: str) -> list[tuple[int, str]]:
    parent, _, file = name.rpartition("/")
    matches = (VOTE.fullmatch(entry.name) for entry in folder.entries(parent))
    return [(int(match["round"]), match["digest"]) for match in matches if match and match["name"] == file]


def _vote_name(name: str, number: int, digest: str) -> str:
    parent, slash, file = name.rpartition("/")
    return f"{parent}{slash}.vote-{file}-{number}-{digest}"
