"""Asks the summaries which of the selected files, blocks and rows may still match."""

from __future__ import annotations

import array
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from skipstone.index.handler import Between, Contains, Equals, Probe, Question
from skipstone.index.registry import is_known, spec_of, summary_handler
from skipstone.model.state.layout import Layout
from skipstone.model.state.summary import Summary
from skipstone.model.values.sort_keys import key_space
from skipstone.model.values.zone_maps import Positions, Subject
from skipstone.plan.pruning.pruning_predicates import (
    ContainsText,
    InList,
    InRanges,
    Junction,
    PruningCondition,
    conjuncts_of,
)
from skipstone.plan.pruning.zone_pruning import RowGroupSelection

_MAX_COMBINATIONS = 100_000
_NO_NUMBERS, _NO_BYTES = pa.nulls(0, pa.int64()), pa.nulls(0, pa.large_binary())


class IndexProbe(NamedTuple):
    layout: Layout
    probe: Probe


class AnyProbe(NamedTuple):
    """A row matches only if, for one of the choices, the bounds allow it and all the asks do."""

    choices: Sequence[tuple[PruningCondition, Sequence[IndexProbe | AnyProbe]]]


def asks_for(condition: PruningCondition, indexes: Sequence[Layout]) -> list[IndexProbe | AnyProbe]:
    """A row matches only if all of them allow it."""
    parts, asks = list(conjuncts_of(condition)), list[IndexProbe | AnyProbe]()
    for index in indexes:
        handler, spec = summary_handler(index), spec_of(index)
        for questions in (_about_rows(parts, index), _about_keys(parts, index)):
            probes = [probe for each in questions if (probe := handler.probe(spec, each))]
            asks += (IndexProbe(index, probe) for probe in probes)
            if probes:
                break
    for part in (each for each in parts if isinstance(each, Junction)):
        choices = [(each, asks_for(each, indexes)) for each in part.parts]
        if any(own for _, own in choices):
            asks.append(AnyProbe(choices))
    return asks


def indexes_in(ask: IndexProbe | AnyProbe) -> Iterator[Layout]:
    if isinstance(ask, IndexProbe):
        yield ask.layout
    for _, asks in ask.choices if isinstance(ask, AnyProbe) else ():
        for each in asks:
            yield from indexes_in(each)


def _about_rows(parts: Sequence[PruningCondition], index: Layout) -> Iterator[Question]:
    """If the values of all the keys are listed."""
    ids = [key.column_id for key in index.keys]
    lists: dict[Subject, pa.Array] = {}
    for part in parts:
        if isinstance(part, InList) and part.keys.keys() >= set(ids):
            yield Equals([part.keys[id_] for id_ in ids])
            return
        if isinstance(part, InRanges) and part.subject in ids and not part.nulls:
            known = lists.get(part.subject)
            if part.listed and (known is None or len(part.listed) < len(known)):
                lists[part.subject] = part.listed
    sizes = [len(lists.get(id_, ())) for id_ in ids]
    if 0 < math.prod(sizes) <= max(_MAX_COMBINATIONS, *sizes):
        grid = np.indices(sizes).reshape(len(ids), -1)
        yield Equals([lists[id_].take(at) for id_, at in zip(ids, grid, strict=True)])


def _about_keys(parts: Sequence[PruningCondition], index: Layout) -> Iterator[Question]:
    for number, column in enumerate(index.key_columns):
        for part in parts:
            if isinstance(part, ContainsText) and part.subject == column.id and part.texts:
                yield Contains(number, part.texts)
            elif isinstance(part, InRanges) and part.subject == column.id and not part.any_value:
                lows, highs = part.ends()
                if not len(lows):  # so their type is not known
                    space = key_space(column.type)
                    lows = highs = _NO_NUMBERS if space and space.has_numbers else _NO_BYTES
                yield Between(number, lows, highs, part.nulls)


Answer = bool | BitMap
"""The rows of a file that may match: all, none, or those at these positions."""

_Left = tuple[Positions, list[range] | None]
"""The blocks of a file that may match; and the rows, if those are few."""

PROBE_COST = 2 << 10
_COST_PER_BYTE = 1 / 32  # a summary is read once, and then kept
_TRIAL_FILES = 8
_FEW_ROWS = 4096


class SummarySource(Protocol):
    capacity: int

    def piece(self, summary: Summary, file_number: int | None) -> memoryview | None:
        """That of a file, or with None of the whole cube. None if there is none."""


@dataclass
class IndexPruningStats:
    """What the summaries did, by the names of their indexes. `asked` has those, by their ids."""

    files: Counter[str] = field(default_factory=Counter)
    blocks: Counter[str] = field(default_factory=Counter)
    remarks: dict[str, str] = field(default_factory=dict)
    asked: dict[str, str] = field(default_factory=dict)


class IndexPruner:
    """For one condition on a table, which has the `summaries` of these indexes."""

    def __init__(
        self,
        condition: PruningCondition,
        indexes: Sequence[Layout],
        summaries: Mapping[str, Mapping[str, Summary]],
        source: SummarySource,
    ) -> None:
        self._summaries = summaries
        self._source = source
        built = [each for each in indexes if summaries.get(each.id) and is_known(each)]
        self._asks = asks_for(condition, built)
        self._names = [_names(ask) for ask in self._asks]
        self.removed = IndexPruningStats(remarks=dict.fromkeys(self._names, ""))

    @property
    def has_questions(self) -> bool:
        return bool(self._asks)

    def sift(
        self, selections: list[RowGroupSelection], budget: float | None
    ) -> list[RowGroupSelection]:
        """With a `budget`, in bytes, they are not asked if that would cost more, or seems vain."""
        if budget is not None and self._cost(selections) > budget:
            self._remark("not asked, since that would cost more than it can save")
            return selections
        files = [
            (at, number, blocks)
            for at, selection in enumerate(selections)
            if self._may_hold_any(selection)
            for number, blocks in selection.by_file().items()
        ]
        kept: dict[int, _Left] = {}

        def sift_files(places: range) -> None:
            for place in (place for place in places if place not in kept):
                at, number, blocks = files[place]
                kept[place] = self._sift_file(selections[at], number, blocks)

        if budget is not None and len(files) >= 2 * _TRIAL_FILES:
            sift_files(range(0, len(files), len(files) // _TRIAL_FILES))
            if all(
                not rows and len(left) == len(files[at][2]) for at, (left, rows) in kept.items()
            ):
                self._remark(f"asked of only {len(kept)} files, of which it removed nothing")
                return selections
        sift_files(range(len(files)))
        self.removed.asked = {each.id: each.name for ask in self._asks for each in indexes_in(ask)}
        return _regrouped(selections, files, kept)

    def _remark(self, text: str) -> None:
        self.removed = IndexPruningStats(remarks=dict.fromkeys(self._names, text))

    def _cost(self, selections: Sequence[RowGroupSelection]) -> float:
        ids = {index.id for ask in self._asks for index in indexes_in(ask)}
        probes, size = 0, 0.0
        for selection in selections:
            cube, files = selection.cube, len(selection.file_numbers())
            for summary in filter(None, (self._summaries[id_].get(cube.id) for id_ in ids)):
                probes, size = probes + files, size + summary.size * files / cube.files
        return probes * PROBE_COST + size * (_COST_PER_BYTE if size < self._source.capacity else 1)

    def _may_hold_any(self, selection: RowGroupSelection) -> bool:
        for ask, name in zip(self._asks, self._names, strict=True):
            if selection.cube.files > 1 and not self._answer(ask, selection, None):
                self.removed.files[name] += len(selection.file_numbers())
                self.removed.blocks[name] += len(selection.blocks)
                return False
        return True

    def _sift_file(self, selection: RowGroupSelection, number: int, blocks: Positions) -> _Left:
        answer: Answer = True
        for ask, name in zip(self._asks, self._names, strict=True):
            answer, before = _both(answer, self._answer(ask, selection, number)), len(blocks)
            if not answer:
                blocks = blocks[:0]
            elif isinstance(answer, BitMap):
                spans = selection.positions(number, blocks)
                blocks = blocks[[answer.range_cardinality(s.start, s.stop) > 0 for s in spans]]
            self.removed.blocks[name] += before - len(blocks)
            if not len(blocks):
                self.removed.files[name] += 1
                return blocks, None
        if isinstance(answer, BitMap) and len(answer) <= _FEW_ROWS:
            spans = selection.positions(number, blocks)
            return blocks, _runs(answer & BitMap.union(BitMap(), *map(BitMap, spans)))
        return blocks, None

    def _answer(
        self, ask: IndexProbe | AnyProbe, selection: RowGroupSelection, number: int | None
    ) -> Answer:
        if isinstance(ask, IndexProbe):
            summary = self._summaries[ask.layout.id].get(selection.cube.id)
            piece = self._source.piece(summary, number) if summary else None
            found = True if piece is None else _as_answer(ask.probe(piece))
            return bool(found) if number is None else found
        answer: Answer = False
        for condition, asks in ask.choices:
            own: Answer = self._bounds_allow(condition, selection, number)
            for each in asks:
                own = own and _both(own, self._answer(each, selection, number))
            if (answer := _either(answer, own)) is True:
                break
        return answer

    def _bounds_allow(
        self, condition: PruningCondition, selection: RowGroupSelection, number: int | None
    ) -> bool:
        manifest = selection.manifest
        if number is None:
            return bool(condition.may_match(manifest.blocks).any())
        blocks = np.arange(*manifest.block_file.searchsorted([number, number + 1]))
        return bool(condition.may_match(manifest.blocks.take(blocks)).any())


def _names(ask: IndexProbe | AnyProbe) -> str:
    return " or ".join(dict.fromkeys(f"{each.name} ({each.kind})" for each in indexes_in(ask)))


def _as_answer(found: bool | Iterable[int] | None) -> Answer:
    if isinstance(found, np.ndarray) and found.dtype != bool:
        return BitMap(array.array("I", found.astype(np.uint32).tobytes()))
    if isinstance(found, np.ndarray):
        return _as_answer(found.nonzero()[0])
    if isinstance(found, Iterable):
        return found if isinstance(found, BitMap) else BitMap(found)
    return found is None or bool(found)  # a handler that says nothing has ruled nothing out


def _either(one: Answer, other: Answer) -> Answer:
    if isinstance(one, BitMap) and isinstance(other, BitMap):
        return one | other
    return one if one is True or not other else other


def _both(one: Answer, other: Answer) -> Answer:
    if isinstance(one, BitMap) and isinstance(other, BitMap):
        return one & other
    return other if one is True or not other else one


def _runs(rows: BitMap) -> list[range]:
    positions = np.frombuffer(rows.to_array(), np.uint32).astype(np.int64)
    is_last = np.append(np.diff(positions) > 1, True)
    firsts = positions[np.append(True, is_last[:-1])]
    return list(map(range, firsts.tolist(), (positions[is_last] + 1).tolist()))


def _regrouped(
    selections: Sequence[RowGroupSelection],
    files: Sequence[tuple[int, int, Positions]],
    kept: Mapping[int, _Left],
) -> list[RowGroupSelection]:
    blocks: dict[int, list[Positions]] = {}
    stretches: dict[int, dict[int, list[range]]] = {}
    for place, (at, number, before) in enumerate(files):
        left, rows = kept[place]
        if len(left):
            blocks.setdefault(at, []).append(left)
            if rows or len(left) < len(before):
                stretches.setdefault(at, {})[number] = rows or selections[at].positions(
                    number, left
                )
    return [
        selections[at]._replace(blocks=np.concatenate(each), stretches=stretches.get(at, {}))
        for at, each in blocks.items()
    ]
