"""The analysis of time travel: `t AT (...)` and `changes(...)`, which read earlier versions.

`t AT (...)` reads a table as it was at one version or time. `changes(...)` gives the rows that were
deleted and inserted between two versions. Both become ordinary table references that carry a
snapshot of their own. The caller supplies the `TimeTravelResolver` that loads those snapshots.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, NoReturn, Protocol

from pyroaring import BitMap64

from skipstone.common.identifiers import fold_case
from skipstone.errors import NotSupportedError
from skipstone.model.schema.definitions import Column, Table
from skipstone.model.state.change import Change, MetadataEntry
from skipstone.model.state.deletion_vectors import DeletionVector
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.analysis import scopes
from skipstone.plan.analysis.scopes import Outputs
from skipstone.plan.analysis.sql_template import TemplatePart
from skipstone.plan.analysis.table_refs import TableRef
from skipstone.plan.expr.constants import ConstantExpr
from skipstone.plan.expr.duckdb_ast import UnplannableError

CHANGES = "changes"
_CHANGE = "_change"
_INTEGERS = frozenset({
    "tinyint", "smallint", "integer", "bigint", "hugeint", "utinyint", "usmallint", "uinteger",
    "ubigint",
})  # fmt: skip


class TableVersion(NamedTuple):
    """A table as it was at one version."""

    table: Table
    snapshot: Snapshot


class TimeTravelResolver(Protocol):
    """Finds the versions that a query names in AT and changes().

    An argument is None where the query has an expression that is not constant.
    """

    def at(self, table: Table, unit: str, moment: ConstantExpr | None) -> TableVersion:
        """Return the table as it was at `moment`. `unit` is VERSION or TIMESTAMP."""

    def changes(
        self, arguments: Sequence[ConstantExpr | None]
    ) -> tuple[TableVersion | None, TableVersion]:
        """Return the table at both ends of a call of changes().

        The first is None if the table did not exist yet.
        """


class NoTimeTravel:
    """The resolver for analyses that cannot load earlier versions. Time travel is unplannable."""

    def at(self, *_: object) -> NoReturn:
        raise UnplannableError("it reads an earlier version")

    changes = at


def changes_subquery(
    before: TableVersion | None, after: TableVersion
) -> tuple[list[TemplatePart], Outputs]:
    """Return the subquery that stands for changes(), and its columns.

    It gives the rows to delete from `before`, and those to insert, to get `after`. Each side is an
    ordinary table reference, to a made-up snapshot in which all other rows are deleted. So both are
    pruned as any scan is.

    Say that `before` has the row ids 0 to 9, and then 3 is deleted, 10 and 11 are added, and 11 is
    deleted. The "delete" side has only row 3, and the "insert" side only row 10. If all rows were
    replaced in between, the ids do not compare, and each side has all its rows.
    """
    if _CHANGE in after.table.columns_by_name:
        raise NotSupportedError(f'changes() cannot read a table with a column "{_CHANGE}".')
    if before and before.table.generation == after.table.generation:
        old, new = before.snapshot.table_data(before.table), after.snapshot.table_data(after.table)
        older_ids = BitMap64(range(old.next_row - old.later_rows))
        deleted = new.deleted.ids(before.snapshot.version) - old.deleted.ids()
        before = _with_deleted(before, BitMap64(range(old.next_row)) - deleted, after.table)
        after = _with_deleted(after, older_ids | new.deleted.ids(), after.table)

    for column in before.table.columns if before else ():
        _check_comparable(column, after.table.columns_by_name.get(fold_case(column.name)))

    parts: list[TemplatePart] = []
    sides = []
    for change, side in (("insert", after), ("delete", before)):
        if side is not None:
            reference = TableRef(side.table, side.table.columns, past_snapshot=side.snapshot)
            opening = " UNION ALL BY NAME " if parts else "("
            parts += [f"{opening}SELECT *, '{change}' AS {_CHANGE} FROM ", reference]
            sides.append(scopes.outputs_of(reference))
    has_one_schema = before is None or before.table.columns == after.table.columns
    outputs = scopes.union_outputs(sides) if has_one_schema else None
    return [*parts, ")"], outputs and [*outputs, scopes.OutputColumn(_CHANGE)]


def _check_comparable(old: Column, new: Column | None) -> None:
    """Refuse a column whose old and new types might not fit one result column without loss."""
    if new and old.type != new.type and not {old.type.id, new.type.id} <= _INTEGERS:
        raise NotSupportedError(
            f'Column "{new.name}" changed from {old.type.text} to {new.type.text} between these '
            "versions. Read each of them with AT."
        )


def _with_deleted(version: TableVersion, deleted: BitMap64, table: Table) -> TableVersion:
    """Return the version with exactly these row ids deleted, and under the definition `table`.

    Older rows can be read under a later definition, since they know their columns by id.
    """
    snapshot = version.snapshot
    vector = DeletionVector.from_ids(table.id, deleted, snapshot.version + 1)
    remove: list[MetadataEntry] = [version.table, *snapshot.table_data(table).deleted.vectors]
    add: list[MetadataEntry] = [table, vector] if deleted else [table]
    # An index may have been on a column that is gone.
    remove += (
        index for index in snapshot.definitions.indexes(table) if not index.is_valid_for(table)
    )
    return TableVersion(table, snapshot.after(Change("", add, remove), snapshot.version))
