"""Keeps the whole process under its limit, on Linux.

DuckDB counts what it can spill, but not single values or rows that it holds. Here an allocation
beyond the limit fails, and so does its statement. Otherwise the system would kill the server.
"""

from __future__ import annotations

import os
import resource
import sys
from pathlib import Path

from skipstone.engine.engine import give_back_memory

_PAGE = os.sysconf("SC_PAGE_SIZE")
_RESERVE = 128 << 20


class MemoryLimit:
    def __init__(self, limit: int) -> None:
        self.is_near = False
        self._limit = limit
        self._original = resource.getrlimit(resource.RLIMIT_DATA)

    def adjust(self, least_room: int = 0) -> None:
        """Often, since the system can limit only what is mapped, and not what is in use."""
        if sys.platform == "linux":
            _, resident, shared, _, _, mapped, _ = map(
                int, Path("/proc/self/statm").read_text().split()
            )
            allowed = mapped * _PAGE + max(self._limit - (resident - shared) * _PAGE, least_room)
            self.is_near = (resident - shared) * _PAGE > self._limit / 2
            if (most := self._original[1]) == resource.RLIM_INFINITY or allowed <= most:
                resource.setrlimit(resource.RLIMIT_DATA, (allowed, most))

    def recover(self) -> None:
        """After a statement has run out of memory."""
        self.adjust(_RESERVE)
        give_back_memory()
        self.adjust(_RESERVE)

    def lift(self) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, self._original)
