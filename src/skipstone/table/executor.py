"""The interface through which large work can be sent to a warehouse: a group of workers.

`Executor` does everything in this process. The `cluster` layer, which this layer may not import,
provides the subclass that uses workers. The rows and the files that result mean the same either
way. A *build* is the writing of a query's rows as new cubes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from skipstone.common.identifiers import new_id
from skipstone.engine.cursor import EngineCursor, RegisteredData
from skipstone.engine.engine import Engine
from skipstone.model.schema.partitions import Partition
from skipstone.model.state.deletion_vectors import DeletedRows
from skipstone.model.state.layout import Layout
from skipstone.plan.pruning.zone_pruning import RowGroupSelection
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.quoting import identifier
from skipstone.table.caches.memtable import BatchSlice
from skipstone.table.file_context import FileContext

if TYPE_CHECKING:
    from skipstone.table.writer.cube_writer import CubeWriter

T = TypeVar("T")

FileWork = Callable[[FileContext, EngineCursor, RowGroupSelection], T]
"""A function that reads the one file of a selection. It must be picklable, to reach a worker."""


@dataclass(frozen=True)
class TableScan:
    """A description of one scan, which this process or a worker can carry out.

    Attributes:
        projection: The columns to produce.
        deleted: The row ids to leave out.
        selections: The row groups to read.
        log: The rows to read from the write-ahead log.
        is_pruned: Whether the query's filter has already narrowed the selections.
        name: A unique quoted identifier, which stands for the scan in an `UnboundQuery`.
    """

    projection: Projection
    deleted: DeletedRows
    selections: Sequence[RowGroupSelection]
    log: Sequence[BatchSlice] = ()
    is_pruned: bool = False
    name: str = field(default_factory=lambda: identifier(f"scan_{new_id()}"))

    @property
    def rows(self) -> int:
        """The number of rows that the scan reads, deleted ones included."""
        return sum(each.rows() for each in self.selections) + sum(len(s.ids) for s in self.log)

    @property
    def bytes(self) -> int:
        """The stored size of the projected columns in the selected row groups."""
        column_ids = tuple(column.id for column in self.projection.columns)
        return sum(each.bytes(column_ids) for each in self.selections)


class UnboundQuery(NamedTuple):
    """A query whose table scans are still placeholders: `sql` has the `name` of each."""

    sql: str
    params: Params = None
    scans: Sequence[TableScan] = ()


class DistributedResult(NamedTuple):
    """The rows that workers have returned, as SQL for this process to run.

    Attributes:
        sql: The rest of the work. For a query, it takes the `UnboundQuery`'s parameters.
        registrations: The data that `sql` reads. Keep them alive until it has run.
        report: What the workers did, for EXPLAIN ANALYZE.
    """

    sql: str
    registrations: Sequence[RegisteredData]
    report: str


class CubeWriterFactory(Protocol):
    """Makes the writer of one new cube."""

    def __call__(self, partition: Partition = ..., id_: str | None = ...) -> CubeWriter: ...


class BuildRequest(NamedTuple):
    """A request to write the rows of a query as cubes of a layout.

    Attributes:
        source: The query, which gives the columns as they are stored.
        order: ORDER BY terms to use instead of the layout's order, or None.
        partition: The partition that all the rows belong to. If None, they may be of any.
        rows: The number of rows, if it is known.
        is_minor: Whether the cube will be small beside the layout's others, which affects the size
            of its row groups.
    """

    source: UnboundQuery
    layout: Layout
    new_writer: CubeWriterFactory
    order: Sequence[str] | None = None
    partition: Partition | None = None
    rows: int | None = None
    is_minor: bool = False


class Executor:
    """Decides where large work runs. This base class leaves all of it to the process.

    Only an executor that `is_enabled` is offered queries and builds.
    """

    @property
    def is_enabled(self) -> bool:
        return False

    def is_worth_distributing(self, rows: int, size: int) -> bool:
        """Whether work on so many rows, and `size` bytes of files, is worth distributing."""
        return False

    def run_query(
        self, cursor: EngineCursor, query: UnboundQuery, filters: Mapping[str, UnboundQuery]
    ) -> DistributedResult | None:
        """Run as much of a query as possible on workers. Return None if the process must do it.

        Args:
            filters: By a scan's name, a query of all those rows of the scan that can affect the
                result.
        """
        return None

    def write_cubes(
        self, cursor: EngineCursor, build: BuildRequest
    ) -> list[CubeWriter] | DistributedResult | None:
        """Have workers write the cubes, and return their writers, with the files in order.

        If the rows turn out to be few, return them instead, for the process to write. Return None
        if the workers have done nothing.
        """
        return None

    def map_files(
        self,
        file_context: FileContext,
        engine: Engine,
        work: FileWork[T],
        files: Sequence[RowGroupSelection],
    ) -> Iterator[T]:
        """Yield the result of `work` for each selection, each of which covers one file."""
        for file in files:
            with engine.cursor() as cursor:
                result = work(file_context, cursor, file)
            yield result
