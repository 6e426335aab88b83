"""Reads objects of S3 through the cache, in few requests."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, partial

from skipstone.errors import Error
from skipstone.store.backend.disk_cache import RangeCache
from skipstone.store.backend.s3_client import S3, FileInfo, NotFoundError, RangeNotSatisfiableError

_TAIL_BYTES = 288 << 10  # most often the footer and the page index
_REQUEST_BYTES = 8 << 20
_THREADS = 16
_LOCKS = 256

Check = Callable[[FileInfo | None], None]
"""Raises unless the object, which may be missing, is the one that is wanted."""


class _Watch:
    def __init__(self, passing: Iterable[str]) -> None:
        self.passing, self.fetched = set(passing), set[str]()


class CachedS3Reader:
    def __init__(self, s3: S3, cache: RangeCache) -> None:
        self.s3, self.cache = s3, cache
        self._tail_locks = [threading.Lock() for _ in range(_LOCKS)]
        self._watches: list[_Watch] = []

    @contextmanager
    def watching(self, passing: Iterable[str]) -> Iterator[set[str]]:
        """The objects for which S3 is asked meanwhile. Those `passing` stay out of the cache."""
        self._watches.append(watch := _Watch(passing))
        try:
            yield watch.fetched
        finally:
            self._watches.remove(watch)

    def name_of(self, entry: FileInfo) -> str:
        """In the cache."""
        return f"{self.s3.settings.get('endpoint')} {entry.size} {entry.modified} {entry.path}"

    def read(self, entry: FileInfo, start: int, end: int, check: Check) -> bytes:
        fetch, name = partial(self.fetch, entry, check=check), self.name_of(entry)
        if end < entry.size or self._is_passing(entry):
            return self.cache.read(name, entry.size, start, end, fetch, not self._is_passing(entry))
        with self._tail_locks[hash(name) % _LOCKS]:  # a prefetch may be at it
            is_cached = self.cache.has(name, entry.size, entry.size - 1)
            first = start if is_cached else min(start, max(0, entry.size - _TAIL_BYTES))
            return self.cache.read(name, entry.size, first, end, fetch)[start - first :]

    def prefetch(self, entry: FileInfo, check: Check) -> None:
        def read_tail() -> None:
            with suppress(Error):  # the read that needs it will fail too
                self.read(entry, entry.size - 1, entry.size, check)

        is_cached = self.cache.has(self.name_of(entry), entry.size, entry.size - 1)
        if not (is_cached or self._is_passing(entry)):
            with suppress(RuntimeError):  # the program is ending
                self._prefetching.submit(read_tail)

    def fetch(self, entry: FileInfo, start: int, end: int, check: Check) -> bytes:
        """From no cache. A long range takes several requests at once."""
        if end - start > _REQUEST_BYTES:
            starts = range(start, end, _REQUEST_BYTES)
            with ThreadPoolExecutor(_THREADS // 2) as pool:
                ends = [*starts[1:], end]
                return b"".join(pool.map(partial(self.fetch, entry, check=check), starts, ends))
        for watch in self._watches.copy():
            watch.fetched.add(entry.path)
        try:
            data, found = self.s3.get(entry.path, start, end)
        except NotFoundError:
            check(None)
            raise
        except RangeNotSatisfiableError:
            check(self.s3.head(entry.path))
            raise
        check(found)
        return data

    def _is_passing(self, entry: FileInfo) -> bool:
        return any(entry.path in watch.passing for watch in self._watches.copy())

    @cached_property
    def _prefetching(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_THREADS)
