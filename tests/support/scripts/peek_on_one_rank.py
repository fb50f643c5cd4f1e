"""One of two ranks whose loaders may lose step: `python peek_on_one_rank.py FOLDER`.

For each case it writes the ids that it saw in two epochs, or the error.
"""

import json
import sys
from datetime import timedelta
from itertools import islice
from pathlib import Path

import torch

import imgparquet as ip

folder = Path(sys.argv[1])
torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=60))
is_first = torch.distributed.get_rank() == 0


def train(*looks, by_all=False, sets_epoch=False, before=None, after=None, steps=None, in_step=True):
    loader = ip.torch.loader(ip.open_dataset(folder / "ds"), batch_size=5, shuffle=True)
    if before is not None:
        loader.set_epoch(before)
    if is_first or by_all:
        for batches in looks:
            list(islice(loader, batches))
        if after is not None:
            loader.set_epoch(after)
    epochs = []
    try:
        for epoch in range(2):
            if sets_epoch:
                loader.set_epoch(epoch)
            epochs.append([])
            for batch in islice(loader, steps):
                epochs[-1] += batch["id"].tolist()
                if in_step:
                    torch.distributed.all_reduce(torch.ones(1))
    except ip.ImgParquetError as error:
        return str(error)
    finally:
        torch.distributed.barrier()
    return epochs


results = {
    "peek": train(1),
    "two peeks": train(1, 1),
    "long peek": train(5),
    "peek after set_epoch": train(1, before=3),
    "whole pass": train(None),
    "peek, out of step": train(1, in_step=False),
    "set_epoch": train(1, 3, sets_epoch=True),
    "mended alone": train(1, after=0),
    "all peek": train(1, 3, by_all=True),
    "short epochs": train(steps=4),
    "own pace": train(in_step=False),
}
(folder / f"rank-{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
torch.distributed.destroy_process_group()
