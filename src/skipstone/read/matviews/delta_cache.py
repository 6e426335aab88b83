"""Computes and caches deltas, which bring a stale materialized view up to date for a query.

A view's *stored rows* are those that its last refresh wrote to its *backing table*. A *delta* says
which of them to leave out, and which rows to add. Each view's latest delta stays in memory, and is
reused until the view or one of its tables changes. The stored rows of small views are cached too.
"""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakKeyDictionary

from pyroaring import BitMap64

from skipstone.engine.cursor import EngineCursor, RegisteredData
from skipstone.errors import ConflictError, DatabaseError, OperationalError
from skipstone.model.schema.definitions import Table
from skipstone.model.state.change import Change
from skipstone.model.state.deletion_vectors import DeletionVector, id_set
from skipstone.model.state.snapshot import Snapshot, TableData
from skipstone.plan.analysis.analyzed_query import ScanRequest
from skipstone.plan.analysis.query_blocks import column_sql
from skipstone.plan.matviews.storage_plan import ViewStoragePlan
from skipstone.plan.matviews.view_sql import DOUBT, STORED_ID
from skipstone.read.expression_evaluator import SQL_ERRORS
from skipstone.read.matviews.delta_queries import DeltaQueries
from skipstone.read.scan_plan import QueryContext, ScanPlan
from skipstone.sql.quoting import identifier

_MAX_ROWS = 1_000_000  # the most rows that a delta may add
# Stored rows are cached only within both limits: on rows times columns, and on the files' size.
_MAX_CACHED_VALUES = 1 << 17
_MAX_CACHED_BYTES = 1 << 20
_ID = identifier(STORED_ID)


class Delta(NamedTuple):
    """The rows to add to a view's stored rows, and those to leave out, to make it current.

    Attributes:
        snapshot: The query's snapshot, with the outdated stored rows marked as deleted.
        rows: The SQL of a query of the rows to add, or "" if there are none.
        registered: The data that `rows` reads.
        has_one_row_per_group: False if the added rows may repeat the groups of stored ones.
        is_in_doubt: Some group has lost rows, so that its min, max or sum of floats may be wrong.
    """

    snapshot: Snapshot
    rows: str = ""
    registered: RegisteredData | None = None
    has_one_row_per_group: bool = True
    is_in_doubt: bool = False


class DeltaCache:
    """Caches each view's latest delta, or why it has none, and the stored rows of small views."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[list[TableData], Delta | str]] = {}
        self._stored_rows: WeakKeyDictionary[TableData, RegisteredData] = WeakKeyDictionary()

    def stored_rows_in_memory(
        self, context: QueryContext, backing_table: Table
    ) -> RegisteredData | None:
        """Return the rows of a backing table from memory, or None if it is too large to cache.

        Opening a small view's file would take a third of a query's time.
        """
        table_data = context.snapshot.table_data(backing_table)
        if (
            table_data.own_cubes.rows * len(backing_table.columns) > _MAX_CACHED_VALUES
            or table_data.own_cubes.bytes > _MAX_CACHED_BYTES
        ):
            return None
        if (registered := self._stored_rows.get(table_data)) is None:
            scan_plan = ScanPlan(
                context,
                ScanRequest(backing_table, backing_table.columns, None, False),
                is_planned=False,
            )
            try:
                registered = self._stored_rows[table_data] = context.cursor.register_query(
                    scan_plan.sql()
                )
            except DatabaseError as error:
                context.lake.diagnose(error, scan_plan.access_path.chosen.selections)
        return registered

    def cached(self, snapshot: Snapshot, storage_plan: ViewStoragePlan) -> Delta | str | None:
        """Return what `get` would, if that is cached for this snapshot, and else None."""
        state, delta = self._latest.get(storage_plan.view.id, ([], ""))
        return delta if state == _state(snapshot, storage_plan) else None

    def get(self, context: QueryContext, storage_plan: ViewStoragePlan) -> Delta | str:
        """Return the view's delta, or words for EXPLAIN that say why there can be none."""
        if (delta := self.cached(context.snapshot, storage_plan)) is None:
            try:
                delta = _compute_delta(context, storage_plan)
            except (ConflictError, OperationalError):
                # The query falls back to the tables, whose scan reports any damage that matters.
                return "the changes since its refresh cannot be read, as after a VACUUM"
            except SQL_ERRORS:
                if context.cursor.in_transaction:  # the error has aborted the transaction
                    raise
                delta = "its query fails on the rows that came since its refresh"
            self._latest[storage_plan.view.id] = _state(context.snapshot, storage_plan), delta
        return delta


def stored_row_ids(cursor: EngineCursor, rows: str) -> BitMap64:
    """Return the ids of the stored rows that the FROM item `rows` refers to."""
    return id_set(cursor.arrow(f"SELECT {_ID} FROM {rows} WHERE {_ID} IS NOT NULL")[0].to_numpy())


def live_groups(storage_plan: ViewStoragePlan, merged: str) -> str:
    """Return a query of the groups in `merged` that still have at least one row."""
    assert storage_plan.backing_table is not None
    columns = ", ".join(map(column_sql, storage_plan.backing_table.columns))
    # The first stored aggregate is always count(*).
    return f"SELECT {columns} FROM {merged} WHERE {column_sql(storage_plan.partials[0].column)} > 0"


def without_stored_rows(
    snapshot: Snapshot, storage_plan: ViewStoragePlan, deleted: BitMap64
) -> Snapshot:
    """Return the snapshot with these rows of the view's backing table marked as deleted."""
    vectors = (
        [DeletionVector.from_ids(storage_plan.view.id, deleted, snapshot.version + 1)]
        if deleted
        else []
    )
    return snapshot.after(Change("", vectors), snapshot.version)


def _state(snapshot: Snapshot, storage_plan: ViewStoragePlan) -> list[TableData]:
    return [snapshot.table_data(storage_plan.view), *map(snapshot.table_data, storage_plan.tables)]


def _compute_delta(context: QueryContext, storage_plan: ViewStoragePlan) -> Delta | str:
    cursor, queries, deleted = context.cursor, DeltaQueries(context, storage_plan), BitMap64()
    merges = queries.has_removed and bool(storage_plan.partials_by_expr)
    if queries.has_removed and not merges:
        deleted = stored_row_ids(cursor, f"({queries.outdated()})")
    if not (query := queries.merged() if merges else " UNION ALL ".join(queries.added())):
        return Delta(without_stored_rows(context.snapshot, storage_plan, deleted))
    registered = cursor.register_query(f"FROM ({query}) LIMIT {_MAX_ROWS + 1}")
    if cursor.run(f"SELECT count(*) FROM {registered.name}")[0][0] > _MAX_ROWS:
        return "too many rows have changed since its refresh"
    if not merges:
        return Delta(
            without_stored_rows(context.snapshot, storage_plan, deleted),
            f"FROM {registered.name}",
            registered,
            False,
        )
    rows = live_groups(storage_plan, registered.name)
    is_in_doubt = bool(cursor.run(f"{rows} AND {DOUBT} LIMIT 1"))
    snapshot = without_stored_rows(
        context.snapshot, storage_plan, stored_row_ids(cursor, registered.name)
    )
    return Delta(snapshot, rows, registered, is_in_doubt=is_in_doubt)
