"""Statements on partitions: SHOW PARTITIONS, and dropping or overwriting some.

A partition has no definition of its own. It exists while it has live rows, and dropping it deletes
them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pyroaring import BitMap64

from skipstone.common.identifiers import fold_case
from skipstone.engine.engine import Engine
from skipstone.errors import ConflictError, DataError, ProgrammingError, did_you_mean
from skipstone.model.schema.definitions import PartitionField, Table
from skipstone.model.schema.partitions import (
    PERIODS,
    Partition,
    PartitionFilter,
    field_name,
    matches_filter,
    partition_name,
)
from skipstone.model.state.change import Change
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.values.sort_keys import TypeFamily, sort_key_codec
from skipstone.model.values.types import VARCHAR
from skipstone.sql.ast_statements import PartitionFieldSpec, PartitionValues, ShowPartitions
from skipstone.sql.codegen.partition_expressions import by_partition, field_text
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.quoting import literal
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.results import StatementResult, report, row_count
from skipstone.table.scan.partition_ids import live_ids
from skipstone.table.scan.scanner import Scanner
from skipstone.write.lossless_cast import cast_unchanged
from skipstone.write.row_changes import PendingRows, rebase_ids, row_change
from skipstone.write.row_writer import RowWriter
from skipstone.write.transaction import check_unchanged


def show_partitions(
    context: TransactionContext, statement: ShowPartitions, params: Params
) -> StatementResult:
    table = context.namespace.table(statement.table)
    _check_partitioned(table)
    context.note_read(table)
    with context.engine.cursor() as cursor:
        partitions = live_ids(context.lake, cursor, table, context.snapshot.table_data(table))
    choice = partition_choice(context.engine, table, statement.partition)
    ordered = sorted(
        (p for p in partitions if matches_filter(p, choice)),
        key=lambda each: _listing_order(table, each),
    )
    return report(
        context.engine, {"partition": VARCHAR}, [(partition_name(table, p),) for p in ordered]
    )


def partition_choice(engine: Engine, table: Table, values: PartitionValues) -> PartitionFilter:
    """Return the partitions that a PARTITION (...) clause selects.

    The result maps the position of each named partition field to its value, as canonical text. It
    is empty, and so selects all partitions, if the clause is empty. A value of None is NULL.
    """
    if values:
        _check_partitioned(table)
    choice: dict[int, str | None] = {}
    for name, value in values:
        for at in _fields_named(table, name):
            text = (
                None
                if value is None
                else _canonical_value(engine, table, table.partition_by[at], value)
            )
            if choice.setdefault(at, text) != text:
                raise ProgrammingError(f'The partition field "{name.column}" is given twice.')
    return choice


def drop_partitions(
    context: TransactionContext, table: Table, named: Sequence[PartitionValues]
) -> StatementResult:
    """Delete all rows of the partitions. As in Hive, one that has no rows is no error."""
    choices = [partition_choice(context.engine, table, each) for each in named]
    before = context.snapshot
    _delete_partitions(
        context, "DROP PARTITION", table, lambda p: any(matches_filter(p, c) for c in choices)
    )
    return row_count(
        context.engine,
        before.table_data(table).live_rows - context.snapshot.table_data(table).live_rows,
    )


def has_rows(context: TransactionContext, table: Table, choice: PartitionFilter) -> bool:
    """Whether any of the chosen partitions has a live row."""
    context.note_read(table)
    with context.engine.cursor() as cursor:
        partitions = live_ids(context.lake, cursor, table, context.snapshot.table_data(table))
    return any(matches_filter(partition, choice) for partition in partitions)


def overwrite_partitions(
    context: TransactionContext, operation: str, rows: RowWriter, fixed: PartitionFilter
) -> None:
    """Delete the existing rows of the partitions that the new `rows` fall in.

    If `fixed` has a value for every partition field, that partition is emptied even with no new
    rows.
    """
    table = rows.table
    if len(fixed) == len(table.partition_by):
        _delete_partitions(
            context, operation, table, lambda partition: matches_filter(partition, fixed)
        )
        return
    with context.engine.cursor() as cursor:
        scanner = Scanner(context.lake, cursor)
        source = rows.query(scanner)
        found = cursor.run(by_partition(table, source)) if source else []
    _delete_partitions(
        context, operation, table, {tuple(partition) for (partition,) in found}.__contains__
    )


def _delete_partitions(
    context: TransactionContext,
    operation: str,
    table: Table,
    is_selected: Callable[[Partition], bool],
) -> None:
    """Delete all rows of the partitions for which `is_selected` is true."""
    transaction = context.transaction

    def selected_ids(snapshot: Snapshot) -> BitMap64:
        with context.engine.cursor() as cursor:
            ids = live_ids(context.lake, cursor, table, snapshot.table_data(table))
        return BitMap64().union(*(ids[each] for each in ids if is_selected(each)))

    seen_ids, committed_rows = (
        selected_ids(context.snapshot),
        transaction.first_provisional_id(table),
    )
    next_row = context.snapshot.table_data(table).next_row

    def pending_op(snapshot: Snapshot) -> Change | None:
        """Find the rows again, and conflict if others have changed them.

        Only an autocommit statement that has not read the table may delete rows that it never saw.
        """
        check_unchanged(snapshot, table)
        ids = seen_ids if snapshot is transaction.snapshot else selected_ids(snapshot)
        shift = snapshot.table_data(table).next_row - next_row
        must_see_all = not context.is_autocommit or table.id in transaction.tables_read
        if must_see_all and ids != rebase_ids(seen_ids, committed_rows, shift):
            raise ConflictError(
                f'Another transaction has written to the same partitions of "{table.name}".'
            )
        return row_change(operation, table, snapshot, PendingRows(), ids)

    context.transaction.apply(pending_op, always=True)


def _check_partitioned(table: Table) -> None:
    if not table.partition_by:
        raise ProgrammingError(f'Table "{table.name}" is not partitioned.')


def _listing_order(table: Table, partition: Partition) -> list[tuple[bool, float, str]]:
    """Return a sort key for listing partitions: numbers by their value, and NULL last."""
    order = []
    for field, text in zip(table.partition_by, partition, strict=True):
        space = sort_key_codec(table.columns_by_id[field.column_id].type)
        is_number = space is not None and space.family in (TypeFamily.NUMBER, TypeFamily.FLOAT)
        order.append((text is None, float(text) if text and is_number else 0, text or ""))
    return order


def _fields_named(table: Table, name: PartitionFieldSpec) -> list[int]:
    """Return the positions of the partition fields of this name (`ts_day`), or on this column."""
    fields, wanted = list(enumerate(table.partition_by)), fold_case(name.column)
    names = [field_name(table, field) for _, field in fields]
    found = [at for at, _ in fields if fold_case(names[at]) == wanted and not name.period] or [
        at
        for at, field in fields
        if fold_case(table.columns_by_id[field.column_id].name) == wanted
        and name.period in (None, field.period)
    ]
    if not found:
        raise ProgrammingError(
            f'Table "{table.name}" is partitioned by {", ".join(names)}; not by "{name.column}".'
            + did_you_mean(name.column, names)
        )
    return found


def _canonical_value(engine: Engine, table: Table, field: PartitionField, value: str) -> str:
    """Return the canonical text of a partition value that the user gave.

    A period, such as a day, is given as SHOW PARTITIONS shows it, or by any time within it.
    """
    column = table.columns_by_id[field.column_id]
    text = field_text(
        field, column, f"CAST({cast_unchanged('v', VARCHAR, column)} AS {column.type.text})"
    )
    if field.period:
        date_format = literal(PERIODS[field.period])
        text = f"coalesce(strftime(try_strptime(v, {date_format}), {date_format}), {text})"
    try:
        with engine.cursor() as cursor:
            return str(cursor.run(f"SELECT {text} FROM (SELECT ? AS v)", [value])[0][0])
    except DataError:
        raise ProgrammingError(
            f'"{value}" is no value of the partition field "{field_name(table, field)}".'
        ) from None
