"""Maintenance: a little after each write, and all of it on OPTIMIZE."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from skipstone.engine.engine import Engine
from skipstone.errors import ConflictError, Error
from skipstone.index.registry import is_known
from skipstone.maintain import policy
from skipstone.maintain.rewrite import Rewriter
from skipstone.model.definitions import Table
from skipstone.model.layout import Layout
from skipstone.model.snapshot import Snapshot
from skipstone.table.lake import Lake

_log = logging.getLogger("skipstone")
_ATTEMPTS = 5

Step = Callable[[], bool]


@contextmanager
def _put_off_on_failure(table: Table) -> Iterator[None]:
    try:
        yield
    except Error as error:
        _log.warning('Maintenance of table "%s" was put off: %s', table.name, error)


class Upkeep:
    def __init__(self, lake: Lake, engine: Engine) -> None:
        self._lake = lake
        self.rewriter = Rewriter(lake, engine)

    def after_write(self, table: Table, rows_written: int) -> None:
        """The write is committed, so nothing that goes wrong here may fail it."""
        if table.properties.get("write_only"):
            return
        try:
            self._maintain(table, policy.budget(rows_written))
        except KeyboardInterrupt:
            _log.warning(
                'The write to "%s" is stored; only its maintenance was stopped.', table.name
            )
            raise

    def _maintain(self, table: Table, max_rows: int) -> None:
        with _put_off_on_failure(table):
            if not any(self._due(table, max_rows)):
                return
            with self._lake.catalog.lease(table.id) as granted:
                for step in self._due(table, max_rows) if granted else ():
                    with _put_off_on_failure(table):  # one damaged layout must not stop the rest
                        step()

    def optimize(self, table: Table) -> None:
        """Leave each layout as one cube that holds every row."""
        for layout in self._layouts(self._lake.catalog.snapshot(), table):
            if not any(self._unify(layout) for _ in range(_ATTEMPTS)):
                raise ConflictError(f'Other writers kept merging the cubes of "{table.name}".')

    def _unify(self, layout: Layout) -> bool:
        snapshot = self._lake.catalog.snapshot()
        cubes, own = snapshot.cubes(layout.id), snapshot.cubes(layout.table.id)
        if layout.id not in snapshot.definitions.by_id:
            return True
        if len(cubes.cubes) <= 1 and cubes.end_row == own.end_row:
            return True
        if layout.is_copy:
            return self.rewriter.rebuild(snapshot, layout)
        return self.rewriter.merge(snapshot, layout, cubes.cubes)

    def _due(self, table: Table, max_rows: int) -> Iterator[Step]:
        """Each step is chosen once the one before has run. Copies first: they read the tail."""
        catalog = self._lake.catalog
        for layout in self._layouts(catalog.snapshot(), table):
            snapshot = catalog.snapshot()
            cubes, own = snapshot.cubes(layout.id), snapshot.cubes(table.id)
            if layout.is_copy and (tail := policy.cubes_to_copy(layout, cubes, own, max_rows)):
                yield partial(self.rewriter.extend, snapshot, layout, tail)
                snapshot = catalog.snapshot()
            if run := policy.cubes_to_merge(layout, snapshot.cubes(layout.id), max_rows):
                yield partial(self.rewriter.merge, snapshot, layout, run)

    @staticmethod
    def _layouts(snapshot: Snapshot, table: Table) -> list[Layout]:
        """A copy whose kind this process lacks is still read, and falls behind."""
        own, *copies = snapshot.definitions.layouts(table)
        return [*(copy for copy in copies if is_known(copy.kind or "")), own]
