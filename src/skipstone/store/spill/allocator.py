"""Allocates space for temporary ("scratch") files, in chunks of a fixed size.

Chunks are on the local disk up to a budget. Further ones go to the lake's bucket if the lake is in
S3 and writable, and are otherwise refused.
"""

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
from skipstone.store.backend.disk import translating_os_errors

CHUNK_BYTES = 8 << 20

_SHARE_OF_THE_DISK = 0.8
_SWEEP_SECONDS = 2
_HEARTBEAT_SECONDS = 3600


class ScratchChunk:
    """Up to CHUNK_BYTES of scratch space, of which the first `used` have been given out.

    The space is freed when the chunk is garbage collected.
    """

    used = 0

    def write(self, offset: int, data: bytes | memoryview) -> None:
        raise NotImplementedError

    def read(self, offset: int, count: int) -> bytes:
        raise NotImplementedError


class _LocalChunk(ScratchChunk):
    """A chunk that is a range of the allocator's local file."""

    def __init__(self, file: IO[bytes], number: int, folder: Path) -> None:
        self._file, self._file_offset, self._folder = file, number * CHUNK_BYTES, folder

    def write(self, offset: int, data: bytes | memoryview) -> None:
        with translating_os_errors("spill to", self._folder):
            view, at = memoryview(data), self._file_offset + offset
            while view:
                count = os.pwrite(self._file.fileno(), view, at)
                view, at = view[count:], at + count

    def read(self, offset: int, count: int) -> bytes:
        with translating_os_errors("read spilled data in", self._folder):
            return os.pread(self._file.fileno(), count, self._file_offset + offset)


class _RemoteChunk(ScratchChunk):
    """A chunk that is an object in the lake's bucket. It stays in memory until it is full."""

    def __init__(self, backend: StorageBackend, path: str) -> None:
        self._backend, self._path = backend, path
        self._buffer: bytearray | None = bytearray()

    def write(self, offset: int, data: bytes | memoryview) -> None:
        assert self._buffer is not None and offset == len(self._buffer)
        self._buffer += data

    def upload(self) -> None:
        self._backend.put(self._path, self.used, [bytes(self._buffer or b"")])
        self._buffer = None

    def read(self, offset: int, count: int) -> bytes:
        if (buffer := self._buffer) is not None:
            return bytes(buffer[offset : offset + count])
        return self._backend.read(self._path, self.used, offset, offset + count, bypass_cache=True)


class ScratchAllocator:
    """Appends data to chunks of scratch space. Threads may share it.

    Local chunks lie in one unnamed file, which the operating system frees even after a crash.

    Args:
        folder: Where the local file is made.
        budget: The limit for that file in bytes, or None for most of the free disk.
        overflow: Where further chunks go. If None, exceeding the budget raises an error.
    """

    def __init__(self, folder: Path, budget: int | None, overflow: StorageBackend | None) -> None:
        self._folder, self._budget, self._overflow = folder, budget, overflow
        self._file: IO[bytes] | None = None
        self._slots = 0
        self._current: ScratchChunk | None = None
        self._lock = threading.Lock()
        # Finalizers add to these at any point, even under the lock, so they must not take it.
        self._free_slots, self._to_delete = deque[int](), deque[str]()
        self._remote_folder, self._objects = f"{SPILL}{new_id()}", 0
        self._is_closed = threading.Event()

    @property
    def has_spilled(self) -> bool:
        """Whether more than one local chunk is allocated, or any chunk has overflowed."""
        return self._slots > 1 or self._objects > 0

    def append(self, data: bytes | memoryview) -> tuple[ScratchChunk, int]:
        """Store data of at most a chunk's size. Return its chunk, and its offset in that."""
        with self._lock:
            chunk, full = self._current, None
            if chunk is None or chunk.used + len(data) > CHUNK_BYTES:
                chunk, full = self._new_chunk(), chunk
                self._current = chunk
            offset, chunk.used = chunk.used, chunk.used + len(data)
            if isinstance(chunk, _RemoteChunk):
                chunk.write(offset, data)
        if isinstance(chunk, _LocalChunk):
            chunk.write(offset, data)
        if isinstance(full, _RemoteChunk):
            full.upload()
        return chunk, offset

    def close(self) -> None:
        self._is_closed.set()
        if self._file:
            self._file.close()
        if self._overflow and self._objects:
            with suppress(Error):  # VACUUM deletes what is left
                paths = [f"{self._remote_folder}/{number}" for number in range(self._objects + 1)]
                self._overflow.delete_files(paths)

    def _new_chunk(self) -> ScratchChunk:
        if self._file is None:
            with translating_os_errors("spill to", self._folder):
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
                if self._budget is None:
                    self._budget = int(shutil.disk_usage(self._folder).free * _SHARE_OF_THE_DISK)
        if len(self._free_slots) == self._slots > 0:  # all chunks are free: give the space back
            self._file.truncate(0)
            self._free_slots.clear()
            self._slots = 0
        if self._free_slots or (self._slots + 1) * CHUNK_BYTES <= (self._budget or 0):
            number = self._free_slots.pop() if self._free_slots else self._slots
            self._slots = max(self._slots, number + 1)
            slot = _LocalChunk(self._file, number, self._folder)
            weakref.finalize(slot, self._free_slots.append, number).atexit = False
            return slot
        if self._overflow is None:
            raise OperationalError(
                f'The {self._budget:,} bytes for spilling in "{self._folder}" are used up. '
                "Raise spill_size or memory_limit."
            )
        if not self._objects:
            threading.Thread(target=self._sweep, args=[self._overflow], daemon=True).start()
        self._objects += 1
        new = _RemoteChunk(self._overflow, path := f"{self._remote_folder}/{self._objects}")
        weakref.finalize(new, self._to_delete.append, path).atexit = False
        return new

    def _sweep(self, backend: StorageBackend) -> None:
        """Until `close`, delete freed objects, and write a heartbeat now and then.

        The heartbeat shows VACUUM that the folder is not the leftover of a crashed process.
        """
        last_heartbeat = time.monotonic()
        while not self._is_closed.wait(_SWEEP_SECONDS):
            with suppress(Error):
                backend.delete_files(
                    [self._to_delete.popleft() for _ in range(len(self._to_delete))]
                )
                if time.monotonic() - last_heartbeat > _HEARTBEAT_SECONDS:
                    backend.put(f"{self._remote_folder}/0", 0, [])
                    last_heartbeat = time.monotonic()
