"""Writes the ORDER BY for a layout: by its sort keys, or along a space-filling curve.

The curve, such as Z-order, comes from the *handler*, the plug-in that implements the layout's kind
of index. A layout whose `kind` is None has no order.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from skipstone.engine.cursor import EngineCursor
from skipstone.index.handler import Curve, Keys
from skipstone.index.registry import copy_handler, spec_of
from skipstone.model.schema.definitions import ROW_ID, Column
from skipstone.model.state.layout import Layout
from skipstone.sql.quoting import identifier

SAMPLE_ROWS = 131_072
_NUMBERS = frozenset({
    "tinyint", "smallint", "integer", "bigint", "utinyint", "usmallint", "uinteger", "ubigint",
    "float", "double", "decimal",
})  # fmt: skip
_TIMES = frozenset({"date", "timestamp", "timestamp_s", "timestamp_ms", "timestamp_ns"})


def key_order(layout: Layout) -> list[str]:
    """Return the ORDER BY terms for the layout's keys, over the stored columns."""
    return [
        f"{_in_byte_order(column)} {'DESC' if key.descending else 'ASC'} NULLS LAST"
        for key, column in zip(layout.keys, layout.key_columns, strict=True)
    ]


def fit_curve(cursor: EngineCursor, layout: Layout, source: str) -> Curve | None:
    """Return the layout's curve, fitted to a sample of `source`, or None if it has no curve.

    `source` is a query that has at least the stored columns of the layout's keys.
    """

    def sample() -> Keys:
        arguments = ", ".join(_comparable(column)[0] for column in layout.key_columns)
        drawn = f"USING SAMPLE reservoir({SAMPLE_ROWS} ROWS) REPEATABLE (1)"
        table = cursor.arrow(f"SELECT * FROM (SELECT {arguments} FROM ({source})) {drawn}")
        return [_array(column) for column in table.columns]

    return copy_handler(layout).curve(spec_of(layout), sample) if layout.kind else None


@contextmanager
def layout_order(
    cursor: EngineCursor, layout: Layout, curve: Curve | None, stores_ids: bool
) -> Iterator[list[str]]:
    """Yield the layout's ORDER BY terms, over the stored columns.

    A curve is registered with DuckDB as a function, so the terms are valid only inside the block.
    """
    if curve is None:
        yield key_order(layout) + tie_breakers(stores_ids) if layout.kind else []
        return
    inputs = [_comparable(column) for column in layout.key_columns]
    arguments = ", ".join(sql for sql, _ in inputs)

    def curve_positions(*keys: pa.Array) -> pa.Array:
        return pa.array(curve([_array(key) for key in keys]), pa.uint64())

    # DuckDB counts a function's parameters.
    kind = inspect.Parameter.POSITIONAL_ONLY
    parameters = [inspect.Parameter(f"key_{i}", kind) for i in range(len(inputs))]
    curve_positions.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with cursor.function(curve_positions, [type_ for _, type_ in inputs]) as name:
        yield [f"{name}({arguments}) ASC NULLS LAST", *tie_breakers(stores_ids)]


def tie_breakers(stores_ids: bool) -> list[str]:
    """Return the last ORDER BY term, if ids are stored: equal keys stay in the order of writing.

    That order also makes the stored column of ids compress well.
    """
    return [f"{ROW_ID} ASC NULLS LAST"] if stores_ids else []


def _in_byte_order(column: Column) -> str:
    """Return the column so that it sorts by bytes, as statistics do, whatever the collation."""
    is_text = column.type.text == "VARCHAR" or column.type.id == "enum"
    return identifier(column.stored_name) + (' COLLATE "binary"' if is_text else "")


def _array(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _comparable(column: Column) -> tuple[str, str]:
    """Return SQL for the column in the form that handlers get, and the type of that form."""
    name = identifier(column.stored_name)
    if column.type.id in _NUMBERS:
        value = f"CAST({name} AS DOUBLE)"
        return f"CASE WHEN isnan({value}) THEN CAST('inf' AS DOUBLE) ELSE {value} END", "DOUBLE"
    if column.type.id in _TIMES:
        return f"epoch({name})", "DOUBLE"
    if column.type.id == "timestamp with time zone":
        return f"CAST(epoch_us({name}) AS DOUBLE)", "DOUBLE"
    # The empty text makes the key a BLOB; for a short type alone it would be an integer.
    key = f"create_sort_key({_in_byte_order(column)}, 'ASC NULLS LAST', '', 'ASC NULLS LAST')"
    return f"CASE WHEN {name} IS NOT NULL THEN {key} END", "BLOB"
