"""The encoding of rows between Skipstone's client and server: Arrow, with DuckDB's type names.

A column that Arrow would change travels in its stored form, the lossless encoding that it has in
the lake's Parquet files. An ENUM in a result travels as text, since PyArrow's Flight server cannot
stream a dictionary. A client's own data may have dictionaries.

This module also cuts batches into messages that gRPC accepts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from skipstone.engine.cursor import Columns, EngineCursor
from skipstone.engine.results import survives_arrow
from skipstone.model.values.types import SqlType
from skipstone.sql.codegen.exports import without_enums
from skipstone.sql.codegen.storage_encoding import decode, encode, from_arrow
from skipstone.sql.quoting import identifier

MESSAGE_BYTES = 2 << 20  # some clients of gRPC take no more than 4 MB


@dataclass(frozen=True)
class ReceivedFrame:
    """A data frame that a client has sent. Its `rows` can be scanned more than once."""

    rows: Any
    names: Sequence[str]
    types: Sequence[str]
    dtype_metadata: Mapping[str, str]

    def __len__(self) -> int:
        return len(self.rows)


def encoding_select(columns: Columns, sent_as: Callable[[SqlType], str] = without_enums) -> str:
    """Return the select list that encodes these columns for sending.

    `sent_as` gives the type in which a column travels if Arrow can hold it.
    """
    items = []
    for at, (name, type_) in enumerate(columns, 1):
        value = f"CAST(#{at} AS {sent_as(type_)})"
        items.append(
            f"{value if survives_arrow(type_) else encode(f'#{at}', type_)} AS {identifier(name)}"
        )
    return ", ".join(items)


def needs_encoding(type_: SqlType) -> bool:
    return not survives_arrow(type_) or without_enums(type_) != type_.text


def decoding_query(
    cursor: EngineCursor, names: Sequence[str], types: Sequence[str], source: str
) -> str:
    """Return a query that decodes the rows of `source` to their original names and types."""
    items = []
    for at, (name, type_) in enumerate(zip(names, map(cursor.type_named, types), strict=True)):
        value = f"CAST(c{at} AS {type_.text})"
        if not survives_arrow(type_):
            value = decode(from_arrow(f"c{at}", type_), type_)
        items.append(f"{value} AS {identifier(name)}")
    aliases = ", ".join(f"c{at}" for at in range(len(names)))
    return f"SELECT {', '.join(items)} FROM {source} AS carried({aliases})"


def in_messages(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Cut a batch into parts of at most MESSAGE_BYTES, or of one row."""
    if (size := batch.nbytes) <= MESSAGE_BYTES:
        yield batch
        return
    rows = max(1, -(-batch.num_rows // (size // MESSAGE_BYTES + 1)))
    for start in range(0, batch.num_rows, rows):
        part = batch.slice(start, rows)
        if part.nbytes > MESSAGE_BYTES:
            part = pa.record_batch(list(map(_trimmed, part.columns)), schema=part.schema)
        yield from in_messages(part) if part.num_rows > 1 else [part]


def _trimmed(array: pa.Array) -> pa.Array:
    """The same values, without the rest of a dictionary or of the buffers that views point into."""
    import pyarrow.compute as pc  # slow to import

    type_, types = array.type, pa.types
    if types.is_string_view(type_) or types.is_binary_view(type_):
        plain = pa.large_string() if types.is_string_view(type_) else pa.large_binary()
        return array.cast(plain).cast(type_)
    if types.is_dictionary(type_):
        used = array.indices.drop_null().unique().sort()
        indices, values = pc.index_in(array.indices, used), array.dictionary
        if types.is_string_view(values.type):  # Arrow cannot take from views
            values = values.cast(pa.large_string())
        values = values.take(used).cast(type_.value_type)
        return pa.DictionaryArray.from_arrays(
            indices.cast(type_.index_type), values, ordered=type_.ordered
        )
    if types.is_struct(type_):
        fields = [_trimmed(array.field(at)) for at in range(type_.num_fields)]
        return pa.StructArray.from_arrays(fields, fields=list(type_), mask=array.is_null())
    if types.is_list(type_) or types.is_large_list(type_) or types.is_map(type_):
        first, last = array.offsets[0], array.offsets[-1]
        values = _trimmed(array.values[first.as_py() : last.as_py()])
        parts = values.flatten() if types.is_map(type_) else [values]
        offsets = pc.subtract(array.offsets, first)
        return type(array).from_arrays(offsets, *parts, type=type_, mask=array.is_null())
    if types.is_fixed_size_list(type_):
        size = type_.list_size
        values = _trimmed(array.values.slice(array.offset * size, len(array) * size))
        return type(array).from_arrays(values, type=type_, mask=array.is_null())
    if types.is_list_view(type_) or types.is_large_list_view(type_):
        return _trimmed_list_view(array)
    return array


def _trimmed_list_view(array: pa.Array) -> pa.Array:
    """Return a list view with only the values that its lists use.

    Its lists may lie anywhere among the values, and may overlap.
    """
    nulls = array.is_null()
    sizes = np.where(nulls.to_numpy(zero_copy_only=False), 0, array.sizes.to_numpy())
    starts = array.offsets.to_numpy()
    first = starts.min(where=sizes > 0, initial=len(array.values))
    end = (starts + sizes).max(where=sizes > 0, initial=first)
    if end - first <= sizes.sum():
        values, offsets = array.values[first:end], np.where(sizes > 0, starts - first, 0)
    else:
        values, offsets = array.flatten(), sizes.cumsum() - sizes
    offsets, sizes = (pa.array(each, array.offsets.type) for each in (offsets, sizes))
    return type(array).from_arrays(offsets, sizes, _trimmed(values), type=array.type, mask=nulls)
