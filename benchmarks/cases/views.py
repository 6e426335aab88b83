"""Materialized views: TPC-H's Q1 through one, its refresh, and the cost to other queries."""

import datetime as dt
import random
import statistics
from pathlib import Path

from harness.timing import timed_run
from systems.duckdb import open_duckdb

import skipstone

_TOTALS = """sum(l_quantity) AS sum_qty, sum(l_extendedprice) AS sum_base_price,
    sum(l_extendedprice * (1 - l_discount)) AS sum_disc_price,
    sum(l_extendedprice * (1 - l_discount) * (1 + l_tax)) AS sum_charge, avg(l_quantity) AS avg_qty,
    avg(l_extendedprice) AS avg_price, avg(l_discount) AS avg_disc, count(*) AS count_order"""
VIEW = f"""CREATE MATERIALIZED VIEW pricing AS
    SELECT l_shipdate, l_returnflag, l_linestatus, {_TOTALS} FROM lineitem GROUP BY ALL"""
# Queries that none of the views of `unmatched_times` can answer.
UNMATCHED = {
    "a lookup": "SELECT sum(l_quantity) FROM lineitem WHERE l_orderkey = {}",
    "a sum with a filter": "SELECT sum(l_quantity) FROM lineitem"
    " WHERE l_linenumber = 7 AND l_orderkey < {}",
}
_RUNS = 15
_ROWS_PER_UPSERT = 10_000
_ROUNDS = 7


def q1(rng: random.Random) -> str:
    """Return the SQL of Q1, with a random date."""
    day = dt.date(1998, 12, 1) - dt.timedelta(rng.randrange(60, 2000))
    return f"""SELECT l_returnflag, l_linestatus, {_TOTALS} FROM lineitem
        WHERE l_shipdate <= DATE '{day}'
        GROUP BY l_returnflag, l_linestatus ORDER BY l_returnflag, l_linestatus"""


def check_answer(query: str, found, expected) -> None:
    """Stop the run if two Arrow tables have different rows.

    Floats are compared to 12 digits, since the last digit of a mean depends on the plan, in DuckDB
    too.
    """

    def rows(table) -> list:
        values = zip(*(column.to_pylist() for column in table.columns), strict=True)
        return sorted([f"{v:.12g}" if isinstance(v, float) else v for v in row] for row in values)

    if rows(found) != rows(expected):
        raise SystemExit(f"The answers differ: {query}")


class PricingView:
    """`lineitem` with a primary key and the view for Q1, and DuckDB over the Parquet file."""

    def __init__(self, source: Path, folder: Path) -> None:
        self.db, self.duck, self.rng = skipstone.connect(folder), open_duckdb(), random.Random(1)
        self.duck.execute(f"CREATE VIEW lineitem AS FROM '{source}'")
        columns = ", ".join(f"{c[0]} {c[1]}" for c in self.duck.sql("DESCRIBE lineitem").fetchall())
        self.db.sql(f"CREATE TABLE lineitem ({columns}, PRIMARY KEY (l_orderkey, l_linenumber))")
        self.db.load("lineitem", source)
        self.db.sql(VIEW)

    def _time_skipstone(self, query: str):
        return timed_run(lambda: self.db.sql(query).to_arrow_table())

    def _time_duckdb(self, query: str):
        return timed_run(lambda: self.duck.sql(query).to_arrow_table())

    def fresh_times(self) -> tuple[float, float]:
        """Return Q1's median milliseconds through the up-to-date view, and in DuckDB."""
        times = []
        for query in (q1(self.rng) for _ in range(_RUNS + 1)):
            (ours, found), (theirs, expected) = (
                self._time_skipstone(query),
                self._time_duckdb(query),
            )
            check_answer(query, found, expected)
            times.append((ours, theirs))
        return tuple(map(statistics.median, zip(*times[1:], strict=True)))

    def times_after_upserts(self, is_write_only: bool) -> tuple[float, ...]:
        """Return the median milliseconds of an upsert, the first Q1, the second, and DuckDB's Q1.

        DuckDB reads the unchanged file, so the answer is checked against Skipstone's own with
        `use_indexes` off.
        """
        self.db.sql(f"ALTER TABLE lineitem SET (write_only = {is_write_only})")
        times = []
        for _ in range(_ROUNDS):
            self.db.sql("REFRESH MATERIALIZED VIEW pricing")
            rows = self.duck.sql(f"""
                SELECT * REPLACE (CAST({self.rng.randrange(50)} AS DECIMAL(15, 2)) AS l_quantity)
                FROM lineitem ORDER BY hash(l_orderkey, l_linenumber, {self.rng.random()})
                LIMIT {_ROWS_PER_UPSERT}
            """).to_arrow_table()
            upsert = timed_run(lambda rows=rows: self.db.write("lineitem", rows, "upsert"))[0]
            query = q1(self.rng)
            (first, found), (second, _) = (
                self._time_skipstone(query),
                self._time_skipstone(q1(self.rng)),
            )
            times.append((upsert, first, second, self._time_duckdb(query)[0]))
            self.db.sql("SET use_indexes = false")
            check_answer(query, found, self._time_skipstone(query)[1])
            self.db.sql("RESET use_indexes")
        return tuple(map(statistics.median, zip(*times, strict=True)))


def refresh_times(source: Path, folder: Path) -> tuple[float, float]:
    """Return the median milliseconds of a refresh after 0.1% new rows, and of a full refresh."""
    db, times = skipstone.connect(folder), []
    db.load("lineitem", source)
    db.sql(f"ALTER TABLE lineitem SET (write_only = true); {VIEW}")
    for step in range(3):
        db.sql(f"INSERT INTO lineitem FROM '{source}' WHERE l_partkey % 1000 = {step}")
        refresh = "REFRESH MATERIALIZED VIEW pricing"
        incremental = timed_run(lambda r=refresh: db.sql(r))[0]
        found = db.sql("FROM pricing").to_arrow_table()
        times.append((incremental, timed_run(lambda r=refresh: db.sql(f"{r} FULL"))[0]))
        check_answer(refresh, found, db.sql("FROM pricing").to_arrow_table())
    return tuple(map(statistics.median, zip(*times, strict=True)))


def unmatched_times(source: Path, folder: Path) -> dict[str, tuple[float, float]]:
    """Return the median milliseconds of each `UNMATCHED` query, with 50 views and with none.

    Half of the views have all the columns of both queries, and fail to match only by their filters.
    """
    no_views, with_views = skipstone.connect(folder / "plain"), skipstone.connect(folder / "viewed")
    for db in (no_views, with_views):
        db.load("lineitem", source)
    for n in range(25):
        with_views.sql(f"""
            CREATE MATERIALIZED VIEW by_mode_{n} AS SELECT l_shipmode, sum(l_tax * {n}) AS taxes
            FROM lineitem GROUP BY 1;
            CREATE MATERIALIZED VIEW some_orders_{n} AS SELECT l_orderkey, l_linenumber,
            sum(l_quantity) AS units FROM lineitem WHERE l_orderkey BETWEEN {n}000 AND {n}999
            GROUP BY ALL
        """)
    rng, found = random.Random(1), {}
    for name, template in UNMATCHED.items():
        times = []
        for query in (template.format(rng.randrange(100_000, 200_000)) for _ in range(400)):
            order = rng.sample([with_views, no_views], 2)
            took = {db: timed_run(lambda db=db, q=query: db.sql(q).fetchall())[0] for db in order}
            times.append((took[with_views], took[no_views]))
        found[name] = tuple(map(statistics.median, zip(*times, strict=True)))
    return found
