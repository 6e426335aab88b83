"""Conditions on keys, and the one question they answer: may any row of a zone match?

A condition stands for the rows on which the user's filter is true. NOT has been pushed down to
the comparisons by then, so NULL needs no third truth value here:

    condition         a zone may match if
    Within(ranges)    low..high meets one of the ranges
    Within(nulls)     it has a NULL
    Mentions, OneOf   always: only a summary can tell
    And, Or           all, or any, of the parts may match
    None              always: nothing is known
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skipstone.model.values.sort_keys import INT64_MAX, INT64_MIN, LONGEST_KEY, TOP_BYTES, Key
from skipstone.model.values.zone_maps import (
    ColumnStats,
    FieldId,
    Mask,
    MonotonicExpr,
    Subject,
    ZoneMap,
)

_LISTED_WIDTH = 256
_BEYOND_BYTES = TOP_BYTES + b"\xff"


class Range(NamedTuple):
    """Keys from `start` up to, not with, `stop`. None is no limit."""

    start: Key | None
    stop: Key | None


class InRanges:
    """The subject lies in one of the ranges, or is NULL where `nulls` allows that."""

    def __init__(self, subject: Subject, ranges: Sequence[Range], nulls: bool = False) -> None:
        self.subject, self.nulls = subject, nulls
        self.column_ids = _source_of(subject)
        self.any_value = Range(None, None) in ranges
        self.ranges = ranges
        self._byte_keys = any(isinstance(key, bytes) for each in ranges[:1] for key in each)
        self._reaches = np.less if self._byte_keys else np.less_equal
        ends = [] if self.any_value else sorted(map(self._ends, ranges))
        dtype = object if self._byte_keys else np.int64
        self._starts: NDArray[Any] = np.array([start for start, _ in ends], dtype=dtype)
        self._ends_so_far: NDArray[Any] = np.array([end for _, end in ends], dtype=dtype)
        if len(ends) > 1:
            self._ends_so_far = np.maximum.accumulate(self._ends_so_far)

    @staticmethod
    def points(subject: Subject, keys: pa.Array) -> InRanges:
        """`keys` are int64 or large_binary, with no NULL."""
        within = InRanges(subject, ())
        within.listed = keys
        if pa.types.is_integer(keys.type):
            within._starts = within._ends_so_far = np.sort(keys.to_numpy())
        else:
            import pyarrow.compute as pc  # slow to import, and most programs do not need it

            within._byte_keys, keys = True, keys.sort()
            within._starts = pc.binary_slice(keys, 0, LONGEST_KEY).to_numpy(zero_copy_only=False)
            within._ends_so_far = keys.to_numpy(zero_copy_only=False)
        return within

    @cached_property
    def listed(self) -> pa.Array | None:
        """The keys of all the ranges, if each has only a few."""
        keys: list[Key] = []
        for start, stop in self.ranges:
            if isinstance(start, bytes) and stop == start + b"\0":
                keys.append(start)
            elif isinstance(start, int) and isinstance(stop, int) and stop - start <= _LISTED_WIDTH:
                keys += range(start, stop)
            else:
                return None
        return self._array(keys)

    def ends(self) -> tuple[pa.Array, pa.Array]:
        """A first and a last key around each range."""
        return self._array(self._starts), self._array(self._ends_so_far)

    def _array(self, keys: Sequence[Key] | NDArray[Any]) -> pa.Array:
        return pa.array(keys, pa.large_binary() if self._byte_keys else pa.int64())

    @staticmethod
    def stats(column_id: int, stats: ColumnStats) -> InRanges | None:
        if stats.high is None:
            return None
        high = stats.high
        stop = high + b"\0" if isinstance(high, bytes) else high + 1
        return InRanges(column_id, [Range(stats.low, stop)])

    def _ends(self, keys: Range) -> tuple[Key, Key]:
        """The first key, and the last (integers) or the one after the last (bytes)."""
        start, stop = keys
        if not self._byte_keys:
            last = stop - 1 if isinstance(stop, int) else INT64_MAX
            return INT64_MIN if start is None else start, last
        first = start[:LONGEST_KEY] if isinstance(start, bytes) else b""
        return first, _BEYOND_BYTES if stop is None else stop

    def may_match(self, zones: ZoneMap) -> Mask:
        bounds = zones.bounds(self.subject)
        if bounds is None:
            return np.ones(zones.count, dtype=bool)
        low, high, has_nulls, has_values = bounds
        starts, ends, reaches = self._starts, self._ends_so_far, self._reaches
        match: Mask
        if self.any_value:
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
        return match | has_nulls if self.nulls else match


class ContainsText:
    """The subject is text that has each of these texts in it, in some letter case."""

    column_ids: frozenset[FieldId] = frozenset()

    def __init__(self, subject: Subject, texts: Sequence[str]) -> None:
        self.subject, self.texts = subject, texts

    def may_match(self, zones: ZoneMap) -> Mask:
        return np.ones(zones.count, dtype=bool)


class InList:
    """The columns with these ids are all equal to those of one of these rows of keys."""

    column_ids: frozenset[FieldId] = frozenset()

    def __init__(self, keys: Mapping[int, pa.Array]) -> None:
        self.keys = keys

    def may_match(self, zones: ZoneMap) -> Mask:
        return np.ones(zones.count, dtype=bool)


class Junction:
    def __init__(self, is_or: bool, parts: Sequence[PruningCondition]) -> None:
        self.column_ids: frozenset[FieldId] = frozenset().union(*(p.column_ids for p in parts))
        self.is_or, self.parts = is_or, parts

    def may_match(self, zones: ZoneMap) -> Mask:
        matches = [part.may_match(zones) for part in self.parts] or [np.zeros(zones.count, bool)]
        return reduce(operator.or_ if self.is_or else operator.and_, matches)


PruningCondition = InRanges | ContainsText | InList | Junction

NOTHING = Junction(is_or=True, parts=())


def all_of(parts: Iterable[PruningCondition | None]) -> PruningCondition | None:
    known = [part for part in parts if part is not None]
    return Junction(False, known) if len(known) > 1 else known[0] if known else None


def any_of(parts: Sequence[PruningCondition | None]) -> PruningCondition | None:
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        return None
    return known[0] if len(known) == 1 else Junction(True, known)


def conjuncts_of(condition: PruningCondition) -> Iterator[PruningCondition]:
    if isinstance(condition, Junction) and not condition.is_or:
        for part in condition.parts:
            yield from conjuncts_of(part)
    else:
        yield condition


def _source_of(subject: Subject) -> frozenset[FieldId]:
    return frozenset({subject.source if isinstance(subject, MonotonicExpr) else subject})
