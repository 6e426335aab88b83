"""The interface that every kind of index implements, whether built in or a plug-in.

There are two sorts of handler. A `CopyHandler` chooses the order of a copy, which stores a table's
rows a second time. A `SummaryHandler` builds a few bytes for each file, from which it later tells
whether a query can skip that file. Handlers get Arrow arrays and bytes, and do no I/O.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Keys = Sequence[pa.Array]
"""The index keys of a batch of rows: one array for each key column.

Values are encoded so that they keep their order, and NULL stays NULL. A copy handler gets numbers,
dates and timestamps as float64, and all else as binary. A summary handler gets int64 or
large_binary, in which different values never become equal; text is its UTF-8.
"""

Curve = Callable[[Keys], NDArray[np.uint64]]
"""Maps each row of a batch to a position on a curve. Rows are stored in order of position."""


@dataclass(frozen=True)
class IndexSpec:
    """What CREATE INDEX asked for.

    Attributes:
        descending: For each key column, whether it is DESC.
        options: The options of WITH (...).
        types: For each key column, its SQL type, such as "VARCHAR".
    """

    descending: tuple[bool, ...]
    options: Mapping[str, str | int | float | bool]
    types: tuple[str, ...] = ()


@runtime_checkable
class CopyHandler(Protocol):
    """A kind of index that chooses the order of a copy's rows.

    Any order gives right answers, since min/max statistics are taken from the rows as they were
    stored. A good order puts rows with similar keys in the same block (Parquet row group).

    Attributes:
        kind: The name that follows USING in CREATE INDEX.
    """

    kind: str

    def check(self, spec: IndexSpec) -> None:
        """Raise ProgrammingError if this kind cannot build what was asked for."""

    def curve(self, spec: IndexSpec, sample: Callable[[], Keys]) -> Curve | None:
        """Return the order for one cube (sorted run), or None to sort by the keys themselves.

        Calling `sample` gives the keys of a sample of the cube's rows.
        """


@dataclass(frozen=True)
class Equals:
    """Asks for the rows whose keys all equal those of some row of `keys`, which has no NULL.

    On an index of (a, b), `a = 1 AND b IN (2, 3)` asks for the rows (1, 2) and (1, 3).
    """

    keys: Keys


@dataclass(frozen=True)
class Between:
    """Asks for the rows in which one key column lies in any of some ranges.

    Attributes:
        key: The position of that column among the index's keys, from 0.
        lows: The start of each range, inclusive, encoded as in `Keys`.
        highs: The end of each range, also inclusive.
        nulls: Whether rows in which the column is NULL are wanted too.
    """

    key: int
    lows: pa.Array
    highs: pa.Array
    nulls: bool


@dataclass(frozen=True)
class Contains:
    """Asks for the rows in which one key column contains all of `texts`, in any letter case.

    `key` is the position of that column among the index's keys, from 0.
    """

    key: int
    texts: Sequence[str]


Question = Equals | Between | Contains
"""What a query's filter asks of a summary."""

Probe = Callable[[memoryview], bool | Iterable[int]]
"""Answers one question, given the bytes of a summary.

It returns whether any of the summarized rows may match, or else the positions of all that may.
"""


@runtime_checkable
class SummaryHandler(Protocol):
    """A kind of index that summarizes each file's keys, so that a query can skip the file.

    A probe may report a match where there is none, which only costs time. It must never miss a
    match, or the query gives a wrong answer.

    Attributes:
        kind: The name that follows USING in CREATE INDEX.
    """

    kind: str

    def check(self, spec: IndexSpec) -> None:
        """Raise ProgrammingError if this kind cannot build what was asked for."""

    def summarize(self, spec: IndexSpec, keys: Keys) -> bytes:
        """Return the summary of these keys.

        They are those of one file's rows, in order; or the distinct keys of a whole cube, which is
        a sorted run of files.
        """

    def probe(self, spec: IndexSpec, question: Question) -> Probe | None:
        """Return a function that answers the question, or None if this kind cannot.

        The function is made once, and then called for each summary.
        """


Handler = CopyHandler | SummaryHandler
"""Either sort of handler. If it has an attribute `options`, options not named there are refused."""
