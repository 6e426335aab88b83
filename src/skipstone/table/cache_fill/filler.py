"""Fills the scan cache: in the background when that has come to pay, or at once on request.

A fill has a DuckDB of its own. In the background that has a quarter of the cores, and at least one
thread. A low priority would starve it for as long as queries keep the machine busy. One process
at a time fills a lake's cache.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Set
from contextlib import contextmanager

from skipstone.common.identifiers import new_id
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.errors import Error, InternalError, OperationalError
from skipstone.model.schema.definitions import Table
from skipstone.model.state.snapshot import Snapshot
from skipstone.store.backend.cache_quota import PARTIAL
from skipstone.store.interrupts import is_interrupted
from skipstone.table.cache_fill.file_writer import CacheFileWriter
from skipstone.table.duckdb_mounts import mount_lake
from skipstone.table.lake import SharedLake
from skipstone.table.scan_cache.demand import Demand, LayoutDemand

_log = logging.getLogger("skipstone")

_NONE = frozenset[str]()
_MOST_MEMORY, _LEAST_MEMORY = 512 << 20, 48 << 20


def fill_now(lake: SharedLake, snapshot: Snapshot, table: Table, threads: int) -> None:
    """Cache a committed version of a table and its copies, as far as they fit."""
    lake.cache_thread.stop()  # with its few threads, it could keep the lock for long
    try:
        with _filling(lake, lake.storage.memory.engine_bytes // 2, threads) as cursor:
            for layout in snapshot.definitions.layouts(table):
                CacheFileWriter(lake, cursor, layout, snapshot.table_data(table)).fill_all()
    except OSError as error:
        raise OperationalError(f"Cannot write to the cache: {error.strerror}.") from None
    except InternalError as error:  # the fill's own DuckDB has given up, as on a full disk
        cause = str(error).rpartition("Original error: ")[2]
        raise OperationalError(f"Cannot write to the cache. The lake is intact. {cause}") from None


def fill_due(
    lake: SharedLake,
    demands: Demand,
    snapshot: Snapshot | None = None,
    pending: Set[str] = _NONE,
    in_background: bool = True,
) -> None:
    """Make each fill that has come to pay. A failure only puts the layout's next one off.

    Args:
        snapshot: The version to cache, if not the latest. It must have no uncommitted deletes.
        pending: The ids of its cubes that are not committed.
    """
    cores = lake.storage.options.threads or os.cpu_count() or 1
    threads = max(1, cores // 4) if in_background else cores
    while not is_interrupted() and (demand := demands.take_due()):
        is_met = False
        try:
            is_met = _meet(lake, demand, snapshot, pending, threads)
        except (Error, OSError, MemoryError) as error:
            _log.debug("The scan cache was not filled: %s", error)
        demands.note_outcome(demand, is_met)


def _meet(
    lake: SharedLake,
    demand: LayoutDemand,
    snapshot: Snapshot | None,
    pending: Set[str],
    threads: int,
) -> bool:
    """Fill the cache as scans have wanted it. Return whether that was possible."""
    with lake.scan_cache.reserving_memory(_MOST_MEMORY) as memory:
        if memory < _LEAST_MEMORY:
            return False
        with _filling(lake, memory, threads, pending) as cursor:
            snapshot = snapshot or lake.catalog.snapshot()
            table = snapshot.definitions.table(demand.table_id)
            for layout in snapshot.definitions.layouts(table) if table else ():
                if layout.id == demand.layout_id:
                    table_data = snapshot.table_data(layout.table)
                    writer = CacheFileWriter(lake, cursor, layout, table_data, pending)
                    is_met = not demand.fill_pays() or writer.fill(demand.rows, demand.column_ids)
                    writer.apply_deletes()
                    return is_met
    return False


@contextmanager
def _filling(
    lake: SharedLake, memory_bytes: int, threads: int, pending: Set[str] = _NONE
) -> Iterator[EngineCursor]:
    """Wait for the lock of the cache's folder, clear that of leftovers, and yield a new DuckDB."""
    cache = lake.scan_cache
    cache.make_folder()
    with cache.locked(waits=True):
        cache.keep_only(lake.catalog.retained_folders() | pending)
        engine = Engine(f"{cache.folder}/{new_id()}{PARTIAL}", memory_bytes, threads)
        mount_lake(engine, lake.storage, lake.store)
        with engine.cursor() as cursor:
            if not engine.has_async_reads:
                cursor.run("SET GLOBAL async_threads = 0")
            yield cursor
