"""CREATE, ALTER, DROP and SHOW INDEX."""

from __future__ import annotations

from dataclasses import replace

from skipstone.engine.native import Params
from skipstone.errors import ConflictError, NotSupportedError, ProgrammingError, did_you_mean
from skipstone.index.registry import check_index
from skipstone.model.change import Change, Part
from skipstone.model.cube import Cube
from skipstone.model.definitions import Index, Table
from skipstone.model.index_tables import index_table
from skipstone.model.layout import Layout
from skipstone.model.names import Name, fold, new_id
from skipstone.model.namespace import Namespace
from skipstone.model.partitions import is_chosen
from skipstone.model.snapshot import Contents, Snapshot
from skipstone.model.summary import Summary
from skipstone.model.types import BIGINT, DOUBLE, VARCHAR
from skipstone.sql import statements as st
from skipstone.statements.creation import occupant
from skipstone.statements.index_definitions import define_index, handlers_options
from skipstone.statements.partitions import chosen
from skipstone.statements.session import Outcome, Session
from skipstone.write.transaction import check_unchanged

_REBUILD = "REBUILD INDEX"
_BUILT = {"index": VARCHAR, "kind": VARCHAR, "rows": BIGINT, "files": BIGINT, "bytes": BIGINT}
_SHOWN = {
    **dict.fromkeys(("idx_name", "tab_name", "col_names", "idx_tab_name"), VARCHAR),
    "idx_type": VARCHAR,
    "comment": VARCHAR,
    "bytes": BIGINT,
    "coverage": DOUBLE,
}


def create_index(session: Session, statement: st.CreateIndex, params: Params) -> Outcome:
    if statement.or_replace:
        raise NotSupportedError("An index cannot be replaced in one step. DROP INDEX first.")
    session.transaction.check_writable()
    table, name = session.namespace.table(statement.table), statement.name[-1]
    if fold(name) == fold(table.name):
        raise ProgrammingError("An index cannot have the name of its table.")
    if statement.if_not_exists and _namesake(session.snapshot, table, name):
        return Outcome()
    table = _flushed(session, statement.table)
    index, old = define_index(session, table, statement), _namesake(session.snapshot, table, name)
    if old and old == replace(index, id=old.id, inherited=True):
        index = replace(index, id=old.id)

    def step(snapshot: Snapshot) -> Change:
        check_unchanged(snapshot, table)
        if _namesake(snapshot, table, name) != old or (old and not old.inherited):
            raise ProgrammingError(f'Table "{table.name}" already has an index named "{name}".')
        gone = (
            [] if old is None else [old] if old.id == index.id else _parts_of(snapshot, table, old)
        )
        _check_free(snapshot.after(Change("", remove=gone), snapshot.version), table, index)
        return Change("CREATE INDEX", [index], gone)

    session.transaction.apply(step)
    session.rewriter.build(Layout.of_index(table, index), "CREATE INDEX")
    return _built(session, Layout.of_index(table, index))


def rebuild_index(session: Session, statement: st.RebuildIndex, params: Params) -> Outcome:
    """It ends a deferral, for the partitions that it names, and applies IDXPROPERTIES."""
    session.transaction.check_writable()
    table = _find(session.namespace, statement.name, statement.table)[0]
    _flushed(session, (table.schema, table.name))
    table, old = _find(session.namespace, statement.name, statement.table)
    choice, new = chosen(session, table, statement.partition), replace(old, only_for=None)
    if choice and not old.is_summary:
        raise NotSupportedError("A copy spans the partitions, so it is rebuilt as a whole.")
    if choice and old.only_for is not None:
        new = replace(old, only_for=tuple(dict.fromkeys([*old.only_for, tuple(choice.items())])))
    elif old.hive and not choice:
        options = handlers_options(old.kind, old.hive.properties)
        # Under a new id, so that no summary that was built otherwise can come back.
        new = new if options == old.options else replace(new, id=new_id(), options=options)
    _redefine(session, _REBUILD, table, old, new)
    layout = Layout.of_index(table, new)
    if layout.is_summary:
        cubes = session.snapshot.contents(table).own.cubes
        session.rewriter.summarize(
            layout, [c for c in cubes if is_chosen(c.partition, choice)], _REBUILD
        )
    else:
        session.rewriter.rebuild(layout, _REBUILD)
    return _built(session, layout)


def set_properties(session: Session, statement: st.SetIndexProperties, params: Params) -> Outcome:
    session.transaction.check_writable()
    table, index = _find(session.namespace, statement.name, statement.table)
    if index.hive is None:
        raise NotSupportedError(
            f'Index "{index.name}" was not created in Hive\'s form, so it has no IDXPROPERTIES.'
        )
    properties = {**index.hive.properties, **statement.properties}
    check_index(
        Layout.of_index(table, replace(index, options=handlers_options(index.kind, properties)))
    )
    new = replace(index, hive=replace(index.hive, properties=properties))
    _redefine(session, "ALTER INDEX", table, index, new)
    return Outcome()


def drop_index(session: Session, statement: st.Drop) -> None:
    session.transaction.check_writable()
    namespace = session.namespace
    if statement.if_exists and statement.table and not namespace.find(statement.table):
        return
    if statement.if_exists and not _named(namespace, statement.name, statement.table)[0]:
        return
    table, index = _find(namespace, statement.name, statement.table)

    def step(snapshot: Snapshot) -> Change:
        now = snapshot.definitions.by_id.get(index.id)
        if not isinstance(now, Index):
            raise ConflictError(f'Another transaction has dropped the index "{index.name}".')
        return Change("DROP INDEX", remove=_parts_of(snapshot, table, now))

    session.transaction.apply(step)


def show_indexes(session: Session, statement: st.ShowIndexes, params: Params) -> Outcome:
    definitions = session.snapshot.definitions
    tables = [session.namespace.table(statement.table)] if statement.table else definitions.tables
    shown = {each.index_id: each.name for each in definitions.index_tables}
    rows = []
    for table in tables:
        contents = session.snapshot.contents(table)
        for layout, index in zip(
            definitions.index_layouts(table), definitions.indexes(table), strict=True
        ):
            comment, total = index.hive and index.hive.comment, contents.live_rows
            names = (
                index.name,
                table.name,
                layout.key_text,
                shown.get(index.id),
                index.kind,
                comment,
            )
            coverage = (
                _covered_rows(layout, contents) / total if total else float(layout.is_kept_up())
            )
            rows.append((*names, _sizes(layout, contents)[2], coverage))
    return session.report(_SHOWN, rows)


def show_properties(session: Session, statement: st.ShowIndexProperties, params: Params) -> Outcome:
    index = _find(session.namespace, statement.name, statement.table)[1]
    found = dict(index.options)
    if hive := index.hive:
        found = {
            **hive.storage,
            **({"location": hive.location} if hive.location else {}),
            **hive.properties,
        }
    rows = [(name, str(value)) for name, value in found.items()]
    return session.report({"name": VARCHAR, "value": VARCHAR}, rows)


def explain(session: Session, explained: st.ExplainIndex, params: Params) -> Outcome:
    """It checks the statement, and says what that would do."""
    statement, namespace = explained.statement, session.namespace
    if isinstance(statement, st.ShowIndexes):
        owner = (
            f'table "{namespace.table(statement.table).name}"' if statement.table else "the lake"
        )
        text = f"Lists the indexes of {owner}, from the catalog."
    else:
        if isinstance(statement, st.CreateIndex):
            table = namespace.table(statement.table)
            index, verb = define_index(session, table, statement), "Creates"
        else:
            assert isinstance(statement, st.RebuildIndex)
            (table, index), verb = _find(namespace, statement.name, statement.table), "Rebuilds"
        keys, rows = (
            Layout.of_index(table, index).key_text,
            session.snapshot.contents(table).live_rows,
        )
        text = f"{verb} index {index.name} ({index.kind} on {keys}), over {rows:,} rows."
        text += " It is empty until REBUILD." * (verb == "Creates" and index.only_for is not None)
    columns = {"explain_key": VARCHAR, "explain_value": VARCHAR}
    return Outcome(session.engine.constant_rows(columns, [("index", text)]), is_text=True)


def _redefine(session: Session, operation: str, table: Table, old: Index, new: Index) -> None:
    def step(snapshot: Snapshot) -> Change | None:
        check_unchanged(snapshot, table)
        if snapshot.definitions.by_id.get(old.id) != old:
            raise ConflictError(f'Another transaction has dropped or altered "{old.name}".')
        gone = [old] if new.id == old.id else _parts_of(snapshot, table, old)
        return None if new == old else Change(operation, [new], gone)

    session.transaction.apply(step, always=True)


def _check_free(snapshot: Snapshot, table: Table, index: Index) -> None:
    shown = index_table(table, index)
    if shown and (other := occupant(snapshot, shown.schema, shown.name, "", if_not_exists=True)):
        raise ProgrammingError(f'The name "{other.name}" is in use. IN TABLE can give another.')
    others = (each for other in snapshot.definitions.indexes(table) for each in other.computed)
    known = {each.column.id: each.sql for each in others}
    for each in index.computed:
        if known.setdefault(each.column.id, each.sql) != each.sql:
            raise NotSupportedError(
                f"{each.column.name} has the checksum of another key. Write it otherwise."
            )


def _flushed(session: Session, name: Name) -> Table:
    """An index is built from cubes, so a lone statement first has the log turned into one."""
    table, transaction = session.namespace.table(name), session.transaction
    if session.is_lone and not transaction.holds_lock and session.snapshot.contents(table).log:
        session.upkeep.flush(table)
        transaction.restart(session.lake.catalog.snapshot())
    return session.namespace.table(name)


def _namesake(snapshot: Snapshot, table: Table, name: str) -> Index | None:
    indexes = snapshot.definitions.indexes(table)
    return next((index for index in indexes if fold(index.name) == fold(name)), None)


def _parts_of(snapshot: Snapshot, table: Table, index: Index) -> list[Part]:
    return [index, *snapshot.contents(table).parts_of_index(index.id)]


def _summed_up(index: Layout, contents: Contents) -> list[tuple[Cube, Summary]]:
    summaries = contents.summaries.get(index.id, {})
    return [(cube, summaries[cube.id]) for cube in contents.own.cubes if cube.id in summaries]


def _covered_rows(index: Layout, contents: Contents) -> int:
    if index.is_summary:
        return sum(contents.dead.live_in(cube) for cube, _ in _summed_up(index, contents))
    return contents.dead.live_between(0, contents.cubes(index.id).end_row)


def _sizes(index: Layout, contents: Contents) -> tuple[int, int, int]:
    """Its rows, files and bytes."""
    if index.is_summary:
        pairs = _summed_up(index, contents)
        return sum(cube.rows for cube, _ in pairs), len(pairs), sum(each.size for _, each in pairs)
    cubes = contents.cubes(index.id)
    return cubes.rows, cubes.files, cubes.bytes


def _built(session: Session, layout: Layout) -> Outcome:
    row = (layout.name, layout.kind, *_sizes(layout, session.snapshot.contents(layout.table)))
    return Outcome(session.engine.constant_rows(_BUILT, [row]), is_receipt=True)


def _named(
    namespace: Namespace, name: Name, on: Name | None
) -> tuple[list[tuple[Table, Index]], list[str]]:
    """The indexes of that name, and the names of all that it might have meant."""
    definitions = namespace.definitions
    tables: list[Table] = [namespace.table(on)] if on else definitions.tables
    tables = [table for table in tables if on or namespace.find((*name[:-1], table.name)) is table]
    pairs = [(table, index) for table in tables for index in definitions.indexes(table)]
    found = [(table, index) for table, index in pairs if fold(index.name) == fold(name[-1])]
    return found, [index.name for _, index in pairs]


def _find(namespace: Namespace, name: Name, on: Name | None) -> tuple[Table, Index]:
    """Indexes of different tables may share a name, and then need ON."""
    found, names = _named(namespace, name, on)
    if len(found) > 1:
        owners = " and ".join(f'"{table.name}"' for table, _ in found)
        raise ProgrammingError(f'{owners} each have an index "{name[-1]}". Add ON and the table.')
    if not found:
        hint = did_you_mean(name[-1], names)
        raise ProgrammingError(f'Index "{".".join(name)}" does not exist.{hint}')
    return found[0]
