"""The statistics that a lake keeps on its queries, for SHOW QUERIES and the advisor.

The advisor proposes indexes and materialized views from them. Queries that differ only in their
literals, and have the same search path, share one record. Times are microseconds since 1970.
"""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, field
from typing import NamedTuple

# The most records that a lake keeps. One also expires RETENTION_SECONDS after its last run.
MAX_FINGERPRINTS = 500
MAX_SAMPLES = 8
RETENTION_SECONDS = 30 * 86_400

_DAY = 86_400_000_000
_SOURCE_RETENTION = 7 * _DAY


class QuerySample(NamedTuple):
    """One recorded run of a query, which the advisor can plan again.

    Attributes:
        sql: The query, with literals in the place of its parameters.
        work: How much it read, by the cost measure of access path selection.
    """

    sql: str
    seconds: float
    work: float


class ObjectUse(NamedTuple):
    """A table, index or view that a query has used, and when it last did."""

    name: str
    last_used: int


@dataclass
class QueryStats:
    """The totals of all runs of the queries that share a fingerprint and a search path.

    Attributes:
        text: The fingerprint: the query without its literals.
        sources: The tables, indexes and views that recent runs have used, by id.
        samples: A few of the runs, chosen at random.
    """

    text: str
    search_path: tuple[str, ...]
    first_seen: int
    last_seen: int = 0
    count: int = 0
    seconds: float = 0
    bytes: int = 0
    sources: dict[str, ObjectUse] = field(default_factory=dict)
    samples: list[QuerySample] = field(default_factory=list)

    @property
    def key(self) -> tuple[str, tuple[str, ...]]:
        return self.text, self.search_path

    @property
    def eviction_rank(self) -> int:
        """The record's rank when there are too many: the lowest is evicted first.

        It is the time of the last run, plus a day for each doubling of the number of runs.
        """
        return self.last_seen + int(math.log2(self.count) * _DAY)

    def add(self, later: QueryStats) -> None:
        """Merge the statistics of later runs into this record."""
        self.first_seen = min(self.first_seen, later.first_seen)
        self.last_seen = max(self.last_seen, later.last_seen)
        self.count += later.count
        self.seconds += later.seconds
        self.bytes += later.bytes
        sources, oldest = self.sources | later.sources, self.last_seen - _SOURCE_RETENTION
        self.sources = {id_: each for id_, each in sources.items() if each.last_used > oldest}
        # The later runs get samples in proportion to their count, and at least one.
        draw = random.Random(self.last_seen)
        slots = max(1, MAX_SAMPLES * later.count // self.count, MAX_SAMPLES - len(self.samples))
        new = draw.sample(later.samples, min(slots, len(later.samples)))
        old = draw.sample(self.samples, min(MAX_SAMPLES - len(new), len(self.samples)))
        self.samples = old + new
