"""One statement's use of a warehouse. It runs in steps, and each step in tasks."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import ray
from ray.exceptions import RayError

from skipstone.cluster.scheduling.scheduler import Schedule
from skipstone.cluster.tasks.fragments import Fragment, Split
from skipstone.cluster.tasks.shuffle_data import CloudPickled, ShuffleBlock, WireCodec, addressed
from skipstone.cluster.tasks.tasks import Task, TaskResult, TaskSink, WorkerConfig
from skipstone.cluster.workers.worker import WorkerStatus
from skipstone.cluster.workers.worker_pool import POLL_SECONDS, WorkerPool, name_of
from skipstone.common.formatting import counted
from skipstone.common.identifiers import new_id
from skipstone.errors import OperationalError
from skipstone.model.schema.warehouse import Warehouse
from skipstone.plan.expr.duckdb_ast import UnplannableError
from skipstone.store.backend.external_files import is_remote
from skipstone.store.interrupts import check_interrupt

_MIN_ROWS = 100_000
_ROWS_PER_SHARED_ROW = 24  # each task builds its own hash table of those
_MAX_TRIES = 4
_DOWN_SECONDS = 60
_STOP_SECONDS = 3


@dataclass
class WorkerMetrics:
    """Of one worker. `remote_files` are those of its files that lie in S3."""

    tasks: int = 0
    files: int = 0
    stolen: int = 0
    remote_files: int = 0
    cache_hits: int = 0
    seconds: float = 0


class StageResult(NamedTuple):
    """Both are in the order of the units."""

    pieces: list[ShuffleBlock]
    results: list[Any]


class _Running(NamedTuple):
    worker: int
    task: Task
    outputs: Any


class Job:
    """`received` counts the bytes that have come to the coordinator."""

    def __init__(
        self,
        pool: WorkerPool,
        warehouse: Warehouse,
        setup: WorkerConfig,
        seal: WireCodec,
        may_steal: bool,
    ) -> None:
        self.id, self.warehouse, self.seal, self.cluster = new_id(), warehouse, seal, pool.cluster
        self.tallies = [WorkerMetrics() for _ in range(warehouse.workers)]
        self.steps = self.received = self.exchanged = self.repeated = 0
        self.is_cancelled = False
        self._pool, self._may_steal = pool, may_steal
        self._setup = seal.dump(setup)[0]
        self._is_remote = is_remote(setup.settings.location)
        self._probes: dict[int, tuple[Any, float]] = {}

    def begin(self) -> None:
        self._pool.muster(self.warehouse, [self.id], self.check)

    def renew(self) -> None:
        for worker in self.workers if self.cluster.is_joined else ():
            worker.attend.remote(None, [self.id])

    def end(self, has_failed: bool) -> list[Any]:
        """Gives the calls, which the workers answer with their presence."""
        if not self.cluster.is_joined:
            return []
        calls = [each.finish.remote(self.id, has_failed) for each in self.workers]
        if has_failed:
            ray.wait(calls, num_returns=len(calls), timeout=_STOP_SECONDS)
        return calls

    @property
    def workers(self) -> list[Any]:
        return self._pool.known(self.warehouse)

    def check_reach(self, paths: Iterable[str]) -> None:
        """Raises UnclearError unless the workers can read these files, which are not the lake's."""
        machines = {self.presence(number).machine for number in range(self.warehouse.workers)}
        are_here = self.cluster.is_own or machines == {ray.util.get_node_ip_address()}
        if not (are_here or all(map(is_remote, paths))):
            raise UnplannableError("the workers are on other machines than the files")

    def presence(self, number: int) -> WorkerStatus:
        return self._pool.presences[name_of(self.warehouse, number)]

    def check(self) -> None:
        self.cluster.check_joined()
        check_interrupt()
        if self.is_cancelled:
            raise OperationalError("The connection was closed while the statement ran.")

    def run(self, fragment: Fragment, work: TaskSink, is_apart: bool) -> StageResult:
        """Each unit counts once: a task's output is taken whole, or not at all."""
        units, workers = fragment.units or (), self.warehouse.workers
        blank = Task(
            fragment.sql,
            fragment.inputs,
            fragment.shared,
            cast(TaskSink, CloudPickled(work)),
            is_apart,
        )
        least = max(_MIN_ROWS, _ROWS_PER_SHARED_ROW * fragment.shared_rows)
        is_cached = any(self._is_cached(each.home) for each in units)
        schedule = Schedule(units, workers, least, self._may_steal, is_cached)
        running: dict[Any, _Running] = {}
        pieces: list[ShuffleBlock] = []
        results: list[tuple[int, Any]] = []
        tries = Counter[int]()
        self.steps += schedule.has_waiting
        while schedule.has_waiting or running:
            self.check()
            self._revive(schedule)
            self._hand_out(schedule, blank, units, running)
            if not running:
                time.sleep(POLL_SECONDS)
                continue
            for call in ray.wait(list(running), timeout=POLL_SECONDS)[0]:
                if report := self._collect(schedule, call, running.pop(call), tries):
                    pieces += report.pieces
                    results += report.results
        pieces.sort(key=lambda each: each.order)
        return StageResult(pieces, [each for _, each in sorted(results, key=lambda each: each[0])])

    def _hand_out(
        self, schedule: Schedule, blank: Task, units: Sequence[Split], running: dict[Any, _Running]
    ) -> None:
        busy = {each.worker for each in running.values()} | self._probes.keys()
        for worker in 2 * [each for each in range(self.warehouse.workers) if each not in busy]:
            if worker in busy:  # the second round is for those that had nothing of their own
                continue
            numbers, stolen = schedule.take(worker, time.monotonic())
            if numbers:
                task = blank._replace(units={n: units[n] for n in numbers}, stolen=stolen)
                outputs = self._send(worker, task)
                running[outputs.completed()] = _Running(worker, task, outputs)
                busy.add(worker)

    def _collect(
        self, schedule: Schedule, call: Any, ended: _Running, tries: Counter[int]
    ) -> TaskResult | None:
        """None if its worker has failed. Its units then wait for another."""
        worker, task, outputs = ended
        try:
            report = self._receive(call, outputs)
        except RayError as error:
            tries.update(task.units.keys())
            if max(tries.values()) >= _MAX_TRIES:
                raise OperationalError(
                    f"The same work has failed on {_MAX_TRIES} workers. {error}"
                ) from None
            self.repeated += 1
            schedule.give_back(worker, task.units)
            self._probe(worker, time.monotonic())
            return None
        schedule.finish(worker, time.monotonic())
        self._count(self.tallies[worker], task, report)
        return report

    def _send(self, worker: int, task: Task) -> Any:
        handle = self._pool.handle(self.warehouse, worker)
        return handle.run.remote(self.id, self.seal.secret, self._setup, *self.seal.dump(task))

    def _receive(self, call: Any, outputs: Any) -> TaskResult:
        ray.get(call)
        *parcels, last = outputs
        self.received += len(sealed := ray.get(last))
        report: TaskResult = self.seal.load(sealed)
        if report.error:
            raise report.error
        self.exchanged += sum(each.size for each in report.pieces)
        return report._replace(pieces=addressed(report.pieces, parcels))

    def _count(self, tally: WorkerMetrics, task: Task, report: TaskResult) -> None:
        files = task.paths(task.units)
        remote = sum(map(self._is_cached, files))
        tally.tasks += 1
        tally.files += len(files)
        tally.stolen += len(task.paths(task.stolen))
        tally.remote_files += remote
        tally.cache_hits += remote - report.fetched
        tally.seconds += report.seconds

    def _is_cached(self, home: str | int) -> bool:
        return isinstance(home, str) and (self._is_remote or is_remote(home))

    def _probe(self, worker: int, since: float, anew: bool = False) -> None:
        handle = self._pool.handle(self.warehouse, worker, anew)
        self._probes[worker] = handle.attend.remote(None, [self.id]), since

    def _revive(self, schedule: Schedule) -> None:
        """A worker that has failed gets no work until it answers again."""
        for worker, (call, since) in list(self._probes.items()):
            if ray.wait([call], timeout=0)[0]:
                if has_answered := self._pool.hear(self.warehouse, worker, call):
                    del self._probes[worker]
                else:
                    self._probe(worker, since, anew=has_answered is None)
        for worker in range(self.warehouse.workers):
            schedule.set_down(worker, worker in self._probes)
        down = [since for _, since in self._probes.values()]
        if len(down) == self.warehouse.workers and time.monotonic() > max(down) + _DOWN_SECONDS:
            raise OperationalError(f'No worker of "{self.warehouse.name}" answers any more.')


def describe(job: Job, scanned_bytes: int, unsplit: str) -> str:
    """`unsplit` says why the workers have only scanned, if they have."""
    warehouse = job.warehouse
    lines = [f"Warehouse {warehouse.name} ({warehouse.size}), {counted(job.steps, 'step')}:"]
    for number, each in enumerate(job.tallies):
        hits = f"{each.cache_hits:,} of {each.remote_files:,}" if each.remote_files else "0"
        presence = job.presence(number)
        lines.append(
            f"  worker {number} (process {presence.process} on {presence.machine}): "
            f"files {each.files:,}, stolen {each.stolen:,}, cache hits {hits}, "
            f"tasks {each.tasks:,}, {each.seconds * 1000:.1f} ms"
        )
    lines.append(
        f"  bytes: scanned {scanned_bytes:,}, sent by workers {job.exchanged:,}, "
        f"received by the coordinator {job.received:,}"
    )
    if job.repeated:
        lines.append(f"  tasks done again after a worker had failed: {job.repeated}")
    if unsplit:
        cause = unsplit.partition("\n")[0]
        lines.append(f"  The workers only scanned, and the coordinator did the rest: {cause}.")
    return "\n".join(lines)
