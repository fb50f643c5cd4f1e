"""Dividing any number of rows by weights, so that no part ever shrinks as that number grows."""

import numpy as np


class Shares:
    """The heaviest parts are set against the others, in halves of about equal weight, and so on in each half.

    Each such division is rounded, which keeps every part within two rows of its exact share.
    `weights` are whole numbers, of dtype object if they are large. `ties` orders the equal ones.
    """

    def __init__(self, weights: np.ndarray, ties: np.ndarray) -> None:
        by_tie = np.argsort(ties, kind="stable")
        order = by_tie[np.argsort(-weights[by_tie], kind="stable")]
        self._size, self._order = len(weights), order[: np.count_nonzero(weights)]
        bounds = np.concatenate([[0], weights[self._order].cumsum()])
        self._total_weight = int(bounds[-1])
        self._levels = []
        low, high = np.array([0]), np.array([len(self._order)])
        while (is_divided := high - low > 1).any():
            low, high = low[is_divided], high[is_divided]
            middle = bounds.searchsorted((bounds[low] + bounds[high] + 1) // 2)
            self._levels.append((low, middle, high, bounds[middle] - bounds[low], bounds[high] - bounds[low]))
            low, high = np.concatenate([low, middle]), np.concatenate([middle, high])

    def of(self, rows: int) -> np.ndarray:
        """Return how many of so many rows each part gets."""
        dtype = np.int64 if (rows + 1) * self._total_weight < 2**62 else object
        bounds = np.zeros(len(self._order) + 1, dtype)
        bounds[-1] = rows
        for low, middle, high, first_weight, weight in self._levels:
            doubled = 2 * (bounds[high] - bounds[low]) * first_weight.astype(dtype) + weight.astype(dtype)
            bounds[middle] = bounds[low] + doubled // (2 * weight.astype(dtype))
        counts = np.zeros(self._size, np.int64)
        counts[self._order] = np.diff(bounds)
        return counts
