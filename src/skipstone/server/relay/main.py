"""The relay's process."""

from __future__ import annotations

import asyncio
import os
import resource
import shutil
import socket
import ssl
from contextlib import suppress

from .connection import Client, Relay

_PARTING_SECONDS = 1


async def _serve(relay: Relay, descriptors: list[int]) -> None:
    """Until standard input is closed, as it is when the server ends in any way."""
    loop, has_ended = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(0, has_ended.set)
    listeners = [
        await loop.create_server(
            lambda: Client(relay), sock=socket.socket(fileno=each), backlog=socket.SOMAXCONN
        )
        for each in descriptors
    ]
    await has_ended.wait()
    loop.remove_reader(0)
    for listener in listeners:
        listener.close()
    shutil.rmtree(os.path.dirname(relay.path), ignore_errors=True)
    deadline = loop.time() + _PARTING_SECONDS
    while relay.clients and loop.time() < deadline:  # their last answers are on the way
        await asyncio.sleep(0.01)


def main(path: str, largest_message: int, descriptors: list[int], pem: list[str] | None) -> None:
    with suppress(ValueError, OSError):  # each connection takes two descriptors
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
    tls = None
    if pem:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(pem[0], pem[1])
        tls.set_alpn_protocols(["h2"])
    asyncio.run(_serve(Relay(path, largest_message, tls), descriptors))
