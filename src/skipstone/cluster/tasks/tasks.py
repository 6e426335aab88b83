"""What a worker is asked to do, and what it reports."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from skipstone.cluster.tasks.fragments import Parts, Split, runnable
from skipstone.cluster.tasks.shuffle_data import ShuffleBlock, ShuffleWriter
from skipstone.cluster.tasks.task_inputs import InputReader, TaskInput
from skipstone.engine.cursor import EngineCursor
from skipstone.errors import OperationalError
from skipstone.store.config import ConnectOptions

UNIT = "(FROM this_unit)"
"""The number of the unit that is being read, in a task whose units are kept apart."""


def in_unit(number: int, sql: str) -> str:
    return f"WITH this_unit AS NOT MATERIALIZED (SELECT {number}) FROM ({sql})"


class WorkerConfig(NamedTuple):
    """How to reach a lake, and the statements that make DuckDB behave as the connection's does.

    At least so many `neighbours` share the memory of the worker's machine.
    """

    lake_id: str
    settings: ConnectOptions
    statements: tuple[str, ...]
    secrets: Mapping[str, bytes] | None
    neighbours: int


class ShuffleDataLostError(OperationalError):
    """Rows that an earlier step had stored are gone, as with the machine that held them."""


@dataclass
class TaskContext:
    """Where a task is worked on. Should the job fail, the `written` folders are removed."""

    reading: InputReader
    packer: ShuffleWriter
    written: set[str]
    results: list[tuple[int, Any]] = field(default_factory=list)


class TaskSink(Protocol):
    def __call__(
        self, task_context: TaskContext, task: Task, number: int, parts: Parts
    ) -> Iterator[Any]:
        """Yields the parcels that it has filled. `number` is that of the first unit."""


class Task(NamedTuple):
    """`units` are by their numbers. If `is_apart`, the work is done for each alone."""

    sql: str
    inputs: Sequence[TaskInput]
    shared: Parts
    work: TaskSink
    is_apart: bool
    units: Mapping[int, Split] = {}
    stolen: Collection[int] = ()

    def paths(self, numbers: Collection[int]) -> set[str]:
        """Of the files that these units read."""
        homes = (self.units[number].home for number in numbers)
        return {home for home in homes if isinstance(home, str)}

    def query(self, reading: InputReader, parts: Parts) -> str:
        return runnable(self.sql, self.inputs, {**self.shared, **parts}, reading)


class TaskResult(NamedTuple):
    """`results` are by the numbers of their units. `fetched` counts the files read from S3."""

    pieces: Sequence[ShuffleBlock] = ()
    results: Sequence[tuple[int, Any]] = ()
    seconds: float = 0
    fetched: int = 0
    error: BaseException | None = None


class Partitioner(Protocol):
    def query(self, cursor: EngineCursor, items: str) -> AbstractContextManager[str]:
        """Of these items of a table `source`, and then of each row's bucket, as a USMALLINT."""


class HashPartitioner(NamedTuple):
    keys: Sequence[str]
    buckets: int

    def query(self, cursor: EngineCursor, items: str) -> AbstractContextManager[str]:
        # Hashed again, or the rows of a bucket would crowd together in DuckDB's own hash tables.
        bucket = f"hash(hash({', '.join(self.keys)})) % {self.buckets}"
        return nullcontext(f"SELECT {items}, CAST({bucket} AS USMALLINT) FROM source")


class ShuffleWrite(NamedTuple):
    """Stores the rows, as these `items`."""

    items: str
    bucketing: Partitioner | None = None

    def __call__(
        self, task_context: TaskContext, task: Task, number: int, parts: Parts
    ) -> Iterator[Any]:
        cursor, bucketing = task_context.reading.cursor, self.bucketing
        plain = nullcontext(f"SELECT {self.items} FROM source")
        with bucketing.query(cursor, self.items) if bucketing else plain as rows:
            source = f"source AS NOT MATERIALIZED ({task.query(task_context.reading, parts)})"
            sql = in_unit(number, f"WITH {source} {rows}")
            yield from task_context.packer.pack(cursor.batches(sql), number, bucketing is not None)
