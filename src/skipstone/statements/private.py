"""Temporary tables, macros and variables, which DuckDB keeps for one connection."""

from skipstone.engine.native import Params
from skipstone.errors import NotSupportedError
from skipstone.sql.statements import CreatePrivate, Modify, SetVariable
from skipstone.statements.session import Outcome, Session


def run_privately(session: Session, text: str, params: Params) -> Outcome:
    """Run a statement that changes only temporary objects. It may read the lake."""
    with session.reader.prepare(text, params, as_written=True) as prepared:
        rows = prepared.link.hold(text, params)
    counts = rows.tuples() if rows.names == ["Count"] else None
    if counts == [] or rows.names in ([], ["Success"]):
        return Outcome()
    return (
        session.count(counts[0][0], prepared.routes) if counts else Outcome(rows, prepared.routes)
    )


def create_private(session: Session, statement: CreatePrivate, params: Params) -> Outcome:
    if statement.query is None:
        with session.engine.home() as home:
            home.run_as_written(statement.text, params)
        session.outlook.reread_private(macro=statement.macro)
        return Outcome()
    with session.reader.prepare(statement.query, params, statement.text, private=True) as prepared:
        counts = prepared.link.run(statement.head + prepared.sql, params)
    session.outlook.reread_private()
    return session.count(counts[0][0], prepared.routes) if counts else Outcome()


def modify(session: Session, statement: Modify, params: Params) -> Outcome:
    namespace = session.outlook.namespace()
    if not namespace.is_private(statement.table):
        namespace.table(statement.table)
        raise NotSupportedError(
            f"{statement.verb} is not supported on a table of the lake, which only takes new "
            "rows. CREATE OR REPLACE TABLE ... AS SELECT writes a changed table."
        )
    outcome = run_privately(session, statement.text, params)
    if statement.verb == "ALTER TABLE":
        session.outlook.reread_private()
    return outcome


def set_variable(session: Session, statement: SetVariable, params: Params) -> Outcome:
    run_privately(session, statement.text, params)
    session.outlook.reread_private(variable=True)
    return Outcome()
