"""Handlers of CREATE EXTERNAL TABLE and REFRESH TABLE.

An external table reads files that the lake does not own, its *source*. Queries see the source as it
is now, while the catalog records it as it was at the last refresh. A `SourceDiff` is the difference
between the two. Compaction and the building of indexes and materialized views record it too, with
`record_source_changes`.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator

from skipstone.common.identifiers import new_id
from skipstone.engine.engine import Engine
from skipstone.errors import ProgrammingError
from skipstone.interop.external.listing import UnknownStateError
from skipstone.interop.external.source_diff import SourceDiff
from skipstone.maintain.compaction.policy import STRATEGIES
from skipstone.model.schema.definitions import Table
from skipstone.model.state.change import Change
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.values.types import BIGINT, VARCHAR
from skipstone.sql.ast_statements import CreateExternalTable, RefreshTable
from skipstone.sql.lexer.parameters import Params
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import check_name_available
from skipstone.statements.ddl.replace_table import check_same_definition, create_from_entries
from skipstone.statements.results import StatementResult, receipt
from skipstone.write.transaction import Transaction

_OPERATION = "CREATE EXTERNAL TABLE"
_RECEIPT = {"table": VARCHAR, **dict.fromkeys(("rows", "files_added", "files_removed"), BIGINT)}


def create(
    context: TransactionContext, statement: CreateExternalTable, params: Params
) -> StatementResult:
    """Create the table as an empty one, plus the diff from that to what its source holds."""
    context.transaction.check_writable()
    schema, name = context.namespace.schema_for_new(statement.name), statement.name[-1]
    flags = statement.or_replace, statement.if_not_exists
    old = check_name_available(context.snapshot, schema, name, "table", *flags)
    if old and statement.if_not_exists:
        return StatementResult()
    external = context.connection_state.sources.locate(
        statement.location, statement.format, statement.catalog
    )
    empty = Table(new_id(), schema, name, (), "", 0, external=external)
    diff = context.source_snapshots.take(context.snapshot.after(Change("", [empty]), 0), empty)
    assert diff is not None
    added = diff.change(Snapshot(context.snapshot.version), is_stored=True).add
    entries = [each for each in added if each is not diff.table]
    context.transaction.pending_files.claim(diff.cubes)
    return _receipt(
        context.engine,
        context.snapshot,
        create_from_entries(context, _OPERATION, diff.table, entries, old),
        diff,
    )


def refresh(
    context: TransactionContext, statement: RefreshTable, params: Params
) -> StatementResult:
    """Record the source's changes, and then bring the table's indexes and views up to date."""
    context.check_autocommit("REFRESH TABLE")
    table = context.namespace.table(statement.table)
    if not table.external:
        raise ProgrammingError(f'"{table.name}" is not external. OPTIMIZE brings its indexes up.')
    diff = record_source_changes(context, table)
    context.connection_state.compactor.compact(table, {}, STRATEGIES["eager"])
    context.connection_state.auto_refresher.refresh(
        context.snapshot.definitions.views_of(table), STRATEGIES["eager"]
    )
    return _receipt(context.engine, context.snapshot, table, diff)


def record_source_changes(context: TransactionContext, table: Table) -> SourceDiff | None:
    """Record in the catalog what has changed in an external table's source, and return that diff.

    Indexes are built only over recorded files. An autocommit statement that has changed nothing yet
    commits the diff by itself, and moves on to the new version. Returns None if nothing has
    changed, or the table is not external.
    """
    own = context.transaction
    own.check_writable()
    # Take the stored definition: the statement may have seen one with the source's new columns.
    table = context.snapshot.definitions.table(table.id) or table
    diff = context.source_snapshots.take(context.snapshot, table) if table.external else None
    if diff and context.is_autocommit and not (own.holds_lock or own.has_operations):
        with Transaction(context.lake) as transaction:
            _apply_diff(transaction, diff)
            transaction.commit()
        own.restart(context.lake.catalog.snapshot())
    elif diff:
        _apply_diff(own, diff)
    return diff


def record_all_source_changes(context: TransactionContext, tables: Iterable[Table]) -> None:
    for table in tables:
        record_source_changes(context, table)


def maintainable(context: TransactionContext, tables: Iterable[Table]) -> Iterator[Table]:
    """Yield the tables that maintenance of a whole lake covers.

    An Iceberg table that first has to be redefined is skipped, with a warning.
    """
    for table in tables:
        if table.external and table.external.format == "iceberg":
            context.source_snapshots.poll(context.snapshot, [table])
        if isinstance(failure := context.source_snapshots.failure(table.id), UnknownStateError):
            logging.getLogger("skipstone").warning('Skipped table "%s". %s', table.name, failure)
        else:
            yield table


def _apply_diff(transaction: Transaction, diff: SourceDiff) -> None:
    def pending_op(snapshot: Snapshot) -> Change:
        check_same_definition(snapshot, diff.known)
        return diff.change(snapshot, is_stored=True)

    transaction.pending_files.claim(diff.cubes)
    transaction.apply(pending_op)


def _receipt(
    engine: Engine, snapshot: Snapshot, table: Table, diff: SourceDiff | None
) -> StatementResult:
    files = (diff.files_added, diff.files_removed) if diff else (0, 0)
    row = (table.name, snapshot.table_data(table).live_rows, *files)
    return receipt(engine, _RECEIPT, row)
