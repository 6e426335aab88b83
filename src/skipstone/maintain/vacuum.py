"""VACUUM: deletes the files that no retained version needs, and those of killed writers.

It also rotates the encryption keys that are due, and updates published tables' Iceberg metadata.
"""

import time

from skipstone.catalog.versions import snapshot_expiry
from skipstone.maintain.iceberg_metadata import write_metadata_files
from skipstone.maintain.rekey import rotate_if_due
from skipstone.store.backend.base import data_folder
from skipstone.table.lake import Lake
from skipstone.write.pending_files import GRACE_SECONDS


def vacuum(
    lake: Lake, table_id: str | None, retention: float | None, dry_run: bool
) -> dict[str, int]:
    """Expire old versions, and delete their files. Return the size of each file by its path.

    The catalog gives the files up before any is deleted, so an interruption leaves only garbage. A
    folder that the catalog does not know is deleted after a grace period, since a writer may be
    about to commit it.

    Args:
        table_id: The one table to vacuum. With None, all are, and unknown folders are looked for.
        retention: The seconds of history to keep, or None for each table's own setting.
        dry_run: Whether only to list the files.
    """
    backend, database = lake.store.backend, lake.catalog.database
    garbage, kept = snapshot_expiry.expire(database, table_id, retention, dry_run)
    names, found = sorted(map(data_folder, garbage)), {} if table_id else backend.list_folders(None)
    known, oldest = {*names, *map(data_folder, kept)}, time.time() - GRACE_SECONDS
    folders = backend.list_folders([name for name in names if name not in found])
    folders |= {name: found[name] for name in names if name in found}
    folders |= {n: each for n, each in found.items() if n not in known and each.modified < oldest}
    if not dry_run:
        rotate_if_due(lake)
        write_metadata_files(lake)
        backend.delete_folders(folders)
        snapshot_expiry.forget_garbage(database, garbage)
    return {path: size for folder in folders.values() for path, size in folder.sizes.items()}
