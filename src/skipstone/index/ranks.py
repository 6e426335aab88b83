"""Ranks: a key's place among sampled quantiles.

Layouts on several columns work on ranks, which are spread evenly whatever the type or skew.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skipstone.errors import ProgrammingError
from skipstone.index.handler import IndexSpec, Keys

MAX_KEYS = 8


def check_key_count(kind: str, spec: IndexSpec) -> None:
    if len(spec.descending) > MAX_KEYS:
        raise ProgrammingError(f"A {kind} layout takes at most {MAX_KEYS} columns.")


class Ranks:
    """Maps keys to 0..2**bits - 1. NULL ranks last."""

    def __init__(self, spec: IndexSpec, sample: Keys, bits: int) -> None:
        self._descending = spec.descending
        self._top = (1 << bits) - 1
        self._cuts = [self._quantiles(column) for column in sample]

    def __call__(self, keys: Keys) -> list[NDArray[np.uint64]]:
        import pyarrow.compute as pc  # slow to import, and most programs do not need it

        ranks = []
        for column, cuts, descending in zip(keys, self._cuts, self._descending, strict=True):
            rank = pc.search_sorted(cuts, column, side="right").fill_null(self._top).to_numpy()
            ranks.append(np.uint64(self._top) - rank if descending else rank)
        return ranks

    def _quantiles(self, column: pa.Array) -> pa.Array:
        """NULLs keep their share of the ranks, so that values and NULLs split evenly."""
        values = column.drop_null().sort()
        positions = np.arange(1, self._top + 1) * len(column) // (self._top + 1)
        return values.take(positions[positions < len(values)])
