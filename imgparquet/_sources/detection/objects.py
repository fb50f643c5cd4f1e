"""The objects in a set's images: how a listing gathers them, and how a task fits them to the decoded image."""

import struct
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128

from imgparquet._build.chunk import TOTAL
from imgparquet._images.geometry import FLIPS_COLUMNS, FLIPS_ROWS, affine, place, turn_upright
from imgparquet._schema.buffers import cells_in, number_column, numbers_in
from imgparquet._schema.codecs import CompressedNdarrayCodec
from imgparquet._sources.attachments import Attachment, Subject
from imgparquet._sources.fetching import FileFetcher
from imgparquet._sources.image_chunks import ImageSettings
from imgparquet._sources.inventory import Inventory, list_hint
from imgparquet._sources.labels.classes import is_listable
from imgparquet._text import composed
from imgparquet.errors import ImageError

Corners = Sequence[float]  # x1, y1, x2, y2

_RECORD = struct.Struct("<4dq?")
_RECORDS = np.dtype([("box", "<f8", 4), ("label", "<i8"), ("flag", "?")])
# Rounding alone takes a box this far past the edge, in pixels.
_SLACK = 0.5
# Every orientation undoes itself, except the two quarter turns.
_UNDOING = {6: 8, 8: 6}

_EMPTY = f"Boxes that are empty were left out: {TOTAL}"
_OFF = f"Boxes that lie off their image were left out: {TOTAL}"
_CLIPPED = f"Boxes that pass the edge of their image were clipped: {TOTAL}"
_CROPPED = f'Boxes that fit="crop" cuts away, and fit="pad" would keep, were left out: {TOTAL}'
_NO_OUTLINE = f"Objects that have no segmentation got an empty mask: {TOTAL}"
_TURNED = (
    "its orientation tag turns it, and the size in its annotation does not tell whether the boxes were drawn on "
    "the upright image. That was assumed; if they were drawn on the stored pixels, use exif=False"
)


class Objects:
    """All objects of a set, packed: millions of them would weigh ten times as much as Python's own."""

    def __init__(self) -> None:
        self._owners = array("q")
        self._records = bytearray()
        self._outlines = bytearray()
        self._outline_ends = array("q", [0])

    def add(self, owner: int, box: Corners, label: int, flag: bool = False, outline: bytes = b"") -> None:
        """`owner` is the position of the object's image."""
        self._owners.append(owner)
        self._records += _RECORD.pack(*box, label, flag)
        self._outlines += outline
        self._outline_ends.append(len(self._outlines))

    @property
    def owners(self) -> np.ndarray:
        """A view, which may be assigned to once all are added. An object of owner -1 is left out."""
        return np.frombuffer(self._owners, np.int64)

    @property
    def labels(self) -> np.ndarray:
        """A view, like `owners`."""
        return np.frombuffer(self._records, _RECORDS)["label"]

    def attach(
        self,
        inventory: Inventory,
        boxes: "Boxes",
        classes: list[str] | None,
        settings: ImageSettings,
        sizes: Sequence[tuple[int, int]] | None = None,
    ) -> None:
        """`sizes` are the (height, width) that each image's annotation declares, with 0 for unknown."""
        order = np.argsort(self.owners, kind="stable")
        starts = np.searchsorted(self.owners[order], np.arange(len(inventory.names) + 1))
        records, ends = np.frombuffer(self._records, _RECORDS), self._outline_ends

        def of(position: int) -> np.ndarray:
            return order[starts[position] : starts[position + 1]]

        inventory.late_cells["objects"] = lambda position: records[of(position)].tobytes()
        declared = np.array(sizes or [(0, 0)] * len(inventory.names), np.int64)
        inventory.columns |= {"height": number_column(declared[:, 0]), "width": number_column(declared[:, 1])}
        inventory.restamp(declared[:, 0] << 31 ^ declared[:, 1])
        inventory.attachments.append(boxes)
        inventory.hints["boxes"] = list_hint("boxes", np.float32, shape=[4])
        inventory.hints["labels"] = list_hint("labels", np.int64, classes)
        if boxes.flag:
            inventory.hints[boxes.flag] = list_hint(boxes.flag, np.bool_)
        if boxes.has_masks:
            inventory.late_cells["outlines"] = lambda position: b"\0".join(
                self._outlines[ends[n] : ends[n + 1]] for n in of(position).tolist()
            )
            size = settings.decoding.size if settings.decoding.fit not in ("inside", "cover") else None
            hint = list_hint("masks", np.uint8, shape=size or (None, None))
            inventory.hints["masks"] = replace(hint, codec=CompressedNdarrayCodec())
        contents = [xxh3_128(part).hexdigest() for part in (self._records, self._outlines)]
        inventory.identify("annotations", contents, self.owners, declared, classes, boxes)


def tidy_name(name: str) -> str:
    """Return a class's name without the differences that no one can see."""
    return composed(name).replace("\N{NO-BREAK SPACE}", " ").strip()


def listed_classes(name_of: Mapping[int, str]) -> list[str] | None:
    """Return a name for each number. One that is skipped is named after itself, and namesakes get their numbers."""
    if not name_of or not is_listable(name_of):
        return None
    name_of = {number: tidy_name(name) or str(number) for number, name in name_of.items()}
    uses = Counter(name_of.values())
    names = {n: name if uses[name] == 1 else f"{name} ({n})" for n, name in name_of.items()}
    return [names.get(n, f"{n} ({n})" if str(n) in uses else str(n)) for n in range(max(names) + 1)]


class _Annotation(NamedTuple):
    records: bytes
    height: int
    width: int
    outlines: bytes = b""


@dataclass(frozen=True)
class Boxes(Attachment):
    flag: str | None = None  # the column for each object's flag
    is_relative: bool = False  # coordinates are shares of the image's sides
    has_masks: bool = False

    def inputs(self, part: pa.Table, fetchers: Mapping[str, FileFetcher]) -> Iterable[_Annotation]:
        sides = (numbers_in(part, side).tolist() for side in ("height", "width"))
        outlines = [cells_in(part["outlines"])] if self.has_masks else []
        return map(_Annotation, cells_in(part["objects"]), *sides, *outlines)

    def values(self, given: _Annotation, image: Subject, doubts: list[str]) -> dict[str, Any]:
        records, size = np.frombuffer(given.records, _RECORDS), image.decoded.original_size
        turn = self._turn(given, image, doubts) if len(records) else 1
        corners = records["box"].reshape(-1, 2, 2) * (size[::-1] if self.is_relative else 1)
        is_whole = _have_area(corners)
        corners = _turned(corners, turn, size)
        inside = corners.clip(0, size[::-1])
        is_inside = is_whole & _have_area(inside)
        matrix, placement = affine(size, image.options), place(size, image.options)
        placed = (
            (inside * matrix.diagonal() + matrix[:, 2]).clip(0, placement.canvas[::-1]).astype(np.float32)
        )
        is_kept = is_inside & _have_area(placed)

        is_clipped = is_inside & (np.abs(corners - inside) > _SLACK).any(axis=(1, 2))
        lost = _CROPPED if placement.window != size else _EMPTY
        fates = (
            (_EMPTY, ~is_whole),
            (_OFF, is_whole & ~is_inside),
            (_CLIPPED, is_clipped),
            (lost, is_inside & ~is_kept),
        )
        for reason, which in fates:
            doubts += [reason] * int(which.sum())
        values = {"boxes": placed[is_kept].reshape(-1, 4), "labels": records["label"][is_kept]}
        if self.flag:
            values[self.flag] = records["flag"][is_kept]
        if self.has_masks:
            outlines = given.outlines.split(b"\0")
            values["masks"] = _masks([outlines[n] for n in np.flatnonzero(is_kept)], turn, image, doubts)
        return values

    def _turn(self, given: _Annotation, image: Subject, doubts: list[str]) -> int:
        """Return the orientation that takes what was drawn to the decoded image. Annotators' tools differ."""
        from imgparquet._images.decode import decode

        size, orientation = image.decoded.original_size, image.decoded.orientation
        declared = given.height, given.width
        if declared == size or 0 in declared:
            is_evident = declared == size and size[0] != size[1] and orientation >= 5
            doubts += [_TURNED] * (orientation != 1 and not is_evident and not self.is_relative)
            return 1
        if declared == size[::-1]:
            if not image.options.exif:
                unapplied = decode(image.data, replace(image.options, exif=True)).orientation
                orientation = _UNDOING.get(unapplied, unapplied)
            if orientation >= 5:
                return orientation
        raise ImageError(
            f"its annotation is for an image {given.width} wide and {given.height} high, but it is {size[1]} by "
            f"{size[0]}; it may have been resized or turned since its boxes were drawn"
        )


def _have_area(corners: np.ndarray) -> np.ndarray:
    return np.asarray((corners[:, 1] > corners[:, 0]).all(axis=1))


def _turned(corners: np.ndarray, orientation: int, size: tuple[int, int]) -> np.ndarray:
    """Move (N, 2, 2) corners as `turn_upright` moves pixels. `size` is that of the result."""
    corners = corners[:, :, ::-1].copy() if orientation >= 5 else corners.copy()
    for axis, flipping in enumerate((FLIPS_COLUMNS, FLIPS_ROWS)):
        if orientation in flipping:
            corners[:, :, axis] = size[1 - axis] - corners[:, ::-1, axis]
    return corners


def _masks(outlines: Sequence[bytes], turn: int, image: Subject, doubts: list[str]) -> np.ndarray:
    from imgparquet._images.masks import place_mask
    from imgparquet._sources.detection.outlines import draw_outline

    size = image.decoded.original_size
    masks = np.zeros((len(outlines), *place(size, image.options).canvas), np.uint8)
    for mask, outline in zip(masks, outlines, strict=True):
        if outline:
            drawn = turn_upright(draw_outline(outline, *(size[::-1] if turn >= 5 else size)), turn)
            mask[:] = place_mask(drawn, image.options, 0) if image.options.size else drawn
        else:
            doubts.append(_NO_OUTLINE)
    return masks
