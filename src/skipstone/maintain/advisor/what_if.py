"""What-if analysis: estimates the size and the cost of a layout that does not exist.

A sample of the rows is arranged as the layout would be. The planner's own code then prunes and
costs it like a real cube. The cost is in "work": roughly a scan's bytes, plus one for each row.

`Samples` draws the samples, as temporary tables.
"""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from skipstone.engine.cursor import EngineCursor
from skipstone.model.schema.definitions import ROW_ID, Column, Table
from skipstone.model.state.cube import Cube, CubeSet, DataFile, Manifest
from skipstone.model.state.layout import Layout
from skipstone.model.values.sort_keys import sort_key_codec
from skipstone.model.values.zone_maps import ColumnStatsArray, ZoneMap
from skipstone.plan.access_path import scan_cost, scan_work
from skipstone.plan.analysis.analyzed_query import ScanRequest
from skipstone.plan.pruning.pruning_predicates import PruningCondition
from skipstone.plan.pruning.zone_pruning import RowGroupSelection, select_blocks
from skipstone.read.scan_plan import QueryContext
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.codegen.storage_encoding import stored_type
from skipstone.sql.quoting import identifier, literal
from skipstone.store.temp_files import TempFiles
from skipstone.table.format.footers import read_blocks
from skipstone.table.format.sort_key_arrays import read_sort_keys
from skipstone.table.writer.cube_writer import PARQUET_OPTIONS, sizes_for
from skipstone.table.writer.sort_order import fit_curve, layout_order

_SAMPLE_ROWS = 120_000  # about one block, so that the sample compresses as real data does
_MAX_BLOCKS_READ = 512
_MIN_ROWS_A_BLOCK = 8  # the fewest sampled rows from which a block's min/max are estimated
_KEY_RANGES = 4
_ROWS_THAT_SHOW_A_KEY = 20  # with this many rows to a value, the ordinary sample is good enough


class Sample(NamedTuple):
    """A temporary table, `name`, whose `rows` rows of stored columns stand for `total` rows.

    Attributes:
        first_keys: If known, how many distinct values of the first sort key the `total` rows have.
    """

    name: str
    rows: int
    total: int
    first_keys: int | None = None


class Samples:
    """Draws samples of tables, each once. They exist until `stack` is closed."""

    def __init__(self, context: QueryContext, stack: ExitStack) -> None:
        self._context = context
        self._stack = stack
        self._known: dict[str, Sample] = {}
        self._key_ranges: dict[tuple[str, int], Sample] = {}

    def for_table(self, table: Table) -> Sample:
        """Return a sample from all over the table, with its row ids.

        Rows are drawn by a hash of their ids, so the advice does not change by chance.
        """
        if table.id not in self._known:
            rows, step = self._rows(table)
            total = self._context.snapshot.table_data(table).live_rows
            share = min(1, _SAMPLE_ROWS * step / max(1, total))
            drawn = f"FROM ({rows}) WHERE hash({ROW_ID}) % 1000000000 < {share * 1e9}"
            self._known[table.id] = self.materialize(drawn)._replace(total=total)
        return self._known[table.id]

    def key_ranges(self, table: Table, key: Column) -> Sample:
        """Return a sample that has all the rows in a few ranges of `key`, to measure compression.

        Rows that share a key may share other values too, which a thin sample does not show. Where
        the key is unique or has few values, the ordinary sample is returned.
        """
        if (table.id, key.id) not in self._key_ranges:
            cursor = self._context.cursor
            thin = self.for_table(table)
            name = identifier(key.stored_name)
            [(values,)] = cursor.run(f"SELECT count(DISTINCT {name}) FROM {thin.name}")
            found, share = thin, thin.rows / thin.total / _KEY_RANGES
            if thin.rows < thin.total and thin.rows / _ROWS_THAT_SHOW_A_KEY < values < thin.rows:
                starts = (np.arange(_KEY_RANGES) + 0.5) / _KEY_RANGES
                quantiles = (
                    np.stack([starts - share / 2, starts + share / 2], axis=1).ravel().tolist()
                )
                listed = f"SELECT CAST(unnest(quantile_disc({name}, {quantiles})) AS VARCHAR)"
                type_ = stored_type(key.type)
                ends = [
                    f"CAST({literal(e)} AS {type_})"
                    for (e,) in cursor.run(f"{listed} FROM {thin.name}")
                ]
                pairs = zip(ends[::2], ends[1::2], strict=True)
                within = " OR ".join(f"{name} BETWEEN {low} AND {high}" for low, high in pairs)
                found = self.materialize(
                    f"FROM ({self._rows(table)[0]}) WHERE {within} LIMIT {2 * _SAMPLE_ROWS}"
                )
            self._key_ranges[table.id, key.id] = found._replace(total=thin.total)
        return self._key_ranges[table.id, key.id]

    def _rows(self, table: Table) -> tuple[str, int]:
        """Return a query of every n-th block of the table plus its whole log, and n."""
        context, table_data = self._context, self._context.snapshot.table_data(table)
        step = math.ceil(max(1, table_data.own_cubes.blocks) / _MAX_BLOCKS_READ)
        whole = select_blocks(table_data.own_cubes, None, context.lake.manifest)
        some = [each._replace(blocks=each.blocks[::step]).with_row_ranges() for each in whole]
        log = context.lake.memtables.slices(table, table_data.log)
        return context.scanner.scan(
            Projection.stored(table.columns), table_data.deleted, some, log
        ), step

    def materialize(self, query: str) -> Sample:
        """Store all the query's rows as a sample that stands for itself."""
        cursor = self._context.cursor
        name = self._stack.enter_context(cursor.scratch_table())
        [(rows,)] = cursor.run(f"CREATE TEMP TABLE {name} AS {query}")
        return Sample(name, rows, rows)


class HypotheticalLayout:
    """A layout as it would be if it were built, with all its table's columns.

    Args:
        sample: The rows that give its blocks' min/max statistics.
        size_sample: The rows that give its columns' compressed sizes.
    """

    def __init__(
        self, context: QueryContext, layout: Layout, sample: Sample, size_sample: Sample
    ) -> None:
        self._context, self._layout = context, layout
        cursor, total = context.cursor, sample.total
        sizes = sizes_for(layout.table.file_rows, total, is_sorted=True, is_minor=False)
        keyed = [column for column in layout.key_columns if sort_key_codec(column.type)]
        curve = fit_curve(cursor, layout, f"FROM {sample.name}")
        with layout_order(cursor, layout, curve, stores_ids=False) as order:
            exprs = ", ".join([*order, ROW_ID if layout.is_copy else "rowid"])
            found = (
                read_sort_keys(cursor, keyed, f"FROM {sample.name} ORDER BY {exprs}")
                if keyed
                else []
            )
            self._measure_sizes(
                cursor, f"FROM {size_sample.name} ORDER BY {exprs}", total, sizes.block_rows
            )
        if sample.first_keys and layout.key_columns:
            self._correct_key_size(cursor, layout.key_columns[0], sample, sample.first_keys)
        keys = {column.id: each for column, each in zip(keyed, found, strict=True)}
        rows = ZoneMap(sample.rows, lambda id_: _bounds(keys[id_]) if id_ in keys else None)
        rows_a_zone = math.ceil(max(_MIN_ROWS_A_BLOCK, sizes.block_rows * sample.rows / total))
        self._make_cube(rows.grouped(rows_a_zone), total, sizes.blocks_per_file)

    def _measure_sizes(self, cursor: EngineCursor, rows: str, total: int, block_rows: int) -> None:
        """Write the query `rows` as Parquet, and scale the sizes in that file to `total` rows."""
        columns = self._layout.columns
        with TempFiles(self._context.lake.storage) as temp_files:
            path = temp_files.new_path()
            cursor.run(f"COPY ({rows}) TO {literal(path)} ({PARQUET_OPTIONS}, preserve_order true)")
            with temp_files.reader(path) as file:
                data = file.read()
        blocks, size = read_blocks(pa.BufferReader(data), 0, columns)[0], len(data)
        footer: int = pq.read_metadata(pa.BufferReader(data)).serialized_size
        scale = total / max(1, sum(block.rows for block in blocks))
        self._bytes = {
            c.id: int(scale * sum(b.column_bytes[c.id] for b in blocks)) for c in columns
        }
        self._other_bytes = (size - footer) * scale - sum(self._bytes.values())
        self._bytes_a_column = footer / len(columns) * math.ceil(total / block_rows)

    def _correct_key_size(
        self, cursor: EngineCursor, key: Column, sample: Sample, values: int
    ) -> None:
        """Lower the first sort key's size. Each of its `values` is stored about once when sorted.

        A thin sample repeats fewer values than the whole, and so overstates that size.
        """
        name = identifier(key.stored_name)
        [(sampled,)] = cursor.run(f"SELECT count(DISTINCT {name}) FROM {sample.name}")
        share = values / sample.total * sample.rows / max(1, sampled)
        self._bytes[key.id] = int(self._bytes[key.id] * min(1, share))

    def bytes(self, column_ids: frozenset[int]) -> int:
        """Return the layout's size if it had only these columns."""
        return round(
            self._other_bytes + sum(self._bytes[i] + self._bytes_a_column for i in column_ids)
        )

    def work(self, request: ScanRequest, condition: PruningCondition | None) -> float:
        """Return the work of a scan of the layout.

        At least one block is counted: a value that falls between the sample's is still in some
        block.
        """
        selections = select_blocks(CubeSet([self._cube]), condition, lambda _: self._manifest)
        selections = selections or [RowGroupSelection(self._cube, self._manifest, np.arange(1))]
        is_ordered = condition and any(
            k.column_id in condition.column_ids for k in self._layout.keys
        )
        return scan_work(
            selections, scan_cost(selections, request, self._layout.id if is_ordered else "")
        )

    def _make_cube(self, zones: ZoneMap, rows: int, blocks_a_file: int) -> None:
        """Make a cube and a manifest with no real files, whose blocks have these statistics."""
        count, layout = zones.count, self._layout
        files = [DataFile("", 0, 0, 0)] * math.ceil(count / blocks_a_file)
        self._manifest = Manifest(
            files, ZoneMap.with_derived_stats(count, zones.stats),
            np.arange(count) // blocks_a_file, np.full(count, rows // count),
            lambda id_: np.full(count, self._bytes[id_] // count),
        )  # fmt: skip
        self._cube = Cube(
            "", layout.table.id, layout.id, 0, rows, 0, True, rows, 0, len(files), count, {}, rows
        )


def _bounds(keys: pa.Array) -> ColumnStatsArray:
    """Return statistics in which each of these sort keys is a zone of its own."""
    is_null = np.asarray(keys.is_null())
    ends = keys.fill_null(0 if pa.types.is_integer(keys.type) else b"").to_numpy(
        zero_copy_only=False
    )
    return ColumnStatsArray.from_arrays(ends, ends, is_null, ~is_null)
