"""A thread for optional work, which no statement waits for."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress

from skipstone.store.interrupts import InterruptibleCall


class BackgroundThread:
    """Runs one piece of work at a time, as a call that can be interrupted."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._running: tuple[threading.Thread, InterruptibleCall] | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def start(self, work: Callable[[], None]) -> None:
        """Start the work, unless some is running already."""
        with self._lock:
            if not (self._is_closed or (self._running and self._running[0].is_alive())):
                call = InterruptibleCall()
                thread = threading.Thread(
                    target=_run, args=(call, work), name=self._name, daemon=True
                )
                with suppress(RuntimeError):  # the system has no thread to spare
                    thread.start()
                    self._running = thread, call

    def stop(self) -> None:
        """Interrupt the work, and wait for it. A DuckDB that ran on could crash Python's exit."""
        if running := self._running:
            running[1].interrupt()
            if running[0] is not threading.current_thread():  # as it is, if it collects garbage
                running[0].join()

    def close(self) -> None:
        self._is_closed = True
        self.stop()


def _run(call: InterruptibleCall, work: Callable[[], None]) -> None:
    with call:
        work()
