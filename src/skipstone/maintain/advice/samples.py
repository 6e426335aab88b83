"""Samples of rows, and mock cubes of them, which the router prunes and costs like real ones."""

from __future__ import annotations

import math
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from skipstone.model.cube import Cube, CubeSet, DataFile, Manifest
from skipstone.model.definitions import ROW_ID, Table
from skipstone.model.keys import key_space
from skipstone.model.layout import Layout
from skipstone.model.zones import Bounds, Zones
from skipstone.plan.conditions import Condition
from skipstone.plan.pruning import Selection, select
from skipstone.plan.routing import cost_of, work_for
from skipstone.plan.shape import Use
from skipstone.read.access import Run
from skipstone.sql.projection import Projection
from skipstone.sql.quoting import literal
from skipstone.table.footers import read_blocks
from skipstone.table.key_arrays import read_keys
from skipstone.table.ordering import order_of
from skipstone.table.writer import PARQUET, sizes_for

_ROWS = 120_000  # one block, so that it compresses as a real one does
_MOST_BLOCKS_READ = 512
_LEAST_ROWS_A_BLOCK = 8


class Sample(NamedTuple):
    """`name` is that of a table of stored columns, whose `rows` stand for `total`."""

    name: str
    rows: int
    total: int


class Samples:
    """They last until the `stack` is closed."""

    def __init__(self, run: Run, stack: ExitStack) -> None:
        self._run = run
        self._stack = stack
        self._known: dict[str, Sample] = {}

    def of(self, table: Table) -> Sample:
        """With the rows' ids. The same table always gives the same."""
        if table.id not in self._known:
            run, contents = self._run, self._run.snapshot.contents(table)
            step = math.ceil(max(1, contents.own.blocks) / _MOST_BLOCKS_READ)
            selections = select(contents.own, None, run.lake.manifest)
            selections = [
                each._replace(blocks=each.blocks[::step]).narrowed() for each in selections
            ]
            log = run.lake.memtables.slices(table, contents.log)
            rows = run.scanner.scan(
                Projection.stored(table.columns), contents.dead, selections, log
            )
            share = min(1, _ROWS * step / max(1, contents.live_rows))
            drawn = f"FROM ({rows}) WHERE hash({ROW_ID}) % 1000000000 < {share * 1e9}"
            self._known[table.id] = self.keep(drawn)._replace(total=contents.live_rows)
        return self._known[table.id]

    def keep(self, query: str) -> Sample:
        link = self._run.link
        name = self._stack.enter_context(link.scratch_table())
        [(rows,)] = link.run(f"CREATE TEMP TABLE {name} AS {query}")
        return Sample(name, rows, rows)


class Mock:
    """What a layout would be like, with all its table's columns."""

    def __init__(self, run: Run, layout: Layout, sample: Sample) -> None:
        self._layout = layout
        link, source = run.link, f"FROM {sample.name}"
        with order_of(link, layout, source) as order, tempfile.TemporaryDirectory() as folder:
            order += [ROW_ID] * layout.is_copy
            path = str(Path(folder, "sample.parquet"))
            ordered = f"{source} ORDER BY {', '.join(order) or 'rowid'}"
            link.run(f"COPY ({ordered}) TO {literal(path)} ({PARQUET}, preserve_order true)")
            keyed = [column for column in layout.key_columns if key_space(column.type)]
            found = read_keys(link, keyed, f"FROM read_parquet({literal(path)})") if keyed else []
            written, size = read_blocks(path, 0, layout.columns), Path(path).stat().st_size
            footer: int = pq.read_metadata(path).serialized_size
        scale, sizes = (
            sample.total / sample.rows,
            sizes_for(layout.table.file_rows, sample.total, True, False),
        )
        self._bytes = {
            c.id: int(scale * sum(b.column_bytes[c.id] for b in written)) for c in layout.columns
        }
        self._other_bytes = (size - footer) * scale - sum(self._bytes.values())
        self._bytes_a_column = (
            footer / len(layout.columns) * math.ceil(sample.total / sizes.block_rows)
        )
        rows_a_zone = math.ceil(max(_LEAST_ROWS_A_BLOCK, sizes.block_rows / scale))
        keys = {column.id: each for column, each in zip(keyed, found, strict=True)}
        rows = Zones(sample.rows, lambda id_: _bounds(keys[id_]) if id_ in keys else None)
        self._make_cube(rows.grouped(rows_a_zone), sample.total, sizes.blocks_per_file)

    def bytes(self, column_ids: frozenset[int]) -> int:
        return round(
            self._other_bytes + sum(self._bytes[i] + self._bytes_a_column for i in column_ids)
        )

    def work(self, use: Use, condition: Condition | None) -> float:
        """A value may fall between the sample's, and is then still in some block."""
        selections = select(CubeSet([self._cube]), condition, lambda _: self._manifest)
        selections = selections or [Selection(self._cube, self._manifest, np.arange(1))]
        is_ordered = condition and any(
            k.column_id in condition.column_ids for k in self._layout.keys
        )
        return work_for(selections, cost_of(selections, use, self._layout.id if is_ordered else ""))

    def _make_cube(self, zones: Zones, rows: int, blocks_a_file: int) -> None:
        count, layout = zones.count, self._layout
        files = [DataFile("", 0, 0, 0)] * math.ceil(count / blocks_a_file)
        self._manifest = Manifest(
            files, Zones.lasting(count, zones.bounds), np.arange(count) // blocks_a_file,
            np.full(count, rows // count), lambda id_: np.full(count, self._bytes[id_] // count),
        )  # fmt: skip
        self._cube = Cube(
            "", layout.table.id, layout.id, 0, rows, 0, True, rows, 0, len(files), count, {}, rows
        )


def _bounds(keys: pa.Array) -> Bounds:
    is_null = np.asarray(keys.is_null())
    ends = keys.fill_null(0 if pa.types.is_integer(keys.type) else b"").to_numpy(
        zero_copy_only=False
    )
    return Bounds.with_ends(ends, ends, is_null, ~is_null)
