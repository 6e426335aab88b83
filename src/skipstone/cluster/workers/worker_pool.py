"""A warehouse's workers, as one connection knows them. Ray places them, and restarts them."""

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
_NAMESPACE = "skipstone-protocol-2"
_ROOM_SECONDS = 3  # workers that were just retired give theirs up in that time
_START_SECONDS = 60
_CALLS_AT_ONCE = 64
_MAX_STARTS = 3
_VERSION = version("skipstone")
_Actor = ray.remote(Worker)


class WorkerPool:
    """`note` is told whatever a worker says of itself."""

    def __init__(self, cluster: RayConnection, note: Callable[[WorkerStatus], None]) -> None:
        self.cluster = cluster
        self.presences: dict[str, WorkerStatus] = {}
        self._note = note
        self._handles: dict[str, Any] = {}
        self._lock = threading.Lock()

    def handle(self, warehouse: Warehouse, number: int, anew: bool = False) -> Any:
        """It starts the worker if there is none."""
        self.cluster.check_joined()
        name = name_of(warehouse, number)
        with self._lock:
            if anew or name not in self._handles:
                needs = {"num_cpus": warehouse.threads}
                self._handles[name] = _Actor.options(
                    name=name, namespace=_NAMESPACE, lifetime="detached", get_if_exists=True,
                    max_restarts=-1, max_concurrency=_CALLS_AT_ONCE, scheduling_strategy="SPREAD",
                    **({"num_cpus": 0, "resources": {SLOT: 1}} if self.cluster.is_own else needs),
                ).remote(warehouse, number)  # fmt: skip
            return self._handles[name]

    def known(self, warehouse: Warehouse) -> list[Any]:
        names = (name_of(warehouse, number) for number in range(warehouse.workers))
        return [self._handles[name] for name in names if name in self._handles]

    def ask_all(self) -> list[Any]:
        """Calls that the workers answer with their presence, unless they have ended."""
        return [each.attend.remote(None) for each in self._handles.copy().values()]

    def muster(self, warehouse: Warehouse, jobs: Sequence[str], check: Callable[[], None]) -> None:
        """Wait for the workers that have to be started. One that is only slow is not waited for."""
        numbers, starts = range(warehouse.workers), 0
        known = [each for each in numbers if name_of(warehouse, each) in self.presences]
        calls = {self.handle(warehouse, n).attend.remote(warehouse, jobs): n for n in known}
        answered = ray.wait(list(calls), num_returns=len(calls), timeout=POLL_SECONDS)[0]
        missing = [n for n in numbers if n not in known]
        missing += [calls[c] for c in answered if self.hear(warehouse, calls[c], c) is None]
        while missing:
            self.check_room(warehouse)
            calls = {
                self.handle(warehouse, n, True).attend.remote(warehouse, jobs): n for n in missing
            }
            deadline = time.monotonic() + _START_SECONDS + 2 * len(calls)
            while ray.wait(list(calls), num_returns=len(calls), timeout=POLL_SECONDS)[1]:
                check()
                self.cluster.check_joined()
                if time.monotonic() > deadline:
                    raise OperationalError(
                        f'Ray has not started the workers of "{warehouse.name}".'
                    )
            starts += 1
            is_last = starts > _MAX_STARTS
            missing = [n for c, n in calls.items() if not self.hear(warehouse, n, c, is_last)]
            time.sleep(starts * 0.2 if missing else 0)  # it was just then ending

    def hear(self, warehouse: Warehouse, number: int, call: Any, must: bool = False) -> bool | None:
        """Whether the worker has answered a call that is done. None if it has ended for good."""
        name = name_of(warehouse, number)
        try:
            presence = self.presences[name] = ray.get(call)
        except RayError as error:
            if must:
                raise OperationalError(
                    f'A worker of "{warehouse.name}" cannot start. {error}'
                ) from None
            return None if isinstance(error, ActorDiedError) else False
        if presence.version != _VERSION:
            raise OperationalError(
                f"The workers have Skipstone {presence.version}, and this is {_VERSION}."
            )
        self._note(presence)
        return True

    def check_room(self, warehouse: Warehouse) -> None:
        resource, each = (SLOT, 1) if self.cluster.is_own else ("CPU", warehouse.threads)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        most = sum(math.floor(node.get(resource, 0) / each) for node in nodes)
        deadline = time.monotonic() + _ROOM_SECONDS
        while (room := most) >= warehouse.workers:
            running = self._running(warehouse)
            free = private_api.free_resources_by_node()
            room = sum(math.floor(node.get(resource, 0) / each) for node in free)
            room += sum(name_of(warehouse, n) in running for n in range(warehouse.workers))
            if room >= warehouse.workers:
                return
            if time.monotonic() > deadline:
                break
            time.sleep(4 * POLL_SECONDS)
        size = f"{SLOT_BYTES >> 20} MB of memory" if self.cluster.is_own else f"{each} CPU"
        place = (
            "this machine" if self.cluster.is_own else f"the Ray cluster at {self.cluster.address}"
        )
        raise OperationalError(
            f'Warehouse "{warehouse.name}" of size {warehouse.size} needs {warehouse.workers} '
            f"workers of {size} each, but {place} has room for {room}. Choose a smaller size"
            f"{', or suspend another warehouse' if room < most else ''}."
        )

    def check_private(self) -> None:
        """For an encrypted lake, whose keys the workers are about to get."""
        machines = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
        if len(machines) > 1 and os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
            raise AccessError(
                "The lake is encrypted, and Ray's machines would talk to each other in the clear. "
                "Set the cluster up with RAY_USE_TLS=1."
            )

    def dismiss(self, warehouse: Warehouse, kept: int, is_dropped: bool) -> set[str]:
        """All but the first `kept` workers are to end. Gives the shifts of those that answer."""
        wanted, calls = {name_of(warehouse, number) for number in range(kept)}, []
        for name in self._running(warehouse):
            try:
                worker = ray.get_actor(name, _NAMESPACE)
            except ValueError:  # it has just ended
                continue
            calls.append(
                worker.attend.remote(warehouse)
                if name in wanted
                else worker.retire.remote(is_dropped)
            )
        heard = set()
        for call in ray.wait(calls, num_returns=len(calls), timeout=_ROOM_SECONDS)[0]:
            with suppress(RayError):
                self._note(presence := ray.get(call))
                heard.add(presence.shift.id)
        return heard

    def _running(self, warehouse: Warehouse) -> set[str]:
        self.cluster.check_joined()
        actors = ray.util.list_named_actors(all_namespaces=True)
        names = (each["name"] for each in actors if each["namespace"] == _NAMESPACE)
        return {name for name in names if name.startswith(warehouse.id)}


def name_of(warehouse: Warehouse, number: int) -> str:
    return f"{warehouse.id}-{warehouse.threads}-{number}"
