"""SHOW HISTORY, CLONE, RESTORE, UNDROP and VACUUM. None writes a row: files are shared."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from skipstone.common.identifiers import Name, fold_case, new_id
from skipstone.engine.private_api import Params
from skipstone.errors import ConflictError, ProgrammingError, did_you_mean
from skipstone.maintain.vacuum import vacuum
from skipstone.model.schema.definitions import Relation, Table, View
from skipstone.model.schema.query_history import QueryStats
from skipstone.model.state.change import Change, MetadataEntry
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.state.summary import Summary
from skipstone.model.values.types import BIGINT, TIMESTAMPTZ, VARCHAR
from skipstone.plan.analysis.time_travel import TableVersion
from skipstone.plan.expr.constants import Bindings, ConstantExpr
from skipstone.sql.ast_statements import AtClause, CloneTable, Restore, ShowHistory, Undrop, Vacuum
from skipstone.sql.lexer.name_scan import words_in
from skipstone.sql.lexer.parameters import by_name
from skipstone.sql.parser.clauses import without_query
from skipstone.sql.quoting import subquery
from skipstone.statements.context.transaction_context import StatementResult, TransactionContext
from skipstone.statements.ddl.common import creation, occupant
from skipstone.statements.ddl.replace_table import create_from_parts, start_generation

_HISTORY = {
    "version": BIGINT,
    "time": TIMESTAMPTZ,
    "operation": VARCHAR,
    "table": VARCHAR,
    "rows_added": BIGINT,
    "rows_removed": BIGINT,
}


def show_history(
    session: TransactionContext, statement: ShowHistory, params: Params
) -> StatementResult:
    owner_id = _known_table(session, statement.table).id if statement.table else None
    lines = session.lake.catalog.history.lines(session.snapshot.version, owner_id)
    if session.rights and not (owner_id or session.rights.is_admin):
        known = {each.id for each in session.readable(session.namespace.definitions.tables)}
        lines = [line for line in lines if line["owner_id"] in known]
    keys = ["name" if column == "table" else column for column in _HISTORY]
    return session.report(_HISTORY, [[line[key] for key in keys] for line in lines])


def clone(session: TransactionContext, statement: CloneTable, params: Params) -> StatementResult:
    """With the source's indexes. A table that it replaces keeps its history and its grants."""
    session.transaction.check_writable()
    schema, name = session.namespace.schema_for_new(statement.name), statement.name[-1]
    flags = statement.or_replace, statement.if_not_exists
    old = occupant(session.snapshot, schema, name, "table", *flags)
    if old and statement.if_not_exists:
        return StatementResult()
    source, snapshot = _at(session, statement.source, statement.moment, params)
    session.has_read(source)
    table = replace(source, id=new_id(), schema=schema, name=name, generation=new_id())
    parts = _still_kept(session, snapshot.parts_of(source)[1:])
    create_from_parts(session, "CLONE", session.owning(table), parts, old)
    return StatementResult()


def restore(session: TransactionContext, statement: Restore, params: Params) -> StatementResult:
    """Rows, columns and their arrangement go back. The name, properties and indexes stay."""
    session.transaction.check_writable()
    table = session.namespace.table(statement.table)
    table = session.snapshot.definitions.table(table.id) or table  # as stored, if it is external
    then, snapshot = _at(session, statement.table, statement.moment, params)
    kept = ("schema", "name", "properties", "last_column_id", "creator_id")
    new = replace(then, generation=new_id(), **{name: getattr(table, name) for name in kept})
    start_generation(
        session, "RESTORE", table, new, parts=_still_kept(session, snapshot.contents(then).parts())
    )
    return StatementResult()


def undrop(session: TransactionContext, statement: Undrop, params: Params) -> StatementResult:
    session.transaction.check_writable()
    schema, name = session.namespace.schema_for_new(statement.table), statement.table[-1]
    if other := occupant(session.snapshot, schema, name, "table", if_not_exists=True):
        raise ProgrammingError(f'The name "{other.name}" is in use. Rename what has it first.')
    table, parts = _dropped(session, statement.table)
    history, began = session.lake.catalog.history, session.transaction.base.version
    if is_own := any(table is each for each, _ in session.dropped):
        # Its parts may be older than those that others' maintenance is working from.
        table = replace(table, generation=new_id())

    def step(snapshot: Snapshot) -> Change:
        if snapshot.version > began and not is_own and history.last_change(table.id) > began:
            raise ConflictError(f'Another transaction has brought "{table.name}" back meanwhile.')
        return creation(snapshot, "UNDROP TABLE", table, parts)

    session.transaction.apply(step)
    return StatementResult()


def run_vacuum(session: TransactionContext, statement: Vacuum, params: Params) -> StatementResult:
    session.check_lone("VACUUM")
    table = _known_table(session, statement.table) if statement.table else None
    table_id = table.id if table else None
    if not statement.dry_run:
        session.workspace.view_upkeep.before_vacuum()
        if statement.retention is not None:  # the history's examples have values too
            session.query_log.forget(
                statement.retention, partial(_is_about, session, table) if table else None
            )
    sizes = vacuum(session.lake, table_id, statement.retention, statement.dry_run)
    rows = [(session.lake.shown(path), size) for path, size in sizes.items()]
    return session.report({"path": VARCHAR, "bytes": BIGINT}, rows)


def _is_about(session: TransactionContext, table: Relation, shape: QueryStats) -> bool:
    """In doubt it is, since it may have read an index that is gone."""
    definitions = session.snapshot.definitions
    ids = {table.id}
    if isinstance(table, Table):
        ids.update(index.id for index in definitions.indexes(table))
        ids.update(view.id for view in definitions.views_of(table))
    if not ids.isdisjoint(shape.sources):
        return True
    is_placed = shape.sources and shape.sources.keys() <= definitions.by_id.keys()
    return not is_placed and fold_case(table.name) in words_in(shape.text).names


def _at(
    session: TransactionContext, name: Name, moment: AtClause | None, params: Params
) -> TableVersion:
    table = session.namespace.table(name)
    text, values = by_name(without_query(moment.value, "A version") if moment else "", params)
    if moment is None:
        return TableVersion(table, session.snapshot)
    with session.engine.home() as home:
        constants = Bindings((), None, lambda sql, _: home.evaluate(sql, values or None))
        operand = ConstantExpr((subquery(text),))
        return session.reader.versions(constants).at(table, moment.unit, operand)


def _still_kept(session: TransactionContext, parts: Iterable[MetadataEntry]) -> list[MetadataEntry]:
    """VACUUM does not retain the summaries of a dropped index. Maintenance makes them again."""
    is_kept = session.lake.catalog.folder
    return [part for part in parts if not isinstance(part, Summary) or is_kept(part.id)[0]]


def _known_table(session: TransactionContext, name: Name) -> Table:
    """The table or stored view of that name or, if there is none, the last one dropped."""
    found = session.namespace.find(name)
    if isinstance(found, View) and found.store:
        return found.store
    if found is None:
        with suppress(ProgrammingError):
            return _dropped(session, name)[0]
    return session.namespace.table(name)


def _dropped(session: TransactionContext, name: Name) -> tuple[Table, Sequence[MetadataEntry]]:
    """The last table to be dropped under that name, with its parts."""
    wanted = fold_case(session.namespace.schema_for_new(name)), fold_case(name[-1])

    def is_wanted(table: Table) -> bool:
        is_gone = table.id not in session.snapshot.definitions.by_id
        return is_gone and (fold_case(table.schema), fold_case(table.name)) == wanted

    for table, parts in reversed(session.dropped):
        if is_wanted(table):
            return table, parts
    history = session.lake.catalog.history
    dropped = list(history.dropped_tables(session.transaction.base))
    dropped = [each for each in dropped if session.rights is None or session.rights.owns(each[0])]
    for table, version in dropped:
        snapshot = history.table_at(table.id, version) if is_wanted(table) else None
        if snapshot and snapshot.definitions.table(table.id):
            return table, _still_kept(session, snapshot.parts_of(table)[1:])
    hint = did_you_mean(name[-1], (table.name for table, _ in dropped))
    raise ProgrammingError(
        f'No table "{".".join(name)}" has been dropped, or VACUUM has removed it since.{hint}'
    )
