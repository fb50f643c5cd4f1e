"""Tiny detection sets in which every box frames a white patch, so that the pixels can vouch for the boxes."""

import json
import warnings

import numpy as np

from support.input_files import write_files
from support.sample_images import saved
from support.shortcuts import write

HEIGHT, WIDTH = 40, 80
BOX = [24, 4, 44, 20]


def picture(box=BOX, image_format="png", **options):
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    pixels[box[1] : box[3], box[0] : box[2]] = 255
    return saved(pixels, image_format, **options)


def frame_of(values):
    """Return the box around what is set."""
    rows, columns = np.nonzero(values)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def annotation(box=BOX, image_id=1, category_id=1, **others):
    x1, y1, x2, y2 = box
    polygon = [x1, y1, x2, y1, x2, y2, x1, y2]
    own = {"bbox": [x1, y1, x2 - x1, y2 - y1], "segmentation": [polygon]}
    return {"image_id": image_id, "category_id": category_id, **own, **others}


def image_entry(number=1, name="a.png", **others):
    return {"id": number, "file_name": name, "height": HEIGHT, "width": WIDTH, **others}


def coco_set(folder, files=None, **lists):
    """Return the annotation file and the folder of images."""
    write_files(folder / "images", files or {"a.png": picture()})
    whole = {
        "images": [image_entry()],
        "annotations": [annotation()],
        "categories": [{"id": 1, "name": "cat"}],
    }
    (folder / "set.json").write_text(json.dumps(whole | lists, indent=1))
    return folder / "set.json", folder / "images"


def yolo_line(box=BOX, label=1):
    x1, y1, x2, y2 = box
    shares = np.divide([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1], [WIDTH, HEIGHT] * 2).tolist()
    return " ".join(map(str, [label, *shares])).encode() + b"\n"


def voc_xml(*objects, filename="stale.jpg", size=(HEIGHT, WIDTH)):
    """Each object is a name, a box, and any more XML."""
    lines = [f"<annotation><filename>{filename}</filename>"]
    lines.append(f"<size><width>{size[1]}</width><height>{size[0]}</height></size>")
    for name, box, *more in objects:
        corners = "".join(
            f"<{tag}>{n}</{tag}>" for tag, n in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
        )
        lines.append(f"<object>{''.join(more)}<name>{name}</name><bndbox>{corners}</bndbox></object>")
    return "\n".join([*lines, "</annotation>"]).encode()


def built(source, url, **options):
    """Return the dataset, and all its warnings as one text."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        ds = write(source, url, max_rejected=100, **options)
    return ds, "\n".join(str(warning.message) for warning in caught)


def objects_by_path(ds):
    return {
        row["path"]: [
            (ds.classes[label], box)
            for label, box in zip(row["labels"], row["boxes"].round(2).tolist(), strict=True)
        ]
        for row in ds.select(["path", "labels", "boxes"]).reader()
    }
