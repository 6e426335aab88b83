"""Runs the stages of a distributed query or build, and stores their output for later ones.

A fragment is a piece of a plan, as SQL, whose input is divided into splits that workers can read
separately. A stage is one run of a fragment. A fragment with no splits runs on the coordinator,
which is the connection's own process.

A stage's output is stored as shuffle blocks: batches of Arrow rows, each of one shuffle partition.
They are kept in Ray's object store, or in files in the lake when the local disk has no room. The
smallest stay in the coordinator's memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import ray

from skipstone.cluster.scheduling.job import Job
from skipstone.cluster.tasks.fragments import Fragment, PartitionKeys, bind_inputs
from skipstone.cluster.tasks.shuffle_data import (
    ShuffleBlock,
    ShuffleWriter,
    read_bytes,
    with_references,
)
from skipstone.cluster.tasks.shuffle_spill import ShuffleSpill
from skipstone.cluster.tasks.task_inputs import (
    InputReader,
    InputSplit,
    ShuffleInput,
    arrow_select_list,
)
from skipstone.cluster.tasks.tasks import (
    HashPartitioner,
    Partitioner,
    ShuffleWrite,
    Task,
    TaskContext,
    with_split_number,
)
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.model.values.types import SqlType
from skipstone.table.lake import Lake

SMALL_ROWS = 20_000
"""The coordinator goes on with an output of at most this many rows and at most `_SMALL_BYTES`."""

_SMALL_BYTES = 8 << 20
_HELD_BYTES = 64 << 20  # `fetch` keeps this much in memory, and the rest in a scratch file
# A shuffle has 4 partitions for each worker, up to 64 in all, but never fewer than the workers.
_PARTITIONS_PER_WORKER, _ENOUGH_PARTITIONS = 4, 64


@dataclass(frozen=True)
class StageOutput:
    """The stored rows of a finished stage. They outlive the workers that computed them.

    Attributes:
        partition_count: The number of shuffle partitions, or 0 if the rows are not partitioned.
        keys: The expressions by whose hash the rows are partitioned, if they are.
        is_ordered: Whether the shuffle blocks have the rows in the order that one process would
            give.
    """

    columns: Sequence[str]
    types: Sequence[SqlType]
    shuffle_blocks: Sequence[ShuffleBlock]
    partition_count: int = 0
    keys: PartitionKeys = ()
    is_ordered: bool = False

    @property
    def rows(self) -> int:
        return sum(each.rows for each in self.shuffle_blocks)

    @property
    def bytes(self) -> int:
        return sum(each.size for each in self.shuffle_blocks)

    @property
    def is_small(self) -> bool:
        return self.rows <= SMALL_ROWS and self.bytes <= _SMALL_BYTES

    def fragment(self) -> Fragment:
        """Return a fragment that reads the rows: on the coordinator if few, or else in splits."""
        return self.as_shared() if self.is_small else self.as_splits()

    def as_shared(self) -> Fragment:
        """Return a fragment with no splits, which reads all the rows, as a broadcast does."""
        return Fragment.from_shared(
            ShuffleInput(self.types), self.columns, self.shuffle_blocks, self.rows
        )

    def as_splits(self) -> Fragment:
        """Return a fragment with a split for each partition, or else for each shuffle block."""
        groups: list[list[ShuffleBlock]] = [[] for _ in range(self.partition_count)] or [
            [each] for each in self.shuffle_blocks
        ]
        for part in self.shuffle_blocks if self.partition_count else ():
            groups[part.partition].append(part)
        input_splits = (
            InputSplit(at, sum(part.rows for part in own), own) for at, own in enumerate(groups)
        )
        fragment = Fragment.from_splits(ShuffleInput(self.types), self.columns, input_splits)
        return replace(fragment, keys=self.keys, is_ordered=self.is_ordered)


class Exchange:
    """Moves rows between the stages of one job: by shuffle, by broadcast or to the coordinator.

    A job is one query or build. Nothing is lazy or pipelined: a method that needs a stage returns
    only when that stage has ended. So the caller knows the true size of each output when it plans
    the next stage.

    Args:
        planner: A cursor that is used only to find the types of columns.
    """

    def __init__(self, job: Job, lake: Lake, engine: Engine, planner: EngineCursor) -> None:
        self.job, self.workers = job, job.warehouse.workers
        self.partition_count = min(
            _PARTITIONS_PER_WORKER * self.workers, max(self.workers, _ENOUGH_PARTITIONS)
        )
        self.spill = ShuffleSpill(lake.storage, job.id)
        self._lake, self._engine, self._planner = lake, engine, planner

    def types(self, fragment: Fragment, expressions: Sequence[str] = ("*",)) -> list[SqlType]:
        """Return the types of these expressions over the fragment, without reading any rows."""
        sql = bind_inputs(
            f"SELECT {', '.join(expressions)} FROM ({fragment.sql})", fragment.inputs, {}, None
        )
        return [type_ for _, type_ in self._planner.columns(with_split_number(0, sql)) or ()]

    def store(
        self, fragment: Fragment, keys: Sequence[str] = (), in_order: bool = False
    ) -> StageOutput:
        """Run the fragment and store its rows.

        Args:
            keys: SQL expressions by whose hash the rows are partitioned, if any.
            in_order: Whether to keep the rows' order, if the fragment has one.
        """
        if not keys:
            return self.run_stage(fragment, None, 0, in_order and fragment.is_ordered)
        partitioner = HashPartitioner(keys, self.partition_count)
        stage_output = self.run_stage(
            fragment, partitioner, self.partition_count, in_order and fragment.is_ordered
        )
        return replace(stage_output, keys=tuple(frozenset([key]) for key in keys))

    def run_stage(
        self,
        fragment: Fragment,
        partitioner: Partitioner | None,
        partition_count: int,
        per_split: bool,
    ) -> StageOutput:
        """Run the fragment, and store its rows in the partitions that `partitioner` assigns.

        Args:
            per_split: Whether each split is run as a query of its own, which keeps the rows' order.
        """
        types = self.types(fragment)
        sink = ShuffleWrite(arrow_select_list(fragment.columns, types), partitioner)
        shuffle_blocks = (
            self._run_on_coordinator(fragment, sink)
            if fragment.is_single
            else self.job.run(fragment, sink, per_split)[0]
        )
        is_ordered = (per_split or fragment.is_single) and not partition_count
        return StageOutput(
            fragment.columns, types, shuffle_blocks, partition_count, is_ordered=is_ordered
        )

    def feed(self, batches: Iterable[pa.RecordBatch]) -> list[ShuffleBlock]:
        """Store rows that the coordinator has, in order, so that workers can read them."""
        writer = ShuffleWriter(self.job.codec, self.spill.spill_if_full)
        return self._put(writer, writer.pack(batches, 0, is_partitioned=False))

    def gathered(self, fragment: Fragment, in_order: bool = True) -> Fragment:
        """Return a fragment that has all the rows on the coordinator. This may run a stage."""
        return (
            fragment if fragment.is_single else self.store(fragment, in_order=in_order).as_shared()
        )

    def repartitioned(self, fragment: Fragment, keys: Sequence[str]) -> Fragment:
        """Return a fragment in which rows with equal keys are in one split, in their old order."""
        if fragment.is_partitioned_by(keys):
            return fragment
        return (
            self.store(fragment, keys, in_order=True).fragment()
            if keys
            else self.gathered(fragment)
        )

    def fetch(self, fragment: Fragment, cursor: EngineCursor) -> tuple[str, InputReader]:
        """Copy the fragment's rows to the coordinator, and return a query that reads them.

        The query needs neither Ray nor the job. It can run on `cursor` for as long as the returned
        reader lives. Rows beyond a limit go to a scratch file instead of memory.
        """
        fragment, job, storage = self.gathered(fragment), self.job, self._lake.storage
        file, in_memory = storage.scratch.create_unnamed(), 0

        def fetched(part: Any) -> Any:
            nonlocal in_memory
            if not isinstance(part, ShuffleBlock) or isinstance(part.shuffle_object, bytes):
                return part
            job.check()
            data, start = read_bytes(part, storage.backend), file.size
            job.received_bytes += part.size
            if (in_memory := in_memory + part.size) <= _HELD_BYTES:
                return part._replace(shuffle_object=bytes(data), start=0, end=part.size)
            file.write(start, data)
            return part._replace(shuffle_object=file, start=start, end=file.size)

        parts = {name: list(map(fetched, own)) for name, own in fragment.shared.items()}
        reader = InputReader(self._lake, cursor, job.codec)
        return bind_inputs(fragment.sql, fragment.inputs, parts, reader), reader

    def _run_on_coordinator(self, fragment: Fragment, sink: ShuffleWrite) -> list[ShuffleBlock]:
        """Run a fragment that has no splits in this process, and store its rows."""
        shuffle_blocks = (
            each
            for own in fragment.shared.values()
            for each in own
            if isinstance(each, ShuffleBlock)
        )
        self.job.received_bytes += sum(
            part.size for part in shuffle_blocks if not isinstance(part.shuffle_object, bytes)
        )
        writer = ShuffleWriter(self.job.codec, self.spill.spill_if_full)
        with self._engine.cursor() as cursor:
            context = TaskContext(InputReader(self._lake, cursor, self.job.codec), writer, set())
            task = Task(fragment.sql, fragment.inputs, fragment.shared, sink, per_split=False)
            with context.reader.original_errors():
                return self._put(writer, sink(context, task, 0, {}))

    def _put(self, writer: ShuffleWriter, shuffle_objects: Iterator[Any]) -> list[ShuffleBlock]:
        """Put the objects into Ray's store, and return the shuffle blocks that they contain."""

        def put(shuffle_object: Any) -> Any:
            self.job.check()
            return ray.put(shuffle_object)

        references = [*map(put, shuffle_objects), *map(put, writer.flush())]
        return with_references(writer.shuffle_blocks, references)
