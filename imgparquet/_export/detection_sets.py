"""Images with their boxes, as a COCO or a YOLO set."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from shutil import copyfileobj
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import numpy as np

from imgparquet._export.export_job import ExportJob
from imgparquet._export.image_files import FileNames
from imgparquet._images.decode import decode
from imgparquet._images.options import decode_options
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.roles import boxes_field
from imgparquet._sources.detection.outlines import mask_tools
from imgparquet._sources.detection.splits import UNDIVIDED, usual_name
from imgparquet._sources.labels.classes import is_listable
from imgparquet.errors import SchemaError

# The cheapest decoding that tells an image's upright size.
_FOR_SIZE = decode_options(size=1, color="gray", max_pixels=2**62)
_YAML_KEYS = re.compile(r"path|names|nc|classes|download|kpt_shape", re.IGNORECASE)
_DECIMALS = 9


class _Picture(NamedTuple):
    """A row whose image has been written."""

    row: int
    name: str  # under images/
    size: tuple[int, int]
    boxes: list[list[float]]
    labels: list[int]
    values: dict[str, Any]


def write_coco(job: ExportJob) -> None:
    fields = job.ds.schema.fields
    kept = [name for name in ("crowd", "masks") if name in fields and fields[name].shape]
    has_ids = "image_id" in fields and not fields["image_id"].shape and _are_distinct(job, "image_id")
    pictures = chain.from_iterable(_write_images(job, [*kept, "image_id"] if has_ids else kept))
    used: set[int] = set()
    count = 0
    job.created.add("annotations.json")
    with job.destination.writing("annotations.json") as stream, TemporaryFile() as annotations:
        stream.write(b'{"info": {}, "licenses": [], "images": [')
        for picture in pictures:
            image_id = np.asarray(picture.values["image_id"]).item() if has_ids else picture.row + 1
            image = {
                "id": image_id,
                "file_name": picture.name,
                "height": picture.size[0],
                "width": picture.size[1],
            }
            stream.write(_json_item(image, is_first=not job.rows))
            for annotation in _coco_annotations(picture):
                count += 1
                annotations.write(
                    _json_item({"id": count, "image_id": image_id, **annotation}, is_first=count == 1)
                )
            used.update(picture.labels)
            job.rows += 1
        stream.write(b'\n], "annotations": [')
        annotations.seek(0)
        copyfileobj(annotations, stream)
        name_of = _class_names(job, used)
        # A number that is named after itself only fills a gap.
        numbers = [n for n in name_of if n in used or name_of[n] != str(n) or n == len(name_of) - 1]
        categories = [{"id": number, "name": name_of[number]} for number in numbers]
        stream.write(b'\n], "categories": %b}\n' % json.dumps(categories).encode())
    if "split" in fields:
        job.notes.append("One file has all splits. Each image's file_name starts with its split.")


def write_yolo(job: ExportJob) -> None:
    import yaml

    used: set[int] = set()
    splits: set[str] = set()
    for pictures in _write_images(job, [], default_split=UNDIVIDED):
        job.write_files([_yolo_labels(picture) for picture in pictures])
        used.update(label for picture in pictures for label in picture.labels)
        splits.update(picture.name.partition("/")[0] for picture in pictures)
        job.rows += len(pictures)
    description: dict[str, Any] = {split: f"images/{split}" for split in sorted(splits)}
    description["names"] = _class_names(job, used)
    job.write_files(
        [("data.yaml", yaml.safe_dump(description, allow_unicode=True, sort_keys=False).encode())]
    )
    if lacking := [split for split in ("train", "val") if split not in splits]:
        job.notes.append(
            f"No row is in the split {' or '.join(lacking)}. Ultralytics needs both in data.yaml."
        )


def _write_images(
    job: ExportJob, others: list[str], *, default_split: str | None = None
) -> Iterator[list[_Picture]]:
    """Write each image in the folder of its split, and yield them a portion at a time, with the `others` columns."""
    roles, fields = job.roles, job.ds.schema.fields
    label = _labels_column(job)
    split = "split" if "split" in fields and not fields["split"].shape else None
    columns = [name for name in dict.fromkeys(["boxes", label, roles.path, split, *others]) if name]
    job.note_left_out([name for name in fields if name not in (roles.image, *columns)])
    names = FileNames([], has_folders=bool(split or default_split), has_distinct_stems=True)
    digits = len(str(len(job.ds)))
    for portion in job.portions(columns, [roles.image]):
        files, pictures = [], []
        splits, paths = portion.column(split), portion.column(roles.path)
        for index, (row, data) in enumerate(zip(portion.rows, portion.files[roles.image], strict=True)):
            if data is None:
                continue
            values = {name: portion.values[name][index] for name in columns}
            folder = default_split if splits[index] is None else str(splits[index])
            if folder and default_split:
                folder = f"{folder} split" if _YAML_KEYS.fullmatch(folder) else usual_name(folder)
            name = names.of_file(folder, paths[index] or f"{row:0{digits}}", data)
            files.append((f"images/{name}", data))
            boxes, labels = _checked_objects(row, values, label)
            pictures.append(_Picture(row, name, decode(data, _FOR_SIZE).original_size, boxes, labels, values))
        job.write_files(files)
        yield pictures
    job.notes += names.notes("splits")


def _labels_column(job: ExportJob) -> str:
    fields, chosen = job.ds.schema.fields, job.roles.label
    label = chosen if chosen and len(fields[chosen].shape) == 1 else "labels"
    labels = fields.get(label)
    has_labels = labels and len(labels.shape) == 1 and kind_of(labels.numpy_dtype) in "iu"
    if not (has_labels and boxes_field(job.ds.schema)):
        raise SchemaError(
            "This format needs the columns 'boxes', of shape (N, 4) as x1, y1, x2, y2, and 'labels', of N integers. "
            "Build with from_coco, from_yolo or from_voc, or make them with from_dataset(ds).map(...)."
        )
    return label


def _checked_objects(row: int, values: dict[str, Any], label: str) -> tuple[list[list[float]], list[int]]:
    boxes = np.zeros((0, 4)) if values["boxes"] is None else np.asarray(values["boxes"])
    if (boxes.size and boxes.shape[1] != 4) or not np.isfinite(boxes).all():
        raise SchemaError(
            f"The boxes of row {row} are not four finite numbers each. Mend or delete that row."
        )
    for name in (label, "crowd", "masks"):
        if name in values and (count := 0 if values[name] is None else len(values[name])) != len(boxes):
            raise SchemaError(
                f"Row {row} has {len(boxes)} boxes, but {name!r} has {count}. Mend or delete that row."
            )
    # By way of text, a float32 gets the shortest decimals that still give it back.
    corners = [[float(str(number)) for number in box] for box in boxes]
    return corners, np.asarray(values[label]).tolist() if len(boxes) else []


def _coco_annotations(picture: _Picture) -> Iterator[dict[str, Any]]:
    crowd, masks = picture.values.get("crowd"), picture.values.get("masks")
    for index, ((x1, y1, x2, y2), label) in enumerate(zip(picture.boxes, picture.labels, strict=True)):
        width, height = round(x2 - x1, _DECIMALS), round(y2 - y1, _DECIMALS)
        annotation = {"category_id": label, "bbox": [x1, y1, width, height], "area": round(width * height, 3)}
        annotation |= {"iscrowd": int(crowd is not None and bool(crowd[index])), "segmentation": []}
        if masks is not None:
            if masks[index].shape != picture.size:
                raise SchemaError(
                    f"The masks of row {picture.row} are not of its image's size, {picture.size}."
                )
            runs = mask_tools().encode(np.asfortranarray(masks[index] != 0, np.uint8))
            annotation["segmentation"] = {"size": list(picture.size), "counts": runs["counts"].decode()}
            annotation["area"] = int(np.count_nonzero(masks[index]))
        yield annotation


def _yolo_labels(picture: _Picture) -> tuple[str, bytes]:
    """Return the name and the contents of its file of labels."""
    if (lowest := min(picture.labels, default=0)) < 0:
        raise SchemaError(f"Row {picture.row} has the label {lowest}, and YOLO counts from 0.")
    (height, width), lines = picture.size, []
    for label, (x1, y1, x2, y2) in zip(picture.labels, picture.boxes, strict=True):
        shares = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height
        numbers = " ".join(np.format_float_positional(share, _DECIMALS, trim="0") for share in shares)
        lines.append(f"{label} {numbers}\n")
    return f"labels/{picture.name.rpartition('.')[0]}.txt", "".join(lines).encode()


def _class_names(job: ExportJob, used: set[int]) -> dict[int, str]:
    name_of = dict(enumerate(job.roles.class_names.get(_labels_column(job), [])))
    numbers = used | name_of.keys()
    listed = range(max(numbers) + 1) if numbers and is_listable(numbers) else sorted(numbers)
    return {number: name_of.get(number, str(number)) for number in listed}


def _are_distinct(job: ExportJob, column: str) -> bool:
    if kind_of(job.ds.schema.fields[column].numpy_dtype) not in "iuU":
        return False
    return len(set(job.ds.select([column])[:][column]) - {None}) == len(job.ds)


def _json_item(value: dict[str, Any], *, is_first: bool) -> bytes:
    return (b"\n" if is_first else b",\n") + json.dumps(value).encode()
