"""The process's one connection to Ray, which all the process's connections to lakes share."""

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
    """A reference-counted connection to a Ray cluster. Get one with `acquire`.

    If the program has called `ray.init` itself, that connection is borrowed, and never closed here.
    Otherwise this joins the cluster at RAY_ADDRESS, or starts a local one.

    Do not call Ray once `is_connected` is false. Ray would start a new cluster by itself, which
    listens on every network interface.
    """

    def __init__(self, spill_root: Path) -> None:
        self.references = 0
        self._local_cluster: LocalRayCluster | None = None
        self._is_borrowed = ray.is_initialized()
        self._environment: dict[str, str | None] = {}
        self._is_disconnected = self._is_lost = False
        try:
            if not self._is_borrowed:
                self._connect(os.environ.get("RAY_ADDRESS") or self._start(spill_root))
        except BaseException:
            self.disconnect()
            raise
        self.address: str = ray.get_runtime_context().gcs_address

    @property
    def is_local(self) -> bool:
        """Whether the cluster was started by this process, and ends with the connection."""
        return self._local_cluster is not None

    @property
    def is_connected(self) -> bool:
        return not (self._is_disconnected or self._is_lost) and ray.is_initialized()

    def check_connected(self) -> None:
        if not self.is_connected:
            raise ShuffleDataLostError(f"The connection to Ray at {self.address} has been lost.")

    def watch(self) -> None:
        """Disconnect if the cluster does not answer. After a minute, Ray would end the process."""
        # Ask twice, so that a single failed attempt does not end the connection.
        if (
            not self._is_borrowed
            and _why_unreachable(self.address)
            and _why_unreachable(self.address)
        ):
            with _lock:
                self._is_lost = True
                private_api.disable_auto_connect()
                time.sleep(_GRACE_SECONDS)  # so that running jobs notice, and stop calling Ray
                self.disconnect()

    def release(self) -> None:
        """Give up one reference. The last one disconnects."""
        with _lock:
            self.references -= 1
            if not self.references:
                self.disconnect()

    def disconnect(self) -> None:
        with _lock:
            was_disconnected, self._is_disconnected = self._is_disconnected, True
            if was_disconnected or self._is_borrowed:
                return
            ray.shutdown()
            private_api.restore_messages()
            if self._local_cluster:
                self._local_cluster.stop()
                _set_environment(self._environment)

    def _start(self, spill_root: Path) -> str:
        """Start a local cluster, and return its address."""
        self._local_cluster = LocalRayCluster(spill_root)
        self._environment = _set_environment(
            {**ON_LOOPBACK, **self._local_cluster.auth_environment}
        )
        return self._local_cluster.address

    def _connect(self, address: str) -> None:
        if address == "local" or "://" in address:
            raise OperationalError(f'RAY_ADDRESS must be HOST:PORT or auto, and not "{address}".')
        if address != "auto" and (reason := _why_unreachable(address)):
            raise OperationalError(f'Ray cannot be reached at RAY_ADDRESS "{address}": {reason}.')
        joined: Future[Any] = Future()

        def init() -> None:
            try:
                joined.set_result(
                    ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
                )
            except Exception as error:
                joined.set_exception(error)

        private_api.redirect_messages(_log)
        # The program keeps its signal handlers. This disables Ray's handlers for fatal signals,
        # and Ray sets its other handlers only when `ray.init` runs on the main thread.
        private_api.disable_failure_signal_handler()
        threading.Thread(target=init, daemon=True).start()
        try:
            joined.result(None if self.is_local else _JOIN_SECONDS)
        except Exception as error:
            cause = str(error) or "It does not answer as a Ray cluster that has a node here."
            raise OperationalError(f'Ray at "{address}" cannot be joined. {cause}') from None


def acquire(spill_root: Path) -> RayConnection:
    """Return the process's connection, connecting if need be. Call its `release` once."""
    global _current
    _RAY.use()
    with _lock:
        if _current is None or not _current.is_connected:
            if _current:
                _current.disconnect()
            _current = RayConnection(spill_root)
        _current.references += 1
        return _current


def _log(lines: Sequence[str]) -> None:
    """Log Ray's news of dead workers and nodes, which it would print among the program's output."""
    logging.getLogger(__name__).debug("\n".join(lines))


def _why_unreachable(address: str) -> str | None:
    """Return why no TCP connection to HOST:PORT can be made, or None if one can."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16):
        return "that is no HOST:PORT"
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        return error.strerror or str(error)
    return None


def _set_environment(values: dict[str, str | None]) -> dict[str, str | None]:
    """Set these variables, or unset those that are None, for Ray too. Return the old values."""
    old = {name: os.environ.pop(name, None) for name in values}
    os.environ.update({name: value for name, value in values.items() if value is not None})
    private_api.reload_environment()
    return old
