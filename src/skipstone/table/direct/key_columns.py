"""The sort keys of one column of a block, in a form that Python searches in microseconds.

A call into Arrow or NumPy takes about as long as a whole binary search in Python. So a few keys are
read one by one, straight from the array's memory, and only many keys are tested as arrays.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from skipstone.common.arrays import as_numpy, binary_array, int64_array, null_mask
from skipstone.plan.pruning.key_ranges import KeyRanges

RowPositions = range | NDArray[np.int64]
"""Positions of rows in a block. A range has a step of 1."""

FEW_ROWS = 32


def as_array(positions: RowPositions) -> NDArray[np.int64]:
    return np.arange(positions.start, positions.stop) if isinstance(positions, range) else positions


def as_list(positions: RowPositions) -> Sequence[int]:
    return positions if isinstance(positions, range) else positions.tolist()


def concat_positions(parts: Sequence[RowPositions]) -> RowPositions:
    """Return the positions of all the parts, of which there must be some, in turn."""
    if len(parts) == 1:
        return parts[0]
    if sum(map(len, parts)) <= FEW_ROWS:
        return np.array([at for each in parts for at in as_list(each)], np.int64)
    return np.concatenate(list(map(as_array, parts)))


def values_at(values: pa.Array, positions: RowPositions) -> pa.Array:
    if isinstance(positions, range):
        return values.slice(positions.start, len(positions))
    return values.take(int64_array(positions))


class KeyColumn:
    """Sort keys by position, as `to_sort_keys` gives them.

    Attributes:
        key_at: Returns the key at a position. That of a NULL is arbitrary.
    """

    def __init__(self, keys: pa.Array) -> None:
        self.keys, self.count = keys, len(keys)
        self._is_null = null_mask(keys)
        self._positions = range(len(keys))
        self._are_integers = pa.types.is_integer(keys.type)
        self.key_at: Callable[[int], Any]
        # For byte strings, these are their offsets.
        self._integers = np.frombuffer(keys.buffers()[1] or b"", np.int64)[keys.offset :]
        integers = self._integers.data
        if self._are_integers:
            self.key_at = integers.__getitem__
        else:
            data = memoryview(keys.buffers()[2] or b"")
            self.key_at = lambda at: data[integers[at] : integers[at + 1]].tobytes()

    def keys_or_none(self, positions: RowPositions) -> list[Any]:
        """Return the keys of a few rows, with None for NULL."""
        is_null, key_at = self._is_null, self.key_at
        return [
            None if is_null is not None and is_null[at] else key_at(at) for at in as_list(positions)
        ]

    def first_from(self, start: Any, low: int, high: int) -> int:
        """Return where the keys from `start` on begin, in the sorted positions `low` to `high`."""
        return bisect_left(self._positions, start, low, high, key=self.key_at)

    def end_before(self, stop: Any, low: int, high: int) -> int:
        """Like `first_from`, but quickest if few keys are below `stop`. None is above all keys."""
        if stop is None:
            return high
        for end in (low, low + 1):
            if end == high or self.key_at(end) >= stop:
                return end
        return self.first_from(stop, low, high)

    def passing(self, given: RowPositions, wanted: KeyRanges) -> NDArray[np.int64]:
        """Return those of the positions whose value is wanted."""
        edges, positions = wanted.edges, as_array(given)
        if len(positions) <= FEW_ROWS:
            found = [bisect_right(edges, self.key_at(at)) % 2 for at in positions.tolist()]
            passes = np.array(found, bool)
        elif self._are_integers:
            keys = self._integers[positions]
            passes = np.array(edges, np.int64).searchsorted(keys, "right") % 2 == 1
        else:
            texts = values_at(self.keys, given)
            passes = as_numpy(pc.search_sorted(binary_array(edges), texts, side="right")) % 2 == 1
        if self._is_null is not None:
            passes[self._is_null[positions]] = wanted.nulls
        return np.compress(passes, positions)
