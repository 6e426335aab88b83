"""TPC-H on warehouses of workers with one thread each, and a model of larger ones."""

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
from cases.tpch import TABLES, texts_in

MODELLED = (8, 16, 32, 64, 128)

_RUNS = 3
_BYTES_A_SECOND = 1.25e9 / 8  # a worker's share of 10 Gbit/s, with 8 workers on a machine
_SLOWED, _PERIOD_SECONDS = 10, 0.1


class Run(NamedTuple):
    """`work` is the workers' seconds, and `cpu` the coordinator's."""

    seconds: float
    work: float
    cpu: float
    tasks: int
    scanned: int
    sent: int
    received: int


class Tpch:
    def __init__(self, sources: Path, queries: Path, work: Path) -> None:
        self.queries = texts_in(queries)
        self.db = skipstone.connect(work / "lake", threads=2, cache_dir=work / "cache")
        for table in TABLES:
            self.db.load(table, data.table(sources, 10, table))
        self.files = len(self.db.sql("SHOW FILES FROM lineitem").fetchall())
        for size in ("xsmall", "small", "medium"):
            self.db.sql(f"CREATE WAREHOUSE {size} WITH (size = '{size}')")

    def times(self, query: str) -> tuple[float, float, float]:
        """In the process, on one worker and on two."""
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
        here, one, two = (statistics.median(each[1:]) for each in times.values())
        return here, one, two

    def analysed(self, query: str, warehouse: str) -> Run:
        self._use(warehouse)
        started, cpu = time.perf_counter(), time.process_time()
        found = report(self.db, query)
        seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
        assert found.is_distributed
        text = found.text.replace(",", "")
        work = sum(map(float, re.findall(r"tasks [0-9]+ ([0-9.]+) ms", text))) / 1000
        tasks = sum(map(int, re.findall(r"tasks ([0-9]+)", text)))
        sizes = re.findall(r"(?:scanned|by workers|by the coordinator) ([0-9]+)", text)
        return Run(seconds, work, cpu, tasks, *map(int, sizes))

    def with_a_slow_worker(self) -> tuple[float, float]:
        """Q1 on four workers, with stealing and without."""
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
        """In the process, and on two workers."""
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
    def pause_and_resume() -> None:
        while not is_over.wait(_PERIOD_SECONDS / _SLOWED):
            os.kill(process, signal.SIGSTOP)
            time.sleep(_PERIOD_SECONDS * (1 - 1 / _SLOWED))
            os.kill(process, signal.SIGCONT)

    is_over, thread = threading.Event(), threading.Thread(target=pause_and_resume)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def modelled(runs: Sequence[tuple[Run, Run]], files: int, workers: int, scale: int) -> list[float]:
    """Each query's seconds on `scale` times the data, from its runs on one worker and on two."""
    per_task = sum(b.cpu - a.cpu for a, b in runs) / sum(b.tasks - a.tasks for a, b in runs)

    def seconds(one: Run, two: Run) -> float:
        repeated = max(0, two.work - one.work)
        divided = (one.work - repeated) * math.ceil(files * scale / workers) / files
        network = scale * two.sent / workers / _BYTES_A_SECOND
        dispatch = per_task * two.tasks * min(workers, files * scale) / 2
        on_workers = divided + min(scale * repeated, divided) + network
        return one.seconds - one.work + max(dispatch, on_workers)

    return [seconds(*each) for each in runs]


def cache_hits(sources: Path, query: str, work: Path) -> tuple[float, float, int]:
    """The shares of a second run on four workers and of the first on eight, and the files."""
    servers.stay_on_loopback()
    with closing(servers.Moto()) as moto:
        place = {"catalog": f"sqlite:///{work}/s3.db", "storage_options": moto.options()}
        with skipstone.connect(f"s3://{moto.new_bucket()}", cache_dir=work / "s3", **place) as db:
            rows = f"FROM '{data.lineitem(sources, 1)}'"
            db.sql(f"CREATE TABLE lineitem WITH (file_rows = 16384) AS {rows}")
            db.sql("CREATE WAREHOUSE w WITH (size = 'medium'); USE WAREHOUSE w")
            _, second = report(db, query), report(db, query)
            db.sql("ALTER WAREHOUSE w SET (size = 'large')")
            grown = report(db, query)
            db.sql("DROP WAREHOUSE w")
    files = sum(second.files)
    return sum(second.hits) / files, sum(grown.hits) / files, files
