"""A connection's choice of warehouse. Ray is imported only when there is work for one."""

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
from skipstone.sql.lexer.name_scan import words_in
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

_MIN_ROWS, _MIN_BYTES = 2_000_000, 64 << 20
_FILES_PER_WORKER = 16  # whose results the coordinator holds at once


class Distribute(StrEnum):
    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"


class WarehouseExecutor(Executor):
    """`name` is that of the warehouse in use."""

    def __init__(self, lake: Lake, engine: Engine, planner_state: PlannerState) -> None:
        self.name: str | None = None
        self.distribute, self.steals_files = Distribute.AUTO, True
        self._lake, self._engine, self._planner_state = lake, engine, planner_state
        self._made: Coordinator | None = None
        self._lock = threading.Lock()

    @property
    def is_on(self) -> bool:
        return self.name is not None and self.distribute is not Distribute.NEVER

    def takes(self, rows: int, size: int) -> bool:
        is_large = rows >= _MIN_ROWS or size >= _MIN_BYTES
        return self.is_on and (is_large or self.distribute is Distribute.ALWAYS)

    def answer(
        self, cursor: EngineCursor, query: UnboundQuery, filters: Mapping[str, UnboundQuery]
    ) -> DistributedResult | None:
        """A value that fails is left to fail in the process, which may not even come to it."""
        coordinator, private = self._coordinator, self._planner_state.private
        from skipstone.cluster.query.distributed_query import DistributedQuery

        own = private.relations - private.views.keys() if self._engine.is_home(cursor) else set()
        with suppress(UnplannableError, DataError):
            answering = DistributedQuery(coordinator.planning, cursor, query, own)
            if self.distribute is Distribute.ALWAYS or not answering.only_copies:
                return coordinator.run(self._job_options(), partial(answering.answer, filters))
        return None

    def write(
        self, cursor: EngineCursor, build: BuildRequest
    ) -> list[CubeWriter] | DistributedResult | None:
        size = sum(each.bytes for each in build.source.scans)
        if build.rows is not None and not self.takes(build.rows, size):
            return None
        coordinator, macros = self._coordinator, self._planner_state.private.macros
        from skipstone.cluster.build_input import BuildInput

        may_split = not (macros and macros & words_in(build.source.sql).calls)
        return BuildInput(coordinator, self._job_options(), build).write(
            cursor, self.takes, may_split
        )

    def each_file(
        self,
        file_context: FileContext,
        engine: Engine,
        work: FileWork[T],
        files: Sequence[RowGroupSelection],
    ) -> Iterator[T]:
        if self.takes(sum(each.rows() for each in files), 0):
            count = _FILES_PER_WORKER * (job_options := self._job_options()).warehouse.workers
            with suppress(UnplannableError):  # the workers lack the files, or an index's handler
                while files:
                    yield from self._coordinator.each_file(job_options, work, files[:count])
                    files = files[count:]
        yield from super().each_file(file_context, engine, work, files)

    def resume(self, warehouse: Warehouse) -> None:
        self._coordinator.cluster_session.pool.muster(warehouse, (), lambda: None)
        self.record()

    def check_room(self, warehouse: Warehouse) -> None:
        self._coordinator.cluster_session.pool.check_room(warehouse)

    def find_workers(self, must: bool) -> None:
        """Join the cluster that RAY_ADDRESS names, if any. Unless it `must`, that may fail."""
        if os.environ.get("RAY_ADDRESS"):
            with nullcontext() if must else suppress(Error):
                self._coordinator.cluster_session.pool.cluster.check_joined()

    @property
    def has_cluster(self) -> bool:
        ray = sys.modules.get("ray")
        return bool(ray and ray.is_initialized())

    def dismiss(self, warehouse: Warehouse, kept: int, is_dropped: bool = False) -> None:
        """All but the first `kept` of its workers end, once their running statements have."""
        heard: set[str] = set()
        if self.has_cluster:
            heard = self._coordinator.cluster_session.pool.dismiss(warehouse, kept, is_dropped)
            self.record()
        if not kept:
            write_off = partial(warehouses.write_off, warehouse=warehouse, but=heard)
            self._lake.catalog.database.write(write_off)
        if is_dropped:  # the caches on this machine may have no worker to remove them
            folder = cache_folder(self._lake.storage.settings.cache_dir) / warehouse.cache_name
            shutil.rmtree(folder, ignore_errors=True)

    def record(self) -> None:
        """Bring the catalog's record of the workers' time up to date."""
        if self._made:
            self._made.cluster_session.record()

    def release(self) -> None:
        """`close` without the wait."""
        if self._made:
            self._made.cluster_session.release()

    def close(self) -> None:
        if self._made:
            self._made.cluster_session.close()

    @property
    def _coordinator(self) -> Coordinator:
        with self._lock:
            if self._made is None:
                require("ray")
                with ThreadPoolExecutor() as aside:  # where Ctrl-C cannot leave it half imported
                    aside.submit(import_module, "ray").result()
                from skipstone.cluster.coordinator import Coordinator

                self._made = Coordinator(self._lake, self._engine)
            return self._made

    def _job_options(self) -> JobOptions:
        """Another connection may have changed the warehouse."""
        with self._lake.catalog.database.connect() as connection:
            found = warehouses.read(connection).get(fold_case(self.name or ""))
        if found is None:
            raise ProgrammingError(
                f'Warehouse "{self.name}" has been dropped. USE another, or RESET warehouse.'
            )
        return JobOptions(found, self.steals_files)
