"""Refuses Arrow data and Parquet files whose values only pandas can restore.

pandas stores a period as a bare number, and an index of evenly spaced integers as a note in the
schema, with no column.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa

from skipstone.errors import NotSupportedError

PERIOD = "pandas.period"


def check_pandas_metadata(
    schema: pa.Schema, subject: str, read_column: Callable[[str], pa.ChunkedArray] | None = None
) -> None:
    """Raise NotSupportedError for periods, or a named index with no column.

    Args:
        subject: What the error calls the data.
        read_column: Gives a column by name, to see if it has the values of an index of that name.
    """
    for field in schema:
        if _has_periods(field):
            raise NotSupportedError(
                f'{subject} has pandas periods in "{field.name}", which SQL lacks. Convert them '
                "with astype(str)."
            )
    ranges = {}
    with suppress(ValueError, TypeError, KeyError):  # none, or another writer's under that key
        ranges = {
            each["name"]: range(each["start"], each["stop"], each["step"])
            for each in schema.pandas_metadata["index_columns"]
            if isinstance(each, dict) and each["name"] is not None
        }
    for name, values in ranges.items():
        if name in schema.names and not (read_column and _differs(read_column(name), values)):
            continue
        raise NotSupportedError(
            f'{subject} has no column with the values of the pandas index "{name}". '
            "Convert the frame with reset_index() first."
        )


def _differs(column: pa.ChunkedArray, index: range) -> bool:
    """Whether a column has other values than the index. One of another length has been filtered."""
    if len(column) != len(index):
        return False
    values = np.arange(index.start, index.stop, index.step)
    return not np.isin(values, column).all()


def _has_periods(field: pa.Field) -> bool:
    """Whether any part of the field has periods. Before pandas is imported, a note says so."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    noted = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
    parts = map(kind.field, range(kind.num_fields))
    return PERIOD in (noted, getattr(kind, "extension_name", "")) or any(map(_has_periods, parts))
