"""Read-only access to files that the lake does not own, on a disk or in S3.

These are the files that users load, and those of external tables. Others may change them at any
time, so each is known by its size and times (`FileInfo`), as well as by its path.
"""

from __future__ import annotations

import glob
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from stat import S_ISREG
from typing import IO, TypeVar
from urllib.parse import quote, unquote
from weakref import WeakMethod

from skipstone.common.lru import LruCache
from skipstone.errors import ConflictError, NotSupportedError, require
from skipstone.store.backend.cached_reader import CachedS3Reader
from skipstone.store.backend.disk import translating_os_errors
from skipstone.store.backend.file_handles import FileHandle, RangeReader
from skipstone.store.backend.s3_client import SCHEME
from skipstone.store.backend.s3_client import FileInfo as FileInfo

T = TypeVar("T")
U = TypeVar("U")

_THREADS = 16
VERSIONED_PREFIX = "s3://~known/"
"""Starts a URL that includes an object's size and time. No bucket can have this name."""
_VERSIONED_URL = re.compile(rf"{VERSIONED_PREFIX}([0-9]+)/([0-9]+)/(.*)")
_CACHED_GLOB_RESULTS = 10_000
_BUFFER_BYTES = 256 << 10


def is_remote(path: str) -> bool:
    return path.startswith(SCHEME)


def is_pipe(path: str) -> bool:
    """Whether the path is something that can be read only once, such as standard input."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def in_parallel(work: Callable[[T], U], items: Sequence[T], location: str) -> list[U]:
    """Return `work` applied to each item; on many threads if the files' `location` is in S3."""
    if len(items) < 2 or not is_remote(location):
        return list(map(work, items))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(work, items))


class ExternalFiles:
    """Lists and reads external files. It also serves s3:// URLs to DuckDB, as a `Mount`.

    Reading an S3 object raises ConflictError if the object no longer matches its `FileInfo`. A
    `FileInfo` whose time is 0 stands for a file that never changes.

    Args:
        may_cache: Whether bytes from S3 may be kept in the disk cache, which is not encrypted.
    """

    def __init__(self, s3_reader: CachedS3Reader, may_cache: bool) -> None:
        self.settings = s3_reader.s3.settings
        self._s3_reader, self._s3, self._may_cache = s3_reader, s3_reader.s3, may_cache
        self._globbed: LruCache[str, FileInfo] = LruCache(_CACHED_GLOB_RESULTS)
        self._change_times: dict[tuple[str, int], int] = {}
        self._listeners: list[WeakMethod[Callable[[], None]]] = []

    def on_hidden_rewrite(self, listener: Callable[[], None]) -> None:
        """Register a method to call before reading a Parquet file that changed but kept its time.

        The method's object is referenced only weakly.
        """
        self._listeners = [*(each for each in self._listeners if each()), WeakMethod(listener)]

    def file_info(self, path: str) -> FileInfo | None:
        """Return the size and times of a regular file or an object, or None if there is none."""
        if is_remote(path):
            return self._s3.head(path) if path.count("/") > 2 and path[-1] != "/" else None
        with suppress(OSError, ValueError):
            return _file_info(path, stat) if S_ISREG((stat := os.stat(path)).st_mode) else None
        return None

    def is_unchanged(self, info: FileInfo) -> bool:
        """Whether the file still exists, with the same size and times."""
        return _is_same(info, self.file_info(info.path))

    def list_names(self, folder: str) -> list[str]:
        """Return the names of the files and folders in a folder; none if it is not a folder."""
        if is_remote(folder):
            return self._s3.list_names(folder)
        with translating_os_errors("list", folder), suppress(FileNotFoundError, NotADirectoryError):
            return os.listdir(folder)
        return []

    def walk(
        self, folder: str, should_enter: Callable[[str, str], bool], after: str | None = None
    ) -> Iterator[FileInfo]:
        """Yield the files under a folder, at any depth, in the order of their names.

        Args:
            should_enter: Is given a subfolder's parent and name, and says whether to descend into
                it.
            after: In S3, list only the objects that sort after this URL. On a disk it is ignored.
        """
        if not is_remote(folder):
            yield from _walk(folder, should_enter)
            return
        folder = folder.rstrip("/")
        for info in self._s3.walk(folder, after):
            *names, _ = info.path[len(folder) + 1 :].split("/")
            parents = ("/".join([folder, *names[:at]]) for at in range(len(names)))
            if all(map(should_enter, parents, names)):
                yield info

    def matching_files(self, pattern: str) -> list[FileInfo]:
        """Return the files that match a glob pattern, or the one file that a path names."""
        if not is_remote(pattern):
            return list(
                filter(None, map(self.file_info, sorted(glob.glob(pattern, recursive=True))))
            )
        require("s3")
        from fsspec.utils import glob_translate

        if not glob.has_magic(pattern):
            return list(filter(None, [self.file_info(pattern)]))
        fixed = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        is_match = re.compile(glob_translate(pattern)).fullmatch
        return [info for info in self._s3.walk(fixed) if is_match(info.path)]

    def reader(self, info: FileInfo) -> IO[bytes]:
        if not is_remote(info.path):
            return open(info.path, "rb")
        return io.BufferedReader(self._handle(info), _BUFFER_BYTES)

    def url(self, info: FileInfo) -> str:
        """Return the path or URL by which DuckDB should read the file.

        For an S3 object, the URL includes the size and time. So DuckDB needs no request to learn
        them, and may cache the object's bytes.
        """
        if not is_remote(info.path):
            self._note_read(info)
            return info.path
        return (
            f"{VERSIONED_PREFIX}{info.size}/{info.modified}/{quote(info.path.removeprefix(SCHEME))}"
        )

    def prefetch(self, info: FileInfo) -> None:
        if self._may_cache and is_remote(info.path):
            self._s3_reader.prefetch(info, partial(_check_unchanged, info))

    def open(self, url: str, mode: str) -> FileHandle:
        if mode != "rb":
            raise NotSupportedError("COPY cannot write to S3. PUBLISH gives a table to others.")
        if (info := self._info_for_url(url)) is None:
            raise FileNotFoundError(f'There is no file "{url}".')
        return self._handle(info)

    def stat(self, url: str) -> tuple[int, int] | None:
        return (info := self._info_for_url(url)) and (info.size, info.modified)

    def glob(self, pattern: str) -> list[str]:
        if pattern.startswith(VERSIONED_PREFIX):
            return [pattern]
        found = {info.path: info for info in self.matching_files(pattern)}
        # DuckDB is about to open all of these.
        self._globbed.capacity = _CACHED_GLOB_RESULTS + len(found)
        for path, info in found.items():
            self._globbed.put(path, info)
        return list(found)

    def remove(self, url: str) -> None:
        """Do nothing: this mount is never written, so DuckDB has nothing to clear up."""

    def _note_read(self, info: FileInfo) -> None:
        """Call the listeners if a local file may have changed without a new modification time.

        Times are compared in whole seconds. The inode's change time reveals such a change, since no
        program can set it.
        """
        if not info.changed:  # as for Delta and Iceberg, and in a catalog of format 1
            info = self.file_info(info.path) or info
        key = info.path, info.modified // 10**9
        before = self._change_times.setdefault(key, info.changed)
        if info.changed not in (before, info.modified) and _may_be_parquet(info.path):
            for listener in filter(None, (each() for each in self._listeners)):
                listener()
        self._change_times[key] = info.changed

    def _info_for_url(self, url: str) -> FileInfo | None:
        """Return the object that a URL names, without a request if the URL or a glob has told."""
        if match := _VERSIONED_URL.fullmatch(url):
            return FileInfo(SCHEME + unquote(match[3]), int(match[1]), int(match[2]))
        return self._globbed.get(url) or self.file_info(url)

    def _handle(self, info: FileInfo) -> FileHandle:
        read = self._s3_reader.read if self._may_cache else self._s3_reader.fetch
        return FileHandle(
            RangeReader(info.size, partial(read, info, check=partial(_check_unchanged, info)))
        )


def _file_info(path: str, stat: os.stat_result) -> FileInfo:
    return FileInfo(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _may_be_parquet(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        file.seek(-4, os.SEEK_END)
        return file.read() in (b"PAR1", b"PARE")
    return True


def _is_same(info: FileInfo, found: FileInfo | None) -> bool:
    if found is None or found.size != info.size:
        return False
    return info.modified in (0, found.modified) and info.changed in (0, found.changed)


def _check_unchanged(info: FileInfo, found: FileInfo | None) -> None:
    if not _is_same(info, found):
        raise ConflictError(f'"{info.path}" was changed or removed while it was being read.')


def _walk(folder: str, should_enter: Callable[[str, str], bool]) -> Iterator[FileInfo]:
    with translating_os_errors("list", folder), os.scandir(folder) as listing:
        found = sorted(listing, key=lambda each: each.name)
    for each in found:
        if each.is_dir():
            yield from _walk(each.path, should_enter) if should_enter(folder, each.name) else ()
        else:
            with translating_os_errors("list", folder), suppress(FileNotFoundError):
                yield _file_info(each.path, each.stat())
