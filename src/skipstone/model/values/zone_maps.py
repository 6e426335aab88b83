"""Bounds of many groups of rows at once. A zone is a cube, a run of blocks, or a block."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skipstone.common.lru import LruCache
from skipstone.model.values.sort_keys import INT64_MAX, INT64_MIN, TOP_BYTES, Key

Positions = NDArray[np.intp]
Mask = NDArray[np.bool_]

FieldId = int | str
"""A column's id, or the name that model/values/nested_fields.py gives to a part of one."""

_KEPT_BOUNDS = 256


class ColumnStats(NamedTuple):
    """One zone's bounds on one column. The ends are both known, or both None."""

    low: Key | None
    high: Key | None
    has_nulls: bool
    has_values: bool


UNKNOWN_STATS = ColumnStats(None, None, has_nulls=True, has_values=True)


class ColumnStatsArray(NamedTuple):
    """Every value of zone i that is not NULL lies in low[i]..high[i].

    Unknown ends are the least and greatest keys, and a zone with no values has them swapped.
    `low` and `high` are None if no zone has a known end.
    """

    low: NDArray[Any] | None
    high: NDArray[Any] | None
    has_nulls: Mask
    has_values: Mask

    @staticmethod
    def of(column_stats: Sequence[ColumnStats]) -> ColumnStatsArray:
        has_nulls = np.array([stats.has_nulls for stats in column_stats], dtype=bool)
        has_values = np.array([stats.has_values for stats in column_stats], dtype=bool)
        known = next((stats.low for stats in column_stats if stats.low is not None), None)
        if known is None:
            return ColumnStatsArray(None, None, has_nulls, has_values)
        dtype = np.dtype(object if isinstance(known, bytes) else np.int64)
        bottom, top = _limits(dtype)
        low = np.array([bottom if e.low is None else e.low for e in column_stats], dtype=dtype)
        high = np.array([top if e.high is None else e.high for e in column_stats], dtype=dtype)
        return ColumnStatsArray.with_ends(low, high, has_nulls, has_values)

    @property
    def are_known(self) -> Mask:
        """Which zones have values, and ends for them."""
        if self.low is None or self.high is None:
            return np.zeros(len(self.has_values), bool)
        bottom, top = (np.array([end], self.low.dtype) for end in _limits(self.low.dtype))
        return np.asarray(self.has_values & ((self.low != bottom) | (self.high != top)))

    @staticmethod
    def with_ends(
        low: NDArray[Any], high: NDArray[Any], has_nulls: Mask, has_values: Mask
    ) -> ColumnStatsArray:
        if not has_values.all():
            low, high = low.copy(), high.copy()
            high[~has_values], low[~has_values] = _limits(low.dtype)
        return ColumnStatsArray(low, high, has_nulls, has_values)


def _limits(dtype: np.dtype[Any]) -> tuple[Key, Key]:
    return (b"", TOP_BYTES) if dtype.hasobject else (INT64_MIN, INT64_MAX)


class MonotonicExpr:
    """An expression of one field, whose bounds follow from the field's. `key` tells it apart."""

    def __init__(
        self, source: FieldId, key: Hashable, derive: Callable[[ColumnStatsArray], ColumnStatsArray]
    ) -> None:
        self.source, self.key, self.derive = source, key, derive


Subject = FieldId | MonotonicExpr


class ZoneMap:
    """A subject's bounds are worked out when a query first asks for them. None means unknown."""

    def __init__(self, count: int, load: Callable[[Any], ColumnStatsArray | None]) -> None:
        self.count = count
        self._load = load
        self._loaded: LruCache[Hashable, ColumnStatsArray | None] = LruCache(_KEPT_BOUNDS)

    @staticmethod
    def lasting(count: int, load: Callable[[FieldId], ColumnStatsArray | None]) -> ZoneMap:
        """Only zones that serve many queries are worth deriving bounds for."""

        def load_any(subject: Subject) -> ColumnStatsArray | None:
            if not isinstance(subject, MonotonicExpr):
                return load(subject)
            source = load(subject.source)
            return None if source is None or source.low is None else subject.derive(source)

        return ZoneMap(count, load_any)

    def bounds(self, subject: Subject) -> ColumnStatsArray | None:
        key = subject.key if isinstance(subject, MonotonicExpr) else subject
        return self._loaded.get_or_make(key, lambda: self._load(subject))

    def take(self, positions: Positions) -> ZoneMap:
        def load(subject: Subject) -> ColumnStatsArray | None:
            bounds = self.bounds(subject)
            if bounds is None:
                return None
            low, high = (None if ends is None else ends[positions] for ends in bounds[:2])
            return ColumnStatsArray(
                low, high, bounds.has_nulls[positions], bounds.has_values[positions]
            )

        return ZoneMap(len(positions), load)

    def grouped(self, size: int) -> ZoneMap:
        """One zone for each `size` neighbours."""
        starts = np.arange(0, self.count, size)

        def load(subject: Subject) -> ColumnStatsArray | None:
            bounds = self.bounds(subject)
            return bounds and ColumnStatsArray(
                None if bounds.low is None else np.minimum.reduceat(bounds.low, starts),
                None if bounds.high is None else np.maximum.reduceat(bounds.high, starts),
                np.logical_or.reduceat(bounds.has_nulls, starts),
                np.logical_or.reduceat(bounds.has_values, starts),
            )

        return ZoneMap(len(starts), load)
