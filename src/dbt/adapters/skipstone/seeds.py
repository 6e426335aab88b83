"""The types and values of a seed.

dbt decides whether a column has numbers, times, booleans or text. The type chosen here is one that
holds each of its values exactly.
"""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import agate
import pyarrow as pa
from dbt_common.clients.agate_helper import from_csv

# `12E3` is likelier a code than a number, unlike `1.2E4` and `1e-3`.
_PLAIN_NUMBER = re.compile(
    r"\s*-?(0|[1-9]\d*|(?=\.\d))(\.\d*([eE][-+]?\d+)?|[eE][-+]\d+)?\s*", re.ASCII
)
_INTEGER_BITS = {"INTEGER": 31, "BIGINT": 63, "HUGEINT": 127}


def read_seed(table: agate.Table, config: Mapping[str, Any]) -> tuple[dict[str, str], pa.Table]:
    """Return the type of each column, and the rows as text for Skipstone to cast."""
    # dbt's own reading has already turned 007 into 7, and $5 into 5.
    raw = from_csv(table.original_abspath, table.column_names, config.get("delimiter") or ",")
    given = config.get("column_types") or {}
    types, columns = {}, {}
    for column, raw_column in zip(table.columns, raw.columns, strict=True):
        type_, texts = _convert(column, raw_column.values())
        types[column.name] = given.get(column.name, type_)
        columns[column.name] = pa.array(texts, pa.string())
    return types, pa.table(columns)


def _convert(column: agate.Column, raw: Sequence[str | None]) -> tuple[str, Sequence[str | None]]:
    """Return a column's type, and its values as text."""
    kind, values = column.data_type, column.values_without_nulls()
    if isinstance(kind, agate.Text):
        return "VARCHAR", raw
    if isinstance(kind, agate.Boolean):
        type_ = "BOOLEAN"
    elif isinstance(kind, agate.Date):
        type_ = "DATE"
    elif isinstance(kind, agate.DateTime):
        type_ = "TIMESTAMPTZ" if any(value.tzinfo for value in values) else "TIMESTAMP"
        if any(re.search(r"[.,]\d{6}0*[1-9]", text) for text in raw if text):
            return "VARCHAR", raw  # Python has cut them to microseconds
    else:
        is_plain = all(_PLAIN_NUMBER.fullmatch(text) for text in raw if text)
        type_ = _number_type([Decimal(text) for text in raw if text]) if is_plain else "VARCHAR"
        return type_, raw
    return type_, [None if value is None else str(value) for value in column.values()]


def _number_type(values: Sequence[Decimal]) -> str:
    scale = max([0, *(-int(value.as_tuple().exponent) for value in values)])
    if scale == 0:
        for name, bits in _INTEGER_BITS.items():
            if all(-(2**bits) <= value < 2**bits for value in values):
                return name
    if all(Decimal(repr(float(value))) == value for value in values):
        return "DOUBLE"
    digits = max(0, *(value.adjusted() + 1 for value in values))
    return f"DECIMAL(38, {scale})" if digits + scale <= 38 else "VARCHAR"
