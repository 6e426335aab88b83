"""Turns one comparison, with this execution's constants, into a condition on sort keys.

Sort keys are values, encoded as the min/max statistics are. The condition holds wherever the
comparison is true, and may hold elsewhere too. Ranges include their start and exclude their stop.
For an INTEGER x and a VARCHAR s:

    x < 5                   [.., 5)
    x < 4.5                 [.., 5)
    x = 4.5                 no range: nothing matches
    x NOT IN (3, 7)         [.., 3), [4, 7), [8, ..)
    x NOT IN (3, NULL)      no range: it is never true
    x IS DISTINCT FROM 3    [.., 3), [4, ..), or NULL
    s LIKE 'ab%c'           ['ab', 'ab' + the byte FF), and s contains 'ab' and 'c'
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from skipstone.model.values.sort_keys import SortKeyCodec, TypeFamily, sort_key_codec
from skipstone.model.values.types import SqlType
from skipstone.model.values.zone_maps import StatsSubject
from skipstone.plan.expr.constants import UNTYPED, Bindings, Constant, ConstantExpr
from skipstone.plan.expr.predicates import AMONG, HOLDS, IN_LIST, Comparison
from skipstone.plan.pruning.constant_bounds import KeyBand, key_bands, plain_points
from skipstone.plan.pruning.key_ranges import KeyRanges
from skipstone.plan.pruning.pruning_predicates import (
    ContainsText,
    InRanges,
    PruningCondition,
    Range,
    all_of,
)
from skipstone.sql.codegen.key_expressions import canonical_text

TEXT_OPERATORS = ("LIKE", "ILIKE", "STARTS WITH", "ENDS WITH", "CONTAINS")

_EVERYTHING = Range(None, None)
_EQUALITIES = ("=", "<>", "IN", "NOT IN", "IS DISTINCT FROM", "IS NOT DISTINCT FROM")
_NUMBERS = (TypeFamily.NUMBER, TypeFamily.FLOAT, TypeFamily.BOOLEAN)
_WILDCARD = re.compile("[%_]")
_TRUE = ConstantExpr(("true",), atom="true")


class PrunableField(NamedTuple):
    """Something that may have bounds or a summary: a column, a nested field, or an expression.

    `id` is what zone maps and summaries know it by.
    """

    id: StatsSubject
    type: SqlType


def bind_comparison(
    field: PrunableField, comparison: Comparison, bindings: Bindings, binary_text: bool
) -> PruningCondition | None:
    """Return a condition that holds wherever the comparison is true, or None if none is known.

    Args:
        field: What stands for the comparison's subject.
        binary_text: Whether text compares by its bytes, as it does with no default collation.
    """
    operator, operands = comparison.operator, comparison.operands
    codec = sort_key_codec(field.type)
    if operator.endswith(HOLDS):
        operator, operands = "=" if operator == HOLDS else "<>", (_TRUE,)
    if operator == "IS NULL":
        return InRanges(field.id, [], nulls=True)
    if operator == "IS NOT NULL":
        return InRanges(field.id, [_EVERYTHING])
    if codec is None or (codec.family in (TypeFamily.TEXT, TypeFamily.ENUM) and not binary_text):
        return None
    if codec.family is TypeFamily.ENUM and operator not in _EQUALITIES:
        return None  # its bounds are in the order of the labels, not of the type
    if operator.endswith(TEXT_OPERATORS):
        return _bind_text(field, comparison, bindings) if codec.family is TypeFamily.TEXT else None

    bands = key_bands(field.type, codec, operands, bindings)
    if bands is None:
        return None
    nulls = False
    if operator == AMONG:
        operator, nulls = "IN", None in bands
    if operator.endswith("DISTINCT FROM"):
        is_distinct = operator == "IS DISTINCT FROM"
        if bands[0] is None:
            return InRanges(field.id, [_EVERYTHING] if is_distinct else [], nulls=not is_distinct)
        operator, nulls = ("<>", True) if is_distinct else ("=", False)
    ranges = [keys for steps in _ranges(operator, bands) if (keys := _as_keys(steps, codec))]
    return InRanges(field.id, ranges, nulls)


def exact_ranges(type_: SqlType, comparison: Comparison, bindings: Bindings) -> KeyRanges | None:
    """Return exactly the values of a column for which the comparison is true, if that is known.

    The type must have sort keys, text must compare by its bytes, and the operator must be one of
    those in `direct_shapes.py`.

    Raises:
        UnicodeError: If a constant has a lone surrogate, which DuckDB refuses.
    """
    operator, operands, codec = comparison.operator, comparison.operands, sort_key_codec(type_)
    assert codec is not None
    if operator == IN_LIST:
        return _listed_ranges(codec, bindings.items(operands[0]))
    constants = [] if codec.family is TypeFamily.INSTANT else bindings.constants(operands)
    if operator in ("=", "IN") and (points := plain_points(codec, constants)):
        return (
            KeyRanges(points) if len(points) == 1 else KeyRanges.of(points, codec.has_integer_keys)
        )
    if not operands and not operator.endswith(HOLDS):
        is_null = operator == "IS NULL"
        return (
            KeyRanges([], True) if is_null else KeyRanges.of([_EVERYTHING], codec.has_integer_keys)
        )
    if not operands:
        operator, operands = "=" if operator == HOLDS else "<>", (_TRUE,)
    if codec.family is TypeFamily.ENUM and operator not in _EQUALITIES:
        return None
    if codec.family in _NUMBERS and any(each.type == UNTYPED for each in constants):
        return None  # DuckDB refuses a text that is beyond the column's type
    for constant in constants if codec.family is TypeFamily.TEXT else ():
        (constant.text or "").encode()  # raises for a lone surrogate
    bands = key_bands(type_, codec, operands, bindings)
    if bands is None or not all(band is None or band.exact for band in bands):
        return None
    ranges = [keys for steps in _ranges(operator, bands) if (keys := _as_keys(steps, codec))]
    return KeyRanges.of(ranges, codec.has_integer_keys)


def _listed_ranges(codec: SortKeyCodec, items: Sequence[Constant] | None) -> KeyRanges | None:
    """Return the keys of a list's items. Unlike a lone text, a list of texts is not cast."""
    if items is None or (
        items and items[0].type == UNTYPED and codec.family is not TypeFamily.TEXT
    ):
        return None
    points = plain_points(codec, items)
    return None if points is None else KeyRanges.of(points, codec.has_integer_keys)


def _ranges(operator: str, bands: Sequence[KeyBand | None]) -> list[Range]:
    """Return the ranges of values for which the comparison may be true.

    Args:
        bands: For each constant, the values that may compare equal to it, or None for a NULL, which
            nothing compares true with. The values in an inexact band may lie on either side of the
            constant, so they are kept.
    """
    known = [band for band in bands if band is not None]
    if operator in ("=", "IN"):
        return [Range(band.first, band.past) for band in known]
    if operator == "NOT BETWEEN":
        return _ranges("<", bands[:1]) + _ranges(">", bands[1:])
    if len(known) < len(bands):
        return []
    if operator in ("<>", "NOT IN"):
        holes = sorted(band for band in known if band.exact and band.first != band.past)
        starts = [None, *(band.past for band in holes)]
        return list(map(Range, starts, [*(band.first for band in holes), None]))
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


def _as_keys(steps: Range, codec: SortKeyCodec) -> Range | None:
    """Return a range of the codec's steps as sort keys, or None if the type has no value in it."""
    start, stop = steps
    if isinstance(start, bytes) and isinstance(stop, bytes):
        return steps if start < stop else None
    if isinstance(start, bytes) or isinstance(stop, bytes):
        return steps
    start = codec.lowest if start is None else max(start, codec.lowest)
    stop = codec.highest + 1 if stop is None else min(stop, codec.highest + 1)
    if start >= stop:
        return None
    return Range(codec.key(start), None if stop > codec.highest else codec.key(stop))


def bind_unordered(
    field: PrunableField, comparison: Comparison, bindings: Bindings
) -> PruningCondition | None:
    """Return a condition for a type that has no sort keys, such as text with a collation.

    Only a summary can test such a condition. Summaries hold each value as a text that is the same
    for equal values, so they can decide equality, and for text also substrings.
    """
    type_, operands = field.type, comparison.operands
    if type_.collation and comparison.operator in TEXT_OPERATORS:
        return bind_substrings(field.id, comparison, bindings)
    if comparison.operator not in ("=", "IN") or not canonical_text("", type_):
        return None
    own_types = (UNTYPED, type_.text) if not type_.collation else (UNTYPED,)
    if any(constant.type not in own_types for constant in bindings.constants(operands)):
        return None
    texts = bindings.converted(operands, canonical_text(f"CAST({{}} AS {type_.text})", type_) or "")
    keys = [text.encode() for _, text in texts if text is not None]
    return InRanges(field.id, [Range(key, key + b"\0") for key in keys])


def bind_substrings(
    subject: StatsSubject, comparison: Comparison, bindings: Bindings
) -> ContainsText | None:
    """Return the substrings that a text comparison demands. It must not be a negated one.

    `s LIKE '%ab_c'` demands 'ab' and 'c'.
    """
    [(type_, pattern)] = bindings.constants(comparison.operands)
    if pattern is None or type_ not in (UNTYPED, "VARCHAR"):
        return None
    texts = _WILDCARD.split(pattern) if comparison.operator.endswith("LIKE") else [pattern]
    return ContainsText(subject, [text.encode(errors="replace").decode() for text in texts if text])


def _bind_text(
    field: PrunableField, comparison: Comparison, bindings: Bindings
) -> PruningCondition | None:
    """Return the condition for LIKE and its relatives: a range for a prefix, and substrings.

    A negated comparison rules text out only if its pattern is no more than a prefix or a whole
    text: `s NOT LIKE 'ab%'` does, and `s NOT LIKE 'ab%c'` does not.
    """
    [(type_, pattern)] = bindings.constants(comparison.operands)
    if pattern is None:
        return InRanges(field.id, [])
    if type_ not in (UNTYPED, "VARCHAR"):
        return None
    operator = comparison.operator.removeprefix("NOT ")
    substrings = (
        bind_substrings(field.id, comparison, bindings) if operator == comparison.operator else None
    )
    if operator not in ("LIKE", "STARTS WITH"):
        return substrings
    prefix = _WILDCARD.split(pattern)[0] if operator == "LIKE" else pattern
    rest = pattern[len(prefix) :] if operator == "LIKE" else "%"
    first = prefix.encode(errors="surrogatepass")
    past = first + (b"\xff" if rest else b"\0")  # no UTF-8 text holds the byte FF
    if operator == comparison.operator:
        is_open = rest and not prefix
        return all_of([None if is_open else InRanges(field.id, [Range(first, past)]), substrings])
    if rest.strip("%"):
        return None
    return InRanges(field.id, [Range(None, first), Range(past, None)])
