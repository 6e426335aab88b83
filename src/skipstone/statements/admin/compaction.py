"""Handlers of SHOW FILES, SHOW LAYOUTS, CHECKPOINT and OPTIMIZE, and `Connection.compact`.

The two SHOWs report how tables are stored. The others have the `Compactor` flush logs and merge
cubes, in commits of its own, so they cannot run inside a transaction.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from skipstone.common.identifiers import DEFAULT_SCHEMA, HIVE_DEFAULT, Name, fold_case
from skipstone.errors import Error, ProgrammingError, did_you_mean
from skipstone.maintain.compaction.policy import FULL, STRATEGIES
from skipstone.maintain.rekey import rotate_if_due
from skipstone.model.schema.definitions import Table, View
from skipstone.model.schema.partitions import partition_name
from skipstone.model.state.cube import Cube
from skipstone.model.state.layout import Layout
from skipstone.model.state.name_resolution import Namespace
from skipstone.model.state.snapshot import Snapshot, TableData
from skipstone.model.values.types import BIGINT, DOUBLE, VARCHAR
from skipstone.read.visibility import may_see_deleted_values, readable, require_admin
from skipstone.sql.ast_statements import (
    Checkpoint,
    Optimize,
    PartitionFieldSpec,
    ShowFiles,
    ShowLayouts,
)
from skipstone.sql.lexer.parameters import Params
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.external import maintainable, record_all_source_changes
from skipstone.statements.ddl.partitions import partition_choice
from skipstone.statements.results import StatementResult, report
from skipstone.statements.tuning.self_tuning import run_round
from skipstone.table.caches.summary_files import summary_path

_FILES_COLUMNS = {
    **dict.fromkeys(("layout", "cube", "partition", "path"), VARCHAR),
    **dict.fromkeys(("rows", "bytes"), BIGINT),
}
_LAYOUTS_COLUMNS = {
    **dict.fromkeys(("table", "layout", "order"), VARCHAR),
    **dict.fromkeys(("runs", "cubes", "files", "rows", "dead_rows", "pending_rows"), BIGINT),
    "bytes": BIGINT,
    "run_rows": VARCHAR,
    "write_amplification": DOUBLE,
}


def show_files(
    context: TransactionContext, statement: ShowFiles, params: Params
) -> StatementResult:
    """List the files of a table's layouts and summaries.

    If all of a cube's rows are deleted, its partition value is shown only to admins and to the
    lake's local owner, since it reveals a value of those rows.
    """
    lake = context.lake
    snapshot = context.query_snapshot
    table = stored_table(context.namespace, statement.table)
    table_data = snapshot.table_data(table)

    def partition_of(cube: Cube) -> str | None:
        is_shown = table_data.deleted.live_in(cube) or may_see_deleted_values(context.privileges)
        return (is_shown and partition_name(table, cube.partition)) or None

    rows = [
        (layout.name, cube.id, partition, lake.display_path(file.path), file.rows, file.bytes)
        for layout in snapshot.definitions.layouts(table)
        for cube in table_data.cubes(layout.id).cubes
        for partition in [partition_of(cube)]
        for file in lake.files(cube)
    ]
    rows += (
        (
            index.name,
            cube.id,
            partition_of(cube),
            lake.display_path(summary_path(summary.id)),
            cube.rows,
            summary.size,
        )
        for index in snapshot.definitions.summaries(table)
        for cube in table_data.own_cubes.cubes
        if (summary := table_data.summaries.get(index.id, {}).get(cube.id))
    )
    return report(context.engine, _FILES_COLUMNS, rows)


def show_layouts(
    context: TransactionContext, statement: ShowLayouts, params: Params
) -> StatementResult:
    snapshot = context.query_snapshot
    rows = [
        _layout_row(layout, snapshot.table_data(table))
        for table in _tables(context, statement.table)
        for layout in snapshot.definitions.layouts(table)
    ]
    return report(context.engine, _LAYOUTS_COLUMNS, rows)


def checkpoint(
    context: TransactionContext, statement: Checkpoint, params: Params
) -> StatementResult:
    """Flush every table's log into cubes."""
    context.check_autocommit("CHECKPOINT")
    for table in context.snapshot.definitions.tables:
        context.connection_state.compactor.flush(table)
    return StatementResult()


def optimize(context: TransactionContext, statement: Optimize, params: Params) -> StatementResult:
    """Compact tables fully, and refresh the materialized views that read them."""
    context.check_autocommit("OPTIMIZE")
    rotate_if_due(context.lake)
    tables = _tables(context, statement.table)
    for table in tables if statement.table else maintainable(context, tables):
        record_all_source_changes(context, [table])
        context.connection_state.compactor.optimize(
            table, partition_choice(context.engine, table, statement.partition)
        )
    context.connection_state.auto_refresher.refresh(
        _views_to_refresh(context.snapshot, tables, not statement.table), FULL
    )
    return StatementResult()


def compact(
    context: TransactionContext,
    database: str | None,
    name: Name | None,
    partition: Mapping[str, object],
    strategy: str,
) -> StatementResult:
    """Compact tables, refresh their views, and tune them. `rowcount` is the number of commits.

    A table or view that fails does not stop the others. The first failure is raised at the end.

    Args:
        database: A schema, to compact only its tables.
        name: A table, to compact only that.
        partition: Values of that table's partition fields, to compact only such partitions.
    """
    context.check_autocommit("Compaction")
    require_admin(context.privileges)
    if strategy not in STRATEGIES:
        raise ProgrammingError(
            f'Unknown strategy "{strategy}". Choose from {", ".join(STRATEGIES)}.'
        )
    if partition and name is None:
        raise ProgrammingError("A partition belongs to a table. Name the table too.")
    tables = _tables(context, name, database)
    rotate_if_due(context.lake)
    values = tuple(
        (PartitionFieldSpec(str(field)), None if value is None else str(value))
        for field, value in partition.items()
    )
    commits, failures = 0, []
    for table in tables if name else maintainable(context, tables):
        choice = partition_choice(context.engine, table, values)
        try:
            record_all_source_changes(context, [table])
            commits += context.connection_state.compactor.compact(
                table, choice, STRATEGIES[strategy]
            )
        except Error as error:
            failures.append(error)
    for view in _views_to_refresh(context.snapshot, tables, not (name or database)):
        try:
            commits += context.connection_state.auto_refresher.refresh([view], STRATEGIES[strategy])
        except Error as error:
            failures.append(error)
    try:
        commits += 0 if partition else run_round(context.connection_state, tables)
    except Error as error:
        failures.append(error)
    context.connection_state.auto_vacuum.finish_round()
    if failures:
        raise failures[0]
    return StatementResult(rowcount=commits)


def stored_table(namespace: Namespace, name: Name) -> Table:
    """Return the table of that name or, for a materialized view, the table that has its rows."""
    view = None if namespace.is_temporary(name) else namespace.find(name)
    if isinstance(view, View) and view.materialization and not view.backing_table:
        raise ProgrammingError(f'Materialized view "{view.name}" has no stored rows.')
    return (isinstance(view, View) and view.backing_table) or namespace.table(name)


def _views_to_refresh(snapshot: Snapshot, tables: Sequence[Table], are_all: bool) -> list[View]:
    """Return the materialized views that read these tables, or store their rows in them.

    With `are_all`, return every materialized view.
    """
    definitions = snapshot.definitions
    ids = {view.id for table in tables for view in definitions.views_of(table)}
    ids |= {table.id for table in tables}
    return [view for view in definitions.materialized if are_all or view.id in ids]


def _tables(
    context: TransactionContext, name: Name | None, schema: str | None = None
) -> list[Table]:
    """Return the named table; or else all tables of the schema, or all that the user may read."""
    definitions = context.snapshot.definitions
    if schema is None:
        return (
            [stored_table(context.namespace, name)]
            if name
            else readable(context.privileges, definitions.tables, context.snapshot.definitions)
        )
    if fold_case(schema) == HIVE_DEFAULT:
        schema = DEFAULT_SCHEMA
    if fold_case(schema) not in definitions.schemas:
        hint = did_you_mean(schema, (each.name for each in definitions.schemas.values()))
        raise ProgrammingError(f'Schema "{schema}" does not exist.{hint}')
    if name:
        is_qualified = len(name) > 1 and fold_case(name[-2]) == fold_case(schema)
        return [context.namespace.table(name if is_qualified else (schema, *name))]
    return [table for table in definitions.tables if fold_case(table.schema) == fold_case(schema)]


def _layout_row(layout: Layout, table_data: TableData) -> tuple[object, ...]:
    """Return a layout's row of SHOW LAYOUTS.

    Its `runs` are the non-empty cubes of the partition that has the most of them.
    """
    cubes = table_data.cubes(layout.id)
    partitions = ([c for c in each.cubes if c.rows] for each in cubes.partitions.values())
    runs = max(partitions, key=len, default=[])
    covered = sum(cube.ids_below(cube.end_row) for cube in cubes.cubes)
    written = sum(cube.rows_written for cube in cubes.cubes)
    return (
        layout.table.name, layout.name, layout.kind and f"{layout.kind} on {layout.key_text}",
        len(runs), sum(cube.rows > 0 for cube in cubes.cubes), cubes.files, cubes.rows,
        sum(map(table_data.deleted.count_in, cubes.cubes)), table_data.next_row - covered,
        cubes.bytes,
        ", ".join(str(cube.rows) for cube in runs), written / covered if covered else None,
    )  # fmt: skip
