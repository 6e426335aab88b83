"""The values of an index's expressions, as SQL."""

from __future__ import annotations

from skipstone.model.layout import Layout
from skipstone.sql.encoding import decode, encode
from skipstone.sql.quoting import identifier


def input_name(column_id: int) -> str:
    """By which a stored expression calls a column, whatever that is renamed to."""
    return identifier(f"skipstone column {column_id}")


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
