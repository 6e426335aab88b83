"""Refuses Arrow data and Parquet files whose values only pandas can restore.

pandas stores a period as a bare number, and an index of evenly spaced integers as a note in the
schema, with no column.
"""

from contextlib import suppress

import pyarrow as pa

from skipstone.errors import NotSupportedError

_PERIOD = "pandas.period"


def check_pandas_metadata(schema: pa.Schema, subject: str) -> None:
    """Raise NotSupportedError for periods, or a named index with no column.

    `subject` is what the error calls the data.
    """
    for field in schema:
        noted = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
        if _PERIOD in (noted, getattr(field.type, "extension_name", "")):
            raise NotSupportedError(
                f'{subject} has pandas periods in "{field.name}", which SQL lacks. Convert them '
                "with astype(str)."
            )
    names = []
    with suppress(ValueError, TypeError, KeyError):  # none, or another writer's under that key
        indexes = schema.pandas_metadata["index_columns"]
        names = [each["name"] for each in indexes if isinstance(each, dict)]
    for name in (name for name in names if name not in (None, *schema.names)):
        raise NotSupportedError(
            f'{subject} has no column for the pandas index "{name}". Convert the frame with '
            "reset_index() first."
        )
