"""The `compact` index: the positions of the rows of each value. Best for rare values.

Each file has such a summary. A probe is a function that tells from it which rows may match.
"""

import numpy as np
from numpy.typing import NDArray

from skipstone.index.handler import Between, IndexSpec, Keys, Probe, Question
from skipstone.index.postings import (
    Postings,
    expand_ranges,
    in_smallest_type,
    pack,
    unpack,
    wanted_values,
)

_MANY_ROWS = 16_384


class Compact:
    """A summary that is an inverted index of each key column, named after Hive's.

    A probe gives the exact positions of the matching rows, unless there are very many. Then it just
    reports that the file may match.
    """

    kind = "compact"
    options = ()

    def check(self, spec: IndexSpec) -> None:
        pass

    def summarize(self, spec: IndexSpec, keys: Keys) -> bytes:
        return pack(
            in_smallest_type(array) for key in keys for array in Postings.from_key_column(key)
        )

    def probe(self, spec: IndexSpec, question: Question) -> Probe | None:
        if not isinstance(question, Between):
            return None

        def rows(summary: memoryview) -> bool | NDArray[np.integer]:
            values, starts, positions = unpack(summary, question.key, len(Postings._fields))
            firsts, ends = wanted_values(values, question)
            if not len(firsts):
                return False
            firsts, ends = (starts.to_numpy()[each].astype(np.int64) for each in (firsts, ends))
            if (ends - firsts).sum() > _MANY_ROWS:
                return True
            return np.asarray(positions.to_numpy()[expand_ranges(firsts, ends)])

        return rows
