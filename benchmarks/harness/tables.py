"""The tables that the systems load: TPC-H's `lineitem` and `orders`, with their indexes."""

from dataclasses import dataclass
from pathlib import Path

from harness.workload import COPIES, KEY, TOTALS, Query


@dataclass(frozen=True)
class Table:
    """A table to load, described in a way that suits every system.

    Attributes:
        source: The file or folder that has the rows.
        key: The columns that identify a row. The generated rows are in this order.
        copies: The column of each of Skipstone's sorted copies, by the name of the index.
        is_keyed: Whether `key` is declared as the primary key, so that the table takes upserts.
        totals: The aggregate query that a tuned system precomputes, if the system can.
    """

    name: str
    source: Path
    key: tuple[str, ...]
    copies: dict[str, str]
    is_keyed: bool
    totals: Query | None = None

    @property
    def key_sql(self) -> str:
        return ", ".join(self.key)

    @property
    def filter_columns(self) -> list[str]:
        """The columns that queries filter on: the first of `key`, and that of each copy."""
        return [self.key[0], *self.copies.values()]


def lineitem_table(source: Path, is_keyed: bool = False) -> Table:
    return Table("lineitem", source, KEY, COPIES, is_keyed, TOTALS)


def orders_table(source: Path) -> Table:
    copies = {"by_customer": "o_custkey", "by_date": "o_orderdate"}
    return Table("orders", source, ("o_orderkey",), copies, is_keyed=True)
