"""Turns the rows that a direct lookup has found into its result: ordered, or aggregated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from skipstone.common.arrays import as_numpy
from skipstone.engine.direct_rows import DirectRows, ResultHeader, RowParts
from skipstone.model.schema.definitions import Column
from skipstone.model.values.expression_settings import ExpressionSettings
from skipstone.plan.analysis.direct_shapes import DirectShape
from skipstone.plan.expr.constants import Bindings
from skipstone.read.direct.aggregates import Groups, totals
from skipstone.read.expression_evaluator import SQL_ERRORS
from skipstone.table.direct.blocks import BlockColumn
from skipstone.table.direct.key_columns import FEW_ROWS, as_array
from skipstone.table.direct.rows import joined, parts_of, sort_keys_of
from skipstone.table.direct.search import Match, count_rows

_ALL_ROWS = slice(0, None)


class _SortColumn(NamedTuple):
    """An item of ORDER BY, with the connection's defaults applied."""

    column: BlockColumn
    descends: bool
    has_nulls_first: bool


class ResultPlan:
    """How the result of a direct shape is made from the rows that pass its filter.

    Attributes:
        columns: The columns that this takes, some perhaps twice.
    """

    def __init__(self, shape: DirectShape, settings: ExpressionSettings) -> None:
        self._counts = shape.counts
        self._outputs = list(map(BlockColumn.of, shape.outputs))
        self.aggregates = [
            (f, BlockColumn.of(column) if column else None) for f, column in shape.aggregates
        ]
        self.group_keys = list(map(BlockColumn.of, shape.group_keys))
        self.order = [
            _SortColumn(
                BlockColumn.of(each.expr),
                descends := settings.descends(each.direction),
                settings.has_nulls_first(each.nulls, descends),
            )
            for each in shape.order
            if isinstance(each.expr, Column)
        ]
        self.columns = [*self._outputs, *self.group_keys, *(each.column for each in self.order)]
        self.columns += (column for _, column in self.aggregates if column)

    def window(self, values: Bindings) -> slice | None:
        """Return the rows that LIMIT and OFFSET keep, or None unless they are whole numbers."""
        if not self._counts:
            return _ALL_ROWS
        try:
            constants = values.constants(self._counts)
        except SQL_ERRORS:
            return None
        numbers = [int(t) for kind, t in constants if kind == "INTEGER" and t and t.isdecimal()]
        if len(numbers) < len(constants) or sum(numbers) >= 2**31:
            return None
        return slice(sum(numbers[1:]), sum(numbers))

    def rows(
        self, matches: Sequence[Match], window: slice, header: ResultHeader
    ) -> DirectRows | None:
        """Return the result, or None to leave the query to DuckDB."""
        if self.group_keys and count_rows(matches):
            return self._grouped(matches, window, header)
        if self.aggregates and not self.group_keys:
            return DirectRows(
                header, [totals(matches, self.aggregates, header.schema)], None, joined
            )
        parts, order = _selected(matches, self._outputs, self.order, window)
        return DirectRows(header, parts, order, joined)

    def _grouped(
        self, matches: Sequence[Match], window: slice, header: ResultHeader
    ) -> DirectRows | None:
        groups = Groups(matches, self.group_keys)
        if (columns := groups.totals(self.aggregates, header.schema)) is None:
            return None
        order = list(range(len(groups.firsts)))
        if self.order:
            order = _sort_order(_only(matches, groups.firsts), self.order).tolist()
        return DirectRows(header, [columns], order[window], joined)


def _selected(
    matches: Sequence[Match],
    outputs: Sequence[BlockColumn],
    order: Sequence[_SortColumn],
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


def _order_of_few(matches: Sequence[Match], order: Sequence[_SortColumn]) -> list[int]:
    """Like `_sort_order`, without the cost of calling Arrow."""
    numbers = list(range(count_rows(matches)))
    for column, descends, has_nulls_first in reversed(order):  # each sort is stable
        keys = [key for block, at, _ in matches for key in block.keys(column).keys_or_none(at)]
        nulls = [number for number in numbers if keys[number] is None]
        others = [number for number in numbers if keys[number] is not None]
        others.sort(key=keys.__getitem__, reverse=descends)
        numbers = nulls + others if has_nulls_first else others + nulls
    return numbers


def _sort_order(matches: Sequence[Match], order: Sequence[_SortColumn]) -> np.ndarray:
    """Return the numbers of the rows, through all the matches, in their order."""
    arrays, keys = [], list[tuple[str, str, str]]()
    for column, descends, has_nulls_first in order:
        arrays.append(sort_keys_of(matches, column))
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
