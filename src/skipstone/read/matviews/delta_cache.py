"""What a query must add to a view's stored rows, and leave out of them, to have it as it is now.

That is worked out once, and kept in memory until one of the tables changes again.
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
from skipstone.plan.analysis.plan_cache import ScanRequest
from skipstone.plan.analysis.query_blocks import column_sql
from skipstone.plan.matviews.storage_plan import ViewStoragePlan
from skipstone.plan.matviews.view_sql import DOUBT, STORED_ID
from skipstone.read.expression_evaluator import OF_THE_SQL
from skipstone.read.matviews.delta_queries import DeltaQueries
from skipstone.read.scan_plan import QueryContext, ScanPlan
from skipstone.sql.quoting import identifier

_MAX_ROWS = 1_000_000
_HELD_VALUES = 1 << 17
_HELD_BYTES = 1 << 20
_ID = identifier(STORED_ID)


class Delta(NamedTuple):
    """`rows` is a query of more rows, if any. In `snapshot`, the outdated stored ones are dead.

    If it `is_in_doubt`, only the aggregates that can be subtracted are right.
    """

    snapshot: Snapshot
    rows: str = ""
    registered: RegisteredData | None = None
    has_one_row_a_group: bool = True
    is_in_doubt: bool = False


class Deltas:
    """The latest of each view, or why it has none; and the stored rows of the small views."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[list[TableData], Delta | str]] = {}
        self._held: WeakKeyDictionary[TableData, RegisteredData] = WeakKeyDictionary()

    def held(self, run: QueryContext, store: Table) -> RegisteredData | None:
        """Opening a small view's file takes a third of a query's time."""
        table_data = run.snapshot.table_data(store)
        if (
            table_data.own.rows * len(store.columns) > _HELD_VALUES
            or table_data.own.bytes > _HELD_BYTES
        ):
            return None
        if (registered := self._held.get(table_data)) is None:
            access = ScanPlan(run, ScanRequest(store, store.columns, None, False), is_planned=False)
            try:
                registered = self._held[table_data] = run.cursor.keep(access.sql())
            except DatabaseError as error:
                run.lake.blame(error, access.access_path.chosen.selections)
        return registered

    def known(self, snapshot: Snapshot, storage_plan: ViewStoragePlan) -> Delta | str | None:
        state, delta = self._known.get(storage_plan.view.id, ([], ""))
        return delta if state == _state(snapshot, storage_plan) else None

    def get(self, run: QueryContext, storage_plan: ViewStoragePlan) -> Delta | str:
        if (delta := self.known(run.snapshot, storage_plan)) is None:
            try:
                delta = _work_out(run, storage_plan)
            except (ConflictError, OperationalError):  # the tables will say if a file is lost
                return "VACUUM has taken the rows that were deleted since its refresh"
            except OF_THE_SQL:
                if run.cursor.in_transaction:  # which has now failed
                    raise
                delta = "its query fails on the rows that came since its refresh"
            self._known[storage_plan.view.id] = _state(run.snapshot, storage_plan), delta
        return delta


def ids_of(cursor: EngineCursor, rows: str) -> BitMap64:
    """Those of the stored rows that an item of FROM names."""
    return id_set(cursor.arrow(f"SELECT {_ID} FROM {rows} WHERE {_ID} IS NOT NULL")[0].to_numpy())


def live_groups(storage_plan: ViewStoragePlan, merged: str) -> str:
    assert storage_plan.store is not None
    columns = ", ".join(map(column_sql, storage_plan.store.columns))
    return f"SELECT {columns} FROM {merged} WHERE {column_sql(storage_plan.partials[0].column)} > 0"


def without(snapshot: Snapshot, storage_plan: ViewStoragePlan, deleted: BitMap64) -> Snapshot:
    deaths = (
        [DeletionVector.of(storage_plan.view.id, deleted, snapshot.version + 1)] if deleted else []
    )
    return snapshot.after(Change("", deaths), snapshot.version)


def _state(snapshot: Snapshot, storage_plan: ViewStoragePlan) -> list[TableData]:
    return [snapshot.table_data(storage_plan.view), *map(snapshot.table_data, storage_plan.tables)]


def _work_out(run: QueryContext, storage_plan: ViewStoragePlan) -> Delta | str:
    cursor, changes, deleted = run.cursor, DeltaQueries(run, storage_plan), BitMap64()
    merges = changes.has_removed and bool(storage_plan.totals)
    if changes.has_removed and not merges:
        deleted = ids_of(cursor, f"({changes.outdated()})")
    if not (query := changes.merged() if merges else " UNION ALL ".join(changes.added())):
        return Delta(without(run.snapshot, storage_plan, deleted))
    registered = cursor.keep(f"FROM ({query}) LIMIT {_MAX_ROWS + 1}")
    if cursor.run(f"SELECT count(*) FROM {registered.name}")[0][0] > _MAX_ROWS:
        return "too many rows have changed since its refresh"
    if not merges:
        return Delta(
            without(run.snapshot, storage_plan, deleted),
            f"FROM {registered.name}",
            registered,
            False,
        )
    rows = live_groups(storage_plan, registered.name)
    is_in_doubt = bool(cursor.run(f"{rows} AND {DOUBT} LIMIT 1"))
    snapshot = without(run.snapshot, storage_plan, ids_of(cursor, registered.name))
    return Delta(snapshot, rows, registered, is_in_doubt=is_in_doubt)
