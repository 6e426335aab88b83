"""Queries for files and for Arrow, changed where a value would otherwise not survive."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from skipstone.model.values.types import SqlType
from skipstone.sql.quoting import identifier, literal, subquery, with_parts

Columns = Sequence[tuple[str, SqlType]]

TEXT_TYPES = ("varchar", "enum", "blob")
# DuckDB would write the integers as DOUBLE, and the time without its offset.
_FOR_PARQUET = {
    "hugeint": "DECIMAL(38, 0)",
    "uhugeint": "DECIMAL(38, 0)",
    "time with time zone": "VARCHAR",
    "bignum": "VARCHAR",
    "bit": "VARCHAR",
}
# It would turn a large one of the first into -1, drop the offset, and give its own bytes.
FOR_ARROW = dict.fromkeys(("uhugeint", "time with time zone", "bignum", "bit"), "VARCHAR")
_FOR_OTHER_CLIENTS = FOR_ARROW | {"enum": "VARCHAR", "variant": "JSON"}


def for_csv(query: str, columns: Columns) -> str:
    """A line of bare delimiters is an empty row, so a row of NULLs gets "" for one of them."""
    typed = [at for at, (_, type_) in enumerate(columns, 1) if type_.id not in TEXT_TYPES]
    if not typed or len(columns) == 1:
        return query
    is_empty = " AND ".join(f"#{at} IS NULL" for at in range(1, len(columns) + 1))
    marked = f"CASE WHEN {is_empty} THEN '' ELSE CAST(#{typed[0]} AS VARCHAR) END"
    return with_values(query, columns, {typed[0]: marked})


def names_tsv(path: str) -> bool:
    return bool(re.search(r"(?i)\.tsv(\.gz|\.zst)?$", path))


def may_look_like_rows(columns: Columns) -> str | None:
    """Return SQL for whether a row has a value with both a tab and a line break, if one can.

    In TSV, the lines of such a value may pass for rows between stray quotes. A file with every
    field in quotes leaves no such doubt.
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
    values = {}
    for at, (name, type_) in enumerate(columns, 1):
        if type_.id == "interval":
            failure = literal(f'Parquet keeps whole milliseconds. Cast "{name}" to VARCHAR.')
            values[at] = f"if(microsecond(#{at}) % 1000 <> 0, error({failure}), #{at})"
        elif any(part.id in _FOR_PARQUET for part in type_.walk()):
            values[at] = f"CAST(#{at} AS {replaced(type_, _FOR_PARQUET)})"
    return with_values(query, columns, values) if values else query


def for_arrow(query: str, columns: Columns) -> str:
    values = {
        at: f"CAST(#{at} AS {wanted})"
        for at, (_, type_) in enumerate(columns, 1)
        if (wanted := replaced(type_, FOR_ARROW)) != type_.text
    }
    return with_values(query, columns, values) if values else query


def for_other_clients(type_: SqlType) -> str:
    """A type whose values any reader of Arrow gets right."""
    return replaced(type_, _FOR_OTHER_CLIENTS)


def for_upload(type_: SqlType) -> str:
    """A server refuses a HUGEINT of 39 digits in Arrow's decimal of 38, so that travels as text."""
    return replaced(type_, {"enum": "VARCHAR", "hugeint": "VARCHAR"})


def without_enums(type_: SqlType) -> str:
    return replaced(type_, {"enum": "VARCHAR"})


def replaced(type_: SqlType, others: Mapping[str, str]) -> str:
    """Return the type with others, given by id, in the place of its parts."""
    if not any(part.id in others for part in type_.walk()):
        return type_.text
    if type_.id == "tuple":
        return f"TUPLE({', '.join(replaced(child, others) for _, child in type_.children)})"
    if type_.children:
        return with_parts(type_, [replaced(child, others) for _, child in type_.children])
    return others[type_.id]


def with_values(
    query: str, columns: Columns, values: dict[int, str], more: Sequence[str] = ()
) -> str:
    """Return the query with other values for some columns, counted from 1, and `more` after."""
    items = (
        f"{values.get(at, f'#{at}')} AS {identifier(name)}"
        for at, (name, _) in enumerate(columns, 1)
    )
    return f"SELECT {', '.join([*items, *more])} FROM {subquery(query)}"
