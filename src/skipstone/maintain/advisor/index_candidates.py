"""The copies and summaries that might serve a table's reads, each with its size and its savings."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from itertools import combinations
from typing import NamedTuple

from skipstone.catalog.versions.history import WriteCounts
from skipstone.index.registry import spec_of, summary_handler
from skipstone.maintain.advisor.candidates import Candidate, Names, Saving
from skipstone.maintain.advisor.what_if import HypotheticalLayout, Samples
from skipstone.maintain.advisor.workload import WorkloadQuery, WorkloadScan
from skipstone.model.schema.definitions import Column, Index, SortKey, Table
from skipstone.model.state.deletion_vectors import DeletedRows
from skipstone.model.state.layout import Layout
from skipstone.model.values.sort_keys import key_space
from skipstone.plan.access_path import cost_of, work_for
from skipstone.plan.pruning.index_pruning import PROBE_COST, IndexProbe, asks_for
from skipstone.plan.pruning.pruning_predicates import ContainsText, InRanges, conjuncts_of
from skipstone.plan.pruning.zone_pruning import select
from skipstone.read.scan_plan import QueryContext
from skipstone.sql.codegen.projection import Projection
from skipstone.table.format.sort_key_arrays import read_keys

_MAX_COLUMNS = 4
_MAX_ORDERS = 24
_SAMPLED_FILES = 4
# Measured on TPC-H, and with the three times that merges rewrite a row.
_SECONDS_A_COPIED_BYTE = 60e-9
_SECONDS_A_SUMMED_UP_ROW = {"bloom": 0.5e-6, "ngram": 3e-6}


class _Ask(NamedTuple):
    demand: WorkloadQuery
    at: int
    read: WorkloadScan


class Indexes:
    def __init__(
        self,
        run: QueryContext,
        samples: Samples,
        names: Names,
        table: Table,
        demands: Sequence[WorkloadQuery],
        writes: WriteCounts,
    ) -> None:
        self._run = run
        self._samples = samples
        self._names = names
        self._table = table
        self._writes = writes
        self._asks = [
            _Ask(demand, at, read)
            for demand in demands
            for at, read in enumerate(demand.reads)
            if read.use.table.id == table.id and read.condition and read.work
        ]

    def proposals(self) -> Iterator[Candidate]:
        orders: dict[tuple[str, tuple[Column, ...]], list[_Ask]] = defaultdict(list)
        summaries: dict[tuple[str, Column], None] = {}
        for ask in self._asks:
            for order in self._orders(ask.read):
                orders[order].append(ask)
            summaries |= dict.fromkeys(self._summaries(ask.read))
        costly = sorted(
            orders, key=lambda o: -sum(a.demand.seconds(a.read.work) for a in orders[o])
        )
        for kind, keys in costly[:_MAX_ORDERS]:
            yield from self._copies(kind, keys, orders[kind, keys])
        has_files_to_skip = self._run.snapshot.table_data(self._table).own.files > 1
        for kind, column in summaries:
            if has_files_to_skip and not self._exists(kind, [column], {column.id}):
                yield self._summary(kind, column)

    def _orders(self, read: WorkloadScan) -> Iterator[tuple[str, tuple[Column, ...]]]:
        if read.condition is None or read.use.keeps_order:
            return
        ids = read.condition.column_ids
        columns = [c for c in self._table.columns if c.id in ids and key_space(c.type)]
        equal = {column for kind, column in self._summaries(read) if kind == "bloom"}
        columns = sorted(columns, key=lambda column: column not in equal)[:_MAX_COLUMNS]
        yield from (("sorted", (column,)) for column in columns)
        for pair in combinations(columns, 2):
            yield "sorted" if pair[0] in equal else "kdtree", pair
        if len(columns) > 2:
            yield "kdtree", tuple(columns)

    def _summaries(self, read: WorkloadScan) -> Iterator[tuple[str, Column]]:
        for part in conjuncts_of(read.condition) if read.condition else ():
            subject = part.subject if isinstance(part, InRanges | ContainsText) else None
            if isinstance(subject, int) and (column := self._table.columns_by_id.get(subject)):
                if isinstance(part, InRanges) and part.listed:
                    yield "bloom", column
                elif (
                    isinstance(part, ContainsText) and part.texts and column.type.text == "VARCHAR"
                ):
                    yield "ngram", column

    def _copies(
        self, kind: str, keys: tuple[Column, ...], wanted_by: Sequence[_Ask]
    ) -> Iterator[Candidate]:
        """One with the columns of each read that it was thought of for, and one with them all."""
        table, key_ids = self._table, frozenset(column.id for column in keys)
        sample = self._samples.of(table)
        if not sample.rows:
            return
        to_weigh = self._samples.stretches(table, keys[0]) if kind == "sorted" else sample
        mock = HypotheticalLayout(self._run, self._layout(kind, keys, False), sample, to_weigh)
        asks = [ask for ask in self._asks if not ask.read.use.keeps_order]
        works = [mock.work(ask.read.use, ask.read.condition) for ask in asks]
        choices = [key_ids.union(ask.read.use.column_ids) for ask in wanted_by]
        for held in dict.fromkeys([*choices, key_ids.union(*choices)]):
            if self._exists(kind, keys, held):
                continue
            others = [c.name for c in table.columns if c.id in held - key_ids] or [keys[0].name]
            has_all = len(held) == len(table.columns)
            include = "" if has_all else f" INCLUDE ({self._names.several(others)})"
            size = mock.bytes(held)
            compactor = self._writes.added * size / sample.total * _SECONDS_A_COPIED_BYTE
            proposal = self._proposal(kind, keys, include, size, compactor)
            for (demand, at, read), work in zip(asks, works, strict=True):
                if held.issuperset(read.use.column_ids):
                    proposal.saves(demand, Saving((at,), work))
            yield proposal

    def _summary(self, kind: str, column: Column) -> Candidate:
        """It is built for a few of the table's files, which are then asked."""
        run, layout = self._run, self._layout(kind, (column,), True)
        own = run.snapshot.table_data(self._table).own
        files = [
            each._replace(blocks=blocks)
            for each in select(own, None, run.lake.manifest)
            for blocks in each.by_file().values()
        ]
        files.sort(key=lambda file: -file.rows())
        files, pieces = files[:_SAMPLED_FILES], []
        for file in files:
            rows = run.scanner.scan(Projection((column,), decoded=False), DeletedRows(), [file])
            pieces.append(
                summary_handler(layout).summarize(
                    spec_of(layout), read_keys(run.cursor, [column], rows)
                )
            )
        size = sum(map(len, pieces)) * own.rows // sum(file.rows() for file in files)
        compactor = self._writes.added * _SECONDS_A_SUMMED_UP_ROW[kind]
        proposal = self._proposal(kind, (column,), "", size, compactor)
        hits: dict[object, list[bool]] = defaultdict(list)
        asked = []
        for ask in self._asks:
            found = asks_for(ask.read.condition, [layout]) if ask.read.condition else []
            if probes := [each.probe for each in found if isinstance(each, IndexProbe)]:
                asked.append(ask)
                answers = (all(probe(memoryview(piece)) for probe in probes) for piece in pieces)
                hits[ask.demand.recorded.key, ask.at] += answers
        whole = sum(each.rows() for each in files) / len(files)
        for demand, at, read in asked:
            share = statistics.mean(hits[demand.recorded.key, at])
            left = select(own, read.condition, run.lake.manifest)
            unsifted = work_for(left, cost_of(left, read.use))
            work = unsifted * max(share, whole / max(whole, sum(each.rows() for each in left)))
            work += own.files * PROBE_COST
            proposal.saves(demand, Saving((at,), work))
        return proposal

    def _exists(self, kind: str, keys: Sequence[Column], held: Set[int]) -> bool:
        return any(
            (each.kind, each.key_columns) == (kind, list(keys)) and each.column_ids >= held
            for each in self._run.snapshot.definitions.index_layouts(self._table)
        )

    def _layout(self, kind: str, keys: Sequence[Column], is_summary: bool) -> Layout:
        table, sort_keys = self._table, tuple(SortKey(column.id) for column in keys)
        index = Index("mock", table.id, "mock", kind, sort_keys, is_summary=is_summary)
        return Layout.of_index(table, index)

    def _proposal(
        self, kind: str, keys: Sequence[Column], rest: str, size: int, compactor: float
    ) -> Candidate:
        table, names = self._table, [column.name for column in keys]
        using = "" if kind == "sorted" else f" USING {kind}"
        on = f"ON {self._names.relation(table.schema, table.name)}{using}"
        stem = f"{kind if kind in _SECONDS_A_SUMMED_UP_ROW else 'by'}_{'_'.join(names)}"
        return Candidate(
            table, False, stem, f"{on} ({self._names.several(names)}){rest}", size, compactor
        )
