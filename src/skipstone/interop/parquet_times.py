"""Finds out whether the INT96 times of a Parquet file need TIMESTAMP_NS.

INT96 is the time type of Hive, Impala and Spark. It has both nanoseconds and the years up to 9999,
and no type of DuckDB has both. A footer does not say which of the two a file uses, so its values
are read. Without that, DuckDB would cut the nanoseconds off, or make a distant time infinite.
"""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from skipstone.errors import NotSupportedError
from skipstone.model.values.sort_keys import INT64_MAX

_SPARK_KEY = b"org.apache.spark.sql.parquet.row.metadata"  # Spark's times are microseconds


def int96_paths(footer: Any) -> list[str]:
    """Return the paths of the INT96 columns, at any depth, that may have nanoseconds."""
    if _SPARK_KEY in (footer.metadata or {}):
        return []
    return [each.path for each in footer.schema if each.physical_type == "INT96"]


def has_nanoseconds(file: Any, footer: Any, name: str) -> bool:
    """Whether some INT96 time in the open file is finer than a microsecond.

    Raises:
        NotSupportedError: If one is, and some time lies outside the years of TIMESTAMP_NS.
    """
    if not (paths := int96_paths(footer)):
        return False

    def times(unit: str) -> Iterator[pa.Array]:
        opened = pq.ParquetFile(
            file, metadata=footer, pre_buffer=False, coerce_int96_timestamp_unit=unit
        )
        for batch in opened.iter_batches(columns=paths):
            for column in batch.columns:
                yield from _time_counts(column)

    is_fine = is_distant = False
    for micros, nanos in zip(times("us"), times("ns"), strict=True):
        # For a distant time both sides overflow alike, and still differ only by its nanoseconds.
        is_fine |= pc.any(pc.not_equal(pc.multiply(micros, 1000), nanos), min_count=0).as_py()
        is_distant |= (pc.max(pc.abs(micros)).as_py() or 0) >= INT64_MAX // 1000
    if is_fine and is_distant:
        raise NotSupportedError(
            f'"{name}" has INT96 times with nanoseconds, and times outside the years 1677 to 2262. '
            "No type holds both. To drop the nanoseconds, select from read_parquet(). To keep "
            "them, add int96_as = 'struct' to it."
        )
    return is_fine


def _time_counts(values: pa.Array) -> Iterator[pa.Array]:
    """Yield the times at any depth of an array, as integers of their unit."""
    if pa.types.is_timestamp(values.type):
        yield values.view(pa.int64())
    elif pa.types.is_nested(values.type):
        for part in values.flatten() if pa.types.is_struct(values.type) else [values.values]:
            yield from _time_counts(part)
