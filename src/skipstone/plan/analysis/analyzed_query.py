"""The outcome of analysis: a query's text with holes, and what the scan of each table needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from skipstone.model.schema.definitions import Column, DefinerView, Table, View
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.analysis.direct_shapes import DirectShape
from skipstone.plan.analysis.query_block_finder import QueryBlocks
from skipstone.plan.analysis.sql_template import TemplatePart
from skipstone.plan.analysis.table_refs import (
    JoinFilter,
    MetadataAggregate,
    TableRef,
    TopK,
)
from skipstone.plan.expr.expressions import columns_in, reads_clock
from skipstone.plan.expr.predicates import Predicate, comparisons_in
from skipstone.sql.codegen.projection import Projection


@dataclass(frozen=True)
class ScanRequest:
    """What one table reference needs from its scan: the final, immutable form of a `TableRef`.

    `predicate` is the AND of the reference's predicates. The other fields are as in `TableRef`.
    """

    table: Table
    columns: tuple[Column, ...]
    predicate: Predicate | None
    keeps_order: bool
    id_names: tuple[str, ...] = ()
    past_snapshot: Snapshot | None = None
    pushdown: TopK | MetadataAggregate | None = None

    @cached_property
    def column_ids(self) -> tuple[int, ...]:
        return tuple(column.id for column in self.columns)

    @cached_property
    def compares_bare_columns(self) -> bool:
        """Whether the predicate compares only bare columns. DuckDB then skips the same blocks."""
        return all(
            isinstance(comparison.subject, Column) for comparison in comparisons_in(self.predicate)
        )

    @cached_property
    def filter_column_ids(self) -> frozenset[int]:
        """The ids of the columns that the predicate tests."""
        subjects = (comparison.subject for comparison in comparisons_in(self.predicate))
        return frozenset(column.id for subject in subjects for column in columns_in(subject))

    @cached_property
    def projection(self) -> Projection:
        return Projection(self.columns, self.id_names)


@dataclass
class AnalyzedQuery:
    """All that is known of a query before the values of its literals and parameters are.

    Attributes:
        parts: The query's text as a template.
        requests: What each `TableRef` among the parts needs, in order.
        pinned: The literals that may not vary, by number. The analysis holds only for these texts.
        opens_paths: Whether it calls one of DuckDB's own file readers.
        unplannable_reason: If not empty, why the query runs as written. `requests` then has a full
            scan of every table that it might read.
        changes_names: Whether the rewrite changes the name that DuckDB gives to a result column.
        needs_session_cursor: Whether it may use temporary objects, which only the connection's own
            DuckDB cursor can see.
        reads_catalog: Whether it may describe the lake, or name a table that is unknown here.
        reads_past: Whether it has AT or changes(). Such an analysis is not cached.
        clock: The functions by which it may ask the time.
        fits_arrow: Whether its result's types pass through Arrow unchanged. It is None until the
            first execution that needs to know.
        joins: The join conditions by which a table can be pruned, once a probe query has read the
            join keys of the other side.
        query_blocks: Its query blocks, if they were looked for.
        views: Each view that it reads, and whether the view's backing table (a materialized view's
            stored rows) is read in its place. The analysis holds only while each materialized view
            is as fresh as that says.
        has_run: Whether it has been planned for an earlier run.
        direct_shape: Its shape, if a direct lookup could answer it.
        direct_state: What the first run of such a query leaves for later ones.
    """

    parts: list[TemplatePart]
    requests: list[ScanRequest] = field(default_factory=list)
    pinned: Mapping[int, str] = field(default_factory=dict)
    opens_paths: bool = False
    unplannable_reason: str = ""
    changes_names: bool = False
    needs_session_cursor: bool = False
    reads_catalog: bool = False
    reads_past: bool = False
    clock: frozenset[str] = frozenset()
    fits_arrow: bool | None = None
    joins: list[JoinFilter] = field(default_factory=list)
    query_blocks: QueryBlocks | None = None
    views: Sequence[tuple[View, bool]] = ()
    table_functions: frozenset[str] = frozenset()
    has_run: bool = False
    direct_shape: DirectShape | None = None
    direct_state: Any = None

    @cached_property
    def request_numbers(self) -> dict[object, int]:
        """The index in `requests` of each `TableRef`."""
        references = (part for part in self.parts if isinstance(part, TableRef))
        return {reference: number for number, reference in enumerate(references)}

    @cached_property
    def reference_counts(self) -> Counter[str]:
        """How many references each table has, by its id."""
        return Counter(request.table.id for request in self.requests)

    @property
    def relations(self) -> list[Table | View]:
        """The tables and views that the query reads."""
        return [*(request.table for request in self.requests), *(view for view, _ in self.views)]

    @cached_property
    def definer_views(self) -> list[DefinerView]:
        return [view for view, _ in self.views if isinstance(view, DefinerView)]

    @cached_property
    def reads_clock(self) -> bool:
        """Whether pruning depends on the time, which must then stand still until the query runs."""
        predicates = [request.predicate for request in self.requests]
        predicates += (each for join in self.joins for each in join.keys.source.predicates)
        comparisons = [
            comparison for predicate in predicates for comparison in comparisons_in(predicate)
        ]
        exprs = [
            expr
            for comparison in comparisons
            for expr in (comparison.subject, *comparison.operands)
        ]
        return any(map(reads_clock, exprs + [join.keys.expr for join in self.joins]))
