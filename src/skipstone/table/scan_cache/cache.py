"""One lake's folder of the scan cache, which processes share.

The folder has a subfolder for each layout. A cache file gets its final name only when it is
complete, and never changes afterwards, so reading takes no lock. Any file may vanish at any time.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shutil
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from skipstone.common.memory_cache import CacheClient, CacheSection
from skipstone.engine.attached import AttachedDatabase
from skipstone.engine.cursor import EngineCursor
from skipstone.errors import DatabaseError, Error, OperationalError
from skipstone.store.backend.base import MARKER, StorageBackend
from skipstone.store.backend.cache_quota import PARTIAL, SCANS, CacheQuota
from skipstone.store.interrupts import check_interrupt
from skipstone.table.scan_cache.cache_file import CacheFile, Source

_LINK = ".lake"  # beside the folder, a symbolic link to a local lake's marker
_FINISHED = re.compile("[0-9a-f]{32}")
_READ_FAILURE = re.compile(
    "Corrupt database file|Serialization Error"
    "|IO Error: .*(Corrupt database file|Could not read |valid DuckDB database)"
)
_SWEEP_SECONDS, _LOCK_POLL_SECONDS = 5, 0.05


class DamagedCacheError(OperationalError):
    """A query met a damaged cache file. That has been removed, so the query can be run again."""


class _Reservation(NamedTuple):
    """Room in the memory cache for the DuckDB of a background fill."""

    nbytes: int


class ScanCache:
    """The cache files of one lake, and their attachments to the DuckDBs of this process.

    DuckDB keeps in memory what it has read of an attached file. So each attachment is an entry of
    the process's memory cache, as large as its file, and is detached when it is evicted.

    Args:
        backend: Where the lake is, which decides the folder.
        is_allowed: False for an encrypted lake, since the files are not encrypted.
    """

    def __init__(
        self, quota: CacheQuota, backend: StorageBackend, caches: CacheClient, is_allowed: bool
    ) -> None:
        self.quota = quota
        self.is_enabled = is_allowed and quota.capacity > 0
        name = hashlib.sha256(os.fsencode(backend.name)).hexdigest()[:32]
        self.folder = f"{quota.folder}/{SCANS}/{name}"
        self._marker = None if backend.is_remote else backend.display_path(MARKER)
        self._swept_at = time.monotonic()
        self._known: dict[str, dict[str, CacheFile]] = {}
        self._attached: CacheSection[AttachedDatabase] = caches.section("scan cache")
        self._reserved: CacheSection[_Reservation] = caches.section("scan cache")

    def files(self, layout_id: str) -> list[CacheFile]:
        """Return the intact files of a layout, the largest first. Remove those that are not."""
        if time.monotonic() > self._swept_at + _SWEEP_SECONDS:
            self._detach_removed()
        known, found = self._known.get(layout_id, {}), {}
        for name in filter(_FINISHED.fullmatch, _names(folder := f"{self.folder}/{layout_id}")):
            with suppress(OSError, ValueError):
                if (file := known.get(name) or CacheFile(f"{folder}/{name}")).use():
                    found[name] = file
            if name not in found:
                _unlink(f"{folder}/{name}")
        if found.keys() != known.keys():
            self._known[layout_id] = found
            self._detach({known[name].path for name in known.keys() - found.keys()})
        return sorted(found.values(), key=lambda each: -each.bytes)

    def attach(self, file: CacheFile, cursor: EngineCursor) -> AttachedDatabase | None:
        """Return the file as a database of the cursor's DuckDB, or None if it cannot be opened."""
        key = cursor.attachments.id, file.path
        try:
            return self._attached.get_or_make(
                key, lambda: cursor.attachments.attach(file.path, file.bytes)
            )
        except DatabaseError as error:
            if _READ_FAILURE.match(str(error)):
                self.remove([file.path])
            return None

    def check_failure(self, error: Error, paths: Sequence[str]) -> None:
        """Raise DamagedCacheError, and remove these files, if reading them caused the error."""
        if paths and _READ_FAILURE.match(str(error)):
            self.remove(paths)
            raise DamagedCacheError(
                "A file of the scan cache was damaged, and has been removed. The lake itself is "
                "not affected. Run the statement again."
            ) from None

    def remove(self, paths: Iterable[str]) -> None:
        for path in (unwanted := set(paths)):
            _unlink(path)
        self._detach(unwanted)

    def keep_only(self, cube_ids: Container[str]) -> None:
        """Remove each file that has rows of any other cube, and the files of deleted lakes.

        A fill that is running is left alone, since it checks its own cubes at its end.
        """
        for link in Path(self.folder).parent.glob(f"*{_LINK}"):
            if not os.path.exists(link):
                shutil.rmtree(link.with_suffix(""), ignore_errors=True)
                _unlink(str(link))
        for layout_id in self._layout_ids():
            self.remove(
                file.path
                for file in self.files(layout_id)
                if any(each.cube_id not in cube_ids for each in file.contents.sources)
            )
        self._detach_removed()
        with suppress(OSError), self.locked(waits=False):
            pass  # which clears the leftovers away

    @contextmanager
    def locked(self, waits: bool) -> Iterator[None]:
        """Hold the lock that a fill needs, and first remove what a killed one has left."""
        lock = os.open(self.folder, os.O_RDONLY)
        try:
            while not _try_lock(lock):
                if not waits:
                    raise BlockingIOError
                check_interrupt()
                time.sleep(_LOCK_POLL_SECONDS)
            for name in _names(self.folder):
                if name.endswith(PARTIAL):
                    shutil.rmtree(f"{self.folder}/{name}", ignore_errors=True)
                with suppress(OSError):  # unless it has files
                    os.rmdir(f"{self.folder}/{name}")
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough, if this process has forked
            os.close(lock)

    def destroy(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def cached_bytes(self, layout_id: str) -> int:
        return sum(file.bytes for file in self.files(layout_id))

    @contextmanager
    def reserving_memory(self, most: int) -> Iterator[int]:
        """Take up to half of the memory cache for a fill, and yield how many bytes that is."""
        self._reserved.put(None, _Reservation(size := min(self._reserved.capacity // 2, most)))
        try:
            yield size
        finally:
            self._reserved.discard(lambda key: True)

    def make_folder(self) -> None:
        """Create the folder, which only its owner may read."""
        for each in (Path(self.quota.folder), Path(self.folder).parent, Path(self.folder)):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._marker:
            with suppress(OSError):
                os.symlink(self._marker, self.folder + _LINK)

    def _layout_ids(self) -> Iterator[str]:
        return (name for name in _names(self.folder) if not name.endswith(PARTIAL))

    def _detach_removed(self) -> None:
        """Detach the files that others have removed. Until then they still take up the disk."""
        self._swept_at = time.monotonic()
        known = [file.path for files in list(self._known.values()) for file in files.values()]
        self._detach({path for path in known if not os.path.exists(path)})

    def _detach(self, paths: Container[str]) -> None:
        if paths:
            self._attached.discard(lambda key: key[1] in paths)


def holder(files: Iterable[CacheFile], source: Source) -> CacheFile | None:
    """Return the first of the cache files that has the rows of this data file."""
    return next((each for each in files if source in each.contents.positions), None)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _unlink(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
