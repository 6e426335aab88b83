"""Block bounds, read from the footer of a Parquet file that DuckDB has just written."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from skipstone.model.definitions import Column
from skipstone.model.keys import KeySpace, key_space
from skipstone.model.zones import UNKNOWN_EXTENT, Extent
from skipstone.table.extents import extent_between
from skipstone.table.manifest_format import Block


def read_blocks(path: str, file_number: int, columns: Sequence[Column]) -> list[Block]:
    """`columns` are the first columns of the file."""
    with pa.OSFile(path) as file:
        footer = pq.read_metadata(file)
    leaves = _leaves_of(footer.schema, columns)
    blocks = []
    for group in map(footer.row_group, range(footer.num_row_groups)):
        extents, sizes = {}, {}
        for column, numbers in zip(columns, leaves, strict=True):
            chunks = [group.column(number) for number in numbers]
            sizes[column.id] = sum(chunk.total_compressed_size for chunk in chunks)
            is_flat = chunks[0].path_in_schema == column.stored_name
            statistics = chunks[0].statistics if is_flat else None
            extents[column.id] = _extent(statistics, group.num_rows, key_space(column.type))
        blocks.append(Block(file_number, group.num_rows, extents, sizes))
    return blocks


def _leaves_of(schema: pq.ParquetSchema, columns: Sequence[Column]) -> list[range]:
    """Parquet stores a nested column as several leaves."""

    def count(type_: pa.DataType) -> int:
        type_ = getattr(type_, "storage_type", type_)
        return sum(count(type_.field(i).type) for i in range(type_.num_fields)) or 1

    leaves, at = [], 0
    for _, field in zip(columns, schema.to_arrow_schema(), strict=False):
        leaves.append(range(at, at := at + count(field.type)))
    return leaves


def _extent(statistics: Any, rows: int, space: KeySpace | None) -> Extent:
    if statistics is None or not statistics.has_null_count:
        return UNKNOWN_EXTENT
    has_nulls, has_values = statistics.null_count > 0, statistics.null_count < rows
    # DuckDB writes no ends for a block with a NaN, or with very long text.
    if space is None or not has_values or not statistics.has_min_max:
        return Extent(None, None, has_nulls, has_values)
    return extent_between(statistics.min_raw, statistics.max_raw, has_nulls, space)
