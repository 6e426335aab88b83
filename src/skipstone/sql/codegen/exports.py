"""Rewrites queries whose results go to a file or to Arrow, so that every value survives.

The `for_*` functions that take a query also take its `columns`, as names and types. They return the
query itself if nothing needs to change.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

from skipstone.model.values.types import SqlType
from skipstone.sql.quoting import identifier, literal, subquery, with_child_types

Columns = Sequence[tuple[str, SqlType]]
_ChangeTest = Callable[[str, SqlType], str | None]
"""Returns SQL for whether a conversion changes a scalar value, or None if it never does."""

TEXT_TYPES = ("varchar", "enum", "blob")
# DuckDB would write the integers as DOUBLE, and the time without its offset.
_FOR_PARQUET = {
    "hugeint": "DECIMAL(38, 0)",
    "uhugeint": "DECIMAL(38, 0)",
    "time with time zone": "VARCHAR",
    "bignum": "VARCHAR",
    "bit": "VARCHAR",
}
# DuckDB would turn a large UHUGEINT into -1, drop the time's offset, and give the other two in its
# internal bytes.
FOR_ARROW = dict.fromkeys(("uhugeint", "time with time zone", "bignum", "bit"), "VARCHAR")
_FOR_OTHER_CLIENTS = FOR_ARROW | {"enum": "VARCHAR", "variant": "JSON"}


def for_csv(query: str, columns: Columns) -> str:
    """Return the query for a CSV file, in which a row of only NULLs has "" for one of them.

    Otherwise its line would be bare delimiters, which a load leaves out. The "" goes in a column
    that is not text, where it cannot be mistaken for a value. A query with no such column, or with
    only one column, is unchanged.
    """
    typed = [at for at, (_, type_) in enumerate(columns, 1) if type_.id not in TEXT_TYPES]
    if not typed or len(columns) == 1:
        return query
    is_empty = " AND ".join(f"#{at} IS NULL" for at in range(1, len(columns) + 1))
    marked = f"CASE WHEN {is_empty} THEN '' ELSE CAST(#{typed[0]} AS VARCHAR) END"
    return with_values(query, columns, {typed[0]: marked})


def names_tsv(path: str) -> bool:
    """Whether the path ends in .tsv, perhaps with the ending of a compression after it."""
    return bool(re.search(r"(?i)\.tsv(\.gz|\.zst)?$", path))


def may_look_like_rows(columns: Columns) -> str | None:
    """Return SQL for whether a row has a value with both a tab and a line break.

    In TSV, the lines of such a value may pass for rows between stray quotes. A file with every
    field in quotes leaves no such doubt. Return None if there is no text, or only one column.
    """
    texts = [
        f"CAST(#{at} AS VARCHAR)"
        for at, (_, type_) in enumerate(columns, 1)
        if any(part.id in ("varchar", "enum", "variant") for part in type_.walk())
    ]
    texts += [literal(name) for name, _ in columns if "\t" in name]
    tests = (f"(contains({text}, '\t') AND regexp_matches({text}, '[\r\n]'))" for text in texts)
    return " OR ".join(tests) if texts and len(columns) > 1 else None


def for_parquet(query: str, columns: Columns) -> str:
    """Return the query with casts for the types that DuckDB's Parquet writer would change.

    The new query fails at an INTERVAL, at any depth, that is finer than milliseconds.
    """
    values, checks = {}, []
    for at, (name, type_) in enumerate(columns, 1):
        if any(part.id in _FOR_PARQUET for part in type_.walk()):
            values[at] = f"CAST(#{at} AS {with_types_replaced(type_, _FOR_PARQUET)})"
        if is_too_fine := any_scalar(f"#{at}", type_, _finer_than_milliseconds):
            failure = literal(f'Parquet keeps whole milliseconds. Cast "{name}" to VARCHAR.')
            checks.append(f"if({is_too_fine}, error({failure}), true)")
    if checks:
        query = f"FROM {subquery(query)} WHERE {' AND '.join(checks)}"
    return with_values(query, columns, values) if values or checks else query


def _finer_than_milliseconds(value: str, type_: SqlType) -> str | None:
    return f"microsecond({value}) % 1000 <> 0" if type_.id == "interval" else None


def for_arrow(query: str, columns: Columns) -> str:
    """Return the query with text in the place of the types that Arrow would get wrong."""
    values = {
        at: f"CAST(#{at} AS {wanted})"
        for at, (_, type_) in enumerate(columns, 1)
        if (wanted := with_types_replaced(type_, FOR_ARROW)) != type_.text
    }
    return with_values(query, columns, values) if values else query


def for_other_clients(type_: SqlType) -> str:
    """Return the type to cast to, so that any reader of Arrow gets the values right."""
    return with_types_replaced(type_, _FOR_OTHER_CLIENTS)


def for_upload(type_: SqlType) -> str:
    """Return the type in which a client sends such values to a server.

    A server refuses a HUGEINT of 39 digits in Arrow's decimal of 38, so HUGEINT travels as text.
    """
    return with_types_replaced(type_, {"enum": "VARCHAR", "hugeint": "VARCHAR"})


def without_enums(type_: SqlType) -> str:
    return with_types_replaced(type_, {"enum": "VARCHAR"})


def with_types_replaced(type_: SqlType, others: Mapping[str, str]) -> str:
    """Return the SQL of a type in which, at any depth, the types in `others` are replaced.

    `others` maps a type's id to SQL. With {"bit": "VARCHAR"}, BIT[] becomes VARCHAR[].
    """
    if not any(part.id in others for part in type_.walk()):
        return type_.text
    if type_.id == "tuple":
        return (
            f"TUPLE({', '.join(with_types_replaced(child, others) for _, child in type_.children)})"
        )
    if type_.children:
        return with_child_types(
            type_, [with_types_replaced(child, others) for _, child in type_.children]
        )
    return others[type_.id]


def with_values(
    query: str, columns: Columns, values: dict[int, str], more: Sequence[str] = ()
) -> str:
    """Return the query with other expressions for some columns, and the columns `more` added.

    `values` is keyed by position, from 1. Its expressions refer to the query's columns as #1, #2...
    """
    items = (
        f"{values.get(at, f'#{at}')} AS {identifier(name)}"
        for at, (name, _) in enumerate(columns, 1)
    )
    return f"SELECT {', '.join([*items, *more])} FROM {subquery(query)}"


def any_scalar(value: str, type_: SqlType, test: _ChangeTest) -> str | None:
    """Return SQL for whether `test` holds for any scalar within the value; None if it cannot."""
    if not type_.children:
        return test(value, type_)
    tests, item = [], f"item_{type_.depth}"
    for at, (name, child) in enumerate(type_.children):
        if type_.id == "union":
            tests.append(any_scalar(f"union_extract({value}, {literal(name)})", child, test))
        elif type_.id in ("struct", "tuple"):
            tests.append(any_scalar(f"struct_extract_at({value}, {at + 1})", child, test))
        elif each := any_scalar(item, child, test):
            items = f"{('map_keys', 'map_values')[at]}({value})" if type_.id == "map" else value
            tests.append(f"list_bool_or(list_transform({items}, lambda {item}: {each}))")
    return " OR ".join(f"({each})" for each in tests if each) or None
