"""How new rows join a table: appended, upserted, or replacing some partitions or all rows.

`WriteTarget` carries out each mode. `PartitionedTarget` derives one from Hive's OVERWRITE and
PARTITION clauses.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from skipstone.errors import ProgrammingError
from skipstone.model.schema.definitions import Column, PartitionField, Table
from skipstone.model.schema.partitions import PartitionFilter
from skipstone.sql.ast_statements import PartitionSpec
from skipstone.sql.quoting import identifier, literal, subquery
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.partitions import has_rows, overwrite_partitions, partition_choice
from skipstone.statements.ddl.replace_table import for_new_generation, start_generation
from skipstone.statements.results import StatementResult, row_count
from skipstone.table.upsert.merge_policy import MergePolicy, merge_policy_for
from skipstone.write.coercion import columns_named
from skipstone.write.row_writer import RowWriter
from skipstone.write.upsert import add_rows

UPSERT, OVERWRITE, OVERWRITE_PARTITIONS = "UPSERT", "OVERWRITE", "OVERWRITE PARTITIONS"


@dataclass(frozen=True)
class WriteTarget:
    """A table, and the mode in which one write adds rows to it.

    Get a row writer from `start`, give it the rows, and pass it to `finish`.

    Attributes:
        operation: UPSERT, OVERWRITE or OVERWRITE_PARTITIONS. Any other word means an append. It is
            also what SHOW HISTORY shows.
        fixed: The partition values that the statement names, for OVERWRITE_PARTITIONS.
        optional: The columns that some of the rows omit, and others have.
    """

    context: TransactionContext
    operation: str
    table: Table
    fixed: PartitionFilter = field(default_factory=dict)
    optional: Sequence[Column] = ()

    def merge_policy(self, given: Sequence[Column] | None) -> MergePolicy | None:
        """Return how rows that share a primary key are resolved, or None if there is no such key.

        Args:
            given: The columns that the new rows have. None means all.
        """
        verb = UPSERT if self.operation == UPSERT else None
        policy = merge_policy_for(self.table, verb, given, self.optional)
        return (
            replace(policy, evicts_old=True)
            if policy and self.operation == OVERWRITE_PARTITIONS
            else policy
        )

    def start(self, given: Sequence[Column] | None) -> RowWriter:
        """Return a writer for rows that have the `given` columns; None means all."""
        table = for_new_generation(self.table) if self.operation == OVERWRITE else self.table
        return self.context.row_writer(table, self.merge_policy(given), may_log=table is self.table)

    def finish(self, rows: RowWriter) -> int:
        """Add the writer's rows to the transaction, and return how many it was given."""
        context, operation = self.context, self.operation
        if operation == OVERWRITE:
            return start_generation(context, operation, self.table, rows.table, rows)
        if operation == OVERWRITE_PARTITIONS:
            overwrite_partitions(context, operation, rows, self.fixed)
        return add_rows(operation, rows).input_rows

    def report(self, rows: RowWriter) -> StatementResult:
        """Finish, and return the count as the statement's result."""
        return row_count(self.context.engine, self.finish(rows))


@dataclass(frozen=True)
class PartitionedTarget:
    """The target of Hive's INSERT or LOAD DATA, whose PARTITION clause may supply columns.

    For `PARTITION (year = 2024, month)`, `year` is fixed, and `month` is the last of the given
    columns.

    Attributes:
        given: The columns that the rows have, in their order.
        fixed: The columns that the clause gives a value.
        constants: The SQL of those values.
    """

    target: WriteTarget
    given: Sequence[Column]
    fixed: Sequence[Column]
    constants: Sequence[str]

    def with_fixed_columns(self, query: str) -> str:
        """Return the query with the fixed columns added at the end."""
        pairs = zip(self.constants, self.fixed, strict=True)
        items = "".join(f", {value} AS {identifier(column.name)}" for value, column in pairs)
        return f"SELECT *{items} FROM {subquery(query)}" if items else query

    @staticmethod
    def from_spec(
        context: TransactionContext,
        operation: str,
        table: Table,
        destination: PartitionSpec,
        listed: Sequence[str] | None = None,
    ) -> PartitionedTarget | None:
        """Return the target, or None if IF NOT EXISTS finds that the partition has rows.

        Args:
            listed: The statement's list of columns, if it has one.
        """
        context.transaction.check_writable()
        choice = partition_choice(context.engine, table, destination.fixed)
        fixed_names = [name.column for name, _ in destination.fixed]
        named = columns_named(table, [*fixed_names, *destination.dynamic])
        for column in named:
            if PartitionField(column.id) not in table.partition_by:
                raise ProgrammingError(
                    f'Table "{table.name}" is not partitioned by the values of "{column.name}".'
                )
        fixed, last = named[: len(fixed_names)], named[len(fixed_names) :]
        first = (
            [c for c in table.writable_columns if c not in named]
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
