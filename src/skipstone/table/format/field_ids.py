"""Assigns Parquet field ids, which Iceberg's readers need at every depth of a nested column.

Skipstone itself reads by name. A column's field id is its own id, and its nested fields get a fixed
range of ids that follows from that.
"""

from __future__ import annotations

from collections.abc import Iterator

from skipstone.model.schema.definitions import SEQUENCES_ID
from skipstone.model.values.types import SqlType
from skipstone.sql.quoting import identifier

_FIRST_NESTED_ID = 1_100_000_000
_MAX_PARTS = 1024  # the size of each column's range of ids
_MAX_COLUMN_IDS = 1_000_000
_OWN_ID = "__duckdb_field_id"


def nested_ids(column_id: int, type_: SqlType) -> Iterator[int] | None:
    """Return the ids for a column's nested fields, in pre-order, or None if it cannot have any.

    The column cannot if the ids would run out, or if one of its fields has the name that DuckDB
    reserves for an id.
    """
    number, parts = 0 if column_id == SEQUENCES_ID else column_id, list(type_.walk())
    is_taken = any(name.lower() == _OWN_ID for part in parts for name, _ in part.children)
    if number >= _MAX_COLUMN_IDS or len(parts) > _MAX_PARTS or is_taken:
        return None
    first = _FIRST_NESTED_ID + number * _MAX_PARTS
    return iter(range(first, first + _MAX_PARTS))


def field_ids_of(column_id: int, type_: SqlType) -> str:
    """Return the column's SQL in COPY's `field_ids` option. The type must be stored unconverted."""
    ids = nested_ids(column_id, type_) if type_.children else None
    return _tree(column_id, type_, ids) if ids else str(column_id)


def _tree(id_: int, type_: SqlType, ids: Iterator[int]) -> str:
    parts = (
        f"{identifier('element' if type_.id == 'list' else name)}: {_tree(next(ids), child, ids)}"
        for name, child in type_.children
    )
    return f"{{{_OWN_ID}: {id_}, {', '.join(parts)}}}" if type_.children else str(id_)
