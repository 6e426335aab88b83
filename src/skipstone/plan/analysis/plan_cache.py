"""The plan cache, which is the entry point of analysis.

An analysis does not depend on the values of a query's literals and parameters. So `WHERE id = 1`
and `WHERE id = 2` share one, and the second query is not parsed by the planner at all.

An analysis is the query's text with holes for its tables and literals, and what each table's scan
needs. It is cached by the query's *fingerprint*, the text without its literals. A literal that the
analysis does depend on, like the 2 of `ORDER BY 2`, is *pinned*: a query must repeat it to share
that analysis.

A query that cannot be analysed is *unplannable*, and runs as written on full scans. For that case,
`PlanCache` also tells from a statement's words alone which tables and files it might read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from skipstone.common.identifiers import fold_case
from skipstone.common.lru import LruCache
from skipstone.errors import AccessError, NotSupportedError
from skipstone.model.schema.definitions import Table, View
from skipstone.model.state.name_resolution import Namespace
from skipstone.plan.analysis.analyzed_query import AnalyzedQuery, ScanRequest
from skipstone.plan.analysis.analyzer import TAKES_TABLE_NAMES, Analyzer
from skipstone.plan.analysis.from_items import AnalysisContext, InMemoryColumns
from skipstone.plan.analysis.join_equivalences import add_transitive_predicates
from skipstone.plan.analysis.query_block_finder import QueryBlocks
from skipstone.plan.analysis.sql_template import TemplatePart
from skipstone.plan.analysis.table_refs import (
    JoinFilter,
    OpaqueSource,
    TableRef,
)
from skipstone.plan.analysis.time_travel import CHANGES, NoTimeTravel, TimeTravelResolver
from skipstone.plan.analysis.view_hoisting import Binds
from skipstone.plan.expansion.expander import Expander
from skipstone.plan.expr.column_references import Parse
from skipstone.plan.expr.duckdb_ast import ROWID, UnplannableError
from skipstone.plan.expr.parameterize import LiteralSlot, ParameterizedQuery, SourceText
from skipstone.plan.expr.predicates import combine_predicates
from skipstone.sql.lexer.name_scan import MentionedNames, scan_names
from skipstone.sql.lexer.time_functions import CLOCK_FUNCTIONS, CURRENT_QUERY, clock_functions

IsFresh = Callable[[View], bool]
"""Says whether a materialized view's backing table can be read in the view's place."""

_USES_ANOTHER_CURSOR = "json_execute_serialized_sql"
# They change settings, to report the SQL that Skipstone runs, possibly to any file.
_TRACING = frozenset({"enable_logging", "enable_profiling"})
_DEPEND_ON_ORDER = frozenset({"sample", "tablesample", "positional", ROWID})
_CATALOG_WORDS = (
    "information_schema",
    "pg_",
    "duckdb_",
    "sqlite_",
    "pragma",
    "show",
    "current_schema",
)
_MAX_FINGERPRINTS = 512
# The most analyses that are kept for one fingerprint.
_MAX_VARIANTS = 16
_MAX_CACHED_LENGTH = 64 << 10


class PlanCache:
    """Analyses queries in one namespace, and caches the results by the queries' fingerprints.

    The cached analyses hold for as long as the namespace does. One fingerprint may have several,
    which differ in their pinned literals or in which views were fresh.

    Args:
        expander: It has the namespace.
        is_file: Whether a name in FROM is that of a file which Skipstone's loader reads.
        is_pure: Whether a function depends only on its arguments and the settings.
        binary_text: Whether text compares by its bytes, as it does with no default collation.
    """

    def __init__(
        self,
        expander: Expander,
        is_file: Callable[[str], bool],
        is_pure: Callable[[str], bool],
        binds: Binds,
        binary_text: bool,
    ) -> None:
        self.expander, self.namespace = expander, expander.namespace
        self._is_pure = is_pure
        self._binds = binds
        self._binary_text = binary_text
        self._is_file = is_file
        self._cache: LruCache[tuple[object, ...], list[AnalyzedQuery]] = LruCache(_MAX_FINGERPRINTS)

    def find(self, query: ParameterizedQuery, is_fresh: IsFresh) -> AnalyzedQuery | None:
        """Return a cached analysis that holds for the query, if there is one."""
        literals = query.literals
        for analyzed in self._cache.get(query.fingerprint) or ():
            if not (analyzed.pinned or analyzed.views):
                return analyzed
            if all(literals[number] == text for number, text in analyzed.pinned.items()) and all(
                is_fresh(view) == was for view, was in analyzed.views if view.backing_table
            ):
                return analyzed
        return None

    def analyse(
        self,
        query: ParameterizedQuery,
        parse: Parse,
        in_memory_columns: InMemoryColumns,
        time_travel: TimeTravelResolver,
        is_fresh: IsFresh,
    ) -> AnalyzedQuery:
        """Analyse the query. Cache the result, unless the text is very long or has time travel."""
        definitions = self.namespace.definitions
        query_blocks = QueryBlocks(definitions) if definitions.materialized else None
        analyzed = self._analyse(
            query, self._new_context(parse, in_memory_columns, time_travel, is_fresh, query_blocks)
        )
        varying = {part.number for part in analyzed.parts if isinstance(part, LiteralSlot)}
        analyzed.pinned = {n: text for n, text in enumerate(query.literals) if n not in varying}
        if len(query.text) <= _MAX_CACHED_LENGTH and not analyzed.reads_past:
            variants = self._cache.get(query.fingerprint) or []
            self._cache.put(query.fingerprint, [analyzed, *variants[: _MAX_VARIANTS - 1]])
        return analyzed

    def inspect(
        self, query: ParameterizedQuery, parse: Parse, is_fresh: IsFresh | None = None
    ) -> AnalyzedQuery:
        """Analyse the query with all its query blocks, and do not cache the result.

        Without `is_fresh`, every view is expanded, and no query block is marked for replacement.
        """
        query_blocks = QueryBlocks(self.namespace.definitions, marks=is_fresh is not None)
        is_fresh = is_fresh or (lambda _: False)
        return self._analyse(
            query, self._new_context(parse, lambda _: None, NoTimeTravel(), is_fresh, query_blocks)
        )

    def unplannable(self, text: str, why: str) -> AnalyzedQuery:
        """Return the analysis of a statement that has to run as written, for the reason `why`."""
        return self._unplannable(text, self.mentioned_names(text), why)

    def _new_context(
        self,
        parse: Parse,
        in_memory_columns: InMemoryColumns,
        time_travel: TimeTravelResolver,
        is_fresh: IsFresh,
        query_blocks: QueryBlocks | None,
    ) -> AnalysisContext:
        return AnalysisContext(
            self.namespace, self.expander.view, parse, self._is_file, self._is_pure, self._binds,
            in_memory_columns, time_travel, is_fresh, query_blocks,
        )  # fmt: skip

    def _analyse(self, query: ParameterizedQuery, statement: AnalysisContext) -> AnalyzedQuery:
        text, temporary, mentioned = (
            query.text,
            self.namespace.temp_objects,
            self.mentioned_names(query.text),
        )
        if mentioned.calls & self.namespace.macro_names:
            return self._unplannable(text, mentioned, "it calls a macro")
        if CURRENT_QUERY in mentioned.calls and mentioned.names & {"system", "pg_catalog"}:
            return self._unplannable(
                text, mentioned, "it may call current_query() by its full name"
            )
        files = self.files(mentioned)
        reads_catalog = (
            "current_schema" in mentioned.names
            or "pragma" in mentioned.names
            or _are_catalogs(mentioned.calls)
        )
        if not mentioned.may_name_a_table:
            clock = self._clock(mentioned)
            return AnalyzedQuery(
                [text],
                needs_session_cursor=bool(temporary),
                reads_catalog=reads_catalog,
                clock=clock,
            )
        try:
            parts, _ = Analyzer(SourceText(text, query), statement).run()
            joins = [join for join in statement.joins if _can_probe(join)]
        except UnplannableError as why:
            return self._unplannable(text, mentioned, str(why))
        except RecursionError:
            return self._unplannable(text, mentioned, "it nests too deeply")
        if files and (statement.changes_names or statement.describes):
            return self._unplannable(text, mentioned, "the names of its columns depend on a file")
        reads_temporary = not statement.reads_only_lake or "getvariable" in mentioned.calls
        add_transitive_predicates(statement.joins, self._binary_text)
        return AnalyzedQuery(
            _with_texts_joined(parts),
            [_scan_request(part) for part in parts if isinstance(part, TableRef)],
            changes_names=statement.changes_names,
            needs_session_cursor=bool(temporary) and (reads_temporary or statement.changes_names),
            reads_catalog=reads_catalog or statement.describes or statement.has_unknown_table,
            reads_past=statement.reads_past,
            joins=joins,
            query_blocks=statement.query_blocks,
            views=list(statement.views.values()),
            table_functions=frozenset(statement.table_functions),
            clock=self._clock(mentioned),
            opens_paths=opens_paths(mentioned),
            direct_shape=None if statement.views or statement.cte_names else statement.direct_shape,
        )

    def _unplannable(self, text: str, mentioned: MentionedNames, why: str) -> AnalyzedQuery:
        """Return the fallback to full scans, or refuse a statement that would go wrong with it."""
        tables = self.tables(mentioned)
        keeps_order = self._hides_names(mentioned) or bool(mentioned.names & _DEPEND_ON_ORDER)
        if ROWID in mentioned.names and any(ROWID not in each.columns_by_name for each in tables):
            raise NotSupportedError(f"rowid cannot be read in this statement, since {why}.")
        for view in self.namespace.definitions.definer_views:
            if fold_case(view.name) in mentioned.names:
                raise AccessError(
                    f'This statement needs SELECT on all that "{view.name}" reads, since {why}. '
                    "Read the view into a temporary table first."
                )
        for stored in self.namespace.definitions.materialized:
            if fold_case(stored.name) in mentioned.names and (name := self._shadowed_name(stored)):
                raise NotSupportedError(
                    f'"{stored.name}" cannot be read in this statement while a temporary table or '
                    f'USE gives "{name}" another meaning, since {why}.'
                )
        return AnalyzedQuery(
            [text],
            [ScanRequest(table, table.columns, None, keeps_order) for table in tables],
            clock=self._clock(mentioned),
            unplannable_reason=why,
            needs_session_cursor=True,
            opens_paths=opens_paths(mentioned),
        )

    def _shadowed_name(self, view: View) -> str | None:
        """Return a name that DuckDB would look up otherwise than the materialized view does."""
        namespace, view_path = self.namespace, (fold_case(view.schema),)
        own = Namespace(namespace.definitions, view_path)
        here = Namespace(namespace.definitions, view_path + namespace.search_path)
        for dependency in view.dependencies:
            name = (dependency.name,)
            if namespace.is_temporary(name) or own.find(name) not in (None, here.find(name)):
                return dependency.name
        return None

    def tables(self, mentioned: MentionedNames) -> list[Table]:
        """Return every table that a statement which mentions these names might read."""
        definitions = self.namespace.definitions
        tables = [*definitions.tables, *definitions.index_tables]
        if self._hides_names(mentioned):
            return tables
        return [table for table in tables if fold_case(table.name) in mentioned.names]

    def relations(self, mentioned: MentionedNames) -> set[str] | None:
        """Return the names of what the statement might read or describe, or None for anything."""
        uses_objects = mentioned.names & self.namespace.definitions.object_names
        is_open = uses_objects or self._hides_names(mentioned) or _are_catalogs(mentioned.names)
        return None if is_open else mentioned.names

    def files(self, mentioned: MentionedNames) -> list[str]:
        """Return every file that the statement might read through the loader."""
        known = self.namespace.definitions.relation_names | self.namespace.temp_objects.relations
        return [
            each
            for each in mentioned.sources
            if self._is_file(each) and fold_case(each) not in known
        ]

    def mentioned_names(self, text: str) -> MentionedNames:
        """Return the names that the text mentions, and those of every view that it may read.

        Raises:
            NotSupportedError: If it calls a function that cannot be allowed, or writes in a CTE.
        """
        mentioned = scan_names(text)
        relations = self.namespace.definitions.relations.values()
        views = [each for each in relations if isinstance(each, View)]
        views += self.namespace.temp_objects.views.values()
        while named := [view for view in views if fold_case(view.name) in mentioned.names]:
            views = [view for view in views if fold_case(view.name) not in mentioned.names]
            for view in named:
                mentioned.add(sql := self.expander.view(view).sql)
                if sql is not view.sql:  # which DuckDB binds as it was written
                    mentioned.names |= scan_names(view.sql).names
        if _USES_ANOTHER_CURSOR in mentioned.calls:
            raise NotSupportedError(f"{_USES_ANOTHER_CURSOR} cannot read the lake. Use query().")
        if tracing := mentioned.calls & _TRACING:
            raise NotSupportedError(f"{min(tracing)}() is not supported. Use EXPLAIN ANALYZE.")
        if mentioned.writes_in_cte:
            raise NotSupportedError(
                "A CTE cannot change rows or write a file. Use two statements in a transaction."
            )
        return mentioned

    def _hides_names(self, mentioned: MentionedNames) -> bool:
        """Whether the statement may read a table whose name is not among those that it mentions."""
        return bool(mentioned.calls & {CHANGES, *TAKES_TABLE_NAMES, *self.namespace.macro_names})

    def _clock(self, mentioned: MentionedNames) -> frozenset[str]:
        hides_calls = mentioned.calls & {"query", *self.namespace.macro_names}
        return clock_functions(
            {*CLOCK_FUNCTIONS, CURRENT_QUERY} if hides_calls else mentioned.names
        )


def _are_catalogs(names: Iterable[str]) -> bool:
    return any(name.startswith(_CATALOG_WORDS) for name in names)


def opens_paths(mentioned: MentionedNames) -> bool:
    """Whether the statement calls one of DuckDB's own file readers, such as read_csv."""
    return any(call.startswith("read_") for call in mentioned.calls)


def _can_probe(join: JoinFilter) -> bool:
    """Whether a probe query can read the join's keys, and its target may be pruned."""
    sources = join.target.source, join.keys.source
    return all(
        each.resolve() if isinstance(each, OpaqueSource) else not each.is_repeated
        for each in sources
    )


def _scan_request(reference: TableRef) -> ScanRequest:
    predicate, pushdown = combine_predicates(False, reference.predicates), reference.pushdown
    if reference.is_repeated:
        predicate = pushdown = None
    return ScanRequest(
        reference.table, reference.columns, predicate, reference.keeps_order, reference.id_names,
        reference.past_snapshot, pushdown,
    )  # fmt: skip


def _with_texts_joined(parts: Iterable[TemplatePart]) -> list[TemplatePart]:
    """Return the parts with adjacent texts joined, so that each execution has fewer to render."""
    joined: list[TemplatePart] = []
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        else:
            joined.append(part)
    return joined
