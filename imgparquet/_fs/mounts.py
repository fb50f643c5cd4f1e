"""What lies behind a local path: a disk, or a server or program that can fail at any moment."""

import os
import sys
from contextlib import suppress

_NETWORK_TYPES = frozenset(
    {
        *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "afs", "webdav", "9p", "virtiofs", "vboxsf"),
        *("ceph", "lustre", "gpfs", "beegfs", "wekafs", "panfs", "pvfs2"),
    }
)
_FUSE_OVER_A_DISK = ("fuseblk", "fuse.fuse-overlayfs")  # exFAT and NTFS drives, and rootless containers


def mount_type(path: str) -> str:
    """Return the type of the filesystem that holds a path, such as "ext4" or "fuse.rclone"; "" if unknown."""
    with suppress(OSError):
        return _type_on_linux(path) if sys.platform == "linux" else _type_elsewhere(os.path.realpath(path))
    return ""


def is_safe_to_map(path: str) -> bool:
    """A failure to read a mapped file kills the process, and on these mounts failures are to be expected."""
    kind = mount_type(path)
    return kind not in _NETWORK_TYPES and ("fuse" not in kind or kind == "fuse.fuse-overlayfs")


def may_be_a_bucket(path: str) -> bool:
    """Such a mount renames by copying, and shows other machines' files late."""
    kind = mount_type(path)
    return "fuse" in kind and kind not in _FUSE_OVER_A_DISK


def _type_on_linux(path: str) -> str:
    # Importing psutil would add a tenth to the time before a reader's first batch.
    device = os.stat(path).st_dev
    wanted = b"%d:%d" % (os.major(device), os.minor(device))
    with open("/proc/self/mountinfo", "rb") as mounts:
        for line in mounts:
            if line.split(None, 3)[2] == wanted:
                return line.partition(b" - ")[2].split()[0].decode()
    return ""


def _type_elsewhere(path: str) -> str:
    if path.startswith("\\\\"):  # Windows resolves a network drive to its share
        return "smbfs"
    if sys.platform == "win32":
        return ""
    import psutil

    above = [mount for mount in psutil.disk_partitions(all=True) if _holds(mount.mountpoint, path)]
    return max(above, key=lambda mount: len(mount.mountpoint)).fstype if above else ""


def _holds(folder: str, path: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")
