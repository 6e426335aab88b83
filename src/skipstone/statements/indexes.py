"""CREATE, ALTER, DROP and SHOW INDEX."""

from __future__ import annotations

from dataclasses import replace

from skipstone.engine.native import Params
from skipstone.errors import ConflictError, NotSupportedError, ProgrammingError, did_you_mean
from skipstone.index.registry import handler_of, spec_of
from skipstone.model.change import Change, Part
from skipstone.model.definitions import Index, Table
from skipstone.model.layout import Layout
from skipstone.model.names import Name, fold, new_id
from skipstone.model.namespace import Namespace
from skipstone.model.snapshot import Snapshot
from skipstone.model.types import BIGINT, DOUBLE, VARCHAR
from skipstone.sql.statements import CreateIndex, Drop, RebuildIndex, ShowIndexes
from skipstone.statements.columns import sort_keys
from skipstone.statements.session import Outcome, Session
from skipstone.write.transaction import check_unchanged

_BUILT = {"index": VARCHAR, "kind": VARCHAR, "rows": BIGINT, "files": BIGINT, "bytes": BIGINT}
_SHOWN = {
    **dict.fromkeys(("idx_name", "tab_name", "col_names", "idx_tab_name"), VARCHAR),
    "idx_type": VARCHAR,
    "comment": VARCHAR,
    "bytes": BIGINT,
    "coverage": DOUBLE,
}


def create_index(session: Session, statement: CreateIndex, params: Params) -> Outcome:
    if statement.or_replace:
        raise NotSupportedError("An index cannot be replaced in one step. DROP INDEX first.")
    session.transaction.check_writable()
    table, name = session.namespace.table(statement.table), statement.name[-1]
    if fold(name) == fold(table.name):
        raise ProgrammingError("An index cannot have the name of its table.")
    if statement.if_not_exists and _namesake(session.snapshot, table, name):
        return Outcome()
    table = _flushed(session, statement.table)
    include = tuple(table.column(name).id for name in statement.include or ()) or None
    keys = sort_keys(table, statement.keys)
    index = Index(new_id(), table.id, name, statement.kind, keys, include, statement.options)
    handler_of(index.kind).check(spec_of(Layout.of_index(table, index)))
    old = _namesake(session.snapshot, table, name)
    if old and old == replace(index, id=old.id, inherited=True):
        index = replace(index, id=old.id)
    is_built = old is not None and old.id == index.id

    def step(snapshot: Snapshot) -> Change:
        check_unchanged(snapshot, table)
        if _namesake(snapshot, table, name) != old or (old and not old.inherited):
            raise ProgrammingError(f'Table "{table.name}" already has an index named "{name}".')
        gone = [] if old is None else [old] if is_built else _parts_of(snapshot, table, old)
        return Change("CREATE INDEX", [index], gone)

    session.transaction.apply(step)
    if not is_built:
        session.rewriter.rebuild(Layout.of_index(table, index), "CREATE INDEX")
    return _built(session, Layout.of_index(table, index))


def rebuild_index(session: Session, statement: RebuildIndex, params: Params) -> Outcome:
    session.transaction.check_writable()
    table = _find(session.namespace, statement.name, statement.table, must_exist=True)[0].table
    _flushed(session, (table.schema, table.name))
    [layout] = _find(session.namespace, statement.name, statement.table, must_exist=True)

    def check(snapshot: Snapshot) -> None:
        check_unchanged(snapshot, layout.table)
        if layout.id not in snapshot.definitions.by_id:
            raise ConflictError(f'Index "{layout.name}" was dropped during its rebuild.')

    session.transaction.apply(check, always=True)
    session.rewriter.rebuild(layout)
    return _built(session, layout)


def drop_index(session: Session, statement: Drop) -> None:
    session.transaction.check_writable()
    namespace = session.namespace
    if statement.if_exists and statement.table and not namespace.find(statement.table):
        return

    def step(snapshot: Snapshot) -> Change:
        index = snapshot.definitions.by_id.get(layout.id)
        if not isinstance(index, Index):
            raise ConflictError(f'Another transaction has dropped the index "{layout.name}".')
        return Change("DROP INDEX", remove=_parts_of(snapshot, layout.table, index))

    if found := _find(namespace, statement.name, statement.table, not statement.if_exists):
        [layout] = found
        session.transaction.apply(step)


def show_indexes(session: Session, statement: ShowIndexes, params: Params) -> Outcome:
    definitions = session.snapshot.definitions
    tables = [session.namespace.table(statement.table)] if statement.table else definitions.tables
    rows = []
    for table in tables:
        contents = session.snapshot.contents(table)
        for copy in definitions.layouts(table)[1:]:
            cubes = contents.cubes(copy.id)
            covered, total = contents.dead.live_between(0, cubes.end_row), contents.live_rows
            names = (copy.name, table.name, copy.key_text, None, copy.kind, None)
            rows.append((*names, cubes.bytes, covered / total if total else 1.0))
    return session.report(_SHOWN, rows)


def _flushed(session: Session, name: Name) -> Table:
    """A copy is built from cubes, so a lone statement first has the log turned into one."""
    table, transaction = session.namespace.table(name), session.transaction
    if session.is_lone and not transaction.holds_lock and session.snapshot.contents(table).log:
        session.upkeep.flush(table)
        transaction.restart(session.lake.catalog.snapshot())
    return session.namespace.table(name)


def _namesake(snapshot: Snapshot, table: Table, name: str) -> Index | None:
    indexes = snapshot.definitions.indexes(table)
    return next((index for index in indexes if fold(index.name) == fold(name)), None)


def _parts_of(snapshot: Snapshot, table: Table, index: Index) -> list[Part]:
    return [index, *snapshot.contents(table).cubes(index.id).cubes]


def _built(session: Session, layout: Layout) -> Outcome:
    cubes = session.snapshot.contents(layout.table).cubes(layout.id)
    row = (layout.name, layout.kind, cubes.rows, cubes.files, cubes.bytes)
    return Outcome(session.engine.constant_rows(_BUILT, [row]), is_receipt=True)


def _find(namespace: Namespace, name: Name, on: Name | None, must_exist: bool) -> list[Layout]:
    """At most one. Indexes of different tables may share a name, and then need ON."""
    definitions = namespace.definitions
    tables: list[Table] = [namespace.table(on)] if on else definitions.tables
    tables = [table for table in tables if on or namespace.find((*name[:-1], table.name)) is table]
    copies = [copy for table in tables for copy in definitions.layouts(table)[1:]]
    found = [copy for copy in copies if fold(copy.name) == fold(name[-1])]
    if len(found) > 1:
        owners = " and ".join(f'"{copy.table.name}"' for copy in found)
        raise ProgrammingError(f'{owners} each have an index "{name[-1]}". Add ON and the table.')
    if must_exist and not found:
        hint = did_you_mean(name[-1], (copy.name for copy in copies))
        raise ProgrammingError(f'Index "{".".join(name)}" does not exist.{hint}')
    return found
