"""The constraints of a model's contract, as SQL.

They are added to the table after CREATE TABLE ... AS, in the same transaction. Creating an empty
table first would hide the old rows from a model that reads its own table.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from dbt_common.exceptions import DbtConfigError

from skipstone.sql.quoting import identifier, identifiers


def primary_key(model: Mapping[str, Any]) -> list[str]:
    """Return the columns of the contract's primary key, or none."""
    keys = [each for each in _constraints(model) if each["type"] == "primary_key"]
    return [name for key in keys for name in key["columns"]]


def constraint_changes(model: Mapping[str, Any]) -> list[str]:
    """Return the actions of ALTER TABLE that add the constraints, other than the primary key."""
    # A foreign key may refer to a unique key of its own table.
    constraints = sorted(_constraints(model), key=lambda each: each["type"] == "foreign_key")
    changes = []
    for each in constraints:
        if each["type"] == "not_null":
            changes += [f"ALTER {identifier(name)} SET NOT NULL" for name in each["columns"]]
        elif each["type"] != "primary_key":
            name = f"CONSTRAINT {identifier(each['name'])} " if each.get("name") else ""
            changes.append(f"ADD {name}{_definition(each)}")
    return changes


def _constraints(model: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the constraints of the columns and of the model, each with its `columns`."""
    for column in model["columns"].values():
        for each in column.get("constraints") or []:
            if each["type"] == "custom":
                raise DbtConfigError(
                    f'Column "{column["name"]}" has a custom constraint. Put it on the model.'
                )
            yield {**each, "columns": [column["name"]]}
    for each in model.get("constraints") or []:
        yield {**each, "columns": _names(each.get("columns"))}


def _names(names: list[str] | None) -> list[str]:
    """Return the names without the quotes that other adapters need around some."""
    return [
        name[1:-1].replace('""', '"') if name.startswith('"') and name.endswith('"') else name
        for name in names or []
    ]


def _definition(constraint: Mapping[str, Any]) -> str:
    kind, columns = constraint["type"], identifiers(constraint["columns"])
    expression: str | None = constraint.get("expression")
    if kind == "unique":
        return f"UNIQUE ({columns})"
    if kind == "foreign_key" and constraint.get("to"):
        referred = identifiers(_names(constraint.get("to_columns")))
        expression = constraint["to"] + (f" ({referred})" if referred else "")
    if not expression:
        raise DbtConfigError(f"A {kind} constraint needs an expression.")
    if kind == "foreign_key":
        # dbt rebuilds a parent before its children, which an enforced key would refuse.
        return f"FOREIGN KEY ({columns}) REFERENCES {expression} NOT ENFORCED"
    return f"CHECK ({expression})" if kind == "check" else expression
