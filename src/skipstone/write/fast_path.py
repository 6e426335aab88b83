"""Builds stored rows in Arrow, without DuckDB, from values that need no cast.

*Stored* rows are encoded as they are in files and in the log. The result must equal what the usual
path, the SQL of `coercion.py`, would give. So in any doubt these functions return None, and the
rows take that path, which also raises any error.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any
from uuid import UUID

import pyarrow as pa

from skipstone.model.schema.definitions import Column, Table
from skipstone.model.values.sort_keys import decimal_size
from skipstone.model.values.types import SqlType
from skipstone.table.caches.memtable import entry_names

MAX_VALUES = 256
"""A write of more values than this goes through DuckDB, which is then no slower."""

Defaults = Callable[[Sequence[Column], int], Sequence[pa.Array]]
"""Returns the default values of these columns for so many rows, in stored form."""

_Fits = Callable[[Any], bool]


def _is(kind: type) -> _Fits:
    return lambda value: type(value) is kind


def _is_double(value: object) -> bool:
    """Whether Python converts the value to the same DOUBLE as DuckDB does.

    For a decimal, that is so with up to 15 digits.
    """
    if type(value) is Decimal and value.is_finite():
        _, digits, exponent = value.as_tuple()
        return len(digits) <= 15 and -15 <= int(exponent) <= 0
    return type(value) in (float, int)


_INTEGERS = {
    "TINYINT": "int8", "SMALLINT": "int16", "INTEGER": "int32", "BIGINT": "int64",
    "UTINYINT": "uint8", "USMALLINT": "uint16", "UINTEGER": "uint32", "UBIGINT": "uint64",
}  # fmt: skip
_ARROW_TYPES: dict[str, tuple[pa.DataType, _Fits]] = {
    **{name: (pa.type_for_alias(alias), _is(int)) for name, alias in _INTEGERS.items()},
    "BOOLEAN": (pa.bool_(), _is(bool)),
    "DOUBLE": (pa.float64(), _is_double),
    "VARCHAR": (pa.string(), _is(str)),
    "BLOB": (pa.binary(), _is(bytes)),
    "DATE": (pa.date32(), _is(dt.date)),
    "TIMESTAMP": (
        pa.timestamp("us"),
        lambda value: type(value) is dt.datetime and not value.tzinfo,
    ),
    "TIMESTAMP WITH TIME ZONE": (
        pa.timestamp("us", "UTC"),
        lambda value: type(value) is dt.datetime and value.tzinfo is dt.UTC,
    ),
}


def stored_rows_from_values(
    table: Table, rows: Sequence[Mapping[int, object]], defaults: Defaults | None = None
) -> pa.Table | None:
    """Return the rows in stored form, or None if a cast or an error is called for.

    Args:
        rows: Each maps column ids to Python values.
        defaults: Gives the values of the columns that all rows omit, and that have a default.
            Without it, any default makes the result None.
    """
    if table.generated_columns:
        return None
    arrays, defaulted = {}, []
    for column in table.stored_columns:
        omitted = 0 if column.default is None else sum(column.id not in row for row in rows)
        if defaults and omitted == len(rows):
            defaulted.append(column)
        elif omitted or (array := stored_values(column, [r.get(column.id) for r in rows])) is None:
            return None
        else:
            arrays[column.id] = array
    if defaults and defaulted:
        arrays |= zip((each.id for each in defaulted), defaults(defaulted, len(rows)), strict=True)
    return pa.Table.from_arrays([arrays[c.id] for c in table.columns], entry_names(table.columns))


def stored_rows_from_arrow(table: Table, frame: pa.Table) -> pa.Table | None:
    """Return Arrow data in stored form, or None unless its columns and types are the table's."""
    if table.generated_columns:
        return None
    arrays = []
    for column in table.stored_columns:
        arrow_type = _arrow_type(column.type)
        at = frame.schema.get_field_index(column.name)
        if arrow_type is None or at < 0 or frame.schema.field(at).type != arrow_type[0]:
            return None
        arrays.append(frame.column(at))
        if column.not_null and arrays[-1].null_count:
            return None
    try:
        frame.validate(full=True)
    except pa.ArrowException:
        return None
    names = entry_names(table.columns)
    return pa.Table.from_arrays(arrays, names) if len(arrays) == frame.num_columns else None


def stored_values(column: Column, values: Sequence[Any]) -> pa.Array | None:
    """Return Python values in the column's stored form, or None unless all fit it as they are."""
    if column.type.id == "uuid" and all(type(each) is UUID for each in values):
        return pa.array(map(str, values), pa.string())
    if (arrow_type := _arrow_type(column.type)) is None:
        return None
    type_, fits = arrow_type
    if not all(not column.not_null if value is None else fits(value) for value in values):
        return None
    if column.type.id == "double":
        # Adding 0.0 turns -0.0 into 0.0, since DuckDB's decimals have no negative zero.
        values = [float(value) + 0.0 if type(value) is Decimal else value for value in values]
    try:
        return pa.array(values, type_, from_pandas=False)
    except (pa.ArrowException, OverflowError, UnicodeError):  # it does not fit without loss
        return None


@lru_cache(maxsize=256)
def _arrow_type(type_: SqlType) -> tuple[pa.DataType, _Fits] | None:
    """Return a type's stored Arrow type and the test for its Python values, if it has them."""
    if type_.id == "decimal":
        return pa.decimal128(*decimal_size(type_.text)), _is_exact_number
    return _ARROW_TYPES.get(type_.text)


def _is_exact_number(value: object) -> bool:
    return type(value) is int or (type(value) is Decimal and value.is_finite())
