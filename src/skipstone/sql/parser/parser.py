"""Splits a script into statements, and chooses each one's parser by its first word.

Short statements, such as DROP, SHOW and SET, are parsed here too. A statement that Skipstone does
not support is refused at this point, so it never reaches DuckDB.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from skipstone.common.identifiers import DEFAULT_SCHEMA, HIVE_DEFAULT, fold_case
from skipstone.errors import NotSupportedError, did_you_mean
from skipstone.model.schema.definitions import Option
from skipstone.sql import ast_statements as st
from skipstone.sql.ast import QUERY_STARTS
from skipstone.sql.lexer.size_limits import check_length, check_nesting
from skipstone.sql.lexer.tokenizer import TokenReader, syntax_error, tokenize
from skipstone.sql.parser import accounts, admin, clauses, hive, schema_objects, session
from skipstone.sql.parser.admin import parse_advise, parse_cache, parse_rekey, parse_rotate
from skipstone.sql.parser.copy import parse_copy
from skipstone.sql.parser.create import parse_create, parse_refresh
from skipstone.sql.parser.external import parse_publish, parse_refresh_table
from skipstone.sql.parser.indexes import parse_alter_index
from skipstone.sql.parser.insert import parse_from, parse_insert
from skipstone.sql.parser.time_travel import parse_restore, parse_undrop, parse_vacuum
from skipstone.sql.parser.update_delete_merge import VERBS

_CACHED_LENGTH = 4096
_WRITES = ("INSERT INTO", "INSERT OR", "INSERT OVERWRITE", *VERBS)
_DESCRIBING_PRAGMAS = frozenset({
    "table_info", "show", "show_tables", "show_tables_expanded", "show_databases", "database_list",
    "version", "platform", "collations", "functions",
})  # fmt: skip
_TRANSACTION_MODES = (
    "READ ONLY", "READ WRITE", "ISOLATION LEVEL READ UNCOMMITTED", "ISOLATION LEVEL READ COMMITTED",
    "ISOLATION LEVEL REPEATABLE READ", "DEFERRABLE", "NOT DEFERRABLE", ",",
)  # fmt: skip
_REFUSED = ("EXPORT", "IMPORT", "INSTALL")


def parse(text: str) -> tuple[st.Statement, ...]:
    """Return the statements of a script. The result is cached if the script is short."""
    return _parse_cached(text) if len(text) <= _CACHED_LENGTH else _parse(text)


def _parse(text: str) -> tuple[st.Statement, ...]:
    statements, at, pieces = [], 0, split_with_offsets(text)
    for number, (statement_text, after) in enumerate(pieces, 1):
        original = text[at:after] if number < len(pieces) else text[at:]
        statements.append(replace(_statement(TokenReader(statement_text)), original=original))
        at = after
    return tuple(statements)


_parse_cached = lru_cache(maxsize=256)(_parse)


def split_with_offsets(text: str) -> list[tuple[str, int]]:
    """Return the text of each statement, with the offset after its semicolon."""
    statements = []
    start, end, depth = None, 0, 0
    for token in tokenize(text, joins_numbers=True):
        if token.text in ("'", '"', "`"):
            raise syntax_error("this quote is never closed", text, token.start)
        if token.text != ";":
            start, end = token.start if start is None else start, token.end
            if token.kind == "symbol":
                check_nesting(depth := depth + (token.text in "([{") - (token.text in ")]}"))
            check_length(end - start)
        elif start is not None:
            statements.append((text[start:end], token.end))
            start, depth = None, 0
    return statements if start is None else [*statements, (text[start:end], end)]


def _statement(reader: TokenReader) -> st.Statement:
    verb = reader.peek().keyword
    for phrase in _REFUSED:
        if phrase.startswith(verb) and reader.sees(phrase):
            raise NotSupportedError(f"{phrase} is not supported.")
    if verb in _PARSERS:
        return _PARSERS[verb](reader)
    if verb in QUERY_STARTS:
        return st.Query(reader.text)
    hint = did_you_mean(verb, [*_PARSERS, *QUERY_STARTS]).removesuffix("?")
    cause = f"no statement starts with {reader.peek().text[:40]}"
    raise syntax_error(cause + (f" ({hint.strip()}?)" if hint else ""), reader.text, 0)


def _uses_a_schema(reader: TokenReader) -> bool:
    """Whether USE has just one word after it, which names a schema even if it is `warehouse`."""
    return reader.sees("USE") and reader.peek(2).kind == "end"


def _with(reader: TokenReader) -> st.Statement:
    """Parse a statement that starts with WITH, which may be a query or a write."""
    ctes = reader.until("SELECT", "FROM", *_WRITES)
    if reader.sees("INSERT"):
        return parse_insert(reader, ctes)
    return _modify(reader) if any(map(reader.sees, _WRITES)) else st.Query(reader.text)


def _modify(reader: TokenReader) -> st.Modify:
    reader.expect(next(verb for verb in VERBS if verb.startswith(reader.peek().keyword)))
    return st.Modify(reader.text, reader.name())


def _truncate(reader: TokenReader) -> st.Truncate:
    reader.expect("TRUNCATE")
    reader.accept("TABLE")
    table, partition = reader.name(), clauses.partition(reader)
    reader.finish()
    return st.Truncate(reader.text, table, partition)


def _begin(reader: TokenReader) -> st.Begin:
    reader.next()
    any(map(reader.accept, ("TRANSACTION", "WORK")))
    return st.Begin(reader.text, transaction_modes(reader))


def transaction_modes(reader: TokenReader) -> bool | None:
    """Read the modes that end a BEGIN. Return whether they say READ ONLY, or None for neither.

    Snapshot isolation gives all that the levels below SERIALIZABLE promise.
    """
    read_only = None
    while not reader.at_end:
        if reader.sees("ISOLATION LEVEL SERIALIZABLE"):
            raise NotSupportedError("Transactions have snapshot isolation, and not SERIALIZABLE.")
        if not (mode := next(filter(reader.accept, _TRANSACTION_MODES), "")):
            reader.finish()
        read_only = {"READ ONLY": True, "READ WRITE": False}.get(mode, read_only)
    return read_only


def _end(reader: TokenReader) -> st.Statement:
    verb = reader.next().keyword
    any(map(reader.accept, ("TRANSACTION", "WORK")))
    if verb == "ROLLBACK" and reader.accept("TO"):
        return _savepoint(reader, verb)
    reader.finish()
    return st.EndTransaction(reader.text, commits=verb in ("COMMIT", "END"))


def _savepoint(reader: TokenReader, verb: str = "") -> st.Savepoint:
    verb = verb or reader.next().keyword
    if reader.peek(1).kind != "end":
        reader.accept("SAVEPOINT")
    name = fold_case(reader.identifier())
    reader.finish()
    return st.Savepoint(reader.text, verb, name)


def _alter(reader: TokenReader) -> st.Statement:
    for kind in ("TABLE", "VIEW", "MATERIALIZED VIEW"):
        if reader.accept(f"ALTER {kind}"):
            if_exists, name = reader.accept("IF EXISTS"), reader.name()
            if kind == "MATERIALIZED VIEW" and reader.accept("REBUILD"):  # Hive's REFRESH
                reader.finish()
                return st.RefreshView(reader.text, name, in_full=False)
            return st.Alter(reader.text, kind.split()[-1], name, if_exists, reader.peek().start)
    if reader.accept("ALTER SEQUENCE"):
        return schema_objects.parse_alter_sequence(reader)
    if reader.accept("ALTER WAREHOUSE"):
        return admin.parse_alter_warehouse(reader)
    if reader.accept("ALTER LAKE"):
        return admin.parse_alter_lake(reader)
    if reader.accept("ALTER USER"):
        return accounts.parse_alter_user(reader)
    if not reader.accept("ALTER INDEX"):
        raise NotSupportedError(f"ALTER {reader.peek(1).keyword} is not supported.")
    return parse_alter_index(reader)


def _drop(reader: TokenReader) -> st.Statement:
    reader.expect("DROP")
    if reader.accept("WAREHOUSE"):
        return admin.parse_drop_warehouse(reader)
    if reader.peek().keyword in accounts.KINDS:
        return accounts.parse_drop(reader)
    is_materialized = reader.sees("MATERIALIZED VIEW") and reader.accept("MATERIALIZED")
    kinds = ("TABLE", "VIEW", "SCHEMA", "DATABASE", "INDEX", *schema_objects.KINDS)
    if not (kind := next(filter(reader.accept, kinds), "").replace("DATABASE", "SCHEMA")):
        reader.fail("TABLE, VIEW, INDEX, SCHEMA, SEQUENCE, TYPE or MACRO")
    if_exists = reader.accept("IF EXISTS")
    name = reader.name()
    table = reader.name() if kind == "INDEX" and reader.accept("ON") else None
    cascade = reader.accept("CASCADE")
    any(map(reader.accept, ("RESTRICT", "PURGE")))
    reader.finish()
    return st.Drop(
        reader.text, "MATERIALIZED " * is_materialized + kind, name, if_exists, cascade, table
    )


def _explain(reader: TokenReader) -> st.Statement:
    reader.expect("EXPLAIN")
    analyze, options = any(map(reader.accept, ("ANALYZE", "ANALYSE"))), dict[str, Option]()
    if reader.sees("(") and reader.peek(1).keyword not in QUERY_STARTS:
        options = clauses.options(reader)
    analyze |= options.pop("analyze", False) is True
    format_, query = options.pop("format", None), reader.rest()
    statement = None if options else _statement(TokenReader(query))
    if isinstance(statement, st.CreateIndex | st.RebuildIndex | st.ShowIndexes) and not analyze:
        return st.ExplainIndex(reader.text, statement)
    if not isinstance(statement, st.Query):
        raise NotSupportedError("EXPLAIN takes a query, and no option but ANALYZE and FORMAT.")
    return st.Explain(reader.text, query, analyze, None if format_ is None else str(format_))


def _show(reader: TokenReader) -> st.Statement:
    """Parse one of Skipstone's SHOW statements. Any other is left to DuckDB, as a query."""
    statement: st.Statement
    if access_statement := accounts.parse_show(reader):
        statement = access_statement
    elif reader.accept("SHOW FILES"):
        if not any(map(reader.accept, ("FROM", "IN", "ON"))):
            reader.fail("FROM and a table")
        statement = st.ShowFiles(reader.text, reader.name())
    elif reader.accept("SHOW PARTITIONS"):
        any(map(reader.accept, ("FROM", "IN", "ON")))
        statement = st.ShowPartitions(reader.text, reader.name(), clauses.partition(reader))
    elif reader.accept("SHOW MATERIALIZED VIEWS"):
        statement = st.ShowMaterializedViews(reader.text)
    elif reader.accept("SHOW PUBLICATIONS"):
        statement = st.ShowPublications(reader.text)
    elif reader.accept("SHOW KEYS"):
        statement = st.ShowKeys(reader.text)
    elif reader.accept("SHOW WAREHOUSES"):
        statement = st.ShowWarehouses(reader.text)
    elif reader.accept("SHOW USAGE"):
        statement = st.ShowUsage(reader.text)
    elif reader.accept("SHOW QUERIES"):
        statement = st.ShowQueries(reader.text)
    elif reader.accept("SHOW DATABASES"):
        statement = st.ShowDatabases(reader.text)
    elif reader.sees("SHOW TABLES") and reader.peek(2).keyword != "FROM" and reader.peek(2).text:
        statement = hive.parse_show_tables(reader)
    elif reader.accept("SHOW CREATE"):
        if not any(map(reader.accept, ("TABLE", "VIEW", "MATERIALIZED VIEW"))):
            reader.fail("TABLE or VIEW")
        statement = st.ShowCreate(reader.text, reader.name())
    elif reader.accept("SHOW TBLPROPERTIES"):
        name = reader.name()
        [*keys] = reader.bracketed_list(reader.identifier) if reader.sees("(") else ()
        statement = st.ShowTableProperties(reader.text, name, keys[0] if keys else None)
    elif reader.accept("SHOW LAYOUTS"):
        named = any(map(reader.accept, ("FROM", "IN", "ON")))
        statement = st.ShowLayouts(reader.text, reader.name() if named else None)
    elif reader.accept("SHOW STORAGE"):
        named = any(map(reader.accept, ("FROM", "IN", "ON")))
        statement = st.ShowStorage(reader.text, reader.name() if named else None)
    elif reader.accept("SHOW TUNING"):
        statement = st.ShowTuning(reader.text)
    elif reader.accept("SHOW CACHES"):
        statement = st.ShowCaches(reader.text)
    elif reader.accept("SHOW HISTORY"):
        named = any(map(reader.accept, ("FOR", "FROM", "ON")))
        statement = st.ShowHistory(reader.text, reader.name() if named else None)
    elif any(
        reader.accept(f"SHOW {formatted} {noun}")
        for formatted in ("", "FORMATTED")
        for noun in ("INDEX", "INDEXES")
    ):
        named = any(map(reader.accept, ("ON", "FROM", "IN")))
        table = reader.name() if named else None
        if table and any(map(reader.accept, ("FROM", "IN"))):
            table = (reader.identifier(), *table)
        statement = st.ShowIndexes(reader.text, table)
    elif reader.accept("SHOW IDXPROPERTIES"):
        name = reader.name()
        statement = st.ShowIndexProperties(
            reader.text, name, reader.name() if reader.accept("ON") else None
        )
    else:
        return st.Query(reader.text)
    reader.finish()
    return statement


def _set(reader: TokenReader) -> st.Statement:
    """Parse SET, RESET or USE."""
    if not _uses_a_schema(reader) and reader.accept("USE WAREHOUSE"):
        return admin.parse_use_warehouse(reader)
    if not _uses_a_schema(reader) and reader.accept("USE ACCOUNT"):
        return accounts.parse_use(reader)
    verb = reader.next().keyword
    if verb == "USE":
        is_default = fold_case(reader.peek().value) == HIVE_DEFAULT and reader.peek(1).kind == "end"
        return st.Set(
            f"USE {DEFAULT_SCHEMA}" if is_default else reader.text, "search_path", reader.until()
        )
    if reader.accept("VARIABLE"):
        return st.SetVariable(reader.text)
    scope = next(filter(reader.accept, ("GLOBAL", "SESSION", "LOCAL")), "")
    name = "timezone" if reader.accept("TIME ZONE") else fold_case(".".join(reader.name()))
    if name.startswith(hive.SETTINGS):
        return st.Set(reader.text, name, None)
    if verb == "RESET":
        reader.finish()
        return st.Set(reader.text, name, None, scope=scope)
    if not reader.accept("="):
        reader.accept("TO")
    if reader.at_end:
        reader.fail("a value")
    tokens = list(tokenize(clauses.without_query(reader.rest(), "The value of a setting")))
    if len(tokens) > 1:
        return st.Set(reader.text, name, reader.rest(), reader.rest(), scope)
    value = None if tokens[0].keyword == "DEFAULT" else tokens[0].value
    return st.Set(reader.text, name, value, scope=scope)


def _pragma(reader: TokenReader) -> st.Statement:
    """Parse a PRAGMA that assigns a setting, or one that only describes something."""
    reader.expect("PRAGMA")
    if reader.peek(1).keyword == "=":
        return _set(TokenReader("SET " + reader.rest()))
    if (name := fold_case(reader.identifier())) not in _DESCRIBING_PRAGMAS:
        raise NotSupportedError(f"PRAGMA {name} is not supported.")
    return st.Query(reader.text)


def _refresh(reader: TokenReader) -> st.Statement:
    return parse_refresh_table(reader) if reader.sees("REFRESH TABLE") else parse_refresh(reader)


def _describe(reader: TokenReader) -> st.Statement:
    """Parse Hive's DESCRIBE EXTENDED or FORMATTED. Any other is left to DuckDB, as a query."""
    reader.next()
    if not reader.peek(1).value.strip(".") or reader.next().keyword not in (
        "EXTENDED",
        "FORMATTED",
    ):
        return st.Query(reader.text)
    table = reader.name()
    reader.finish()
    return st.ShowTableDetails(reader.text, table)


def _analyze(reader: TokenReader) -> st.Analyze:
    reader.accept("VACUUM")
    reader.next()
    reader.accept("TABLE")
    table = None if reader.at_end else reader.name()
    columns = clauses.column_names(reader) or ()
    if reader.sees("PARTITION") or reader.sees("COMPUTE STATISTICS"):
        reader.until()  # Hive's clauses
    reader.finish()
    return st.Analyze(reader.text, table, columns)


def _vacuum(reader: TokenReader) -> st.Statement:
    return _analyze(reader) if reader.sees("VACUUM ANALYZE") else parse_vacuum(reader)


def _call(reader: TokenReader) -> st.Query:
    reader.expect("CALL")
    return st.Query("FROM " + reader.rest())


def _checkpoint(reader: TokenReader) -> st.Checkpoint:
    reader.accept("FORCE")
    reader.expect("CHECKPOINT")
    reader.finish()
    return st.Checkpoint(reader.text)


def _optimize(reader: TokenReader) -> st.Optimize:
    reader.expect("OPTIMIZE")
    reader.accept("TABLE")
    table = None if reader.at_end else reader.name()
    partition = clauses.partition(reader)
    reader.finish()
    return st.Optimize(reader.text, table, partition)


_PARSERS: dict[str, Callable[[TokenReader], st.Statement]] = {
    **dict.fromkeys(("BEGIN", "START"), _begin),
    **dict.fromkeys(("COMMIT", "END", "ROLLBACK", "ABORT"), _end),
    **dict.fromkeys(("SAVEPOINT", "RELEASE"), _savepoint),
    **dict.fromkeys(("GRANT", "REVOKE"), accounts.parse_grant),
    **dict.fromkeys(("ANALYZE", "ANALYSE"), _analyze),
    **dict.fromkeys(("DESCRIBE", "DESC"), _describe),
    "ADVISE": parse_advise,
    "ALTER": _alter,
    "ATTACH": session.parse_attach,
    "CACHE": parse_cache,
    "CALL": _call,
    "CHECKPOINT": _checkpoint,
    "COMMENT": schema_objects.parse_comment,
    "COPY": parse_copy,
    "CREATE": parse_create,
    "DEALLOCATE": session.parse_deallocate,
    "DELETE": _modify,
    "DETACH": session.parse_detach,
    "DROP": _drop,
    "EXECUTE": session.parse_execute,
    "EXPLAIN": _explain,
    "FORCE": _checkpoint,
    "FROM": parse_from,
    "INSERT": parse_insert,
    "LOAD": hive.parse_load,
    "MERGE": _modify,
    "OPTIMIZE": _optimize,
    "PRAGMA": _pragma,
    "PREPARE": session.parse_prepare,
    "PUBLISH": parse_publish,
    "REFRESH": _refresh,
    "REKEY": parse_rekey,
    "RESET": _set,
    "RESTORE": parse_restore,
    "ROTATE": parse_rotate,
    "SET": _set,
    "SHOW": _show,
    "TRUNCATE": _truncate,
    "UNDROP": parse_undrop,
    "UNPUBLISH": parse_publish,
    "UPDATE": _modify,
    "USE": _set,
    "VACUUM": _vacuum,
    "WITH": _with,
}
