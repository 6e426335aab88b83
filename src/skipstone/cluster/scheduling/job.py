"""Runs the stages of one job as tasks on workers, and describes the job for EXPLAIN ANALYZE.

A job is one query or build. A stage runs one fragment (a piece of the plan, as SQL) over all its
splits, which are the smallest shares of its input, such as files. A task is some of those splits,
sent to one worker. The task's sink is what takes its rows: it stores them, or writes files.
"""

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
from skipstone.cluster.tasks.shuffle_data import (
    CloudPickled,
    ShuffleBlock,
    WireCodec,
    with_references,
)
from skipstone.cluster.tasks.tasks import Task, TaskResult, TaskSink, WorkerConfig
from skipstone.cluster.workers.worker import WorkerStatus
from skipstone.cluster.workers.worker_pool import POLL_SECONDS, WorkerPool, actor_name
from skipstone.common.formatting import counted
from skipstone.common.identifiers import new_id
from skipstone.errors import OperationalError
from skipstone.model.schema.warehouse import Warehouse
from skipstone.plan.expr.duckdb_ast import UnplannableError
from skipstone.store.backend.external_files import is_remote
from skipstone.store.interrupts import check_interrupt

_MIN_TASK_ROWS = 100_000
_ROWS_PER_SHARED_ROW = 24  # each task builds its own hash table of the broadcast rows
_MAX_TRIES = 4  # the job fails when one split has been lost with a worker this many times
_DOWN_SECONDS = 60  # the job fails when all the workers have been down this long
_STOP_SECONDS = 3  # how long a failed job waits for the workers to clear up


@dataclass
class WorkerMetrics:
    """What one worker has done in a job.

    Attributes:
        stolen: How many of its `files` were queued for another worker.
        remote_files: How many of its `files` are in S3.
        cache_hits: How many of its `remote_files` it read without a request to S3.
    """

    tasks: int = 0
    files: int = 0
    stolen: int = 0
    remote_files: int = 0
    cache_hits: int = 0
    seconds: float = 0


class StageResult(NamedTuple):
    """The output of all the tasks of a stage, in the order of their splits."""

    shuffle_blocks: list[ShuffleBlock]
    results: list[Any]


class _RunningTask(NamedTuple):
    """A task that has been sent. `outputs` is Ray's generator of what the worker yields."""

    worker: int
    task: Task
    outputs: Any


class Job:
    """One query or build on a warehouse. It runs in stages, one at a time, and each stage in tasks.

    Every split counts exactly once. A task's output is accepted whole or not at all, and the splits
    of a task whose worker fails are queued again.

    Attributes:
        received_bytes: What has come to the coordinator.
        shuffled_bytes: The shuffle data that workers have produced.
        retried_tasks: How many tasks were lost with their worker.
        is_cancelled: Set by another thread, when the connection is closed.
    """

    def __init__(
        self,
        pool: WorkerPool,
        warehouse: Warehouse,
        config: WorkerConfig,
        codec: WireCodec,
        may_steal: bool,
    ) -> None:
        self.id, self.warehouse, self.codec, self.cluster = new_id(), warehouse, codec, pool.cluster
        self.metrics = [WorkerMetrics() for _ in range(warehouse.workers)]
        self.stages = self.received_bytes = self.shuffled_bytes = self.retried_tasks = 0
        self.is_cancelled = False
        self._pool, self._may_steal = pool, may_steal
        self._config = codec.dump(config)[0]
        self._is_remote = is_remote(config.settings.location)
        self._probes: dict[int, tuple[Any, float]] = {}

    def begin(self) -> None:
        """Start any workers that are not running, and give the job a lease on each."""
        self._pool.start(self.warehouse, [self.id], self.check)

    def renew(self) -> None:
        """Renew the job's lease on each worker, without waiting for an answer."""
        for worker in self.workers if self.cluster.is_connected else ():
            worker.heartbeat.remote(None, [self.id])

    def end(self, has_failed: bool) -> list[Any]:
        """Tell the workers that the job is over. Return the calls, which give their statuses.

        After a failure, this waits a little for the workers to stop and to remove their files.
        """
        if not self.cluster.is_connected:
            return []
        calls = [each.finish.remote(self.id, has_failed) for each in self.workers]
        if has_failed:
            ray.wait(calls, num_returns=len(calls), timeout=_STOP_SECONDS)
        return calls

    @property
    def workers(self) -> list[Any]:
        return self._pool.known_handles(self.warehouse)

    def check_reachable(self, paths: Iterable[str]) -> None:
        """Raise UnplannableError unless the workers can read these files, which are external."""
        machines = {self.status(number).machine for number in range(self.warehouse.workers)}
        are_here = self.cluster.is_local or machines == {ray.util.get_node_ip_address()}
        if not (are_here or all(map(is_remote, paths))):
            raise UnplannableError("the workers are on other machines than the files")

    def status(self, number: int) -> WorkerStatus:
        """Return what the worker of this number last reported about itself."""
        return self._pool.statuses[actor_name(self.warehouse, number)]

    def check(self) -> None:
        """Raise if the job must stop: Ray is gone, or there was an interrupt or a close."""
        self.cluster.check_connected()
        check_interrupt()
        if self.is_cancelled:
            raise OperationalError("The connection was closed while the statement ran.")

    def run(self, fragment: Fragment, sink: TaskSink, per_split: bool) -> StageResult:
        """Run one stage: pass the rows of all the fragment's splits to `sink`, on the workers.

        Args:
            per_split: Whether the sink is called for each split alone, instead of once for a task.
        """
        splits, workers = fragment.splits or (), self.warehouse.workers
        template = Task(
            fragment.sql,
            fragment.inputs,
            fragment.shared,
            cast(TaskSink, CloudPickled(sink)),
            per_split,
        )
        min_rows = max(_MIN_TASK_ROWS, _ROWS_PER_SHARED_ROW * fragment.shared_rows)
        is_cached = any(self._is_cached(each.affinity) for each in splits)
        schedule = Schedule(splits, workers, min_rows, self._may_steal, is_cached)
        running: dict[Any, _RunningTask] = {}
        shuffle_blocks: list[ShuffleBlock] = []
        results: list[tuple[int, Any]] = []
        tries = Counter[int]()
        self.stages += schedule.has_waiting
        while schedule.has_waiting or running:
            self.check()
            self._check_failed_workers(schedule)
            self._dispatch(schedule, template, splits, running)
            if not running:
                time.sleep(POLL_SECONDS)
                continue
            for call in ray.wait(list(running), timeout=POLL_SECONDS)[0]:
                if result := self._collect(schedule, call, running.pop(call), tries):
                    shuffle_blocks += result.shuffle_blocks
                    results += result.results
        shuffle_blocks.sort(key=lambda each: each.order)
        return StageResult(
            shuffle_blocks, [each for _, each in sorted(results, key=lambda each: each[0])]
        )

    def _dispatch(
        self,
        schedule: Schedule,
        template: Task,
        splits: Sequence[Split],
        running: dict[Any, _RunningTask],
    ) -> None:
        """Send a task to each idle worker for which the schedule has splits."""
        busy = {each.worker for each in running.values()} | self._probes.keys()
        for worker in 2 * [each for each in range(self.warehouse.workers) if each not in busy]:
            if worker in busy:  # the second round lets workers that got nothing steal
                continue
            numbers, stolen = schedule.take(worker, time.monotonic())
            if numbers:
                task = template._replace(splits={n: splits[n] for n in numbers}, stolen=stolen)
                outputs = self._send(worker, task)
                running[outputs.completed()] = _RunningTask(worker, task, outputs)
                busy.add(worker)

    def _collect(
        self, schedule: Schedule, call: Any, ended: _RunningTask, tries: Counter[int]
    ) -> TaskResult | None:
        """Return an ended task's result. If its worker failed, requeue its splits; return None."""
        worker, task, outputs = ended
        try:
            result = self._receive(call, outputs)
        except RayError as error:
            tries.update(task.splits.keys())
            if max(tries.values()) >= _MAX_TRIES:
                raise OperationalError(
                    f"The same work has failed on {_MAX_TRIES} workers. {error}"
                ) from None
            self.retried_tasks += 1
            schedule.give_back(worker, task.splits)
            self._probe(worker, time.monotonic())
            return None
        schedule.finish(worker, time.monotonic())
        self._add_metrics(self.metrics[worker], task, result)
        return result

    def _send(self, worker: int, task: Task) -> Any:
        handle = self._pool.handle(self.warehouse, worker)
        return handle.run.remote(self.id, self.codec.secret, self._config, *self.codec.dump(task))

    def _receive(self, call: Any, outputs: Any) -> TaskResult:
        """Return a task's result, or raise its error. Its shuffle data stays in Ray's store."""
        ray.get(call)
        *shuffle_objects, last = outputs
        self.received_bytes += len(encoded := ray.get(last))
        result: TaskResult = self.codec.load(encoded)
        if result.error:
            raise result.error
        self.shuffled_bytes += sum(each.size for each in result.shuffle_blocks)
        return result._replace(
            shuffle_blocks=with_references(result.shuffle_blocks, shuffle_objects)
        )

    def _add_metrics(self, metrics: WorkerMetrics, task: Task, result: TaskResult) -> None:
        files = task.paths(task.splits)
        remote = sum(map(self._is_cached, files))
        metrics.tasks += 1
        metrics.files += len(files)
        metrics.stolen += len(task.paths(task.stolen))
        metrics.remote_files += remote
        metrics.cache_hits += remote - result.fetched
        metrics.seconds += result.seconds

    def _is_cached(self, affinity: str | int) -> bool:
        """Whether a split's affinity is the path of a file in S3, which a worker may cache."""
        return isinstance(affinity, str) and (self._is_remote or is_remote(affinity))

    def _probe(self, worker: int, since: float, look_up_again: bool = False) -> None:
        """Send a heartbeat to a worker that has been down `since` that time."""
        handle = self._pool.handle(self.warehouse, worker, look_up_again)
        self._probes[worker] = handle.heartbeat.remote(None, [self.id]), since

    def _check_failed_workers(self, schedule: Schedule) -> None:
        """Give failed workers no work until they answer. Raise if all are down for too long."""
        for worker, (call, since) in list(self._probes.items()):
            if ray.wait([call], timeout=0)[0]:
                if has_answered := self._pool.read_status(self.warehouse, worker, call):
                    del self._probes[worker]
                else:
                    self._probe(worker, since, look_up_again=has_answered is None)
        for worker in range(self.warehouse.workers):
            schedule.set_down(worker, worker in self._probes)
        down = [since for _, since in self._probes.values()]
        if len(down) == self.warehouse.workers and time.monotonic() > max(down) + _DOWN_SECONDS:
            raise OperationalError(f'No worker of "{self.warehouse.name}" answers any more.')


def describe(job: Job, scanned_bytes: int, fallback_reason: str) -> str:
    """Return the job's lines in EXPLAIN ANALYZE.

    Args:
        fallback_reason: Why the workers ran only the scans, or "" if they ran the whole plan.
    """
    warehouse = job.warehouse
    lines = [f"Warehouse {warehouse.name} ({warehouse.size}), {counted(job.stages, 'stage')}:"]
    for number, each in enumerate(job.metrics):
        hits = f"{each.cache_hits:,} of {each.remote_files:,}" if each.remote_files else "0"
        status = job.status(number)
        lines.append(
            f"  worker {number} (process {status.process} on {status.machine}): "
            f"files {each.files:,}, stolen {each.stolen:,}, cache hits {hits}, "
            f"tasks {each.tasks:,}, {each.seconds * 1000:.1f} ms"
        )
    lines.append(
        f"  bytes: scanned {scanned_bytes:,}, sent by workers {job.shuffled_bytes:,}, "
        f"received by the coordinator {job.received_bytes:,}"
    )
    if job.retried_tasks:
        lines.append(f"  tasks done again after a worker had failed: {job.retried_tasks}")
    if fallback_reason:
        cause = fallback_reason.partition("\n")[0]
        lines.append(f"  The workers only scanned, and the coordinator did the rest: {cause}.")
    return "\n".join(lines)
