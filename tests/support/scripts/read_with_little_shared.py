"""Read through workers that cannot share all they would: `python read_with_little_shared.py FOLDER SHORTAGE`."""

import resource
import sys
from pathlib import Path

import numpy as np

import imgparquet as ip

folder, shortage = Path(sys.argv[1]), sys.argv[2]


if shortage == "descriptors":
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))


def write(name, height):
    rows = ({"id": n, "image": np.full((height(n), 300), n, np.uint8)} for n in range(250))
    return ip.write_dataset(rows, folder / name, num_files=1, scheduler="sync")


fixed, varied = write("fixed", lambda n: 300), write("varied", lambda n: 300 + n % 5)
for ds, batch_size in ((fixed, 128), (fixed, 4), (varied, 4)):
    options = {"multiprocessing_context": "fork", "timeout": 60}
    batches = list(ip.torch.loader(ds, batch_size=batch_size, num_workers=3, **options))
    seen = [int(image[-1, -1]) for batch in batches for image in batch["image"]]
    print("whole" if seen == list(range(250)) else seen)
