"""Deletes the files that no retained version needs, and those that killed writers left."""

from skipstone.catalog import expiry
from skipstone.maintain.published import expose
from skipstone.store.local import data_folder
from skipstone.table.lake import Lake
from skipstone.write.drafts import GRACE_SECONDS


def vacuum(
    lake: Lake, table_id: str | None, retention: float | None, dry_run: bool
) -> dict[str, int]:
    """The paths and sizes of the files. The catalog gives them up before any is deleted."""
    store = lake.store
    garbage, kept = expiry.expire(lake.catalog.database, table_id, retention, dry_run)
    folders = sorted(map(data_folder, garbage))
    if table_id is None:
        known = {*folders, *map(data_folder, kept)}
        unknown = (folder for folder in store.own_folders() if folder not in known)
        folders += (folder for folder in unknown if store.idle_seconds(folder) > GRACE_SECONDS)
    sizes = {path: size for folder in folders for path, size in store.sizes(folder).items()}
    if not dry_run:
        expose(lake)
        for folder in folders:
            store.delete(folder)
        expiry.forget(lake.catalog.database, garbage)
    return sizes
