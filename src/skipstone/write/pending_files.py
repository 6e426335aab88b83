"""Tracks the files that a transaction has written and not yet committed.

Each cube, summary or large log entry has a folder of its own. The folders that no commit may name
are removed when the transaction ends. After a crash, VACUUM removes them.
"""

from __future__ import annotations

import time
from collections.abc import Container, Iterable
from typing import TYPE_CHECKING

from skipstone.common.identifiers import new_id
from skipstone.errors import OperationalError
from skipstone.model.schema.partitions import Partition
from skipstone.model.state.cube import Cube
from skipstone.model.state.layout import Layout
from skipstone.store.backend.base import data_folder
from skipstone.store.store import Store
from skipstone.table.caches.summary_files import summary_file, summary_path
from skipstone.table.format.manifest import entry_path

if TYPE_CHECKING:
    from skipstone.table.writer.cube_writer import CubeWriter

GRACE_SECONDS = 48 * 3600
"""For this long, VACUUM spares a file that no commit names, since it may be pending.

A transaction must commit within half of this time from writing its first file.
"""


class PendingFiles:
    """The folders that one transaction has written.

    Files are made durable before the commit that names them. They are removed only when that commit
    surely did not happen.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._ids: list[str] = []
        self._first_written = 0.0

    def writer(
        self, layout: Layout, stores_ids: bool, partition: Partition = (), id_: str | None = None
    ) -> CubeWriter:
        from skipstone.table.writer.cube_writer import (
            CubeWriter,  # slow to import, and queries need none
        )

        writer = CubeWriter(self._store, layout, stores_ids, partition, id_)
        self._track(writer.id)
        return writer

    def write_entry(self, table_id: str, body: bytes) -> str:
        """Store a log entry's body as a durable file, and return the id of its folder."""
        self._track(folder_id := new_id())
        self._store.create_folder(data_folder(folder_id))
        self._store.write(entry_path(folder_id), body)
        self._store.make_durable(data_folder(folder_id), table_id)
        return folder_id

    def write_summary(
        self, table_id: str, pieces: Iterable[bytes], location: str | None
    ) -> tuple[str, int]:
        """Store a summary as a durable file, and return the id of its folder and its size."""
        self._track(folder_id := f"{location}/{new_id()}" if location else new_id())
        self._store.create_folder(data_folder(folder_id))
        size = self._store.write_chunks(summary_path(folder_id), summary_file(pieces))
        self._store.make_durable(data_folder(folder_id), table_id)
        return folder_id, size

    def claim(self, cubes: Iterable[Cube]) -> None:
        """Track cubes with no files of their own, so that the catalog keeps their manifests."""
        for cube in cubes:
            self._track(cube.id)

    def for_commit(self) -> dict[str, str | None]:
        """Return the id of each folder's encryption key, or None for none, by the folder's id.

        Raise if it is too late to commit.
        """
        if self._ids and time.time() - self._first_written > GRACE_SECONDS / 2:
            raise OperationalError(
                f"A transaction must commit within {GRACE_SECONDS // 7200} hours of writing its "
                "first file, or VACUUM might take that for a leftover. Nothing was stored."
            )
        return {id_: self._store.folder_key_id(data_folder(id_)) for id_ in self._ids}

    def discard(self, but: Container[str | None] = ()) -> None:
        """Remove the folders, except those with an id in `but`, and stop tracking them all."""
        ids, self._ids = self._ids, []
        for folder_id in ids:
            if folder_id not in but:
                self._store.discard(data_folder(folder_id))
            self._store.release(data_folder(folder_id))

    def _track(self, folder_id: str) -> None:
        self._first_written = self._first_written or time.time()
        self._ids.append(folder_id)
