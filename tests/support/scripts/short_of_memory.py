"""Decode each file of a folder under tighter and tighter limits on memory, and print what came of it."""

import gc
import json
import resource
import sys
from pathlib import Path

import numpy as np

import imgparquet as ip


def outcome(work, spare_mb):
    gc.collect()
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + spare_mb * 2**20, hard))
    try:
        return work()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def outcomes(data):
    expected = ip.decode_image(data, color="native")[::64, ::64].copy()

    def decode():
        return (
            "right"
            if np.array_equal(ip.decode_image(data, color="native")[::64, ::64], expected)
            else "wrong"
        )

    return [outcome(decode, spare_mb) for spare_mb in map(int, sys.argv[2:])]


if __name__ == "__main__":
    print(json.dumps({path.name: outcomes(path.read_bytes()) for path in Path(sys.argv[1]).iterdir()}))
