"""Writing a dataset in the layouts that other tools expect."""

from imgparquet._export.detection_sets import write_coco, write_yolo
from imgparquet._export.export_job import ExportJob, Roles
from imgparquet._export.image_files import write_image_files
from imgparquet._export.parquet_files import write_hugging_face, write_spark_images
from imgparquet._export.shards import write_shards
from imgparquet._fs.folder import Folder
from imgparquet._fs.names import is_housekeeping
from imgparquet._read.dataset import Dataset
from imgparquet._text import counted
from imgparquet.errors import AlreadyExistsError

_WRITERS = {
    "huggingface": write_hugging_face,
    "spark-image": write_spark_images,
    "folder": write_image_files,
    "coco": write_coco,
    "yolo": write_yolo,
    "webdataset": write_shards,
}


def export_dataset(
    ds: Dataset, destination: Folder, layout: str, image_column: str | None, label_column: str | None
) -> ExportJob:
    """Export to a new or empty folder, and return the finished job. A failed export leaves no files."""
    roles = Roles.of(ds.schema, image_column, label_column)
    found = destination.stat()
    if found and (not found.is_folder or not all(is_housekeeping(e.name) for e in destination.entries())):
        raise AlreadyExistsError(f"{destination.url_of()!r} is not empty. Export to a new or empty folder.")
    job = ExportJob(ds, destination, roles)
    try:
        _WRITERS[layout](job)
    except BaseException:
        job.remove_output()
        raise
    if job.rows < len(ds):
        job.notes.append(f"Skipped {counted(len(ds) - job.rows, 'row')} without an image.")
    return job
