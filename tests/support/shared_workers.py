"""Workers that the lakes of many tests share, since one takes seconds to start."""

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
REGIMES = ("gathered", "broadcast", "shuffled")


class Workers:
    """`on_nodes`, they are on a cluster of two that RAY_ADDRESS names."""

    def __init__(self, folder, on_nodes):
        self._stack = ExitStack()
        if on_nodes:
            cluster = self._stack.enter_context(closing(RayCluster(nodes=2, cpus=4)))
            os.environ |= cluster.environment
        keeper = self._stack.enter_context(connect(folder / "lake", cache_dir=folder / "cache"))
        self.use(keeper).sql("ALTER WAREHOUSE shared RESUME")

    def use(self, db, size="small"):
        """Ray knows a worker by its warehouse's id, and so all these warehouses get the same."""
        with patch("skipstone.statements.admin.warehouses.new_id", lambda: "5" * 32):
            db.sql(f"CREATE WAREHOUSE IF NOT EXISTS shared WITH (size = '{size}')")
        db.sql("USE WAREHOUSE shared; SET distribute = 'always'")
        return db

    def close(self):
        self._stack.close()


def kill_workers(monkeypatch, is_due):
    """Kills a worker that has just got a task for which `is_due` holds. Gives the processes."""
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
    deadline = time.monotonic() + 60
    while not test():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def set_regime(monkeypatch, regime):
    """Makes few rows take the ways that many would."""
    if regime != "gathered":
        monkeypatch.setattr("skipstone.cluster.scheduling.exchange.SMALL_ROWS", 0)
    if regime == "shuffled":
        monkeypatch.setattr("skipstone.cluster.query.joins.BROADCAST_BYTES", 0)


def report(db, query):
    """What EXPLAIN ANALYZE says of the warehouse, with a list over the workers for each figure."""
    text = db.sql(f"EXPLAIN ANALYZE {query}").fetchall()[0][1]
    names = {"processes": "process", "files": "files", "stolen": "stolen", "hits": "cache hits"}
    lines = "\n".join(line for line in text.splitlines() if line.startswith("  worker "))
    figures = {
        name: [int(each) for each in re.findall(rf"{word} ([0-9]+)", lines)]
        for name, word in names.items()
    }
    is_split = bool(lines) and "only scanned" not in text
    return SimpleNamespace(text=text, is_split=is_split, **figures)
