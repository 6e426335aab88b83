"""Reads each block's statistics from the footer of a Parquet file that DuckDB has written.

They cover columns, the fields of structs, and the fields of a VARIANT that are *shredded*: stored
as typed Parquet columns. Statistics that might not cover every value are given as unknown.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from skipstone.model.schema.definitions import ROW_ID_FIELD, Column
from skipstone.model.values.nested_fields import MAX_FIELDS, field_id, shredded_type
from skipstone.model.values.sort_keys import SortKeyCodec, sort_key_codec
from skipstone.model.values.types import SqlType
from skipstone.model.values.zone_maps import UNKNOWN_STATS, ColumnStats, FieldId
from skipstone.store.checksums import OTHER_BYTES, ChunkLayout
from skipstone.table.format.column_stats import merge_column_stats, stats_between
from skipstone.table.format.manifest import RowGroupStats

_SHREDDED = {
    pa.bool_(): "BOOLEAN", pa.int8(): "TINYINT", pa.int16(): "SMALLINT", pa.int32(): "INTEGER",
    pa.int64(): "BIGINT", pa.float32(): "FLOAT", pa.float64(): "DOUBLE", pa.string(): "VARCHAR",
    pa.date32(): "DATE", pa.timestamp("us"): "TIMESTAMP",
}  # fmt: skip
# How Parquet's variant encoding starts a null, and a 64-bit integer.
_NULL, _INT64 = b"\x00", b"\x18"


class _Leaf(NamedTuple):
    """A column, or a nested field of one, that has statistics.

    Attributes:
        number: The number of its column chunk in a row group.
        rest: For a shredded field of a VARIANT, the chunk that has its values of other types.
    """

    id: FieldId
    number: int
    type: SqlType
    rest: int | None = None


def read_blocks(
    opened: pa.NativeFile, file_number: int, columns: Sequence[Column]
) -> tuple[list[RowGroupStats], ChunkLayout]:
    """Return each block's statistics and where the chunks lie, and close the file.

    The file must have these columns, and after them at most the row ids.
    """
    with opened:
        file = pq.ParquetFile(opened, pre_buffer=False)
        footer, at = file.metadata, 0
        leaves: list[_Leaf] = []
        chunks: dict[FieldId, range] = {}
        for column, field in zip(columns, footer.schema.to_arrow_schema(), strict=False):
            leaves += islice(_leaves(column, field.type, at), MAX_FIELDS)
            chunks[column.id] = range(at, at := at + chunk_count(field.type))
        blocks = []
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            column_stats = dict.fromkeys(chunks, UNKNOWN_STATS)
            column_stats |= {leaf.id: _leaf_stats(file, number, group, leaf) for leaf in leaves}
            sizes = {
                id_: sum(group.column(each).total_compressed_size for each in numbers)
                for id_, numbers in chunks.items()
            }
            blocks.append(
                RowGroupStats(
                    file_number, group.num_rows, column_stats, sizes, group.total_byte_size
                )
            )
    firsts = {column.id: chunks[column.id].start for column in columns}
    return blocks, _chunk_layout(
        footer, firsts | ({ROW_ID_FIELD: at} if at < footer.num_columns else {})
    )


def _chunk_layout(footer: Any, firsts: Mapping[int, int]) -> ChunkLayout:
    """Return where each column starts in each block. `firsts` has the number of its first chunk."""

    def start(chunk: Any) -> int:
        return int(chunk.dictionary_page_offset or chunk.data_page_offset)

    offsets: list[int] = []
    for group in map(footer.row_group, range(footer.num_row_groups)):
        last = group.column(footer.num_columns - 1)
        offsets += (start(group.column(number)) for number in firsts.values())
        offsets.append(start(last) + last.total_compressed_size)
    return ChunkLayout([*firsts, OTHER_BYTES], offsets + offsets[-1:])


def chunk_count(type_: pa.DataType) -> int:
    """Return how many column chunks Parquet stores for a type: one for each leaf."""
    type_ = getattr(type_, "storage_type", type_)
    return sum(chunk_count(type_.field(i).type) for i in range(type_.num_fields)) or 1


def _children(type_: pa.DataType, at: int) -> dict[str, tuple[pa.DataType, int]]:
    """Return each field of a struct with its type and first chunk, given the struct's first."""
    type_, found = getattr(type_, "storage_type", type_), {}
    for field in type_ if pa.types.is_struct(type_) else ():
        found[field.name] = field.type, at
        at += chunk_count(field.type)
    return found


def _leaves(column: Column, stored: pa.DataType, first: int) -> Iterator[_Leaf]:
    """Yield the column's leaves that are outside lists and maps. `first` is its first chunk."""

    def of_struct(type_: SqlType, stored: pa.DataType, at: int, path: list[str]) -> Iterator[_Leaf]:
        if type_.id == "struct":
            pairs = zip(type_.children, _children(stored, at).values(), strict=False)
            for (name, child), type_and_chunk in pairs:
                yield from of_struct(child, *type_and_chunk, [*path, name])
        elif not getattr(stored, "storage_type", stored).num_fields:
            yield _Leaf(field_id(column.id, path) if path else column.id, at, type_)

    def of_variant(stored: pa.DataType, at: int, path: list[str]) -> Iterator[_Leaf]:
        parts = _children(stored, at)
        if not parts.keys() >= {"value", "typed_value"}:
            return
        typed, number = parts["typed_value"]
        for name, type_and_chunk in _children(typed, number).items():
            yield from of_variant(*type_and_chunk, [*path, name])
        is_decimal = pa.types.is_decimal(typed)
        if (
            text := f"DECIMAL({typed.precision},{typed.scale})"
            if is_decimal
            else _SHREDDED.get(typed)
        ):
            id_ = field_id(column.id, path, text)
            yield _Leaf(id_, number, shredded_type(id_), parts["value"][1])

    if column.type.id == "variant":
        return of_variant(stored, first, [])
    return of_struct(column.type, stored, first, [])


def _leaf_stats(file: pq.ParquetFile, number: int, group: Any, leaf: _Leaf) -> ColumnStats:
    """Return a leaf's statistics in one block, which cover a VARIANT's unshredded values too."""
    stats = _stats(group.column(leaf.number).statistics, group.num_rows, sort_key_codec(leaf.type))
    if leaf.rest is None:
        return stats
    rest = group.column(leaf.rest).statistics
    if rest is not None and rest.has_null_count and rest.null_count == group.num_rows:
        return stats
    if rest is None or not rest.has_min_max:
        return UNKNOWN_STATS
    if rest.max_raw == _NULL:
        return stats._replace(has_nulls=True)
    if leaf.type.id != "bigint" or rest.max_raw[:1] != _INT64:
        return UNKNOWN_STATS
    return merge_column_stats([stats, _unshredded_integers(file, number, leaf.rest)])


def _unshredded_integers(file: pq.ParquetFile, number: int, chunk: int) -> ColumnStats:
    """Return the statistics of a VARIANT's unshredded values, if all are 64-bit integers or null.

    DuckDB takes JSON's positive integers for unsigned, and so leaves them unshredded.
    """
    import pyarrow.compute as pc  # slow to import, and most programs do not need it

    values = file.reader.read_row_group(number, column_indices=[chunk], use_threads=False)
    while values.column(0).type.num_fields:
        values = values.flatten()
    values = values.column(0).filter(pc.not_equal(values.column(0), _NULL)).combine_chunks()
    if not pc.all(pc.starts_with(values, _INT64)).as_py():
        return UNKNOWN_STATS
    numbers = pc.binary_slice(values, 1, 9).cast(pa.binary(8)).view(pa.int64())
    low, high = pc.min_max(numbers).as_py().values()
    return ColumnStats(low, high, has_nulls=True, has_values=True)


def _stats(statistics: Any, rows: int, codec: SortKeyCodec | None) -> ColumnStats:
    if statistics is None or not statistics.has_null_count:
        return UNKNOWN_STATS
    has_nulls, has_values = statistics.null_count > 0, statistics.null_count < rows
    # DuckDB writes no min and max for a block with a NaN, or with very long text.
    if codec is None or not has_values or not statistics.has_min_max:
        return ColumnStats(None, None, has_nulls, has_values)
    return stats_between(statistics.min_raw, statistics.max_raw, has_nulls, codec)
