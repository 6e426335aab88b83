"""Keeps an encryption key from being destroyed while REKEY moves a data folder's files to it.

Until the folder is finished, its row in the catalog names the old key, though some files may be
under the new one. So before its first write, a run of REKEY takes a *lease*: a row that names the
folder and the new key. No key that a lease names is destroyed.

The run renews its lease just before each new file replaces the old one, so nothing is written under
an expired lease. An expired lease stays all the same, until a run that began later has gone through
every file of the folder, with no other run finishing in between.
"""

from __future__ import annotations

from typing import NamedTuple

import sqlalchemy as sa

from skipstone.catalog.db import schema
from skipstone.catalog.db.commit_times import now
from skipstone.catalog.db.connection import CatalogConnection, Record, parameter
from skipstone.catalog.db.keyring import Keyring
from skipstone.catalog.keys import rotation
from skipstone.common.identifiers import new_id
from skipstone.errors import ConflictError
from skipstone.store.crypto.encryption import EncryptionKey

_LEASE_MICROSECONDS = 3600 * 10**6  # far longer than S3 honours the signature of a request

_leases, _folders = schema.rekey_leases, schema.folders
_is_lease = _leases.c.id == parameter("lease")
_FOLDER = sa.select(_folders).where(_folders.c.id == parameter("folder"))
_EXPIRED = sa.select(_leases).where(
    _leases.c.folder_id == parameter("folder"), _leases.c.expires < parameter("time")
)
_ONE = sa.select(_leases.c.id).where(_is_lease)
_LEASED_FOLDERS = sa.select(_leases.c.folder_id).distinct()
_ADD = sa.insert(_leases)
_RENEW = sa.update(_leases).where(_is_lease).values(expires=parameter("time"))
_DROP = sa.delete(_leases).where(_is_lease)
_DROP_UNLESS_RENEWED = _DROP.where(_leases.c.expires == parameter("time"))


class RekeyLease(NamedTuple):
    """One run's lease on a folder, for one encryption key.

    Attributes:
        folder: The folder's row when the lease was taken.
        expired: The rows of the folder's leases that had expired by then.
    """

    id: str
    key: EncryptionKey
    folder: Record
    expired: list[Record]


def leased_folders(connection: CatalogConnection) -> set[str]:
    """Return the ids of the folders that have a lease, expired or not."""
    return {row["folder_id"] for row in connection.run(_LEASED_FOLDERS)}


def acquire(
    connection: CatalogConnection, keyring: Keyring, folder_id: str, owner_id: str
) -> RekeyLease | None:
    """Take a lease on a folder, for the active key of the table `owner_id`.

    Return None if VACUUM has dropped the folder.
    """
    rows, expired = connection.run_together([_FOLDER, _EXPIRED], folder=folder_id, time=now())
    if not rows:
        return None
    lease = RekeyLease(new_id(), keyring.use(connection, owner_id), rows[0], expired)
    record = {"id": lease.id, "folder_id": folder_id, "key_id": lease.key.id}
    connection.write(_ADD, [record | {"expires": now() + _LEASE_MICROSECONDS}])
    return lease


def renew(connection: CatalogConnection, lease: RekeyLease) -> None:
    """Extend the lease, or raise ConflictError if it has been deleted."""
    if not connection.run(_ONE, lease=lease.id):
        raise ConflictError("Another REKEY, or VACUUM, has taken over from this one.")
    connection.write(_RENEW, [{"lease": lease.id, "time": now() + _LEASE_MICROSECONDS}])


def finish(connection: CatalogConnection, keyring: Keyring, lease: RekeyLease) -> bool:
    """Move the folder's row to the new key after its last file, and delete the lease.

    Return False if another run has finished the folder meanwhile. The lease then stays, as expired.
    """
    rows = connection.run(_FOLDER, folder=lease.folder["id"])
    if rows and rows[0]["sealed"] != lease.folder["sealed"]:  # each encryption has a new nonce
        connection.write(_RENEW, [{"lease": lease.id, "time": 0}])
        return False
    if rows:
        rotation.reencrypt_rows(connection, keyring, _folders, rows, lease.key.id)
    connection.write(_DROP, [{"lease": lease.id}])
    expired = [{"lease": each["id"], "time": each["expires"]} for each in lease.expired]
    connection.write(_DROP_UNLESS_RENEWED, expired)
    return True
