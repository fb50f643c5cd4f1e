"""One Pascal VOC annotation file."""

import math
import re
from typing import NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from imgparquet._sources.detection.objects import Corners, tidy_name
from imgparquet._sources.detection.tree import text_in
from imgparquet.errors import ImageError, SourceError

_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["'](?!utf)([\w-]+)""", re.IGNORECASE)
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class VocObject(NamedTuple):
    name: str
    box: Corners
    is_difficult: bool


class VocFile(NamedTuple):
    filename: str
    size: tuple[int, int]  # (height, width), with 0 for unknown
    objects: list[VocObject]


def parse_voc(data: bytes | ImageError, name: str) -> VocFile | None:
    """Return None for XML of another kind."""
    root = _parse(_decoded(data, name), name)
    if root.tag != "annotation":
        return None

    def fault(element: Element, what: str) -> SourceError:
        return SourceError(f"{name}, line {element.get('line')}: {what}. Mend the file, or save it again.")

    def number(parent: Element, tag: str) -> float:
        if (element := parent.find(tag)) is None:
            raise fault(parent, f"<{parent.tag}> has no <{tag}>")
        if not math.isfinite(value := _number(element.text)):
            raise fault(element, f"<{tag}> must be a number, not {element.text or ''!r:.40}")
        return value

    objects = []
    # Only the objects themselves: a person's head and hands are parts within one.
    for element in [*root.iterfind("object"), *root.iterfind("objects/object")]:
        if not (label := tidy_name(element.findtext("name", ""))):
            raise fault(element, "<object> has no <name>")
        if (box := element.find("bndbox")) is None:
            raise fault(element, "<object> has no <bndbox>")
        is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "1.0", "true", "yes")
        objects.append(VocObject(label, [number(box, tag) for tag in _CORNERS], is_difficult))
    sides = (_number(root.findtext(f"size/{side}")) for side in ("height", "width"))
    height, width = (round(side) if 0 < side < 2**31 else 0 for side in sides)
    return VocFile(root.findtext("filename", "").strip(), (height, width), objects)


def _number(text: str | None) -> float:
    try:
        return float((text or "").replace(",", "."))
    except ValueError:
        return math.nan


def _decoded(data: bytes | ImageError, name: str) -> str:
    """Expat itself takes no encoding of several bytes to a letter, such as GBK."""
    if isinstance(data, ImageError) or not (declared := _DECLARED_ENCODING.match(data)):
        return text_in(data, name)
    try:
        return data.decode(declared[1].decode())
    except (LookupError, UnicodeError) as error:
        raise SourceError(
            f"{name}, line 1: its encoding does not fit it ({error}). Save it as UTF-8."
        ) from None


def _parse(text: str, name: str) -> Element:
    """Return the tree, with tags in lower case and each element's line. Entities are refused, never expanded."""
    parser, builder = expat.ParserCreate(), TreeBuilder()
    body = text.lstrip()
    skipped = text.count("\n", 0, len(text) - len(body))

    def refuse_entity(entity: str, *_: object) -> None:
        raise SourceError(
            f"{name}, line {parser.CurrentLineNumber + skipped}: it has the entity {entity!r}, and entities are "
            "never expanded. Write the text itself."
        )

    parser.StartElementHandler = lambda tag, _: builder.start(
        tag.lower(), {"line": str(parser.CurrentLineNumber + skipped)}
    )
    parser.EndElementHandler = lambda tag: builder.end(tag.lower())
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    try:
        parser.Parse(body.encode(errors="replace").decode(), True)
    except expat.ExpatError as error:
        raise SourceError(
            f"{name}, line {error.lineno + skipped}, column {error.offset + 1}: this is not valid XML "
            f"({expat.ErrorString(error.code)}). Mend the file, or save it again."
        ) from None
    return builder.close()
