"""The four classes of query, on TPC-H lineitem. Each run has a literal that no earlier one had."""

import datetime as dt
import random
from dataclasses import dataclass

CLASSES = {
    "a": ("l_orderkey", "all columns by order"),
    "b": ("l_partkey", "all columns by part"),
    "c": ("l_suppkey", "count and sum by supplier"),
    "d": ("l_shipdate", "a sum over 7 days"),
}
COPIES = {f"by_{CLASSES[name][0][2:]}": CLASSES[name][0] for name in "bcd"}

_FIRST_DAY = dt.date(1992, 6, 1)
_DAYS = 2200


@dataclass(frozen=True)
class Query:
    """Selects `select` from the rows whose `column` lies in low..high."""

    select: str
    column: str
    low: int | dt.date
    high: int | dt.date

    def sql(self, table: str) -> str:
        if isinstance(self.low, int):
            return f"SELECT {self.select} FROM {table} WHERE {self.column} = {self.low}"
        days = f"DATE '{self.low}' AND DATE '{self.high}'"
        return f"SELECT {self.select} FROM {table} WHERE {self.column} BETWEEN {days}"


def queries(name: str, scale: int, count: int) -> list[Query]:
    rng = random.Random(name)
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
