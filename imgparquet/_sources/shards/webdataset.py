"""`from_webdataset`: tar shards, each read once by one task."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import compress, count, product, takewhile
from math import prod
from operator import itemgetter
from typing import Any

from imgparquet._build.chunk import Chunk, Doubt
from imgparquet._build.known import Known
from imgparquet._build.source import Listing, Origin, Request, Source
from imgparquet._digests.fingerprint import digest
from imgparquet._fs.folder import Folder, StorageOptions, Url
from imgparquet._fs.names import is_hidden
from imgparquet._fs.urls import open_folder
from imgparquet._images.options import DEFAULT_MAX_PIXELS
from imgparquet._read.threads import map_ahead
from imgparquet._schema.unischema import Hint
from imgparquet._sources.fetching import path_of
from imgparquet._sources.image_chunks import ImageSettings, image_settings
from imgparquet._sources.labels.classes import check_classes, load_classes, number_classes
from imgparquet._sources.listing import files_at
from imgparquet._sources.shards.samples import Sample, SampleLayout, windows_of
from imgparquet._sources.shards.tar_stream import Shard
from imgparquet._sources.streamed_images import decode_stream, own_columns, settings_digest, shuffled
from imgparquet._text import some_of
from imgparquet.errors import OptionError, SourceError

SHARD_NAME = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz)$", re.IGNORECASE)
BRACES = re.compile(r"\{([0-9]{1,18})\.\.([0-9]{1,18})\}|\{([^{}]*,[^{}]*)\}")

_MAX_SHARDS = 1_000_000
_WINDOW_BYTES = 64 * 2**20  # of a shard, shuffled together
_SAMPLED_SHARDS, _SAMPLED_BYTES = 8, 2**20


def from_webdataset(
    urls: Url | Iterable[Url],
    *,
    classes: Any = None,
    size: int | Sequence[int] | None = None,
    fit: str = "crop",
    color: str = "rgb",
    store: str = "array",
    shuffle: bool = True,
    seed: int = 0,
    geometry: bool = False,
    exif: bool = True,
    max_pixels: int = DEFAULT_MAX_PIXELS,
    quality: int = 90,
    storage_options: StorageOptions = None,
) -> Source:
    """Make a row for each sample of WebDataset shards: a list, a folder, a glob, or "train-{000..127}.tar".

    Rows have `image`, `path` (the key), `label` from `.cls`, `caption` from `.txt`, and a column for each
    other extension. Nothing is unpickled. `classes` names the labels, and the other options are those of
    `from_images`. A sample whose image cannot be decoded is rejected. Nothing is read before the build.
    """
    settings = image_settings(size, fit, color, store, shuffle, seed, geometry, exif, max_pixels, quality)
    return Source(
        _WebDataset(settings, _shard_places(urls, storage_options), check_classes(classes, storage_options))
    )


@dataclass(frozen=True)
class _WebDataset(Origin):
    settings: ImageSettings
    places: list[Folder]
    classes: list[str] | Folder | None

    lists_many_files = True

    def list(self, request: Request) -> Listing:
        shards, ignored = find_shards(self.places)
        layout = self._layout(shards)
        order = shuffled(shards, lambda shard: shard.file.url_of().rpartition("/")[2], self.settings.seed)
        cuts = Request(request.num_slices or len(order)).cut(len(order), seconds=0, output_bytes=0)
        known = request.known.for_tasks() if request.known and request.known.column == "path" else None
        return Listing(
            slices=[order[cut.start : cut.stop] for cut in cuts],
            read=_ShardChunks(self.settings, layout, known),
            fingerprint={
                "inputs": digest([(shard.file.url_of(), shard.size, shard.modified) for shard in shards]),
                "labels": digest(layout.classes),
                "image options": settings_digest(self.settings),
            },
            hints={"image": Hint(codec=self.settings.codec)}
            | ({"label": Hint(classes=layout.classes)} if layout.classes else {}),
            ignored=ignored,
            needs=[shards[0].file],
        )

    def _layout(self, shards: Sequence[Shard]) -> SampleLayout:
        spread = {n * (len(shards) - 1) // (_SAMPLED_SHARDS - 1) for n in range(_SAMPLED_SHARDS)}
        heads = shards[0].file.each(_first_samples, [shards[n] for n in sorted(spread)])
        samples = [sample for head in heads for sample in head]
        pinned = load_classes(self.classes)
        labels = {data for _, members in samples if isinstance(data := members.get("cls"), bytes)}
        if pinned and not labels:
            raise SourceError("classes names the labels, but the shards' first samples have no .cls member.")
        texts = [label.decode("utf-8-sig", "replace").strip() for label in labels]
        classes = number_classes(texts, pinned).classes if pinned else None
        return SampleLayout.of(samples, own_columns(self.settings), classes)


@dataclass(frozen=True)
class _ShardChunks:
    settings: ImageSettings
    layout: SampleLayout
    known: Known | None

    def __call__(self, shards: Sequence[Shard]) -> Iterator[Chunk]:
        columns = list(self.layout.columns.values())
        for shard in shards:
            for window in _read_ahead(shard):
                if self.known:
                    is_known = self.known.holds([path_of(key) for key, _ in window])
                    yield Chunk({}, (), filtered=int(is_known.sum()))
                    window = list(compress(window, ~is_known))
                left_out: list[tuple[str, str]] = []
                rows = self.layout.rows(shuffled(window, itemgetter(0), self.settings.seed), left_out)
                yield from decode_stream(self.settings, rows, columns)
                why = "is left out, since the columns were chosen from the shards' first samples, which have none"
                yield Chunk({}, (), doubts=[Doubt(key, f"its .{name} {why}") for key, name in left_out])


def _read_ahead(shard: Shard) -> Iterator[Any]:
    """Yield a shard's windows. From remote storage, the next arrives while this one is decoded."""
    windows = windows_of(shard, _WINDOW_BYTES)
    ahead = 0 if shard.file.local_path() else 1
    with closing(map_ahead(lambda _: next(windows, None), count(), threads=ahead, ahead=ahead)) as arriving:
        yield from takewhile(lambda window: window is not None, arriving)


def _first_samples(shard: Shard) -> list[Sample]:
    return next(windows_of(shard, _SAMPLED_BYTES))


def _shard_places(urls: Any, storage_options: StorageOptions) -> list[Folder]:
    is_list = isinstance(urls, Iterable) and not isinstance(urls, str | bytes | Mapping)
    given = (
        (sorted(urls, key=str) if isinstance(urls, set | frozenset) else list(urls)) if is_list else [urls]
    )
    if not given:
        raise SourceError("from_webdataset was given an empty list of shards. Check what made the list.")
    places = []
    for url in given:
        text = os.fspath(url) if isinstance(url, os.PathLike) else url
        if isinstance(text, str) and text.startswith("pipe:"):
            raise OptionError(
                "A pipe: command is never run. Give the shards' own URL, such as s3://bucket/*.tar."
            )
        names = _expand_braces(text) if isinstance(text, str) else [text]
        places += [open_folder(name, storage_options) for name in names]
    return places


def _expand_braces(pattern: str) -> list[str]:
    """Expand {000..127} and {train,val} as a shell does, except in the name of a local file or folder that exists."""
    parts: list[Sequence[Any]] = []
    template, end = "", 0
    for match in BRACES.finditer(pattern):
        if os.path.lexists(pattern[: match.end()] + pattern[match.end() :].partition("/")[0]):
            continue
        first, last, words = match.groups()
        template += pattern[end : match.start()].replace("%", "%%")
        end = match.end()
        if words:
            template += "%s"
            parts.append(words.split(","))
        else:
            is_padded = any(len(number) > 1 and number[0] == "0" for number in (first, last))
            template += f"%0{max(len(first), len(last))}d" if is_padded else "%d"
            step = 1 if int(first) <= int(last) else -1
            parts.append(range(int(first), int(last) + step, step))
    if (total := prod(map(len, parts))) > _MAX_SHARDS:
        raise OptionError(
            f"The pattern names {total:,} shards, and {_MAX_SHARDS:,} is the limit. Check its braces."
        )
    return [template % values + pattern[end:] for values in product(*parts)]


def find_shards(places: Sequence[Folder]) -> tuple[list[Shard], int]:
    """Return each shard once, and how many other files were listed."""
    shards: dict[str, Shard] = {}
    listed = 0
    for place, files in zip(places, places[0].each(files_at, places), strict=True):
        named = [
            Shard(file, entry.size, entry.modified)
            for file, entry in files
            if file is place or (SHARD_NAME.search(entry.name) and not is_hidden(entry.name))
        ]
        if not named:
            others = f", only {some_of(entry.name for _, entry in files)}" if files else ""
            raise SourceError(
                f"{place.url_of()!r} holds no shards{others}. A shard's name ends in .tar or .tar.gz."
            )
        shards |= {shard.file.url: shard for shard in named}
        listed += len(files)
    return list(shards.values()), listed - len(shards)
