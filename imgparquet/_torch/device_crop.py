"""Leaving the crop, and the decoding of JPEGs, to the device.

The reader still chooses the boxes and moves the annotations. It passes each image on uncropped, with a note.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from math import prod
from typing import Any

import numpy as np
import torch

from imgparquet._images.crop import PlainJpeg
from imgparquet._images.geometry import FLIPS_COLUMNS, FLIPS_ROWS, place
from imgparquet._images.options import DecodeOptions
from imgparquet._read.cropping import image_field, jpeg_options, sizes_of, uncropped
from imgparquet._read.crops import choose_boxes
from imgparquet._read.io.columns import Batch, Loaded, Places
from imgparquet._read.order.hashing import Visits
from imgparquet._read.plan import Plan
from imgparquet._schema.decoding import decode_cell
from imgparquet._schema.roles import channels_come_first, channels_last, image_shape
from imgparquet._schema.unischema import UnischemaField
from imgparquet._torch.sharing import TensorBatch
from imgparquet.errors import DamagedDatasetError, ImgParquetWarning, MissingExtraError, OptionError

# A note is the box, the size of what was passed on, a JPEG's orientation or else 0, and the row's number.
_NOTES = "\0notes"
_BOX, _SIZE, _ORIENTATION, _ROW = slice(5), slice(5, 7), 7, 8
_MOST_PIXELS_PER_KEPT = 4  # beyond this, sending whole arrays costs more than cropping them on the CPU
_PIXELS_AT_ONCE = 2**25

Send = Callable[[Any], Any]


def device_crop(plan: Plan, *, decodes: bool) -> "DeviceCrop | None":
    """Return None where the reader's own threads are the cheaper place."""
    if decodes:
        _check_gpu_decode(plan)
    elif plan.transform or not plan.batch_size or not plan.cropping:
        return None
    image = plan.cropping.image if plan.cropping else image_field(plan.view, None, "gpu_decode")
    height, width, channels = image_shape(image)
    if options := jpeg_options(image):
        return DeviceCrop(plan, image, options) if decodes and channels in (1, 3) else None
    if not (plan.cropping and height and width and channels and image.numpy_dtype is np.uint8):
        return None
    is_small = height * width <= _MOST_PIXELS_PER_KEPT * prod(plan.cropping.size)
    return DeviceCrop(plan, image, None) if is_small else None


class DeviceCrop:
    """`take` runs in the reader, in place of `Cropping.take`, and `finish` in the main process."""

    def __init__(self, plan: Plan, image: UnischemaField, options: DecodeOptions | None) -> None:
        self.image, self.fields, self._cropping, self._options = image, plan.fields, plan.cropping, options
        self._source = plan.view.source

    def take(self, loaded: Loaded, indices: np.ndarray, visits: Visits, places: Places) -> Batch:
        name, options = self.image.name, self._options
        column: Any
        if options:
            images = uncropped(loaded, indices, self.image, options)
            column = [np.asarray(one.data) if isinstance(one, PlainJpeg) else one for one in images]
        else:
            column = loaded.take(indices, places, [name])[name]
            images = [None if one is None else channels_last(self.image, one) for one in column]
        notes = np.zeros((len(indices), _ROW + 1))
        notes[:, _ROW] = loaded.rows[indices]
        sizes = notes[:, _SIZE] = sizes_of(loaded, indices, images)
        for index, jpeg in enumerate(images):
            if options and isinstance(jpeg, PlainJpeg):
                notes[index, _ORIENTATION] = jpeg.orientation
                if options.size:
                    sizes[index] = place(jpeg.size, options).canvas
        if cropping := self._cropping:
            notes[:, _BOX] = choose_boxes(cropping.crop, sizes, visits)
            batch = cropping.annotations.take(loaded, indices, sizes, notes[:, _BOX], places)
        else:
            batch = loaded.take(indices, places, [other for other in loaded.columns if other != name])
        return batch | {name: column, _NOTES: notes}

    def finish(self, batch: TensorBatch, send: Send) -> TensorBatch:
        name, notes = self.image.name, batch[_NOTES].numpy()
        if isinstance(batch[name], list):
            images = self._finish_each(batch[name], notes, send)
        else:
            assert self._cropping
            stack = channels_last(self.image, send(batch[name]))
            images = self._as_stored(_crop_stack(stack, notes[:, _BOX], self._cropping.size))
        return {
            field.name: images if field.name == name else send(batch[field.name]) for field in self.fields
        }

    def _finish_each(self, cells: list[Any], notes: np.ndarray, send: Send) -> Any:
        finished: list[Any] = [None] * len(cells)
        for group in _groups(notes[:, _SIZE]):
            if self._options:
                images = self._decoded([cells[index] for index in group], notes[group], send)
            else:
                images = [channels_last(self.image, send(cells[index])) for index in group]
            if self._cropping:
                images = _crop_each(images, notes[group, _BOX], self._cropping.size).unbind()
            for index, image in zip(group, images, strict=True):
                finished[index] = image
        is_fixed = self._cropping or None not in self.image.shape
        if is_fixed and not np.isnan(notes[:, _SIZE]).any():
            return self._as_stored(torch.stack(finished))
        return [None if image is None else self._as_stored(image) for image in finished]

    def _decoded(self, cells: list[torch.Tensor], notes: np.ndarray, send: Send) -> list[torch.Tensor]:
        """Return the images that a reader would give. JPEG files are still on the CPU, where nvJPEG starts."""
        assert self._options
        device, channels = send(cells[0][:0]).device, image_shape(self.image)[2]
        orientations = notes[:, _ORIENTATION].astype(int).tolist()
        jpegs = [index for index, orientation in enumerate(orientations) if orientation]
        decoded = zip(jpegs, _decode_jpegs([cells[index] for index in jpegs], channels, device), strict=True)
        upright = {
            index: _upright(image, orientations[index]) for index, image in decoded if image is not None
        }
        if len(jpegs) > 1 and not upright:
            message = (
                f"torchvision decodes none of a batch's JPEGs on {device}, so one thread of the CPU does, slowly. "
                "Install a torchvision that is built with nvJPEG, or leave out gpu_decode."
            )
            warnings.warn(message, ImgParquetWarning, stacklevel=1)
        images = _fitted(upright, self._options) if self._options.size else upright
        for index, cell in enumerate(cells):
            if not orientations[index]:
                images[index] = send(cell)
            elif index not in images:
                images[index] = send(self._decoded_on_cpu(cell, int(notes[index, _ROW])))
        return [images[index] for index in range(len(cells))]

    def _decoded_on_cpu(self, file: torch.Tensor, row: int) -> torch.Tensor:
        source, own = self._source.home_of(row)
        try:
            pixels = decode_cell(source.schema.fields[self.image.name], file.numpy().data)
        except DamagedDatasetError as error:
            raise source.damaged_row(own, error) from error
        return torch.from_numpy(channels_last(self.image, pixels))

    def _as_stored(self, images: torch.Tensor) -> torch.Tensor:
        if len(self.image.shape) == 2:
            return images.squeeze(-1).contiguous()
        return (images.movedim(-1, -3) if channels_come_first(self.image) else images).contiguous()


def _check_gpu_decode(plan: Plan) -> None:
    if plan.transform:
        raise OptionError(
            "gpu_decode cannot be combined with a transform, which needs the pixels on the CPU. "
            "Use crop and normalize, and do the rest to the batch on the GPU."
        )
    if not plan.batch_size:
        raise OptionError("gpu_decode decodes a batch at once. Pass a batch_size.")
    try:
        _ = import_module("torchvision.io").decode_jpeg
    # One that was built for another torch raises RuntimeError.
    except (ImportError, AttributeError, RuntimeError) as error:
        raise MissingExtraError(
            f"gpu_decode needs decode_jpeg from a torchvision that matches your torch ({error}). "
            "Run: pip install torchvision"
        ) from error


def _groups(sizes: np.ndarray) -> Iterator[list[int]]:
    """Yield the images that are not null, in groups of similar sizes whose stack fits a budget."""
    group: list[int] = []
    tallest = widest = 0.0
    for index in np.argsort(sizes.max(axis=1))[: np.count_nonzero(~np.isnan(sizes[:, 0]))].tolist():
        height, width = sizes[index].tolist()
        if group and (len(group) + 1) * max(tallest, height) * max(widest, width) > _PIXELS_AT_ONCE:
            yield group
            group, tallest, widest = [], 0.0, 0.0
        group.append(index)
        tallest, widest = max(tallest, height), max(widest, width)
    if group:
        yield group


def _decode_jpegs(files: list[torch.Tensor], channels: int | None, device: torch.device) -> list[Any]:
    """Return None for a file that the decoder refuses."""
    io = import_module("torchvision.io")
    mode = io.ImageReadMode.GRAY if channels == 1 else io.ImageReadMode.RGB
    if device.type == "cuda":
        # nvJPEG writes at once, on a stream of its own, into freed memory that queued kernels may have yet to read.
        torch.cuda.current_stream(device).synchronize()
    try:
        return [image.permute(1, 2, 0) for image in io.decode_jpeg(files, mode, device)] if files else []
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        if len(files) == 1:
            return [None]
    half = len(files) // 2
    return _decode_jpegs(files[:half], channels, device) + _decode_jpegs(files[half:], channels, device)


def _upright(image: torch.Tensor, orientation: int) -> torch.Tensor:
    if orientation >= 5:
        image = image.transpose(0, 1)
    axes = [axis for axis, turned in enumerate([FLIPS_ROWS, FLIPS_COLUMNS]) if orientation in turned]
    return image.flip(axes) if axes else image


def _fitted(images: dict[int, torch.Tensor], options: DecodeOptions) -> dict[int, torch.Tensor]:
    """Resize as the codec does. Images that come out alike are resized together."""
    alike = defaultdict(list)
    for index, image in images.items():
        height, width = image.shape[:2]
        window, *result = place((height, width), options)
        alike[tuple(result)].append((index, ((height - window[0]) / 2, (width - window[1]) / 2, *window, 0)))
    fitted: dict[int, torch.Tensor] = {}
    for (size, (top, left), canvas), members in alike.items():
        indices, boxes = zip(*members, strict=True)
        resized = _crop_each([images[index] for index in indices], np.array(boxes), size)
        margins = (0, 0, left, canvas[1] - size[1] - left, top, canvas[0] - size[0] - top)
        fitted |= dict(zip(indices, torch.nn.functional.pad(resized, margins), strict=True))
    return fitted


def _crop_stack(
    images: torch.Tensor, boxes: np.ndarray, size: tuple[int, int], sizes: np.ndarray | None = None
) -> torch.Tensor:
    """Crop uint8 (height, width, channels) images by the same antialiased bilinear filter as on the CPU.

    The filter is a matrix on each side of an image, so boxes of any sizes take a few large kernels.
    `sizes` say how much of each image is real, where smaller ones were padded to make the stack.
    """
    count, height, width, channels = images.shape
    sizes = np.broadcast_to((height, width), (count, 2)) if sizes is None else sizes
    numbers = torch.tensor(np.hstack([boxes, sizes]).T, dtype=torch.float32, device=images.device)
    top, left, box_height, box_width, flip, heights, widths = numbers[:, :, None, None]
    down = _weights(top, box_height / size[0], heights, size[0], height)
    across = _weights(left + flip * box_width, (1 - 2 * flip) * box_width / size[1], widths, size[1], width)
    rows = torch.bmm(down, images.flatten(2).float()).view(count, size[0], width, channels)
    cropped = torch.einsum("nxw,nywc->nyxc", across, rows)
    return cropped.round_().to(torch.uint8, memory_format=torch.contiguous_format).contiguous()


def _crop_each(images: Sequence[torch.Tensor], boxes: np.ndarray, size: tuple[int, int]) -> torch.Tensor:
    """Stack just what the filter reaches of each image, and crop that."""
    sizes = np.array([image.shape[:2] for image in images])
    margins = boxes[:, 2:4] / size + 1
    starts = np.clip(boxes[:, :2] - margins, 0, sizes - 1).astype(int)
    lengths = np.clip(np.ceil(boxes[:, :2] + boxes[:, 2:4] + margins), starts + 1, sizes).astype(int) - starts
    stack = images[0].new_zeros((len(images), *lengths.max(axis=0), images[0].shape[2]))
    for target, image, (top, left), (height, width) in zip(
        stack, images, starts.tolist(), lengths.tolist(), strict=True
    ):
        target[:height, :width] = image[top : top + height, left : left + width]
    return _crop_stack(stack, np.hstack([boxes[:, :2] - starts, boxes[:, 2:]]), size, lengths)


def _weights(
    start: torch.Tensor, step: torch.Tensor, real: torch.Tensor, outputs: int, inputs: int
) -> torch.Tensor:
    """Return (images, outputs, inputs): each input pixel's share in each output pixel, along one axis."""
    centres = start + step * torch.arange(0.5, outputs, dtype=start.dtype, device=start.device)[:, None]
    sources = torch.arange(0.5, inputs, dtype=start.dtype, device=start.device)
    weights = (step.abs().clamp(min=1) - (sources - centres).abs_()).clamp_(min=0).mul_(sources < real)
    # An output pixel that no input reaches is padding.
    return weights.div_(weights.sum(-1, keepdim=True).clamp_(min=1e-6))
