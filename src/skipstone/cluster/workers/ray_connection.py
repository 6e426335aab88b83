"""The process's one tie to Ray, which all its connections share."""

from __future__ import annotations

import logging
import os
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray

from skipstone.cluster.tasks.tasks import ShuffleDataLostError
from skipstone.cluster.workers import private_api
from skipstone.cluster.workers.local_ray import ON_LOOPBACK, LocalRayCluster
from skipstone.errors import OperationalError
from skipstone.store.forks import ForkUnsafe

_CONNECT_SECONDS = 3
_JOIN_SECONDS = 15
_GRACE_SECONDS = 0.5


_lock = threading.RLock()
_current: RayConnection | None = None

_RAY = ForkUnsafe("Ray")


class RayConnection:
    """Once it is no longer `is_joined`, a call of Ray's would start another, on every interface."""

    def __init__(self, spill_root: Path) -> None:
        self.members = 0
        self._head: LocalRayCluster | None = None
        self._is_borrowed = ray.is_initialized()
        self._environment: dict[str, str | None] = {}
        self._has_left = self._is_lost = False
        try:
            if not self._is_borrowed:
                self._connect(os.environ.get("RAY_ADDRESS") or self._start(spill_root))
        except BaseException:
            self.disconnect()
            raise
        self.address: str = ray.get_runtime_context().gcs_address

    @property
    def is_own(self) -> bool:
        return self._head is not None

    @property
    def is_joined(self) -> bool:
        return not (self._has_left or self._is_lost) and ray.is_initialized()

    def check_joined(self) -> None:
        if not self.is_joined:
            raise ShuffleDataLostError(f"The connection to Ray at {self.address} has been lost.")

    def watch(self) -> None:
        """Ray ends a process that has been without its cluster for a minute."""
        if not self._is_borrowed and _fault_at(self.address) and _fault_at(self.address):
            with _lock:
                self._is_lost = True
                private_api.disable_auto_connect()
                time.sleep(_GRACE_SECONDS)  # in which running jobs notice, and stop calling Ray
                self.disconnect()

    def leave(self) -> None:
        with _lock:
            self.members -= 1
            if not self.members:
                self.disconnect()

    def disconnect(self) -> None:
        with _lock:
            had_left, self._has_left = self._has_left, True
            if had_left or self._is_borrowed:
                return
            ray.shutdown()
            private_api.restore_messages()
            if self._head:
                self._head.stop()
                _set_environment(self._environment)

    def _start(self, spill_root: Path) -> str:
        self._head = LocalRayCluster(spill_root)
        self._environment = _set_environment({**ON_LOOPBACK, **self._head.access})
        return self._head.address

    def _connect(self, address: str) -> None:
        if address == "local" or "://" in address:
            raise OperationalError(f'RAY_ADDRESS must be HOST:PORT or auto, and not "{address}".')
        if address != "auto" and (fault := _fault_at(address)):
            raise OperationalError(f'Ray cannot be reached at RAY_ADDRESS "{address}": {fault}.')
        joined: Future[Any] = Future()

        def init() -> None:
            try:
                joined.set_result(
                    ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
                )
            except Exception as error:
                joined.set_exception(error)

        private_api.redirect_messages(_log)
        # The program's signals stay its own: hence this, and the thread.
        private_api.disable_failure_signal_handler()
        threading.Thread(target=init, daemon=True).start()
        try:
            joined.result(None if self.is_own else _JOIN_SECONDS)
        except Exception as error:
            cause = str(error) or "It does not answer as a Ray cluster that has a node here."
            raise OperationalError(f'Ray at "{address}" cannot be joined. {cause}') from None


def join(spill_root: Path) -> RayConnection:
    """To be followed by one `leave`."""
    global _current
    _RAY.use()
    with _lock:
        if _current is None or not _current.is_joined:
            if _current:
                _current.disconnect()
            _current = RayConnection(spill_root)
        _current.members += 1
        return _current


def _log(lines: Sequence[str]) -> None:
    """Ray would print its news of dead workers and nodes among the program's own output."""
    logging.getLogger(__name__).debug("\n".join(lines))


def _fault_at(address: str) -> str | None:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16):
        return "that is no HOST:PORT"
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        return error.strerror or str(error)
    return None


def _set_environment(values: dict[str, str | None]) -> dict[str, str | None]:
    """Gives the old values. Ray has read them once already, and is made to read them again."""
    old = {name: os.environ.pop(name, None) for name in values}
    os.environ.update({name: value for name, value in values.items() if value is not None})
    private_api.reload_environment()
    return old
