"""The entry point of a worker process of `skipstone serve`, which only the supervisor starts."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import threading
from contextlib import closing

from skipstone.cli.serve import catch_stop_signals, log_server_messages
from skipstone.server.listeners import Listeners
from skipstone.server.service import Service
from skipstone.server.supervisor import WorkerSetup


def _follow_supervisor() -> None:
    """Stop in good order if the supervisor sends a line, and at once if it has died."""
    if not os.read(sys.stdin.fileno(), 1):
        os._exit(1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as pipe:
        setup: WorkerSetup = pickle.load(pipe)
    log_server_messages()
    wait = catch_stop_signals()
    threading.Thread(target=_follow_supervisor, daemon=True).start()
    with closing(Service(setup.options, setup.limits, setup.worker)) as service:
        listeners = Listeners(service, setup)
        print(flush=True)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody reads the pipe any more
        wait()
    listeners.close()
    os._exit(0)  # the lake is safely closed, and a normal exit would wait for a stalled call


if __name__ == "__main__":
    main()
