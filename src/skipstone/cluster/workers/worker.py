"""The Ray actor that is one worker process of a warehouse.

A worker runs tasks, each of which is a share of a job (one distributed query or build). A job holds
a lease on the worker, and renews it by heartbeats from the coordinator, the process that started
the job. When the lease runs out, the job's tasks are stopped.

Ray calls the actor's public methods by name, as in `handle.heartbeat.remote(...)`, which no type
checker verifies.
"""

from __future__ import annotations

import gc
import math
import os
import shutil
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import ray

from skipstone.cluster.tasks.shuffle_data import WireCodec
from skipstone.cluster.tasks.tasks import ShuffleDataLostError, TaskResult, WorkerConfig
from skipstone.cluster.workers.worker_runtime import JobLease, WorkerRuntime
from skipstone.common.lru import LruCache
from skipstone.errors import Error, InternalError
from skipstone.model.schema.warehouse import Warehouse, WorkerUptime
from skipstone.plan.expr.duckdb_ast import UnplannableError

LEASE_SECONDS = 30
"""A job that sends no heartbeat for this long is taken to have lost its coordinator."""

_TASKS_AT_ONCE = 4
_MAX_RUNTIMES = 4
_TICK_SECONDS = 0.2
_REMEMBERED_JOBS = 1024  # finished jobs, whose late calls must not start a new lease


class WorkerStatus(NamedTuple):
    """What a worker reports about itself: its uptime, address, process id and Skipstone version."""

    uptime: WorkerUptime
    machine: str
    process: int
    version: str


class Worker:
    """One process of a warehouse, which runs tasks for any connection that uses that warehouse.

    It ends itself once retired, or after `auto_suspend` idle seconds if that is set, so nothing has
    to watch it. It never ends itself while a job has a lease on it.
    """

    def __init__(self, warehouse: Warehouse, number: int) -> None:
        self._warehouse = warehouse
        self._cache_name = Path(warehouse.cache_name, str(number))
        self._started = self._idle_since = time.time()
        context = ray.get_runtime_context()
        self._id, self._actor = context.get_actor_id(), context.current_actor
        self._identity = ray.util.get_node_ip_address(), os.getpid(), version("skipstone")
        self._leases: dict[str, JobLease] = {}
        self._finished = deque[str](maxlen=_REMEMBERED_JOBS)
        self._runtimes: LruCache[str, WorkerRuntime] = LruCache(_MAX_RUNTIMES)
        self._caches: set[Path] = set()
        self._is_retiring = self._is_removed = self._is_dropped = False
        self._lock, self._runtime_lock = threading.Lock(), threading.Lock()
        self._task_slots = threading.Semaphore(_TASKS_AT_ONCE)
        threading.Thread(target=self._watch, daemon=True).start()

    def heartbeat(self, warehouse: Warehouse | None, jobs: Sequence[str] = ()) -> WorkerStatus:
        """Renew the leases of these jobs, and return the worker's status.

        Args:
            warehouse: If given, the warehouse's latest definition. It restarts the idle time, and
                cancels a suspension. It does not cancel a removal, since a call that was sent
                before a resize may arrive after it.
        """
        with self._lock:
            if warehouse and not self._is_removed:
                self._warehouse, self._is_retiring, self._idle_since = warehouse, False, time.time()
            for job in jobs:
                self._renew_lease(job)
            return self._status()

    def resume(self, warehouse: Warehouse) -> WorkerStatus:
        """Keep the worker running, even if an earlier resize has removed it."""
        with self._lock:
            self._is_removed = self._is_dropped
        return self.heartbeat(warehouse)

    def run(
        self, job: str, secret: bytes | None, config: bytes, task: bytes, references: list[Any]
    ) -> Iterator[Any]:
        """Run a task. Yield its shuffle objects, and last its encoded TaskResult, even if it fails.

        Args:
            secret: The encryption key, if any, of the WireCodec that encoded `config` and `task`.
            references: The Ray object references that belong in `task`.
        """
        codec = WireCodec(secret)
        with self._lock:
            lease = self._renew_lease(job)
        try:
            with self._task_slots:
                decoded_config = codec.load(config)
                for each in self._runtime(decoded_config).run_task(
                    codec.load(task, references), decoded_config, codec, lease
                ):
                    yield codec.dump(each)[0] if isinstance(each, TaskResult) else each
        except Exception as error:
            if isinstance(error, InternalError):
                self._runtimes.clear()  # DuckDB may refuse all further work
            yield codec.dump(TaskResult(error=_sendable_error(error)))[0]

    def finish(self, job: str, has_failed: bool) -> WorkerStatus:
        """Stop the job's tasks, clear up after it, and end its lease."""
        with self._lock:
            lease = self._renew_lease(job)
            self._finished.append(job)
        lease.end(has_failed)
        with self._lock:
            self._leases.pop(job, None)
            self._idle_since = time.time()
            return self._status()

    def retire(self, is_removed: bool, is_dropped: bool) -> WorkerStatus:
        """Have the worker end once its jobs have.

        Args:
            is_removed: Whether the warehouse no longer has this worker. Otherwise it is suspended.
            is_dropped: Whether the warehouse is gone, so that the worker deletes its caches too.
        """
        with self._lock:
            self._is_retiring = True
            self._is_removed |= is_removed
            self._is_dropped |= is_dropped
            return self._status()

    def _renew_lease(self, job: str) -> JobLease:
        """Return the job's lease, extended. A late call for a finished job does not revive it."""
        lease = self._leases.get(job) or JobLease(job)
        lease.until = time.time() + LEASE_SECONDS
        if job in self._finished:
            lease.is_over = True
        else:
            self._leases[job] = lease
        return lease

    def _runtime(self, config: WorkerConfig) -> WorkerRuntime:
        """Return the runtime for this configuration. The few most recently used stay open."""
        key = repr(
            (config.lake_id, vars(config.settings), config.statements, config.workers_per_machine)
        )
        with self._runtime_lock:
            runtime = self._runtimes.get_or_make(
                key, lambda: WorkerRuntime(config, self._cache_name)
            )
            self._caches.add(runtime.cache_folder)
            return runtime

    def _stop_time(self) -> float:
        """Return the time at which the worker will end, unless it gets another call."""
        busy_until = max([self._idle_since, *(each.until for each in self._leases.values())])
        return busy_until + (0 if self._is_retiring else self._warehouse.auto_suspend or math.inf)

    def _status(self) -> WorkerStatus:
        now, warehouse = time.time(), self._warehouse
        uptime = WorkerUptime(
            self._id, warehouse.id, warehouse.name, self._started, now, max(now, self._stop_time())
        )
        return WorkerStatus(uptime, *self._identity)

    def _watch(self) -> None:
        """Finish the jobs whose leases have run out, and end the worker when its time has come."""
        while True:
            time.sleep(_TICK_SECONDS)
            for job, lease in self._leases.copy().items():
                if lease.until < time.time():
                    self.finish(job, has_failed=False)  # the job may have committed its files
            with self._lock:
                if self._stop_time() <= time.time():
                    self._runtimes.clear()  # DuckDB then removes its folder for spilling
                    gc.collect()
                    for folder in self._caches if self._is_dropped else ():
                        shutil.rmtree(folder, ignore_errors=True)
                    ray.kill(self._actor, no_restart=True)
                    time.sleep(LEASE_SECONDS)  # holding the lock, so that no new work is accepted


def _sendable_error(error: Exception) -> Exception:
    """Return the error that the coordinator should raise for an exception in a task."""
    if isinstance(error, Error | UnplannableError):
        return error
    if isinstance(error, ray.exceptions.RayError):
        return ShuffleDataLostError(f"Rows that the workers had stored are lost. {error}")
    if isinstance(error, ImportError):
        return UnplannableError(f"a worker lacks a module: {error}")
    return InternalError("A worker has failed.\n" + "".join(traceback.format_exception(error)))
