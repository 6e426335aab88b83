"""The three kinds of work that a warehouse takes: a query, a build, and some work on each file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import partial
from itertools import chain
from typing import TypeVar

import pyarrow as pa

from skipstone.cluster.builds import Building, arrangement_of, is_shuffled
from skipstone.cluster.coordinator import Coordinator
from skipstone.cluster.exchange import Exchange, Stock
from skipstone.cluster.flows import Flow, Unit
from skipstone.cluster.inputs import StoredRows, for_arrow
from skipstone.cluster.outside import FileCall
from skipstone.cluster.queries import CANNOT_SPLIT, Answering
from skipstone.cluster.splitter import Splitter
from skipstone.cluster.writing import Arrangement, EachFile
from skipstone.engine.clock import time_on
from skipstone.engine.link import Link
from skipstone.errors import AccessError, DataError
from skipstone.model.definitions import ROW_ID
from skipstone.model.warehouse import Warehouse
from skipstone.plan.pruning import Selection
from skipstone.plan.tree import UnclearError
from skipstone.sql.projection import Projection
from skipstone.sql.quoting import identifier
from skipstone.store.outside import is_remote
from skipstone.table.executor import Answer, Build, FileWork, TableScan, Template
from skipstone.table.writer import CubeWriter

T = TypeVar("T")

Takes = Callable[[int, int], bool]


class Assignments:
    def __init__(self, coordinator: Coordinator, warehouse: Warehouse, may_steal: bool) -> None:
        self._coordinator, self._planning = coordinator, coordinator.planning
        self._lake, self._engine = coordinator.lake, coordinator.engine
        self._warehouse, self._may_steal = warehouse, may_steal

    def answer(
        self, link: Link, query: Template, filters: Mapping[str, Template], temporaries: Set[str]
    ) -> Answer | None:
        """A value that fails is left to fail in the process, which may not even come to it."""

        def work(exchange: Exchange) -> Answer:
            _check_reach(exchange, self._foreign_paths(query.scans))
            return Answering(exchange, self._planning, link, now).answer(
                query, columns, filters, temporaries
            )

        try:
            columns = link.columns(self._planning.over_placeholders(query), query.params)
            now = time_on(link)
            return self._run(work)
        except (UnclearError, DataError):
            return None

    def write(
        self, link: Link, build: Build, takes: Takes, may_split: bool
    ) -> list[CubeWriter] | Answer | None:
        layout, source = build.layout, build.source
        if any(part.id == "variant" for c in layout.written_columns for part in c.type.walk()):
            return None
        arrangement = arrangement_of(build, build.new_writer().stores_ids)
        calls = (
            [each for each in self._planning.file_calls(source.sql) if each.portions]
            if may_split
            else []
        )
        if calls and not takes(0, sum(each.bytes for each in calls)):
            return None
        try:
            if source.scans:
                return self._run(partial(self._rewrite, build, arrangement))
            if calls:
                return self._run(partial(self._load, build, arrangement, calls, time_on(link)))
        except DataError:
            return None
        except (*CANNOT_SPLIT, AccessError) as error:
            if source.scans and not isinstance(error, UnclearError):
                raise
            if source.scans:
                return None
        return self._feed(link, build, arrangement, takes)

    def each_file(self, work: FileWork[T], files: Sequence[Selection]) -> list[T]:
        def run(exchange: Exchange) -> list[T]:
            _check_reach(
                exchange, [file.path for each in files for file in each.files() if file.foreign]
            )
            units = [Unit(each.files()[0].path, each.rows(), {"": [each]}) for each in files]
            return exchange.job.run(
                Flow("", (), units=units), EachFile(work), is_apart=True
            ).results

        return self._run(run)

    def _rewrite(
        self, build: Build, arrangement: Arrangement, exchange: Exchange
    ) -> list[CubeWriter]:
        [scan] = build.source.scans
        _check_reach(exchange, self._foreign_paths([scan]))
        source = self._planning.source_of(scan)
        rows = source.flow([identifier(name) for name, _ in source.columns])
        sql = build.source.sql.replace(scan.name, f"({rows.sql})")
        flow = Flow(sql, (), rows.inputs, units=rows.units, is_ordered=True)
        flow = flow.select({name: name for name in _stored_names(arrangement)})
        return self._building(exchange, build).write(flow, arrangement, build.rows or scan.rows)

    def _load(
        self,
        build: Build,
        arrangement: Arrangement,
        calls: Sequence[FileCall],
        now: int,
        exchange: Exchange,
    ) -> list[CubeWriter]:
        _check_reach(exchange, [str(each.home) for call in calls for each in call.portions])
        outline = self._planning.outline(build.source, calls, now)
        flow = Splitter(exchange, outline.scan).flow(outline.plan)
        flow = flow.renamed([identifier(name) for name, _ in outline.columns])
        if flow.is_single or is_shuffled(arrangement):
            flow = exchange.store(flow, in_order=True).divided()
        return self._building(exchange, build).write(flow, arrangement, flow.rows)

    def _feed(
        self, link: Link, build: Build, arrangement: Arrangement, takes: Takes
    ) -> list[CubeWriter] | Answer:
        """Rows that only the coordinator can read, and only once."""
        names, source = _stored_names(arrangement), build.source
        ids = (ROW_ID,) * (identifier(ROW_ID) in names)
        projection = Projection(tuple(build.layout.written_columns), ids, decoded=False)
        types = [type_ for _, type_ in self._planning.columns_of(projection)]
        batches = link.batches(
            f"SELECT {for_arrow(names, types)} FROM ({source.sql})", source.params
        )
        seen: list[pa.RecordBatch] = []
        for batch in batches:
            seen.append(batch)
            if takes(sum(map(len, seen)), sum(each.nbytes for each in seen)):
                break
        else:
            rows, loans = (
                StoredRows(types),
                [link.lend(pa.Table.from_batches(seen))] if seen else [],
            )
            sql = rows.of_lent(loans[0].name) if loans else rows.query((), None)
            return Answer(f"FROM ({sql}) AS given({', '.join(names)})", loans, "")

        def work(exchange: Exchange) -> list[CubeWriter]:
            stock = Stock(names, types, exchange.feed(chain(seen, batches)), is_ordered=True)
            return self._building(exchange, build).write(stock.divided(), arrangement, stock.rows)

        return self._run(work, can_repeat=False)

    def _run(self, work: Callable[[Exchange], T], can_repeat: bool = True) -> T:
        return self._coordinator.run(self._warehouse, self._may_steal, work, can_repeat)

    def _building(self, exchange: Exchange, build: Build) -> Building:
        store = self._lake.store
        return Building(
            exchange, store, self._engine, build, store.active_key(build.layout.table.id)
        )

    def _foreign_paths(self, scans: Sequence[TableScan]) -> Iterator[str]:
        files = (each.manifest.files[0] for scan in scans for each in scan.selections)
        return (file.path for file in files if file.foreign)


def _stored_names(arrangement: Arrangement) -> list[str]:
    has_ids = arrangement.stores_ids or any(ROW_ID in term for term in arrangement.given or ())
    names = [each.stored_name for each in arrangement.layout.written_columns] + [ROW_ID] * has_ids
    return list(map(identifier, names))


def _check_reach(exchange: Exchange, paths: Iterator[str] | Sequence[str]) -> None:
    if not (exchange.job.is_on_this_machine or all(map(is_remote, paths))):
        raise UnclearError("the workers are on other machines than the files")
