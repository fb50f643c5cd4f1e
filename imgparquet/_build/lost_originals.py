"""Saying that a copy of a dataset leaves its original image files behind."""

from collections.abc import Collection, Iterator, Mapping

from imgparquet._build.source import Source, parts_of
from imgparquet._schema.codecs import ImageFileCodec
from imgparquet._schema.unischema import UnischemaField


def lost_originals(
    source: Source,
    written: Mapping[str, UnischemaField],
    declared: Collection[str],
    *,
    appending: bool,
) -> Iterator[str]:
    """Yield a warning for each column of originals that the `written` fields do not keep as they were."""
    from imgparquet._read.dataset import Dataset

    origin, steps = parts_of(source)
    for part in (origin, *steps):
        if not isinstance(ds := getattr(part, "dataset", None), Dataset):
            continue
        for field in (
            field for field in ds.schema.fields.values() if isinstance(field.codec, ImageFileCodec)
        ):
            copy = written.get(field.name) or _renamed(field, written, ds.schema.fields)
            is_file = copy is not None and isinstance(copy.codec, ImageFileCodec)
            if copy is None or (copy.name in declared and not appending and not is_file):
                continue  # the user has dropped it, or has said how to store it
            loss = (
                f"Column {field.name!r} of {ds.url!r} holds original image files, but only their decoded pixels "
                f"of shape {field.shape} are written."
            )
            if part is not origin:
                yield f"{loss} To keep the files, start from from_dataset(ds, keep_encoded=True), and join the rest."
            elif appending and not is_file:
                yield f"{loss} An append takes the destination's codec; to keep the files, write a new dataset."
            elif not getattr(part, "keep_encoded", False):
                yield f"{loss} To keep the files, use from_dataset(ds, keep_encoded=True) (--keep-encoded)."
            elif appending and vars(copy.codec) != vars(field.codec):
                yield (
                    f"The files of {field.name!r} are copied, but will be read with the destination's {copy.codec}, "
                    f"not with {field.codec}. Masks, boxes and `affine` do not follow."
                )


def _renamed(
    field: UnischemaField, written: Mapping[str, UnischemaField], before: Collection[str]
) -> UnischemaField | None:
    """Return a new column that looks like this one."""
    for new in written.values():
        is_alike = new.numpy_dtype == field.numpy_dtype and len(new.shape) == len(field.shape)
        if is_alike and new.name not in before:
            return new
    return None
