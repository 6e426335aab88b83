"""The one eviction policy of the in-memory caches: drop the least recently used entry."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

_ENTRY_OVERHEAD_BYTES = 256


class SizedInBytes(Protocol):
    """A value that knows how much memory it takes."""

    @property
    def nbytes(self) -> int: ...


Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")
SizedValue = TypeVar("SizedValue", bound=SizedInBytes)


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
        weight = self._weigh(value)
        with self._lock:
            # Dropped values outlive the lock, since destroying one may run arbitrary code.
            dropped = [self._entries.pop(key, (None, 0))]
            self._entries[key] = value, weight
            self._total_weight += weight - dropped[0][1]
            while self._total_weight > self.capacity and self._entries:
                dropped.append(self._entries.popitem(last=False)[1])
                self._total_weight -= dropped[-1][1]

    def clear(self) -> None:
        with self._lock:
            dropped, self._entries, self._total_weight = self._entries, OrderedDict(), 0
        dropped.clear()

    def _weigh(self, value: Value) -> int:
        return 1


class ByteLruCache(LruCache[Hashable, SizedValue]):
    """An LruCache whose `capacity` is in bytes. A larger value evicts all, and itself too."""

    __slots__ = ()

    def _weigh(self, value: SizedValue) -> int:
        return value.nbytes + _ENTRY_OVERHEAD_BYTES
