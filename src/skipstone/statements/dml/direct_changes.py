"""Changes a few rows that a direct lookup finds: by UPDATE, DELETE or ON CONFLICT DO UPDATE.

The rows come from decoded blocks, so no file is scanned. If all their new values are constants that
need no cast, DuckDB is not used at all. Each function returns None to leave the work to the usual
path, which also raises any error.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa
from pyroaring import BitMap64

from skipstone.common.identifiers import fold_case
from skipstone.engine.python_values import uuid_texts
from skipstone.model.schema.definitions import ROW_ID, Column, Table
from skipstone.plan.access_path import AccessPath
from skipstone.plan.expr.duckdb_ast import OWN_ROW_ID
from skipstone.sql.codegen.ddl import full_name
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.lexer.parameters import NamedParameters, Params
from skipstone.sql.parser.update_delete_merge import Action, Modification
from skipstone.sql.quoting import identifier, subquery
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.dml.defaults import constant_values
from skipstone.table.scan.scanner import Scanner
from skipstone.write.fast_path import stored_values

if TYPE_CHECKING:
    from skipstone.table.scan.row_finder import Match

_LONGEST_CONDITION = 8 << 10  # a longer one would take long to analyse, and has many rows
_MAX_ROWS = 2048
# A key of these types is found by its stored value, as Python has it.
_SAME_AS_PARAMETER = frozenset({
    "tinyint", "smallint", "integer", "bigint", "utinyint", "usmallint", "uinteger", "ubigint",
    "decimal", "varchar", "uuid", "date", "timestamp", "boolean",
})  # fmt: skip
_NAMED_PARAMETER = re.compile(r"\$(p_\w+)")
_EXCLUDED = re.compile(r'excluded\.(?:(\w+)|"([^"]+)")', re.IGNORECASE)


@dataclass(frozen=True)
class OldRows:
    """The rows of a table that a statement changes."""

    table: Table
    matches: Sequence[Match]
    access_path: AccessPath

    @property
    def count(self) -> int:
        return sum(len(each.positions) for each in self.matches)

    @property
    def ids(self) -> BitMap64:
        return BitMap64(id_ for each in self.matches for id_ in each.ids().tolist())

    def for_log(self) -> pa.Table:
        """Return the rows, of which there must be some, as a log entry has them."""
        rows = self._stored().drop_columns(ROW_ID)
        for at, column in enumerate(self.table.columns):
            if column.type.id == "uuid":
                rows = rows.set_column(at, str(column.id), uuid_texts(rows[at], pa.string()))
        return rows

    def sql(self, scanner: Scanner) -> str:
        """Return a query of the rows under their columns' names, with OWN_ROW_ID."""
        projection = Projection(self.table.columns, (OWN_ROW_ID,))
        if not self.matches:
            return scanner.pending_rows(projection, [])
        return scanner.in_memory(projection, self._stored())

    def _stored(self) -> pa.Table:
        from skipstone.read.direct.results import stored_rows  # slow to import
        from skipstone.table.direct.blocks import BlockColumn

        return stored_rows(self.matches, list(map(BlockColumn.of, self.table.columns)))


def find_modified(
    context: TransactionContext, statement: Modification, params: NamedParameters, text: str
) -> OldRows | None:
    """Return the rows that an UPDATE or a DELETE of one table changes.

    Args:
        text: The statement as the user wrote it, for the query history.
    """
    if statement.source or statement.ctes or len(statement.condition) > _LONGEST_CONDITION:
        return None
    table = context.namespace.table(statement.table)
    items = "count(*)" if statement.verb == "DELETE" and not statement.returning else "*"
    source = f"{full_name(table)} AS {identifier(statement.alias)}"
    query = f"SELECT {items} FROM {source} WHERE {subquery(statement.condition)}"
    used = {name: params[name] for name in _NAMED_PARAMETER.findall(query) if name in params}
    return _find(context, table, query, used, text)


def find_conflicting(context: TransactionContext, table: Table, new: pa.Table) -> OldRows | None:
    """Return the row, if any, that has the primary key of the one `new` row, which is stored."""
    keys = table.primary_key_columns
    if new.num_rows != 1 or not all(each.type.id in _SAME_AS_PARAMETER for each in keys):
        return None
    tests = " AND ".join(f"{identifier(each.name)} = ?" for each in keys)
    try:
        values = [new[str(each.id)][0].as_py() for each in keys]
    except (OverflowError, ValueError):  # a time beyond Python's
        return None
    return _find(context, table, f"FROM {full_name(table)} WHERE {tests}", values, "")


def updated_rows(
    old: OldRows, update: Action, params: NamedParameters, excluded: pa.Table | None = None
) -> pa.Table | None:
    """Return the rows after an update, in stored form, if DuckDB is not needed for that.

    Args:
        excluded: For ON CONFLICT, the one incoming row, in stored form.
    """
    table = old.table
    if update.condition or update.columns is None or update.values is None:
        return None
    if any(each.type.children for each in table.columns):  # DuckDB gives these their log's form
        return None
    changed = {}
    for name, value in zip(update.columns, update.values, strict=False):
        column = table.columns_by_name.get(fold_case(name))
        if column is None or column in table.primary_key_columns or value is None:
            return None
        changed[str(column.id)] = _new_values(column, value.strip(), params, excluded, old.count)
    if len(update.columns) != len(update.values) or any(e is None for e in changed.values()):
        return None
    rows = old.for_log()
    return pa.table({name: changed.get(name, rows[name]) for name in rows.column_names})


def _find(
    context: TransactionContext, table: Table, query: str, params: Params, text: str
) -> OldRows | None:
    if table.hidden_column or not (found := context.query_runner.find_rows(query, params, text)):
        return None
    rows = OldRows(table, *found)
    return rows if rows.count <= _MAX_ROWS else None


def _new_values(
    column: Column, value: str, params: NamedParameters, excluded: pa.Table | None, count: int
) -> pa.Array | pa.ChunkedArray | None:
    """Return a column's new values, if the SQL `value` is a constant, or `excluded`'s own."""
    if excluded is not None and (named := _EXCLUDED.fullmatch(value)):
        values = excluded[str(column.id)]
        is_same = fold_case(named[1] or named[2]) == fold_case(column.name)
        return values if is_same and not (column.not_null and values.null_count) else None
    if parameter := _NAMED_PARAMETER.fullmatch(value):
        return stored_values(column, [params[parameter[1]]] * count)
    return constant_values(column, value, count)
