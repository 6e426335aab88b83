"""A connection's hold on Ray. A thread keeps its jobs alive, and records the workers' time."""

from __future__ import annotations

import atexit
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from skipstone.catalog.admin import warehouses
from skipstone.catalog.db.database import Database
from skipstone.cluster.scheduling.job import Job
from skipstone.cluster.workers import ray_connection
from skipstone.cluster.workers.worker import LEASE_SECONDS, WorkerStatus
from skipstone.cluster.workers.worker_pool import WorkerPool
from skipstone.errors import Error, InterfaceError
from skipstone.model.schema.warehouse import WorkerUptime

_BEAT_SECONDS = LEASE_SECONDS / 6
_STORE_SECONDS = 20
_OWN_LEASE_SECONDS = 60  # a process that is killed takes its cluster along, and cannot say so
_ANSWER_SECONDS = 1


class ClusterSession:
    """With no `database`, nothing is recorded."""

    def __init__(self, database: Database | None, spill_root: Path) -> None:
        self.jobs: set[Job] = set()
        self._database, self._spill_root = database, spill_root
        self._pool: WorkerPool | None = None
        self._shifts: dict[str, WorkerUptime] = {}
        self._unstored: set[str] = set()
        self._calls: list[Any] = []
        self._lock = threading.RLock()
        self._is_released = threading.Event()
        self._thread = threading.Thread(target=self._tend, daemon=True)
        self._thread.start()
        atexit.register(self.close)  # after Ray's own, so that it runs before that

    @property
    def pool(self) -> WorkerPool:
        with self._lock:
            if self._is_released.is_set():
                raise InterfaceError("The connection is closed.")
            if self._pool is None or not self._pool.cluster.is_joined:
                self._leave()
                self._pool = WorkerPool(ray_connection.join(self._spill_root), self._note)
            return self._pool

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        self.jobs.add(job)
        has_failed = True
        try:
            job.begin()
            yield
            has_failed = False
        finally:
            self.jobs.discard(job)
            self._calls += job.end(has_failed)

    def record(self) -> None:
        """Ask the workers how long they have run, and store that."""
        with self._lock:
            if self._pool and self._pool.cluster.is_joined:
                self._calls += self._pool.ask_all()
                self._listen(_ANSWER_SECONDS)
        self._store()  # without the lock, which whoever has locked the catalog may be waiting for

    def release(self) -> None:
        """Safe wherever the collector may call it."""
        self._is_released.set()

    def close(self) -> None:
        self.release()
        self._thread.join()

    def _note(self, presence: WorkerStatus) -> None:
        shift = presence.shift
        if self._pool and self._pool.cluster.is_own:
            shift = shift._replace(ends=min(shift.ends, shift.seen + _OWN_LEASE_SECONDS))
        if (known := self._shifts.get(shift.id, shift)).seen <= shift.seen:
            if known is shift or known.ends != shift.ends:
                self._unstored.add(shift.id)
            self._shifts[shift.id] = shift._replace(started=min(known.started, shift.started))

    def _listen(self, seconds: float) -> None:
        calls = [self._calls.pop() for _ in range(len(self._calls))]
        answered, unanswered = ray.wait(calls, num_returns=len(calls), timeout=seconds)
        self._calls += unanswered
        for call in answered:
            with suppress(RayError):
                self._note(ray.get(call))

    def _store(self) -> None:
        ids = {self._unstored.pop() for _ in range(len(self._unstored))}
        if self._database and ids:
            try:
                self._database.write(
                    partial(warehouses.note, reports=[self._shifts[i] for i in ids])
                )
            except Error:
                self._unstored |= ids

    def _tend(self) -> None:
        stored, recorder = time.monotonic() - _STORE_SECONDS, threading.Thread()
        while not self._is_released.wait(_BEAT_SECONDS):
            if (pool := self._pool) is None or not pool.cluster.is_joined:
                continue
            pool.cluster.watch()
            for job in self.jobs.copy():
                job.renew()
            if time.monotonic() - stored >= _STORE_SECONDS and not recorder.is_alive():
                stored, recorder = (
                    time.monotonic(),
                    threading.Thread(target=self.record, daemon=True),
                )
                with suppress(RuntimeError):  # the program is ending
                    recorder.start()  # it may have to wait for the catalog, and the jobs cannot
        for job in self.jobs.copy():
            job.is_cancelled = True
        deadline = time.monotonic() + _BEAT_SECONDS
        while (self.jobs or recorder.is_alive()) and time.monotonic() < deadline:
            time.sleep(0.01)
        try:
            self.record()
        finally:
            with self._lock:
                self._leave()
        self._store()
        atexit.unregister(self.close)

    def _leave(self) -> None:
        pool, self._pool, self._calls = self._pool, None, []
        if pool:
            pool.cluster.leave()
            if pool.cluster.is_own and not pool.cluster.is_joined:
                now, shifts = time.time(), self._shifts.values()
                ended = {s.id: s._replace(seen=now, ends=now) for s in shifts if s.ends > now}
                self._shifts |= ended
                self._unstored |= ended.keys()
