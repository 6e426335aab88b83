"""The keys of an encrypted lake. Each wraps the next: root, account, table, file.

A table's key is made when it is first needed, and stored by the first transaction that uses it.
Every transaction makes sure under the write lock that its keys are still there, so nothing is ever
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
QUERIES = "queries"
"""The owner of the history of queries, which belongs to no table."""

_CHANGES = sa.select(schema.lake.c.key_changes)
_NOTE_CHANGE = sa.update(schema.lake).values(key_changes=parameter("stamp"))
_KEYS = sa.select(schema.keys).order_by(schema.keys.c.created)
_ADD = sa.insert(schema.keys)


class StoredKey(NamedTuple):
    """Times are in microseconds."""

    id: str
    owner_id: str
    parent_id: str | None
    wrapped: bytes
    created: int
    retired: int | None


_FORMAT = RecordFormat(StoredKey, "id", "owner_id", "parent_id", "wrapped", "created", "retired")


class _State(NamedTuple):
    changes: int
    by_id: dict[str, StoredKey]
    active: dict[str, StoredKey]


class _Unsaved(NamedTuple):
    key: EncryptionKey
    owner_id: str


def first_account_key(root: RootKey, lake_id: str) -> StoredKey:
    id_ = new_id()
    wrapped = root.seal(os.urandom(KEY_BYTES), f"{lake_id} {id_}")
    return StoredKey(id_, ACCOUNT, None, wrapped, now(), None)


def add_keys(connection: CatalogConnection, keys: list[StoredKey]) -> None:
    """Any change to the keys must end with this, so that other connections read them again."""
    connection.write(_ADD, list(map(_FORMAT.write, keys)))
    connection.write(_NOTE_CHANGE, [{"stamp": schema.new_stamp()}])


class Keyring:
    def __init__(self, database: Database, root: RootKey, lake_id: str) -> None:
        self.root, self.lake_id = root, lake_id
        self._database = database
        self._state = self._in_transaction = _State(-1, {}, {})
        self._opened: dict[str, EncryptionKey] = {}
        self._unsaved: dict[str, _Unsaved] = {}
        self._lock = threading.RLock()

    def stored(self, connection: CatalogConnection | None = None) -> list[StoredKey]:
        """The oldest first. A connection's transaction must not have changed them."""
        return list(self._current(connection).by_id.values())

    def has_active_before(self, time: int) -> bool:
        """As far as this connection has seen."""
        return any(each.created < time for each in self._state.active.values())

    def check_root(self, connection: CatalogConnection | None = None) -> None:
        stored = self._current(connection).active[ACCOUNT]
        self._opened[stored.id] = EncryptionKey(stored.id, self.secret_of(stored))

    def active(self, owner_id: str) -> EncryptionKey:
        return self._active_in(self._current(), owner_id)

    def find(self, key_id: str) -> EncryptionKey | None:
        if key := self._opened.get(key_id):
            return key
        if unsaved := self._unsaved.get(key_id):
            return unsaved.key
        stored = self._state.by_id.get(key_id) or self._current().by_id.get(key_id)
        return stored and self.open(stored)

    def table_secrets(self) -> dict[str, bytes]:
        """By the keys' ids, for workers, which get neither the root nor an account's key."""
        stored = (each for each in self.stored() if each.owner_id not in (ACCOUNT, QUERIES))
        keys = [*map(self.open, stored), *(each.key for each in self._unsaved.copy().values())]
        return {key.id: key.secret for key in keys}

    def open(self, stored: StoredKey) -> EncryptionKey:
        if (key := self._opened.get(stored.id)) is None:
            key = self._opened[stored.id] = EncryptionKey(stored.id, self.secret_of(stored))
        return key

    def secret_of(self, stored: StoredKey) -> bytes:
        context = f"{self.lake_id} {stored.id}"
        if stored.parent_id is None:
            if (secret := self.root.unseal(stored.wrapped, context)) is None:
                raise AccessError("The key is not this lake's root key, or is that no longer.")
            return secret
        parent = self.find(stored.parent_id)
        if parent is None or (secret := parent.unseal(stored.wrapped, context)) is None:
            raise CorruptionError(f"The catalog's key {stored.id} is damaged.")
        return secret

    def wrapped(
        self, id_: str, owner_id: str, secret: bytes, parent: EncryptionKey | None
    ) -> StoredKey:
        sealed = (parent or self.root).seal(secret, f"{self.lake_id} {id_}")
        return StoredKey(id_, owner_id, parent.id if parent else None, sealed, now(), None)

    def use(
        self, connection: CatalogConnection, owner_id: str, key_id: str | None = None
    ) -> EncryptionKey:
        """That key or else the owner's, which is sure to exist when this transaction commits."""
        if not connection.sealed_with:  # the write lock lets one transaction at a time in here
            self._in_transaction = self._current(connection)
        state = self._in_transaction
        key = self.find(key_id) if key_id else self._active_in(state, owner_id)
        if key and key.id not in connection.sealed_with and key.id not in state.by_id:
            if (unsaved := self._unsaved.get(key.id)) is None:
                key = None
            else:
                account = self.open(state.active[ACCOUNT])
                new = self.wrapped(key.id, unsaved.owner_id, key.secret, account)
                is_late = unsaved.owner_id in state.active  # another writer has made one too
                add_keys(connection, [new._replace(retired=new.created if is_late else None)])
        if key is None:
            raise ConflictError("REKEY has destroyed a key that this transaction was using.")
        connection.sealed_with.add(key.id)
        return key

    def seal(
        self, connection: CatalogConnection, table: sa.Table, record: Record, owner_id: str
    ) -> Record:
        """With the record's `key_id`, if it has one."""
        if not (names := table.info["secret"]):
            return record | {"key_id": None, "sealed": None}
        key = self.use(connection, owner_id, record.get("key_id"))
        sealed = key.seal(_packed({name: record[name] for name in names}), _context(record))
        blanks = {name: record[name] and type(record[name])() for name in names}
        return record | blanks | {"key_id": key.id, "sealed": sealed}

    def unseal(self, row: Record) -> Record:
        return row | _unpacked(self._plain(row)) if row["sealed"] is not None else row

    def resealed(self, row: Record, key: EncryptionKey) -> bytes:
        return key.seal(self._plain(row), _context(row))

    def _plain(self, row: Record) -> bytes:
        key = self.find(row["key_id"])
        if key is None:
            raise ConflictError("REKEY has replaced the catalog's rows meanwhile. Try again.")
        if (plain := key.unseal(row["sealed"], _context(row))) is None:
            raise CorruptionError(f'A row of the catalog "{self._database.name}" is damaged.')
        return plain

    def _active_in(self, state: _State, owner_id: str) -> EncryptionKey:
        if stored := state.active.get(owner_id):
            return self.open(stored)
        with self._lock:
            known = (each for each in self._unsaved.values() if each.owner_id == owner_id)
            if (unsaved := next(known, None)) is None:
                unsaved = _Unsaved(EncryptionKey(new_id(), os.urandom(KEY_BYTES)), owner_id)
                self._unsaved[unsaved.key.id] = unsaved
            return unsaved.key

    def _current(self, connection: CatalogConnection | None = None) -> _State:
        if connection is None:
            with self._database.connect() as own:
                return self._current(own)
        if (known := self._state).changes == connection.value(_CHANGES):
            return known
        [lake], rows = connection.run_together([_CHANGES, _KEYS])
        by_id = {row["id"]: _FORMAT.read(row) for row in rows}
        active = {each.owner_id: each for each in by_id.values() if each.retired is None}
        with self._lock:
            state = self._state = _State(lake["key_changes"], by_id, active)
            self._opened = {id_: key for id_, key in self._opened.copy().items() if id_ in by_id}
            self._unsaved = {id_: u for id_, u in self._unsaved.items() if id_ not in by_id}
        return state


def _context(row: Record) -> str:
    return f"{row.get('owner_id', '')} {row['id'] if 'id' in row else row['first_row']}"


def _packed(values: Record) -> bytes:
    """JSON, and after a NUL the one value that is bytes, if there is one."""
    raw = [name for name, value in values.items() if isinstance(value, bytes)]
    head = json.dumps([{name: values[name] for name in values if name not in raw}, raw]).encode()
    return b"\0".join([head, *(values[name] for name in raw)])


def _unpacked(data: bytes) -> dict[str, Any]:
    head, _, tail = data.partition(b"\0")
    values, raw = json.loads(head)
    return dict(values, **dict.fromkeys(raw, tail))
