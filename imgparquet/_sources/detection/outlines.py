"""COCO's segmentations: polygons, and run lengths as a list or as text. pycocotools draws them.

Its C code trusts what it is given, so each is checked first.
"""

import json
import warnings
from types import ModuleType
from typing import Any

import numpy as np

from imgparquet.errors import ImageError, MissingExtraError

# pycocotools walks along each edge, so a polygon takes memory in proportion to its length.
_FARTHEST_POINT, _LONGEST_OUTLINE = 2**20, 2**24
_FORMS = "a list of polygons such as [[x1, y1, x2, y2, x3, y3]], or run lengths with size and counts"


def mask_tools() -> ModuleType:
    try:
        from pycocotools import mask
    except ImportError as error:
        raise MissingExtraError(
            "COCO's masks need pycocotools. Run: pip install 'imgparquet[coco]'"
        ) from error
    return mask


def checked_outline(segmentation: Any) -> list[np.ndarray] | dict[str, Any] | None:
    """Return polygons, run lengths, or None for nothing. Raises ValueError or TypeError with the fault."""
    if not segmentation:
        return None
    if isinstance(segmentation, dict):
        return _checked_runs(segmentation.get("size"), segmentation.get("counts"))
    if not isinstance(segmentation, list):
        raise ValueError(f"segmentation must be {_FORMS}")
    polygons = []
    for points in segmentation if isinstance(segmentation[0], list) else [segmentation]:
        polygon = np.array(points, np.float64).ravel()
        if len(polygon) % 2 or not np.abs(polygon).max(initial=0) < _FARTHEST_POINT:
            raise ValueError(
                f"a polygon must be pairs of numbers within {_FARTHEST_POINT:,} pixels of the origin"
            )
        # Fewer points enclose nothing, and pycocotools would take two for a box.
        polygons += [polygon] * (len(polygon) >= 6)
    return polygons or None


def outline_box(outline: list[np.ndarray] | dict[str, Any]) -> list[float]:
    if isinstance(outline, dict):
        x, y, width, height = mask_tools().toBbox(_encoded(outline, *outline["size"])).tolist()
        return [x, y, x + width, y + height]
    points = np.concatenate(outline).reshape(-1, 2)
    return [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()]


def draw_outline(annotation: bytes, height: int, width: int) -> np.ndarray:
    """Return the mask of one annotation, which is JSON text that has passed `checked_outline`."""
    outline = checked_outline(json.loads(annotation, strict=False)["segmentation"])
    assert outline is not None
    if isinstance(outline, dict) and outline["size"] != [height, width]:
        rows, columns = outline["size"]
        raise ImageError(f"one of its masks is {columns} wide and {rows} high, but it is {width} by {height}")
    for polygon in outline if isinstance(outline, list) else ():
        if np.abs(np.diff(polygon.reshape(-1, 2), axis=0)).sum() > _LONGEST_OUTLINE:
            raise ImageError(f"one of its polygons is longer than the limit of {_LONGEST_OUTLINE:,} pixels")
    # pycocotools 2.0.11 hands NumPy an array in a way that it deprecates.
    warnings.filterwarnings("ignore", "__array__ implementation", DeprecationWarning, "pycocotools")
    return mask_tools().decode(_encoded(outline, height, width))


def _encoded(outline: list[np.ndarray] | dict[str, Any], height: int, width: int) -> Any:
    tools = mask_tools()
    if isinstance(outline, list):
        return tools.merge(tools.frPyObjects([polygon.tolist() for polygon in outline], height, width))
    return outline if isinstance(outline["counts"], str) else tools.frPyObjects(outline, height, width)


def _checked_runs(size: Any, counts: Any) -> dict[str, Any] | None:
    if not isinstance(size, list) or len(size) != 2 or not isinstance(counts, str | list):
        raise ValueError(f"segmentation must be {_FORMS}")
    if not counts:
        return None
    height, width = map(int, size)
    runs = _runs_in(counts) if isinstance(counts, str) else np.array(counts, np.int64)
    is_mask = min(height, width) > 0 and runs.ndim == 1 and 0 <= runs.min() <= runs.max() < 2**32
    if not is_mask or runs.sum() != height * width:
        raise ValueError(f"the run lengths do not add up to a mask {width} wide and {height} high")
    return {"size": [height, width], "counts": counts if isinstance(counts, str) else runs.tolist()}


def _runs_in(text: str) -> np.ndarray:
    """Each letter holds five bits, and one that says whether more follow. A run adds to the one before last."""
    letters = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero(letters & 32 == 0) + 1
    lengths = np.diff(ends, prepend=0)
    if letters.min() < 0 or letters.max() > 63 or letters[-1] & 32 or lengths.max() > 7:
        raise ValueError("counts is not COCO's text for run lengths")
    shifts = 5 * (np.arange(len(letters)) - np.repeat(ends - lengths, lengths))
    runs = np.add.reduceat((letters & 31) << shifts, ends - lengths)
    runs -= (letters[ends - 1] >> 4 & 1) << 5 * lengths
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs
