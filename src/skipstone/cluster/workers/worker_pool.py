"""Starts, finds and stops the worker processes of warehouses, which are Ray actors.

It also checks that the cluster has room for the workers, and that encryption keys can reach them
safely.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError

from skipstone.cluster.workers import private_api
from skipstone.cluster.workers.local_ray import SLOT, SLOT_BYTES
from skipstone.cluster.workers.ray_connection import RayConnection
from skipstone.cluster.workers.worker import Worker, WorkerStatus
from skipstone.errors import AccessError, OperationalError
from skipstone.model.schema.warehouse import Warehouse

POLL_SECONDS = 0.05

# Workers outlive the program that started them, and tasks are pickled by the names of modules,
# classes and fields. Raise the number whenever one of those, or a method of `Worker`, changes: Ray
# finds an actor by namespace and name, so old and new code then never meet each other's workers.
_NAMESPACE = "skipstone-protocol-4"
_RETIRE_SECONDS = 3  # an idle worker that is retired frees its resources within this time
_START_SECONDS = 60
_CALLS_AT_ONCE = 64
_MAX_STARTS = 3
_VERSION = version("skipstone")
_Actor = ray.remote(Worker)


class WorkerPool:
    """One connection's handles to workers.

    A worker is a named, detached Ray actor, so every connection finds the same one, and it outlives
    the program that started it. Ray places the workers, and restarts any that crash.

    Args:
        on_status: Is called with each status that the pool reads.

    Attributes:
        statuses: The last status that each worker gave to `read_status`, by the actor's name.
    """

    def __init__(self, cluster: RayConnection, on_status: Callable[[WorkerStatus], None]) -> None:
        self.cluster = cluster
        self.statuses: dict[str, WorkerStatus] = {}
        self._on_status = on_status
        self._handles: dict[str, Any] = {}
        self._lock = threading.Lock()

    def handle(self, warehouse: Warehouse, number: int, look_up_again: bool = False) -> Any:
        """Return a worker's handle, starting the worker if it does not exist.

        Args:
            look_up_again: Whether to drop a remembered handle, whose worker may have ended.
        """
        self.cluster.check_connected()
        name = actor_name(warehouse, number)
        with self._lock:
            if look_up_again or name not in self._handles:
                needs = {"num_cpus": warehouse.threads}
                self._handles[name] = _Actor.options(
                    name=name, namespace=_NAMESPACE, lifetime="detached", get_if_exists=True,
                    max_restarts=-1, max_concurrency=_CALLS_AT_ONCE, scheduling_strategy="SPREAD",
                    **({"num_cpus": 0, "resources": {SLOT: 1}} if self.cluster.is_local else needs),
                ).remote(warehouse, number)  # fmt: skip
            return self._handles[name]

    def known_handles(self, warehouse: Warehouse) -> list[Any]:
        """Return the handles that the pool already has for this warehouse. No worker is started."""
        names = (actor_name(warehouse, number) for number in range(warehouse.workers))
        return [self._handles[name] for name in names if name in self._handles]

    def request_statuses(self) -> list[Any]:
        """Ask every known worker for its status, and return the calls. An ended worker's fails."""
        return [each.heartbeat.remote(None) for each in self._handles.copy().values()]

    def start(self, warehouse: Warehouse, jobs: Sequence[str], check: Callable[[], None]) -> None:
        """Make sure that all the warehouse's workers run, and give these jobs a lease on each.

        A lease keeps the worker from ending while the job (a query or a build) runs. With no jobs,
        this resumes the warehouse.

        This waits for workers that have to be started, but not for a known one that is only slow.

        Args:
            check: Is called while waiting, and raises to give up.
        """

        def wake(number: int, look_up_again: bool) -> Any:
            worker = self.handle(warehouse, number, look_up_again)
            return (
                worker.heartbeat.remote(warehouse, jobs)
                if jobs
                else worker.resume.remote(warehouse)
            )

        numbers, starts = range(warehouse.workers), 0
        known = [each for each in numbers if actor_name(warehouse, each) in self.statuses]
        calls = {wake(n, look_up_again=False): n for n in known}
        answered = ray.wait(list(calls), num_returns=len(calls), timeout=POLL_SECONDS)[0]
        missing = [n for n in numbers if n not in known]
        missing += [calls[c] for c in answered if self.read_status(warehouse, calls[c], c) is None]
        while missing:
            self.check_capacity(warehouse)
            calls = {wake(n, look_up_again=True): n for n in missing}
            deadline = time.monotonic() + _START_SECONDS + 2 * len(calls)
            while ray.wait(list(calls), num_returns=len(calls), timeout=POLL_SECONDS)[1]:
                check()
                self.cluster.check_connected()
                if time.monotonic() > deadline:
                    raise OperationalError(
                        f'Ray has not started the workers of "{warehouse.name}".'
                    )
            starts += 1
            is_last = starts > _MAX_STARTS
            missing = [
                n for c, n in calls.items() if not self.read_status(warehouse, n, c, is_last)
            ]
            time.sleep(starts * 0.2 if missing else 0)  # the old worker was just ending

    def read_status(
        self, warehouse: Warehouse, number: int, call: Any, must_answer: bool = False
    ) -> bool | None:
        """Take in the reply to a finished heartbeat.

        Returns:
            True if the worker answered, False if it is unavailable for now, and None if it has
            ended for good. With `must_answer`, the last two raise OperationalError instead.
        """
        name = actor_name(warehouse, number)
        try:
            status = self.statuses[name] = ray.get(call)
        except RayError as error:
            if must_answer:
                raise OperationalError(
                    f'A worker of "{warehouse.name}" cannot start. {error}'
                ) from None
            return None if isinstance(error, ActorDiedError) else False
        if status.version != _VERSION:
            raise OperationalError(
                f"The workers have Skipstone {status.version}, and this is {_VERSION}."
            )
        self._on_status(status)
        return True

    def check_capacity(self, warehouse: Warehouse) -> None:
        """Raise OperationalError unless the cluster has room for all the warehouse's workers."""
        resource, each = (SLOT, 1) if self.cluster.is_local else ("CPU", warehouse.threads)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        most = sum(math.floor(node.get(resource, 0) / each) for node in nodes)
        deadline = time.monotonic() + _RETIRE_SECONDS
        while (room := most) >= warehouse.workers:
            running = self._running(warehouse)
            free = private_api.free_resources_by_node()
            room = sum(math.floor(node.get(resource, 0) / each) for node in free)
            room += sum(actor_name(warehouse, n) in running for n in range(warehouse.workers))
            if room >= warehouse.workers:
                return
            if time.monotonic() > deadline:
                break
            time.sleep(4 * POLL_SECONDS)
        size = f"{SLOT_BYTES >> 20} MB of memory" if self.cluster.is_local else f"{each} CPU"
        place = (
            "this machine"
            if self.cluster.is_local
            else f"the Ray cluster at {self.cluster.address}"
        )
        raise OperationalError(
            f'Warehouse "{warehouse.name}" of size {warehouse.size} needs {warehouse.workers} '
            f"workers of {size} each, but {place} has room for {room}. Choose a smaller size"
            f"{', or suspend another warehouse' if room < most else ''}."
        )

    def check_tls(self) -> None:
        """Raise AccessError if encryption keys for workers would cross a network without TLS."""
        machines = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
        if len(machines) > 1 and os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
            raise AccessError(
                "The lake is encrypted, and Ray's machines would talk to each other in the clear. "
                "Set the cluster up with RAY_USE_TLS=1."
            )

    def stop(self, warehouse: Warehouse, kept: int, is_dropped: bool) -> set[str]:
        """Retire all but the first `kept` workers. Return the uptime ids of all that answer."""
        wanted, calls = {actor_name(warehouse, number) for number in range(kept)}, []
        for name in self._running(warehouse):
            try:
                worker = ray.get_actor(name, _NAMESPACE)
            except ValueError:  # it has just ended
                continue
            calls.append(
                worker.heartbeat.remote(warehouse)
                if name in wanted
                else worker.retire.remote(is_dropped or kept > 0, is_dropped)
            )
        answered = set()
        for call in ray.wait(calls, num_returns=len(calls), timeout=_RETIRE_SECONDS)[0]:
            with suppress(RayError):
                self._on_status(status := ray.get(call))
                answered.add(status.uptime.id)
        return answered

    def _running(self, warehouse: Warehouse) -> set[str]:
        """Return the names of the warehouse's actors, whichever connection has started them."""
        self.cluster.check_connected()
        actors = ray.util.list_named_actors(all_namespaces=True)
        names = (each["name"] for each in actors if each["namespace"] == _NAMESPACE)
        return {name for name in names if name.startswith(warehouse.id)}


def actor_name(warehouse: Warehouse, number: int) -> str:
    """Return a worker's name in Ray. It includes `threads`, so changing that gives new workers."""
    return f"{warehouse.id}-{warehouse.threads}-{number}"
