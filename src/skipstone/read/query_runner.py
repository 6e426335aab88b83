"""The entry point for running a query on a snapshot.

Usually each table reference in the user's text is replaced by a scan of the files that survive
pruning. A statement that cannot be rewritten with certainty takes the full-scan fallback: it runs
as written, with each table as a view of all its rows. Both paths give the same answer.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, NoReturn

from skipstone.catalog.admin.usage import Usage
from skipstone.common.identifiers import Name
from skipstone.engine.current_query import STATEMENT, current_query_as
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.engine.frozen_time import frozen_clock
from skipstone.engine.results import Rows, survives_arrow
from skipstone.errors import (
    AccessError,
    DatabaseError,
    Error,
    ProgrammingError,
)
from skipstone.model.schema.definitions import View
from skipstone.model.state.privileges import Privilege
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.access_path import AccessPath, UseIndexes, last_damage
from skipstone.plan.analysis.analyzed_query import AnalyzedQuery, ScanRequest
from skipstone.plan.analysis.sql_template import FileName
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.parameterize import ParameterizedQuery
from skipstone.read.cache_use import cache_reader_for
from skipstone.read.definer_views import DefinerViewReader, base_tables
from skipstone.read.offload import try_distribute
from skipstone.read.planner import Planner
from skipstone.read.planner_state import PlannerState
from skipstone.read.reporting.query_log import QueryLog, bytes_scanned
from skipstone.read.scan_plan import QueryContext, ScanPlan
from skipstone.read.shadow_catalog_sync import NamedFiles, ShadowCatalogSync, names_a_pipe
from skipstone.read.time_travel import CatalogTimeTravel
from skipstone.read.visibility import require
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.lexer.time_functions import CLOCK_FUNCTIONS, CURRENT_QUERY
from skipstone.sql.quoting import identifier, subquery
from skipstone.table.executor import DistributedResult
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner

_QUICK_ROWS = 250_000


class PrepareOptions(NamedTuple):
    """What the caller wants a query for, as far as that affects its preparation.

    Attributes:
        statement: The user's whole statement, if the query is only a part of it. None if the query
            is the whole statement, and "" for an internal query, which no user wrote.
        needs_session_cursor: Use the cursor that owns the connection's temporary objects.
        as_written: The text is not a query, so take the full-scan fallback.
        is_explained: Only DuckDB's plan or the result's columns are wanted, and no rows.
        clock_functions: Functions such as now() that the caller's surrounding SQL may call.
        recorded_as: The user's statement under which an internal query goes into the query history.
            Without one, an internal query is not recorded.
        may_distribute: Workers may run most of the query while it is being prepared.
    """

    statement: str | None = None
    needs_session_cursor: bool = False
    as_written: bool = False
    is_explained: bool = False
    clock_functions: frozenset[str] = frozenset()
    recorded_as: str = ""
    may_distribute: bool = True

    @property
    def is_internal(self) -> bool:
        return self.statement == ""

    @property
    def is_recorded(self) -> bool:
        return not self.is_explained and (not self.is_internal or bool(self.recorded_as))


USER_QUERY = PrepareOptions()
INTERNAL_QUERY = PrepareOptions(statement="")


@dataclass
class PreparedQuery:
    """SQL that means what the user's text means, and is ready to run.

    It must run on `cursor`, while `scanner` is alive: the scanner keeps the registered data that
    the SQL refers to.

    Attributes:
        reads_pipe: The query may run only once. Even asking for its columns would use up input.
        may_stream: The result may be read after the context of `prepare` has ended.
        unused_views: For EXPLAIN, a line on each materialized view that was passed over.
        distributed: The workers' part of the result, if they have run some of the query.
    """

    cursor: EngineCursor
    sql: str
    analyzed: AnalyzedQuery
    access_paths: list[AccessPath]
    scanner: Scanner
    reads_pipe: bool
    may_stream: bool = False
    unused_views: Sequence[str] = ()
    distributed: DistributedResult | None = None

    @property
    def reads_files(self) -> bool:
        return self.analyzed.opens_paths or any(
            isinstance(p, FileName) for p in self.analyzed.parts
        )


class QueryRunner:
    """Prepares and runs queries on one snapshot, under one connection's settings and privileges.

    Args:
        shadow: Shows the lake's definitions to DuckDB, where it must bind the user's own text.
        now: The time that all statements see, in microseconds. With None, each reads the clock.
        note_read: Called with the id of each table before the table is read.
    """

    def __init__(
        self,
        lake: Lake,
        engine: Engine,
        planner_state: PlannerState,
        shadow: ShadowCatalogSync,
        snapshot: Snapshot,
        now: int | None,
        note_read: Callable[[str], None],
        log: QueryLog,
    ) -> None:
        self._note_read = note_read
        self._log = log
        self._lake = lake
        self._engine = engine
        self._planner_state = planner_state
        self._shadow = shadow
        self._snapshot = snapshot
        self._now = now
        self._plan_cache = planner_state.plan_cache(snapshot.definitions)
        has_views = bool(snapshot.definitions.materialized)
        self._matviews = planner_state.matviews(snapshot.definitions) if has_views else None

    def _record(
        self,
        query: ParameterizedQuery,
        statement: str | None,
        params: Params,
        access_paths: Sequence[AccessPath],
        started: float,
        can_repeat: bool,
    ) -> None:
        path, seconds = self._plan_cache.namespace.search_path, time.perf_counter() - started
        self._log.record(query, statement, params, path, access_paths, seconds, can_repeat)

    @contextmanager
    def prepare(
        self, text: str | ParameterizedQuery, params: Params, options: PrepareOptions = USER_QUERY
    ) -> Iterator[PreparedQuery]:
        """Analyze, authorize and plan a query. The caller starts it inside the context.

        An error raised there is restated in terms of the user's own text, or traced to a damaged
        file, where possible. A query that reads a table and succeeds goes into the query history,
        if `options.is_recorded`.
        """
        started, planners = time.perf_counter(), list[Planner]()
        query = ParameterizedQuery(text) if isinstance(text, str) else text
        text = query.text
        if options.as_written:
            analyzed = self._plan_cache.unplannable(text, "it is not a query")
        else:
            analyzed = self._plan_cache.find(query, self._is_fresh) or self._analyze(query, params)
        self._authorize(analyzed, text)
        if analyzed.reads_past:  # its earlier versions came from the catalog as it is now
            self._snapshot.check_ancestor_of(self._lake.catalog.snapshot())
        plan = self._plan_full_scans if analyzed.unplannable_reason else self._plan_scans
        try:
            with ExitStack() as stack:
                prepared = plan(stack, query, params, analyzed, options, planners.append)
                yield prepared
        except DatabaseError as error:
            if isinstance(error, ProgrammingError) and not options.is_internal:
                self._shadow.check(options.statement or text, params)
            paths = [path for planner in planners for path in planner.access_paths]
            _diagnose(self._lake, paths, planners[0].scanner if planners else None, error)
        if analyzed.requests and options.is_recorded:
            can_repeat = not (
                analyzed.needs_session_cursor or analyzed.reads_past or prepared.reads_files
            )
            statement = options.statement or options.recorded_as
            self._record(query, statement, params, prepared.access_paths, started, can_repeat)

    def _plan_scans(
        self,
        stack: ExitStack,
        query: ParameterizedQuery,
        params: Params,
        analyzed: AnalyzedQuery,
        options: PrepareOptions,
        note_planner: Callable[[Planner], None],
    ) -> PreparedQuery:
        """Take the usual path: put a pruned scan in the place of each table reference."""
        shadow = self._shadow
        needs_shadow = analyzed.reads_catalog or (analyzed.changes_names and not shadow.is_current)
        needs_session = (
            options.needs_session_cursor or analyzed.needs_session_cursor or needs_shadow
        )
        cursor = stack.enter_context(
            self._engine.session_cursor() if needs_session else self._engine.cursor()
        )
        context = self._context(cursor, query, params, options)
        if (cache := context.scanner.cache_reader) and not options.is_explained:
            cache.is_repeat, analyzed.has_run = analyzed.has_run, True
        shape = analyzed.direct_shape
        had_its_chance = shape and not (shape.join_keys or shape.group_keys)
        uses_memory = self._planner_state.may_look_up(self._lake) and not options.is_explained
        context.keeps_small_tables = uses_memory
        context.finds_rows = uses_memory and not had_its_chance
        files = NamedFiles(shadow, cursor, stack)
        definer_views = DefinerViewReader(context, self._planner_state, stack)
        planner = Planner(
            context, analyzed, files.from_item, self._matviews, definer_views.from_item
        )
        note_planner(planner)
        reads_pipe = analyzed.opens_paths and names_a_pipe(query, params)
        if needs_shadow:
            stack.enter_context(shadow.showing(cursor, query.text))
        if clock := self._functions_to_freeze(analyzed, options):
            stack.enter_context(self.freeze_time(cursor, clock, options.statement or ""))

        planner.plan(stack)
        context.scanner.verifies = not options.is_explained
        distributed = None
        may_distribute = options.may_distribute and not (analyzed.definer_views or reads_pipe)
        if may_distribute and self._lake.executor.is_enabled and not self._calls_python(query):
            distributed = try_distribute(context, planner, analyzed, params)
        sql = distributed.sql if distributed else planner.render(analyzed.parts)

        # Only rendering opens the files and the definer-rights views, so they are known from here.
        if definer_views.calls_current_query and CURRENT_QUERY not in clock:
            stack.enter_context(self.freeze_time(cursor, clock := frozenset({CURRENT_QUERY})))
        if definer_views.access_paths:
            self._note_reads(path.request for path in definer_views.access_paths)
            self._log.add_usage(Usage(bytes=bytes_scanned(definer_views.access_paths)))
        if analyzed.changes_names and not reads_pipe:
            model = sql if analyzed.reads_past else query.text
            sql = _with_original_names(cursor, model, sql, params)
        if files.items:
            reads_pipe |= names_a_pipe(query, None)
        may_stream = not (needs_session or reads_pipe or clock or files.are_copied)
        unused_views = planner.unused_views() if options.is_explained else []
        return PreparedQuery(
            cursor, sql, analyzed, planner.access_paths, context.scanner,
            reads_pipe, may_stream, unused_views, distributed,
        )  # fmt: skip

    def _calls_python(self, query: ParameterizedQuery) -> bool:
        """Whether the query may call a function that only this connection has."""
        functions = self._engine.python_functions
        return bool(functions and functions & self._plan_cache.mentioned_names(query.text).calls)

    def _plan_full_scans(
        self,
        stack: ExitStack,
        query: ParameterizedQuery,
        params: Params,
        analyzed: AnalyzedQuery,
        options: PrepareOptions,
        note_planner: Callable[[Planner], None],
    ) -> PreparedQuery:
        """Take the fallback: run the text as written, with each table as a view of all its rows."""
        cursor = stack.enter_context(self._engine.session_cursor())
        context = self._context(cursor, query, params, options)
        note_planner(planner := Planner(context, analyzed))
        reads_pipe = names_a_pipe(query, params if analyzed.opens_paths else None)
        planner.plan(stack)
        context.scanner.verifies = not options.is_explained
        stack.enter_context(self._shadow.files_as_views(cursor, query.text))
        tables_as_views = list(map(_as_view, planner.scan_plans))
        stack.enter_context(self._shadow.showing(cursor, query.text, tables_as_views))
        if clock := self._functions_to_freeze(analyzed, options):
            stack.enter_context(self.freeze_time(cursor, clock, options.statement or ""))
        return PreparedQuery(
            cursor, query.text, analyzed, planner.access_paths, context.scanner, reads_pipe
        )

    def _context(
        self,
        cursor: EngineCursor,
        query: ParameterizedQuery,
        params: Params,
        options: PrepareOptions,
    ) -> QueryContext:
        state = self._planner_state
        values = Bindings(query.literals, params, cursor.evaluate)
        scanner = Scanner(self._lake, cursor, options.is_explained)
        scanner.cache_reader = cache_reader_for(self._lake, state, cursor, options.is_explained)
        return QueryContext(
            self._lake, self._snapshot, state.use_indexes, state.evaluator, values, cursor, scanner
        )

    def _functions_to_freeze(
        self, analyzed: AnalyzedQuery, options: PrepareOptions
    ) -> frozenset[str]:
        """Return the functions to override, to give the runner's time or the user's statement."""
        called = options.clock_functions | analyzed.clock
        if self._now is None:
            return called & {CURRENT_QUERY}
        return called.union(CLOCK_FUNCTIONS) if analyzed.definer_views else called

    def rows(self, prepared: PreparedQuery, params: Params) -> Rows:
        """Run the query. Stream its result if it `may_stream` and Arrow loses nothing of it."""
        cursor, sql, analyzed = prepared.cursor, prepared.sql, prepared.analyzed
        if not prepared.may_stream:
            return cursor.materialize(sql, params)
        if analyzed.fits_arrow is None and not _is_quick(prepared):
            columns = cursor.columns(sql, params)
            analyzed.fits_arrow = columns is not None and all(survives_arrow(t) for _, t in columns)
        if analyzed.fits_arrow is not False and (rows := cursor.stream(sql, params)):
            if rows.is_streaming:
                self._hold_files(rows, analyzed)
            rows.explain_failure = partial(
                _diagnose, self._lake, prepared.access_paths, prepared.scanner
            )
            return rows
        analyzed.fits_arrow = analyzed.fits_arrow or False
        return cursor.materialize(sql, params)

    def _hold_files(self, rows: Rows, analyzed: AnalyzedQuery) -> None:
        """Keep the automatic VACUUM from the files that a stream has yet to read."""
        past = [each.past_snapshot.version for each in analyzed.requests if each.past_snapshot]
        version = min(past, default=self._snapshot.version)
        self._lake.catalog.read_leases.hold(rows, version, is_past=bool(past))

    def time_travel(self, values: Bindings) -> CatalogTimeTravel:
        """Return what resolves time travel for a statement with these literals and parameters."""
        history, namespace = self._lake.catalog.history, self._plan_cache.namespace
        return CatalogTimeTravel(
            history, self._snapshot.version, namespace, values, self._planner_state.privileges
        )

    @contextmanager
    def freeze_time(
        self, cursor: EngineCursor, functions: frozenset[str], text: str = ""
    ) -> Iterator[None]:
        """Make these functions give the runner's time, and current_query() the user's statement.

        `text` stands for that statement if none is known to be running. A temporary macro of the
        same name is left alone.
        """
        functions -= self._plan_cache.namespace.temp_objects.macros
        with ExitStack() as stack:
            if CURRENT_QUERY in functions:
                stack.enter_context(current_query_as(cursor, STATEMENT.get() or text))
            if self._now is not None:
                stack.enter_context(frozen_clock(cursor, functions - {CURRENT_QUERY}, self._now))
            yield

    def _analyze(self, query: ParameterizedQuery, params: Params) -> AnalyzedQuery:
        with self._engine.cursor() as cursor:
            time_travel = self.time_travel(Bindings(query.literals, params, cursor.evaluate))
            return self._plan_cache.analyse(
                query, cursor.parse, self._duckdb_columns, time_travel, self._is_fresh
            )

    def _is_fresh(self, view: View) -> bool:
        may_read = self._planner_state.use_indexes is not UseIndexes.NEVER
        return (
            may_read
            and self._matviews is not None
            and self._matviews.is_fresh(view, self._snapshot)
            and not last_damage(self._snapshot.table_data(view).own_cubes, self._lake.damage)
        )

    def _duckdb_columns(self, name: Name) -> list[str] | None:
        """Return the column names of a relation that DuckDB holds, or None if they are unknown."""
        is_temporary = self._plan_cache.namespace.is_temporary(name)
        with self._engine.session_cursor() if is_temporary else self._engine.cursor() as cursor:
            if cursor.in_transaction:  # a failed look-up would abort the transaction
                return None
            with suppress(DatabaseError):
                return [
                    each for each, _ in cursor.columns(f"FROM {identifier(*name)}") or ()
                ] or None
        return None

    def _authorize(self, analyzed: AnalyzedQuery, text: str) -> None:
        """Require SELECT on each table that is read, and note the reads.

        Name resolution is not enough: a user also sees the tables that they may only write.
        """
        if privileges := self._planner_state.privileges:
            for request in analyzed.requests:
                for table in base_tables(self._snapshot, request.table):
                    require(privileges, Privilege.SELECT, table, self._snapshot.definitions)
            if (
                analyzed.unplannable_reason
                and analyzed.requests
                and "information_schema" in self._plan_cache.mentioned_names(text).names
            ):
                raise AccessError(
                    f"Query information_schema by itself here, since {analyzed.unplannable_reason}."
                )
        self._note_reads(analyzed.requests)

    def _note_reads(self, requests: Iterable[ScanRequest]) -> None:
        for request in requests:
            for table in base_tables(self._snapshot, request.table):
                self._note_read(table.id)


def _is_quick(prepared: PreparedQuery) -> bool:
    """Whether a query reads so little that starting it in vain costs no more than binding it."""
    paths = prepared.access_paths
    if len(paths) != 1 or prepared.analyzed.table_functions or prepared.reads_files:
        return False
    return sum(each.rows() for each in paths[0].chosen.selections) <= _QUICK_ROWS


def _as_view(scan_plan: ScanPlan) -> View:
    table = scan_plan.request.table
    return View(table.id, table.schema, table.name, scan_plan.sql())


def _diagnose(
    lake: Lake, access_paths: Sequence[AccessPath], scanner: Scanner | None, error: Error
) -> NoReturn:
    """Raise the error, or one that names the damaged file behind it.

    A streaming result keeps `scanner` alive through this, for as long as it may still fail.
    """
    if scanner and scanner.cache_reader:
        scanner.cache_reader.check_failure(error)
    lake.diagnose(error, [each for path in access_paths for each in path.chosen.selections])


def _with_original_names(cursor: EngineCursor, model: str, sql: str, params: Params) -> str:
    """Return `sql` with its result columns named as those of the query `model` are.

    Rewriting changes the names that DuckDB derives from expressions. If the model is itself the
    rewritten SQL, a name that quotes a subquery becomes `column<n>`.
    """
    names = [name for name, _ in cursor.columns(model, params) or []]
    if model is sql:
        names = [f"column{i}" if "(SELECT " in name else name for i, name in enumerate(names)]
    items = (f"#{i} AS {identifier(name)}" for i, name in enumerate(names, 1))
    return f"SELECT {', '.join(items)} FROM {subquery(sql)}"
