"""The keys of an encrypted lake, and the encryption of the catalog's rows.

Each key wraps (encrypts) the next: root, account, table, file. The catalog stores the middle two.
The *owner* of a stored key is what the key is for, such as a table. New data goes under the
owner's one *active* key, while its *retired* keys remain for the data that is still under them.

A table's key is made when it is first needed, and stored by the first transaction that uses it.
Every transaction makes sure under the write lock that its keys still exist, so nothing is ever
stored under a key that has been destroyed.
"""

from __future__ import annotations

import json
import os
import threading
from typing import TYPE_CHECKING, Any, NamedTuple

import sqlalchemy as sa

from skipstone.catalog.db import schema
from skipstone.catalog.db.commit_times import now
from skipstone.catalog.db.connection import CatalogConnection, Record, parameter
from skipstone.common.identifiers import new_id
from skipstone.common.record_format import RecordFormat
from skipstone.errors import AccessError, ConflictError, CorruptionError
from skipstone.store.crypto.encryption import KEY_BYTES, EncryptionKey
from skipstone.store.crypto.root_keys import RootKey

if TYPE_CHECKING:
    from skipstone.catalog.db.database import Database

ACCOUNT = "default"
"""The `owner_id` of the account's keys, which wrap the table keys."""
QUERIES = "queries"
"""The `owner_id` of the keys of the query history, which belongs to no table."""

_CHANGES = sa.select(schema.lake.c.key_changes)
_NOTE_CHANGE = sa.update(schema.lake).values(key_changes=parameter("stamp"))
_KEYS = sa.select(schema.keys).order_by(schema.keys.c.created)
_ADD = sa.insert(schema.keys)


class StoredKey(NamedTuple):
    """An account's or a table's encryption key as the catalog stores it, wrapped by its parent.

    Attributes:
        owner_id: The id of a table, or ACCOUNT, or QUERIES.
        parent_id: The account key that wraps it, or None if the root key does.
        created: In microseconds since 1970.
        retired: When it stopped being used for new data, or None while it is its owner's active
            key.
    """

    id: str
    owner_id: str
    parent_id: str | None
    wrapped: bytes
    created: int
    retired: int | None


_FORMAT = RecordFormat(StoredKey, "id", "owner_id", "parent_id", "wrapped", "created", "retired")


class _KeySet(NamedTuple):
    """The stored keys while `key_changes` is `changes`: all by id, and the active by owner."""

    changes: int
    by_id: dict[str, StoredKey]
    active: dict[str, StoredKey]


class _UnsavedKey(NamedTuple):
    """A new table key that no transaction is known to have stored yet."""

    key: EncryptionKey
    owner_id: str


def first_account_key(root: RootKey, lake_id: str) -> StoredKey:
    """Return a new account key for a lake that is being created."""
    id_ = new_id()
    wrapped = root.encrypt(os.urandom(KEY_BYTES), f"{lake_id} {id_}")
    return StoredKey(id_, ACCOUNT, None, wrapped, now(), None)


def add_keys(connection: CatalogConnection, keys: list[StoredKey]) -> None:
    """Store new keys, if any, and make all connections read the keys again.

    Every change to the keys must end with a call of this function.
    """
    connection.write(_ADD, list(map(_FORMAT.write, keys)))
    connection.write(_NOTE_CHANGE, [{"stamp": schema.new_stamp()}])


class Keyring:
    """One lake's encryption keys, cached and unwrapped on demand. It is a `KeyProvider`.

    Threads may share it. It reloads the keys when the catalog's column `key_changes` has changed.
    """

    def __init__(self, database: Database, root: RootKey, lake_id: str) -> None:
        self.root, self.lake_id = root, lake_id
        self._database = database
        self._state = self._transaction_state = _KeySet(-1, {}, {})
        self._unwrapped: dict[str, EncryptionKey] = {}
        self._unsaved: dict[str, _UnsavedKey] = {}
        self._lock = threading.RLock()

    def stored(self, connection: CatalogConnection | None = None) -> list[StoredKey]:
        """Return all stored keys, oldest first.

        Do not pass a `connection` whose transaction has changed the keys: the uncommitted keys
        would be cached.
        """
        return list(self._refresh(connection).by_id.values())

    def has_active_before(self, time: int) -> bool:
        """Whether an active key was created before this time, as of the last reload."""
        return any(each.created < time for each in self._state.active.values())

    def check_root(self, connection: CatalogConnection | None = None) -> None:
        """Raise AccessError unless the root key unwraps the account's active key."""
        stored = self._refresh(connection).active[ACCOUNT]
        self._unwrapped[stored.id] = EncryptionKey(stored.id, self.secret_of(stored))

    def active(self, owner_id: str) -> EncryptionKey:
        """Return the owner's key for new data. If it has none, make one, to be stored by `use`."""
        return self._active_in(self._refresh(), owner_id)

    def find(self, key_id: str) -> EncryptionKey | None:
        """Return the key with this id, stored or not yet, or None if there is none."""
        if key := self._unwrapped.get(key_id):
            return key
        if unsaved := self._unsaved.get(key_id):
            return unsaved.key
        stored = self._state.by_id.get(key_id) or self._refresh().by_id.get(key_id)
        return stored and self.unwrap(stored)

    def table_secrets(self) -> dict[str, bytes]:
        """Return the table keys by id, for workers, which get neither root nor account keys."""
        stored = (each for each in self.stored() if each.owner_id not in (ACCOUNT, QUERIES))
        keys = [*map(self.unwrap, stored), *(each.key for each in self._unsaved.copy().values())]
        return {key.id: key.secret for key in keys}

    def unwrap(self, stored: StoredKey) -> EncryptionKey:
        """Return a stored key in usable form, from the cache if it has been unwrapped before."""
        if (key := self._unwrapped.get(stored.id)) is None:
            key = self._unwrapped[stored.id] = EncryptionKey(stored.id, self.secret_of(stored))
        return key

    def secret_of(self, stored: StoredKey) -> bytes:
        """Unwrap a stored key with its parent, and return its bytes. This is not cached."""
        context = f"{self.lake_id} {stored.id}"
        if stored.parent_id is None:
            if (secret := self.root.decrypt(stored.wrapped, context)) is None:
                raise AccessError("The key is not this lake's root key, or is that no longer.")
            return secret
        parent = self.find(stored.parent_id)
        if parent is None or (secret := parent.decrypt(stored.wrapped, context)) is None:
            raise CorruptionError(f"The catalog's key {stored.id} is damaged.")
        return secret

    def wrap(
        self, id_: str, owner_id: str, secret: bytes, parent: EncryptionKey | None
    ) -> StoredKey:
        """Return a secret as a `StoredKey`, wrapped by `parent`, or by the root if that is None."""
        ciphertext = (parent or self.root).encrypt(secret, f"{self.lake_id} {id_}")
        return StoredKey(id_, owner_id, parent.id if parent else None, ciphertext, now(), None)

    def use(
        self, connection: CatalogConnection, owner_id: str, key_id: str | None = None
    ) -> EncryptionKey:
        """Return a key that is certain to be stored once this write transaction commits.

        That is the key `key_id` if given, and else the owner's active key. Raise ConflictError if
        the key has been destroyed.
        """
        if not connection.verified_key_ids:  # the write lock lets one transaction at a time in here
            self._transaction_state = self._refresh(connection)
        state = self._transaction_state
        key = self.find(key_id) if key_id else self._active_in(state, owner_id)
        if key and key.id not in connection.verified_key_ids and key.id not in state.by_id:
            if (unsaved := self._unsaved.get(key.id)) is None:
                key = None
            else:
                account = self.unwrap(state.active[ACCOUNT])
                new = self.wrap(key.id, unsaved.owner_id, key.secret, account)
                is_late = unsaved.owner_id in state.active  # another writer has made one too
                add_keys(connection, [new._replace(retired=new.created if is_late else None)])
        if key is None:
            raise ConflictError("REKEY has destroyed a key that this transaction was using.")
        connection.verified_key_ids.add(key.id)
        return key

    def encrypt_row(
        self, connection: CatalogConnection, table: sa.Table, record: Record, owner_id: str
    ) -> Record:
        """Return a record with its secret columns blanked, and encrypted in the column `sealed`.

        The key is the record's `key_id` if it has one, and else the owner's active key.
        """
        if not (names := table.info["secret"]):
            return record | {"key_id": None, "sealed": None}
        key = self.use(connection, owner_id, record.get("key_id"))
        ciphertext = key.encrypt(
            _serialize({name: record[name] for name in names}), _context(record)
        )
        # A blank is the empty value of its type, since the column may be NOT NULL. None stays.
        blanks = {name: record[name] and type(record[name])() for name in names}
        return record | blanks | {"key_id": key.id, "sealed": ciphertext}

    def decrypt_row(self, row: Record) -> Record:
        """Return a row with its secret columns restored from the column `sealed`."""
        return row | _deserialize(self._plaintext(row)) if row["sealed"] is not None else row

    def reencrypt_row(self, row: Record, key: EncryptionKey) -> bytes:
        """Return the value of a row's column `sealed`, encrypted under another key."""
        return key.encrypt(self._plaintext(row), _context(row))

    def _plaintext(self, row: Record) -> bytes:
        key = self.find(row["key_id"])
        if key is None:
            raise ConflictError("REKEY has replaced the catalog's rows meanwhile. Try again.")
        if (plaintext := key.decrypt(row["sealed"], _context(row))) is None:
            raise CorruptionError(f'A row of the catalog "{self._database.name}" is damaged.')
        return plaintext

    def _active_in(self, state: _KeySet, owner_id: str) -> EncryptionKey:
        if stored := state.active.get(owner_id):
            return self.unwrap(stored)
        with self._lock:
            known = (each for each in self._unsaved.values() if each.owner_id == owner_id)
            if (unsaved := next(known, None)) is None:
                unsaved = _UnsavedKey(EncryptionKey(new_id(), os.urandom(KEY_BYTES)), owner_id)
                self._unsaved[unsaved.key.id] = unsaved
            return unsaved.key

    def _refresh(self, connection: CatalogConnection | None = None) -> _KeySet:
        """Return the stored keys, reloaded if they have changed."""
        if connection is None:
            with self._database.connect() as own:
                return self._refresh(own)
        if (known := self._state).changes == connection.value(_CHANGES):
            return known
        [lake], rows = connection.run_together([_CHANGES, _KEYS])
        by_id = {row["id"]: _FORMAT.read(row) for row in rows}
        active = {each.owner_id: each for each in by_id.values() if each.retired is None}
        with self._lock:
            state = self._state = _KeySet(lake["key_changes"], by_id, active)
            self._unwrapped = {
                id_: key for id_, key in self._unwrapped.copy().items() if id_ in by_id
            }
            self._unsaved = {id_: u for id_, u in self._unsaved.items() if id_ not in by_id}
        return state


def _context(row: Record) -> str:
    """Return the associated data of a row's ciphertext, which ties it to that row."""
    return f"{row.get('owner_id', '')} {row['id'] if 'id' in row else row['first_row']}"


def _serialize(values: Record) -> bytes:
    """Serialize values as JSON. The one value that is bytes, if any, follows after a NUL."""
    raw = [name for name, value in values.items() if isinstance(value, bytes)]
    head = json.dumps([{name: values[name] for name in values if name not in raw}, raw]).encode()
    return b"\0".join([head, *(values[name] for name in raw)])


def _deserialize(data: bytes) -> dict[str, Any]:
    head, _, tail = data.partition(b"\0")
    values, raw = json.loads(head)
    return dict(values, **dict.fromkeys(raw, tail))
