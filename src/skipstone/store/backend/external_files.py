"""Files that are not the lake's, on a disk or in S3. They are only ever read."""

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
from skipstone.store.backend.disk import explained
from skipstone.store.backend.file_handles import Handle, Ranges
from skipstone.store.backend.s3_client import SCHEME
from skipstone.store.backend.s3_client import FileInfo as FileInfo

T = TypeVar("T")
U = TypeVar("U")

_THREADS = 16
KNOWN = "s3://~known/"  # no bucket can have this name
_KNOWN_URL = re.compile(rf"{KNOWN}([0-9]+)/([0-9]+)/(.*)")
_KEPT_ENTRIES = 10_000
_BUFFER_BYTES = 256 << 10


def is_remote(path: str) -> bool:
    return path.startswith(SCHEME)


def is_pipe(path: str) -> bool:
    """Whether the path is something that can be read only once, such as standard input."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def in_parallel(work: Callable[[T], U], items: Sequence[T], place: str) -> list[U]:
    """On many threads if the files at that place are remote, since each then waits for S3."""
    if len(items) < 2 or not is_remote(place):
        return list(map(work, items))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(work, items))


class ExternalFiles:
    """It is also DuckDB's mount for S3. An entry with no time stands for a file that never changes.

    Unless it `may_cache`, nothing of S3 is kept on the disk.
    """

    def __init__(self, remote: CachedS3Reader, may_cache: bool) -> None:
        self.settings = remote.s3.settings
        self._remote, self._s3, self._may_cache = remote, remote.s3, may_cache
        self._globbed: LruCache[str, FileInfo] = LruCache(_KEPT_ENTRIES)
        self._change_times: dict[tuple[str, int], int] = {}
        self._listeners: list[WeakMethod[Callable[[], None]]] = []

    def on_hidden_rewrite(self, listener: Callable[[], None]) -> None:
        """Call this method before a Parquet file is read again that changed but kept its time."""
        self._listeners = [*(each for each in self._listeners if each()), WeakMethod(listener)]

    def file(self, path: str) -> FileInfo | None:
        if is_remote(path):
            return self._s3.head(path) if path.count("/") > 2 and path[-1] != "/" else None
        with suppress(OSError, ValueError):
            return _entry(path, stat) if S_ISREG((stat := os.stat(path)).st_mode) else None
        return None

    def is_there(self, entry: FileInfo) -> bool:
        return _is_same(entry, self.file(entry.path))

    def names(self, folder: str) -> list[str]:
        """Of its files and folders; none if it is no folder."""
        if is_remote(folder):
            return self._s3.names(folder)
        with explained("list", folder), suppress(FileNotFoundError, NotADirectoryError):
            return os.listdir(folder)
        return []

    def walk(
        self, folder: str, enters: Callable[[str, str], bool], after: str | None = None
    ) -> Iterator[FileInfo]:
        """The files at any depth, by name. `enters` is asked with each folder's parent and name."""
        if not is_remote(folder):
            yield from _walk(folder, enters)
            return
        folder = folder.rstrip("/")
        for entry in self._s3.walk(folder, after):
            *names, _ = entry.path[len(folder) + 1 :].split("/")
            parents = ("/".join([folder, *names[:at]]) for at in range(len(names)))
            if all(map(enters, parents, names)):
                yield entry

    def matches(self, pattern: str) -> list[FileInfo]:
        if not is_remote(pattern):
            return list(filter(None, map(self.file, sorted(glob.glob(pattern, recursive=True)))))
        require("s3")
        from fsspec.utils import glob_translate

        if not glob.has_magic(pattern):
            return list(filter(None, [self.file(pattern)]))
        fixed = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        is_match = re.compile(glob_translate(pattern)).fullmatch
        return [entry for entry in self._s3.walk(fixed) if is_match(entry.path)]

    def reader(self, entry: FileInfo) -> IO[bytes]:
        if not is_remote(entry.path):
            return open(entry.path, "rb")
        return io.BufferedReader(self._handle(entry), _BUFFER_BYTES)

    def url(self, entry: FileInfo) -> str:
        """For DuckDB, which then asks S3 nothing about the file, and may keep its bytes."""
        if not is_remote(entry.path):
            self._note_read(entry)
            return entry.path
        return f"{KNOWN}{entry.size}/{entry.modified}/{quote(entry.path.removeprefix(SCHEME))}"

    def prefetch(self, entry: FileInfo) -> None:
        if self._may_cache and is_remote(entry.path):
            self._remote.prefetch(entry, partial(_check, entry))

    def open(self, url: str, mode: str) -> Handle:
        if mode != "rb":
            raise NotSupportedError("COPY cannot write to S3. PUBLISH gives a table to others.")
        if (entry := self._entry_of(url)) is None:
            raise FileNotFoundError(f'There is no file "{url}".')
        return self._handle(entry)

    def stat(self, url: str) -> tuple[int, int] | None:
        return (entry := self._entry_of(url)) and (entry.size, entry.modified)

    def glob(self, pattern: str) -> list[str]:
        if pattern.startswith(KNOWN):
            return [pattern]
        found = {entry.path: entry for entry in self.matches(pattern)}
        self._globbed.capacity = _KEPT_ENTRIES + len(found)  # DuckDB is about to open all of these
        for path, entry in found.items():
            self._globbed.put(path, entry)
        return list(found)

    def remove(self, url: str) -> None:
        """Nothing is ever written here, so nothing is left to clear up."""

    def _note_read(self, entry: FileInfo) -> None:
        if not entry.changed and entry.modified:  # format 1 stored no change time
            entry = self.file(entry.path) or entry
        key = entry.path, entry.modified // 10**9
        before = self._change_times.setdefault(key, entry.changed)
        if entry.changed not in (before, entry.modified) and _may_be_parquet(entry.path):
            for listener in filter(None, (each() for each in self._listeners)):
                listener()
        self._change_times[key] = entry.changed

    def _entry_of(self, url: str) -> FileInfo | None:
        if match := _KNOWN_URL.fullmatch(url):
            return FileInfo(SCHEME + unquote(match[3]), int(match[1]), int(match[2]))
        return self._globbed.get(url) or self.file(url)

    def _handle(self, entry: FileInfo) -> Handle:
        read = self._remote.read if self._may_cache else self._remote.fetch
        return Handle(Ranges(entry.size, partial(read, entry, check=partial(_check, entry))))


def _entry(path: str, stat: os.stat_result) -> FileInfo:
    return FileInfo(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _may_be_parquet(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        file.seek(-4, os.SEEK_END)
        return file.read() in (b"PAR1", b"PARE")
    return True


def _is_same(entry: FileInfo, found: FileInfo | None) -> bool:
    if found is None or found.size != entry.size:
        return False
    return entry.modified in (0, found.modified) and entry.changed in (0, found.changed)


def _check(entry: FileInfo, found: FileInfo | None) -> None:
    if not _is_same(entry, found):
        raise ConflictError(f'"{entry.path}" was changed or removed while it was being read.')


def _walk(folder: str, enters: Callable[[str, str], bool]) -> Iterator[FileInfo]:
    with explained("list", folder), os.scandir(folder) as listing:
        found = sorted(listing, key=lambda each: each.name)
    for each in found:
        if each.is_dir():
            yield from _walk(each.path, enters) if enters(folder, each.name) else ()
        else:
            with explained("list", folder), suppress(FileNotFoundError):
                yield _entry(each.path, each.stat())
