"""What an index kind must provide."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skipstone.errors import ProgrammingError
from skipstone.model.definitions import Option

Keys = Sequence[pa.Array]
"""A batch of rows, as one array for each key column, which keeps that column's order.

Numbers, dates and timestamps come as float64, and all else as binary. NULL stays NULL.
"""

Curve = Callable[[Keys], NDArray[np.uint64]]
"""Gives each row of a batch its place. Rows are stored in order of their places."""


@dataclass(frozen=True)
class IndexSpec:
    """What the user asked for. `descending` has an item for each key column."""

    descending: tuple[bool, ...]
    options: Mapping[str, Option]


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


def refuse_options(kind: str, spec: IndexSpec) -> None:
    if spec.options:
        raise ProgrammingError(f'A {kind} index has no option "{next(iter(spec.options))}".')
