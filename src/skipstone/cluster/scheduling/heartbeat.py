"""Holds a connection's use of Ray, renews its jobs' leases, and records the workers' uptime.

A job is one query or build on the workers. Its lease on a worker lasts `LEASE_SECONDS` from the
last heartbeat, so the jobs of a process that has died end by themselves.
"""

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

_HEARTBEAT_SECONDS = LEASE_SECONDS / 6
_STORE_SECONDS = 20  # how often the workers' uptime is written to the catalog
# A local worker's uptime is recorded only this far ahead. If this process is killed, its cluster
# dies too, and nobody is left to record that.
_LOCAL_UPTIME_SECONDS = 60
_ANSWER_SECONDS = 1


class ClusterSession:
    """One connection's use of the Ray cluster, from the first need of workers until `close`.

    A background thread sends heartbeats for the running jobs, since workers give up a job whose
    lease has run out. It also writes the uptime that workers report to the catalog, for SHOW USAGE.

    Args:
        database: The catalog that gets the uptime. With None, as when read-only, none is recorded.
        spill_root: Where a local cluster spills, should one have to be started.
    """

    def __init__(self, database: Database | None, spill_root: Path) -> None:
        self.jobs: set[Job] = set()
        self._database, self._spill_root = database, spill_root
        self._pool: WorkerPool | None = None
        self._uptimes: dict[str, WorkerUptime] = {}
        self._unstored: set[str] = set()
        self._calls: list[Any] = []
        self._lock = threading.RLock()
        self._is_released = threading.Event()
        self._thread = threading.Thread(target=self._run_heartbeats, daemon=True)
        self._thread.start()
        atexit.register(self.close)  # registered after Ray's exit handler, so it runs first

    @property
    def pool(self) -> WorkerPool:
        """The worker pool. This connects to Ray at first use, and after a lost connection."""
        with self._lock:
            if self._is_released.is_set():
                raise InterfaceError("The connection is closed.")
            if self._pool is None or not self._pool.cluster.is_connected:
                self._release_cluster()
                self._pool = WorkerPool(ray_connection.acquire(self._spill_root), self._note_status)
            return self._pool

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Begin the job, keep renewing its lease, and end it on exit."""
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
        """Ask the workers for their uptime, and store it in the catalog."""
        with self._lock:
            if self._pool and self._pool.cluster.is_connected:
                self._calls += self._pool.request_statuses()
                self._collect_replies(_ANSWER_SECONDS)
        self._store()  # outside `_lock`, which the holder of the catalog's lock may be waiting for

    def release(self) -> None:
        """Tell the thread to shut down, without waiting. The garbage collector may call this."""
        self._is_released.set()

    def close(self) -> None:
        self.release()
        self._thread.join()

    def _note_status(self, status: WorkerStatus) -> None:
        """Remember a worker's latest uptime. It is due to be stored if new, or if `ends` moved."""
        uptime = status.uptime
        if self._pool and self._pool.cluster.is_local:
            uptime = uptime._replace(ends=min(uptime.ends, uptime.seen + _LOCAL_UPTIME_SECONDS))
        if (known := self._uptimes.get(uptime.id, uptime)).seen <= uptime.seen:
            if known is uptime or known.ends != uptime.ends:
                self._unstored.add(uptime.id)
            self._uptimes[uptime.id] = uptime._replace(started=min(known.started, uptime.started))

    def _collect_replies(self, seconds: float) -> None:
        """Take in the statuses that workers have sent, waiting up to `seconds` for the rest."""
        calls = [self._calls.pop() for _ in range(len(self._calls))]
        answered, unanswered = ray.wait(calls, num_returns=len(calls), timeout=seconds)
        self._calls += unanswered
        for call in answered:
            with suppress(RayError):
                self._note_status(ray.get(call))

    def _store(self) -> None:
        """Write the changed uptimes to the catalog. After a failure, they stay due."""
        ids = {self._unstored.pop() for _ in range(len(self._unstored))}
        if self._database and ids:
            try:
                self._database.write(
                    partial(warehouses.record_uptimes, reports=[self._uptimes[i] for i in ids])
                )
            except Error:
                self._unstored |= ids

    def _run_heartbeats(self) -> None:
        """Send heartbeats until released. Then cancel the jobs, record the uptime and leave Ray."""
        stored, recorder = time.monotonic() - _STORE_SECONDS, threading.Thread()
        while not self._is_released.wait(_HEARTBEAT_SECONDS):
            if (pool := self._pool) is None or not pool.cluster.is_connected:
                continue
            pool.cluster.watch()
            for job in self.jobs.copy():
                job.renew()
            if time.monotonic() - stored >= _STORE_SECONDS and not recorder.is_alive():
                stored = time.monotonic()
                recorder = threading.Thread(target=self.record, daemon=True)
                with suppress(RuntimeError):  # the program is ending
                    recorder.start()  # heartbeats must not wait for the catalog's lock
        for job in self.jobs.copy():
            job.is_cancelled = True
        deadline = time.monotonic() + _HEARTBEAT_SECONDS
        while (self.jobs or recorder.is_alive()) and time.monotonic() < deadline:
            time.sleep(0.01)
        try:
            self.record()
        finally:
            with self._lock:
                self._release_cluster()
        self._store()
        atexit.unregister(self.close)

    def _release_cluster(self) -> None:
        """Give up the connection to Ray. If that stops a local cluster, its workers end now."""
        pool, self._pool, self._calls = self._pool, None, []
        if pool:
            pool.cluster.release()
            if pool.cluster.is_local and not pool.cluster.is_connected:
                now, uptimes = time.time(), self._uptimes.values()
                ended = {s.id: s._replace(seen=now, ends=now) for s in uptimes if s.ends > now}
                self._uptimes |= ended
                self._unstored |= ended.keys()
