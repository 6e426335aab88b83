"""The `ngram` index: tells that no text in a file has a substring, for LIKE, ILIKE and contains.

An n-gram is n consecutive bytes of a text in lower case. Each n-gram sets one bit of a bitmap, by
its hash. A text can contain a substring only if the bits of all the substring's n-grams are set.

The bitmap starts large, and is halved, by combining neighbouring bits, for as long as it stays
sparse enough.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skipstone.errors import ProgrammingError
from skipstone.index.handler import Contains, Equals, IndexSpec, Keys, Probe, Question
from skipstone.index.hashing import GOLDEN, words_of

_LENGTHS = (3, 5)
_LONGEST = 8
# A bitmap has from 2**_MIN_BITS to 2**_MAX_BITS bits.
_MAX_BITS = 25
_MIN_BITS = 6
# A bitmap is halved if at most the share _SPARSE of its bits would then be set. While it is larger
# than _SHARE_OF_TEXT of the text's size, the limit is _DENSE instead.
_SPARSE = 1 / 32
_DENSE = 0.25
_SHARE_OF_TEXT = 1 / 32
_BATCH_BYTES = 64 << 10
_FEW_VALUES = 64


class Ngram:
    """A summary of the n-grams in one VARCHAR column.

    It uses n-grams of 3 and of 5 bytes, or of the one length that the option `n` gives. It cannot
    help a search for a text that is shorter than its shortest n-gram.
    """

    kind = "ngram"
    options = ("n",)

    def check(self, spec: IndexSpec) -> None:
        _lengths(spec)
        if spec.types != ("VARCHAR",):
            raise ProgrammingError(
                f"An ngram index takes one VARCHAR, not {', '.join(spec.types)}."
            )

    def summarize(self, spec: IndexSpec, keys: Keys) -> bytes:
        texts = _lowered(keys[0].drop_null())
        width = min(_MAX_BITS, max(_MIN_BITS, (64 * texts.nbytes).bit_length()))
        bits = np.zeros(1 << width, bool)
        for positions in _bit_positions(texts, _lengths(spec), width):
            bits[positions] = True
        while len(bits) > 1 << _MIN_BITS:
            halved = bits[::2] | bits[1::2]
            is_large = len(bits) / 8 > texts.nbytes * _SHARE_OF_TEXT
            if np.count_nonzero(halved) > len(halved) * (_DENSE if is_large else _SPARSE):
                break
            bits = halved
        return np.packbits(bits, bitorder="little").tobytes()

    def probe(self, spec: IndexSpec, question: Question) -> Probe | None:
        """Return a probe for substrings, or for equality with a few values.

        A file may match if it has every n-gram of all the substrings, or of at least one of the
        values. Bit positions are computed once, for the largest bitmap, and shifted down to the
        size of each summary.
        """
        if isinstance(question, Contains):
            alternatives = [pa.array(question.texts, pa.large_binary())]
        elif isinstance(question, Equals) and len(question.keys[0]) <= _FEW_VALUES:
            texts = (value.decode(errors="ignore") for value in question.keys[0].to_pylist())
            alternatives = [pa.array([text], pa.large_binary()) for text in texts]
        else:
            return None
        wanted = [
            [
                at
                for each in _bit_positions(_lowered(texts), _lengths(spec), _MAX_BITS)
                for at in each.tolist()
            ]
            for texts in alternatives
        ]

        def has_all_of_any(summary: memoryview) -> bool:
            shift = _MAX_BITS - (8 * len(summary) - 1).bit_length()
            return any(
                all(summary[at >> shift >> 3] >> (at >> shift & 7) & 1 for at in positions)
                for positions in wanted
            )

        return has_all_of_any if all(wanted) else None


def _lengths(spec: IndexSpec) -> Sequence[int]:
    """Return the lengths of the index's n-grams, or raise ProgrammingError for a bad `n`."""
    if (given := spec.options.get("n")) is None:
        return _LENGTHS
    if str(given) not in map(str, range(1, _LONGEST + 1)):
        raise ProgrammingError(f"n must be a whole number from 1 to {_LONGEST}, not {given!r}.")
    return (int(given),)


def _lowered(texts: pa.Array) -> pa.Array:
    import pyarrow.compute as pc  # slow to import, and most programs do not need it

    return pc.utf8_lower(texts.view(pa.large_string()))


def _bit_positions(
    texts: pa.Array, lengths: Sequence[int], width: int
) -> Iterator[NDArray[np.int64]]:
    """Yield, in batches, the bit of each n-gram in a bitmap of 2**width bits.

    N-grams that would cross from one text into the next are left out.
    """
    if not len(texts):
        return
    words, offsets = words_of(texts)
    for start in range(0, int(offsets[-1]), _BATCH_BYTES):
        batch = words[start : min(start + _BATCH_BYTES, offsets[-1])].copy()
        first, last = offsets.searchsorted([start, start + len(batch) + _LONGEST], "right")
        ends = offsets[first:last] - start
        for length in lengths:
            crosses = (ends[:, None] - np.arange(1, length)).ravel()
            is_whole = np.ones(len(batch), bool)
            is_whole[crosses[(crosses >= 0) & (crosses < len(batch))]] = False
            grams = batch[is_whole] & np.uint64(256**length - 1)
            grams *= GOLDEN
            grams >>= np.uint64(64 - width)
            yield grams.view(np.int64)
