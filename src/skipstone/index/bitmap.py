"""`bitmap`: from each value to a Roaring bitmap of its rows. Best for columns with few values."""

import array
from itertools import pairwise

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from skipstone.index.handler import Between, IndexSpec, Keys, Probe, Question
from skipstone.index.postings import Postings, narrowed, pack, spread, unpack, wanted_values

_MAX_BITMAPS = 4096
_MAX_COMBINED = 64


class Bitmap:
    kind = "bitmap"
    options = ()

    def check(self, spec: IndexSpec) -> None:
        pass

    def summarize(self, spec: IndexSpec, keys: Keys) -> bytes:
        return pack(each for key in keys for each in _with_bitmaps(Postings.of(key)))

    def probe(self, spec: IndexSpec, question: Question) -> Probe | None:
        if not isinstance(question, Between):
            return None

        def rows(summary: memoryview) -> bool | BitMap:
            values, bitmaps = unpack(summary, question.key, 2)
            firsts, ends = wanted_values(values, question)
            share = _share(len(values))
            firsts, ends = firsts // share, (ends - 1) // share + 1
            if (ends - firsts).sum() > _MAX_COMBINED:
                return True
            found = (
                BitMap.deserialize(bitmaps[at].as_py()) for at in spread(firsts, ends).tolist()
            )
            return BitMap.union(BitMap(), *found)

        return rows


def _share(values: int) -> int:
    """Among many values, this many neighbours have one bitmap."""
    return values // _MAX_BITMAPS + 1


def _with_bitmaps(postings: Postings) -> tuple[pa.Array, pa.Array]:
    values, starts, positions = postings
    edges, rows = [*starts[:-1][:: _share(len(values))], starts[-1]], positions.astype(np.uint32)
    bitmaps = (
        BitMap(array.array("I", rows[start:end].tobytes()), optimize=True).serialize()
        for start, end in pairwise(edges)
    )
    return narrowed(values), pa.array(bitmaps, pa.large_binary())
