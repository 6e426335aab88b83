"""Reads byte ranges of S3 objects through the disk cache, in few requests."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, partial

from skipstone.errors import Error
from skipstone.store.backend.disk_cache import RangeCache
from skipstone.store.backend.s3_client import (
    FileInfo,
    NotFoundError,
    RangeNotSatisfiableError,
    S3Client,
)

_TAIL_BYTES = 288 << 10  # most often the footer and the page index
_REQUEST_BYTES = 8 << 20
_THREADS = 16
_LOCKS = 256  # objects share these locks by hash

Check = Callable[[FileInfo | None], None]
"""Is given an object's size and time, or None if it is missing. Raises if they are unexpected."""


class _Watch:
    """The state of one `tracking_fetches` block."""

    def __init__(self, uncached: Iterable[str]) -> None:
        self.uncached, self.fetched = set(uncached), set[str]()


class CachedS3Reader:
    """Reads S3 objects through the disk cache.

    The first read of an object's end fetches a longer tail, so that a Parquet footer usually takes
    one request. Each response is passed to the caller's `check` before its bytes are used or
    cached.
    """

    def __init__(self, s3: S3Client, cache: RangeCache) -> None:
        self.s3, self.cache = s3, cache
        self._tail_locks = [threading.Lock() for _ in range(_LOCKS)]
        self._watches: list[_Watch] = []

    @contextmanager
    def tracking_fetches(self, uncached: Iterable[str]) -> Iterator[set[str]]:
        """Yield a set that collects the URLs which any thread fetches from S3 meanwhile.

        Args:
            uncached: The URLs of objects that must not be added to the cache meanwhile.
        """
        self._watches.append(watch := _Watch(uncached))
        try:
            yield watch.fetched
        finally:
            self._watches.remove(watch)

    def cache_name(self, file: FileInfo) -> str:
        """Return the name that identifies this version of the object in the cache."""
        return f"{self.s3.settings.get('endpoint')} {file.size} {file.modified} {file.path}"

    def read(self, file: FileInfo, start: int, end: int, check: Check) -> bytes:
        """Return the bytes from `start` up to `end`, from the cache as far as it has them."""
        fetch, name = partial(self.fetch, file, check=check), self.cache_name(file)
        if end < file.size or self._is_uncached(file):
            return self.cache.read(name, file.size, start, end, fetch, not self._is_uncached(file))
        with self._tail_locks[hash(name) % _LOCKS]:  # a prefetch may be fetching the tail
            is_cached = self.cache.has(name, file.size, file.size - 1)
            first = start if is_cached else min(start, max(0, file.size - _TAIL_BYTES))
            return self.cache.read(name, file.size, first, end, fetch)[start - first :]

    def prefetch(self, file: FileInfo, check: Check) -> None:
        """Start to fetch the object's tail into the cache, in the background."""

        def read_tail() -> None:
            with suppress(Error):  # the read that needs it will fail too
                self.read(file, file.size - 1, file.size, check)

        is_cached = self.cache.has(self.cache_name(file), file.size, file.size - 1)
        if not (is_cached or self._is_uncached(file)):
            with suppress(RuntimeError):  # the program is ending
                self._prefetch_pool.submit(read_tail)

    def fetch(self, file: FileInfo, start: int, end: int, check: Check) -> bytes:
        """Return a range from S3, bypassing the cache. A long range takes parallel requests."""
        if end - start > _REQUEST_BYTES:
            starts = range(start, end, _REQUEST_BYTES)
            with ThreadPoolExecutor(_THREADS // 2) as pool:
                ends = [*starts[1:], end]
                return b"".join(pool.map(partial(self.fetch, file, check=check), starts, ends))
        for watch in self._watches.copy():
            watch.fetched.add(file.path)
        try:
            data, found = self.s3.get(file.path, start, end)
        except NotFoundError:
            check(None)
            raise
        except RangeNotSatisfiableError:
            check(self.s3.head(file.path))
            raise
        check(found)
        return data

    def _is_uncached(self, file: FileInfo) -> bool:
        return any(file.path in watch.uncached for watch in self._watches.copy())

    @cached_property
    def _prefetch_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_THREADS)
