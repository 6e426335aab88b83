"""Lists the copies and summaries that might speed up a table's scans, and costs each.

This is part of the advisor. The scans are those of the workload, the recorded queries. Nothing is
built in the lake: sizes and savings are estimated from samples. "Work" is the planner's measure of
a scan: roughly its bytes, plus one for each row.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from itertools import combinations
from typing import NamedTuple

from skipstone.catalog.versions.history import WriteCounts
from skipstone.index.registry import spec_of, summary_handler
from skipstone.maintain.advisor.candidates import Candidate, Saving, SqlNames
from skipstone.maintain.advisor.expression_keys import expression_keys_in
from skipstone.maintain.advisor.selection import MIN_SPEEDUP
from skipstone.maintain.advisor.what_if import HypotheticalLayout, Samples
from skipstone.maintain.advisor.workload import WorkloadQuery, WorkloadScan
from skipstone.model.schema.definitions import Column, ExpressionKey, Index, SortColumn, Table
from skipstone.model.state.deletion_vectors import DeletedRows
from skipstone.model.state.layout import Layout
from skipstone.model.values.sort_keys import sort_key_codec
from skipstone.plan.access_path import scan_cost, scan_work
from skipstone.plan.analysis.table_refs import TopK
from skipstone.plan.pruning.index_pruning import PROBE_COST, IndexProbe, probes_for
from skipstone.plan.pruning.predicate_binding import PredicateBinder
from skipstone.plan.pruning.prunable_fields import FieldResolver
from skipstone.plan.pruning.pruning_predicates import ContainsText, InRanges, all_of, conjuncts_of
from skipstone.plan.pruning.zone_pruning import select_blocks
from skipstone.read.scan_plan import QueryContext
from skipstone.sql.codegen.projection import Projection, with_expression_keys
from skipstone.table.format.sort_key_arrays import read_sort_keys

_MAX_COLUMNS = 4  # the most filtered columns of one scan that are tried as sort keys
_MAX_ORDERS = 24  # the most orders that are costed for one table
_SAMPLED_FILES = 4
# What an index costs writes. Measured on TPC-H, allowing for merges to rewrite a row three times.
_SECONDS_A_COPIED_BYTE = 60e-9
_SECONDS_PER_SUMMARIZED_ROW = {"bloom": 0.5e-6, "ngram": 3e-6}


class _QueryScan(NamedTuple):
    """A scan of the table, with its query and its position `at` among that query's scans."""

    query: WorkloadQuery
    at: int
    scan: WorkloadScan


class IndexCandidates:
    """Finds the candidate indexes of one table, from the conditions of its scans.

    Args:
        writes: What has been written to the table since the workload began.
    """

    def __init__(
        self,
        context: QueryContext,
        samples: Samples,
        names: SqlNames,
        table: Table,
        workload: Sequence[WorkloadQuery],
        writes: WriteCounts,
    ) -> None:
        self._context = context
        self._samples = samples
        self._names = names
        self._table = table
        self._writes = writes
        self._expression_keys: dict[int, ExpressionKey] = {}
        query_scans = [
            _QueryScan(query, at, self._with_expression_keys(query, scan))
            for query in workload
            for at, scan in enumerate(query.scans)
            if scan.request.table.id == table.id and scan.work
        ]
        self._query_scans = [each for each in query_scans if each.scan.condition]
        self._columns = table.columns_by_id | {
            id_: each.column for id_, each in self._expression_keys.items()
        }

    def _with_expression_keys(self, query: WorkloadQuery, scan: WorkloadScan) -> WorkloadScan:
        """Note the expressions that the scan filters by, and add those tests to its condition."""
        predicate, values = scan.request.predicate, query.values
        own = self._context.snapshot.table_data(self._table).own_cubes
        fields = FieldResolver(own, (), values, self._context.evaluator)
        if not (keys := list(expression_keys_in(predicate, fields, values, self._names))):
            return scan
        self._expression_keys |= {each.column.id: each for each in keys}
        index = self._index("sorted", [each.column for each in keys], False)
        binder = PredicateBinder(own, [index], values, self._context.evaluator)
        return scan._replace(condition=all_of([scan.condition, binder.bind(predicate)]))

    def candidates(self) -> Iterator[Candidate]:
        """Yield copies in the orders that the costliest scans could use, and then summaries."""
        orders: dict[tuple[str, tuple[Column, ...]], list[_QueryScan]] = defaultdict(list)
        summaries: dict[tuple[str, Column], None] = {}
        for query_scan in filter(self._may_gain, self._query_scans):
            for order in self._orders(query_scan.scan):
                orders[order].append(query_scan)
            summaries |= dict.fromkeys(self._summaries(query_scan.scan))
        costly = sorted(orders, key=lambda o: -sum(a.query.seconds(a.scan.work) for a in orders[o]))
        for kind, keys in costly[:_MAX_ORDERS]:
            yield from self._copies(kind, keys, orders[kind, keys])
        has_files_to_skip = self._context.snapshot.table_data(self._table).own_cubes.files > 1
        for kind, column in summaries:
            if has_files_to_skip and not self._exists(kind, [column], set()):
                yield self._summary(kind, column)

    def _may_gain(self, query_scan: _QueryScan) -> bool:
        """Whether the query would be clearly faster if it could skip all of the table."""
        if (query := query_scan.query).analyzed.direct_shape:
            return True
        total = sum(scan.work for scan in query.scans)
        own = sum(scan.work for scan in query.scans if scan.request.table.id == self._table.id)
        return query.seconds(total) >= MIN_SPEEDUP * query.seconds(total - own * query.scan_share)

    def _orders(self, scan: WorkloadScan) -> Iterator[tuple[str, tuple[Column, ...]]]:
        """Yield the kind and the sort keys of each copy that could prune this scan.

        Columns that are tested for equality come first, since they make the best leading keys.
        """
        if scan.condition is None or scan.request.keeps_order:
            return
        ids = scan.condition.column_ids
        columns = [c for c in self._columns.values() if c.id in ids and sort_key_codec(c.type)]
        equal = {column for kind, column in self._summaries(scan) if kind == "bloom"}
        columns = sorted(columns, key=lambda column: column not in equal)[:_MAX_COLUMNS]
        for column in columns:
            yield "sorted", (column, *(self._top_k_column(column) if column in equal else ()))
        for pair in combinations(columns, 2):
            yield "sorted" if pair[0] in equal else "kdtree", pair
        if len(columns) > 2:
            yield "kdtree", tuple(columns)

    def _top_k_column(self, key: Column) -> list[Column]:
        """Return the column, if any, by which a lookup of the key picks its first few rows.

        As a second sort key, that costs nothing, and lets the lookup stop early.
        """
        for _, _, scan in self._query_scans:
            order = top_k.order if isinstance(top_k := scan.request.pushdown, TopK) else None
            column = order.expr if order and ("bloom", key) in self._summaries(scan) else None
            if isinstance(column, Column) and column != key and sort_key_codec(column.type):
                return [column]
        return []

    def _summaries(self, scan: WorkloadScan) -> Iterator[tuple[str, Column]]:
        """Yield the kind and the column of each summary that could prune this scan."""
        for part in conjuncts_of(scan.condition) if scan.condition else ():
            subject = part.subject if isinstance(part, InRanges | ContainsText) else None
            if isinstance(subject, int) and (column := self._columns.get(subject)):
                if isinstance(part, InRanges) and part.listed_keys:
                    yield "bloom", column
                elif (
                    isinstance(part, ContainsText) and part.texts and column.type.text == "VARCHAR"
                ):
                    yield "ngram", column

    def _copies(
        self, kind: str, keys: tuple[Column, ...], wanted_by: Sequence[_QueryScan]
    ) -> Iterator[Candidate]:
        """Yield copies with these sort keys: one for each scan's columns, and one for them all."""
        table, index = self._table, self._index(kind, keys, False)
        layout, key_ids = Layout.from_index(table, index), frozenset(index.input_ids)
        size_sample = sample = self._samples.for_table(table)
        if not sample.rows:
            return
        if index.expression_keys:
            rows = with_expression_keys(layout, f"FROM {sample.name}")
            size_sample = sample = self._samples.materialize(rows)._replace(total=sample.total)
        elif kind == "sorted":
            size_sample = self._samples.key_ranges(table, keys[0])
        hypothetical = HypotheticalLayout(self._context, layout, sample, size_sample)
        query_scans = [
            query_scan
            for query_scan in self._query_scans
            if not query_scan.scan.request.keeps_order
        ]
        works = [
            hypothetical.work(query_scan.scan.request, query_scan.scan.condition)
            for query_scan in query_scans
        ]
        choices = [key_ids.union(query_scan.scan.request.column_ids) for query_scan in wanted_by]
        for column_ids in dict.fromkeys([*choices, key_ids.union(*choices)]):
            if self._exists(kind, keys, column_ids):
                continue
            others = [c.name for c in table.columns if c.id in (column_ids - key_ids or key_ids)]
            has_all = len(column_ids) == len(table.columns)
            include = "" if has_all else f" INCLUDE ({self._names.quoted_list(others)})"
            size = hypothetical.bytes(column_ids)
            maintenance_seconds = self._writes.added * size / sample.total * _SECONDS_A_COPIED_BYTE
            candidate = self._candidate(kind, keys, include, size, maintenance_seconds)
            for (query, at, scan), work in zip(query_scans, works, strict=True):
                if column_ids.issuperset(scan.request.column_ids):
                    is_lookup = kind == "sorted" and self._is_lookup(query, scan, keys[0], work)
                    candidate.add_saving(query, Saving((at,), work, is_lookup))
            yield candidate

    def _is_lookup(
        self, query: WorkloadQuery, scan: WorkloadScan, key: Column, work: float
    ) -> bool:
        """Whether a copy on this key, which leaves this much work, would make a scan direct."""
        is_by_key = ("bloom", key) in self._summaries(scan)
        is_by_key = is_by_key and key.id not in self._expression_keys
        return is_by_key and query.analyzed.direct_shape is not None and work < scan.work / 2

    def _summary(self, kind: str, column: Column) -> Candidate:
        """Return a summary's candidate, costed by building and probing it for a few files."""
        context = self._context
        layout = Layout.from_index(self._table, self._index(kind, (column,), True))
        own = context.snapshot.table_data(self._table).own_cubes
        files = [
            each._replace(blocks=blocks)
            for each in select_blocks(own, None, context.lake.manifest)
            for blocks in each.by_file().values()
        ]
        files.sort(key=lambda file: -file.rows())
        files, file_summaries = files[:_SAMPLED_FILES], []
        for file in files:
            stored = Projection(layout.columns, decoded=False)
            rows = with_expression_keys(layout, context.scanner.scan(stored, DeletedRows(), [file]))
            file_summaries.append(
                summary_handler(layout).summarize(
                    spec_of(layout), read_sort_keys(context.cursor, [column], rows)
                )
            )
        size = sum(map(len, file_summaries)) * own.rows // sum(file.rows() for file in files)
        maintenance_seconds = self._writes.added * _SECONDS_PER_SUMMARIZED_ROW[kind]
        candidate = self._candidate(kind, (column,), "", size, maintenance_seconds)
        hits: dict[object, list[bool]] = defaultdict(list)
        probed = []
        for query_scan in self._query_scans:
            found = (
                probes_for(query_scan.scan.condition, [layout]) if query_scan.scan.condition else []
            )
            if probes := [each.probe for each in found if isinstance(each, IndexProbe)]:
                probed.append(query_scan)
                answers = (
                    all(probe(memoryview(file_summary)) for probe in probes)
                    for file_summary in file_summaries
                )
                hits[query_scan.query.recorded.key, query_scan.at] += answers
        whole = sum(each.rows() for each in files) / len(files)
        for query, at, scan in probed:
            share = statistics.mean(hits[query.recorded.key, at])
            left = select_blocks(own, scan.condition, context.lake.manifest)
            unpruned = scan_work(left, scan_cost(left, scan.request))
            # At least one file's worth of rows is counted, even if no sampled file matched.
            work = unpruned * max(share, whole / max(whole, sum(each.rows() for each in left)))
            work += own.files * PROBE_COST
            candidate.add_saving(query, Saving((at,), work))
        return candidate

    def _exists(self, kind: str, keys: Sequence[Column], column_ids: Set[int]) -> bool:
        """Whether the table has an index of this kind and keys, with at least these columns."""
        return any(
            each.kind == kind
            and [key.column_id for key in each.keys] == [key.id for key in keys]
            and each.column_ids >= column_ids
            for each in self._context.snapshot.definitions.index_layouts(self._table)
        )

    def _index(self, kind: str, keys: Sequence[Column], is_summary: bool) -> Index:
        sort_keys = tuple(SortColumn(column.id) for column in keys)
        computed = tuple(filter(None, (self._expression_keys.get(column.id) for column in keys)))
        return Index(
            "hypothetical", self._table.id, "hypothetical", kind, sort_keys,
            () if is_summary else None, is_summary=is_summary, expression_keys=computed,
        )  # fmt: skip

    def _candidate(
        self, kind: str, keys: Sequence[Column], rest: str, size: int, maintenance_seconds: float
    ) -> Candidate:
        table, is_computed = self._table, self._expression_keys.__contains__
        texts = (f"({c.name})" if is_computed(c.id) else self._names.quoted(c.name) for c in keys)
        # An expression may hold a value from a query, which does not belong in a name.
        names = ["expression" if is_computed(column.id) else column.name for column in keys]
        using = "" if kind == "sorted" else f" USING {kind}"
        on = f"ON {self._names.relation(table.schema, table.name)}{using}"
        stem = f"{kind if kind in _SECONDS_PER_SUMMARIZED_ROW else 'by'}_{'_'.join(names)}"
        return Candidate(
            table,
            False,
            stem,
            f"{on} ({', '.join(texts)}){rest}",
            size,
            maintenance_seconds,
            (kind in _SECONDS_PER_SUMMARIZED_ROW, keys[0].id),
        )
