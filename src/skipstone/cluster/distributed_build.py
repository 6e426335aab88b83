"""The coordinator's side of a build, in which workers write rows as the cubes of a layout.

The coordinator (the connection's own process) has the rows divided into ranges of the layout's
order, and collects the files that the workers write for each range. The rows come as a fragment:
SQL whose input is divided into splits, which workers can read separately.

The workers' side is in `tasks/write_tasks.py`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from skipstone.cluster.scheduling.exchange import Exchange
from skipstone.cluster.tasks.fragments import Fragment
from skipstone.cluster.tasks.tasks import SPLIT_NUMBER
from skipstone.cluster.tasks.write_tasks import CubeWrite, RangePartitioner, WriteOrder, cube_id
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
from skipstone.table.writer.sort_order import SAMPLE_ROWS, fit_curve

# A range that is slightly too large for one file would leave a tiny second file.
_TARGET_FILE_FILL = 0.9


def write_order_for(build: BuildRequest, stores_ids: bool) -> WriteOrder:
    """Return the build's order. `build.order` is ignored for a layout along a curve."""
    layout = build.layout
    override = build.order if layout.kind in (None, "sorted") else None
    return WriteOrder(
        layout, stores_ids, override, build.partition if layout.is_partitioned else ()
    )


def needs_shuffle(write_order: WriteOrder) -> bool:
    """Whether the rows must be shuffled: to sort them, or to group them by table partition."""
    is_sorted = bool(
        write_order.layout.kind if write_order.override is None else write_order.override
    )
    return is_sorted or write_order.partition is None


class DistributedBuild:
    """One build whose files are written by workers.

    Each worker sorts a separate range of the layout's order, so the files need no merging. Only the
    files that a finished task has reported become part of a cube. The caller commits the cubes.
    """

    def __init__(
        self, exchange: Exchange, store: Store, engine: Engine, build: BuildRequest
    ) -> None:
        self._exchange, self._store, self._engine, self._build = exchange, store, engine, build
        self._key = store.active_key(build.layout.table.id)

    def write(self, fragment: Fragment, write_order: WriteOrder, rows: int) -> list[CubeWriter]:
        """Have the workers write the fragment's rows, and return a writer for each table partition.

        If `needs_shuffle`, the fragment is run twice, first for a sample. It must then give the
        same rows each time, and `rows` must be their exact number.
        """
        build, exchange = self._build, self._exchange
        file_rows = build.layout.table.file_rows
        if needs_shuffle(write_order):
            count = min(exchange.partition_count, math.ceil(rows / (_TARGET_FILE_FILL * file_rows)))
            fragment, write_order = self._range_partitioned(fragment, write_order, rows, count)
        else:
            fragment = fragment.coalesced(
                file_rows * math.ceil(rows / file_rows / exchange.partition_count or 1)
            )
        known = rows if build.source.scans or write_order.curve else None
        key = (self._key.id, self._key.secret) if self._key else None
        sink = CubeWrite(write_order, new_id(), key, known, build.is_minor)
        writers: dict[Partition, CubeWriter] = {}
        for partition, written in exchange.job.run(fragment, sink, per_split=True).results:
            if partition not in writers:
                writers[partition] = build.new_writer(partition, cube_id(sink.build_id, partition))
                self._store.set_folder_key(data_folder(writers[partition].id), self._key)
            writers[partition].adopt(written)
        if exchange.job.retried_tasks:
            self._remove_orphan_files(list(writers.values()))
        return list(writers.values())

    def _range_partitioned(
        self, fragment: Fragment, write_order: WriteOrder, rows: int, count: int
    ) -> tuple[Fragment, WriteOrder]:
        """Return the rows as up to `count` splits, each of which is one range of the order.

        The boundaries are quantiles of a sample. The order is returned too, with any curve (such as
        a Z-order) that was fitted to that sample, so that all workers use the same curve.
        """
        layout, exchange = write_order.layout, self._exchange
        if count <= 1 and layout.kind in (None, "sorted"):
            return fragment.as_one_split(), write_order
        used = " ".join([partition_code(layout.table), *(write_order.override or ()), ROW_ID])
        names = {identifier(each.stored_name) for each in layout.key_columns}
        items = {
            name: name for name in fragment.columns if name in names or name.strip('"') in used
        }
        split = identifier(new_id())
        sample = fragment.select(
            items | {split: SPLIT_NUMBER}, f"WHERE random() * {rows} < {SAMPLE_ROWS}"
        )
        stage_output = exchange.run_stage(sample, None, 0, per_split=True)
        with self._engine.cursor() as cursor:
            source, _reader = exchange.fetch(stage_output.as_shared(), cursor)
            write_order = write_order._replace(curve=fit_curve(cursor, layout, source))
            with write_order.sort_key(cursor, split) as sort_key:
                quantiles = [at / count for at in range(1, count)] or [0]
                [(boundaries,)] = cursor.run(
                    f"SELECT quantile_disc({sort_key}, {quantiles}) FROM ({source})"
                )
        if count <= 1 or not boundaries:
            return fragment.as_one_split(), write_order
        stage_output = exchange.run_stage(
            fragment, RangePartitioner(write_order, boundaries), count, per_split=True
        )
        return replace(stage_output.as_splits(), is_ordered=True), write_order

    def _remove_orphan_files(self, writers: Sequence[CubeWriter]) -> None:
        """Delete the files that a worker moved into a cube's folder but died before reporting."""
        place, kept = self._store.backend, {file.path for each in writers for file in each.files}
        with suppress(Error):  # any that are left are deleted with the cube's folder
            for folder in place.list_folders([data_folder(each.id) for each in writers]).values():
                place.delete_files(folder.sizes.keys() - kept)
