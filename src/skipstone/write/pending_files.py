"""Files come first, then the commit. They are removed only when it surely did not happen."""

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
"""VACUUM leaves a file that no commit names for this long."""


class PendingFiles:
    """The folders that a transaction has written."""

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
        self._note(writer.id)
        return writer

    def write_entry(self, table_id: str, body: bytes) -> str:
        """Gives the id of its folder."""
        self._note(folder_id := new_id())
        self._store.create_folder(data_folder(folder_id))
        self._store.write(entry_path(folder_id), body)
        self._store.make_durable(data_folder(folder_id), table_id)
        return folder_id

    def write_summary(
        self, table_id: str, pieces: Iterable[bytes], location: str | None
    ) -> tuple[str, int]:
        """Gives the id of its folder, and its size."""
        self._note(folder_id := f"{location}/{new_id()}" if location else new_id())
        self._store.create_folder(data_folder(folder_id))
        size = self._store.write_pieces(summary_path(folder_id), summary_file(pieces))
        self._store.make_durable(data_folder(folder_id), table_id)
        return folder_id, size

    def claim(self, cubes: Iterable[Cube]) -> None:
        """Cubes with no files of their own, of which the catalog is to keep the manifests."""
        for cube in cubes:
            self._note(cube.id)

    def for_commit(self) -> dict[str, str | None]:
        """Their ids, each with that of its key."""
        if self._ids and time.time() - self._first_written > GRACE_SECONDS / 2:
            raise OperationalError(
                f"A transaction must commit within {GRACE_SECONDS // 7200} hours of writing its "
                "first file, or VACUUM might take that for a leftover. Nothing was stored."
            )
        return {id_: self._store.key_of(data_folder(id_)) for id_ in self._ids}

    def discard(self, but: Container[str | None] = ()) -> None:
        ids, self._ids = self._ids, []
        for folder_id in ids:
            if folder_id not in but:
                self._store.discard(data_folder(folder_id))
            self._store.release(data_folder(folder_id))

    def _note(self, folder_id: str) -> None:
        self._first_written = self._first_written or time.time()
        self._ids.append(folder_id)
