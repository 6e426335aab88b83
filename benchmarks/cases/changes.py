"""Small writes against deltalake's, and the cost of reads after many of them."""

import random
import statistics
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from harness.tables import Table
from harness.timing import timed_run
from systems.duckdb import open_duckdb
from systems.skipstone import Skipstone

import skipstone

COMMITS = 10_000
DELTA_COMMITS = 1_000
_DELTA_COMPACTS_EVERY = 100
_CONNECTS = 30

_EVENTS = "CREATE TABLE t (id BIGINT, name VARCHAR, amount DOUBLE)"
_INSERT = "INSERT INTO t VALUES (?, ?, ?)"
_ONE_ROW = "l_partkey = {} AND l_orderkey = {} AND l_linenumber = {}"


def _event(number: int) -> list:
    return [number, f"user {number % 977}", number / 4]


def _insert_events(db: skipstone.Connection, count: int) -> None:
    for number in range(count):
        db.sql(_INSERT, _event(number))


def inserts_per_second(folder: Path) -> tuple[float, float]:
    """Return the rates of one-row commits of Skipstone and of deltalake.

    deltalake makes a tenth as many commits. That favours it, since its first are its fastest.
    """
    from deltalake import DeltaTable, write_deltalake

    def as_table(number: int) -> pa.Table:
        return pa.table([[value] for value in _event(number)], ["id", "name", "amount"])

    with skipstone.connect(folder / "lake") as db:
        db.sql(_EVENTS)
        ms, _ = timed_run(lambda: _insert_events(db, COMMITS))
        if db.sql("SELECT count(DISTINCT id) FROM t").fetchall() != [(COMMITS,)]:
            raise SystemExit("An insert was lost.")
    write_deltalake(folder / "delta", as_table(0))
    table, started = DeltaTable(folder / "delta"), time.perf_counter()
    for number in range(1, DELTA_COMMITS + 1):
        write_deltalake(table, as_table(number), mode="append")
        if number % _DELTA_COMPACTS_EVERY == 0:
            table.optimize.compact()
    return COMMITS / ms * 1000, DELTA_COMMITS / (time.perf_counter() - started)


def connect_times(folder: Path, commits: tuple[int, ...]) -> list[float]:
    """Return the median milliseconds to connect and look one row up, for each of `commits`.

    Each number in `commits` gets a lake with that many one-row inserts.
    """
    for count in commits:
        with skipstone.connect(folder / str(count)) as db:
            db.sql(_EVENTS)
            _insert_events(db, count)

    def look_up(count: int, key: int) -> None:
        with skipstone.connect(folder / str(count)) as db:
            if db.sql("FROM t WHERE id = ?", [key]).fetchall() != [tuple(_event(key))]:
                raise SystemExit(f"The lookup of {key} went wrong.")

    rng, times = random.Random(0), {count: [] for count in commits}
    for _ in range(_CONNECTS):
        for count in commits:
            times[count].append(timed_run(lambda: look_up(count, rng.randrange(count)))[0])  # noqa: B023
    return [statistics.median(each) for each in times.values()]


def one_row_conditions(source: Path, count: int) -> list[str]:
    """Return WHERE conditions that each match one row, and begin with an indexed column."""
    with open_duckdb() as duck:
        keys = "SELECT l_partkey, l_orderkey, l_linenumber FROM read_parquet(?)"
        drawn = f"{keys} USING SAMPLE reservoir({count} ROWS) REPEATABLE (1)"
        rows = duck.execute(drawn, [str(source)]).fetchall()
    random.Random(0).shuffle(rows)
    return [_ONE_ROW.format(*row) for row in rows]


def one_row_changes(lake: Skipstone, conditions: list[str]) -> dict[str, tuple[float, int]]:
    """Return, for "UPDATE" and "DELETE", the median milliseconds and the mean bytes written.

    The two statements take alternate conditions, so that no row is changed twice.
    """
    figures = {}
    halves = {"UPDATE lineitem SET l_tax = 0.5": 0, "DELETE FROM lineitem": 1}
    for statement, half in halves.items():
        times, sizes = [], []
        for condition in conditions[half::2]:
            before = _bytes_written()
            ms, result = timed_run(lambda: lake.db.sql(f"{statement} WHERE {condition}"))  # noqa: B023
            if result.rowcount != 1:
                raise SystemExit(f"{statement} changed {result.rowcount} rows.")
            times.append(ms)
            sizes.append(_bytes_written() - before)
        figures[statement.split()[0]] = statistics.median(times), round(statistics.mean(sizes))
    return figures


def delta_one_row_changes(source: Path, folder: Path, conditions: list[str]) -> dict[str, float]:
    """Return deltalake's median milliseconds for the same changes as `one_row_changes` makes."""
    from deltalake import DeltaTable, write_deltalake

    write_deltalake(folder, pq.read_table(source))
    table = DeltaTable(folder)
    changes = {
        "UPDATE": lambda where: table.update({"l_tax": "0.5"}, predicate=where),
        "DELETE": table.delete,
    }
    return {
        verb: statistics.median(timed_run(lambda: run(each))[0] for each in conditions[half::2])  # noqa: B023
        for half, (verb, run) in enumerate(changes.items())
    }


class UpdatedClone(Skipstone):
    """A clone of a lake's `lineitem`, in which a random 1% of the rows have been updated.

    The clone is in another schema of the existing lake, and the original table is unchanged.
    """

    name = "Skipstone, 1% updated"

    def __init__(self, table: Table, folder: Path) -> None:
        files = set(folder.rglob("*.parquet"))
        super().__init__(table, folder)
        self.db.sql("CREATE SCHEMA updated; USE updated; CREATE TABLE lineitem CLONE main.lineitem")
        self.files_of_clone = len(set(folder.rglob("*.parquet")) - files)
        # The values stay, so that the answers can be compared with the clean table's.
        at_random = "hash(l_orderkey, l_linenumber) % 100 = 0"
        self.db.sql(f"UPDATE lineitem SET l_tax = l_tax + 0 WHERE {at_random}")
        self.bytes_of_clone = sum(row[5] for row in self.db.sql("SHOW FILES FROM lineitem"))


def _bytes_written() -> int:
    """Return the bytes that this process has written so far, to any file. Linux only."""
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["wchar"])
