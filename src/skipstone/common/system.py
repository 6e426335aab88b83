"""Facts about the machine that this process runs on: its memory, identity and file systems."""

import os
from contextlib import suppress
from pathlib import Path

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_MOUNTS = Path("/proc/self/mountinfo")
# File systems that are local although they report no block device.
_LOCAL_FILE_SYSTEMS = frozenset({"bcachefs", "btrfs", "overlay", "ramfs", "rootfs", "tmpfs", "zfs"})


def memory_bytes() -> int:
    """Return the size of the machine's memory, or the container's limit if that is lower."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def machine_id() -> str:
    """Return the id of this installation of the operating system, or "" if it has none."""
    return _read_text(Path("/etc/machine-id"))


def boot_id() -> str:
    """Return an id that is new after each restart of the machine, or "" if there is none."""
    return _read_text(Path("/proc/sys/kernel/random/boot_id"))


def is_on_a_network(path: Path) -> bool:
    """Whether the file is on a kind of file system whose disk may be another host's."""
    device = path.stat().st_dev
    # A nonzero major number means a block device, which counts as local.
    if os.major(device):
        return False
    mounts = (line.split() for line in _read_text(_MOUNTS).splitlines())
    kinds = (each[each.index("-") + 1] for each in mounts if each[2] == f"0:{os.minor(device)}")
    return not _LOCAL_FILE_SYSTEMS.issuperset(kinds)


def _read_text(path: Path) -> str:
    """Return the file's text, or "" if it cannot be read."""
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()).strip()
    return ""
