"""A query's shape: all that is known of it before its literals and parameters are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from skipstone.common.identifiers import fold_case
from skipstone.common.lru import LruCache
from skipstone.errors import AccessError, NotSupportedError
from skipstone.model.schema.definitions import Column, DefinerView, Table, View
from skipstone.model.state.name_resolution import Namespace
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.analysis.analyzer import TAKES_TABLE_NAMES, Analysis
from skipstone.plan.analysis.from_items import AnalysisContext, HeldColumns, Parse
from skipstone.plan.analysis.join_equivalences import carry_over
from skipstone.plan.analysis.query_block_finder import Blocks
from skipstone.plan.analysis.sql_template import Piece
from skipstone.plan.analysis.table_refs import (
    JoinFilter,
    MetadataAggregate,
    OpaqueSource,
    TableRef,
    TopK,
)
from skipstone.plan.analysis.time_travel import CHANGES, NoPast, TimeTravelResolver
from skipstone.plan.analysis.view_hoisting import Binds
from skipstone.plan.expr.duckdb_ast import ROWID, UnplannableError
from skipstone.plan.expr.expressions import reads_clock
from skipstone.plan.expr.parameterize import LiteralSlot, ParameterizedQuery, SourceText
from skipstone.plan.expr.predicates import Predicate, group, tests_in
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.lexer.name_scan import MentionedNames, words_in
from skipstone.sql.lexer.time_functions import CLOCK_FUNCTIONS, CURRENT_QUERY, clock_functions

IsFresh = Callable[[View], bool]

_USES_ANOTHER_CURSOR = "json_execute_serialized_sql"
# They change settings, to report the SQL that Skipstone runs, possibly to any file.
_TRACING = frozenset({"enable_logging", "enable_profiling"})
_CATALOG_WORDS = (
    "information_schema",
    "pg_",
    "duckdb_",
    "sqlite_",
    "pragma",
    "show",
    "current_schema",
)
_MAX_SKELETONS = 512
_MAX_VARIANTS = 16
_MAX_CACHED_LENGTH = 64 << 10


@dataclass(frozen=True)
class ScanRequest:
    """What one table reference needs."""

    table: Table
    columns: tuple[Column, ...]
    predicate: Predicate | None
    keeps_order: bool
    id_names: tuple[str, ...] = ()
    past: Snapshot | None = None
    goal: TopK | MetadataAggregate | None = None

    @cached_property
    def column_ids(self) -> tuple[int, ...]:
        return tuple(column.id for column in self.columns)

    @cached_property
    def is_plain(self) -> bool:
        """Whether DuckDB surely skips the same blocks for the predicate."""
        return all(isinstance(test.subject, Column) for test in tests_in(self.predicate))

    @cached_property
    def projection(self) -> Projection:
        return Projection(self.columns, self.id_names)


@dataclass
class AnalyzedQuery:
    """`uses` has an item for each Reference among the pieces, in order.

    If the query is `unclear` (this says why), it runs as written, and `uses` lists every table
    that it might read. `pinned` holds the literals that may not vary. `opens_paths` says that it
    calls one of DuckDB's own readers, and `asks_catalog` that it may describe the lake or name a
    table that is unknown here. `clock` has the functions by which it may ask the time. It
    holds only while each of its `views` is as fresh as it says.
    """

    pieces: list[Piece]
    uses: list[ScanRequest] = field(default_factory=list)
    pinned: Mapping[int, str] = field(default_factory=dict)
    opens_paths: bool = False
    unclear: str = ""
    changes_names: bool = False
    is_temporary: bool = False
    asks_catalog: bool = False
    reads_past: bool = False
    clock: frozenset[str] = frozenset()
    fits_arrow: bool | None = None
    joins: list[JoinFilter] = field(default_factory=list)
    blocks: Blocks | None = None
    views: Sequence[tuple[View, bool]] = ()
    table_functions: frozenset[str] = frozenset()

    @cached_property
    def numbers(self) -> dict[object, int]:
        """The position of each Reference among the uses."""
        references = (piece for piece in self.pieces if isinstance(piece, TableRef))
        return {reference: number for number, reference in enumerate(references)}

    @property
    def relations(self) -> list[Table | View]:
        return [*(use.table for use in self.uses), *(view for view, _ in self.views)]

    @cached_property
    def closed_views(self) -> list[DefinerView]:
        return [view for view, _ in self.views if isinstance(view, DefinerView)]

    @cached_property
    def reads_clock(self) -> bool:
        predicates = [use.predicate for use in self.uses]
        predicates += (each for join in self.joins for each in join.keys.source.predicates)
        tests = [test for predicate in predicates for test in tests_in(predicate)]
        exprs = [expr for test in tests for expr in (test.subject, *test.operands)]
        return any(map(reads_clock, exprs + [join.keys.expr for join in self.joins]))


class PlanCache:
    """The shapes of recent queries, which hold for as long as the namespace does."""

    def __init__(
        self,
        namespace: Namespace,
        is_file: Callable[[str], bool],
        is_pure: Callable[[str], bool],
        binds: Binds,
        binary_text: bool,
    ) -> None:
        self.namespace = namespace
        self._is_pure = is_pure
        self._binds = binds
        self._binary_text = binary_text
        self._is_file = is_file
        self._cache: LruCache[tuple[object, ...], list[AnalyzedQuery]] = LruCache(_MAX_SKELETONS)

    def find(self, query: ParameterizedQuery, is_fresh: IsFresh) -> AnalyzedQuery | None:
        literals = query.literals
        for shape in self._cache.get(query.skeleton) or ():
            if all(literals[number] == text for number, text in shape.pinned.items()) and all(
                is_fresh(view) == was for view, was in shape.views if view.store
            ):
                return shape
        return None

    def analyse(
        self,
        query: ParameterizedQuery,
        parse: Parse,
        held: HeldColumns,
        past: TimeTravelResolver,
        is_fresh: IsFresh,
    ) -> AnalyzedQuery:
        definitions = self.namespace.definitions
        blocks = Blocks(definitions) if definitions.materialized else None
        shape = self._analyse(query, self._findings(parse, held, past, is_fresh, blocks))
        varying = {piece.number for piece in shape.pieces if isinstance(piece, LiteralSlot)}
        shape.pinned = {n: text for n, text in enumerate(query.literals) if n not in varying}
        if len(query.text) <= _MAX_CACHED_LENGTH and not shape.reads_past:
            variants = self._cache.get(query.skeleton) or []
            self._cache.put(query.skeleton, [shape, *variants[: _MAX_VARIANTS - 1]])
        return shape

    def inspect(
        self, query: ParameterizedQuery, parse: Parse, is_fresh: IsFresh | None = None
    ) -> AnalyzedQuery:
        """With all its blocks. Without `is_fresh`, no view's stored rows take the place of any."""
        blocks = Blocks(self.namespace.definitions, marks=is_fresh is not None)
        is_fresh = is_fresh or (lambda _: False)
        return self._analyse(
            query, self._findings(parse, lambda _: None, NoPast(), is_fresh, blocks)
        )

    def unclear(self, text: str, why: str) -> AnalyzedQuery:
        """The shape of a statement that DuckDB runs as written."""
        return self._unclear(text, self.words(text), why)

    def _findings(
        self,
        parse: Parse,
        held: HeldColumns,
        past: TimeTravelResolver,
        is_fresh: IsFresh,
        blocks: Blocks | None,
    ) -> AnalysisContext:
        return AnalysisContext(
            self.namespace, parse, self._is_file, self._is_pure, self._binds, held, past, is_fresh,
            blocks,
        )  # fmt: skip

    def _analyse(self, query: ParameterizedQuery, findings: AnalysisContext) -> AnalyzedQuery:
        text, private, words = query.text, self.namespace.private, self.words(query.text)
        if words.calls & private.macros:
            return self._unclear(text, words, "it calls a macro")
        if CURRENT_QUERY in words.calls and words.names & {"system", "pg_catalog"}:
            return self._unclear(text, words, "it may call current_query() by its full name")
        files = self.files(words)
        asks_catalog = (
            "current_schema" in words.names or "pragma" in words.names or _are_catalogs(words.calls)
        )
        if not words.may_name_a_table:
            clock = self._clock(words)
            return AnalyzedQuery(
                [text], is_temporary=bool(private), asks_catalog=asks_catalog, clock=clock
            )
        try:
            pieces, _ = Analysis(SourceText(text, query), findings).run()
            joins = [join for join in findings.joins if _can_follow(join)]
        except UnplannableError as why:
            return self._unclear(text, words, str(why))
        except RecursionError:
            return self._unclear(text, words, "it nests too deeply")
        if files and (findings.changes_names or findings.describes):
            return self._unclear(text, words, "the names of its columns depend on a file")
        reads_private = not findings.reads_only_lake or "getvariable" in words.calls
        carry_over(findings.joins, self._binary_text)
        return AnalyzedQuery(
            _joined(pieces),
            [_use(piece) for piece in pieces if isinstance(piece, TableRef)],
            changes_names=findings.changes_names,
            is_temporary=bool(private) and (reads_private or findings.changes_names),
            asks_catalog=asks_catalog or findings.describes or findings.has_unknown_table,
            reads_past=findings.reads_past,
            joins=joins,
            blocks=findings.blocks,
            views=list(findings.views.values()),
            table_functions=frozenset(findings.table_functions),
            clock=self._clock(words),
            opens_paths=opens_paths(words),
        )

    def _unclear(self, text: str, words: MentionedNames, why: str) -> AnalyzedQuery:
        tables = self.tables(words)
        if ROWID in words.names and any(ROWID not in each.columns_by_name for each in tables):
            raise NotSupportedError(f"rowid cannot be read in this statement, since {why}.")
        for view in self.namespace.definitions.closed_views:
            if fold_case(view.name) in words.names:
                raise AccessError(
                    f'This statement needs SELECT on all that "{view.name}" reads, since {why}. '
                    "Read the view into a temporary table first."
                )
        for stored in self.namespace.definitions.materialized:
            if fold_case(stored.name) in words.names and (name := self._hidden_from(stored)):
                raise NotSupportedError(
                    f'"{stored.name}" cannot be read in this statement while a temporary table or '
                    f'USE gives "{name}" another meaning, since {why}.'
                )
        return AnalyzedQuery(
            [text],
            [ScanRequest(table, table.columns, None, keeps_order=True) for table in tables],
            clock=self._clock(words),
            unclear=why,
            is_temporary=True,
            opens_paths=opens_paths(words),
        )

    def _hidden_from(self, view: View) -> str | None:
        """Return a name that DuckDB would look up otherwise than the materialized view does."""
        namespace, home = self.namespace, (fold_case(view.schema),)
        own = Namespace(namespace.definitions, home)
        here = Namespace(namespace.definitions, home + namespace.search_path)
        for need in view.needs:
            name = (need.name,)
            if namespace.is_temporary(name) or own.find(name) not in (None, here.find(name)):
                return need.name
        return None

    def tables(self, words: MentionedNames) -> list[Table]:
        """Every table that a statement with these words might read."""
        definitions = self.namespace.definitions
        tables = [*definitions.tables, *definitions.index_tables]
        if self._hides_names(words):
            return tables
        return [table for table in tables if fold_case(table.name) in words.names]

    def relations(self, words: MentionedNames) -> set[str] | None:
        """The names of the tables and views that it might read or describe, or None for all."""
        return None if self._hides_names(words) or _are_catalogs(words.names) else words.names

    def files(self, words: MentionedNames) -> list[str]:
        """Every file that it might read through the loader."""
        known = self.namespace.definitions.relation_names | self.namespace.private.relations
        return [
            each for each in words.sources if self._is_file(each) and fold_case(each) not in known
        ]

    def words(self, text: str) -> MentionedNames:
        """Those of the text, and of every view that it may read."""
        words = words_in(text)
        relations = self.namespace.definitions.relations.values()
        views = [each for each in relations if isinstance(each, View)]
        views += self.namespace.private.views.values()
        while named := [view for view in views if fold_case(view.name) in words.names]:
            views = [view for view in views if fold_case(view.name) not in words.names]
            for view in named:
                words.add(view.sql)
        if _USES_ANOTHER_CURSOR in words.calls:
            raise NotSupportedError(f"{_USES_ANOTHER_CURSOR} cannot read the lake. Use query().")
        if tracing := words.calls & _TRACING:
            raise NotSupportedError(f"{min(tracing)}() is not supported. Use EXPLAIN ANALYZE.")
        if words.writes_in_cte:
            raise NotSupportedError(
                "A CTE cannot change rows or write a file. Use two statements in a transaction."
            )
        return words

    def _hides_names(self, words: MentionedNames) -> bool:
        return bool(words.calls & {CHANGES, *TAKES_TABLE_NAMES, *self.namespace.private.macros})

    def _clock(self, words: MentionedNames) -> frozenset[str]:
        hides_calls = words.calls & {"query", *self.namespace.private.macros}
        return clock_functions({*CLOCK_FUNCTIONS, CURRENT_QUERY} if hides_calls else words.names)


def _are_catalogs(names: Iterable[str]) -> bool:
    return any(name.startswith(_CATALOG_WORDS) for name in names)


def opens_paths(words: MentionedNames) -> bool:
    return any(call.startswith("read_") for call in words.calls)


def _can_follow(join: JoinFilter) -> bool:
    sources = join.target.source, join.keys.source
    return all(
        each.settle() if isinstance(each, OpaqueSource) else not each.is_repeated
        for each in sources
    )


def _use(reference: TableRef) -> ScanRequest:
    predicate, goal = group(False, reference.predicates), reference.goal
    if reference.is_repeated:
        predicate = goal = None
    return ScanRequest(
        reference.table, reference.columns, predicate, reference.keeps_order, reference.id_names,
        reference.past, goal,
    )  # fmt: skip


def _joined(pieces: Iterable[Piece]) -> list[Piece]:
    joined: list[Piece] = []
    for piece in pieces:
        if isinstance(piece, str) and joined and isinstance(joined[-1], str):
            joined[-1] += piece
        else:
            joined.append(piece)
    return joined
