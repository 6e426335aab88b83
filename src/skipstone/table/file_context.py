"""Access to a lake's files without its catalog, for code that also runs on workers."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from skipstone.common.memory_cache import CacheClient
from skipstone.store.store import Store
from skipstone.table.caches.delete_positions import DeletePositions
from skipstone.table.caches.primary_key_cache import PrimaryKeyCache


class FileContext(Protocol):
    """A lake's files and the caches over them. A `Lake` is one, and so is `LakeFiles`."""

    @property
    def store(self) -> Store: ...

    @property
    def primary_key_cache(self) -> PrimaryKeyCache: ...

    @property
    def delete_positions(self) -> DeletePositions: ...

    def reading(self, folder_id: str) -> AbstractContextManager[None]:
        """Return a context for reading the files of one folder, such as a cube's.

        In it, a `Lake` reports a file that VACUUM has removed as a conflict, and not as damage.
        """


class LakeFiles:
    """A `FileContext` with no catalog, which is all that a warehouse's worker has of a lake.

    Args:
        cache_bytes: The size that it allows the process's cache.
    """

    def __init__(self, store: Store, cache_bytes: int) -> None:
        self.store = store
        self.caches = CacheClient(cache_bytes)
        self.primary_key_cache = PrimaryKeyCache(store, self.caches)
        self.delete_positions = DeletePositions(store, self.primary_key_cache, self.caches)

    def reading(self, folder_id: str) -> AbstractContextManager[None]:
        return nullcontext()
