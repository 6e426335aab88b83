"""Handlers of CREATE SCHEMA, DROP SCHEMA and SHOW DATABASES.

Each `pending_op` turns a snapshot into a change. It runs again at the commit if others have
committed meanwhile, so it checks again what it relies on.
"""

from skipstone.common.identifiers import (
    CATALOG,
    DEFAULT_SCHEMA,
    HIVE_DEFAULT,
    TEMP,
    Name,
    fold_case,
    new_id,
)
from skipstone.errors import ConflictError, ProgrammingError, did_you_mean
from skipstone.model.schema.definitions import Relation, Schema
from skipstone.model.schema.schema_objects import SchemaObject
from skipstone.model.state.change import Change
from skipstone.model.state.dependencies import with_cascading_drops
from skipstone.model.state.name_resolution import is_index_table
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.values.types import VARCHAR
from skipstone.sql.ast_statements import CreateSchema, Drop, ShowDatabases
from skipstone.sql.lexer.parameters import Params
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import entries_to_remove, note_removal
from skipstone.statements.results import StatementResult, report

_RESERVED = (CATALOG, TEMP, "system", "information_schema", "pg_catalog")


def create_schema(
    context: TransactionContext, statement: CreateSchema, params: Params
) -> StatementResult:
    name = _schema_name(statement.name)
    if fold_case(name) in _RESERVED:
        raise ProgrammingError(f'The schema name "{name}" is reserved.')

    def pending_op(snapshot: Snapshot) -> Change | None:
        if fold_case(name) not in snapshot.definitions.schemas:
            return Change("CREATE SCHEMA", [schema])
        is_empty = not (_relations_in(snapshot, name) or _objects_in(snapshot, name))
        if statement.if_not_exists or (statement.or_replace and is_empty):
            return None
        raise ProgrammingError(f'A schema named "{name}" already exists.')

    schema = Schema(new_id(), name, context.connection_state.user_id)
    context.transaction.apply(pending_op)
    return StatementResult()


def drop_schema(context: TransactionContext, statement: Drop) -> None:
    """Drop a schema, which must be empty unless the statement has CASCADE."""
    context.transaction.check_writable()
    name, schemas = _schema_name(statement.name), context.namespace.definitions.schemas
    if fold_case(name) == DEFAULT_SCHEMA:
        raise ProgrammingError(f'The schema "{DEFAULT_SCHEMA}" cannot be dropped.')
    if fold_case(name) not in schemas:
        if statement.if_exists:
            return
        raise ProgrammingError(f'Schema "{name}" does not exist.{did_you_mean(name, schemas)}')
    inside = _relations_in(context.snapshot, name)
    objects = _objects_in(context.snapshot, name)
    if (held := [*inside, *objects]) and not statement.cascade:
        raise ProgrammingError(
            f'Schema "{name}" still holds "{held[0].name}". CASCADE drops all that it holds.'
        )

    def pending_op(snapshot: Snapshot) -> Change:
        schema = snapshot.definitions.schemas.get(fold_case(name))
        if (
            schema is None
            or len(_relations_in(snapshot, name)) != len(inside)
            or _objects_in(snapshot, name) != objects
        ):
            raise ConflictError(f'Another transaction has changed the schema "{name}".')
        entries = (entry for relation in inside for entry in entries_to_remove(snapshot, relation))
        return with_cascading_drops(
            snapshot, Change("DROP SCHEMA", remove=[*entries, *objects, schema]), statement.cascade
        )

    for relation in inside:
        note_removal(context, relation)
    context.transaction.apply(pending_op)


def show_databases(
    context: TransactionContext, statement: ShowDatabases, params: Params
) -> StatementResult:
    """List the schemas, which Hive calls databases."""
    schemas = context.namespace.definitions.schemas.values()
    names = sorted(HIVE_DEFAULT if each.name == DEFAULT_SCHEMA else each.name for each in schemas)
    return report(context.engine, {"database_name": VARCHAR}, [(name,) for name in names])


def _relations_in(snapshot: Snapshot, schema: str) -> list[Relation]:
    """Return the schema's tables and views, without the tables of indexes."""
    relations = snapshot.definitions.relations
    inside = (relation for (owner, _), relation in relations.items() if owner == fold_case(schema))
    return [relation for relation in inside if not is_index_table(relation)]


def _objects_in(snapshot: Snapshot, schema: str) -> list[SchemaObject]:
    objects = snapshot.definitions.objects
    return [each for (_, owner, _), each in objects.items() if owner == fold_case(schema)]


def _schema_name(name: Name) -> str:
    """Return a schema's name without its catalog. Hive's `default` means the default schema."""
    if tuple(map(fold_case, name[:-1])) not in ((), (CATALOG,)):
        raise ProgrammingError(f'A schema cannot be inside "{".".join(name[:-1])}".')
    return DEFAULT_SCHEMA if fold_case(name[-1]) == HIVE_DEFAULT else name[-1]
