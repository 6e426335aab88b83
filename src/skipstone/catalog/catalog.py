"""Reads snapshots and makes commits.

A commit is one transaction. It takes the write lock by raising the version, so the snapshot that
its author then sees is the one it changes.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from skipstone.catalog import records, sqlite, tables
from skipstone.errors import CorruptionError, OperationalError
from skipstone.model.names import new_id
from skipstone.model.snapshot import Change, Snapshot
from skipstone.store.local import Identity

LEASE_SECONDS = 120

_NEXT_VERSION = (
    sa.update(tables.lake)
    .values(version=tables.lake.c.version + 1)
    .returning(tables.lake.c.version)
)


def _changes_in(table: sa.Table) -> tuple[sa.Select[Any], sa.Select[Any]]:
    """The rows that came, and those that went, after version `old` and up to `new`."""
    old, new = sa.bindparam("old", type_=sa.BigInteger), sa.bindparam("new", type_=sa.BigInteger)
    added, removed = table.c.added, table.c.removed
    came = sa.select(table).where(added > old, added <= new, removed.is_(None) | (removed > new))
    went = sa.select(table).where(added <= old, removed > old, removed <= new)
    return came.order_by(added), went


_DEFINITION_CHANGES = _changes_in(tables.definitions)
_CUBE_CHANGES = _changes_in(tables.cubes)


class Catalog:
    def __init__(self, path: Path, read_only: bool) -> None:
        self._path = path
        self._database = sqlite.open_database(path, read_only)
        self._snapshot = Snapshot()
        self._lock = threading.Lock()
        # Every query asks for the version, so that goes straight to the driver.
        with sqlite.explained(path):
            self._probe = self._database.raw_connection()
        self._probe_cursor = self._probe.cursor()
        self._probe_sql = str(sa.select(tables.lake.c.version).compile(self._database))

    def close(self) -> None:
        with self._lock:
            self._probe.close()
            self._database.dispose()

    def create(self) -> Identity:
        """Create the tables, unless another process just has."""
        with self._connect() as connection:
            sqlite.begin_creation(connection)
            tables.metadata.create_all(connection)
            if connection.execute(sa.select(tables.lake)).first() is None:
                row = {"uuid": new_id(), "format_version": tables.FORMAT_VERSION, "version": 0}
                connection.execute(sa.insert(tables.lake), row)
            connection.commit()
        return self.identity()

    def identity(self) -> Identity:
        with self._connect() as connection:
            row = connection.execute(sa.select(tables.lake)).first()
        if row is None:
            raise CorruptionError(f'The catalog "{self._path}" is damaged: it names no lake.')
        return Identity(row.uuid, row.format_version)

    def snapshot(self) -> Snapshot:
        """The latest version."""
        with self._lock, sqlite.explained(self._path):
            self._probe_cursor.execute(self._probe_sql)
            [(version,)] = self._probe_cursor.fetchall()
            if version != self._snapshot.version:
                with self._database.connect() as connection:
                    self._snapshot = _catch_up(connection, self._snapshot, version)
            return self._snapshot

    def commit(self, decide: Callable[[Snapshot], Change | None]) -> bool:
        """Store what `decide` makes of the latest snapshot. It runs under the write lock."""
        snapshot = self.snapshot()
        with self._connect() as connection:
            version = connection.execute(_NEXT_VERSION).scalar_one()
            change = decide(_catch_up(connection, snapshot, version - 1))
            if change is None:
                return False
            _store(connection, change, version)
            with sqlite.explained(self._path, committing=True):
                connection.commit()
        return True

    def manifest(self, cube_id: str) -> bytes | None:
        """None if the manifest is a file."""
        query = sa.select(tables.manifests.c.body).where(tables.manifests.c.cube_id == cube_id)
        with self._connect() as connection:
            return connection.execute(query).scalar()

    @contextmanager
    def lease(self, table_id: str) -> Iterator[bool]:
        """Whether the caller may maintain the table. It saves work; safety does not rest on it."""
        leases, holder, now = tables.leases, new_id(), time.time()
        with self._connect() as connection:
            connection.execute(sa.delete(leases).where(leases.c.expires < now))
            held = connection.execute(sa.select(leases).where(leases.c.table_id == table_id))
            if granted := held.first() is None:
                row = {"table_id": table_id, "holder": holder, "expires": now + LEASE_SECONDS}
                connection.execute(sa.insert(leases), row)
                connection.commit()
        try:
            yield granted
        finally:
            if granted:
                with suppress(OperationalError), self._connect() as connection:
                    connection.execute(sa.delete(leases).where(leases.c.holder == holder))
                    connection.commit()

    @contextmanager
    def _connect(self) -> Iterator[sa.Connection]:
        with sqlite.explained(self._path), self._database.connect() as connection:
            yield connection


def _catch_up(connection: sa.Connection, snapshot: Snapshot, version: int) -> Snapshot:
    if version == snapshot.version:
        return snapshot
    between = {"old": snapshot.version, "new": version}
    defined, undefined = (connection.execute(q, between).all() for q in _DEFINITION_CHANGES)
    added, removed = (connection.execute(q, between).all() for q in _CUBE_CHANGES)
    change = Change(
        define=[records.read_definition(row) for row in defined],
        undefine=[row.id for row in undefined],
        add_cubes=[records.read_cube(row) for row in added],
        remove_cubes=[records.read_cube(row) for row in removed],
    )
    return snapshot.after(change, version)


def _store(connection: sa.Connection, change: Change, version: int) -> None:
    def insert(table: sa.Table, rows: list[records.Record]) -> None:
        if rows:
            connection.execute(sa.insert(table), rows)

    def retire(table: sa.Table, ids: list[str]) -> None:
        if ids:
            live = (table.c.id == sa.bindparam("retired")) & table.c.removed.is_(None)
            statement = sa.update(table).where(live).values(removed=version)
            connection.execute(statement, [{"retired": id_} for id_ in ids])

    added = {"added": version}
    retire(tables.definitions, list(change.undefine))
    retire(tables.cubes, [cube.id for cube in change.remove_cubes])
    insert(tables.definitions, [records.definition_record(d) | added for d in change.define])
    insert(tables.cubes, [records.cube_record(cube) | added for cube in change.add_cubes])
    insert(tables.manifests, [{"cube_id": k, "body": v} for k, v in change.manifests.items()])
    commit = {
        "version": version,
        "time": time.time(),
        "operation": change.operation,
        "table_id": change.table_id,
        "rows_added": change.rows_added,
    }
    insert(tables.commits, [commit])
