"""TPC-H on warehouses whose workers have one thread each, and a model of larger warehouses."""

import math
import os
import re
import signal
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import servers
from harness import data
from oracle import comparable
from shared_workers import report

import skipstone
from cases.tpch import TABLES, read_queries

MODELLED_WORKERS = (8, 16, 32, 64, 128)

_RUNS = 3
_BYTES_PER_SECOND = 1.25e9 / 8  # a worker's share of 10 Gbit/s, with 8 workers on a machine
_SLOWDOWN, _PERIOD_SECONDS = 10, 0.1


class QueryProfile(NamedTuple):
    """What one run of a query cost on a warehouse.

    Attributes:
        seconds: The elapsed time.
        work: The seconds of all the workers' tasks together.
        cpu: The coordinator's CPU seconds.
        tasks: The number of tasks.
        scanned: The bytes of Parquet that were scanned.
        sent: The bytes that the workers sent.
        received: The bytes that the coordinator received.
    """

    seconds: float
    work: float
    cpu: float
    tasks: int
    scanned: int
    sent: int
    received: int


class WarehouseTpch:
    """A local lake with TPC-H at SF10 and no index, and warehouses of one, two and four workers."""

    def __init__(self, sources: Path, queries: Path, work: Path) -> None:
        self.queries = read_queries(queries)
        self.db = skipstone.connect(work / "lake", threads=2, cache_dir=work / "cache")
        for table in TABLES:
            self.db.load(table, data.table(sources, 10, table))
        self.files = len(self.db.sql("SHOW FILES FROM lineitem").fetchall())
        for size in ("xsmall", "small", "medium"):
            self.db.sql(f"CREATE WAREHOUSE {size} WITH (size = '{size}')")

    def times(self, query: str) -> tuple[float, float, float]:
        """Return the query's median seconds in this process, on one worker and on two."""
        times: dict[str | None, list[float]] = {None: [], "xsmall": [], "small": []}
        answers = set()
        for _ in range(1 + _RUNS):
            for name, each in times.items():
                self._use(name)
                started = time.perf_counter()
                rows = self.db.sql(query).fetchall()
                each.append(time.perf_counter() - started)
                answers.add(tuple(comparable(rows, ordered=True, digits=10)))
        assert len(answers) == 1, query
        in_process, one, two = (statistics.median(each[1:]) for each in times.values())
        return in_process, one, two

    def profile(self, query: str, warehouse: str) -> QueryProfile:
        """Run the query on a warehouse under EXPLAIN ANALYZE, and return what it cost."""
        self._use(warehouse)
        started, cpu = time.perf_counter(), time.process_time()
        found = report(self.db, query)
        seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
        assert found.is_distributed
        text = found.text.replace(",", "")
        work = sum(map(float, re.findall(r"tasks [0-9]+ ([0-9.]+) ms", text))) / 1000
        tasks = sum(map(int, re.findall(r"tasks ([0-9]+)", text)))
        sizes = re.findall(r"(?:scanned|by workers|by the coordinator) ([0-9]+)", text)
        return QueryProfile(seconds, work, cpu, tasks, *map(int, sizes))

    def slow_worker_times(self) -> tuple[float, float]:
        """Return Q1's median seconds with stealing and without, if one of 4 workers is slow."""
        self._use("medium")
        times: dict[str, list[float]] = {"true": [], "false": []}
        with _slowed(report(self.db, self.queries[0]).processes[0]):
            for _ in range(_RUNS):
                for value, each in times.items():
                    started = time.perf_counter()
                    self.db.sql(f"SET steal_files = {value}; {self.queries[0]}").fetchall()
                    each.append(time.perf_counter() - started)
        self.db.sql("RESET steal_files")
        return statistics.median(times["true"]), statistics.median(times["false"])

    def index_times(self) -> tuple[float, float]:
        """Return the seconds to build a copy of `orders` in this process, and on two workers."""
        times = []
        for name in (None, "small"):
            self._use(name)
            started = time.perf_counter()
            self.db.sql("CREATE INDEX by_customer ON orders (o_custkey)")
            times.append(time.perf_counter() - started)
            self.db.sql("DROP INDEX by_customer")
        return times[0], times[1]

    def _use(self, name: str | None) -> None:
        self.db.sql(f"USE WAREHOUSE {name}" if name else "RESET warehouse")


@contextmanager
def _slowed(process: int) -> Iterator[None]:
    """Slow a process down tenfold, by stopping it for 90 ms of every 100."""

    def pause_and_resume() -> None:
        while not is_over.wait(_PERIOD_SECONDS / _SLOWDOWN):
            os.kill(process, signal.SIGSTOP)
            time.sleep(_PERIOD_SECONDS * (1 - 1 / _SLOWDOWN))
            os.kill(process, signal.SIGCONT)

    is_over, thread = threading.Event(), threading.Thread(target=pause_and_resume)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def modelled_seconds(
    runs: Sequence[tuple[QueryProfile, QueryProfile]], files: int, workers: int, scale: int
) -> list[float]:
    """Return an estimate of each query's seconds on `workers` workers and `scale` times the data.

    docs/operations/benchmarks.md explains the model's terms and assumptions.

    Args:
        runs: Each query's profiles on one worker and on two.
        files: The number of files of `lineitem` in those runs, which are the units of divided work.
    """
    per_task = sum(b.cpu - a.cpu for a, b in runs) / sum(b.tasks - a.tasks for a, b in runs)

    def seconds(one: QueryProfile, two: QueryProfile) -> float:
        repeated = max(0, two.work - one.work)
        divided = (one.work - repeated) * math.ceil(files * scale / workers) / files
        network = scale * two.sent / workers / _BYTES_PER_SECOND
        dispatch = per_task * two.tasks * min(workers, files * scale) / 2
        on_workers = divided + min(scale * repeated, divided) + network
        return one.seconds - one.work + max(dispatch, on_workers)

    return [seconds(*each) for each in runs]


def cache_hits(sources: Path, query: str, work: Path) -> tuple[float, float, int]:
    """Measure the workers' cache hits for a query on `lineitem` in S3.

    Returns the hit rate of a second run on four workers, that of the first run after growing to
    eight, and the number of files.
    """
    servers.stay_on_loopback()
    with closing(servers.Moto()) as moto:
        options = {"catalog": f"sqlite:///{work}/s3.db", "storage_options": moto.options()}
        with skipstone.connect(f"s3://{moto.new_bucket()}", cache_dir=work / "s3", **options) as db:
            rows = f"FROM '{data.lineitem(sources, 1)}'"
            db.sql(f"CREATE TABLE lineitem WITH (file_rows = 16384) AS {rows}")
            db.sql("CREATE WAREHOUSE w WITH (size = 'medium'); USE WAREHOUSE w")
            _, second = report(db, query), report(db, query)
            db.sql("ALTER WAREHOUSE w SET (size = 'large')")
            grown = report(db, query)
            db.sql("DROP WAREHOUSE w")
    files = sum(second.files)
    return sum(second.hits) / files, sum(grown.hits) / files, files
