"""Runs the DDL that takes the shadow catalog from one set of definitions to another."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from skipstone.common.identifiers import CATALOG
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.sandbox import INVALIDATION_POLICY
from skipstone.errors import DatabaseError
from skipstone.model.schema.constraints import Constraint, ConstraintKind
from skipstone.model.schema.definitions import Definition, Schema, Table, View
from skipstone.model.schema.schema_objects import ObjectKind, SchemaObject
from skipstone.model.state.snapshot import Definitions
from skipstone.sql.codegen import ddl
from skipstone.sql.codegen.sequence_calls import FUNCTIONS
from skipstone.sql.quoting import identifier, literal

_LISTINGS = """
    SELECT replace(table_type, 'BASE ', ''), table_schema, table_name
    FROM information_schema.tables WHERE table_catalog = $1
    UNION ALL SELECT 'SEQUENCE', schema_name, sequence_name
    FROM duckdb_sequences() WHERE database_name = $1
    UNION ALL SELECT 'TYPE', schema_name, type_name
    FROM duckdb_types() WHERE database_name = $1 AND NOT internal
    UNION ALL SELECT DISTINCT if(function_type = 'macro', 'MACRO', 'MACRO TABLE'),
        schema_name, function_name
    FROM duckdb_functions() WHERE database_name = $1 AND NOT internal AND function_name NOT IN $2
"""


def clear(cursor: EngineCursor) -> None:
    """Drop all that the shadow catalog has, but for the schema `main`."""
    for kind, *name in cursor.run(_LISTINGS, [CATALOG, list(FUNCTIONS)]):
        cursor.run(f"DROP {kind} {identifier(CATALOG, *name)}")
    schemas = "schema_name FROM duckdb_schemas() WHERE database_name = ? AND NOT internal"
    for (name,) in cursor.run(f"SELECT {schemas} AND schema_name <> 'main'", [CATALOG]):
        cursor.run(f"DROP SCHEMA {identifier(CATALOG, name)}")


def apply(
    cursor: EngineCursor, dropped: Sequence[Definition], created: Sequence[Definition]
) -> None:
    """Drop and create definitions. Macros are left to `create_macros`."""
    for each in sorted(dropped, key=lambda each: isinstance(each, Schema)):
        if isinstance(each, Schema):
            cursor.run(f"DROP SCHEMA {identifier(CATALOG, each.name)}")
        elif isinstance(each, Table | View | SchemaObject):
            cursor.run(f"DROP {ddl.kind_in_sql(each)} IF EXISTS {ddl.full_name(each)}")
    for each in sorted(created, key=lambda each: not isinstance(each, Schema)):
        if isinstance(each, Schema):
            cursor.run(f"CREATE SCHEMA {identifier(CATALOG, each.name)}")
        elif isinstance(each, Table):
            _create(cursor, each, ddl.create_table(each))
        elif isinstance(each, SchemaObject) and each.kind in (ObjectKind.SEQUENCE, ObjectKind.TYPE):
            _create(cursor, each, ddl.create_object(each))
        elif isinstance(each, View):
            cursor.run(ddl.create_view(each))
    for view in (each for each in created if isinstance(each, View)):
        _run_those_that_bind(cursor, ddl.comments_on(view, ddl.full_name(view)))


def create_macros(cursor: EngineCursor, macros: Sequence[SchemaObject]) -> None:
    """Create those of the macros that are missing. One whose tables are gone stays so."""
    statements = [ddl.create_object(each, if_not_exists=True) for each in macros]
    while len(failed := _run_those_that_bind(cursor, statements)) < len(statements):
        statements = failed  # one may call another that comes later
    comments = (text for each in macros for text in ddl.comments_on(each, ddl.full_name(each)))
    _run_those_that_bind(cursor, comments)


def _run_those_that_bind(cursor: EngineCursor, statements: Iterable[str]) -> list[str]:
    """Run statements in the cursor's transaction, and return those that fail."""
    failed = []
    for statement in statements:
        cursor.run(f"SET {INVALIDATION_POLICY} = 'SYNTACTIC_ERRORS_DO_NOT_INVALIDATE'")
        failed.append(statement)
        with suppress(DatabaseError):
            cursor.run(statement)
            failed.pop()
    return failed


def _create(cursor: EngineCursor, created: Table | SchemaObject, statement: str) -> None:
    for each in (statement, *ddl.comments_on(created, ddl.full_name(created))):
        cursor.run(each)


@contextmanager
def with_foreign_keys(cursor: EngineCursor, definitions: Definitions) -> Iterator[None]:
    """Declare the foreign keys for a while, in the cursor's transaction, for DuckDB to list them.

    They are otherwise left out, since they would fix the order in which tables can be replaced.
    """
    ordered: dict[str, tuple[Table, list[str]]] = {}

    def visit(table: Table, path: frozenset[str]) -> None:
        declared = []
        for key in (each for each in table.constraints if each.kind is ConstraintKind.FOREIGN_KEY):
            parent = definitions.table(key.parent_id or table.id)
            if parent and parent.id not in path and _can_declare(table, key, parent):
                if parent is not table and parent.id not in ordered:
                    visit(parent, path | {table.id})
                declared.append(ddl.constraint_definition(table, key, parent))
        ordered[table.id] = table, declared

    for table, _ in definitions.foreign_keys:
        if table.id not in ordered:
            visit(table, frozenset())
    tables = [table for table, _ in ordered.values()]
    with cursor.transaction():
        apply(cursor, tables, ())
        for table, keys in ordered.values():
            _create(cursor, table, ddl.create_table(table, keys))
        yield
        apply(cursor, tables[::-1], tables)


@contextmanager
def with_indexes(cursor: EngineCursor, definitions: Definitions) -> Iterator[None]:
    """Declare the indexes for a while, in the cursor's transaction, for DuckDB to list them.

    Those that DuckDB could not have, for their keys' types or for a name in use, are left out.
    """
    creates, drops = [], []
    for table in definitions.tables:
        for index in definitions.indexes(table):
            if not (index.is_implicit or index.is_tuned):
                name = identifier(CATALOG, table.schema, index.name)
                creates.append(ddl.create_index(table, index))
                if index.comment is not None:
                    creates.append(f"COMMENT ON INDEX {name} IS {literal(index.comment)}")
                drops.append(f"DROP INDEX IF EXISTS {name}")
    with cursor.transaction():
        _run_those_that_bind(cursor, creates)
        yield
        _run_those_that_bind(cursor, drops)


def _can_declare(table: Table, key: Constraint, parent: Table) -> bool:
    """Whether DuckDB takes the foreign key: in one schema, to a declared key of the same types."""
    declared = [
        each.column_ids for each in parent.constraints if each.kind is ConstraintKind.UNIQUE
    ]
    if parent.primary_key and ddl.can_declare_primary_key(parent):
        declared.append(parent.primary_key.column_ids)
    pairs = zip(key.column_ids, key.parent_column_ids, strict=True)
    return (
        parent.schema == table.schema
        and key.parent_column_ids in declared
        and all(table.columns_by_id[a].type == parent.columns_by_id[b].type for a, b in pairs)
    )
