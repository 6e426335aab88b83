"""Plans and runs the direct lookup of one analysed query.

DuckDB still defines what the query means. It runs the query first, which shows that the query is
valid with such parameters, and gives the names and types of the result. Later runs may be direct,
if each constant has an exact place among its column's sort keys.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from skipstone.engine.direct_rows import DirectRows, ResultHeader
from skipstone.engine.engine import Engine
from skipstone.model.schema.definitions import Column
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.access_path import AccessPath
from skipstone.plan.analysis.direct_shapes import KEY_OPERATORS, DirectShape
from skipstone.plan.analysis.plan_cache import ScanRequest
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.predicates import Comparison
from skipstone.plan.pruning.comparisons import exact_ranges
from skipstone.plan.pruning.key_ranges import KeyRanges
from skipstone.read.direct.results import SortColumn, aggregated, joined, selected
from skipstone.read.expression_evaluator import SQL_ERRORS
from skipstone.table.direct.block_cache import fill_of
from skipstone.table.direct.blocks import BlockColumn, ColumnSet
from skipstone.table.lake import Lake
from skipstone.table.scan.row_finder import Match, Search, find_rows

_REASON = "a direct lookup searches it"
_ALL_ROWS = slice(0, None)


class _Route(NamedTuple):
    """A sorted layout, with those of its first sort columns that the query searches.

    Attributes:
        is_unique: Whether those are a whole primary key, each column of which is compared by `=`.
        is_along_order: Whether the rows that it finds are sorted on the query's one ORDER BY item.
    """

    layout: Layout
    keys: Sequence[BlockColumn]
    is_unique: bool
    is_along_order: bool


class Found(NamedTuple):
    """The rows that pass a query's filter, which of them its LIMIT keeps, and what was read."""

    lookup: DirectLookup
    matches: Sequence[Match]
    window: slice
    access_path: AccessPath


class DirectLookup:
    """The plan of a direct lookup. It holds for as long as the query's analysis does.

    Attributes:
        routes: The layouts that can serve it, the best first. It may have none.
    """

    def __init__(
        self, engine: Engine, shape: DirectShape, request: ScanRequest, layouts: Sequence[Layout]
    ) -> None:
        self._engine, self._shape, self._request = engine, shape, request
        settings = engine.expr_settings
        self._fills: dict[int, pa.ChunkedArray] = {}
        self._tests = [(BlockColumn.of(_subject(each)), each) for each in shape.comparisons]
        self._outputs = list(map(BlockColumn.of, shape.outputs))
        self._aggregates = [
            (f, BlockColumn.of(column) if column else None) for f, column in shape.aggregates
        ]
        self._order = [
            SortColumn(
                BlockColumn.of(each.expr),
                descends := settings.descends(each.direction),
                settings.has_nulls_first(each.nulls, descends),
            )
            for each in shape.order
            if isinstance(each.expr, Column)
        ]
        used = [
            *(c for c, _ in self._tests),
            *self._outputs,
            *(each.column for each in self._order),
        ]
        used += (column for _, column in self._aggregates if column)
        self._columns = ColumnSet.of(used)
        routes = filter(None, map(self._route, layouts)) if settings.binary_text else ()
        self.routes = sorted(routes, key=self._rank, reverse=True)

    def search(self, values: Bindings) -> tuple[Search, slice] | None:
        """Return the search for these constants, and which of its ordered rows are wanted.

        Return None if a constant is not exact, or is not what DuckDB would accept.
        """
        wanted: dict[str, tuple[BlockColumn, KeyRanges]] = {}
        try:
            for column, comparison in self._tests:
                if (ranges := exact_ranges(column.column.type, comparison, values)) is None:
                    return None
                if earlier := wanted.get(column.name):
                    ranges = ranges.intersection(earlier[1])
                wanted[column.name] = column, ranges
            window = _window(self._shape, values) if self._shape.counts else _ALL_ROWS
        except (*SQL_ERRORS, UnicodeError):
            return None
        if window is None:
            return None
        layout, keys, is_unique, is_along_order = self.routes[0]
        key_ranges = [wanted.pop(each.name)[1] for each in keys]
        search = Search(layout, keys, key_ranges, list(wanted.values()), self._columns)
        search.is_unique = is_unique
        if is_along_order:
            search.first, search.from_top = window.stop, self._order[0].descends
        return search, window

    def find(self, lake: Lake, snapshot: Snapshot, values: Bindings) -> Found | None:
        """Return the rows that pass the query's filter, or None to leave the query to DuckDB."""
        if not self.routes or (planned := self.search(values)) is None:
            return None
        search, window = planned
        table_data = snapshot.table_data(self._request.table)
        if (found := find_rows(lake, table_data, search, self._fill)) is None:
            return None
        path = AccessPath(self._request, table_data, None, found.read, [], _REASON)
        return Found(self, found.matches, window, path)

    def result(self, found: Found, header: ResultHeader) -> DirectRows:
        if self._aggregates:
            totals = aggregated(found.matches, self._aggregates, header.schema)
            return DirectRows(header, [totals], None, joined)
        parts, order = selected(found.matches, self._outputs, self._order, found.window)
        return DirectRows(header, parts, order, joined)

    def _route(self, layout: Layout) -> _Route | None:
        """Return how the layout is searched: by `=` or IN on some sort columns, then by a range."""
        if layout.kind != "sorted" or not layout.is_maintained():
            return None
        keys, equalities = list[BlockColumn](), 0
        for key in layout.keys:
            tests = [(c, t.operator) for c, t in self._tests if c.column.id == key.column_id]
            if not (operators := {operator for _, operator in tests} & KEY_OPERATORS):
                break
            if "=" in operators and equalities == len(keys):
                equalities += 1
            keys.append(tests[0][0])
            if not operators & {"=", "IN"}:
                break
        if not (keys and all(each.column.id in layout.column_ids for each in self._columns.all)):
            return None
        is_unique = equalities == len(layout.keys) and _is_by_primary_key(layout)
        is_by_last_key = [each.column.name for each in self._order] == [keys[-1].name]
        return _Route(layout, keys, is_unique, is_by_last_key and equalities >= len(keys) - 1)

    def _rank(self, route: _Route) -> tuple[int, ...]:
        """Return a rank that is highest for a whole primary key, and then for the most keys."""
        listed = {c.name for c, test in self._tests if test.operator in ("=", "IN")}
        points = sum(each.name in listed for each in route.keys)
        is_unique = _is_by_primary_key(route.layout) and points == len(route.layout.keys)
        return is_unique, points, len(route.keys), not route.layout.is_copy

    def _fill(self, column: Column) -> pa.ChunkedArray:
        if (value := self._fills.get(column.id)) is None:
            with self._engine.cursor() as cursor:
                value = self._fills[column.id] = fill_of(cursor, column)
        return value


def _is_by_primary_key(layout: Layout) -> bool:
    return layout.index is None and layout.table.primary_key is not None


def _subject(comparison: Comparison) -> Column:
    assert isinstance(comparison.subject, Column)
    return comparison.subject


def _window(shape: DirectShape, values: Bindings) -> slice | None:
    """Return the rows that LIMIT and OFFSET keep, or None unless they are plain whole numbers."""
    constants = values.constants(shape.counts)
    numbers = [int(t) for kind, t in constants if kind == "INTEGER" and t and t.isdecimal()]
    if len(numbers) < len(constants) or sum(numbers) >= 2**31:
        return None
    return slice(sum(numbers[1:]), sum(numbers))
