"""Temporary tables, macros and variables, which DuckDB keeps for one connection."""

from skipstone.engine.native import Params
from skipstone.errors import NotSupportedError
from skipstone.model.names import fold
from skipstone.sql.statements import CreatePrivate, Insert, Modify, SetVariable
from skipstone.statements.session import Outcome, Session


def run_privately(session: Session, text: str, params: Params, query: str | None = None) -> Outcome:
    """Run a statement that changes only temporary objects. It may read the lake.

    If all that it reads is the `query` in which it ends, that is planned as any other.
    """
    head = text.removesuffix(query) if query else ""
    plan = session.reader.prepare(query or text, params, text, private=True, as_written=not query)
    with plan as prepared:
        rows = prepared.link.hold(head + prepared.sql, params)
    if rows.names != ["Count"]:
        return Outcome() if rows.names in ([], ["Success"]) else Outcome(rows, prepared.routes)
    counts = rows.tuples()
    return session.count(counts[0][0], prepared.routes) if counts else Outcome()


def insert_privately(session: Session, statement: Insert, params: Params) -> Outcome:
    text, query = statement.text, statement.query
    ends_in_query = not statement.on_conflict and statement.returning is None
    is_plain = query is not None and ends_in_query and text.endswith(query)
    return run_privately(session, text, params, query if is_plain else None)


def create_private(session: Session, statement: CreatePrivate, params: Params) -> Outcome:
    if statement.query is None:
        with session.engine.home() as home:
            home.run_as_written(statement.text, params)
        session.outlook.reread_private(macro=statement.macro)
        return Outcome()
    outcome = run_privately(session, statement.text, params, statement.query)
    session.outlook.reread_private()
    return outcome


def modify(session: Session, statement: Modify, params: Params) -> Outcome:
    namespace = session.outlook.namespace()
    if not namespace.is_private(statement.table):
        namespace.table(statement.table)
        raise NotSupportedError(
            f"{statement.verb} is not supported on a table of the lake, which only takes new "
            "rows. CREATE OR REPLACE TABLE ... AS SELECT writes a changed table."
        )
    if fold(statement.table[-1]) in namespace.private.views:
        raise NotSupportedError(f"{statement.verb} is not supported on a view.")
    outcome = run_privately(session, statement.text, params)
    if statement.verb == "ALTER TABLE":
        session.outlook.reread_private()
    return outcome


def set_variable(session: Session, statement: SetVariable, params: Params) -> Outcome:
    run_privately(session, statement.text, params)
    session.outlook.reread_private(variable=True)
    return Outcome()
