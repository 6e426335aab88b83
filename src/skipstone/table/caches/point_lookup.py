"""Finds the rows of a block that can match a condition on its layout's first sort column.

The column is sorted, so the result is one range of positions, which may include rows that do not
match. A *zone* is the min/max statistics of a stretch of rows: here, of a run of equal values.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skipstone.model.schema.definitions import Column, Table
from skipstone.model.values.sort_keys import TypeFamily, sort_key_codec
from skipstone.model.values.zone_maps import ColumnStatsArray, ZoneMap
from skipstone.plan.pruning.pruning_predicates import PruningCondition

_STRIDE = 128  # the runs in one of the coarser zones
_INTEGER_KEYED = (TypeFamily.NUMBER, TypeFamily.MOMENT, TypeFamily.INSTANT, TypeFamily.TIME)


class Lookup(NamedTuple):
    """A pruning condition that tests the first column by which a layout is sorted.

    `is_primary_key` says that this column is the table's whole primary key.
    """

    condition: PruningCondition
    column: Column
    is_primary_key: bool

    @staticmethod
    def from_condition(
        condition: PruningCondition | None, table: Table, column: Column
    ) -> Lookup | None:
        """Return a lookup if the condition tests the column, and that is a number or a time.

        A decimal too wide for an integer sort key gives None too.
        """
        if condition is None or column.id not in condition.column_ids:
            return None
        codec = sort_key_codec(column.type)
        has_integer_keys = (
            codec is not None and codec.family in _INTEGER_KEYED and not codec.is_wide
        )
        return (
            Lookup(condition, column, table.primary_key_columns == (column,))
            if has_integer_keys
            else None
        )


@dataclass(frozen=True)
class RunLengthKeys:
    """A sorted column, run-length encoded, with zone maps that a condition can be tested on.

    The values 5, 5, 5, 8, 9, 9 are three runs, and `starts` is 0, 3, 4, 6.

    Attributes:
        starts: The position at which each run starts, and lastly the number of rows.
        values: A zone for each run.
        strides: A zone for each group of neighbouring runs, which is tested first.
    """

    starts: NDArray[np.integer]
    values: ZoneMap
    strides: ZoneMap

    @staticmethod
    def from_row_stats(column: Column, bounds: ColumnStatsArray | None, rows: int) -> RunLengthKeys:
        """Encode a column from its rows' statistics. Without any, it is one unbounded run."""
        starts = np.array([0, rows])
        if bounds and bounds.low is not None:
            keys, is_null = bounds.low, bounds.has_nulls
            differs = (keys[1:] != keys[:-1]) | (is_null[1:] != is_null[:-1])
            if differs.all():
                starts = np.arange(rows + 1, dtype=np.uint32)
            else:
                starts = np.concatenate([[True], differs, [True]]).nonzero()[0]
                keys, is_null = keys[starts[:-1]], is_null[starts[:-1]]
                bounds = ColumnStatsArray.from_arrays(keys, keys, is_null, ~is_null)
        values = ZoneMap(len(starts) - 1, {column.id: bounds}.get)
        return RunLengthKeys(starts.astype(np.uint32, copy=False), values, values.grouped(_STRIDE))

    @property
    def nbytes(self) -> int:
        return 14 * self.values.count  # for each run: a start of 4, a key of 8, and two flags

    def matching(self, condition: PruningCondition) -> slice:
        """Return the positions from the first row that may match to the last."""
        strides = condition.may_match(self.strides).nonzero()[0]
        if not len(strides):
            return slice(0, 0)
        start = int(strides[0]) * _STRIDE
        stop = min((int(strides[-1]) + 1) * _STRIDE, self.values.count)
        runs = condition.may_match(self.values.take(np.arange(start, stop))).nonzero()[0] + start
        return slice(*self.starts[[runs[0], runs[-1] + 1]].tolist()) if len(runs) else slice(0, 0)
