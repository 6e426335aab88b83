"""All the contenders side by side. Each has its own process, so that its memory is its own."""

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
from harness.timing import Answers, time_classes, time_queries, timed_run
from harness.workload import ALL_CLASSES, KEY, queries
from systems.base import Adapter
from systems.chdb import Chdb
from systems.deltalake import DeltaSourceOrder, DeltaZOrder
from systems.duckdb import DuckDbArt, DuckDbParquet, DuckDbTable, open_duckdb
from systems.lance import Lance
from systems.skipstone import Skipstone

from cases.builds import peak_bytes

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

_ROUNDS = 10
_QUERIES_A_ROUND = 10
_SECONDS_A_CLASS = 1.5  # in a round; of slower queries, fewer stand for the ten
_UPSERTS_A_ROUND = 10_000

_opened: list[Adapter] = []


class Apart:
    """It is built by one process, and then opened by another."""

    def __init__(self, kind: type[Adapter], stack: ExitStack, table: Table, folder: Path) -> None:
        self.name = kind.name
        with ProcessPoolExecutor(1, get_context("spawn")) as builder:
            self.build_seconds = builder.submit(_open, kind, table, folder).result()
            self.build_peak = builder.submit(peak_bytes).result()
        self._pool = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
        self._pool.submit(_open, kind, table, folder).result()

    def call(self, function: Callable, *arguments: object):
        return self._pool.submit(_call, function, *arguments).result()

    def time(self, drawn: list) -> list[tuple[float, list[tuple]]]:
        return self.call(time_queries, drawn)

    def costs(self) -> dict[str, float]:
        return {
            "disk MB": self.call(methodcaller("disk_bytes")) / 1e6,
            "build s": self.build_seconds,
            "build MB": self.build_peak / 1e6,
            "query MB": self._pool.submit(peak_bytes).result() / 1e6,
        }


def at_rest(source: Path, folder: Path, scale: int, runs: int) -> dict[str, dict[str, float]]:
    """For each contender, the median ms of each class, their geometric mean, and its costs."""
    found, answers = {}, Answers()
    for kinds in _heats(SYSTEMS, scale):
        with _opened_apart(kinds, lineitem_table(source), folder) as systems:
            times = time_classes(systems, scale, runs, ALL_CLASSES, Apart.time, answers)
            found |= {each.name: times[each.name] | each.costs() for each in systems}
    return found


def under_upserts(source: Path, folder: Path, scale: int) -> dict[str, dict[str, float]]:
    """Mean ms. In `mean`, each query also bears an equal share of its round's upsert."""
    found, answers, batches = {}, Answers(), list(_batches(source, _ROUNDS + 1))
    for kinds in _heats([kind for kind in SYSTEMS if kind.takes_upserts], scale):
        with _opened_apart(kinds, lineitem_table(source, is_keyed=True), folder) as systems:
            rounds = [
                [_round(each, number, rows, scale, answers) for each in systems]
                for number, rows in enumerate(batches)
            ]
            for system, (_warm_up, *own) in zip(systems, zip(*rounds, strict=True), strict=True):
                spent = {name: [each[name] for each in own] for name in own[0]}
                found[system.name] = _with_shares(spent) | system.costs()
    return found


def _heats(kinds: Sequence[type[Adapter]], scale: int) -> list[Sequence[type[Adapter]]]:
    """At a large scale they run one by one, since they would not all fit in the page cache."""
    return [kinds] if scale == 1 else [[kind] for kind in kinds]


def _round(
    system: Apart, number: int, rows: pa.Table, scale: int, answers: Answers
) -> dict[str, float]:
    """The mean ms of each class, and those of the upsert before them."""
    upsert, means = system.call(_upsert, rows), {}
    for name in ALL_CLASSES:
        drawn = queries(name, scale, (_ROUNDS + 1) * _QUERIES_A_ROUND)[number :: _ROUNDS + 1]
        timed = system.call(time_queries, drawn, _SECONDS_A_CLASS)
        answers.check(system.name, drawn, timed, number)
        means[name] = statistics.mean(ms for ms, _ in timed)
    return means | {"upsert": upsert}


def _with_shares(spent: dict[str, list[float]]) -> dict[str, float]:
    means = {name: statistics.mean(times) for name, times in spent.items()}
    share = means["upsert"] / (_QUERIES_A_ROUND * len(ALL_CLASSES))
    return means | {"mean": statistics.geometric_mean(means[c] + share for c in ALL_CLASSES)}


def _batches(source: Path, count: int) -> Iterator[pa.Table]:
    """Of random rows that exist, each with another quantity and price."""
    with open_duckdb() as duck:
        for seed in range(count):
            sql = f"""
                SELECT * REPLACE (
                    CAST(l_quantity + {seed + 1} AS DECIMAL(15, 2)) AS l_quantity,
                    CAST(l_extendedprice + {seed + 1} AS DECIMAL(15, 2)) AS l_extendedprice)
                FROM read_parquet({str(source)!r})
                ORDER BY hash({", ".join(KEY)}, {seed}) LIMIT {_UPSERTS_A_ROUND}"""
            yield duck.sql(sql).to_arrow_table()


@contextmanager
def _opened_apart(
    kinds: Sequence[type[Adapter]], table: Table, folder: Path
) -> Iterator[list[Apart]]:
    folder.mkdir()
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder)
        yield [Apart(kind, stack, table, folder / kind.__name__) for kind in kinds]


def _open(kind: type[Adapter], table: Table, folder: Path) -> float:
    started = time.perf_counter()
    _opened.append(kind(table, folder, is_tuned=True))
    return time.perf_counter() - started


def _call(function: Callable, *arguments: object):
    return function(_opened[0], *arguments)


def _upsert(system: Adapter, rows: pa.Table) -> float:
    ms, _ = timed_run(lambda: system.upsert(rows))
    system.vacuum()
    return ms
