"""COPY TO."""

from typing import Any

from skipstone.engine.link import Columns, Link
from skipstone.engine.native import Params
from skipstone.engine.paths import in_home_directory
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.interop.workbook_writing import write_workbook
from skipstone.read.purpose import Purpose
from skipstone.sql.copy import (
    export_format,
    export_options,
    file_name_options,
    only_appends,
    parse_copy,
)
from skipstone.sql.exports import for_csv, for_parquet
from skipstone.sql.json_exports import has_json, json_copy
from skipstone.sql.parameters import by_name, parameters_in, used_in
from skipstone.sql.quoting import literal, subquery
from skipstone.sql.statements import CopyTo
from skipstone.sql.tokens import TokenReader
from skipstone.sql.words import words_in
from skipstone.statements.session import Outcome, Session
from skipstone.store.protection import checked_destination

_EXPORTS = {"csv": for_csv, "parquet": for_parquet}
_JSON = ("json", "jsonl", "ndjson")
_JSON_OPTIONS = {"format", "array", "compression"}


def copy_to(session: Session, statement: CopyTo, params: Params) -> Outcome:
    target, options = statement.target, statement.options
    calls = words_in(f"{target} {options}").calls
    is_private = bool(calls & {"getvariable", *session.namespace.private.macros})
    purpose = Purpose(statement.text, private=is_private)
    with session.reader.prepare(statement.query, params, purpose) as prepared:
        path = _destination(prepared.link, statement, params)
        session.can_repeat = False  # rows may have been written
        sql, form = prepared.sql, export_format(path, options)
        if form == "xlsx":
            return session.count(
                _to_workbook(prepared.link, sql, params, statement, path), prepared.routes
            )
        is_known = form in (*_EXPORTS, *_JSON) and not prepared.reads_pipe
        if is_known and (columns := prepared.link.columns(sql, params)):
            if form in _EXPORTS:
                sql = _EXPORTS[form](sql, columns)
            elif has_json(columns):
                sql, options = _to_json(prepared.link, sql, columns, options)
        # DuckDB gets the path that was checked. The target stays only for its parameters.
        checked = f"CASE WHEN true THEN {literal(path)} ELSE CAST(({target}) AS VARCHAR) END"
        rows = prepared.link.hold(f"COPY {subquery(sql)} TO ({checked}) {options}", params)
    if rows.names == ["Count"]:
        return session.count(rows.tuples()[0][0], prepared.routes)
    return Outcome(rows, prepared.routes)


def _to_json(link: Link, query: str, columns: Columns, options: str) -> tuple[str, str]:
    """Return the query and the options that keep the digits in JSON columns."""
    given = export_options(options)
    if (options and not given) or not given.keys() <= _JSON_OPTIONS or parameters_in(options):
        return query, options
    [(_, is_array)] = link.evaluate([f"CAST({given.get('array', 'false')} AS BOOLEAN)"], None)
    query, options = json_copy(query, columns, is_array == "true")
    packing = f", COMPRESSION {given['compression']}" if "compression" in given else ""
    return query, f"({options}{packing})"


def _to_workbook(link: Link, query: str, params: Params, statement: CopyTo, path: str) -> int:
    """Return the number of rows written."""
    named, values = _with_named_parameters(statement, params)
    given = {"sheet": "'Sheet1'", "header": "true"} | export_options(named.options)
    expressions = [given["sheet"], f"CAST({given['header']} AS BOOLEAN)"]
    (_, sheet), (_, header) = link.evaluate(expressions, used_in(" ".join(expressions), values))
    is_packed = path.lower().endswith((".gz", ".zst"))
    if given.keys() - {"format", "sheet", "header"} or header != "true" or is_packed:
        raise NotSupportedError(
            "A workbook is one file, with a header and no packing. Its only option is SHEET."
        )
    # The target and the options stay only for their parameters.
    unused = ", ".join(
        f"({each})" for each in (statement.target, *export_options(statement.options).values())
    )
    query = f"FROM {subquery(query)} WHERE true OR row({unused}) IS NULL"
    return write_workbook(link, query, params, path, sheet or "")


def _with_named_parameters(statement: CopyTo, params: Params) -> tuple[CopyTo, dict[str, Any]]:
    text, values = by_name(statement.text, params)
    named = parse_copy(TokenReader(text))
    assert isinstance(named, CopyTo)
    return named, values


def _destination(link: Link, statement: CopyTo, params: Params) -> str:
    """Return the path that the statement names, if Skipstone may write there."""
    named, values = _with_named_parameters(statement, params)
    expressions = [f"({each})" for each in (named.target, *file_name_options(named.options))]
    found = link.evaluate(expressions, used_in(" ".join(expressions), values))
    (type_, path), *name_parts = found
    if type_ != "VARCHAR" or not path:
        raise ProgrammingError("The destination of COPY must be a path, as text.")
    if any(part and (part.startswith("/") or ".." in part.split("/")) for _, part in name_parts):
        raise ProgrammingError("The names of COPY's files cannot lead out of its destination.")
    has_folders = any(part and "/" in part for _, part in name_parts)
    only_adds = only_appends(named.options) and not has_folders
    return checked_destination(in_home_directory(link, path), only_adds)
