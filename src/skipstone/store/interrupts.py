"""Interrupts a call into Skipstone from another thread, whichever of its steps it has reached.

A statement is many DuckDB queries, with Python and waits between them, and DuckDB forgets an
interruption that comes between two queries. So an interrupted call stays interrupted: each later
step refuses to start, as does the commit.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from skipstone.errors import Error, OperationalError

_REPEAT_SECONDS = 0.02

_current: ContextVar[InterruptibleCall | None] = ContextVar("call", default=None)


class InterruptibleCall:
    """A context around one call into Skipstone, all of which one `interrupt` stops.

    A thread that helps with the call must run in a copy of the caller's `contextvars`.
    """

    def __init__(self) -> None:
        self.is_interrupted = False
        self._stoppers: dict[Stoppable, Callable[[], object]] = {}
        self._lock = threading.RLock()  # a signal handler may interrupt its own thread

    def __enter__(self) -> InterruptibleCall:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        self._stoppers.clear()  # Ctrl-C may have kept a step from ending properly

    def interrupt(self) -> None:
        """Stop the running steps, and refuse all later ones. Any thread may call this."""
        was_interrupted, self.is_interrupted = self.is_interrupted, True
        if not was_interrupted and self._stop():
            threading.Thread(target=self._keep_stopping, daemon=True).start()

    def _stop(self) -> bool:
        """Tell the running steps to stop. Return False if there are none."""
        with self._lock:  # or a finished step's cursor might be stopped in another's hands
            for stop in self._stoppers.copy().values():
                with suppress(Error):
                    stop()
            return bool(self._stoppers)

    def _keep_stopping(self) -> None:
        """Repeat `_stop` until all steps have ended. One that was just starting may miss it."""
        time.sleep(_REPEAT_SECONDS)
        while self._stop():
            time.sleep(_REPEAT_SECONDS)


class Stoppable:
    """A context around one step of the current call, such as a DuckDB query.

    Entering it raises if the call has been interrupted.

    Args:
        stop: Makes the running step fail. It may be called repeatedly, from another thread.
    """

    def __init__(self, stop: Callable[[], object]) -> None:
        self._stop, self._call = stop, _current.get()

    def __enter__(self) -> None:
        if call := self._call:
            with call._lock:
                check_interrupt()
                call._stoppers[self] = self._stop

    def __exit__(self, *_: object) -> None:
        if call := self._call:
            with call._lock:
                call._stoppers.pop(self, None)


def is_interrupted() -> bool:
    """Whether the current call has been interrupted."""
    return (call := _current.get()) is not None and call.is_interrupted


def check_interrupt() -> None:
    if is_interrupted():
        raise OperationalError("INTERRUPT Error: Interrupted!")


@contextmanager
def time_limit(seconds: float) -> Iterator[InterruptibleCall]:
    """Interrupt the body after so many seconds, but not the call that it is a part of."""
    body = InterruptibleCall()
    timer = threading.Timer(seconds, body.interrupt)
    timer.daemon = True
    with Stoppable(body.interrupt), body:
        timer.start()
        try:
            yield body
        finally:
            timer.cancel()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Shield short work that must not be skipped, such as clearing up, from an interruption."""
    with InterruptibleCall():
        yield
