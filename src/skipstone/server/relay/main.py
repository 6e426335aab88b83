"""The entry point of the relay process, the proxy in front of the Flight server.

It listens on sockets that it inherits from the server, and ends when the server does.
"""

from __future__ import annotations

import asyncio
import os
import resource
import shutil
import socket
import ssl
from contextlib import suppress

from .connection import Client, Relay

_GRACE_SECONDS = 1


async def _serve(relay: Relay, descriptors: list[int]) -> None:
    """Relay until standard input is closed, which happens however the server ends."""
    loop, has_ended = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(0, has_ended.set)
    listeners = [
        await loop.create_server(
            lambda: Client(relay), sock=socket.socket(fileno=each), backlog=socket.SOMAXCONN
        )
        for each in descriptors
    ]
    print(flush=True)  # which tells the server that this is ready
    await has_ended.wait()
    loop.remove_reader(0)
    for listener in listeners:
        listener.close()
    shutil.rmtree(os.path.dirname(relay.paths[0]), ignore_errors=True)
    deadline = loop.time() + _GRACE_SECONDS
    while relay.clients and loop.time() < deadline:  # their last responses are on the way
        await asyncio.sleep(0.01)


def main(
    paths: list[str], largest_message: int, descriptors: list[int], pem: list[str] | None
) -> None:
    """Run the relay.

    Args:
        paths: The Unix socket of each worker's Flight server.
        largest_message: The size limit of one message, in bytes.
        descriptors: The listening sockets, inherited from the server.
        pem: For TLS, the files of the certificate and of its private key.
    """
    with suppress(ValueError, OSError):  # each connection takes two descriptors
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
    tls = None
    if pem:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(pem[0], pem[1])
        tls.set_alpn_protocols(["h2"])
    asyncio.run(_serve(Relay(paths, largest_message, tls), descriptors))
