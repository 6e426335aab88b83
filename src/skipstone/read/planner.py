"""From a query's shape and values to its SQL: the user's text, with a scan for each table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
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
        self._repeated: dict[object, str] = {}

    def plan(self, stack: ExitStack) -> None:
        """The query must run before the `stack` is closed."""
        run, shape = self._run, self._shape
        is_planned = run.mode is not UseIndexes.NEVER and not shape.unclear
        # A look that fails would end a transaction, and only our own can be begun again.
        tries = (False,) if run.link.in_transaction else (True, False)
        for takes_looks in tries if is_planned else ():
            with suppress(*OF_THE_SQL), ExitStack() as clock:
                if shape.reads_clock:
                    # now() stands still in a transaction, so the query sees the same time.
                    clock.enter_context(run.link.transaction())
                self.accesses = [Access(run, use, is_planned=True) for use in shape.uses]
                if takes_looks:
                    self._narrow()
                stack.push(clock.pop_all())
                return
        self.accesses = [Access(run, use, is_planned=False) for use in shape.uses]

    def splice(self, pieces: Sequence[Any]) -> str:
        parts, numbers = [], self._shape.numbers
        for piece in pieces:
            if isinstance(piece, str):
                parts.append(piece)
            elif isinstance(piece, Reference):
                parts.append(f"({self._rows(piece)})")
            elif isinstance(piece, Count):
                parts.append(self.accesses[numbers[piece.reference]].count or piece.text)
            elif isinstance(piece, FileName):
                parts.append(self._read_file(piece.path))
            else:
                parts.append(self._run.values.sql([piece]))
        return "".join(parts)

    def _rows(self, reference: Reference) -> str:
        access = self.accesses[self._shape.numbers[reference]]
        if not reference.is_repeated:
            return access.sql()
        # Each scan lends its rows of the log under a name of its own.
        contents = access.route.contents
        key = (
            reference.table.generation,
            access.use.projection,
            contents.next_row,
            contents.dead.count,
        )
        return self._repeated.get(key) or self._repeated.setdefault(key, access.sql())

    def _narrow(self) -> None:
        for access in self.accesses:
            if isinstance(goal := access.use.goal, Top):
                take_top(access, goal)
            elif isinstance(goal, Totals):
                take_totals(access, goal)
        if self._shape.joins:
            Joins(self._run, self._shape, self.accesses, self.splice).follow()
