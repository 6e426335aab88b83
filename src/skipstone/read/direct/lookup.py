"""Plans and runs the direct lookup of one analysed query.

DuckDB still defines what the query means. It runs the query first, which shows that the query is
valid with such parameters, and gives the names and types of the result. Later runs may be direct,
if each constant has an exact place among its column's sort keys.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from skipstone.engine.engine import Engine
from skipstone.model.schema.definitions import Column
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import Definitions, Snapshot
from skipstone.plan.access_path import AccessPath
from skipstone.plan.analysis.analyzed_query import ScanRequest
from skipstone.plan.analysis.direct_shapes import (
    JOINED,
    KEY_OPERATORS,
    POINT_OPERATORS,
    DirectShape,
)
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.predicates import Comparison
from skipstone.plan.pruning.comparisons import exact_ranges
from skipstone.plan.pruning.key_ranges import KeyRanges
from skipstone.read.direct.results import ResultPlan
from skipstone.read.expression_evaluator import SQL_ERRORS
from skipstone.table.direct.block_cache import fill_of
from skipstone.table.direct.blocks import BlockColumn, ColumnSet
from skipstone.table.direct.candidates import candidates_of, layout_read
from skipstone.table.direct.search import Match, Search
from skipstone.table.lake import Lake
from skipstone.table.scan.row_finder import FoundRows, all_rows, find_rows

_REASON = "a direct lookup searches it"
_MAX_AGGREGATED_ROWS = 400_000
_MAX_SORTED_ROWS = 16_384  # DuckDB sorts or groups more rows sooner


class _Route(NamedTuple):
    """A layout, with the columns by which the query searches it.

    Attributes:
        is_sorted: Whether those are its first sort columns. If not, there is just one.
        is_unique: Whether they are a whole primary key, each column of which is compared by `=`.
        is_along_order: Whether the rows that it finds are sorted on the query's one ORDER BY item.
        points: How many of them are searched for single values, and not for a range.
    """

    layout: Layout
    keys: Sequence[BlockColumn]
    is_sorted: bool
    is_unique: bool
    is_along_order: bool
    points: int


class Found(NamedTuple):
    """The rows that pass a query's filter, which of them its LIMIT keeps, and what was read."""

    matches: Sequence[Match]
    window: slice
    access_paths: Sequence[AccessPath]


class DirectLookup:
    """The plan of a direct lookup in one table. It holds for as long as the query's analysis does.

    Attributes:
        route: The best way to search the table, if there is any.
        max_rows: If it is set, the search gives up with more rows than this.
    """

    def __init__(
        self, engine: Engine, shape: DirectShape, request: ScanRequest, definitions: Definitions
    ) -> None:
        self._engine, self._request = engine, request
        settings = engine.expr_settings
        self._fills: dict[int, pa.ChunkedArray] = {}
        self._tests = [(BlockColumn.of(subject_of(each)), each) for each in shape.comparisons]
        self.result, self.max_rows = ResultPlan(shape, settings), 0
        self._columns = ColumnSet.of([*(c for c, _ in self._tests), *self.result.columns])
        layouts, indexes = definitions.layouts(request.table), definitions.indexes(request.table)
        self._own_layout, self.route = layouts[0], None
        if settings.binary_text:
            routes = filter(None, map(self._sorted_route, layouts))
            self.route = max(routes, key=rank, default=None)
            tested = {each.column.id for each, _ in self._tests}
            if not any(each.input_ids & tested for each in indexes):
                self.route = self.route or self._unsorted_route()

    def search(self, values: Bindings, join_keys: KeyRanges | None) -> tuple[Search, slice] | None:
        """Return the search for these constants, and which of its ordered rows are wanted.

        Return None if a constant is not exact, or is not what DuckDB would accept.
        """
        if self.route is None:
            return None
        wanted: dict[str, tuple[BlockColumn, KeyRanges]] = {}
        try:
            for column, comparison in self._tests:
                ranges = join_keys
                if comparison.operator != JOINED:
                    ranges = exact_ranges(column.column.type, comparison, values)
                if ranges is None:
                    return None
                if earlier := wanted.get(column.name):
                    ranges = ranges.intersection(earlier[1])
                wanted[column.name] = column, ranges
        except (*SQL_ERRORS, UnicodeError):
            return None
        if (window := self.result.window(values)) is None:
            return None
        layout, keys, is_sorted, is_unique, is_along_order, _ = self.route
        key_ranges = [wanted.pop(each.name)[1] for each in keys]
        search = Search(layout, keys, key_ranges, list(wanted.values()), self._columns)
        search.is_sorted = is_sorted
        if is_unique:
            search.limit = 1
        elif self.max_rows:
            search.max_rows = self.max_rows
        elif self.result.group_keys:
            search.max_rows = _MAX_SORTED_ROWS
        elif self.result.aggregates:
            search.max_rows = _MAX_AGGREGATED_ROWS
        elif not self.result.order:
            search.limit = window.stop
        elif is_along_order:
            search.first, search.from_top = window.stop, self.result.order[0].descends
        else:
            search.max_rows = _MAX_SORTED_ROWS
        return search, window

    def find(
        self, lake: Lake, snapshot: Snapshot, values: Bindings, join_keys: KeyRanges | None = None
    ) -> Found | None:
        """Return the rows that pass the query's filter, or None to leave the query to DuckDB.

        Args:
            join_keys: The values that a comparison by JOINED demands.
        """
        table_data = snapshot.table_data(self._request.table)
        found: FoundRows | None
        if not self._tests:
            found, window = all_rows(self._own_layout, table_data), slice(0, None)
        elif planned := self.search(values, join_keys):
            found, window = find_rows(lake, table_data, planned[0], self._fill), planned[1]
        else:
            return None
        if found is None:
            return None
        path = AccessPath(self._request, table_data, None, found.read, [], _REASON)
        return Found(found.matches, window, [path])

    def layout_searched(self, lake: Lake, snapshot: Snapshot, values: Bindings) -> Layout | None:
        """Return the layout that `find` would search, or None if it would give up at once."""
        if not (planned := self.search(values, None)):
            return None if self._tests else self._own_layout
        search, table_data = planned[0], snapshot.table_data(self._request.table)
        found = candidates_of(layout_read(search.layout, table_data), search, lake.manifest)
        return None if found is None else search.layout

    def _sorted_route(self, layout: Layout) -> _Route | None:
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
            if not operators & POINT_OPERATORS:
                break
        if not (keys and all(each.column.id in layout.column_ids for each in self._columns.all)):
            return None
        is_unique = equalities == len(layout.keys) and _is_by_primary_key(layout)
        is_along_order = self._is_ordered_by(keys[-1]) and equalities >= len(keys) - 1
        return _Route(layout, keys, True, is_unique, is_along_order, self._points(keys))

    def _unsorted_route(self) -> _Route | None:
        """Return a search of the table itself, for one that is small or happens to be in order."""
        for operators in (POINT_OPERATORS, KEY_OPERATORS):
            for column in (c for c, test in self._tests if test.operator in operators):
                is_along_order, points = self._is_ordered_by(column), self._points([column])
                return _Route(self._own_layout, [column], False, False, is_along_order, points)
        return None

    def _is_ordered_by(self, column: BlockColumn) -> bool:
        return [each.column.name for each in self.result.order] == [column.name]

    def _points(self, keys: Sequence[BlockColumn]) -> int:
        listed = {c.name for c, test in self._tests if test.operator in POINT_OPERATORS}
        return sum(each.name in listed for each in keys)

    def _fill(self, column: Column) -> pa.ChunkedArray:
        if (value := self._fills.get(column.id)) is None:
            with self._engine.cursor() as cursor:
                value = self._fills[column.id] = fill_of(cursor, column)
        return value


def rank(route: _Route) -> tuple[int, ...]:
    """Return a rank that is highest for a whole primary key, and then for the most keys."""
    layout, points = route.layout, route.points
    is_whole_key = route.is_sorted and _is_by_primary_key(layout) and points == len(layout.keys)
    return route.is_unique, is_whole_key, points, len(route.keys), not layout.is_copy


def _is_by_primary_key(layout: Layout) -> bool:
    return layout.index is None and layout.table.primary_key is not None


def subject_of(comparison: Comparison) -> Column:
    """Return the column that a comparison of a direct shape tests."""
    assert isinstance(comparison.subject, Column)
    return comparison.subject
