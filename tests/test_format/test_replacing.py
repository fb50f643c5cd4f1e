"""Old files go only once the new ones are whole, and only if this dataset's builds wrote them."""

import json
import shutil
from pathlib import Path

import pytest
from support.faults import (
    assert_no_litter,
    facts,
    files_in,
    ids_in,
    intercepted,
    is_commit,
    is_receipt,
    just_before,
    kill,
    run,
    write,
)
from support.services import Place

from imgparquet.errors import AlreadyExistsError, DamagedDatasetError, ImgParquetWarning, StorageError

OLD, NEW = [0, 1], [10, 11, 12, 13]
DAMAGE = {
    "truncated": lambda data: data[:100],
    "emptied": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
}


def overwrite(place, **options):
    return write(NEW, place, mode="overwrite", **options)


def damage(place, part_of_name, change):
    name = next(name for name in files_in(place) if part_of_name in name)
    path = f"{place.path}/{name}"
    data = change(place.fs.cat_file(path))
    place.fs.rm_file(path)
    place.fs.pipe_file(path, data)


def is_move(operation, paths):
    return operation in ("replace", "cp_file", "mv") and "part-" in paths


def is_deletion(operation, paths):
    return operation in ("unlink", "rm_file") and "part-" in paths


def test_a_resume_writes_a_truncated_staged_file_again(s3_place):
    place = s3_place
    write(OLD, place, num_files=1)
    kill(lambda: overwrite(place), is_receipt, 1)
    for name in files_in(place):
        if name.endswith(".staged"):
            damage(place, name, DAMAGE["truncated"])
    overwrite(place, resume=True)
    assert ids_in(place) == NEW
    assert_no_litter(place)


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("file", [".staged", "receipt-"])
@pytest.mark.parametrize("partition_by", [None, "odd"])
def test_a_resume_redoes_whatever_work_was_damaged(local_place, how, file, partition_by):
    write(OLD, local_place)
    kill(lambda: overwrite(local_place, partition_by=partition_by), is_move)
    damage(local_place, file, DAMAGE[how])
    overwrite(local_place, partition_by=partition_by, resume=True)
    assert ids_in(local_place) == NEW
    assert facts("verify", local_place)["ok"]


@pytest.mark.parametrize("how", DAMAGE)
def test_a_file_damaged_under_its_final_name_is_never_committed(local_place, how):
    write(OLD, local_place)
    before = set(files_in(local_place))
    kill(lambda: overwrite(local_place), is_commit)
    damage(
        local_place, next(n for n in files_in(local_place) if "part-" in n and n not in before), DAMAGE[how]
    )
    with pytest.raises(DamagedDatasetError, match=r"not committed.*without resume"):
        overwrite(local_place, resume=True)
    assert ids_in(local_place) == OLD
    overwrite(local_place)
    facts("vacuum", local_place, "--older-than", 0)
    assert ids_in(local_place) == NEW
    assert_no_litter(local_place)


def test_a_file_that_is_cut_as_it_moves_is_never_committed(local_place):
    write(OLD, local_place)
    with (
        just_before(is_move, lambda: damage(local_place, ".staged", DAMAGE["truncated"])),
        pytest.raises(DamagedDatasetError, match="not as it wrote them"),
    ):
        overwrite(local_place)
    assert ids_in(local_place) == OLD


def test_a_copy_that_is_still_pending_is_waited_for_and_never_committed(s3_place):
    """Azure answers a copy at once, and shows an empty file until it is done."""
    pending, looks = [], []

    def copy_late(operation, paths, call):
        if operation == "cp_file":
            s3_place.fs.pipe_file(paths.split()[1], b"")
            pending.append(call)
            return None
        if pending and operation == "info":
            looks.append(paths)
            if len(looks) == finishes_at:
                pending.pop()()
        return call()

    finishes_at = 3
    with intercepted(copy_late):
        write(OLD, s3_place, num_files=1)
    assert ids_in(s3_place) == OLD
    with intercepted(copy_late), pytest.raises(StorageError, match="does not have all"):
        overwrite(s3_place, num_files=1)
    assert ids_in(s3_place) == OLD
    overwrite(s3_place, num_files=1, resume=True)
    assert ids_in(s3_place) == NEW


def test_old_files_stay_while_the_new_ones_are_not_whole(local_place):
    write(OLD, local_place)
    old = set(files_in(local_place))
    kill(lambda: overwrite(local_place), is_deletion)
    new = next(name for name in files_in(local_place) if "part-" in name and name not in old)
    damage(local_place, new, DAMAGE["truncated"])
    assert "are kept" in run("vacuum", local_place, status=1).output
    with pytest.raises(DamagedDatasetError, match="are kept"):
        overwrite(local_place, resume=True)
    assert old <= set(files_in(local_place))


@pytest.mark.parametrize("listed", ["link/{part}", "odd=0/{part}", "README.md", "backup/{part}"])
def test_an_overwrite_deletes_no_other_file_that_a_snapshot_lists(tmp_path, listed):
    root, outside = tmp_path / "ds", tmp_path / "outside"
    place = Place(str(root))
    write([0], place)
    (part,) = root.glob("*.parquet")
    for folder in (outside, root / "backup"):
        folder.mkdir()
        shutil.copy(part, folder)
    (root / "README.md").touch()
    for name in ("link", "odd=0"):
        (root / name).symlink_to(outside)
    path = root / "_imgparquet/snapshot-000001.json"
    snapshot = json.loads(path.read_text())
    snapshot["files"][0]["path"] = listed = listed.format(part=part.name)
    path.write_text(json.dumps(snapshot))

    with pytest.warns(ImgParquetWarning, match="did not delete"):
        overwrite(place)
    facts("vacuum", place, "--older-than", 0)
    assert (root / listed).exists()
    assert ids_in(place) == NEW


def test_a_partition_that_was_moved_away_and_linked_is_not_deleted_through_the_link(tmp_path):
    place = Place(str(tmp_path / "ds"))
    write(OLD, place, partition_by="odd")
    (tmp_path / "ds/odd=1").rename(tmp_path / "outside")
    (tmp_path / "ds/odd=1").symlink_to(tmp_path / "outside")
    kept = list((tmp_path / "outside").iterdir())
    with pytest.warns(ImgParquetWarning, match="odd=1"):
        write([2], place, mode="overwrite", partition_by="odd")
    facts("vacuum", place, "--older-than", 0)
    assert list((tmp_path / "outside").iterdir()) == kept
    assert len(list((tmp_path / "ds/odd=0").iterdir())) == 1


def test_a_vacuum_keeps_copies_that_lie_inside_the_dataset(place):
    write(OLD, place, num_files=1)
    originals = {name: place.fs.cat_file(f"{place.path}/{name}") for name in files_in(place)}
    copies = {f"version=1/{name}": data for name, data in originals.items()}
    copies |= {f"only=data/{name}": data for name, data in originals.items() if "part-" in name}
    for name, data in copies.items():
        place.fs.makedirs(f"{place.path}/{name}".rpartition("/")[0], exist_ok=True)
        place.fs.pipe_file(f"{place.path}/{name}", data)
    kill(lambda: overwrite(place, num_files=1), is_deletion)
    deleted = facts("vacuum", place, "--older-than", 0)["files"]
    assert [name for name in deleted if "part-" in name] == [name for name in originals if "part-" in name]
    assert set(copies) <= set(files_in(place))
    assert ids_in(Place(place.join("version=1"), place.storage_options)) == OLD


def test_a_vacuum_keeps_copies_of_an_overwritten_build_whose_snapshot_is_gone(local_place):
    root = Path(local_place.url)
    write(OLD, local_place)
    (root / "version=1").mkdir()
    copies = [Path(shutil.copy(part, root / "version=1")) for part in root.glob("*.parquet")]
    overwrite(local_place)
    write([20], local_place, mode="append")
    (root / "_imgparquet/snapshot-000001.json").unlink()
    assert facts("vacuum", local_place, "--older-than", 0)["files"] == []
    assert all(copy.exists() for copy in copies)


def test_a_vacuum_follows_no_link_that_is_named_like_a_build(local_place, tmp_path):
    write(OLD, local_place)
    (tmp_path / "plan.json").touch()
    Path(local_place.url, "_imgparquet/build-0123456789abcdef").symlink_to(tmp_path)
    facts("vacuum", local_place, "--older-than", 0)
    assert (tmp_path / "plan.json").exists()


def test_a_folder_of_housekeeping_files_counts_as_empty_and_keeps_them(place):
    names = ["lost+found/12", ".gitattributes", ".git/HEAD", "@eaDir/x", ".ipynb_checkpoints/a", "Thumbs.db"]
    for name in names:
        place.fs.makedirs(f"{place.path}/{name}".rpartition("/")[0], exist_ok=True)
        place.fs.pipe_file(f"{place.path}/{name}", b"theirs")
    write(OLD, place, num_files=1)
    overwrite(place, num_files=1)
    facts("vacuum", place, "--older-than", 0)
    assert ids_in(place) == NEW
    assert set(names) <= set(files_in(place))


@pytest.mark.parametrize("name", ["notes.txt", ".hidden.parquet"])
def test_a_file_of_the_users_is_not_housekeeping(local_place, name):
    Path(local_place.url, "lost+found").mkdir()
    Path(local_place.url, name).touch()
    with pytest.raises(AlreadyExistsError, match=rf"\('{name}'\)"):
        write(OLD, local_place)
