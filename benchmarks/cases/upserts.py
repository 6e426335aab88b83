"""Upserts of random keys into TPC-H's `orders`, and the reads that follow them."""

import datetime as dt
import multiprocessing
import random
import statistics
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from harness.timing import sorted_rows, timed_run
from systems.duckdb import open_duckdb
from systems.skipstone import Skipstone

import skipstone
from cases.builds import peak_memory

BATCH_ROWS = 10_000
BATCHES = 20
LONG_RUN_BATCHES = 500
WINDOW_BATCHES = 50
READS = ("key", "customer", "week", "group-by")
_READ_RUNS = 20
_WRITERS = 4


class OrdersWorkload:
    """An endless, seeded supply of upserts and reads of `orders`."""

    def __init__(self, source: Path, seed: int = 0) -> None:
        with open_duckdb() as duck:
            rows = duck.sql("FROM read_parquet(?)", params=[str(source)]).to_arrow_table()
        # Use one chunk, or `take` would concatenate the chunks again for every batch.
        wide = [f.with_type(pa.large_string()) if f.type == pa.string() else f for f in rows.schema]
        self._schema, self._rows = rows.schema, rows.cast(pa.schema(wide)).combine_chunks()
        self._seed = seed

    def batches(self) -> Iterator[pa.Table]:
        """Yield batches of existing orders, each with the status and price of a random order."""
        rng = np.random.default_rng(self._seed)
        while True:
            rows, others = (
                self._rows.take(rng.choice(len(self._rows), BATCH_ROWS, replace=False))
                for _ in range(2)
            )
            changed = {name: others[name] for name in ("o_orderstatus", "o_totalprice")}
            columns = [changed.get(name, rows[name]) for name in rows.column_names]
            yield pa.table(columns, rows.column_names).cast(self._schema)

    def queries(self) -> Iterator[dict[str, str]]:
        """Yield the SQL of one query of each kind in `READS`, with a random order's values."""
        rng = random.Random(self._seed)
        while True:
            order = self._rows.slice(rng.randrange(len(self._rows)), 1).to_pylist()[0]
            first = order["o_orderdate"]
            week = f"BETWEEN DATE '{first}' AND DATE '{first + dt.timedelta(6)}'"
            texts = (
                f"SELECT * FROM orders WHERE o_orderkey = {order['o_orderkey']}",
                f"SELECT * FROM orders WHERE o_custkey = {order['o_custkey']}",
                f"SELECT count(*), sum(o_totalprice) FROM orders WHERE o_orderdate {week}",
                "SELECT o_orderstatus, count(*), sum(o_totalprice) FROM orders GROUP BY 1",
            )
            yield dict(zip(READS, texts, strict=True))


def upsert_times(systems: list, workload: OrdersWorkload) -> dict[str, float]:
    """Return each system's mean milliseconds for an upsert.

    A system takes all its batches without a pause, as it would from a loader.
    """
    batches = list(islice(workload.batches(), BATCHES))
    return {
        system.name: statistics.mean(timed_run(lambda: system.upsert(b))[0] for b in batches)  # noqa: B023
        for system in systems
    }


def read_times(systems: list, workload: OrdersWorkload) -> dict[str, dict[str, float]]:
    """Return, by system, the median milliseconds of each read and their geometric "mean"."""
    rounds, medians, answers = list(islice(workload.queries(), _READ_RUNS)), {}, []
    for system in systems:
        timed = {
            kind: [timed_run(lambda: system.query(each[kind])) for each in rounds]  # noqa: B023
            for kind in READS
        }
        answers.append([sorted_rows(table) for runs in timed.values() for _, table in runs])
        if answers[-1] != answers[0]:
            raise SystemExit(f"{system.name} and {systems[0].name} differ after the upserts.")
        times = {kind: statistics.median(ms for ms, _ in runs) for kind, runs in timed.items()}
        medians[system.name] = times | {"mean": statistics.geometric_mean(times.values())}
    return medians


def time_long_run(lake: Skipstone, workload: OrdersWorkload) -> tuple[np.ndarray, int, list[float]]:
    """Run many upserts, each followed by one read of each kind, and then check the lake.

    Returns:
        An array with a row for each batch: the milliseconds of its upsert, and of its reads. Then
        the most `runs` that SHOW LAYOUTS ever reported, and each layout's write amplification.
    """
    times, most_runs = [], 0
    for batch, queries in islice(
        zip(workload.batches(), workload.queries(), strict=True), LONG_RUN_BATCHES
    ):
        write, _ = timed_run(lambda: lake.upsert(batch))  # noqa: B023
        reads, _ = timed_run(lambda: [lake.query(sql) for sql in queries.values()])  # noqa: B023
        times.append((write, reads))
        layouts = lake.query("SHOW LAYOUTS FROM orders").to_pydict()
        most_runs = max(most_runs, *layouts["runs"])
    if problems := lake.db.check():
        raise SystemExit(problems[0])
    return np.array(times), most_runs, layouts["write_amplification"]


def contended_upserts(folder: Path, source: Path) -> tuple[int, float]:
    """Upsert the same batches from several processes at once, and then check the lake.

    Returns the number of errors, and the batches per second of all the processes together.
    """
    with multiprocessing.get_context("spawn").Pool(_WRITERS) as pool:
        results = pool.starmap(_upsert_all, [(folder, source)] * _WRITERS, chunksize=1)
    with skipstone.connect(folder) as db:
        if problems := db.check():
            raise SystemExit(problems[0])
    return sum(errors for errors, _ in results), _WRITERS * WINDOW_BATCHES / max(
        s for _, s in results
    )


def _upsert_all(folder: Path, source: Path) -> tuple[int, float]:
    """Upsert one process's batches. Return its errors, and the seconds of the other upserts."""
    errors, seconds = 0, 0.0
    with skipstone.connect(folder) as db:
        for batch in list(islice(OrdersWorkload(source).batches(), WINDOW_BATCHES)):
            try:
                seconds += timed_run(lambda: db.write("orders", batch, mode="upsert"))[0] / 1000  # noqa: B023
            except skipstone.Error:
                errors += 1
    return errors, seconds


def keyed_load(lineitem: Path, folder: Path) -> tuple[float, float]:
    """Return the peak resident bytes and the seconds of loading shuffled rows under a key.

    The key is NOT ENFORCED, so the load deduplicates rows by the table's merge engine.
    """
    shuffled = folder / "shuffled.parquet"
    with open_duckdb() as duck:
        duck.execute(f"SET memory_limit = '8GB'; SET temp_directory = {str(folder / 'spill')!r}")
        rows = f"FROM read_parquet({str(lineitem)!r}) ORDER BY hash(l_orderkey, l_linenumber)"
        duck.execute(f"COPY ({rows}) TO {str(shuffled)!r}")
    key = "PRIMARY KEY (l_orderkey, l_linenumber) NOT ENFORCED"
    load = f"CREATE TABLE lineitem ({key}) AS FROM {str(shuffled)!r}"
    return peak_memory(folder / "lake", "2GB", load)
