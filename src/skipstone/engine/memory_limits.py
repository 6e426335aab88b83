"""Sets the memory limit of each DuckDB, and divides it while several of them need much at once.

Each connection has a DuckDB of its own, which knows nothing of the others. An idle one holds next
to nothing, so one that runs alone gets its whole limit. While a process has several, a thread
watches them. Once those that are busy have together nearly filled their limit, each gets an equal
share of it, until it is idle or alone again.

DuckDB may have planned a running statement for the whole limit, and then fails it. Such a statement
can wait for its turn, and start over.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from skipstone.common.weak_keys import live_keys
from skipstone.engine import private_api
from skipstone.engine.error_translation import translated
from skipstone.errors import Error
from skipstone.store.interrupts import check_interrupt, uninterrupted

_WATCH_SECONDS = 0.025
_NEARLY_FULL = 0.8
_NEARLY_EMPTY = 0.1
_SMALLEST_SHARE = 96 << 20  # with less, DuckDB could not even spill


class EngineMemory:
    """One DuckDB's memory limit: the least of its own, its share, and a cap for one sort.

    Args:
        open_cursor: Opens a cursor on that DuckDB.
        is_busy: Whether it is running a statement.

    Attributes:
        limit: The limit when nothing lowers it, in bytes. With None, DuckDB's default holds.
        cap: The lower limit for a sort that is running, if any.
        shared_at: When it last had only a share, by `time.monotonic()`.
    """

    def __init__(
        self, open_cursor: Callable[[], private_api.Cursor], is_busy: Callable[[], bool]
    ) -> None:
        self.limit: int | None = None
        self.cap: int | None = None
        self.shared_at = 0.0
        self.is_busy = is_busy
        self._open_cursor = open_cursor
        self._sharers, self._applied = 1, 0
        self._lock = threading.Lock()

    @uninterrupted()
    def set_limit(self, limit: int) -> None:
        with self._lock:
            self._apply(limit, None, self._sharers)

    @uninterrupted()
    def set_cap(self, cap: int | None) -> None:
        with self._lock:
            self._apply(self.limit, cap, self._sharers)

    def set_sharers(self, count: int) -> None:
        """Take one of `count` equal shares. If DuckDB cannot free enough now, nothing changes."""
        with self._lock, suppress(Error):
            if max(count, self._sharers) > 1:
                self.shared_at = time.monotonic()
            self._apply(self.limit, self.cap, count)

    def filled(self) -> float:
        """Return the share of `limit` that is in use."""
        with suppress(Error), translated:
            query = "SELECT sum(memory_usage_bytes) FROM system.main.duckdb_memory()"
            return self._open_cursor().execute(query).fetchall()[0][0] / (self.limit or 1)  # type: ignore[no-any-return]
        return 0

    def _apply(self, limit: int | None, cap: int | None, sharers: int) -> None:
        if limit:
            least = min(limit, cap or limit, max(limit // sharers, _SMALLEST_SHARE))
            if least != self._applied:
                with translated:
                    self._open_cursor().execute(f"SET memory_limit = '{least} B'")
            self._applied = least
        self.limit, self.cap, self._sharers = limit, cap, sharers


class MemoryWatcher:
    """The process's DuckDBs that share memory. Its thread runs while there are at least two."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._members: weakref.WeakKeyDictionary[EngineMemory, None] = weakref.WeakKeyDictionary()
        self._is_watching = False
        self._lock, self._turn = threading.Lock(), threading.RLock()

    def add(self, memory: EngineMemory) -> None:
        """From now on, divide this DuckDB's limit while others need much memory too."""
        with self._lock:
            self._members[memory] = None
            if len(self._members) > 1 and not self._is_watching:
                threading.Thread(target=self._watch, name="skipstone-memory", daemon=True).start()
                self._is_watching = True

    @contextmanager
    def turn(self, memory: EngineMemory) -> Iterator[None]:
        """Wait until no other DuckDB needs much memory. One caller at a time gets its turn."""
        while not self._turn.acquire(timeout=_WATCH_SECONDS):
            check_interrupt()
        try:
            while any(
                each is not memory and each.is_busy() and each.filled() > _NEARLY_EMPTY
                for each in live_keys(self._members)
            ):
                check_interrupt()
                time.sleep(_WATCH_SECONDS)
            memory.set_sharers(1)
            yield
        finally:
            self._turn.release()

    def _watch(self) -> None:
        were_busy, sharing = set[int](), set[int]()
        while True:
            time.sleep(_WATCH_SECONDS)
            were_busy, sharing = self._divide(were_busy, sharing)
            with self._lock:
                if len(self._members) < 2 and not sharing:
                    self._is_watching = False
                    return

    def _divide(self, were_busy: set[int], shared: set[int]) -> tuple[set[int], set[int]]:
        """Give each its share. Return the ids of those that are busy, and of those that share.

        Only ids are kept between rounds, so that a closed connection is freed at once.
        """
        members = live_keys(self._members)
        busy = [each for each in members if each.is_busy()]
        sharing = [each for each in busy if id(each) in were_busy]
        if len(sharing) < 2 or not (shared or sum(e.filled() for e in sharing) > _NEARLY_FULL):
            sharing = []
        for each in members:
            each.set_sharers(len(sharing) if each in sharing else 1)
        return set(map(id, busy)), set(map(id, sharing))


WATCHER = MemoryWatcher()
os.register_at_fork(after_in_child=WATCHER.reset)
