"""The rule that CI relies on: with IMGPARQUET_NO_SKIPS=1, a skipped test fails the run."""

import os
import subprocess
import sys

import pytest
from support import TESTS
from support.markers import NO_SHARED_FOLDER

PASSES = "def test_one(): pass"
SKIPS = "import pytest\ndef test_one(): pytest.skip('no tool')"
SKIPS_WITHOUT_SHARED = f"import pytest\ndef test_one(): pytest.skip({NO_SHARED_FOLDER!r})"
SKIPS_IN_COLLECTION = "import pytest\npytest.importorskip('no_such_package')"


@pytest.mark.parametrize(
    ("code", "no_skips", "workers", "status"),
    [
        (PASSES, "1", "0", 0),
        (SKIPS, "", "0", 0),
        (SKIPS_WITHOUT_SHARED, "1", "1", 0),
        (SKIPS, "1", "0", 1),
        (SKIPS, "1", "1", 1),
        (SKIPS_IN_COLLECTION, "1", "0", 1),
        (SKIPS_IN_COLLECTION, "1", "1", 1),
    ],
    ids=["pass", "allowed", "no-shared", "skip", "skip-xdist", "collection", "collection-xdist"],
)
def test_a_skip_fails_the_run_only_when_forbidden(tmp_path, code, no_skips, workers, status):
    (tmp_path / "test_case.py").write_text(code)
    (tmp_path / "test_other.py").write_text(PASSES)
    env = {"IMGPARQUET_NO_SKIPS": no_skips, "PYTHONPATH": str(TESTS), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "support.markers", "-p", "xdist", "-n", workers],
        cwd=tmp_path,
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    assert run.returncode == status, run.stdout + run.stderr
    assert ("forbids" in run.stdout) == bool(status)
