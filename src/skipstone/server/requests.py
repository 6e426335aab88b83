"""Requests, and the watchdog thread that stops those which are overdue or cancelled.

A *request* is one piece of work on a login's DuckDB, such as a statement or one batch of its
result. All the requests of one statement share one time limit.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from skipstone.engine.error_translation import OutOfMemoryError
from skipstone.errors import OperationalError
from skipstone.server import metrics
from skipstone.server.limits import Limits
from skipstone.server.memory import MemoryLimit
from skipstone.server.workers import SharedSemaphore, Worker
from skipstone.store.interrupts import InterruptibleCall

IsCancelled = Callable[[], bool]

_TICK_SECONDS = 0.05


class CancelledError(OperationalError):
    """The request was cancelled, or its login or its result is gone."""


class TimeLimitError(OperationalError):
    """The request waited, or ran, for longer than the server allows."""


class StoppingError(OperationalError):
    """The server is shutting down."""

    def __init__(self) -> None:
        super().__init__("The server is stopping.")


class Request:
    """One piece of work on a session's DuckDB, such as a statement or a batch of its result.

    It lives for one `with ServerSession.serving()` block. It first waits for its session and for a
    slot of its account, and then runs. The wait and the run may each take up to the time limit.

    Args:
        limit: The time limit, in seconds.
        is_cancelled: Polled, also from the watchdog's thread, to learn whether to stop.
        seconds: The time that earlier requests have spent on the same statement.

    Attributes:
        stop_reason: The error to raise, once the request has to stop.
        notices: The warnings that it has logged, for the user.
    """

    def __init__(self, limit: float, is_cancelled: IsCancelled, seconds: float = 0) -> None:
        self.stop_reason: OperationalError | None = None
        self.notices: list[str] = []
        self._limit, self._is_cancelled, self._spent = limit, is_cancelled, seconds
        self._deadline = time.monotonic() + limit
        self._is_running = False

    @property
    def elapsed(self) -> float:
        """The seconds that the statement has run, earlier requests included."""
        return self._limit - (self._deadline - time.monotonic())

    def start(self) -> None:
        """End the wait, and start the clock of the run."""
        self._deadline, self._is_running = time.monotonic() + self._limit - self._spent, True

    def must_stop(self) -> bool:
        """Whether the request is cancelled or overdue. If so, `stop_reason` is set."""
        if self.stop_reason is None and self._is_cancelled():
            self.stop_reason = CancelledError("The statement was cancelled.")
        elif self.stop_reason is None and time.monotonic() > self._deadline:
            what = "ran" if self._is_running else "waited for its turn"
            self.stop_reason = TimeLimitError(
                f"The statement {what} for longer than the server's limit of {self._limit:g} s."
            )
        return self.stop_reason is not None

    @contextmanager
    def acquiring(self, lock: SharedSemaphore | threading.Lock) -> Iterator[None]:
        """Hold a lock for a `with` block. Raise if the request must stop while waiting for it."""
        if not lock.acquire(blocking=False):
            with metrics.WAITING.track_inprogress():
                while not lock.acquire(timeout=4 * _TICK_SECONDS):
                    if self.must_stop() and self.stop_reason:
                        raise self.stop_reason
        try:
            yield
        finally:
            lock.release()


class Watchdog:
    """A thread that interrupts overdue and cancelled requests, and adjusts the memory limit."""

    def __init__(self, limits: Limits, worker: Worker) -> None:
        self.is_closing = False
        self.memory_limit = MemoryLimit(limits.memory, worker)
        self._running: dict[Request, InterruptibleCall] = {}
        self._lock = threading.Lock()
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    @contextmanager
    def watching(self, request: Request) -> Iterator[None]:
        """Run a `with` block as this request, and record its metrics.

        If the block fails after the request was told to stop, raise the reason for that instead.
        """
        with self._lock:
            if self.is_closing:
                raise StoppingError
            request.start()
            call = self._running[request] = InterruptibleCall()
        started, outcome = time.perf_counter(), "error"
        try:
            with call:
                yield
            outcome = "ok"
        except (Exception, KeyboardInterrupt) as error:
            is_out_of_memory = isinstance(error, MemoryError | OutOfMemoryError)
            if is_out_of_memory or self.memory_limit.is_tight:  # as after a runaway's timeout
                self.memory_limit.recover()
            if is_out_of_memory:
                raise OperationalError(
                    "Out of memory: the statement needs more than the server allows."
                ) from None
            if request.stop_reason:
                outcome = (
                    "timeout" if isinstance(request.stop_reason, TimeLimitError) else "cancelled"
                )
                raise request.stop_reason from None
            raise
        finally:
            with self._lock:
                del self._running[request]
            metrics.REQUEST_SECONDS.observe(time.perf_counter() - started)
            metrics.REQUESTS_BY_OUTCOME[outcome].inc()

    def close(self, grace_seconds: float) -> None:
        """Refuse new requests, give the running ones `grace_seconds`, and then stop them."""
        self.is_closing = True
        self._wait(grace_seconds)
        with self._lock:
            for request in self._running:
                request.stop_reason = StoppingError()
        self._wait(grace_seconds)
        self._is_closed.set()
        self._thread.join()
        self.memory_limit.restore()

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._running and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)

    def _watch(self) -> None:
        while not self._is_closed.wait(_TICK_SECONDS):
            with suppress(MemoryError):
                self.memory_limit.adjust()
                metrics.RUNNING.set(len(self._running))
                with self._lock:
                    for request, call in self._running.items():
                        if request.must_stop():
                            call.interrupt()
