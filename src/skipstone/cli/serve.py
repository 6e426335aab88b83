"""`skipstone serve`, which runs a server until Ctrl-C or SIGTERM."""

from __future__ import annotations

import logging
import math
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from skipstone.cli.options import lake_options
from skipstone.cli.output import log_with_times, note
from skipstone.common.system import memory_bytes
from skipstone.errors import ProgrammingError, require
from skipstone.server.limits import Limits
from skipstone.server.ports import Address
from skipstone.store.config import ConnectOptions, StorageContext, size_in_bytes
from skipstone.table.lake import SharedLake
from skipstone.table.tenancy import Tenancy

_WAKE_SECONDS = 0.05
_PORT = click.IntRange(0, 65_535)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_SHARE_OF_THE_MACHINE = 0.8  # the default of --memory-limit
_SHARE_OF_A_QUERY = 0.25  # the default of --query-memory, as a share of --memory-limit
_MIN_MEMORY, _MIN_QUERY_MEMORY = 10**9, 32 * 10**6
_MEMORY_OF_A_WORKER = 10**9
_FIRST_USER = "CREATE USER me PASSWORD '...'; GRANT admin TO me"


@click.command()
@click.argument("lake")
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. Any but loopback needs TLS.",
)
@click.option("--port", type=_PORT, default=8815, show_default=True, help="For Flight SQL.")
@click.option("--http-port", type=_PORT, help="For the console. Default: the next port.")
@click.option("--pg-port", type=_PORT, help="For PostgreSQL's protocol, which is otherwise off.")
@click.option(
    "--workers", type=click.IntRange(1, 1024),
    help="The processes that serve. Default: one for each core, as far as the memory goes.",
)  # fmt: skip
@click.option("--tls-cert", type=_FILE, help="The server's certificate, in PEM.")
@click.option("--tls-key", type=_FILE, help="The certificate's private key.")
@click.option(
    "--query-seconds", type=click.FloatRange(0.01, 1e7), default=600, show_default=True,
    help="The time that a statement may take.",
)  # fmt: skip
@click.option(
    "--query-memory",
    metavar="SIZE",
    help="For one session. Default: a quarter of --memory-limit.",
)
@click.option(
    "--concurrency", type=click.IntRange(min=1), default=8, show_default=True,
    help="The statements that one account may run at once.",
)  # fmt: skip
@click.option(
    "--token-hours", type=click.FloatRange(0, 1e4, min_open=True), default=12, show_default=True,
    help="How long a login lasts.",
)  # fmt: skip
@lake_options
def serve(
    lake: str, host: str, port: int, http_port: int | None, pg_port: int | None,
    workers: int | None, tls_cert: Path | None, tls_key: Path | None, query_seconds: float,
    query_memory: str | None, concurrency: int, token_hours: float, memory_limit: str | None,
    **options: Any,
) -> None:  # fmt: skip
    """Serve the lake at LAKE over Flight SQL and PostgreSQL's protocol, with a web console.

    The server also does the lake's maintenance. It runs until Ctrl-C or SIGTERM.

    Here --memory-limit is for the whole server, and defaults to 80% of the machine's memory.
    """
    if (tls_cert is None) != (tls_key is None):
        raise click.UsageError("--tls-cert and --tls-key go together.")
    if math.isnan(query_seconds + token_hours):
        raise click.UsageError("--query-seconds and --token-hours must be numbers.")
    require("server")
    # The default is the next port, wrapping after 65535. Port 0, for any free port, stays 0.
    http_port = (port and port % 65_535 + 1) if http_port is None else http_port
    tls = (tls_cert, tls_key) if tls_cert and tls_key else None
    limits = _limits(memory_limit, query_memory, query_seconds, concurrency, token_hours)
    address = Address(host, port, http_port, pg_port, tls)
    _run(
        ConnectOptions(lake, **options), address, limits, workers or _default_workers(limits.memory)
    )


def _limits(
    memory_limit: str | None,
    query_memory: str | None,
    seconds: float,
    concurrency: int,
    hours: float,
) -> Limits:
    """Return the server's limits, with the defaults for memory filled in."""
    memory = size_in_bytes("--memory-limit", memory_limit)
    per_query = size_in_bytes("--query-memory", query_memory)
    if (memory is not None and memory < _MIN_MEMORY) or (
        per_query is not None and per_query < _MIN_QUERY_MEMORY
    ):
        raise ProgrammingError("A server needs at least 1GB of memory, and a session 32MB.")
    memory = memory or int(memory_bytes() * _SHARE_OF_THE_MACHINE)
    return Limits(
        seconds, per_query or int(memory * _SHARE_OF_A_QUERY), memory, concurrency, hours * 3600
    )


def _default_workers(memory: int) -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return min(cores or 1, memory // _MEMORY_OF_A_WORKER or 1)


def _run(settings: ConnectOptions, address: Address, limits: Limits, workers: int) -> None:
    """Serve until a signal arrives, and then shut down."""
    from skipstone.server.supervisor import Supervisor

    address.check()
    log_server_messages()
    wait = catch_stop_signals()
    if not _has_users(settings):
        command = f'skipstone sql {shlex.quote(settings.location)} "{_FIRST_USER}"'
        note(f"The lake has no user, so nobody can log in yet. Make one with:\n  {command}")
    with closing(Supervisor(settings, address, limits, workers)) as server:
        note("\n".join(f"{title + ':':11} {url}" for title, url in server.urls.items()))
        wait()
    note("Stopped.")


def _has_users(settings: ConnectOptions) -> bool:
    """Whether any account has a user. This opens the lake, so a fault shows before any worker."""
    with closing(SharedLake(StorageContext(settings))) as default:
        tenancy = Tenancy(default)
        for account in tenancy.all().values():
            with tenancy.opened(account) as lake:
                if lake.catalog.principal_store.latest().users:
                    return True
    return False


def log_server_messages() -> None:
    for name in ("skipstone.maintenance", "skipstone.server"):
        log_with_times(logging.getLogger(name))


def catch_stop_signals() -> Callable[[], None]:
    """Catch Ctrl-C and SIGTERM from now on, and return a function that waits for one."""

    def wait() -> None:
        while not received:  # poll, since a signal that another thread catches ends no wait
            time.sleep(_WAKE_SECONDS)

    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda sent, _: received.append(sent))
    return wait
