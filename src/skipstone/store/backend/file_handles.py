"""Files that are not the operating system's, in the forms that DuckDB and Arrow take."""

from __future__ import annotations

import io
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple, Protocol


class Readable(Protocol):
    @property
    def size(self) -> int: ...

    def read(self, start: int, end: int) -> bytes:
        """Neither is beyond the size."""


class Ranges(NamedTuple):
    size: int
    read: Callable[[int, int], bytes]


class Mount(Protocol):
    """What DuckDB finds under some prefix of its URLs."""

    def open(self, url: str, mode: str) -> Handle: ...

    def stat(self, url: str) -> tuple[int, int] | None:
        """The size, and a number that changes with the bytes."""

    def glob(self, pattern: str) -> list[str]: ...

    def remove(self, url: str) -> None: ...


class Handle(io.RawIOBase):
    """DuckDB's threads share one, and each seeks and then reads, so a seek is its thread's own."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._position = 0
        self._sought: dict[int, int] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def writable(self) -> bool:
        return hasattr(self._file, "write")

    def tell(self) -> int:
        return self._sought.get(get_ident(), self._position)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence:
            offset += self._file.size if whence == io.SEEK_END else self.tell()
        self._position = self._sought[get_ident()] = offset
        return offset

    def read(self, size: int | None = -1) -> bytes:
        start, last = self._start(), self._file.size
        self._position = end = last if size is None or size < 0 else min(last, start + size)
        return self._file.read(start, end) if start < end else b""

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def write(self, data: Any) -> int:
        start, view = self._start(), memoryview(data).cast("B")
        self._position = start + len(view)
        self._file.write(start, view)
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        self._file.truncate(size := self.tell() if size is None else size)
        return size

    def _start(self) -> int:
        start = self._sought.pop(get_ident(), None)
        if start is None:  # one thread after another is going through the file
            self._sought.clear()
        return self._position if start is None else start
