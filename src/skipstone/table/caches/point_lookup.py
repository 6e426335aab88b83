"""Finds the rows of a block that can match a condition on the column by which it is sorted."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skipstone.model.schema.definitions import Column, Table
from skipstone.model.values.sort_keys import TypeFamily, key_space
from skipstone.model.values.zone_maps import ColumnStatsArray, ZoneMap
from skipstone.plan.pruning.pruning_predicates import PruningCondition

_STRIDE = 128
_NUMBERED = (TypeFamily.NUMBER, TypeFamily.MOMENT, TypeFamily.INSTANT, TypeFamily.TIME)


class Lookup(NamedTuple):
    """A condition on the column by which a layout is sorted."""

    condition: PruningCondition
    column: Column
    is_primary_key: bool

    @staticmethod
    def of(condition: PruningCondition | None, table: Table, column: Column) -> Lookup | None:
        if condition is None or column.id not in condition.column_ids:
            return None
        space = key_space(column.type)
        is_numbered = space is not None and space.family in _NUMBERED and not space.is_wide
        return Lookup(condition, column, table.key_columns == (column,)) if is_numbered else None


@dataclass(frozen=True)
class RunLengthKeys:
    """Some rows as runs of one value. It has bounds for each, and for strides of them."""

    starts: NDArray[np.integer]
    values: ZoneMap
    strides: ZoneMap

    @staticmethod
    def of(column: Column, bounds: ColumnStatsArray | None, rows: int) -> RunLengthKeys:
        """From the bounds of each row. Without any, all are one run that may match."""
        starts = np.array([0, rows])
        if bounds and bounds.low is not None:
            keys, is_null = bounds.low, bounds.has_nulls
            differs = (keys[1:] != keys[:-1]) | (is_null[1:] != is_null[:-1])
            if differs.all():
                starts = np.arange(rows + 1, dtype=np.uint32)
            else:
                starts = np.concatenate([[True], differs, [True]]).nonzero()[0]
                keys, is_null = keys[starts[:-1]], is_null[starts[:-1]]
                bounds = ColumnStatsArray.with_ends(keys, keys, is_null, ~is_null)
        values = ZoneMap(len(starts) - 1, {column.id: bounds}.get)
        return RunLengthKeys(starts.astype(np.uint32, copy=False), values, values.grouped(_STRIDE))

    @property
    def nbytes(self) -> int:
        return 14 * self.values.count

    def matching(self, condition: PruningCondition) -> slice:
        """From the first row that may match to the last."""
        strides = condition.may_match(self.strides).nonzero()[0]
        if not len(strides):
            return slice(0, 0)
        start = int(strides[0]) * _STRIDE
        stop = min((int(strides[-1]) + 1) * _STRIDE, self.values.count)
        runs = condition.may_match(self.values.take(np.arange(start, stop))).nonzero()[0] + start
        return slice(*self.starts[[runs[0], runs[-1] + 1]].tolist()) if len(runs) else slice(0, 0)
