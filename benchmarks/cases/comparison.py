"""The comparison of all systems on the query classes a to e, at rest and under upserts.

Each system runs in a process of its own, so that its memory can be measured.
"""

import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context
from operator import methodcaller
from pathlib import Path

import pyarrow as pa
from harness.tables import Table, lineitem_table
from harness.timing import AnswerChecker, time_classes, time_queries, timed_run
from harness.workload import ALL_CLASSES, CLASSES, KEY, RUNS, queries
from systems.base import Adapter
from systems.chdb import Chdb
from systems.deltalake import DeltaSourceOrder, DeltaZOrder
from systems.duckdb import DuckDbArt, DuckDbParquet, DuckDbTable, open_duckdb
from systems.lance import Lance
from systems.skipstone import Skipstone

from cases.builds import peak_resident_bytes

SYSTEMS = (
    Skipstone,
    DuckDbArt,
    Chdb,
    DuckDbTable,
    Lance,
    DeltaSourceOrder,
    DeltaZOrder,
    DuckDbParquet,
)

# No other system is the fastest in any of the classes a to d.
FASTEST = (Skipstone, DuckDbArt, Chdb, DuckDbTable, Lance)

_WARM_UP_QUERIES, _WARM_UP_SECONDS = 1000, 5  # For each class, whichever ends first.
_ROUNDS = 10
_QUERIES_PER_ROUND = 10
_SECONDS_PER_CLASS = 1.5  # In one round. A slower class is cut short, and has fewer queries.
_ROWS_PER_UPSERT = 10_000

_adapter_of_process: list[Adapter] = []  # In a child process, its one adapter.


class SystemProcess:
    """A system that is built by one child process, and then opened and queried by another.

    So the peak memory of the build and that of the queries are measured separately.

    Args:
        stack: Ends the second process when it closes.
    """

    def __init__(
        self, adapter: type[Adapter], stack: ExitStack, table: Table, folder: Path
    ) -> None:
        self.name = adapter.name
        with ProcessPoolExecutor(1, get_context("spawn")) as builder:
            self.build_seconds = builder.submit(_open, adapter, table, folder).result()
            self.build_peak = builder.submit(peak_resident_bytes).result()
        self._pool = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
        self._pool.submit(_open, adapter, table, folder).result()

    def call(self, function: Callable, *arguments: object):
        """Return `function(adapter, *arguments)`, as called in the system's process."""
        return self._pool.submit(_call, function, *arguments).result()

    def time(self, batch: list) -> list[tuple[float, list[tuple]]]:
        return self.call(time_queries, batch)

    def costs(self) -> dict[str, float]:
        return {
            "disk MB": self.call(methodcaller("disk_bytes")) / 1e6,
            "build s": self.build_seconds,
            "build MB": self.build_peak / 1e6,
        } | self.memory()

    def memory(self) -> dict[str, float]:
        return {"query MB": self._pool.submit(peak_resident_bytes).result() / 1e6}


def time_at_rest(source: Path, folder: Path, scale: int, runs: int) -> dict[str, dict[str, float]]:
    """Return, by system, the median milliseconds of each class, their "mean", and its costs."""
    results, answers = {}, AnswerChecker()
    for adapters in _concurrent_groups(SYSTEMS, scale):
        with _system_processes(adapters, lineitem_table(source), folder) as systems:
            times = time_classes(systems, scale, runs, ALL_CLASSES, SystemProcess.time, answers)
            results |= {each.name: times[each.name] | each.costs() for each in systems}
    return results


def time_under_upserts(source: Path, folder: Path, scale: int) -> dict[str, dict[str, float]]:
    """Return, by system, the mean milliseconds of each class and of an upsert, and its costs.

    A round is one upsert and then a few queries of each class. The first round is a warm-up. The
    geometric "mean" charges each query with an equal share of its round's upsert.
    """
    results, answers, batches = {}, AnswerChecker(), list(_upsert_batches(source, _ROUNDS + 1))
    writable = [adapter for adapter in SYSTEMS if adapter.takes_upserts]
    for adapters in _concurrent_groups(writable, scale):
        with _system_processes(adapters, lineitem_table(source, is_keyed=True), folder) as systems:
            for system, spent in _time_rounds(systems, batches, scale, answers, ALL_CLASSES):
                results[system.name] = _means_with_upsert_share(spent) | system.costs()
    return results


def time_steadily(
    source: Path, folder: Path, scale: int
) -> tuple[dict[str, dict[str, float]], dict[str, dict[str, float]]]:
    """Return the classes a to d after a warm-up: their medians at rest, and means under upserts."""
    at_rest, changing, answers = {}, {}, AnswerChecker()
    batches = list(_upsert_batches(source, _ROUNDS + 1))
    for adapters in _concurrent_groups(FASTEST, scale):
        with _system_processes(adapters, lineitem_table(source), folder) as systems:
            _warm_up(systems, scale)
            times = time_classes(systems, scale, RUNS[1], CLASSES, SystemProcess.time, answers)
            at_rest |= {each.name: times[each.name] | each.memory() for each in systems}
        # With FINAL, chdb is never the fastest. Nor is Lance, whose indexes fall behind.
        adapters = [each for each in adapters if each not in (Chdb, Lance)]
        with _system_processes(adapters, lineitem_table(source, is_keyed=True), folder) as systems:
            _warm_up(systems, scale)
            for system, spent in _time_rounds(systems, batches, scale, answers, CLASSES):
                means = {name: statistics.mean(spent[name]) for name in CLASSES}
                means["mean"] = statistics.geometric_mean(means.values())
                changing[system.name] = means | system.memory()
    return at_rest, changing


def _warm_up(systems: Sequence[SystemProcess], scale: int) -> None:
    """Run queries of the classes a to d that are not among those which will be timed."""
    for name in CLASSES:
        batch = queries(name, scale, _WARM_UP_QUERIES + 200)[200:]
        for system in systems:
            system.call(time_queries, batch, _WARM_UP_SECONDS)


def _time_rounds(
    systems: Sequence[SystemProcess],
    batches: Sequence[pa.Table],
    scale: int,
    answers: AnswerChecker,
    classes: dict,
) -> Iterator[tuple[SystemProcess, dict[str, list[float]]]]:
    """Yield each system with what `_time_round` gives for each round but the first."""
    rounds = [
        [_time_round(each, number, rows, scale, answers, classes) for each in systems]
        for number, rows in enumerate(batches, 1)
    ]
    for system, (_first, *own) in zip(systems, zip(*rounds, strict=True), strict=True):
        yield system, {name: [each[name] for each in own] for name in own[0]}


def _concurrent_groups(
    adapters: Sequence[type[Adapter]], scale: int
) -> list[Sequence[type[Adapter]]]:
    """Return the groups of systems that are open at the same time, and take turns.

    Above SF1 each system runs alone, since they would not all fit in the page cache.
    """
    return [adapters] if scale == 1 else [[adapter] for adapter in adapters]


def _time_round(
    system: SystemProcess,
    number: int,
    rows: pa.Table,
    scale: int,
    answers: AnswerChecker,
    classes: dict,
) -> dict[str, float]:
    """Upsert `rows` and then query. Return the upsert's milliseconds, and each class's mean."""
    upsert, means = system.call(_upsert, rows), {}
    for name in classes:
        batch = queries(name, scale, (_ROUNDS + 1) * _QUERIES_PER_ROUND)[number - 1 :: _ROUNDS + 1]
        timed = system.call(time_queries, batch, _SECONDS_PER_CLASS)
        answers.check(system.name, batch, timed, number)
        means[name] = statistics.mean(ms for ms, _ in timed)
    return means | {"upsert": upsert}


def _means_with_upsert_share(spent: dict[str, list[float]]) -> dict[str, float]:
    means = {name: statistics.mean(times) for name, times in spent.items()}
    share = means["upsert"] / (_QUERIES_PER_ROUND * len(ALL_CLASSES))
    return means | {"mean": statistics.geometric_mean(means[c] + share for c in ALL_CLASSES)}


def _upsert_batches(source: Path, count: int) -> Iterator[pa.Table]:
    """Yield batches of random existing rows, each row with a new quantity and price."""
    with open_duckdb() as duck:
        for seed in range(count):
            sql = f"""
                SELECT * REPLACE (
                    CAST(l_quantity + {seed + 1} AS DECIMAL(15, 2)) AS l_quantity,
                    CAST(l_extendedprice + {seed + 1} AS DECIMAL(15, 2)) AS l_extendedprice)
                FROM read_parquet({str(source)!r})
                ORDER BY hash({", ".join(KEY)}, {seed}) LIMIT {_ROWS_PER_UPSERT}"""
            yield duck.sql(sql).to_arrow_table()


@contextmanager
def _system_processes(
    adapters: Sequence[type[Adapter]], table: Table, folder: Path
) -> Iterator[list[SystemProcess]]:
    folder.mkdir()
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder)
        yield [
            SystemProcess(adapter, stack, table, folder / adapter.__name__) for adapter in adapters
        ]


def _open(adapter: type[Adapter], table: Table, folder: Path) -> float:
    """Build or open this process's adapter, and return the seconds that it took."""
    started = time.perf_counter()
    _adapter_of_process.append(adapter(table, folder, is_tuned=True))
    return time.perf_counter() - started


def _call(function: Callable, *arguments: object):
    return function(_adapter_of_process[0], *arguments)


def _upsert(system: Adapter, rows: pa.Table) -> float:
    """Return the milliseconds of an upsert, without those of the vacuum after it."""
    ms, _ = timed_run(lambda: system.upsert(rows))
    system.vacuum()
    return ms
