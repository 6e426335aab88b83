"""Prints definitions as DDL in DuckDB's syntax, mostly for its shadow catalog.

That catalog has the lake's views and an empty stand-in for each table, so DuckDB can bind queries.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from skipstone.common.identifiers import CATALOG
from skipstone.model.schema.constraints import Constraint, ConstraintKind
from skipstone.model.schema.definitions import Column, Index, Relation, SortColumn, Table, View
from skipstone.model.schema.schema_objects import ObjectKind, SchemaObject
from skipstone.sql.codegen.row_expressions import readable
from skipstone.sql.codegen.sequence_calls import with_names
from skipstone.sql.quoting import identifier, identifiers, literal


def full_name(named: Relation | SchemaObject) -> str:
    """Return the quoted name, with its catalog and schema."""
    return identifier(CATALOG, named.schema, named.name)


def column_definitions(columns: Sequence[Column]) -> str:
    return ", ".join(column_definition(each, columns) for each in columns)


def column_definition(column: Column, columns: Sequence[Column]) -> str:
    """Return the definition of one of a table's `columns`."""
    collation, generated = column.type.collation, column.generated
    clauses = (
        collation and f"COLLATE {identifier(*collation.split('.'))}",
        generated and f"GENERATED ALWAYS AS ({readable(generated, columns)})",
        column.not_null and "NOT NULL",
        column.default is not None and f"DEFAULT ({column.default})",
    )
    return " ".join([identifier(column.name), column.type.text, *(e for e in clauses if e)])


def can_declare_primary_key(table: Table) -> bool:
    """Whether the table has a primary key that DuckDB can declare: one with no INTERVAL."""
    return bool(table.primary_key) and all(
        column.type.id != "interval" for column in table.primary_key_columns
    )


def column_list(table: Table, ids: Sequence[int]) -> str:
    return f"({identifiers(table.columns_by_id[each].name for each in ids)})"


def constraint_definition(table: Table, constraint: Constraint, parent: Table | None = None) -> str:
    """Return a constraint as an item of CREATE TABLE. A foreign key needs its `parent`."""
    start = f"CONSTRAINT {identifier(constraint.name)} {constraint.kind}"
    if constraint.kind is ConstraintKind.CHECK:
        return f"{start} ({readable(constraint.sql, table.columns)})"
    own = f"{start} {column_list(table, constraint.column_ids)}"
    if parent is None:
        return own
    key = column_list(parent, constraint.parent_column_ids)
    return f"{own} REFERENCES {identifier(parent.schema, parent.name)} {key}"


def table_elements(table: Table) -> str:
    """Return the table's columns and constraints, but for its foreign keys."""
    elements = [column_definitions(table.columns)]
    if table.primary_key and can_declare_primary_key(table):
        elements.append(f"PRIMARY KEY {column_list(table, table.primary_key.column_ids)}")
    others = (each for each in table.constraints if each.kind is not ConstraintKind.FOREIGN_KEY)
    return ", ".join([*elements, *(constraint_definition(table, each) for each in others)])


def create_table(table: Table, foreign_keys: Sequence[str] = ()) -> str:
    elements = ", ".join([with_names(table_elements(table)), *foreign_keys])
    return f"CREATE TABLE {full_name(table)} ({elements})"


def key_list(keys: Iterable[SortColumn], names: Mapping[int, str]) -> str:
    """Return sort keys in brackets. `names` has the SQL for each column, by its id."""
    return f"({', '.join(names[each.column_id] + ' DESC' * each.descending for each in keys)})"


def index_keys(table: Table, index: Index) -> str:
    names = {each.id: identifier(each.name) for each in table.columns}
    computed = {e.column.id: f"({readable(e.sql, table.columns)})" for e in index.expression_keys}
    return key_list(index.keys, names | computed)


def create_index(table: Table, index: Index) -> str:
    """Return the statement for an index of DuckDB's own on the same keys."""
    head = f"CREATE {'UNIQUE ' * index.is_unique}INDEX {identifier(index.name)}"
    return f"{head} ON {full_name(table)} {index_keys(table, index)}"


def create_view(view: View, checked: bool = False) -> str:
    """Return the view's CREATE statement. `checked` is as for `view_query`."""
    return f"CREATE VIEW {full_name(view)} {view_query(view, checked)}"


def create_object(created: SchemaObject, if_not_exists: bool = False) -> str:
    kind = ObjectKind.MACRO if created.kind is ObjectKind.TABLE_MACRO else created.kind
    return f"CREATE {kind} {'IF NOT EXISTS ' * if_not_exists}{full_name(created)} {created.sql}"


def kind_in_sql(named: Relation | SchemaObject) -> str:
    """Return the word by which DuckDB's DROP and COMMENT ON name the kind of a definition."""
    if isinstance(named, SchemaObject):
        return named.kind
    return "TABLE" if isinstance(named, Table) else "VIEW"


def comments_on(named: Relation | SchemaObject, name: str) -> Iterator[str]:
    """Yield a COMMENT ON statement for each comment on a definition, or on its columns."""
    if named.comment is not None:
        yield f"COMMENT ON {kind_in_sql(named)} {name} IS {literal(named.comment)}"
    on_columns = named.column_comments if isinstance(named, View) else {}
    if isinstance(named, Table):
        on_columns = {c.name: c.comment for c in named.columns if c.comment is not None}
    for column, comment in on_columns.items():
        yield f"COMMENT ON COLUMN {name}.{identifier(column)} IS {literal(comment)}"


def view_query(view: View, checked: bool = False) -> str:
    """Return all that follows the name in CREATE VIEW.

    With `checked`, DuckDB binds the query at once, and so fails if what it reads does not exist.
    """
    aliases = f"({identifiers(view.aliases)})" if view.aliases else ""
    # A view outlives the tables and files that it reads, so it must not need them to exist.
    return f"{aliases} {'' if checked else 'WITH (defer_binding)'} AS {view.sql}"
