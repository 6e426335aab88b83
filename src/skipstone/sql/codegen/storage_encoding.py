"""The stored form of each type: its one lossless encoding in Parquet, as SQL to and from it.

Left to itself, DuckDB would store HUGEINT as DOUBLE, cut INTERVAL to milliseconds and drop the
offset of TIMETZ. Such types are converted when they are written, and back when they are read. A
type that needs no conversion is called native. docs/internals/storage-format.md lists the forms.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from skipstone.errors import NotSupportedError
from skipstone.model.schema.definitions import Column
from skipstone.model.values.types import SqlType
from skipstone.sql.quoting import BUILTIN, identifier, literal, with_child_types

_NATIVE = frozenset({
    "boolean", "tinyint", "smallint", "integer", "bigint", "utinyint", "usmallint", "uinteger",
    "ubigint", "float", "double", "decimal", "date", "time", "time_ns", "timestamp",
    "timestamp_ns", "timestamp with time zone", "timestamptz_ns", "uuid", "varchar", "blob",
    "variant",
})  # fmt: skip
CAST_FROM_STORED = frozenset({"enum", "timestamp_s", "timestamp_ms"})
"""Types that are not native, but whose stored values Python reads as it reads their own."""

_NESTED = frozenset({"list", "array", "map", "struct", "tuple", "union"})
_SAME_IN_ARROW = frozenset({"BOOLEAN", "INTEGER", "BIGINT", "DOUBLE", "DATE", "VARCHAR", "VARIANT"})
_MAX_DEPTH = 32  # Arrow refuses a Parquet schema of 100 levels, and a list takes two
_HALF = f"CAST('{2**127}' AS UHUGEINT)"
_LEAST = f"CAST('{-(2**127)}' AS HUGEINT)"


class _Conversion(NamedTuple):
    """How one type that is not native is stored. In the templates, `{0}` is the value.

    Attributes:
        type: The stored type.
        store: SQL that converts a value to the stored type.
        read: SQL that converts it back, except for the final cast to the column's type.
    """

    type: str
    store: str
    read: str = "{0}"


_AS_TEXT = _Conversion("VARCHAR", "CAST({0} AS VARCHAR)")
_AS_TIMESTAMP = _Conversion("TIMESTAMP", "CAST({0} AS TIMESTAMP)")
_CONVERSIONS = {
    "enum": _AS_TEXT,
    "bit": _AS_TEXT,
    "bignum": _AS_TEXT,
    "time with time zone": _AS_TEXT,
    "timestamp_s": _AS_TIMESTAMP,
    "timestamp_ms": _AS_TIMESTAMP,
    "null": _Conversion("BOOLEAN", "CAST({0} AS BOOLEAN)", "NULL"),
    "geometry": _Conversion("BLOB", "st_aswkb({0})", "st_geomfromwkb({0})"),
    # As a UUID, 128 bits are 16 big-endian bytes, which keep their order and so get statistics.
    "uhugeint": _Conversion("UUID", "CAST({0} AS UUID)"),
    # Adding 2**127 makes it unsigned, and keeps the order.
    "hugeint": _Conversion(
        "UUID",
        f"CAST(CASE WHEN {{0}} < 0 THEN CAST(xor({{0}}, {_LEAST}) AS UHUGEINT)"
        f" ELSE CAST({{0}} AS UHUGEINT) + {_HALF} END AS UUID)",
        f"CASE WHEN CAST({{0}} AS UHUGEINT) < {_HALF}"
        f" THEN xor(CAST(CAST({{0}} AS UHUGEINT) AS HUGEINT), {_LEAST})"
        f" ELSE CAST(CAST({{0}} AS UHUGEINT) - {_HALF} AS HUGEINT) END",
    ),
    "interval": _Conversion(
        "STRUCT(months INTEGER, days INTEGER, microseconds BIGINT)",
        "CASE WHEN {0} IS NOT NULL THEN struct_pack("
        "months := CAST(year({0}) * 12 + month({0}) AS INTEGER), days := CAST(day({0}) AS INTEGER),"
        " microseconds := hour({0}) * 3600000000 + minute({0}) * 60000000 + microsecond({0})) END",
        "to_months({0}['months']) + to_days({0}['days']) + to_microseconds({0}['microseconds'])",
    ),
}
# Qualify every function in the templates, so that a user's macro cannot shadow it.
_CONVERSIONS = {
    name: _Conversion(
        type_, *(re.sub(r"\b[a-z_]+\(", rf"{BUILTIN}\g<0>", sql) for sql in templates)
    )
    for name, (type_, *templates) in _CONVERSIONS.items()
}


def check_storable(column: str, type_: SqlType) -> None:
    """Raise NotSupportedError if a column of this type cannot be stored without loss."""
    if type_.depth > _MAX_DEPTH:
        raise NotSupportedError(f'Column "{column}" nests more than {_MAX_DEPTH} types deep.')
    for part in type_.walk():
        problem = None
        if part.id not in _NATIVE and part.id not in _NESTED and part.id not in _CONVERSIONS:
            problem = f"Parquet has no exact form for {part.text}"
        elif part.text == "AGGREGATE_STATE":
            problem = "an aggregate's state has no type that a table could declare"
        elif part is not type_ and part.id == "variant":
            problem = "a VARIANT must be a whole column, not a part of one"
        elif part is not type_ and part.collation:
            problem = "a collation must be on a whole column, not on a part of one"
        if problem:
            raise NotSupportedError(f'Column "{column}" cannot be stored: {problem}.')


@lru_cache(maxsize=1024)
def is_native(type_: SqlType) -> bool:
    """Whether values go to Parquet and come back with no conversion."""
    if type_.id in ("list", "map", "struct"):
        return bool(type_.children) and all(is_native(child) for _, child in type_.children)
    return type_.id in _NATIVE


def encode(value: str, type_: SqlType) -> str:
    """Return SQL that converts a value to its stored form.

    `value` may be evaluated several times, so it should be a column.
    """
    if is_native(type_):
        return with_declared_names(value, type_)
    if type_.id in _CONVERSIONS:
        return _CONVERSIONS[type_.id].store.format(value)
    if type_.id == "union":  # stored as a struct: the member's number, and a field for each member
        members = (
            f"{identifier(f'_{i}')} := "
            + encode(f"{BUILTIN}union_extract({value}, {literal(name)})", member)
            for i, (name, member) in enumerate(type_.children)
        )
        tag = f"{BUILTIN}enum_code({BUILTIN}union_tag({value}))"
        fields = f"tag := CAST({tag} AS INTEGER), {', '.join(members)}"
        return f"CASE WHEN {value} IS NOT NULL THEN {BUILTIN}struct_pack({fields}) END"
    if not type_.children:
        # Parquet has no struct without fields, so an empty struct or tuple is stored as true.
        return f"CASE WHEN {value} IS NOT NULL THEN true END"
    return map_children(value, type_, encode)


def decode(stored: str, type_: SqlType) -> str:
    """Return SQL that converts a stored value back to its declared type and collation."""
    if type_.collation:
        return f"{stored} COLLATE {identifier(*type_.collation.split('.'))}"
    if is_native(type_):
        # Files of format 1 may spell a field in another case. Unlike `with_declared_names`, this
        # only relabels the type, so DuckDB still reads just the fields that a query uses.
        return f"coalesce(CAST(NULL AS {type_.text}), {stored})" if type_.has_structs else stored
    if type_.id in _CONVERSIONS:
        value = _CONVERSIONS[type_.id].read.format(stored)
    elif type_.id == "union":
        cases = (
            f"WHEN {i} THEN CAST({BUILTIN}union_value({identifier(name)} := "
            + decode(f"{BUILTIN}struct_extract_at({stored}, {i + 2})", member)
            + f") AS {type_.text})"
            for i, (name, member) in enumerate(type_.children)
        )
        value = f"CASE {stored}['tag'] {' '.join(cases)} END"
    elif not type_.children:  # an empty struct or tuple, stored as a BOOLEAN
        value = f"CASE WHEN {stored} THEN {'row()' if type_.id == 'tuple' else '{}'} END"
    else:
        value = map_children(stored, type_, decode)
    return f"CAST({value} AS {type_.text})"


@lru_cache(maxsize=1024)
def stored_type(type_: SqlType) -> str:
    """Return the SQL type of the values that `encode` gives."""
    if is_native(type_):
        return type_.text
    if type_.id in _CONVERSIONS:
        return _CONVERSIONS[type_.id].type
    types = [stored_type(child) for _, child in type_.children]
    if type_.id in ("list", "array", "map"):
        return f"MAP({', '.join(types)})" if type_.id == "map" else f"{types[0]}[]"
    is_union = type_.id == "union"
    names = (
        f"_{i}" if is_union or not name else name for i, (name, _) in enumerate(type_.children)
    )
    fields = [f"{identifier(name)} {each}" for name, each in zip(names, types, strict=True)]
    return f"STRUCT({', '.join(['tag INTEGER'] * is_union + fields)})" if fields else "BOOLEAN"


def with_declared_names(stored: str, type_: SqlType) -> str:
    """Return the stored value with its struct fields spelled as the type spells them.

    DuckDB drops a cast between types that differ only in the case of field names, so
    `CAST({'City': 'x'} AS STRUCT(city TEXT))` still has "City". A cast through tuples is kept.
    Types that are not native need none, since `encode` and `decode` build their structs anew.
    """
    if not (is_native(type_) and type_.has_structs):
        return stored
    return f"CAST(CAST({stored} AS {_unnamed(type_)}) AS {type_.text})"


def _unnamed(type_: SqlType) -> str:
    """Return a native type with a tuple in the place of each struct."""
    if not type_.children:
        return type_.text
    parts = [_unnamed(child) for _, child in type_.children]
    return f"TUPLE({', '.join(parts)})" if type_.id == "struct" else with_child_types(type_, parts)


def from_arrow(value: str, type_: SqlType) -> str:
    """Return SQL that restores the stored type of a value that has passed through Arrow.

    Arrow changes some types: for example, a UUID comes back as text.
    """
    if type_.text in _SAME_IN_ARROW:
        return value
    return with_declared_names(f"CAST({value} AS {stored_type(type_)})", type_)


def for_arrow_stats(column: Column) -> str:
    """Return SQL for a stored column in a form whose minimum and maximum Arrow can find.

    Arrow would get a UUID as text, so that is cast to a BLOB.
    """
    name = identifier(column.stored_name)
    return f"CAST({name} AS BLOB)" if stored_type(column.type) == "UUID" else name


def fill_value(column: Column) -> str:
    """Return SQL for a column's stored value in the rows that are older than the column."""
    type_ = column.type
    value = encode(f"CAST({column.fill} AS {type_.text})", type_) if column.fill else "NULL"
    return f"CAST({value} AS {stored_type(type_)})"


def map_children(value: str, type_: SqlType, convert: Callable[[str, SqlType], str]) -> str:
    """Return SQL that applies `convert` to each element or field of a list, map or struct."""
    # Nested lambdas need different parameters, and each level has fewer types inside it.
    item = f"_item_{sum(1 for _ in type_.walk())}"
    if type_.id in ("list", "array"):
        converted = convert(item, type_.children[0][1])
        return f"{BUILTIN}list_transform({value}, lambda {item}: {converted})"
    if type_.id == "map":
        entry = SqlType("struct", "", type_.children)
        converted = map_children(item, entry, convert)
        entries = f"{BUILTIN}map_entries({value}), lambda {item}: {converted}"
        return f"{BUILTIN}map_from_entries({BUILTIN}list_transform({entries}))"
    fields = (
        f"{identifier(name or f'_{i}')} := "
        + convert(f"{BUILTIN}struct_extract_at({value}, {i + 1})", child)
        for i, (name, child) in enumerate(type_.children)
    )
    return f"CASE WHEN {value} IS NOT NULL THEN {BUILTIN}struct_pack({', '.join(fields)}) END"
