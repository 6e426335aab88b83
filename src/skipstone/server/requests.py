"""Work that needs an engine, and the thread that stops it when it is overdue or cancelled."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from skipstone.errors import OperationalError
from skipstone.server import metrics
from skipstone.server.limits import Limits
from skipstone.server.memory import MemoryLimit
from skipstone.store.interrupts import InterruptibleCall

IsCancelled = Callable[[], bool]

_TICK_SECONDS = 0.05


class CancelledError(OperationalError):
    pass


class TimeLimitError(OperationalError):
    pass


class StoppingError(OperationalError):
    def __init__(self) -> None:
        super().__init__("The server is stopping.")


class Request:
    """It waits for its turn, and then runs. Each of the two may take the time limit.

    `seconds` are those that earlier requests have spent on the same statement.
    """

    def __init__(self, limit: float, is_cancelled: IsCancelled, seconds: float = 0) -> None:
        self.verdict: OperationalError | None = None
        self.notices: list[str] = []
        self._limit, self._is_cancelled, self._spent = limit, is_cancelled, seconds
        self._deadline = time.monotonic() + limit
        self._is_running = False

    @property
    def elapsed(self) -> float:
        return self._limit - (self._deadline - time.monotonic())

    def start(self) -> None:
        self._deadline, self._is_running = time.monotonic() + self._limit - self._spent, True

    def must_stop(self) -> bool:
        if self.verdict is None and self._is_cancelled():
            self.verdict = CancelledError("The statement was cancelled.")
        elif self.verdict is None and time.monotonic() > self._deadline:
            what = "ran" if self._is_running else "waited for its turn"
            self.verdict = TimeLimitError(
                f"The statement {what} for longer than the server's limit of {self._limit:g} s."
            )
        return self.verdict is not None

    @contextmanager
    def holding(self, lock: threading.Semaphore | threading.Lock) -> Iterator[None]:
        if not lock.acquire(blocking=False):
            with metrics.WAITING.track_inprogress():
                while not lock.acquire(timeout=4 * _TICK_SECONDS):
                    if self.must_stop() and self.verdict:
                        raise self.verdict
        try:
            yield
        finally:
            lock.release()


class Watchdog:
    """A thread that interrupts the requests which are overdue or cancelled."""

    def __init__(self, limits: Limits) -> None:
        self.is_closing = False
        self.ceiling = MemoryLimit(limits.memory)
        self._running: dict[Request, InterruptibleCall] = {}
        self._lock = threading.Lock()
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        metrics.RUNNING.set_function(lambda: len(self._running))

    @contextmanager
    def watching(self, request: Request) -> Iterator[None]:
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
            if isinstance(error, MemoryError) or "Out of Memory" in str(error):
                self.ceiling.recover()
                raise OperationalError(
                    "Out of memory: the statement needs more than the server allows."
                ) from None
            if request.verdict:
                outcome = "timeout" if isinstance(request.verdict, TimeLimitError) else "cancelled"
                raise request.verdict from None
            raise
        finally:
            with self._lock:
                del self._running[request]
            metrics.REQUEST_SECONDS.observe(time.perf_counter() - started)
            metrics.REQUESTS.labels(outcome).inc()

    def close(self, patience: float) -> None:
        """No request starts any more. After so many seconds, the running ones are stopped."""
        self.is_closing = True
        self._wait(patience)
        with self._lock:
            for request in self._running:
                request.verdict = StoppingError()
        self._wait(patience)
        self._is_closed.set()
        self._thread.join()
        self.ceiling.lift()

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._running and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)

    def _watch(self) -> None:
        while not self._is_closed.wait(_TICK_SECONDS):
            with suppress(MemoryError):
                self.ceiling.adjust()
                with self._lock:
                    for request, call in self._running.items():
                        if request.must_stop():
                            call.interrupt()
