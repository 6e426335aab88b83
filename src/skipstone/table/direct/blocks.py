"""A block of rows that is decoded in memory, and the search for rows in it.

A block here is a Parquet row group, a part of one, or a batch of the log. It holds only the columns
that lookups have needed, in their stored form. Nothing relies on how its rows are ordered: an index
of the searched columns sorts them, unless they turn out to be sorted already.
"""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from skipstone.common.arrays import as_numpy, int64_array, one_array
from skipstone.model.schema.definitions import Column
from skipstone.plan.pruning.key_ranges import KeyRange, KeyRanges
from skipstone.table.direct.key_columns import KeyColumn, RowPositions, concat_positions
from skipstone.table.format.sort_key_arrays import to_sort_keys

FillValue = Callable[[Column], pa.ChunkedArray]
"""Returns the one stored value that a column has in the rows that are older than it."""

_NAME = attrgetter("name")
_UUID = pa.binary(16)
_FENCE_ROWS = 16
_SCANNED_ROWS = 2560


class BlockColumn(NamedTuple):
    """A column, with the name under which blocks hold it.

    A clone shares blocks with its table, and may add another column under the same id. So the name
    has all that decides the values.
    """

    column: Column
    name: str

    @staticmethod
    def of(column: Column) -> BlockColumn:
        return BlockColumn(column, f"{column.id} {column.type.text} {column.fill}")


class ColumnSet(NamedTuple):
    """The distinct columns that a lookup needs."""

    all: Sequence[BlockColumn]
    names: frozenset[str]

    @staticmethod
    def of(columns: Iterable[BlockColumn]) -> ColumnSet:
        by_name = {each.name: each for each in columns}
        return ColumnSet(list(by_name.values()), frozenset(by_name))


class _KeyIndex(NamedTuple):
    """The rows that have no NULL in some columns, in the order of those columns.

    Attributes:
        positions: Each such row's position in the block, or None if that is its own number.
        fences: Every `_FENCE_ROWS`th key of the first column, or none. A list is quicker to search.
    """

    columns: Sequence[KeyColumn]
    positions: NDArray[np.int64] | None
    fences: list[Any]

    def span(self, start: Any, stop: Any) -> tuple[int, int]:
        """Return the numbers of the rows whose first column is in a range."""
        leading, fence = self.columns[0], bisect_left(self.fences, start)
        low = max(fence - 1, 0) * _FENCE_ROWS
        high = fence * _FENCE_ROWS if fence < len(self.fences) else leading.count
        low = leading.first_from(start, low, high)
        return low, leading.end_before(stop, low, leading.count)


class DecodedBlock:
    """Some columns of one block. Threads may share it, since what it holds never changes.

    Args:
        is_kept: Whether it will be searched again, so that a quicker index pays.

    Attributes:
        values: The columns that it has, by `BlockColumn.name`.
        stored_ids: The rows' ids, if its file stores them.
        nbytes: The memory that it takes so far.
    """

    def __init__(self, rows: int, is_kept: bool = True) -> None:
        self.rows, self.nbytes, self._is_kept = rows, 0, is_kept
        self.values: dict[str, pa.Array] = {}
        self.stored_ids: NDArray[np.int64] | None = None
        self._was_scanned = False
        self._struct: tuple[tuple[str, ...], pa.Array] = (), None
        self._keys: dict[str, KeyColumn] = {}
        self._indexes: dict[tuple[str, ...], _KeyIndex] = {}

    def add(self, column: BlockColumn, values: pa.Array | pa.ChunkedArray) -> None:
        """Take a column's stored values, from Parquet or the log. A lone value is repeated."""
        array = one_array(values)
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        if column.column.type.id in ("uuid", "hugeint", "uhugeint") and array.type != _UUID:
            array = _parsed_uuids(array)
        if len(array) < self.rows:
            array = array.take(int64_array(np.zeros(self.rows, np.int64)))
        self.values[column.name] = array
        self.nbytes += array.get_total_buffer_size()

    def part(self, rows: range) -> DecodedBlock:
        """Return a block of some of the rows, for one lookup."""
        part = DecodedBlock(len(rows), is_kept=False)
        part.values = {
            name: each.slice(rows.start, len(rows)) for name, each in self.values.items()
        }
        if self.stored_ids is not None:
            part.stored_ids = self.stored_ids[rows.start : rows.stop]
        return part

    def as_struct(self, names: tuple[str, ...]) -> pa.Array:
        """Return these columns as the fields of one array, which shares their memory."""
        known, struct = self._struct
        if known != names:
            struct = pa.StructArray.from_arrays([self.values[each] for each in names], names)
            self._struct = names, struct
        return struct

    def keys(self, column: BlockColumn) -> KeyColumn:
        if (found := self._keys.get(column.name)) is None:
            values = self.values[column.name]
            found = self._keys[column.name] = KeyColumn(to_sort_keys(values, column.column.type))
            self.nbytes += found.keys.get_total_buffer_size()
        return found

    def scan(
        self, columns: Sequence[BlockColumn], wanted: Sequence[KeyRanges]
    ) -> RowPositions | None:
        """Like `search`, in the block's own order. Return None if an index is the better way.

        The log's last batch is replaced at each write, and so may be searched only once.
        """
        if self.rows > _SCANNED_ROWS or self._was_scanned:
            return None
        self._was_scanned = True
        positions: RowPositions = range(self.rows)
        for column, ranges in zip(columns, wanted, strict=True):
            positions = self.keys(column).passing(positions, ranges)
        return positions

    def search(
        self,
        columns: Sequence[BlockColumn],
        first: Sequence[KeyRange],
        later: Sequence[KeyRanges],
    ) -> RowPositions:
        """Return the rows whose values in these columns are wanted, in the order of those values.

        Args:
            first: The wanted ranges of the first column.
            later: What is wanted of each further column.
        """
        index = self._index(columns)
        parts = list[RowPositions]()
        for start, stop in first:
            low, high = index.span(start, stop)
            if later:
                parts += _narrowed(index.columns, later, low, high)
            elif low < high:
                parts.append(range(low, high))
        if not parts:
            return range(0)
        found = concat_positions(parts)
        if index.positions is None:
            return found
        return index.positions[
            slice(found.start, found.stop) if isinstance(found, range) else found
        ]

    def _index(self, columns: Sequence[BlockColumn]) -> _KeyIndex:
        names = tuple(map(_NAME, columns))
        if (index := self._indexes.get(names)) is None:
            index = _key_index([self.keys(each) for each in columns])
            if self._is_kept:
                index = self._indexes[names] = index._replace(fences=_fences(index.columns[0].keys))
            self.nbytes += sum(map(sys.getsizeof, index.fences[:1])) * 2 * len(index.fences)
            if index.positions is not None:
                self.nbytes += index.positions.nbytes + sum(e.keys.nbytes for e in index.columns)
        return index


def _narrowed(
    columns: Sequence[KeyColumn], wanted: Sequence[KeyRanges], low: int, high: int
) -> Iterator[RowPositions]:
    """Yield the rows from `low` to `high` of an index that have wanted values after `columns[0]`.

    Where that column has one value, the next is sorted, and can be searched too.
    """
    if low == high:
        return
    searched, *rest = columns
    if rest and searched.key_at(low) == searched.key_at(high - 1):
        for start, stop in wanted[0].ranges:
            low = rest[0].first_from(start, low, high)
            yield from _narrowed(rest, wanted[1:], low, rest[0].end_before(stop, low, high))
        return
    positions: RowPositions = range(low, high)
    for column, ranges in zip(rest, wanted, strict=True):
        positions = column.passing(positions, ranges)
    yield positions


def _key_index(columns: Sequence[KeyColumn]) -> _KeyIndex:
    arrays = [each.keys for each in columns]
    if not any(each.null_count for each in arrays) and _are_sorted(arrays):
        return _KeyIndex(columns, None, [])
    table = pa.table(arrays, names=list(map(str, range(len(arrays)))))
    order = pc.sort_indices(table, [(name, "ascending") for name in table.column_names])
    has_values = reduce(pc.and_, (each.is_valid() for each in arrays))
    order = order.filter(has_values.take(order)).cast(pa.int64())
    arrays = [each.take(order) for each in arrays]
    return _KeyIndex(list(map(KeyColumn, arrays)), as_numpy(order), [])


def _fences(keys: pa.Array) -> list[Any]:
    return keys.take(int64_array(np.arange(0, len(keys), _FENCE_ROWS))).to_pylist()  # type: ignore[no-any-return]


def _are_sorted(arrays: Sequence[pa.Array]) -> bool:
    """Whether the rows of these columns are in ascending order."""
    *earlier, last = arrays
    if not earlier and pa.types.is_integer(last.type):
        numbers = as_numpy(last)
        return bool((numbers[:-1] <= numbers[1:]).all())
    in_order = pc.less_equal(last[:-1], last[1:])
    for each in reversed(earlier):
        is_tie = pc.and_(pc.equal(each[:-1], each[1:]), in_order)
        in_order = pc.or_(pc.less(each[:-1], each[1:]), is_tie)
    return bool(pc.all(in_order, min_count=0).as_py())


def _parsed_uuids(texts: pa.Array) -> pa.Array:
    """Return the bytes of UUIDs. The log has them as text, as DuckDB gives them to Arrow."""
    digits = (text and bytes.fromhex(text.replace("-", "")) for text in texts.to_pylist())
    return pa.array(digits, _UUID, size=len(texts))
