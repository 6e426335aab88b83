"""Shows a snapshot's definitions to DuckDB, for when it must bind a user's own text.

The shadow catalog is DuckDB's copy of the lake's views, and of its tables without their rows. It
answers DESCRIBE and information_schema, and gives errors that quote the user's SQL. This module
also opens the files that a query names in place of tables.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from itertools import pairwise
from typing import NamedTuple

from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.engine.error_translation import UnknownCopyFormatError
from skipstone.engine.results import Rows
from skipstone.engine.sandbox import NO_FILES
from skipstone.engine.shadow_catalog import ShadowCatalog
from skipstone.engine.shadow_ddl import with_foreign_keys, with_indexes
from skipstone.errors import AccessError, NotSupportedError, ProgrammingError
from skipstone.model.schema.definitions import View
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.analysis.plan_cache import PlanCache, opens_paths
from skipstone.plan.analysis.sql_template import FileName
from skipstone.plan.expr.parameterize import ParameterizedQuery, unquote
from skipstone.sql.lexer.parameters import Params, values_of
from skipstone.sql.lexer.tokenizer import tokenize
from skipstone.store.backend.external_files import is_pipe

_LIST_CONSTRAINTS = frozenset({
    "constraint_column_usage", "constraint_table_usage", "duckdb_constraints", "key_column_usage",
    "pg_constraint", "referential_constraints", "table_constraints",
})  # fmt: skip
_LIST_INDEXES = frozenset({"duckdb_indexes", "pg_index", "pg_indexes", "sqlite_master"})


class FileItem(NamedTuple):
    """The FROM item that reads a user's file. If `is_copied`, it reads a short-lived copy."""

    sql: str
    is_copied: bool


ReadFile = Callable[[EngineCursor, str, bool], AbstractContextManager[FileItem]]
"""Opens a path. The last argument says whether the file must exist; if not, `sql` may be empty."""


class ShadowCatalogSync:
    """The shadow catalog as one transaction needs it.

    The shadow catalog is brought up to date only on demand, through this class. So a query that
    does not need it never waits for it.

    Args:
        base: The committed version on which the transaction's definitions build.
        plan_cache: The cache whose namespace has the definitions to show.
    """

    def __init__(
        self,
        engine: Engine,
        shadow_catalog: ShadowCatalog,
        read_file: ReadFile,
        base: Snapshot,
        plan_cache: PlanCache,
    ) -> None:
        self.read_file = read_file
        self._engine = engine
        self._shadow_catalog = shadow_catalog
        self._base = base
        self._plan_cache = plan_cache
        self._definitions = plan_cache.namespace.definitions

    @property
    def is_current(self) -> bool:
        """Whether every cursor sees these definitions just now."""
        return self._shadow_catalog.shows(self._definitions)

    def sync(self) -> None:
        """Bring the shadow catalog up to the transaction's base version."""
        self._shadow_catalog.sync_to(self._base)

    def hide_dropped_objects(self, statement: str, params: Params) -> None:
        """Keep a statement from using a sequence, type or macro that only DuckDB still has.

        The planner leaves a name that it does not know to DuckDB, which would find it there.
        """
        self.sync()
        dropped = self._shadow_catalog.objects_not_in(self._definitions)  # by this transaction
        mentioned = self._plan_cache.mentioned_names(statement).names if dropped else ()
        if not dropped.isdisjoint(name.rpartition(".")[2] for name in mentioned):
            try:
                self.check(statement, params)
            except ProgrammingError as error:  # DuckDB cannot parse every statement
                if any(f"name {name} does not exist" in fold_case(str(error)) for name in dropped):
                    raise

    @contextmanager
    def showing(
        self, cursor: EngineCursor, text: str | None, exposed: Sequence[View] = ()
    ) -> Iterator[None]:
        """Let the cursor see the transaction's definitions.

        Only those that the SQL `text` may name are sure to be right, or all if `text` is None. The
        `exposed` views stand in for the empty tables of the same names.
        """
        mentioned = None if text is None else self._plan_cache.mentioned_names(text)
        names = self._plan_cache.relations(mentioned) if mentioned else None
        definitions = self._definitions
        with ExitStack() as stack:
            stack.enter_context(
                self._shadow_catalog.showing(cursor, self._base, definitions, names, exposed)
            )
            if mentioned and mentioned.names & _LIST_CONSTRAINTS and not exposed:
                stack.enter_context(with_foreign_keys(cursor, definitions))
            if mentioned and mentioned.names & _LIST_INDEXES and not exposed:
                stack.enter_context(with_indexes(cursor, definitions))
            yield

    @contextmanager
    def session_cursor(self, text: str | None) -> Iterator[EngineCursor]:
        """Borrow the cursor with the temporary objects, on which the lake's tables are empty."""
        with self._engine.session_cursor() as cursor, self.showing(cursor, text):
            yield cursor

    def check(self, statement: str, params: Params) -> None:
        """Raise the error that DuckDB finds in the user's own text, if any.

        All definitions are shown, since DuckDB's suggestions may name any table.
        """
        if self.can_bind(statement, params):
            with suppress(NotSupportedError), self.session_cursor(None) as cursor:
                try:
                    cursor.check(statement, params)
                except UnknownCopyFormatError as error:
                    if error.format not in ("xlsx", "tsv"):  # which are Skipstone's own
                        raise

    def name_columns(self, returned: Rows, statement: str, params: Params) -> None:
        """Give the rows of RETURNING the column names that DuckDB would.

        Unlike SELECT, RETURNING names an expression without its qualifiers.
        """
        if self.can_bind(statement, params):
            with (
                suppress(NotSupportedError, ProgrammingError),
                self.session_cursor(statement) as cursor,
            ):
                columns = cursor.columns(statement, params)
                returned.names = [name for name, _ in columns] if columns else returned.names

    @contextmanager
    def files_as_views(self, cursor: EngineCursor, text: str) -> Iterator[None]:
        """Make DuckDB read the files in the text's FROM clauses as Skipstone's loader does.

        Each gets a temporary view named by its path, since DuckDB looks for a view before a file.
        """
        with ExitStack() as stack:
            for path in self._plan_cache.files(self._plan_cache.mentioned_names(text)):
                if source := stack.enter_context(self.read_file(cursor, path, False)).sql:
                    _check_alias(text, path)
                    name = stack.enter_context(cursor.temporary("VIEW", path))
                    cursor.run(f"CREATE TEMP VIEW {name} AS FROM {source}")
            yield

    def can_bind(self, statement: str, params: Params) -> bool:
        """Whether DuckDB may bind the statement as it is written.

        It may not if the statement names a file, which DuckDB would read otherwise than the loader
        does, or a pipe, which binding would use up.
        """
        files = self._plan_cache.files(self._plan_cache.mentioned_names(statement))
        return not files and not self.reads_pipe(statement, params)

    def reads_pipe(self, statement: str, params: Params) -> bool:
        words = self._plan_cache.mentioned_names(statement)
        if any(map(is_pipe, self._plan_cache.files(words))):
            return True
        return opens_paths(words) and names_a_pipe(ParameterizedQuery(statement), params)


def refuse_file(
    cursor: EngineCursor, path: str, must_exist: bool
) -> AbstractContextManager[FileItem]:
    """The `ReadFile` for remote users, who may read no file."""
    if must_exist:
        raise AccessError(NO_FILES)
    return nullcontext(FileItem("", is_copied=False))


def _check_alias(text: str, path: str) -> None:
    """Refuse a file that has no alias, if columns are qualified by the stem of its name.

    The view of 'data/t.csv' is named by the whole path, so `t.c` would mean another table's column.
    """
    stem = fold_case(FileName(path).alias)
    pairs = {(one.value, fold_case(other.value)) for one, other in pairwise(tokenize(text))}
    is_bare = any(first == path and second not in ("as", stem) for first, second in pairs)
    if is_bare and any((fold_case(first), second) == (stem, ".") for first, second in pairs):
        raise NotSupportedError(f'In this statement, the file "{path}" needs AS and an alias.')


def names_a_pipe(query: ParameterizedQuery, params: Params) -> bool:
    """Whether any string literal or parameter is the path of a pipe."""
    texts = [unquote(literal) for literal in query.literals if literal[0] == "'"]
    return any(isinstance(value, str) and is_pipe(value) for value in (*texts, *values_of(params)))


class NamedFiles:
    """The files that a query names in place of tables. Each stays open until `stack` closes."""

    def __init__(self, shadow: ShadowCatalogSync, cursor: EngineCursor, stack: ExitStack) -> None:
        self.items: dict[str, FileItem] = {}
        self._shadow, self._cursor, self._stack = shadow, cursor, stack

    @property
    def are_copied(self) -> bool:
        return any(each.is_copied for each in self.items.values())

    def from_item(self, path: str) -> str:
        """Return the FROM item that reads the file, which is opened on first use."""
        if path not in self.items:
            opened = self._shadow.read_file(self._cursor, path, True)
            self.items[path] = self._stack.enter_context(opened)
        return self.items[path].sql
