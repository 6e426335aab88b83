"""Reads the few rows of a scan from decoded blocks, for a query that DuckDB then runs on them.

The rows are those whose first sort column is in the ranges of the scan's pruning condition. As with
any scan, some may fail the query's filter, which DuckDB applies again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow as pa

from skipstone.engine.cursor import EngineCursor
from skipstone.model.schema.definitions import ROW_ID, Column
from skipstone.model.values.sort_keys import sort_key_codec
from skipstone.plan.access_path import AccessPath
from skipstone.plan.analysis.direct_shapes import can_return
from skipstone.plan.pruning.key_ranges import KeyRange, KeyRanges, point_range
from skipstone.plan.pruning.pruning_predicates import InRanges, Junction, PruningCondition
from skipstone.table.direct.block_cache import fill_of
from skipstone.table.direct.blocks import BlockColumn, ColumnSet
from skipstone.table.direct.rows import stored_rows
from skipstone.table.direct.search import Search
from skipstone.table.lake import Lake
from skipstone.table.scan.row_finder import find_rows

_MAX_KEYS = 256
_MAX_ROWS = 16_384  # more are read as quickly from the files


def rows_of_scan(
    lake: Lake, cursor: EngineCursor, path: AccessPath, columns: Sequence[Column]
) -> pa.Table | None:
    """Return the scan's rows with ROW_ID, and columns named by id, or None to scan files."""
    layout, table = path.chosen.layout, path.request.table
    key = table.columns_by_id.get(layout.keys[0].column_id)
    if key is None or (codec := sort_key_codec(key.type)) is None:
        return None
    wanted = None
    for ranges in _ranges_of(path.condition, key.id):
        own = KeyRanges.of(ranges, codec.has_integer_keys)
        wanted = own.intersection(wanted) if wanted else own
    if wanted is None or not all(can_return(each.type) for each in columns):
        return None
    outputs, keys = list(map(BlockColumn.of, columns)), [BlockColumn.of(key)]
    search = Search(layout, keys, [wanted], (), ColumnSet.of([*outputs, *keys]), max_rows=_MAX_ROWS)
    found = find_rows(lake, path.table_data, search, partial(fill_of, cursor))
    if found is None:
        return None
    return stored_rows(found.matches, columns) if found.matches else pa.table({ROW_ID: []})


def _ranges_of(condition: PruningCondition | None, column_id: int) -> Iterator[Sequence[KeyRange]]:
    """Yield each set of ranges that the condition demands of the column."""
    if isinstance(condition, Junction) and not condition.is_or:
        for part in condition.parts:
            yield from _ranges_of(part, column_id)
    elif isinstance(condition, InRanges) and condition.subject == column_id and not condition.nulls:
        if condition.ranges:
            if not condition.any_value and len(condition.ranges) <= _MAX_KEYS:
                yield condition.ranges
        elif (keys := condition.listed_keys) is not None and len(keys) <= _MAX_KEYS:
            yield list(map(point_range, keys.to_pylist()))
