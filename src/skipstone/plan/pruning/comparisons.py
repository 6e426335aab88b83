"""Turns one test of a field, and the values of one run, into a condition on its keys."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from skipstone.model.values.sort_keys import SortKeyCodec, TypeFamily, key_space
from skipstone.model.values.types import SqlType
from skipstone.model.values.zone_maps import Subject
from skipstone.plan.expr.constants import UNTYPED, Bindings, ConstantExpr
from skipstone.plan.expr.predicates import AMONG, HOLDS, Comparison
from skipstone.plan.pruning.constant_bounds import KeyBand, places
from skipstone.plan.pruning.pruning_predicates import (
    ContainsText,
    InRanges,
    PruningCondition,
    Range,
    all_of,
)
from skipstone.sql.codegen.key_expressions import canonical_text

TEXT_TESTS = ("LIKE", "ILIKE", "STARTS WITH", "ENDS WITH", "CONTAINS")

_EVERYTHING = Range(None, None)
_EQUALITIES = ("=", "<>", "IN", "NOT IN", "IS DISTINCT FROM", "IS NOT DISTINCT FROM")
_WILDCARD = re.compile("[%_]")
_TRUE = ConstantExpr(("true",), plain="true")


class PrunableField(NamedTuple):
    """Something that may have bounds or a summary: a column, a part of one, or an expression."""

    id: Subject
    type: SqlType


def compare(
    field: PrunableField, test: Comparison, values: Bindings, binary_text: bool
) -> PruningCondition | None:
    """`binary_text` says that no default collation is set, so that text compares by bytes."""
    operator, operands = test.operator, test.operands
    space = key_space(field.type)
    if operator.endswith(HOLDS):
        operator, operands = "=" if operator == HOLDS else "<>", (_TRUE,)
    if operator == "IS NULL":
        return InRanges(field.id, [], nulls=True)
    if operator == "IS NOT NULL":
        return InRanges(field.id, [_EVERYTHING])
    if space is None or (space.family in (TypeFamily.TEXT, TypeFamily.ENUM) and not binary_text):
        return None
    if space.family is TypeFamily.ENUM and operator not in _EQUALITIES:
        return None  # its bounds are in the order of the labels, not of the type
    if operator.endswith(TEXT_TESTS):
        return _bind_text(field, test, values) if space.family is TypeFamily.TEXT else None

    found = places(field.type, space, operands, values)
    if found is None:
        return None
    nulls = False
    if operator == AMONG:
        operator, nulls = "IN", None in found
    if operator.endswith("DISTINCT FROM"):
        is_distinct = operator == "IS DISTINCT FROM"
        if found[0] is None:
            return InRanges(field.id, [_EVERYTHING] if is_distinct else [], nulls=not is_distinct)
        operator, nulls = ("<>", True) if is_distinct else ("=", False)
    ranges = [keys for steps in _ranges(operator, found) if (keys := _as_keys(steps, space))]
    return InRanges(field.id, ranges, nulls)


def _ranges(operator: str, found: Sequence[KeyBand | None]) -> list[Range]:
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


def _as_keys(steps: Range, space: SortKeyCodec) -> Range | None:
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


def compare_unordered(
    field: PrunableField, test: Comparison, values: Bindings
) -> PruningCondition | None:
    """For a type with no bounds, whose summaries hold the canonical text of each value."""
    type_, operands = field.type, test.operands
    if type_.collation and test.operator in TEXT_TESTS:
        return mentions(field.id, test, values)
    if test.operator not in ("=", "IN") or not canonical_text("", type_):
        return None
    own = (UNTYPED, type_.text) if not type_.collation else (UNTYPED,)
    if any(constant.type not in own for constant in values.constants(operands)):
        return None
    texts = values.converted(operands, canonical_text(f"CAST({{}} AS {type_.text})", type_) or "")
    keys = [text.encode() for _, text in texts if text is not None]
    return InRanges(field.id, [Range(key, key + b"\0") for key in keys])


def mentions(subject: Subject, test: Comparison, values: Bindings) -> ContainsText | None:
    """For a test of text that is not negated."""
    [(type_, pattern)] = values.constants(test.operands)
    if pattern is None or type_ not in (UNTYPED, "VARCHAR"):
        return None
    texts = _WILDCARD.split(pattern) if test.operator.endswith("LIKE") else [pattern]
    return ContainsText(subject, [text.encode(errors="replace").decode() for text in texts if text])


def _bind_text(field: PrunableField, test: Comparison, values: Bindings) -> PruningCondition | None:
    [(type_, pattern)] = values.constants(test.operands)
    if pattern is None:
        return InRanges(field.id, [])
    if type_ not in (UNTYPED, "VARCHAR"):
        return None
    operator = test.operator.removeprefix("NOT ")
    has_texts = mentions(field.id, test, values) if operator == test.operator else None
    if operator not in ("LIKE", "STARTS WITH"):
        return has_texts
    prefix = _WILDCARD.split(pattern)[0] if operator == "LIKE" else pattern
    rest = pattern[len(prefix) :] if operator == "LIKE" else "%"
    first = prefix.encode(errors="surrogatepass")
    past = first + (b"\xff" if rest else b"\0")  # no UTF-8 text holds the byte FF
    if operator == test.operator:
        is_open = rest and not prefix
        return all_of([None if is_open else InRanges(field.id, [Range(first, past)]), has_texts])
    if rest.strip("%"):
        return None
    return InRanges(field.id, [Range(None, first), Range(past, None)])
