"""Handlers of Hive's INSERT OVERWRITE DIRECTORY, and of its several inserts from one source."""

from __future__ import annotations

import os
import re
from pathlib import Path

from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.sql import ast_statements as st
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.parser import hive
from skipstone.sql.quoting import literal, subquery
from skipstone.statements.context.transaction_context import Handler, TransactionContext
from skipstone.statements.dml.copy_to import copy_to
from skipstone.statements.results import StatementResult, row_count
from skipstone.store.protected_paths import checked_destination

_FILE = "000000_0"
_HIVES_OUTPUT = re.compile(r"\.?[0-9]{6}_[0-9]+(\.crc)?")


def insert_directory(
    context: TransactionContext, statement: st.InsertDirectory, params: Params
) -> StatementResult:
    """Write the query's rows as one file, in the place of an earlier such statement's files."""
    folder = Path(checked_destination(statement.path))
    earlier = os.listdir(folder) if folder.is_dir() else []
    for name in (each for each in earlier if not _HIVES_OUTPUT.fullmatch(each)):
        raise ProgrammingError(f'"{folder}" has "{name}", which no INSERT wrote. Choose another.')
    target, options = literal(str(folder / _FILE)), _options(statement)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ProgrammingError(f'Cannot make the folder "{folder}": {error.strerror}.') from None
    text = f"COPY {subquery(statement.query)} TO {target} {options}"
    result = copy_to(context, st.CopyTo(text, statement.query, target, options), params)
    for name in set(earlier) - {_FILE}:
        (folder / name).unlink()
    return result


def _options(statement: st.InsertDirectory) -> str:
    given = statement.text_format
    if (stored_as := given.get(hive.STORED_AS, "TEXTFILE")) == "PARQUET":
        return "(FORMAT parquet)"
    if stored_as != "TEXTFILE":
        raise NotSupportedError(f"A directory is STORED AS TEXTFILE or PARQUET, not {stored_as}.")
    delimiter, null = given.get("field.delim", "\x01"), given.get(hive.NULL_TEXT, "\\N")
    return f"(FORMAT csv, HEADER false, DELIMITER {literal(delimiter)}, NULL {literal(null)})"


def multi_insert(
    run: Handler, context: TransactionContext, statement: st.MultiInsert, params: Params
) -> StatementResult:
    """Run each insert with `run`, all in one transaction."""
    counts = [run(context, each, None).rowcount for each in statement.inserts]
    return row_count(context.engine, sum(counts))
