"""The entry point to the catalog: it gives snapshots, and makes commits.

A *snapshot* is the lake's metadata at one version. A commit makes the next version, in one database
transaction under the lake's write lock.

A catalog can go back in time, when PostgreSQL fails over or a backup is restored, and then gives
out the same version numbers again. So each commit also has a random *stamp*, and a snapshot is
updated incrementally only if the catalog still has its version with that stamp. Otherwise the
snapshot is read from scratch, and starts a new *lineage*: version numbers may be compared only
within one lineage.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import NamedTuple

import sqlalchemy as sa

from skipstone.catalog.admin.principals import PrincipalStore
from skipstone.catalog.db import commit_times, schema
from skipstone.catalog.db.connection import CatalogConnection, parameter
from skipstone.catalog.db.database import Database
from skipstone.catalog.versions import version_store
from skipstone.catalog.versions.history import History
from skipstone.common.record_format import RecordFormat
from skipstone.errors import OperationalError
from skipstone.model.state.change import Commit, HistoryEntry
from skipstone.model.state.snapshot import Snapshot

_log = logging.getLogger("skipstone")

_lake, _commits = schema.lake, schema.commits
_latest = sa.select(sa.func.max(_commits.c.version)).correlate(None).scalar_subquery()
_HEAD = sa.select(_commits).where(_commits.c.version == _latest)
_STAMP = _HEAD.with_only_columns(_commits.c.stamp)
_STAMP_AT = sa.select(_commits.c.stamp).where(_commits.c.version == parameter("version"))
_LAKE = sa.select(_lake.c.uuid, _lake.c.purged)
_ADD_COMMIT = sa.insert(_commits)
_HISTORY_FORMAT = RecordFormat(
    HistoryEntry, "operation", "owner_id", "name", "rows_added", "rows_removed"
)
_ADD_HISTORY = sa.insert(schema.history)
_FOLDER = sa.select(schema.folders).where(schema.folders.c.id == parameter("id"))


class _Head(NamedTuple):
    """The latest version that a `Catalog` has seen, with the stamp and the time of its commit."""

    snapshot: Snapshot
    stamp: int | None = None
    time: int = 0


class Catalog:
    """One lake's sequence of versions. Threads may share it.

    It caches the latest snapshot that it has seen, and loads only what has changed since.
    """

    def __init__(self, database: Database) -> None:
        self.database = database
        self.history = History(self.database)
        self.principal_store = PrincipalStore(database)
        self._head = _Head(Snapshot())
        self._lock = threading.Lock()

    @property
    def last_seen(self) -> Snapshot:
        """The latest snapshot that has been loaded, without asking the database for a newer one."""
        return self._head.snapshot

    def close(self) -> None:
        self.database.close()

    def snapshot(self) -> Snapshot:
        """Return the latest version. If nothing has changed, this reads only the latest stamp."""
        with self.database.connect() as connection:
            stamp, head = connection.poll(_STAMP), self._head
        if stamp != head.stamp:
            with self._lock:
                head = self._head = self.database.read(lambda c: self._catch_up(c, self._head))
        self.history.note_latest(head.snapshot.version)
        return head.snapshot

    def commit(self, decide: Callable[[Snapshot], tuple[Commit, Snapshot] | None]) -> bool:
        """Store a new version. Return False if there was nothing to commit.

        Args:
            decide: Is called under the write lock, with the latest snapshot. It returns the commit
                and the snapshot with that commit applied, or None if there is nothing to do.
        """
        with self.database.writing() as connection:
            latest, stamp, time = self._head
            if connection.value(_STAMP) != stamp:
                with self._lock:
                    latest, _, time = self._head = self._catch_up(connection, self._head)
            if (decided := decide(latest)) is None:
                return False
            commit, after = decided
            version, stamp, time = (
                latest.version + 1,
                schema.new_stamp(),
                commit_times.next_commit_time(time),
            )
            connection.write(_ADD_COMMIT, [{"version": version, "time": time, "stamp": stamp}])
            version_store.store(self.database, connection, commit, version)
            history_rows = [
                {"version": version, "line": line, "time": time, **_HISTORY_FORMAT.write(event)}
                for line, event in enumerate(commit.history)
            ]
            connection.write(_ADD_HISTORY, history_rows)
            connection.expect(_STAMP, stamp)
        with self._lock:
            if self._head.snapshot is latest:
                self._head = _Head(after.at(version), stamp, time)
        return True

    def folder(self, folder_id: str) -> tuple[bool, bytes | None]:
        """Return whether the catalog retains a data folder, and the manifest of its cube.

        The manifest lists the cube's files and blocks. It is None if the catalog does not have it:
        if the manifest is stored as a file, the folder is not a cube's, or the folder is not
        retained.
        """
        with self.database.connect() as connection:
            rows = connection.run(_FOLDER, id=folder_id)
        return bool(rows), rows[0]["manifest"] if rows else None

    def integrity_problems(self) -> list[str]:
        """Return the problems that the database's own integrity check finds."""
        with self.database.connect() as connection:
            return connection.integrity_problems()

    def _catch_up(self, connection: CatalogConnection, known: _Head) -> _Head:
        """Load the latest version, incrementally from `known` if that is one of its ancestors.

        `known` must have been seen before the first statement of the connection's transaction.
        """
        start, statements = known.snapshot, [_LAKE, _HEAD, _STAMP_AT]
        [lake], [head], stamp_at_start = connection.run_together(statements, version=start.version)
        if lake["uuid"] != self.database.lake_id:
            raise OperationalError(f'The catalog "{self.database.name}" is now another lake\'s.')
        if known.stamp is not None and stamp_at_start != [{"stamp": known.stamp}]:
            # A stamp that is merely missing is no loss: VACUUM deletes the stamps of old versions.
            if stamp_at_start or head["version"] < start.version:
                _log.warning(
                    'The catalog "%s" has lost the commit of version %d, and perhaps earlier ones, '
                    "as after a failover or a restore. The lake goes on from what it has now.",
                    self.database.name, start.version,
                )  # fmt: skip
            start, self.history = Snapshot(), History(self.database)
        snapshot = version_store.catch_up(connection, start, head["version"], lake["purged"])
        return _Head(snapshot, head["stamp"], head["time"])
