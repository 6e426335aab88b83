"""Where large work is done. Whoever does it, the rows and the files mean the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from skipstone.common.identifiers import new_id
from skipstone.engine.cursor import EngineCursor, RegisteredData
from skipstone.engine.engine import Engine
from skipstone.engine.private_api import Params
from skipstone.model.schema.partitions import Partition
from skipstone.model.state.deletion_vectors import DeletedRows
from skipstone.model.state.layout import Layout
from skipstone.plan.pruning.zone_pruning import RowGroupSelection
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.quoting import identifier
from skipstone.table.caches.memtable import Slice
from skipstone.table.file_context import FileContext

if TYPE_CHECKING:
    from skipstone.table.writer.cube_writer import CubeWriter

T = TypeVar("T")

FileWork = Callable[[FileContext, EngineCursor, RowGroupSelection], T]
"""It can be pickled, and reads the one file of the selection."""


@dataclass(frozen=True)
class TableScan:
    """What a scanner is to read. SQL can stand for it by its `name`."""

    projection: Projection
    deleted: DeletedRows
    selections: Sequence[RowGroupSelection]
    log: Sequence[Slice] = ()
    is_pruned: bool = False
    name: str = field(default_factory=lambda: identifier(f"scan_{new_id()}"))

    @property
    def rows(self) -> int:
        """With the dead ones."""
        return sum(each.rows() for each in self.selections) + sum(len(s.ids) for s in self.log)

    @property
    def bytes(self) -> int:
        column_ids = tuple(column.id for column in self.projection.columns)
        return sum(each.bytes(column_ids) for each in self.selections)


class UnboundQuery(NamedTuple):
    """A query in which `scans` stand by their names."""

    sql: str
    params: Params = None
    scans: Sequence[TableScan] = ()


class DistributedResult(NamedTuple):
    """`sql` can run while the `loans` live. That of a query takes the template's parameters."""

    sql: str
    registrations: Sequence[RegisteredData]
    report: str


class NewWriter(Protocol):
    def __call__(self, partition: Partition = ..., id_: str | None = ...) -> CubeWriter: ...


class BuildRequest(NamedTuple):
    """Cubes of a query of stored columns, which has `rows` rows if that is known.

    `order` takes the place of the layout's. With no `partition`, the rows may be of any.
    """

    source: UnboundQuery
    layout: Layout
    new_writer: NewWriter
    order: Sequence[str] | None = None
    partition: Partition | None = None
    rows: int | None = None
    is_minor: bool = False


class Executor:
    """This one leaves everything to the process. Only one that `is_on` is offered any work."""

    @property
    def is_on(self) -> bool:
        return False

    def takes(self, rows: int, size: int) -> bool:
        """Whether it is worth sending out the work on so many rows, and bytes of files."""
        return False

    def answer(
        self, cursor: EngineCursor, query: UnboundQuery, filters: Mapping[str, UnboundQuery]
    ) -> DistributedResult | None:
        """None if the process has to do it all.

        `filters` has, by a scan's name, a query of all those of its rows that can matter.
        """
        return None

    def write(
        self, cursor: EngineCursor, build: BuildRequest
    ) -> list[CubeWriter] | DistributedResult | None:
        """Writers whose files are in order. Rows that turn out to be few are given back."""
        return None

    def each_file(
        self,
        file_context: FileContext,
        engine: Engine,
        work: FileWork[T],
        files: Sequence[RowGroupSelection],
    ) -> Iterator[T]:
        for file in files:
            with engine.cursor() as cursor:
                result = work(file_context, cursor, file)
            yield result
