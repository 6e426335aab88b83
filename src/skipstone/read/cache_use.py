"""Connects a user's query to the scan cache: what it reads there, and who hears of its misses."""

from __future__ import annotations

from functools import partial

from skipstone.engine.cursor import EngineCursor
from skipstone.read.planner_state import PlannerState
from skipstone.table.lake import Lake, SharedLake
from skipstone.table.scan_cache.cached_scans import CacheReader


def cache_reader_for(
    lake: Lake, state: PlannerState, cursor: EngineCursor, is_explained: bool
) -> CacheReader | None:
    """Return the reader for one query, or None if the query must not use the cache."""
    shared = lake.shared
    # DuckDB's plan could show a remote user the bounds of cached rows that are long deleted.
    if not shared.scan_cache.is_enabled or (is_explained and lake.hides_location):
        return None
    reader = CacheReader(shared.scan_cache, cursor)
    reader.log_tables = state.log_tables
    if state.cache_demand:
        reader.demand = state.cache_demand
    elif not is_explained:
        reader.demand = shared.cache_demand
        reader.start_fill = partial(shared.cache_thread.start, partial(_fill_cache, shared))
    return reader


def _fill_cache(lake: SharedLake) -> None:
    from skipstone.table.cache_fill.filler import fill_due  # a short program never needs it

    fill_due(lake, lake.cache_demand)
