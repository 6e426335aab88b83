"""The values of an index's expressions, as SQL."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

from skipstone.model.schema.definitions import Column
from skipstone.model.state.layout import Layout
from skipstone.model.values.types import SqlType
from skipstone.sql.codegen.storage_encoding import decode, encode
from skipstone.sql.lexer.tokenizer import tokenize
from skipstone.sql.quoting import identifier

_FIRST_COMPUTED_ID = 1 << 30  # above every column's, and below that of the row id
_COMPUTED_IDS = 1_000_000_000


def input_name(column_id: int) -> str:
    """By which a stored expression calls a column, whatever that is renamed to."""
    return identifier(f"skipstone column {column_id}")


def computed_column(name: str, type_: SqlType, sql: str, zone: str | None) -> Column:
    """The column in which a copy stores an expression. Equal expressions get the same id."""
    id_ = _FIRST_COMPUTED_ID + zlib.crc32(f"{sql}{zone or ''}".encode()) % _COMPUTED_IDS
    return Column(id_, name, f"_key_{id_}", type_)


def with_other_inputs(sql: str, new_ids: Mapping[int, int]) -> str:
    """A stored expression, for a table in which its columns have other ids."""
    names = {input_name(old): input_name(new) for old, new in new_ids.items()}
    for token in reversed(list(tokenize(sql))):
        sql = sql[: token.start] + names.get(token.text, token.text) + sql[token.end :]
    return sql


def with_computed(layout: Layout, rows: str) -> str:
    """A query of stored columns, with the layout's computed ones after them.

    Where an expression fails its value is NULL, so that no row can stop maintenance.
    """
    if not layout.computed:
        return rows
    inputs = {input_name(column.id): column for column in layout.columns}
    decoded = (f"{decode(identifier(c.stored_name), c.type)} AS {n}" for n, c in inputs.items())
    names = [identifier(each.column.stored_name) for each in layout.computed]
    pairs = list(zip(layout.computed, names, strict=True))
    values = ", ".join(f"TRY({each.sql}) AS {name}" for each, name in pairs)
    stored = ", ".join(f"{encode(name, each.column.type)} AS {name}" for each, name in pairs)
    rows = f"SELECT *, {values} FROM (SELECT *, {', '.join(decoded)} FROM ({rows}))"
    return f"SELECT * EXCLUDE ({', '.join(inputs)}) REPLACE ({stored}) FROM ({rows})"
