"""Ray moves parcels from memory to its disk. Those for which that has no room go to the lake."""

from __future__ import annotations

import shutil
from contextlib import suppress
from pathlib import Path

from skipstone.cluster.tasks.shuffle_data import Spilled
from skipstone.common.identifiers import new_id
from skipstone.errors import Error
from skipstone.store.backend.base import SPILL
from skipstone.store.config import StorageContext, cache_folder

_FULL_DISK = 0.9  # a little before Ray gives up


class ShuffleSpill:
    """One process's part in the folder of a job."""

    def __init__(self, storage: StorageContext, job_id: str) -> None:
        self._storage, self._folder = storage, f"{SPILL}{job_id}"
        self._stored_bytes, self._is_used = 0, False

    def take(self, data: bytes) -> Spilled | None:
        self._stored_bytes += len(data)
        if self._storage.settings.read_only or self._has_room():
            return None
        self._is_used, path = True, f"{self._folder}/{new_id()}"
        self._storage.place.put(path, len(data), [bytes(data)])
        return Spilled(path, len(data))

    def clear(self, for_deleted_rows: bool = False) -> None:
        """`for_the_dead` workers, it looks even if this process has put nothing there."""
        if self._is_used or for_deleted_rows:
            with suppress(Error):  # VACUUM takes what is left
                self._storage.place.delete(self._storage.place.folders([self._folder]))

    def _has_room(self) -> bool:
        if (budget := self._storage.spill_bytes) is not None:
            return self._stored_bytes <= budget
        folder = cache_folder(self._storage.settings.cache_dir)
        disk = shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents))))
        return disk.free > (1 - _FULL_DISK) * disk.total
