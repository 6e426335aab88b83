"""The `bloom` index: a Bloom filter for each file, for `=` and `IN`.

A probe is a function that tells from a file's filter whether the file may match.
"""

import math

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skipstone.errors import ProgrammingError
from skipstone.index.handler import Equals, IndexSpec, Keys, Probe, Question
from skipstone.index.hashing import GOLDEN, Hashes, hashes_of, mixed

_FPP = 0.01
_MIN_FPP = 1e-12
_VALUES_PER_QUERY = 4  # so that fpp also holds for a short IN list
_BATCH_ROWS, _BATCH_BYTES = 16_384, 1 << 20
_FEW_HASHES = 8


class Bloom:
    """A summary that can tell that a file lacks a value, or a combination of values.

    All key columns are hashed together, so a query must give a value for each. The option `fpp` is
    the probability of a false positive, for a query of up to `_VALUES_PER_QUERY` values.
    """

    kind = "bloom"
    options = ("fpp",)

    def check(self, spec: IndexSpec) -> None:
        _rounds(spec)

    def summarize(self, spec: IndexSpec, keys: Keys) -> bytes:
        hashes, rounds = _distinct_hashes(keys), _rounds(spec)
        bits = np.zeros(8 * math.ceil(max(1, len(hashes)) * rounds / math.log(2) / 8), bool)
        for start in range(0, len(hashes), _BATCH_ROWS):
            draws = _draws(hashes[start : start + _BATCH_ROWS], rounds)
            bits[(draws % np.uint64(len(bits))).view(np.int64)] = True
        return np.packbits(bits, bitorder="little").tobytes()

    def probe(self, spec: IndexSpec, question: Question) -> Probe | None:
        """Return a probe that tells whether, for any wanted row of keys, all its bits are set."""
        if not isinstance(question, Equals):
            return None
        draws = _draws(_distinct_hashes(question.keys), _rounds(spec))
        listed = draws.T.tolist() if draws.shape[1] <= _FEW_HASHES else None

        def has_any(summary: memoryview) -> bool:
            size = 8 * len(summary)
            if listed is not None:  # for a few bits, plain Python is faster than NumPy
                return any(
                    all(summary[draw % size >> 3] >> (draw % size & 7) & 1 for draw in each)
                    for each in listed
                )
            bits, candidates = np.frombuffer(summary, np.uint8), np.arange(draws.shape[1])
            for row in draws:
                positions = (row[candidates] % np.uint64(size)).view(np.int64)
                candidates = candidates[(bits[positions >> 3] >> (positions & 7) & 1).astype(bool)]
            return bool(len(candidates))

        return has_any


def _rounds(spec: IndexSpec) -> int:
    """Return how many bits each value sets, or raise ProgrammingError for a bad `fpp`.

    The filter is sized so that half of its bits are set, so each further bit halves the chance of a
    false positive. The default `fpp` of 0.01 takes 9 bits, since 2**-9 is below 0.01 / 4.
    """
    given = spec.options.get("fpp", _FPP)
    try:
        fpp = float(given)
    except ValueError:
        fpp = math.nan
    if not _MIN_FPP <= fpp < 1:
        raise ProgrammingError(f"fpp must be at least {_MIN_FPP} and below 1, not {given!r}.")
    return math.ceil(math.log2(_VALUES_PER_QUERY / fpp))


def _draws(hashes: Hashes, rounds: int) -> NDArray[np.uint64]:
    """Return `rounds` pseudo-random numbers for each hash, shaped (rounds, hashes)."""
    return mixed(hashes + np.arange(1, rounds + 1, dtype=np.uint64)[:, None] * GOLDEN)


def _distinct_hashes(keys: Keys) -> Hashes:
    """Return the distinct hashes of the rows that have no NULL in any key column."""
    rows = pa.record_batch(list(keys), [str(number) for number in range(len(keys))])
    if any(key.null_count for key in keys):
        rows = rows.drop_null()
    hashes = np.zeros(rows.num_rows, np.uint64)
    count = max(1, min(_BATCH_ROWS, _BATCH_BYTES * rows.num_rows // max(rows.nbytes, 1)))
    for start in range(0, rows.num_rows, count):
        batch = hashes[start : start + count]
        for column in rows.slice(start, count).columns:
            batch[:] = batch * GOLDEN + hashes_of(column)
    hashes.sort()
    return hashes.compress(np.append(True, hashes[1:] != hashes[:-1])[: len(hashes)])
