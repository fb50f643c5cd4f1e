"""Users' text: how it is compared, and how it is shown in messages and terminals."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import islice

INTEGER = re.compile(r"[+-]?[0-9]{1,18}")


def printable(text: object) -> str:
    """Return the text with control characters spelled out, so that a terminal cannot act on them."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def some_of(items: Iterable[object], limit: int = 5) -> str:
    """Return the first few items, quoted, for a message."""
    shown = [repr(item) for item in islice(items, limit + 1)]
    return ", ".join(shown[:limit]) + (", …" if len(shown) > limit else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}{'es' if noun[-1] in 'sx' else 's'}"


def figure(value: object) -> str:
    """Return a statistic for people to read: a number, a list of them, text or None."""
    if value is None:
        return "–"
    if isinstance(value, list):
        return ", ".join(map(figure, value))
    if isinstance(value, float):
        return f"{value + 0.0:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value + 0.0:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def share(part: float, whole: float) -> str:
    return "<0.1%" if 0 < part < whole / 1000 else f"{part / (whole or 1):.1%}"


def composed(text: str) -> str:
    """macOS may store "é" as two characters where a spreadsheet has one."""
    return unicodedata.normalize("NFC", text)


def are_own_numbers(classes: Iterable[str]) -> bool:
    """Whether each class is named by its own number, as "0" and "01" are."""
    return all(INTEGER.fullmatch(name) and int(name) == number for number, name in enumerate(classes))
