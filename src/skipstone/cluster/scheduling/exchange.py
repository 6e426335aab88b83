"""Runs flows, and stores their rows so that they can be divided anew."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import ray

from skipstone.cluster.scheduling.job import Job
from skipstone.cluster.tasks.fragments import Fragment, PartitionKeys, runnable
from skipstone.cluster.tasks.shuffle_data import ShuffleBlock, ShuffleWriter, addressed, bytes_of
from skipstone.cluster.tasks.shuffle_spill import ShuffleSpill
from skipstone.cluster.tasks.task_inputs import InputReader, InputSplit, ShuffleInput, for_arrow
from skipstone.cluster.tasks.tasks import (
    HashPartitioner,
    Partitioner,
    ShuffleWrite,
    Task,
    TaskContext,
    in_unit,
)
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.model.values.types import SqlType
from skipstone.table.lake import Lake

SMALL_ROWS = 20_000
"""So few are not worth another step on the workers."""

_SMALL_BYTES = 8 << 20
_HELD_BYTES = 64 << 20
_BUCKETS_PER_WORKER, _ENOUGH_BUCKETS = 4, 64


@dataclass(frozen=True)
class StageOutput:
    """Stored rows: in order, or in that many `buckets`."""

    columns: Sequence[str]
    types: Sequence[SqlType]
    pieces: Sequence[ShuffleBlock]
    buckets: int = 0
    keys: PartitionKeys = ()
    is_ordered: bool = False

    @property
    def rows(self) -> int:
        return sum(each.rows for each in self.pieces)

    @property
    def bytes(self) -> int:
        return sum(each.size for each in self.pieces)

    @property
    def is_small(self) -> bool:
        return self.rows <= SMALL_ROWS and self.bytes <= _SMALL_BYTES

    def fragment(self) -> Fragment:
        return self.whole() if self.is_small else self.divided()

    def whole(self) -> Fragment:
        return Fragment.whole(ShuffleInput(self.types), self.columns, self.pieces, self.rows)

    def divided(self) -> Fragment:
        groups: list[list[ShuffleBlock]] = [[] for _ in range(self.buckets)] or [
            [each] for each in self.pieces
        ]
        for piece in self.pieces if self.buckets else ():
            groups[piece.bucket].append(piece)
        portions = (InputSplit(at, sum(p.rows for p in own), own) for at, own in enumerate(groups))
        fragment = Fragment.over(ShuffleInput(self.types), self.columns, portions)
        return replace(fragment, keys=self.keys, is_ordered=self.is_ordered)


class Exchange:
    """`planner` is for finding types."""

    def __init__(self, job: Job, lake: Lake, engine: Engine, planner: EngineCursor) -> None:
        self.job, self.workers = job, job.warehouse.workers
        self.buckets = min(_BUCKETS_PER_WORKER * self.workers, max(self.workers, _ENOUGH_BUCKETS))
        self.overflow = ShuffleSpill(lake.storage, job.id)
        self._lake, self._engine, self._planner = lake, engine, planner

    def types(self, fragment: Fragment, expressions: Sequence[str] = ("*",)) -> list[SqlType]:
        sql = runnable(
            f"SELECT {', '.join(expressions)} FROM ({fragment.sql})", fragment.inputs, {}, None
        )
        return [type_ for _, type_ in self._planner.columns(in_unit(0, sql)) or ()]

    def store(
        self, fragment: Fragment, keys: Sequence[str] = (), in_order: bool = False
    ) -> StageOutput:
        """With `keys`, in buckets by their hash. `in_order` keeps the order that the flow has."""
        if not keys:
            return self.store_by(fragment, None, 0, in_order and fragment.is_ordered)
        bucketing = HashPartitioner(keys, self.buckets)
        stage_output = self.store_by(
            fragment, bucketing, self.buckets, in_order and fragment.is_ordered
        )
        return replace(stage_output, keys=tuple(frozenset([key]) for key in keys))

    def store_by(
        self, fragment: Fragment, bucketing: Partitioner | None, buckets: int, is_apart: bool
    ) -> StageOutput:
        types = self.types(fragment)
        work = ShuffleWrite(for_arrow(fragment.columns, types), bucketing)
        pieces = (
            self._pack(fragment, work)
            if fragment.is_single
            else self.job.run(fragment, work, is_apart)[0]
        )
        is_ordered = (is_apart or fragment.is_single) and not buckets
        return StageOutput(fragment.columns, types, pieces, buckets, is_ordered=is_ordered)

    def feed(self, batches: Iterable[pa.RecordBatch]) -> list[ShuffleBlock]:
        packer = ShuffleWriter(self.job.seal, self.overflow.take)
        return self._put(packer, packer.pack(batches, 0, has_buckets=False))

    def gathered(self, fragment: Fragment, in_order: bool = True) -> Fragment:
        return fragment if fragment.is_single else self.store(fragment, in_order=in_order).whole()

    def divided_by(self, fragment: Fragment, keys: Sequence[str]) -> Fragment:
        """Rows that agree in the keys come into one unit, and keep their order."""
        if fragment.is_divided_by(keys):
            return fragment
        return (
            self.store(fragment, keys, in_order=True).fragment()
            if keys
            else self.gathered(fragment)
        )

    def fetch(self, fragment: Fragment, cursor: EngineCursor) -> tuple[str, InputReader]:
        """A query of its rows, which needs neither Ray nor the job any more."""
        fragment, job, storage = self.gathered(fragment), self.job, self._lake.storage
        file, held = storage.scratch.nameless(), 0

        def fetched(piece: Any) -> Any:
            nonlocal held
            if not isinstance(piece, ShuffleBlock) or isinstance(piece.parcel, bytes):
                return piece
            job.check()
            data, start = bytes_of(piece, storage.place), file.size
            job.received += piece.size
            if (held := held + piece.size) <= _HELD_BYTES:
                return piece._replace(parcel=bytes(data), start=0, end=piece.size)
            file.write(start, data)
            return piece._replace(parcel=file, start=start, end=file.size)

        parts = {name: list(map(fetched, own)) for name, own in fragment.shared.items()}
        reading = InputReader(self._lake, cursor, job.seal)
        return runnable(fragment.sql, fragment.inputs, parts, reading), reading

    def _pack(self, fragment: Fragment, work: ShuffleWrite) -> list[ShuffleBlock]:
        """On the coordinator."""
        pieces = (
            each
            for own in fragment.shared.values()
            for each in own
            if isinstance(each, ShuffleBlock)
        )
        self.job.received += sum(p.size for p in pieces if not isinstance(p.parcel, bytes))
        packer = ShuffleWriter(self.job.seal, self.overflow.take)
        with self._engine.cursor() as cursor:
            task_context = TaskContext(
                InputReader(self._lake, cursor, self.job.seal), packer, set()
            )
            task = Task(fragment.sql, fragment.inputs, fragment.shared, work, is_apart=False)
            with task_context.reading.blamed():
                return self._put(packer, work(task_context, task, 0, {}))

    def _put(self, packer: ShuffleWriter, parcels: Iterator[Any]) -> list[ShuffleBlock]:
        def put(parcel: Any) -> Any:
            self.job.check()
            return ray.put(parcel)

        references = [*map(put, parcels), *map(put, packer.flush())]
        return addressed(packer.pieces, references)
