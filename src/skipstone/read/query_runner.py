"""Runs a query on a snapshot: route each table reference, splice in the scans, execute."""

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
from skipstone.engine.frozen_time import stopped
from skipstone.engine.private_api import Params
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
from skipstone.plan.access_path import AccessPath, UseIndexes
from skipstone.plan.analysis.plan_cache import AnalyzedQuery, ScanRequest
from skipstone.plan.analysis.sql_template import FileName
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.parameterize import ParameterizedQuery
from skipstone.read.definer_views import ClosedViews, tables_behind
from skipstone.read.offload import spread
from skipstone.read.planner import Planner
from skipstone.read.planner_state import PlannerState
from skipstone.read.reporting.query_log import QueryLog, bytes_of
from skipstone.read.scan_plan import QueryContext, ScanPlan
from skipstone.read.shadow_catalog_sync import NamedFiles, SnapshotMirror, names_a_pipe
from skipstone.read.time_travel import CatalogTimeTravel
from skipstone.read.visibility import require
from skipstone.sql.lexer.time_functions import CLOCK_FUNCTIONS, CURRENT_QUERY
from skipstone.sql.quoting import identifier, subquery
from skipstone.table.executor import DistributedResult
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner


class PrepareOptions(NamedTuple):
    """The query may be part of a larger `statement`; of an empty one, if it is ours.

    `private` asks for the cursor that has the temporary objects. `as_written` is for a statement
    that is no query: it is left as it is, and sees whole tables. `is_shown` says that DuckDB's plan
    is to be printed. `clock` has functions that the caller's SQL may call. A query of ours is in
    the history only if it `stands_for` a statement of the user's. If it `may_spread`, workers may
    run most of it at once.
    """

    statement: str | None = None
    private: bool = False
    as_written: bool = False
    is_shown: bool = False
    clock: frozenset[str] = frozenset()
    stands_for: str = ""
    may_spread: bool = True

    @property
    def is_ours(self) -> bool:
        return self.statement == ""

    @property
    def is_recorded(self) -> bool:
        return not self.is_shown and (not self.is_ours or bool(self.stands_for))


TO_ANSWER = PrepareOptions()
OURS = PrepareOptions(statement="")


@dataclass
class Prepared:
    """`sql` means what the user's text means, and must run on `link` while `scanner` lives.

    If it `reads_pipe`, even asking for its columns uses up input, so it may only be run, once.
    With an `answer`, workers have done their part of it, and the scanner keeps their rows.
    """

    cursor: EngineCursor
    sql: str
    shape: AnalyzedQuery
    access_paths: list[AccessPath]
    scanner: Scanner
    reads_pipe: bool
    may_stream: bool = False
    unused_views: Sequence[str] = ()
    answer: DistributedResult | None = None

    @property
    def reads_files(self) -> bool:
        return self.shape.opens_paths or any(isinstance(p, FileName) for p in self.shape.pieces)


class QueryRunner:
    """`now` is the time, in microseconds, that its statements see; or None for each one's own.

    It tells `note_read` the id of each table that it is about to read.
    """

    def __init__(
        self,
        lake: Lake,
        engine: Engine,
        planner_state: PlannerState,
        mirrored: SnapshotMirror,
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
        self._mirrored = mirrored
        self._snapshot = snapshot
        self._now = now
        self._shapes = planner_state.shapes(snapshot.definitions)
        has_views = bool(snapshot.definitions.materialized)
        self._views = planner_state.views(snapshot.definitions) if has_views else None

    @contextmanager
    def prepare(
        self, text: str, params: Params, purpose: PrepareOptions = TO_ANSWER
    ) -> Iterator[Prepared]:
        started, query, plans = time.perf_counter(), ParameterizedQuery(text), list[Planner]()
        if purpose.as_written:
            shape = self._shapes.unclear(text, "it is not a query")
        else:
            shape = self._shapes.find(query, self._is_fresh) or self._analyse(query, params)
        self._admit(shape, text)
        if shape.reads_past:  # whose versions the catalog has just given
            self._snapshot.check_ancestor_of(self._lake.catalog.snapshot())
        plan = self._plan_full_scans if shape.unclear else self._plan_scans
        try:
            with ExitStack() as stack:
                prepared = plan(stack, query, params, shape, purpose, plans.append)
                yield prepared
        except DatabaseError as error:
            if isinstance(error, ProgrammingError) and not purpose.is_ours:
                self._mirrored.check(purpose.statement or text, params)
            _blame(
                self._lake,
                [each for planner in plans for each in planner.access_paths],
                None,
                error,
            )
        if shape.uses and purpose.is_recorded:
            can_repeat = not (shape.is_temporary or shape.reads_past or prepared.reads_files)
            self._log.record(
                query, purpose.statement or purpose.stands_for, params,
                self._shapes.namespace.search_path, prepared.access_paths,
                time.perf_counter() - started,
                can_repeat,
            )  # fmt: skip

    def _plan_scans(
        self,
        stack: ExitStack,
        query: ParameterizedQuery,
        params: Params,
        shape: AnalyzedQuery,
        purpose: PrepareOptions,
        note_planner: Callable[[Planner], None],
    ) -> Prepared:
        """Take the usual path: put a pruned scan in the place of each table reference."""
        mirrored = self._mirrored
        needs_shadow = shape.asks_catalog or (shape.changes_names and not mirrored.is_shown)
        needs_session = purpose.private or shape.is_temporary or needs_shadow
        cursor = stack.enter_context(
            self._engine.home() if needs_session else self._engine.cursor()
        )
        run = self._context(cursor, query, params, purpose)
        files = NamedFiles(mirrored, cursor, stack)
        closed = ClosedViews(run, self._planner_state, stack)
        note_planner(planner := Planner(run, shape, files.item, self._views, closed.item))
        reads_pipe = shape.opens_paths and names_a_pipe(query, params)
        if needs_shadow:
            stack.enter_context(mirrored.showing(cursor, query.text))
        if clock := self._clock_of(shape, purpose):
            stack.enter_context(self.clock_stopped(cursor, clock, purpose.statement or ""))

        planner.plan(stack)
        distributed = None
        may_distribute = purpose.may_spread and not (shape.closed_views or reads_pipe)
        if may_distribute and self._lake.executor.is_on:
            distributed = spread(run, planner, shape, params)
        sql = distributed.sql if distributed else planner.splice(shape.pieces)

        # Only rendering opens the files and the definer-rights views, so they are known from here.
        if closed.calls_current_query and CURRENT_QUERY not in clock:
            stack.enter_context(self.clock_stopped(cursor, clock := frozenset({CURRENT_QUERY})))
        if closed.access_paths:
            self._note_reads(path.use for path in closed.access_paths)
            self._log.spend(Usage(bytes=bytes_of(closed.access_paths)))
        if shape.changes_names and not reads_pipe:
            sql = _with_own_names(cursor, sql if shape.reads_past else query.text, sql, params)
        if files.items:
            reads_pipe |= names_a_pipe(query, None)
        may_stream = not (needs_session or reads_pipe or clock or files.are_copied)
        unused_views = planner.unused_views() if purpose.is_shown else []
        return Prepared(
            cursor, sql, shape, planner.access_paths, run.scanner,
            reads_pipe, may_stream, unused_views, distributed,
        )  # fmt: skip

    def _plan_full_scans(
        self,
        stack: ExitStack,
        query: ParameterizedQuery,
        params: Params,
        shape: AnalyzedQuery,
        purpose: PrepareOptions,
        note_planner: Callable[[Planner], None],
    ) -> Prepared:
        """Take the fallback: run the text as written, with each table as a view of all its rows."""
        cursor = stack.enter_context(self._engine.home())
        run = self._context(cursor, query, params, purpose)
        note_planner(planner := Planner(run, shape))
        reads_pipe = names_a_pipe(query, params if shape.opens_paths else None)
        planner.plan(stack)
        stack.enter_context(self._mirrored.files_of(cursor, query.text))
        tables_as_views = list(map(_as_view, planner.accesses))
        stack.enter_context(self._mirrored.showing(cursor, query.text, tables_as_views))
        if clock := self._clock_of(shape, purpose):
            stack.enter_context(self.clock_stopped(cursor, clock, purpose.statement or ""))
        return Prepared(cursor, query.text, shape, planner.access_paths, run.scanner, reads_pipe)

    def _context(
        self,
        cursor: EngineCursor,
        query: ParameterizedQuery,
        params: Params,
        purpose: PrepareOptions,
    ) -> QueryContext:
        state = self._planner_state
        values = Bindings(query.literals, params, cursor.evaluate)
        scanner = Scanner(self._lake, cursor, purpose.is_shown)
        return QueryContext(
            self._lake, self._snapshot, state.use_indexes, state.evaluator, values, cursor, scanner
        )

    def _clock_of(self, shape: AnalyzedQuery, purpose: PrepareOptions) -> frozenset[str]:
        """The functions that must give the reader's time, or the user's statement."""
        called = purpose.clock | shape.clock
        if self._now is None:
            return called & {CURRENT_QUERY}
        return called.union(CLOCK_FUNCTIONS) if shape.closed_views else called

    def rows(self, prepared: Prepared, params: Params) -> Rows:
        cursor, sql, shape = prepared.cursor, prepared.sql, prepared.shape
        if not prepared.may_stream:
            return cursor.hold(sql, params)
        if shape.fits_arrow is None:
            columns = cursor.columns(sql, params)
            shape.fits_arrow = columns is not None and all(survives_arrow(t) for _, t in columns)
        if shape.fits_arrow and (rows := cursor.stream(sql, params)):
            rows.explain_failure = partial(
                _blame, self._lake, prepared.access_paths, prepared.scanner
            )
            return rows
        return cursor.hold(sql, params)

    def versions(self, values: Bindings) -> CatalogTimeTravel:
        history, namespace = self._lake.catalog.history, self._shapes.namespace
        return CatalogTimeTravel(
            history, self._snapshot.version, namespace, values, self._planner_state.privileges
        )

    @contextmanager
    def clock_stopped(
        self, cursor: EngineCursor, functions: frozenset[str], text: str = ""
    ) -> Iterator[None]:
        """Give these functions their values. `text` is the statement, if none is known to run."""
        functions -= self._shapes.namespace.private.macros
        with ExitStack() as stack:
            if CURRENT_QUERY in functions:
                stack.enter_context(current_query_as(cursor, STATEMENT.get() or text))
            if self._now is not None:
                stack.enter_context(stopped(cursor, functions - {CURRENT_QUERY}, self._now))
            yield

    def _analyse(self, query: ParameterizedQuery, params: Params) -> AnalyzedQuery:
        with self._engine.cursor() as cursor:
            versions = self.versions(Bindings(query.literals, params, cursor.evaluate))
            return self._shapes.analyse(
                query, cursor.parse, self._held_columns, versions, self._is_fresh
            )

    def _is_fresh(self, view: View) -> bool:
        may_read = self._planner_state.use_indexes is not UseIndexes.NEVER
        return may_read and self._views is not None and self._views.is_fresh(view, self._snapshot)

    def _held_columns(self, name: Name) -> list[str] | None:
        is_temporary = self._shapes.namespace.is_temporary(name)
        with self._engine.home() if is_temporary else self._engine.cursor() as cursor:
            if cursor.in_transaction:  # which a failure would end
                return None
            with suppress(DatabaseError):
                return [
                    each for each, _ in cursor.columns(f"FROM {identifier(*name)}") or ()
                ] or None
        return None

    def _admit(self, shape: AnalyzedQuery, text: str) -> None:
        """The definitions that a user sees have the tables that he or she may only write, too."""
        if privileges := self._planner_state.privileges:
            for use in shape.uses:
                for table in tables_behind(self._snapshot, use.table):
                    require(privileges, Privilege.SELECT, table, self._snapshot.definitions)
            if (
                shape.unclear
                and shape.uses
                and "information_schema" in self._shapes.words(text).names
            ):
                raise AccessError(
                    f"Query information_schema by itself here, since {shape.unclear}."
                )
        self._note_reads(shape.uses)

    def _note_reads(self, uses: Iterable[ScanRequest]) -> None:
        for use in uses:
            for table in tables_behind(self._snapshot, use.table):
                self._note_read(table.id)


def _as_view(access: ScanPlan) -> View:
    table = access.use.table
    return View(table.id, table.schema, table.name, access.sql())


def _blame(
    lake: Lake, access_paths: Sequence[AccessPath], scanner: Scanner | None, error: Error
) -> NoReturn:
    """The `scanner` is here so that it lives as long as a result that may still fail."""
    lake.blame(
        error, [each for access_path in access_paths for each in access_path.chosen.selections]
    )


def _with_own_names(cursor: EngineCursor, model: str, sql: str, params: Params) -> str:
    """With the names of the model's columns. If that is spliced too, those of subqueries go."""
    names = [name for name, _ in cursor.columns(model, params) or []]
    if model is sql:
        names = [f"column{i}" if "(SELECT " in name else name for i, name in enumerate(names)]
    items = (f"#{i} AS {identifier(name)}" for i, name in enumerate(names, 1))
    return f"SELECT {', '.join(items)} FROM {subquery(sql)}"
