"""Reads and writes manifests, which list a cube's files and the statistics of their blocks.

A manifest is an Arrow IPC stream of one row, followed by its CRC-32.
docs/internals/storage-format.md describes it. This module also gives the paths of a manifest and
of a log entry, where those are stored as files.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skipstone.common.arrays import arrow_array, int64_array, list_array
from skipstone.common.record_format import RecordFormat, Stored, sequence_of
from skipstone.model.state.cube import ConstantColumn, DataFile, ExternalFileMapping, Manifest
from skipstone.model.values.nested_fields import read_field_id
from skipstone.model.values.sort_keys import INT64_MAX, INT64_MIN, TOP_BYTES
from skipstone.model.values.zone_maps import (
    UNKNOWN_STATS,
    ColumnStats,
    ColumnStatsArray,
    FieldId,
    ZoneMap,
)
from skipstone.store.backend.base import data_folder
from skipstone.table.format.ipc import ipc_bytes

_FEW_VALUES = 1024
_CHECKSUM_BYTES = 4
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_DECODED_SCALE = 3  # how many times its stored size a manifest takes once it is in use
_DTYPES = {pa.int64(): np.int64, pa.bool_(): np.bool_, pa.binary(): object}
_CONSTANTS = sequence_of(RecordFormat(ConstantColumn, "name", "type", "text").as_array)
_EXTERNAL_MAPPING = RecordFormat(
    ExternalFileMapping, "modified", "width", "items", Stored("constants", _CONSTANTS), "changed",
    "splits_int96",
).as_array  # fmt: skip
_STATISTICS = pa.struct(
    [
        ("low_int", pa.int64()),
        ("high_int", pa.int64()),
        ("low_bytes", pa.binary()),
        ("high_bytes", pa.binary()),
        ("has_nulls", pa.bool_()),
        ("has_values", pa.bool_()),
        ("bytes", pa.int64()),
    ]
)


@dataclass(frozen=True)
class RowGroupStats:
    """A manifest's entry for one block. `file` is the position of its file in the cube."""

    file: int
    rows: int
    column_stats: Mapping[FieldId, ColumnStats]
    column_bytes: Mapping[FieldId, int]
    plain_bytes: int = 0


def field_ids(blocks: Sequence[RowGroupStats]) -> list[FieldId]:
    """Return every field that any block has statistics for. VARIANT paths differ between files."""
    return list({id_: None for block in blocks for id_ in block.column_stats})


def write_manifest(files: Sequence[DataFile], blocks: Sequence[RowGroupStats]) -> bytes:
    column_ids = field_ids(blocks)
    row = {
        "file_paths": _texts([file.path for file in files]),
        "file_rows": _integers([file.rows for file in files]),
        "file_bytes": _integers([file.bytes for file in files]),
        "file_checksums": _integers([file.checksum or 0 for file in files]),
        "file_tails": _integers([file.tail_start for file in files]),
        "block_files": _integers([block.file for block in blocks]),
        "block_rows": _integers([block.rows for block in blocks]),
        "block_plain_bytes": _integers([block.plain_bytes for block in blocks]),
        "column_ids": _texts(list(map(str, column_ids))),
        "statistics": list_array(list_array(_statistics(blocks, column_ids), len(column_ids))),
    }
    if files[0].external:
        texts = [json.dumps(_EXTERNAL_MAPPING.write(file.external)) for file in files]
        row["file_foreign"] = _texts(texts)
    stream = ipc_bytes(pa.record_batch(row))
    return stream + zlib.crc32(stream).to_bytes(_CHECKSUM_BYTES, "little")


def _integers(values: list[int]) -> pa.Array:
    return list_array(int64_array(values))


def _texts(values: list[str]) -> pa.Array:
    return list_array(arrow_array(values, pa.string()))


def _statistics(blocks: Sequence[RowGroupStats], column_ids: Sequence[FieldId]) -> pa.Array:
    """Return the statistics of each block, for one column after another."""
    rows = []
    for column_id in column_ids:
        for block in blocks:
            low, high, *flags = block.column_stats.get(column_id, UNKNOWN_STATS)
            ends = (None, None, low, high) if isinstance(low, bytes) else (low, high, None, None)
            rows.append((*ends, *flags, block.column_bytes.get(column_id, 0)))
    fields = [arrow_array([row[at] for row in rows], f.type) for at, f in enumerate(_STATISTICS)]
    return pa.StructArray.from_arrays(fields, fields=list(_STATISTICS))


def read_manifest(data: bytes) -> Manifest:
    """Parse a manifest, or raise ValueError if it is damaged.

    A column's statistics are decoded only when they are first needed.
    """
    if not data.endswith(_END_OF_STREAM):  # as that of format version 1 does, with no checksum
        stream, checksum = memoryview(data)[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
        if zlib.crc32(stream) != int.from_bytes(checksum, "little"):
            raise ValueError("its checksum has changed")
    batch = pa.ipc.open_stream(data).read_next_batch()
    batch.validate(full=True)
    row = {name: batch[name].values for name in batch.schema.names}
    position = {read_field_id(id_): i for i, id_ in enumerate(row["column_ids"].to_pylist())}
    block_rows = _numpy(row["block_rows"])

    def bounds(column_id: FieldId) -> ColumnStatsArray | None:
        return (
            _stats_array(row["statistics"][position[column_id]].values)
            if column_id in position
            else None
        )

    def column_bytes(column_id: int) -> NDArray[np.int64]:
        if column_id not in position:
            return np.zeros(len(block_rows), dtype=np.int64)
        return _numpy(row["statistics"][position[column_id]].values.field("bytes"))

    numbers = [_numpy(row[f"file_{name}"]) for name in ("rows", "bytes", "checksums")]
    numbers.append(_numpy(row["file_tails"]) if "file_tails" in row else np.zeros_like(numbers[0]))
    files = _LazyFiles(row["file_paths"], row.get("file_foreign"), *numbers)
    plain_bytes = _numpy(row["block_plain_bytes"]) if "block_plain_bytes" in row else None
    zones = ZoneMap.with_derived_stats(len(block_rows), bounds)
    return Manifest(
        files,
        zones,
        _numpy(row["block_files"]),
        block_rows,
        column_bytes,
        plain_bytes,
        _DECODED_SCALE * len(data),
    )


def _numpy(values: pa.Array, unknown: object = 0) -> NDArray[Any]:
    """Return the values as a NumPy array, with `unknown` for NULL.

    A few values go through Python. Arrow's own conversion imports pandas, if it is installed, and
    so slows a short program by half.
    """
    if len(values) > _FEW_VALUES:
        filled = values.fill_null(unknown) if values.null_count else values
        return np.asarray(filled.to_numpy(zero_copy_only=False))
    known = [unknown if each is None else each for each in values.to_pylist()]
    return np.array(known, _DTYPES[values.type])


def _stats_array(statistics: pa.StructArray) -> ColumnStatsArray:
    def array(name: str, unknown: object) -> NDArray[Any]:
        return _numpy(statistics.field(name), unknown)

    has_nulls, has_values = array("has_nulls", True), array("has_values", True)
    if statistics.field("low_bytes").null_count < len(statistics):
        low, high = array("low_bytes", b""), array("high_bytes", TOP_BYTES)
    elif statistics.field("low_int").null_count < len(statistics):
        low, high = array("low_int", INT64_MIN), array("high_int", INT64_MAX)
    else:
        return ColumnStatsArray(None, None, has_nulls, has_values)
    return ColumnStatsArray.from_arrays(low, high, has_nulls, has_values)


class _LazyFiles(Sequence[DataFile]):
    """A manifest's files, each decoded on demand, since a lookup needs one among thousands."""

    def __init__(
        self, paths: pa.Array, external: pa.Array | None, *numbers: NDArray[np.int64]
    ) -> None:
        rows, sizes, checksums, tails = numbers
        self._paths, self._external = paths, external
        self._numbers = rows, sizes, np.cumsum(rows) - rows, checksums, tails
        self._decoded: dict[int, DataFile] = {}

    def __len__(self) -> int:
        return len(self._paths)

    @overload
    def __getitem__(self, at: int) -> DataFile: ...

    @overload
    def __getitem__(self, at: slice) -> Sequence[DataFile]: ...

    def __getitem__(self, at: int | slice) -> DataFile | Sequence[DataFile]:
        if isinstance(at, slice):
            return [self[each] for each in range(len(self))[at]]
        if at not in self._decoded:
            rows, size, offset, checksum, tail = (int(each[at]) for each in self._numbers)
            text = None if self._external is None else self._external[at].as_py()
            external = text and _EXTERNAL_MAPPING.read(json.loads(text))
            path = self._paths[at].as_py()
            self._decoded[at] = DataFile(path, rows, size, offset, checksum, external, tail)
        return self._decoded[at]


def entry_path(folder_id: str) -> str:
    return f"{data_folder(folder_id)}/log.arrows"


def manifest_path(cube_id: str) -> str:
    return f"{data_folder(cube_id)}/manifest.arrows"
