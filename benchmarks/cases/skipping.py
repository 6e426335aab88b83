"""Summaries, joins and top-k against DuckDB over Parquet, and what a vain attempt costs."""

import random
import statistics
from collections.abc import Callable
from pathlib import Path

from harness.timing import rows_of, timed_run
from systems.duckdb import open_duckdb

import skipstone

INDEXES = {
    "bloom": "USING bloom (l_token)",
    "ngram": "USING ngram (l_comment)",
    "by_part": "(l_partkey) INCLUDE (l_quantity, l_extendedprice)",
}
VAIN = {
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
_VAIN_RUNS = 15
_RARE = "l_token < '00001'"  # one row in a million


class Pair:
    """Both have lineitem with a random token a row, which a few comments quote, and part."""

    def __init__(self, lineitem: Path, part: Path, folder: Path) -> None:
        self.duck, source = open_duckdb(), folder / "lineitem.parquet"
        token = "md5(l_orderkey || '-' || l_linenumber) AS l_token"
        comment = f"l_comment || if({_RARE}, ' ref ' || l_token[-12:], '') AS l_comment"
        rows = f"SELECT * REPLACE ({comment}) FROM (SELECT *, {token} FROM '{lineitem}')"
        self.db = skipstone.connect(folder / "lake")
        self.seconds = {}
        self.duck.execute(f"COPY ({rows}) TO '{source}'")
        self.db.load("lineitem", source)
        self.db.load("part", part)
        for name, definition in INDEXES.items():
            create = f"CREATE INDEX {name} ON lineitem {definition}"
            self.seconds[name] = timed_run(lambda create=create: self.db.sql(create))[0] / 1000
        self.duck.execute(f"CREATE VIEW lineitem AS FROM '{source}'")
        self.duck.execute(f"CREATE VIEW part AS FROM '{part}'")

    def queries(self) -> dict[str, list[str]]:
        rng = random.Random(1)

        def drawn(query: str, count: int) -> list[str]:
            return rng.sample(sorted(text for (text,) in self.duck.sql(query).fetchall()), count)

        tokens = drawn("SELECT l_token FROM lineitem WHERE l_orderkey % 100003 = 1", _RUNS)
        texts = drawn(f"SELECT l_token[-12:] FROM lineitem WHERE {_RARE}", _RUNS)
        names = drawn("SELECT p_name FROM part WHERE p_partkey % 1009 = 1", 3 * _RUNS)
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
                f"FROM lineitem ORDER BY l_extendedprice {way}, l_token LIMIT 10"
                for way in ["DESC", "ASC"] * (_RUNS // 2) + ["DESC"]
            ],
        }

    def ours(self, query: str):
        return self.db.sql(query).to_arrow_table()

    def theirs(self, query: str):
        return self.duck.sql(query).to_arrow_table()

    def against_duckdb(self) -> dict[str, tuple[float, float]]:
        queries = self.queries()
        times = {name: _medians(each, self.ours, self.theirs) for name, each in queries.items()}
        self.db.sql("CREATE INDEX by_name ON part (p_name)")
        times[f"{_JOIN}, with a copy on the name"] = _medians(
            queries[_JOIN], self.ours, self.theirs
        )
        self.db.sql("DROP INDEX by_name")
        return times

    def against_no_attempt(self, folder: Path) -> dict[str, tuple[float, float]]:
        with skipstone.connect(folder / "lake") as plain:
            plain.sql("SET use_indexes = false")
            return {
                name: _medians(
                    [query] * _VAIN_RUNS, self.ours, lambda q: plain.sql(q).to_arrow_table()
                )
                for name, query in VAIN.items()
            }

    def bytes_of(self, index: str) -> int:
        return next(row[-2] for row in self.db.sql("SHOW INDEX ON lineitem") if row[0] == index)


def _medians(queries: list[str], one: Callable, other: Callable) -> tuple[float, float]:
    """In turns, after a run of each that is not timed. The answers must agree."""
    times = []
    for query in [queries[-1], *queries]:
        (ours, found), (theirs, expected) = (
            timed_run(lambda r=run, q=query: r(q)) for run in (one, other)
        )
        if rows_of(found) != rows_of(expected):
            raise SystemExit(f"The answers differ: {query}")
        times.append((ours, theirs))
    return tuple(map(statistics.median, zip(*times[1:], strict=True)))
