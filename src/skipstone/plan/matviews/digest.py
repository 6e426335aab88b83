"""The digest of what a materialized view's query meant when its rows were stored.

Stored rows are used only while the digest is the same. So the text that is hashed is part of the
stored format: it is spelled out here, and must not change with the classes that it describes.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence

from skipstone.model.schema.definitions import Column, SortColumn, Table, View
from skipstone.model.values.types import SqlType


def view_digest(
    views: Sequence[View],
    tables: Sequence[tuple[Table, Sequence[Column]]],
    stored_columns: Sequence[Column],
    order: Sequence[SortColumn],
) -> str:
    """Hash the views' texts, the columns that they read, and the stored columns and their order."""
    texts = repr([(view.sql, view.aliases) for view in views])
    read = _list(
        f"({table.id!r}, {_list(f'({c.id}, {c.name!r}, {_type(c.type)})' for c in columns)})"
        for table, columns in tables
    )
    keys = _list(f"SortKey(column_id={k.column_id}, descending={k.descending})" for k in order)
    text = _list([texts, read, _list(map(_column, stored_columns)), keys])
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _column(column: Column) -> str:
    return (
        f"Column(id={column.id}, name={column.name!r}, stored_name={column.stored_name!r}, "
        f"type={_type(column.type)}, not_null={column.not_null}, default={column.default!r}, "
        f"fill={column.fill!r}, comment={column.comment!r}, form={column.dtype_metadata!r})"
    )


def _type(type_: SqlType) -> str:
    children = [f"({name!r}, {_type(child)})" for name, child in type_.children]
    listed = ", ".join(children) + "," * (len(children) == 1)
    return (
        f"SqlType(id={type_.id!r}, text={type_.text!r}, children=({listed}), "
        f"collation={type_.collation!r})"
    )


def _list(items: Iterable[str]) -> str:
    return f"[{', '.join(items)}]"
