"""Asks DuckDB for the types, values and bounds of expressions, on behalf of the planner.

The evaluator borrows cursors of its own, since a failure would abort the DuckDB transaction that a
query may run in.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from skipstone.common.lru import LruCache
from skipstone.engine.cursor import Columns, EngineCursor
from skipstone.engine.engine import Engine
from skipstone.errors import DataError, NotSupportedError, ProgrammingError
from skipstone.model.values.expression_settings import ExpressionSettings
from skipstone.model.values.sort_keys import INT64_MAX, INT64_MIN, TOP_BYTES, Key
from skipstone.model.values.types import SqlType
from skipstone.model.values.zone_maps import ColumnStatsArray
from skipstone.plan.expr.constants import params_cache_key
from skipstone.plan.pruning.prunable_fields import BoundsTransform, Params
from skipstone.sql.codegen.storage_encoding import decode
from skipstone.sql.quoting import identifier
from skipstone.table.format.sort_key_arrays import (
    from_sort_keys,
    sort_key_input,
    stored_from_keys,
    to_sort_keys,
)

SQL_ERRORS = (DataError, ProgrammingError, NotSupportedError)
"""Errors that SQL run for planning may raise. If one matters, the query itself raises it too."""

_MAX_CACHED_ANSWERS = 4096


class DuckDbEvaluator:
    """The planner's `Evaluator`, backed by DuckDB.

    SQL that fails gives "unknown" and no error, so that the planner then prunes nothing by it.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._answers: LruCache[Hashable, Any] = LruCache(_MAX_CACHED_ANSWERS)

    @property
    def expr_settings(self) -> ExpressionSettings:
        return self._engine.expr_settings

    def type_of(self, sql: str, types: Mapping[str, SqlType], params: Params) -> SqlType | None:
        columns = ", ".join(f"{_typed_null(type_)} AS {name}" for name, type_ in types.items())
        query = f"SELECT {sql} FROM (SELECT {columns or 1})"
        found = self.columns_of(query, params)
        return found[0][1] if found else None

    def columns_of(self, query: str, params: Params) -> Columns | None:
        return self._ask(EngineCursor.columns, query, params) or None

    def binds(self, query: str) -> bool:
        return self.columns_of(query, None) is not None

    def may_hold(self, sql: str, params: Params) -> bool:
        """Whether a constant condition is true, or fails to evaluate."""
        return bool(self._ask(EngineCursor.run, f"SELECT 1 WHERE {sql}", params) != [])

    def derive(
        self, chain: BoundsTransform, params: Params, bounds: ColumnStatsArray
    ) -> ColumnStatsArray:
        """Return the statistics of a monotonic expression, from those of its input column."""
        assert bounds.low is not None and bounds.high is not None
        unknown = ColumnStatsArray(None, None, np.ones_like(bounds.has_nulls), bounds.has_values)
        ends = [
            from_sort_keys(each, bounds.are_known, chain.input_type)
            for each in (bounds.low, bounds.high)
        ]
        low, high = (
            decode(stored_from_keys(end, chain.input_type), chain.input_type)
            for end in ("low", "high")
        )
        try:
            with self._engine.cursor() as cursor:
                registered = cursor.register(pa.table(ends, ["low", "high"]))
                query = f"SELECT {low} AS low, {high} AS high FROM {registered.name}"
                for step in chain.steps:
                    query = (
                        f"SELECT TRY({step.low}) AS low, TRY({step.high}) AS high FROM ({query})"
                    )
                low, high = (
                    sort_key_input("low", chain.result_type),
                    sort_key_input("high", chain.result_type),
                )
                found = cursor.arrow(f"SELECT {low}, {high} FROM ({query})", params)
        except SQL_ERRORS:
            return unknown
        return _stats_with_ends(
            bounds, *(to_sort_keys(each, chain.result_type) for each in found.columns)
        )

    def _ask(
        self, method: Callable[[EngineCursor, str, Params], Any], sql: str, params: Params
    ) -> Any:
        """Return the cached result of a cursor's method for this SQL, or None if the SQL fails."""

        def run() -> Any:
            try:
                with self._engine.cursor() as cursor:
                    return method(cursor, sql, params)
            except SQL_ERRORS:
                return None

        return self._answers.get_or_make((sql, params_cache_key(params), self.expr_settings), run)


def _stats_with_ends(source: ColumnStatsArray, low: pa.Array, high: pa.Array) -> ColumnStatsArray:
    """Return statistics with these sort keys as their ends, where NULL means unknown.

    A zone with an unknown end is unbounded. It may also have NULLs, since the expression may turn a
    value into NULL.
    """
    is_known = np.asarray(low.is_valid()) & np.asarray(high.is_valid())
    limits: tuple[Key, Key] = INT64_MIN, INT64_MAX
    if not pa.types.is_integer(low.type):
        limits = b"", TOP_BYTES
    known = pa.array(np.arange(len(low)), mask=~is_known)
    lows, highs = (
        each.take(known).fill_null(limit) for each, limit in zip((low, high), limits, strict=True)
    )
    has_nulls = source.has_nulls | (source.has_values & ~is_known)
    ends = (each.to_numpy(zero_copy_only=False) for each in (lows, highs))
    return ColumnStatsArray.from_arrays(next(ends), next(ends), has_nulls, source.has_values)


def _typed_null(type_: SqlType) -> str:
    collation = f" COLLATE {identifier(*type_.collation.split('.'))}" if type_.collation else ""
    return f"CAST(NULL AS {type_.text}){collation}"
