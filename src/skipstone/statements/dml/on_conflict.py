"""INSERT ... ON CONFLICT: checks the clause, and runs it.

The clause runs as a MERGE. Its source is the incoming rows, and its target is those of the table's
rows that may have the same keys. On the primary key alone, DO NOTHING, OR IGNORE and OR REPLACE
need no MERGE: the row writer itself chooses among the rows that share a key.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from skipstone.common.identifiers import fold_case, new_id
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.model.schema.definitions import Column, Table
from skipstone.model.state.cube import Cube
from skipstone.model.state.snapshot import Definitions, Snapshot
from skipstone.plan.access_path import AccessPath
from skipstone.plan.expr.duckdb_ast import OWN_ROW_ID
from skipstone.read.query_runner import INTERNAL_QUERY, PreparedQuery
from skipstone.sql.ast_statements import Insert, OnConflict
from skipstone.sql.codegen.ddl import full_name
from skipstone.sql.codegen.key_expressions import comparable_value
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.parameters import (
    NamedParameters,
    Params,
    parameters_in,
    values_used_in,
    with_named_parameters,
)
from skipstone.sql.lexer.text_edits import with_replacements
from skipstone.sql.lexer.time_functions import clock_functions_in, clock_functions_of
from skipstone.sql.lexer.tokenizer import tokenize
from skipstone.sql.parser.clauses import without_query
from skipstone.sql.parser.script import parse_script
from skipstone.sql.parser.update_delete_merge import (
    Action,
    MatchKind,
    Modification,
    parse_do_update,
    parse_modification,
)
from skipstone.sql.quoting import identifier
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.dml.direct_changes import OldRows, find_conflicting, updated_rows
from skipstone.statements.dml.unique_conflicts import (
    conflicting_rows,
    without_order,
    without_repeats,
)
from skipstone.statements.dml.update_delete_merge import in_users_words, run_changes_query
from skipstone.statements.results import StatementResult, row_count
from skipstone.statements.validation import check_modification, has_declared_keys
from skipstone.table.caches.memtable import MemtableBatch
from skipstone.table.upsert.key_resolution import KeyResolver
from skipstone.table.upsert.merge_policy import UNIQUE
from skipstone.write.coercion import columns_to_fill
from skipstone.write.constraints import Key, unique_keys
from skipstone.write.dml_query import Source, Target, changes_query
from skipstone.write.key_scans import KeyScans
from skipstone.write.row_writer import RowWriter
from skipstone.write.upsert import add_rows

ReadRows = Callable[
    [Table, Insert, Sequence[Params], str | None], tuple[RowWriter, Sequence[AccessPath], object]
]

# The alias of the MERGE's source, and of its one struct column. Random, so no user's name clashes.
_NEW, _ROW = (identifier(f"{name} {new_id()}") for name in ("new", "excluded"))


def conflict_keys(definitions: Definitions, table: Table, clause: OnConflict | None) -> list[Key]:
    """Return the keys on which rows conflict, or none if that is the primary key alone."""
    if clause is None:
        return []
    primary = [Key.of(table, table.primary_key.column_ids)] if table.primary_key else []
    keys = [*primary, *unique_keys(definitions, table).values()]
    if not keys:
        raise ProgrammingError(
            f'Table "{table.name}" has no PRIMARY KEY and nothing UNIQUE, so no row can conflict.'
        )
    if clause.key:
        named = set(map(table.column, clause.key))
        listed = " or ".join(f"({', '.join(c.name for c in each.columns)})" for each in keys)
        if not (keys := [each for each in keys if set(each.columns) == named][:1]):
            raise ProgrammingError(f'ON CONFLICT must name the key of "{table.name}": {listed}.')
    elif clause.verb != "IGNORE":
        if len(keys) > 1 and not primary:
            raise ProgrammingError(f'"{table.name}" has several keys. Name one in ON CONFLICT.')
        keys = keys[:1]
    return [] if keys == primary else keys


def insert_or_update(
    context: TransactionContext,
    statement: Insert,
    keys: Sequence[Key],
    runs: Sequence[Params],
    read: ReadRows,
) -> StatementResult:
    """Run ON CONFLICT DO UPDATE, or any clause that is on other `keys` than the primary key.

    Args:
        runs: The sets of parameters. DO UPDATE and RETURNING take those of the first.
        read: Runs the INSERT's query into a row writer. It is passed in, since `insert` imports
            this module.
    """
    params, table = runs[0], context.namespace.table(statement.table)
    with in_users_words(context, statement.text, params):
        text, named = with_named_parameters(statement.text, params)
        # With its own `?`, a row of VALUES may need no query.
        keeps_marks = not parameters_in(statement.tail)
        [insert] = [statement] if keeps_marks else parse_script(text)
        assert isinstance(insert, Insert) and insert.on_conflict
        update = without_query(insert.on_conflict.update, "DO UPDATE")
        if scan_names(update).calls & context.namespace.macro_names:
            raise NotSupportedError("DO UPDATE cannot call this macro. MERGE INTO can.")
        query = replace(insert, returning=None, text="")
        if not keeps_marks:
            all_named = (with_named_parameters(statement.text, each)[1] for each in runs)
            runs = [values_used_in(insert.query or "", each) for each in all_named]
        if keys:
            incoming, access_paths, _ = read(without_order(table), query, runs, None)
        else:
            incoming, access_paths, _ = read(table, query, runs, "IGNORE")
        new = None if keys else incoming.unresolved_rows()
        if update and not has_declared_keys(context, table):  # so check it as an UPDATE
            alias = identifier(insert.alias)
            as_update = f"UPDATE {full_name(table)} AS {alias} {_excluded_as(alias, update)}"
            check_modification(context, as_update, parse_modification(as_update), None, named)
        context.note_read(table)
        rows = context.row_writer(table, UNIQUE if table.primary_key else None)
        expressions = f"{update}\n{insert.returning or ''}"
        found = find_conflicting(context, table, new) if isinstance(new, MemtableBatch) else None
        if found and isinstance(new, MemtableBatch) and insert.returning is None:
            stored = _without_duckdb(found, update, named, new.rows)
            if stored is not None:
                # An updated row keeps its key, which then needs no check.
                rows = context.row_writer(table, None) if found.matches else rows
                rows.set_rows(stored)
                add_rows("INSERT", rows, found.ids)
                return row_count(context.engine, 1, access_paths)
        clock = clock_functions_of(table.columns) | clock_functions_in(expressions)
        is_temporary = "getvariable" in scan_names(expressions).calls
        plan = context.prepare_for_write(
            "SELECT 1",
            None,
            INTERNAL_QUERY._replace(needs_session_cursor=is_temporary, clock_functions=clock),
        )
        with plan as prepared:
            sides = (
                _on_unique_keys(context, prepared, table, incoming, keys, insert.on_conflict)
                if keys
                else _on_primary_key(context, prepared, table, new, found, insert.on_conflict)
            )
            with sides as (target, source, is_small):
                key = keys[0].columns if keys else table.primary_key_columns
                merge = _as_merge(insert, table, key)
                old = Target.of_query(table, target, insert.alias)
                changes = changes_query(merge, old, _source(table, source))
                deleted, count, returned = run_changes_query(
                    prepared.cursor, changes, merge, rows, named, is_small
                )
    add_rows("INSERT", rows, deleted)
    if returned is None:
        return row_count(context.engine, count, access_paths)
    context.shadow_catalog.name_columns(returned, statement.text, params)
    return StatementResult(returned, access_paths, count)


def _without_duckdb(
    old: OldRows, update: str, params: NamedParameters, new: pa.Table
) -> pa.Table | None:
    """Return the row to store for one incoming row, if that takes no query."""
    if old.matches:
        return updated_rows(old, parse_do_update(update), params, new)
    has_nulls = any(each.not_null and new[str(each.id)].null_count for each in old.table.columns)
    return None if has_nulls else new


class _Sides(NamedTuple):
    """Queries of the MERGE's target and source. `is_small` says whether the source is in memory."""

    target: str
    source: str
    is_small: bool


@contextmanager
def _on_unique_keys(
    context: TransactionContext,
    prepared: PreparedQuery,
    table: Table,
    incoming: RowWriter,
    keys: Sequence[Key],
    clause: OnConflict,
) -> Iterator[_Sides]:
    evaluator, pending = context.planner_state.evaluator, incoming.finish()
    scans = KeyScans(context.lake, context.snapshot, evaluator, prepared.cursor)
    source = prepared.scanner.pending_rows(Projection(table.columns, (OWN_ROW_ID,)), pending.parts)
    target, source = conflicting_rows(scans, table, keys, clause, source, pending.rows)
    yield _Sides(target, source, not any(isinstance(each, Cube) for each in pending.parts))


@contextmanager
def _on_primary_key(
    context: TransactionContext,
    prepared: PreparedQuery,
    table: Table,
    new: MemtableBatch | Cube | None,
    found: OldRows | None,
    clause: OnConflict,
) -> Iterator[_Sides]:
    """Yield the sides for the `new` rows. `found` has the old ones, if a direct lookup got them."""
    scanner, with_ids = prepared.scanner, Projection(table.columns, (OWN_ROW_ID,))
    source = scanner.pending_rows(Projection(table.columns), [new] if new else [])
    is_small = not isinstance(new, Cube)
    if found or not new:
        target = found.sql(scanner) if found else scanner.pending_rows(with_ids, [])
        yield _Sides(target, source, is_small)
        return
    alone = KeyResolver(context.lake, prepared.cursor, table, Snapshot(), new)
    if new.end_row > 1 and alone.matches(UNIQUE, range(0)).discarded:
        key = Key.of(table, [each.id for each in table.primary_key_columns])
        source = without_repeats(table, [key], clause, scanner.pending_rows(with_ids, [new]))
    resolver = KeyResolver(context.lake, prepared.cursor, table, context.snapshot, new)
    with resolver.diagnosing():
        yield _Sides(resolver.candidates(with_ids), source, is_small)


def _excluded_as(name: str, text: str) -> str:
    """Return the text with `name` in place of the qualifier in each `excluded.column`."""
    tokens, edits = list(tokenize(text)), []
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        is_name = token.kind != "string" and fold_case(token.value) == "excluded"
        if is_name and after.text == "." != before.text:
            edits.append((token.start, token.end, name))
    return with_replacements(text, edits)


def _source(table: Table, rows: str) -> Source:
    """Return the incoming rows as the MERGE's source.

    Each row is one struct, so that an unqualified name means the table's column, as it must.
    """
    fields = ", ".join(f"{identifier(c.name)} := {identifier(c.name)}" for c in table.columns)
    item = f"(SELECT struct_pack({fields}) AS {_ROW} FROM ({rows})) AS {_NEW}"
    return Source(item, "", _NEW)


def _as_merge(insert: Insert, table: Table, key: Sequence[Column]) -> Modification:
    """Return the MERGE that updates the row with the same key, or else inserts."""
    assert insert.on_conflict is not None
    same = (
        " = ".join(
            comparable_value(f"{side}.{identifier(column.name)}", column.type)
            for side in (identifier(insert.alias), _ROW)
        )
        for column in key
    )
    values = {each.name: f"{_ROW}.{identifier(each.name)}" for each in table.writable_columns}
    adds = Action(MatchKind.SOURCE_ONLY, "INSERT", None, None, (*values.values(),), is_checked=True)
    verb, updates = insert.on_conflict.verb, []
    if verb == "UPDATE":
        updates = [parse_do_update(_excluded_as(_ROW, insert.on_conflict.update))]
    elif verb == "REPLACE":
        named = tuple(each.name for each in columns_to_fill(table, insert.columns))
        given = tuple(values[each] for each in named)
        updates = [Action(MatchKind.BOTH, "UPDATE", None, named, given, is_checked=True)]
    return Modification(
        "MERGE", "", insert.table, insert.alias, has_alias=True, source=_NEW,
        condition="false" if verb == "IGNORE" else " AND ".join(same), using=(),
        actions=(*updates, adds), returning=insert.returning,
    )  # fmt: skip
