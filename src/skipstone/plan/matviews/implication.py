"""Filter implication: one filter implies another if no row can pass the first and fail the second.

A materialized view can answer a query only if the query's filter implies the view's. A set of rows
is described as a union of *boxes*. A box gives ranges of sort keys (values, encoded so that they
compare alike) for some expressions, and says nothing of the others. For an INTEGER x:

    passes x > 10      x in [11, ..)
    fails x > 5        x in [.., 6), or NULL

These do not overlap, so `x > 10` implies `x > 5`. But `x > 10 OR x IS NULL` does not, since both
sides then allow NULL.

Boxes may hold more rows than they should, and never fewer. So if none overlap that is proof, and if
some do, nothing is known.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from skipstone.model.schema.definitions import Column
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.expressions import reads_clock
from skipstone.plan.expr.predicates import BooleanPredicate, Predicate, failure_of
from skipstone.plan.matviews.canonical_form import Canonicalizer, type_of
from skipstone.plan.pruning.comparisons import PrunableField, bind_comparison
from skipstone.plan.pruning.prunable_fields import Evaluator
from skipstone.plan.pruning.pruning_predicates import InRanges, Range, conjuncts_of

Box = dict[str, tuple[Sequence[Range], bool]]
"""For the canonical text of each expression: its ranges, and whether it may be NULL."""

_ANY_ROW: list[Box] = [{}]
_MAX_BOXES = 64


class RangeDnf:
    """Turns predicates into unions of boxes: a disjunctive normal form over ranges."""

    def __init__(self, canonical: Canonicalizer, bindings: Bindings, evaluator: Evaluator) -> None:
        self._canonical = canonical
        self._bindings = bindings
        self._evaluator = evaluator

    def passing(self, predicate: Predicate | None) -> list[Box]:
        """Return boxes that hold every row on which the predicate is true."""
        if isinstance(predicate, BooleanPredicate):
            parts = map(self.passing, predicate.parts)
            return _union(parts) if predicate.is_or else intersection(parts)
        if predicate is None or reads_clock(subject := predicate.subject):
            return _ANY_ROW
        # The clock stands still for a statement only where a column is compared with it.
        if not isinstance(subject, Column) and any(map(reads_clock, predicate.operands)):
            return _ANY_ROW
        type_ = type_of(subject, self._bindings, self._evaluator)
        found = type_ and bind_comparison(
            PrunableField(0, type_), predicate, self._bindings, binary_text=True
        )
        known = [
            each for each in (conjuncts_of(found) if found else ()) if isinstance(each, InRanges)
        ]
        return intersection(
            [{self._canonical(subject): (each.ranges, each.nulls)}] for each in known
        )

    def failing(self, predicate: Predicate | None) -> list[Box]:
        """Return boxes that hold every row on which the predicate is false or NULL.

        As for `failure_of`, the predicate's filter must be fully understood.
        """
        return self.passing(failure_of(predicate, self._bindings))


def overlap(one: Sequence[Box], other: Sequence[Box]) -> bool:
    """Whether some row may lie in both unions of boxes.

    A query asks this for each view that has a filter, so it does not build the intersection.
    """
    for first in one:
        for second in other:
            for subject, (theirs, has_nulls) in second.items():
                if subject in first and _are_disjoint(*first[subject], theirs, has_nulls):
                    break
            else:
                return True
    return False


def _are_disjoint(ours: Any, our_nulls: bool, theirs: Any, their_nulls: bool) -> bool:
    for start, stop in ours:
        for first, past in theirs:
            if (start is None or past is None or start < past) and (
                first is None or stop is None or first < stop
            ):
                return False
    return not (our_nulls and their_nulls)


def intersection(parts: Iterable[list[Box]]) -> list[Box]:
    """Return the intersection of unions of boxes. A union that would make too many is ignored."""
    boxes = _ANY_ROW
    for part in parts:
        if len(boxes) * len(part) <= _MAX_BOXES:
            met = (_intersect_boxes(first, second) for first in boxes for second in part)
            boxes = [box for box in met if box is not None]
    return boxes


def _union(parts: Iterable[list[Box]]) -> list[Box]:
    """Return the union of unions of boxes, or the box of all rows if they are too many."""
    boxes = [box for part in parts for box in part]
    return boxes if len(boxes) <= _MAX_BOXES else _ANY_ROW


def _intersect_boxes(one: Box, other: Box) -> Box | None:
    """Return the intersection of two boxes, or None if it is empty."""
    box = one | other
    for subject in one.keys() & other.keys():
        (ours, our_nulls), (theirs, their_nulls) = one[subject], other[subject]
        ranges = [
            met for first in ours for second in theirs if (met := _intersect_ranges(first, second))
        ]
        if not ranges and not (our_nulls and their_nulls):
            return None
        box[subject] = ranges, our_nulls and their_nulls
    return box


def _intersect_ranges(one: Any, other: Any) -> Range | None:
    """Return the intersection of two ranges, or None if it is empty."""
    start = other[0] if one[0] is None else one[0] if other[0] is None else max(one[0], other[0])
    stop = other[1] if one[1] is None else one[1] if other[1] is None else min(one[1], other[1])
    return Range(start, stop) if start is None or stop is None or start < stop else None
