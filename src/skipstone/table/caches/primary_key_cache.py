"""Caches a table's primary keys in memory, so that an upsert finds rows by binary search.

Keys are held as *codes*: one integer or byte string for a row, which compares as its key does. A
key of one column of a simple type is its own code, and any other is encoded by DuckDB.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skipstone.common.memory_cache import CacheClient, CacheSection
from skipstone.engine.cursor import EngineCursor
from skipstone.model.schema.definitions import ROW_ID, Column, Table
from skipstone.model.state.cube import Cube, DataFile
from skipstone.sql.codegen.key_expressions import key_values, sort_code
from skipstone.sql.codegen.storage_encoding import from_arrow
from skipstone.sql.quoting import identifier
from skipstone.store.store import Store
from skipstone.table.caches.memtable import MemtableBatch
from skipstone.table.format.read_sql import id_offset, read_files, with_row_ids

KEY, SEQUENCE = "key", "sequence"

_SHARE = 0.6  # of the cache; with more, other entries would keep evicting one table's keys
_OWN_CODES = frozenset({
    "TINYINT", "SMALLINT", "INTEGER", "BIGINT", "DATE", "TIMESTAMP", "TIMESTAMP WITH TIME ZONE",
    "VARCHAR", "BLOB",
})  # fmt: skip


@dataclass(frozen=True)
class SortedKeys:
    """The primary keys of one file or memtable batch, sorted by key and then by row id.

    Attributes:
        codes: The column KEY, and SEQUENCE if the table has a sequence field: a column that says
            which of a key's rows is the latest.
        offsets: Each row's id minus the first id of its cube or batch.
        was_sorted: Whether the rows already came in this order.
    """

    codes: pa.RecordBatch
    offsets: NDArray[np.unsignedinteger]
    was_sorted: bool

    @staticmethod
    def from_codes(codes: pa.Table, offsets: NDArray[np.int64]) -> SortedKeys:
        import pyarrow.compute as pc  # slow to import, and most programs do not need it

        batch = pa.record_batch({name: _as_code(codes[name]) for name in codes.column_names})
        keys = batch[KEY]
        if is_unsorted := pc.any(pc.greater(keys[:-1], keys[1:])).as_py():
            order = pc.array_sort_indices(keys)
            batch, offsets = batch.take(order), offsets[order.to_numpy()]
        return SortedKeys(batch, offsets.astype(np.min_scalar_type(offsets.max())), not is_unsorted)

    @property
    def nbytes(self) -> int:
        return int(self.codes.nbytes) + self.offsets.nbytes

    def rows(self, first_row: int, positions: NDArray[np.intp] | None = None) -> pa.RecordBatch:
        """Return the codes at these positions, or all, with each row's id as ROW_ID."""
        codes, offsets = self.codes, self.offsets
        if positions is not None:
            codes, offsets = codes.take(positions), offsets[positions]
        return codes.append_column(ROW_ID, pa.array(offsets.astype(np.int64) + first_row))

    def find(self, wanted: SortedKeys) -> NDArray[np.intp]:
        """Return, for each wanted key that is here, the position of its row with the highest id."""
        import pyarrow.compute as pc

        keys, needles = self.codes[KEY], wanted.codes[KEY]
        if pa.types.is_integer(keys.type):
            numbers, sought = keys.to_numpy(), needles.to_numpy()
            sought = sought[
                sought.searchsorted(numbers[0]) : sought.searchsorted(numbers[-1], "right")
            ]
            at = numbers.searchsorted(sought, "right") - 1
            return np.asarray(at[numbers[at] == sought])
        first = pc.search_sorted(needles, keys[0]).as_py()
        needles = needles[first : pc.search_sorted(needles, keys[-1], side="right").as_py()]
        at = pc.search_sorted(keys, needles, side="right").to_numpy().astype(np.intp) - 1
        return np.asarray(at[np.asarray(pc.equal(keys.take(at), needles), bool)])


class PrimaryKeyCache:
    """The sorted primary keys of files and memtable batches, each read on first use.

    Files' keys are in the process's cache. A batch's keys live as long as the batch.
    """

    def __init__(self, store: Store, caches: CacheClient) -> None:
        self._store = store
        self._files: CacheSection[SortedKeys] = caches.section("primary keys")
        self._batches: WeakKeyDictionary[MemtableBatch, SortedKeys] = WeakKeyDictionary()

    def has_room(self, rows: int, like: SortedKeys) -> bool:
        """Whether this many rows would fit, if their keys are as wide as those of `like`."""
        # Each row also has an offset, of about 4 bytes.
        return (
            rows * (int(like.codes.nbytes) / len(like.offsets) + 4) <= _SHARE * self._files.capacity
        )

    def has(self, file: DataFile) -> bool:
        return self._files.peek(file.path) is not None

    def keys_of_file(
        self, cursor: EngineCursor, table: Table, cube: Cube, file: DataFile
    ) -> SortedKeys:
        """Return the file's keys. Their offsets count from the cube's first id."""
        return self._files.get_or_make(file.path, partial(self._read, cursor, table, cube, file))

    def cached_in_file_order(self, file: DataFile, key: Column) -> SortedKeys | None:
        """Return the file's keys only if they are cached, in file order, and their own codes."""
        keys = self._files.peek(file.path)
        return keys if keys and keys.was_sorted and _is_own_code([key]) else None

    def keys_of_batch(
        self, cursor: EngineCursor, table: Table, memtable_batch: MemtableBatch
    ) -> SortedKeys:
        if (keys := self._batches.get(memtable_batch)) is None:
            codes = _codes_of(cursor, table, memtable_batch.rows)
            keys = self._batches[memtable_batch] = SortedKeys.from_codes(
                codes, np.arange(codes.num_rows)
            )
        return keys

    def _read(self, cursor: EngineCursor, table: Table, cube: Cube, file: DataFile) -> SortedKeys:
        columns = (column for each in _coded(table).values() for column in each)
        offset = id_offset(cube, file)
        source = read_files(self._store, [file], with_row_ids(columns))
        rows = cursor.arrow(f"SELECT {_code_items(table)}, {offset} AS {ROW_ID} FROM {source}")
        return SortedKeys.from_codes(rows.drop_columns(ROW_ID), rows[ROW_ID].to_numpy())


def _coded(table: Table) -> dict[str, Sequence[Column]]:
    """Return the columns that make up each code, by the code's name."""
    sequence = table.sequence_column
    return {KEY: table.primary_key_columns} | ({SEQUENCE: (sequence,)} if sequence else {})


def _is_own_code(columns: Sequence[Column]) -> bool:
    return len(columns) == 1 and columns[0].type.text in _OWN_CODES


def _code_items(table: Table) -> str:
    def code(columns: Sequence[Column]) -> str:
        if _is_own_code(columns):
            return identifier(columns[0].stored_name)
        return sort_code(key_values(columns))

    return ", ".join(f"{code(each)} AS {identifier(name)}" for name, each in _coded(table).items())


def _codes_of(cursor: EngineCursor, table: Table, rows: pa.Table) -> pa.Table:
    coded = _coded(table)
    if all(map(_is_own_code, coded.values())):
        return pa.table({name: rows[str(columns[0].id)] for name, columns in coded.items()})
    columns = [column for each in coded.values() for column in each]
    stored = ", ".join(
        f"{from_arrow(identifier(str(each.id)), each.type)} AS {identifier(each.stored_name)}"
        for each in columns
    )
    registered = cursor.register(rows.append_column(ROW_ID, pa.array(np.arange(rows.num_rows))))
    source = f"(SELECT {stored}, {ROW_ID} FROM {registered.name})"
    return cursor.arrow(f"SELECT {_code_items(table)} FROM {source} ORDER BY {ROW_ID} ASC")


def _as_code(values: pa.ChunkedArray) -> pa.Array:
    if not pa.types.is_primitive(values.type):
        return values.cast(pa.large_binary()).combine_chunks()
    if pa.types.is_date32(values.type):
        values = values.cast(pa.int32())
    return values.cast(pa.int64()).combine_chunks()
