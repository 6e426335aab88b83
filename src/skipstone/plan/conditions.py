"""Conditions on keys, and the one question they answer: may any row of a zone match?

A condition stands for the rows on which the user's filter is true. NOT has been pushed down to
the comparisons by then, so NULL needs no third truth value here:

    condition         a zone may match if
    Within(ranges)    low..high meets one of the ranges
    Within(nulls)     it has a NULL
    And, Or           all, or any, of the parts may match
    None              always: nothing is known
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skipstone.model.keys import INT64_MAX, INT64_MIN, LONGEST_KEY, TOP_BYTES, Key
from skipstone.model.zones import Extent, Mask, Zones

_BEYOND_BYTES = TOP_BYTES + b"\xff"


class Range(NamedTuple):
    """Keys from `start` up to, not with, `stop`. None is no limit."""

    start: Key | None
    stop: Key | None


class Within:
    """The column lies in one of the ranges, or is NULL where `nulls` allows that."""

    def __init__(self, column_id: int, ranges: Sequence[Range], nulls: bool = False) -> None:
        self.column_ids = frozenset({column_id})
        self._column_id = column_id
        self._nulls = nulls
        self._any_value = Range(None, None) in ranges
        self._byte_keys = any(isinstance(key, bytes) for each in ranges[:1] for key in each)
        ends = [] if self._any_value else sorted(map(self._ends, ranges))
        dtype = object if self._byte_keys else np.int64
        self._starts = np.array([start for start, _ in ends], dtype=dtype)
        self._ends_so_far = np.array([end for _, end in ends], dtype=dtype)
        if len(ends) > 1:
            self._ends_so_far = np.maximum.accumulate(self._ends_so_far)

    @staticmethod
    def points(column_id: int, keys: NDArray[np.int64]) -> Within:
        within = Within(column_id, ())
        within._starts = within._ends_so_far = np.sort(keys)
        return within

    @staticmethod
    def extent(column_id: int, extent: Extent) -> Within | None:
        if extent.high is None:
            return None
        high = extent.high
        stop = high + b"\0" if isinstance(high, bytes) else high + 1
        return Within(column_id, [Range(extent.low, stop)])

    def _ends(self, keys: Range) -> tuple[Key, Key]:
        """The first key, and the last (integers) or the one after the last (bytes)."""
        start, stop = keys
        if not self._byte_keys:
            last = stop - 1 if isinstance(stop, int) else INT64_MAX
            return INT64_MIN if start is None else start, last
        first = start[:LONGEST_KEY] if isinstance(start, bytes) else b""
        return first, _BEYOND_BYTES if stop is None else stop

    def may_match(self, zones: Zones) -> Mask:
        bounds = zones.bounds(self._column_id)
        if bounds is None:
            return np.ones(zones.count, dtype=bool)
        low, high, has_nulls, has_values = bounds
        starts, ends = self._starts, self._ends_so_far
        reaches = np.less if self._byte_keys else np.less_equal
        match: Mask
        if self._any_value:
            match = has_values
        elif not len(starts):
            match = np.zeros(zones.count, dtype=bool)
        elif low is None or high is None:
            match = has_values
        elif len(starts) == 1:
            match = (high >= starts) & reaches(low, ends)
        else:
            last = starts.searchsorted(high, side="right") - 1
            match = (last >= 0) & reaches(low, ends[last])
        return match | has_nulls if self._nulls else match


class Junction:
    def __init__(self, combine: np.ufunc, parts: Sequence[Condition]) -> None:
        self.column_ids: frozenset[int] = frozenset().union(*(part.column_ids for part in parts))
        self._combine = combine
        self._parts = parts

    def may_match(self, zones: Zones) -> Mask:
        match = self._parts[0].may_match(zones)
        for part in self._parts[1:]:
            match = self._combine(match, part.may_match(zones))
        return match


Condition = Within | Junction


def all_of(parts: Iterable[Condition | None]) -> Condition | None:
    known = [part for part in parts if part is not None]
    return Junction(np.logical_and, known) if len(known) > 1 else known[0] if known else None


def any_of(parts: Sequence[Condition | None]) -> Condition | None:
    known = [part for part in parts if part is not None]
    return Junction(np.logical_or, known) if len(known) == len(parts) else None
