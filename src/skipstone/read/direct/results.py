"""Turns the rows that a direct lookup has found into its result: ordered, or aggregated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from skipstone.common.arrays import as_numpy, int64_array
from skipstone.engine.direct_rows import RowParts
from skipstone.table.direct.blocks import BlockColumn
from skipstone.table.direct.key_columns import FEW_ROWS, as_array, values_at
from skipstone.table.direct.rows import for_arrow, joined, parts_of
from skipstone.table.direct.search import Match, count_rows

_WIDE_INTEGER = pa.decimal128(20, 0)


class SortColumn(NamedTuple):
    """An item of ORDER BY, with the connection's defaults applied."""

    column: BlockColumn
    descends: bool
    has_nulls_first: bool


def selected(
    matches: Sequence[Match],
    outputs: Sequence[BlockColumn],
    order: Sequence[SortColumn],
    window: slice,
) -> tuple[RowParts, list[int] | None]:
    """Return the columns of some rows, and the numbers of those in the window, in their order."""
    numbers = None
    if order and count_rows(matches) <= FEW_ROWS:
        numbers = _order_of_few(matches, order)[window]
    elif order:
        chosen = _sort_order(matches, order)[window]
        kept = np.sort(chosen)
        numbers, matches = kept.searchsorted(chosen).tolist(), _only(matches, kept)
    elif window.stop is not None and (window.start or window.stop < count_rows(matches)):
        matches = _only(matches, np.arange(window.start, min(window.stop, count_rows(matches))))
    return parts_of(matches, outputs), numbers


def aggregated(
    matches: Sequence[Match],
    aggregates: Sequence[tuple[str, BlockColumn | None]],
    schema: pa.Schema,
) -> list[pa.Array]:
    """Return an array of one value for each aggregate. `schema` is that of the result."""
    taken = [(block, for_arrow(positions)) for block, positions, _ in matches]
    found = []
    for (function, column), type_ in zip(aggregates, schema.types, strict=True):
        if column is None:
            found.append(int64_array([count_rows(matches)]))
            continue
        parts = [values_at(block.values[column.name], positions) for block, positions in taken]
        parts = [each for each in parts if each.null_count < len(each)]
        if function == "count":
            found.append(int64_array([sum(len(each) - each.null_count for each in parts)]))
        elif not parts:
            found.append(pa.nulls(1, type_))
        elif function == "sum":
            found.append(_sum(pa.chunked_array(parts), type_))
        else:
            [values] = joined([[each] for each in parts])
            found.append(pa.repeat(pc.min_max(values)[function], 1))
    return found


def _sum(values: pa.ChunkedArray, type_: pa.DataType) -> pa.Array:
    can_overflow = pa.types.is_int64(values.type) or pa.types.is_uint64(values.type)
    total = pc.sum(values.cast(_WIDE_INTEGER) if can_overflow else values)
    return pa.repeat(total, 1).cast(type_)


def _order_of_few(matches: Sequence[Match], order: Sequence[SortColumn]) -> list[int]:
    """Like `_sort_order`, without the cost of calling Arrow."""
    numbers = list(range(count_rows(matches)))
    for column, descends, has_nulls_first in reversed(order):  # each sort is stable
        keys = [key for block, at, _ in matches for key in block.keys(column).keys_or_none(at)]
        nulls = [number for number in numbers if keys[number] is None]
        others = [number for number in numbers if keys[number] is not None]
        others.sort(key=keys.__getitem__, reverse=descends)
        numbers = nulls + others if has_nulls_first else others + nulls
    return numbers


def _sort_order(matches: Sequence[Match], order: Sequence[SortColumn]) -> np.ndarray:
    """Return the numbers of the rows, through all the matches, in their order."""
    arrays, keys = [], list[tuple[str, str, str]]()
    for column, descends, has_nulls_first in order:
        parts = [values_at(block.keys(column).keys, positions) for block, positions, _ in matches]
        arrays.append(pa.chunked_array(parts))
        direction = "descending" if descends else "ascending"
        keys.append((str(len(keys)), direction, "at_start" if has_nulls_first else "at_end"))
    table = pa.table(arrays, [name for name, _, _ in keys])
    return as_numpy(pc.sort_indices(table, keys)).astype(np.int64)


def _only(matches: Sequence[Match], numbers: np.ndarray) -> list[Match]:
    """Return the matches with only the rows of these numbers, which are ascending."""
    kept, start = [], 0
    for each in matches:
        low, high = numbers.searchsorted([start, start + len(each.positions)])
        if low < high:
            kept.append(
                each._replace(positions=as_array(each.positions)[numbers[low:high] - start])
            )
        start += len(each.positions)
    return kept
