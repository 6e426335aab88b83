"""Posting lists, and their serialization, which the `compact` and `bitmap` indexes share."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skipstone.index.handler import Between

Numbers = NDArray[np.int64]


class Postings(NamedTuple):
    """An inverted index of one key column: its distinct values in order, and the rows of each.

    The rows of value i are positions[starts[i]:starts[i + 1]]. NULL counts as one more value, after
    the last. The column [7, NULL, 5, 7] has the values [5, 7], the starts [0, 1, 3, 4], and the
    positions [2, 0, 3, 1].
    """

    values: pa.Array
    starts: Numbers
    positions: Numbers

    @staticmethod
    def from_key_column(key: pa.Array) -> "Postings":
        import pyarrow.compute as pc  # slow to import, and most programs do not need it

        positions, count = pc.array_sort_indices(key), len(key) - key.null_count
        runs = pc.run_end_encode(key.take(positions[:count]), run_end_type=pa.int64())
        starts = np.concatenate([[0], runs.run_ends.to_numpy(), [len(key)]])
        return Postings(runs.values, starts, positions.to_numpy().view(np.int64))


def wanted_values(values: pa.Array, question: Between) -> tuple[Numbers, Numbers]:
    """Return the ranges of indexes into the sorted `values` that the question asks for.

    They come as an array of starts and one of exclusive ends. NULL has the index `len(values)`.
    """
    import pyarrow.compute as pc

    if pa.types.is_integer(values.type):
        numbers, limits = values.to_numpy(), np.iinfo(values.type.to_pandas_dtype())
        lows, highs = question.lows.to_numpy(), question.highs.to_numpy()
        fit = (lows <= limits.max) & (highs >= limits.min)
        firsts = numbers.searchsorted(lows[fit].clip(limits.min).astype(numbers.dtype))
        ends = numbers.searchsorted(highs[fit].clip(max=limits.max).astype(numbers.dtype), "right")
    else:
        firsts = pc.search_sorted(values, question.lows).to_numpy().astype(np.int64)
        ends = pc.search_sorted(values, question.highs, side="right").to_numpy().astype(np.int64)
    if question.nulls:
        firsts, ends = np.append(firsts, len(values)), np.append(ends, len(values) + 1)
    return firsts[firsts < ends], ends[firsts < ends]


def expand_ranges(firsts: Numbers, ends: Numbers) -> Numbers:
    """Return all numbers in these ranges: the starts [1, 7] and ends [3, 8] give [1, 2, 7]."""
    counts = ends - firsts
    return np.asarray(np.arange(counts.sum()) + (ends - counts.cumsum()).repeat(counts))


def in_smallest_type(values: pa.Array | Numbers) -> pa.Array:
    """Return integers in the smallest signed type that holds them, and other values as they are."""
    values = pa.array(values)
    if pa.types.is_integer(values.type) and len(values):
        numbers = values.to_numpy()
        # A negative number makes NumPy pick a signed type, and -n - 1 needs as many bits as n.
        widest = min(int(numbers.min()), -int(numbers.max()) - 1)
        return pa.array(numbers.astype(np.min_scalar_type(widest)))
    return values


def pack(arrays: Iterable[pa.Array]) -> bytes:
    """Serialize arrays as an Arrow IPC stream of one row of lists, which is read without a copy."""
    lists = [pa.LargeListArray.from_arrays([0, len(each)], each) for each in arrays]
    row, sink = pa.record_batch(lists, [""] * len(lists)), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, row.schema) as stream:
        stream.write(row)
    return bytes(sink.getvalue().to_pybytes())


def unpack(summary: memoryview, key: int, count: int) -> list[pa.Array]:
    """Return the arrays of key column number `key`, from a summary with `count` for each column."""
    row = pa.ipc.open_stream(pa.py_buffer(summary)).read_next_batch()
    return [row.column(key * count + number).values for number in range(count)]
