"""Sets the memory limit of each DuckDB, and divides it while several of them need much at once.

Each connection has a DuckDB of its own, which knows nothing of the others. An idle one holds next
to nothing, so one that runs alone gets its whole limit. While a process has several, a thread
watches them. Once those that are busy have together nearly filled the limit of one, it gets only
what the others leave, or an equal share if that is more.

DuckDB may have planned a running statement for the whole limit, and then fails it. Such a statement
can wait for its turn, and start over.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from skipstone.common.weak_keys import live_keys
from skipstone.engine import private_api
from skipstone.engine.error_translation import translated
from skipstone.errors import Error
from skipstone.store.interrupts import check_interrupt, uninterrupted

_WATCH_SECONDS = 0.025
_LONGEST_WAIT_SECONDS = 30  # the others may themselves be waiting for this statement's rows
_NEARLY_FULL = 0.8
_STEPS = 8  # a share is a whole number of these parts of the limit, so that it seldom changes
_SMALLEST_SHARE = 96 << 20  # with less, DuckDB could not even spill
_IN_USE = "SELECT sum(memory_usage_bytes) FROM system.main.duckdb_memory()"


class EngineMemory:
    """One DuckDB's memory limit: the least of its own, its share, and a cap for one sort.

    Args:
        open_cursor: Opens a cursor on that DuckDB.
        is_busy: Whether it is running a statement.

    Attributes:
        limit: The limit when nothing lowers it, in bytes. With 0, DuckDB's default holds.
        cap: The lower limit for a sort that is running, if any.
        share: The lower limit while other DuckDBs need memory too, if any.
        shared_at: When it last had only a share, by `time.monotonic()`.
    """

    def __init__(
        self, open_cursor: Callable[[], private_api.Cursor], is_busy: Callable[[], bool]
    ) -> None:
        self.limit = self._applied = 0
        self.cap: int | None = None
        self.share: int | None = None
        self.shared_at = 0.0
        self.is_busy = is_busy
        self._open_cursor = open_cursor
        self._lock = threading.Lock()

    @uninterrupted()
    def set_limit(self, limit: int) -> None:
        with self._lock:
            self._apply(limit, None, None)

    @uninterrupted()
    def set_cap(self, cap: int | None) -> None:
        with self._lock:
            self._apply(self.limit, cap, self.share)

    def set_share(self, share: int | None) -> None:
        """Lower the limit to a share, or restore it. If DuckDB cannot free enough, it stays."""
        with self._lock, suppress(Error):
            if share or self.share:
                self.shared_at = time.monotonic()
            self._apply(self.limit, self.cap, share)

    def in_use(self) -> int:
        """Return the bytes that DuckDB holds."""
        with suppress(Error), translated:
            return int(self._open_cursor().execute(_IN_USE).fetchall()[0][0])
        return 0

    def share_beside(self, others: Sequence[int], own: int) -> int | None:
        """Return its share, given the bytes that it and each other DuckDB hold. None means all."""
        step, taken = self.limit // _STEPS, sum(others)
        if taken < step or not (self.share or own + taken > _NEARLY_FULL * self.limit):
            return None
        left, equal = (self.limit - taken) // step * step, self.limit // (1 + len(others))
        return max(left, equal, _SMALLEST_SHARE)

    def _apply(self, limit: int, cap: int | None, share: int | None) -> None:
        if (least := min(limit, cap or limit, share or limit)) != self._applied:
            with translated:
                self._open_cursor().execute(f"SET memory_limit = '{least} B'")
        self.limit, self.cap, self.share, self._applied = limit, cap, share, least


class MemoryWatcher:
    """The process's DuckDBs that share memory. Its thread runs while there are at least two."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._members: weakref.WeakKeyDictionary[EngineMemory, None] = weakref.WeakKeyDictionary()
        self._in_turn: dict[object, EngineMemory] = {}
        self._is_watching = self._has_stopped = False
        self._lock = threading.Lock()

    def stop(self) -> None:
        """Make no more calls into DuckDB. One that ran on while Python ends could crash it."""
        with self._lock:
            self._has_stopped = True

    def add(self, memory: EngineMemory) -> None:
        """From now on, divide this DuckDB's limit while others need much memory too."""
        with self._lock:
            self._members[memory] = None
            if len(self._members) > 1 and not self._is_watching:
                threading.Thread(target=self._watch, name="skipstone-memory", daemon=True).start()
                self._is_watching = True

    @contextmanager
    def turn(self, memory: EngineMemory) -> Iterator[None]:
        """Wait until no other DuckDB needs much memory. Inside, this one keeps its whole limit."""
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        ticket = object()
        try:
            while not self._take_turn(ticket, memory, is_overdue=time.monotonic() > deadline):
                check_interrupt()
                time.sleep(_WATCH_SECONDS)
            yield
        finally:
            self._in_turn.pop(ticket, None)

    def _take_turn(self, ticket: object, memory: EngineMemory, is_overdue: bool) -> bool:
        with self._lock:
            others = (e for e in live_keys(self._members) if e is not memory and e.is_busy())
            must_wait = self._in_turn or sum(e.in_use() for e in others) >= memory.limit // _STEPS
            if must_wait and not is_overdue:
                return False
            self._in_turn[ticket] = memory
            memory.set_share(None)
            return True

    def _watch(self) -> None:
        were_busy = set[int]()
        while True:
            time.sleep(_WATCH_SECONDS)
            with self._lock:
                if self._has_stopped:
                    return
                is_last = len(self._members) < 2
                were_busy = self._divide(were_busy)
                if is_last:
                    self._is_watching = False
                    return

    def _divide(self, were_busy: set[int]) -> set[int]:
        """Give a share to each DuckDB that was busy in the last round too. Return the busy ones.

        Only their ids are kept between rounds, so that a closed connection is freed at once.
        """
        members = live_keys(self._members)
        busy = [each for each in members if each.is_busy()]
        lasting = [each for each in busy if id(each) in were_busy]
        held = {each: each.in_use() for each in lasting} if len(lasting) > 1 else {}
        for memory in members:
            share = None
            if memory in held and memory not in self._in_turn.copy().values():
                others = [size for each, size in held.items() if each is not memory]
                share = memory.share_beside(others, held[memory])
            memory.set_share(share)
        return set(map(id, busy))


WATCHER = MemoryWatcher()
os.register_at_fork(after_in_child=WATCHER.reset)
atexit.register(WATCHER.stop)
