"""Changes a few rows that a direct lookup finds: by UPDATE, DELETE or ON CONFLICT DO UPDATE.

If each new value is a constant that needs no cast, or adds such a constant to the old value, DuckDB
is not used at all. Each function returns None to leave the work to the usual path, which also
raises any error.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Context, localcontext
from typing import TYPE_CHECKING

import pyarrow as pa
from pyroaring import BitMap64

from skipstone.common.arrays import one_array
from skipstone.common.identifiers import fold_case
from skipstone.engine.python_values import uuid_texts
from skipstone.model.schema.definitions import Column, Table
from skipstone.model.values.sort_keys import TypeFamily, decimal_size, sort_key_codec
from skipstone.plan.access_path import AccessPath
from skipstone.plan.expr.duckdb_ast import OWN_ROW_ID
from skipstone.sql.codegen.ddl import full_name
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.lexer.parameters import NamedParameters
from skipstone.sql.parser.update_delete_merge import Action, Modification
from skipstone.sql.quoting import identifier, subquery
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.dml.defaults import constant_values
from skipstone.table.caches.memtable import MemtableBatch, entry_names
from skipstone.table.scan.scanner import Scanner
from skipstone.table.upsert.key_resolution import KeyResolver
from skipstone.write.fast_path import stored_values

if TYPE_CHECKING:
    from skipstone.table.direct.search import Match

_LONGEST_CONDITION = 8 << 10  # a longer one would take long to analyse, and has many rows
_MAX_ROWS = 2048
_NAMED_PARAMETER = re.compile(r"\$(p_\w+)")
_NAME = r'(?:([^\W\d]\w*)|"([^"]+)")'
_EXCLUDED = re.compile(rf"excluded\.{_NAME}", re.IGNORECASE)
_COUNTER = re.compile(
    rf"(?!excluded\.|null\b)(?:[^\W\d]\w*\.)?{_NAME}\s*([+-])(?![-+])\s*(.+)", re.IGNORECASE
)
_EXACT_DIGITS = 18  # a sum of wider decimals may overflow in DuckDB


@dataclass(frozen=True)
class OldRows:
    """The rows of a table that a statement changes."""

    table: Table
    matches: Sequence[Match]
    access_paths: Sequence[AccessPath] = ()

    @property
    def count(self) -> int:
        return sum(len(each.positions) for each in self.matches)

    @property
    def ids(self) -> BitMap64:
        return BitMap64(id_ for each in self.matches for id_ in each.id_list())

    def for_log(self) -> dict[int, pa.Array]:
        """Return the columns by id, as a log entry has them. There must be some rows."""
        from skipstone.table.direct.rows import stored_columns  # slow to import

        columns = self.table.columns
        return {
            column.id: uuid_texts(values, pa.string()) if column.type.id == "uuid" else values
            for column, values in zip(columns, stored_columns(self.matches, columns), strict=True)
        }

    def sql(self, scanner: Scanner) -> str:
        """Return a query of the rows under their columns' names, with OWN_ROW_ID."""
        from skipstone.table.direct.rows import stored_rows

        projection = Projection(self.table.columns, (OWN_ROW_ID,))
        if not self.matches:
            return scanner.pending_rows(projection, [])
        return scanner.in_memory(projection, stored_rows(self.matches, self.table.columns))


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
    if table.hidden_column or not (found := context.query_runner.find_rows(query, used, text)):
        return None
    rows = OldRows(table, found[0], [found[1]])
    return rows if rows.count <= _MAX_ROWS else None


def find_conflicting(
    context: TransactionContext, table: Table, new: MemtableBatch
) -> OldRows | None:
    """Return the row, if any, that has the primary key of the one `new` row."""
    if table.hidden_column:
        return None
    with context.engine.cursor() as cursor:
        resolver = KeyResolver(context.lake, cursor, table, context.snapshot, new)
        matches = resolver.find_lone_key(table.columns)
    return None if matches is None else OldRows(table, matches)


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
    if len(update.columns) != len(update.values) or table.generated_columns:
        return None
    arrays = old.for_log()
    for name, value in zip(update.columns, update.values, strict=True):
        column = table.columns_by_name.get(fold_case(name))
        if (
            column is None
            or column in table.primary_key_columns
            or column.identity
            or value is None
        ):
            return None
        values = _new_values(column, value.strip(), arrays[column.id], params, excluded)
        if values is None:
            return None
        arrays[column.id] = values
    return pa.Table.from_arrays(list(arrays.values()), entry_names(table.columns))


def _new_values(
    column: Column, sql: str, old: pa.Array, params: NamedParameters, excluded: pa.Table | None
) -> pa.Array | None:
    """Return a column's new values, if `sql` is a constant, or adds one to the column itself."""
    if not (counter := _COUNTER.fullmatch(sql)):
        return _constants(column, sql, len(old), params, excluded)
    codec = sort_key_codec(column.type)
    if not (_is_named(column, counter) and codec and codec.family is TypeFamily.NUMBER):
        return None
    if codec.is_decimal and decimal_size(column.type.text)[0] > _EXACT_DIGITS:
        return None
    if (steps := _constants(column, counter[4], 1, params, excluded)) is None or steps.null_count:
        return None
    with localcontext(Context(prec=2 * _EXACT_DIGITS)):
        step = steps[0].as_py() * (1 if counter[3] == "+" else -1)
        sums = [None if each is None else each + step for each in old.to_pylist()]
    return stored_values(column, sums)


def _constants(
    column: Column, sql: str, count: int, params: NamedParameters, excluded: pa.Table | None
) -> pa.Array | None:
    """Return a literal, a parameter or the column's own value in `excluded`, so many times."""
    if excluded is not None and (named := _EXCLUDED.fullmatch(sql)):
        values = one_array(excluded[str(column.id)])
        is_refused = column.not_null and values.null_count
        return values if _is_named(column, named) and not is_refused else None
    if parameter := _NAMED_PARAMETER.fullmatch(sql):
        return stored_values(column, [params[parameter[1]]] * count)
    return constant_values(column, sql, count)


def _is_named(column: Column, name: re.Match[str]) -> bool:
    return fold_case(name[1] or name[2]) == fold_case(column.name)
