"""`write_dataset`, which takes any source to a build, and tells its caller how that went."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from imgparquet._build.plan import DEFAULT_MAX_REJECTED, DEFAULT_ROW_GROUP_MB, write_options
from imgparquet._build.source import Source
from imgparquet._build.write import run_build
from imgparquet._dask.runner import Runner
from imgparquet._fs.folder import StorageOptions, Url
from imgparquet._fs.urls import open_folder
from imgparquet._read.dataset import Dataset, dataset_of
from imgparquet._schema.unischema import Unischema, UnischemaField
from imgparquet._sources.rows import as_source
from imgparquet._text import counted
from imgparquet.errors import ImgParquetWarning

if TYPE_CHECKING:
    from dask.bag import Bag
    from pandas import DataFrame


def write_dataset(
    source: "Source | Bag | DataFrame | Iterable[Mapping[str, Any]]",
    url: Url,
    schema: Unischema | Sequence[UnischemaField] | None = None,
    *,
    mode: str = "create",
    partition_by: str | Sequence[str] | None = None,
    num_files: int | None = None,
    row_group_mb: float = DEFAULT_ROW_GROUP_MB,
    compression: str | None = None,
    resume: bool = False,
    skip_existing: bool | str = False,
    max_rejected: float = DEFAULT_MAX_REJECTED,
    petastorm: bool = False,
    scheduler: Any = None,
    workers: int | None = None,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
) -> Dataset:
    """Write rows as a Parquet dataset, whole or not at all, and return it.

    Args:
        source: A Source, a Dask bag of dicts, a Dask or pandas DataFrame, or an iterable of dicts.
        url: The dataset's folder, on any fsspec filesystem.
        schema: A Unischema, which rows must match key for key; or some fields, with the rest inferred.
        mode: "create", "append" (which creates if need be) or "overwrite".
        partition_by: Columns whose values become `key=value` folders.
        num_files: How many slices to cut the input into. Each is one task and, unpartitioned, one file.
        row_group_mb: The size of a row group before compression.
        compression: "zstd", "lz4", "snappy", "gzip" or "brotli". Compressed arrays lose direct access.
        resume: Continue the same build if it is unfinished, and only warn if it has committed.
        skip_existing: In an append, leave out the rows whose `path`, or the column named here, the dataset holds
            or has deleted. If nothing is new, nothing is committed.
        max_rejected: How many inputs may be rejected: a count, or a fraction below 1.
        petastorm: Also write the metadata that Petastorm reads.
        scheduler: "processes", "threads", "sync", a `distributed.Client` or a scheduler's address.
            The default is the active Client, or else all local cores.
        workers: How many local processes or threads to use.
        progress: Whether to show a bar. By default it shows in a terminal or a notebook.
        storage_options: For the destination's filesystem.
    """
    options = write_options(
        schema,
        mode=mode,
        partition_by=partition_by,
        num_files=num_files,
        row_group_mb=row_group_mb,
        compression=compression,
        resume=resume,
        skip_existing=skip_existing,
        max_rejected=max_rejected,
        petastorm=petastorm,
    )
    rows, folder = as_source(source), open_folder(url, storage_options)
    with Runner(scheduler, workers) as runner:
        outcome = run_build(rows, folder, options, runner, progress)
    if outcome.was_committed:
        message = (
            f"Nothing was written: resume=True found this build of {counted(outcome.record.rows, 'row')} already "
            f"committed in {folder.url_of()!r}. Files that your own code reads are not compared; "
            "if those have changed, leave resume out."
        )
        warnings.warn(message, ImgParquetWarning, stacklevel=2)
    for note in outcome.record.notes:
        warnings.warn(note, ImgParquetWarning, stacklevel=2)
    if outcome.rejections:
        count, reasons = counted(len(outcome.rejections), "input"), outcome.rejections.commonest_reasons()
        message = f"Rejected {count}; Dataset.rejected() lists them all.\n{reasons}"
        warnings.warn(message, ImgParquetWarning, stacklevel=2)
    return dataset_of(folder, outcome.snapshot)
