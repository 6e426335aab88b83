"""`TransactionContext`, the argument through which every handler reaches its transaction.

A handler reads through `snapshot` and `namespace`. It changes the lake by giving
`transaction.apply` a *pending operation*: a function from a snapshot to a change, which runs again
at the commit if others have committed meanwhile. The `note_*` methods record what decides whether a
commit conflicts, and whether the statement may then be retried.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from skipstone.catalog.db import commit_times
from skipstone.errors import NotSupportedError
from skipstone.interop.external.source_snapshots import SourceSnapshots
from skipstone.model.schema.definitions import Relation, Table, View
from skipstone.model.schema.schema_objects import SchemaObject
from skipstone.model.state.change import MetadataEntry
from skipstone.model.state.name_resolution import Namespace
from skipstone.model.state.privileges import UserPrivileges
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.analysis.plan_cache import PlanCache
from skipstone.read.lookup_runner import LookupRunner
from skipstone.read.query_runner import USER_QUERY, PreparedQuery, PrepareOptions
from skipstone.read.shadow_catalog_sync import ShadowCatalogSync
from skipstone.sql.lexer.parameters import Params
from skipstone.statements.context.connection_state import ConnectionState
from skipstone.statements.context.temp_undo import TempUndoLog
from skipstone.statements.results import StatementResult
from skipstone.table.lake import DamagedFolderError
from skipstone.table.scan_cache.cache import DamagedCacheError
from skipstone.write.transaction import Transaction

if TYPE_CHECKING:  # a program that only reads imports none of these
    from skipstone.maintain.compaction.cube_builder import CubeBuilder
    from skipstone.maintain.matviews.refresh import Refresher
    from skipstone.read.matviews.registry import MatviewRegistry
    from skipstone.table.upsert.merge_policy import MergePolicy
    from skipstone.write.row_writer import RowWriter

_log = logging.getLogger("skipstone")

_CACHE_RETRIES = 3  # a file that cannot be removed would fail for ever

R = TypeVar("R", bound=Relation | SchemaObject)


class TransactionContext:
    """One transaction as statement handlers see it, with the connection that it runs on.

    It lives as long as the transaction, and so may serve many statements. `snapshot`, `namespace`
    and the other properties are computed on each access, and reflect the transaction's own changes
    so far: read them again after applying one. A helper that needs only one or two of them takes
    those, and not the context.

    Attributes:
        is_autocommit: Whether the transaction is a single statement's own, with no BEGIN.
        now: The time that `now()` and its like return, or None while the clock is not stopped.
        temp_undo: Restores temporary tables and views at a rollback.
        refreshed_views: Materialized views to refresh again after the commit, so that they take in
            the transaction's own writes.
        source_snapshots: What the transaction has seen of the sources of external tables.
        dropped_tables: The tables dropped in this transaction, with their entries, for UNDROP.
    """

    def __init__(
        self, connection_state: ConnectionState, transaction: Transaction, is_autocommit: bool
    ) -> None:
        self.connection_state = connection_state
        self.engine = connection_state.engine
        self.lake = connection_state.lake
        self.planner_state = connection_state.planner_state
        self.query_log = connection_state.query_log
        self.transaction = transaction
        transaction.constraint_check = partial(_check_constraints, connection_state)
        self.is_autocommit = is_autocommit
        self.now: int | None = None
        if not is_autocommit:
            self.stop_clock()
        self.temp_undo = TempUndoLog(
            self.engine, self.planner_state, connection_state.temporaries_in_use
        )
        self.refreshed_views: list[View] = []
        self.source_snapshots = SourceSnapshots(lambda: connection_state.sources)
        if transaction.base.definitions.mentions_s3:
            connection_state.mount_s3()
        self.dropped_tables: list[tuple[Table, list[MetadataEntry]]] = []

    @property
    def snapshot(self) -> Snapshot:
        """The version at which the transaction began, plus its own changes."""
        return self.transaction.snapshot

    @property
    def privileges(self) -> UserPrivileges | None:
        """The remote user's privileges, or None for the lake's local owner, whom nothing limits.

        None never means "no rights". So `if context.privileges:` asks whether this is a remote
        user.
        """
        return self.planner_state.privileges

    def with_creator(self, created: R) -> R:
        """Return a new definition with the connection's user as its creator."""
        return replace(created, creator_id=self.connection_state.user_id)

    @property
    def query_snapshot(self) -> Snapshot:
        """The snapshot that queries read: external tables are as their sources were polled."""
        return self.source_snapshots.apply_to(self.snapshot)

    @property
    def plan_cache(self) -> PlanCache:
        """The cache of analyzed queries for the transaction's definitions."""
        return self.planner_state.plan_cache(self.query_snapshot.definitions)

    @property
    def namespace(self) -> Namespace:
        """Resolves names among the temporary objects and the definitions that the user sees."""
        return self.plan_cache.namespace

    @property
    def shadow_catalog(self) -> ShadowCatalogSync:
        """The transaction's definitions as empty tables in DuckDB, for binding statements."""
        base, read_file = self.transaction.base, self.connection_state.read_file
        if self.privileges:  # a remote user, who may not see every definition
            visible = self.planner_state.plan_cache(base.definitions).namespace.definitions
            base = Snapshot(base.version, visible, lineage=base.lineage)
        return ShadowCatalogSync(
            self.engine, self.planner_state.shadow_catalog, read_file, base, self.plan_cache
        )

    @property
    def query_runner(self) -> LookupRunner:
        """Plans and runs queries on `query_snapshot`, and records which tables they read."""
        return LookupRunner(
            self.lake,
            self.engine,
            self.planner_state,
            self.shadow_catalog,
            self.query_snapshot,
            self.now,
            self._note_query_read,
            self.query_log,
        )

    @property
    def cube_builder(self) -> CubeBuilder:
        """Builds indexes as part of this transaction."""
        from skipstone.maintain.compaction.cube_builder import CubeBuilder

        return CubeBuilder(self.lake, self.engine, self.transaction)

    @property
    def refresher(self) -> Refresher:
        """Refreshes materialized views as part of this transaction."""
        from skipstone.maintain.matviews.refresh import Refresher

        return Refresher(self.lake, self.engine, self.planner_state, self.transaction)

    @property
    def matviews(self) -> MatviewRegistry:
        """The materialized views, with their storage plans and dependencies."""
        return self.planner_state.matviews(self.snapshot.definitions)

    @contextmanager
    def prepare_for_write(
        self, text: str, params: Params, options: PrepareOptions = USER_QUERY
    ) -> Iterator[PreparedQuery]:
        """Plan a query whose rows are to be written to the lake."""
        with self.query_runner.prepare(text, params, options) as prepared:
            if prepared.reads_pipe:
                self.note_side_effect()
            yield prepared

    def avoiding_damage(self, run: Callable[[], StatementResult]) -> StatementResult:
        """Run a statement, and again whenever it finds a damaged cube before it has had an effect.

        The planner then chooses another layout. A cube that fails twice had no alternative. A
        damaged file of the scan cache is gone by the next run.
        """
        found: dict[str, DamagedFolderError] = {}
        effects = self.transaction.side_effects, self.transaction.snapshot
        cache_retries = _CACHE_RETRIES
        while True:
            try:
                result = run()
                break
            except (DamagedFolderError, DamagedCacheError) as error:
                had_effect = (
                    self.transaction.side_effects != effects[0] or self.snapshot is not effects[1]
                )
                if isinstance(error, DamagedCacheError):
                    if had_effect or (cache_retries := cache_retries - 1) < 0:
                        raise
                elif had_effect or error.folder_id in found:
                    raise
                else:
                    found[error.folder_id] = error
        for each in found.values():
            _log.warning("%s Another layout was read. Run `skipstone check --repair`.", each)
        return result

    def savepoint(self) -> Callable[[], None]:
        """Return a function that takes the transaction back to where it is now."""
        roll_back_operations, temp_changes = self.transaction.savepoint(), self.temp_undo.changes
        views, dropped = list(self.refreshed_views), list(self.dropped_tables)

        def roll_back() -> None:
            if self.temp_undo.changes > temp_changes:
                raise NotSupportedError(
                    "A change to a temporary table or view is taken back only by a whole ROLLBACK."
                )
            roll_back_operations()
            self.refreshed_views, self.dropped_tables = list(views), list(dropped)

        return roll_back

    @property
    def can_retry(self) -> bool:
        """Whether the statement may be run again from its start, as after a conflict."""
        return self.is_autocommit and not self.transaction.side_effects

    def note_side_effect(self) -> None:
        """Record that the statement does something which a rollback cannot take back.

        Examples are reading a pipe, writing a user's file and changing a temporary table. A
        conflict then reaches the user. A handler that omits this call is run again after one.
        """
        self.transaction.side_effects += 1

    def expect_paths(self, values: Iterable[object]) -> None:
        """Give DuckDB its file system for S3 if any of the values may hold an s3:// URL.

        DuckDB opens a URL in `read_parquet(...)` without calling Skipstone, so the file system must
        be there beforehand. It is slow to import, and a local lake's connection starts without it.

        Args:
            values: Paths, SQL texts, or values of parameters, which may be lists of paths.
        """
        for value in values:
            if isinstance(value, str):
                if "s3://" in value:
                    self.connection_state.mount_s3()
            elif isinstance(value, list | tuple) and value and isinstance(value[0], str):
                self.expect_paths(value)

    def stop_clock(self) -> None:
        """Fix the value of `now()`, for work that takes DuckDB several statements."""
        self.now = self.now or commit_times.now()

    def row_writer(
        self, table: Table, policy: MergePolicy | None, may_log: bool = True
    ) -> RowWriter:
        """Return a writer of new rows for the table.

        Args:
            policy: How rows that share a primary key are resolved. None if there is no primary key,
                or the rows cannot repeat one.
            may_log: Whether a few rows may become a log entry, and not a cube.
        """
        from skipstone.write.row_writer import RowWriter

        return RowWriter(self.lake, self.engine, self.transaction, table, may_log, policy)

    def external_tables_in(self, text: str) -> list[Table]:
        """Return the external tables that a statement may read, also through index tables."""
        definitions = self.snapshot.definitions
        if not definitions.external:
            return []
        plan_cache = self.plan_cache
        named = {table.id for table in plan_cache.tables(plan_cache.mentioned_names(text))}
        indexes = {each.index_id for each in definitions.index_tables if each.id in named}
        return [
            table
            for table in definitions.external
            if table.id in named or any(i.id in indexes for i in definitions.indexes(table))
        ]

    def _note_query_read(self, table_id: str) -> None:
        """Record a query's read, or raise the error that polling the table's source gave."""
        self.source_snapshots.check(table_id)
        self.transaction.tables_read.add(table_id)

    def note_read(self, table: Table) -> None:
        """Record that the statement's outcome depends on the table's rows."""
        self.transaction.tables_read.add(table.id)

    def note_discards_rows(self, table: Table) -> None:
        """Record that the statement discards all of the table's rows, as TRUNCATE does.

        Rows that others commit meanwhile would be lost unseen, so the commit conflicts with them.
        The exception is an autocommit statement that has not read the table: it might as well have
        run after them.
        """
        if not self.is_autocommit or table.id in self.transaction.tables_read:
            self.transaction.guard(table)

    def check_autocommit(self, verb: str) -> None:
        """Refuse a statement that commits by itself, on a read-only connection or after BEGIN."""
        self.transaction.check_writable()
        if not self.is_autocommit:
            raise NotSupportedError(f"{verb} cannot run inside a transaction.")


def _check_constraints(
    state: ConnectionState, before: Snapshot, after: Snapshot, checked_on: Snapshot | None
) -> None:
    from skipstone.write.constraints import check_constraints

    evaluator = state.planner_state.evaluator
    check_constraints(state.lake, state.engine, evaluator, before, after, checked_on)


Handler = Callable[[TransactionContext, Any, Params], StatementResult]
"""Runs one kind of statement. The second argument is the parsed statement."""
