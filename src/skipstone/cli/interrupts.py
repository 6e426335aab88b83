"""Makes Ctrl-C, or SIGTERM, stop a running query without delay.

DuckDB looks for signals only between tasks, and one task can last as long as the whole query. So
a thread listens for the signal, and interrupts the engine.
"""

import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from skipstone.client.connection import Connection


@contextmanager
def interruptible(db: Connection) -> Iterator[None]:
    """Interrupt the connection at each SIGINT or SIGTERM, for as long as the context lasts."""
    listener, alarm = socket.socketpair()
    alarm.setblocking(False)

    def listen() -> None:
        while signals := listener.recv(64):
            if signal.SIGINT in signals or signal.SIGTERM in signals:
                db.interrupt()

    thread = threading.Thread(target=listen, daemon=True)
    thread.start()
    previous = signal.set_wakeup_fd(alarm.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        alarm.close()
        thread.join()
        listener.close()
