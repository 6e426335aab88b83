"""CREATE, ALTER, DROP and SHOW INDEX."""

from __future__ import annotations

from skipstone.engine.native import Params
from skipstone.errors import ConflictError, NotSupportedError, ProgrammingError, did_you_mean
from skipstone.index.registry import handler_of, spec_of
from skipstone.model.definitions import Index, Table
from skipstone.model.layout import Layout
from skipstone.model.names import Name, fold, new_id
from skipstone.model.namespace import Namespace
from skipstone.model.snapshot import Change, Snapshot
from skipstone.model.types import BIGINT, DOUBLE, VARCHAR
from skipstone.sql.statements import CreateIndex, Drop, RebuildIndex, ShowIndexes
from skipstone.statements.session import Outcome, Session
from skipstone.statements.tables import sort_keys
from skipstone.write.append import check_unchanged
from skipstone.write.drafts import Drafts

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
    snapshot, shapes = session.outlook.pin()
    table = shapes.namespace.table(statement.table)
    include = tuple(table.column(name).id for name in statement.include or ()) or None
    keys = sort_keys(table, statement.keys)
    name = statement.name[-1]
    index = Index(new_id(), table.id, name, statement.kind, keys, include, statement.options)
    layout = Layout.of_index(table, index)
    handler_of(index.kind).check(spec_of(layout))

    def is_needless(snapshot: Snapshot) -> bool:
        if fold(name) == fold(table.name):
            raise ProgrammingError("An index cannot have the name of its table.")
        exists = any(fold(each.name) == fold(name) for each in snapshot.definitions.indexes(table))
        if exists and not statement.if_not_exists:
            raise ProgrammingError(f'Table "{table.name}" already has an index named "{name}".')
        return exists

    def decide(latest: Snapshot) -> Change | None:
        check_unchanged(latest, table)
        if is_needless(latest):
            return None
        return Change("CREATE INDEX", table.id, define=[index], add_cubes=cubes)

    with Drafts(session.lake) as drafts:
        if is_needless(snapshot):
            return Outcome()
        inputs = snapshot.cubes(table.id).cubes
        cubes = session.upkeep.rewriter.build(drafts, layout, inputs, 0, snapshot.version)
        return _built(session, layout) if drafts.commit(decide) else Outcome()


def rebuild_index(session: Session, statement: RebuildIndex, params: Params) -> Outcome:
    snapshot, shapes = session.outlook.pin()
    layout = _find(shapes.namespace, statement.name, statement.table, must_exist=True)
    if layout is None or not session.upkeep.rewriter.rebuild(snapshot, layout):
        raise ConflictError(f'Index "{statement.name[-1]}" was dropped during its rebuild.')
    return _built(session, layout)


def drop_index(session: Session, statement: Drop) -> None:
    def decide(snapshot: Snapshot) -> Change | None:
        namespace = session.outlook.namespace(snapshot)
        if statement.if_exists and statement.table and not namespace.find(statement.table):
            return None
        layout = _find(namespace, statement.name, statement.table, not statement.if_exists)
        if layout is None:
            return None
        cubes = snapshot.cubes(layout.id).cubes
        return Change("DROP INDEX", layout.table.id, undefine=[layout.id], remove_cubes=cubes)

    session.commit(decide)


def show_indexes(session: Session, statement: ShowIndexes, params: Params) -> Outcome:
    snapshot, shapes = session.outlook.pin()
    definitions = snapshot.definitions
    tables = [shapes.namespace.table(statement.table)] if statement.table else definitions.tables
    rows = []
    for table in tables:
        total = snapshot.cubes(table.id).rows
        for copy in definitions.layouts(table)[1:]:
            cubes = snapshot.cubes(copy.id)
            names = (copy.name, table.name, copy.key_text, None, copy.kind, None)
            rows.append((*names, cubes.bytes, cubes.rows / total if total else 1.0))
    return session.report(_SHOWN, rows)


def _built(session: Session, layout: Layout) -> Outcome:
    cubes = session.lake.catalog.snapshot().cubes(layout.id)
    row = (layout.name, layout.kind, cubes.rows, cubes.files, cubes.bytes)
    return Outcome(session.engine.constant_rows(_BUILT, [row]), is_receipt=True)


def _find(namespace: Namespace, name: Name, on: Name | None, must_exist: bool) -> Layout | None:
    """Indexes of different tables may share a name, and then need ON."""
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
    return found[0] if found else None
