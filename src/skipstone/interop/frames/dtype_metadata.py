"""Keeps the details of a dtype that SQL's types lack, such as a time zone or categories.

A table that `db.write` creates stores them with each column. A column of a result gets them back if
it has that column's name and type. They never change a value.

The `from_*` functions find the details, and the rest build results for Arrow, pandas and Polars.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from skipstone.common.identifiers import distinct
from skipstone.engine.results import Rows
from skipstone.errors import NotSupportedError
from skipstone.interop.durations import INTERVAL_PARTS
from skipstone.model.schema.definitions import Table
from skipstone.model.values.sort_keys import DAY
from skipstone.model.values.types import SqlType
from skipstone.sql.codegen.frame_exports import is_zoned_list

DtypeMetadata = Mapping[str, Any]
"""The details of one column: `unit`, `zone`, `categories`, `ordered`, `dictionary` or `dtype`."""

ResultMetadata = Mapping[int, DtypeMetadata]
"""The details of a result's columns, by position."""

_MAX_CATEGORIES = 10_000
_ODD_IN_ARROW = ("hugeint", "interval", "map")  # Arrow gives decimals, tuples and pairs for these


def from_arrow(type_: pa.DataType) -> DtypeMetadata:
    if pa.types.is_timestamp(type_) and type_.tz:
        return {"unit": type_.unit, "zone": type_.tz}
    if pa.types.is_dictionary(type_):
        return _categories([], ordered=False) | {"dictionary": True}
    return {"unit": type_.unit} if pa.types.is_duration(type_) else {}


def from_polars(dtype: Any) -> DtypeMetadata:
    kind = type(dtype).__name__
    if kind == "Enum":
        return _categories(dtype.categories.to_list(), ordered=True)
    if kind == "Categorical":
        return _categories([], ordered=False)
    if kind == "Datetime" and dtype.time_zone:
        return {"unit": dtype.time_unit, "zone": dtype.time_zone}
    return {"unit": dtype.time_unit} if kind == "Duration" else {}


def from_pandas(dtype: Any) -> DtypeMetadata:
    if dtype.name == "category":
        are_bins = type(dtype.categories).__name__ in ("IntervalIndex", "PeriodIndex")
        values = list(map(str, dtype.categories)) if are_bins else dtype.categories.tolist()
        return _categories(values, bool(dtype.ordered))
    if isinstance(dtype, np.dtype) and dtype.kind == "m":
        return {"unit": np.datetime_data(dtype)[0]}
    if getattr(dtype, "tz", None):
        return from_arrow(pa.timestamp(dtype.unit, dtype.tz))
    is_plain = dtype.name == "str" or (isinstance(dtype, np.dtype) and dtype.kind != "O")
    return {} if is_plain else {"dtype": dtype.name}


def _categories(values: list[Any], ordered: bool) -> dict[str, Any]:
    """Return the details for categories. Many or unusual ones are not kept, nor is their order."""
    are_plain = len(values) <= _MAX_CATEGORIES and {*map(type, values)} <= {str, int, float, bool}
    return {"categories": values if are_plain else [], "ordered": ordered and are_plain}


def result_metadata(
    names: Sequence[str], types: Sequence[str], tables: Iterable[Table]
) -> ResultMetadata:
    """Return the details for each column of a result that matches a column of these tables."""
    known = {
        (c.name, c.type.text): c.dtype_metadata
        for table in tables
        for c in table.columns
        if c.dtype_metadata
    }
    found = enumerate(map(known.get, zip(names, types, strict=True))) if known else ()
    return {at: json.loads(details) for at, details in found if details}


def arrow_table(table: pa.Table, metadata: ResultMetadata) -> pa.Table:
    """Return an Arrow table with its zones, units and dictionaries restored."""
    for at, details in metadata.items():
        column = table.column(at)
        if "dictionary" in details and not column.type.num_fields:
            column = column.dictionary_encode()
        if "zone" in details:
            column = column.cast(pa.timestamp(column.type.unit, details["zone"]))
        table = table.set_column(at, table.column_names[at], _in_unit(column, details.get("unit")))
    return table


def arrow_stream(reader: pa.RecordBatchReader, metadata: ResultMetadata) -> pa.RecordBatchReader:
    """Return a stream with its zones restored. Units are not, since a later row may not fit one."""
    zones = {at: {"zone": details["zone"]} for at, details in metadata.items() if "zone" in details}
    return reader.cast(arrow_table(reader.schema.empty_table(), zones).schema) if zones else reader


def pandas_frame(rows: Rows, as_arrow: Callable[[], pa.Table], metadata: ResultMetadata) -> Any:
    """Return the rows as a pandas frame, with its dtypes restored where the values fit.

    A column in which DuckDB's own frame would change a value gets Python objects instead.
    """
    import pandas

    frame, exact = rows.data_frame()
    for at, (_, type_) in enumerate(rows.columns):
        if at in exact or is_zoned_list(type_):
            objects = rows.python_column(at, times_as_text=at in exact)
            frame.isetitem(at, pandas.Series(objects, dtype=object))
    for at, details in metadata.items():
        if at in exact and not details.get("dtype", "").endswith("[pyarrow]"):
            continue
        column = frame.iloc[:, at]
        with suppress(TypeError, ValueError, OverflowError):  # the values no longer fit the dtype
            if "categories" in details:
                column = column.astype(object) if column.dtype == "category" else column
                known = pandas.Index(details["categories"])
                new = pandas.Index(column.dropna().unique()).difference(known)
                categories = pandas.Index([*known, *new])
                column = column.astype(pandas.CategoricalDtype(categories, details["ordered"]))
            elif "unit" in details:
                values = as_arrow().column(at)
                column = column if _is_interval(values) else values.to_pandas()
            elif details["dtype"].endswith("[pyarrow]"):
                column = pandas.arrays.ArrowExtensionArray(as_arrow().column(at))
            elif details["dtype"] == "object":
                is_odd = any(part.id in _ODD_IN_ARROW for part in rows.columns[at][1].walk())
                objects = rows.python_column(at) if is_odd else as_arrow()[at].to_pylist()
                column = pandas.Series(objects, dtype=object)
            else:
                column = column.astype(details["dtype"])
            frame.isetitem(at, column)
    return frame


def polars_frame(table: pa.Table, metadata: ResultMetadata) -> Any:
    """Return an Arrow table as a Polars frame, with its categories restored."""
    import polars

    columns = [
        _in_unit(column, "us") if _is_interval(column) else column for column in table.columns
    ]
    try:
        frame = polars.from_arrow(pa.table(columns, distinct(table.column_names)), rechunk=False)
    except (polars.exceptions.PolarsError, polars.exceptions.PanicException) as error:
        raise NotSupportedError(f"Polars cannot hold this result: {error}") from None
    for at, details in metadata.items():
        if "categories" in details and (column := frame.to_series(at)).dtype == polars.String:
            dtype = polars.Enum(details["categories"]) if details["ordered"] else polars.Categorical
            with suppress(polars.exceptions.InvalidOperationError):
                frame.replace_column(at, column.cast(dtype))
    return frame


def with_exact_columns(frame: Any, rows: Rows) -> Any:
    """Mend the columns of a Polars frame in which the conversion has changed a value.

    They become Int128 for a HUGEINT, and text for other types.
    """
    import polars

    def wide(dtype: Any, type_: SqlType) -> Any:
        if type_.id in ("list", "array"):
            return polars.List(wide(dtype.inner, type_.children[0][1]))
        if type_.id == "struct":
            pairs = zip(dtype.fields, type_.children, strict=True)
            return polars.Struct({field.name: wide(field.dtype, t) for field, (_, t) in pairs})
        return polars.Int128 if type_.id == "hugeint" else dtype

    for at, texts in rows.texts_for_polars().items():
        column = polars.Series(frame.columns[at], texts)
        frame.replace_column(at, column.cast(wide(column.dtype, rows.columns[at][1])))
    return frame


def _is_interval(column: pa.ChunkedArray) -> bool:
    return bool(column.type == pa.month_day_nano_interval())


def _in_unit(column: pa.ChunkedArray, unit: str | None) -> pa.ChunkedArray:
    """Return times or intervals in that unit, if every value is a whole number of it.

    Otherwise return them as they are. A month is no whole number of any unit.
    """
    if unit is None:
        return column
    with suppress(pa.ArrowInvalid):
        if not _is_interval(column):
            return column.cast(pa.timestamp(unit, column.type.tz))
        import pyarrow.compute as pc  # slow to import, and most programs do not need it

        values = column.combine_chunks()
        is_null = np.asarray(values.is_null())
        parts = np.frombuffer(values.buffers()[1] or b"", INTERVAL_PARTS)[values.offset :][
            : len(values)
        ]
        if not parts["months"][~is_null].any():
            days = pc.multiply_checked(pa.array(parts["days"], pa.int64(), is_null), DAY)
            total = pc.add_checked(days, pa.array(parts["nanoseconds"], mask=is_null))
            return pa.chunked_array([total.view(pa.duration("ns")).cast(pa.duration(unit))])
    return column
