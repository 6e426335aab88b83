"""Pruning conditions, and the one question that they answer: may any row of a zone match?

A zone is a group of rows that has min/max bounds, such as a cube or a block. Bounds and ranges are
*sort keys*: integers or byte strings that compare as the values do. A condition holds on every row
on which the user's filter is true. NOT has already been pushed down into the comparisons, so NULL
needs no third truth value here:

    condition              a zone may match if
    InRanges               its bounds meet one of the ranges
    InRanges with nulls    they do, or it has a NULL
    ContainsText, InList   always: only a summary can tell
    Junction               all of the parts may match or, for OR, any
    None                   always: nothing is known

Each condition has `column_ids`: the fields whose bounds it tests.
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
    StatsSubject,
    ZoneMap,
)

_MAX_LISTED_WIDTH = 256
_BEYOND_BYTES = TOP_BYTES + b"\xff"


class Range(NamedTuple):
    """The sort keys from `start` up to, but not including, `stop`. None means no limit."""

    start: Key | None
    stop: Key | None


class InRanges:
    """The condition that the subject lies in one of the ranges or, if `nulls`, is NULL.

    The ranges may overlap. They are sorted by their starts, and each is paired with the greatest
    end so far. So one binary search tests a zone: of the ranges that start at or below its maximum,
    does any reach its minimum? For the ranges 1..10, 2..3 and 20..30, those ends are 10, 10 and 30.
    A zone with the bounds 5..8 finds the second range, whose end so far is 10, and may match. One
    with 12..15 finds the same range, and cannot.

    Attributes:
        any_value: Whether every value but NULL matches.
    """

    def __init__(self, subject: StatsSubject, ranges: Sequence[Range], nulls: bool = False) -> None:
        self.subject, self.nulls = subject, nulls
        self.column_ids = _stored_fields_of(subject)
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
    def from_sort_keys(subject: StatsSubject, keys: pa.Array) -> InRanges:
        """Return the condition that the subject is one of these sort keys.

        `keys` must be int64 or large_binary, with no NULL. The result's `ranges` is left empty.
        """
        condition = InRanges(subject, ())
        condition.listed_keys = keys
        if pa.types.is_integer(keys.type):
            condition._starts = condition._ends_so_far = np.sort(keys.to_numpy())
        else:
            import pyarrow.compute as pc  # slow to import, and most programs do not need it

            condition._byte_keys, keys = True, keys.sort()
            condition._starts = pc.binary_slice(keys, 0, LONGEST_KEY).to_numpy(zero_copy_only=False)
            condition._ends_so_far = keys.to_numpy(zero_copy_only=False)
        return condition

    @cached_property
    def listed_keys(self) -> pa.Array | None:
        """Every sort key in the ranges, or None if some range is open or too wide to list."""
        keys: list[Key] = []
        for start, stop in self.ranges:
            if isinstance(start, bytes) and stop == start + b"\0":
                keys.append(start)
            elif (
                isinstance(start, int)
                and isinstance(stop, int)
                and stop - start <= _MAX_LISTED_WIDTH
            ):
                keys += range(start, stop)
            else:
                return None
        return self._array(keys)

    def ends(self) -> tuple[pa.Array, pa.Array]:
        """Return two arrays: a sort key at or below each range, and one at or above it."""
        return self._array(self._starts), self._array(self._ends_so_far)

    def _array(self, keys: Sequence[Key] | NDArray[Any]) -> pa.Array:
        return pa.array(keys, pa.large_binary() if self._byte_keys else pa.int64())

    @staticmethod
    def from_stats(column_id: int, stats: ColumnStats) -> InRanges | None:
        """Return the condition that a column lies in these bounds, or None if they are unknown."""
        if stats.high is None:
            return None
        high = stats.high
        stop = high + b"\0" if isinstance(high, bytes) else high + 1
        return InRanges(column_id, [Range(stats.low, stop)])

    def _ends(self, keys: Range) -> tuple[Key, Key]:
        """Return the range's first sort key, and its last (integers) or its stop (bytes).

        A byte string has no predecessor, so its stop stays exclusive. Its start is cut to the
        length that bounds have.
        """
        start, stop = keys
        if not self._byte_keys:
            last = stop - 1 if isinstance(stop, int) else INT64_MAX
            return INT64_MIN if start is None else start, last
        first = start[:LONGEST_KEY] if isinstance(start, bytes) else b""
        return first, _BEYOND_BYTES if stop is None else stop

    def may_match(self, zones: ZoneMap) -> Mask:
        """Return, for each zone, whether it may have a row on which the condition holds."""
        bounds = zones.stats(self.subject)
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
    """The condition that the subject contains each of these texts, in some letter case."""

    column_ids: frozenset[FieldId] = frozenset()

    def __init__(self, subject: StatsSubject, texts: Sequence[str]) -> None:
        self.subject, self.texts = subject, texts

    def may_match(self, zones: ZoneMap) -> Mask:
        return np.ones(zones.count, dtype=bool)


class InList:
    """The condition that some columns together equal one of a list of tuples.

    `keys` has an array of sort keys for each column id. The nth items of the arrays are one tuple.
    """

    column_ids: frozenset[FieldId] = frozenset()

    def __init__(self, keys: Mapping[int, pa.Array]) -> None:
        self.keys = keys

    def may_match(self, zones: ZoneMap) -> Mask:
        return np.ones(zones.count, dtype=bool)


class Junction:
    """The AND of some conditions or, if `is_or`, their OR. With no parts, nothing matches."""

    def __init__(self, is_or: bool, parts: Sequence[PruningCondition]) -> None:
        self.column_ids: frozenset[FieldId] = frozenset().union(*(p.column_ids for p in parts))
        self.is_or, self.parts = is_or, parts

    def may_match(self, zones: ZoneMap) -> Mask:
        matches = [part.may_match(zones) for part in self.parts] or [np.zeros(zones.count, bool)]
        return reduce(operator.or_ if self.is_or else operator.and_, matches)


PruningCondition = InRanges | ContainsText | InList | Junction

MATCHES_NOTHING = Junction(is_or=True, parts=())


def all_of(parts: Iterable[PruningCondition | None]) -> PruningCondition | None:
    """Return the AND of the conditions. None, which every row satisfies, is left out."""
    known = [part for part in parts if part is not None]
    return Junction(False, known) if len(known) > 1 else known[0] if known else None


def any_of(parts: Sequence[PruningCondition | None]) -> PruningCondition | None:
    """Return the OR of the conditions, which is None if any of them is."""
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        return None
    return known[0] if len(known) == 1 else Junction(True, known)


def conjuncts_of(condition: PruningCondition) -> Iterator[PruningCondition]:
    """Yield the parts of the condition that are joined by AND, at any depth."""
    if isinstance(condition, Junction) and not condition.is_or:
        for part in condition.parts:
            yield from conjuncts_of(part)
    else:
        yield condition


def _stored_fields_of(subject: StatsSubject) -> frozenset[FieldId]:
    return frozenset({subject.source if isinstance(subject, MonotonicExpr) else subject})
