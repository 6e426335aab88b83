"""Python's data, in a form that DuckDB reads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from skipstone.engine.link import Link
from skipstone.errors import DataError, InterfaceError
from skipstone.interop.dicts import table_of
from skipstone.model.definitions import Column
from skipstone.model.names import fold, new_id
from skipstone.sql.quoting import identifier
from skipstone.write.lossless import cast_unchanged


@contextmanager
def reading(link: Link, data: Any, columns: Sequence[Column]) -> Iterator[str]:
    """A query of the data, which is for a table with these columns, if any."""
    frame = readable(data, columns)
    defaults = {fold(column.name): column for column in columns if column.default is not None}
    gaps = {}
    if isinstance(data, list | tuple):
        # A dict that lacks a key gets the column's default, which a None does not.
        for name in frame.column_names:
            if (column := defaults.get(fold(name))) and frame[name].null_count:
                gaps[name] = (flag := f"lacks_{new_id()}", column)
                frame = frame.append_column(flag, pa.array([name not in row for row in data]))
    loan = link.lend(frame)
    query = f"FROM {loan.name}"
    if gaps:
        types = dict(link.columns(query) or ())
        filled = ", ".join(
            f"CASE WHEN {flag} THEN CAST({column.default} AS {column.type.text}) ELSE "
            f"CAST({cast_unchanged(identifier(name), types[name], column)}"
            f" AS {column.type.text}) END AS {identifier(name)}"
            for name, (flag, column) in gaps.items()
        )
        flags = ", ".join(flag for flag, _ in gaps.values())
        query = f"SELECT * EXCLUDE ({flags}) REPLACE ({filled}) {query}"
    yield query


def readable(data: Any, columns: Sequence[Column] = (), repeatedly: bool = False) -> Any:
    """`columns` are those of the table that the data is for, if there is one."""
    if isinstance(data, list | tuple):
        return table_of(data, columns)
    libraries = {
        kind.__module__.partition(".")[0]
        for kind in type(data).__mro__
        if kind.__name__ in ("DataFrame", "LazyFrame", "Table", "RecordBatch", "Dataset")
    }
    if "pandas" in libraries:
        # DuckDB leaves the index out, but one with a name is data, as after groupby().
        named = [name for name in data.index.names if name is not None and name not in data.columns]
        return data.reset_index(named) if named else data
    if libraries & {"polars", "pyarrow"}:
        return data
    if not hasattr(data, "__arrow_c_stream__"):
        raise InterfaceError(
            f"Cannot read a {type(data).__name__}. Give an Arrow table or stream, a pandas or "
            "Polars data frame, or a list of dicts."
        )
    try:
        reader = pa.RecordBatchReader.from_stream(data)
        return reader.read_all() if repeatedly else reader
    except pa.ArrowException as error:
        raise DataError(f"The data is not a table: {error}") from None
