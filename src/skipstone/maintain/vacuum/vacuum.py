"""VACUUM: deletes the files that no retained version needs, and those of killed writers.

It expires old versions, and makes checkpoints for those that stay. It also rotates the encryption
keys that are due, and updates published tables' Iceberg metadata.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TypeVar

from skipstone.catalog.db.connection import CatalogConnection, DiskFullError
from skipstone.catalog.versions import checkpoints, snapshot_expiry
from skipstone.catalog.versions.checkpoints import CheckpointBudget
from skipstone.catalog.versions.snapshot_expiry import ExpiryScope
from skipstone.engine.engine import Engine
from skipstone.maintain.compaction.compactor import deferred_on_failure
from skipstone.maintain.iceberg_metadata import write_metadata_files
from skipstone.maintain.rekey import rotate_if_due
from skipstone.maintain.vacuum.checkpointing import make_checkpoint
from skipstone.model.schema.definitions import Table
from skipstone.store.backend.base import FolderListing, data_folder
from skipstone.table.lake import Lake
from skipstone.write.pending_files import GRACE_SECONDS

T = TypeVar("T")

_BATCH_ROWS = 20_000  # of the catalog, deleted in one transaction
_STEP_FOLDERS = 2000
_MAX_LOG_BYTES = 64 << 20


class Vacuum:
    """One VACUUM, which runs either to its end or for one bounded step.

    The catalog gives the files up before any is deleted, so an interruption leaves only garbage.

    Args:
        table_id, retention, is_automatic: As in `ExpiryScope`.

    Attributes:
        deleted: The size of each file that it has deleted, by its path.
    """

    def __init__(
        self,
        lake: Lake,
        engine: Engine,
        table_id: str | None = None,
        retention: float | None = None,
        is_automatic: bool = False,
    ) -> None:
        self.deleted: dict[str, int] = {}
        self._lake, self._engine, self._database = lake, engine, lake.catalog.database
        last_unread = self._database.read(lake.catalog.read_leases.last_unread)
        self._scope = ExpiryScope(last_unread, table_id, retention, is_automatic)
        self._batch_rows, self._is_short_of_space = _BATCH_ROWS, False

    def run(self) -> dict[str, int]:
        """Do all of the work, and return `deleted`."""
        self._write(partial(snapshot_expiry.move_horizons, scope=self._scope))
        self._purge_all()
        while self._checkpoint(math.inf):
            self._purge_all()
        self._delete(self._leftovers())
        self._erase_from_cache()
        rotate_if_due(self._lake)
        self._reclaim_space()
        self._database.refill_reserve()
        return self.deleted

    def step(self, rows: float) -> bool:
        """Do some of the work, in which at most `rows` rows are written. Return if more is left."""
        self._write(partial(snapshot_expiry.move_horizons, scope=self._scope))
        has_more = self._checkpoint(rows)
        has_more |= self._write(self._purge)
        has_more |= self._delete_garbage(_STEP_FOLDERS)
        self._reclaim_space()
        self._database.refill_reserve()
        return has_more

    def dry_run(self) -> dict[str, int]:
        """Return the sizes of the files that have expired, by path. Checkpoints may free more."""
        with self._database.writing() as connection:
            snapshot_expiry.move_horizons(connection, self._scope)
            while self._purge(connection):
                pass
            garbage, _ = snapshot_expiry.garbage_and_retained(connection)
            connection.rollback()
        return _sizes((self._listed(garbage) | self._leftovers()).values())

    def _checkpoint(self, rows: float) -> bool:
        """Make a checkpoint for some table. Return False if none is due."""
        lake, last = self._lake, self._scope.last_unread
        with self._database.reading() as connection:
            owners = snapshot_expiry.owners_in(connection, self._scope)
            ids = checkpoints.tables_with_retired_rows(connection, last)
        budget = CheckpointBudget(rows, min(_MAX_LOG_BYTES, lake.storage.memory.cache_bytes // 2))
        for table in (each for id_ in ids if isinstance(each := owners.get(id_), Table)):
            with deferred_on_failure(table):
                if make_checkpoint(lake, self._engine, table.id, last, budget):
                    return True
        return False

    def _purge_all(self) -> None:
        has_more = True
        while has_more:
            has_more = self._write(self._purge)
            self._delete_garbage(None)
            if self._is_short_of_space:
                self._reclaim_space()

    def _purge(self, connection: CatalogConnection) -> bool:
        live = self._lake.catalog.snapshot().folder_ids()
        return snapshot_expiry.purge(connection, self._scope, self._batch_rows, live)

    def _delete_garbage(self, most: int | None) -> bool:
        """Delete the folders that the catalog has given up. Return whether some are left."""
        garbage, _ = self._database.read(snapshot_expiry.garbage_and_retained)
        ids = list(islice(garbage, most))
        write_metadata_files(self._lake)
        self._delete(self._listed(ids))
        if ids:
            self._erase_from_cache()
        with suppress(DiskFullError):  # the next VACUUM finds them gone
            snapshot_expiry.forget_garbage(self._database, ids)
        return len(ids) < len(garbage)

    def _erase_from_cache(self) -> None:
        self._lake.shared.scan_cache.keep_only(self._lake.catalog.retained_folders())

    def _leftovers(self) -> dict[str, FolderListing]:
        """Return the folders that the catalog does not know, and no writer can still commit.

        They are never deleted unasked: the catalog may be a backup that was restored by mistake.
        """
        if self._scope.table_id or self._scope.is_automatic:
            return {}
        found = self._lake.store.backend.list_folders(None)
        garbage, retained = self._database.read(snapshot_expiry.garbage_and_retained)
        live = self._lake.catalog.snapshot().folder_ids()
        known, oldest = (
            set(map(data_folder, garbage | retained | live)),
            time.time() - GRACE_SECONDS,
        )
        return {
            name: each
            for name, each in found.items()
            if name not in known and each.modified < oldest
        }

    def _listed(self, ids: Collection[str]) -> dict[str, FolderListing]:
        return self._lake.store.backend.list_folders(sorted(map(data_folder, ids)))

    def _delete(self, folders: dict[str, FolderListing]) -> None:
        self._lake.store.backend.delete_folders(folders)
        self.deleted |= _sizes(folders.values())

    def _write(self, work: Callable[[CatalogConnection], T]) -> T:
        """Run a write transaction. On a full disk, use the reserve, and then smaller batches."""
        while True:
            try:
                return self._database.write(work)
            except DiskFullError:
                self._is_short_of_space = True
                if not self._database.release_reserve(is_for_vacuum=True):
                    if self._batch_rows == 1:
                        raise
                    self._batch_rows = max(self._batch_rows // 4, 1)
                self._reclaim_space()

    def _reclaim_space(self) -> None:
        with suppress(DiskFullError), self._database.connect() as connection:
            connection.reclaim_space()


def _sizes(folders: Collection[FolderListing]) -> dict[str, int]:
    return {path: size for folder in folders for path, size in folder.sizes.items()}
