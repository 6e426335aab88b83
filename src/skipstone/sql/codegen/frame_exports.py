"""Rewrites queries whose results become pandas or Polars data frames.

If a column's usual dtype would change one of its values, the column gets another dtype. So whatever
`df()` or `pl()` gives can be written back to its table unchanged.
"""

from __future__ import annotations

from skipstone.model.values.sort_keys import decimal_size
from skipstone.model.values.types import DECIMAL_DIGITS, DOUBLE_DIGITS, EXACT_POWERS, SqlType
from skipstone.sql.codegen.exports import (
    FOR_ARROW,
    Columns,
    any_scalar,
    with_types_replaced,
    with_values,
    without_enums,
)
from skipstone.sql.codegen.storage_encoding import map_children

_LISTS = ("list", "array")
_NOT_IN_NUMPY = ("uhugeint", "time with time zone", "bignum")
_WITH_NANOSECONDS = ("time_ns", "timestamp_ns", "timestamptz_ns")
_ZONED = ("timestamp with time zone", "timestamptz_ns")
_DAYS = ("date", "timestamp", "timestamp_s", "timestamp_ms", "timestamp with time zone")
_NOT_IN_PYTHON = dict.fromkeys((*_WITH_NANOSECONDS, *_DAYS, "time", "interval"), "VARCHAR")
_NOT_IN_POLARS = dict.fromkeys(("hugeint", "time", "time_ns", "timestamp_s"), "VARCHAR")


def for_pandas(query: str, columns: Columns, checks_floats: bool) -> tuple[str, list[int]]:
    """Return a query for DuckDB's conversion to pandas, and the columns that this may change.

    The columns are given by position, from 0. For each of them the query has one more column at its
    end, which is true in the rows whose value is changed. Without `checks_floats`, the columns that
    have a `float_limit` are left for the caller to check.
    """
    values, tests = {}, {}
    for at, (_, type_) in enumerate(columns, 1):
        if not checks_floats and float_limit(type_) is not None:
            continue
        item = _innermost_item(type_)
        changed_in_array = _changed_in_numpy if item is type_ else _changed_in_list
        if item.id in _NOT_IN_NUMPY:
            values[at], tests[at] = "CAST(NULL AS VARCHAR)", "true"
        elif item.id == "enum" and item is not type_:  # DuckDB would give their numbers
            values[at] = f"CAST(#{at} AS {without_enums(type_)})"
        elif test := any_scalar(
            f"#{at}", type_, _changed_in_python if item.children else changed_in_array
        ):
            tests[at] = test
            if item.id == "decimal":
                values[at] = _as_doubles(f"#{at}", type_)
    if not (values or tests):
        return query, []
    flags = [f"coalesce({test}, false)" for test in tests.values()]
    return with_values(query, columns, values, flags), [at - 1 for at in tests]


def is_zoned_list(type_: SqlType) -> bool:
    """Whether the type is a list of times with a zone, which need Python's own objects.

    DuckDB would give them as NumPy's times in UTC, which have no zone.
    """
    return type_.id in _LISTS and _innermost_item(type_).id in _ZONED


def float_limit(type_: SqlType) -> float | None:
    """Return the magnitude below which the type's values survive conversion to a float.

    Return None unless the type is HUGEINT, or a DECIMAL with more digits than a DOUBLE holds.
    A limit of 0 means that no value is sure to survive.
    """
    if type_.id != "decimal":
        return 2.0**53 if type_.id == "hugeint" else None
    digits, scale = decimal_size(type_.text)
    if digits <= DOUBLE_DIGITS:
        return None
    return 10.0 ** (DOUBLE_DIGITS - scale) if scale <= EXACT_POWERS else 0.0


def as_python(at: int, type_: SqlType) -> str:
    """Return SQL for a column, counted from 0, with text for what Python's types may change."""
    return f"CAST(#{at + 1} AS {with_types_replaced(type_, _NOT_IN_PYTHON)})"


def changed_by_polars(at: int, type_: SqlType) -> str | None:
    """Return SQL for whether Polars would change a column's value, or None if it never does."""
    return any_scalar(f"#{at + 1}", type_, _changed_in_polars)


def as_polars_text(at: int, type_: SqlType) -> str:
    """Return SQL for a column, counted from 0, with text for what Polars may change."""
    return f"CAST(#{at + 1} AS {with_types_replaced(type_, _NOT_IN_POLARS | FOR_ARROW)})"


def _innermost_item(type_: SqlType) -> SqlType:
    """Return the type itself, or that of the items if it is a list or a list of lists."""
    return _innermost_item(type_.children[0][1]) if type_.id in _LISTS else type_


def _changed_in_numpy(value: str, type_: SqlType) -> str | None:
    if type_.id == "hugeint":
        return f"{value} NOT BETWEEN {-(2**53)} AND {2**53}"
    if type_.id == "decimal" and float_limit(type_) is not None:
        digits = f"trim(CAST({value} AS VARCHAR), '-0.')"
        back = f"TRY_CAST(CAST({_as_doubles(value, type_)} AS VARCHAR) AS {type_.text})"
        differs = f"{back} IS DISTINCT FROM {value}"
        return f"CASE WHEN strlen({digits}) > {DOUBLE_DIGITS} THEN {differs} ELSE false END"
    return _changed_in_python(value, type_) if type_.id in ("time", "time_ns", "interval") else None


def _changed_in_list(value: str, type_: SqlType) -> str | None:
    """Return SQL for whether a value inside a list is changed. See `is_zoned_list`."""
    return (_changed_in_python if type_.id in _ZONED else _changed_in_numpy)(value, type_)


def _changed_in_python(value: str, type_: SqlType) -> str | None:
    if type_.id == "interval":
        return f"year({value}) <> 0 OR month({value}) <> 0"
    if type_.id == "time":
        return _changed_in_polars(value, type_)
    if type_.id in _WITH_NANOSECONDS:
        return f"regexp_matches(CAST({value} AS VARCHAR), '[.][0-9]{{7}}|infinity|^24:')"
    if type_.id in _DAYS:
        return f"isinf({value}) OR year({value}) NOT BETWEEN 1 AND 9999"
    return None


def _changed_in_polars(value: str, type_: SqlType) -> str | None:
    if type_.id == "hugeint":
        return f"{value} NOT BETWEEN -{'9' * DECIMAL_DIGITS} AND {'9' * DECIMAL_DIGITS}"
    if type_.id in ("time", "time_ns"):
        return f"{value} = CAST('24:00:00' AS {type_.text})"
    return f"isinf({value})" if type_.id == "timestamp_s" else None


def _as_doubles(value: str, type_: SqlType) -> str:
    """Return SQL for a decimal, or lists of them, as the nearest DOUBLEs, which a cast may miss."""
    if type_.children:
        return map_children(value, type_, _as_doubles)
    return f"CAST(CAST({value} AS VARCHAR) AS DOUBLE)"
