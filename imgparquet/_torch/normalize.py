"""Turning stored pixels into a model's input: (N, C, H, W), scaled and shifted."""

import reprlib
from typing import Any

import numpy as np
import torch

from imgparquet._read.cropping import image_field
from imgparquet._read.plan import Plan
from imgparquet._schema.roles import channels_last, image_candidates, image_shape
from imgparquet._schema.unischema import UnischemaField
from imgparquet._torch.sharing import TensorBatch
from imgparquet.errors import OptionError

_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class Normalizer:
    def __init__(self, plan: Plan, normalize: Any, dtype: Any) -> None:
        self._option = "dtype" if normalize is None else "normalize"
        self._mean, self._std = _mean_and_std((0, 1) if normalize is None else normalize)
        self._dtype, self._is_batched = _float_dtype(dtype), plan.batch_size is not None
        self._name = plan.cropping.image.name if plan.cropping else "image"
        self._constants: dict[Any, torch.Tensor] = {}
        # What a transform returns shows only in a batch.
        self._field = None
        if not plan.transform:
            self._field = plan.cropping.image if plan.cropping else image_field(plan.view, None, self._option)
            self._check_channels(self._field.name, image_shape(self._field)[2])

    def __call__(self, batch: TensorBatch) -> TensorBatch:
        field = self._field or self._field_in(batch)
        images = batch[field.name]
        if isinstance(images, list):
            images = [None if image is None else self._normalized(field, image) for image in images]
        elif images is not None:
            images = self._normalized(field, images)
        return batch | {field.name: images}

    def _normalized(self, field: UnischemaField, images: torch.Tensor) -> torch.Tensor:
        images = channels_last(field, images)
        self._check_channels(field.name, images.shape[-1])
        exact = torch.float64 if self._dtype == torch.float64 else torch.float32
        values = images.to(exact, copy=True, memory_format=torch.contiguous_format)
        scale, shift = self._scale_and_shift(images, exact)
        # Along whole rows of pixels, since a loop over three channels is not vectorised.
        rows = values.flatten(-2)
        torch.addcmul(shift, rows, scale, out=rows)
        return values.to(self._dtype).movedim(-1, -3)

    def _scale_and_shift(self, images: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        key = (images.dtype, images.device, images.shape[-1])
        if key not in self._constants:
            is_scaled = images.is_floating_point() or images.dtype == torch.bool
            white = 1 if is_scaled else torch.iinfo(images.dtype).max
            per_channel = np.array([1 / (white * self._std), -self._mean / self._std])
            self._constants[key] = torch.tensor(per_channel, dtype=dtype, device=images.device).expand(
                2, key[2]
            )
        return self._constants[key].repeat(1, images.shape[-2]).unbind()

    def _check_channels(self, name: str, channels: int | None) -> None:
        if channels is not None and len(self._mean) not in (1, channels):
            raise OptionError(
                f"normalize is for {len(self._mean)} channels, but the images in {name!r} have {channels}. "
                f"Pass (mean, std) with {channels} of each, or build the dataset with another color."
            )

    def _field_in(self, batch: TensorBatch) -> UnischemaField:
        """Find the images under their own name, or else as the only ones that the transform returned."""
        fields = {}
        for name, value in batch.items():
            if isinstance(value, list):
                shape = next((item.shape for item in value if isinstance(item, torch.Tensor)), ())
            else:
                shape = value.shape[self._is_batched :] if isinstance(value, torch.Tensor) else ()
            if len(shape) in (2, 3):
                fields[name] = UnischemaField(name, np.uint8, [side or None for side in shape])
        names = image_candidates(fields.values(), self._name)
        if len(names) != 1:
            raise OptionError(
                f"{self._option} cannot tell which of the keys {list(batch)} that transform returned holds the "
                f"images. Return them as {self._name!r}."
            )
        return fields[names[0]]


def _mean_and_std(given: Any) -> tuple[np.ndarray, np.ndarray]:
    is_imagenet = isinstance(given, str) and given.lower() == "imagenet"
    try:
        mean, std = (np.asarray(part, float).reshape(-1) for part in (_IMAGENET if is_imagenet else given))
        mean, std = np.broadcast_arrays(mean, std)
        if isinstance(given, str) != is_imagenet or not (
            len(std) and np.isfinite([mean, std]).all() and std.min() > 0
        ):
            raise ValueError
    except (TypeError, ValueError):
        raise OptionError(
            "normalize must be 'imagenet' or (mean, std), each a number or one per channel and std above 0, "
            f"not {reprlib.repr(given)}."
        ) from None
    return mean, std


def _float_dtype(given: Any) -> torch.dtype:
    dtype = torch.float32 if given is None else vars(torch).get(given) if isinstance(given, str) else given
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise OptionError(
            f"dtype must be a float type of torch's, such as torch.bfloat16, not {reprlib.repr(given)}. "
            "Leave out dtype and normalize to get the pixels as they are stored."
        )
    return dtype
