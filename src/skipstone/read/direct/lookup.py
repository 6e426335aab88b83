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
from skipstone.model.state.snapshot import Definitions, Snapshot
from skipstone.plan.access_path import AccessPath
from skipstone.plan.analysis.analyzed_query import ScanRequest
from skipstone.plan.analysis.direct_shapes import KEY_OPERATORS, DirectShape
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.predicates import Comparison
from skipstone.plan.pruning.comparisons import exact_ranges
from skipstone.plan.pruning.key_ranges import KeyRanges
from skipstone.read.direct.results import SortColumn, aggregated, selected
from skipstone.read.expression_evaluator import SQL_ERRORS
from skipstone.table.direct.block_cache import fill_of
from skipstone.table.direct.blocks import BlockColumn, ColumnSet
from skipstone.table.direct.candidates import candidates_of, layout_read
from skipstone.table.direct.rows import joined
from skipstone.table.direct.search import Match, Search
from skipstone.table.lake import Lake
from skipstone.table.scan.row_finder import FoundRows, all_rows, find_rows

_REASON = "a direct lookup searches it"
_MAX_AGGREGATED_ROWS = 400_000
_MAX_SORTED_ROWS = 16_384  # DuckDB sorts more rows sooner
_ALL_ROWS = slice(0, None)


class _Route(NamedTuple):
    """A layout, with the columns by which the query searches it.

    Attributes:
        is_sorted: Whether those are its first sort columns. If not, there is just one.
        is_unique: Whether they are a whole primary key, each column of which is compared by `=`.
        is_along_order: Whether the rows that it finds are sorted on the query's one ORDER BY item.
    """

    layout: Layout
    keys: Sequence[BlockColumn]
    is_sorted: bool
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
        route: The best way to search the table, if there is any.
    """

    def __init__(
        self, engine: Engine, shape: DirectShape, request: ScanRequest, definitions: Definitions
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
        layouts, indexes = definitions.layouts(request.table), definitions.indexes(request.table)
        self._own_layout, self.route = layouts[0], None
        if settings.binary_text:
            routes = filter(None, map(self._sorted_route, layouts))
            self.route = max(routes, key=self._rank, default=None)
            if not any(each.input_ids & request.filter_column_ids for each in indexes):
                self.route = self.route or self._unsorted_route()

    def search(self, values: Bindings) -> tuple[Search, slice] | None:
        """Return the search for these constants, and which of its ordered rows are wanted.

        Return None if a constant is not exact, or is not what DuckDB would accept.
        """
        if self.route is None:
            return None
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
        layout, keys, is_sorted, is_unique, is_along_order = self.route
        key_ranges = [wanted.pop(each.name)[1] for each in keys]
        search = Search(layout, keys, key_ranges, list(wanted.values()), self._columns)
        search.is_sorted = is_sorted
        if is_unique:
            search.limit = 1
        elif self._aggregates:
            search.max_rows = _MAX_AGGREGATED_ROWS
        elif not self._order:
            search.limit = window.stop
        elif is_along_order:
            search.first, search.from_top = window.stop, self._order[0].descends
        else:
            search.max_rows = _MAX_SORTED_ROWS
        return search, window

    def find(self, lake: Lake, snapshot: Snapshot, values: Bindings) -> Found | None:
        """Return the rows that pass the query's filter, or None to leave the query to DuckDB."""
        table_data = snapshot.table_data(self._request.table)
        found: FoundRows | None
        if not self._tests:
            found, window = all_rows(self._own_layout, table_data), _ALL_ROWS
        elif planned := self.search(values):
            found, window = find_rows(lake, table_data, planned[0], self._fill), planned[1]
        else:
            return None
        if found is None:
            return None
        path = AccessPath(self._request, table_data, None, found.read, [], _REASON)
        return Found(self, found.matches, window, path)

    def layout_searched(self, lake: Lake, snapshot: Snapshot, values: Bindings) -> Layout | None:
        """Return the layout that `find` would search, or None if it would give up at once."""
        if not (planned := self.search(values)):
            return None if self._tests else self._own_layout
        search, table_data = planned[0], snapshot.table_data(self._request.table)
        found = candidates_of(layout_read(search.layout, table_data), search, lake.manifest)
        return None if found is None else search.layout

    def result(self, found: Found, header: ResultHeader) -> DirectRows:
        if self._aggregates:
            totals = aggregated(found.matches, self._aggregates, header.schema)
            return DirectRows(header, [totals], None, joined)
        parts, order = selected(found.matches, self._outputs, self._order, found.window)
        return DirectRows(header, parts, order, joined)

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
            if not operators & {"=", "IN"}:
                break
        if not (keys and all(each.column.id in layout.column_ids for each in self._columns.all)):
            return None
        is_unique = equalities == len(layout.keys) and _is_by_primary_key(layout)
        is_along_order = self._is_ordered_by(keys[-1]) and equalities >= len(keys) - 1
        return _Route(layout, keys, True, is_unique, is_along_order)

    def _unsorted_route(self) -> _Route | None:
        """Return a search of the table itself, for one that is small or happens to be in order."""
        for operators in ({"=", "IN"}, KEY_OPERATORS):
            for column in (c for c, test in self._tests if test.operator in operators):
                return _Route(self._own_layout, [column], False, False, self._is_ordered_by(column))
        return None

    def _is_ordered_by(self, column: BlockColumn) -> bool:
        return [each.column.name for each in self._order] == [column.name]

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
