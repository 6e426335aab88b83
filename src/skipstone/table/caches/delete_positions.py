"""Finds the rows of a file that a scan must keep, and caches what that takes.

Deleted row ids are translated into positions within the file. A scan then tests each row's position
against a bitmap of just the blocks that it reads. So DuckDB reads no ids, and deleted rows
elsewhere cost nothing.

A *lookup*, a condition on the layout's first sort column, goes further, whether or not the file has
deleted rows. That column's values show which rows can match, and often that the file need not be
read at all.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skipstone.common.memory_cache import CacheClient
from skipstone.errors import CorruptionError
from skipstone.model.schema.definitions import ROW_ID, ROW_ID_FIELD
from skipstone.model.state.cube import Cube, DataFile
from skipstone.model.state.deletion_vectors import DeletedRows, DeletionVector, Ids
from skipstone.model.values.zone_maps import Mask
from skipstone.plan.pruning.zone_pruning import FileSelection
from skipstone.store.checksums import Chunks
from skipstone.store.store import Store
from skipstone.table.caches.point_lookup import Lookup, RunLengthKeys
from skipstone.table.caches.primary_key_cache import KEY, PrimaryKeyCache, SortedKeys
from skipstone.table.format.column_stats import stats_per_row

if TYPE_CHECKING:
    import pyarrow.parquet as pq

RowPositions = NDArray[np.uint32]
"""Positions of rows in a file."""

SMALL_FILE_ROWS = 131_072
"""A file of up to this many rows is read and cached whole, and a larger one by block."""
NARROW_ROWS = 32_768
"""A lookup that leaves up to this many rows of a file tests their ids directly."""

_FOOTER_SCALE = 8  # how many times larger a footer is in memory than in the file
_MAX_LOOKUP_UNITS = 2  # with more, one in the middle might have no match, and leave a gap


class FileRowFilter(NamedTuple):
    """Which rows of a file to read: those at the positions `rows`, except the `deleted` ones.

    `deleted` is in no particular order.
    """

    rows: range
    deleted: RowPositions

    @staticmethod
    def whole(file: DataFile) -> FileRowFilter:
        return FileRowFilter(range(file.rows), _NOTHING.deleted)


_NOTHING = FileRowFilter(range(0), np.zeros(0, np.uint32))


class _ReadUnit(NamedTuple):
    """The unit of reading and caching: one block, or all of a small file if `group` is None."""

    file: DataFile
    group: int | None
    rows: range


class _StoredIds(NamedTuple):
    """The row ids of a read unit, as offsets from the least of them."""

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
    """Finds the rows of a file that a scan must leave out, and caches what that takes.

    Positions are cached for each deletion vector, so a new delete leaves the others' positions
    valid.
    """

    def __init__(self, store: Store, primary_keys: PrimaryKeyCache, caches: CacheClient) -> None:
        self._store, self._primary_keys = store, primary_keys
        self._cache = caches.section("deleted positions")

    def row_filter(
        self, cube: Cube, selection: FileSelection, deleted: DeletedRows, lookup: Lookup | None
    ) -> FileRowFilter:
        """Return the filter for the selected blocks of one file, narrowed by a lookup if any."""
        file, rows = selection.file, selection.rows
        units = [_ReadUnit(file, None, range(file.rows))]
        if file.rows > SMALL_FILE_ROWS:
            units = [_ReadUnit(file, *each) for each in selection.row_groups.items()]
        has_keys = lookup and lookup.column.id in cube.column_stats and not file.external
        if lookup and has_keys and len(units) <= _MAX_LOOKUP_UNITS:
            found = [(each, near) for each in units if (near := self._matching(each, lookup))]
            if not found:
                return _NOTHING
            units = [each for each, _ in found]
            rows = range(found[0][1].start, found[-1][1].stop)
            if not deleted.newer_than(cube):
                return FileRowFilter(rows, _NOTHING.deleted)
            if len(rows) <= NARROW_ROWS:
                ids = np.concatenate([self._ids(cube, each, rows, lookup) for each in units])
                return FileRowFilter(
                    rows, _positions(deleted.deleted_mask(ids, cube.first_row, cube.end_row), rows)
                )
        positions = np.concatenate([
            self._cache.get_or_make(
                ("deleted", cube.id, file.path, unit.group, cube.first_row, vector.id),
                partial(self._find, cube, unit, vector),
            )
            for unit in units
            for vector in deleted.newer_than(cube)
        ] or [_NOTHING.deleted])  # fmt: skip
        if sum(len(each.rows) for each in units) > len(rows):
            positions = positions[(positions >= rows.start) & (positions < rows.stop)]
        return FileRowFilter(rows, positions)

    def _matching(self, unit: _ReadUnit, lookup: Lookup) -> range:
        """Return the positions from the first row that may match the lookup to the last."""
        key = "runs", unit.file.path, unit.group, lookup.column.id
        runs: RunLengthKeys = self._cache.get_or_make(key, partial(self._read_runs, unit, lookup))
        return unit.rows[runs.matching(lookup.condition)]

    def _cached_keys(self, unit: _ReadUnit, lookup: Lookup | None) -> SortedKeys | None:
        """Return the file's primary keys if an upsert has cached them, to spare reading it."""
        if lookup is None or not lookup.is_primary_key:
            return None
        return self._primary_keys.cached_in_file_order(unit.file, lookup.column)

    def _find(self, cube: Cube, unit: _ReadUnit, vector: DeletionVector) -> RowPositions:
        """Return the positions in the unit of the rows that one deletion vector deletes."""
        file, _, rows = unit
        first = cube.first_row + (0 if cube.stores_ids else file.offset + rows.start)
        end = cube.end_row if cube.stores_ids else first + len(rows)
        if not vector.ids.range_cardinality(first, end):
            return _NOTHING.deleted
        return _positions(vector.contains(self._ids(cube, unit, rows)), rows)

    def _ids(self, cube: Cube, unit: _ReadUnit, among: range, lookup: Lookup | None = None) -> Ids:
        """Return the ids of the unit's rows whose positions are `among` these."""
        file, group, rows = unit
        start, stop = max(rows.start, among.start), min(rows.stop, among.stop)
        if not cube.stores_ids:
            return np.arange(start, stop) + (cube.first_row + file.offset)
        if cached := self._cached_keys(unit, lookup):
            return cached.offsets[start:stop].astype(np.int64) + cube.first_row
        ids: _StoredIds = self._cache.get_or_make(
            ("ids", file.path, group), partial(self._read_ids, unit)
        )
        return ids.offsets[start - rows.start : stop - rows.start].astype(np.int64) + ids.least

    def _read_runs(self, unit: _ReadUnit, lookup: Lookup) -> RunLengthKeys:
        column, bounds = lookup.column, None
        if cached := self._cached_keys(unit, lookup):
            values = cached.codes[KEY][unit.rows.start : unit.rows.stop]
            bounds = stats_per_row(pa.chunked_array([values]), column.type)
        else:
            # Arrow refuses some pages of 32-bit numbers that DuckDB writes. Nothing is then known.
            with suppress(pa.ArrowException, OSError, KeyError):
                bounds = stats_per_row(self._read(unit, column.stored_name, column.id), column.type)
        return RunLengthKeys.from_row_stats(column, bounds, len(unit.rows))

    def _read_ids(self, unit: _ReadUnit) -> _StoredIds:
        try:
            ids: Ids = self._read(unit, ROW_ID, ROW_ID_FIELD).to_numpy()
        except (pa.ArrowException, OSError, KeyError) as error:
            self._store.verify(unit.file)
            path = self._store.display_path(unit.file.path)
            raise CorruptionError(f'The data file "{path}" is damaged: {error}') from None
        least = int(ids.min())
        return _StoredIds(least, (ids - least).astype(np.min_scalar_type(int(ids.max()) - least)))

    def _read(self, unit: _ReadUnit, name: str, column_id: int) -> pa.ChunkedArray:
        import pyarrow.parquet as pq  # slow to import, and most queries never get here

        blocks = None if unit.group is None else (unit.group,)
        self._store.verify_ahead(unit.file, (Chunks((column_id,), blocks),))
        with self._store.open(unit.file) as opened:
            key = "footer", unit.file.path
            footer = self._cache.get_or_make(key, lambda: _Footer(pq.read_metadata(opened)))
            file = pq.ParquetFile(opened, metadata=footer.metadata, pre_buffer=False)
            if unit.group is None:
                return file.read([name], use_threads=False)[name]
            return file.read_row_group(unit.group, [name], use_threads=False)[name]


def _positions(is_deleted: Mask, rows: range) -> RowPositions:
    return (is_deleted.nonzero()[0] + rows.start).astype(np.uint32)
