"""Keeps the server's workers together under its memory limit, on Linux.

DuckDB's own limit counts what it can spill, but not single values or the rows that it holds. Under
a process's limit, an allocation that is too large fails, and so does its statement. Without that
limit, the system would kill the server.
"""

from __future__ import annotations

import os
import resource
import sys
from pathlib import Path

from skipstone.engine.engine import release_freed_memory
from skipstone.server.workers import Worker

_PAGE = os.sysconf("SC_PAGE_SIZE")
_RESERVE = 128 << 20


class MemoryLimit:
    """A limit on all workers' private resident memory, in bytes, enforced through RLIMIT_DATA.

    Attributes:
        is_tight: Whether more than half of the limit was in use at the last `adjust`.
    """

    def __init__(self, limit: int, worker: Worker) -> None:
        self.is_tight = False
        self._limit, self._worker = limit, worker
        self._original = resource.getrlimit(resource.RLIMIT_DATA)

    def adjust(self, min_headroom: int = 0) -> None:
        """Set RLIMIT_DATA to what is mapped now, plus the room that is left under the limit.

        Call this often, since the system can limit only mapped memory, and not memory in use. A
        worker that uses little keeps some room, so that another's statement does not fail its own.

        Args:
            min_headroom: The bytes to allow even if the process is at its limit.
        """
        if sys.platform == "linux":
            _, resident, shared, _, _, mapped, _ = map(
                int, Path("/proc/self/statm").read_text().split()
            )
            own = (resident - shared) * _PAGE
            used = self._worker.share_memory_use(own)
            is_below_share = own < self._limit / self._worker.count / 2
            room = max(self._limit - used, min_headroom, _RESERVE // 4 * is_below_share)
            allowed, self.is_tight = mapped * _PAGE + room, used > self._limit / 2
            if (most := self._original[1]) == resource.RLIM_INFINITY or allowed <= most:
                resource.setrlimit(resource.RLIMIT_DATA, (allowed, most))

    def recover(self) -> None:
        """Return freed memory to the system, and allow a reserve, as after running out of it."""
        self.adjust(_RESERVE)
        release_freed_memory()
        self.adjust(_RESERVE)

    def restore(self) -> None:
        """Put back the limit that the process started with."""
        resource.setrlimit(resource.RLIMIT_DATA, self._original)
