"""Takes the values of the rows that a search has found from their blocks."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

import numpy as np
import pyarrow as pa

from skipstone.common.arrays import int64_array, one_array
from skipstone.engine.direct_rows import RowParts
from skipstone.model.schema.definitions import ROW_ID, Column
from skipstone.table.caches.memtable import concatenated, entry_names
from skipstone.table.direct.blocks import BlockColumn
from skipstone.table.direct.key_columns import RowPositions, as_list, values_at
from skipstone.table.direct.search import Match

_SLICED_ROWS = 6  # so many slices of one row are quicker than one `take`
_FEW_MATCHES = 4
_TYPE = attrgetter("type")


def parts_of(matches: Sequence[Match], outputs: Sequence[BlockColumn]) -> RowParts:
    """Return these columns of the rows, in parts that may share memory with the blocks."""
    if len(matches) > _FEW_MATCHES and len(outputs) > 1:  # one cut then serves all the columns
        names = tuple(each.name for each in outputs)
        rows = [cut for block, at, _ in matches for [cut] in _cuts([block.as_struct(names)], at)]
        return [pa.concat_arrays(list(alike)).flatten() for _, alike in groupby(rows, _TYPE)]
    return [
        part
        for block, positions, _ in matches
        for part in _cuts([block.values[each.name] for each in outputs], positions)
    ]


def _cuts(arrays: Sequence[pa.Array], positions: RowPositions) -> RowParts:
    """Return the arrays' values at these positions."""
    if isinstance(taken := for_arrow(positions), range):
        return [[each.slice(taken.start, len(taken)) for each in arrays]]
    if len(positions) <= _SLICED_ROWS:
        return [[each.slice(at, 1) for each in arrays] for at in as_list(positions)]
    indices = int64_array(taken)
    return [[each.take(indices) for each in arrays]]


def sort_keys_of(matches: Sequence[Match], column: BlockColumn) -> pa.ChunkedArray:
    """Return a column's sort keys in the rows, of which there must be some."""
    return pa.chunked_array([values_at(block.keys(column).keys, at) for block, at, _ in matches])


def stored_columns(matches: Sequence[Match], columns: Sequence[Column]) -> list[pa.Array]:
    """Return these columns of the rows, of which there must be some."""
    return joined(parts_of(matches, list(map(BlockColumn.of, columns))))


def stored_rows(matches: Sequence[Match], columns: Sequence[Column]) -> pa.Table:
    """Like `stored_columns`, as a table with columns named by id, and ROW_ID."""
    rows = stored_columns(matches, columns)
    ids = int64_array(np.concatenate([each.ids() for each in matches]))
    return pa.table([*rows, ids], [*entry_names(columns), ROW_ID])


def joined(parts: RowParts) -> list[pa.Array]:
    """Return one array for each column, which shares no memory with the blocks."""
    try:
        return list(map(pa.concat_arrays, zip(*parts, strict=True)))
    except pa.ArrowInvalid:  # the log and the files may have different types for one column
        names = list(map(str, range(len(parts[0]))))
        rows = concatenated([pa.table(list(each), names) for each in parts])
        return list(map(one_array, rows.columns))


def for_arrow(positions: RowPositions) -> RowPositions:
    """Return the positions in the form in which the rows are taken most quickly."""
    if isinstance(positions, range):
        return positions
    first, last = positions.item(0), positions.item(-1)
    return range(first, last + 1) if last - first + 1 == len(positions) else positions
