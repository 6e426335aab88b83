"""Room for scratch files: a nameless local file up to a budget, and then the lake's bucket."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import time
import weakref
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import IO

from skipstone.common.identifiers import new_id
from skipstone.errors import Error, OperationalError
from skipstone.store.backend.base import SPILL, StorageBackend
from skipstone.store.backend.disk import explained

SEGMENT_BYTES = 8 << 20

_SHARE_OF_THE_DISK = 0.8
_SWEEP_SECONDS = 2
_HEARTBEAT_SECONDS = 3600


class ScratchChunk:
    """`used` bytes of it have been given out."""

    used = 0

    def write(self, offset: int, data: bytes | memoryview) -> None:
        raise NotImplementedError

    def read(self, offset: int, count: int) -> bytes:
        raise NotImplementedError


class _Slot(ScratchChunk):
    def __init__(self, file: IO[bytes], number: int, folder: Path) -> None:
        self._file, self._first, self._folder = file, number * SEGMENT_BYTES, folder

    def write(self, offset: int, data: bytes | memoryview) -> None:
        with explained("spill to", self._folder):
            view, at = memoryview(data), self._first + offset
            while view:
                count = os.pwrite(self._file.fileno(), view, at)
                view, at = view[count:], at + count

    def read(self, offset: int, count: int) -> bytes:
        with explained("read spilled data in", self._folder):
            return os.pread(self._file.fileno(), count, self._first + offset)


class _Object(ScratchChunk):
    """It is in memory until it is full and has been uploaded."""

    def __init__(self, place: StorageBackend, path: str) -> None:
        self._place, self._path = place, path
        self._held: bytearray | None = bytearray()

    def write(self, offset: int, data: bytes | memoryview) -> None:
        assert self._held is not None and offset == len(self._held)
        self._held += data

    def upload(self) -> None:
        self._place.put(self._path, self.used, [bytes(self._held or b"")])
        self._held = None

    def read(self, offset: int, count: int) -> bytes:
        if (held := self._held) is not None:
            return bytes(held[offset : offset + count])
        return self._place.read(self._path, self.used, offset, offset + count, afresh=True)


class ScratchAllocator:
    """With no `budget`, it may take most of the free disk. With no `overflow`, that is all."""

    def __init__(self, folder: Path, budget: int | None, overflow: StorageBackend | None) -> None:
        self._folder, self._budget, self._overflow = folder, budget, overflow
        self._file: IO[bytes] | None = None
        self._slots = 0
        self._current: ScratchChunk | None = None
        self._lock = threading.Lock()
        # The collector adds to these at any point, so it can take no lock.
        self._free, self._deleted = deque[int](), deque[str]()
        self._name, self._objects = f"{SPILL}{new_id()}", 0
        self._is_closed = threading.Event()

    @property
    def is_used(self) -> bool:
        return self._slots > 1 or self._objects > 0

    def append(self, data: bytes | memoryview) -> tuple[ScratchChunk, int]:
        with self._lock:
            segment, full = self._current, None
            if segment is None or segment.used + len(data) > SEGMENT_BYTES:
                segment, full = self._new_segment(), segment
                self._current = segment
            offset, segment.used = segment.used, segment.used + len(data)
            if isinstance(segment, _Object):
                segment.write(offset, data)
        if isinstance(segment, _Slot):
            segment.write(offset, data)
        if isinstance(full, _Object):
            full.upload()
        return segment, offset

    def close(self) -> None:
        self._is_closed.set()
        if self._file:
            self._file.close()
        if self._overflow and self._objects:
            with suppress(Error):  # VACUUM takes what is left
                paths = [f"{self._name}/{number}" for number in range(self._objects + 1)]
                self._overflow.delete_files(paths)

    def _new_segment(self) -> ScratchChunk:
        if self._file is None:
            with explained("spill to", self._folder):
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
                if self._budget is None:
                    self._budget = int(shutil.disk_usage(self._folder).free * _SHARE_OF_THE_DISK)
        if len(self._free) == self._slots > 0:  # so that the disk gets its room back
            self._file.truncate(0)
            self._free.clear()
            self._slots = 0
        if self._free or (self._slots + 1) * SEGMENT_BYTES <= (self._budget or 0):
            number = self._free.pop() if self._free else self._slots
            self._slots = max(self._slots, number + 1)
            slot = _Slot(self._file, number, self._folder)
            weakref.finalize(slot, self._free.append, number).atexit = False
            return slot
        if self._overflow is None:
            raise OperationalError(
                f'The {self._budget:,} bytes for spilling in "{self._folder}" are used up. '
                "Raise spill_size or memory_limit."
            )
        if not self._objects:
            threading.Thread(target=self._tend, args=[self._overflow], daemon=True).start()
        self._objects += 1
        new = _Object(self._overflow, path := f"{self._name}/{self._objects}")
        weakref.finalize(new, self._deleted.append, path).atexit = False
        return new

    def _tend(self, place: StorageBackend) -> None:
        """Delete what is dead, and show VACUUM that the folder is not that of a crashed process."""
        superseded = time.monotonic()
        while not self._is_closed.wait(_SWEEP_SECONDS):
            with suppress(Error):
                place.delete_files([self._deleted.popleft() for _ in range(len(self._deleted))])
                if time.monotonic() - superseded > _HEARTBEAT_SECONDS:
                    place.put(f"{self._name}/0", 0, [])
                    superseded = time.monotonic()
