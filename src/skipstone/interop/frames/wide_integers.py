"""Passes Polars's integers of 128 bits to DuckDB as text, since Arrow has no type for them."""

from typing import Any

from skipstone.engine.cursor import EngineCursor
from skipstone.model.values.types import SqlType
from skipstone.sql.quoting import identifier, with_child_types

_SQL_TYPES = {"Int128": "HUGEINT", "UInt128": "UHUGEINT"}


def columns_with(frame: Any) -> dict[str, Any]:
    """Return the dtypes of the columns that have such integers at any depth, by name."""
    return {name: dtype for name, dtype in frame.collect_schema().items() if _has_any(dtype)}


def as_text(frame: Any, columns: dict[str, Any]) -> Any:
    return frame.cast({name: _text_dtype(dtype) for name, dtype in columns.items()})


def restored(cursor: EngineCursor, query: str, columns: dict[str, Any]) -> str:
    """Return a query with the wide integers restored, given one of the frame from `as_text`."""
    types = dict(cursor.columns(query) or ())
    items = (
        f"CAST({identifier(name)} AS {_sql_type(dtype, types[name])}) AS {identifier(name)}"
        for name, dtype in columns.items()
    )
    return f"SELECT * REPLACE ({', '.join(items)}) FROM ({query})"


def _children(dtype: Any) -> list[Any]:
    if hasattr(dtype, "fields"):
        return [field.dtype for field in dtype.fields]
    return [dtype.inner] if hasattr(dtype, "inner") else []


def _has_any(dtype: Any) -> bool:
    return str(dtype) in _SQL_TYPES or any(map(_has_any, _children(dtype)))


def _text_dtype(dtype: Any) -> Any:
    import polars

    if not _has_any(dtype):
        return dtype
    if isinstance(dtype, polars.Struct):
        return polars.Struct({field.name: _text_dtype(field.dtype) for field in dtype.fields})
    return polars.List(_text_dtype(dtype.inner)) if _children(dtype) else polars.String


def _sql_type(dtype: Any, read_as: SqlType) -> str:
    if not (_has_any(dtype) and read_as.children):
        return _SQL_TYPES.get(str(dtype), read_as.text)
    pairs = zip(_children(dtype), read_as.children, strict=True)
    return with_child_types(read_as, [_sql_type(child, its) for child, (_, its) in pairs])
