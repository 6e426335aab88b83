"""Lets DuckDB use files that Skipstone serves: those in S3, encrypted ones, and spill.

DuckDB's wheel has no client for S3, and no ciphers. So each call goes to a *mount*: a Python object
that serves the URLs with one prefix.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from fsspec import AbstractFileSystem

from skipstone.store.backend.file_handles import FileHandle, Mount

_LONG_AGO = 10**9  # DuckDB trusts its cache of a file only if the file is not new


class FileSystem(AbstractFileSystem):  # type: ignore[misc]
    """An fsspec file system that passes each call to the mount for the URL. It has no folders.

    Args:
        mounts: By URL prefix. The first match wins, so the longer prefixes must come first.
    """

    protocol = ("s3", "skipstone")
    cachable = False

    def __init__(self, mounts: Mapping[str, Mount]) -> None:
        super().__init__()
        self._mounts = list(mounts.items())

    def _mount(self, url: str) -> Mount:
        for prefix, mount in self._mounts:
            if url.startswith(prefix):
                return mount
        raise FileNotFoundError(url)

    def open(self, path: str, mode: str = "rb", **_: Any) -> FileHandle:
        return self._mount(path).open(path, mode)

    def size(self, path: str) -> int:
        return self._stat(path)[0]

    def modified(self, path: str) -> datetime:
        """Return a made-up time, long past, that changes when the file does."""
        return datetime.fromtimestamp(zlib.crc32(b"%d" % self._stat(path)[1]) % _LONG_AGO, UTC)

    def glob(self, path: str, **_: Any) -> list[str]:
        return self._mount(path).glob(path)

    def unstrip_protocol(self, name: str) -> str:
        return name

    def isfile(self, path: str) -> bool:
        return self._mount(path).stat(path) is not None

    def exists(self, path: str, **_: Any) -> bool:
        return self.isfile(path)

    def isdir(self, path: str) -> bool:
        return False

    def mkdir(self, path: str, **_: Any) -> None:
        pass

    def ls(self, path: str, **_: Any) -> list[Any]:
        return []

    def rm(self, path: str, **_: Any) -> None:
        self._mount(path).remove(path)

    def _stat(self, path: str) -> tuple[int, int]:
        if (found := self._mount(path).stat(path)) is None:
            raise FileNotFoundError(path)
        return found
