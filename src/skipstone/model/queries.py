"""What the lake remembers of the queries of one shape. Times are microseconds since 1970."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

MOST_SHAPES = 500
MOST_EXAMPLES = 8
KEPT_SECONDS = 30 * 86_400


class Example(NamedTuple):
    """One run, with its parameters written in. `work` is the router's measure of what it read."""

    sql: str
    seconds: float
    work: float


@dataclass
class QueryShape:
    """`sources` has the names of the tables, indexes and views that its runs used, by their ids."""

    text: str
    search_path: tuple[str, ...]
    first_seen: int
    last_seen: int = 0
    count: int = 0
    seconds: float = 0
    bytes: int = 0
    sources: dict[str, str] = field(default_factory=dict)
    examples: list[Example] = field(default_factory=list)

    @property
    def key(self) -> tuple[str, tuple[str, ...]]:
        return self.text, self.search_path

    def add(self, later: QueryShape) -> None:
        self.first_seen = min(self.first_seen, later.first_seen)
        self.last_seen = max(self.last_seen, later.last_seen)
        self.count += later.count
        self.seconds += later.seconds
        self.bytes += later.bytes
        self.sources |= later.sources
        self.keep(later.examples)

    def keep(self, examples: Iterable[Example]) -> None:
        """Of one text, the last run with each design."""
        distinct = {(each.sql, each.work): each for each in (*self.examples, *examples)}
        self.examples = list(distinct.values())[-MOST_EXAMPLES:]
