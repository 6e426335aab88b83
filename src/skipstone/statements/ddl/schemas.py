"""CREATE SCHEMA, DROP SCHEMA and SHOW DATABASES."""

from skipstone.common.identifiers import (
    CATALOG,
    DEFAULT_SCHEMA,
    HIVE_DEFAULT,
    TEMP,
    Name,
    fold,
    new_id,
)
from skipstone.engine.private_api import Params
from skipstone.errors import ConflictError, ProgrammingError, did_you_mean
from skipstone.model.schema.definitions import Relation, Schema
from skipstone.model.state.change import Change
from skipstone.model.state.dependencies import cascaded
from skipstone.model.state.name_resolution import is_of_an_index
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.values.types import VARCHAR
from skipstone.sql.ast_statements import CreateSchema, Drop, ShowDatabases
from skipstone.statements.context.transaction_context import Outcome, Session
from skipstone.statements.ddl.common import note_removal, parts_to_remove

_RESERVED = (CATALOG, TEMP, "system", "information_schema", "pg_catalog")


def create_schema(session: Session, statement: CreateSchema, params: Params) -> Outcome:
    name = _plain(statement.name)
    if fold(name) in _RESERVED:
        raise ProgrammingError(f'The schema name "{name}" is reserved.')

    def step(snapshot: Snapshot) -> Change | None:
        if fold(name) not in snapshot.definitions.schemas:
            return Change("CREATE SCHEMA", [schema])
        if statement.if_not_exists:
            return None
        raise ProgrammingError(f'A schema named "{name}" already exists.')

    schema = Schema(new_id(), name, session.workspace.user_id)
    session.transaction.apply(step)
    return Outcome()


def drop_schema(session: Session, statement: Drop) -> None:
    session.transaction.check_writable()
    name, schemas = _plain(statement.name), session.namespace.definitions.schemas
    if fold(name) == DEFAULT_SCHEMA:
        raise ProgrammingError(f'The schema "{DEFAULT_SCHEMA}" cannot be dropped.')
    if fold(name) not in schemas:
        if statement.if_exists:
            return
        raise ProgrammingError(f'Schema "{name}" does not exist.{did_you_mean(name, schemas)}')
    inside = _inside(session.snapshot, name)
    if inside and not statement.cascade:
        raise ProgrammingError(
            f'Schema "{name}" still holds "{inside[0].name}". CASCADE drops all that it holds.'
        )

    def step(snapshot: Snapshot) -> Change:
        schema = snapshot.definitions.schemas.get(fold(name))
        if schema is None or len(_inside(snapshot, name)) != len(inside):
            raise ConflictError(f'Another transaction has changed the schema "{name}".')
        parts = (part for relation in inside for part in parts_to_remove(snapshot, relation))
        return cascaded(snapshot, Change("DROP SCHEMA", remove=[*parts, schema]), statement.cascade)

    for relation in inside:
        note_removal(session, relation)
    session.transaction.apply(step)


def show_databases(session: Session, statement: ShowDatabases, params: Params) -> Outcome:
    """As in Hive, a database is a schema."""
    schemas = session.namespace.definitions.schemas.values()
    names = sorted(HIVE_DEFAULT if each.name == DEFAULT_SCHEMA else each.name for each in schemas)
    return session.report({"database_name": VARCHAR}, [(name,) for name in names])


def _inside(snapshot: Snapshot, schema: str) -> list[Relation]:
    relations = snapshot.definitions.relations
    inside = (relation for (owner, _), relation in relations.items() if owner == fold(schema))
    return [relation for relation in inside if not is_of_an_index(relation)]


def _plain(name: Name) -> str:
    if tuple(map(fold, name[:-1])) not in ((), (CATALOG,)):
        raise ProgrammingError(f'A schema cannot be inside "{".".join(name[:-1])}".')
    return DEFAULT_SCHEMA if fold(name[-1]) == HIVE_DEFAULT else name[-1]
