"""Frames encoded values as the protocol's messages, one for each row, with no loop over the rows.

A batch of messages is an Arrow array of bytes, whose buffer is what goes to the socket.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from skipstone.server.postgres.messages import INT16

BYTES = pa.large_binary()


def with_lengths(kind: bytes, columns: Sequence[pa.Array]) -> pa.Array:
    """Return messages in which each value follows its length, as in DataRow and a binary COPY."""
    parts: list[Any] = [INT16.pack(len(columns))]
    for column in columns:
        parts += [_int32s(pc.binary_length(column).fill_null(-1).to_numpy()), column]
    return _messages(kind, joined(parts))


def lines(texts: pa.Array) -> pa.Array:
    """Return a CopyData message for each text, with a line break at its end."""
    return _messages(b"d", texts, b"\n")


def joined(parts: Sequence[Any], separator: bytes = b"", null: bytes = b"") -> pa.Array:
    """Join arrays and constant bytes, row by row. `null` takes the place of each NULL."""
    arrays = [pa.scalar(e, BYTES) if isinstance(e, bytes) else e.cast(BYTES) for e in parts]
    return pc.binary_join_element_wise(
        *arrays, pa.scalar(separator, BYTES), null_handling="replace", null_replacement=null
    )


def data_of(array: pa.Array) -> memoryview:
    """Return the bytes of all the values of an array of type BYTES, without a copy."""
    _, offsets, data = array.buffers()
    ends = np.frombuffer(offsets, np.int64)[[array.offset, array.offset + len(array)]]
    return memoryview(data or b"")[ends[0] : ends[1]]


def _messages(kind: bytes, bodies: pa.Array, end: bytes = b"") -> pa.Array:
    lengths = _int32s(pc.binary_length(bodies).to_numpy() + 4 + len(end))
    return joined([kind, lengths, bodies, end])


def _int32s(numbers: np.ndarray) -> pa.Array:
    buffers = 4 * np.arange(len(numbers) + 1, dtype=np.int64), numbers.astype(">i4").view(np.uint8)
    return pa.Array.from_buffers(BYTES, len(numbers), [None, *map(pa.py_buffer, buffers)])
