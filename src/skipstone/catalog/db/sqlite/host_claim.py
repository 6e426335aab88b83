"""Lets only one host at a time open a SQLite catalog that is on a network file system.

SQLite's connections share the index of the write-ahead log as mapped memory. Two hosts cannot share
that, so each would overwrite the other's commits. Locks cannot prevent it, since many network file
systems keep them to one host. So while a catalog is open, a file beside it, the *claim*, names its
host. The claim is written even on a local disk, since other hosts may have mounted that disk.
"""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from skipstone.common.record_format import RecordFormat
from skipstone.common.system import boot_id, is_on_a_network, machine_id
from skipstone.errors import OperationalError

_SAME_TIME_SECONDS = 1.5  # some file systems give only whole seconds


class _Claim(NamedTuple):
    """The contents of the file -host. Processes share memory if they agree on `boot` and `device`.

    Attributes:
        inode: The inode of the catalog's file.
        time: When the claim was made, by the file system's clock.
    """

    name: str = "unknown"
    machine: str = ""
    boot: str = "unknown"
    device: int = 0
    is_on_a_network: bool = False
    inode: int = 0
    time: float | None = None


_FORMAT = RecordFormat(
    _Claim, "name", "machine", "boot", "device", "is_on_a_network", "inode", "time"
)


def claim(database: Path, is_in_use: bool) -> None:
    """Claim the catalog for this host, or raise if another host may have it open.

    Args:
        is_in_use: Whether the file locks show another connection.
    """
    file, status = Path(f"{database}-host"), database.stat()
    own = _Claim(
        os.uname().nodename, machine_id(), boot_id(), status.st_dev, is_on_a_network(database),
        status.st_ino,
    )  # fmt: skip
    with suppress(FileExistsError):
        _write(file, own, status.st_mode)
    held = _read(file) or own
    if not _is_a_copy(file, held, own):
        if (held.boot, held.device) == (own.boot, own.device):
            return
        has_restarted = (held.name, held.machine) == (own.name, own.machine) and not is_in_use
        is_free = has_restarted and held.boot != own.boot
        if not is_free and (held.is_on_a_network or own.is_on_a_network):
            raise OperationalError(
                f'The catalog "{database}" is open on the host "{held.name}", or through another '
                "mount. SQLite cannot be shared over a network file system, so a lake for several "
                "hosts needs a catalog in PostgreSQL. If no program has it open, as after a crash, "
                f'delete "{file}".'
            )
    release(database)
    with suppress(FileExistsError):  # in a sticky folder, another user's cannot be replaced
        _write(file, own, status.st_mode)


def release(database: Path) -> None:
    """Free the catalog for other hosts, once no connection has it open."""
    with suppress(OSError):
        os.unlink(f"{database}-host")


def _is_a_copy(file: Path, held: _Claim, own: _Claim) -> bool:
    """Whether the claim came with a copy of the folder, and so is about another catalog.

    A different inode does not prove that, since hosts may number inodes differently. So the claim's
    file must also have another change time than the one that it records.
    """
    if held.time is None or held.inode == own.inode:
        return False
    return abs(file.stat().st_ctime - held.time) > _SAME_TIME_SECONDS


def _read(file: Path) -> _Claim | None:
    """Return the claim in the file; None if there is no file, and a blank claim if unreadable."""
    try:
        return _FORMAT.read(dict(json.loads(file.read_bytes())))
    except FileNotFoundError:
        return None
    except (PermissionError, ValueError, TypeError):  # its writer is not done, or has crashed
        return _Claim()


def _write(file: Path, own: _Claim, mode: int) -> None:
    """Create the claim's file, or raise FileExistsError.

    Do nothing if this user may not write the folder, and so cannot change the catalog's log either.
    """
    if not os.access(file.parent, os.W_OK):
        return
    with file.open("x") as opened:
        with suppress(OSError):  # whatever the umask, the catalog's users must be able to read it
            os.fchmod(opened.fileno(), mode & 0o666)
        dated = own._replace(time=os.fstat(opened.fileno()).st_ctime)
        opened.write(json.dumps(_FORMAT.write(dated)))
        if own.is_on_a_network:
            opened.flush()
            os.fsync(opened)
