"""A source's images as one Arrow table, a row each: what is attached to them, their order, and their slices.

A source of images lists files and attaches labels, masks and other columns. Its tasks fetch and decode.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128

from imgparquet._build.chunk import CHUNK_ROWS, Rejection
from imgparquet._build.known import Known, StampsOf
from imgparquet._build.source import Listing, Origin, Request
from imgparquet._digests.fingerprint import digest
from imgparquet._schema.buffers import bytes_column, number_column, numbers_in
from imgparquet._schema.unischema import Hint, UnischemaField
from imgparquet._sources.attachments import Attachment
from imgparquet._sources.fetching import (
    File,
    FileFetcher,
    Found,
    file_columns,
    names_in,
    order_hashes,
    path_of,
    to_bytes,
)
from imgparquet._sources.image_chunks import KEPT, ImageChunks, ImageSettings
from imgparquet._sources.labels.image_labels import Labels
from imgparquet._sources.listing import unreadable_in

_SECONDS_PER_FILE, _SECONDS_PER_REQUEST, _SECONDS_PER_BYTE = 50e-6, 1e-3, 25e-9
_PIXEL_BYTES_PER_FILE_BYTE = 10
_SHARE_OF_PIXEL_BYTES = {"array": 1, "png": 0.6, "jpeg": 0.15}
# Every task decompresses a compressed tar from its start, so their number must not grow with its size.
_MAX_PASSES = 8
_STAMP = "stamp of "
# What a task may hold of a compressed tar, to give its files in another order than they lie in.
_WINDOW_BYTES = 256 * 2**20


class Sifted(NamedTuple):
    table: pa.Table
    skipped: set[int]  # by `skip_existing`
    rejections: dict[int, Rejection]


class Inventory:
    """The attach stage. A position is an image's row in the table, which rejected images keep."""

    def __init__(self, images: Found) -> None:
        self.names = [file.name for file in images.files]
        self.paths = list(map(path_of, self.names))
        self.columns: dict[str, pa.Array] = {}
        self.fetchers: dict[str, FileFetcher] = {}
        self.files: dict[str, Sequence[File]] = {"image": [], "mask": []}  # by role; a fingerprint has both
        self.labels = Labels()
        self.attachments: list[Attachment] = []
        self.hints: dict[str, Hint] = {}
        self.digests: dict[str, str] = {}
        # Cells that are too large to hold twice. They are made by position, as each slice is handed out.
        self.late_cells: dict[str, Callable[[int], bytes]] = {}
        self._scalars: dict[str, Sequence[object]] = {}
        self.reasons = unreadable_in(images)
        self.ignored, self.notes = images.ignored, list(images.notes)
        self.attach_files("image", images.files, images.fetcher)

    def attach_files(self, role: str, files: Sequence[File], fetcher: FileFetcher) -> None:
        """Give each image a file, which its task will fetch."""
        self.columns |= file_columns(role, files, fetcher.fields)
        self.fetchers[role] = fetcher
        self.files[role] = files
        self.columns[_STAMP + role] = number_column(np.array([file.stamp for file in files], np.int64))

    def attach_labels(self, labels: Labels) -> None:
        self.labels = labels
        self.columns |= {name: number_column(values) for name, values in labels.numbers.items()}
        self.reasons = labels.missing | self.reasons
        self.notes += labels.notes
        if labels.several is not None:
            cells = [np.array(numbers, np.int64).tobytes() for numbers in labels.several]
            self.columns[f"{KEPT}labels"] = bytes_column(cells)
            self.identify("lists of labels", cells)
            self.hints["labels"] = list_hint("labels", np.int64, labels.classes)
        elif labels.classes:
            self.hints["label"] = Hint(classes=labels.classes)

    def attach_values(self, name: str, values: Sequence[str] | np.ndarray) -> None:
        """Add a column of text or numbers to the rows."""
        if isinstance(values, np.ndarray):
            self.columns[KEPT + name], self._scalars[name] = number_column(values), values.tolist()
            self.identify(f"values of {name}", values)
        else:
            self.columns[KEPT + name] = bytes_column([text.encode() for text in values]).view(
                pa.large_string()
            )
            self._scalars[name] = values
            self.identify(f"values of {name}", "\0".join(values).encode())

    def restamp(self, numbers: np.ndarray | int) -> None:
        """Note what else may get each image rejected, so that `skip_existing` tries it again when that changes."""
        name = f"{_STAMP}image"
        self.columns[name] = number_column(np.bitwise_xor(np.from_dlpack(self.columns[name]), numbers))

    def identify(self, plural: str, *parts: object) -> None:
        """Add to what a resume compares. Call it only for options in use, so that other builds stay the same."""
        self.digests[plural] = digest(*parts)

    def values_of(self, column: str) -> Sequence[object] | None:
        """Return each image's value of a scalar column, if it is known before decoding."""
        return self._scalars.get(column) or self.labels.values_of(column)

    def groups(self, request: Request) -> list[Sequence[object]]:
        """Return the values of those partition columns that are known."""
        return [values for name in request.group_by if (values := self.values_of(name)) is not None]

    def sift(self, known: Known | None, settings: ImageSettings) -> "Sifted":
        table = self.table()
        skipped = _known_among(self, known, partial(_stamps_in, settings, table)) if known else set()
        reasons = sorted(pair for pair in self.reasons.items() if pair[0] not in skipped)
        return Sifted(table, skipped, {n: Rejection(self.paths[n], reason) for n, reason in reasons})

    def reject(self, position: int, reason: str) -> None:
        """Leave an image out. Its first reason stands."""
        self.reasons.setdefault(position, reason)

    def table(self) -> pa.Table:
        return pa.Table.from_arrays(list(self.columns.values()), names=list(self.columns))


@dataclass(frozen=True)
class ImageOrigin(Origin):
    """What all sources of images share. Each says only how to list its files and what to attach."""

    settings: ImageSettings
    lists_many_files = True

    @abstractmethod
    def take_inventory(self) -> Inventory: ...

    def list(self, request: Request) -> Listing:
        return self.listing_of(self.take_inventory(), request)

    def listing_of(self, inventory: Inventory, request: Request) -> Listing:
        settings, labels, images = self.settings, inventory.labels, inventory.fetchers["image"]
        table, skipped, rejections = inventory.sift(request.known, settings)
        groups = inventory.groups(request)
        grouped = bool(groups) and len(groups) == len(request.group_by)
        order = _row_order(inventory.names, settings.seed, groups)
        order = order[~np.isin(order, [*inventory.reasons, *skipped])]
        file_bytes = int(numbers_in(table, "image size")[order].sum())
        parts = [order[cut.start : cut.stop] for cut in self.cut(request, inventory, len(order), file_bytes)]
        if images.is_stream and len(order):
            parts = [_within_windows(part, table) for part in parts]
            grouped = grouped and np.array_equal(np.concatenate(parts), order)

        hints = {"image": Hint(codec=settings.codec), **(labels.others.hints if labels.others else {})}
        return Listing(
            slices=_slices(table, parts, inventory.late_cells),
            read=ImageChunks(settings, inventory.fetchers, labels.others, inventory.attachments),
            fingerprint={
                "inputs": digest(images.folder.url_of(), *map(_identity_of, inventory.files.values())),
                "labels": digest(labels.numbers, labels.classes, labels.others and labels.others.digest()),
                "image options": digest(
                    settings.decoding, settings.codec, settings.geometry, settings.mask_fill, settings.seed
                ),
                **inventory.digests,
            },
            sizes=[len(part) for part in parts],
            details=labels.others.details() if labels.others else {},
            hints=hints | inventory.hints,
            rejections=[*rejections.values()],
            ignored=inventory.ignored,
            filtered=len(skipped),
            stamps_in=partial(_stamps_in, settings),
            notes=inventory.notes,
            grouped=grouped,
            paths=inventory.paths,
            needs=[fetcher.folder for fetcher in inventory.fetchers.values()],
        )

    def cut(self, request: Request, inventory: Inventory, count: int, file_bytes: int) -> Sequence[range]:
        options, store = self.settings.decoding, self.settings.store
        seconds = count * _SECONDS_PER_FILE + file_bytes * _SECONDS_PER_BYTE
        if not inventory.fetchers["image"].folder.local_path():
            seconds += count * _SECONDS_PER_REQUEST
        pixel_bytes = file_bytes * _PIXEL_BYTES_PER_FILE_BYTE
        if size := options.size:
            pixel_bytes = count * size[0] * size[1] * {"gray": 1, "rgba": 4}.get(options.color, 3)
        stored = file_bytes if store == "original" else pixel_bytes * _SHARE_OF_PIXEL_BYTES[store]
        mask_bytes = pixel_bytes / 3 * ("mask" in inventory.fetchers)
        cuts = request.cut(count, seconds=seconds, output_bytes=stored + mask_bytes)
        is_stream = any(fetcher.is_stream for fetcher in inventory.fetchers.values())
        if is_stream and not request.num_slices and len(cuts) > _MAX_PASSES:
            return replace(request, num_slices=_MAX_PASSES).cut(count, seconds=0, output_bytes=0)
        return cuts


def list_hint(
    name: str, dtype: type, classes: list[str] | None = None, shape: Sequence[int | None] = ()
) -> Hint:
    """Say that a column's length varies, even if it happens not to in the rows at hand."""
    return Hint(classes=classes, field=UnischemaField(name, dtype, (None, *shape)))


def _slices(
    table: pa.Table, parts: Sequence[np.ndarray], late_cells: dict[str, Callable[[int], bytes]]
) -> Iterator[pa.Table]:
    for part in parts:
        rows = table.take(number_column(part))
        for name, cell_of in late_cells.items():
            rows = rows.append_column(
                name, pa.chunked_array([bytes_column(list(map(cell_of, part.tolist())))])
            )
        yield rows


def _known_among(inventory: Inventory, known: Known, stamps_of: StampsOf) -> set[int]:
    """Return the positions of the images that `skip_existing` leaves out unopened."""
    rejected, labels = known.rejected_before(stamps_of), inventory.labels
    skipped = {position for position, path in enumerate(inventory.paths) if path in rejected}
    positions = np.arange(len(inventory.paths))
    if known.column == "path":
        keys: Sequence[object] = inventory.paths
    elif labels.others and known.column in labels.others.columns:
        positions = np.delete(positions, list(labels.missing))
        keys = [labels.others.columns[known.column][row] for row in labels.numbers["row"][positions]]
    elif not (keys := inventory.values_of(known.column) or ()):
        return skipped
    return skipped | set(positions[known.holds(keys, [inventory.paths[n] for n in positions])].tolist())


def _stamps_in(settings: ImageSettings, table: pa.Table, paths: Collection[str]) -> dict[str, str]:
    """An image's stamp changes with any of its files, and with the options that may have got it rejected."""
    roles = [name.removeprefix(_STAMP) for name in table.column_names if name.startswith(_STAMP)]
    facts = [numbers_in(table, name.format(role)) for name in (_STAMP + "{}", "{} size") for role in roles]
    listed = enumerate(map(path_of, names_in(table, "image")))
    options = digest(settings.decoding)
    return {
        path: digest(options, str([int(each[n]) for each in facts])) for n, path in listed if path in paths
    }


def _row_order(names: Sequence[str], seed: int | None, groups: Sequence[Sequence[object]]) -> np.ndarray:
    """Return positions: shuffled unless `seed` is None, then with equal `groups` values adjacent."""
    order = np.arange(len(names)) if seed is None else np.argsort(order_hashes(names, seed), kind="stable")
    return order[np.argsort(group_numbers(groups)[order], kind="stable")] if groups else order


def group_numbers(groups: Sequence[Sequence[object]]) -> np.ndarray:
    """Number each image's values of the partition columns, in the order in which they first come."""
    numbers: dict[tuple[object, ...], int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in zip(*groups, strict=True)])


def _within_windows(positions: np.ndarray, table: pa.Table) -> np.ndarray:
    """Reorder a slice of a compressed tar no more than it takes to read it in one pass and bounded memory."""
    offsets, sizes = (numbers_in(table, f"image {name}")[positions] for name in ("offset", "size"))
    as_stored = np.argsort(offsets, kind="stable")
    window = np.empty_like(positions)
    window[as_stored] = np.cumsum(sizes[as_stored]) // _WINDOW_BYTES
    return positions[np.argsort(window, kind="stable")]


def _identity_of(files: Sequence[File]) -> str:
    # `digest` is made for a few large parts, not a million small ones.
    hasher = xxh3_128()
    for start in range(0, len(files), CHUNK_ROWS):
        hasher.update(identity_text(files[start : start + CHUNK_ROWS]))
    return hasher.hexdigest()


def identity_text(files: Sequence[File]) -> bytes:
    return to_bytes(
        "".join([f"{name}\0{size} {offset} {stamp}\0" for name, size, offset, _, _, stamp in files])
    )
