"""Where new rows go: after the table's, in the place of some partitions', or in that of all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from skipstone.errors import ProgrammingError
from skipstone.model.schema.definitions import Column, PartitionField, Table
from skipstone.model.schema.partitions import Choice
from skipstone.sql.ast_statements import PartitionSpec
from skipstone.sql.quoting import identifier, literal, subquery
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.partitions import chosen, has_rows, overwrite_partitions
from skipstone.statements.ddl.replace_table import renewed, start_generation
from skipstone.statements.results import StatementResult, row_count
from skipstone.table.upsert.merge_policy import MergePolicy, rule_for
from skipstone.write.coercion import columns_named
from skipstone.write.row_writer import RowWriter
from skipstone.write.upsert import add_rows

UPSERT, OVERWRITE, OVERWRITE_PARTITIONS = "UPSERT", "OVERWRITE", "OVERWRITE PARTITIONS"


@dataclass(frozen=True)
class WriteTarget:
    """`operation` is one of the above, or any other word for an append.

    `optional` are the columns that only some of the rows omit.
    """

    context: TransactionContext
    operation: str
    table: Table
    fixed: Choice = field(default_factory=dict)
    optional: Sequence[Column] = ()

    def rule(self, given: Sequence[Column] | None) -> MergePolicy | None:
        verb = UPSERT if self.operation == UPSERT else None
        rule = rule_for(self.table, verb, given, self.optional)
        return (
            replace(rule, evicts=True) if rule and self.operation == OVERWRITE_PARTITIONS else rule
        )

    def start(self, given: Sequence[Column] | None) -> RowWriter:
        table = renewed(self.table) if self.operation == OVERWRITE else self.table
        return self.context.new_rows(table, self.rule(given), may_log=table is self.table)

    def finish(self, rows: RowWriter) -> int:
        context, operation = self.context, self.operation
        if operation == OVERWRITE:
            return start_generation(context, operation, self.table, rows.table, rows)
        if operation == OVERWRITE_PARTITIONS:
            overwrite_partitions(context, operation, rows, self.fixed)
        return add_rows(operation, rows).given

    def report(self, rows: RowWriter) -> StatementResult:
        return row_count(self.context.engine, self.finish(rows))


@dataclass(frozen=True)
class PartitionedTarget:
    """For Hive's statements: rows have the `given` columns, and `constants` fill the `fixed`."""

    intake: WriteTarget
    given: Sequence[Column]
    fixed: Sequence[Column]
    constants: Sequence[str]

    def completed(self, query: str) -> str:
        pairs = zip(self.constants, self.fixed, strict=True)
        items = "".join(f", {value} AS {identifier(column.name)}" for value, column in pairs)
        return f"SELECT *{items} FROM {subquery(query)}" if items else query

    @staticmethod
    def of(
        context: TransactionContext,
        operation: str,
        table: Table,
        destination: PartitionSpec,
        listed: Sequence[str] | None = None,
    ) -> PartitionedTarget | None:
        """None if the partition is to be left as it is."""
        context.transaction.check_writable()
        choice = chosen(context.engine, table, destination.fixed)
        fixed_names = [name.column for name, _ in destination.fixed]
        named = columns_named(table, [*fixed_names, *destination.given])
        for column in named:
            if PartitionField(column.id) not in table.partition_by:
                raise ProgrammingError(
                    f'Table "{table.name}" is not partitioned by the values of "{column.name}".'
                )
        fixed, last = named[: len(fixed_names)], named[len(fixed_names) :]
        first = (
            [c for c in table.columns if c not in named]
            if listed is None
            else columns_named(table, listed)
        )
        constants = ["NULL" if value is None else literal(value) for _, value in destination.fixed]
        if destination.overwrites:
            operation = OVERWRITE_PARTITIONS if table.partition_by else OVERWRITE
        if destination.if_not_exists and (not choice or len(choice) < len(table.partition_by)):
            raise ProgrammingError("IF NOT EXISTS needs a value for each partition column.")
        if destination.if_not_exists and has_rows(context, table, choice):
            return None
        given = [*first, *(column for column in last if column not in first)]
        return PartitionedTarget(
            WriteTarget(context, operation, table, choice), given, fixed, constants
        )
