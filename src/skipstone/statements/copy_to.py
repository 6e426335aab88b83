"""COPY TO."""

from skipstone.engine.link import Link
from skipstone.engine.native import Params
from skipstone.engine.paths import in_home_directory
from skipstone.errors import ProgrammingError
from skipstone.read.purpose import Purpose
from skipstone.sql.copy import export_format, file_name_options, only_appends, parse_copy
from skipstone.sql.exports import for_csv, for_parquet
from skipstone.sql.parameters import by_name, used_in
from skipstone.sql.quoting import literal, subquery
from skipstone.sql.statements import CopyTo
from skipstone.sql.tokens import TokenReader
from skipstone.sql.words import words_in
from skipstone.statements.session import Outcome, Session
from skipstone.store.protection import checked_destination

_EXPORTS = {"csv": for_csv, "parquet": for_parquet}


def copy_to(session: Session, statement: CopyTo, params: Params) -> Outcome:
    target, options = statement.target, statement.options
    calls = words_in(f"{target} {options}").calls
    is_private = bool(calls & {"getvariable", *session.namespace.private.macros})
    purpose = Purpose(statement.text, private=is_private)
    with session.reader.prepare(statement.query, params, purpose) as prepared:
        path = _destination(prepared.link, statement, params)
        session.can_repeat = False  # rows may have been written
        sql, export = prepared.sql, _EXPORTS.get(export_format(path, options))
        if export and not prepared.reads_pipe and (columns := prepared.link.columns(sql, params)):
            sql = export(sql, columns)
        # DuckDB gets the path that was checked. The target stays only for its parameters.
        checked = f"CASE WHEN true THEN {literal(path)} ELSE CAST(({target}) AS VARCHAR) END"
        rows = prepared.link.hold(f"COPY {subquery(sql)} TO ({checked}) {options}", params)
    if rows.names == ["Count"]:
        return session.count(rows.tuples()[0][0], prepared.routes)
    return Outcome(rows, prepared.routes)


def _destination(link: Link, statement: CopyTo, params: Params) -> str:
    """Return the path that the statement names, if Skipstone may write there."""
    text, values = by_name(statement.text, params)
    named = parse_copy(TokenReader(text))
    assert isinstance(named, CopyTo)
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
