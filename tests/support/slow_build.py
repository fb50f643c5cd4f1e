"""A build to interrupt: python slow_build.py FOLDER [SCHEDULER].

Each task leaves `started-<row>-<pid>` in the folder. Row 9 then waits for as long as `hold` is there.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import imgparquet as ip

ROWS = list(range(10))


def source(folder):
    def note_and_hold(row):
        Path(folder, f"started-{row['id']}-{os.getpid()}").touch()
        while row["id"] == 9 and Path(folder, "hold").exists():
            time.sleep(0.02)
        return row

    return ip.from_indexable(ROWS, lambda number: {"id": np.int64(number)}).map(note_and_hold)


def build(folder, **options):
    return ip.write_dataset(source(str(folder)), Path(folder, "ds"), num_files=10, workers=2, **options)


def started(folder):
    """Return the (row, pid) of each task's start."""
    return sorted(tuple(map(int, path.name.split("-")[1:])) for path in folder.glob("started-*"))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def held_at_nine_tenths(folder, *arguments):
    """Run the build in another process, until nine tasks are done. Give it, and the pid of the tenth."""
    (folder / "hold").touch()
    (folder / "temporary").mkdir()
    with (folder / "stderr").open("w") as stderr:
        process = subprocess.Popen(
            [sys.executable, __file__, folder, *arguments],
            stderr=stderr,
            env=os.environ | {"TMPDIR": str(folder / "temporary")},
            start_new_session=True,
        )

    def is_held():
        assert process.poll() is None, (folder / "stderr").read_text()
        return len(list(folder.glob("ds/_imgparquet/*/receipt-*"))) == 9 and len(started(folder)) == 10

    try:
        wait_until(is_held)
        yield process, started(folder)[-1][1]
    finally:
        (folder / "hold").unlink(missing_ok=True)
        process.kill()
        process.wait()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with Ctrl-C ignored
    build(sys.argv[1], scheduler=sys.argv[2] if sys.argv[2:] else None)
