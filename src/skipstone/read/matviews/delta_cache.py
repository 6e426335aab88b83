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

_MOST_ROWS = 1_000_000
_HELD_VALUES = 1 << 17
_HELD_BYTES = 1 << 20
_ID = identifier(STORED_ID)


class Delta(NamedTuple):
    """`rows` is a query of more rows, if any. In `snapshot`, the outdated stored ones are dead.

    If it `is_in_doubt`, only the aggregates that can be subtracted are right.
    """

    snapshot: Snapshot
    rows: str = ""
    loan: RegisteredData | None = None
    has_one_row_a_group: bool = True
    is_in_doubt: bool = False


class Deltas:
    """The latest of each view, or why it has none; and the stored rows of the small views."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[list[TableData], Delta | str]] = {}
        self._held: WeakKeyDictionary[TableData, RegisteredData] = WeakKeyDictionary()

    def held(self, run: QueryContext, store: Table) -> RegisteredData | None:
        """Opening a small view's file takes a third of a query's time."""
        contents = run.snapshot.contents(store)
        if (
            contents.own.rows * len(store.columns) > _HELD_VALUES
            or contents.own.bytes > _HELD_BYTES
        ):
            return None
        if (loan := self._held.get(contents)) is None:
            access = ScanPlan(run, ScanRequest(store, store.columns, None, False), is_planned=False)
            try:
                loan = self._held[contents] = run.link.keep(access.sql())
            except DatabaseError as error:
                run.lake.blame(error, access.route.chosen.selections)
        return loan

    def known(self, snapshot: Snapshot, blueprint: ViewStoragePlan) -> Delta | str | None:
        state, delta = self._known.get(blueprint.view.id, ([], ""))
        return delta if state == _state(snapshot, blueprint) else None

    def get(self, run: QueryContext, blueprint: ViewStoragePlan) -> Delta | str:
        if (delta := self.known(run.snapshot, blueprint)) is None:
            try:
                delta = _work_out(run, blueprint)
            except (ConflictError, OperationalError):  # the tables will say if a file is lost
                return "VACUUM has taken the rows that were deleted since its refresh"
            except OF_THE_SQL:
                if run.link.in_transaction:  # which has now failed
                    raise
                delta = "its query fails on the rows that came since its refresh"
            self._known[blueprint.view.id] = _state(run.snapshot, blueprint), delta
        return delta


def ids_of(link: EngineCursor, rows: str) -> BitMap64:
    """Those of the stored rows that an item of FROM names."""
    return id_set(link.arrow(f"SELECT {_ID} FROM {rows} WHERE {_ID} IS NOT NULL")[0].to_numpy())


def living_groups(blueprint: ViewStoragePlan, merged: str) -> str:
    assert blueprint.store is not None
    columns = ", ".join(map(column_sql, blueprint.store.columns))
    return f"SELECT {columns} FROM {merged} WHERE {column_sql(blueprint.partials[0].column)} > 0"


def without(snapshot: Snapshot, blueprint: ViewStoragePlan, dead: BitMap64) -> Snapshot:
    deaths = [DeletionVector.of(blueprint.view.id, dead, snapshot.version + 1)] if dead else []
    return snapshot.after(Change("", deaths), snapshot.version)


def _state(snapshot: Snapshot, blueprint: ViewStoragePlan) -> list[TableData]:
    return [snapshot.contents(blueprint.view), *map(snapshot.contents, blueprint.tables)]


def _work_out(run: QueryContext, blueprint: ViewStoragePlan) -> Delta | str:
    link, changes, dead = run.link, DeltaQueries(run, blueprint), BitMap64()
    merges = changes.has_removed and bool(blueprint.totals)
    if changes.has_removed and not merges:
        dead = ids_of(link, f"({changes.outdated()})")
    if not (query := changes.merged() if merges else " UNION ALL ".join(changes.added())):
        return Delta(without(run.snapshot, blueprint, dead))
    loan = link.keep(f"FROM ({query}) LIMIT {_MOST_ROWS + 1}")
    if link.run(f"SELECT count(*) FROM {loan.name}")[0][0] > _MOST_ROWS:
        return "too many rows have changed since its refresh"
    if not merges:
        return Delta(without(run.snapshot, blueprint, dead), f"FROM {loan.name}", loan, False)
    rows = living_groups(blueprint, loan.name)
    is_in_doubt = bool(link.run(f"{rows} AND {DOUBT} LIMIT 1"))
    snapshot = without(run.snapshot, blueprint, ids_of(link, loan.name))
    return Delta(snapshot, rows, loan, is_in_doubt=is_in_doubt)
