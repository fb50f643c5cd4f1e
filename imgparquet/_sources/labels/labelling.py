"""Where `from_images` takes its splits and labels from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from imgparquet._sources.inventory import Inventory
from imgparquet._sources.labels.classes import Pinned
from imgparquet._sources.labels.image_labels import (
    Labels,
    labels_from_folders,
    labels_from_function,
    splits_from_folders,
)

if TYPE_CHECKING:
    from imgparquet._sources.labels.label_table import LabelTable


@dataclass(frozen=True)
class Labelling:
    by_folder: bool
    function: Callable[[str], Any] | None
    table: "LabelTable | None"
    separator: str | None
    has_splits: bool
    taken: list[str]  # the names that a table's columns cannot keep

    @property
    def levels(self) -> int:
        """How many of a path's first folders have a meaning."""
        return self.by_folder + self.has_splits

    def attach(self, inventory: Inventory, pinned: Pinned | None) -> None:
        source = inventory.fetchers["image"].folder.url_of()
        if self.has_splits:
            splits, notes = splits_from_folders(inventory.paths, source)
            for position in (position for position, split in enumerate(splits) if split is None):
                inventory.reject(position, "it lies directly in the root, so no folder names its split")
            inventory.attach_values("split", [split or "" for split in splits])
            inventory.notes += notes
        inventory.attach_labels(self._labels(inventory.paths, pinned, source))

    def _labels(self, paths: Sequence[str], pinned: Pinned | None, source: str) -> Labels:
        if self.function is not None:
            return labels_from_function(self.function, paths, pinned, self.separator)
        if self.table is not None:
            return self.table.match(paths, pinned, separator=self.separator, taken=self.taken)
        if self.by_folder:
            return labels_from_folders(
                paths, pinned, source, separator=self.separator, in_splits=self.has_splits
            )
        return Labels()
