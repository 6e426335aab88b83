"""The process's one cache of data in memory, which all lakes and all kinds of entry share.

It is bounded in bytes, and drops the least recently used entry whatever its kind. Each lake has a
`CacheClient`, through which each kind of entry gets a named `CacheSection`. An entry must be
something that can be read or computed again.
"""

from __future__ import annotations

import os
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from skipstone.common.lru import LruCache
from skipstone.common.weak_keys import live_keys

_ENTRY_OVERHEAD_BYTES = 256


class SizedInBytes(Protocol):
    """A value that knows how much memory it takes."""

    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=SizedInBytes)


class CacheUsage(NamedTuple):
    """One line of SHOW CACHES."""

    name: str
    bytes: int
    hits: int
    misses: int


@dataclass(eq=False)
class _Counters:
    """A section's name and counts. Each key in the cache starts with one of these."""

    name: str
    hits: int = 0
    misses: int = 0


class _ByteLruCache(LruCache[tuple[_Counters, Hashable], Any]):
    __slots__ = ()

    def _weigh(self, value: SizedInBytes) -> int:
        return value.nbytes + _ENTRY_OVERHEAD_BYTES


_cache = _ByteLruCache(0)
_clients: weakref.WeakKeyDictionary[CacheClient, None] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_cache.renew_lock)


class CacheSection(Generic[Value]):
    """One kind of entry in the cache. Its keys are its own, and its methods are an LruCache's."""

    def __init__(self, name: str) -> None:
        self.counters = _Counters(name)

    @property
    def capacity(self) -> int:
        """The size of the whole cache, which other sections fill too."""
        return _cache.capacity

    def peek(self, key: Hashable) -> Value | None:
        return _cache.peek((self.counters, key))

    def get(self, key: Hashable) -> Value | None:
        counters = self.counters
        if (value := _cache.get((counters, key))) is None:
            counters.misses += 1
            return None
        counters.hits += 1
        return value  # type: ignore[no-any-return]

    def put(self, key: Hashable, value: Value) -> None:
        _cache.put((self.counters, key), value)

    def discard(self, is_unwanted: Callable[[Any], bool]) -> None:
        _cache.try_discard(lambda key: key[0] is self.counters and is_unwanted(key[1]))

    def get_or_make(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if (value := self.get(key)) is None:
            self.put(key, value := make())
        return value


class CacheClient:
    """One lake's sections of the cache, and the size that it allows the whole cache.

    The smallest size among the open clients holds. A client that allows None leaves it to others.
    """

    def __init__(self, capacity: int | None) -> None:
        self.capacity = capacity
        self._counters: list[_Counters] = []
        _clients[self] = None
        _resize()

    @property
    def is_open(self) -> bool:
        return self in _clients

    def section(self, name: str) -> CacheSection[Any]:
        section = CacheSection[Any](name)
        self._counters.append(section.counters)
        return section

    def allow(self, capacity: int) -> None:
        self.capacity = capacity
        _resize()

    def usage(self) -> list[CacheUsage]:
        return _usage(self._counters)

    def clear(self) -> None:
        own = set(self._counters)
        _cache.try_discard(lambda key: key[0] in own)

    def close(self) -> None:
        """Free the client's entries. The garbage collector may call this."""
        _clients.pop(self, None)
        self.clear()
        _cache.capacity = _smallest_capacity()


def process_usage() -> list[CacheUsage]:
    """Return the usage of each kind of entry, added up over all the lakes of the process."""
    return _usage(each for client in live_keys(_clients) for each in client._counters)


def _usage(sections: Iterable[_Counters]) -> list[CacheUsage]:
    sizes = Counter[_Counters]()
    for (counters, _), weight in _cache.weights():
        sizes[counters] += weight
    totals: dict[str, CacheUsage] = {}
    for each in sections:
        _, size, hits, misses = totals.get(each.name, (each.name, 0, 0, 0))
        totals[each.name] = CacheUsage(
            each.name, size + sizes[each], hits + each.hits, misses + each.misses
        )
    return sorted(totals.values())


def _smallest_capacity() -> int:
    capacities = (client.capacity for client in live_keys(_clients))
    return min((each for each in capacities if each is not None), default=_cache.capacity)


def _resize() -> None:
    _cache.resize(_smallest_capacity())
