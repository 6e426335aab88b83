"""The catalog's part of VACUUM: it expires old versions, and lists the folders that this frees.

Each *owner* (a table, view or schema) has a retention period, which gives it a *horizon*: its first
version that stays readable. The metadata that only earlier versions have is deleted.

A folder is recorded as garbage before its files are deleted, and forgotten only afterwards. So the
next VACUUM finishes the work of one that was cut short.
"""

from __future__ import annotations

from collections.abc import Iterable

import sqlalchemy as sa

from skipstone.catalog.db import commit_times, schema
from skipstone.catalog.db.connection import CatalogConnection, parameter
from skipstone.catalog.db.database import Database
from skipstone.catalog.keys import rotation
from skipstone.catalog.versions import publications, serialization
from skipstone.model.schema.definitions import DEFAULT_RETENTION, Table

_STAMP_SECONDS = 2 * 86_400
"""How long a commit's stamp is kept: the random number that shows the commit has not been lost.

A transaction that is open for longer may fail to commit.
"""

_history, _horizons, _garbage = schema.history, schema.horizons, schema.garbage
_folders, _definitions, _summaries = schema.folders, schema.definitions, schema.summaries
_version, _owner = parameter("version"), parameter("owner")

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
_PURGES = [
    sa.delete(table).where(table.c.removed <= _version, table.c.owner_id == _owner)
    for table in schema.VERSIONED_TABLES
]
_CLEAR_HORIZON = sa.delete(_horizons).where(_horizons.c.owner_id == _owner)
_SET_HORIZON = sa.insert(_horizons).values(owner_id=_owner, version=_version)
_RAISE_PURGED = (
    sa.update(schema.lake).where(schema.lake.c.purged < _version).values(purged=_version)
)
_own_horizon = sa.select(_horizons.c.version).where(_horizons.c.owner_id == _history.c.owner_id)
_TRIM_HISTORY = [
    sa.delete(_history).where(_history.c.version < _own_horizon.scalar_subquery()),
    *(
        sa.delete(table).where(table.c.owner_id.not_in(sa.select(_definitions.c.owner_id)))
        for table in (_history, _horizons)
    ),
]
_logged = sa.select(schema.log.c.folder_id).where(schema.log.c.folder_id.is_not(None))
_is_unused = sa.and_(
    *(_folders.c.id.not_in(sa.select(each.c.id)) for each in (schema.cubes, _summaries)),
    _folders.c.id.not_in(_logged),
    _folders.c.id.not_in(sa.select(schema.pins.c.folder_id)),
)
# No version needs a summary, so those of a dropped index are not retained.
_is_orphan = _summaries.c.index_id.not_in(
    sa.select(_definitions.c.id).where(_definitions.c.removed.is_(None))
)
_ORPHANS = (
    sa.select(_summaries.c.owner_id, sa.func.max(_summaries.c.removed).label("version"))
    .where(_is_orphan)
    .group_by(_summaries.c.owner_id)
)
_PURGE_ORPHANS = sa.delete(_summaries).where(_is_orphan, _summaries.c.owner_id == _owner)
_MOVE_TO_GARBAGE = [
    sa.insert(_garbage).from_select(["id"], sa.select(_folders.c.id).where(_is_unused)),
    sa.delete(_folders).where(_is_unused),
]
_commits = schema.commits
_FORGET_STAMPS = sa.delete(_commits).where(_commits.c.version < _version)
_RETAINED = sa.select(_folders.c.id)
_GARBAGE = sa.select(_garbage)
_REMOVE_GARBAGE = sa.delete(_garbage).where(_garbage.c.id == parameter("id"))


def expire(
    database: Database, table_id: str | None, retention: float | None, dry_run: bool
) -> tuple[set[str], set[str]]:
    """Delete the expired versions. Return the ids of the folders to delete, and of those to keep.

    Args:
        table_id: The only table whose versions expire, or None for all.
        retention: In seconds. If given, it overrides each owner's retention period.
        dry_run: Roll the changes back.
    """
    with database.writing() as connection:
        periods = _retention_periods(connection, retention)

        def cutoff_of(owner_id: str) -> int | None:
            period = periods.get(owner_id, retention or 0)  # a table that is long gone has none
            return commit_times.cutoff(period) if table_id in (None, owner_id) else None

        publications.expire(connection, cutoff_of)
        horizons = [
            {"owner": owner_id, "version": version}
            for owner_id, version in _horizons_for(connection, periods).items()
            if table_id in (None, owner_id)
        ]
        for statement in (*_PURGES, _CLEAR_HORIZON, _SET_HORIZON, _RAISE_PURGED):
            connection.write(statement, horizons)
        orphans = [
            {"owner": row["owner_id"], "version": row["version"]}
            for row in connection.run(_ORPHANS)
            if table_id in (None, row["owner_id"])
        ]
        for statement in (_PURGE_ORPHANS, _RAISE_PURGED):
            connection.write(statement, orphans)
        for statement in (*_TRIM_HISTORY, *_MOVE_TO_GARBAGE):
            connection.run(statement)
        old = commit_times.last_version_older_than(connection, _STAMP_SECONDS, _commits)
        connection.run(_FORGET_STAMPS, version=old)
        garbage, retained = (
            {row["id"] for row in connection.run(q)} for q in (_GARBAGE, _RETAINED)
        )
        if dry_run:
            connection.rollback()
    return garbage, retained


def forget_garbage(database: Database, ids: Iterable[str]) -> None:
    """Take deleted folders off the garbage list, destroy unused keys, and shrink the catalog."""
    rows = [{"id": id_} for id_ in ids]
    database.write(lambda connection: connection.write(_REMOVE_GARBAGE, rows))
    if keyring := database.keyring:
        database.write(lambda connection: rotation.destroy_unused(connection, keyring))
    with database.connect() as connection:
        connection.reclaim_space()


def _retention_periods(connection: CatalogConnection, retention: float | None) -> dict[str, float]:
    """Return the retention in seconds of each table, view and schema, by id."""
    latest = {row["id"]: row for row in connection.run(_OWNERS)}
    return {
        id_: _retention_of(serialization.read_definition(row)) if retention is None else retention
        for id_, row in latest.items()
    }


def _horizons_for(connection: CatalogConnection, periods: dict[str, float]) -> dict[str, int]:
    """Return each owner's new horizon: its last change that is older than its retention."""
    return {
        row["owner_id"]: row["version"]
        for period in set(periods.values())
        for row in connection.run(
            _LAST_CHANGES, version=commit_times.last_version_older_than(connection, period)
        )
        if periods.get(row["owner_id"]) == period
    }


def _retention_of(owner: object) -> float:
    return owner.retention if isinstance(owner, Table) else DEFAULT_RETENTION
