"""CREATE EXTERNAL TABLE and REFRESH TABLE."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator

from skipstone.common.identifiers import new_id
from skipstone.engine.private_api import Params
from skipstone.errors import ProgrammingError
from skipstone.interop.external.listing import UnknownStateError
from skipstone.interop.external.source_diff import SourceDiff
from skipstone.maintain.compaction.policy import STRATEGIES
from skipstone.model.schema.definitions import Table
from skipstone.model.state.change import Change
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.values.types import BIGINT, VARCHAR
from skipstone.sql.ast_statements import CreateExternalTable, RefreshTable
from skipstone.statements.context.transaction_context import StatementResult, TransactionContext
from skipstone.statements.ddl.common import occupant
from skipstone.statements.ddl.replace_table import check_same, create_from_parts
from skipstone.write.transaction import Transaction

_OPERATION = "CREATE EXTERNAL TABLE"
_RECEIPT = {"table": VARCHAR, **dict.fromkeys(("rows", "files_added", "files_removed"), BIGINT)}


def create(
    session: TransactionContext, statement: CreateExternalTable, params: Params
) -> StatementResult:
    session.transaction.check_writable()
    schema, name = session.namespace.schema_for_new(statement.name), statement.name[-1]
    flags = statement.or_replace, statement.if_not_exists
    old = occupant(session.snapshot, schema, name, "table", *flags)
    if old and statement.if_not_exists:
        return StatementResult()
    external = session.workspace.sources.locate(
        statement.location, statement.format, statement.catalog
    )
    unknown = Table(new_id(), schema, name, (), "", 0, external=external)
    drift = session.sight.take(session.snapshot.after(Change("", [unknown]), 0), unknown)
    assert drift is not None
    added = drift.change(Snapshot(session.snapshot.version), is_stored=True).add
    parts = [each for each in added if each is not drift.table]
    session.transaction.drafts.claim(drift.cubes)
    return _receipt(session, create_from_parts(session, _OPERATION, drift.table, parts, old), drift)


def refresh(
    session: TransactionContext, statement: RefreshTable, params: Params
) -> StatementResult:
    session.check_lone("REFRESH TABLE")
    table = session.namespace.table(statement.table)
    if not table.external:
        raise ProgrammingError(f'"{table.name}" is not external. OPTIMIZE brings its indexes up.')
    drift = catch_up(session, table)
    session.workspace.upkeep.compact(table, {}, STRATEGIES["eager"])
    session.workspace.view_upkeep.refresh(
        session.snapshot.definitions.views_of(table), STRATEGIES["eager"]
    )
    return _receipt(session, table, drift)


def catch_up(session: TransactionContext, table: Table) -> SourceDiff | None:
    """Store what is new in the source, if it has one. Indexes are built only of what is stored."""
    own = session.transaction
    own.check_writable()
    # As it is stored: the statement may have seen it with the source's new columns.
    table = session.snapshot.definitions.table(table.id) or table
    drift = session.sight.take(session.snapshot, table) if table.external else None
    if drift and session.is_lone and not (own.holds_lock or own.has_steps):
        with Transaction(session.lake) as transaction:
            _store(transaction, drift)
            transaction.commit()
        own.restart(session.lake.catalog.snapshot())
    elif drift:
        _store(own, drift)
    return drift


def catch_up_all(session: TransactionContext, tables: Iterable[Table]) -> None:
    for table in tables:
        catch_up(session, table)


def maintainable(session: TransactionContext, tables: Iterable[Table]) -> Iterator[Table]:
    """The tables that work on a whole lake covers: not those that first have to be redefined."""
    for table in tables:
        if table.external and table.external.format == "iceberg":
            session.sight.look_at(session.snapshot, [table])
        if isinstance(failure := session.sight.failure(table.id), UnknownStateError):
            logging.getLogger("skipstone").warning('Skipped table "%s". %s', table.name, failure)
        else:
            yield table


def _store(transaction: Transaction, drift: SourceDiff) -> None:
    def step(snapshot: Snapshot) -> Change:
        check_same(snapshot, drift.known)
        return drift.change(snapshot, is_stored=True)

    transaction.drafts.claim(drift.cubes)
    transaction.apply(step)


def _receipt(
    session: TransactionContext, table: Table, drift: SourceDiff | None
) -> StatementResult:
    files = (drift.files_added, drift.files_removed) if drift else (0, 0)
    row = (table.name, session.snapshot.contents(table).live_rows, *files)
    return StatementResult(session.engine.constant_rows(_RECEIPT, [row]), is_receipt=True)
