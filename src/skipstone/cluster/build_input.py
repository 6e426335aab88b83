"""Gets a build's rows to the workers: from the lake, from files, or through the coordinator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

import pyarrow as pa

from skipstone.cluster.coordinator import Coordinator
from skipstone.cluster.distributed_build import DistributedBuild, arrangement_of, is_shuffled
from skipstone.cluster.query.file_splits import FileCall
from skipstone.cluster.query.fragmenter import Fragmenter
from skipstone.cluster.query.optimizer import CANNOT_SPLIT, OptimizedPlan
from skipstone.cluster.scheduling.exchange import Exchange, StageOutput
from skipstone.cluster.tasks.fragments import Fragment
from skipstone.cluster.tasks.task_inputs import ShuffleInput, for_arrow, foreign_paths
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.frozen_time import time_on
from skipstone.errors import DataError
from skipstone.model.schema.definitions import ROW_ID
from skipstone.model.schema.warehouse import JobOptions
from skipstone.plan.expr.duckdb_ast import UnplannableError
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.quoting import identifier
from skipstone.table.executor import BuildRequest, DistributedResult
from skipstone.table.writer.cube_writer import CubeWriter

Takes = Callable[[int, int], bool]


class BuildInput:
    def __init__(
        self, coordinator: Coordinator, job_options: JobOptions, build: BuildRequest
    ) -> None:
        self._coordinator, self._planning = coordinator, coordinator.planning
        self._job_options, self._build = job_options, build
        self._arrangement = arranged = arrangement_of(build, build.new_writer().stores_ids)
        has_ids = arranged.stores_ids or any(ROW_ID in expr for expr in arranged.given or ())
        stored = Projection(tuple(build.layout.written_columns), (ROW_ID,) * has_ids, decoded=False)
        columns = self._planning.columns_of(stored)
        self._names = [identifier(name) for name, _ in columns]
        self._types = [type_ for _, type_ in columns]

    def write(
        self, cursor: EngineCursor, takes: Takes, may_split: bool
    ) -> list[CubeWriter] | DistributedResult | None:
        """A value that fails is left to fail in the process, which can say where it stands."""
        source, run = self._build.source, partial(self._coordinator.run, self._job_options)
        if any(part.id == "variant" for type_ in self._types for part in type_.walk()):
            return None
        if source.scans:
            with suppress(DataError, UnplannableError):
                return run(self._from_the_lake)
            return None
        calls = self._planning.file_calls(source.sql) if may_split else []
        if calls := [each for each in calls if each.portions]:
            if not takes(0, sum(each.bytes for each in calls)):
                return None
            try:
                with suppress(*CANNOT_SPLIT):
                    outline = self._planning.outline(source, calls, time_on(cursor))
                    return run(partial(self._from_files, calls, outline))
            except DataError:
                return None
        return self._fed(cursor, takes)

    def _from_the_lake(self, exchange: Exchange) -> list[CubeWriter]:
        [scan] = self._build.source.scans
        exchange.job.check_reach(foreign_paths(scan.selections))
        source = self._planning.source_of(scan)
        rows = source.fragment([identifier(name) for name, _ in source.columns])
        fragment = replace(rows, sql=self._build.source.sql.replace(scan.name, f"({rows.sql})"))
        fragment = fragment.select({name: name for name in self._names})
        return self._written(exchange, fragment, self._build.rows or scan.rows)

    def _from_files(
        self, calls: Sequence[FileCall], outline: OptimizedPlan, exchange: Exchange
    ) -> list[CubeWriter]:
        exchange.job.check_reach(str(each.home) for call in calls for each in call.portions)
        fragment = Fragmenter(exchange, outline.scan).fragment(outline.plan)
        fragment = fragment.renamed([identifier(name) for name, _ in outline.columns])
        if fragment.is_single or is_shuffled(self._arrangement):
            fragment = exchange.store(fragment, in_order=True).divided()
        return self._written(exchange, fragment, fragment.rows)

    def _fed(self, cursor: EngineCursor, takes: Takes) -> list[CubeWriter] | DistributedResult:
        """Rows that only the coordinator can read, and only once."""
        names, types, source = self._names, self._types, self._build.source
        query = f"SELECT {for_arrow(names, types)} FROM ({source.sql})"
        batches, seen = cursor.batches(query, source.params), list[pa.RecordBatch]()

        def work(exchange: Exchange) -> list[CubeWriter]:
            stage_output = StageOutput(
                names, types, exchange.feed(chain(seen, batches)), is_ordered=True
            )
            return self._written(exchange, stage_output.divided(), stage_output.rows)

        for batch in batches:
            seen.append(batch)
            if takes(sum(map(len, seen)), sum(each.nbytes for each in seen)):
                return self._coordinator.run(self._job_options, work, can_repeat=False)
        registrations = [cursor.register(pa.Table.from_batches(seen))] if seen else []
        rows = ShuffleInput(types)
        sql = rows.of_lent(registrations[0].name) if registrations else rows.query((), None)
        return DistributedResult(f"FROM ({sql}) AS given({', '.join(names)})", registrations, "")

    def _written(self, exchange: Exchange, fragment: Fragment, rows: int) -> list[CubeWriter]:
        lake, engine = self._coordinator.lake, self._coordinator.engine
        return DistributedBuild(exchange, lake.store, engine, self._build).write(
            fragment, self._arrangement, rows
        )
