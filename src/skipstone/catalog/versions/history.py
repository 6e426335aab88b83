"""Earlier versions. Times are in microseconds since 1970."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import sqlalchemy as sa

from skipstone.catalog.db import commit_times, schema
from skipstone.catalog.db.connection import Record, parameter
from skipstone.catalog.db.database import Database
from skipstone.catalog.versions import serialization, version_store
from skipstone.model.schema.definitions import Relation, Table, View
from skipstone.model.state.cube import Cube
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.state.wal import WalEntry

_history, _definitions = schema.history, schema.definitions
_version, _owner = parameter("version"), parameter("owner")

_LINES = (
    sa.select(_history)
    .where(_history.c.version <= _version)
    .order_by(_history.c.version.desc(), _history.c.line.desc())
)
_LINES_OF = _LINES.where(_history.c.owner_id == _owner)
_LAST_CHANGE = sa.select(sa.func.max(_history.c.version)).where(_history.c.owner_id == _owner)
_WRITES = (
    sa.select(
        _history.c.owner_id,
        sa.func.count().label("commits"),
        sa.func.sum(_history.c.rows_added).label("added"),
        sa.func.sum(_history.c.rows_removed).label("removed"),
    )
    .where(_history.c.time > parameter("time"), _history.c.rows_added + _history.c.rows_removed > 0)
    .group_by(_history.c.owner_id)
)
_HORIZON = sa.select(schema.horizons.c.version).where(schema.horizons.c.owner_id == _owner)
_PURGED = sa.select(schema.lake.c.purged)
_IS_KNOWN = sa.select(sa.func.count()).where(_definitions.c.owner_id == _owner)
_FORMER_RELATIONS = (
    sa.select(_definitions)
    .where(_definitions.c.removed <= _version, _definitions.c.kind != "index")
    .order_by(_definitions.c.removed.desc())
)
_FORMER_CUBES = sa.select(schema.cubes).where(schema.cubes.c.removed.is_not(None))
_FORMER_ENTRIES = sa.select(schema.log).where(
    schema.log.c.removed.is_not(None), schema.log.c.folder_id.is_not(None)
)


class WriteCounts(NamedTuple):
    commits: int = 0
    added: int = 0
    removed: int = 0


class History:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._seen = 0, commit_times.FOREVER
        self._read = lru_cache(maxsize=8)(self._read_table)

    def lines(self, up_to: int, owner_id: str | None) -> list[Record]:
        """The newest first."""
        with self._database.connect() as connection:
            return connection.run(_LINES_OF if owner_id else _LINES, version=up_to, owner=owner_id)

    def last_change(self, owner_id: str) -> int:
        with self._database.connect() as connection:
            return connection.value(_LAST_CHANGE, owner=owner_id) or 0

    def writes_since(self, time: int) -> dict[str, WriteCounts]:
        """By table id."""
        with self._database.connect() as connection:
            rows = connection.run(_WRITES, time=time)
        return {row.pop("owner_id"): WriteCounts(*map(int, row.values())) for row in rows}

    def note_latest(self, version: int) -> None:
        """This version exists by now, whatever time its writer's clock has given it."""
        self._seen = version, commit_times.now()

    def version_at(self, time: int) -> int:
        seen, seen_at = self._seen
        with self._database.connect() as connection:
            return max(commit_times.version_at(connection, time), seen if seen_at <= time else 0)

    def horizon(self, table_id: str) -> int:
        """The table's first version that VACUUM has left."""
        with self._database.connect() as connection:
            return connection.value(_HORIZON, owner=table_id) or 0

    def purged(self) -> int:
        """The first version from which VACUUM has left the history of every table whole."""
        with self._database.connect() as connection:
            return int(connection.value(_PURGED))

    def table_at(self, table_id: str, version: int) -> Snapshot | None:
        """A snapshot of this table alone, or None if the version is before its horizon."""
        snapshot = self._read(table_id, version)
        # Only afterwards, since a horizon moves on in the commit that deletes the parts.
        asked = [_IS_KNOWN, _HORIZON]
        [known], horizons = self._database.read(lambda c: c.run_together(asked, owner=table_id))
        if not any(known.values()):
            return Snapshot()
        return None if horizons and version < horizons[0]["version"] else snapshot

    def dropped_tables(self, latest: Snapshot) -> Iterator[tuple[Table, int]]:
        """Each with its last version, the most recently dropped first."""
        seen = set(latest.definitions.by_id)
        for each, version in self.former_relations(latest):
            if each.id not in seen and isinstance(each, Table):
                seen.add(each.id)
                yield each, version

    def former_relations(self, latest: Snapshot) -> Iterator[tuple[Relation, int]]:
        """Each earlier definition with its last version, the most recent first."""
        with self._database.connect() as connection:
            rows = connection.run(_FORMER_RELATIONS, version=latest.version)
        for row in rows:
            if isinstance(each := serialization.read_definition(row), Table | View):
                yield each, row["removed"] - 1

    def former_parts_with_files(self) -> list[Cube | WalEntry]:
        with self._database.connect() as connection:
            cubes, entries = connection.run(_FORMER_CUBES), connection.run(_FORMER_ENTRIES)
        return [*map(serialization.read_cube, cubes), *map(serialization.read_entry, entries)]

    def _read_table(self, table_id: str, version: int) -> Snapshot:
        return self._database.read(lambda c: version_store.read_past(c, table_id, version))
