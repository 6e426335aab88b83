"""Keeps the key of every file alive while REKEY replaces the files of a folder.

Before its first write, a run claims the folder for its key, and no key with a claim is destroyed.
It renews the claim just before each file takes the place of the old one, so nothing is written
under a claim that has expired. That claim stays all the same, until a run which began later has
seen every file of the folder, with no other run finishing in between.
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

_MICROSECONDS = 3600 * 10**6  # far longer than S3 honours the signature of a request

_claims, _folders = schema.claims, schema.folders
_is_it = _claims.c.id == parameter("claim")
_FOLDER = sa.select(_folders).where(_folders.c.id == parameter("folder"))
_EXPIRED = sa.select(_claims).where(
    _claims.c.folder_id == parameter("folder"), _claims.c.expires < parameter("time")
)
_ONE = sa.select(_claims.c.id).where(_is_it)
_CLAIMED = sa.select(_claims.c.folder_id).distinct()
_ADD = sa.insert(_claims)
_RENEW = sa.update(_claims).where(_is_it).values(expires=parameter("time"))
_DROP = sa.delete(_claims).where(_is_it)
_DROP_UNLESS_RENEWED = _DROP.where(_claims.c.expires == parameter("time"))


class RekeyLease(NamedTuple):
    """`folder` is its row, and `expired` the claims that had expired, when this one was made."""

    id: str
    key: EncryptionKey
    folder: Record
    expired: list[Record]


def claimed_folders(connection: CatalogConnection) -> set[str]:
    return {row["folder_id"] for row in connection.run(_CLAIMED)}


def claim(
    connection: CatalogConnection, keyring: Keyring, folder_id: str, owner_id: str
) -> RekeyLease | None:
    """For the owner's active key. None if VACUUM has given the folder up."""
    rows, expired = connection.run_together([_FOLDER, _EXPIRED], folder=folder_id, time=now())
    if not rows:
        return None
    made = RekeyLease(new_id(), keyring.use(connection, owner_id), rows[0], expired)
    record = {"id": made.id, "folder_id": folder_id, "key_id": made.key.id}
    connection.write(_ADD, [record | {"expires": now() + _MICROSECONDS}])
    return made


def renew(connection: CatalogConnection, made: RekeyLease) -> None:
    if not connection.run(_ONE, claim=made.id):
        raise ConflictError("Another REKEY, or VACUUM, has taken over from this one.")
    connection.write(_RENEW, [{"claim": made.id, "time": now() + _MICROSECONDS}])


def finish(connection: CatalogConnection, keyring: Keyring, made: RekeyLease) -> bool:
    """After the folder's last file. False if another run has finished it meanwhile."""
    rows = connection.run(_FOLDER, folder=made.folder["id"])
    if rows and rows[0]["sealed"] != made.folder["sealed"]:  # each sealing has a new nonce
        connection.write(_RENEW, [{"claim": made.id, "time": 0}])
        return False
    if rows:
        rotation.reseal(connection, keyring, _folders, rows, made.key.id)
    connection.write(_DROP, [{"claim": made.id}])
    expired = [{"claim": each["id"], "time": each["expires"]} for each in made.expired]
    connection.write(_DROP_UNLESS_RENEWED, expired)
    return True
