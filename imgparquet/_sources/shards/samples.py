"""WebDataset's convention: the members of a shard that share a key are one sample, and extensions name its parts."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from tokenize import TokenError
from typing import Any

from imgparquet._fs.names import is_hidden
from imgparquet._images.options import IMAGE_EXTENSIONS
from imgparquet._schema.dtypes import normalize_dtype
from imgparquet._schema.npy import load_npy
from imgparquet._sources.fetching import Fetched, path_of, to_name
from imgparquet._sources.shards.tar_stream import Shard, members_of
from imgparquet._sources.streamed_images import StreamedImage
from imgparquet._text import INTEGER, composed
from imgparquet.errors import ImageError, SourceError

# A key, and its members by their extensions in lower case.
Sample = tuple[str, dict[str, Fetched]]

_MEMBER_BYTES = 1024  # about what its headers take in the shard
_IMAGE_FORMATS = [
    *("jpg", "jpeg", "image", "img"),  # of two images in a sample, the photo comes before the mask
    *sorted(extension[1:] for extension in IMAGE_EXTENSIONS - {".jpg", ".jpeg"}),
]
_IMAGE_ROLES = ("", "image", "img", "rgb", "color", "input")  # as in 0001.rgb.png
_COLUMN_OF = {"cls": "label", "txt": "caption"}
_TEXTS = ("txt", "text", "transcript", "json", "jsn", "xml", "html", "csv", "md", "yaml")
_INTEGERS = ("cls", "cls2", "class", "count", "index", "inx")


def windows_of(shard: Shard, window_bytes: int) -> Iterator[list[Sample]]:
    """Yield a shard's samples, about this many bytes at a time. In a window, members may lie in any order."""
    window: list[Sample] = []
    by_key: dict[str, dict[str, Fetched]] = {}
    earlier: dict[str, bool] = {}  # whether each key of an earlier window had an image
    members: dict[str, Fetched] = {}
    size, key, last_stem = 0, "", None
    for name, data in members_of(shard):
        if (dot := name.find(b".", name.rfind(b"/") + 1)) < 0:
            continue
        stem, extension = name[:dot], _extension(name[dot + 1 :])
        if stem != last_stem or extension in members:
            text = to_name(stem).removeprefix("./")
            if not text or ("/" in text and _is_ignored(text)):
                continue
            if stem != last_stem and size >= window_bytes:
                yield _checked(window, earlier, shard)
                earlier.update((key, _has_image(members)) for key, members in window)
                window, by_key, size = [], {}, 0
            key, last_stem = text, stem
            if key in by_key and extension not in by_key[key]:
                members = by_key[key]
            else:  # a key may be used again
                members = by_key[key] = {}
                window.append((key, members))
        members[extension] = data
        size += _MEMBER_BYTES + (len(data) if type(data) is bytes else 0)
    yield _checked(window, earlier, shard)


@lru_cache(maxsize=256)
def _extension(stored: bytes) -> str:
    return path_of(to_name(stored)).lower()


def _is_ignored(key: str) -> bool:
    """A hidden file's key ends before its name begins."""
    top = key.partition("/")[0]
    return (
        key.endswith("/")
        or is_hidden(key.replace("../", ""))
        or (top.startswith("__") and top.endswith("__"))
    )


def _checked(window: list[Sample], earlier: dict[str, bool], shard: Shard) -> list[Sample]:
    for key, members in window if earlier else ():
        if key in earlier and not (earlier[key] and _has_image(members)):
            raise SourceError(
                f"In {shard.file.url_of()!r}, the members of {path_of(key)!r} lie far apart, and a shard is read "
                "only once. Make it again with tar --sort=name."
            )
    return window


def _has_image(members: Iterable[str]) -> bool:
    return any(extension.rpartition(".")[2] in _IMAGE_FORMATS for extension in members)


@dataclass(frozen=True)
class SampleLayout:
    """Which member is the image, and which columns the others give. All tasks must agree on that."""

    images: list[str]  # the extensions that the image may have, the likeliest first
    columns: dict[str, str]  # by extension
    classes: list[str] | None

    @classmethod
    def of(cls, samples: Sequence[Sample], taken: Sequence[str], classes: list[str] | None) -> "SampleLayout":
        counts = Counter(extension for _, members in samples for extension in members)
        roles = Counter(name.rpartition(".")[0] for name in counts.elements() if _has_image([name]))
        # What only a few samples have is not the image.
        usual = [role for role, count in sorted(roles.items()) if 2 * count >= max(roles.values())]
        role = next((role for role in (*_IMAGE_ROLES, *usual) if role in usual), "")
        images = [f"{role}.{suffix}".lstrip(".") for suffix in _IMAGE_FORMATS]
        as_image = Counter(next((name for name in images if name in members), "") for _, members in samples)
        others = sorted(name for name, count in counts.items() if count > as_image[name] and name)
        columns = {name: column for name, column in _COLUMN_OF.items() if name in others}
        reserved = {*taken, *columns.values()}
        columns |= {name: f".{name}" if name in reserved else name for name in others if name not in columns}
        # Where a PNG is usually the mask beside a JPEG, it does not stand in for a missing one.
        return cls([name for name in images if 2 * as_image[name] >= counts[name]], columns, classes)

    def rows(self, samples: Iterable[Sample], left_out: list[tuple[str, str]]) -> Iterator[StreamedImage]:
        """Also note in `left_out` the key and extension of each member that has no column."""
        parsers = [(extension, self._parser(extension)) for extension in self.columns]
        absent = [None] * len(parsers)
        for key, members in samples:
            for extension in self.images:
                if (image := members.pop(extension, None)) is not None:
                    break
            else:
                yield key, ImageError(f"it has no image, only .{' and .'.join(members)}"), absent
                continue
            values = []
            for extension, parse in parsers:
                data = members.pop(extension, None)
                try:
                    if isinstance(data, ImageError):
                        raise data
                    values.append(None if data is None else parse(data))
                except ValueError as error:
                    yield key, ImageError(f"its .{extension} is unusable: {error}"), absent
                    break
            else:
                if members:
                    left_out += [(path_of(key), extension) for extension in members]
                yield key, image, values

    def _parser(self, extension: str) -> Callable[[Any], Any]:
        suffix = extension.rpartition(".")[2]
        if extension == "cls":
            return lru_cache(maxsize=2**16)(self._label)
        if suffix in _INTEGERS:
            return _integer
        return _text if suffix in _TEXTS else _array if suffix == "npy" else bytes

    def _label(self, data: bytes) -> int:
        if self.classes is None:
            return _integer(data, " For names, give classes")
        text = composed(_text(data).strip())
        if (number := self._numbers.get(text)) is None:
            raise ValueError(f"{text[:40]!r} is neither the name nor the number of one of the classes")
        return number

    @cached_property
    def _numbers(self) -> dict[str, int]:
        names = dict(enumerate(self.classes or ()))
        return {composed(name): n for n, name in names.items()} | {str(n): n for n in (-1, *names)}


def _text(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None


def _integer(data: bytes, advice: str = "") -> int:
    if data.isdigit() and len(data) < 19:
        return int(data)
    if not INTEGER.fullmatch(text := _text(data).strip()):
        raise ValueError(f"{text[:40]!r} is not a whole number.{advice}".rstrip("."))
    return int(text)


def _array(data: bytes) -> Any:
    try:
        array = load_npy(memoryview(data))
    except (SyntaxError, TokenError, TypeError, OverflowError, RecursionError):
        raise ValueError("its header is damaged") from None
    normalize_dtype(array.dtype)  # refuses what no field can hold
    return array[()]
