"""Decides which of a connection's work goes to its warehouse, a group of worker processes.

By default, only large queries and builds (writes of cubes) go there. The statements that start and
stop a warehouse's workers also act through this module.

Every connection imports this module, so Ray is imported only once a warehouse is needed.
"""

from __future__ import annotations

import os
import shutil
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from enum import StrEnum
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, TypeVar

from skipstone.catalog.admin import warehouses
from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.errors import DataError, Error, ProgrammingError, require
from skipstone.model.schema.warehouse import JobOptions, Warehouse
from skipstone.plan.expr.duckdb_ast import UnplannableError
from skipstone.plan.pruning.zone_pruning import RowGroupSelection
from skipstone.read.planner_state import PlannerState
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.store.config import cache_folder
from skipstone.table.executor import (
    BuildRequest,
    DistributedResult,
    Executor,
    FileWork,
    UnboundQuery,
)
from skipstone.table.file_context import FileContext
from skipstone.table.lake import Lake

if TYPE_CHECKING:
    from skipstone.cluster.coordinator import Coordinator
    from skipstone.table.writer.cube_writer import CubeWriter

T = TypeVar("T")

_MIN_ROWS, _MIN_BYTES = 2_000_000, 64 << 20  # work that reaches either is worth distributing
_FILES_PER_WORKER = 16  # bounds the results that the coordinator has in memory at once


class Distribute(StrEnum):
    """The values of the setting `distribute`. Under AUTO, only large work is distributed."""

    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"


class WarehouseExecutor(Executor):
    """The `Executor` that sends large queries and builds to the warehouse in use.

    It may decline any work, which the connection's own process then does, with the same result.

    Attributes:
        name: The warehouse that USE WAREHOUSE has chosen, if any.
        steals_files: Whether an idle worker may take files, or other work, queued for another.
    """

    def __init__(self, lake: Lake, engine: Engine, planner_state: PlannerState) -> None:
        self.name: str | None = None
        self.distribute, self.steals_files = Distribute.AUTO, True
        self._lake, self._engine, self._planner_state = lake, engine, planner_state
        self._started_coordinator: Coordinator | None = None
        self._lock = threading.Lock()

    @property
    def is_enabled(self) -> bool:
        return self.name is not None and self.distribute is not Distribute.NEVER

    def is_worth_distributing(self, rows: int, size: int) -> bool:
        is_large = rows >= _MIN_ROWS or size >= _MIN_BYTES
        return self.is_enabled and (is_large or self.distribute is Distribute.ALWAYS)

    def run_query(
        self, cursor: EngineCursor, query: UnboundQuery, filters: Mapping[str, UnboundQuery]
    ) -> DistributedResult | None:
        """Run the query on the warehouse, or return None to leave it to this process.

        A query that fails on a value is also left to this process, whose plan may never evaluate
        that value. A query that would only send every row back is left to this process too, unless
        `distribute` is 'always'.
        """
        coordinator, private = self._coordinator, self._planner_state.temp_objects
        from skipstone.cluster.query.distributed_query import DistributedQuery

        temp_tables = (
            private.relations - private.views.keys()
            if self._engine.is_session_cursor(cursor)
            else set()
        )
        with suppress(UnplannableError, DataError):
            distributed = DistributedQuery(coordinator.exporter, cursor, query, temp_tables)
            if self.distribute is Distribute.ALWAYS or not distributed.keeps_all_rows:
                return coordinator.run(self._job_options(), partial(distributed.answer, filters))
        return None

    def write_cubes(
        self, cursor: EngineCursor, build: BuildRequest
    ) -> list[CubeWriter] | DistributedResult | None:
        """Have the workers write a build's files. See `BuildInput.write` for the result."""
        size = sum(each.bytes for each in build.source.scans)
        if build.rows is not None and not self.is_worth_distributing(build.rows, size):
            return None
        coordinator = self._coordinator
        local = self._planner_state.temp_objects.macros | self._engine.python_functions
        from skipstone.cluster.build_input import BuildInput

        may_split = not (local and local & scan_names(build.source.sql).calls)
        return BuildInput(coordinator, self._job_options(), build).write(
            cursor, self.is_worth_distributing, may_split
        )

    def map_files(
        self,
        file_context: FileContext,
        engine: Engine,
        work: FileWork[T],
        files: Sequence[RowGroupSelection],
    ) -> Iterator[T]:
        """Yield the result of `work` for each file in order, from the workers where they can."""
        if self.is_worth_distributing(sum(each.rows() for each in files), 0):
            count = _FILES_PER_WORKER * (job_options := self._job_options()).warehouse.workers
            with suppress(UnplannableError):  # the workers lack the files, or an index's handler
                while files:
                    yield from self._coordinator.map_files(job_options, work, files[:count])
                    files = files[count:]
        yield from super().map_files(file_context, engine, work, files)

    def resume(self, warehouse: Warehouse) -> None:
        """Start the warehouse's workers, and wait for them."""
        self._coordinator.cluster_session.pool.start(warehouse, (), lambda: None)
        self.record_uptime()

    def check_capacity(self, warehouse: Warehouse) -> None:
        """Raise OperationalError unless the Ray cluster has room for all of the workers."""
        self._coordinator.cluster_session.pool.check_capacity(warehouse)

    def connect_to_cluster(self, must: bool) -> None:
        """Connect to the cluster that RAY_ADDRESS names, if any. Raise a failure only if `must`."""
        if os.environ.get("RAY_ADDRESS"):
            with nullcontext() if must else suppress(Error):
                self._coordinator.cluster_session.pool.cluster.check_connected()

    @property
    def has_cluster(self) -> bool:
        """Whether this process is connected to Ray. Asking does not import Ray."""
        ray = sys.modules.get("ray")
        return bool(ray and ray.is_initialized())

    def stop_workers(self, warehouse: Warehouse, kept: int, is_dropped: bool = False) -> None:
        """Stop all but the first `kept` workers, once their running statements have ended.

        Args:
            is_dropped: Whether the warehouse no longer exists, so that its caches are removed too.
        """
        answered: set[str] = set()
        if self.has_cluster:
            answered = self._coordinator.cluster_session.pool.stop(warehouse, kept, is_dropped)
            self.record_uptime()
        if not kept:
            # A worker that did not answer is gone, so its recorded uptime must be ended here.
            write_off = partial(
                warehouses.end_lost_uptimes, warehouse=warehouse, except_ids=answered
            )
            self._lake.catalog.database.write(write_off)
        if is_dropped:  # the caches on this machine may have no worker to remove them
            folder = cache_folder(self._lake.storage.options.cache_dir) / warehouse.cache_name
            shutil.rmtree(folder, ignore_errors=True)

    def record_uptime(self) -> None:
        """Bring the catalog's record of the workers' uptime up to date."""
        if self._started_coordinator:
            self._started_coordinator.cluster_session.record()

    def release(self) -> None:
        """Start to close, without waiting. A finalizer may call this."""
        if self._started_coordinator:
            self._started_coordinator.cluster_session.release()

    def close(self) -> None:
        if self._started_coordinator:
            self._started_coordinator.cluster_session.close()

    @property
    def _coordinator(self) -> Coordinator:
        with self._lock:
            if self._started_coordinator is None:
                require("ray")
                with ThreadPoolExecutor() as importer:  # there, Ctrl-C cannot cut the import short
                    importer.submit(import_module, "ray").result()
                from skipstone.cluster.coordinator import Coordinator

                self._started_coordinator = Coordinator(self._lake, self._engine)
            return self._started_coordinator

    def _job_options(self) -> JobOptions:
        """Read the warehouse's definition anew, since another connection may have changed it."""
        with self._lake.catalog.database.connect() as connection:
            found = warehouses.read(connection).get(fold_case(self.name or ""))
        if found is None:
            raise ProgrammingError(
                f'Warehouse "{self.name}" has been dropped. USE another, or RESET warehouse.'
            )
        return JobOptions(found, self.steals_files)
