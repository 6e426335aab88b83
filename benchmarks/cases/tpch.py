"""TPC-H's 22 queries, with no index and with the advisor's design, against DuckDB over Parquet."""

import statistics
from itertools import cycle, islice
from pathlib import Path

from harness import data
from harness.timing import timed_run
from harness.tpch_parameters import variants
from oracle import comparable
from systems.base import size_of
from systems.duckdb import open_duckdb

import skipstone

TABLES = "lineitem", "orders", "part", "partsupp", "supplier", "customer", "nation", "region"

_ADVISOR_RUNS = 3
_RUNS = 5


def read_queries(folder: Path) -> list[str]:
    return [path.read_text() for path in sorted(folder.glob("q*.sql"))]


class Tpch:
    """All of TPC-H, in a lake and as Parquet files for DuckDB.

    Attributes:
        seen: For each query, the variants from which the advisor learns.
        timed: For each query, the variants that are timed. None of them is among those `seen`.
    """

    def __init__(self, sources: Path, scale: int, queries: Path, folder: Path) -> None:
        self.folder, self.db, self.duck = folder, skipstone.connect(folder), open_duckdb()
        for table in TABLES:
            source = data.table(sources, scale, table)
            self.duck.execute(f"CREATE VIEW {table} AS FROM {str(source)!r}")
            self.db.load(table, source)
        drawn = [
            variants(n, text, _ADVISOR_RUNS + 1 + _RUNS)
            for n, text in enumerate(read_queries(queries), 1)
        ]
        self.seen = [each[:_ADVISOR_RUNS] for each in drawn]
        self.timed = [list(islice(cycle(each[_ADVISOR_RUNS:]), 1 + _RUNS)) for each in drawn]

    def times(self, number: int) -> tuple[float, float]:
        """Return the median milliseconds of Skipstone and of DuckDB, in turns after a warm-up."""
        times = []
        for text in self.timed[number - 1]:
            ours, answer = timed_run(lambda text=text: self.db.sql(text).to_arrow_table())
            theirs, expected = timed_run(lambda text=text: self.duck.sql(text).to_arrow_table())
            if _rows(answer) != _rows(expected):
                raise SystemExit(f"Skipstone and DuckDB differ on Q{number}: {text}")
            times.append((ours, theirs))
        ours, theirs = map(statistics.median, zip(*times[1:], strict=True))
        return ours, theirs

    def all_times(self) -> list[tuple[float, float]]:
        return [self.times(number) for number in range(1, len(self.timed) + 1)]

    def follow_advice(self) -> tuple[float, float]:
        """Apply the advisor's design. Return the seconds, and the factor by which the lake grew."""
        self.db.sql("VACUUM RETAIN 0 SECONDS")  # Clears the history of the timed queries.
        for text in (text for each in self.seen for text in each):
            self.db.sql(text).to_arrow_table()
        before = size_of(self.folder)
        ms, _ = timed_run(lambda: self.db.sql("ADVISE BUDGET '4x' APPLY"))
        return ms / 1000, size_of(self.folder) / before


def _rows(table: object) -> list:
    return comparable([tuple(row.values()) for row in table.to_pylist()], ordered=False, digits=10)
