"""One rank of a training job: `python train_with_gloo.py FOLDER RANK WORLD_SIZE STEPS`.

It resumes from the folder's checkpoint, if there is one, and stops after so many steps or two epochs.
"""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch

import imgparquet as ip

folder, (rank, world_size, steps) = Path(sys.argv[1]), map(int, sys.argv[2:])
# Made before the process group, which it must still notice.
loader = ip.torch.loader(
    ip.open_dataset(folder / "ds"),
    batch_size=5,
    shuffle=True,
    seed=3,
    num_workers=2,
    multiprocessing_context="fork",
)
torch.distributed.init_process_group(
    "gloo", f"file://{folder}/group-{world_size}", timedelta(seconds=90), world_size, rank
)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
if (folder / "checkpoint").exists():
    checkpoint = torch.load(folder / "checkpoint")
    model.load_state_dict(checkpoint["model"])
    loader.load_state_dict(checkpoint["loader"])


def batches():
    for epoch in range(loader.state_dict()["epoch"], 2):
        loader.set_epoch(epoch)
        yield from ((epoch, batch) for batch in loader)


seen = [[], []]
for step, (epoch, batch) in enumerate(batches(), 1):
    x = batch["id"].float()[:, None] / 60
    model.zero_grad()
    torch.nn.functional.mse_loss(model(x), 2 * x).backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.3 * parameter.grad
    seen[epoch] += batch["id"].tolist()
    if step == steps:
        if rank == world_size - 1:
            torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, folder / "checkpoint")
        break

print(json.dumps({"seen": seen, "weight": model.module.weight.item()}))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
