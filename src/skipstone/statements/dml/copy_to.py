"""The handler of COPY TO, which exports a query's rows to a user's files.

DuckDB writes the files, except for workbooks. This module checks the destination, and rewrites the
query or the options where the format needs it.
"""

import os
from collections.abc import Sequence
from typing import Any

from skipstone.engine.cursor import Columns, EngineCursor
from skipstone.engine.search_paths import in_home_directory
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.interop.workbook_writer import write_workbook
from skipstone.model.schema.definitions import Table
from skipstone.read.query_runner import PrepareOptions
from skipstone.sql.ast_statements import CopyTo
from skipstone.sql.codegen.copy_options import (
    export_format,
    export_options,
    file_name_options,
    only_appends,
    tsv_options,
    writes_tabs,
)
from skipstone.sql.codegen.ddl import full_name
from skipstone.sql.codegen.exports import for_csv, for_parquet, may_look_like_rows
from skipstone.sql.codegen.json_exports import has_json, json_copy
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.parameters import (
    Params,
    inline_parameters,
    parameters_in,
    values_used_in,
    with_named_parameters,
)
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.parser.copy import parse_copy
from skipstone.sql.quoting import identifiers, literal, subquery
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.results import StatementResult, row_count
from skipstone.store.protected_paths import checked_destination

_EXPORTS = {"csv": for_csv, "parquet": for_parquet}
_JSON = ("json", "jsonl", "ndjson")
_OF_ONE_FILE = {"format", "header", "delimiter", "compression", "row_group_size", "sheet"}


def copy_to(context: TransactionContext, statement: CopyTo, params: Params) -> StatementResult:
    """Export the query's rows. Return their count, or whatever else DuckDB's COPY returns."""
    target, options = statement.target, statement.options
    calls = scan_names(f"{target} {options}").calls
    is_temporary = bool(calls & {"getvariable", *context.namespace.temp_objects.macros})
    prepare_options = PrepareOptions(statement.text, needs_session_cursor=is_temporary)
    query, table = statement.query, statement.table and context.namespace.find(statement.table)
    if (
        isinstance(table, Table)
        and table.generated_columns
        and not context.namespace.is_temporary(statement.table or ())
    ):
        names = identifiers(each.name for each in table.writable_columns)  # which COPY FROM takes
        query = f"SELECT {names} FROM {full_name(table)}"
    with context.query_runner.prepare(query, params, prepare_options) as prepared:
        path = _destination(prepared.cursor, statement, params)
        cursor, sql = prepared.cursor, prepared.sql
        # The target and any rewritten options stay in the SQL, so that every parameter is used.
        unused, literal_options = [target], _with_literals(statement, params)
        if prepared.reads_pipe or not _replaces_one_file(path, literal_options):
            context.note_side_effect()  # rows may have been written by the time of a failure
        file_format = export_format(path, literal_options)
        if file_format == "xlsx":
            return row_count(
                context.engine,
                _to_workbook(cursor, sql, params, statement, path),
                prepared.access_paths,
            )
        has_tabs = writes_tabs(path, literal_options)
        needs_columns = (has_tabs or file_format in (*_EXPORTS, *_JSON)) and not prepared.reads_pipe
        columns = (
            needs_columns and cursor.columns(_with_all_parameters(sql, statement), params)
        ) or []
        needs_quotes = False
        if has_tabs and (ambiguity := may_look_like_rows(columns)):
            rows_of = subquery(_with_all_parameters(sql, statement))
            needs_quotes = bool(
                cursor.run(f"SELECT 1 FROM {rows_of} WHERE {ambiguity} LIMIT 1", params)
            )
        options = tsv_options(path, literal_options, quotes_all=needs_quotes) or options
        if columns and file_format in _EXPORTS:
            sql = _EXPORTS[file_format](sql, columns)
        elif file_format in _JSON and has_json(columns):
            # DuckDB checks the options, since its CSV writer would take more of them.
            cursor.run(f"EXPLAIN COPY {subquery(sql)} TO ({target}) {options}", params)
            sql, options = _to_json(cursor, sql, columns, literal_options)
        if options != statement.options:
            unused += parameters_in(statement.options)
        # DuckDB gets the path that was checked, since the target might evaluate differently.
        checked = f"CASE WHEN true THEN {literal(path)} ELSE {_as_text(unused)} END"
        rows = cursor.materialize(f"COPY {subquery(sql)} TO ({checked}) {options}", params)
    if rows.names == ["Count"]:
        return row_count(context.engine, rows.tuples()[0][0], prepared.access_paths)
    return StatementResult(rows, prepared.access_paths)


def _replaces_one_file(path: str, options: str) -> bool:
    """Whether a second run would overwrite all that a failed one wrote."""
    is_file = os.path.isfile(path) or not os.path.exists(path)
    return is_file and export_options(options).keys() <= _OF_ONE_FILE


def _to_json(cursor: EngineCursor, query: str, columns: Columns, options: str) -> tuple[str, str]:
    """Return the query and the options with which JSON columns keep all their digits."""
    given, flags = export_options(options), ("array", "write_partition_columns")
    found = cursor.evaluate(
        [f"CAST({given.get(flag, 'false')} AS BOOLEAN)" for flag in flags], None
    )
    return json_copy(query, columns, options, *(value == "true" for _, value in found))


def _with_all_parameters(query: str, statement: CopyTo) -> str:
    """Return a query of the same rows that also mentions the parameters of the target and options.

    It can then be run with all of the statement's parameters.
    """
    unused = parameters_in(f"{statement.target} {statement.options}")
    return f"FROM {subquery(query)} WHERE true OR {_as_text(unused)} IS NULL" if unused else query


def _as_text(expressions: Sequence[str]) -> str:
    return " || ".join(f"CAST(({each}) AS VARCHAR)" for each in expressions)


def _with_literals(statement: CopyTo, params: Params) -> str:
    """Return the options with their parameters as literals, if their values have literals."""
    named, values = _with_named_parameters(statement, params)
    return (
        inline_parameters(named.options, values_used_in(named.options, values)) or statement.options
    )


def _to_workbook(
    cursor: EngineCursor, query: str, params: Params, statement: CopyTo, path: str
) -> int:
    """Write the query's rows to an xlsx file, and return their number."""
    named, values = _with_named_parameters(statement, params)
    given = {"sheet": "'Sheet1'", "header": "true"} | export_options(named.options)
    expressions = [given["sheet"], f"CAST({given['header']} AS BOOLEAN)"]
    (_, sheet), (_, header) = cursor.evaluate(
        expressions, values_used_in(" ".join(expressions), values)
    )
    is_compressed = path.lower().endswith((".gz", ".zst"))
    if given.keys() - {"format", "sheet", "header"} or header != "true" or is_compressed:
        raise NotSupportedError(
            "A workbook is one file, with a header and no compression. Its only option is SHEET."
        )
    return write_workbook(cursor, _with_all_parameters(query, statement), params, path, sheet or "")


def _with_named_parameters(statement: CopyTo, params: Params) -> tuple[CopyTo, dict[str, Any]]:
    """Return the statement with names for its parameters, and their values by those names."""
    text, values = with_named_parameters(statement.text, params)
    named = parse_copy(TokenReader(text))
    assert isinstance(named, CopyTo)
    return named, values


def _destination(cursor: EngineCursor, statement: CopyTo, params: Params) -> str:
    """Return the path that the statement names, if Skipstone may write there."""
    named, values = _with_named_parameters(statement, params)
    expressions = [f"({each})" for each in (named.target, *file_name_options(named.options))]
    found = cursor.evaluate(expressions, values_used_in(" ".join(expressions), values))
    (type_, path), *name_parts = found
    if type_ != "VARCHAR" or not path:
        raise ProgrammingError("The destination of COPY must be a path, as text.")
    if any(part and (part.startswith("/") or ".." in part.split("/")) for _, part in name_parts):
        raise ProgrammingError("The names of COPY's files cannot lead out of its destination.")
    has_folders = any(part and "/" in part for _, part in name_parts)
    only_adds = only_appends(named.options) and not has_folders
    return checked_destination(in_home_directory(cursor, path), only_adds)
