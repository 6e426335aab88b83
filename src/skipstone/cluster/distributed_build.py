"""The coordinator's side of a build. Workers write the files, and it makes cubes of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from skipstone.cluster.scheduling.exchange import Exchange
from skipstone.cluster.tasks.fragments import Fragment
from skipstone.cluster.tasks.tasks import UNIT
from skipstone.cluster.tasks.write_tasks import RangePartitioner, Write, WriteOrder, cube_id
from skipstone.common.identifiers import new_id
from skipstone.engine.engine import Engine
from skipstone.errors import Error
from skipstone.model.schema.definitions import ROW_ID
from skipstone.model.schema.partitions import Partition
from skipstone.sql.codegen.partition_expressions import partition_code
from skipstone.sql.quoting import identifier
from skipstone.store.backend.base import data_folder
from skipstone.store.store import Store
from skipstone.table.executor import BuildRequest
from skipstone.table.writer.cube_writer import CubeWriter
from skipstone.table.writer.sort_order import SAMPLE_ROWS, curve_of

_FILLING = 0.9  # a bucket that is a little too large for one file would leave a tiny second


def arrangement_of(build: BuildRequest, stores_ids: bool) -> WriteOrder:
    layout = build.layout
    given = build.order if layout.kind in (None, "sorted") else None
    return WriteOrder(layout, stores_ids, given, build.partition if layout.is_partitioned else ())


def is_shuffled(arrangement: WriteOrder) -> bool:
    is_sorted = bool(arrangement.layout.kind if arrangement.given is None else arrangement.given)
    return is_sorted or arrangement.partition is None


class DistributedBuild:
    def __init__(
        self, exchange: Exchange, store: Store, engine: Engine, build: BuildRequest
    ) -> None:
        self._exchange, self._store, self._engine, self._build = exchange, store, engine, build
        self._key = store.active_key(build.layout.table.id)

    def write(self, fragment: Fragment, arrangement: WriteOrder, rows: int) -> list[CubeWriter]:
        """If it is to be shuffled, the flow is read twice, and has just so many `rows`."""
        build, exchange = self._build, self._exchange
        file_rows = build.layout.table.file_rows
        if is_shuffled(arrangement):
            count = min(exchange.buckets, math.ceil(rows / (_FILLING * file_rows)))
            fragment, arrangement = self._in_ranges(fragment, arrangement, rows, count)
        else:
            fragment = fragment.in_runs(
                file_rows * math.ceil(rows / file_rows / exchange.buckets or 1)
            )
        known = rows if build.source.scans or arrangement.curve else None
        key = (self._key.id, self._key.secret) if self._key else None
        work = Write(arrangement, new_id(), key, known, build.is_minor)
        writers: dict[Partition, CubeWriter] = {}
        for partition, written in exchange.job.run(fragment, work, is_apart=True).results:
            if partition not in writers:
                writers[partition] = build.new_writer(partition, cube_id(work.build_id, partition))
                self._store.reserve(data_folder(writers[partition].id), self._key)
            writers[partition].adopt(written)
        if exchange.job.repeated:
            self._remove_strays(list(writers.values()))
        return list(writers.values())

    def _in_ranges(
        self, fragment: Fragment, arrangement: WriteOrder, rows: int, count: int
    ) -> tuple[Fragment, WriteOrder]:
        """A unit for each range of the order."""
        layout, exchange = arrangement.layout, self._exchange
        if count <= 1 and layout.kind in (None, "sorted"):
            return fragment.as_one_unit(), arrangement
        used = " ".join([partition_code(layout.table), *(arrangement.given or ()), ROW_ID])
        names = {identifier(each.stored_name) for each in layout.key_columns}
        items = {
            name: name for name in fragment.columns if name in names or name.strip('"') in used
        }
        unit = identifier(new_id())
        sample = fragment.select(items | {unit: UNIT}, f"WHERE random() * {rows} < {SAMPLE_ROWS}")
        stage_output = exchange.store_by(sample, None, 0, is_apart=True)
        with self._engine.cursor() as cursor:
            source, _kept = exchange.fetch(stage_output.whole(), cursor)
            arrangement = arrangement._replace(curve=curve_of(cursor, layout, source))
            with arrangement.place(cursor, unit) as place:
                shares = [at / count for at in range(1, count)] or [0]
                [(limits,)] = cursor.run(f"SELECT quantile_disc({place}, {shares}) FROM ({source})")
        if count <= 1 or not limits:
            return fragment.as_one_unit(), arrangement
        stage_output = exchange.store_by(
            fragment, RangePartitioner(arrangement, limits), count, is_apart=True
        )
        return replace(stage_output.divided(), is_ordered=True), arrangement

    def _remove_strays(self, writers: Sequence[CubeWriter]) -> None:
        """A worker may have died after it had handed files over."""
        place, kept = self._store.place, {file.path for each in writers for file in each.files}
        with suppress(Error):  # they go with their cubes
            for folder in place.folders([data_folder(each.id) for each in writers]).values():
                place.delete_files(folder.sizes.keys() - kept)
