"""A file beside a SQLite catalog that only takes up space, so that a full disk can be freed.

Deleting anything takes a commit, and a commit takes room. Opening the catalog and commits that add
no rows may use half of the reserve, and VACUUM all of it.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

RESERVE_BYTES = 2 << 20
_STEP_BYTES = 128 << 10


def refill(database: Path) -> None:
    """Bring the reserve up to its size, if the disk has room to spare."""
    path = Path(f"{database}-reserve")
    with suppress(OSError):
        lacking = RESERVE_BYTES - (path.stat().st_size if path.exists() else 0)
        if lacking > 0 and shutil.disk_usage(path.parent).free > lacking + _STEP_BYTES:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o660), "ab") as file:
                file.write(os.urandom(4096) * (lacking // 4096))  # zeros may take no space


def release(database: Path, is_for_vacuum: bool) -> bool:
    """Give some of the reserve back to the disk. Return False if none is left for this purpose."""
    with suppress(OSError):
        size = os.path.getsize(path := f"{database}-reserve")
        kept = 0 if is_for_vacuum else max(size - _STEP_BYTES, RESERVE_BYTES // 2)
        if kept < size:
            os.truncate(path, kept)
            return True
    return False
