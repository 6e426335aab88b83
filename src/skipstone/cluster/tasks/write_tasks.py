"""The workers' side of a build: dividing rows by ranges of an order, and writing their files."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from skipstone.cluster.tasks.fragments import Parts
from skipstone.cluster.tasks.tasks import UNIT, Task, TaskContext
from skipstone.engine.cursor import EngineCursor
from skipstone.index.handler import Curve
from skipstone.model.schema.partitions import Partition
from skipstone.model.state.layout import Layout
from skipstone.sql.codegen.partition_expressions import partition_code
from skipstone.store.backend.base import data_folder
from skipstone.store.crypto.encryption import EncryptionKey
from skipstone.table.executor import FileWork
from skipstone.table.format.read_sql import read_files
from skipstone.table.writer.cube_writer import CubeWriter
from skipstone.table.writer.sort_order import order_of

_DIRECTION = 3  # words at the end of a term, such as ASC NULLS LAST


class WriteOrder(NamedTuple):
    """`given` takes the place of the layout's order. With no `partition`, rows may be of any."""

    layout: Layout
    stores_ids: bool
    given: Sequence[str] | None
    partition: Partition | None
    curve: Curve | None = None

    @contextmanager
    def order(self, cursor: EngineCursor) -> Iterator[Sequence[str]]:
        with order_of(cursor, self.layout, self.curve, self.stores_ids) as own:
            yield own if self.given is None else self.given

    @contextmanager
    def place(self, cursor: EngineCursor, unit: str) -> Iterator[str]:
        """A blob that sorts as the rows are to. Their unit parts the rows that are equal."""
        with self.order(cursor) as order:
            first = [partition_code(self.layout.table)] if self.partition is None else []
            job_options = [
                *(f"{each} ASC NULLS LAST" for each in first),
                *order,
                f"{unit} ASC NULLS LAST",
            ]
            words = (expr.rsplit(" ", _DIRECTION) for expr in job_options)
            arguments = (f"{value}, '{' '.join(direction)}'" for value, *direction in words)
            yield f"create_sort_key({', '.join(arguments)})"


class RangePartitioner(NamedTuple):
    """The `limits` are the places at which each bucket but the first begins."""

    arrangement: WriteOrder
    limits: Sequence[bytes]

    @contextmanager
    def query(self, cursor: EngineCursor, items: str) -> Iterator[str]:
        with self.arrangement.place(cursor, UNIT) as place:
            bucket = f"CAST({self._bucket(0, len(self.limits))} AS USMALLINT)"
            placed = f"SELECT {items}, {place} AS place FROM source"
            yield f"SELECT * EXCLUDE (place), {bucket} FROM ({placed})"

    def _bucket(self, first: int, last: int) -> str:
        if first == last:
            return str(first)
        middle = (first + last) // 2
        low, high = self._bucket(first, middle), self._bucket(middle + 1, last)
        return f"CASE WHEN place < unhex('{self.limits[middle].hex()}') THEN {low} ELSE {high} END"


def cube_id(build_id: str, partition: Partition) -> str:
    """The same on every worker that has rows of the partition."""
    return hashlib.blake2b(repr((build_id, partition)).encode(), digest_size=16).hexdigest()


class Write(NamedTuple):
    """Its results are partitions, each with the files written for it. `key` is id and secret."""

    arrangement: WriteOrder
    build_id: str
    key: tuple[str, bytes] | None
    rows: int | None
    is_minor: bool

    def __call__(
        self, task_context: TaskContext, task: Task, number: int, parts: Parts
    ) -> Iterator[Any]:
        layout, stores_ids, _, partition, _ = self.arrangement
        cursor, store, drafts = (
            task_context.reading.cursor,
            task_context.reading.file_context.store,
            list[CubeWriter](),
        )

        def new(partition: Partition = ()) -> CubeWriter:
            drafts.append(CubeWriter(store, layout, stores_ids, partition))
            return drafts[-1]

        def sorted_again(draft: CubeWriter) -> CubeWriter:
            writer, source = new(draft.partition), f"FROM {read_files(store, draft.files)}"
            writer.write(cursor, source, None, order, draft.rows, is_minor=True)
            return writer

        source = task.query(task_context.reading, parts)
        try:
            with self.arrangement.order(cursor) as order:
                if partition is None:
                    writers = new().divide(cursor, source, None, order, new)
                    writers = [
                        sorted_again(w) if order and len(w.files) > 1 else w for w in writers
                    ]
                else:
                    writers = [new(partition)]
                    writers[0].write(cursor, source, None, order, self.rows, self.is_minor)
            for writer in (each for each in writers if each.files):
                task_context.written.add(
                    data_folder(id_ := cube_id(self.build_id, writer.partition))
                )
                written = writer.hand_over(id_, EncryptionKey(*self.key) if self.key else None)
                task_context.results.append((number, (writer.partition, written)))
        finally:
            for draft in drafts:
                draft.discard()
        yield from ()


class EachFile(NamedTuple):
    work: FileWork[Any]

    def __call__(
        self, task_context: TaskContext, task: Task, number: int, parts: Parts
    ) -> Iterator[Any]:
        [[file]] = parts.values()
        task_context.results.append(
            (
                number,
                self.work(task_context.reading.file_context, task_context.reading.cursor, file),
            )
        )
        yield from ()
