"""`skipstone serve`, which runs a server until Ctrl-C or SIGTERM."""

from __future__ import annotations

import logging
import math
import os
import shlex
import signal
import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from skipstone.cli.options import lake_options
from skipstone.cli.output import log_with_times, note
from skipstone.common.system import memory_bytes
from skipstone.errors import ProgrammingError, require
from skipstone.server.limits import Limits
from skipstone.store.config import ConnectOptions, size_in_bytes

if TYPE_CHECKING:  # the server's modules need the "server" extra
    from skipstone.server.listeners import Address

_WAKE_SECONDS = 0.05
_PORT = click.IntRange(0, 65_535)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_SHARE_OF_THE_MACHINE = 0.8  # the default of --memory-limit
_SHARE_OF_A_QUERY = 0.25  # the default of --query-memory, as a share of --memory-limit
_MIN_MEMORY, _MIN_QUERY_MEMORY = 10**9, 32 * 10**6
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
    lake: str, host: str, port: int, http_port: int | None, tls_cert: Path | None,
    tls_key: Path | None, query_seconds: float, query_memory: str | None, concurrency: int,
    token_hours: float, memory_limit: str | None, **options: Any,
) -> None:  # fmt: skip
    """Serve the lake at LAKE over Flight SQL, with a web console.

    The server also does the lake's maintenance. It runs until Ctrl-C or SIGTERM.

    Here --memory-limit is for the whole server, and defaults to 80% of the machine's memory.
    """
    if (tls_cert is None) != (tls_key is None):
        raise click.UsageError("--tls-cert and --tls-key go together.")
    if math.isnan(query_seconds + token_hours):
        raise click.UsageError("--query-seconds and --token-hours must be numbers.")
    require("server")
    from skipstone.server.listeners import Address

    # The default is the next port, wrapping after 65535. Port 0, for any free port, stays 0.
    http_port = (port and port % 65_535 + 1) if http_port is None else http_port
    address = Address(host, port, http_port, (tls_cert, tls_key) if tls_cert and tls_key else None)
    limits = _limits(memory_limit, query_memory, query_seconds, concurrency, token_hours)
    _run(ConnectOptions(lake, **options), address, limits)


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


def _run(settings: ConnectOptions, address: Address, limits: Limits) -> None:
    """Serve until a signal arrives, and then shut down."""
    from skipstone.server.listeners import Listeners
    from skipstone.server.service import Service

    address.check()
    for name in ("skipstone.maintenance", "skipstone.server"):
        log_with_times(logging.getLogger(name))
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda sent, _: received.append(sent))
    with closing(Service(settings, limits)) as service:
        if not service.has_users():
            command = f'skipstone sql {shlex.quote(settings.location)} "{_FIRST_USER}"'
            note(f"The lake has no user, so nobody can log in yet. Make one with:\n  {command}")
        listeners = Listeners(service, address)
        note(f"Flight SQL: {listeners.url}\nConsole:    {listeners.console_url}")
        while not received:  # poll, since a signal that another thread catches ends no wait
            time.sleep(_WAKE_SECONDS)
    has_stopped = listeners.close()
    note("Stopped.")
    if not has_stopped:  # the lake is safely closed, and a normal exit would wait for Flight
        os._exit(0)
