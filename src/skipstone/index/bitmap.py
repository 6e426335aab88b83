"""The `bitmap` index: a Roaring bitmap of the rows of each value. Best for few values.

Each file has such a summary. A probe is a function that tells from it which rows may match.
"""

import array
from itertools import pairwise

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from skipstone.index.handler import Between, IndexSpec, Keys, Probe, Question
from skipstone.index.postings import (
    Postings,
    expand_ranges,
    in_smallest_type,
    pack,
    unpack,
    wanted_values,
)

_MAX_BITMAPS = 4096  # for one key column of one file
_MAX_COMBINED = 64  # the most bitmaps that one probe reads


class Bitmap:
    """A summary that lists each key column's distinct values, with bitmaps of their rows.

    In a file with thousands of values, neighbouring values share a bitmap, so a probe may return
    extra rows. A probe that would have to combine many bitmaps just reports that the file may
    match.
    """

    kind = "bitmap"
    options = ()

    def check(self, spec: IndexSpec) -> None:
        pass

    def summarize(self, spec: IndexSpec, keys: Keys) -> bytes:
        return pack(each for key in keys for each in _with_bitmaps(Postings.from_key_column(key)))

    def probe(self, spec: IndexSpec, question: Question) -> Probe | None:
        if not isinstance(question, Between):
            return None

        def rows(summary: memoryview) -> bool | BitMap:
            values, bitmaps = unpack(summary, question.key, 2)
            firsts, ends = wanted_values(values, question)
            per_bitmap = _values_per_bitmap(len(values))
            firsts, ends = firsts // per_bitmap, (ends - 1) // per_bitmap + 1
            if (ends - firsts).sum() > _MAX_COMBINED:
                return True
            found = (
                BitMap.deserialize(bitmaps[at].as_py())
                for at in expand_ranges(firsts, ends).tolist()
            )
            return BitMap.union(BitMap(), *found)

        return rows


def _values_per_bitmap(values: int) -> int:
    """Return how many neighbouring values share one bitmap, in a file with this many values."""
    return values // _MAX_BITMAPS + 1


def _with_bitmaps(postings: Postings) -> tuple[pa.Array, pa.Array]:
    """Return the two arrays that are stored for a key column: its values, and the bitmaps."""
    values, starts, positions = postings
    edges, rows = (
        [*starts[:-1][:: _values_per_bitmap(len(values))], starts[-1]],
        positions.astype(np.uint32),
    )
    bitmaps = (
        BitMap(array.array("I", rows[start:end].tobytes()), optimize=True).serialize()
        for start, end in pairwise(edges)
    )
    return in_smallest_type(values), pa.array(bitmaps, pa.large_binary())
