"""What `compact` and `bitmap` share: each key's distinct values in order, with their rows."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skipstone.index.handler import Between

Numbers = NDArray[np.int64]


class Postings(NamedTuple):
    """Value i is at positions[starts[i]:starts[i + 1]]. After the values comes NULL."""

    values: pa.Array
    starts: Numbers
    positions: Numbers

    @staticmethod
    def of(key: pa.Array) -> "Postings":
        import pyarrow.compute as pc  # slow to import, and most programs do not need it

        positions, count = pc.array_sort_indices(key), len(key) - key.null_count
        runs = pc.run_end_encode(key.take(positions[:count]), run_end_type=pa.int64())
        starts = np.concatenate([[0], runs.run_ends.to_numpy(), [len(key)]])
        return Postings(runs.values, starts, positions.to_numpy().view(np.int64))


def wanted_values(values: pa.Array, question: Between) -> tuple[Numbers, Numbers]:
    """The first and the end of each run of values that is asked for, NULL among them."""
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


def spread(firsts: Numbers, ends: Numbers) -> Numbers:
    """All the numbers of these runs."""
    counts = ends - firsts
    return np.asarray(np.arange(counts.sum()) + (ends - counts.cumsum()).repeat(counts))


def narrowed(values: pa.Array | Numbers) -> pa.Array:
    """Integers in the least room."""
    values = pa.array(values)
    if pa.types.is_integer(values.type) and len(values):
        numbers = values.to_numpy()
        widest = min(int(numbers.min()), -int(numbers.max()) - 1)
        return pa.array(numbers.astype(np.min_scalar_type(widest)))
    return values


def pack(arrays: Iterable[pa.Array]) -> bytes:
    """As an Arrow IPC stream of one row of lists, which is read without a copy."""
    lists = [pa.LargeListArray.from_arrays([0, len(each)], each) for each in arrays]
    row, sink = pa.record_batch(lists, [""] * len(lists)), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, row.schema) as stream:
        stream.write(row)
    return bytes(sink.getvalue().to_pybytes())


def unpack(summary: memoryview, key: int, count: int) -> list[pa.Array]:
    """One key's arrays, where each has `count`."""
    row = pa.ipc.open_stream(pa.py_buffer(summary)).read_next_batch()
    return [row.column(key * count + number).values for number in range(count)]
