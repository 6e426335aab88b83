"""The query classes a to e on TPC-H's `lineitem`, which most benchmarks time.

Each query of the classes a to d has a different literal, so that no cached result can answer it.
The literals are seeded, so every system and every run gets the same ones.
"""

import datetime as dt
import random
from dataclasses import dataclass

# For each class: the column that it filters on, and its title in the chart.
CLASSES = {
    "a": ("l_orderkey", "all columns by order"),
    "b": ("l_partkey", "all columns by part"),
    "c": ("l_suppkey", "count and sum by supplier"),
    "d": ("l_shipdate", "a sum over 7 days"),
}
ALL_CLASSES = CLASSES | {"e": (None, "totals by two flags")}
RUNS = {1: 100, 10: 40}  # Timed queries of each class, by scale factor.
KEY = "l_orderkey", "l_linenumber"
# The column of each of Skipstone's sorted copies, by index name: by_partkey and so on.
COPIES = {f"by_{CLASSES[name][0][2:]}": CLASSES[name][0] for name in "bcd"}

_FIRST_DAY = dt.date(1992, 6, 1)
_DAYS = 2200


@dataclass(frozen=True)
class Query:
    """One query, in parts, so that a system without SQL can run it too.

    It either filters or groups, and never does both.

    Attributes:
        select: The select list.
        column: The column to filter on. A date must lie between `low` and `high`, inclusive. An
            integer must equal `low`, which is then also `high`.
        groups: The GROUP BY list.
    """

    select: str
    column: str | None = None
    low: int | dt.date | None = None
    high: int | dt.date | None = None
    groups: str | None = None

    @property
    def condition(self) -> str | None:
        if isinstance(self.low, dt.date):
            return f"{self.column} BETWEEN DATE '{self.low}' AND DATE '{self.high}'"
        return self.column and f"{self.column} = {self.low}"

    def sql(self, table: str) -> str:
        rest = f"GROUP BY {self.groups}" if self.groups else f"WHERE {self.condition}"
        return f"SELECT {self.select} FROM {table} {rest}"


_FLAGS = "l_returnflag, l_linestatus"
TOTALS = Query(f"{_FLAGS}, count(*), sum(l_quantity)", groups=_FLAGS)


def queries(name: str, scale: int, count: int) -> list[Query]:
    """Return `count` queries of the class `name`, with literals that suit the scale factor."""
    rng = random.Random(name)
    if name == "e":
        return [TOTALS] * count
    column = CLASSES[name][0]
    if name == "d":
        starts = [_FIRST_DAY + dt.timedelta(day) for day in rng.sample(range(_DAYS), count)]
        return [Query("sum(l_extendedprice)", column, day, day + dt.timedelta(6)) for day in starts]
    if name == "a":  # TPC-H uses 8 of every 32 order keys
        keys = [n // 8 * 32 + n % 8 for n in rng.sample(range(1, 1_500_000 * scale), count)]
    else:
        keys = rng.sample(range(1, {"b": 200_000, "c": 10_000}[name] * scale + 1), count)
    select = "count(*), sum(l_quantity)" if name == "c" else "*"
    return [Query(select, column, key, key) for key in keys]
