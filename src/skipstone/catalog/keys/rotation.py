"""Retires encryption keys, moves the catalog's rows to new ones, and destroys unused keys.

The root key wraps (encrypts) the account's key, which wraps those of the tables. The account and
each table have one *active* key, for new data. A *retired* key stays until nothing is encrypted
under it. `change_root` replaces the root key itself.

Each function that changes the catalog runs in the caller's write transaction.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection

import sqlalchemy as sa

from skipstone.catalog.admin import accounts
from skipstone.catalog.db import schema
from skipstone.catalog.db.commit_times import now
from skipstone.catalog.db.connection import CatalogConnection, Record, parameter
from skipstone.catalog.db.keyring import ACCOUNT, QUERIES, Keyring, StoredKey, add_keys
from skipstone.common.identifiers import new_id
from skipstone.errors import AccessError
from skipstone.store.crypto.encryption import KEY_BYTES
from skipstone.store.crypto.root_keys import RootKey

_BATCH_ROWS = 256

_keys, _folders, _leases = schema.keys, schema.folders, schema.rekey_leases
_is_key = _keys.c.id == parameter("key")
_RETIRE = sa.update(_keys).where(_is_key).values(retired=parameter("time"))
_REWRAP = sa.update(_keys).where(_is_key).values(wrapped=parameter("data"))
_DESTROY = sa.delete(_keys).where(_is_key)
_IN_USE = sa.union(*(sa.select(table.c.key_id) for table in (*schema.ENCRYPTED_TABLES, _leases)))
_DROP_ORPHANED_LEASES = sa.delete(_leases).where(
    _leases.c.folder_id.not_in(sa.select(_folders.c.id))
)
_OWNERS = sa.select(schema.definitions.c.owner_id).distinct()
_FOLDERS = sa.select(_folders.c.id, _folders.c.key_id)
_FOLDERS_OF = sa.union(*(
    sa.select(column).where(column.table.c.owner_id == parameter("owner"))
    for column in (schema.cubes.c.id, schema.summaries.c.id, schema.log.c.folder_id)
))  # fmt: skip
_ROWS_UNDER_KEY = {
    table: sa.select(table).where(table.c.key_id == parameter("key")).limit(_BATCH_ROWS)
    for table in schema.ENCRYPTED_TABLES
    if table is not _folders
}
_REENCRYPT = {
    table: sa.update(table)
    .where(*(column == parameter(f"its_{column.name}") for column in table.primary_key))
    .values(key_id=parameter("key"), sealed=parameter("data"))
    for table in schema.ENCRYPTED_TABLES
}


def rotate(
    connection: CatalogConnection, keyring: Keyring, is_due: Callable[[StoredKey], bool]
) -> int:
    """Retire each active key that is due, and make its successor. Return how many were retired.

    If the account's key is due, all other active keys are retired with it.
    """
    active = [each for each in keyring.stored(connection) if each.retired is None]
    [account] = (each for each in active if each.parent_id is None)
    parent, new = keyring.unwrap(account), []
    if is_due(account):
        keyring.secret_of(account)  # raises if this root key has been replaced
        new.append(keyring.wrap(new_id(), ACCOUNT, os.urandom(KEY_BYTES), None))
        parent = keyring.unwrap(new[0])
    due = [each for each in active if is_due(each) or is_due(account)]
    new += (
        keyring.wrap(new_id(), each.owner_id, os.urandom(KEY_BYTES), parent)
        for each in due
        if each.parent_id
    )
    if due:
        connection.write(_RETIRE, [{"key": each.id, "time": now()} for each in due])
        add_keys(connection, new)
    return len(due)


def change_root(connection: CatalogConnection, keyring: Keyring, root: RootKey) -> None:
    """Wrap the keys of all accounts under a new root key. No data is re-encrypted."""
    for each in (each for each in keyring.stored(connection) if each.parent_id is None):
        secret, context = keyring.secret_of(each), f"{keyring.lake_id} {each.id}"
        wrapped = root.encrypt(secret, context)
        if root.decrypt(wrapped, context) != secret:  # KMS may allow only encrypting
            raise AccessError("The new root key cannot open what it has wrapped.")
        connection.write(_REWRAP, [{"key": each.id, "data": wrapped}])
    for account in accounts.read(connection).values():
        accounts.put(connection, account.with_secret(account.secret(keyring.root), root))
    add_keys(connection, [])


def folder_keys(connection: CatalogConnection) -> dict[str, str]:
    """Return the id of each retained folder's encryption key, by the folder's id."""
    return {row["id"]: row["key_id"] for row in connection.run(_FOLDERS)}


def folders_of(connection: CatalogConnection, owner_id: str) -> set[str]:
    """Return the ids of the folders that a table has in any retained version."""
    return {row["id"] for row in connection.run(_FOLDERS_OF, owner=owner_id)}


def move_rows(connection: CatalogConnection, keyring: Keyring, old: StoredKey) -> int:
    """Re-encrypt a batch of the rows under a retired key. Return how many, or 0 if none is left.

    The rows of folders are left out, since each is re-encrypted together with the folder's files.
    """
    found = connection.run_together(list(_ROWS_UNDER_KEY.values()), key=old.id)
    for table, rows in zip(_ROWS_UNDER_KEY, found, strict=True):
        if rows:
            reencrypt_rows(
                connection, keyring, table, rows, keyring.use(connection, old.owner_id).id
            )
    return sum(map(len, found))


def destroy_unused(
    connection: CatalogConnection, keyring: Keyring, retired_ids: Collection[str] = ()
) -> int:
    """Destroy keys that nothing is encrypted under. Return how many.

    The candidates are the keys in `retired_ids`, and all whose table no longer exists in any
    version. A candidate stays if a row or a lease of REKEY names it, or it wraps a key that stays.
    """
    stored = keyring.stored(connection)
    connection.run(_DROP_ORPHANED_LEASES)
    in_use = {row["key_id"] for row in connection.run(_IN_USE)}
    owners = {ACCOUNT, QUERIES, *(row["owner_id"] for row in connection.run(_OWNERS))}
    unused = {each.id for each in stored if each.id in retired_ids or each.owner_id not in owners}
    unused -= in_use
    unused -= {each.parent_id for each in stored if each.id not in unused}
    if unused:
        connection.write(_DESTROY, [{"key": id_} for id_ in unused])
        add_keys(connection, [])
    return len(unused)


def reencrypt_rows(
    connection: CatalogConnection,
    keyring: Keyring,
    table: sa.Table,
    rows: list[Record],
    key_id: str,
) -> None:
    """Store these rows of the table again, encrypted under the key `key_id`."""
    key = keyring.use(connection, "", key_id)
    records = [
        {f"its_{column.name}": row[column.name] for column in table.primary_key}
        | {"key": key.id, "data": keyring.reencrypt_row(row, key)}
        for row in rows
    ]
    connection.write(_REENCRYPT[table], records)
