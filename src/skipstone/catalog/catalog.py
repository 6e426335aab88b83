"""Gives snapshots, and makes commits. A commit is one transaction, under the write lock."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa

from skipstone.catalog import parts, sqlite, tables
from skipstone.catalog.database import Connection, Database, parameter
from skipstone.catalog.history import History
from skipstone.errors import CorruptionError, OperationalError
from skipstone.model.change import Commit
from skipstone.model.names import new_id
from skipstone.model.snapshot import Snapshot
from skipstone.store.local import Identity

LEASE_SECONDS = 120

_lake, _leases = tables.lake, tables.leases
_LAKE = sa.select(_lake)
_VERSION = sa.select(_lake.c.version)
_ADVANCE = sa.update(_lake).values(version=parameter("next"), time=parameter("now"))
_RECORD = sa.insert(tables.history)
_MANIFEST = sa.select(tables.manifests).where(tables.manifests.c.cube_id == parameter("id"))
_EXPIRE = sa.delete(_leases).where(_leases.c.expires < parameter("now"))
_HOLDER = sa.select(_leases.c.holder).where(_leases.c.table_id == parameter("id"))
_GRANT = sa.insert(_leases)
_RELEASE = sa.delete(_leases).where(_leases.c.holder == parameter("id"))


class Catalog:
    def __init__(self, path: Path, read_only: bool) -> None:
        self.database = Database(path, read_only)
        self.history = History(self.database)
        self.last_seen = Snapshot()
        self._lock = threading.Lock()

    def close(self) -> None:
        self.database.close()

    def create(self) -> Identity:
        """Create the tables, unless another process just has."""
        with self.database.connect() as connection:
            sqlite.prepare_new(connection.cursor)
        with self.database.writing() as connection:
            for table in tables.metadata.sorted_tables:
                connection.run(sa.schema.CreateTable(table, if_not_exists=True))
                for index in table.indexes:
                    connection.run(sa.schema.CreateIndex(index, if_not_exists=True))
            if not connection.run(_LAKE):
                identity = Identity(new_id(), tables.FORMAT_VERSION)._asdict()
                connection.run(sa.insert(_lake), **identity, version=0, time=0, purged=0)
        return self.identity()

    def identity(self) -> Identity:
        with self.database.connect() as connection:
            rows = connection.run(_LAKE)
        if not rows:
            path = self.database.path
            raise CorruptionError(f'The catalog "{path}" is damaged: it names no lake.')
        return Identity(rows[0]["uuid"], rows[0]["format_version"])

    def snapshot(self) -> Snapshot:
        """The latest version."""
        with self.database.connect() as connection:
            if connection.value(_VERSION) <= self.last_seen.version:
                return self.last_seen
        with self._lock, self.database.reading() as connection:
            self.last_seen = self._catch_up(connection)[0]
            return self.last_seen

    def commit(self, decide: Callable[[Snapshot], Commit | None]) -> bool:
        """Store what `decide` makes of the latest snapshot. It runs under the write lock."""
        with self.database.writing() as connection:
            latest, last_time = self._catch_up(connection)
            if (commit := decide(latest)) is None:
                return False
            version, now = latest.version + 1, max(time.time_ns() // 1000, last_time + 1)
            connection.run(_ADVANCE, next=version, now=now)
            parts.store(connection, commit, version)
            for line, event in enumerate(commit.events):
                connection.run(_RECORD, version=version, line=line, time=now, **event._asdict())
        with self._lock:
            if version > self.last_seen.version:
                self.last_seen = latest.after(commit.change, version)
        return True

    def manifest(self, cube_id: str) -> tuple[bool, bytes | None]:
        """Whether the cube's files are kept, and its manifest unless that is a file."""
        with self.database.connect() as connection:
            rows = connection.run(_MANIFEST, id=cube_id)
        return bool(rows), rows[0]["body"] if rows else None

    def damage(self) -> list[str]:
        with self.database.connect() as connection:
            return sqlite.damage(connection.cursor)

    @contextmanager
    def lease(self, table_id: str) -> Iterator[bool]:
        """Whether the caller may maintain the table. It saves work; safety does not rest on it."""
        holder, now = new_id(), time.time()
        with self.database.writing() as connection:
            connection.run(_EXPIRE, now=now)
            if granted := connection.value(_HOLDER, id=table_id) is None:
                expires = now + LEASE_SECONDS
                connection.run(_GRANT, table_id=table_id, holder=holder, expires=expires)
        try:
            yield granted
        finally:
            if granted:
                with suppress(OperationalError), self.database.writing() as connection:
                    connection.run(_RELEASE, id=holder)

    def _catch_up(self, connection: Connection) -> tuple[Snapshot, int]:
        """The latest version, and its time."""
        known = self.last_seen  # before the first statement, which fixes what is latest
        [lake] = connection.run(_LAKE)
        return parts.catch_up(connection, known, lake["version"], lake["purged"]), lake["time"]
