"""Reads the times in other programs' Parquet files that DuckDB alone would misread.

- A duration is stored as an integer. Only the Arrow schema in the footer gives its unit.
- INT96, the time type of Hive and Impala, has both nanoseconds and the years up to 9999, and no
  type of DuckDB has both. No footer says which of the two a column uses, so its values are read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from skipstone.errors import NotSupportedError
from skipstone.interop.durations import children_of, has_durations, with_intervals
from skipstone.model.values.sort_keys import INT64_MAX
from skipstone.model.values.types import SqlType
from skipstone.sql.codegen.storage_encoding import map_children
from skipstone.table.format.footers import chunk_count

_SPARK_KEY = b"org.apache.spark.sql.parquet.row.metadata"


class TimeColumns(NamedTuple):
    """The columns of a file whose times need converting.

    Attributes:
        types: The position of each, with the Arrow type that gives the units of its times.
        splits_int96: Whether DuckDB has to read each INT96 as a struct of a date and a time.
    """

    types: tuple[tuple[int, pa.DataType], ...] = ()
    splits_int96: bool = False

    def value(self, at: int, stored: str, type_: SqlType, name: str) -> str:
        """Return SQL for a column's value. `stored` is SQL for what DuckDB reads, as `type_`."""
        if (noted := dict(self.types).get(at)) is None:
            return stored
        value = with_intervals(stored, type_, noted, name)
        return _with_int96_joined(value, type_, noted) if self.splits_int96 else value


def time_columns(
    footer: Any, open_file: Callable[[], AbstractContextManager[Any]], name: str
) -> TimeColumns:
    """Return the file's columns that need converting. It is opened only if it has INT96 times.

    Raises:
        NotSupportedError: If a column has both nanoseconds and times beyond TIMESTAMP_NS.
    """
    types = footer.schema.to_arrow_schema().types
    noted = {at: type_ for at, type_ in enumerate(types) if has_durations(type_)}
    if not (paths := _int96_paths(footer, types)):
        return TimeColumns(tuple(noted.items()))
    with open_file() as file:
        micros, nanos = (
            pq.ParquetFile(file, pre_buffer=False, coerce_int96_timestamp_unit=unit)
            for unit in ("us", "ns")
        )
        fine = {at for at, own in paths.items() if _has_nanoseconds(micros, nanos, own, name)}
    if fine:
        noted |= {at: (nanos if at in fine else micros).schema_arrow.types[at] for at in paths}
    return TimeColumns(tuple(noted.items()), splits_int96=bool(fine))


def _int96_paths(footer: Any, types: list[pa.DataType]) -> dict[int, list[str]]:
    """Return the paths of the INT96 parts of each column that has any, by its position.

    Spark's files are taken to have none, since Spark's times are microseconds.
    """
    if _SPARK_KEY in (footer.metadata or {}) and (footer.created_by or "").startswith("parquet-mr"):
        return {}
    owners = (at for at, type_ in enumerate(types) for _ in range(chunk_count(type_)))
    paths: dict[int, list[str]] = {}
    for at, part in zip(owners, footer.schema, strict=False):
        if part.physical_type == "INT96":
            paths.setdefault(at, []).append(part.path)
    return paths


def _has_nanoseconds(micros: Any, nanos: Any, paths: list[str], name: str) -> bool:
    """Whether one column has a time that is finer than a microsecond.

    `micros` and `nanos` are the same file, opened to read INT96 in those units.
    """

    def counts(opened: Any) -> Iterator[pa.Array]:
        for batch in opened.iter_batches(columns=paths):
            for column in batch.columns:
                yield from _time_counts(column)

    is_fine = is_distant = False
    for coarse, exact in zip(counts(micros), counts(nanos), strict=True):
        # For a distant time both sides overflow alike, and still differ only by its nanoseconds.
        is_fine |= pc.any(pc.not_equal(pc.multiply(coarse, 1000), exact), min_count=0).as_py()
        is_distant |= (pc.max(pc.abs(coarse)).as_py() or 0) >= INT64_MAX // 1000
    if is_fine and is_distant:
        raise NotSupportedError(
            f'In "{name}", the times of {", ".join(paths)} have nanoseconds, and some lie outside '
            "the years 1677 to 2262. No type holds both. To drop the nanoseconds, select from "
            "read_parquet(). To keep them, add int96_as = 'struct' to it."
        )
    return is_fine


def _time_counts(values: pa.Array) -> Iterator[pa.Array]:
    """Yield the times at any depth of an array, as integers of their unit."""
    if pa.types.is_timestamp(values.type):
        yield values.view(pa.int64())
    elif pa.types.is_nested(values.type):
        for part in values.flatten() if pa.types.is_struct(values.type) else [values.values]:
            yield from _time_counts(part)


def _with_int96_joined(value: str, type_: SqlType, noted: pa.DataType) -> str:
    """Return SQL for the value, with a timestamp for each INT96 that was read as a struct."""
    if not type_.children:
        return value
    if not pa.types.is_timestamp(noted):
        in_turn = iter(children_of(noted))
        return map_children(
            value, type_, lambda part, its: _with_int96_joined(part, its, next(in_turn))
        )
    day, time = (f"struct_extract_at({value}, {at})" for at in (1, 2))
    if noted.unit == "ns":
        return f"make_timestamp_ns(epoch_ns(CAST({day} AS TIMESTAMP)) + epoch_ns({time}))"
    return f"({day} + CAST({time} AS TIME))"
