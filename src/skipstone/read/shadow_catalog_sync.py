"""A snapshot's definitions as DuckDB sees them, for what DuckDB must make of a user's own text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from itertools import pairwise
from typing import NamedTuple

from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.engine.private_api import Params, values_of
from skipstone.engine.results import Rows
from skipstone.engine.sandbox import NO_FILES
from skipstone.engine.shadow_catalog import ShadowCatalog
from skipstone.errors import AccessError, NotSupportedError, ProgrammingError
from skipstone.model.schema.definitions import View
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.analysis.plan_cache import PlanCache, opens_paths
from skipstone.plan.analysis.sql_template import FileName
from skipstone.plan.expr.parameterize import ParameterizedQuery, unquote
from skipstone.sql.lexer.tokenizer import tokenize
from skipstone.store.backend.external_files import is_pipe


class FileItem(NamedTuple):
    """The item of FROM that reads a user's file. If that `is_copied`, the copy is short-lived."""

    sql: str
    is_copied: bool


ReadFile = Callable[[EngineCursor, str, bool], AbstractContextManager[FileItem]]
"""Its last argument says whether the file must exist. If not, the item may be empty."""


class SnapshotMirror:
    """`base` is the committed version from which the definitions of `shapes` come.

    The mirror is brought up to date only here, so a query that needs none of this never waits.
    """

    def __init__(
        self,
        engine: Engine,
        mirror: ShadowCatalog,
        read_file: ReadFile,
        base: Snapshot,
        shapes: PlanCache,
    ) -> None:
        self.read_file = read_file
        self._engine = engine
        self._mirror = mirror
        self._base = base
        self._shapes = shapes
        self._definitions = shapes.namespace.definitions

    @property
    def is_shown(self) -> bool:
        """Whether every cursor sees these definitions just now."""
        return self._mirror.shows(self._definitions)

    def follow(self) -> None:
        self._mirror.follow(self._base)

    def showing(
        self, cursor: EngineCursor, text: str | None, exposed: Sequence[View] = ()
    ) -> AbstractContextManager[None]:
        """At least what the text may name is right, or without one, everything."""
        names = None if text is None else self._shapes.relations(self._shapes.words(text))
        return self._mirror.showing(cursor, self._base, self._definitions, names, exposed)

    @contextmanager
    def at_home(self, text: str | None) -> Iterator[EngineCursor]:
        """The cursor with the temporary objects, on which the lake's tables are there but empty."""
        with self._engine.home() as home, self.showing(home, text):
            yield home

    def check(self, statement: str, params: Params) -> None:
        """Raise the error that the user's own text gives, if any. Hints may name any table."""
        if self.can_bind(statement, params):
            with suppress(NotSupportedError), self.at_home(None) as home:
                try:
                    home.check(statement, params)
                except ProgrammingError as error:  # these formats are Skipstone's own
                    if not re.search('(?i)Copy Function with name "?(xlsx|tsv)', str(error)):
                        raise

    def name_columns(self, returned: Rows, statement: str, params: Params) -> None:
        """RETURNING names an expression otherwise than SELECT does: without its qualifiers."""
        if self.can_bind(statement, params):
            with suppress(NotSupportedError, ProgrammingError), self.at_home(statement) as home:
                columns = home.columns(statement, params)
                returned.names = [name for name, _ in columns] if columns else returned.names

    @contextmanager
    def files_of(self, cursor: EngineCursor, text: str) -> Iterator[None]:
        """While this lasts, DuckDB takes the files in the text's FROM as the loader does.

        It looks for a view of that name before it looks for a file.
        """
        with ExitStack() as stack:
            for path in self._shapes.files(self._shapes.words(text)):
                if source := stack.enter_context(self.read_file(cursor, path, False)).sql:
                    _check_alias(text, path)
                    name = stack.enter_context(cursor.temporary("VIEW", path))
                    cursor.run(f"CREATE TEMP VIEW {name} AS FROM {source}")
            yield

    def can_bind(self, statement: str, params: Params) -> bool:
        """Left to itself, DuckDB would read a file otherwise than the loader, and use up a pipe."""
        files = self._shapes.files(self._shapes.words(statement))
        return not files and not self.reads_pipe(statement, params)

    def reads_pipe(self, statement: str, params: Params) -> bool:
        words = self._shapes.words(statement)
        if any(map(is_pipe, self._shapes.files(words))):
            return True
        return opens_paths(words) and names_a_pipe(ParameterizedQuery(statement), params)


def no_file(cursor: EngineCursor, path: str, must_exist: bool) -> AbstractContextManager[FileItem]:
    """For a remote user."""
    if must_exist:
        raise AccessError(NO_FILES)
    return nullcontext(FileItem("", is_copied=False))


def _check_alias(text: str, path: str) -> None:
    """The view has the whole path for a name, so `stem.c` would mean another table's column."""
    stem = fold_case(FileName(path).alias)
    pairs = {(one.value, fold_case(other.value)) for one, other in pairwise(tokenize(text))}
    is_bare = any(first == path and second not in ("as", stem) for first, second in pairs)
    if is_bare and any((fold_case(first), second) == (stem, ".") for first, second in pairs):
        raise NotSupportedError(f'In this statement, the file "{path}" needs AS and an alias.')


def names_a_pipe(query: ParameterizedQuery, params: Params) -> bool:
    texts = [unquote(literal) for literal in query.literals if literal[0] == "'"]
    return any(isinstance(value, str) and is_pipe(value) for value in (*texts, *values_of(params)))


class NamedFiles:
    """Those that a query has in the place of tables. Each is opened once, for the `stack`."""

    def __init__(self, mirrored: SnapshotMirror, cursor: EngineCursor, stack: ExitStack) -> None:
        self.items: dict[str, FileItem] = {}
        self._mirrored, self._cursor, self._stack = mirrored, cursor, stack

    @property
    def are_copied(self) -> bool:
        return any(each.is_copied for each in self.items.values())

    def item(self, path: str) -> str:
        if path not in self.items:
            opened = self._mirrored.read_file(self._cursor, path, True)
            self.items[path] = self._stack.enter_context(opened)
        return self.items[path].sql
