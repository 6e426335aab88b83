"""Conversions between the arrays of Arrow and NumPy, which copy no more than they must.

PyArrow's own conversions import pandas, which takes as long as a hundred lookups.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_INT64, _BINARY, _BOOLEAN = pa.int64(), pa.large_binary(), pa.bool_()


def one_array(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the values as one array, which is a copy only if they are in several."""
    if isinstance(values, pa.Array):
        return values
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()


def as_numpy(values: pa.Array) -> NDArray[Any]:
    """Return a view of integers or floats. What stands for a NULL is arbitrary."""
    type_ = values.type
    kind = "f" if pa.types.is_floating(type_) else "i" if pa.types.is_signed_integer(type_) else "u"
    size = type_.byte_width
    data = values.buffers()[1] or b""
    return np.frombuffer(data, f"{kind}{size}", len(values), values.offset * size)


def null_mask(values: pa.Array) -> NDArray[np.bool_] | None:
    """Return which of the values are NULL, or None if none is."""
    if not values.null_count:
        return None
    bits = np.unpackbits(np.frombuffer(values.buffers()[0], np.uint8), bitorder="little")
    return np.equal(bits[values.offset :][: len(values)], 0)


def binary_array(values: Sequence[bytes], type_: pa.DataType = _BINARY) -> pa.Array:
    """Return the values as an array of a binary or string type."""
    width = np.int64 if type_ == _BINARY else np.int32
    offsets = pa.py_buffer(np.array([0, *accumulate(map(len, values))], width))
    return pa.Array.from_buffers(
        type_, len(values), [None, offsets, pa.py_buffer(b"".join(values))]
    )


def int64_array(numbers: Any, is_null: NDArray[np.bool_] | None = None) -> pa.Array:
    """Return a list or a NumPy array of integers as an Arrow array."""
    numbers = np.ascontiguousarray(numbers, np.int64)
    validity = None if is_null is None else _bits(~is_null)
    return pa.Array.from_buffers(_INT64, len(numbers), [validity, pa.py_buffer(numbers)])


def arrow_array(values: Sequence[Any], type_: pa.DataType) -> pa.Array:
    """Return integers, booleans, bytes or texts as an Arrow array. None is NULL."""
    if type_ == _INT64:
        filled = int64_array([each or 0 for each in values])
    elif type_ == _BOOLEAN:
        filled = pa.Array.from_buffers(type_, len(values), [None, _bits(list(map(bool, values)))])
    else:
        encoded = [each.encode() if isinstance(each, str) else each or b"" for each in values]
        filled = binary_array(encoded, type_)
    validity = _bits([each is not None for each in values])
    return pa.Array.from_buffers(type_, len(values), [validity, *filled.buffers()[1:]])


def list_array(values: pa.Array, count: int = 1) -> pa.Array:
    """Return the values as `count` lists of equal length."""
    offsets = np.arange(count + 1, dtype=np.int32) * (len(values) // max(count, 1))
    buffers = [None, pa.py_buffer(offsets)]
    return pa.Array.from_buffers(pa.list_(values.type), count, buffers, children=[values])


def _bits(flags: Any) -> pa.Buffer:
    return pa.py_buffer(np.packbits(np.asarray(flags, np.bool_), bitorder="little"))
