"""Turns a predicate and the values of one run into a condition on keys."""

from __future__ import annotations

import re
from collections.abc import Sequence

from skipstone.model.definitions import Column
from skipstone.model.keys import Family, KeySpace, key_space
from skipstone.plan.conditions import Condition, Range, Within, all_of, any_of
from skipstone.plan.operands import UNTYPED, Values
from skipstone.plan.places import Place, places
from skipstone.plan.predicates import Group, Predicate, Test

_EVERYTHING = Range(None, None)
_EQUALITIES = ("=", "<>", "IN", "NOT IN", "IS DISTINCT FROM", "IS NOT DISTINCT FROM")
_WILDCARD = re.compile("[%_]")


def bind(predicate: Predicate[Column], values: Values, binary_text: bool) -> Condition | None:
    """`binary_text` says that no default collation is set, so that text compares by bytes."""
    if isinstance(predicate, Group):
        parts = [bind(part, values, binary_text) for part in predicate.parts]
        return any_of(parts) if predicate.is_or else all_of(parts)
    column, operator = predicate.subject, predicate.operator
    space = key_space(column.type)
    if operator == "IS NULL":
        return Within(column.id, [], nulls=True)
    if operator == "IS NOT NULL":
        return Within(column.id, [_EVERYTHING])
    if space is None or (space.family in (Family.TEXT, Family.ENUM) and not binary_text):
        return None
    if space.family is Family.ENUM and operator not in _EQUALITIES:
        return None  # its bounds are in the order of the labels, not of the type
    if operator.endswith(("LIKE", "STARTS WITH")):
        return _bind_pattern(predicate, values) if space.family is Family.TEXT else None

    found = places(column.type, space, predicate.operands, values)
    if found is None:
        return None
    nulls = False
    if operator.endswith("DISTINCT FROM"):
        is_distinct = operator == "IS DISTINCT FROM"
        if found[0] is None:
            return Within(column.id, [_EVERYTHING] if is_distinct else [], nulls=not is_distinct)
        operator, nulls = ("<>", True) if is_distinct else ("=", False)
    ranges = [keys for steps in _ranges(operator, found) if (keys := _as_keys(steps, space))]
    return Within(column.id, ranges, nulls)


def _ranges(operator: str, found: Sequence[Place | None]) -> list[Range]:
    """The values for which the comparison may be true. With NULL, it never is."""
    known = [place for place in found if place is not None]
    if operator in ("=", "IN"):
        return [Range(place.first, place.past) for place in known]
    if operator == "NOT BETWEEN":
        return _ranges("<", found[:1]) + _ranges(">", found[1:])
    if len(known) < len(found):
        return []
    if operator in ("<>", "NOT IN"):
        holes = sorted(place for place in known if place.exact and place.first != place.past)
        starts = [None, *(place.past for place in holes)]
        return list(map(Range, starts, [*(place.first for place in holes), None]))
    first, past, exact = known[0]
    return [
        {
            "<": Range(None, first if exact else past),
            "<=": Range(None, past),
            ">": Range(past if exact else first, None),
            ">=": Range(first, None),
            "BETWEEN": Range(first, known[-1].past),
        }[operator]
    ]


def _as_keys(steps: Range, space: KeySpace) -> Range | None:
    """The part of the range that the type can hold, or None if that is empty."""
    start, stop = steps
    if isinstance(start, bytes) and isinstance(stop, bytes):
        return steps if start < stop else None
    if isinstance(start, bytes) or isinstance(stop, bytes):
        return steps
    start = space.lowest if start is None else max(start, space.lowest)
    stop = space.highest + 1 if stop is None else min(stop, space.highest + 1)
    if start >= stop:
        return None
    return Range(space.key(start), None if stop > space.highest else space.key(stop))


def _bind_pattern(test: Test[Column], values: Values) -> Condition | None:
    [(type_, pattern)] = values.constants(test.operands)
    if pattern is None:
        return Within(test.subject.id, [])
    if type_ not in (UNTYPED, "VARCHAR"):
        return None
    prefix = _WILDCARD.split(pattern)[0] if test.operator.endswith("LIKE") else pattern
    rest = pattern[len(prefix) :] if test.operator.endswith("LIKE") else "%"
    first = prefix.encode(errors="surrogatepass")
    past = first + (b"\xff" if rest else b"\0")  # no UTF-8 text holds the byte FF
    if not test.operator.startswith("NOT"):
        return Within(test.subject.id, [Range(first, past)])
    if rest.strip("%"):
        return None
    return Within(test.subject.id, [Range(None, first), Range(past, None)])
