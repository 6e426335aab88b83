"""A task, which is what a worker is asked to run, and the result that it sends back.

A stage runs one piece of a plan, as SQL, over splits: the smallest shares of its input, such as
files. A task has some of those splits, and a sink that takes the rows. The sink defined here,
`ShuffleWrite`, stores them for a later stage, in partitions that a `Partitioner` assigns.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from skipstone.cluster.tasks.fragments import Parts, Split, bind_inputs
from skipstone.cluster.tasks.shuffle_data import ShuffleBlock, ShuffleWriter
from skipstone.cluster.tasks.task_inputs import InputReader, TaskInput
from skipstone.engine.cursor import EngineCursor
from skipstone.errors import OperationalError
from skipstone.store.config import ConnectOptions

SPLIT_NUMBER = "(FROM this_split)"
"""An SQL expression for the position of the split being read, in a task that runs `per_split`."""


def with_split_number(number: int, sql: str) -> str:
    """Wrap a query so that SPLIT_NUMBER has the value `number` in it."""
    return f"WITH this_split AS NOT MATERIALIZED (SELECT {number}) FROM ({sql})"


class WorkerConfig(NamedTuple):
    """All that a worker needs in order to open a lake, and to evaluate SQL as the connection does.

    Attributes:
        statements: SET statements for the connection's DuckDB settings.
        secrets: The encryption keys by id, or None if the lake is not encrypted.
        workers_per_machine: At least this many workers share the machine's memory. 0 if unknown.
    """

    lake_id: str
    settings: ConnectOptions
    statements: tuple[str, ...]
    secrets: Mapping[str, bytes] | None
    workers_per_machine: int


class ShuffleDataLostError(OperationalError):
    """An earlier stage's output is gone, as when its machine fails. The job must start over."""


@dataclass
class TaskContext:
    """What a running task reads with and writes to.

    Attributes:
        written: The folders that this worker has written to for the job. A failure deletes them.
        results: Values for the coordinator, each with the position of its split.
    """

    reader: InputReader
    shuffle_writer: ShuffleWriter
    written: set[str]
    results: list[tuple[int, Any]] = field(default_factory=list)


class TaskSink(Protocol):
    """What a task does with its rows, such as shuffling them or writing files."""

    def __call__(
        self, context: TaskContext, task: Task, number: int, parts: Parts
    ) -> Iterator[Any]:
        """Process these parts of the task's inputs, and yield any shuffle objects that fill up.

        Args:
            number: The position of the first split that the parts are from.
        """


class Task(NamedTuple):
    """Some splits of one stage, with the fragment's SQL and the sink for its rows.

    Attributes:
        shared: The parts of the inputs that every task reads.
        per_split: Whether the sink is called for each split alone, instead of once for all.
        splits: The task's splits, by their positions in the stage.
        stolen: The positions of the splits that were queued for another worker.
    """

    sql: str
    inputs: Sequence[TaskInput]
    shared: Parts
    sink: TaskSink
    per_split: bool
    splits: Mapping[int, Split] = {}
    stolen: Collection[int] = ()

    def paths(self, numbers: Collection[int]) -> set[str]:
        """Return the paths of the files that the splits at these positions read."""
        affinities = (self.splits[number].affinity for number in numbers)
        return {affinity for affinity in affinities if isinstance(affinity, str)}

    def query(self, reader: InputReader, parts: Parts) -> str:
        """Return the fragment's SQL over these parts and the shared ones."""
        return bind_inputs(self.sql, self.inputs, {**self.shared, **parts}, reader)


class TaskResult(NamedTuple):
    """What a worker sends last for a task: its output and metrics, or else its `error`.

    Attributes:
        results: The sink's values, each with the position of its split.
        fetched: How many of the task's files needed a request to S3.
    """

    shuffle_blocks: Sequence[ShuffleBlock] = ()
    results: Sequence[tuple[int, Any]] = ()
    seconds: float = 0
    fetched: int = 0
    error: BaseException | None = None


class Partitioner(Protocol):
    """Assigns rows to shuffle partitions."""

    def query(self, cursor: EngineCursor, items: str) -> AbstractContextManager[str]:
        """Give a query of the table `source`: these items, then the partition as a USMALLINT."""


class HashPartitioner(NamedTuple):
    """Assigns rows with equal values of the SQL expressions `keys` to the same partition."""

    keys: Sequence[str]
    partition_count: int

    def query(self, cursor: EngineCursor, items: str) -> AbstractContextManager[str]:
        # Hashed twice, or a partition's rows would crowd together in DuckDB's own hash tables.
        partition = f"hash(hash({', '.join(self.keys)})) % {self.partition_count}"
        return nullcontext(f"SELECT {items}, CAST({partition} AS USMALLINT) FROM source")


class ShuffleWrite(NamedTuple):
    """The sink that stores rows for a later stage. `items` is the select list to store."""

    items: str
    partitioner: Partitioner | None = None

    def __call__(
        self, context: TaskContext, task: Task, number: int, parts: Parts
    ) -> Iterator[Any]:
        cursor, partitioner = context.reader.cursor, self.partitioner
        plain = nullcontext(f"SELECT {self.items} FROM source")
        with partitioner.query(cursor, self.items) if partitioner else plain as rows:
            source = f"source AS NOT MATERIALIZED ({task.query(context.reader, parts)})"
            sql = with_split_number(number, f"WITH {source} {rows}")
            yield from context.shuffle_writer.pack(
                cursor.batches(sql), number, partitioner is not None
            )
