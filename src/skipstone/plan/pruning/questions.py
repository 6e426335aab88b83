"""Turns a condition into probes of the summaries that can answer for a part of it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from skipstone.index.handler import Between, Contains, Equals, Probe, Question
from skipstone.index.registry import spec_of, summary_handler
from skipstone.model.state.layout import Layout
from skipstone.model.values.sort_keys import key_space
from skipstone.model.values.zone_maps import Subject
from skipstone.plan.pruning.pruning_predicates import (
    Condition,
    Junction,
    Mentions,
    OneOf,
    Within,
    conjuncts_of,
)

_MOST_COMBINATIONS = 100_000
_NO_NUMBERS, _NO_BYTES = pa.nulls(0, pa.int64()), pa.nulls(0, pa.large_binary())


class Ask(NamedTuple):
    layout: Layout
    probe: Probe


class Either(NamedTuple):
    """A row matches only if, for one of the choices, the bounds allow it and all the asks do."""

    choices: Sequence[tuple[Condition, Sequence[Ask | Either]]]


def asks_for(condition: Condition, indexes: Sequence[Layout]) -> list[Ask | Either]:
    """A row matches only if all of them allow it."""
    parts, asks = list(conjuncts_of(condition)), list[Ask | Either]()
    for index in indexes:
        handler, spec = summary_handler(index), spec_of(index)
        for questions in (_about_rows(parts, index), _about_keys(parts, index)):
            probes = [probe for each in questions if (probe := handler.probe(spec, each))]
            asks += (Ask(index, probe) for probe in probes)
            if probes:
                break
    for part in (each for each in parts if isinstance(each, Junction)):
        choices = [(each, asks_for(each, indexes)) for each in part.parts]
        if any(own for _, own in choices):
            asks.append(Either(choices))
    return asks


def indexes_in(ask: Ask | Either) -> Iterator[Layout]:
    if isinstance(ask, Ask):
        yield ask.layout
    for _, asks in ask.choices if isinstance(ask, Either) else ():
        for each in asks:
            yield from indexes_in(each)


def _about_rows(parts: Sequence[Condition], index: Layout) -> Iterator[Question]:
    """If the values of all the keys are listed."""
    ids = [key.column_id for key in index.keys]
    lists: dict[Subject, pa.Array] = {}
    for part in parts:
        if isinstance(part, OneOf) and part.keys.keys() >= set(ids):
            yield Equals([part.keys[id_] for id_ in ids])
            return
        if isinstance(part, Within) and part.subject in ids and not part.nulls:
            known = lists.get(part.subject)
            if part.listed and (known is None or len(part.listed) < len(known)):
                lists[part.subject] = part.listed
    sizes = [len(lists.get(id_, ())) for id_ in ids]
    if 0 < math.prod(sizes) <= max(_MOST_COMBINATIONS, *sizes):
        grid = np.indices(sizes).reshape(len(ids), -1)
        yield Equals([lists[id_].take(at) for id_, at in zip(ids, grid, strict=True)])


def _about_keys(parts: Sequence[Condition], index: Layout) -> Iterator[Question]:
    for number, column in enumerate(index.key_columns):
        for part in parts:
            if isinstance(part, Mentions) and part.subject == column.id and part.texts:
                yield Contains(number, part.texts)
            elif isinstance(part, Within) and part.subject == column.id and not part.any_value:
                lows, highs = part.ends()
                if not len(lows):  # so their type is not known
                    space = key_space(column.type)
                    lows = highs = _NO_NUMBERS if space and space.has_numbers else _NO_BYTES
                yield Between(number, lows, highs, part.nulls)
