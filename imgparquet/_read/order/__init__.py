"""Which rows a reader delivers, and when. Nothing here does I/O; docs/order.md specifies the results.

A *row* is numbered through its snapshot, and a *position* through a view. A *step* is what one call of
`next` delivers: a batch, or a single row. A *window* is the rows that are fetched and shuffled together.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np


class Draw(NamedTuple):
    rows: np.ndarray  # what a window has to load; those of one row group are neighbours
    delivery: np.ndarray  # the order of delivery, as indices into `rows`
    # Returns how often the epoch has had each delivered row before. Only augmentation asks.
    repeats: Callable[[], np.ndarray]


class Window(NamedTuple):
    epoch: int
    size: int  # in rows
    # Where steps start and end, counted from the window's first row. A step can begin in an earlier window
    # and end in a later one, so the first edge may be negative, and the last may lie beyond `size`.
    edges: Iterator[int]
    # It takes time in proportion to the rows, so it is left to the thread that loads them.
    draw: Callable[[], Draw]
    is_partial_shuffle: bool  # shuffled, but from only some of the view's rows


class Order(Protocol):
    def windows(self, first: int, stride: int) -> Iterator[Window]:
        """Yield the rows of a rank's steps `first`, `first + stride`, …, and no empty window."""
