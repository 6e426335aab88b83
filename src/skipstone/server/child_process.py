"""A process of the server that is started again whenever it dies."""

from __future__ import annotations

import logging
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

_log = logging.getLogger("skipstone.server")
_RESTART_SECONDS = 1


class ChildProcess:
    """A supervised process. It is to end when its standard input closes, as it does if this dies.

    It writes one line to its standard output once it is ready.

    Args:
        title: What the log calls it.
        sockets: The listening sockets that it inherits. They stay open while it is replaced.
        input: What it first reads from its standard input.
        on_exit: Is given the process id of each process that has ended.
    """

    def __init__(
        self,
        title: str,
        command: Sequence[str],
        sockets: Sequence[socket.socket],
        input: bytes = b"",
        environment: Mapping[str, str] | None = None,
        on_exit: Callable[[int], object] = lambda _: None,
    ) -> None:
        self._title, self._command, self._input = title, command, input
        self._sockets, self._environment, self._on_exit = sockets, environment, on_exit
        self._is_stopping, self._lock = threading.Event(), threading.Lock()
        self._process = self._start()

    def supervise(self) -> bool:
        """Wait until the process is ready, and from then on keep it running. False if it failed."""
        assert self._process.stdout is not None
        if is_ready := bool(self._process.stdout.readline()):
            threading.Thread(target=self._keep_running, daemon=True).start()
        return is_ready

    def ask_to_stop(self) -> None:
        """Send a last line, by which the process tells this from the server's death."""
        with self._lock, suppress(OSError):
            self._is_stopping.set()
            assert self._process.stdin is not None
            with self._process.stdin as pipe:
                pipe.write(b"\n")

    def wait(self, seconds: float) -> None:
        """Wait for the end of a process that was asked to stop. After `seconds`, kill it."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self._process.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        # In its own process session, so that it outlasts Ctrl-C, as running statements do.
        process = subprocess.Popen(
            self._command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
            pass_fds=[each.fileno() for each in self._sockets], env=self._environment,
            start_new_session=True,
        )  # fmt: skip
        assert process.stdin is not None
        process.stdin.write(self._input)
        return process

    def _keep_running(self) -> None:
        while True:
            cause: object = f"exit status {self._process.wait()}"
            self._on_exit(self._process.pid)
            if self._is_stopping.wait(_RESTART_SECONDS):
                return
            with self._lock:
                if self._is_stopping.is_set():
                    return
                try:
                    self._process = self._start()
                except OSError as error:
                    cause = error
            _log.warning("%s has ended (%s), and starts again.", self._title, cause)
