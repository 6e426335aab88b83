"""SHOW PARTITIONS, the choice of some partitions, and dropping or overwriting them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pyroaring import BitMap64

from skipstone.common.identifiers import fold_case
from skipstone.engine.engine import Engine
from skipstone.engine.private_api import Params
from skipstone.errors import ConflictError, DataError, ProgrammingError, did_you_mean
from skipstone.model.schema.definitions import PartitionField, Table
from skipstone.model.schema.partitions import (
    PERIODS,
    Choice,
    Partition,
    field_name,
    is_chosen,
    partition_name,
)
from skipstone.model.state.change import Change
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.values.sort_keys import TypeFamily, key_space
from skipstone.model.values.types import VARCHAR
from skipstone.sql.ast_statements import PartitionFieldSpec, PartitionValues, ShowPartitions
from skipstone.sql.codegen.partition_expressions import by_partition, field_text
from skipstone.sql.quoting import literal
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.results import StatementResult, report, row_count
from skipstone.table.scan.partition_ids import live_ids
from skipstone.table.scan.scanner import Scanner
from skipstone.write.lossless_cast import cast_unchanged
from skipstone.write.row_changes import PendingRows, change_of, moved
from skipstone.write.row_writer import RowWriter
from skipstone.write.transaction import check_unchanged


def show_partitions(
    context: TransactionContext, statement: ShowPartitions, params: Params
) -> StatementResult:
    table = context.namespace.table(statement.table)
    _check_partitioned(table)
    context.has_read(table)
    with context.engine.cursor() as cursor:
        partitions = live_ids(context.lake, cursor, table, context.snapshot.table_data(table))
    choice = chosen(context.engine, table, statement.partition)
    ordered = sorted(
        (p for p in partitions if is_chosen(p, choice)), key=lambda each: _place(table, each)
    )
    return report(
        context.engine, {"partition": VARCHAR}, [(partition_name(table, p),) for p in ordered]
    )


def chosen(engine: Engine, table: Table, values: PartitionValues) -> Choice:
    if values:
        _check_partitioned(table)
    choice: dict[int, str | None] = {}
    for name, value in values:
        for at in _fields_named(table, name):
            text = None if value is None else _text(engine, table, table.partition_by[at], value)
            if choice.setdefault(at, text) != text:
                raise ProgrammingError(f'The partition field "{name.column}" is given twice.')
    return choice


def drop_partitions(
    context: TransactionContext, table: Table, named: Sequence[PartitionValues]
) -> StatementResult:
    """As in Hive, one that has no rows is passed over."""
    choices, before = [chosen(context.engine, table, each) for each in named], context.snapshot
    _empty(context, "DROP PARTITION", table, lambda p: any(is_chosen(p, c) for c in choices))
    return row_count(
        context.engine,
        before.table_data(table).live_rows - context.snapshot.table_data(table).live_rows,
    )


def has_rows(context: TransactionContext, table: Table, choice: Choice) -> bool:
    context.has_read(table)
    with context.engine.cursor() as cursor:
        partitions = live_ids(context.lake, cursor, table, context.snapshot.table_data(table))
    return any(is_chosen(partition, choice) for partition in partitions)


def overwrite_partitions(
    context: TransactionContext, operation: str, rows: RowWriter, fixed: Choice
) -> None:
    """Delete all rows of the partitions that these are for, or of the one that is `fixed`."""
    table = rows.table
    if len(fixed) == len(table.partition_by):
        _empty(context, operation, table, lambda partition: is_chosen(partition, fixed))
        return
    with context.engine.cursor() as cursor:
        scanner = Scanner(context.lake, cursor)
        source = rows.query(scanner)
        found = cursor.run(by_partition(table, source)) if source else []
    _empty(context, operation, table, {tuple(partition) for (partition,) in found}.__contains__)


def _empty(
    context: TransactionContext,
    operation: str,
    table: Table,
    is_doomed: Callable[[Partition], bool],
) -> None:
    transaction = context.transaction

    def doomed(snapshot: Snapshot) -> BitMap64:
        with context.engine.cursor() as cursor:
            ids = live_ids(context.lake, cursor, table, snapshot.table_data(table))
        return BitMap64().union(*(ids[each] for each in ids if is_doomed(each)))

    seen, settled = doomed(context.snapshot), transaction.settled_rows(table)
    next_row = context.snapshot.table_data(table).next_row

    def step(snapshot: Snapshot) -> Change | None:
        """Unseen rows of others may go only with a statement that takes no notice of any."""
        check_unchanged(snapshot, table)
        ids = seen if snapshot is transaction.snapshot else doomed(snapshot)
        shift = snapshot.table_data(table).next_row - next_row
        takes_notice = not context.is_autocommit or table.id in transaction.tables_read
        if takes_notice and ids != moved(seen, settled, shift):
            raise ConflictError(
                f'Another transaction has written to the same partitions of "{table.name}".'
            )
        return change_of(operation, table, snapshot, PendingRows(), ids)

    context.transaction.apply(step, always=True)


def _check_partitioned(table: Table) -> None:
    if not table.partition_by:
        raise ProgrammingError(f'Table "{table.name}" is not partitioned.')


def _place(table: Table, partition: Partition) -> list[tuple[bool, float, str]]:
    """Numbers go by their value, and NULL last."""
    places = []
    for field, text in zip(table.partition_by, partition, strict=True):
        space = key_space(table.columns_by_id[field.column_id].type)
        is_number = space is not None and space.family in (TypeFamily.NUMBER, TypeFamily.FLOAT)
        places.append((text is None, float(text) if text and is_number else 0, text or ""))
    return places


def _fields_named(table: Table, name: PartitionFieldSpec) -> list[int]:
    """By their own name, as in `ts_day`, or by their column's."""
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


def _text(engine: Engine, table: Table, field: PartitionField, value: str) -> str:
    """A period is given as it is shown, or by a time within it."""
    column = table.columns_by_id[field.column_id]
    text = field_text(
        field, column, f"CAST({cast_unchanged('v', VARCHAR, column)} AS {column.type.text})"
    )
    if field.period:
        form = literal(PERIODS[field.period])
        text = f"coalesce(strftime(try_strptime(v, {form}), {form}), {text})"
    try:
        with engine.cursor() as cursor:
            return str(cursor.run(f"SELECT {text} FROM (SELECT ? AS v)", [value])[0][0])
    except DataError:
        raise ProgrammingError(
            f'"{value}" is no value of the partition field "{field_name(table, field)}".'
        ) from None
