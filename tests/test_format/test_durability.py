"""What a power cut would keep: files and names are synced before anything depends on them."""

import json
import os
from pathlib import Path

import pytest
from support.faults import Killed, facts, intercepted, is_commit, kill, write
from support.services import Place

import imgparquet as ip

pytestmark = pytest.mark.filterwarnings("ignore:Rejected", "ignore:Nothing was written")


class Disk:
    """Follows the real calls, and knows what is durable as POSIX promises it.

    Bytes last once their file is synced, and a name once its folder is synced while it is there.
    """

    def __init__(self, root):
        self.root = root
        self.contents = {}  # by inode, as of the last sync
        self.names = {}  # by a folder's inode: the inode of each name, as of the last sync
        self.checked = []

    def sync(self, descriptor):
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        if path.is_dir():
            self.names[path.stat().st_ino] = {child.name: child.stat().st_ino for child in path.iterdir()}
        else:
            self.contents[path.stat().st_ino] = path.read_bytes()

    def has_bytes(self, path):
        return self.contents.get(path.stat().st_ino) == path.read_bytes()

    def keeps(self, path):
        chain = [path, *(folder for folder in path.parents if self.root in folder.parents)]
        named = all(self.names.get(p.parent.stat().st_ino, {}).get(p.name) == p.stat().st_ino for p in chain)
        return named and self.has_bytes(path)

    def __call__(self, operation, paths, call):
        source, _, target = paths.partition(" ")
        name = Path(target or source).name
        if operation in ("link", "replace") and name.startswith("receipt-"):
            for staged in Path(target).parent.glob("*.staged"):
                self.expect("staged bytes before a receipt", self.has_bytes(staged))
        if operation in ("link", "replace") and name.startswith("snapshot-"):
            self.expect("a snapshot's bytes before its name", self.has_bytes(Path(source)))
            for path in needed_by(Path(source), Path(target).parents[1]):
                self.expect("files before their snapshot", self.keeps(path))
        if operation == "unlink" and name.startswith(("part-", "rejected-", "plan.json")):
            self.expect("the snapshot before a deletion", self.keeps(self.newest_snapshot()))
        return call()

    def expect(self, order, holds):
        assert holds, f"not durable: {order}"
        self.checked.append(order)

    def newest_snapshot(self):
        return max(self.root.rglob("snapshot-*.json"))


def needed_by(snapshot, dataset):
    stored = json.loads(snapshot.read_text())
    rejections = [
        f"_imgparquet/rejected-{build['id']}.jsonl" for build in stored["builds"] if build["rejected"]
    ]
    return [dataset / name for name in [*(file["path"] for file in stored["files"]), *rejections]]


@pytest.fixture
def disk(tmp_path, monkeypatch):
    disk = Disk(tmp_path / "disk")
    disk.root.mkdir()
    monkeypatch.setattr(os, "fsync", disk.sync)
    return disk


@pytest.fixture
def dataset(disk):
    return Place(str(disk.root / "new/folders/train"))


@pytest.mark.parametrize("hard_links", [True, False])
def test_each_commit_is_durable_in_order_and_before_it_is_reported(
    disk, dataset, photos, hard_links, monkeypatch
):
    def refuse(source, target):
        raise PermissionError(1, "Operation not permitted")

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    (photos / "cat/broken.jpg").write_bytes(b"not an image")
    source = ip.from_images(photos, labels="folder", size=4).map(lambda row: {**row, "site": "a"})
    for mode in ("create", "append", "overwrite"):
        with intercepted(disk):
            write(source, dataset, mode=mode, partition_by=["site", "label"], max_rejected=1)
        newest = disk.newest_snapshot()
        assert all(map(disk.keeps, [newest, *needed_by(newest, Path(dataset.url))])), mode
    assert len(set(disk.checked)) == 4


@pytest.mark.parametrize("finish", ["resume", "vacuum"])
@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_a_snapshot_that_a_dead_writer_never_synced_is_synced_before_anything_goes(
    disk, dataset, mode, finish
):
    def die_after_the_link(operation, paths, call):
        result = call()
        if is_commit(operation, paths):
            raise Killed
        return result

    write([0, 1], dataset)
    with intercepted(die_after_the_link), pytest.raises(Killed):
        write([2, 3], dataset, mode=mode)
    assert not disk.keeps(disk.newest_snapshot())
    with intercepted(disk):
        if finish == "resume":
            write([2, 3], dataset, mode=mode, resume=True)
        else:
            facts("vacuum", dataset)
    assert "the snapshot before a deletion" in disk.checked


def test_a_resume_syncs_the_files_that_a_dead_writer_had_moved(disk, dataset):
    kill(
        lambda: write(range(4), dataset, partition_by="odd"),
        lambda o, paths: o == "replace" and "part-" in paths,
        1,
    )
    with intercepted(disk):
        write(range(4), dataset, partition_by="odd", resume=True)
    assert disk.checked.count("files before their snapshot") == 2


def test_a_vacuum_abandons_a_build_durably_before_it_deletes_its_files(disk, dataset):
    write([0, 1], dataset)
    kill(lambda: write([2, 3], dataset, mode="append"), is_commit)
    with intercepted(disk):
        facts("vacuum", dataset, "--older-than", 0)
    assert disk.newest_snapshot().name == "snapshot-000002.json"
    assert disk.checked.count("the snapshot before a deletion") == 3
