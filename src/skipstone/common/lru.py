"""What was worked out from files, which never change."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

_ITEM_BYTES = 256


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Item = TypeVar("Item", bound=Sized)


class Cache(Generic[Item]):
    """Beyond its `capacity` in bytes, it drops what was used longest ago."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._items: OrderedDict[Hashable, Item] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def peek(self, key: Hashable) -> Item | None:
        return self._items.get(key)

    def get(self, key: Hashable, make: Callable[[], Item]) -> Item:
        with self._lock:
            if key in self._items:
                self._items.move_to_end(key)
                return self._items[key]
        made = make()
        with self._lock:
            if key not in self._items:
                self._items[key] = made
                self._bytes += made.nbytes + _ITEM_BYTES
            while self._bytes > self.capacity and self._items:
                self._bytes -= self._items.popitem(last=False)[1].nbytes + _ITEM_BYTES
        return made
