"""Finishing a batch: onto its device, and its images into what a model takes."""

import reprlib
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from itertools import repeat
from math import prod
from typing import Any

import numpy as np
import torch

from imgparquet._check import flag
from imgparquet._read.io.cells import Allocate
from imgparquet._read.plan import Plan
from imgparquet._read.threads import map_ahead
from imgparquet._torch.device_crop import DeviceCrop, device_crop
from imgparquet._torch.normalize import Normalizer
from imgparquet._torch.sharing import TensorBatch
from imgparquet.errors import OptionError

_BATCHES_AHEAD = 2


class Delivery:
    """Checks the options. `plan` is then what the reader is to do, and `feed` does the rest."""

    def __init__(self, plan: Plan, *, normalize: Any, dtype: Any, device: Any, gpu_decode: Any) -> None:
        self._given_plan, self._gpu_decode = plan, flag("gpu_decode", gpu_decode)
        self._normalizer = None if normalize is None and dtype is None else Normalizer(plan, normalize, dtype)
        self.move_to("cuda" if device is None and self._gpu_decode else device)

    def move_to(self, device: Any) -> None:
        # Its errors come first, since they would hold on any machine.
        crop = device_crop(self._given_plan, decodes=True) if self._gpu_decode else None
        self.device = None if device is None else _checked_device(device)
        if self._is_cuda and not self._gpu_decode:
            crop = device_crop(self._given_plan, decodes=False)
        self._crop: DeviceCrop | None = crop
        self.plan = replace(self._given_plan, take_cropped=crop.take) if crop else self._given_plan

    @property
    def _is_cuda(self) -> bool:
        return self.device is not None and self.device.type == "cuda"

    @property
    def allocate(self) -> Allocate | None:
        return _pinned if self._is_cuda else None

    def _finish(self, batch: TensorBatch, device: torch.device | None) -> TensorBatch:
        if device is not None:
            send = partial(_send, device=device)
            batch = self._crop.finish(batch, send) if self._crop else send(batch)
        return self._normalizer(batch) if self._normalizer else batch

    def feed(self, batches: Iterator[TensorBatch]) -> Generator[TensorBatch, None, None]:
        """Yield finished batches. A thread makes them ahead, so that the training loop never waits for one."""
        if self.device is None and self._normalizer is None:
            yield from batches
            return
        side = None
        if self._is_cuda:
            with torch.cuda.device(self.device):
                side, lock = _side_stream(torch.cuda.current_device())

        def finish_next(_: None) -> TensorBatch | None:
            if (batch := next(batches, None)) is None:
                return None
            if side is None:
                return self._finish(batch, self.device)
            with lock, torch.cuda.device(side.device), torch.cuda.stream(side):
                finished = self._finish(batch, side.device)
                side.synchronize()  # only now may the batch's pinned memory be reused
            return finished

        with closing(map_ahead(finish_next, repeat(None), threads=1, ahead=_BATCHES_AHEAD)) as ready:
            for batch in ready:
                if batch is None:
                    return
                if side is not None:
                    _hand_over(batch, torch.cuda.current_stream(side.device))
                yield batch


@cache
def _side_stream(index: int) -> tuple[Any, threading.Lock]:
    """Return a GPU's stream for batches, which would otherwise wait behind the model, and its lock.

    All passes share it, since torch keeps freed memory apart for each stream that there has been.
    """
    return torch.cuda.Stream(index), threading.Lock()


def _map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _map_tensors(function, item) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_tensors(function, item) for item in value]
    return function(value) if isinstance(value, torch.Tensor) else value


def _send(value: Any, device: torch.device) -> Any:
    if device.type == "cuda":
        return _map_tensors(lambda tensor: tensor.pin_memory().to(device, non_blocking=True), value)
    return _map_tensors(lambda tensor: tensor.to(device), value)


def _hand_over(batch: TensorBatch, stream: Any) -> None:
    """Keep the side stream from reusing the batch's memory while the model's stream still reads it."""
    _map_tensors(lambda tensor: tensor.record_stream(stream), batch)


def _pinned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    memory = torch.empty(prod(shape) * dtype.itemsize, dtype=torch.uint8, device="cpu", pin_memory=True)
    return np.ndarray(shape, dtype, memory.numpy())


def _checked_device(given: Any) -> torch.device:
    try:
        device = torch.device("cuda", given) if type(given) is int else torch.device(given)
    except (RuntimeError, TypeError):
        raise OptionError(
            f"device must be one of torch's, such as 'cuda', 'cuda:1' or 'cpu', not {reprlib.repr(given)}."
        ) from None
    if device.type != "cuda":
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise OptionError(f"torch cannot use device={str(device)!r} here. Pass device='cpu'.") from error
    elif (device.index or 0) >= (gpus := torch.cuda.device_count()):
        cause = (
            f"torch finds {gpus or 'none'}"
            if torch.version.cuda or gpus
            else "this torch is built without CUDA"
        )
        raise OptionError(
            f"device={str(device)!r} needs {'another' if gpus else 'a'} GPU, but {cause}. "
            "Pass device='cpu', or check the driver, the build of torch and CUDA_VISIBLE_DEVICES."
        )
    return device
