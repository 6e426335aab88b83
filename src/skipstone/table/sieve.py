"""Finds where in a file its dead rows are.

A scan then tests positions against a bitmap of just the blocks that it reads. So DuckDB reads no
ids, and the dead rows elsewhere cost nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from skipstone.errors import CorruptionError
from skipstone.model.cube import Cube, DataFile
from skipstone.model.deaths import Deaths, Ids
from skipstone.model.definitions import ROW_ID
from skipstone.plan.pruning import Span
from skipstone.store.local import LocalStore
from skipstone.table.cache import Cache

Places = NDArray[np.uint32]
"""Positions of rows in a file."""

_CACHE_BYTES = 192 << 20
_NONE: Places = np.zeros(0, np.uint32)


class Sieve:
    def __init__(self, store: LocalStore) -> None:
        self._store = store
        self._cache = Cache[NDArray[Any]](_CACHE_BYTES)

    def dead_rows(self, cube: Cube, span: Span, records: Sequence[Deaths]) -> Places:
        """The rows of the span that the records name, in no order."""
        file = span.file
        found = [
            self._cache.get(
                (file.path, group, cube.first_row, record.id),
                partial(self._find, cube, file, group, rows, record),
            )
            for group, rows in span.groups.items()
            for record in records
        ]
        return np.concatenate(found)

    def _find(self, cube: Cube, file: DataFile, group: int, rows: range, record: Deaths) -> Places:
        first = cube.first_row + (0 if cube.stores_ids else file.offset + rows.start)
        end = cube.end_row if cube.stores_ids else first + len(rows)
        if not record.ids.range_cardinality(first, end):
            return _NONE
        if cube.stores_ids:
            ids = self._cache.get((file.path, group), partial(self._read_ids, file, group))
        else:
            ids = np.arange(first, end)
        return (record.holds(ids).nonzero()[0] + rows.start).astype(np.uint32)

    def _read_ids(self, file: DataFile, group: int) -> Ids:
        path = self._store.locate(file.path)
        try:
            with pa.OSFile(path) as opened:
                rows = pq.ParquetFile(opened).read_row_group(group, [ROW_ID], use_threads=False)
            ids: Ids = rows[ROW_ID].to_numpy()
        except (pa.ArrowException, OSError, KeyError) as error:
            self._store.verify(file)
            raise CorruptionError(f'The data file "{path}" is damaged: {error}') from None
        return ids
