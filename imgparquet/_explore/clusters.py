"""k-means on a sample of rows, and a projection of the sample onto its two main axes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any

import numpy as np

from imgparquet._explore.previews import classes_in, values_at
from imgparquet._images.resize import resize
from imgparquet._read.dataset import Dataset
from imgparquet._schema.roles import (
    channels_last,
    class_names,
    column_kind,
    fields_of_kind,
    is_label,
    label_field,
)
from imgparquet._schema.unischema import Unischema, UnischemaField

SAMPLE_ROWS = 1000

_IMAGE_SIDE = 12
_MOST_FEATURES = 1024  # of one column
_DEFAULT_CLUSTERS = 5
_MOST_DEFAULT_CLUSTERS = 10
_STARTS = 4
_MOST_ROUNDS = 50


def feature_fields(schema: Unischema) -> list[UnischemaField]:
    """Return the columns that place a row. Labels are left out, so that clusters can be held against them."""
    numeric = fields_of_kind(schema, "image", "array", "number")
    return [f for f in numeric if not is_label(f) and (column_kind(f) == "image" or None not in f.shape)]


@np.errstate(all="ignore")
def features_of(field: UnischemaField, value: Any) -> np.ndarray:
    """Return a short vector for one cell. A null's is empty."""
    if value is None or not np.size(value):
        return np.empty(0)
    if column_kind(field) == "image":
        pixels = channels_last(field, value)
        pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
        small = resize(pixels, (0, 0), pixels.shape[:2], (_IMAGE_SIDE, _IMAGE_SIDE), has_alpha=False)
        # Where the channels vary, a grey image must line up with a coloured one.
        value = small.repeat(3) if small.ndim == 2 and None in field.shape[2:] else small
    values = np.ravel(value)
    return values[:: ceil(len(values) / _MOST_FEATURES)].astype(np.float64)


def find_clusters(
    ds: Dataset, features: Mapping[int, Sequence[np.ndarray]], wanted: int | None, seed: int
) -> dict[str, Any] | None:
    """Cluster the sampled rows, given each one's vector per column. Return None if they are all alike."""
    rows = sorted(features)
    blocks = [_standardized(vectors) for vectors in zip(*(features[row] for row in rows), strict=True)]
    if not any(block.any() for block in blocks):
        return None
    points = np.hstack(blocks)
    labels = _classes_at(ds, rows)
    classes = len({name for names in labels for name in names})
    wanted = wanted or (min(classes, _MOST_DEFAULT_CLUSTERS) if classes > 1 else _DEFAULT_CLUSTERS)

    rng = np.random.default_rng(seed)
    members, distances = min(
        (_k_means(points, wanted, rng) for _ in range(_STARTS)), key=lambda r: r[1].sum()
    )
    by_size = [cluster for cluster, _ in Counter(members.tolist()).most_common()]
    groups = []
    for cluster in by_size:
        inside = np.flatnonzero(members == cluster)
        nearest = inside[np.argsort(distances[inside].round(6), kind="stable")]
        counts = Counter(name for index in inside for name in labels[index])
        groups.append({"rows": [rows[index] for index in nearest], "labels": dict(counts.most_common())})
    projected, explained = _project(points)
    return {
        "columns": [field.name for field in feature_fields(ds.schema)],
        "explained_variance": explained,
        "groups": groups,
        "points": [
            {"row": row, "x": x, "y": y, "cluster": by_size.index(cluster)}
            for row, (x, y), cluster in zip(rows, projected, members.tolist(), strict=True)
        ],
    }


def _classes_at(ds: Dataset, rows: list[int]) -> list[list[str]]:
    """Return each row's classes, each once, however many objects of it the row has."""
    if (field := label_field(ds.schema)) is None:
        return [[] for _ in rows]
    names = class_names(field)
    return [list(dict.fromkeys(classes_in(cell, names))) for cell in values_at(ds, field, rows)]


def _standardized(vectors: Sequence[np.ndarray]) -> np.ndarray:
    """Centre one column's features, and scale them together to a variance of 1. Gaps get the mean."""
    block = np.full((len(vectors), max(map(len, vectors))), np.nan)
    for row, vector in zip(block, vectors, strict=True):
        row[: len(vector)] = vector
    known = np.isfinite(block)
    block = np.where(known, block, 0)
    block /= np.abs(block).max(initial=0) or 1
    varies = block.max(axis=0, where=known, initial=-1) > block.min(axis=0, where=known, initial=1)
    block = np.where(known, block - block.sum(axis=0) / np.maximum(known.sum(axis=0), 1), 0)[:, varies]
    return block / block.std() if block.size else block


def _k_means(points: np.ndarray, wanted: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's cluster and its squared distance from the centre. The start is k-means++."""
    lengths = (points**2).sum(axis=1, keepdims=True)

    def distances_to(centres: np.ndarray) -> np.ndarray:
        return np.maximum(lengths - points @ (2 * centres).T + (centres**2).sum(axis=1), 0).round(9)

    centres = points[rng.integers(len(points), size=1)]
    nearest = distances_to(centres)[:, 0]
    while len(centres) < min(wanted, len(points)) and nearest.any():
        centres = np.vstack([centres, points[rng.choice(len(points), p=nearest / nearest.sum())]])
        nearest = np.minimum(nearest, distances_to(centres[-1:])[:, 0])
    members = np.full(len(points), -1)
    for _ in range(_MOST_ROUNDS):
        distances = distances_to(centres)
        previous, members = members, distances.argmin(axis=1)
        if (previous == members).all():
            break
        is_member = members == np.unique(members)[:, np.newaxis]
        centres = (is_member / is_member.sum(axis=1, keepdims=True)) @ points
    return members, distances.min(axis=1)


def _project(points: np.ndarray) -> tuple[list[list[float]], list[float]]:
    """Return the first two principal components, and the share of the variance that each explains."""
    is_wide = points.shape[1] > len(points)
    variances, vectors = np.linalg.eigh(points @ points.T if is_wide else points.T @ points)
    top, vectors = variances[:-3:-1].clip(0), vectors[:, :-3:-1]
    projected, explained = np.zeros((len(points), 2)), np.zeros(2)
    projected[:, : len(top)] = vectors * np.sqrt(top) if is_wide else points @ vectors
    explained[: len(top)] = top / variances.sum()
    # An axis has no direction of its own, so the farthest point sets it.
    projected *= np.sign(projected[np.abs(projected).argmax(axis=0), [0, 1]])
    return (projected.round(4) + 0.0).tolist(), explained.round(4).tolist()
