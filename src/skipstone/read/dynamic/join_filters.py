"""Reads the small side of a join first, so that its keys can choose and prune the other side.

Many keys fall in every block, so reading stops at a limit, and a vain attempt costs little. If it
does not stop, the rows stand in for a large table, which is so still read only once.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from skipstone.model.values.sort_keys import TypeFamily, key_space
from skipstone.model.values.types import SqlType
from skipstone.model.values.zone_maps import Subject
from skipstone.plan.access_path import FILE_COST
from skipstone.plan.analysis.join_equivalences import compare_alike
from skipstone.plan.analysis.table_refs import (
    FOREIGN,
    ColumnLineage,
    JoinFilter,
    OpaqueSource,
    TableRef,
)
from skipstone.plan.expr.expressions import Expr, by_name, leaves
from skipstone.plan.expr.predicates import expr_of, group
from skipstone.plan.pruning.comparisons import PrunableField
from skipstone.plan.pruning.pruning_predicates import InRanges, PruningCondition, Range, all_of
from skipstone.plan.selectivity import can_set_apart, rows_in_ranges
from skipstone.read.scan_plan import QueryContext, ScanPlan
from skipstone.table.format.sort_key_arrays import for_keys, keys_of

_WORTH_A_PROBE = 1.125 * FILE_COST
_SOURCE_SHARE = 1 / 4
_SLIGHT_SHARE = 1 / 64
_SLIGHT_ROWS = 16_384
_MAX_KEYS = 100_000
_MIN_KEYS = 256
_KEYS_PER_BLOCK = 8
_FILTERS_GUESS = 8
_GUESSES_MARGIN = 16


class _Keys(NamedTuple):
    """A query of one column, `key`, over rows that are in memory."""

    query: str
    type: SqlType


class JoinFilterPlanner:
    """`splice` makes SQL of a query's pieces, with the accesses as they are just then."""

    def __init__(
        self,
        run: QueryContext,
        joins: Sequence[JoinFilter],
        accesses: Mapping[object, ScanPlan],
        splice: Callable[[list[Any]], str],
    ) -> None:
        self._run = run
        self._joins = joins
        self._accesses = accesses
        self._splice = splice
        self._rows: dict[object, str | None] = {}
        self._slight_cost = FILE_COST + _SLIGHT_SHARE * max(
            each.access_path.cost for each in accesses.values()
        )

    def follow(self) -> None:
        targets = dict.fromkeys(join.target.source for join in self._joins)
        for target in sorted(targets, key=self._cost, reverse=True):
            for join in self._joins_into(target):
                # Files that were counted from their metadata must stay left out.
                is_settled = target in self._rows or self._accesses[target].count
                if not is_settled and (most := self._keys_worth_reading(join)):
                    self._apply(join, most, {target})

    def _keys_worth_reading(self, join: JoinFilter) -> float:
        source, target = join.keys.source, join.target.source
        cost = self._cost(target)
        if self._run.spares_no_cost:
            return _MAX_KEYS
        is_small = self._cost(source) <= cost * _SOURCE_SHARE + FILE_COST
        if not (is_small and cost >= _WORTH_A_PROBE and self._may_gain(join)):
            return 0
        if self._is_slight(source):
            return _MAX_KEYS
        return max(
            _MIN_KEYS, _KEYS_PER_BLOCK * self._accesses[target].access_path.chosen.cubes.blocks
        )

    def _is_slight(self, source: object) -> bool:
        """Whether it can be read whole, and then again, at next to no cost."""
        if isinstance(source, OpaqueSource):
            return self._cost(source) <= self._slight_cost
        rows = sum(each.rows() for each in self._accesses[source].access_path.chosen.selections)
        is_filtered = self._accesses[source].access_path.chosen.rows_total > rows
        return rows <= _SLIGHT_ROWS or (is_filtered and self._cost(source) <= self._slight_cost)

    def _joins_into(self, target: object) -> list[JoinFilter]:
        joins = (join for join in self._joins if join.target.source is target)
        return sorted(joins, key=lambda join: self._cost(join.keys.source))

    def _cost(self, source: object) -> float:
        if isinstance(source, OpaqueSource):
            return sum(
                self._cost(each) for each in source.pieces or () if isinstance(each, TableRef)
            )
        return self._accesses[source].access_path.cost

    def _fields(self, join: JoinFilter) -> list[PrunableField]:
        access = self._accesses[join.target.source]
        is_binary = self._run.evaluator.expr_settings.binary_text
        return [
            field
            for field in access.binder.fields.of(join.target.expr)
            if (space := key_space(field.type))
            and (is_binary or space.family not in (TypeFamily.TEXT, TypeFamily.ENUM))
            and (join.operator == "=" or space.family is not TypeFamily.ENUM)
        ]

    def _may_gain(self, join: JoinFilter) -> bool:
        access = self._accesses[join.target.source]
        snapshot = access.use.past or self._run.snapshot
        ids = [field.id for field in self._fields(join)]
        summaries = snapshot.definitions.summaries(access.use.table)
        if any(key.column_id in ids for index in summaries for key in index.keys):
            return True
        return any(can_set_apart(access.access_path, id_, self._run.lake.manifest) for id_ in ids)

    def _apply(self, join: JoinFilter, most: float, waiting: set[object]) -> _Keys | None:
        """Prune the target, and give the keys. The rows of those `waiting` depend on them."""
        fields = self._fields(join)
        keys = self._keys(join.keys, most, waiting) if fields else None
        if keys is None or not compare_alike(keys.type, type_ := fields[0].type):
            return None
        if join.operator != "=" and key_space(keys.type) != key_space(type_):
            return None
        known = f"FROM ({keys.query}) WHERE key IS NOT NULL"
        typed = f"SELECT DISTINCT TRY_CAST(key AS {type_.text}) AS key {known}"
        query = f"SELECT {for_keys('key', type_)} FROM ({typed})"
        column = self._run.cursor.arrow(query, self._run.values.params_of(query))[0]
        if column.null_count and join.operator != "=":
            return None  # a key beyond the type equals no value, but may be above them all
        found = keys_of(column.drop_null() if column.null_count else column, type_)
        source = join.keys.source
        names = ", ".join(dict.fromkeys(column.name for column in leaves(join.target.expr)))
        origin = source.table.name if isinstance(source, TableRef) else "a subquery or frame"
        note = "join", f"{names}, by {len(found):,} keys of {origin}"
        condition = all_of(_within(field.id, join.operator, found) for field in fields)
        self._accesses[join.target.source].restrict(condition, note)
        return keys

    def _keys(self, origin: ColumnLineage, most: float, waiting: set[object]) -> _Keys | None:
        source, run = origin.source, self._run
        if source in waiting:
            return None
        if isinstance(source, OpaqueSource):
            return self._foreign_keys(source, origin.expr, most)
        type_ = self._accesses[source].binder.fields.type_of(origin.expr)
        if type_ is None or key_space(type_) is None:
            return None
        if source not in self._rows:
            self._rows[source] = self._read(source, most, waiting | {source})
        rows = self._rows[source]
        return (
            _Keys(f"SELECT TRY({run.sql(origin.expr)}) AS key FROM {rows}", type_) if rows else None
        )

    def _read(self, source: TableRef, most: float, waiting: set[object]) -> str | None:
        """The name of the rows that may matter, if they are few."""
        access, run, filters = self._accesses[source], self._run, []
        predicate = access.use.predicate
        for join in self._joins_into(source):
            # Their rows each stand for so many of ours, of which our own filter drops some.
            fan_out = max(1, self._count(source) / self._count(join.keys.source))
            theirs = min(_MAX_KEYS, most * (_FILTERS_GUESS if predicate else 1) / fan_out)
            is_smaller = self._cost(join.keys.source) <= self._cost(source) + FILE_COST
            may_pay = (is_smaller and theirs >= 1) or run.spares_no_cost
            if may_pay and (keys := self._apply(join, theirs, waiting)):
                filters.append(
                    f" AND {run.sql(join.target.expr)} {join.operator} ANY ({keys.query})"
                )
        if not (predicate or filters or self._count(source) <= most):
            return None
        guess = None if filters or run.spares_no_cost else rows_in_ranges(access.access_path)
        if guess and guess > most * _GUESSES_MARGIN:
            return None
        name = self._keep(access.passing(access.sql()) + "".join(filters), most)
        # Under a collation, a group may have rows that pass the filter and rows that do not.
        has_collation = any(column.type.collation for column in access.use.columns)
        has_collation |= not run.evaluator.expr_settings.binary_text
        if name and not has_collation and (run.spares_no_cost or not self._is_slight(source)):
            access.rows = f"FROM {name}"
            access.access_path.notes.append(
                ("read first", "its few matching rows prune another table")
            )
        return name

    def _count(self, source: object) -> int:
        access = self._accesses.get(source)
        return max(1, access.access_path.table_data.live_rows) if access else _MAX_KEYS

    def _foreign_keys(self, source: OpaqueSource, expr: Expr, most: float) -> _Keys | None:
        """Its text may be wrong by itself, and a name that was taken for its column may be none."""
        run, predicate = self._run, group(False, source.predicates)

        def sql(expr: Expr) -> str:
            return run.sql(expr, lambda column: f"{FOREIGN}.{by_name(column)}")

        where = sql(expr_of(predicate)) if predicate else "true"
        query = f"SELECT {sql(expr)} AS key FROM {self._splice(source.pieces or [])} WHERE {where}"
        columns = run.attempt(run.cursor.columns, query)
        name = self._keep(query, most) if columns and key_space(columns[0][1]) else None
        return _Keys(f"FROM {name}", columns[0][1]) if name and columns else None

    def _keep(self, query: str, most: float) -> str | None:
        run = self._run
        if (registered := run.attempt(run.cursor.keep, f"{query} LIMIT {int(most) + 1}")) is None:
            return None
        [(count,)] = run.cursor.run(f"SELECT count(*) FROM {registered.name}")
        return run.scanner.hold(registered) if count <= most else None


def _within(subject: Subject, operator: str, keys: pa.Array) -> PruningCondition:
    if operator == "=" or not len(keys):
        return InRanges.points(subject, keys)
    least, greatest = keys.sort().take([0, len(keys) - 1]).to_pylist()
    past = greatest + (b"\0" if isinstance(greatest, bytes) else 1)
    return InRanges(subject, [Range(least, None) if ">" in operator else Range(None, past)])
