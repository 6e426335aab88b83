"""Computes the aggregates of the rows that a direct lookup has found, in all or by groups."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from skipstone.common.arrays import as_numpy, int64_array
from skipstone.plan.analysis.direct_shapes import GROUP_KEY
from skipstone.table.direct.blocks import BlockColumn
from skipstone.table.direct.key_columns import values_at
from skipstone.table.direct.rows import for_arrow, joined, parts_of, sort_keys_of
from skipstone.table.direct.search import Match, count_rows

Aggregates = Sequence[tuple[str, BlockColumn | None]]
"""The function and the argument of each item of a select list."""

_WIDE_INTEGER = pa.decimal128(20, 0)
_MAX_TOTALS = 64  # each takes a call of Arrow, and DuckDB is quicker with more


def totals(matches: Sequence[Match], aggregates: Aggregates, schema: pa.Schema) -> list[pa.Array]:
    """Return an array of one value for each aggregate. `schema` is that of the result."""
    taken = [(block, for_arrow(positions)) for block, positions, _ in matches]
    found = []
    for (function, column), type_ in zip(aggregates, schema.types, strict=True):
        if column is None:
            found.append(int64_array([count_rows(matches)]))
            continue
        parts = [values_at(block.values[column.name], positions) for block, positions in taken]
        parts = [each for each in parts if each.null_count < len(each)]
        is_null = not parts and function != "count"
        found.append(pa.nulls(1, type_) if is_null else _total(function, parts, type_))
    return found


class Groups:
    """The groups of some rows, of which there must be at least one.

    Attributes:
        firsts: The number of each group's first row, through all the matches, ascending.
    """

    def __init__(self, matches: Sequence[Match], keys: Sequence[BlockColumn]) -> None:
        self._matches = matches
        self._group_of_row, *others = (_codes(sort_keys_of(matches, each)) for each in keys)
        for codes in others:
            pairs = int64_array(self._group_of_row * len(codes) + codes)
            self._group_of_row = _codes(pa.chunked_array([pairs]))
        _, self.firsts, self._sizes = np.unique(
            self._group_of_row, return_index=True, return_counts=True
        )

    def totals(self, aggregates: Aggregates, schema: pa.Schema) -> list[pa.Array] | None:
        """Return an array for each aggregate or key, or None if DuckDB would be quicker."""
        computed = [function for function, column in aggregates if column and function != GROUP_KEY]
        if len(computed) * len(self.firsts) > _MAX_TOTALS:
            return None
        pairs = zip(aggregates, schema.types, strict=True)
        return [self._column(function, column, type_) for (function, column), type_ in pairs]

    def _column(self, function: str, column: BlockColumn | None, type_: pa.DataType) -> pa.Array:
        if column is None:
            return int64_array(self._sizes)
        [values] = joined(parts_of(self._matches, [column]))
        if function == GROUP_KEY:
            return values.take(int64_array(self.firsts))
        values = values.take(int64_array(np.argsort(self._group_of_row)))
        spans = zip(
            (self._sizes.cumsum() - self._sizes).tolist(), self._sizes.tolist(), strict=True
        )
        return pa.concat_arrays([_total(function, [values.slice(*span)], type_) for span in spans])


def _codes(keys: pa.ChunkedArray) -> np.ndarray:
    """Number the distinct keys, NULL among them, in the order in which they first come."""
    encoded = pa.concat_arrays(keys.chunks).dictionary_encode(null_encoding="encode")
    return as_numpy(encoded.indices).astype(np.int64)


def _total(function: str, parts: Sequence[pa.Array], type_: pa.DataType) -> pa.Array:
    """Return one aggregate of some values, as an array of one. Only a sum has the `type_`."""
    if function == "count":
        return int64_array([sum(len(each) - each.null_count for each in parts)])
    if function != "sum":
        [values] = joined([[each] for each in parts])
        return pa.repeat(pc.min_max(values)[function], 1)
    numbers = pa.chunked_array(parts)
    can_overflow = pa.types.is_int64(numbers.type) or pa.types.is_uint64(numbers.type)
    total = pc.sum(numbers.cast(_WIDE_INTEGER) if can_overflow else numbers)
    return pa.repeat(total, 1).cast(type_)
