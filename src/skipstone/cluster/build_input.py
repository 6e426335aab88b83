"""Gets the input rows of a build to a warehouse's worker processes.

A build writes rows as the cubes of a layout: for a large INSERT, a merge of cubes or an index. The
coordinator is the connection's own process. This module also declines the builds that are too small
to distribute, or that the workers cannot do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

import pyarrow as pa

from skipstone.cluster.coordinator import Coordinator
from skipstone.cluster.distributed_build import DistributedBuild, needs_shuffle, write_order_for
from skipstone.cluster.query.file_splits import FileCall
from skipstone.cluster.query.fragmenter import Fragmenter
from skipstone.cluster.query.optimizer import CANNOT_DISTRIBUTE, OptimizedPlan
from skipstone.cluster.scheduling.exchange import Exchange, StageOutput
from skipstone.cluster.tasks.fragments import Fragment
from skipstone.cluster.tasks.task_inputs import ShuffleInput, arrow_select_list, external_paths
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.frozen_time import current_time
from skipstone.errors import DataError
from skipstone.model.schema.definitions import ROW_ID
from skipstone.model.schema.warehouse import JobOptions
from skipstone.plan.expr.duckdb_ast import UnplannableError
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.quoting import identifier
from skipstone.table.executor import BuildRequest, DistributedResult
from skipstone.table.writer.cube_writer import CubeWriter

_SizeTest = Callable[[int, int], bool]


class BuildInput:
    """The input of one build, and the choice of how the workers get it.

    Workers read the lake's own files, and lists of Parquet, CSV or JSON files, by themselves. Any
    other source is read by the coordinator, which passes the rows on through Ray.
    """

    def __init__(
        self, coordinator: Coordinator, job_options: JobOptions, build: BuildRequest
    ) -> None:
        self._coordinator, self._exporter = coordinator, coordinator.exporter
        self._job_options, self._build = job_options, build
        self._write_order = order = write_order_for(build, build.new_writer().stores_ids)
        has_ids = order.stores_ids or any(ROW_ID in expr for expr in order.override or ())
        stored = Projection(tuple(build.layout.written_columns), (ROW_ID,) * has_ids, decoded=False)
        columns = self._exporter.columns_of(stored)
        self._names = [identifier(name) for name, _ in columns]
        self._types = [type_ for _, type_ in columns]

    def write(
        self, cursor: EngineCursor, is_large: _SizeTest, may_split: bool
    ) -> list[CubeWriter] | DistributedResult | None:
        """Run the build on the workers, if that is possible and worthwhile.

        Args:
            is_large: Says whether so many rows, or bytes, are worth distributing.
            may_split: False if only this connection can evaluate the source query, as when that
                calls a temporary macro.

        Returns:
            A writer for each new cube, with its files written. Or the rows themselves, if they were
            consumed and turned out to be few. Or None, if this process has to do the build. None
            is also returned if a worker fails on a value that it has read from a file, since this
            process can say where the value is.
        """
        source, run = self._build.source, partial(self._coordinator.run, self._job_options)
        if any(part.id == "variant" for type_ in self._types for part in type_.walk()):
            return None
        if source.scans:
            with suppress(DataError, UnplannableError):
                return run(self._from_the_lake)
            return None
        calls = self._exporter.file_calls(source.sql) if may_split else []
        if calls := [each for each in calls if each.input_splits]:
            if not is_large(0, sum(each.bytes for each in calls)):
                return None
            try:
                with suppress(*CANNOT_DISTRIBUTE):
                    optimized = self._exporter.optimize(source, calls, current_time(cursor))
                    return run(partial(self._from_files, calls, optimized))
            except DataError:
                return None
        return self._through_coordinator(cursor, is_large)

    def _from_the_lake(self, exchange: Exchange) -> list[CubeWriter]:
        """Build from one scan of a table, as a merge of cubes or an index build does."""
        [scan] = self._build.source.scans
        exchange.job.check_reachable(external_paths(scan.selections))
        source = self._exporter.source_of(scan)
        rows = source.fragment([identifier(name) for name, _ in source.columns])
        fragment = replace(rows, sql=self._build.source.sql.replace(scan.name, f"({rows.sql})"))
        fragment = fragment.select({name: name for name in self._names})
        return self._write_cubes(exchange, fragment, self._build.rows or scan.rows)

    def _from_files(
        self, calls: Sequence[FileCall], optimized: OptimizedPlan, exchange: Exchange
    ) -> list[CubeWriter]:
        """Build from a query over external files, which the workers read."""
        exchange.job.check_reachable(
            str(each.affinity) for call in calls for each in call.input_splits
        )
        fragment = Fragmenter(exchange, optimized.scan).fragment(optimized.plan)
        fragment = fragment.renamed([identifier(name) for name, _ in optimized.columns])
        if fragment.is_single or needs_shuffle(self._write_order):
            fragment = exchange.store(fragment, in_order=True).as_splits()
        return self._write_cubes(exchange, fragment, fragment.rows)

    def _through_coordinator(
        self, cursor: EngineCursor, is_large: _SizeTest
    ) -> list[CubeWriter] | DistributedResult:
        """Build from rows that only the coordinator can read, and only once.

        The rows are buffered until they are enough to distribute. If the source ends before that,
        they are returned as a query.
        """
        names, types, source = self._names, self._types, self._build.source
        query = f"SELECT {arrow_select_list(names, types)} FROM ({source.sql})"
        batches, seen = cursor.batches(query, source.params), list[pa.RecordBatch]()

        def work(exchange: Exchange) -> list[CubeWriter]:
            stage_output = StageOutput(
                names, types, exchange.feed(chain(seen, batches)), is_ordered=True
            )
            return self._write_cubes(exchange, stage_output.as_splits(), stage_output.rows)

        for batch in batches:
            seen.append(batch)
            if is_large(sum(map(len, seen)), sum(each.nbytes for each in seen)):
                return self._coordinator.run(self._job_options, work, can_repeat=False)
        registrations = [cursor.register(pa.Table.from_batches(seen))] if seen else []
        rows = ShuffleInput(types)
        sql = (
            rows.query_registered(registrations[0].name) if registrations else rows.query((), None)
        )
        return DistributedResult(f"FROM ({sql}) AS given({', '.join(names)})", registrations, "")

    def _write_cubes(self, exchange: Exchange, fragment: Fragment, rows: int) -> list[CubeWriter]:
        lake, engine = self._coordinator.lake, self._coordinator.engine
        return DistributedBuild(exchange, lake.store, engine, self._build).write(
            fragment, self._write_order, rows
        )
