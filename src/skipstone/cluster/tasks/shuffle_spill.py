"""Spills shuffle objects, which hold a distributed job's intermediate rows, to the lake.

Ray itself spills from memory to the local disk. An object goes to the lake instead once this
process has produced over `spill_size` bytes for the job or, without that setting, once the disk is
nearly full. A read-only connection never spills to the lake.
"""

from __future__ import annotations

import shutil
from contextlib import suppress
from pathlib import Path

from skipstone.cluster.tasks.shuffle_data import SpilledObject
from skipstone.common.identifiers import new_id
from skipstone.errors import Error
from skipstone.store.backend.base import SPILL
from skipstone.store.config import StorageContext, cache_folder

_FULL_DISK = 0.9  # a little before Ray gives up


class ShuffleSpill:
    """One process's spilling for one job. All the job's processes share a folder in the lake."""

    def __init__(self, storage: StorageContext, job_id: str) -> None:
        self._storage, self._folder = storage, f"{SPILL}{job_id}"
        self._stored_bytes, self._is_used = 0, False

    def spill_if_full(self, data: bytes) -> SpilledObject | None:
        """Write the object to the lake if there is no room for it here. Otherwise return None."""
        self._stored_bytes += len(data)
        if self._storage.options.read_only or self._has_room():
            return None
        self._is_used, path = True, f"{self._folder}/{new_id()}"
        self._storage.backend.put(path, len(data), [bytes(data)])
        return SpilledObject(path, len(data))

    def clear(self, after_worker_failure: bool = False) -> None:
        """Delete the job's folder, if this process has spilled.

        Args:
            after_worker_failure: Delete the folder in any case, since a dead worker cannot.
        """
        if self._is_used or after_worker_failure:
            with suppress(Error):  # VACUUM deletes what is left
                self._storage.backend.delete_folders(
                    self._storage.backend.list_folders([self._folder])
                )

    def _has_room(self) -> bool:
        if (budget := self._storage.spill_bytes) is not None:
            return self._stored_bytes <= budget
        folder = cache_folder(self._storage.options.cache_dir)
        disk = shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents))))
        return disk.free > (1 - _FULL_DISK) * disk.total
