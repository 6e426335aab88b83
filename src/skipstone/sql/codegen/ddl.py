"""Prints the definitions of tables and views as DDL, for DuckDB's shadow catalog.

That catalog has the lake's views and an empty stand-in for each table, so DuckDB can bind queries.
"""

from collections.abc import Iterable, Iterator

from skipstone.common.identifiers import CATALOG
from skipstone.model.schema.definitions import Column, Relation, Table, View
from skipstone.sql.quoting import identifier, identifiers, literal


def full_name(relation: Relation) -> str:
    """Return the relation's quoted name, with its catalog and schema."""
    return identifier(CATALOG, relation.schema, relation.name)


def column_definitions(columns: Iterable[Column]) -> str:
    return ", ".join(map(_column_definition, columns))


def _column_definition(column: Column) -> str:
    return (
        f"{identifier(column.name)} {column.type.text}"
        + (
            f" COLLATE {identifier(*column.type.collation.split('.'))}"
            if column.type.collation
            else ""
        )
        + (" NOT NULL" if column.not_null else "")
        + (f" DEFAULT ({column.default})" if column.default is not None else "")
    )


def can_declare_primary_key(table: Table) -> bool:
    """Whether the table has a primary key that DuckDB can declare: one with no INTERVAL."""
    return bool(table.primary_key) and all(
        column.type.id != "interval" for column in table.primary_key_columns
    )


def create_relation(relation: Relation, checked: bool = False) -> str:
    """Return the CREATE TABLE or CREATE VIEW for a relation. `checked` is as for `view_query`."""
    if not isinstance(relation, View):
        definitions, key = column_definitions(relation.columns), relation.primary_key_columns
        if can_declare_primary_key(relation):
            definitions += f", PRIMARY KEY ({identifiers(column.name for column in key)})"
        return f"CREATE TABLE {full_name(relation)} ({definitions})"
    return f"CREATE VIEW {full_name(relation)} {view_query(relation, checked)}"


def comments_on(table: Table) -> Iterator[str]:
    """Yield a COMMENT ON statement for each comment on the table or its columns."""
    if table.comment is not None:
        yield f"COMMENT ON TABLE {full_name(table)} IS {literal(table.comment)}"
    for column in table.columns:
        if column.comment is not None:
            name = f"{full_name(table)}.{identifier(column.name)}"
            yield f"COMMENT ON COLUMN {name} IS {literal(column.comment)}"


def view_query(view: View, checked: bool = False) -> str:
    """Return all that follows the name in CREATE VIEW.

    With `checked`, DuckDB binds the query at once, and so fails if what it reads does not exist.
    """
    aliases = f"({identifiers(view.aliases)})" if view.aliases else ""
    # A view outlives the tables and files that it reads, so it must not need them to exist.
    return f"{aliases} {'' if checked else 'WITH (defer_binding)'} AS {view.sql}"
