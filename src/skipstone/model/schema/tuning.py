"""What self-tuning remembers from round to round, and its log. Times are microseconds since 1970.

A *digest* stands for a fingerprint or for a family of the advisor's candidates, so that no value
of a query is kept.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:16]


class TuningEvent(NamedTuple):
    """One line of SHOW TUNING. The `action` is "create", "reject" or "drop"."""

    time: int
    action: str
    statement: str
    bytes: int
    expected_speedup: float | None
    measured_speedup: float | None
    reason: str


@dataclass
class TunedObject:
    """An index or view that self-tuning has made.

    Attributes:
        family: The digest of its family of candidates.
        last_used: When a round last found that a query had used it, or had just made it.
        fingerprints: The digests of the queries that it was measured to help.
        gain: The seconds that it saves each run that uses it.
        balance: The seconds that it has lately saved queries, less those that it has cost writes.
        idle_rounds: For how many rounds in a row its table was queried, and it was not used.
    """

    family: str = ""
    fingerprints: list[str] = field(default_factory=list)
    build_seconds: float = 1.0
    gain: float = 0.0
    balance: float = 0.0
    idle_rounds: int = 0
    last_used: int = 0


@dataclass
class Setback:
    """The past of a family of candidates, after one was rejected or dropped.

    Attributes:
        drops: How often it has been dropped.
        retry_round: The first round in which it may be tried again.
        retry_time: The time from which it may be, whatever the round.
        rows: The size of its table then. Once that has doubled, it may be tried again too.
    """

    drops: int = 0
    retry_round: int = 0
    retry_time: int = 0
    rows: int = 0


@dataclass
class TuningState:
    """All that a round leaves for the next. Only a round that finds new queries is counted.

    Attributes:
        times: When the last few rounds began.
        counts: The runs of each fingerprint at the last round, by digest.
        studied: The same, at the last round that looked for a design and found nothing to add.
        studied_for: A digest of all else that this design depended on.
        objects: By the id of the index or view.
        setbacks: For a drop, by the digest of the family. For a rejection, by that of the family
            together with a fingerprint.
    """

    rounds: int = 0
    times: list[int] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    studied: dict[str, int] = field(default_factory=dict)
    studied_for: str = ""
    objects: dict[str, TunedObject] = field(default_factory=dict)
    setbacks: dict[str, Setback] = field(default_factory=dict)
