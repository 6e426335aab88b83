"""From a query's shape and values to its SQL: the user's text, with a scan for each table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from skipstone.plan.references import Count, Reference, Top, Totals
from skipstone.plan.routing import UseIndexes
from skipstone.plan.shape import Shape
from skipstone.plan.template import FileName
from skipstone.read.access import Access, Run
from skipstone.read.evaluation import OF_THE_SQL
from skipstone.read.joins import Joins
from skipstone.read.tops import take_top
from skipstone.read.totals import take_totals


class Planner:
    """`read_file` gives the item of FROM for a user's file."""

    def __init__(self, run: Run, shape: Shape, read_file: Callable[[str], str]) -> None:
        self.accesses: list[Access] = []
        self._run = run
        self._shape = shape
        self._read_file = read_file

    def plan(self, stack: ExitStack) -> None:
        """The query must run before the `stack` is closed."""
        run, shape = self._run, self._shape
        if run.mode is not UseIndexes.NEVER and not shape.unclear:
            try:
                with ExitStack() as clock:
                    if shape.reads_clock:
                        # now() stands still in a transaction, so the query sees the same time.
                        clock.enter_context(run.link.transaction())
                    self._skip()
                    stack.push(clock.pop_all())
                return
            except OF_THE_SQL:
                pass  # A constant cannot be evaluated. If that matters, the query will say so.
        self.accesses = [Access(run, use, is_planned=False) for use in shape.uses]

    def splice(self, pieces: Sequence[Any]) -> str:
        parts, numbers = [], self._shape.numbers
        for piece in pieces:
            if isinstance(piece, str):
                parts.append(piece)
            elif isinstance(piece, Reference):
                parts.append(f"({self.accesses[numbers[piece]].sql()})")
            elif isinstance(piece, Count):
                parts.append(self.accesses[numbers[piece.reference]].count or piece.text)
            elif isinstance(piece, FileName):
                parts.append(self._read_file(piece.path))
            else:
                parts.append(self._run.values.sql([piece]))
        return "".join(parts)

    def _skip(self) -> None:
        self.accesses = [Access(self._run, use, is_planned=True) for use in self._shape.uses]
        for access in self.accesses:
            if isinstance(goal := access.use.goal, Top):
                take_top(access, goal)
            elif isinstance(goal, Totals):
                take_totals(access, goal)
        if self._shape.joins:
            Joins(self._run, self._shape, self.accesses, self.splice).follow()
