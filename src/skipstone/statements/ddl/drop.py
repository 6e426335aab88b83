"""Handlers of DROP, for every kind of definition, and of TRUNCATE.

Neither deletes a file of the lake: that is left to VACUUM. DuckDB itself runs the statement for a
temporary object.
"""

from skipstone.common.identifiers import CATALOG, fold_case
from skipstone.errors import NotSupportedError, ProgrammingError, did_you_mean
from skipstone.model.state.change import Change
from skipstone.model.state.dependencies import with_cascading_drops
from skipstone.model.state.name_resolution import Namespace
from skipstone.model.state.snapshot import Snapshot
from skipstone.sql.ast_statements import Drop, Truncate
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.parser.schema_objects import KINDS
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import entries_to_remove, kind_of, note_removal
from skipstone.statements.ddl.indexes.commands import drop_index
from skipstone.statements.ddl.partitions import drop_partitions
from skipstone.statements.ddl.replace_table import for_new_generation, start_generation
from skipstone.statements.ddl.schema_objects import drop_object
from skipstone.statements.ddl.schemas import drop_schema
from skipstone.statements.ddl.temp_objects import (
    run_temp_ddl,
    run_temp_statement,
    table_of_temp_index,
)
from skipstone.statements.results import StatementResult, row_count


def drop(context: TransactionContext, statement: Drop, params: Params) -> StatementResult:
    if statement.kind == "SCHEMA":
        drop_schema(context, statement)
    elif statement.kind == "INDEX" and (table := table_of_temp_index(context.namespace, statement)):
        run_temp_ddl(context, table, statement.text)
    elif statement.kind == "INDEX":
        drop_index(context, statement)
    elif statement.kind in KINDS and not drops_temp_macro(context.namespace, statement):
        drop_object(context, statement)
    elif statement.kind in KINDS:
        if context.temp_undo.holds_tables:  # ROLLBACK may recreate a table whose default calls it
            raise NotSupportedError("Drop the macro after this transaction has ended.")
        run_temp_ddl(context, None, statement.text)
        context.planner_state.reread_temp_macros()
    elif context.namespace.is_temporary(statement.name) and statement.kind != "MATERIALIZED VIEW":
        run_temp_ddl(context, statement.name, statement.text)
    else:
        _drop_relation(context, statement)
    return StatementResult()


def drops_temp_macro(namespace: Namespace, statement: Drop) -> bool:
    *qualifiers, name = map(fold_case, statement.name)
    is_macro = statement.kind.startswith(("MACRO", "FUNCTION"))
    return is_macro and name in namespace.temp_objects.macros and qualifiers[:1] != [CATALOG]


def truncate(context: TransactionContext, statement: Truncate, params: Params) -> StatementResult:
    if statement.partition:
        table = context.namespace.table(statement.table)
        return drop_partitions(context, table, [statement.partition])
    if context.namespace.is_temporary(statement.table):
        return run_temp_statement(context, statement.table, statement.text, None)
    table = context.namespace.table(statement.table)
    table.check_changeable()
    rows = context.snapshot.table_data(table).live_rows
    start_generation(context, "TRUNCATE", table, for_new_generation(table))
    return row_count(context.engine, rows)


def _drop_relation(context: TransactionContext, statement: Drop) -> None:
    """Drop a table, view or materialized view of the lake. Its files stay until VACUUM."""
    context.transaction.check_writable()
    relation = context.namespace.find(statement.name)
    name, kind = ".".join(statement.name), statement.kind.lower()
    if relation is None:
        if statement.if_exists:
            return
        names = (each.name for each in context.namespace.definitions.relations.values())
        raise ProgrammingError(
            f'{kind.capitalize()} "{name}" does not exist.{did_you_mean(name, names)}'
        )
    if kind_of(relation) != kind:
        raise ProgrammingError(f'"{name}" is a {kind_of(relation)}, not a {kind}.')
    note_removal(context, relation)
    operation = f"DROP {statement.kind}"

    def pending_op(snapshot: Snapshot) -> Change:
        change = Change(operation, remove=entries_to_remove(snapshot, relation))
        return with_cascading_drops(snapshot, change, statement.cascade)

    context.transaction.apply(pending_op)
