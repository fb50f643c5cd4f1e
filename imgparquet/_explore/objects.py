"""The statistics of a detection set: objects per class and per image, and the sizes of their boxes."""

from collections import Counter
from typing import Any

import numpy as np

from imgparquet._explore.previews import present
from imgparquet._explore.summaries import NumberSummary
from imgparquet._schema.roles import boxes_field, class_name, class_names, object_labels_field
from imgparquet._schema.unischema import Unischema, UnischemaField

# COCO's limits of a small and a medium object, in square pixels.
_AREAS = (32**2, 96**2)
_SIZE_NAMES = ("empty", "small", "medium", "large")


class ObjectSummary:
    def __init__(self, schema: Unischema) -> None:
        self._labels = object_labels_field(schema)
        self._measures = {
            name: NumberSummary(UnischemaField(name, dtype, ()))
            for name, dtype in (("per_image", np.int64), ("width", np.float64), ("height", np.float64))
        }
        self._sizes = np.zeros(len(_SIZE_NAMES), np.int64)
        self._without_objects = 0
        self._objects: Counter[Any] = Counter()
        self._images: Counter[Any] = Counter()

    @classmethod
    def of(cls, schema: Unischema) -> "ObjectSummary | None":
        return cls(schema) if boxes_field(schema) else None

    @np.errstate(all="ignore")
    def add(self, batch: dict[str, Any]) -> None:
        rows = {
            row: boxes
            for row, boxes in present(batch["boxes"])
            if not len(boxes) or np.shape(boxes[0]) == (4,)
        }
        counts = np.array([len(boxes) for boxes in rows.values()], np.int64)
        corners = np.concatenate([np.empty((0, 4)), *(np.reshape(boxes, (-1, 4)) for boxes in rows.values())])
        widths, heights = (corners[:, 2:] - corners[:, :2]).T
        for name, values in (("per_image", counts), ("width", widths), ("height", heights)):
            self._measures[name].add(values)
        sizes = np.where((widths > 0) & (heights > 0), np.digitize(widths * heights, _AREAS) + 1, 0)
        self._sizes += np.bincount(sizes, minlength=len(_SIZE_NAMES))
        self._without_objects += int((counts == 0).sum())
        for _, labels in present([batch["labels"][row] for row in rows] if self._labels else []):
            self._objects.update(values := np.asarray(labels).tolist())
            self._images.update(set(values))

    def merge(self, other: "ObjectSummary") -> None:
        for name, measure in self._measures.items():
            measure.merge(other._measures[name])
        self._sizes += other._sizes
        self._without_objects += other._without_objects
        self._objects += other._objects
        self._images += other._images

    def figures(self, *, histograms: bool) -> dict[str, Any]:
        names = class_names(self._labels) if self._labels else []
        labels = [*range(len(names)), *sorted(self._objects.keys() - range(len(names)))]
        return {
            "count": int(self._sizes.sum()),
            "images_without": self._without_objects,
            "classes": {
                class_name(names, label): {"objects": self._objects[label], "images": self._images[label]}
                for label in labels
            },
            "sizes": dict(zip(_SIZE_NAMES, self._sizes.tolist(), strict=True)),
            **{
                name: measure.figures() | (measure.histograms() if histograms else {})
                for name, measure in self._measures.items()
            },
        }
