"""Whether a materialized view has what a block needs, and the block in terms of its columns.

The view's tables must be among the block's, its joins among the block's joins, and its filter
implied by the block's. All else must be made of what it stores, or of the block's other tables.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from skipstone.model.schema.definitions import Table
from skipstone.plan.analysis.plan_cache import Use
from skipstone.plan.analysis.query_blocks import Block, TableColumn, is_aggregate
from skipstone.plan.expr.constants import Operand, Values, fingerprint
from skipstone.plan.expr.expressions import Call, Term, leaves, replaced
from skipstone.plan.expr.predicates import Test, group, predicate_of, project
from skipstone.plan.matviews.canonical_form import (
    Classes,
    Speller,
    classes_of,
    equated,
    readable,
    type_of,
)
from skipstone.plan.matviews.implication import Box, Boxes, both, overlap
from skipstone.plan.matviews.rollups import MismatchError, Rollups
from skipstone.plan.matviews.storage_plan import Blueprint
from skipstone.plan.matviews.time_grains import Grain, bucketing
from skipstone.plan.pruning.prunable_fields import Evaluator

_KEPT_OUTLINES = 64


class Outline(NamedTuple):
    """All of a match but its filter. It `needs_extremes` if it reads what cannot be subtracted.

    If it `keeps_groups`, each of its groups is one of the view's.
    """

    block: Block
    needs_extremes: bool
    keeps_groups: bool


class Match(NamedTuple):
    """`block` is of the store's columns. Its rows may also be made to pass the `hints`."""

    blueprint: Blueprint
    outline: Outline
    conditions: list[Term]
    hints: list[Term]

    def use(self, store: Table) -> Use:
        def of_store(test: Test) -> Term:
            is_others = any(isinstance(each, TableColumn) for each in leaves(test.subject))
            return None if is_others else test.subject

        tests = filter(None, map(predicate_of, (*self.conditions, *self.hints)))
        predicate = group(False, [project(each, of_store) for each in tests])
        read = {c for term in self.conditions for c in leaves(term)} | self.outline.block.columns
        return Use(store, tuple(c for c in store.columns if c in read), predicate, False)


@dataclass
class Known:
    """What holds for all runs that differ only in the values of the filter."""

    outlines: dict[Blueprint, Outline | str] = field(default_factory=dict)
    names: list[str] | None = None


class Matcher:
    """For one block, and the values of one run."""

    def __init__(self, block: Block, values: Values, evaluator: Evaluator) -> None:
        self._block = block
        self._values = values
        self._evaluator = evaluator
        self._filters: dict[object, _Filter] = {}
        if len(block.matches) >= _KEPT_OUTLINES:
            block.matches.clear()
        texts = tuple(values.sql([each]) for each in block.constants)
        key = texts, fingerprint(values.params_of(",".join(texts)))
        self.known: Known = block.matches.setdefault(key, Known())

    def match(self, blueprint: Blueprint) -> Match | str:
        """Or else why there is none, as a clause."""
        if (outline := self.known.outlines.get(blueprint)) is None:
            try:
                outline = self._outline(blueprint)
            except MismatchError as why:
                outline = str(why)
            self.known.outlines[blueprint] = outline
        if isinstance(outline, str):
            return outline
        own = self._filter(blueprint.classes)
        for needed in blueprint.filters:
            if needed.spelling not in own.conditions and overlap(own.passing, needed.failing):
                return f"the query's filter does not imply {needed.text}"
        try:
            return Match(blueprint, outline, *self._conditions(blueprint, own))
        except MismatchError as why:
            return str(why)

    def _outline(self, blueprint: Blueprint) -> Outline:
        block, theirs = self._block, blueprint.block
        if theirs is None or (blueprint.remark and block.view_id != blueprint.view.id):
            raise MismatchError(blueprint.remark)
        if lacking := [t.name for id_, t in theirs.tables.items() if id_ not in block.tables]:
            raise MismatchError(f"it joins {lacking[0]}, and the query does not")
        classes = classes_of(block.conditions)
        for condition in theirs.conditions:
            if (pair := equated(condition)) and classes.get(pair[0], 0) != classes.get(pair[1], 1):
                raise MismatchError(f"the query does not join by {self._text(condition)}")
        if theirs.keys is not None and block.keys is None:
            raise MismatchError("it groups, and the query does not")
        spell = self._filter(blueprint.classes).spell
        rows = _Rows(blueprint, spell, self._values)
        rollups = Rollups(blueprint, spell, rows.of, self._text)
        keys = {spell(key): rows.of(key) for key in block.keys or ()}

        def result(term: Term) -> Term:
            if block.keys is None:
                return rows.of(term)
            if isinstance(term, Operand) or spell(term) in keys:
                return term if isinstance(term, Operand) else keys[spell(term)]
            if not isinstance(term, Call):
                raise MismatchError(f"the query does not group by {self._text(term)}")
            if is_aggregate(term):
                return rollups.of(term)
            return Call(term.name, term.form, tuple(map(result, term.arguments)))

        new = replace(
            block,
            conditions=(),
            items=tuple(map(result, block.items)),
            keys=None if block.keys is None else tuple(keys.values()),
            having=tuple(map(result, block.having)),
            orders=tuple(each._replace(term=result(each.term)) for each in block.orders),
        )
        own = {column for _, column in blueprint.values}
        is_same = (
            bool(keys) and set(keys.values()) == own and len(block.tables) == len(theirs.tables)
        )
        keeps_groups = is_same and theirs.keys is not None and rollups.are_plain
        return Outline(new, rollups.need_extremes, keeps_groups)

    def _conditions(self, blueprint: Blueprint, own: _Filter) -> tuple[list[Term], list[Term]]:
        rows, classes = _Rows(blueprint, own.spell, self._values), blueprint.classes
        applied = {each.spelling for each in blueprint.filters}
        conditions, hints = [], []
        for spelling, term in own.conditions.items():
            pair = equated(term)
            if spelling in applied or (pair and classes.get(pair[0], 0) == classes.get(pair[1], 1)):
                continue
            try:
                conditions.append(self._condition(term, rows, own))
            except MismatchError:
                theirs = both(each.passing for each in blueprint.filters)
                if overlap(theirs, own.boxes.failing(predicate_of(term))):
                    raise
        for term in self._block.hints:
            try:
                hints.append(self._condition(term, rows, own))
            except MismatchError:
                continue
        return conditions, hints

    def _condition(self, term: Term, rows: _Rows, own: _Filter) -> Term:
        if isinstance(term, Call) and term.name in ("AND", "OR", "NOT"):
            parts = (self._condition(each, rows, own) for each in term.arguments)
            return Call(term.name, term.form, tuple(parts))
        try:
            return rows.of(term)
        except MismatchError:
            test = predicate_of(term)
            buckets = rows.buckets_of(test.subject) if isinstance(test, Test) else ()
            if not (isinstance(test, Test) and buckets):
                raise
        sides = own.boxes.passing(test), own.boxes.passing(test.negated)
        ranges = [r for side in sides for box in side for each, _ in box.values() for r in each]
        type_ = type_of(test.subject, self._values, self._evaluator)
        for grain, start in buckets if type_ and not overlap(*sides) else ():
            if type_ and all(grain.starts_at(edge, type_) for each in ranges for edge in each):
                return replaced(term, test.subject, start)
        raise MismatchError(f"{self._text(term)} cuts through its time buckets")

    def _filter(self, classes: Classes) -> _Filter:
        key = tuple(classes.items()) if classes else ()
        if key not in self._filters:
            spell = Speller(self._values, classes)
            self._filters[key] = _Filter(
                self._block, spell, Boxes(spell, self._values, self._evaluator)
            )
        return self._filters[key]

    def _text(self, term: Term) -> str:
        return readable(term, self._values)


class _Filter:
    """A block's own."""

    def __init__(self, block: Block, spell: Speller, boxes: Boxes) -> None:
        self.spell, self.boxes = spell, boxes
        self.conditions = {spell(term): term for term in block.conditions}
        self._block = block

    @cached_property
    def passing(self) -> list[Box]:
        terms = (*self.conditions.values(), *self._block.hints)
        return both(self.boxes.passing(predicate_of(term)) for term in terms)


class _Rows:
    """Makes a term of one row of the block into one of a row of the store."""

    def __init__(self, blueprint: Blueprint, spell: Speller, values: Values) -> None:
        self._blueprint = blueprint
        self._spell = spell
        self._values = values

    def of(self, term: Term) -> Term:
        blueprint = self._blueprint
        if isinstance(term, Operand):
            return term
        if column := blueprint.offered.get(self._spell(term)):
            return column
        if isinstance(term, TableColumn):
            if blueprint.block and term.table_id in blueprint.block.tables:
                how = "keep" if blueprint.block.keys is None else "group by"
                raise MismatchError(f"it does not {how} {term.name}")
            return term
        assert isinstance(term, Call)
        if blueprint.buckets and (wanted := bucketing(term, self._values)):
            time = term.arguments[wanted.position]
            for grain, start in self.buckets_of(time):
                if grain.lies_within(wanted.grain):
                    return replaced(term, time, start)
        return Call(term.name, term.form, tuple(map(self.of, term.arguments)))

    def buckets_of(self, time: Term) -> list[tuple[Grain, Term]]:
        return self._blueprint.buckets.get(self._spell(time), [])
