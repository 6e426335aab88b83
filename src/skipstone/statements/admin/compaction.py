"""SHOW FILES and SHOW LAYOUTS; CHECKPOINT, OPTIMIZE and the compaction job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from skipstone.common.identifiers import DEFAULT_SCHEMA, HIVE_DEFAULT, Name, fold_case
from skipstone.engine.private_api import Params
from skipstone.errors import Error, ProgrammingError, did_you_mean
from skipstone.maintain.compaction.policy import FULL, STRATEGIES
from skipstone.maintain.rekey import rotate_if_due
from skipstone.model.schema.definitions import Table, View
from skipstone.model.schema.partitions import partition_name
from skipstone.model.state.cube import Cube
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import TableData
from skipstone.model.values.types import BIGINT, DOUBLE, VARCHAR
from skipstone.read.visibility import may_see_dead_values, require_admin
from skipstone.sql.ast_statements import (
    Checkpoint,
    Optimize,
    PartitionFieldSpec,
    ShowFiles,
    ShowLayouts,
)
from skipstone.statements.context.transaction_context import StatementResult, TransactionContext
from skipstone.statements.ddl.external import catch_up_all, maintainable
from skipstone.statements.ddl.partitions import chosen
from skipstone.table.caches.summary_files import summary_path

_FILES = {
    **dict.fromkeys(("layout", "cube", "partition", "path"), VARCHAR),
    **dict.fromkeys(("rows", "bytes"), BIGINT),
}
_LAYOUTS = {
    **dict.fromkeys(("table", "layout", "order"), VARCHAR),
    **dict.fromkeys(("runs", "cubes", "files", "rows", "dead_rows", "pending_rows"), BIGINT),
    "bytes": BIGINT,
    "run_rows": VARCHAR,
    "write_amplification": DOUBLE,
}


def show_files(
    session: TransactionContext, statement: ShowFiles, params: Params
) -> StatementResult:
    lake, snapshot, table = session.lake, session.seen, _stored(session, statement.table)
    contents = snapshot.contents(table)

    def partition_of(cube: Cube) -> str | None:
        is_shown = contents.dead.live_in(cube) or may_see_dead_values(session.rights)
        return (is_shown and partition_name(table, cube.partition)) or None

    rows = [
        (layout.name, cube.id, partition, lake.shown(file.path), file.rows, file.bytes)
        for layout in snapshot.definitions.layouts(table)
        for cube in contents.cubes(layout.id).cubes
        for partition in [partition_of(cube)]
        for file in lake.files(cube)
    ]
    rows += (
        (
            index.name,
            cube.id,
            partition_of(cube),
            lake.shown(summary_path(summary.id)),
            cube.rows,
            summary.size,
        )
        for index in snapshot.definitions.summaries(table)
        for cube in contents.own.cubes
        if (summary := contents.summaries.get(index.id, {}).get(cube.id))
    )
    return session.report(_FILES, rows)


def show_layouts(
    session: TransactionContext, statement: ShowLayouts, params: Params
) -> StatementResult:
    snapshot = session.seen
    rows = [
        _summary(layout, snapshot.contents(table))
        for table in _tables(session, statement.table)
        for layout in snapshot.definitions.layouts(table)
    ]
    return session.report(_LAYOUTS, rows)


def checkpoint(
    session: TransactionContext, statement: Checkpoint, params: Params
) -> StatementResult:
    session.check_lone("CHECKPOINT")
    for table in session.snapshot.definitions.tables:
        session.workspace.upkeep.flush(table)
    return StatementResult()


def optimize(session: TransactionContext, statement: Optimize, params: Params) -> StatementResult:
    session.check_lone("OPTIMIZE")
    rotate_if_due(session.lake)
    tables = _tables(session, statement.table)
    for table in tables if statement.table else maintainable(session, tables):
        catch_up_all(session, [table])
        session.workspace.upkeep.optimize(table, chosen(session, table, statement.partition))
    session.workspace.view_upkeep.refresh(_views(session, tables, not statement.table), FULL)
    return StatementResult()


def compact(
    session: TransactionContext,
    database: str | None,
    name: Name | None,
    partition: Mapping[str, object],
    strategy: str,
) -> StatementResult:
    """A table that fails does not keep the others from their turn."""
    session.check_lone("Compaction")
    require_admin(session.rights)
    if strategy not in STRATEGIES:
        raise ProgrammingError(
            f'Unknown strategy "{strategy}". Choose from {", ".join(STRATEGIES)}.'
        )
    if partition and name is None:
        raise ProgrammingError("A partition belongs to a table. Name the table too.")
    tables = _tables(session, name, database)
    rotate_if_due(session.lake)
    values = tuple(
        (PartitionFieldSpec(str(field)), None if value is None else str(value))
        for field, value in partition.items()
    )
    commits, failures = 0, []
    for table in tables if name else maintainable(session, tables):
        choice = chosen(session, table, values)
        try:
            catch_up_all(session, [table])
            commits += session.workspace.upkeep.compact(table, choice, STRATEGIES[strategy])
        except Error as error:
            failures.append(error)
    for view in _views(session, tables, not (name or database)):
        try:
            commits += session.workspace.view_upkeep.refresh([view], STRATEGIES[strategy])
        except Error as error:
            failures.append(error)
    if failures:
        raise failures[0]
    return StatementResult(rowcount=commits)


def _stored(session: TransactionContext, name: Name) -> Table:
    """A table, or the store of a materialized view."""
    view = None if session.namespace.is_private(name) else session.namespace.find(name)
    if isinstance(view, View) and view.materialization and not view.store:
        raise ProgrammingError(f'Materialized view "{view.name}" has no stored rows.')
    return (isinstance(view, View) and view.store) or session.namespace.table(name)


def _views(session: TransactionContext, tables: Sequence[Table], are_all: bool) -> list[View]:
    """The materialized views that read these tables, or have them for their stores."""
    definitions = session.snapshot.definitions
    ids = {view.id for table in tables for view in definitions.views_of(table)}
    ids |= {table.id for table in tables}
    return [view for view in definitions.materialized if are_all or view.id in ids]


def _tables(
    session: TransactionContext, name: Name | None, schema: str | None = None
) -> list[Table]:
    definitions = session.snapshot.definitions
    if schema is None:
        return [_stored(session, name)] if name else session.readable(definitions.tables)
    if fold_case(schema) == HIVE_DEFAULT:
        schema = DEFAULT_SCHEMA
    if fold_case(schema) not in definitions.schemas:
        hint = did_you_mean(schema, (each.name for each in definitions.schemas.values()))
        raise ProgrammingError(f'Schema "{schema}" does not exist.{hint}')
    if name:
        is_qualified = len(name) > 1 and fold_case(name[-2]) == fold_case(schema)
        return [session.namespace.table(name if is_qualified else (schema, *name))]
    return [table for table in definitions.tables if fold_case(table.schema) == fold_case(schema)]


def _summary(layout: Layout, contents: TableData) -> tuple[object, ...]:
    cubes = contents.cubes(layout.id)
    partitions = ([c for c in each.cubes if c.rows] for each in cubes.partitions.values())
    runs = max(partitions, key=len, default=[])
    covered = sum(cube.ids_below(cube.end_row) for cube in cubes.cubes)
    written = sum(cube.rows_written for cube in cubes.cubes)
    return (
        layout.table.name, layout.name, layout.kind and f"{layout.kind} on {layout.key_text}",
        len(runs), sum(cube.rows > 0 for cube in cubes.cubes), cubes.files, cubes.rows,
        sum(map(contents.dead.count_in, cubes.cubes)), contents.next_row - covered, cubes.bytes,
        ", ".join(str(cube.rows) for cube in runs), written / covered if covered else None,
    )  # fmt: skip
