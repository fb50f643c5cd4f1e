"""Photos in class folders, built on a cluster, then trained on with augmentation, checkpoints and a resume.

It uses S3 and a cluster only when --photos, --output or --scheduler names them.
"""

import argparse
import json

import _data
import fsspec
import numpy as np
import torch
from torch import nn

import imgparquet as ip
from imgparquet.torch import loader

STORED_SIZE, CROP_SIZE = 36, 32
NORMALIZE = 0.5, 1.0  # mean and standard deviation
EPOCHS = 5
CHECKPOINT_EVERY = 500


def dim(row: dict, rng: np.random.Generator) -> dict:
    """`rng` depends on the seed, epoch and row alone, so a resume draws the same."""
    return {**row, "image": (row["image"] * rng.uniform(0.7, 1)).astype(np.uint8)}


def make_model(classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * (CROP_SIZE // 4) ** 2, classes)),
    )


def train(ds: ip.Dataset, url: str, storage_options: dict, stop_at: int | None = None) -> nn.Module:
    """Train from the newest checkpoint under `url`, if there is one, to the end or to step `stop_at`."""
    torch.manual_seed(0)
    model = make_model(len(ds.classes))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002)
    augmentation = {"crop": ip.RandomCrop(CROP_SIZE), "transform": dim}
    # One pass over this loader covers all the epochs, so its state is all that says where training stands.
    batches = loader(ds, batch_size=64, shuffle=True, epochs=EPOCHS, normalize=NORMALIZE, **augmentation)
    parts = {"model": model, "optimizer": optimizer, "batches": batches}
    fs, folder = fsspec.url_to_fs(url, **storage_options)
    fs.makedirs(folder, exist_ok=True)

    done = 0
    if saved := fs.glob(f"{folder}/step-*.pt"):
        with fs.open(max(saved), "rb") as file:
            checkpoint = torch.load(file)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        done = checkpoint["step"]
        if stop_at is not None and done >= stop_at:
            return model
        print(f"Resuming after step {done}, with {len(batches)} to go")

    last, losses = done + len(batches), []
    for step, batch in enumerate(batches, done + 1):
        loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % CHECKPOINT_EVERY == 0 or step in (stop_at, last):
            # Renamed when whole, so that a crash leaves no half-written checkpoint.
            with fs.open(f"{folder}/partial", "wb") as file:
                torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, file)
            fs.mv(f"{folder}/partial", f"{folder}/step-{step:08}.pt")
            print(f"Step {step}: mean loss {np.mean(losses):.3f}; saved a checkpoint")
            losses.clear()
        if step == stop_at:
            break
    return model


@torch.no_grad()
def accuracy(model: nn.Module, ds: ip.Dataset) -> float:
    centre = ip.CenterCrop(CROP_SIZE, fraction=CROP_SIZE / STORED_SIZE)
    correct = 0
    for batch in loader(ds, batch_size=512, crop=centre, normalize=NORMALIZE):
        correct += (model(batch["image"]).argmax(1) == batch["label"]).sum().item()
    return correct / max(len(ds), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--photos", metavar="URL", help="a folder of class folders (default: made from --data)")
    add("--scheduler", metavar="ADDRESS", help="a Dask cluster (default: the local cores)")
    add("--storage-options", metavar="JSON", type=json.loads, default={}, help="such as endpoint_url")
    add("--interrupt-at", metavar="STEP", type=int, default=40, help="0 for never (default: 40)")
    args = _data.parse_arguments(parser)
    options = args.storage_options
    photos = args.photos or _data.save_images(
        _data.load(args.data)["train"],
        f"{args.output}/photos",
        lambda number, label: f"{label}/{number:05}.jpg",
        options,
    )

    # With resume=True, a build that crashed carries on, and one that has committed is not repeated.
    ds = ip.write_dataset(
        ip.from_images(photos, labels="folder", size=STORED_SIZE, storage_options=options),
        f"{args.output}/classifier/dataset",
        mode="overwrite",
        resume=True,
        scheduler=args.scheduler,
        storage_options=options,
    )
    print(ds)
    parts = ds.split({"train": 0.9, "val": 0.1}, by="path")
    train_set, val_set = (parts[name].select(["image", "label"]) for name in ("train", "val"))

    # A checkpoint belongs to one snapshot: when the photos change, training starts afresh.
    checkpoints = f"{args.output}/classifier/checkpoints-{ds.snapshot}"
    if args.interrupt_at:
        train(train_set, checkpoints, options, stop_at=args.interrupt_at)
    # Like a restarted job, this call has nothing but the checkpoint.
    model = train(train_set, checkpoints, options)
    print(f"Validation accuracy: {accuracy(model, val_set):.2%} of {len(val_set):,} photos")


if __name__ == "__main__":
    main()
