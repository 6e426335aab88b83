"""The catalog's part of VACUUM: it expires old versions, and lists the folders that this frees.

Each *owner* (a table, view or schema) has a retention period, which gives it a *horizon*: its first
version that stays readable. The metadata that only earlier versions have is deleted. So is what no
old version needs: copies, summaries and the stored rows of views that have been replaced.

Horizons move first, and rows are then deleted in batches. A folder is recorded as garbage before
its files are deleted, and forgotten only afterwards. So any step may be the last, and the next
VACUUM finishes the work.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import NamedTuple

import sqlalchemy as sa

from skipstone.catalog.db import commit_times, schema
from skipstone.catalog.db.connection import CatalogConnection, Record, parameter
from skipstone.catalog.db.database import Database
from skipstone.catalog.db.row_checksums import damaged_catalog, with_checksum
from skipstone.catalog.keys import rotation
from skipstone.catalog.versions import publications, serialization, version_store
from skipstone.model.schema.definitions import DEFAULT_RETENTION, Definition, Table

_STAMP_SECONDS = 2 * 86_400
"""How long a commit's stamp is kept: the random number that shows the commit has not been lost.

A transaction that is open for longer may fail to commit.
"""

_history, _horizons, _garbage = schema.history, schema.horizons, schema.garbage
_folders, _definitions, _summaries = schema.folders, schema.definitions, schema.summaries
_cubes, _checkpoints, _commits = schema.cubes, schema.checkpoints, schema.commits
_version, _owner = parameter("version"), parameter("owner")


def _horizon_of(table: sa.Table) -> sa.ScalarSelect[int]:
    return (
        sa.select(_horizons.c.version)
        .where(_horizons.c.owner_id == table.c.owner_id)
        .scalar_subquery()
    )


_OWNERS = (
    sa.select(_definitions)
    .where(_definitions.c.id == _definitions.c.owner_id)
    .order_by(_definitions.c.added)
)
_LAST_CHANGES = (
    sa.select(_history.c.owner_id, sa.func.max(_history.c.version).label("version"))
    .where(_history.c.version <= _version)
    .group_by(_history.c.owner_id)
)
_HORIZONS = sa.select(_horizons)
_CLEAR_HORIZON = sa.delete(_horizons).where(_horizons.c.owner_id == parameter("owner_id"))
_SET_HORIZON = sa.insert(_horizons)
_RAISE_EXPIRED = (
    sa.update(schema.lake).where(schema.lake.c.expired < _version).values(expired=_version)
)

# Entries with files come first, since deleting them makes room. Definitions come last, since an
# owner with no definition loses its horizon.
_DATA_TABLES = (_cubes, _summaries, schema.log, schema.deletion_vectors, schema.refresh_states)
_is_known = _history.c.owner_id.in_(sa.select(_definitions.c.owner_id))
_EXPIRED = {
    table: sa.select(*table.primary_key).where(test).limit(parameter("count"))
    for table, test in [
        *((each, each.c.removed <= _horizon_of(each)) for each in _DATA_TABLES),
        (_checkpoints, _checkpoints.c.version <= _horizon_of(_checkpoints)),
        (_definitions, _definitions.c.removed <= _horizon_of(_definitions)),
        (_history, (_history.c.version < _horizon_of(_history)) | ~_is_known),
        (_horizons, _horizons.c.owner_id.not_in(sa.select(_definitions.c.owner_id))),
    ]
}
_DELETE = {
    table: sa.delete(table).where(*(each == parameter(each.name) for each in table.primary_key))
    for table in _EXPIRED
}

_is_of_a_view = {
    table: table.c.owner_id.in_(sa.select(_definitions.c.id).where(_definitions.c.kind == "view"))
    for table in _DATA_TABLES
}
_is_of_a_copy = (_cubes.c.layout_id != _cubes.c.owner_id) & (_cubes.c.added < _cubes.c.removed)
# Not even a running query needs a summary, so those of a dropped index go at once.
_is_orphan = _summaries.c.index_id.not_in(
    sa.select(_definitions.c.id).where(_definitions.c.removed.is_(None))
)
_SUPERSEDED = {
    table: sa.select(*table.primary_key, table.c.removed).where(test)
    for table, test in [
        (_cubes, (_cubes.c.removed <= _version) & (_is_of_a_copy | _is_of_a_view[_cubes])),
        (_summaries, (_summaries.c.removed <= _version) | _is_orphan),
        *((each, (each.c.removed <= _version) & _is_of_a_view[each]) for each in _DATA_TABLES[2:]),
    ]
}

_logged = sa.select(schema.log.c.folder_id).where(schema.log.c.folder_id.is_not(None))
_UNUSED = sa.select(_folders.c.id).where(
    *(_folders.c.id.not_in(sa.select(each.c.id)) for each in (_cubes, _summaries)),
    _folders.c.id.not_in(_logged),
    _folders.c.id.not_in(sa.select(schema.pins.c.folder_id)),
)
_ADD_GARBAGE = sa.insert(_garbage)
_REMOVE_FOLDER = sa.delete(_folders).where(_folders.c.id == parameter("id"))
_FORGET_STAMPS = sa.delete(_commits).where(_commits.c.version < _version)
_RETAINED = sa.select(_folders.c.id)
_GARBAGE = sa.select(_garbage)
_REMOVE_GARBAGE = sa.delete(_garbage).where(_garbage.c.id == parameter("id"))


class ExpiryScope(NamedTuple):
    """What one VACUUM may remove.

    Attributes:
        last_unread: The last version whose removed entries no running query can still be reading.
        table_id: The only table whose versions expire, or None for all.
        retention: In seconds. If given, it overrides each owner's retention period.
        is_automatic: Whether nobody has asked for it. It then leaves out the tables that have
            `auto_vacuum` off, and expires nothing after `last_unread`.
    """

    last_unread: int
    table_id: str | None = None
    retention: float | None = None
    is_automatic: bool = False


def owners_in(connection: CatalogConnection, scope: ExpiryScope) -> dict[str, Definition]:
    """Return the latest definition of each table, view and schema that the scope has, by id."""
    latest = {row["id"]: row for row in connection.run(_OWNERS)}
    wanted = (row for id_, row in latest.items() if scope.table_id in (None, id_))
    return {
        each.id: each
        for each in map(serialization.read_definition, wanted)
        if not (scope.is_automatic and isinstance(each, Table)) or each.auto_vacuums
    }


def move_horizons(connection: CatalogConnection, scope: ExpiryScope) -> None:
    """Make the expired versions unreadable, and delete the expired publications."""
    periods = {
        id_: _retention_of(owner) if scope.retention is None else scope.retention
        for id_, owner in owners_in(connection, scope).items()
    }
    known = {row["id"] for row in connection.run(_OWNERS)}

    def cutoff_of(owner_id: str) -> int | None:
        if owner_id in periods:
            return commit_times.cutoff(periods[owner_id])
        is_long_gone = owner_id not in known and scope.table_id is None
        return commit_times.cutoff(scope.retention or 0) if is_long_gone else None

    publications.expire(connection, cutoff_of)
    old = {row["owner_id"]: row["version"] for row in connection.run(_HORIZONS)}
    moved = [
        with_checksum(_horizons, row)
        for period in set(periods.values())
        for row in connection.run(_LAST_CHANGES, version=_last_expired(connection, period, scope))
        if periods.get(row["owner_id"]) == period and row["version"] > old.get(row["owner_id"], 0)
    ]
    connection.write(_CLEAR_HORIZON, [{"owner_id": row["owner_id"]} for row in moved])
    connection.write(_SET_HORIZON, moved)
    if highest := max((row["version"] for row in moved), default=0):
        connection.run(_RAISE_EXPIRED, version=highest)
        version_store.note_purged(connection, highest)
    oldest = commit_times.last_version_older_than(connection, _STAMP_SECONDS, _commits)
    connection.run(_FORGET_STAMPS, version=oldest)


def purge(
    connection: CatalogConnection, scope: ExpiryScope, count: int, live: Container[str | None]
) -> bool:
    """Delete up to `count` rows that nothing needs, and list their folders as garbage.

    Return whether there may be more.

    Args:
        live: The ids of the latest version's folders, which only damage can make seem unused.
    """
    left, owners = count, owners_in(connection, scope)
    for table, statement in _SUPERSEDED.items():
        found = connection.run(statement, version=scope.last_unread) if left else []
        rows = [row for row in found if row["owner_id"] in owners][:left]
        version_store.note_purged(connection, max((row.pop("removed") for row in rows), default=0))
        left -= _delete(connection, table, rows)
    for table, statement in _EXPIRED.items():
        left -= _delete(connection, table, connection.run(statement, count=left) if left else [])
    unused = connection.run(_UNUSED)
    if any(row["id"] in live for row in unused):
        raise damaged_catalog("it has lost the record of a cube that is in use")
    for move in (_ADD_GARBAGE, _REMOVE_FOLDER):
        connection.write(move, unused)
    return not left


def garbage_and_retained(connection: CatalogConnection) -> tuple[set[str], set[str]]:
    """Return the ids of the folders to delete, and of those to keep."""
    garbage, retained = ({row["id"] for row in connection.run(q)} for q in (_GARBAGE, _RETAINED))
    return garbage, retained


def forget_garbage(database: Database, ids: Iterable[str]) -> None:
    """Take deleted folders off the garbage list, and destroy the keys that are now unused."""
    rows = [{"id": id_} for id_ in ids]
    database.write(lambda connection: connection.write(_REMOVE_GARBAGE, rows))
    if keyring := database.keyring:
        database.write(lambda connection: rotation.destroy_unused(connection, keyring))


def _delete(connection: CatalogConnection, table: sa.Table, keys: list[Record]) -> int:
    connection.write(_DELETE[table], keys)
    return len(keys)


def _last_expired(connection: CatalogConnection, period: float, scope: ExpiryScope) -> int:
    last = commit_times.last_version_older_than(connection, period)
    return min(last, scope.last_unread) if scope.is_automatic else last


def _retention_of(owner: object) -> float:
    return owner.retention if isinstance(owner, Table) else DEFAULT_RETENTION
