"""WebDataset shards."""

import io
import json
import re
import tarfile
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

import numpy as np

from imgparquet._export.export_job import ExportJob
from imgparquet._export.image_files import DistinctNames, suffix_of
from imgparquet._fs.names import has_image_extension
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.roles import may_be_ragged
from imgparquet._schema.unischema import UnischemaField

_SHARD_SAMPLES, _SHARD_BYTES = 10_000, 2**29
_UNSAFE = re.compile(r'[\x00-\x1f\x7f-\x9f\\:*?"<>|]')

# A sample's files, by their names in the shard.
_Files = dict[str, bytes]


def write_shards(job: ExportJob) -> None:
    samples = _samples(job)
    for number, first in zip(count(), samples, strict=False):
        name = f"shard-{number:06}.tar"
        job.created.add(name)
        with job.destination.writing(name) as stream, tarfile.open(fileobj=stream, mode="w") as shard:
            for files in chain([first], islice(samples, _SHARD_SAMPLES - 1)):
                for member, data in files.items():
                    header = tarfile.TarInfo(member)
                    header.size = len(data)
                    shard.addfile(header, io.BytesIO(data))
                job.rows += 1
                if stream.tell() >= _SHARD_BYTES:
                    break
    if classes := job.roles.class_names.get(job.roles.label or ""):
        job.created.add("classes.json")
        job.destination.write("classes.json", json.dumps(classes, ensure_ascii=False).encode())


def _samples(job: ExportJob) -> Iterator[_Files]:
    roles, fields = job.roles, job.ds.schema.fields
    images = [name for name in roles.images if name == roles.image or name != "masks"]
    unfit = [name for name, field in fields.items() if may_be_ragged(field)]
    job.note_left_out(unfit)
    others = [field for name, field in fields.items() if name not in (*images, *unfit)]
    extensions, keys = DistinctNames(), DistinctNames()
    own = {f.name: _claim(extensions, name) for f in others if (name := _own_extension(f, roles.label))}
    prefixes = {name: f"{_claim(extensions, _safe(name).lower())}." for name in images[1:]}
    in_json = [field.name for field in others if field.name not in own]
    json_name = "columns.json" if "json" in own.values() else "json"
    for portion in job.portions([field.name for field in others], images):
        paths = portion.column(roles.path)
        for n, row in enumerate(portion.rows):
            if portion.files[roles.image][n] is None:
                continue
            key = keys.claim(_key_of(paths[n]) or f"{row:09}")
            files = {
                prefixes.get(name, "") + suffix_of(data)[1:]: data
                for name in images
                if (data := portion.files[name][n]) is not None
            }
            values = {name: column[n] for name, column in portion.values.items()}
            files |= {own[name]: _content(values[name]) for name in own if values[name] is not None}
            if in_json:
                rest = {name: _json_value(values[name]) for name in in_json}
                files[json_name] = json.dumps(rest, ensure_ascii=False, default=str).encode()
            yield {f"{key}.{extension}": data for extension, data in files.items()}


def _own_extension(field: UnischemaField, label: str | None) -> str | None:
    """Return the extension of a column that is a member of its own. The rest share one JSON object."""
    kind, name = kind_of(field.numpy_dtype), _safe(field.name).lower()
    if field.shape or kind == "c":
        if kind == "O":
            return None
        return name if name.rpartition(".")[2] == "npy" else f"{name}.npy"
    if kind == "S":
        # Readers would take it for the image, the label or the caption.
        is_taken = name in ("cls", "txt") or ("." not in name and has_image_extension(f".{name}"))
        return f"other.{name}" if is_taken else name
    if kind == "U":
        return {"caption": "txt", "json": "json"}.get(field.name)
    return "cls" if field.name == label and kind in "iu" else None


def _content(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, np.ndarray | np.complexfloating):
        stream = io.BytesIO()
        np.save(stream, np.array(value.tolist()) if value.dtype == object else value, allow_pickle=False)
        return stream.getvalue()
    return str(value).encode()


def _json_value(value: Any) -> Any:
    if isinstance(value, np.floating):
        return float(value) if np.isfinite(value) else None  # JSON has no NaN
    return value.tolist() if isinstance(value, np.integer | np.bool_ | np.ndarray) else value


def _key_of(path: str | None) -> str:
    """A key is the path without its extension. It ends at its first dot, and must unpack inside the folder."""
    if not path or "://" in path:
        return ""
    stem = path.rpartition(".")[0] if has_image_extension(path) else path
    parts = [_safe(part).replace(".", "_") for part in stem.replace("\\", "/").split("/") if part]
    return re.sub("^__+", "_", "/".join(parts))  # readers skip __meta__


def _safe(name: str) -> str:
    return _UNSAFE.sub("_", name).replace("/", "_").strip(".") or "_"


def _claim(extensions: DistinctNames, extension: str) -> str:
    """Readers go by an extension's last part, so a number goes after its first."""
    first, dot, rest = extension.partition(".")
    return extensions.claim(first, dot + rest)
