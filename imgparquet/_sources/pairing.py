"""Pairing listed images with the files that are named after them: masks, and sidecars."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from imgparquet._check import is_whole
from imgparquet._fs.folder import Folder
from imgparquet._fs.names import has_image_extension
from imgparquet._schema.unischema import Hint
from imgparquet._sources.attachments import Color, MaskFile, Sidecar
from imgparquet._sources.fetching import File, FileFetcher, Found
from imgparquet._sources.inventory import Inventory
from imgparquet._sources.listing import files_of, shared_folders, unreadable_in
from imgparquet._text import composed, counted, some_of
from imgparquet.errors import OptionError, SourceError

_NO_FILE = File("", 0)


class Suffixes(NamedTuple):
    image: str = ""
    mask: str = ""


@dataclass(frozen=True)
class MaskFolder:
    """Where the masks are, and how they are named and drawn."""

    places: Folder | list[Folder]
    suffixes: Suffixes
    colors: tuple[Color, ...] | None
    classes: list[str] | None

    def with_suffix(self, found: Found) -> Found:
        files = [file for file in found.files if _stem(file.name).endswith(self.suffixes.mask)]
        if not files:
            raise SourceError(
                f"No mask in {found.fetcher.folder.url_of()!r} has a name that ends with {self.suffixes.mask!r} "
                f"before its extension. They are named like {found.files[0].name!r}. Check mask_suffix."
            )
        return replace(found, files=sorted(files))

    def attach(self, inventory: Inventory, images: Sequence[File], masks: Found, fill: int) -> None:
        """Give each image its mask. One without a single usable mask is rejected."""
        candidates, notes = self._pair(images, masks)
        _attach(inventory, "mask", "mask", candidates, masks)
        inventory.attachments.append(MaskFile(fill, self.colors))
        inventory.notes += notes
        if self.colors:
            inventory.identify("mask colours", self.colors, self.classes)
            inventory.restamp(crc32(np.array(self.colors, np.uint8).tobytes()))
            inventory.hints["mask"] = Hint(classes=self.classes)

    def _pair(self, images: Sequence[File], masks: Found) -> tuple[list[list[File]], list[str]]:
        """Return the masks that share each image's relative stem, and notes on the masks left over."""
        # An archive's wrapping folder is no part of the stem, which shows when nothing pairs with it on.
        for unwrap in (False, True):
            by_stem: dict[str, list[File]] = {}
            for stem, mask in zip(_stems(masks.files, self.suffixes.mask, unwrap), masks.files, strict=True):
                by_stem.setdefault(stem, []).append(mask)
            stems = list(_stems(images, self.suffixes.image, unwrap))
            if not by_stem.keys().isdisjoint(stems):
                break
        else:
            raise SourceError(
                f"No image has a mask in {masks.fetcher.folder.url_of()!r}. A mask has its image's relative path, "
                f"with any extension, but these are named like {images[0].name!r} and {masks.files[0].name!r}. "
                "Give mask_suffix for what a mask's name adds, or a pair of the image's suffix and the mask's."
            )
        spare = [mask.name for stem in sorted(by_stem.keys() - stems) for mask in by_stem[stem]]
        notes = [f"No image was found for {counted(len(spare), 'mask')}: {some_of(spare)}."] if spare else []
        return [by_stem.get(stem, []) for stem in stems], notes


def check_masks(places: Folder | list[Folder] | None, suffix: Any, colors: Any) -> MaskFolder | None:
    if places is None:
        if suffix is not None or colors is not None:
            raise OptionError(
                "mask_suffix and mask_colors describe masks, so they need masks=FOLDER. "
                "That may be the images' own folder."
            )
        return None
    pair = suffix if isinstance(suffix, list | tuple) else ("", "" if suffix is None else suffix)
    if len(pair) != 2 or not all(isinstance(part, str) for part in pair):
        raise OptionError(
            f"mask_suffix must be text such as \"_mask\", or a pair of the image's and the mask's, not {suffix!r}."
        )
    suffixes = Suffixes(*(_stem(part) if has_image_extension(part) else composed(part) for part in pair))
    if isinstance(colors, Mapping):
        if not all(isinstance(name, str) for name in colors):
            raise OptionError(
                f"mask_colors must go from each class's name to its colour, not {colors!r:.200}."
            )
        return MaskFolder(places, suffixes, _checked_colors(list(colors.values())), list(colors))
    return MaskFolder(places, suffixes, None if colors is None else _checked_colors(colors), None)


def _checked_colors(given: Any) -> tuple[Color, ...]:
    def listed(value: Any) -> list[Any]:
        value = value.tolist() if hasattr(value, "tolist") else value
        return list(value) if isinstance(value, list | tuple) else []

    colors = [tuple(listed(color)) for color in listed(given)]
    if not colors or not all(len(c) == 3 and all(is_whole(n) and 0 <= n <= 255 for n in c) for c in colors):
        raise OptionError(
            f"mask_colors must list colours as (red, green, blue), each from 0 to 255, not {given!r:.200}."
        )
    if len(set(colors)) < len(colors):
        repeated = next(color for color in colors if colors.count(color) > 1)
        raise OptionError(f"mask_colors has {repeated} twice. Give each class a colour of its own.")
    return tuple((int(red), int(green), int(blue)) for red, green, blue in colors)


def check_sidecars(sidecars: Any, taken: Sequence[str]) -> list[Sidecar]:
    if sidecars is None:
        return []
    if not isinstance(sidecars, Mapping) or not all(
        isinstance(text, str) and text and "/" not in text for pair in sidecars.items() for text in pair
    ):
        raise OptionError(
            f'sidecars must go from a column to an extension, as in {{"caption": ".txt"}}, not {sidecars!r:.200}.'
        )
    if clashing := [name for name in sidecars if name.casefold() in taken]:
        raise OptionError(
            f"sidecars names the column {clashing[0]!r}, which the rows have. Choose another name."
        )
    return [Sidecar(name, suffix if "." in suffix else f".{suffix}") for name, suffix in sidecars.items()]


def attach_sidecar(inventory: Inventory, sidecar: Sidecar, listed: Found) -> None:
    candidates = sidecars_of(inventory.names, sidecar, listed.files)
    if type(listed.fetcher) is FileFetcher:
        # A glob or a list of images has not listed what lies beside them.
        alone = (name for name, files in zip(inventory.names, candidates, strict=True) if not files)
        folders, root = sorted({name[: name.rfind("/") + 1] for name in alone}), listed.fetcher.folder
        entries = root.each(lambda folder: root.entries(folder.rstrip("/")), folders)
        beside = files_of(
            entry._replace(name=folder + entry.name)
            for folder, found in zip(folders, entries, strict=True)
            for entry in found
            if not entry.is_folder
        )
        candidates = sidecars_of(inventory.names, sidecar, [*listed.files, *beside]) if beside else candidates
    if not any(candidates):
        raise no_sidecars(sidecar, listed.fetcher.folder, inventory.paths[0])
    attach_sidecar_files(inventory, sidecar, candidates, listed)


def sidecars_of(names: Iterable[str], sidecar: Sidecar, files: Iterable[File]) -> list[list[File]]:
    """Return for each image the files of its whole name, or else of its stem, with the sidecar's suffix."""
    suffix = sidecar.suffix.lower()
    by_stem: dict[str, dict[str, File]] = {}
    for file in files:
        if file.name.lower().endswith(suffix):
            by_stem.setdefault(composed(file.name[: -len(suffix)]), {})[file.name] = file
    named = (by_stem.get(composed(name)) or by_stem.get(_stem(name), {}) for name in names)
    return [sorted(found.values()) for found in named]


def attach_sidecar_files(
    inventory: Inventory, sidecar: Sidecar, candidates: Sequence[list[File]], found: Found
) -> None:
    _attach(inventory, sidecar.role, f"{sidecar.suffix} file", candidates, found)
    inventory.attachments.append(sidecar)
    inventory.identify(f"{sidecar.column} sidecars", sidecar.suffix)


def no_sidecars(sidecar: Sidecar, root: Folder, first_image: str) -> SourceError:
    return SourceError(
        f"No image in {root.url_of()!r} has a {sidecar.suffix} file beside it, such as "
        f"{_stem(first_image) + sidecar.suffix!r}. Check sidecars."
    )


def _attach(
    inventory: Inventory, role: str, noun: str, candidates: Sequence[list[File]], found: Found
) -> None:
    unusable = {found.files[position].name: reason for position, reason in unreadable_in(found).items()}
    for position, paired in enumerate(candidates):
        if not paired:
            inventory.reject(position, f"its {noun} is missing")
        elif len(paired) > 1:
            inventory.reject(position, f"it has several {noun}s: {some_of(file.name for file in paired)}")
        elif paired[0].name in unusable:
            inventory.reject(position, f"its {noun} is unusable: {unusable[paired[0].name]}")
    inventory.attach_files(role, [paired[0] if paired else _NO_FILE for paired in candidates], found.fetcher)


def _stem(name: str) -> str:
    return composed(name.rpartition(".")[0])


def _stems(files: Sequence[File], suffix: str, unwrap: bool) -> Iterable[str]:
    depth = len(shared_folders([file.name for file in files])) if unwrap else 0
    return (_stem(file.name.split("/", depth)[-1]).removesuffix(suffix) for file in files)
