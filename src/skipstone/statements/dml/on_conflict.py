"""INSERT ... ON CONFLICT: checks the clause, and runs DO UPDATE.

DO UPDATE runs as a MERGE. Its source is the incoming rows, and its target is those of the table's
rows that may have the same primary keys. DO NOTHING, OR IGNORE and OR REPLACE need no MERGE: the
row writer itself chooses among the rows that share a primary key.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

import pyarrow as pa

from skipstone.common.identifiers import fold_case, new_id
from skipstone.engine.cursor import EngineCursor
from skipstone.errors import IntegrityError, NotSupportedError, ProgrammingError
from skipstone.model.schema.definitions import Table
from skipstone.model.state.cube import Cube
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.access_path import AccessPath
from skipstone.plan.expr.duckdb_ast import OWN_ROW_ID
from skipstone.read.query_runner import INTERNAL_QUERY
from skipstone.sql.ast_statements import Insert, OnConflict
from skipstone.sql.codegen.ddl import can_declare_primary_key, full_name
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
from skipstone.statements.dml.update_delete_merge import in_users_words, run_changes_query
from skipstone.statements.results import StatementResult, row_count
from skipstone.statements.validation import check_modification
from skipstone.table.caches.memtable import MemtableBatch
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner
from skipstone.table.upsert.key_resolution import KeyResolver
from skipstone.table.upsert.merge_policy import UNIQUE
from skipstone.write.coercion import columns_named
from skipstone.write.dml_query import Source, Target, changes_query
from skipstone.write.row_writer import RowWriter
from skipstone.write.upsert import add_rows

ReadRows = Callable[
    [Insert, Sequence[Params], str | None], tuple[RowWriter, Sequence[AccessPath], object]
]

# The alias of the MERGE's source, and of its one struct column. Random, so no user's name clashes.
_NEW, _ROW = (identifier(f"{name} {new_id()}") for name in ("new", "excluded"))


def conflict_verb(table: Table, clause: OnConflict | None) -> str | None:
    """Check the clause against the table's primary key. Return REPLACE, IGNORE, UPDATE or None."""
    if clause is None:
        return None
    if table.primary_key is None:
        raise ProgrammingError(f'Table "{table.name}" has no PRIMARY KEY, so no row can conflict.')
    if clause.key and set(columns_named(table, clause.key)) != set(table.primary_key_columns):
        key = ", ".join(column.name for column in table.primary_key_columns)
        raise ProgrammingError(f'ON CONFLICT must name the key of "{table.name}": ({key}).')
    return clause.verb


def insert_or_update(
    context: TransactionContext, statement: Insert, params: Params, read: ReadRows
) -> StatementResult:
    """Run INSERT ... ON CONFLICT DO UPDATE.

    Args:
        read: Runs the INSERT's query into a row writer. It is passed in, since `insert` imports
            this module.
    """
    with in_users_words(context, statement.text, params):
        text, named = with_named_parameters(statement.text, params)
        # With its own `?`, a row of VALUES may need no query.
        keeps_marks = not parameters_in(statement.tail)
        [insert] = [statement] if keeps_marks else parse_script(text)
        assert isinstance(insert, Insert) and insert.on_conflict
        update = without_query(insert.on_conflict.update, "DO UPDATE")
        if scan_names(update).calls & context.namespace.temp_objects.macros:
            raise NotSupportedError("DO UPDATE cannot call a macro. MERGE INTO can.")
        query = replace(insert, returning=None, text="")
        given = params if keeps_marks else values_used_in(insert.query or "", named)
        incoming, access_paths, _ = read(query, [given], "IGNORE")
        table, new = incoming.table, incoming.unresolved_rows()
        if not can_declare_primary_key(
            table
        ):  # DuckDB could not check DO UPDATE, so check it as an UPDATE
            alias = identifier(insert.alias)
            as_update = f"UPDATE {full_name(table)} AS {alias} {_excluded_as(alias, update)}"
            check_modification(context, as_update, parse_modification(as_update), None, named)
        context.note_read(table)
        rows, expressions = context.row_writer(table, UNIQUE), f"{update}\n{insert.returning or ''}"
        found = find_conflicting(context, table, new) if isinstance(new, MemtableBatch) else None
        if found and isinstance(new, MemtableBatch) and insert.returning is None:
            stored = _without_duckdb(found, update, named, new.rows)
            if stored is not None:
                # An updated row keeps its key, which then needs no check.
                rows = context.row_writer(table, None) if found.matches else rows
                rows.set_rows(stored)
                add_rows("INSERT", rows, found.ids)
                return row_count(context.engine, 1, access_paths)
        merge = _as_merge(insert, table, parse_do_update(_excluded_as(_ROW, update)))
        clock = clock_functions_of(table.columns) | clock_functions_in(expressions)
        is_temporary = "getvariable" in scan_names(expressions).calls
        plan = context.prepare_for_write(
            "SELECT 1",
            None,
            INTERNAL_QUERY._replace(needs_session_cursor=is_temporary, clock_functions=clock),
        )
        with plan as prepared, ExitStack() as stack:
            cursor, old = prepared.cursor, Projection(table.columns, (OWN_ROW_ID,))
            target = prepared.scanner.pending_rows(old, [])
            if found:
                target = found.sql(prepared.scanner)
            elif new:
                _check_distinct_keys(context.lake, cursor, table, new)
                resolver = KeyResolver(context.lake, cursor, table, context.snapshot, new)
                stack.enter_context(resolver.diagnosing())
                target = resolver.candidates(old)
            source, is_small = _source(prepared.scanner, table, new), not isinstance(new, Cube)
            changes = changes_query(merge, Target.of_query(table, target, insert.alias), source)
            deleted, count, returned = run_changes_query(
                cursor, changes, merge, rows, named, is_small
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


def _check_distinct_keys(
    lake: Lake, cursor: EngineCursor, table: Table, new: MemtableBatch | Cube
) -> None:
    """Refuse incoming rows that repeat a primary key among themselves."""
    resolver = KeyResolver(lake, cursor, table, Snapshot(), new)
    if new.end_row > 1 and (repeated := resolver.matches(UNIQUE, range(0)).discarded):
        raise IntegrityError(
            f'Constraint Error: The key "{resolver.key_at(repeated.min())}" comes twice in one '
            "INSERT, and ON CONFLICT DO UPDATE changes a row once."
        )


def _excluded_as(name: str, text: str) -> str:
    """Return the text with `name` in place of the qualifier in each `excluded.column`."""
    tokens, parts, at = list(tokenize(text)), [], 0
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        is_name = token.kind != "string" and fold_case(token.value) == "excluded"
        if is_name and after.text == "." != before.text:
            parts += [text[at : token.start], name]
            at = token.end
    return "".join([*parts, text[at:]])


def _source(scanner: Scanner, table: Table, new: MemtableBatch | Cube | None) -> Source:
    """Return the incoming rows as the MERGE's source.

    Each row is one struct, so that an unqualified name means the table's column, as it must.
    """
    fields = ", ".join(f"{identifier(c.name)} := {identifier(c.name)}" for c in table.columns)
    rows = scanner.pending_rows(Projection(table.columns), [new] if new else [])
    item = f"(SELECT struct_pack({fields}) AS {_ROW} FROM ({rows})) AS {_NEW}"
    return Source(item, "", _NEW)


def _as_merge(insert: Insert, table: Table, update: Action) -> Modification:
    """Return the MERGE that updates the row with the same primary key, or else inserts."""
    same = (
        " = ".join(
            comparable_value(f"{side}.{identifier(column.name)}", column.type)
            for side in (identifier(insert.alias), _ROW)
        )
        for column in table.primary_key_columns
    )
    values = tuple(f"{_ROW}.{identifier(column.name)}" for column in table.columns)
    return Modification(
        "MERGE", "", insert.table, insert.alias, has_alias=True, source=_NEW,
        condition=" AND ".join(same), using=(),
        actions=(update, Action(MatchKind.SOURCE_ONLY, "INSERT", None, None, values)),
        returning=insert.returning,
    )  # fmt: skip
