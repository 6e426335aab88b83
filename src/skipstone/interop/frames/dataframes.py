"""Makes a data frame, Arrow data or a list of dicts readable by DuckDB, with no value changed.

It also collects the details of the data's dtypes that SQL's types lack, for dtype_metadata.py.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from skipstone.common.identifiers import fold_case, new_id
from skipstone.engine.cursor import EngineCursor
from skipstone.errors import DataError, InterfaceError
from skipstone.interop.durations import in_days, too_fine, with_microseconds
from skipstone.interop.frames import dtype_metadata, wide_integers
from skipstone.interop.frames.dicts import column_of, table_of
from skipstone.interop.frames.time_zones import check_zones
from skipstone.interop.frames.wire_format import ReceivedFrame, decoding_query
from skipstone.interop.pandas_metadata import PERIOD, check_pandas_metadata
from skipstone.model.schema.definitions import Column
from skipstone.model.values.types import SqlType
from skipstone.sql.quoting import identifier
from skipstone.write.lossless_cast import cast_unchanged, lacks_zone


@contextmanager
def frame_query(cursor: EngineCursor, data: Any, columns: Sequence[Column] | None) -> Iterator[str]:
    """Register the data with the cursor, and yield a query of its rows.

    The query can run until the `with` ends. `columns` are as for `readable`.
    """
    if isinstance(data, ReceivedFrame):
        registered = cursor.register(data.rows)
        yield decoding_query(cursor, data.names, data.types, registered.name)
        return
    if _library_of(data) == "polars" and (wide := wide_integers.columns_with(data)):
        with frame_query(cursor, wide_integers.as_text(data, wide), columns) as query:
            yield wide_integers.restored(cursor, query, wide)
        return
    frame = readable(data, columns)
    defaults = {
        fold_case(column.name): column for column in columns or () if column.default is not None
    }
    defaulted = {}
    if isinstance(data, list | tuple):
        # A dict that lacks a key gets the column's default, which a None does not.
        for name in frame.column_names:
            if (column := defaults.get(fold_case(name))) and frame[name].null_count:
                defaulted[name] = (flag := f"lacks_{new_id()}", column)
                frame = frame.append_column(flag, pa.array([name not in row for row in data]))
    registered = cursor.register(frame)
    query = f"FROM {registered.name}"
    if defaulted:
        types = dict(cursor.columns(query) or ())
        filled = ", ".join(
            f"CASE WHEN {flag} THEN CAST({column.default} AS {column.type.text}) ELSE "
            f"CAST({cast_unchanged(identifier(name), types[name], column)}"
            f" AS {column.type.text}) END AS {identifier(name)}"
            for name, (flag, column) in defaulted.items()
        )
        flags = ", ".join(flag for flag, _ in defaulted.values())
        query = f"SELECT * EXCLUDE ({flags}) REPLACE ({filled}) {query}"
    yield query


def dtype_metadata_of(data: Any) -> dict[str, str]:
    """Return, by column name, the JSON of those details of a dtype that its SQL type lacks."""
    if isinstance(data, ReceivedFrame):
        return dict(data.dtype_metadata)
    library, found = _library_of(data), dict[str, dtype_metadata.DtypeMetadata]()
    if library == "pandas":
        found = {
            str(name): dtype_metadata.from_pandas(t) for name, t in _with_index(data).dtypes.items()
        }
    elif library == "polars":
        found = {name: dtype_metadata.from_polars(t) for name, t in data.collect_schema().items()}
    elif isinstance(schema := getattr(data, "schema", None), pa.Schema):
        found = {field.name: dtype_metadata.from_arrow(field.type) for field in schema}
    return {name: json.dumps(form) for name, form in found.items() if form}


def readable(data: Any, columns: Sequence[Column] | None = None, repeatedly: bool = False) -> Any:
    """Return the data as an object that DuckDB can scan.

    Args:
        columns: Those of the table to fill. They are empty for a new table, and None if a query
            only reads the data.
        repeatedly: Whether it will be scanned more than once, which a stream cannot be.
    """
    if isinstance(data, list | tuple):
        return table_of(data, columns or ())
    library = _library_of(data)
    if library in (None, "pyarrow") and isinstance(getattr(data, "schema", None), pa.Schema):
        check_pandas_metadata(data.schema, "The data", getattr(data, "column", None))
    elif library == "polars" and PERIOD in str(schema := data.collect_schema()):
        check_pandas_metadata(schema.to_frame().to_arrow().schema, "The data")
    if library and any(lacks_zone(t) for column in columns or () for t in column.type.walk()):
        check_zones(_zoned_schema(data), columns or ())
    if library == "pandas":
        return _from_pandas(_with_index(data), columns)
    if library and (repeatedly or not _has_nanosecond_durations(data)):
        return data
    if library == "polars":
        data = data.lazy().collect_batches()
    elif library and hasattr(data, "scanner"):
        data = data.scanner().to_reader()
    if not hasattr(data, "__arrow_c_stream__"):
        raise InterfaceError(
            f"Cannot read a {type(data).__name__}. Give an Arrow table or stream, a pandas or "
            "Polars data frame, or a list of dicts."
        )
    try:
        reader = _in_microseconds(pa.RecordBatchReader.from_stream(data))
        check_zones(reader.schema, columns or ())
        return reader.read_all() if repeatedly else reader
    except pa.ArrowException as error:
        raise DataError(f"The data is not a table: {error}") from None


def is_a_frame(data: Any) -> bool:
    """Whether the data belongs to pandas or Polars, whose types are not Arrow's."""
    return _library_of(data) in ("pandas", "polars")


def needs_columns(data: Any) -> bool:
    """Whether the way to read a frame depends on the columns that it is to fill.

    That is so if it has Python objects or time zones.
    """
    if _library_of(data) == "pandas":
        data = _with_index(data)
        if any(each.name == "object" for each in data.dtypes):
            return True
    return is_a_frame(data) and len(_zoned_schema(data)) > 0


def _zoned_schema(data: Any) -> pa.Schema:
    """Return Arrow's types for the columns of a frame, or at least for those that have zones."""
    if _library_of(data) == "polars":
        import polars

        dtypes = data.collect_schema().items()
        zoned = {name: dtype for name, dtype in dtypes if "time_zone='" in str(dtype)}
        return polars.DataFrame(schema=zoned).to_arrow().schema if zoned else pa.schema([])
    if _library_of(data) != "pandas":
        return data.schema
    fields = []
    for name, dtype in _with_index(data).dtypes.items():
        dtype = dtype.categories.dtype if dtype.name == "category" else dtype
        if zone := getattr(dtype, "tz", None):
            fields.append((str(name), pa.timestamp("us", zone)))
        elif "tz=" in dtype.name:
            fields.append((str(name), dtype.pyarrow_dtype))
    return pa.schema(fields)


def _library_of(data: Any) -> str | None:
    """Return "pandas", "polars" or "pyarrow" for a frame or table, without importing any."""
    libraries = {
        kind.__module__.partition(".")[0]
        for kind in type(data).__mro__
        if kind.__name__ in ("DataFrame", "LazyFrame", "Table", "RecordBatch", "Dataset")
    }
    return next((each for each in ("pandas", "polars", "pyarrow") if each in libraries), None)


def _with_index(frame: Any) -> Any:
    """Return a pandas frame with its index as columns, which DuckDB would leave out.

    A level that only numbers the rows is no data, and stays out.
    """
    index = frame.index
    for at, name in enumerate(index.names):
        if name is not None and name in frame.columns and not _repeats_level(frame, at):
            raise DataError(f'The index and a column are both called "{name}". Rename one.')
    levels = [
        at
        for at, name in enumerate(index.names)
        if (name is not None and name not in frame.columns)
        or (name is None and len(frame) and index.get_level_values(at).dtype.kind not in "iu")
    ]
    return frame.reset_index(levels) if levels else frame


def _repeats_level(frame: Any, at: int) -> bool:
    """Whether the column that is named as a level of the index has that level's values."""
    level = frame.index.get_level_values(at)
    column = frame[level.name]
    return bool(
        column.ndim == 1
        and column.astype(object).equals(level.to_series(frame.index).astype(object))
    )


def _from_pandas(frame: Any, columns: Sequence[Column] | None) -> Any:
    """Return a pandas frame with Arrow arrays for the columns that DuckDB would change.

    DuckDB would cut nanoseconds off, retype objects, and make categories an ENUM that takes no new
    one.
    """
    import pandas

    frame, targets = frame.copy(deep=False), {fold_case(c.name): c.type for c in columns or ()}
    frame.index = pandas.RangeIndex(len(frame))  # or Arrow would make a column of it
    for at, (name, column) in enumerate(frame.items()):
        dtype, values = column.dtype, None
        if dtype.name == "object" and columns is not None:
            values = column_of(name, column.tolist(), targets.get(fold_case(str(name))))
        elif isinstance(dtype, pandas.SparseDtype):
            frame.isetitem(at, column.sparse.to_dense())
        elif isinstance(dtype, pandas.PeriodDtype | pandas.IntervalDtype):
            raise DataError(
                f'Column "{name}" is {dtype}, which SQL lacks. Convert it with astype(str).'
            )
        elif isinstance(dtype, pandas.CategoricalDtype):
            if isinstance(dtype.categories, pandas.IntervalIndex | pandas.PeriodIndex):
                frame.isetitem(at, column.cat.rename_categories(str))  # as cut() makes them
            elif not (dtype.ordered and dtype.categories.dtype.kind == "O"):
                values = _category_values(name, column, targets.get(fold_case(str(name))))
        elif isinstance(dtype, pandas.DatetimeTZDtype) and (column.dt.nanosecond > 0).any():
            values = pa.array(column)
        elif dtype.kind == "m":
            if (column.dt.nanoseconds > 0).any():
                raise DataError(too_fine(name))
            values = in_days(pa.table([pa.array(column)], [""])[0].combine_chunks())
        if values is not None:
            frame.isetitem(at, pandas.arrays.ArrowExtensionArray(values))
    return frame


def _category_values(name: object, column: Any, target: SqlType | None) -> pa.Array:
    """Return the values of a pandas column of categories, without their codes."""
    try:
        return (encoded := pa.array(column)).cast(encoded.type.value_type)
    except pa.ArrowException:  # they are of several types
        return column_of(name, column.tolist(), target)


def _has_nanosecond_durations(data: Any) -> bool:
    if _library_of(data) == "polars":
        return "Duration(time_unit='ns')" in str(data.collect_schema().dtypes())
    return any(with_microseconds(each) != each for each in data.schema.types)


def _in_microseconds(reader: pa.RecordBatchReader) -> pa.RecordBatchReader:
    """Return the same stream, which raises at a duration that is finer than microseconds."""
    types = enumerate(reader.schema.types)
    fine = {at: coarse for at, each in types if (coarse := with_microseconds(each)) != each}

    def checked(batch: pa.RecordBatch) -> pa.RecordBatch:
        for at, coarse in fine.items():
            try:
                batch.column(at).cast(coarse)
            except pa.ArrowInvalid:
                raise DataError(too_fine(batch.schema.names[at])) from None
        return batch

    return (
        pa.RecordBatchReader.from_batches(reader.schema, map(checked, reader)) if fine else reader
    )
