"""Maintenance: a little after each write, and all of it on OPTIMIZE. Each piece is a commit."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
from skipstone.write.transaction import Transaction

_log = logging.getLogger("skipstone")
_ATTEMPTS = 5

Work = Callable[[Rewriter], None]
Plan = Callable[[Snapshot, Layout], Work | None]
"""The work that a layout needs at a version, if any."""


@contextmanager
def _put_off_on_failure(table: Table) -> Iterator[None]:
    try:
        with suppress(ConflictError):  # VACUUM has taken what another process replaced
            yield
    except Error as error:
        _log.warning('Maintenance of table "%s" was put off: %s', table.name, error)


class Upkeep:
    def __init__(self, lake: Lake, engine: Engine) -> None:
        self._lake = lake
        self._engine = engine

    def after_write(self, table: Table, rows_written: int) -> None:
        """The write is committed, so nothing that goes wrong here may fail it."""
        try:
            with _put_off_on_failure(table):
                self._maintain(table, policy.budget(rows_written))
        except KeyboardInterrupt:
            _log.warning(
                'The write to "%s" is stored; only its maintenance was stopped.', table.name
            )
            raise

    def flush(self, table: Table) -> None:
        """Afterwards, every row that was in the log is in a cube."""
        self._insist(table, table.id, _flush)

    def optimize(self, table: Table) -> None:
        """Leave each layout as one cube that holds every row, and no dead one."""
        self.flush(table)
        for layout in _layouts(self._lake.catalog.snapshot(), table):
            self._insist(table, layout.id, _unify)

    def _maintain(self, table: Table, max_rows: int) -> None:
        snapshot = self._lake.catalog.last_seen
        if policy.is_flush_due(table, snapshot.contents(table)):
            self._do(table, table.id, _flush)
            snapshot = self._lake.catalog.snapshot()
        if table.properties.get("write_only"):
            return
        plans = [partial(plan, max_rows=max_rows) for plan in (_extend, _merge)]
        layouts = _layouts(snapshot, table)
        if not any(plan(snapshot, layout) for layout in layouts for plan in plans):
            return
        with self._lake.catalog.lease(table.id) as granted:
            for layout in layouts if granted else ():
                for plan in plans:
                    with _put_off_on_failure(table):  # one damaged layout must not stop the rest
                        self._do(table, layout.id, plan)

    def _insist(self, table: Table, layout_id: str, plan: Plan) -> None:
        for _ in range(_ATTEMPTS):
            with suppress(ConflictError):
                if self._do(table, layout_id, plan):
                    return
        raise ConflictError(f'Other writers kept rewriting the cubes of "{table.name}".')

    def _do(self, table: Table, layout_id: str, plan: Plan) -> bool:
        """False if another commit has made the work useless."""
        with Transaction(self._lake) as transaction:
            layouts = _layouts(transaction.snapshot, table)
            layout = next((each for each in layouts if each.id == layout_id), None)
            if layout is None or (work := plan(transaction.snapshot, layout)) is None:
                return True
            work(Rewriter(self._lake, self._engine, transaction))
            return transaction.commit()


def _layouts(snapshot: Snapshot, table: Table) -> list[Layout]:
    """Copies first, since they read the tail. One whose kind this process lacks falls behind."""
    if snapshot.definitions.table(table.id) is None:
        return []
    own, *copies = snapshot.definitions.layouts(table)
    return [*(copy for copy in copies if is_known(copy.kind or "")), own]


def _flush(snapshot: Snapshot, layout: Layout) -> Work | None:
    return (
        partial(Rewriter.flush, table=layout.table) if snapshot.contents(layout.table).log else None
    )


def _extend(snapshot: Snapshot, layout: Layout, max_rows: int) -> Work | None:
    contents = snapshot.contents(layout.table)
    tail = layout.is_copy and policy.cubes_to_copy(layout, contents, max_rows)
    return partial(Rewriter.extend, copy=layout, tail=tail) if tail else None


def _merge(snapshot: Snapshot, layout: Layout, max_rows: int) -> Work | None:
    cubes = policy.cubes_to_merge(layout, snapshot.contents(layout.table), max_rows)
    return partial(Rewriter.merge, layout=layout, cubes=cubes) if cubes else None


def _unify(snapshot: Snapshot, layout: Layout) -> Work | None:
    contents = snapshot.contents(layout.table)
    cubes = contents.settled(layout.id)
    is_whole = len(cubes.cubes) <= 1 and cubes.end_row == contents.base.end_row
    if is_whole and not any(map(contents.dead.count_in, cubes.cubes)):
        return None
    if layout.is_copy:
        return partial(Rewriter.rebuild, copy=layout)
    return partial(Rewriter.merge, layout=layout, cubes=cubes.cubes)
