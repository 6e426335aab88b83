"""Divides `memory_limit` between DuckDB and the process's cache."""

from __future__ import annotations

from typing import NamedTuple

from skipstone.common.system import memory_bytes

_DEFAULT_SHARE = 0.8
_OUTSIDE_BYTES = 300 << 20  # Python, the libraries, and a margin
_SMALLEST_DEFAULT = 128 << 20
_ENGINE_SHARE = 0.7
_CACHE_SHARE = 0.2


class MemoryBudget(NamedTuple):
    """The limits of DuckDB and of the cache, in bytes.

    They add up to less than `memory_limit`. The rest is for rows on their way between the two, and
    for what DuckDB does not count.
    """

    engine_bytes: int
    cache_bytes: int

    @staticmethod
    def from_limit(limit: int | None) -> MemoryBudget:
        """Divide a limit. The default follows the machine's memory, or the container's."""
        if limit is None:
            size = memory_bytes()
            limit = max(min(int(size * _DEFAULT_SHARE), size - _OUTSIDE_BYTES), _SMALLEST_DEFAULT)
        return MemoryBudget(int(limit * _ENGINE_SHARE), int(limit * _CACHE_SHARE))
