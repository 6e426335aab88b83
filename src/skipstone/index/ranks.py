"""Ranks: the positions of key values among quantiles that are taken from a sample.

Layouts on several columns work on ranks, since those are evenly distributed whatever a column's
type or skew.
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
    """Maps the values of each key column to ranks from 0 to 2**bits - 1.

    With 2 bits, the lowest quarter of the sample has rank 0, and the highest has rank 3. NULL has
    the highest rank. For a descending column, the ranks are reversed.
    """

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
        """Return the values at which the rank rises.

        NULLs keep their share of the ranks, so that a cut by rank still splits the rows evenly.
        """
        values = column.drop_null().sort()
        positions = np.arange(1, self._top + 1) * len(column) // (self._top + 1)
        return values.take(positions[positions < len(values)])
