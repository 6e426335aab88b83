"""The `zorder` layout: orders rows along a Z-shaped curve over several key columns."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from skipstone.index.handler import Curve, IndexSpec, Keys
from skipstone.index.ranks import Ranks, check_key_count

_RANK_BITS = 12


class ZOrder:
    """A copy handler that interleaves the bits of the keys' ranks.

    For example, a row whose two keys have the ranks 0b11 and 0b01 is at position 0b1011.
    """

    kind = "zorder"
    options = ()

    def check(self, spec: IndexSpec) -> None:
        check_key_count(self.kind, spec)

    def curve(self, spec: IndexSpec, sample: Callable[[], Keys]) -> Curve:
        width = len(spec.descending)
        bits = min(_RANK_BITS, 64 // width)
        ranks = Ranks(spec, sample(), bits)
        every_rank = np.arange(1 << bits, dtype=np.uint64)
        spaced_bits = np.zeros_like(every_rank)  # each rank, with its bits spread `width` apart
        for bit in range(bits):
            spaced_bits |= ((every_rank >> bit) & 1) << (bit * width)

        def positions(keys: Keys) -> NDArray[np.uint64]:
            position = np.zeros(len(keys[0]), dtype=np.uint64)
            for rank in ranks(keys):
                position <<= np.uint64(1)
                position |= spaced_bits[rank]
            return position

        return positions
