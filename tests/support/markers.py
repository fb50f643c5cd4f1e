"""A pytest plugin that marks each test by what it needs, and holds CI to its rule on skips."""

import os

import pytest

from support import ROOT

NO_SHARED_FOLDER = "needs the outside test files in ../shared/data"
NO_MOUNTS = "needs a machine that lets this user mount with FUSE and loop devices"

_SERVED = ("s3", "hdfs", "azure", "gcs", "rclone", "exfat")
_FIXTURES_BY_MARKER = {
    "service": {
        "minio",
        *_SERVED[1:],
        "petastorm_python",
        "datasets_python",
        "img2dataset_python",
        "vision_python",
        "chromium",
    },
    "framework": {"torch", "tf", "device", "vision_python"},
    "shared": {"shared_data"},
}


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared/data"
    if not folder.is_dir():
        pytest.skip(NO_SHARED_FOLDER)
    return folder


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        fixtures = set(item.fixturenames)
        # These parameters name a fixture that is asked for only once the test has started.
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if any(parameters.get(name) in _SERVED for name in ("place", "any_place", "backend")):
            item.add_marker("service")
        for marker, needs in _FIXTURES_BY_MARKER.items():
            if fixtures & needs:
                item.add_marker(marker)


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session):
    """With IMGPARQUET_NO_SKIPS=1 a skip fails the run, since a missing tool hides its tests.

    Only a GPU, the right to mount and the files that cannot be redistributed may be missing.
    """
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    # The reporter also hears of the skips in collection, and of those on xdist's workers.
    reports = reporter.stats.get("skipped", []) if reporter else []
    skipped = [
        report
        for report in reports
        if "gpu" not in getattr(report, "keywords", ())
        and not report.longrepr[-1].endswith((NO_SHARED_FOLDER, NO_MOUNTS))
    ]
    if skipped and os.environ.get("IMGPARQUET_NO_SKIPS") == "1":
        reporter.write_line("")
        for report in skipped:
            reporter.write_line(f"IMGPARQUET_NO_SKIPS=1 forbids: {report.nodeid}: {report.longrepr[-1]}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
