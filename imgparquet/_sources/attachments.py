"""Columns that a task makes from an image's other files: its mask, and its sidecars."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from imgparquet._images.options import DecodeOptions
from imgparquet._sources.fetching import Fetched, FileFetcher, files_in
from imgparquet.errors import ImageError, MissingExtraError, SourceError

if TYPE_CHECKING:
    from imgparquet._images.decode import Decoded

Color = tuple[int, int, int]


class Subject(NamedTuple):
    """The image that something is attached to."""

    data: bytes
    options: DecodeOptions
    decoded: "Decoded"


class Attachment(ABC):
    """It goes to workers, so it holds no listing."""

    @abstractmethod
    def inputs(self, part: pa.Table, fetchers: Mapping[str, FileFetcher]) -> Iterable[Any]:
        """Yield what `values` needs, for each row of a slice."""

    @abstractmethod
    def values(self, given: Any, image: Subject, doubts: list[str]) -> dict[str, Any]:
        """Return one image's columns, and add to its doubts. An `ImageError` rejects the image."""


@dataclass(frozen=True)
class MaskFile(Attachment):
    fill: int
    colors: tuple[Color, ...] | None

    def inputs(self, part: pa.Table, fetchers: Mapping[str, FileFetcher]) -> Iterable[Fetched]:
        return fetchers["mask"].fetch(files_in(part, "mask"))

    def values(self, given: Fetched, image: Subject, doubts: list[str]) -> dict[str, Any]:
        from imgparquet._images.masks import decode_mask

        try:
            if isinstance(given, ImageError):
                raise given
            mask, doubt = decode_mask(
                given,
                image.options,
                image_size=image.decoded.original_size,
                fill=self.fill,
                colors=self.colors,
            )
        except MissingExtraError:
            raise
        except ImageError as error:
            # The reason stands beside the image's name, so it must say which file is at fault.
            reason = str(error)
            raise ImageError(reason if "mask" in reason else f"its mask is unusable: {reason}") from error
        doubts += [doubt] if doubt else []
        return {"mask": mask}


@dataclass(frozen=True)
class Sidecar(Attachment):
    column: str
    suffix: str

    @property
    def role(self) -> str:
        return f"sidecar {self.column}"

    def inputs(self, part: pa.Table, fetchers: Mapping[str, FileFetcher]) -> Iterable[Fetched]:
        return fetchers[self.role].fetch(files_in(part, self.role))

    def values(self, given: Fetched, image: Subject, doubts: list[str]) -> dict[str, Any]:
        from imgparquet._tables.text_files import decode_text

        name = f"its {self.suffix} file"
        if isinstance(given, ImageError):
            raise ImageError(f"{name} is unusable: {given}")
        try:
            text = re.sub(r"\r\n?", "\n", decode_text(given, name)).rstrip()
            if self.suffix.lower().endswith(".json"):
                json.loads(text)
        except SourceError as error:
            raise ImageError(str(error)) from None
        except (ValueError, RecursionError) as error:
            raise ImageError(f"{name} is not valid JSON ({error})") from None
        return {self.column: text}
