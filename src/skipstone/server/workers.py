"""What the worker processes of one server share, through files in a private folder.

Locks on files are used, since the system frees them when a worker dies.
"""

from __future__ import annotations

import fcntl
import mmap
import os
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

_POLL_SECONDS = 0.001


@dataclass(frozen=True)
class Worker:
    """One of the `count` processes that serve a lake. The first has the `number` 0."""

    folder: str
    number: int
    count: int

    def socket_path(self, protocol: str, number: int) -> str:
        """Return the Unix socket at which a worker takes the other processes' calls."""
        return f"{self.folder}/{protocol}-{number}"

    def listen(self, protocol: str) -> socket.socket:
        with suppress(FileNotFoundError):  # the worker before this one has left it
            os.unlink(path := self.socket_path(protocol, self.number))
        return socket.create_server(path, family=socket.AF_UNIX)

    def semaphore(self, name: str, count: int) -> SharedSemaphore:
        """Return a semaphore of the whole server. A process must make each only once."""
        return SharedSemaphore(f"{self.folder}/{name}", count, count // self.count, self.number)

    def share_memory_use(self, size: int) -> int:
        """Tell the others how many bytes this worker uses, and return how many all do."""
        self._board[self.count + self.number] = size
        return sum(self._board[self.count :])

    def process_ids(self) -> list[int]:
        """Return the process ids of the workers that have started."""
        return list(filter(None, self._board[: self.count]))

    @cached_property
    def _board(self) -> memoryview:
        """Numbers in shared memory: each worker's process id, and then each one's bytes."""
        with open(f"{self.folder}/board", "a+b") as file:
            file.truncate(16 * self.count)
            board = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        board[self.number] = os.getpid()
        return board


class SharedSemaphore:
    """A semaphore across processes. Each of its `count` permits is a lock on one byte of a file.

    Whoever waits for a permit holds a *turnstile*, which a process must pass once it has its
    `share`. Otherwise a busy one would take each permit again before another could see it free.
    """

    def __init__(self, path: str, count: int, share: int, worker: int) -> None:
        self._permits, self._turnstile = (
            os.open(each, os.O_RDWR | os.O_CREAT, 0o600) for each in (path, f"{path}.turnstile")
        )
        self._count, self._share, self._held = count, share, set[int]()
        self._first = share * worker  # where the others look last
        self._queue, self._released = threading.Lock(), threading.Condition()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        """Take a permit, as with `threading.Lock`. The turnstile may add another's timeout."""
        with self._released:
            if len(self._held) < self._share and self._take_free():
                return True
        deadline = time.monotonic() + (timeout if timeout >= 0 else float("inf"))
        if not self._queue.acquire(blocking, timeout):
            return False
        try:
            fcntl.flock(self._turnstile, fcntl.LOCK_EX | fcntl.LOCK_NB * (not blocking))
            with self._released:
                while not self._take_free():
                    if not blocking or time.monotonic() > deadline:
                        return False
                    self._released.wait(_POLL_SECONDS)  # another process cannot wake this one
            return True
        except BlockingIOError:
            return False
        finally:
            fcntl.flock(self._turnstile, fcntl.LOCK_UN)
            self._queue.release()

    def release(self) -> None:
        with self._released:
            fcntl.lockf(self._permits, fcntl.LOCK_UN, 1, self._held.pop())
            self._released.notify()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def __del__(self) -> None:
        os.close(self._permits)
        os.close(self._turnstile)

    def _take_free(self) -> bool:
        for number in chain(range(self._first, self._count), range(self._first)):
            if number not in self._held:
                try:
                    fcntl.lockf(self._permits, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
                except (BlockingIOError, PermissionError):
                    continue
                self._held.add(number)
                return True
        return False
