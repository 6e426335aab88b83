"""Lets one host at a time open a SQLite catalog that is on a network file system.

SQLite's connections share the index of the write-ahead log as mapped memory, which two hosts do
not, so each would overwrite the other's commits. While a host has such a catalog open, a file
beside it names that host. Locks would not do: many network file systems keep them to one host.
"""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from skipstone.errors import OperationalError

_MOUNTS = Path("/proc/self/mountinfo")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_MACHINE_ID = Path("/etc/machine-id")
# These, and all that are on a block device.
_LOCAL = frozenset({"bcachefs", "btrfs", "overlay", "ramfs", "rootfs", "tmpfs", "zfs"})


class _Host(NamedTuple):
    """Processes share memory only if they agree on `boot` and `device`: one kernel, one mount."""

    name: str
    machine: str
    boot: str
    device: int


def claim(database: Path, is_in_use: bool) -> None:
    """Raise unless this host may open the catalog. `is_in_use` is what the locks say."""
    file = Path(f"{database}-host")
    is_shared = _is_shared(database)
    if not (is_shared or file.exists()):
        return
    own, holder = _this_host(database), _read(file)
    if holder is None:
        if Path(f"{database}-shm").exists() and _read(file) != own:
            # A host on whose own disk the catalog lies does not know that others can reach it.
            raise _refusal(database, "another host", f'"{database}-shm"')
        with suppress(FileExistsError):
            _write(file, own, "x")
        holder = _read(file) or own
    if holder[2:] == own[2:]:
        return
    has_restarted = holder[:2] == own[:2] and holder.boot != own.boot and not is_in_use
    if not has_restarted:
        raise _refusal(database, f'the host "{holder.name}"', f'"{file}" and "{database}-shm"')
    _write(file, own, "w")


def release(database: Path) -> None:
    """Free the catalog for other hosts, once no connection has it open."""
    for ending in ("-shm", "-host"):  # a read-only connection of SQLite leaves the first
        Path(f"{database}{ending}").unlink(missing_ok=True)


def _is_shared(path: Path) -> bool:
    """Whether it is on a kind of file system that another host may reach too."""
    device = path.stat().st_dev
    if os.major(device):
        return False
    mounts = (line.split() for line in _text(_MOUNTS).splitlines())
    kinds = (each[each.index("-") + 1] for each in mounts if each[2] == f"0:{os.minor(device)}")
    return not _LOCAL.issuperset(kinds)


def _this_host(database: Path) -> _Host:
    return _Host(os.uname().nodename, _text(_MACHINE_ID), _text(_BOOT_ID), database.stat().st_dev)


def _text(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()).strip()
    return ""


def _read(file: Path) -> _Host | None:
    try:
        return _Host(**json.loads(file.read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):  # its writer is not done, or has crashed
        return _Host("unknown", "", "unknown", 0)


def _write(file: Path, host: _Host, mode: str) -> None:
    """A user who may not write in the folder cannot start SQLite's log there either."""
    if os.access(file.parent, os.W_OK):
        with file.open(mode) as opened:
            json.dump(host._asdict(), opened)


def _refusal(database: Path, holder: str, leftovers: str) -> OperationalError:
    return OperationalError(
        f'The catalog "{database}" is open on {holder}, or through another mount. SQLite cannot be '
        "shared over a network file system, so a lake for several hosts needs a catalog in "
        f"PostgreSQL. If no program has it open, as after a crash, delete {leftovers}."
    )
