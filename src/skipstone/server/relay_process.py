"""Opens Flight's public port, and supervises the relay process that serves it.

The relay is a proxy that refuses oversized messages before they reach the Flight server. The
`relay` package explains why it is needed.
"""

from __future__ import annotations

import errno
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

_log = logging.getLogger("skipstone.server")
_LONGEST_FOLDER = 64  # the path of a socket may have about 100 bytes
_RESTART_SECONDS = 1
# The relay is imported as a top-level package, since `skipstone` would import DuckDB and PyArrow.
_START = (
    "import json, sys; sys.path.append(sys.argv[1]); "
    "from relay.main import main; main(**json.loads(sys.argv[2]))"
)
_STOP_SECONDS = 3


class RelayProcess:
    """The server's handle on the relay, which it restarts whenever that dies.

    The port is open as soon as this is made, and stays open across restarts.

    Attributes:
        path: The Unix socket to which the relay forwards calls. Only the operating-system user who
            runs the server can reach it.
    """

    def __init__(
        self, host: str, port: int, tls: tuple[Path, Path] | None, largest_message: int
    ) -> None:
        self._sockets = _listen(host, port)
        self.port: int = self._sockets[0].getsockname()[1]
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER
        self._folder = tempfile.mkdtemp(prefix="skipstone-", dir=None if is_short else "/tmp")
        self.path = f"{self._folder}/flight"
        self._descriptors = [each.fileno() for each in self._sockets]
        self._arguments = {
            "path": self.path,
            "largest_message": largest_message,
            "descriptors": self._descriptors,
            "pem": tls and list(map(os.path.abspath, tls)),
        }
        self._is_closed, self._lock = threading.Event(), threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Start the relay. Call this once the Flight server listens at `path`."""
        threading.Thread(target=self._keep_running, daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._is_closed.set()
        for each in self._sockets:
            each.close()
        if (process := self._process) and process.stdin:
            process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _keep_running(self) -> None:
        folder, arguments = os.path.dirname(__file__), json.dumps(self._arguments)
        command = [sys.executable, "-I", "-S", "-c", _START, folder, arguments]
        while True:
            try:
                with self._lock:
                    if self._is_closed.is_set():
                        return
                    # In its own process session, so that it outlasts Ctrl-C, as running calls do.
                    self._process = subprocess.Popen(
                        command, stdin=subprocess.PIPE, pass_fds=self._descriptors,
                        start_new_session=True,
                    )  # fmt: skip
                cause: object = f"exit status {self._process.wait()}"
            except OSError as error:
                cause = error
            if not self._is_closed.wait(_RESTART_SECONDS):
                _log.warning("The relay of Flight SQL has ended (%s), and starts again.", cause)


def _listen(host: str, port: int) -> list[socket.socket]:
    """Return a listening socket for each local address of the host, all on the same port."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys((family, address) for family, *_, address in found))
    sockets: list[socket.socket] = []
    with ExitStack() as stack:
        for family, address in addresses:
            try:
                listener = socket.create_server(
                    (address[0], port, *address[2:]), family=family, backlog=socket.SOMAXCONN,
                    dualstack_ipv6=host == "::",
                )  # fmt: skip
            except OSError as error:
                if error.errno == errno.EADDRINUSE or (not sockets and address == addresses[-1][1]):
                    raise
                continue
            sockets.append(stack.enter_context(listener))
            port = listener.getsockname()[1]
        stack.pop_all()
    return sockets
