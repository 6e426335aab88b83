"""The server's first process, which opens the ports and keeps the others running.

    supervisor ──┬── relay       Flight's port; passes each connection on to a worker
                 ├── worker 0    Flight, PostgreSQL's port, the console, and maintenance
                 └── worker 1..  Flight, and PostgreSQL's port

A session lives in the worker that logged it in.
"""

from __future__ import annotations

import json
import os
import pickle
import shutil
import socket
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from prometheus_client.multiprocess import mark_process_dead

from skipstone.common.identifiers import CATALOG
from skipstone.errors import OperationalError
from skipstone.server.child_process import ChildProcess
from skipstone.server.limits import SHUTDOWN_GRACE, Limits
from skipstone.server.ports import Address
from skipstone.server.workers import Worker
from skipstone.store.config import ConnectOptions

_LONGEST_FOLDER = 64  # the path of a socket may have about 100 bytes
# The relay is imported as a top-level package, since `skipstone` would import DuckDB and PyArrow.
_START_RELAY = (
    "import json, sys; sys.path.append(sys.argv[1]); "
    "from relay.main import main; main(**json.loads(sys.argv[2]))"
)
_RELAY_STOP_SECONDS, _WORKER_STOP_SECONDS = 3, 3 * SHUTDOWN_GRACE


class WorkerSetup(NamedTuple):
    """All that a worker is told. The sockets are given as descriptors, which it inherits."""

    worker: Worker
    options: ConnectOptions
    address: Address
    limits: Limits
    http_socket: int | None
    pg_sockets: list[int]


class Supervisor:
    """A running server. It accepts connections as soon as this is made.

    Attributes:
        urls: The address of each front end, by its title.
    """

    def __init__(
        self, options: ConnectOptions, address: Address, limits: Limits, count: int
    ) -> None:
        with ExitStack() as stack:
            is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER
            folder = tempfile.mkdtemp(prefix="skipstone-", dir=None if is_short else "/tmp")
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            flight, http, pg = (
                [stack.enter_context(each) for each in address.listen(port)]
                if port is not None
                else []
                for port in (address.port, address.http_port, address.pg_port)
            )
            members = [Worker(folder, number, count) for number in range(count)]
            relay = _start_relay(members, address, limits, flight)
            stack.callback(_stop, [relay], _RELAY_STOP_SECONDS)
            stack.callback(_stop, workers := list[ChildProcess](), _WORKER_STOP_SECONDS)
            for each in members:
                console = [] if each.number else http[:1]
                setup = WorkerSetup(
                    each, options, address, limits, console[0].fileno() if console else None,
                    [listener.fileno() for listener in pg],
                )  # fmt: skip
                workers.append(_start_worker(setup, [*console, *pg]))
            if not all(each.supervise() for each in (relay, *workers)):
                raise OperationalError("A process of the server could not start.")
            self._stack = stack.pop_all()

        def place(sockets: list[socket.socket]) -> str:
            return address.with_port(sockets[0].getsockname()[1])

        self.urls = {"Flight SQL": f"grpc{'+tls' * bool(address.tls)}://{place(flight)}"}
        self.urls |= {"PostgreSQL": f"postgresql://{place(pg)}/{CATALOG}"} if pg else {}
        self.urls["Console"] = f"http{'s' * bool(address.tls)}://{place(http)}"

    def close(self) -> None:
        """Stop the workers, and then the relay, which still carries their last responses."""
        self._stack.close()


def _start_relay(
    workers: list[Worker], address: Address, limits: Limits, sockets: list[socket.socket]
) -> ChildProcess:
    arguments = {
        "paths": [each.socket_path("flight", each.number) for each in workers],
        "largest_message": limits.message_bytes,
        "descriptors": [each.fileno() for each in sockets],
        "pem": address.tls and list(map(os.path.abspath, address.tls)),
    }
    command = [sys.executable, "-I", "-S", "-c", _START_RELAY, os.path.dirname(__file__)]
    return ChildProcess("The relay of Flight SQL", [*command, json.dumps(arguments)], sockets)


def _start_worker(setup: WorkerSetup, sockets: list[socket.socket]) -> ChildProcess:
    """Start a worker. Its setup goes through a pipe, since it may have a catalog's password."""
    folder = setup.worker.folder
    return ChildProcess(
        f"Worker {setup.worker.number}",
        [sys.executable, "-P", "-m", "skipstone.cli.serve_worker"],
        sockets,
        pickle.dumps(setup),
        os.environ | {"PROMETHEUS_MULTIPROC_DIR": folder},
        partial(mark_process_dead, path=folder),
    )


def _stop(children: list[ChildProcess], seconds: float) -> None:
    for each in children:
        each.ask_to_stop()
    for each in children:
        each.wait(seconds)
