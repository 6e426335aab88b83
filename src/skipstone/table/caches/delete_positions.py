"""Finds where in a file its dead rows are.

A scan then tests positions against a bitmap of just the blocks that it reads. So DuckDB reads no
ids, and the dead rows elsewhere cost nothing. A lookup goes further: the keys of its block show
which rows can match, and often that the file need not be read at all.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skipstone.common.lru import ByteLruCache
from skipstone.errors import CorruptionError
from skipstone.model.schema.definitions import ROW_ID
from skipstone.model.state.cube import Cube, DataFile
from skipstone.model.state.deletion_vectors import DeletedRows, DeletionVector, Ids
from skipstone.model.values.zone_maps import Mask
from skipstone.plan.pruning.zone_pruning import FileSelection
from skipstone.store.store import Store
from skipstone.table.caches.point_lookup import Lookup, RunLengthKeys
from skipstone.table.caches.primary_key_cache import KEY, KeyIndex, SortedKeys
from skipstone.table.format.column_stats import row_bounds

if TYPE_CHECKING:
    import pyarrow.parquet as pq

RowPositions = NDArray[np.uint32]
"""Positions of rows in a file."""

SMALL_FILE_ROWS = 131_072
NARROW_ROWS = 32_768

_CACHE_BYTES = 288 << 20
_FOOTER_SCALE = 8  # of its bytes in memory to those in the file
_FEW_STRETCHES = 2  # with more, one between the ends might have no match


class FileRowFilter(NamedTuple):
    """Only `rows` of the file can match, and these of them are `dead`, in no order."""

    rows: range
    deleted: RowPositions

    @staticmethod
    def whole(file: DataFile) -> FileRowFilter:
        return FileRowFilter(range(file.rows), _NOTHING.deleted)


_NOTHING = FileRowFilter(range(0), np.zeros(0, np.uint32))


class _Stretch(NamedTuple):
    """What is read at once: a row group or, with none, the whole of a small file."""

    file: DataFile
    group: int | None
    rows: range


class _StoredIds(NamedTuple):
    least: int
    offsets: NDArray[np.unsignedinteger]

    @property
    def nbytes(self) -> int:
        return self.offsets.nbytes


class _Footer(NamedTuple):
    metadata: pq.FileMetaData

    @property
    def nbytes(self) -> int:
        return _FOOTER_SCALE * int(self.metadata.serialized_size)


class DeletePositions:
    def __init__(self, store: Store, key_index: KeyIndex) -> None:
        self._store, self._key_index = store, key_index
        self._kept = ByteLruCache[Any](_CACHE_BYTES)

    def sift(
        self, cube: Cube, span: FileSelection, deleted: DeletedRows, lookup: Lookup | None
    ) -> FileRowFilter:
        file, rows = span.file, span.rows
        stretches = [_Stretch(file, None, range(file.rows))]
        if file.rows > SMALL_FILE_ROWS:
            stretches = [_Stretch(file, *each) for each in span.groups.items()]
        has_keys = lookup and lookup.column.id in cube.column_stats and not file.foreign
        if lookup and has_keys and len(stretches) <= _FEW_STRETCHES:
            found = [(each, near) for each in stretches if (near := self._matching(each, lookup))]
            if not found:
                return _NOTHING
            stretches = [each for each, _ in found]
            rows = range(found[0][1].start, found[-1][1].stop)
            if not deleted.since(cube):
                return FileRowFilter(rows, _NOTHING.deleted)
            if len(rows) <= NARROW_ROWS:
                ids = np.concatenate([self._ids(cube, each, rows, lookup) for each in stretches])
                return FileRowFilter(
                    rows, _places(deleted.among(ids, cube.first_row, cube.end_row), rows)
                )
        places = np.concatenate([
            self._kept.get_or_make(
                ("dead", cube.id, file.path, stretch.group, cube.first_row, record.id),
                partial(self._find, cube, stretch, record),
            )
            for stretch in stretches
            for record in deleted.since(cube)
        ] or [_NOTHING.deleted])  # fmt: skip
        if sum(len(each.rows) for each in stretches) > len(rows):
            places = places[(places >= rows.start) & (places < rows.stop)]
        return FileRowFilter(rows, places)

    def _matching(self, stretch: _Stretch, lookup: Lookup) -> range:
        key = "runs", stretch.file.path, stretch.group, lookup.column.id
        runs: RunLengthKeys = self._kept.get_or_make(key, partial(self._read_runs, stretch, lookup))
        return stretch.rows[runs.matching(lookup.condition)]

    def _known(self, stretch: _Stretch, lookup: Lookup | None) -> SortedKeys | None:
        """What upserts hold of the file, which then need not be read."""
        if lookup is None or not lookup.is_primary_key:
            return None
        return self._key_index.in_order(stretch.file, lookup.column)

    def _find(self, cube: Cube, stretch: _Stretch, record: DeletionVector) -> RowPositions:
        file, _, rows = stretch
        first = cube.first_row + (0 if cube.stores_ids else file.offset + rows.start)
        end = cube.end_row if cube.stores_ids else first + len(rows)
        if not record.ids.range_cardinality(first, end):
            return _NOTHING.deleted
        return _places(record.holds(self._ids(cube, stretch, rows)), rows)

    def _ids(
        self, cube: Cube, stretch: _Stretch, among: range, lookup: Lookup | None = None
    ) -> Ids:
        """Of those of its rows that are `among` these."""
        file, group, rows = stretch
        start, stop = max(rows.start, among.start), min(rows.stop, among.stop)
        if not cube.stores_ids:
            return np.arange(start, stop) + (cube.first_row + file.offset)
        if known := self._known(stretch, lookup):
            return known.offsets[start:stop].astype(np.int64) + cube.first_row
        ids: _StoredIds = self._kept.get_or_make(
            ("ids", file.path, group), partial(self._read_ids, stretch)
        )
        return ids.offsets[start - rows.start : stop - rows.start].astype(np.int64) + ids.least

    def _read_runs(self, stretch: _Stretch, lookup: Lookup) -> RunLengthKeys:
        column, bounds = lookup.column, None
        if known := self._known(stretch, lookup):
            values = known.codes[KEY][stretch.rows.start : stretch.rows.stop]
            bounds = row_bounds(pa.chunked_array([values]), column.type)
        else:
            # Arrow refuses some pages of 32-bit numbers that DuckDB writes. Nothing is then known.
            with suppress(pa.ArrowException, OSError, KeyError):
                bounds = row_bounds(self._read(stretch, column.stored_name), column.type)
        return RunLengthKeys.of(column, bounds, len(stretch.rows))

    def _read_ids(self, stretch: _Stretch) -> _StoredIds:
        try:
            ids: Ids = self._read(stretch, ROW_ID).to_numpy()
        except (pa.ArrowException, OSError, KeyError) as error:
            self._store.verify(stretch.file)
            path = self._store.show(stretch.file.path)
            raise CorruptionError(f'The data file "{path}" is damaged: {error}') from None
        least = int(ids.min())
        return _StoredIds(least, (ids - least).astype(np.min_scalar_type(int(ids.max()) - least)))

    def _read(self, stretch: _Stretch, name: str) -> pa.ChunkedArray:
        import pyarrow.parquet as pq  # slow to import, and a table with no dead row needs none

        with self._store.open(stretch.file) as opened:
            key = "footer", stretch.file.path
            footer = self._kept.get_or_make(key, lambda: _Footer(pq.read_metadata(opened)))
            file = pq.ParquetFile(opened, metadata=footer.metadata, pre_buffer=False)
            if stretch.group is None:
                return file.read([name], use_threads=False)[name]
            return file.read_row_group(stretch.group, [name], use_threads=False)[name]


def _places(is_deleted: Mask, rows: range) -> RowPositions:
    return (is_deleted.nonzero()[0] + rows.start).astype(np.uint32)
