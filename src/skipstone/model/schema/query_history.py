"""What the lake remembers of the queries of one shape. Times are microseconds since 1970."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_SHAPES = 500
MAX_EXAMPLES = 8
KEPT_SECONDS = 30 * 86_400

_DAY = 86_400_000_000
_SOURCES_KEPT_FOR = 7 * _DAY


class QuerySample(NamedTuple):
    """One run, with its parameters written in. `work` is the router's measure of what it read."""

    sql: str
    seconds: float
    work: float


class ObjectUse(NamedTuple):
    """A table, index or view."""

    name: str
    last_used: int


@dataclass
class QueryStats:
    """`sources` are by id. `examples` are a sample of its runs."""

    text: str
    search_path: tuple[str, ...]
    first_seen: int
    last_seen: int = 0
    count: int = 0
    seconds: float = 0
    bytes: int = 0
    sources: dict[str, ObjectUse] = field(default_factory=dict)
    examples: list[QuerySample] = field(default_factory=list)

    @property
    def key(self) -> tuple[str, tuple[str, ...]]:
        return self.text, self.search_path

    @property
    def worth(self) -> int:
        """The least goes first. Twice the runs are worth as much as a day."""
        return self.last_seen + int(math.log2(self.count) * _DAY)

    def add(self, later: QueryStats) -> None:
        self.first_seen = min(self.first_seen, later.first_seen)
        self.last_seen = max(self.last_seen, later.last_seen)
        self.count += later.count
        self.seconds += later.seconds
        self.bytes += later.bytes
        sources, oldest = self.sources | later.sources, self.last_seen - _SOURCES_KEPT_FOR
        self.sources = {id_: each for id_, each in sources.items() if each.last_used > oldest}
        # The later runs have their share, and at least one place.
        draw = random.Random(self.last_seen)
        places = max(1, MAX_EXAMPLES * later.count // self.count, MAX_EXAMPLES - len(self.examples))
        new = draw.sample(later.examples, min(places, len(later.examples)))
        old = draw.sample(self.examples, min(MAX_EXAMPLES - len(new), len(self.examples)))
        self.examples = old + new
