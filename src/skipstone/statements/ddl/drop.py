"""DROP and TRUNCATE."""

from skipstone.engine.private_api import Params
from skipstone.errors import NotSupportedError, ProgrammingError, did_you_mean
from skipstone.model.state.change import Change
from skipstone.model.state.dependencies import cascaded
from skipstone.model.state.snapshot import Snapshot
from skipstone.sql.ast_statements import Drop, Truncate
from skipstone.statements.context.transaction_context import StatementResult, TransactionContext
from skipstone.statements.ddl.common import kind_of, note_removal, parts_to_remove
from skipstone.statements.ddl.indexes.commands import drop_index
from skipstone.statements.ddl.partitions import drop_partitions
from skipstone.statements.ddl.replace_table import renewed, start_generation
from skipstone.statements.ddl.schemas import drop_schema
from skipstone.statements.ddl.temp_objects import define_privately, run_privately


def drop(session: TransactionContext, statement: Drop, params: Params) -> StatementResult:
    if statement.kind == "SCHEMA":
        drop_schema(session, statement)
    elif statement.kind == "INDEX":
        drop_index(session, statement)
    elif statement.kind in ("MACRO", "FUNCTION"):
        if session.undo.holds_tables:  # ROLLBACK may need it for a default
            raise NotSupportedError("Drop the macro after this transaction has ended.")
        define_privately(session, None, statement.text)
    elif session.namespace.is_private(statement.name) and statement.kind != "MATERIALIZED VIEW":
        define_privately(session, statement.name, statement.text)
    else:
        _drop_relation(session, statement)
    return StatementResult()


def truncate(session: TransactionContext, statement: Truncate, params: Params) -> StatementResult:
    if statement.partition:
        table = session.namespace.table(statement.table)
        return drop_partitions(session, table, [statement.partition])
    if session.namespace.is_private(statement.table):
        return run_privately(session, statement.table, statement.text, None)
    table = session.namespace.table(statement.table)
    table.check_changeable()
    rows = session.snapshot.contents(table).live_rows
    start_generation(session, "TRUNCATE", table, renewed(table))
    return session.count(rows)


def _drop_relation(session: TransactionContext, statement: Drop) -> None:
    session.transaction.check_writable()
    relation = session.namespace.find(statement.name)
    name, kind = ".".join(statement.name), statement.kind.lower()
    if relation is None:
        if statement.if_exists:
            return
        names = (each.name for each in session.namespace.definitions.relations.values())
        raise ProgrammingError(
            f'{kind.capitalize()} "{name}" does not exist.{did_you_mean(name, names)}'
        )
    if kind_of(relation) != kind:
        raise ProgrammingError(f'"{name}" is a {kind_of(relation)}, not a {kind}.')
    note_removal(session, relation)
    operation = f"DROP {statement.kind}"

    def step(snapshot: Snapshot) -> Change:
        change = Change(operation, remove=parts_to_remove(snapshot, relation))
        return cascaded(snapshot, change, statement.cascade)

    session.transaction.apply(step)
