"""Index pruning: probes summary indexes to rule out files, blocks and rows that bounds cannot.

A *probe* is a function that reads a summary, and says which of its rows may match. `probes_for`
turns a pruning condition (the query's filter, with its constants known) into probes, once for a
query. `IndexPruner` runs them on the summaries of the selected files. With a Bloom filter on a and
an n-gram index on s:

    a = 5 AND s LIKE '%xyz%'    two probes, both of which must allow a file
    a = 5 OR s LIKE '%xyz%'     one AnyProbe, with a choice for each side

A file that has no summary is kept.
"""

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
from skipstone.model.values.sort_keys import sort_key_codec
from skipstone.model.values.zone_maps import Positions, StatsSubject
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
    """One probe of one summary index. `layout` is the index."""

    layout: Layout
    probe: Probe


class AnyProbe(NamedTuple):
    """The probes for an OR.

    Each choice is one side of the OR, with its own probes. A row can match only if, for some
    choice, the bounds allow the condition and all the probes allow the row.
    """

    choices: Sequence[tuple[PruningCondition, Sequence[IndexProbe | AnyProbe]]]


def probes_for(
    condition: PruningCondition, indexes: Sequence[Layout]
) -> list[IndexProbe | AnyProbe]:
    """Return the probes that these indexes offer for the condition. A match must pass them all.

    An index is first asked about whole index keys, and only failing that about each key column.
    """
    parts, probes = list(conjuncts_of(condition)), list[IndexProbe | AnyProbe]()
    for index in indexes:
        handler, spec = summary_handler(index), spec_of(index)
        for questions in (_whole_key_questions(parts, index), _key_column_questions(parts, index)):
            accepted = [found for each in questions if (found := handler.probe(spec, each))]
            probes += (IndexProbe(index, each) for each in accepted)
            if accepted:
                break
    for part in (each for each in parts if isinstance(each, Junction)):
        choices = [(each, probes_for(each, indexes)) for each in part.parts]
        if any(own for _, own in choices):
            probes.append(AnyProbe(choices))
    return probes


def indexes_in(probe: IndexProbe | AnyProbe) -> Iterator[Layout]:
    """Yield each index that the probe reads."""
    if isinstance(probe, IndexProbe):
        yield probe.layout
    for _, probes in probe.choices if isinstance(probe, AnyProbe) else ():
        for each in probes:
            yield from indexes_in(each)


def _whole_key_questions(parts: Sequence[PruningCondition], index: Layout) -> Iterator[Question]:
    """Yield an `Equals` question, if the condition lists the values of all the index's key columns.

    For an index on (a, b), `a IN (1, 2) AND b = 7` lists (1, 7) and (2, 7). Nothing is yielded if
    the combinations outnumber both `_MAX_COMBINATIONS` and the longest list.
    """
    ids = [key.column_id for key in index.keys]
    lists: dict[StatsSubject, pa.Array] = {}
    for part in parts:
        if isinstance(part, InList) and part.keys.keys() >= set(ids):
            yield Equals([part.keys[id_] for id_ in ids])
            return
        if isinstance(part, InRanges) and part.subject in ids and not part.nulls:
            known = lists.get(part.subject)
            if part.listed_keys and (known is None or len(part.listed_keys) < len(known)):
                lists[part.subject] = part.listed_keys
    sizes = [len(lists.get(id_, ())) for id_ in ids]
    if 0 < math.prod(sizes) <= max(_MAX_COMBINATIONS, *sizes):
        grid = np.indices(sizes).reshape(len(ids), -1)
        yield Equals([lists[id_].take(at) for id_, at in zip(ids, grid, strict=True)])


def _key_column_questions(parts: Sequence[PruningCondition], index: Layout) -> Iterator[Question]:
    """Yield a `Contains` or `Between` question for each condition on one of the key columns."""
    for number, column in enumerate(index.key_columns):
        for part in parts:
            if isinstance(part, ContainsText) and part.subject == column.id and part.texts:
                yield Contains(number, part.texts)
            elif isinstance(part, InRanges) and part.subject == column.id and not part.any_value:
                lows, highs = part.ends()
                if not len(lows):  # with no range, the arrays may have the wrong type
                    codec = sort_key_codec(column.type)
                    lows = highs = _NO_NUMBERS if codec and codec.has_integer_keys else _NO_BYTES
                yield Between(number, lows, highs, part.nulls)


RowMatch = bool | BitMap
"""The rows of a file that may match: all, none, or those at these positions."""

_Survivors = tuple[Positions, list[range] | None]
"""The blocks of a file that may match, and the ranges of its matching rows if those are few."""

PROBE_COST = 2 << 10
"""Probing one file's summary takes about as long as reading this many bytes."""
# BLANK
_COST_PER_BYTE = 1 / 32  # a summary that fits the cache is read once, for many queries
# With a budget and at least twice this many files, about this many are probed first, as a trial.
_TRIAL_FILES = 8
_FEW_ROWS = 4096


class SummarySource(Protocol):
    """Reads stored summaries, through a cache of `capacity` bytes."""

    @property
    def capacity(self) -> int: ...

    def piece(self, summary: Summary, file_number: int | None) -> memoryview | None:
        """Return one file's summary, or the whole cube's if `file_number` is None, if it exists."""


@dataclass
class IndexPruningStats:
    """What index pruning did in one scan, for EXPLAIN.

    The first three are keyed by a probe's label, such as "by_user (bloom)".

    Attributes:
        files: How many files each probe ruled out.
        blocks: How many blocks each probe ruled out.
        remarks: Why a probe was not run on all files, or "" if it was.
        probed: The name of each index that was probed, by its id.
    """

    files: Counter[str] = field(default_factory=Counter)
    blocks: Counter[str] = field(default_factory=Counter)
    remarks: dict[str, str] = field(default_factory=dict)
    probed: dict[str, str] = field(default_factory=dict)


class IndexPruner:
    """Prunes selections of a table's own cubes by its summary indexes, for one condition.

    Args:
        summaries: The built summaries, by index id and then by cube id.
    """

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
        self._probes = probes_for(condition, built)
        self._labels = [_label(probe) for probe in self._probes]
        self.stats = IndexPruningStats(remarks=dict.fromkeys(self._labels, ""))

    @property
    def has_probes(self) -> bool:
        return bool(self._probes)

    def prune(
        self, selections: list[RowGroupSelection], budget: float | None
    ) -> list[RowGroupSelection]:
        """Return the selections without the files, blocks and rows that the summaries rule out.

        Args:
            budget: The most that probing may cost, in bytes, or None to probe in any case. With a
                budget, many files are probed only if a trial on a few of them rules something out.
        """
        if budget is not None and self._cost(selections) > budget:
            self._remark("not asked, since that would cost more than it can save")
            return selections
        files = [
            (at, number, blocks)
            for at, selection in enumerate(selections)
            if self._may_hold_any(selection)
            for number, blocks in selection.by_file().items()
        ]
        survivors: dict[int, _Survivors] = {}

        def probe_files(indices: range) -> None:
            for i in (i for i in indices if i not in survivors):
                at, number, blocks = files[i]
                survivors[i] = self._probe_file(selections[at], number, blocks)

        if budget is not None and len(files) >= 2 * _TRIAL_FILES:
            probe_files(range(0, len(files), len(files) // _TRIAL_FILES))
            if all(
                not rows and len(left) == len(files[at][2])
                for at, (left, rows) in survivors.items()
            ):
                self._remark(f"asked of only {len(survivors)} files, of which it removed nothing")
                return selections
        probe_files(range(len(files)))
        self.stats.probed = {
            each.id: each.name for probe in self._probes for each in indexes_in(probe)
        }
        return _regrouped(selections, files, survivors)

    def _remark(self, text: str) -> None:
        self.stats = IndexPruningStats(remarks=dict.fromkeys(self._labels, text))

    def _cost(self, selections: Sequence[RowGroupSelection]) -> float:
        """Estimate what probing all the selected files costs, in bytes."""
        ids = {index.id for probe in self._probes for index in indexes_in(probe)}
        probes, size = 0, 0.0
        for selection in selections:
            cube, files = selection.cube, len(selection.file_numbers())
            for summary in filter(None, (self._summaries[id_].get(cube.id) for id_ in ids)):
                probes, size = probes + files, size + summary.size * files / cube.files
        return probes * PROBE_COST + size * (_COST_PER_BYTE if size < self._source.capacity else 1)

    def _may_hold_any(self, selection: RowGroupSelection) -> bool:
        """Whether the summaries of the whole cube allow a match. If not, count it as ruled out."""
        for probe, label in zip(self._probes, self._labels, strict=True):
            if selection.cube.files > 1 and not self._matching_rows(probe, selection, None):
                self.stats.files[label] += len(selection.file_numbers())
                self.stats.blocks[label] += len(selection.blocks)
                return False
        return True

    def _probe_file(
        self, selection: RowGroupSelection, number: int, blocks: Positions
    ) -> _Survivors:
        """Run all the probes on one file, and return what is left of its blocks."""
        match: RowMatch = True
        for probe, label in zip(self._probes, self._labels, strict=True):
            before = len(blocks)
            match = _intersection(match, self._matching_rows(probe, selection, number))
            if not match:
                blocks = blocks[:0]
            elif isinstance(match, BitMap):
                spans = selection.positions(number, blocks)
                blocks = blocks[[match.range_cardinality(s.start, s.stop) > 0 for s in spans]]
            self.stats.blocks[label] += before - len(blocks)
            if not len(blocks):
                self.stats.files[label] += 1
                return blocks, None
        if isinstance(match, BitMap) and len(match) <= _FEW_ROWS:
            spans = selection.positions(number, blocks)
            return blocks, _as_ranges(match & BitMap.union(BitMap(), *map(BitMap, spans)))
        return blocks, None

    def _matching_rows(
        self, probe: IndexProbe | AnyProbe, selection: RowGroupSelection, number: int | None
    ) -> RowMatch:
        """Return the rows that one probe allows in a file or, if `number` is None, in the cube."""
        if isinstance(probe, IndexProbe):
            summary = self._summaries[probe.layout.id].get(selection.cube.id)
            data = self._source.piece(summary, number) if summary else None
            found = True if data is None else _as_row_match(probe.probe(data))
            return bool(found) if number is None else found
        match: RowMatch = False
        for condition, probes in probe.choices:
            own: RowMatch = self._bounds_allow(condition, selection, number)
            for each in probes:
                own = own and _intersection(own, self._matching_rows(each, selection, number))
            if (match := _union(match, own)) is True:
                break
        return match

    def _bounds_allow(
        self, condition: PruningCondition, selection: RowGroupSelection, number: int | None
    ) -> bool:
        manifest = selection.manifest
        if number is None:
            return bool(condition.may_match(manifest.blocks).any())
        blocks = np.arange(*manifest.block_file.searchsorted([number, number + 1]))
        return bool(condition.may_match(manifest.blocks.take(blocks)).any())


def _label(probe: IndexProbe | AnyProbe) -> str:
    """Return the probe's label in EXPLAIN."""
    return " or ".join(dict.fromkeys(f"{each.name} ({each.kind})" for each in indexes_in(probe)))


def _as_row_match(found: bool | Iterable[int] | None) -> RowMatch:
    """Return what an index handler's probe found, in any of its allowed forms, as a `RowMatch`."""
    if isinstance(found, np.ndarray) and found.dtype != bool:
        return BitMap(array.array("I", found.astype(np.uint32).tobytes()))
    if isinstance(found, np.ndarray):
        return _as_row_match(found.nonzero()[0])
    if isinstance(found, Iterable):
        return found if isinstance(found, BitMap) else BitMap(found)
    return found is None or bool(found)  # a handler that says nothing has ruled nothing out


def _union(one: RowMatch, other: RowMatch) -> RowMatch:
    if isinstance(one, BitMap) and isinstance(other, BitMap):
        return one | other
    return one if one is True or not other else other


def _intersection(one: RowMatch, other: RowMatch) -> RowMatch:
    if isinstance(one, BitMap) and isinstance(other, BitMap):
        return one & other
    return other if one is True or not other else one


def _as_ranges(rows: BitMap) -> list[range]:
    """Return the positions as ranges: {1, 2, 3, 7} gives range(1, 4) and range(7, 8)."""
    positions = np.frombuffer(rows.to_array(), np.uint32).astype(np.int64)
    is_last = np.append(np.diff(positions) > 1, True)
    firsts = positions[np.append(True, is_last[:-1])]
    return list(map(range, firsts.tolist(), (positions[is_last] + 1).tolist()))


def _regrouped(
    selections: Sequence[RowGroupSelection],
    files: Sequence[tuple[int, int, Positions]],
    survivors: Mapping[int, _Survivors],
) -> list[RowGroupSelection]:
    """Put what is left of each file together again, as one selection for each cube.

    Args:
        files: For each file, the index of its selection, its number, and its blocks before probing.
        survivors: What is left of each, by its index in `files`.
    """
    blocks: dict[int, list[Positions]] = {}
    row_ranges: dict[int, dict[int, list[range]]] = {}
    for i, (at, number, before) in enumerate(files):
        left, rows = survivors[i]
        if len(left):
            blocks.setdefault(at, []).append(left)
            if rows or len(left) < len(before):
                ranges = rows or selections[at].positions(number, left)
                row_ranges.setdefault(at, {})[number] = ranges
    return [
        selections[at]._replace(blocks=np.concatenate(each), row_ranges=row_ranges.get(at, {}))
        for at, each in blocks.items()
    ]
