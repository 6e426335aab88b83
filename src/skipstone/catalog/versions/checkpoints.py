"""Chooses and stores checkpoints, which free the files that compaction has replaced.

model/state/undo.py says how a version is read from a checkpoint. That works within a *span* of
versions: those that have one generation of the table, and between which no column was dropped. An
entry is *retired* once a commit has removed it. A checkpoint deletes the retired entries that only
its span has, and adds undo entries. Those have `added` equal to `removed`, so that they belong to
no version, and expire as any others do.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from skipstone.catalog.db import schema
from skipstone.catalog.db.commit_times import FOREVER
from skipstone.catalog.db.connection import CatalogConnection, Record, parameter
from skipstone.catalog.db.database import Database
from skipstone.catalog.db.row_checksums import with_checksum
from skipstone.catalog.versions import serialization, version_store
from skipstone.errors import ConflictError
from skipstone.model.schema.definitions import Table
from skipstone.model.state.cube import Cube
from skipstone.model.state.deletion_vectors import DeletedRows, DeletionVector
from skipstone.model.state.layout import Layout
from skipstone.model.state.wal import WalEntry

_MAX_ENTRIES = 20_000
_READ_COST = 1 / 16  # of a row whose id alone is read, against one that is written

_cubes, _log, _vectors = schema.cubes, schema.log, schema.deletion_vectors
_definitions, _history, _checkpoints = schema.definitions, schema.history, schema.checkpoints
_owner, _start, _end = parameter("owner"), parameter("start"), parameter("end")
_is_own_cube = _cubes.c.layout_id == _cubes.c.owner_id


def _retired(table: sa.Table) -> sa.ColumnElement[bool]:
    """Return the test for a table's own entries that were retired after `start`, up to `end`."""
    is_own = _is_own_cube if table is _cubes else sa.true()
    is_retired = sa.and_(table.c.removed > _start, table.c.removed <= _end)
    return sa.and_(table.c.owner_id == _owner, is_own, is_retired, table.c.added < table.c.removed)


_OWNERS = sa.union(
    sa.select(_cubes.c.owner_id).where(_is_own_cube, _cubes.c.removed <= _end),
    sa.select(_log.c.owner_id).where(_log.c.removed <= _end),
)
_VERSIONS_OF_TABLE = (
    sa.select(_definitions)
    .where(_definitions.c.owner_id == _owner, _definitions.c.kind == "table")
    .order_by(_definitions.c.added)
)
_BOUNDS = [
    sa.select(schema.horizons.c.version).where(schema.horizons.c.owner_id == _owner),
    sa.select(sa.func.max(_checkpoints.c.version)).where(_checkpoints.c.owner_id == _owner),
]
_FIRST_RECORDED = sa.select(sa.func.min(_history.c.version)).where(
    _history.c.owner_id == _owner, _history.c.next_row.is_not(None)
)
_no_bytes, _log_rows = (
    sa.literal_column("0", sa.BigInteger).label("size"),
    _log.c.end_row - _log.c.first_row,
)
_RETIRED_SIZES = sa.union_all(
    sa.select(_cubes.c.added, _cubes.c.removed, _cubes.c.rows, _no_bytes).where(_retired(_cubes)),
    sa.select(_log.c.added, _log.c.removed, _log_rows, _log.c.size).where(_retired(_log)),
)
_ADDED_ROWS = sa.select(_cubes.c.added, _cubes.c.rows).where(
    _cubes.c.owner_id == _owner, _is_own_cube, _cubes.c.added > _start, _cubes.c.added <= _end
)
_RETIRED = [sa.select(table).where(_retired(table)) for table in (_cubes, _log)]
_CHANGED_VECTORS = sa.select(_vectors).where(
    _retired(_vectors)
    | sa.and_(_vectors.c.owner_id == _owner, _vectors.c.added > _start, _vectors.c.added <= _end)
)
_FREE = [
    sa.delete(table).where(_retired(table), table.c.added >= parameter("first"))
    for table in (_cubes, _log, _vectors)
]
_ADD_CHECKPOINT = sa.insert(_checkpoints)


class CheckpointBudget(NamedTuple):
    """The most that one checkpoint may take: rows to write, and bytes of log entries to read."""

    rows: float
    log_bytes: int


class Checkpoint(NamedTuple):
    """A plan to read a table's versions from `start` up to `end` through the version `end`.

    Attributes:
        first_added: Entries that were added before this version stay, since an earlier span has
            them too.
        bounds: The table's horizon and last checkpoint, which must not change before it is stored.
    """

    table_id: str
    start: int
    end: int
    first_added: int
    bounds: tuple[int, ...]

    @property
    def parameters(self) -> Record:
        return {"owner": self.table_id, "start": self.start, "end": self.end}


def tables_with_retired_rows(connection: CatalogConnection, last: int) -> list[str]:
    """Return the ids of the owners with cubes or log entries that were retired by that version."""
    return [row["owner_id"] for row in connection.run(_OWNERS, end=last)]


def next_checkpoint(
    connection: CatalogConnection, table_id: str, last: int, budget: CheckpointBudget
) -> Checkpoint | None:
    """Return the table's next checkpoint up to the version `last`, if one would free anything."""
    horizon, latest = bounds = _bounds(connection, table_id)
    recorded = connection.value(_FIRST_RECORDED, owner=table_id) or FOREVER
    for first, final in _spans(connection.run(_VERSIONS_OF_TABLE, owner=table_id)):
        first = max(first, recorded)
        whole = Checkpoint(
            table_id,
            max(first, horizon, latest),
            min(final, last),
            first * (first > horizon),
            bounds,
        )
        if whole.start < whole.end and (end := _affordable_end(connection, whole, budget)):
            return whole._replace(end=end)
    return None


def retired_entries(connection: CatalogConnection, plan: Checkpoint) -> list[Cube | WalEntry]:
    """Return the cubes and log entries that were retired on the way, the oldest first."""
    cubes, entries = connection.run_together(_RETIRED, **plan.parameters)
    found: list[tuple[int, Cube | WalEntry]] = [
        (row["added"], serialization.read_cube(row)) for row in cubes
    ]
    found += ((row["added"], serialization.read_wal_entry(row)) for row in entries)
    return [entry for _, entry in sorted(found, key=lambda each: each[0])]


def undo_vectors(connection: CatalogConnection, plan: Checkpoint) -> list[DeletionVector]:
    """Return a vector for each commit on the way that deleted rows, with just those rows.

    The stored vectors repeat ids, since a commit's new vector absorbs smaller ones.
    """
    changes: dict[int, tuple[list[DeletionVector], list[DeletionVector]]] = {}
    for row in connection.run(_CHANGED_VECTORS, **plan.parameters):
        for side, version in enumerate((row["added"], row["removed"])):
            if version is not None and plan.start < version <= plan.end:
                vector = serialization.read_deletion_vector(row)
                changes.setdefault(version, ([], []))[side].append(vector)
    found = []
    for version in sorted(changes):
        added, absorbed = map(DeletedRows, changes.pop(version))
        if ids := added.ids() - absorbed.ids():
            found.append(DeletionVector.from_ids(plan.table_id, ids, version))
    return found


def store(
    database: Database,
    connection: CatalogConnection,
    plan: Checkpoint,
    cube: Cube | None,
    vectors: Sequence[DeletionVector],
    key_of_folder: Callable[[str], str | None],
) -> None:
    """Replace the retired entries by these undo entries, in the caller's write transaction."""
    if _bounds(connection, plan.table_id) != plan.bounds:
        raise ConflictError("Another VACUUM has come first.")
    for statement in _FREE:
        connection.run(statement, **plan.parameters, first=plan.first_added)
    for vector in vectors:
        version_store.store_undo(database, connection, vector, vector.deleted_at)
    if cube:
        version_store.store_undo(database, connection, cube, plan.end)
        folder = {"id": cube.id, "manifest": cube.manifest, "key_id": key_of_folder(cube.id)}
        version_store.retain_folder(database, connection, folder, plan.table_id)
    record = {"owner_id": plan.table_id, "version": plan.end, "first_version": plan.start}
    record["undo_rows"] = cube.rows if cube else 0
    connection.write(_ADD_CHECKPOINT, [with_checksum(_checkpoints, record)])
    version_store.note_purged(connection, plan.end)


def _bounds(connection: CatalogConnection, table_id: str) -> tuple[int, ...]:
    return tuple(connection.value(statement, owner=table_id) or 0 for statement in _BOUNDS)


def _spans(rows: list[Record]) -> Iterator[tuple[int, int]]:
    """Yield the first and last version of each span, given the table's definitions in order."""
    tables = [(row, serialization.read_definition(row)) for row in rows]
    first = rows[0]["added"] if rows else 0
    for (row, table), (next_row, successor) in zip(tables, [*tables[1:], ({}, None)], strict=False):
        assert isinstance(table, Table)
        if next_row.get("added") == row["removed"] and _continues(table, successor):
            continue
        if not table.external:
            yield first, (row["removed"] or FOREVER) - 1
        first = next_row.get("added", 0)


def _continues(old: Table, new: object) -> bool:
    """Whether files that are written for the new definition can be read under the old one."""
    if not isinstance(new, Table) or new.generation != old.generation:
        return False
    stored = {(each.id, each.stored_name, each.type) for each in Layout.from_table(new).columns}
    return all((c.id, c.stored_name, c.type) in stored for c in Layout.from_table(old).columns)


def _affordable_end(
    connection: CatalogConnection, whole: Checkpoint, budget: CheckpointBudget
) -> int | None:
    """Return the last version within the budget that retired an entry which can be freed."""
    retired, log_bytes, entries = Counter[int](), Counter[int](), Counter[int]()
    frees = set()
    for row in connection.run(_RETIRED_SIZES, **whole.parameters):
        retired[version := row["removed"]] += row["rows"]
        log_bytes[version] += row["size"]
        entries[version] += 1
        if row["added"] >= whole.first_added:
            frees.add(version)
    if not frees:
        return None
    dropped = retired.copy()
    for row in connection.run(_ADDED_ROWS, **whole.parameters):
        dropped[row["added"]] -= row["rows"]
    end, rows, size, count = None, 0.0, 0, 0
    for version in sorted(retired):
        if dropped[version] > 0:
            rows += dropped[version] + retired[version] * _READ_COST
        size, count = size + log_bytes[version], count + entries[version]
        if rows > budget.rows or (end and (size > budget.log_bytes or count > _MAX_ENTRIES)):
            break
        end = version if version in frees else end
    return end
