"""Files come first, then the commit. They are removed only when it surely did not happen."""

from __future__ import annotations

import time
from collections.abc import Container

from skipstone.errors import OperationalError
from skipstone.model.layout import Layout
from skipstone.store.local import LocalStore
from skipstone.table.writer import CubeWriter

GRACE_SECONDS = 48 * 3600
"""VACUUM leaves a file that no commit names for this long."""


class Drafts:
    """The cubes that a transaction has written."""

    def __init__(self, store: LocalStore) -> None:
        self._store = store
        self._writers: list[CubeWriter] = []
        self._first_written = 0.0

    def writer(self, layout: Layout, stores_ids: bool) -> CubeWriter:
        self._first_written = self._first_written or time.time()
        self._writers.append(CubeWriter(self._store, layout, stores_ids))
        return self._writers[-1]

    def ids_for_commit(self) -> frozenset[str]:
        if self._writers and time.time() - self._first_written > GRACE_SECONDS / 2:
            raise OperationalError(
                f"A transaction must commit within {GRACE_SECONDS // 7200} hours of writing its "
                "first file, or VACUUM might take that for a leftover. Nothing was stored."
            )
        return frozenset(writer.id for writer in self._writers)

    def discard(self, but: Container[str] = ()) -> None:
        writers, self._writers = self._writers, []
        for writer in writers:
            if writer.id not in but:
                writer.discard()
