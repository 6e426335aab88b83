"""Reads earlier versions of the lake, for time travel, SHOW HISTORY and checks.

Times are in microseconds since 1970. An *owner* is a table, view or schema, each of which has a
history of its own. A table's *horizon* is its first version that VACUUM has retained.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import sqlalchemy as sa

from skipstone.catalog.db import commit_times, schema
from skipstone.catalog.db.connection import CatalogConnection, Record, parameter
from skipstone.catalog.db.database import Database
from skipstone.catalog.versions import serialization
from skipstone.catalog.versions.past_tables import PastTable, read_past
from skipstone.common.lru import LruCache
from skipstone.model.schema.definitions import Relation, Table, View
from skipstone.model.state.cube import Cube
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.state.wal import WalEntry

_MAX_CACHED_TABLES = 8

_history, _definitions = schema.history, schema.definitions
_version, _owner = parameter("version"), parameter("owner")

_ROWS = (
    sa.select(_history)
    .where(_history.c.version <= _version)
    .order_by(_history.c.version.desc(), _history.c.line.desc())
)
_ROWS_OF_OWNER = _ROWS.where(_history.c.owner_id == _owner)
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
_HORIZON = sa.select(schema.horizons).where(schema.horizons.c.owner_id == _owner)
_MARKS = sa.select(schema.lake.c.purged, schema.lake.c.expired)
_IS_KNOWN = sa.select(sa.func.count()).where(_definitions.c.owner_id == _owner)
_BOUNDS = [_IS_KNOWN, _HORIZON, _MARKS]
_FIRST_TIME = sa.select(_history.c.time).order_by(_history.c.version).limit(1)
_next_version = sa.select(sa.func.min(_history.c.version)).where(_history.c.version > _version)
_AROUND = sa.select(_history).where(
    _history.c.version.between(
        _version, sa.func.coalesce(_next_version.correlate(None).scalar_subquery(), _version)
    )
)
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
    """How many commits changed a table's rows, and how many rows they added and removed."""

    commits: int = 0
    added: int = 0
    removed: int = 0


class History:
    """Queries of a lake's past. Each answers from what VACUUM has retained."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._latest_seen = 0, commit_times.FOREVER
        self._past: LruCache[tuple[str, int, int], PastTable] = LruCache(_MAX_CACHED_TABLES)

    def rows(self, up_to: int, owner_id: str | None) -> list[Record]:
        """Return the history rows up to a version, newest first; only one owner's, if given."""
        with self._database.connect() as connection:
            return connection.run(
                _ROWS_OF_OWNER if owner_id else _ROWS, version=up_to, owner=owner_id
            )

    def last_change(self, owner_id: str) -> int:
        """Return the last version in which a table, view or schema changed, or 0."""
        with self._database.connect() as connection:
            return connection.value(_LAST_CHANGE, owner=owner_id) or 0

    def writes_since(self, time: int) -> dict[str, WriteCounts]:
        """Return the counts of the writes after this time, by table id."""
        with self._database.connect() as connection:
            rows = connection.run(_WRITES, time=time)
        return {row.pop("owner_id"): WriteCounts(*map(int, row.values())) for row in rows}

    def note_latest(self, version: int) -> None:
        """Record that this version exists by now, so `version_at` gives none older from now on.

        Its writer's clock may have given it a time in the future.
        """
        self._latest_seen = version, commit_times.now()

    def version_at(self, time: int) -> int:
        """Return the version that was the latest at this time, or 0 if there was none."""
        seen, seen_at = self._latest_seen
        with self._database.connect() as connection:
            found = commit_times.version_at(connection, time)
            connection.run(_AROUND, version=found)  # verifies the times that have decided it
        return max(found, seen if seen_at <= time else 0)

    def horizon(self, table_id: str) -> int:
        """Return the table's first version that VACUUM has retained, or 0 if none is recorded."""
        with self._database.connect() as connection:
            return max(
                (row["version"] for row in connection.run(_HORIZON, owner=table_id)), default=0
            )

    def purged_version(self) -> int:
        """Return the first version from which VACUUM has freed nothing, not even of an index."""
        with self._database.connect() as connection:
            return int(connection.run(_MARKS)[0]["purged"])

    def expired_version(self) -> int:
        """Return the first version from which VACUUM has retained every table's whole history."""
        with self._database.connect() as connection:
            return int(connection.run(_MARKS)[0]["expired"])

    def is_older_than(self, seconds: float) -> bool:
        """Whether the first commit that the history has is at least this old."""
        with self._database.connect() as connection:
            first = connection.value(_FIRST_TIME)
        return first is not None and first <= commit_times.cutoff(seconds)

    def table_at(self, table_id: str, version: int) -> Snapshot | None:
        """Return a snapshot of this table alone, or None if the version is before its horizon.

        The snapshot is empty if the catalog knows no such table.
        """
        found = self.past_table(table_id, version)
        return found and found.snapshot

    def past_table(self, table_id: str, version: int) -> PastTable | None:
        """Like `table_at`, with the checkpoint from which the snapshot was made."""

        def read(connection: CatalogConnection) -> PastTable | None:
            [known], horizons, [lake] = connection.run_together(_BOUNDS, owner=table_id)
            if not any(known.values()):
                return PastTable(Snapshot())
            if horizons and version < horizons[0]["version"]:
                return None
            key = table_id, version, lake["purged"]  # a purge may have freed its files
            return self._past.get_or_make(key, lambda: read_past(connection, table_id, version))

        return self._database.read(read)

    def dropped_tables(self, latest: Snapshot) -> Iterator[tuple[Table, int]]:
        """Yield each dropped table with its last version, the most recently dropped first."""
        seen = set(latest.definitions.by_id)
        for each, version in self.former_relations(latest):
            if each.id not in seen and isinstance(each, Table):
                seen.add(each.id)
                yield each, version

    def former_relations(self, latest: Snapshot) -> Iterator[tuple[Relation, int]]:
        """Yield each past definition of a table or view with its last version, newest first."""
        with self._database.connect() as connection:
            rows = connection.run(_FORMER_RELATIONS, version=latest.version)
        for row in rows:
            if isinstance(each := serialization.read_definition(row), Table | View):
                yield each, row["removed"] - 1

    def former_entries_with_files(self) -> list[Cube | WalEntry]:
        """Return the cubes and log entries that have files, and are only in earlier versions."""
        with self._database.connect() as connection:
            cubes, entries = connection.run(_FORMER_CUBES), connection.run(_FORMER_ENTRIES)
        return [*map(serialization.read_cube, cubes), *map(serialization.read_wal_entry, entries)]
