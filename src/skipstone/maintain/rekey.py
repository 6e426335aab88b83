"""The upkeep of keys. REKEY replaces each file where it lies, so history and clones follow.

It may be stopped at any point: a file says which key it has, and a key is destroyed only when no
row of the catalog names it.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import inf
from typing import NamedTuple

from skipstone.catalog import rotation
from skipstone.catalog.keyring import Keyring, now
from skipstone.catalog.leases import lease
from skipstone.errors import ConflictError
from skipstone.store.disk import UNFINISHED
from skipstone.store.place import data_folder
from skipstone.store.staged import StagedStore
from skipstone.table.lake import Lake

ROTATION_DAYS = 30
_THREADS = 4


class Rekeyed(NamedTuple):
    files: int
    bytes: int
    keys_destroyed: int


def rotate_if_due(lake: Lake) -> None:
    database, oldest = lake.catalog.database, now() - ROTATION_DAYS * 86_400 * 10**6
    if (keyring := database.keyring) and keyring.has_active_before(oldest):
        database.write(lambda c: rotation.rotate(c, keyring, lambda key: key.created < oldest))


def rekey(lake: Lake, keyring: Keyring, table_id: str | None) -> Rekeyed:
    """For a table, also the files that it shares with the one that it is a clone of."""
    database = lake.catalog.database
    with lease(database, "rekey", inf):
        stored = {each.id: each for each in keyring.stored()}
        retired = [k for k in stored.values() if k.retired and table_id in (None, k.owner_id)]
        ids = {each.id for each in retired}
        with database.connect() as connection:
            folders = rotation.folder_keys(connection)
            own = rotation.folders_of(connection, table_id) if table_id else set()
        due = {
            folder_id: table_id or stored[key_id].owner_id
            for folder_id, key_id in folders.items()
            if key_id in stored
            if key_id in ids or (folder_id in own and stored[key_id].owner_id != table_id)
        }
        pool = ThreadPoolExecutor(_THREADS)
        try:
            moved = pool.map(partial(_move, lake, keyring), due, due.values())
            sizes = [size for each in moved for size in each]
        finally:
            pool.shutdown(cancel_futures=True)
        for old in retired:
            while database.write(partial(rotation.move_rows, keyring=keyring, old=old)):
                pass
        destroyed = database.write(lambda c: rotation.destroy_unused(c, keyring, ids))
    with database.connect() as connection:
        connection.give_back_space()
    return Rekeyed(len(sizes), sum(sizes), destroyed)


def _move(lake: Lake, keyring: Keyring, folder_id: str, owner_id: str) -> list[int]:
    """The sizes of the files that it has encrypted anew."""
    store, database, folder = lake.store, lake.catalog.database, data_folder(folder_id)
    assert isinstance(store, StagedStore)
    key = database.write(lambda c: keyring.use(c, owner_id))  # stored before any file needs it
    found, sizes = store.place.folders([folder]), []
    unfinished = [path for path in found[folder].sizes if path.endswith(UNFINISHED)]
    store.place.delete_files(unfinished)
    try:
        with lake.reading(folder_id):
            for path, size in found[folder].sizes.items():
                sizes += [size] if path not in unfinished and store.reseal(path, size, key) else []
    except ConflictError:
        pass  # VACUUM has given it up
    if not database.write(lambda c: rotation.move_folder(c, keyring, folder_id, key.id)):
        store.place.delete(found)  # which this may have brought back
    return sizes
