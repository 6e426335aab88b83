"""What an index kind must provide. Handlers get batches and bytes, and do no I/O."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Keys = Sequence[pa.Array]
"""A batch of rows, as one array for each key column, which keeps that column's order.

NULL stays NULL. A copy gets numbers, dates and timestamps as float64, and all else as binary. A
summary gets int64 or large_binary, in which only equal values are equal; text is its UTF-8.
"""

Curve = Callable[[Keys], NDArray[np.uint64]]
"""Gives each row of a batch its place. Rows are stored in order of their places."""


@dataclass(frozen=True)
class IndexSpec:
    """What the user asked for. `descending` and `types` have an item for each key column."""

    descending: tuple[bool, ...]
    options: Mapping[str, str | int | float | bool]
    types: tuple[str, ...] = ()


@runtime_checkable
class CopyHandler(Protocol):
    """Chooses the order of a copy's rows.

    Any order gives right answers, since bounds are taken from the rows as they were stored. A
    good order puts rows with near keys in the same block.
    """

    kind: str

    def check(self, spec: IndexSpec) -> None:
        """Raise ProgrammingError if this kind cannot build what was asked for."""

    def curve(self, spec: IndexSpec, sample: Callable[[], Keys]) -> Curve | None:
        """The order of one cube, from a sample of its rows. None sorts by the keys themselves."""


@dataclass(frozen=True)
class Equals:
    """The rows whose keys are all those of one of these rows, which have no NULL."""

    keys: Keys


@dataclass(frozen=True)
class Between:
    """The rows whose key number `key` is in some lows[i]..highs[i]; with `nulls`, or is NULL."""

    key: int
    lows: pa.Array
    highs: pa.Array
    nulls: bool


@dataclass(frozen=True)
class Contains:
    """The rows whose key number `key` has each of the texts in it, in any letter case."""

    key: int
    texts: Sequence[str]


Question = Equals | Between | Contains

Probe = Callable[[memoryview], bool | Iterable[int]]
"""From a summary: whether any of its rows may be wanted, or the positions of all that may be."""


@runtime_checkable
class SummaryHandler(Protocol):
    """Sums up a file's keys, so that a query can tell that it need not be read.

    A probe may say yes wrongly, which costs time. It must never say no wrongly.
    """

    kind: str

    def check(self, spec: IndexSpec) -> None:
        """Raise ProgrammingError if this kind cannot build what was asked for."""

    def summarize(self, spec: IndexSpec, keys: Keys) -> bytes:
        """Of a file's rows in their order, or of a cube's distinct ones."""

    def probe(self, spec: IndexSpec, question: Question) -> Probe | None:
        """None if this kind cannot answer. It is made once, and called for each summary."""


Handler = CopyHandler | SummaryHandler
"""One with an attribute `options` gets only the options that it names."""
