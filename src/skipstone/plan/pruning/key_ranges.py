"""Sets of sort keys as sorted ranges, and the search for the zones that they overlap.

The conditions of `pruning_predicates.py` test many zones at once, and may err on the side of a
match. These are for a direct lookup, which tests a few values, and must be exact.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from skipstone.model.values.sort_keys import INT64_MAX, INT64_MIN, LONGEST_KEY, Key
from skipstone.model.values.zone_maps import ZoneMap

KeyRange = tuple[Any, Any]
"""The sort keys from a start up to, but not including, a stop. Only the stop may be None."""


def point_range(key: Key) -> KeyRange:
    """Return the range of just this key."""
    return key, key + b"\0" if isinstance(key, bytes) else None if key == INT64_MAX else key + 1


class KeyRanges(NamedTuple):
    """Exactly the values of one column that pass a filter.

    Attributes:
        ranges: Ascending, and apart from each other.
        nulls: Whether NULL passes too.
    """

    ranges: Sequence[KeyRange]
    nulls: bool = False

    @staticmethod
    def of(ranges: Iterable[KeyRange], are_integers: bool) -> KeyRanges:
        """Return the keys in any of the ranges, which may overlap, and may have no start."""
        least = INT64_MIN if are_integers else b""
        closed = [(least if start is None else start, stop) for start, stop in ranges]
        if len(closed) < 2:
            return KeyRanges(closed)
        merged, *rest = ([each] for each in sorted(closed, key=lambda each: each[0]))
        for [(start, stop)] in rest:
            if (last := merged[-1][1]) is not None and start > last:
                merged.append((start, stop))
            elif last is not None and (stop is None or stop > last):
                merged[-1] = merged[-1][0], stop
        return KeyRanges(merged)

    def intersection(self, other: KeyRanges) -> KeyRanges:
        found: list[KeyRange] = []
        ours, theirs = iter(self.ranges), iter(other.ranges)
        one, another = next(ours, None), next(theirs, None)
        while one and another:
            ends_first = another[1] is None or (one[1] is not None and one[1] < another[1])
            start, stop = max(one[0], another[0]), (one if ends_first else another)[1]
            if stop is None or start < stop:
                found.append((start, stop))
            if ends_first:
                one = next(ours, None)
            else:
                another = next(theirs, None)
        return KeyRanges(found, self.nulls and other.nulls)

    @property
    def edges(self) -> list[Any]:
        """The starts and stops in turn. A key passes if an odd number are at or below it."""
        return [edge for each in self.ranges for edge in each if edge is not None]


class ZoneBounds:
    """One column's bounds in those zones of a zone map that have a value in it."""

    def __init__(self, zones: ZoneMap, column_id: int) -> None:
        stats = zones.stats(column_id)
        has_values = [True] * zones.count if stats is None else stats.has_values.tolist()
        self._zones = [at for at, has_value in enumerate(has_values) if has_value]
        self._lows = self._highs = None
        self._are_sorted = False
        if stats is not None and stats.low is not None and stats.high is not None:
            self._lows, self._highs = (e[self._zones].tolist() for e in (stats.low, stats.high))
            self._are_sorted = all(
                one <= other for ends in (self._lows, self._highs) for one, other in pairwise(ends)
            )

    @staticmethod
    def of(zones: ZoneMap, column_id: int) -> ZoneBounds:
        """Return the bounds, which the zone map keeps."""
        if (found := zones.searches.get(column_id)) is None:
            found = zones.searches[column_id] = ZoneBounds(zones, column_id)
        return found

    def overlapping(self, start: Any, stop: Any) -> Sequence[int]:
        """Return the numbers of the zones that may have a key in this range, ascending."""
        zones, lows, highs = self._zones, self._lows, self._highs
        if lows is None or highs is None:
            return zones
        if isinstance(start, bytes):
            start = start[:LONGEST_KEY]  # or it might exceed the bound that stands for "unknown"
        if self._are_sorted:
            return zones[
                bisect_left(highs, start) : None if stop is None else bisect_left(lows, stop)
            ]
        return [
            zone
            for zone, low, high in zip(zones, lows, highs, strict=True)
            if high >= start and (stop is None or low < stop)
        ]

    def assign(self, ranges: Sequence[KeyRange]) -> dict[int, list[KeyRange]]:
        """Return, for each zone that some of the ranges overlap, those ranges."""
        found: dict[int, list[KeyRange]] = {}
        for each in ranges:
            for zone in self.overlapping(*each):
                found.setdefault(zone, []).append(each)
        return found if len(ranges) == 1 else dict(sorted(found.items()))
