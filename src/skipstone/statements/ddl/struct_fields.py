"""Writes the expression that adds, drops or renames a field of a struct, at any depth."""

from __future__ import annotations

from skipstone.common.identifiers import Name, fold_case
from skipstone.errors import ProgrammingError
from skipstone.model.schema.definitions import Column
from skipstone.model.values.types import SqlType
from skipstone.sql.parser.alter import ChangeField
from skipstone.sql.quoting import identifier, literal


class _NothingToDo(Exception):
    """The field is as IF EXISTS or IF NOT EXISTS allows."""


def with_changed_field(
    value: str, column: Column, change: ChangeField, added: Column | None
) -> str | None:
    """Return SQL for what a `value` of the column becomes, or None if it is to stay as it is.

    Args:
        added: The new field, declared as if it were a column.
    """

    def rewrite(value: str, type_: SqlType, path: Name) -> str:
        step, item = fold_case(path[0]), f'"item {len(path)}"'
        children = dict(type_.children)
        if type_.id == "list" and step == "element" and path[1:]:
            new = rewrite(item, type_.children[0][1], path[1:])
            return f"list_transform({value}, lambda {item}: {new})"
        if type_.id == "map" and step in children and path[1:]:
            entry = {each: f"{item}.{each}" for each in children}
            entry[step] = rewrite(entry[step], children[step], path[1:])
            new = f"struct_pack(key := {entry['key']}, value := {entry['value']})"
            return f"map_from_entries(list_transform(map_entries({value}), lambda {item}: {new}))"
        if type_.id != "struct":
            raise ProgrammingError(f'In "{column.name}", {type_.text} has no field "{path[0]}".')
        fields = {name: f"struct_extract({value}, {literal(name)})" for name in children}
        name = next((each for each in children if fold_case(each) == step), None)
        if (name is None) != (added is not None and not path[1:]):
            if change.may_skip and not path[1:]:
                raise _NothingToDo
            has = "no" if name is None else "already a"
            raise ProgrammingError(f'In "{column.name}", the struct has {has} field "{path[0]}".')
        if name is None:
            assert added is not None
            fields[added.name] = f"CAST({added.default or 'NULL'} AS {added.type.text})"
        elif path[1:]:
            fields[name] = rewrite(fields[name], children[name], path[1:])
        else:
            fields = _without_or_renamed(fields, name, change.new_name)
        packed = ", ".join(f"{identifier(each)} := {sql}" for each, sql in fields.items())
        return f"CASE WHEN {value} IS NOT NULL THEN struct_pack({packed}) END"

    try:
        return rewrite(value, column.type, change.path[1:])
    except _NothingToDo:
        return None


def _without_or_renamed(fields: dict[str, str], name: str, new_name: str | None) -> dict[str, str]:
    others = {each: sql for each, sql in fields.items() if each != name}
    if new_name is None and not others:
        raise ProgrammingError(f'"{name}" is the only field of its struct.')
    if new_name is None:
        return others
    if fold_case(new_name) in map(fold_case, others):
        raise ProgrammingError(f'The struct already has a field "{new_name}".')
    return {new_name if each == name else each: sql for each, sql in fields.items()}
