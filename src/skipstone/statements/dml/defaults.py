"""Evaluates the defaults of the columns that a small INSERT omits.

A plain constant, the current time and a sequence need no query. DuckDB evaluates any other default.
"""

import datetime as dt
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from skipstone.catalog.db import commit_times
from skipstone.model.schema.definitions import Column, Table
from skipstone.sql.codegen import sequence_calls
from skipstone.sql.lexer.literal_values import PARAMETER, literal_rows
from skipstone.sql.lexer.time_functions import clock_functions_of
from skipstone.sql.quoting import identifier, subquery
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.write.coercion import stored_form
from skipstone.write.fast_path import stored_values

_NOW = ("now()", "current_timestamp")
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)


def default_values(
    context: TransactionContext, table: Table, columns: Sequence[Column], count: int
) -> Sequence[pa.Array | pa.ChunkedArray]:
    """Return the default of each column, in stored form, for so many rows."""
    now = _EPOCH + dt.timedelta(microseconds=context.now or commit_times.now())
    arrays = [_without_duckdb(context, each, now, count) for each in columns]
    if any(
        each is None and clock_functions_of([c]) for c, each in zip(columns, arrays, strict=True)
    ):
        # All must see the same time, and so DuckDB's.
        arrays = [
            None if clock_functions_of([c]) else a for c, a in zip(columns, arrays, strict=True)
        ]
    if not (others := [c for c, array in zip(columns, arrays, strict=True) if array is None]):
        return arrays
    items = (
        f"CAST({subquery(c.default or '')} AS {c.type.text}) AS {identifier(c.name)}"
        for c in others
    )
    source = f"(SELECT {', '.join(items)} FROM system.main.range({count}))"
    query = stored_form(replace(table, columns=tuple(others), primary_key=None), source)
    clock = clock_functions_of(others)
    with context.engine.cursor() as cursor, context.query_runner.freeze_time(cursor, clock):
        evaluated = iter(cursor.arrow(query).columns)
    return [next(evaluated) if each is None else each for each in arrays]


def _without_duckdb(
    context: TransactionContext, column: Column, now: dt.datetime, count: int
) -> pa.Array | None:
    default = column.default or ""
    if default.lower() in _NOW and not context.namespace.temp_objects.macros:
        is_local = column.type.id == "timestamp" and context.engine.expr_settings.timezone == "UTC"
        return stored_values(column, [now.replace(tzinfo=None) if is_local else now] * count)
    if handle := sequence_calls.drawn_from(default):
        drawn = context.connection_state.sequences.draw(*sequence_calls.read_handle(handle), count)
        return stored_values(column, drawn.tolist())
    return constant_values(column, default, count)


def constant_values(column: Column, sql: str, count: int) -> pa.Array | None:
    """Return a value so many times, in stored form, if its SQL is a literal that needs no cast."""
    match literal_rows(f"VALUES ({sql})"):
        case [[constant]] if constant is not PARAMETER:
            return stored_values(column, [constant] * count)
    return None
