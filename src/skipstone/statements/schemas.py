"""CREATE SCHEMA and DROP SCHEMA."""

from dataclasses import replace

from skipstone.engine.native import Params
from skipstone.errors import ProgrammingError, did_you_mean
from skipstone.model.definitions import Schema
from skipstone.model.names import CATALOG, DEFAULT_SCHEMA, TEMP, Name, fold, new_id
from skipstone.model.snapshot import Change, Snapshot
from skipstone.sql.statements import CreateSchema, Drop
from skipstone.statements.creation import removal
from skipstone.statements.session import Outcome, Session

_RESERVED = (CATALOG, TEMP, "system", "information_schema", "pg_catalog")


def create_schema(session: Session, statement: CreateSchema, params: Params) -> Outcome:
    name = _plain(statement.name)
    if fold(name) in _RESERVED:
        raise ProgrammingError(f'The schema name "{name}" is reserved.')

    def decide(snapshot: Snapshot) -> Change | None:
        if fold(name) not in snapshot.definitions.schemas:
            return Change("CREATE SCHEMA", define=[Schema(new_id(), name)])
        if statement.if_not_exists:
            return None
        raise ProgrammingError(f'A schema named "{name}" already exists.')

    session.commit(decide)
    return Outcome()


def drop_schema(session: Session, statement: Drop) -> None:
    name = _plain(statement.name)
    if fold(name) == DEFAULT_SCHEMA:
        raise ProgrammingError(f'The schema "{DEFAULT_SCHEMA}" cannot be dropped.')

    def decide(snapshot: Snapshot) -> Change | None:
        schemas, relations = snapshot.definitions.schemas, snapshot.definitions.relations
        if fold(name) not in schemas:
            if statement.if_exists:
                return None
            raise ProgrammingError(f'Schema "{name}" does not exist.{did_you_mean(name, schemas)}')
        inside = [each for (schema, _), each in relations.items() if schema == fold(name)]
        if inside and not statement.cascade:
            raise ProgrammingError(
                f'Schema "{name}" still holds "{inside[0].name}". CASCADE drops all that it holds.'
            )
        gone = removal(snapshot, inside)
        undefine = [*gone.undefine, schemas[fold(name)].id]
        return replace(gone, operation="DROP SCHEMA", undefine=undefine)

    session.commit(decide)
    session.outlook.pin()
    session.outlook.reread_settings()


def _plain(name: Name) -> str:
    if tuple(map(fold, name[:-1])) not in ((), (CATALOG,)):
        raise ProgrammingError(f'A schema cannot be inside "{".".join(name[:-1])}".')
    return name[-1]
