"""Runs a query on a snapshot: route each table reference, splice in the scans, execute."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from skipstone.engine.engine import Engine
from skipstone.engine.link import Link
from skipstone.engine.native import Params, values_of
from skipstone.engine.rows import Rows, survives_arrow
from skipstone.errors import (
    ConflictError,
    DatabaseError,
    Error,
    NotSupportedError,
    ProgrammingError,
)
from skipstone.model.definitions import View
from skipstone.model.names import TEMP
from skipstone.model.snapshot import Snapshot
from skipstone.plan.conditions import Condition
from skipstone.plan.literals import Slot, SplitQuery, unquote
from skipstone.plan.operands import Values
from skipstone.plan.routing import Route, UseIndexes, route
from skipstone.plan.shape import Shape, opens_paths
from skipstone.plan.template import FileName
from skipstone.read.history import Versions
from skipstone.read.outlook import Outlook
from skipstone.read.routes import conditions_of, scan_of
from skipstone.sql.quoting import identifier, subquery
from skipstone.store.local import is_pipe
from skipstone.table.lake import Lake
from skipstone.table.scan import Scanner

_LACKS_ROWID = re.compile('Binder Error: .*(column|named) "rowid"')

ReadFile = Callable[[Link, str, bool], str]
"""Gives the item of FROM that reads a user's file; or, unless it must exist, perhaps nothing."""


class OvertakenError(ConflictError):
    """Another thread has just mirrored a table of that name, which would be read as empty."""


@dataclass
class Prepared:
    """`sql` means what the user's text means, and must run on `link` while `scanner` lives.

    If it `reads_pipe`, even asking for its columns uses up input, so it may only be run, once.
    """

    link: Link
    sql: str
    shape: Shape
    routes: list[Route]
    scanner: Scanner
    reads_pipe: bool
    may_stream: bool


class Reader:
    def __init__(
        self, lake: Lake, engine: Engine, outlook: Outlook, read_file: ReadFile, snapshot: Snapshot
    ) -> None:
        self._lake = lake
        self._engine = engine
        self._outlook = outlook
        self._read_file = read_file
        self._snapshot = snapshot
        self._shapes = outlook.shapes(snapshot.definitions)

    @contextmanager
    def prepare(
        self,
        text: str,
        params: Params,
        statement: str | None = None,
        private: bool = False,
        as_written: bool = False,
        is_shown: bool = False,
    ) -> Iterator[Prepared]:
        """Plan a query, which may be part of a larger `statement`; of an empty one, if it is ours.

        `private` asks for the cursor that has the temporary objects. `as_written` is for a
        statement that is no query: it is left as it is, and sees whole tables. `is_shown` says
        that DuckDB's plan is to be printed.
        """
        query, mirror, definitions = (
            SplitQuery(text),
            self._outlook.mirror,
            self._snapshot.definitions,
        )
        shape = (
            self._shapes.unclear(text, "it is not a query")
            if as_written
            else self._shape(query, params)
        )
        routes: list[Route] = []
        reads_pipe = shape.opens_paths and _names_a_pipe(query, params)
        needs_mirror = bool(shape.unclear) or (
            not mirror.shows(definitions)
            and (shape.describes or shape.changes_names or self._names_a_stranger(text))
        )
        at_home = private or shape.is_private or needs_mirror
        try:
            with ExitStack() as stack:
                link = stack.enter_context(self._engine.home() if at_home else self._engine.link())
                routes += self._route(
                    shape, Values(query.literals, params, link.evaluate), link, stack
                )
                scanner = Scanner(self._lake, link, is_shown)
                scans = [scan_of(self._lake, scanner, each) for each in routes]
                if shape.unclear:
                    stack.enter_context(self._files_as_views(link, shape.files))
                if needs_mirror:
                    exposed = list(map(_as_view, routes, scans)) if shape.unclear else []
                    stack.enter_context(mirror.showing(link, definitions, exposed))
                sql = self._splice(link, shape, query, scans)
                if shape.changes_names and not reads_pipe:
                    sql = _with_own_names(link, sql if shape.reads_past else text, sql, params)
                if at_home and not needs_mirror:
                    self._check_not_overtaken(text)
                may_stream = not at_home and not reads_pipe
                yield Prepared(link, sql, shape, routes, scanner, reads_pipe, may_stream)
                if not at_home and not reads_pipe:
                    self._check_not_overtaken(text)
        except DatabaseError as error:
            if shape.uses and _LACKS_ROWID.search(str(error)):
                error = NotSupportedError(
                    "rowid cannot be read beside a star, or in a query that runs over whole tables."
                )
            if isinstance(error, ProgrammingError) and statement != "":
                self.reword(statement or text, params)
            _blame(self._lake, routes, None, error)

    def rows(self, prepared: Prepared, params: Params) -> Rows:
        link, sql, shape = prepared.link, prepared.sql, prepared.shape
        if not prepared.may_stream:
            return link.hold(sql, params)
        if shape.fits_arrow is None:
            columns = link.columns(sql, params)
            shape.fits_arrow = columns is not None and all(survives_arrow(t) for _, t in columns)
        if shape.fits_arrow and (rows := link.stream(sql, params)):
            rows.explain_failure = partial(_blame, self._lake, prepared.routes, prepared.scanner)
            return rows
        return link.hold(sql, params)

    def _shape(self, query: SplitQuery, params: Params) -> Shape:
        if shape := self._shapes.find(query):
            return shape
        with self._engine.link() as link:
            versions = self.versions(Values(query.literals, params, link.evaluate))
            return self._shapes.analyse(query, link.parse, versions)

    def versions(self, values: Values) -> Versions:
        history = self._lake.catalog.history
        return Versions(history, self._snapshot.version, self._shapes.namespace, values)

    def reword(self, statement: str, params: Params) -> None:
        """Raise the error that the user's own text gives against the mirror, if it gives one."""
        if self._can_bind(statement, params):
            with suppress(NotSupportedError), self.at_home() as home:
                home.check(statement, params)

    def name_columns(self, returned: Rows, statement: str, params: Params) -> None:
        """RETURNING names an expression otherwise than SELECT does: without its qualifiers."""
        if self._can_bind(statement, params):
            with suppress(NotSupportedError, ProgrammingError), self.at_home() as home:
                columns = home.columns(statement, params)
                returned.names = [name for name, _ in columns] if columns else returned.names

    @contextmanager
    def at_home(self) -> Iterator[Link]:
        """The cursor with the temporary objects, on which the lake's tables are there but empty."""
        mirror = self._outlook.mirror
        with self._engine.home() as home, mirror.showing(home, self._snapshot.definitions):
            yield home

    def files_of(self, link: Link, text: str) -> AbstractContextManager[None]:
        """While this lasts, DuckDB takes the files in the text's FROM as the loader does."""
        return self._files_as_views(link, self._shapes.files(self._shapes.words(text)))

    @contextmanager
    def _files_as_views(self, link: Link, paths: Sequence[str]) -> Iterator[None]:
        """DuckDB looks for a view of that name before it looks for a file."""
        with ExitStack() as stack:
            for path in paths:
                if source := self._read_file(link, path, False):
                    link.run(f"CREATE TEMP VIEW {identifier(path)} AS FROM {source}")
                    stack.callback(link.tidy, f"DROP VIEW {identifier(TEMP, path)}")
            yield

    def _route(self, shape: Shape, values: Values, link: Link, stack: ExitStack) -> list[Route]:
        mode = self._outlook.use_indexes
        conditions: Sequence[Condition | None] = [None] * len(shape.uses)
        if mode is not UseIndexes.NEVER:
            conditions = conditions_of(shape, values, self._outlook.binary_text, link, stack)
        return [
            route(use, condition, self._snapshot, self._lake.manifest, mode)
            for use, condition in zip(shape.uses, conditions, strict=True)
        ]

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

    def _can_bind(self, statement: str, params: Params) -> bool:
        """Left to itself, DuckDB would read a file otherwise than the loader, and use up a pipe."""
        words = self._shapes.words(statement)
        reads_pipe = opens_paths(words) and _names_a_pipe(SplitQuery(statement), params)
        return not reads_pipe and not self._shapes.files(words)

    def _names_a_stranger(self, text: str) -> bool:
        """Whether the text may name a table that the mirror has, and the snapshot lacks."""
        strangers = self._outlook.mirror.names_beyond(self._snapshot.definitions)
        return bool(strangers and strangers & self._shapes.words(text).names)

    def _check_not_overtaken(self, text: str) -> None:
        if self._names_a_stranger(text):
            raise OvertakenError("A table was created during this statement. Try again.")


def _as_view(route: Route, scan: str) -> View:
    table = route.use.table
    return View(table.id, table.schema, table.name, scan)


def _blame(lake: Lake, routes: Sequence[Route], scanner: Scanner | None, error: Error) -> NoReturn:
    """The `scanner` is here so that it lives as long as a result that may still fail."""
    lake.blame(error, [each for route in routes for each in route.chosen.selections])


def _names_a_pipe(query: SplitQuery, params: Params) -> bool:
    texts = [unquote(literal) for literal in query.literals if literal[0] == "'"]
    return any(isinstance(value, str) and is_pipe(value) for value in (*texts, *values_of(params)))


def _with_own_names(link: Link, model: str, sql: str, params: Params) -> str:
    """With the names of the model's columns. If that is spliced too, those of subqueries go."""
    names = [name for name, _ in link.columns(model, params) or []]
    if model is sql:
        names = [f"column{i}" if "(SELECT " in name else name for i, name in enumerate(names)]
    items = (f"#{i} AS {identifier(name)}" for i, name in enumerate(names, 1))
    return f"SELECT {', '.join(items)} FROM {subquery(sql)}"
