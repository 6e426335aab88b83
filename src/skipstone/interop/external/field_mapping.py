"""Finds the table's columns among the fields of one external file, and converts their values.

Files of one table may differ in the order, names and types of their fields. A column, or a field of
a struct, is matched by its field id if it has one and so does the file. Otherwise it is matched by
name, ignoring case. A struct's field with no match is NULL.

Here `wanted` is a field as the table has it, `stored` is one as the file has it, and `value` is
SQL.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import pyarrow as pa

from skipstone.common.identifiers import fold_case
from skipstone.interop.external.listing import FieldLocator
from skipstone.model.schema.definitions import Column
from skipstone.model.values.types import SqlType
from skipstone.sql.quoting import identifier
from skipstone.write.lossless_cast import cast_unchanged

# In each group, a type can be cast to any later one without a check.
_WIDER = (("tinyint", "smallint", "integer", "bigint"), ("float", "double"), ("blob", "uuid"))
_ZONED = "timestamp with time zone"


class SourceField(NamedTuple):
    """A column or nested field, either of the source's schema or of one of its files."""

    name: str
    type: SqlType
    locator: FieldLocator
    children: Sequence[SourceField]


def field_id(field: pa.Field) -> int | None:
    id_ = (field.metadata or {}).get(b"PARQUET:field_id")
    return int(id_) if id_ else None


def own_locator(field: pa.Field) -> FieldLocator:
    return FieldLocator(field_id(field), [field.name])


def field_of(
    name: str,
    type_: SqlType,
    arrow: pa.Field | None,
    locator_of: Callable[[pa.Field], FieldLocator],
) -> SourceField:
    """Return a field from its type, which DuckDB knows, and its ids, which Arrow knows."""
    parts: Sequence[pa.Field | None] = _parts(arrow.type) if arrow else []
    if len(parts) != len(type_.children):
        parts = [None] * len(type_.children)
    children = [
        field_of(*child, part, locator_of)
        for child, part in zip(type_.children, parts, strict=True)
    ]
    return SourceField(
        name, type_, locator_of(arrow) if arrow else FieldLocator(None, [name]), children
    )


def find(wanted: SourceField, stored: Sequence[SourceField]) -> int | None:
    """Return the position of the wanted field among those of a file, or None."""
    ids = [each.locator.id for each in stored]
    if wanted.locator.id is not None and any(id_ is not None for id_ in ids):
        return ids.index(wanted.locator.id) if wanted.locator.id in ids else None
    names = set(map(fold_case, wanted.locator.names))
    return next((at for at, each in enumerate(stored) if fold_case(each.name) in names), None)


def converted(value: str, wanted: SourceField, stored: SourceField) -> str:
    """Return SQL for a file's value in the table's type.

    The result depends on no setting, since copies and materialized views store it.
    """
    value = _rebuilt(value, wanted, stored) or _checked(value, wanted, stored)
    return value if wanted.type == stored.type else f"CAST({value} AS {wanted.type.text})"


def _checked(value: str, wanted: SourceField, stored: SourceField) -> str:
    """Return SQL for the value, or for an error if the cast to the wanted type would round it."""
    if _is_within(stored.type, wanted.type):
        return value
    return cast_unchanged(value, stored.type, Column(0, wanted.name, "", wanted.type))


def _is_within(stored: SqlType, wanted: SqlType) -> bool:
    return any(wanted.id in each[each.index(stored.id) :] for each in _WIDER if stored.id in each)


def _rebuilt(value: str, wanted: SourceField, stored: SourceField) -> str | None:
    """Return SQL that converts a value where a cast would be wrong, and otherwise None."""
    ours, theirs = wanted.type.id, stored.type.id
    if ours == _ZONED and theirs in ("timestamp", "timestamp_ns", "date"):  # Spark's INT96 is UTC
        return f"timezone('UTC', CAST({value} AS TIMESTAMP))"
    if theirs == _ZONED and ours != _ZONED:
        return f"timezone('UTC', {value})"
    if (ours, theirs) == ("varchar", "blob"):
        return f"decode({value})"
    item = f"item_{wanted.type.depth}"
    if ours == theirs == "struct":
        return _struct(value, wanted.children, stored.children)
    if ours == theirs == "list":
        inner = _rebuilt(item, wanted.children[0], stored.children[0])
        return inner and f"list_transform({value}, lambda {item}: {inner})"
    if ours == theirs == "map":
        halves = [f"{item}['key']", f"{item}['value']"]
        inners = list(map(_rebuilt, halves, wanted.children, stored.children))
        checked = map(_checked, halves, wanted.children, stored.children)
        entry = f"row({', '.join(new or old for new, old in zip(inners, checked, strict=True))})"
        entries = f"list_transform(map_entries({value}), lambda {item}: {entry})"
        return f"map_from_entries({entries})" if any(inners) else None
    return None


def _struct(value: str, wanted: Sequence[SourceField], stored: Sequence[SourceField]) -> str | None:
    """Return SQL for a struct with the wanted fields, or None if a cast would do."""
    items, is_same = [], [each.name for each in wanted] == [each.name for each in stored]
    for position, each in enumerate(wanted):
        at, part = find(each, stored), "NULL"
        is_same &= at == position
        if at is not None:
            part = f"struct_extract_at({value}, {at + 1})"
            rebuilt = _rebuilt(part, each, stored[at])
            part, is_same = rebuilt or _checked(part, each, stored[at]), is_same and not rebuilt
        items.append(f"{identifier(each.name)} := {part}")
    packed = f"CASE WHEN {value} IS NOT NULL THEN struct_pack({', '.join(items)}) END"
    return None if is_same else packed


def _parts(type_: pa.DataType) -> list[pa.Field]:
    if pa.types.is_map(type_):
        return [type_.key_field, type_.item_field]
    return [type_.field(at) for at in range(type_.num_fields)]
