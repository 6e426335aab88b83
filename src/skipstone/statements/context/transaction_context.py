"""What a statement runs in, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from skipstone.catalog.db import commit_times
from skipstone.engine.private_api import Params
from skipstone.errors import NotSupportedError
from skipstone.interop.external.source_snapshots import SourceSnapshots
from skipstone.model.schema.definitions import Relation, Table, View
from skipstone.model.state.change import MetadataEntry
from skipstone.model.state.name_resolution import Namespace
from skipstone.model.state.privileges import UserPrivileges
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.analysis.plan_cache import PlanCache
from skipstone.read.matviews.registry import MatviewRegistry
from skipstone.read.query_runner import TO_ANSWER, Prepared, PrepareOptions, QueryRunner
from skipstone.read.shadow_catalog_sync import SnapshotMirror
from skipstone.statements.context.connection_state import ConnectionState
from skipstone.statements.context.temp_undo import TempUndoLog
from skipstone.statements.results import StatementResult
from skipstone.table.scan.checksums import mostly_read, verify
from skipstone.write.transaction import Transaction

if TYPE_CHECKING:  # a program that only reads imports none of these
    from skipstone.maintain.compaction.cube_builder import CubeBuilder
    from skipstone.maintain.matviews.refresh import Refresher
    from skipstone.table.upsert.merge_policy import MergePolicy
    from skipstone.write.row_writer import RowWriter

R = TypeVar("R", bound=Relation)


class TransactionContext:
    """One transaction, as statements see it. It `is_lone` if it is a single statement's own."""

    def __init__(
        self, connection_state: ConnectionState, transaction: Transaction, is_autocommit: bool
    ) -> None:
        self.connection_state, self.engine, self.lake = (
            connection_state,
            connection_state.engine,
            connection_state.lake,
        )
        self.planner_state, self.query_log = (
            connection_state.planner_state,
            connection_state.query_log,
        )
        self.transaction = transaction
        self.is_autocommit = is_autocommit
        self._has_side_effect = False
        self.now: int | None = None
        if not is_autocommit:
            self.stop_clock()
        self.undo = TempUndoLog(
            self.engine, self.planner_state, connection_state.temporaries_in_use
        )
        self.refreshed: list[View] = []
        self.source_snapshots = SourceSnapshots(lambda: connection_state.sources)
        if transaction.base.definitions.names_s3:
            connection_state.reach_s3()
        self.dropped: list[tuple[Table, list[MetadataEntry]]] = []

    @property
    def snapshot(self) -> Snapshot:
        return self.transaction.snapshot

    @property
    def privileges(self) -> UserPrivileges | None:
        """None for the lake's owner."""
        return self.planner_state.privileges

    def owning(self, created: R) -> R:
        return replace(created, creator_id=self.connection_state.user_id)

    @property
    def seen(self) -> Snapshot:
        """What queries read: the snapshot, with external tables as their sources are."""
        return self.source_snapshots.of(self.snapshot)

    @property
    def shapes(self) -> PlanCache:
        return self.planner_state.shapes(self.seen.definitions)

    @property
    def namespace(self) -> Namespace:
        return self.shapes.namespace

    @property
    def mirrored(self) -> SnapshotMirror:
        base, read_file = self.transaction.base, self.connection_state.read_file
        if self.privileges:
            seen = self.planner_state.shapes(base.definitions).namespace.definitions
            base = Snapshot(base.version, seen, lineage=base.lineage)
        return SnapshotMirror(self.engine, self.planner_state.mirror, read_file, base, self.shapes)

    @property
    def reader(self) -> QueryRunner:
        return QueryRunner(
            self.lake,
            self.engine,
            self.planner_state,
            self.mirrored,
            self.seen,
            self.now,
            self._note_read,
            self.query_log,
        )

    @property
    def rewriter(self) -> CubeBuilder:
        from skipstone.maintain.compaction.cube_builder import CubeBuilder

        return CubeBuilder(self.lake, self.engine, self.transaction)

    @property
    def refresher(self) -> Refresher:
        from skipstone.maintain.matviews.refresh import Refresher

        return Refresher(self.lake, self.engine, self.planner_state, self.transaction)

    @property
    def views(self) -> MatviewRegistry:
        return self.planner_state.views(self.snapshot.definitions)

    @contextmanager
    def prepare(
        self, text: str, params: Params, purpose: PrepareOptions = TO_ANSWER
    ) -> Iterator[Prepared]:
        """Plan a query whose rows are to be written."""
        with self.reader.prepare(text, params, purpose) as prepared:
            if prepared.reads_pipe:
                self.note_side_effect()
            for access_path in prepared.access_paths:
                files = (
                    mostly_read(each, access_path.use.column_ids)
                    for each in access_path.chosen.selections
                )
                verify(self.lake, self.engine, files)
            yield prepared

    @property
    def can_retry(self) -> bool:
        """Whether the statement may be run again from its start, after a conflict."""
        return self.is_autocommit and not self._has_side_effect

    def note_side_effect(self) -> None:
        """Record that the statement does something which a rollback cannot take back.

        Examples are reading a pipe, writing a user's file and changing a temporary table. A
        conflict then reaches the user. A handler that omits this call is run again after one.
        """
        self._has_side_effect = True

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
                    self.connection_state.reach_s3()
            elif isinstance(value, list | tuple) and value and isinstance(value[0], str):
                self.expect_paths(value)

    def stop_clock(self) -> None:
        """For work that takes DuckDB several statements, which must all see one time."""
        self.now = self.now or commit_times.now()

    def new_rows(self, table: Table, rule: MergePolicy | None, may_log: bool = True) -> RowWriter:
        from skipstone.write.row_writer import RowWriter

        return RowWriter(self.lake, self.engine, self.transaction, table, may_log, rule)

    def external_tables_in(self, text: str) -> list[Table]:
        """Those that a statement may read."""
        definitions = self.snapshot.definitions
        if not definitions.external:
            return []
        shapes = self.shapes
        named = {table.id for table in shapes.tables(shapes.words(text))}
        indexes = {each.index_id for each in definitions.index_tables if each.id in named}
        return [
            table
            for table in definitions.external
            if table.id in named or any(i.id in indexes for i in definitions.indexes(table))
        ]

    def _note_read(self, table_id: str) -> None:
        self.source_snapshots.check(table_id)
        self.transaction.tables_read.add(table_id)

    def has_read(self, table: Table) -> None:
        self.transaction.tables_read.add(table.id)

    def discards_rows_of(self, table: Table) -> None:
        """Unseen rows of others may go only with a statement that takes no notice of any."""
        if not self.is_autocommit or table.id in self.transaction.tables_read:
            self.transaction.guard(table)

    def check_autocommit(self, verb: str) -> None:
        """For a statement that makes commits of its own."""
        self.transaction.check_writable()
        if not self.is_autocommit:
            raise NotSupportedError(f"{verb} cannot run inside a transaction.")


Runner = Callable[[TransactionContext, Any, Params], StatementResult]
