"""Adapters that present Skipstone's virtual files in the forms that DuckDB and Arrow take.

A virtual file is one that the operating system cannot open: in S3, encrypted, or in Skipstone's own
temporary space.
"""

from __future__ import annotations

import io
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple, Protocol


class Readable(Protocol):
    """A file of known size, of which any range can be read."""

    @property
    def size(self) -> int: ...

    def read(self, start: int, end: int) -> bytes:
        """Return the bytes from `start` up to `end`. Neither may exceed the size."""


class RangeReader(NamedTuple):
    """A `Readable` that is made of a size and a function."""

    size: int
    read: Callable[[int, int], bytes]


class Mount(Protocol):
    """The files that DuckDB finds under one URL prefix. See engine/filesystem.py."""

    def open(self, url: str, mode: str) -> FileHandle: ...

    def stat(self, url: str) -> tuple[int, int] | None:
        """Return a file's size and a number that changes with its bytes; None if it is absent."""

    def glob(self, pattern: str) -> list[str]: ...

    def remove(self, url: str) -> None: ...


class FileHandle(io.RawIOBase):
    """A Python file object over a `Readable`. It is writable if that has a method `write`.

    DuckDB's threads share one handle, and each seeks and then reads. So a seek is remembered for
    the thread that made it, until that thread's next read or write.
    """

    def __init__(self, file: Any) -> None:
        self._file = file
        self._position = 0
        self._seeks_by_thread: dict[int, int] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def writable(self) -> bool:
        return hasattr(self._file, "write")

    def tell(self) -> int:
        return self._seeks_by_thread.get(get_ident(), self._position)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence:
            offset += self._file.size if whence == io.SEEK_END else self.tell()
        self._position = self._seeks_by_thread[get_ident()] = offset
        return offset

    def read(self, size: int | None = -1) -> bytes:
        start, last = self._take_position(), self._file.size
        self._position = end = last if size is None or size < 0 else min(last, start + size)
        return self._file.read(start, end) if start < end else b""

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def write(self, data: Any) -> int:
        start, view = self._take_position(), memoryview(data).cast("B")
        self._position = start + len(view)
        self._file.write(start, view)
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        self._file.truncate(size := self.tell() if size is None else size)
        return size

    def _take_position(self) -> int:
        """Return where this thread's read or write begins, and consume its seek."""
        start = self._seeks_by_thread.pop(get_ident(), None)
        if start is None:  # no seek: threads are taking turns to go through the file
            self._seeks_by_thread.clear()
        return self._position if start is None else start
