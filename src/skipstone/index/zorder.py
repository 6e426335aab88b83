"""`zorder`: along a Z-shaped curve, by interleaving the bits of the keys' ranks.

With two keys ranked 0b11 and 0b01, the place is 0b1011.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from skipstone.index.handler import Curve, IndexSpec, Keys
from skipstone.index.ranks import Ranks, check_key_count

_RANK_BITS = 12


class ZOrder:
    kind = "zorder"
    options = ()

    def check(self, spec: IndexSpec) -> None:
        check_key_count(self.kind, spec)

    def curve(self, spec: IndexSpec, sample: Callable[[], Keys]) -> Curve:
        width = len(spec.descending)
        bits = min(_RANK_BITS, 64 // width)
        ranks = Ranks(spec, sample(), bits)
        every_rank = np.arange(1 << bits, dtype=np.uint64)
        spread = np.zeros_like(every_rank)
        for bit in range(bits):
            spread |= ((every_rank >> bit) & 1) << (bit * width)

        def places(keys: Keys) -> NDArray[np.uint64]:
            place = np.zeros(len(keys[0]), dtype=np.uint64)
            for rank in ranks(keys):
                place <<= np.uint64(1)
                place |= spread[rank]
            return place

        return places
