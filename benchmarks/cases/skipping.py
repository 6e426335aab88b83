"""Skipping by summaries, by join keys and for a top-k, against DuckDB over Parquet.

It also measures what the attempt costs in queries that can skip nothing.
"""

import random
import statistics
from collections.abc import Callable
from pathlib import Path

from harness.timing import sorted_rows, timed_run
from systems.duckdb import open_duckdb

import skipstone

INDEXES = {
    "bloom": "USING bloom (l_token)",
    "ngram": "USING ngram (l_comment)",
    "by_part": "(l_partkey) INCLUDE (l_quantity, l_extendedprice)",
}
UNHELPED_QUERIES = {
    "a common text": "SELECT count(*) FROM lineitem WHERE l_comment LIKE '%ironic%'",
    "an expression": "SELECT sum(l_tax) FROM lineitem WHERE year(l_commitdate) = 1995",
    "a join": "SELECT sum(l_tax) FROM lineitem JOIN part ON l_partkey = p_partkey WHERE p_size = 7",
    "a join on the order's key": "SELECT sum(l_tax) FROM lineitem JOIN part"
    " ON l_orderkey = p_partkey * 30 + 1 WHERE p_name LIKE 'red%'",
    "a top among ties": "SELECT l_quantity FROM lineitem WHERE l_tax + l_discount > 0.1"
    " ORDER BY l_quantity DESC, l_extendedprice LIMIT 10",
}
_JOIN = "three parts by name"
_RUNS = 9
_UNHELPED_RUNS = 15
_RARE = "l_token < '00001'"  # one row in a million


class SkippingCase:
    """`lineitem` and `part`, in an indexed lake and as Parquet files for DuckDB.

    Each row of `lineitem` gets a random token, and one comment in a million quotes the end of its
    row's token.
    """

    def __init__(self, lineitem: Path, part: Path, folder: Path) -> None:
        self.duck, source = open_duckdb(), folder / "lineitem.parquet"
        token = "md5(l_orderkey || '-' || l_linenumber) AS l_token"
        comment = f"l_comment || if({_RARE}, ' ref ' || l_token[-12:], '') AS l_comment"
        rows = f"SELECT * REPLACE ({comment}) FROM (SELECT *, {token} FROM '{lineitem}')"
        self.db = skipstone.connect(folder / "lake")
        self.build_seconds = {}
        self.duck.execute(f"COPY ({rows}) TO '{source}'")
        self.db.load("lineitem", source)
        self.db.load("part", part)
        for name, definition in INDEXES.items():
            create = f"CREATE INDEX {name} ON lineitem {definition}"
            self.build_seconds[name] = (
                timed_run(lambda create=create: self.db.sql(create))[0] / 1000
            )
        self.duck.execute(f"CREATE VIEW lineitem AS FROM '{source}'")
        self.duck.execute(f"CREATE VIEW part AS FROM '{part}'")

    def queries(self) -> dict[str, list[str]]:
        """Return the SQL of each kind of query, with literals that are drawn from the data."""
        rng = random.Random(1)

        def sample(query: str, count: int) -> list[str]:
            return rng.sample(sorted(text for (text,) in self.duck.sql(query).fetchall()), count)

        tokens = sample("SELECT l_token FROM lineitem WHERE l_orderkey % 100003 = 1", _RUNS)
        texts = sample(f"SELECT l_token[-12:] FROM lineitem WHERE {_RARE}", _RUNS)
        names = sample("SELECT p_name FROM part WHERE p_partkey % 1009 = 1", 3 * _RUNS)
        joined = "SELECT p_name, sum(l_quantity), sum(l_extendedprice) FROM lineitem JOIN part"
        joined += " ON l_partkey = p_partkey"
        return {
            "a random string": [f"FROM lineitem WHERE l_token = '{each}'" for each in tokens],
            "a rare text": [f"FROM lineitem WHERE l_comment LIKE '%{each}%'" for each in texts],
            _JOIN: [
                f"{joined} WHERE p_name IN {tuple(names[at::_RUNS])} GROUP BY 1"
                for at in range(_RUNS)
            ],
            "a top 10": [
                f"FROM lineitem ORDER BY l_extendedprice {direction}, l_token LIMIT 10"
                for direction in ["DESC", "ASC"] * (_RUNS // 2) + ["DESC"]
            ],
        }

    def _run_skipstone(self, query: str):
        return self.db.sql(query).to_arrow_table()

    def _run_duckdb(self, query: str):
        return self.duck.sql(query).to_arrow_table()

    def against_duckdb(self) -> dict[str, tuple[float, float]]:
        """Return the median milliseconds of Skipstone and of DuckDB, for each kind of query."""
        queries = self.queries()
        times = {
            name: _median_times(each, self._run_skipstone, self._run_duckdb)
            for name, each in queries.items()
        }
        self.db.sql("CREATE INDEX by_name ON part (p_name)")
        times[f"{_JOIN}, with a copy on the name"] = _median_times(
            queries[_JOIN], self._run_skipstone, self._run_duckdb
        )
        self.db.sql("DROP INDEX by_name")
        return times

    def against_no_indexes(self, folder: Path) -> dict[str, tuple[float, float]]:
        """Return each unhelped query's median milliseconds, with `use_indexes` on and off."""
        with skipstone.connect(folder / "lake") as no_indexes:
            no_indexes.sql("SET use_indexes = false")
            return {
                name: _median_times(
                    [query] * _UNHELPED_RUNS,
                    self._run_skipstone,
                    lambda q: no_indexes.sql(q).to_arrow_table(),
                )
                for name, query in UNHELPED_QUERIES.items()
            }

    def index_bytes(self, index: str) -> int:
        return next(row[-2] for row in self.db.sql("SHOW INDEX ON lineitem") if row[0] == index)


def _median_times(queries: list[str], one: Callable, other: Callable) -> tuple[float, float]:
    """Return the median milliseconds of two ways to run the queries. The answers must agree.

    The two take turns, after one untimed run each.
    """
    times = []
    for query in [queries[-1], *queries]:
        (ours, found), (theirs, expected) = (
            timed_run(lambda r=run, q=query: r(q)) for run in (one, other)
        )
        if sorted_rows(found) != sorted_rows(expected):
            raise SystemExit(f"The answers differ: {query}")
        times.append((ours, theirs))
    return tuple(map(statistics.median, zip(*times[1:], strict=True)))
