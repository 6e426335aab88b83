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
from functools import partial
from typing import NamedTuple

import sqlalchemy as sa

from skipstone.catalog.admin.principals import PrincipalStore
from skipstone.catalog.admin.read_leases import ReadLeases
from skipstone.catalog.db import commit_times, row_checksums, schema
from skipstone.catalog.db.connection import CatalogConnection, Record, parameter
from skipstone.catalog.db.database import Database
from skipstone.catalog.versions import version_store
from skipstone.catalog.versions.history import History
from skipstone.catalog.versions.snapshot_expiry import garbage_and_retained
from skipstone.common.record_format import RecordFormat
from skipstone.errors import CorruptionError, OperationalError
from skipstone.model.schema.definitions import Table
from skipstone.model.state.change import Commit, HistoryEntry
from skipstone.model.state.snapshot import Snapshot

_log = logging.getLogger("skipstone")

_CHECKED_KEYS = 256

_lake, _commits = schema.lake, schema.commits
_latest = sa.select(sa.func.max(_commits.c.version)).correlate(None).scalar_subquery()
_HEAD = sa.select(_commits).where(_commits.c.version == _latest)
_STAMP = _HEAD.with_only_columns(_commits.c.stamp)
_COMMIT_AT = sa.select(_commits).where(_commits.c.version == parameter("version"))
_LAKE = sa.select(_lake.c.uuid, _lake.c.purged)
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
        self.read_leases = ReadLeases(database)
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
        stamp, head = self.database.poll(_STAMP), self._head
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
            head = {"version": version, "time": time, "stamp": stamp}
            version_store.store(self.database, connection, commit, head)
            history_rows = [
                _history_row({"version": version, "line": line, "time": time}, event, after)
                for line, event in enumerate(commit.history)
            ]
            connection.write(_ADD_HISTORY, history_rows)
            connection.expect(_STAMP, stamp)
        with self._lock:
            if self._head.snapshot is latest:
                self._head = _Head(after.at(version), stamp, time)
        return True

    def has_folder(self, folder_id: str) -> bool:
        """Whether the catalog retains a data folder."""
        with self.database.connect() as connection:
            return version_store.is_retained(connection, folder_id)

    def retained_folders(self) -> set[str]:
        """Return the ids of the data folders that some retained version needs."""
        return self.database.read(garbage_and_retained)[1] | self.snapshot().folder_ids()

    def manifest(self, cube_id: str) -> bytes | None:
        """Return a cube's manifest, or None if it is stored as a file or is not retained."""
        with self.database.connect() as connection:
            rows = connection.run(_FOLDER, id=cube_id)
        return rows[0]["manifest"] if rows else None

    def integrity_problems(self) -> list[str]:
        """Return the problems that the database's own check finds, or that checksums show."""
        with self.database.connect() as connection:
            found = [f"The catalog is damaged: {text}" for text in connection.integrity_problems()]
        try:
            self.database.read(lambda connection: self._catch_up(connection, _Head(Snapshot())))
            for table in (t for t in schema.metadata.sorted_tables if row_checksums.COLUMN in t.c):
                self.database.read(partial(_read_all, table))
        except CorruptionError as error:
            found.append(str(error))
        return found

    def _catch_up(self, connection: CatalogConnection, known: _Head) -> _Head:
        """Load the latest version, incrementally from `known` if that is one of its ancestors.

        `known` must have been seen before the first statement of the connection's transaction.
        """
        start, statements = known.snapshot, [_LAKE, _HEAD, _COMMIT_AT]
        lakes, heads, at_start = connection.run_together(statements, version=start.version)
        if not len(lakes) == len(heads) == 1:
            raise row_checksums.damaged_catalog("it has no latest version")
        [lake], [head] = lakes, heads
        if lake["uuid"] != self.database.lake_id:
            raise OperationalError(f'The catalog "{self.database.name}" is now another lake\'s.')
        if known.stamp is not None and [each["stamp"] for each in at_start] != [known.stamp]:
            # A stamp that is merely missing is no loss: VACUUM deletes the stamps of old versions.
            if at_start or head["version"] < start.version:
                _log.warning(
                    'The catalog "%s" has lost the commit of version %d, and perhaps earlier ones, '
                    "as after a failover or a restore. The lake goes on from what it has now.",
                    self.database.name, start.version,
                )  # fmt: skip
            start, self.history = Snapshot(), History(self.database)
        digest = at_start[0]["digest"] if at_start else 0
        snapshot = version_store.catch_up(connection, start, digest, head, lake["purged"])
        return _Head(snapshot, head["stamp"], head["time"])


def _read_all(table: sa.Table, connection: CatalogConnection) -> None:
    """Read, and so verify, every row of a table, in batches."""
    key = next(iter(table.primary_key))
    keys = [row[key.name] for row in connection.run(sa.select(key).distinct().order_by(key))]
    between = sa.select(table).where(key.between(parameter("first"), parameter("last")))
    for batch in (keys[at : at + _CHECKED_KEYS] for at in range(0, len(keys), _CHECKED_KEYS)):
        connection.run(between, first=batch[0], last=batch[-1])


def _history_row(place: Record, event: HistoryEntry, after: Snapshot) -> Record:
    """Return a line of the history, with the state in which its commit has left a table."""
    row = place | _HISTORY_FORMAT.write(event) | {"next_row": None, "deleted_rows": None}
    if isinstance(table := after.definitions.by_id.get(event.owner_id), Table):
        table_data = after.table_data(table)
        row["next_row"], row["deleted_rows"] = table_data.next_row, table_data.deleted.count
    return row_checksums.with_checksum(schema.history, row)
