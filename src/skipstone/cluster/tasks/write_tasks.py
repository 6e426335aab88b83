"""The workers' side of a build, which writes rows as the cubes of a layout.

`RangePartitioner` divides the rows into ranges of the layout's order. Each range is then one split
(a worker's unit of input), which `CubeWrite` sorts and writes as files. `FileWorkSink` is for other
work that goes file by file, such as building summaries. Those two are sinks: what a worker's task
does with its input.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from skipstone.cluster.tasks.fragments import Parts
from skipstone.cluster.tasks.tasks import SPLIT_NUMBER, Task, TaskContext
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
from skipstone.table.writer.sort_order import layout_order

_DIRECTION_WORDS = 3  # at the end of each ORDER BY term, such as ASC NULLS LAST


class WriteOrder(NamedTuple):
    """The order in which a build's rows are written. All its workers must use the same order.

    Attributes:
        stores_ids: Whether the files have a column of row ids.
        override: ORDER BY terms to use instead of the layout's own order. With None, that order is
            used; if empty, the rows are not sorted.
        partition: The table partition of all the rows, or None if they may be of any.
        curve: For a layout that is ordered along a curve, such as a Z-order, that curve as fitted
            to a sample.
    """

    layout: Layout
    stores_ids: bool
    override: Sequence[str] | None
    partition: Partition | None
    curve: Curve | None = None

    @contextmanager
    def order(self, cursor: EngineCursor) -> Iterator[Sequence[str]]:
        """Give the ORDER BY terms, which can be used on this cursor until the context exits."""
        with layout_order(cursor, self.layout, self.curve, self.stores_ids) as layouts_own:
            yield layouts_own if self.override is None else self.override

    @contextmanager
    def sort_key(self, cursor: EngineCursor, split: str) -> Iterator[str]:
        """Give an SQL expression for a blob that sorts by table partition, and then in this order.

        Args:
            split: An expression for the position of a row's split. It breaks ties, so that many
                equal rows can be spread over several ranges.
        """
        with self.order(cursor) as order:
            first = [partition_code(self.layout.table)] if self.partition is None else []
            terms = [
                *(f"{each} ASC NULLS LAST" for each in first),
                *order,
                f"{split} ASC NULLS LAST",
            ]
            words = (expr.rsplit(" ", _DIRECTION_WORDS) for expr in terms)
            arguments = (f"{value}, '{' '.join(direction)}'" for value, *direction in words)
            yield f"create_sort_key({', '.join(arguments)})"


class RangePartitioner(NamedTuple):
    """Assigns rows to partitions by ranges of their sort key.

    With the `boundaries` [b, d], keys below b go to partition 0, those from b up to but not
    including d go to partition 1, and the rest to partition 2.
    """

    write_order: WriteOrder
    boundaries: Sequence[bytes]

    @contextmanager
    def query(self, cursor: EngineCursor, items: str) -> Iterator[str]:
        with self.write_order.sort_key(cursor, SPLIT_NUMBER) as sort_key:
            partition = f"CAST({self._partition_sql(0, len(self.boundaries))} AS USMALLINT)"
            placed = f"SELECT {items}, {sort_key} AS place FROM source"
            yield f"SELECT * EXCLUDE (place), {partition} FROM ({placed})"

    def _partition_sql(self, first: int, last: int) -> str:
        """Return a binary search among the partitions `first` to `last`, as nested CASEs."""
        if first == last:
            return str(first)
        middle = (first + last) // 2
        low, high = self._partition_sql(first, middle), self._partition_sql(middle + 1, last)
        return (
            f"CASE WHEN place < unhex('{self.boundaries[middle].hex()}') THEN {low} ELSE {high} END"
        )


def cube_id(build_id: str, partition: Partition) -> str:
    """Return the id of a build's cube for a table partition. Every worker derives the same one."""
    return hashlib.blake2b(repr((build_id, partition)).encode(), digest_size=16).hexdigest()


class CubeWrite(NamedTuple):
    """The sink that sorts a split's rows, and writes them as files into the folders of new cubes.

    Each of its results is a table partition, with the files that were written for it.

    Attributes:
        key: The id and the secret of the encryption key, if the lake is encrypted.
        rows: The number of rows in the whole build, if it is known.
        is_minor: Whether the cube is small beside the layout's others, which affects block sizes.
    """

    write_order: WriteOrder
    build_id: str
    key: tuple[str, bytes] | None
    rows: int | None
    is_minor: bool

    def __call__(
        self, context: TaskContext, task: Task, number: int, parts: Parts
    ) -> Iterator[Any]:
        layout, stores_ids, _, partition, _ = self.write_order
        cursor, store = context.reader.cursor, context.reader.file_context.store
        pending: list[CubeWriter] = []

        def new(partition: Partition = ()) -> CubeWriter:
            pending.append(CubeWriter(store, layout, stores_ids, partition))
            return pending[-1]

        def sorted_again(unsorted: CubeWriter) -> CubeWriter:
            writer, source = new(unsorted.partition), f"FROM {read_files(store, unsorted.files)}"
            writer.write(cursor, source, None, order, unsorted.rows, is_minor=True)
            return writer

        source = task.query(context.reader, parts)
        try:
            with self.write_order.order(cursor) as order:
                if partition is None:
                    writers = new().write_partitions(cursor, source, None, order, new)
                    writers = [
                        sorted_again(w) if order and len(w.files) > 1 else w for w in writers
                    ]
                else:
                    writers = [new(partition)]
                    writers[0].write(cursor, source, None, order, self.rows, self.is_minor)
            for writer in (each for each in writers if each.files):
                context.written.add(data_folder(id_ := cube_id(self.build_id, writer.partition)))
                written = writer.hand_over(id_, EncryptionKey(*self.key) if self.key else None)
                context.results.append((number, (writer.partition, written)))
        finally:
            for each in pending:
                each.discard()
        yield from ()  # a sink is a generator, and this one has no shuffle objects to yield


class FileWorkSink(NamedTuple):
    """The sink that calls `work` on a split's one file. Its result is what `work` returns."""

    work: FileWork[Any]

    def __call__(
        self, context: TaskContext, task: Task, number: int, parts: Parts
    ) -> Iterator[Any]:
        [[file]] = parts.values()
        result = self.work(context.reader.file_context, context.reader.cursor, file)
        context.results.append((number, result))
        yield from ()
