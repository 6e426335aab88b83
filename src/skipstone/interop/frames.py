"""Python's data, in a form that DuckDB reads."""

from collections.abc import Mapping

import pyarrow as pa

from skipstone.errors import DataError, InterfaceError


def readable(data: object) -> object:
    if isinstance(data, list | tuple):
        return _of_dicts(data)
    library = type(data).__module__.partition(".")[0]
    is_frame = any(
        kind.__name__ in ("DataFrame", "LazyFrame")
        and kind.__module__.partition(".")[0] in ("pandas", "polars")
        for kind in type(data).__mro__
    )
    if is_frame or (library == "pyarrow" and hasattr(data, "schema")):
        return data
    if hasattr(data, "__arrow_c_stream__"):
        try:
            return pa.RecordBatchReader.from_stream(data)
        except pa.ArrowException as error:
            raise DataError(f"The data is not a table: {error}") from None
    raise InterfaceError(
        f"Cannot read a {type(data).__name__}. Give an Arrow table or stream, a pandas or Polars "
        "data frame, or a list of dicts."
    )


def _of_dicts(rows: list[object] | tuple[object, ...]) -> pa.Table:
    if not rows or not isinstance(rows[0], Mapping):
        raise InterfaceError("A list of rows must hold dicts, and at least one.")
    try:
        # Unlike Table.from_pylist, this takes the keys of every row, not of the first alone.
        structs = pa.array(rows)
    except (pa.ArrowException, OverflowError) as error:
        raise DataError(f"The rows do not form a table: {error}") from None
    if structs.null_count or not structs.type.num_fields:
        raise DataError("The rows do not form a table: each must be a dict of columns.")
    return pa.Table.from_struct_array(structs)
