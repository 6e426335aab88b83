"""Reads definer-rights views, which run with their creator's privileges.

Such a view is planned apart from the query around it, which learns nothing but the view's rows.
`base_tables` names the tables on which any read, through such a view or not, needs SELECT.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from skipstone.errors import AccessError
from skipstone.model.schema.definitions import DefinerView, Index, IndexTable, Table
from skipstone.model.state.privileges import Privilege, UserPrivileges
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.access_path import AccessPath
from skipstone.plan.analysis.time_travel import NoTimeTravel
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.parameterize import ParameterizedQuery
from skipstone.read.planner import Planner
from skipstone.read.planner_state import PlannerState
from skipstone.read.scan_plan import QueryContext
from skipstone.read.visibility import is_self_contained
from skipstone.sql.codegen.ddl import full_name
from skipstone.sql.lexer.time_functions import CURRENT_QUERY

_MAX_DEPTH = 16


def base_tables(snapshot: Snapshot, table: Table) -> list[Table]:
    """Return the current definitions of the tables whose rows `table` exposes.

    A materialized view's backing table, which stores the view's rows, exposes the view's tables. A
    Hive-style index table exposes the indexed table. Any other table exposes itself.
    """
    definitions, ids = snapshot.definitions, [table.id]
    if refresh_state := snapshot.table_data(table).refresh_state:
        ids = [state.table_id for state in refresh_state.states]
    elif isinstance(table, IndexTable):
        index = definitions.by_id[table.index_id]
        ids = [index.table_id] if isinstance(index, Index) else ids
    return [definitions.table(id_) or replace(table, id=id_) for id_ in ids]


class DefinerViewReader:
    """Plans the definer-rights views of one run of a query, which must end before `stack` closes.

    Attributes:
        access_paths: What the views planned so far will read.
        calls_current_query: Whether any of those views calls current_query().
    """

    def __init__(
        self, context: QueryContext, planner_state: PlannerState, stack: ExitStack
    ) -> None:
        self.access_paths: list[AccessPath] = []
        self.calls_current_query = False
        self._context, self._planner_state, self._stack = context, planner_state, stack
        self._items: dict[str, str] = {}

    def from_item(self, view: DefinerView, depth: int = 0) -> str:
        """Return the FROM item that reads the view.

        The item ends in an OFFSET, through which DuckDB pushes no filter. So a user's filter cannot
        fail on a row that the view leaves out, and thereby reveal that row.
        """
        if view.id not in self._items:
            self._items[view.id] = f"(FROM ({self._query(view, depth)}\n) OFFSET (SELECT 0))"
        return self._items[view.id]

    def _query(self, view: DefinerView, depth: int) -> str:
        from skipstone.plan.matviews.storage_plan import may_depend_on_zone

        context = self._context
        planner_state = self._planner_state
        snapshot = self._context.snapshot
        plan_cache, privileges = planner_state.definer_plan_cache(view, snapshot.definitions)
        views = planner_state.matviews(snapshot.definitions)
        query = ParameterizedQuery(f"FROM {full_name(view)}")
        is_fresh = partial(views.is_fresh, snapshot=snapshot)
        analyzed = plan_cache.find(query, is_fresh) or plan_cache.analyse(
            query, context.cursor.parse, lambda _: None, NoTimeTravel(), is_fresh
        )
        tables = [
            each for request in analyzed.requests for each in base_tables(snapshot, request.table)
        ]
        if depth > _MAX_DEPTH or not (
            is_self_contained(analyzed) and self._may_read(privileges, tables)
        ):
            raise AccessError(
                f'Only a user with SELECT on all that "{view.name}" reads can read it: its creator '
                "has lost that, or it reads more than the rows of tables."
            )
        if planner_state.has_changed_time_zone and may_depend_on_zone(analyzed):
            raise AccessError(
                f'Another time zone might change which rows "{view.name}" shows. RESET TimeZone to '
                "read it, and use AT TIME ZONE."
            )
        self.calls_current_query |= CURRENT_QUERY in analyzed.clock
        context = replace(context, values=Bindings(query.literals, None, context.cursor.evaluate))
        planner = Planner(
            context, analyzed, views=views, open_view=partial(self.from_item, depth=depth + 1)
        )
        planner.plan(self._stack)
        self.access_paths += planner.access_paths
        return planner.render(analyzed.parts)

    def _may_read(self, privileges: UserPrivileges, tables: list[Table]) -> bool:
        definitions = self._context.snapshot.definitions
        return all(privileges.may(Privilege.SELECT, each, definitions) for each in tables)
