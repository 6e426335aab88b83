"""Rotates encryption keys, and encrypts files again under the new ones (REKEY).

A key has an owner, such as a table. To rotate is to retire the owner's active key for a new one.
Files stay under the retired key until a REKEY, which works one data folder at a time.

Each file is replaced at its own path, so earlier versions and clones need no change. The work may
be stopped or paused at any point: a file names the key that it is encrypted with, and
`catalog/keys/rekey_leases.py` keeps that key from being destroyed.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import inf
from typing import NamedTuple

from skipstone.catalog.admin.leases import lease
from skipstone.catalog.db.commit_times import now
from skipstone.catalog.db.keyring import Keyring
from skipstone.catalog.keys import rekey_leases, rotation
from skipstone.errors import ConflictError, CorruptionError, Error
from skipstone.store.backend.base import data_folder
from skipstone.store.backend.disk import UNFINISHED_SUFFIX
from skipstone.store.staged_store import StagedStore
from skipstone.table.lake import Lake

ROTATION_DAYS = 30
_THREADS = 4


class Rekeyed(NamedTuple):
    """What a REKEY has done: the files and bytes encrypted again, and the keys destroyed."""

    files: int
    bytes: int
    keys_destroyed: int


def rotate_if_due(lake: Lake) -> None:
    """Retire each active encryption key that is older than ROTATION_DAYS. No file is rewritten."""
    database, oldest = lake.catalog.database, now() - ROTATION_DAYS * 86_400 * 10**6
    if (keyring := database.keyring) and keyring.has_active_before(oldest):
        database.write(lambda c: rotation.rotate(c, keyring, lambda key: key.created < oldest))


def rekey(lake: Lake, keyring: Keyring, table_id: str | None) -> Rekeyed:
    """Encrypt again all that is under a retired key, and destroy the keys that are then unused.

    With a `table_id`, only that table's keys are replaced. If it is a clone, the files that it
    shares with the original also move to the clone's key.
    """
    database = lake.catalog.database
    with lease(database, "rekey", inf):
        stored = {each.id: each for each in keyring.stored()}
        retired = [k for k in stored.values() if k.retired and table_id in (None, k.owner_id)]
        ids = {each.id for each in retired}
        with database.connect() as connection:
            folders = rotation.folder_keys(connection)
            own = rotation.folders_of(connection, table_id) if table_id else set()
            claimed = rekey_leases.leased_folders(connection)
        # A folder is due if it is under a retired key, is the clone's but under another owner's
        # key, or has been begun by another REKEY and not finished.
        due = {
            folder_id: table_id or stored[key_id].owner_id
            for folder_id, key_id in folders.items()
            if key_id in stored
            if key_id in ids
            or (folder_id in own and stored[key_id].owner_id != table_id)
            or (folder_id in claimed and (table_id is None or folder_id in own))
        }
        sizes, failures = _reencrypt_all(lake, keyring, due)
        for old in retired:
            while database.write(partial(rotation.move_rows, keyring=keyring, old=old)):
                pass
        destroyed = database.write(lambda c: rotation.destroy_unused(c, keyring, ids))
    with database.connect() as connection:
        connection.reclaim_space()
    if failures:
        raise failures[0]
    return Rekeyed(len(sizes), sum(sizes), destroyed)


def _reencrypt_all(
    lake: Lake, keyring: Keyring, due: dict[str, str]
) -> tuple[list[int], list[Error]]:
    """Encrypt each due folder under its owner's key. Return the files' sizes, and the failures.

    A damaged folder keeps its old key, and does not hold up the others.

    Args:
        due: For each folder's id, the id of the owner whose key it is to get.
    """
    pool, sizes, failures = ThreadPoolExecutor(_THREADS), [], list[Error]()
    try:
        futures = {
            id_: pool.submit(_reencrypt, lake, keyring, id_, owner) for id_, owner in due.items()
        }
        for folder_id, future in futures.items():
            try:
                sizes += future.result()
            except (ConflictError, CorruptionError) as error:
                with lake.catalog.database.connect() as connection:
                    is_kept = folder_id in rotation.folder_keys(connection)
                failures += [error] if is_kept else []  # otherwise VACUUM has dropped the folder
    finally:
        pool.shutdown(cancel_futures=True)
    return sizes, failures


def _reencrypt(lake: Lake, keyring: Keyring, folder_id: str, owner_id: str) -> list[int]:
    """Encrypt a folder's files under the owner's active key. Return the sizes of those changed."""
    store, database, folder = lake.store, lake.catalog.database, data_folder(folder_id)
    assert isinstance(store, StagedStore)
    claim = database.write(lambda c: rekey_leases.acquire(c, keyring, folder_id, owner_id))
    if claim is None:
        return []
    files, sizes = store.backend.list_folders([folder])[folder].sizes, []
    unfinished = [path for path in files if path.endswith(UNFINISHED_SUFFIX)]
    store.backend.delete_files(unfinished)  # so that a paused REKEY cannot finish them later
    renew = partial(database.write, lambda c: rekey_leases.renew(c, claim))
    with lake.reading(folder_id):
        for path, size in files.items():
            if path not in unfinished and store.reencrypt(path, size, claim.key, renew):
                sizes.append(size)
    if not database.write(lambda c: rekey_leases.finish(c, keyring, claim)):
        raise ConflictError("Another REKEY has overtaken this one. Run it again.")
    return sizes
