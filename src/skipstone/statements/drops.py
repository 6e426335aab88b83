"""DROP."""

from dataclasses import replace

from skipstone.engine.native import Params
from skipstone.errors import ProgrammingError, did_you_mean
from skipstone.model.snapshot import Change, Snapshot
from skipstone.sql.statements import Drop
from skipstone.statements.creation import kind_of, removal
from skipstone.statements.indexes import drop_index
from skipstone.statements.schemas import drop_schema
from skipstone.statements.session import Outcome, Session


def drop(session: Session, statement: Drop, params: Params) -> Outcome:
    if statement.kind == "SCHEMA":
        drop_schema(session, statement)
    elif statement.kind == "INDEX":
        drop_index(session, statement)
    elif statement.kind in ("MACRO", "FUNCTION") or session.outlook.namespace().is_private(
        statement.name
    ):
        with session.engine.home() as home:
            home.run_as_written(statement.text)
        session.outlook.reread_private()
    else:
        session.commit(lambda snapshot: _drop_relation(session, statement, snapshot))
    return Outcome()


def _drop_relation(session: Session, statement: Drop, snapshot: Snapshot) -> Change | None:
    relation = session.outlook.namespace(snapshot).find(statement.name)
    name, kind = ".".join(statement.name), statement.kind.lower()
    if relation is None:
        if statement.if_exists:
            return None
        hint = did_you_mean(name, (each.name for each in snapshot.definitions.relations.values()))
        raise ProgrammingError(f'{kind.title()} "{name}" does not exist.{hint}')
    if kind_of(relation) != kind:
        raise ProgrammingError(f'"{name}" is a {kind_of(relation)}, not a {kind}.')
    change = removal(snapshot, [relation])
    return replace(change, operation=f"DROP {statement.kind}", table_id=relation.id)
