"""Runs a query: pin a version, route each table reference, splice in the scans, execute."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from skipstone.engine.engine import Engine
from skipstone.engine.link import Link
from skipstone.engine.native import Params, values_of
from skipstone.engine.rows import Rows, survives_arrow
from skipstone.errors import ConflictError, DatabaseError, Error, ProgrammingError
from skipstone.model.names import TEMP
from skipstone.model.snapshot import Snapshot
from skipstone.plan.binding import bind
from skipstone.plan.conditions import Condition
from skipstone.plan.literals import Slot, SplitQuery, unquote
from skipstone.plan.operands import Values
from skipstone.plan.routing import Route, UseIndexes, route
from skipstone.plan.shape import Shape, Shapes
from skipstone.plan.template import FileName
from skipstone.read.outlook import Outlook
from skipstone.sql.encoding import select_list
from skipstone.sql.quoting import identifier, subquery
from skipstone.store.local import is_pipe
from skipstone.table.lake import Lake
from skipstone.table.scan import empty_scan, scan

ReadFile = Callable[[Link, str, bool], str]
"""Gives the item of FROM that reads a user's file; or, unless it must exist, perhaps nothing."""


@dataclass
class Prepared:
    """`sql` means what the user's text means, and must run on `link`.

    If it `reads_pipe`, even asking for its columns uses up input, so it may only be run, once.
    """

    link: Link
    sql: str
    shape: Shape
    routes: list[Route]
    reads_pipe: bool


class Reader:
    def __init__(self, lake: Lake, engine: Engine, outlook: Outlook, read_file: ReadFile) -> None:
        self._lake = lake
        self._engine = engine
        self._outlook = outlook
        self._read_file = read_file

    def query(self, text: str, params: Params) -> tuple[Rows, list[Route]]:
        while True:
            with suppress(ConflictError), self.prepare(text, params) as prepared:
                return self._rows(prepared, params), prepared.routes

    def _rows(self, prepared: Prepared, params: Params) -> Rows:
        link, sql, shape, routes = prepared.link, prepared.sql, prepared.shape, prepared.routes
        if prepared.reads_pipe or shape.is_private:
            return link.hold(sql, params)
        if shape.fits_arrow is None:
            columns = link.columns(sql, params)
            shape.fits_arrow = columns is not None and all(survives_arrow(t) for _, t in columns)
        if shape.fits_arrow and (rows := link.stream(sql, params)):
            rows.explain_failure = partial(_blame, self._lake, routes)
            return rows
        return link.hold(sql, params)

    @contextmanager
    def prepare(
        self,
        text: str,
        params: Params,
        statement: str | None = None,
        private: bool = False,
        as_written: bool = False,
    ) -> Iterator[Prepared]:
        """Plan a query, which may be part of a larger `statement`.

        `private` asks for the cursor that has the temporary objects. `as_written` is for a
        statement that is no query: it is left as it is, and sees whole tables.
        """
        query = SplitQuery(text)
        snapshot, shapes = self._outlook.pin()
        shape = self._shape(query, shapes, as_written)
        routes: list[Route] = []
        reads_pipe = shape.opens_paths and _names_a_pipe(query, params)
        try:
            with ExitStack() as stack:
                at_home = private or shape.is_private
                link = stack.enter_context(self._engine.home() if at_home else self._engine.link())
                if shape.unclear:
                    # With the home in hand, the mirror can no longer move on to another version.
                    snapshot, shapes = self._outlook.pin()
                    shape = shapes.unclear(text, shape.unclear)
                routes += self._route(stack, link, shape, query, params, snapshot)
                scans = [self._scan(each) for each in routes]
                if shape.unclear:
                    by_table = {r.use.table.id: sql for r, sql in zip(routes, scans, strict=True)}
                    stack.enter_context(self._files_as_views(link, shape.files))
                    stack.enter_context(self._outlook.mirror.exposed(link, by_table))
                sql = self._splice(link, shape, query, scans)
                if shape.changes_names and not reads_pipe:
                    sql = _with_own_names(link, text, sql, params)
                if at_home:
                    self._check_no_new_names(text, shapes, snapshot)
                yield Prepared(link, sql, shape, routes, reads_pipe)
                if not reads_pipe:
                    self._check_no_new_names(text, shapes, snapshot)
        except DatabaseError as error:
            if isinstance(error, ProgrammingError) and not (shape.files or reads_pipe):
                self._reword(statement or text, params)
            _blame(self._lake, routes, error)

    def files_of(self, link: Link, text: str) -> AbstractContextManager[None]:
        """While this lasts, DuckDB takes the files in the text's FROM as the loader does."""
        _, shapes = self._outlook.pin()
        return self._files_as_views(link, shapes.files(shapes.words(text)))

    @contextmanager
    def _files_as_views(self, link: Link, paths: Sequence[str]) -> Iterator[None]:
        """DuckDB looks for a view of that name before it looks for a file."""
        with ExitStack() as stack:
            for path in paths:
                if source := self._read_file(link, path, False):
                    link.run(f"CREATE TEMP VIEW {identifier(path)} AS FROM {source}")
                    stack.callback(link.run, f"DROP VIEW {identifier(TEMP, path)}")
            yield

    def _shape(self, query: SplitQuery, shapes: Shapes, as_written: bool) -> Shape:
        if as_written:
            return shapes.unclear(query.text, "it is not a query")
        if shape := shapes.find(query):
            return shape
        with self._engine.link() as link:
            return shapes.analyse(query, link.parse)

    def _route(
        self,
        stack: ExitStack,
        link: Link,
        shape: Shape,
        query: SplitQuery,
        params: Params,
        snapshot: Snapshot,
    ) -> list[Route]:
        outlook = self._outlook
        mode = outlook.use_indexes
        conditions: Sequence[Condition | None] = [None] * len(shape.uses)
        if mode is not UseIndexes.NEVER:
            values = Values(query.literals, params, link.evaluate)
            try:
                with ExitStack() as clock:
                    if shape.reads_clock:
                        # now() stands still in a transaction, so the query sees the same time.
                        clock.enter_context(link.transaction())
                    conditions = [
                        bind(use.predicate, values, outlook.binary_text) if use.predicate else None
                        for use in shape.uses
                    ]
                    stack.push(clock.pop_all())
            except DatabaseError:
                pass  # A constant cannot be evaluated. If that matters, the query will say so.
        return [
            route(use, condition, snapshot, self._lake.manifest, mode)
            for use, condition in zip(shape.uses, conditions, strict=True)
        ]

    def _scan(self, route: Route) -> str:
        # A query needs a column to count rows by, though it reads none.
        columns = route.use.columns or route.chosen.layout.columns[:1]
        if not route.chosen.selections:
            return empty_scan(columns)
        select = route.use.select_list or select_list(columns)
        return scan(self._lake.store, route.chosen.selections, select)

    def _splice(self, link: Link, shape: Shape, query: SplitQuery, scans: list[str]) -> str:
        next_scan = iter(scans).__next__
        parts = []
        for piece in shape.pieces:
            if isinstance(piece, str):
                parts.append(piece)
            elif isinstance(piece, Slot):
                parts.append(query.literals[piece.number])
            elif isinstance(piece, FileName):
                parts.append(self._read_file(link, piece.path, True))
            else:
                parts.append(f"({next_scan()})")
        return "".join(parts)

    def _reword(self, statement: str, params: Params) -> None:
        """Raise the error that the user's own text gives against the mirror, if it gives one."""
        with self._engine.home() as home:
            home.check(statement, params)

    def _check_no_new_names(self, text: str, shapes: Shapes, snapshot: Snapshot) -> None:
        """A table that another thread has just mirrored would be read from there, as empty."""
        new = self._outlook.mirror.names_since(snapshot)
        if new and (named := new & shapes.words(text).names):
            raise ConflictError(f'"{min(named)}" was created during this statement. Try again.')


def _blame(lake: Lake, routes: Sequence[Route], error: Error) -> NoReturn:
    lake.blame(error, [each for route in routes for each in route.chosen.selections])


def _names_a_pipe(query: SplitQuery, params: Params) -> bool:
    texts = [unquote(literal) for literal in query.literals if literal[0] == "'"]
    return any(isinstance(value, str) and is_pipe(value) for value in (*texts, *values_of(params)))


def _with_own_names(link: Link, text: str, sql: str, params: Params) -> str:
    columns = link.columns(text, params) or []
    names = (f"#{i} AS {identifier(name)}" for i, (name, _) in enumerate(columns, 1))
    return f"SELECT {', '.join(names)} FROM {subquery(sql)}"
