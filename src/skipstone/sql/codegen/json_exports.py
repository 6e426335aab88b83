"""SQL that exports JSON files in which the numbers inside JSON columns keep their digits.

DuckDB's JSON writer parses such a value, and prints its fractions as DOUBLEs. So the rows are made
into text here, and DuckDB's CSV writer only puts that text in the file. On the way, numbers are
*marked*: disguised as strings, by json_numbers.py.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain

from skipstone.common.identifiers import distinct, fold_case
from skipstone.model.values.types import SqlType
from skipstone.sql.codegen.copy_options import (
    export_options,
    in_brackets,
    listed_columns,
    written_options,
)
from skipstone.sql.codegen.json_numbers import marked, unmarked
from skipstone.sql.codegen.storage_encoding import map_children
from skipstone.sql.quoting import identifier, identifiers, literal, subquery

Columns = Sequence[tuple[str, SqlType]]

_DATE_FORMATS = {
    "date": ("dateformat", "date_format"),
    "timestamp": ("timestampformat", "timestamp_format"),
}
_OPTIONS_APPLIED_HERE = {
    "format",
    "array",
    "write_partition_columns",
    *chain(*_DATE_FORMATS.values()),
}
_LINES = {"format": "csv", "header": "false", "quote": "''", "escape": "''", "delimiter": "E'\\n'"}
_ARRAY = {"prefix": r"E'[\n\t'", "suffix": r"E'\n]\n'", "new_line": r"E',\n\t'"}


def has_json(columns: Columns) -> bool:
    """Whether a column has JSON at any depth, or a VARIANT, which DuckDB writes as JSON."""
    return any(_is_json(part) for _, type_ in columns for part in type_.walk())


def json_copy(
    query: str, columns: Columns, options: str = "", is_array: bool = False, has_keys: bool = False
) -> tuple[str, str]:
    """Return a query of the rows as JSON objects, and the options with which COPY writes them.

    Args:
        options: The options that were meant for DuckDB's JSON writer.
        is_array: Whether to write one JSON array, and not an object on each line.
        has_keys: Whether the objects also include the columns of PARTITION_BY.
    """
    given, values = written_options(options), export_options(options)
    patterns = {id_: values[n] for id_, names in _DATE_FORMATS.items() for n in names if n in given}
    names = distinct(name for name, _ in columns)
    keys = listed_columns(given.get("partition_by", ""))
    keys = names if keys == ["*"] else keys
    left_out = set() if has_keys else set(map(fold_case, keys))
    fields = ", ".join(
        f"{identifier(name)} := {_marked(identifier(name), type_, patterns)}"
        for name, (_, type_) in zip(names, columns, strict=True)
        if fold_case(name) not in left_out
    )
    json, kept = identifier(distinct([*names, "json"])[-1]), identifiers(keys)
    kept += ", " * bool(keys)
    rows = f"{subquery(query)} AS exported({identifiers(names)})"
    objects = f"SELECT {kept}to_json(struct_pack({fields})) AS {json} FROM {rows}"
    written = {"file_extension": "'json'"} | {
        n: v for n, v in given.items() if n not in _OPTIONS_APPLIED_HERE
    }
    written |= _LINES | (_ARRAY if is_array else {})
    written |= {"partition_by": f"({identifiers(keys)})"} if keys else {}
    return f"SELECT {kept}{unmarked(json)} AS {json} FROM ({objects})", in_brackets(written)


def _is_json(type_: SqlType) -> bool:
    return type_.text == "JSON" or type_.id == "variant"


def _marked(value: str, type_: SqlType, patterns: Mapping[str, str]) -> str:
    """Return SQL for the value with its JSON numbers marked, and its dates in these formats."""

    def pattern_of(part: SqlType) -> str | None:
        return patterns.get("timestamp" if part.id.startswith("timestamp") else part.id)

    if _is_json(type_):
        return f"CAST({marked(f'CAST({value} AS JSON)')} AS JSON)"
    if pattern := pattern_of(type_):
        return f"strftime({value}, {pattern})"
    if not any(_is_json(part) or pattern_of(part) for part in type_.walk()):
        return value
    if type_.id == "tuple":
        parts = (
            _marked(f"struct_extract_at({value}, {at})", child, patterns)
            for at, (_, child) in enumerate(type_.children, 1)
        )
        return f"if({value} IS NULL, NULL, row({', '.join(parts)}))"
    if type_.id == "union":
        members = (
            f"WHEN {literal(name)} THEN to_json({{{literal(name)}: "
            f"{_marked(f'union_extract({value}, {literal(name)})', child, patterns)}}})"
            for name, child in type_.children
        )
        return f"CASE CAST(union_tag({value}) AS VARCHAR) {' '.join(members)} END"
    return map_children(value, type_, lambda part, part_type: _marked(part, part_type, patterns))
