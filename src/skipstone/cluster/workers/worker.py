"""A worker: a Ray actor that runs tasks for any connection, and ends itself when it is idle."""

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
"""A job that is not heard of for this long has lost its coordinator."""

_TASKS_AT_ONCE = 4
_DESKS = 4
_TICK_SECONDS = 0.2
_REMEMBERED_JOBS = 1024


class WorkerStatus(NamedTuple):
    shift: WorkerUptime
    machine: str
    process: int
    version: str


class Worker:
    def __init__(self, warehouse: Warehouse, number: int) -> None:
        self._warehouse = warehouse
        self._cache_name = Path(warehouse.cache_name, str(number))
        self._started = self._idle_since = time.time()
        context = ray.get_runtime_context()
        self._id, self._actor = context.get_actor_id(), context.current_actor
        self._place = ray.util.get_node_ip_address(), os.getpid(), version("skipstone")
        self._stays: dict[str, JobLease] = {}
        self._finished = deque[str](maxlen=_REMEMBERED_JOBS)
        self._desks: LruCache[str, WorkerRuntime] = LruCache(_DESKS)
        self._caches: set[Path] = set()
        self._is_retiring = self._is_dropped = False
        self._lock, self._runtime_lock = threading.Lock(), threading.Lock()
        self._turns = threading.Semaphore(_TASKS_AT_ONCE)
        threading.Thread(target=self._watch, daemon=True).start()

    def attend(self, warehouse: Warehouse | None, jobs: Sequence[str] = ()) -> WorkerStatus:
        """With a `warehouse`, it is wanted anew. The `jobs` get a fresh lease."""
        with self._lock:
            if warehouse:
                self._warehouse, self._is_retiring, self._idle_since = warehouse, False, time.time()
            for job in jobs:
                self._stay(job)
            return self._presence()

    def run(
        self, job: str, secret: bytes | None, setup: bytes, task: bytes, references: list[Any]
    ) -> Iterator[Any]:
        """Yields parcels, and then its sealed report."""
        seal = WireCodec(secret)
        with self._lock:
            stay = self._stay(job)
        try:
            with self._turns:
                opened = seal.load(setup)
                for each in self._runtime(opened).do(
                    seal.load(task, references), opened, seal, stay
                ):
                    yield seal.dump(each)[0] if isinstance(each, TaskResult) else each
        except Exception as error:
            if isinstance(error, InternalError):
                self._desks.clear()  # DuckDB may refuse all further work
            yield seal.dump(TaskResult(error=_fit_to_send(error)))[0]

    def finish(self, job: str, has_failed: bool) -> WorkerStatus:
        with self._lock:
            stay = self._stay(job)
            self._finished.append(job)
        stay.end(has_failed)
        with self._lock:
            self._stays.pop(job, None)
            self._idle_since = time.time()
            return self._presence()

    def retire(self, is_dropped: bool) -> WorkerStatus:
        """It ends once its jobs have. A dropped warehouse's cache goes with it."""
        with self._lock:
            self._is_retiring, self._is_dropped = True, is_dropped
            return self._presence()

    def _stay(self, job: str) -> JobLease:
        stay = self._stays.get(job) or JobLease(job)
        stay.until = time.time() + LEASE_SECONDS
        if job in self._finished:
            stay.is_over = True
        else:
            self._stays[job] = stay
        return stay

    def _runtime(self, setup: WorkerConfig) -> WorkerRuntime:
        key = repr((setup.lake_id, vars(setup.settings), setup.statements, setup.neighbours))
        with self._runtime_lock:
            runtime = self._desks.get_or_make(key, lambda: WorkerRuntime(setup, self._cache_name))
            self._caches.add(runtime.cache_folder)
            return runtime

    def _end(self) -> float:
        """When it stops, unless it hears more."""
        busy_until = max([self._idle_since, *(each.until for each in self._stays.values())])
        return busy_until + (0 if self._is_retiring else self._warehouse.auto_suspend or math.inf)

    def _presence(self) -> WorkerStatus:
        now, warehouse = time.time(), self._warehouse
        shift = WorkerUptime(
            self._id, warehouse.id, warehouse.name, self._started, now, max(now, self._end())
        )
        return WorkerStatus(shift, *self._place)

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            for job, stay in self._stays.copy().items():
                if stay.until < time.time():
                    self.finish(job, has_failed=False)  # for all that is known, it has committed
            with self._lock:
                if self._end() <= time.time():
                    self._desks.clear()  # DuckDB then removes its folder for spilling
                    gc.collect()
                    for folder in self._caches if self._is_dropped else ():
                        shutil.rmtree(folder, ignore_errors=True)
                    ray.kill(self._actor, no_restart=True)
                    time.sleep(LEASE_SECONDS)  # with the lock, so that it takes no more work


def _fit_to_send(error: Exception) -> Exception:
    if isinstance(error, Error | UnplannableError):
        return error
    if isinstance(error, ray.exceptions.RayError):
        return ShuffleDataLostError(f"Rows that the workers had stored are lost. {error}")
    if isinstance(error, ImportError):
        return UnplannableError(f"a worker lacks a module: {error}")
    return InternalError("A worker has failed.\n" + "".join(traceback.format_exception(error)))
