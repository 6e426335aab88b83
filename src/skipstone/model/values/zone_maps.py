"""Zone maps: the min/max and NULL statistics by which a query skips data.

A zone is any group of rows that can be skipped as a whole: a cube, a run of blocks, or one block.
The statistics of many zones are held as NumPy arrays of sort keys (integers or byte strings that
compare as the values do), so that a predicate is tested against all of them at once.
"""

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
"""A column's id, or the id that `nested_fields.field_id` gives to a field inside a column."""

_MAX_CACHED_SUBJECTS = 256


class ColumnStats(NamedTuple):
    """The statistics of one column in one zone.

    Attributes:
        low: A sort key that no value is below. `low` and `high` are both known, or both None.
        high: A sort key that no value is above.
        has_nulls: False only if the zone certainly has no NULL in this column.
        has_values: False only if it certainly has nothing but NULLs.
    """

    low: Key | None
    high: Key | None
    has_nulls: bool
    has_values: bool


UNKNOWN_STATS = ColumnStats(None, None, has_nulls=True, has_values=True)


class ColumnStatsArray(NamedTuple):
    """The statistics of one column in many zones, as arrays with an item for each zone.

    Every value of zone i that is not NULL lies between low[i] and high[i], inclusive. A zone whose
    range is unknown has the least and the greatest sort key, so that it overlaps any range. A zone
    with no values has those two swapped. `low` and `high` are None if no zone's range is known.
    """

    low: NDArray[Any] | None
    high: NDArray[Any] | None
    has_nulls: Mask
    has_values: Mask

    @staticmethod
    def from_stats(column_stats: Sequence[ColumnStats]) -> ColumnStatsArray:
        has_nulls = np.array([stats.has_nulls for stats in column_stats], dtype=bool)
        has_values = np.array([stats.has_values for stats in column_stats], dtype=bool)
        known = next((stats.low for stats in column_stats if stats.low is not None), None)
        if known is None:
            return ColumnStatsArray(None, None, has_nulls, has_values)
        dtype = np.dtype(object if isinstance(known, bytes) else np.int64)
        bottom, top = _limits(dtype)
        low = np.array([bottom if e.low is None else e.low for e in column_stats], dtype=dtype)
        high = np.array([top if e.high is None else e.high for e in column_stats], dtype=dtype)
        return ColumnStatsArray.from_arrays(low, high, has_nulls, has_values)

    @property
    def are_known(self) -> Mask:
        """A mask of the zones that have values, and a known range for them."""
        if self.low is None or self.high is None:
            return np.zeros(len(self.has_values), bool)
        bottom, top = (np.array([end], self.low.dtype) for end in _limits(self.low.dtype))
        return np.asarray(self.has_values & ((self.low != bottom) | (self.high != top)))

    @staticmethod
    def from_arrays(
        low: NDArray[Any], high: NDArray[Any], has_nulls: Mask, has_values: Mask
    ) -> ColumnStatsArray:
        """Make the statistics from arrays, giving each zone without values an empty range."""
        if not has_values.all():
            low, high = low.copy(), high.copy()
            high[~has_values], low[~has_values] = _limits(low.dtype)
        return ColumnStatsArray(low, high, has_nulls, has_values)


def _limits(dtype: np.dtype[Any]) -> tuple[Key, Key]:
    """Return the least and the greatest sort key for an array of this dtype."""
    return (b"", TOP_BYTES) if dtype.hasobject else (INT64_MIN, INT64_MAX)


class MonotonicExpr:
    """An order-preserving expression of one field, such as `year(day)`.

    Its statistics need not be stored, since they follow from those of the field.

    Args:
        key: Identifies the expression in a zone map's cache.
        derive: Computes the expression's statistics from those of `source`.
    """

    def __init__(
        self, source: FieldId, key: Hashable, derive: Callable[[ColumnStatsArray], ColumnStatsArray]
    ) -> None:
        self.source, self.key, self.derive = source, key, derive


StatsSubject = FieldId | MonotonicExpr
"""Anything whose statistics a zone map can be asked for."""


class ZoneMap:
    """The statistics of a sequence of zones, loaded for each column when it is first needed.

    Args:
        count: The number of zones.
        load: Returns the statistics of a column, field or expression, or None if they are unknown.

    Attributes:
        searches: By column id, the same statistics in the form that a direct lookup searches.
    """

    def __init__(self, count: int, load: Callable[[Any], ColumnStatsArray | None]) -> None:
        self.count = count
        self._load = load
        self.searches: dict[int, Any] = {}
        self._loaded: LruCache[Hashable, ColumnStatsArray | None] = LruCache(_MAX_CACHED_SUBJECTS)

    @staticmethod
    def with_derived_stats(
        count: int, load: Callable[[FieldId], ColumnStatsArray | None]
    ) -> ZoneMap:
        """Make a zone map that also derives the statistics of monotonic expressions.

        That is worth its cost only for zones that serve many queries.
        """

        def load_any(subject: StatsSubject) -> ColumnStatsArray | None:
            if not isinstance(subject, MonotonicExpr):
                return load(subject)
            source = load(subject.source)
            return None if source is None or source.low is None else subject.derive(source)

        return ZoneMap(count, load_any)

    def stats(self, subject: StatsSubject) -> ColumnStatsArray | None:
        """Return the subject's statistics in every zone, or None if they are unknown."""
        key = subject.key if isinstance(subject, MonotonicExpr) else subject
        return self._loaded.get_or_make(key, lambda: self._load(subject))

    def take(self, positions: Positions) -> ZoneMap:
        """Return a zone map of only the zones at these positions."""

        def load(subject: StatsSubject) -> ColumnStatsArray | None:
            stats = self.stats(subject)
            if stats is None:
                return None
            low, high = (None if ends is None else ends[positions] for ends in stats[:2])
            return ColumnStatsArray(
                low, high, stats.has_nulls[positions], stats.has_values[positions]
            )

        return ZoneMap(len(positions), load)

    def grouped(self, size: int) -> ZoneMap:
        """Return a coarser zone map, with one zone for each `size` neighbouring zones."""
        starts = np.arange(0, self.count, size)

        def load(subject: StatsSubject) -> ColumnStatsArray | None:
            stats = self.stats(subject)
            return stats and ColumnStatsArray(
                None if stats.low is None else np.minimum.reduceat(stats.low, starts),
                None if stats.high is None else np.maximum.reduceat(stats.high, starts),
                np.logical_or.reduceat(stats.has_nulls, starts),
                np.logical_or.reduceat(stats.has_values, starts),
            )

        return ZoneMap(len(starts), load)
