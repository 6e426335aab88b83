"""Maintenance: a little after each write, and more when it is asked for. Each piece is a commit."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import copy_context
from functools import partial

from skipstone.catalog.admin.leases import lease
from skipstone.engine.engine import Engine
from skipstone.errors import ConflictError, Error
from skipstone.maintain.compaction import jobs, policy
from skipstone.maintain.compaction.cube_builder import CubeBuilder
from skipstone.maintain.compaction.jobs import Plan
from skipstone.maintain.compaction.policy import FULL, CompactionBudget
from skipstone.maintain.compaction.summary_builder import can_build
from skipstone.maintain.rekey import rotate_if_due
from skipstone.model.schema.definitions import Relation, Table
from skipstone.model.schema.partitions import Choice
from skipstone.model.state.change import Change
from skipstone.model.state.cube import Cube
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import Snapshot
from skipstone.store.interrupts import is_interrupted
from skipstone.table.lake import Lake
from skipstone.write.transaction import Transaction

_log = logging.getLogger("skipstone.maintenance")
_ATTEMPTS = 5
_LONGEST_WAIT_SECONDS = 60
# DuckDB does little of a small sort in parallel, so several layouts take their turns at once.
_SIDE_BY_SIDE_ROWS = range(4096, 2_000_000)


@contextmanager
def put_off_on_failure(relation: Relation) -> Iterator[None]:
    try:
        with suppress(ConflictError):  # VACUUM has taken what another process replaced
            yield
    except Exception as error:  # a plug-in may raise anything
        if is_interrupted():
            return
        cause = error if isinstance(error, Error) else repr(error)
        kind = "table" if isinstance(relation, Table) else "view"
        _log.warning('Maintenance of %s "%s" was put off: %s', kind, relation.name, cause)


class Compactor:
    def __init__(self, lake: Lake, engine: Engine) -> None:
        self._lake = lake
        self._engine = engine
        self._in_order: tuple[object, ...] = ()

    def after_write(self, table: Table, added: int, removed: int) -> None:
        """The write is committed, so nothing that goes wrong here may fail it."""
        try:
            with put_off_on_failure(table):
                rotate_if_due(self._lake)
                self._flush_if_due(table)
                if not table.properties.get("write_only"):
                    self._merge_if_due(table, added, removed)
        except KeyboardInterrupt:
            _log.warning(
                'The write to "%s" is stored; only its maintenance was stopped.', table.name
            )
            raise

    def flush(self, table: Table) -> int:
        """Afterwards, every row that was in the log is in a cube. It counts its commits."""
        commits = self._insist(table, table.id, jobs.flush)
        if commits and not table.properties.get("write_only"):
            with put_off_on_failure(table):
                commits += self._summarize(table, policy.SMALL)
        return commits

    def optimize(self, table: Table, choice: Choice) -> int:
        """Leave each layout, or each chosen partition, as one cube with no dead row.

        No dropped column is left in it either. Copies span the partitions, so for some of those
        they only catch up.
        """
        commits = self._insist(table, table.id, jobs.flush)
        for layout in self._layouts(self._lake.catalog.snapshot(), table):
            plan: Plan = partial(jobs.merge, effort=FULL, choice=choice)
            if layout.index:
                plan = (
                    jobs.rebuild
                    if layout.is_copy and not choice
                    else partial(jobs.extend, effort=FULL)
                )
            commits += self._insist(table, layout.id, plan)
        return commits + (not choice and self._empty_outdated_copies(table))

    def compact(self, table: Table, choice: Choice, effort: CompactionBudget) -> int:
        """The dedicated job's turn at a table, for which it waits. It counts its commits."""
        flush = partial(jobs.flush, due_at=0 if effort.is_eager else 1)
        plans: list[Plan] = [
            partial(jobs.extend, effort=effort),
            partial(jobs.merge, effort=effort, choice=choice),
        ]
        if not choice:
            plans.append(jobs.relieve)
        snapshot = self._lake.catalog.snapshot()
        if effort is not FULL and not self._needing(snapshot, table, [flush, *plans]):
            return 0
        with self._lease(table.id, math.inf):
            if effort is FULL:
                return self.optimize(table, choice)
            commits = self._insist(table, table.id, flush)
            for layout in self._layouts(self._lake.catalog.snapshot(), table):
                commits += sum(self._insist(table, layout.id, plan) for plan in plans)
        return commits

    def _empty_outdated_copies(self, table: Table) -> bool:
        """Empty each copy that still holds a dropped column, since it cannot be rebuilt here.

        Queries then read the table, until a connection that can build the copy extends it.
        """

        def step(snapshot: Snapshot) -> Change | None:
            definitions, gone = snapshot.definitions, list[Cube]()
            for copy in definitions.layouts(table)[1:] if definitions.table(table.id) else ():
                cubes = snapshot.table_data(table).cubes(copy.id).cubes
                gone += cubes if any(map(copy.has_dropped_column, cubes)) else ()
            return Change("EMPTY INDEX", remove=gone) if gone else None

        with Transaction(self._lake) as transaction:
            transaction.apply(step)
            return transaction.commit()

    def _flush_if_due(self, table: Table) -> None:
        fill = policy.log_fill(table, self._lake.catalog.last_seen.table_data(table))
        if fill >= 1:
            patience = _LONGEST_WAIT_SECONDS if fill >= policy.THRESHOLDS.log_stall_fill else 0
            with self._lease(f"{table.id}/log", patience) as granted:
                if granted or patience:
                    self._do(table, table.id, partial(jobs.flush, due_at=1))

    def _merge_if_due(self, table: Table, added: int, removed: int) -> None:
        """Most small writes leave the cubes as they were when nothing was last found due."""
        snapshot = self._lake.catalog.last_seen
        table_data = snapshot.table_data(table)
        if not removed and self._in_order == (snapshot.definitions, table.id, table_data.layouts):
            return
        effort = policy.writers_share(table_data, added, removed)
        plans = [partial(plan, effort=effort) for plan in (jobs.extend, jobs.merge)]
        if needs := self._needing(snapshot, table, plans):
            self._take_a_turn(table, plans, needs)
        if not (self._relieve(table) or needs):
            self._in_order = snapshot.definitions, table.id, table_data.layouts

    def _take_a_turn(self, table: Table, plans: Sequence[Plan], needs: Mapping[str, int]) -> None:
        def serve(layout_id: str) -> None:
            for plan in plans:
                with put_off_on_failure(table):  # one damaged layout must not stop the rest
                    self._do(table, layout_id, plan)

        with self._lease(table.id) as granted:
            if not granted:
                return
            summaries = self._summary_ids(table)
            ids = [id_ for id_ in needs if id_ not in summaries]
            has_threads = min(len(ids), self._engine.threads) > 1
            if has_threads and max(needs.values()) in _SIDE_BY_SIDE_ROWS:
                with ThreadPoolExecutor(len(ids)) as pool:
                    for turn in [pool.submit(copy_context().run, serve, id_) for id_ in ids]:
                        turn.result()
                ids = []
            for layout_id in (*ids, *summaries):
                serve(layout_id)

    def _summarize(self, table: Table, effort: CompactionBudget) -> int:
        plan = partial(jobs.extend, effort=effort)
        return sum(bool(self._do(table, id_, plan)) for id_ in self._summary_ids(table))

    def _summary_ids(self, table: Table) -> list[str]:
        return [each.id for each in self._lake.catalog.last_seen.definitions.summaries(table)]

    def _relieve(self, table: Table) -> bool:
        """Back-pressure. The writer waits for whoever is merging, and then does what is left."""
        if needs := self._needing(self._lake.catalog.last_seen, table, [jobs.relieve]):
            with self._lease(table.id, _LONGEST_WAIT_SECONDS):
                for layout_id in needs:
                    while self._do(table, layout_id, jobs.relieve):
                        pass
                self._summarize(table, CompactionBudget())
        return bool(needs)

    def _lease(self, work: str, patience: float = 0) -> AbstractContextManager[bool]:
        return lease(self._lake.catalog.database, work, patience)

    def _needing(self, snapshot: Snapshot, table: Table, plans: Sequence[Plan]) -> dict[str, int]:
        """The ids of the layouts that have work, with the rows that it writes."""
        table_data, needs = snapshot.table_data(table), {}
        for layout in self._layouts(snapshot, table):
            if due := [job for plan in plans for job in plan(layout, table_data)]:
                needs[layout.id] = sum(job.rows for job in due)
        return needs

    def _insist(self, table: Table, layout_id: str, plan: Plan) -> int:
        for _ in range(_ATTEMPTS):
            with suppress(ConflictError):
                if (committed := self._do(table, layout_id, plan)) is not False:
                    return int(bool(committed))
        raise ConflictError(f'Other writers kept rewriting the cubes of "{table.name}".')

    def _do(self, table: Table, layout_id: str, plan: Plan) -> bool | None:
        """None if there is nothing to do, and False if another commit has made the work useless."""
        started = time.monotonic()
        with Transaction(self._lake) as transaction:
            snapshot = transaction.snapshot
            layout = next(
                (each for each in self._layouts(snapshot, table) if each.id == layout_id), None
            )
            if layout is None or not (due := plan(layout, snapshot.table_data(table))):
                return None
            for job in due:
                job.run(CubeBuilder(self._lake, self._engine, transaction))
            if not transaction.commit():
                return False
        name = f"{layout.table.schema}.{layout.table.name}"
        name += f", index {layout.name}" if layout.index else ""
        for job in due:
            took = f" ({time.monotonic() - started:.2f} s)" if job is due[-1] else ""
            _log.info("%s: %s%s", name, job.report, took)
        return True

    def _layouts(self, snapshot: Snapshot, table: Table) -> list[Layout]:
        """Copies first, since they read the tail; summaries last, since a merge ends them."""
        definitions = snapshot.definitions
        if definitions.table(table.id) is None:
            return []
        own, *copies = definitions.layouts(table)
        copies = [copy for copy in copies if copy.is_kept_up() and can_build(self._engine, copy)]
        return [
            *copies,
            *([] if own.table.external else [own]),
            *(s for s in definitions.summaries(table) if can_build(self._engine, s)),
        ]
