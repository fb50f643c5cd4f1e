"""`describe`: a dataset's statistics as plain JSON values."""

import warnings
from typing import Any

import numpy as np

from imgparquet._check import flag, whole_number
from imgparquet._dask.runner import Runner
from imgparquet._explore.clusters import SAMPLE_ROWS, feature_fields, find_clusters
from imgparquet._explore.findings import Hashed, find_flaws, find_leaks
from imgparquet._explore.previews import sample_rows
from imgparquet._explore.scan import Wanted, scan
from imgparquet._read.dataset import Dataset, checked_dataset, name_of
from imgparquet._schema.roles import fields_of_kind, image_fields
from imgparquet.errors import ImgParquetWarning

# The matrix of correlations grows with the square of this.
_MOST_CORRELATED = 200


def describe(
    ds: Dataset,
    *,
    summary: bool = True,
    histograms: bool = True,
    correlation: bool = True,
    clusters: bool = True,
    findings: bool = True,
    against: Dataset | None = None,
    num_clusters: int | None = None,
    max_listed: int | None = 10_000,
    seed: int = 0,
    scheduler: Any = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Read a dataset or view once, and return its statistics. A kind that is switched off has no key.

    `["columns"]["image"]["mean"]` and `["std"]` hold one value per channel, in stored units. Only `clusters`
    uses a sample, which `seed` picks. `against` finds the images that another dataset holds too, or nearly.
    A finding counts every image, and lists about `max_listed` of them.
    """
    checked_dataset(ds, "describe")
    if against is not None:
        checked_dataset(against, "against")
    summary, histograms = flag("summary", summary), flag("histograms", histograms)
    correlation, clusters = flag("correlation", correlation), flag("clusters", clusters)
    findings = flag("findings", findings)
    seed = whole_number("seed", seed, 0)
    num_clusters = None if num_clusters is None else whole_number("num_clusters", num_clusters, 1)
    max_listed = None if max_listed is None else whole_number("max_listed", max_listed, 0)

    sampled = SAMPLE_ROWS if clusters and feature_fields(ds.schema) else 0
    wanted = Wanted(
        ds,
        summarized=list(ds.schema.fields),
        measured=summary or histograms,
        correlated=_correlated_columns(ds) if correlation else [],
        marked=findings or against is not None,
        sample=np.array(sample_rows(ds, sampled, seed), np.intp),
    )
    with Runner(scheduler, workers) as runner:
        gathered = scan(wanted, runner)
        other = None if against is None else scan(Wanted(against, marked=True), runner)

    columns = {
        name: column.counts()
        | (column.figures() if summary else {})
        | (column.histograms() if histograms else {})
        for name, column in gathered.summaries.items()
    }
    result: dict[str, Any] = {"rows": len(ds), "columns": columns}
    if summary and gathered.objects:
        result["objects"] = gathered.objects.figures(histograms=histograms)
    if correlation:
        result["correlation"] = {"columns": wanted.correlated, "matrix": gathered.comoments.pearson()}
    if clusters:
        result["clusters"] = find_clusters(ds, gathered.features, num_clusters, seed)
    ours = Hashed(ds, gathered.marks, gathered.signatures)
    if findings:
        result["findings"] = find_flaws(ours, max_listed)
    if against is not None and other is not None:
        leaks = find_leaks(ours, Hashed(against, other.marks, other.signatures), max_listed)
        result.setdefault("findings", {}).update(leaks)
        if not leaks["shared"]["comparable"]:
            _warn(
                f"No shared image was found, but only equal pixels count as shared. This dataset has "
                f"{_images_of(ds)}, and {name_of(against)!r} has {_images_of(against)}. "
                "Build both with the same size and color, or see near_shared, which allows for those."
            )
    return result


def _correlated_columns(ds: Dataset) -> list[str]:
    names = [field.name for field in fields_of_kind(ds.schema, "number")]
    if len(names) > _MOST_CORRELATED:
        _warn(
            f"Correlation covers the first {_MOST_CORRELATED} of {len(names):,} numeric columns. "
            "Choose others with ds.select(...).",
            stacklevel=4,
        )
    return names[:_MOST_CORRELATED]


def _images_of(ds: Dataset) -> str:
    shapes = [f"{np.dtype(field.numpy_dtype)} {field.shape}" for field in image_fields(ds.schema)]
    return " and ".join(shapes) or "no images"


def _warn(message: str, stacklevel: int = 3) -> None:
    warnings.warn(message, ImgParquetWarning, stacklevel=stacklevel)
