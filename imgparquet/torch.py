"""A PyTorch DataLoader that shuffles, crops, shards among ranks, feeds a device and resumes exactly."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from imgparquet._check import whole_number
from imgparquet._read.dataset import Dataset, checked_dataset, view_of
from imgparquet.errors import MissingExtraError, OptionError

try:
    import torch  # noqa: F401

    from imgparquet._torch import trainers
    from imgparquet._torch.course import Course
    from imgparquet._torch.delivery import Delivery
    from imgparquet._torch.iterator import WORKER_OPTIONS, PassIterator, Workers, batch_calls
    from imgparquet._torch.tickets import Steps, misused, uncollated
except ModuleNotFoundError as error:
    raise MissingExtraError(
        f"imgparquet.torch needs PyTorch ({error}). Run: pip install 'imgparquet[torch]'"
    ) from error

__all__ = ["loader"]

_INSTEAD_OF = {
    "sampler": "Use shuffle, balance, rank and world_size, or read ds.subset(indices).",
    "batch_sampler": "Use batch_size, or give the Dataset itself to a plain DataLoader.",
    "collate_fn": "Batches come stacked; use transform to change rows.",
    "in_order": "Batches always come in order, which a resume depends on.",
}


def loader(
    ds: Dataset,
    *,
    num_workers: int = 0,
    normalize: Any = None,
    dtype: Any = None,
    device: Any = None,
    gpu_decode: bool = False,
    **reader_options: Any,
) -> "_Loader":
    """Return a DataLoader of dicts of tensors, with `set_epoch`, `state_dict` and `load_state_dict`.

    It takes the options of `Dataset.reader`, and DataLoader's own such as `persistent_workers`. Each pass over
    it is the next epoch. `rank` and `world_size` come from `torch.distributed` unless given. The order does not
    depend on `num_workers`.

    Args:
        normalize: "imagenet", or (mean, std) on a scale of 0 to 1. Images become (N, C, H, W) floats.
        dtype: Their type, float32 by default. Without `normalize`, they run from 0 to 1.
        device: Where the tensors arrive, such as "cuda".
        gpu_decode: Decode JPEG cells on the device, with torchvision.
    """
    ds = checked_dataset(ds, "loader")
    for name in _INSTEAD_OF.keys() & reader_options:
        raise OptionError(f"loader takes no {name}. {_INSTEAD_OF[name]}")
    own = {name: reader_options.pop(name) for name in WORKER_OPTIONS if name in reader_options}
    own["num_workers"] = whole_number("num_workers", num_workers, 0)
    reads_hdfs = any(source.folder.protocol in ("hdfs", "viewfs") for source in view_of(ds).sources)
    if num_workers and own.get("multiprocessing_context") is None and reads_hdfs:
        own["multiprocessing_context"] = "spawn"  # its driver does not survive a fork
    course = Course(ds, reader_options)
    plan = course.next_pass().plan
    delivery = Delivery(plan, normalize=normalize, dtype=dtype, device=device, gpu_decode=gpu_decode)
    if delivery.device is not None:
        own["pin_memory"] = False  # it would copy each batch once more
    steps = Steps(delivery.plan, shares_cores=reader_options.get("threads") is None)
    sampler = trainers.Sampler(course, delivery, partial(batch_calls, steps, own | {"pin_memory": False}))
    try:
        return _Loader(steps, batch_size=None, sampler=sampler, collate_fn=uncollated, **own)
    except (ValueError, TypeError) as error:
        raise OptionError(f"DataLoader refuses these options: {error}") from None


class _Loader(trainers.AcceleratedLoader):
    """It has DataLoader's constructor, since Lightning calls that to make a copy."""

    dataset: Steps
    _workers: Workers | None = None

    def __init__(self, dataset: Steps, **options: Any) -> None:
        if not isinstance(options.get("sampler"), trainers.Sampler):
            raise OptionError(
                "A loader orders its own rows, so its sampler cannot be replaced. In place of Lightning's "
                "overfit_batches, load ds.subset(range(rows)) without shuffling."
            )
        super().__init__(dataset, **options)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. What a loaded state has consumed is still skipped."""
        self.sampler.course.set_epoch(whole_number("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """Return JSON that counts the batches delivered so far. Any rank's state serves all."""
        # Lightning fetches a batch ahead from a loader that has no length.
        is_ahead = self.dataset.plan.schedule.steps is None and trainers.called_by(*trainers.LIGHTNING)
        return self.sampler.course.state(unused=is_ahead)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a state, at any world size or number of workers. An open iterator does too."""
        if state is None:
            raise OptionError("load_state_dict takes what state_dict() returned, not None.")
        self.sampler.course.load(state)
        if trainers.called_by(*trainers.LIGHTNING):
            trainers.warn_if_lightning_stops_early(self.sampler.course)

    def __len__(self) -> int:
        """The batches in the pass that is under way, or else in the next."""
        # Trainers ask once, and take the answer for every epoch's. So do the loops written for Accelerate.
        if self.sampler.is_accelerated or trainers.called_by(*trainers.LIGHTNING, "transformers"):
            return len(self.sampler)
        latest = self.sampler.course.latest
        return trainers.length_of(
            (latest if latest and latest.is_open else self.sampler.course.next_pass()).plan
        )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        options = {name: getattr(self, name) for name in ("num_workers", *WORKER_OPTIONS)}
        workers = self._workers or Workers(
            self.sampler.delivery, options, shares_cores=self.dataset.shares_cores
        )
        self._workers = workers if self.persistent_workers else None
        return PassIterator(self.sampler, workers)

    def __getitems__(self, indices: Any) -> Any:
        raise misused()  # another DataLoader takes this one for its dataset

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_workers": None}
