"""Writes JSON files in which the numbers inside JSON columns keep their digits.

DuckDB's writer parses such a value and prints its fractions as DOUBLEs. So the rows are made into
text here, and its CSV writer only puts that text in the file.
"""

from __future__ import annotations

from collections.abc import Sequence

from skipstone.model.names import distinct
from skipstone.model.types import SqlType
from skipstone.sql.json_numbers import marked, unmarked
from skipstone.sql.quoting import identifier, literal, subquery

Columns = Sequence[tuple[str, SqlType]]


def has_json(columns: Columns) -> bool:
    return any(part.text == "JSON" for _, type_ in columns for part in type_.walk())


def json_copy(query: str, columns: Columns, is_array: bool) -> tuple[str, str]:
    """Return a query of the rows as JSON objects, and the options with which COPY writes them."""
    names = distinct(name for name, _ in columns)
    items = ", ".join(
        f"{_marked(f'#{at + 1}', type_)} AS {identifier(names[at])}"
        for at, (_, type_) in enumerate(columns)
    )
    row = identifier(distinct([*names, "row"])[-1])
    objects = f"SELECT to_json({row}) AS json FROM (SELECT {items} FROM {subquery(query)}) AS {row}"
    options = "FORMAT csv, HEADER false, QUOTE '', ESCAPE '', DELIMITER E'\\n'"
    if is_array:
        options += ", PREFIX E'[\\n\\t', SUFFIX E'\\n]\\n', NEW_LINE E',\\n\\t'"
    return f"SELECT {unmarked('json')} FROM ({objects})", options


def _marked(value: str, type_: SqlType) -> str:
    if type_.text == "JSON":
        return f"CAST({marked(value)} AS JSON)"
    if type_.id not in ("list", "array", "map", "struct") or not has_json(type_.children):
        return value
    if type_.id == "struct":
        fields = (
            f"{literal(name)}: {_marked(f'struct_extract_at({value}, {at})', child)}"
            for at, (name, child) in enumerate(type_.children, 1)
        )
        return f"if({value} IS NULL, NULL, {{{', '.join(fields)}}})"
    item, items = f"item_{type_.depth}", f"map_values({value})" if type_.id == "map" else value
    items = f"list_transform({items}, lambda {item}: {_marked(item, type_.children[-1][1])})"
    return f"map(map_keys({value}), {items})" if type_.id == "map" else items
