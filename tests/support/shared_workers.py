"""Ray workers that many tests share, and helpers for tests of distributed execution.

The workers are shared because one takes seconds to start.
"""

import os
import re
import signal
import time
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from servers import RayCluster

from skipstone import connect

SIZES = ("xsmall", "small", "medium")
# How rows meet: as small data does, or forced into the exchanges that large data would get.
EXCHANGE_MODES = ("gathered", "broadcast", "shuffled")


class Workers:
    """Keeps the workers of the warehouse `shared` running until `close`.

    Args:
        on_nodes: Whether to start a cluster of two nodes for them, and name it in RAY_ADDRESS.
    """

    def __init__(self, folder, on_nodes):
        self._stack = ExitStack()
        if on_nodes:
            cluster = self._stack.enter_context(closing(RayCluster(nodes=2, cpus=4)))
            os.environ |= cluster.environment
        keeper = self._stack.enter_context(connect(folder / "lake", cache_dir=folder / "cache"))
        self.use(keeper).sql("ALTER WAREHOUSE shared RESUME")

    def use(self, db, size="small"):
        """Make the connection distribute all that it can to the shared workers, and return it.

        Ray knows a worker by its warehouse's id, so the warehouse gets the same id in every lake.
        """
        with patch("skipstone.statements.admin.warehouses.new_id", lambda: "5" * 32):
            db.sql(f"CREATE WAREHOUSE IF NOT EXISTS shared WITH (size = '{size}')")
        db.sql("USE WAREHOUSE shared; SET distribute = 'always'")
        return db

    def close(self):
        self._stack.close()


def kill_workers(monkeypatch, is_due):
    """From now on, kill a worker just after it gets a task, whenever `is_due` says so.

    Returns the list to which the killed process ids are added.

    Args:
        is_due: Called with the task and the number of workers killed so far.
    """
    from skipstone.cluster.scheduling.job import Job

    send, killed = Job._send, []

    def send_and_kill(job, worker, task):
        outputs, process = send(job, worker, task), job.status(worker).process
        if process not in killed and is_due(task, len(killed)):
            killed.append(process)
            os.kill(process, signal.SIGKILL)
        return outputs

    monkeypatch.setattr(Job, "_send", send_and_kill)
    return killed


def is_alive(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until(test):
    """Wait until `test()` is true, and fail after a minute."""
    deadline = time.monotonic() + 60
    while not test():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def force_exchange_mode(monkeypatch, exchange_mode):
    """Lower the size thresholds, so that a few rows are exchanged as many would be."""
    if exchange_mode != "gathered":
        monkeypatch.setattr("skipstone.cluster.scheduling.exchange.SMALL_ROWS", 0)
    if exchange_mode == "shuffled":
        monkeypatch.setattr("skipstone.cluster.query.joins.BROADCAST_BYTES", 0)


def report(db, query):
    """Run EXPLAIN ANALYZE on the query, and return what it says of the warehouse.

    In the result, `processes`, `files`, `stolen` and `hits` are lists with a number for each
    worker. `is_distributed` says whether the workers did more than scan, and `text` is the whole
    output.
    """
    text = db.sql(f"EXPLAIN ANALYZE {query}").fetchall()[0][1]
    names = {"processes": "process", "files": "files", "stolen": "stolen", "hits": "cache hits"}
    lines = "\n".join(line for line in text.splitlines() if line.startswith("  worker "))
    figures = {
        name: [int(each) for each in re.findall(rf"{word} ([0-9]+)", lines)]
        for name, word in names.items()
    }
    is_distributed = bool(lines) and "only scanned" not in text
    return SimpleNamespace(text=text, is_distributed=is_distributed, **figures)
