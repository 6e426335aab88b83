"""A lake's files, with no catalog: all that a worker has of it."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from skipstone.store.store import Store
from skipstone.table.caches.delete_positions import DeletePositions
from skipstone.table.caches.primary_key_cache import KeyIndex


class FileContext:
    def __init__(self, store: Store, held_bytes: int = 0) -> None:
        self.store = store
        self.key_index = KeyIndex(store, held_bytes)
        self.sieve = DeletePositions(store, self.key_index)

    def reading(self, folder_id: str) -> AbstractContextManager[None]:
        """A context in which that folder's files are read."""
        return nullcontext()
