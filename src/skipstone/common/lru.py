"""The one eviction policy of the in-memory caches: drop the least recently used entry."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

_CACHED_TEXTS, _SHORT_TEXT = 128, 1024
_FINALIZER_WAIT_SECONDS = 0.05  # the finalizer may have interrupted the holder of the lock


class LruCache(Generic[Key, Value]):
    """A thread-safe mapping that holds at most `capacity` entries.

    Beyond that, it drops the least recently used. With a capacity of 2, after `put(a)`, `put(b)`,
    `get(a)` and `put(c)`, it holds a and c. A new `capacity` takes effect at the next `put`.
    """

    __slots__ = ("_entries", "_lock", "_total_weight", "capacity")

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: OrderedDict[Key, tuple[Value, int]] = OrderedDict()  # with their weights
        self._total_weight = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        """Pickle as an empty cache. Objects that hold one are sent to a warehouse's workers."""
        return type(self), (self.capacity,)

    def peek(self, key: Key) -> Value | None:
        """Return the key's value or None, without counting that as a use."""
        with self._lock:
            entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def get(self, key: Key) -> Value | None:
        """Return the key's value or None."""
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def get_or_make(self, key: Key, make: Callable[[], Value]) -> Value:
        """Return the key's value. On a miss, call `make` and cache its result, even if it is None.

        `make` runs outside the lock, so it may be slow, or use this cache. Threads that miss the
        same key at once each call it.
        """
        with self._lock:
            if (entry := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
                return entry[0]
        value = make()
        self.put(key, value)
        return value

    def put(self, key: Key, value: Value) -> None:
        """Cache the value, unless it alone exceeds the capacity."""
        weight = self._weigh(value)
        with self._lock:
            # Dropped values outlive the lock, since destroying one may run arbitrary code.
            dropped = [self._entries.pop(key, (None, 0))]
            self._total_weight -= dropped[0][1]
            if weight <= self.capacity:
                self._entries[key] = value, weight
                self._total_weight += weight
            dropped += self._evict()

    def resize(self, capacity: int) -> None:
        with self._lock:
            self.capacity = capacity
            dropped = self._evict()
        dropped.clear()

    def weights(self) -> list[tuple[Key, int]]:
        """Return each key with its share of the capacity."""
        with self._lock:
            return [(key, weight) for key, (_, weight) in self._entries.items()]

    def try_discard(self, is_unwanted: Callable[[Key], bool]) -> None:
        """Drop the entries with such keys, unless the cache is busy. A finalizer may call this."""
        if self._lock.acquire(timeout=_FINALIZER_WAIT_SECONDS):
            try:
                dropped = [
                    self._entries.pop(key) for key in list(self._entries) if is_unwanted(key)
                ]
                self._total_weight -= sum(weight for _, weight in dropped)
            finally:
                self._lock.release()

    def clear(self) -> None:
        with self._lock:
            dropped, self._entries, self._total_weight = self._entries, OrderedDict(), 0
        dropped.clear()

    def renew_lock(self) -> None:
        """Replace the lock in a forked child, which lacks any thread that was holding it."""
        self._lock = threading.Lock()

    def _evict(self) -> list[tuple[Value, int]]:
        dropped = []
        while self._total_weight > self.capacity and self._entries:
            dropped.append(self._entries.popitem(last=False)[1])
            self._total_weight -= dropped[-1][1]
        return dropped

    def _weigh(self, value: Value) -> int:
        return 1


def cached_if_short(function: Callable[[str], Value]) -> Callable[[str], Value]:
    """Decorate a function of one text, so that it is not called again for a recent, short text.

    Its results must be immutable.
    """
    cached = lru_cache(_CACHED_TEXTS)(function)

    @wraps(function)
    def call(text: str) -> Value:
        return cached(text) if len(text) <= _SHORT_TEXT else function(text)

    return call
