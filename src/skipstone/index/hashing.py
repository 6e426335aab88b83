"""Vectorized 64-bit hashes of Arrow arrays, for the `bloom` and `ngram` indexes.

Stored summaries depend on these hashes, so they must never change. docs/internals/storage-format.md
defines them.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio

_ALL_BITS = ~np.uint64(0)


def mixed(values: Hashes) -> Hashes:
    """Scramble the bits of each number, with the finalizer of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def hashes_of(values: pa.Array) -> Hashes:
    """Return a hash of each value of an int64 or large_binary array that has no NULL."""
    if pa.types.is_integer(values.type):
        return mixed(values.to_numpy().view(np.uint64) + GOLDEN)
    # Cut each value into 8-byte words, pad its last with zeros, and sum their hashes by position.
    words, offsets = words_of(values)
    lengths = np.diff(offsets)
    counts = lengths // 8 + 1
    firsts = counts.cumsum() - counts
    numbers = np.arange(counts.sum()) - firsts.repeat(counts)
    parts = words[offsets[:-1].repeat(counts) + 8 * numbers]
    parts[firsts + counts - 1] &= ~(_ALL_BITS << (8 * (lengths % 8)).astype(np.uint64))
    sums = np.add.reduceat(mixed(parts + mixed(numbers.view(np.uint64) + GOLDEN)), firsts)
    return mixed(sums + lengths.view(np.uint64))


def words_of(values: pa.Array) -> tuple[Hashes, NDArray[np.int64]]:
    """Return the bytes of a large_binary array as overlapping words, and its values' offsets.

    Word i is the 8 bytes from byte i on, as a little-endian number. The last words are padded with
    zeros.
    """
    _, offset_buffer, data = values.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[values.offset :][: len(values) + 1]
    padded = np.zeros(offsets[-1] - offsets[0] + 8, np.uint8)
    padded[:-8] = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    return np.ndarray((len(padded) - 7,), "<u8", padded, strides=(1,)), offsets - offsets[0]
