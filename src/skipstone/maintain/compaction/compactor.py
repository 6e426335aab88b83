"""Runs compaction: a bounded amount after each write, and more on request.

Compaction flushes the log into cubes, merges cubes, builds missing summaries, and extends each copy
by its tail, the table's rows that it lacks. If too many cubes pile up, writers stall: after their
commit, they do or wait for the work that is needed, whatever their budget.

A lease is an expiring lock in the catalog. A `choice` selects partitions; if empty, it means all.
"""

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
from skipstone.maintain.compaction.jobs import JobPlanner
from skipstone.maintain.compaction.policy import FULL, CompactionBudget
from skipstone.maintain.compaction.summary_builder import can_build
from skipstone.maintain.rekey import rotate_if_due
from skipstone.model.schema.definitions import Relation, Table
from skipstone.model.schema.partitions import PartitionFilter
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
# DuckDB does little of a small sort in parallel, so at these sizes each layout gets a thread.
_PARALLEL_LAYOUT_ROWS = range(4096, 2_000_000)


@contextmanager
def deferred_on_failure(relation: Relation) -> Iterator[None]:
    """Log a failure of maintenance as a warning instead of raising it. The work stays due."""
    try:
        with suppress(ConflictError):  # another process replaced the input, and VACUUM deleted it
            yield
    except Exception as error:  # a plug-in may raise anything
        if is_interrupted():
            return
        cause = error if isinstance(error, Error) else repr(error)
        kind = "table" if isinstance(relation, Table) else "view"
        _log.warning('Maintenance of %s "%s" was deferred: %s', kind, relation.name, cause)


class Compactor:
    """Runs one connection's compaction jobs, and commits them.

    Each kind of job for each layout is a transaction of its own, so an interruption loses only the
    work in progress. Such a transaction commits only if its inputs are still current. The leases
    taken here therefore only keep processes from doing the same work twice.
    """

    def __init__(self, lake: Lake, engine: Engine) -> None:
        self._lake = lake
        self._engine = engine
        self._last_with_nothing_due: tuple[object, ...] = ()

    def after_write(self, table: Table, added: int, removed: int) -> None:
        """Do the compaction that is due after a commit that added and removed so many rows.

        A `write_only` table only has its log flushed. Any encryption key that is due is rotated
        too. The write is already committed, so a failure here is only logged.
        """
        try:
            with deferred_on_failure(table):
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
        """Move all the log's rows into cubes, and summarize those. Return the number of commits."""
        commits = self._run_with_retries(table, table.id, jobs.flush)
        if commits and not table.properties.get("write_only"):
            with deferred_on_failure(table):
                commits += self._summarize(table, policy.SMALL)
        return commits

    def optimize(self, table: Table, choice: PartitionFilter) -> int:
        """Leave each layout with one cube for each partition. Return the number of commits.

        Those cubes have no deleted row and no dropped column. With a `choice`, only those
        partitions of the table are merged. Copies span all partitions, so they are then only
        extended.
        """
        commits = self._run_with_retries(table, table.id, jobs.flush)
        for layout in self._layouts(self._lake.catalog.snapshot(), table):
            plan: JobPlanner = partial(jobs.merge, budget=FULL, choice=choice)
            if layout.index:
                plan = (
                    jobs.rebuild
                    if layout.is_copy and not choice
                    else partial(jobs.extend, budget=FULL)
                )
            commits += self._run_with_retries(table, layout.id, plan)
        return commits + (not choice and self._empty_outdated_copies(table))

    def compact(self, table: Table, choice: PartitionFilter, budget: CompactionBudget) -> int:
        """Do all that is due under the budget, as `skipstone compact` does. Count the commits.

        This waits for any other process that is compacting the table.
        """
        flush = partial(jobs.flush, due_at=0 if budget.is_eager else 1)
        plans: list[JobPlanner] = [
            partial(jobs.extend, budget=budget),
            partial(jobs.merge, budget=budget, choice=choice),
        ]
        if not choice:
            plans.append(jobs.end_stall)
        snapshot = self._lake.catalog.snapshot()
        if budget is not FULL and not self._pending_rows(snapshot, table, [flush, *plans]):
            return 0
        with self._lease(table.id, math.inf):
            if budget is FULL:
                return self.optimize(table, choice)
            commits = self._run_with_retries(table, table.id, flush)
            for layout in self._layouts(self._lake.catalog.snapshot(), table):
                commits += sum(self._run_with_retries(table, layout.id, plan) for plan in plans)
        return commits

    def _empty_outdated_copies(self, table: Table) -> bool:
        """Empty each copy that still holds a dropped column, since this connection cannot build it.

        Queries then read the table, until a connection that can build the copy extends it.
        """

        def operation(snapshot: Snapshot) -> Change | None:
            definitions, removed = snapshot.definitions, list[Cube]()
            for copy in definitions.layouts(table)[1:] if definitions.table(table.id) else ():
                cubes = snapshot.table_data(table).cubes(copy.id).cubes
                removed += cubes if any(map(copy.has_dropped_column, cubes)) else ()
            return Change("EMPTY INDEX", remove=removed) if removed else None

        with Transaction(self._lake) as transaction:
            transaction.apply(operation)
            return transaction.commit()

    def _flush_if_due(self, table: Table) -> None:
        """Flush a full log, unless another process is flushing it. If it is overfull, wait."""
        fill = policy.log_fill(table, self._lake.catalog.last_seen.table_data(table))
        if fill >= 1:
            wait_seconds = _LONGEST_WAIT_SECONDS if fill >= policy.THRESHOLDS.log_stall_fill else 0
            with self._lease(f"{table.id}/log", wait_seconds) as granted:
                if granted or wait_seconds:
                    self._run_jobs(table, table.id, partial(jobs.flush, due_at=1))

    def _merge_if_due(self, table: Table, added: int, removed: int) -> None:
        """Extend indexes and merge cubes within a writer's budget, and then end any stall.

        Most small writes change no cube. If nothing was due last time, they skip the search.
        """
        snapshot = self._lake.catalog.last_seen
        table_data = snapshot.table_data(table)
        budget = policy.writer_budget(table_data, added, removed)
        state = snapshot.definitions, table.id, table_data.layouts
        if not budget.counts_deleted and self._last_with_nothing_due == state:
            return
        plans = [partial(plan, budget=budget) for plan in (jobs.extend, jobs.merge)]
        if pending := self._pending_rows(snapshot, table, plans):
            self._run_under_lease(table, plans, pending)
        if not (self._end_stall(table) or pending):
            self._last_with_nothing_due = state

    def _run_under_lease(
        self, table: Table, plans: Sequence[JobPlanner], pending: Mapping[str, int]
    ) -> None:
        """Run the jobs of the `pending` layouts, unless another process is compacting the table.

        Summaries are built last, and for all indexes, since a merge makes a cube that has none.
        """

        def compact_layout(layout_id: str) -> None:
            for plan in plans:
                with deferred_on_failure(table):  # one damaged layout must not stop the rest
                    self._run_jobs(table, layout_id, plan)

        with self._lease(table.id) as granted:
            if not granted:
                return
            summaries = self._summary_ids(table)
            ids = [id_ for id_ in pending if id_ not in summaries]
            has_threads = min(len(ids), self._engine.threads) > 1
            if has_threads and max(pending.values()) in _PARALLEL_LAYOUT_ROWS:
                with ThreadPoolExecutor(len(ids)) as pool:
                    for future in [
                        pool.submit(copy_context().run, compact_layout, id_) for id_ in ids
                    ]:
                        future.result()
                ids = []
            for layout_id in (*ids, *summaries):
                compact_layout(layout_id)

    def _summarize(self, table: Table, budget: CompactionBudget) -> int:
        """Build the table's missing summaries, and return the number of commits."""
        plan = partial(jobs.extend, budget=budget)
        return sum(bool(self._run_jobs(table, id_, plan)) for id_ in self._summary_ids(table))

    def _summary_ids(self, table: Table) -> list[str]:
        return [each.id for each in self._lake.catalog.last_seen.definitions.summaries(table)]

    def _end_stall(self, table: Table) -> bool:
        """If writers must stall, wait for the lease and end the stall. Return whether they must."""
        if pending := self._pending_rows(self._lake.catalog.last_seen, table, [jobs.end_stall]):
            with self._lease(table.id, _LONGEST_WAIT_SECONDS):
                for layout_id in pending:
                    while self._run_jobs(table, layout_id, jobs.end_stall):
                        pass
                self._summarize(table, CompactionBudget())
        return bool(pending)

    def _lease(self, work: str, wait_seconds: float = 0) -> AbstractContextManager[bool]:
        return lease(self._lake.catalog.database, work, wait_seconds)

    def _pending_rows(
        self, snapshot: Snapshot, table: Table, plans: Sequence[JobPlanner]
    ) -> dict[str, int]:
        """Return how many rows the due jobs would process, by layout id, for layouts with any."""
        table_data, pending = snapshot.table_data(table), {}
        for layout in self._layouts(snapshot, table):
            if due_jobs := [job for plan in plans for job in plan(layout, table_data)]:
                pending[layout.id] = sum(job.rows for job in due_jobs)
        return pending

    def _run_with_retries(self, table: Table, layout_id: str, plan: JobPlanner) -> int:
        """Plan and run a layout's jobs, again after a conflict. Return the commits: 0 or 1."""
        for _ in range(_ATTEMPTS):
            with suppress(ConflictError):
                if (committed := self._run_jobs(table, layout_id, plan)) is not False:
                    return int(bool(committed))
        raise ConflictError(f'Other writers kept rewriting the cubes of "{table.name}".')

    def _run_jobs(self, table: Table, layout_id: str, plan: JobPlanner) -> bool | None:
        """Plan a layout's jobs on the latest version, and run them in one transaction.

        Returns:
            True if it committed, None if nothing was due, and False if another commit has made the
            work useless.
        """
        started = time.monotonic()
        with Transaction(self._lake) as transaction:
            snapshot = transaction.snapshot
            layout = next(
                (each for each in self._layouts(snapshot, table) if each.id == layout_id), None
            )
            if layout is None or not (due_jobs := plan(layout, snapshot.table_data(table))):
                return None
            for job in due_jobs:
                job.run(CubeBuilder(self._lake, self._engine, transaction))
            if not transaction.commit():
                return False
        name = f"{layout.table.schema}.{layout.table.name}"
        name += f", index {layout.name}" if layout.index else ""
        for job in due_jobs:
            took = f" ({time.monotonic() - started:.2f} s)" if job is due_jobs[-1] else ""
            _log.info("%s: %s%s", name, job.report, took)
        return True

    def _layouts(self, snapshot: Snapshot, table: Table) -> list[Layout]:
        """Return the table's layouts that this connection can build, in the order to compact them.

        Copies come first, so that they read the table's new cubes before those are merged into
        larger ones. Summary indexes come last, since a merge discards the summaries of its inputs.
        """
        definitions = snapshot.definitions
        if definitions.table(table.id) is None:
            return []
        own, *copies = definitions.layouts(table)
        copies = [copy for copy in copies if copy.is_maintained() and can_build(self._engine, copy)]
        return [
            *copies,
            *([] if own.table.external else [own]),
            *(s for s in definitions.summaries(table) if can_build(self._engine, s)),
        ]
