"""Reads a few rows of a block from only the Parquet pages that hold them.

A *page* has some thousands of values of one column. A file's *page index* gives each page's place,
first row and bounds. PyArrow cannot read by it, but only whole blocks. So the wanted pages are
copied into a small Parquet file in memory, with a footer of their own, and PyArrow reads that.
"""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from skipstone.common.arrays import one_array
from skipstone.model.schema.definitions import Column
from skipstone.model.state.cube import DataFile
from skipstone.model.values.sort_keys import SortKeyCodec, sort_key_codec
from skipstone.model.values.zone_maps import UNKNOWN_STATS, ColumnStats, ColumnStatsArray, ZoneMap
from skipstone.plan.pruning.key_ranges import KeyRange, ZoneBounds
from skipstone.store.checksums import ByteRange
from skipstone.store.store import Store
from skipstone.table.direct import parquet_structs as parquet
from skipstone.table.format.column_stats import stats_between

_MAGIC = b"PAR1"
_END_BYTES = 8  # the footer's length, and the magic
_SMALL_DICTIONARY_BYTES = 4096  # with such a one, Arrow is quicker if it does not spell out texts
_LONG_TEXT = 256
_CHUNK_BYTES, _PAGE_BYTES = 1024, 40  # about the memory of each, with its share of the bounds


class _Chunk:
    """The pages of one column in one block. `load` adds their places.

    Attributes:
        first_rows: The number in the block of each page's first row, and then the block's rows.
        offsets: Where each page starts in the file, and then where the last one ends.
        value_bytes: About the memory of a decoded value. For text, it errs upwards.
        bounds: Each page's bounds, once a search has needed them.
    """

    def __init__(self, element: parquet.SchemaElement, chunk: parquet.ColumnChunk) -> None:
        self.element, self.metadata = element, (metadata := chunk.metadata)
        self.offset_index = _range(chunk.offset_index_offset, chunk.offset_index_length)
        self.column_index = _range(chunk.column_index_offset, chunk.column_index_length)
        first_page = metadata.data_page_offset
        self.dictionary = metadata.dictionary_page_offset or first_page, first_page
        dictionary_bytes = first_page - self.dictionary[0]
        is_text = element.type == parquet.BYTE_ARRAY
        self.reads_dictionary = is_text and 0 < dictionary_bytes <= _SMALL_DICTIONARY_BYTES
        self.value_bytes = max(8, metadata.uncompressed_size // max(metadata.values, 1))
        if is_text and dictionary_bytes:  # its values are stored once, and may be long
            self.value_bytes = max(self.value_bytes, _LONG_TEXT)
        self.first_rows: Sequence[int] = ()
        self.offsets: Sequence[int] = ()
        if self.offset_index is None:  # DuckDB writes none for a chunk of one page
            self.offsets = first_page, self.dictionary[0] + metadata.compressed_size
            self.first_rows = 0, metadata.values
        self.bounds: ZoneBounds | None = None

    def load(self, offset_index: bytes) -> None:
        pages = parquet.OffsetIndex.from_bytes(offset_index).pages
        self.offsets = array("q", [*(e.offset for e in pages), pages[-1].offset + pages[-1].size])
        self.first_rows = array("q", [*(each.first_row for each in pages), self.metadata.values])

    def load_bounds(self, column_index: bytes, codec: SortKeyCodec) -> ZoneBounds:
        index = parquet.ColumnIndex.from_bytes(column_index)
        pages = zip(index.has_only_nulls, index.lows, index.highs, strict=True)
        stats = ColumnStatsArray.from_stats([self._stats(*each, codec) for each in pages])
        return ZoneBounds(ZoneMap(len(index.lows), lambda _: stats), 0)

    def _stats(self, is_null: bool, low: Any, high: Any, codec: SortKeyCodec) -> ColumnStats:
        if is_null:
            return ColumnStats(None, None, has_nulls=True, has_values=False)
        if self.element.type in (parquet.INT32, parquet.INT64):
            low, high = (int.from_bytes(each, "little", signed=True) for each in (low, high))
        elif self.element.type not in (parquet.BYTE_ARRAY, parquet.FIXED_LEN_BYTE_ARRAY):
            return UNKNOWN_STATS  # the bounds of floats leave NaN out
        return stats_between(low, high, True, codec)


class PagedFile:
    """A data file's page index, which is read as far as lookups need it. Threads may share it.

    Blocks are numbered within the file, and columns go by their stored names. It holds no rows.

    Attributes:
        nbytes: About the memory that it takes so far.
    """

    def __init__(self, store: Store, file: DataFile) -> None:
        self._store, self._file = store, file
        end = file.bytes - _END_BYTES
        length = int.from_bytes(self._read([(end, end + 4)])[0], "little")
        footer = parquet.FileMetaData.from_bytes(self._read([(end - length, end)])[0])
        flat = list(_flat_columns(footer.schema))
        self._blocks = [
            {element.name: _Chunk(element, group.columns[at]) for at, element in flat}
            for group in footer.row_groups
        ]
        self._rows = [group.rows for group in footer.row_groups]
        self.nbytes = _CHUNK_BYTES * len(flat) * len(self._blocks)

    def load(self, block: int, names: Sequence[str]) -> bool:
        """Find the pages of these columns. Return False if one of them is nested."""
        chunks, lacking = self._blocks[block], {}
        for name in names:
            if (chunk := chunks.get(name)) is None:
                return False
            if chunk.offset_index and not chunk.first_rows:
                lacking[chunk] = chunk.offset_index
        if lacking:
            for chunk, data in zip(lacking, self._read(list(lacking.values())), strict=True):
                chunk.load(data)
                self.nbytes += _PAGE_BYTES * len(chunk.offsets)
        return True

    def row_bytes(self, block: int, names: Sequence[str]) -> int:
        chunks = self._blocks[block]
        return sum([chunks[name].value_bytes for name in names])

    def spans(self, block: int, column: Column, ranges: Sequence[KeyRange]) -> list[range]:
        """Return the runs of rows whose pages may have these keys, in a column that is loaded."""
        chunk, codec = self._blocks[block].get(column.stored_name), sort_key_codec(column.type)
        if chunk is None or not (chunk.offset_index and chunk.column_index) or codec is None:
            return [range(self._rows[block])]
        first_rows, spans = chunk.first_rows, list[range]()
        if chunk.bounds is None:
            chunk.bounds = chunk.load_bounds(self._read([chunk.column_index])[0], codec)
        for page in chunk.bounds.assign(ranges):
            follows = spans and spans[-1].stop == first_rows[page]
            spans.append(
                range(spans.pop().start if follows else first_rows[page], first_rows[page + 1])
            )
        return spans

    def read(self, block: int, names: Sequence[str], rows: range) -> list[pa.Array]:
        """Return the values that these columns, which are loaded, have in these rows."""
        chunks = [self._blocks[block][name] for name in names]
        wanted, skipped, columns, at = list[ByteRange](), [], [], len(_MAGIC)
        for chunk in chunks:
            first = bisect_right(chunk.first_rows, rows.start) - 1
            start = chunk.offsets[first]
            end = chunk.offsets[bisect_right(chunk.first_rows, rows.stop - 1)]
            wanted += (chunk.dictionary, (start, end))
            skipped.append(rows.start - chunk.first_rows[first])
            size, own = chunk.dictionary[1] - chunk.dictionary[0] + end - start, chunk.metadata
            # With fewer values than the pages have, PyArrow stops soon after the last wanted one.
            values = skipped[-1] + len(rows)
            columns.append(
                parquet.ColumnChunk(parquet.ColumnMetaData(own.type, own.codec, values, size, at))
            )
            at += size
        root = parquet.SchemaElement(name="schema", children=len(chunks))
        schema, count = [root, *(each.element for each in chunks)], max(skipped) + len(rows)
        footer = parquet.FileMetaData(schema, count, [parquet.RowGroup(columns, count)]).to_bytes()
        parts = [_MAGIC, *self._read(wanted), footer, len(footer).to_bytes(4, "little"), _MAGIC]
        reader, coded = pq.ParquetReader(), [n for n, e in enumerate(chunks) if e.reads_dictionary]
        reader.open(pa.BufferReader(b"".join(parts)), read_dictionary=coded)
        return [
            _plain(reader.read_column(n).slice(each, len(rows))) for n, each in enumerate(skipped)
        ]

    def _read(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        return self._store.read_verified(self._file, ranges)


def _range(start: int | None, length: int | None) -> ByteRange | None:
    return (start, start + length) if start and length else None


def _plain(values: pa.ChunkedArray) -> pa.Array:
    array = one_array(values)
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def _flat_columns(
    schema: Sequence[parquet.SchemaElement],
) -> Iterator[tuple[int, parquet.SchemaElement]]:
    """Yield each column that is not nested, with the number of its chunk in a block."""
    leaves = descendants = 0  # the latter are those of the current column that are yet to come
    for element in islice(schema, 1, None):
        if not (descendants or element.children):
            logical = element.logical_type
            is_time = logical and (logical.time or logical.timestamp)
            yield leaves, element if is_time else replace(element, logical_type=None)
        descendants = max(descendants - 1, 0) + (element.children or 0)
        leaves += not element.children
