"""Runtime join filters: reads a join's small side first, and prunes the other side by its keys.

The small side is the *source*, and the pruned side the *target*. A *key* is a value of the source's
join expression. Many keys would touch every block of the target, so reading the source stops at a
limit, and a vain attempt costs little. If the limit is not reached, the rows that were read stand
in for a source table that is costly to scan, which is thus still read only once. They do not where
a collation applies.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from skipstone.model.schema.definitions import Column
from skipstone.model.values.sort_keys import TypeFamily, sort_key_codec
from skipstone.model.values.types import SqlType
from skipstone.model.values.zone_maps import StatsSubject
from skipstone.plan.access_path import FILE_COST
from skipstone.plan.analysis.join_equivalences import compare_alike
from skipstone.plan.analysis.table_refs import (
    OPAQUE_ALIAS,
    ColumnLineage,
    JoinFilter,
    OpaqueSource,
    TableRef,
)
from skipstone.plan.expr.expressions import Expr, columns_in, sql_by_name
from skipstone.plan.expr.predicates import combine_predicates, expr_of
from skipstone.plan.pruning.comparisons import PrunableField
from skipstone.plan.pruning.pruning_predicates import InRanges, PruningCondition, Range, all_of
from skipstone.plan.selectivity import estimate_matching_rows, is_selective
from skipstone.read.scan_plan import QueryContext, ScanPlan
from skipstone.table.format.sort_key_arrays import sort_key_input, to_sort_keys

# Costs are in bytes read. A source may exceed each of the two shares by one FILE_COST.
_WORTH_A_PROBE = 1.125 * FILE_COST  # the least cost of a target
_WORTH_A_PROBE_IF_CACHED = 256 << 20
_SOURCE_SHARE = 1 / 4  # of the target's cost, the most that a source may cost
_CHEAP_SHARE = 1 / 64  # of the query's costliest scan, the most that a cheap source may cost
_CHEAP_ROWS = 16_384  # a source with no more rows to read is cheap, whatever its cost
_MAX_KEYS = 100_000  # the limit on the rows read of a cheap source
# Any other source's limit is _KEYS_PER_BLOCK for each block of the target, but at least _MIN_KEYS.
_MIN_KEYS = 256
_KEYS_PER_BLOCK = 8
_GUESSED_FILTER_RATIO = 8  # a filter is guessed to keep one row in this many
_ESTIMATE_MARGIN = 16  # a source is not read if its estimated rows are this many times the limit


class _Keys(NamedTuple):
    """A source's join keys: the SQL of a query of one column, `key`, over rows in memory."""

    query: str
    type: SqlType


class JoinFilterPlanner:
    """Applies the join filters of one query to its scan plans.

    Filters chain: a source may itself be pruned first by the keys of a still smaller table.

    Args:
        scan_plans: The plan of each table reference.
        render: Returns the SQL for parts of the query, with the scan plans as they are just then.
    """

    def __init__(
        self,
        context: QueryContext,
        joins: Sequence[JoinFilter],
        scan_plans: Mapping[object, ScanPlan],
        render: Callable[[list[Any]], str],
    ) -> None:
        self._context = context
        self._joins = joins
        self._scan_plans = scan_plans
        self._render = render
        self._materialized: dict[object, str | None] = {}
        self._cheap_cost = FILE_COST + _CHEAP_SHARE * max(
            each.access_path.cost for each in scan_plans.values()
        )

    def apply_all(self) -> None:
        """Apply every filter that is likely to pay, to the costliest target first."""
        targets = dict.fromkeys(join.target.source for join in self._joins)
        for target in sorted(targets, key=self._cost, reverse=True):
            for join in self._joins_into(target):
                # Files that were counted from their metadata must stay left out.
                is_final = target in self._materialized or self._scan_plans[target].count_sql
                if is_final or not (max_rows := self._keys_worth_reading(join)):
                    continue
                if (found := self._found_keys(join)) is not None:
                    self._restrict(join, found)
                else:
                    self._apply(join, max_rows, {target})

    def _found_keys(self, join: JoinFilter) -> pa.Array | None:
        """Return the sort keys of the source's few rows, if a direct lookup finds those."""
        source, key = self._scan_plans.get(join.keys.source), join.keys.expr
        if not (source and isinstance(key, Column) and join.operator == "="):
            return None
        has_same_type = {each.type for each in self._fields(join)} == {key.type}
        if not has_same_type or join.keys.source in self._materialized:
            return None
        if not (rows := source.found_rows()) or rows.num_rows > _MIN_KEYS:
            return None
        return to_sort_keys(rows[str(key.id)].drop_null(), key.type).unique()

    def _keys_worth_reading(self, join: JoinFilter) -> float:
        """Return the most rows to read of the join's source, or 0 if the filter would not pay."""
        source, target = join.keys.source, join.target.source
        cost = self._cost(target)
        if self._context.ignores_cost:
            return _MAX_KEYS
        is_small = self._cost(source) <= cost * _SOURCE_SHARE + FILE_COST
        if not (is_small and cost >= _WORTH_A_PROBE and self._may_gain(join)):
            return 0
        if self._is_cheap(source):
            return _MAX_KEYS
        return max(
            _MIN_KEYS, _KEYS_PER_BLOCK * self._scan_plans[target].access_path.chosen.cubes.blocks
        )

    def _is_cheap(self, source: object) -> bool:
        """Whether the source can be read whole, and then again, at next to no cost."""
        if isinstance(source, OpaqueSource):
            return self._cost(source) <= self._cheap_cost
        rows = sum(each.rows() for each in self._scan_plans[source].access_path.chosen.selections)
        is_filtered = self._scan_plans[source].access_path.chosen.rows_total > rows
        return rows <= _CHEAP_ROWS or (is_filtered and self._cost(source) <= self._cheap_cost)

    def _joins_into(self, target: object) -> list[JoinFilter]:
        """Return the filters on a target, that of the cheapest source first."""
        joins = (join for join in self._joins if join.target.source is target)
        return sorted(joins, key=lambda join: self._cost(join.keys.source))

    def _cost(self, source: object) -> float:
        if isinstance(source, OpaqueSource):
            return sum(
                self._cost(each) for each in source.parts or () if isinstance(each, TableRef)
            )
        return self._scan_plans[source].access_path.cost

    def _fields(self, join: JoinFilter) -> list[PrunableField]:
        """Return the target's fields whose sort keys compare as the join compares their values."""
        scan_plan = self._scan_plans[join.target.source]
        is_binary = self._context.evaluator.expr_settings.binary_text
        return [
            field
            for field in scan_plan.binder.fields.fields_for(join.target.expr)
            if (codec := sort_key_codec(field.type))
            and (is_binary or codec.family not in (TypeFamily.TEXT, TypeFamily.ENUM))
            and (join.operator == "=" or codec.family is not TypeFamily.ENUM)
        ]

    def _may_gain(self, join: JoinFilter) -> bool:
        """Whether a summary or the zone maps of the target can tell join keys apart."""
        scan_plan = self._scan_plans[join.target.source]
        snapshot = scan_plan.request.past_snapshot or self._context.snapshot
        ids = [field.id for field in self._fields(join)]
        summaries = snapshot.definitions.summaries(scan_plan.request.table)
        if any(key.column_id in ids for index in summaries for key in index.keys):
            return True
        path = scan_plan.access_path
        # In a table of its own format, DuckDB skips by a join's keys itself, with no query more.
        has_no_rival = not any(
            key.column_id in ids for each in path.rejected for key in each.layout.keys
        )
        if has_no_rival and path.cost < _WORTH_A_PROBE_IF_CACHED and scan_plan.is_cached:
            return False
        return any(is_selective(path, id_, self._context.lake.manifest) for id_ in ids)

    def _apply(self, join: JoinFilter, max_rows: float, waiting: set[object]) -> _Keys | None:
        """Prune the join's target, and return the keys. Return None if that cannot be done.

        `waiting` are the references whose rows depend on these keys, and so cannot supply them.
        """
        fields = self._fields(join)
        keys = self._keys(join.keys, max_rows, waiting) if fields else None
        if keys is None or not compare_alike(keys.type, type_ := fields[0].type):
            return None
        if join.operator != "=" and sort_key_codec(keys.type) != sort_key_codec(type_):
            return None
        known = f"FROM ({keys.query}) WHERE key IS NOT NULL"
        typed = f"SELECT DISTINCT TRY_CAST(key AS {type_.text}) AS key {known}"
        query = f"SELECT {sort_key_input('key', type_)} FROM ({typed})"
        column = self._context.cursor.arrow(query, self._context.values.params_of(query))[0]
        if column.null_count and join.operator != "=":
            return None  # a key outside the type equals no value, but may exceed them all
        self._restrict(
            join, to_sort_keys(column.drop_null() if column.null_count else column, type_)
        )
        return keys

    def _restrict(self, join: JoinFilter, found: pa.Array) -> None:
        """Prune the join's target by these sort keys of its source."""
        source, fields = join.keys.source, self._fields(join)
        names = ", ".join(dict.fromkeys(column.name for column in columns_in(join.target.expr)))
        origin = source.table.name if isinstance(source, TableRef) else "a subquery or frame"
        note = "join", f"{names}, by {len(found):,} keys of {origin}"
        condition = all_of(_within(field.id, join.operator, found) for field in fields)
        self._scan_plans[join.target.source].restrict(condition, note)

    def _keys(self, origin: ColumnLineage, max_rows: float, waiting: set[object]) -> _Keys | None:
        source, context = origin.source, self._context
        if source in waiting:
            return None
        if isinstance(source, OpaqueSource):
            return self._opaque_keys(source, origin.expr, max_rows)
        type_ = self._scan_plans[source].binder.fields.type_of(origin.expr)
        if type_ is None or sort_key_codec(type_) is None:
            return None
        if source not in self._materialized:
            self._materialized[source] = self._read(source, max_rows, waiting | {source})
        rows = self._materialized[source]
        return (
            _Keys(f"SELECT TRY({context.sql(origin.expr)}) AS key FROM {rows}", type_)
            if rows
            else None
        )

    def _read(self, source: TableRef, max_rows: float, waiting: set[object]) -> str | None:
        """Materialize the source's rows that may matter, and return the name of their table.

        Return None if they are, or are guessed to be, more than `max_rows`, or if the query fails.
        """
        scan_plan, context, filters = self._scan_plans[source], self._context, []
        predicate = scan_plan.request.predicate
        for join in self._joins_into(source):
            # Each row of the other table joins about `fan_out` rows of `source`, whose own filter
            # drops some of those.
            fan_out = max(1, self._live_rows(source) / self._live_rows(join.keys.source))
            their_max_rows = min(
                _MAX_KEYS, max_rows * (_GUESSED_FILTER_RATIO if predicate else 1) / fan_out
            )
            is_smaller = self._cost(join.keys.source) <= self._cost(source) + FILE_COST
            may_pay = (is_smaller and their_max_rows >= 1) or context.ignores_cost
            if may_pay and (keys := self._apply(join, their_max_rows, waiting)):
                filters.append(
                    f" AND {context.sql(join.target.expr)} {join.operator} ANY ({keys.query})"
                )
        if not (predicate or filters or self._live_rows(source) <= max_rows):
            return None
        guess = (
            None
            if filters or context.ignores_cost
            else estimate_matching_rows(scan_plan.access_path)
        )
        if guess and guess > max_rows * _ESTIMATE_MARGIN:
            return None
        name = self._materialize(scan_plan.filtered(scan_plan.sql()) + "".join(filters), max_rows)
        # Under a collation, a group may have rows that pass the filter and rows that do not.
        has_collation = any(column.type.collation for column in scan_plan.request.columns)
        has_collation |= not context.evaluator.expr_settings.binary_text
        if name and not has_collation and (context.ignores_cost or not self._is_cheap(source)):
            scan_plan.replacement_sql = f"FROM {name}"
            scan_plan.access_path.notes.append(
                ("read first", "its few matching rows prune another table")
            )
        return name

    def _live_rows(self, source: object) -> int:
        scan_plan = self._scan_plans.get(source)
        return max(1, scan_plan.access_path.table_data.live_rows) if scan_plan else _MAX_KEYS

    def _opaque_keys(self, source: OpaqueSource, expr: Expr, max_rows: float) -> _Keys | None:
        """Return the keys of a subquery or a data frame, or None.

        Failure is expected: the source's text may not bind by itself, and a name that was assumed
        to be one of its columns may not be.
        """
        context, predicate = self._context, combine_predicates(False, source.predicates)

        def sql(expr: Expr) -> str:
            return context.sql(expr, lambda column: f"{OPAQUE_ALIAS}.{sql_by_name(column)}")

        where = sql(expr_of(predicate)) if predicate else "true"
        query = f"SELECT {sql(expr)} AS key FROM {self._render(source.parts or [])} WHERE {where}"
        columns = context.try_probe(context.cursor.columns, query)
        name = (
            self._materialize(query, max_rows)
            if columns and sort_key_codec(columns[0][1])
            else None
        )
        return _Keys(f"FROM {name}", columns[0][1]) if name and columns else None

    def _materialize(self, query: str, max_rows: float) -> str | None:
        """Materialize a query and return its name, or None if it fails or has too many rows."""
        context = self._context
        if (
            registered := context.try_probe(
                context.cursor.register_query, f"{query} LIMIT {int(max_rows) + 1}"
            )
        ) is None:
            return None
        [(count,)] = context.cursor.run(f"SELECT count(*) FROM {registered.name}")
        return context.scanner.keep_alive(registered) if count <= max_rows else None


def _within(subject: StatsSubject, operator: str, keys: pa.Array) -> PruningCondition:
    """Return the condition that holds wherever `subject <operator> key` does for some key."""
    if operator == "=" or not len(keys):
        return InRanges.from_sort_keys(subject, keys)
    least, greatest = keys.sort().take([0, len(keys) - 1]).to_pylist()
    past = greatest + (b"\0" if isinstance(greatest, bytes) else 1)
    return InRanges(subject, [Range(least, None) if ">" in operator else Range(None, past)])
