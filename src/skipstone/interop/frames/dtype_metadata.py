"""What a data frame's column was that its SQL type does not say, such as a zone or categories.

A table that `write` creates keeps this as each column's `form`. A column of a result that has such
a column's name and type gets it back. No form changes a value.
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

Form = Mapping[str, Any]
"""It may have `unit`, `zone`, `categories`, `ordered`, `dictionary`, and pandas's `dtype`."""

Forms = Mapping[int, Form]
"""By position in a result."""

_MAX_CATEGORIES = 10_000
_ODD_IN_ARROW = ("hugeint", "interval", "map")  # its objects are decimals, tuples and pairs


def from_arrow(type_: pa.DataType) -> Form:
    if pa.types.is_timestamp(type_) and type_.tz:
        return {"unit": type_.unit, "zone": type_.tz}
    if pa.types.is_dictionary(type_):
        return _categories([], ordered=False) | {"dictionary": True}
    return {"unit": type_.unit} if pa.types.is_duration(type_) else {}


def from_polars(dtype: Any) -> Form:
    kind = type(dtype).__name__
    if kind == "Enum":
        return _categories(dtype.categories.to_list(), ordered=True)
    if kind == "Categorical":
        return _categories([], ordered=False)
    if kind == "Datetime" and dtype.time_zone:
        return {"unit": dtype.time_unit, "zone": dtype.time_zone}
    return {"unit": dtype.time_unit} if kind == "Duration" else {}


def from_pandas(dtype: Any) -> Form:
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
    are_plain = len(values) <= _MAX_CATEGORIES and {*map(type, values)} <= {str, int, float, bool}
    return {"categories": values if are_plain else [], "ordered": ordered and are_plain}


def forms_of(names: Sequence[str], types: Sequence[str], tables: Iterable[Table]) -> Forms:
    known = {(c.name, c.type.text): c.form for table in tables for c in table.columns if c.form}
    found = enumerate(map(known.get, zip(names, types, strict=True))) if known else ()
    return {at: json.loads(form) for at, form in found if form}


def arrow(table: pa.Table, forms: Forms) -> pa.Table:
    for at, form in forms.items():
        column = table.column(at)
        if "dictionary" in form and not column.type.num_fields:
            column = column.dictionary_encode()
        if "zone" in form:
            column = column.cast(pa.timestamp(column.type.unit, form["zone"]))
        table = table.set_column(at, table.column_names[at], _in_unit(column, form.get("unit")))
    return table


def stream(reader: pa.RecordBatchReader, forms: Forms) -> pa.RecordBatchReader:
    """With the zones alone, since a row to come may not suit a unit."""
    zones = {at: {"zone": form["zone"]} for at, form in forms.items() if "zone" in form}
    return reader.cast(arrow(reader.schema.empty_table(), zones).schema) if zones else reader


def pandas_frame(rows: Rows, as_arrow: Callable[[], pa.Table], forms: Forms) -> Any:
    """A column in which DuckDB's frame has changed a value gets Python's objects instead."""
    import pandas

    frame, exact = rows.data_frame()
    for at in exact:
        frame.isetitem(at, pandas.Series(rows.python_column(at, times_as_text=True), dtype=object))
    for at, form in forms.items():
        if at in exact and not form.get("dtype", "").endswith("[pyarrow]"):
            continue
        column = frame.iloc[:, at]
        with suppress(TypeError, ValueError, OverflowError):  # the values have outgrown the form
            if "categories" in form:
                column = column.astype(object) if column.dtype == "category" else column
                known = pandas.Index(form["categories"])
                new = pandas.Index(column.dropna().unique()).difference(known)
                categories = pandas.Index([*known, *new])
                column = column.astype(pandas.CategoricalDtype(categories, form["ordered"]))
            elif "unit" in form:
                values = as_arrow().column(at)
                column = column if _is_interval(values) else values.to_pandas()
            elif form["dtype"].endswith("[pyarrow]"):
                column = pandas.arrays.ArrowExtensionArray(as_arrow().column(at))
            elif form["dtype"] == "object":
                is_odd = any(part.id in _ODD_IN_ARROW for part in rows.columns[at][1].walk())
                objects = rows.python_column(at) if is_odd else as_arrow()[at].to_pylist()
                column = pandas.Series(objects, dtype=object)
            else:
                column = column.astype(form["dtype"])
            frame.isetitem(at, column)
    return frame


def polars_frame(table: pa.Table, forms: Forms) -> Any:
    import polars

    columns = [
        _in_unit(column, "us") if _is_interval(column) else column for column in table.columns
    ]
    try:
        frame = polars.from_arrow(pa.table(columns, distinct(table.column_names)), rechunk=False)
    except (polars.exceptions.PolarsError, polars.exceptions.PanicException) as error:
        raise NotSupportedError(f"Polars cannot hold this result: {error}") from None
    for at, form in forms.items():
        if "categories" in form and (column := frame.to_series(at)).dtype == polars.String:
            dtype = polars.Enum(form["categories"]) if form["ordered"] else polars.Categorical
            with suppress(polars.exceptions.InvalidOperationError):
                frame.replace_column(at, column.cast(dtype))
    return frame


def with_exact_columns(frame: Any, rows: Rows) -> Any:
    """Return a Polars frame of the rows with Int128, or else text, where it has changed a value."""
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
    """As it is, unless every value is a whole number of that unit. A month is not."""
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
