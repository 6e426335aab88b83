"""Rebuilds what is damaged from what is whole.

A table's own cubes are mended first, from its copies. Copies, summaries and materialized views are
then built again from the tables. Each of those steps is a commit, and changes no answer.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from skipstone.catalog.versions.mended_history import replace_cube
from skipstone.engine.engine import Engine
from skipstone.errors import DatabaseError
from skipstone.maintain.compaction.cube_builder import CubeBuilder
from skipstone.maintain.compaction.summary_builder import can_build
from skipstone.maintain.integrity.check import Problem
from skipstone.maintain.integrity.salvage import salvage
from skipstone.maintain.matviews.refresh import Refresher
from skipstone.model.schema.definitions import View
from skipstone.model.state.change import Change
from skipstone.model.state.cube import Cube
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.state.undo import UNDO_LAYOUT
from skipstone.read.planner_state import PlannerState
from skipstone.table.lake import Lake
from skipstone.write.transaction import Transaction

_log = logging.getLogger("skipstone")
_OPERATION = "REPAIR"


class Repairer:
    """Mends the problems that a check has found. The next check finds those that it could not."""

    def __init__(self, lake: Lake, engine: Engine, planner_state: PlannerState) -> None:
        self._lake, self._engine, self._planner_state = lake, engine, planner_state

    def repair(self, problems: Sequence[Problem]) -> None:
        snapshot = self._lake.catalog.snapshot()
        layouts = {each.layout.id: each.layout for each in problems if each.layout}
        views = {
            id_: view
            for id_ in layouts
            if isinstance(view := snapshot.definitions.by_id.get(id_), View)
        }
        mended = set[str]()
        for _, layout, cube in problems:
            is_own = layout and not layout.index and layout.id not in views
            if layout and is_own and cube and cube.id not in mended and self._mend(layout, cube):
                mended.add(cube.id)
        for layout in (each for each in layouts.values() if each.index):
            if can_build(self._engine, layout):
                self._rebuild(layout)
        for view in views.values():
            with self._attempt(f'view "{view.name}"') as transaction:
                refresher = Refresher(self._lake, self._engine, self._planner_state, transaction)
                if not refresher.refresh(view, in_full=True, operation=_OPERATION):
                    refresher.discard(view)
        view_ids = {view.id for view in snapshot.definitions.materialized}
        for cube in (each.cube for each in problems if each.cube):
            if cube.layout_id not in (cube.table_id, UNDO_LAYOUT) or cube.table_id in view_ids:
                self._replace_in_history(cube, None)

    def _mend(self, layout: Layout, damaged: Cube) -> bool:
        """Replace a damaged cube in every table that has it. Return False if rows are lost."""
        found, table = None, layout.table
        with self._attempt(f'table "{table.name}"') as transaction, self._engine.cursor() as cursor:
            snapshot, files = transaction.snapshot, transaction.pending_files
            if not table.external:
                found = salvage(self._lake, cursor, files, snapshot, table, damaged)
            if found is None:
                return False
            for each in snapshot.definitions.tables:
                if each.id == table.id or found.is_equal:
                    transaction.apply(partial(_substitution, each.id, damaged.id, found.cube))
            for index in transaction.snapshot.definitions.summaries(table):
                if can_build(self._engine, index):
                    CubeBuilder(self._lake, self._engine, transaction).build(index, _OPERATION)
        if found and found.is_equal and self._lake.catalog.has_folder(found.cube.id):
            self._replace_in_history(damaged, found.cube)
            return True
        return False

    def _rebuild(self, index: Layout) -> None:
        with self._attempt(f'index "{index.name}" of table "{index.table.name}"') as transaction:
            builder = CubeBuilder(self._lake, self._engine, transaction)
            table_data = transaction.snapshot.table_data(index.table)
            if index.is_copy:
                builder.rebuild(index, _OPERATION)
            else:
                has_one = table_data.summaries.get(index.id, {})
                cubes = [cube for cube in table_data.own_cubes.cubes if cube.id in has_one]
                builder.summarize(index, cubes, _OPERATION)

    def _replace_in_history(self, damaged: Cube, equal: Cube | None) -> None:
        database = self._lake.catalog.database
        database.write(lambda connection: replace_cube(database, connection, damaged.id, equal))

    @contextmanager
    def _attempt(self, subject: str) -> Iterator[Transaction]:
        """Run one repair in a transaction, and log its outcome. A failure stops no other."""
        try:
            with Transaction(self._lake) as transaction:
                yield transaction
                if transaction.commit():
                    _log.warning("Repaired %s.", subject)
                else:
                    _log.warning("Could not repair %s: no layout has its rows whole.", subject)
        except DatabaseError as error:
            _log.warning("Could not repair %s. %s", subject, error)


def _substitution(table_id: str, damaged_id: str, new: Cube, snapshot: Snapshot) -> Change | None:
    """Return the change that gives a table the new cube, if it still has the damaged one."""
    if (table := snapshot.definitions.table(table_id)) is None:
        return None
    table_data = snapshot.table_data(table)
    old = [cube for cube in table_data.own_cubes.cubes if cube.id == damaged_id]
    added = [replace(new, table_id=table_id, layout_id=table_id)]
    return Change(_OPERATION, added, [*old, *table_data.summaries_of(old)]) if old else None
