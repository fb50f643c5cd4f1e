"""The pages of an S3 listing, and how the keys that follow one are divided among several requests."""

import re
from datetime import datetime
from itertools import pairwise
from os.path import commonprefix
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

_LAST_CHARACTER = "\U0010ffff"
# Given a token, MinIO lists far ahead in the background. All that work is lost if the stretch is then divided.
_PAGES_WORTH_LOSING = 24
_ELEMENTS = [
    re.compile(r"<Key>([^<&]+)<"),
    re.compile(r"<Size>([0-9]+)<"),
    re.compile(r"<LastModified>([0-9]{4}-[0-9-]{5}T[0-9:.]{8,}Z)<"),
    re.compile(r"<CommonPrefixes>\s*<Prefix>([^<&]+)<"),
    re.compile(r"<NextContinuationToken>([^<&]+)<"),
]


class KeyPage(NamedTuple):
    objects: list[tuple[str, int, float]]  # key, size, time
    folders: list[str]
    token: str  # that asks for the next page; empty on the last


class KeyStretch(NamedTuple):
    """The keys that start with `prefix` and follow `after`."""

    prefix: str
    after: str = ""
    passed: str = ""  # keys that start with this belong to another stretch
    token: str = ""
    pages: int = 0  # taken so far

    def parameters(self) -> dict[str, str]:
        given = {"StartAfter": "" if self.token else self.after, "ContinuationToken": self.token}
        return {"Prefix": self.prefix} | {name: value for name, value in given.items() if value}

    def undivided(self, page: KeyPage) -> list["KeyStretch"]:
        return [self._replace(token=page.token, pages=self.pages + 1)] if page.token else []

    def following(self, page: KeyPage, *, divide: bool) -> list["KeyStretch"]:
        """Return stretches for exactly the keys after this page of it.

        After a page from a000 to a099, `divide` makes them the rest of a0, the rest of a, and all the rest.
        Even without it, a folder that fills the first page gets a stretch of its own, and so does b after a.
        Each has a prefix of its own, so no page overlaps another, and nothing is guessed about the keys.
        """
        whole = self.undivided(page)
        if not whole or page.folders or not page.objects or 0 < self.pages < _PAGES_WORTH_LOSING:
            return whole
        last, least = page.objects[-1][0], len(self.prefix) + 1
        shared = commonprefix([page.objects[0][0], last])  # noqa: RUF071
        if len(shared) < least or (self.passed and shared.startswith(self.passed)):
            shared = last[:least] if divide else self.prefix
        if shared in (self.prefix, self.passed) or _LAST_CHARACTER in shared:
            return whole
        folder_end = shared.find("/", len(self.prefix)) + 1
        if divide:
            ends = (
                [*range(least, folder_end - 1), folder_end]
                if folder_end
                else [*range(least, len(shared) + 1)]
            )
        elif not self.pages and (folder_end or self.passed):
            ends = [folder_end or least]
        else:
            return whole
        prefixes = [self.prefix, *(shared[:end] for end in ends)]
        wider = [KeyStretch(outer, inner + _LAST_CHARACTER, inner) for outer, inner in pairwise(prefixes)]
        return [*wider, KeyStretch(prefixes[-1], last)]


def page_of_reply(reply: dict[str, Any]) -> KeyPage:
    return KeyPage(
        [(each["Key"], each["Size"], each["LastModified"].timestamp()) for each in reply.get("Contents", ())],
        [each["Prefix"] for each in reply.get("CommonPrefixes", ())],
        reply["NextContinuationToken"] if reply.get("IsTruncated") else "",
    )


def page_of_xml(data: bytes) -> KeyPage | None:
    """Read a reply whose keys are URL-encoded, in a tenth of botocore's time. Return None for anything unusual."""
    text = data.decode("ascii", "replace")
    keys, sizes, times, folders, tokens = (pattern.findall(text) for pattern in _ELEMENTS)
    is_plain = (
        text.isascii()
        and "<EncodingType>url<" in text
        and f"<IsTruncated>{'true' if tokens else 'false'}<" in text
        and len(keys) == len(sizes) == len(times) == text.count("<Contents")
        and len(folders) == text.count("<CommonPrefixes")
    )
    if not is_plain:
        return None
    seconds = map(datetime.timestamp, map(datetime.fromisoformat, times))
    if "%" in text or "+" in text:
        keys = list(map(unquote_plus, keys))
    objects = list(zip(keys, map(int, sizes), seconds, strict=True))
    return KeyPage(objects, list(map(unquote_plus, folders)), "".join(tokens))
