"""Has DuckDB judge whether a write or a definition is valid, before any of it is stored.

A write runs as queries that Skipstone generates, and a query allows more than the write would: an
aggregate in RETURNING, a window in SET. So the statement itself is first bound on the *shadow
catalog*, which has the lake's tables as empty tables in DuckDB. What those cannot supply, such as
an older version of a table, is replaced by a *stand-in*: a subquery with the same columns and no
stored rows.

That a write is valid is cached by its *fingerprint*, the text without its literals, for as long as
the definitions and the settings stay the same. Long lists of literals are shortened first. What is
wrong with a literal shows when the generated queries run.

For CREATE and ALTER, the `with_checked_*` wrappers have DuckDB check only the parts that it would
otherwise never see, such as new names.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import pairwise
from weakref import WeakKeyDictionary

from skipstone.common.identifiers import fold_case, new_id
from skipstone.common.lru import LruCache, cached_if_short
from skipstone.engine.engine import Engine
from skipstone.engine.error_translation import is_misplaced_expression
from skipstone.engine.shadow_catalog import check_syntax
from skipstone.errors import DataError, NotSupportedError, ProgrammingError
from skipstone.model.schema.definitions import Table
from skipstone.model.values.types import SqlType
from skipstone.plan.analysis.plan_cache import PlanCache
from skipstone.plan.analysis.time_travel import CHANGES
from skipstone.read.query_runner import INTERNAL_QUERY, QueryRunner
from skipstone.sql.ast_statements import (
    Alter,
    CreateIndex,
    CreateTable,
    CreateView,
    Insert,
    Statement,
)
from skipstone.sql.codegen.ddl import can_declare_primary_key, full_name
from skipstone.sql.lexer.literal_lists import with_short_lists
from skipstone.sql.lexer.parameters import (
    NamedParameters,
    Params,
    inline_parameters,
    values_used_in,
    with_named_parameters,
)
from skipstone.sql.lexer.text_edits import with_replacements
from skipstone.sql.lexer.tokenizer import Token, TokenReader, tokenize
from skipstone.sql.parser import alter as al
from skipstone.sql.parser.schema_objects import KINDS, CreateObject
from skipstone.sql.parser.script import parse_script
from skipstone.sql.parser.update_delete_merge import Modification
from skipstone.sql.quoting import identifier, literal
from skipstone.statements.context.transaction_context import Handler, TransactionContext
from skipstone.statements.results import StatementResult

_MAX_VERDICTS = 512
_LONGEST_KEY = 512  # a longer fingerprint is cached by its hash
_VALID: WeakKeyDictionary[PlanCache, LruCache[str | bytes, None]] = WeakKeyDictionary()
_BEFORE_A_TABLE = ("FROM", "JOIN", "USING", ",", "(", ":")
_AFTER_A_CTES_COLUMNS = ("AS (", "AS MATERIALIZED", "AS NOT", "USING KEY")
_REFUSALS = (DataError, NotSupportedError, ProgrammingError)


def check_insert(
    context: TransactionContext, statement: Insert, table: Table, params: Params
) -> None:
    """Raise the error that DuckDB would give for this INSERT, if any.

    The query of its rows is not bound here, since DuckDB judges that when it runs.
    """

    def judge() -> None:
        text, named = with_named_parameters(statement.text, params) if statement.tail else ("", {})
        [insert] = parse_script(text) if named else [statement]
        assert isinstance(insert, Insert)
        columns = [table.column(name) for name in insert.columns or ()] or table.writable_columns
        rows = _stand_in((each.name, each.type) for each in columns) if insert.query else ""
        judged = f"{insert.head} {rows}\n{insert.tail}"
        needs_key = insert.on_conflict is not None and not has_declared_keys(context, table)
        if needs_key or not (insert.tail or insert.by_name) or not _bind(context, judged, named):
            _check_returning(context, judged, table, insert.alias, insert.returning, named)

    tail = statement.tail and _fingerprint(statement.tail)
    _judge_once(context.plan_cache, f"{statement.head}\0{tail}", judge)


def has_declared_keys(context: TransactionContext, table: Table) -> bool:
    """Whether the shadow catalog has all keys of the table, so that it can judge ON CONFLICT."""
    if any(each.is_unique for each in context.snapshot.definitions.indexes(table)):
        return False
    return not table.primary_key or can_declare_primary_key(table)


def check_modification(
    context: TransactionContext,
    text: str,
    statement: Modification,
    source: str | None,
    params: NamedParameters,
) -> None:
    """Raise the error that DuckDB would give for this UPDATE, DELETE or MERGE, if any.

    Args:
        text: The statement, with its parameters named.
        source: A FROM item with rows of the statement's source, if that was read. It stands in for
            a source that DuckDB cannot bind.
    """

    short = with_short_lists(text)

    def judge() -> None:
        is_exact, judged = context.shadow_catalog.can_bind(short, params), text
        if statement.source and source and (not is_exact or _may_time_travel(short)):
            end = statement.source_at + len(statement.source)
            is_exact, judged = False, f"{text[: statement.source_at]}{source}{text[end:]}"
        # A shortened list may have another type, so only an error in the full text counts.
        with suppress(*_REFUSALS):
            if short != text and _bind(context, with_short_lists(judged), params, is_exact):
                return
        if not _bind(context, judged, params, is_exact):
            _check_in_parts(context, text, statement, params)

    _judge_once(context.plan_cache, _fingerprint(short), judge)


def with_checked_name(handler: Handler) -> Handler:
    """Wrap a CREATE handler, so that DuckDB's parser first checks the new names.

    The columns' types and the query need no such check: DuckDB reads them when the handler runs.
    """

    def checked(
        context: TransactionContext, statement: Statement, params: Params
    ) -> StatementResult:
        if outline := _outline(statement):
            _check_syntax(context.engine, outline)
        return handler(context, statement, params)

    return checked


def _outline(statement: Statement) -> str | None:
    """Return a minimal CREATE in DuckDB's syntax that has the new names as they were written.

    None for Hive's forms of CREATE INDEX and CREATE DATABASE, which have keywords of their own.
    """
    reader = TokenReader(statement.text)
    reader.until("TABLE", "VIEW", "INDEX", "SCHEMA", "DATABASE", *KINDS)
    kind = reader.next().keyword
    may_be_skipped = reader.accept("IF NOT EXISTS")
    start = reader.peek().start
    reader.name()
    head = f"CREATE {kind} {statement.text[start : reader.peek().start]}\n"
    if isinstance(statement, CreateObject):
        return statement.text
    if isinstance(statement, CreateIndex):
        return None if statement.hive else f"{head} ON t (a)"
    if kind in ("SCHEMA", "DATABASE"):
        return head if kind == "SCHEMA" else None
    if getattr(statement, "aliases", ()):
        elements = reader.bracketed_list(lambda: reader.until(",", ")"))
        head += f"({', '.join(each for each in elements if len([*tokenize(each)]) == 1)})"
    query = statement.query if isinstance(statement, CreateTable | CreateView) else None
    return f"{head} AS {query if query and may_be_skipped else 'SELECT 1'}"


def with_checked_alteration(handler: Handler) -> Handler:
    """Wrap the ALTER handler, so that DuckDB first checks a new name or a USING expression.

    The other forms of ALTER are Skipstone's own, or have parts that DuckDB reads anyway.
    """

    def checked(context: TransactionContext, statement: Alter, params: Params) -> StatementResult:
        namespace, rest = context.namespace, statement.text[statement.rest_at :]
        if not namespace.is_temporary(statement.table):
            match al.parse_alteration(statement.text, statement.rest_at):
                case al.Rename() | al.RenameColumn():
                    _check_syntax(context.engine, f"ALTER TABLE t {rest}")
                case al.SetType(using=str()) as change:
                    _check_using(context, statement, change)
        return handler(context, statement, params)

    return checked


def without_backticks(text: str) -> str:
    """Return the text with Hive's `backticks` around names changed to double quotes."""
    names = [each for each in tokenize(text) if each.text.startswith("`")] if "`" in text else []
    return with_replacements(text, ((e.start, e.end, identifier(e.value)) for e in names))


def _check_using(context: TransactionContext, statement: Alter, change: al.SetType) -> None:
    """Try a USING expression on a spare column, to which no primary key or default applies."""
    if type(table := context.namespace.find(statement.table)) is not Table:
        return
    alter, spare = f"ALTER TABLE {full_name(table)}", identifier(new_id())
    with context.shadow_catalog.session_cursor(statement.text) as cursor, cursor.transaction():
        cursor.run(f"{alter} ADD {spare} VARCHAR")
        cursor.run(f"{alter} ALTER {spare} TYPE VARCHAR USING {change.using}")
        cursor.run(f"{alter} DROP {spare}")


def _judge_once(plan_cache: PlanCache, fingerprint: str, judge: Callable[[], None]) -> None:
    """Call `judge`, unless it has already passed a statement with this fingerprint."""
    valid = _VALID.get(plan_cache) or _VALID.setdefault(plan_cache, LruCache(_MAX_VERDICTS))
    is_short = len(fingerprint) <= _LONGEST_KEY  # hashing would slow a small commit
    key = fingerprint if is_short else sha256(fingerprint.encode(errors="surrogatepass")).digest()
    valid.get_or_make(key, judge)


@cached_if_short
def _fingerprint(text: str) -> str:
    tokens = tokenize(text)
    return "\0".join(t.kind if t.kind in ("string", "number") else f" {t.text}" for t in tokens)


def _bind(
    context: TransactionContext, text: str, params: NamedParameters, is_exact: bool = True
) -> bool:
    """Bind the text, and raise what DuckDB finds wrong. Return False if DuckDB cannot tell.

    A text with a stand-in, or one that is only a part of a statement, is not exact: it may fail
    though the statement is valid. It is refused only for an expression in the wrong place. The
    write's own queries find all other errors.
    """
    time_travels = _may_time_travel(text)
    try:
        judged = _without_time_travel(context.query_runner, text, params) if time_travels else text
        return _bind_on_shadow_catalog(context, judged, params)
    except _REFUSALS as error:
        if (is_exact and not time_travels) or is_misplaced_expression(error):
            raise
        return False


def _bind_on_shadow_catalog(
    context: TransactionContext, text: str, params: NamedParameters
) -> bool:
    """Bind the text on the shadow catalog. Return False if DuckDB would have to read rows."""
    shadow_catalog = context.shadow_catalog
    text = without_backticks(_with_constant_returning(text, params))
    used, plan_cache = values_used_in(text, params), context.plan_cache
    if shadow_catalog.reads_pipe(text, used):
        return False
    files = ", ".join(map(literal, plan_cache.files(plan_cache.mentioned_names(text))))
    with (
        shadow_catalog.session_cursor(text) as cursor,
        shadow_catalog.files_as_views(cursor, f"FROM {files}"),
    ):
        return cursor.columns(text, used) is not None


def _with_constant_returning(text: str, params: NamedParameters) -> str:
    """Return the text with constants for the parameters in RETURNING, where DuckDB takes none."""
    (reader := TokenReader(text)).until("RETURNING")
    at = reader.peek().start
    if not (used := values_used_in(text[at:], params)):
        return text
    clause = inline_parameters(text[at:], used) or inline_parameters(text[at:], dict.fromkeys(used))
    return f"{text[:at]}{clause}"


def _check_in_parts(
    context: TransactionContext, text: str, statement: Modification, params: NamedParameters
) -> None:
    """Check RETURNING and each value in SET separately.

    This is for a statement that cannot be bound whole, as when a subquery reads a pipe.
    """
    table, alias = context.namespace.table(statement.table), statement.alias
    _check_returning(context, text, table, alias, statement.returning, params)
    updates = (action for action in statement.actions if action.verb == "UPDATE")
    for value in filter(None, (each for action in updates for each in action.values or ())):
        # WHERE takes the same expressions as SET.
        part = f"DELETE FROM {full_name(table)} AS {identifier(alias)} WHERE ({value}) IS NULL"
        _bind(context, f"{statement.ctes}\n{part}", params, is_exact=False)


def _check_returning(
    context: TransactionContext,
    text: str,
    table: Table,
    alias: str,
    returning: str | None,
    params: NamedParameters,
) -> None:
    """Check the syntax of a statement that is not bound whole, and bind its RETURNING alone."""
    _check_syntax(context.engine, text)
    if returning:
        merge = f"MERGE INTO {full_name(table)} AS {identifier(alias)} USING (SELECT 1) ON true"
        _bind(context, f"{merge} WHEN MATCHED THEN DELETE RETURNING {returning}", params)


def _check_syntax(engine: Engine, text: str) -> None:
    with engine.cursor() as cursor:
        check_syntax(cursor, without_backticks(text))


def _stand_in(columns: Iterable[tuple[str, SqlType]]) -> str:
    """Return a query that has these columns, and reads no table."""
    items = (f"CAST(NULL AS {type_.text}) AS {identifier(name)}" for name, type_ in columns)
    return f"SELECT {', '.join(items)}"


def _may_time_travel(text: str) -> bool:
    """Whether the text may have an `AT (...)` clause or a call of `changes()`."""
    pairs = pairwise(tokenize(text))
    return any(
        after.text == "(" and fold_case(word.value) in ("at", CHANGES) for word, after in pairs
    )


def _without_time_travel(runner: QueryRunner, text: str, params: NamedParameters) -> str:
    """Return the text with a stand-in for each table that has AT, and for each changes()."""
    for start, end, alias in reversed(list(_time_travel_references(text))):
        query = f"FROM {text[start:end]}"
        used = values_used_in(query, params)
        with runner.prepare(
            query, used, INTERNAL_QUERY._replace(may_distribute=False, is_explained=True)
        ) as prepared:
            columns = prepared.cursor.columns(prepared.sql, used) or []
        text = f"{text[:start]}({_stand_in(columns)}) {alias}{text[end:]}"
    return text


def _time_travel_references(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield the start and end of each time-travel reference, and the alias for its stand-in."""
    tokens, end = list(tokenize(text)), 0
    for at, token in enumerate(tokens[:-2]):
        if tokens[at + 1].text != "(" or token.start < end:
            continue
        if token.keyword == "AT" and tokens[at + 2].keyword in ("VERSION", "TIMESTAMP"):
            reader = TokenReader(text, start := _start_of_table(tokens[:at]))
            name = reader.name()
            has_prefix = text[:start].rstrip().endswith(":")
            alias = text[reader.peek().start : token.start]
            alias = alias or ("" if has_prefix else identifier(name[-1]))
        elif fold_case(token.value) == CHANGES and tokens[at - 1].keyword in _BEFORE_A_TABLE:
            start, alias = token.start, ""
        else:
            continue
        reader = TokenReader(text, tokens[at + 1].end)
        reader.until(")")
        closing = reader.next()
        if not any(map(reader.sees, _AFTER_A_CTES_COLUMNS)):
            yield start, (end := closing.end), alias


def _start_of_table(tokens: Sequence[Token]) -> int:
    """Return the offset of the table name in which the tokens end.

    An alias, and a list of aliases of columns, may follow the name.
    """
    at = len(tokens) - 1
    if tokens[at].text == ")":
        at = max(i for i, token in enumerate(tokens) if token.text == "(") - 1
    while at and tokens[at - 1].keyword not in _BEFORE_A_TABLE:
        at -= 1
    return tokens[at].start
