"""Whether one filter implies another: if no row can pass the first and fail the second.

Either is a union of boxes, each with ranges of keys for some terms. The boxes may hold more rows
than they should, never fewer, so where none overlap that is proof.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from skipstone.model.schema.definitions import Column
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.expressions import reads_clock
from skipstone.plan.expr.predicates import BooleanPredicate, Predicate, failure_of
from skipstone.plan.matviews.canonical_form import Canonicalizer, type_of
from skipstone.plan.pruning.comparisons import PrunableField, compare
from skipstone.plan.pruning.prunable_fields import Evaluator
from skipstone.plan.pruning.pruning_predicates import InRanges, Range, conjuncts_of

Box = dict[str, tuple[Sequence[Range], bool]]
"""For each term's spelling: its ranges, and whether it may be NULL."""

_ANY_ROW: list[Box] = [{}]
_MAX_BOXES = 64


class RangeDnf:
    def __init__(self, spell: Canonicalizer, values: Bindings, evaluator: Evaluator) -> None:
        self._spell = spell
        self._values = values
        self._evaluator = evaluator

    def passing(self, predicate: Predicate | None) -> list[Box]:
        if isinstance(predicate, BooleanPredicate):
            parts = map(self.passing, predicate.parts)
            return _either(parts) if predicate.is_or else both(parts)
        if predicate is None or reads_clock(subject := predicate.subject):
            return _ANY_ROW
        # The clock stands still for a statement only where a column is compared with it.
        if not isinstance(subject, Column) and any(map(reads_clock, predicate.operands)):
            return _ANY_ROW
        type_ = type_of(subject, self._values, self._evaluator)
        found = type_ and compare(
            PrunableField(0, type_), predicate, self._values, binary_text=True
        )
        known = [
            each for each in (conjuncts_of(found) if found else ()) if isinstance(each, InRanges)
        ]
        return both([{self._spell(subject): (each.ranges, each.nulls)}] for each in known)

    def failing(self, predicate: Predicate | None) -> list[Box]:
        """The rows on which it is false, or NULL."""
        return self.passing(failure_of(predicate, self._values))


def overlap(one: Sequence[Box], other: Sequence[Box]) -> bool:
    """A query asks this for each view with a filter, so it builds nothing."""
    for first in one:
        for second in other:
            for subject, (theirs, has_nulls) in second.items():
                if subject in first and _are_apart(*first[subject], theirs, has_nulls):
                    break
            else:
                return True
    return False


def _are_apart(ours: Any, our_nulls: bool, theirs: Any, their_nulls: bool) -> bool:
    for start, stop in ours:
        for first, past in theirs:
            if (start is None or past is None or start < past) and (
                first is None or stop is None or first < stop
            ):
                return False
    return not (our_nulls and their_nulls)


def both(parts: Iterable[list[Box]]) -> list[Box]:
    boxes = _ANY_ROW
    for part in parts:
        if len(boxes) * len(part) <= _MAX_BOXES:
            met = (_meet(first, second) for first in boxes for second in part)
            boxes = [box for box in met if box is not None]
    return boxes


def _either(parts: Iterable[list[Box]]) -> list[Box]:
    boxes = [box for part in parts for box in part]
    return boxes if len(boxes) <= _MAX_BOXES else _ANY_ROW


def _meet(one: Box, other: Box) -> Box | None:
    box = one | other
    for subject in one.keys() & other.keys():
        (ours, our_nulls), (theirs, their_nulls) = one[subject], other[subject]
        ranges = [met for first in ours for second in theirs if (met := _shared(first, second))]
        if not ranges and not (our_nulls and their_nulls):
            return None
        box[subject] = ranges, our_nulls and their_nulls
    return box


def _shared(one: Any, other: Any) -> Range | None:
    start = other[0] if one[0] is None else one[0] if other[0] is None else max(one[0], other[0])
    stop = other[1] if one[1] is None else one[1] if other[1] is None else min(one[1], other[1])
    return Range(start, stop) if start is None or stop is None or start < stop else None
