"""Finds where in a file its dead rows are.

A scan then tests positions against a bitmap of just the blocks that it reads. So DuckDB reads no
ids, and the dead rows elsewhere cost nothing. A lookup goes further: the keys of its block show
which rows can match, and often that the file need not be read at all.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from skipstone.errors import CorruptionError
from skipstone.model.cube import Cube, DataFile
from skipstone.model.deaths import DeadSet, Deaths, Ids
from skipstone.model.definitions import ROW_ID, Column, Table
from skipstone.model.keys import Family, key_space
from skipstone.model.zones import Mask, Zones
from skipstone.plan.conditions import Condition
from skipstone.plan.pruning import Span
from skipstone.store.store import Store
from skipstone.table.cache import Cache
from skipstone.table.extents import row_bounds
from skipstone.table.key_index import KEY, KeyIndex

Places = NDArray[np.uint32]
"""Positions of rows in a file."""

_CACHE_BYTES = 192 << 20
_SMALL_FILE_ROWS = 131_072
_STRIDE = 128
NARROW_ROWS = 16_384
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
class _Keys:
    """A stretch's ids, and its bounds on one column: of each row, and of each stride of rows."""

    ids: Ids | None
    rows: Zones
    strides: Zones

    @property
    def nbytes(self) -> int:
        return 18 * self.rows.count


class Sieve:
    def __init__(self, store: Store, key_index: KeyIndex) -> None:
        self._key_index = key_index
        self._store = store
        self._arrays = Cache[NDArray[Any]](_CACHE_BYTES)
        self._keys = Cache[_Keys](_CACHE_BYTES // 2)

    def sift(self, cube: Cube, span: Span, dead: DeadSet, lookup: Lookup | None) -> Sifted:
        file, rows = span.file, span.rows
        stretches = [_Stretch(file, None, range(file.rows))]
        if file.rows > _SMALL_FILE_ROWS:
            stretches = [_Stretch(file, *each) for each in span.groups.items()]
        if lookup and len(stretches) == 1 and lookup.column.id in cube.extents:
            sifted = self._look_up(cube, stretches[0], dead, lookup)
            if sifted is not None:
                return sifted
        places = np.concatenate([
            self._arrays.get(
                (file.path, stretch.group, cube.first_row, record.id),
                partial(self._find, cube, stretch, record),
            )
            for stretch in stretches
            for record in dead.since(cube)
        ])  # fmt: skip
        if len(stretches[0].rows) > len(rows):
            places = places[(places >= rows.start) & (places < rows.stop)]
        return Sifted(rows, places)

    def _look_up(
        self, cube: Cube, stretch: _Stretch, dead: DeadSet, lookup: Lookup
    ) -> Sifted | None:
        """From the first row that may match to the last, unless those are many."""
        read = partial(self._read_keys, cube, stretch, lookup)
        keys = self._keys.get((stretch.file.path, stretch.group, lookup.column.id), read)
        strides = lookup.condition.may_match(keys.strides).nonzero()[0].tolist()
        if not strides:
            return _NOTHING
        start, stop = strides[0] * _STRIDE, min((strides[-1] + 1) * _STRIDE, len(stretch.rows))
        if stop - start > NARROW_ROWS or keys.rows.bounds(lookup.column.id) is None:
            return None
        places = lookup.condition.may_match(keys.rows.take(np.arange(start, stop))).nonzero()[0]
        if not len(places):
            return _NOTHING
        near = slice(start + int(places[0]), start + int(places[-1]) + 1)
        rows = stretch.rows[near]
        ids = _ids_by_place(cube, stretch.file, rows) if keys.ids is None else keys.ids[near]
        return Sifted(rows, _places(dead.among(ids, cube.first_row, cube.end_row), rows))

    def _find(self, cube: Cube, stretch: _Stretch, record: Deaths) -> Places:
        file, group, rows = stretch
        first = cube.first_row + (0 if cube.stores_ids else file.offset + rows.start)
        end = cube.end_row if cube.stores_ids else first + len(rows)
        if not record.ids.range_cardinality(first, end):
            return _NOTHING.dead
        if cube.stores_ids:
            ids = self._arrays.get((file.path, group), partial(self._read_ids, stretch))
        else:
            ids = _ids_by_place(cube, file, rows)
        return _places(record.holds(ids), rows)

    def _read_keys(self, cube: Cube, stretch: _Stretch, lookup: Lookup) -> _Keys:
        column, ids, bounds = lookup.column, None, None
        if known := self._key_index.known(lookup.table, stretch.file, column):
            within = slice(stretch.rows.start, stretch.rows.stop)
            ids = (
                known.offsets[within].astype(np.int64) + cube.first_row if cube.stores_ids else None
            )
            bounds = row_bounds(pa.chunked_array([known.codes[KEY][within]]), column.type)
        else:
            # Arrow refuses some pages of 32-bit numbers that DuckDB writes. Nothing is then known.
            with suppress(pa.ArrowException, OSError, KeyError):
                read = self._read(stretch, [column.stored_name, *[ROW_ID] * cube.stores_ids])
                ids = read[ROW_ID].to_numpy() if cube.stores_ids else None
                bounds = row_bounds(read[column.stored_name], column.type)
        rows = Zones(len(stretch.rows), {column.id: bounds}.get)
        return _Keys(ids, rows, rows.grouped(_STRIDE))

    def _read_ids(self, stretch: _Stretch) -> Ids:
        try:
            ids: Ids = self._read(stretch, [ROW_ID])[ROW_ID].to_numpy()
        except (pa.ArrowException, OSError, KeyError) as error:
            self._store.verify(stretch.file)
            path = self._store.show(stretch.file.path)
            raise CorruptionError(f'The data file "{path}" is damaged: {error}') from None
        return ids

    def _read(self, stretch: _Stretch, names: list[str]) -> pa.Table:
        with self._store.open(stretch.file) as opened:
            file = pq.ParquetFile(opened, pre_buffer=False)
            if stretch.group is None:
                return file.read(names, use_threads=False)
            return file.read_row_group(stretch.group, names, use_threads=False)


def _ids_by_place(cube: Cube, file: DataFile, rows: range) -> Ids:
    first = cube.first_row + file.offset
    return np.arange(first + rows.start, first + rows.stop)


def _places(is_dead: Mask, rows: range) -> Places:
    return (is_dead.nonzero()[0] + rows.start).astype(np.uint32)
