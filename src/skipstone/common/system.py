"""What this process may count on."""

import os
from contextlib import suppress
from pathlib import Path

_GROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_MOUNTS = Path("/proc/self/mountinfo")
# These kinds of file system, and all that are on a block device.
_LOCAL = frozenset({"bcachefs", "btrfs", "overlay", "ramfs", "rootfs", "tmpfs", "zfs"})


def memory_bytes() -> int:
    """Those of the machine, or of its container."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _GROUP_LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def machine_id() -> str:
    return _text(Path("/etc/machine-id"))


def boot_id() -> str:
    """The id of the running kernel, which is new after each restart; or nothing."""
    return _text(Path("/proc/sys/kernel/random/boot_id"))


def is_on_a_network(path: Path) -> bool:
    """Whether the file is on a kind of file system whose disk may be another host's."""
    device = path.stat().st_dev
    if os.major(device):
        return False
    mounts = (line.split() for line in _text(_MOUNTS).splitlines())
    kinds = (each[each.index("-") + 1] for each in mounts if each[2] == f"0:{os.minor(device)}")
    return not _LOCAL.issuperset(kinds)


def _text(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()).strip()
    return ""
