"""Finds where in a file its dead rows are.

A scan then tests positions against a bitmap of just the blocks that it reads. So DuckDB reads no
ids, and the dead rows elsewhere cost nothing. A lookup goes further: the keys of its block show
which rows can match, and often that the file need not be read at all.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skipstone.errors import CorruptionError
from skipstone.model.cube import Cube, DataFile
from skipstone.model.deaths import DeadSet, Deaths, Ids
from skipstone.model.definitions import ROW_ID, Column, Table
from skipstone.model.keys import Family, key_space
from skipstone.model.zones import Bounds, Mask, Zones
from skipstone.plan.conditions import Condition
from skipstone.plan.pruning import Span
from skipstone.store.store import Store
from skipstone.table.cache import Cache
from skipstone.table.extents import row_bounds

if TYPE_CHECKING:
    import pyarrow.parquet as pq

Places = NDArray[np.uint32]
"""Positions of rows in a file."""

SMALL_FILE_ROWS = 131_072
NARROW_ROWS = 32_768

_CACHE_BYTES = 288 << 20
_FOOTER_SCALE = 8  # of its bytes in memory to those in the file
_FEW_STRETCHES = 2  # with more, one between the ends might have no match
_STRIDE = 128
_NUMBERED = (Family.NUMBER, Family.MOMENT, Family.INSTANT, Family.TIME)


class Lookup(NamedTuple):
    """A condition on the column by which a layout is sorted."""

    condition: Condition
    table: Table
    column: Column

    @staticmethod
    def of(condition: Condition | None, table: Table, column: Column) -> Lookup | None:
        if condition is None or column.id not in condition.column_ids:
            return None
        space = key_space(column.type)
        is_numbered = space is not None and space.family in _NUMBERED and not space.is_wide
        return Lookup(condition, table, column) if is_numbered else None


class Sifted(NamedTuple):
    """Only `rows` of the file can match, and these of them are `dead`, in no order."""

    rows: range
    dead: Places

    @staticmethod
    def whole(file: DataFile) -> Sifted:
        return Sifted(range(file.rows), _NOTHING.dead)


_NOTHING = Sifted(range(0), np.zeros(0, np.uint32))


class _Stretch(NamedTuple):
    """What is read at once: a row group or, with none, the whole of a small file."""

    file: DataFile
    group: int | None
    rows: range


@dataclass(frozen=True)
class _Runs:
    """A stretch's rows as runs of one value. It has bounds for each, and for strides of them."""

    starts: NDArray[np.integer]
    values: Zones
    strides: Zones

    @property
    def nbytes(self) -> int:
        return 14 * self.values.count

    def matching(self, condition: Condition) -> slice:
        """From the first row that may match to the last."""
        strides = condition.may_match(self.strides).nonzero()[0]
        if not len(strides):
            return slice(0, 0)
        start = int(strides[0]) * _STRIDE
        stop = min((int(strides[-1]) + 1) * _STRIDE, self.values.count)
        runs = condition.may_match(self.values.take(np.arange(start, stop))).nonzero()[0] + start
        return slice(*self.starts[[runs[0], runs[-1] + 1]].tolist()) if len(runs) else slice(0, 0)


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


class Sieve:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._kept = Cache[Any](_CACHE_BYTES)

    def sift(self, cube: Cube, span: Span, dead: DeadSet, lookup: Lookup | None) -> Sifted:
        file, rows = span.file, span.rows
        stretches = [_Stretch(file, None, range(file.rows))]
        if file.rows > SMALL_FILE_ROWS:
            stretches = [_Stretch(file, *each) for each in span.groups.items()]
        has_keys = lookup and lookup.column.id in cube.extents and not file.foreign
        if lookup and has_keys and len(stretches) <= _FEW_STRETCHES:
            found = [(each, near) for each in stretches if (near := self._matching(each, lookup))]
            if not found:
                return _NOTHING
            stretches = [each for each, _ in found]
            rows = range(found[0][1].start, found[-1][1].stop)
            if not dead.since(cube):
                return Sifted(rows, _NOTHING.dead)
            if len(rows) <= NARROW_ROWS:
                ids = np.concatenate([self._ids(cube, each, rows) for each in stretches])
                return Sifted(rows, _places(dead.among(ids, cube.first_row, cube.end_row), rows))
        places = np.concatenate([
            self._kept.get(
                ("dead", cube.id, file.path, stretch.group, cube.first_row, record.id),
                partial(self._find, cube, stretch, record),
            )
            for stretch in stretches
            for record in dead.since(cube)
        ] or [_NOTHING.dead])  # fmt: skip
        if sum(len(each.rows) for each in stretches) > len(rows):
            places = places[(places >= rows.start) & (places < rows.stop)]
        return Sifted(rows, places)

    def _matching(self, stretch: _Stretch, lookup: Lookup) -> range:
        key = "runs", stretch.file.path, stretch.group, lookup.column.id
        runs: _Runs = self._kept.get(key, partial(self._read_runs, stretch, lookup.column))
        return stretch.rows[runs.matching(lookup.condition)]

    def _find(self, cube: Cube, stretch: _Stretch, record: Deaths) -> Places:
        file, _, rows = stretch
        first = cube.first_row + (0 if cube.stores_ids else file.offset + rows.start)
        end = cube.end_row if cube.stores_ids else first + len(rows)
        if not record.ids.range_cardinality(first, end):
            return _NOTHING.dead
        return _places(record.holds(self._ids(cube, stretch, rows)), rows)

    def _ids(self, cube: Cube, stretch: _Stretch, among: range) -> Ids:
        """Of those of its rows that are `among` these."""
        file, group, rows = stretch
        start, stop = max(rows.start, among.start), min(rows.stop, among.stop)
        if not cube.stores_ids:
            return np.arange(start, stop) + (cube.first_row + file.offset)
        ids: _StoredIds = self._kept.get(
            ("ids", file.path, group), partial(self._read_ids, stretch)
        )
        return ids.offsets[start - rows.start : stop - rows.start].astype(np.int64) + ids.least

    def _read_runs(self, stretch: _Stretch, column: Column) -> _Runs:
        starts, bounds = np.array([0, len(stretch.rows)]), None
        # Arrow refuses some pages of 32-bit numbers that DuckDB writes. Nothing is then known.
        with suppress(pa.ArrowException, OSError, KeyError):
            bounds = row_bounds(self._read(stretch, column.stored_name), column.type)
        if bounds and bounds.low is not None:
            keys, is_null = bounds.low, bounds.has_nulls
            differs = (keys[1:] != keys[:-1]) | (is_null[1:] != is_null[:-1])
            starts = np.concatenate([[True], differs, [True]]).nonzero()[0]
            keys, is_null = keys[starts[:-1]], is_null[starts[:-1]]
            bounds = Bounds.with_ends(keys, keys, is_null, ~is_null)
        values = Zones(len(starts) - 1, {column.id: bounds}.get)
        return _Runs(starts.astype(np.uint32), values, values.grouped(_STRIDE))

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
            footer = self._kept.get(key, lambda: _Footer(pq.read_metadata(opened)))
            file = pq.ParquetFile(opened, metadata=footer.metadata, pre_buffer=False)
            if stretch.group is None:
                return file.read([name], use_threads=False)[name]
            return file.read_row_group(stretch.group, [name], use_threads=False)[name]


def _places(is_dead: Mask, rows: range) -> Places:
    return (is_dead.nonzero()[0] + rows.start).astype(np.uint32)
