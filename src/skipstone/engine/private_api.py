"""The few entry points of DuckDB's Python client that Skipstone uses and that are not public.

The public ones bind a query twice or copy its rows, which takes a quarter of a lookup's time, and
they hide collations. On a new DuckDB, run tests/unit/test_duckdb_private_api.py first.
"""

from typing import Any, Literal

import _duckdb
from duckdb import DuckDBPyConnection
from duckdb._sources.arrow import ArrowStreamSource
from duckdb.sqltypes import DuckDBPyType

from skipstone.common.identifiers import fold_case
from skipstone.model.values.types import SqlType
from skipstone.sql.lexer.parameters import Params

Cursor = DuckDBPyConnection


def submit(cursor: Any, sql: str, params: Params, form: Literal["rows", "arrow", "stream"]) -> Any:
    """Run one statement, and return DuckDB's result. Only a "stream" returns before its end."""
    return cursor._submit(sql, params, form)


def batch_reader(cursor: Any, sql: str, params: Params, rows: int) -> Any:
    """Start a query, and return an Arrow reader whose batches have at most `rows` rows."""
    return cursor._submit(sql, params, "stream", rows).arrow_reader()


def bind(cursor: Any, sql: str, params: Params) -> list[tuple[str, DuckDBPyType]] | None:
    """Return a statement's columns, or None if they depend on the data, as those of PIVOT do."""
    names, types, _, _, deferred = cursor._bind(sql, values=params)
    return None if deferred else list(zip(names, types, strict=True))


def signature(cursor: Any, sql: str) -> tuple[list[tuple[str, SqlType]] | None, dict[str, SqlType]]:
    """Bind a statement without values. Return its columns, and the inferred parameter types."""
    names, types, parameters, _, deferred = cursor._bind(sql, values=None)
    columns = None if deferred else list(zip(names, map(sql_type, types), strict=True))
    return columns, {fold_case(name): sql_type(t) for name, t in parameters if t.id != "unknown"}


def register_result(cursor: Any, result: Any) -> Any:
    """Return a handle by whose `name` SQL can read a result's rows, while the handle lives."""
    return cursor._register_collection(result)


def register_object(cursor: Any, data: object) -> Any:
    """Like `register_result`, for a data frame or for Arrow data."""
    return cursor._register_source(data)


class SizedArrowStream(ArrowStreamSource):
    """An Arrow stream that tells DuckDB's optimizer how many rows it has.

    DuckDB would otherwise estimate one row, and so build a join's hash table from the stream.
    """

    def __init__(self, stream: object, rows: int) -> None:
        super().__init__(stream)
        self._rows = rows

    def rows(self) -> int:
        return self._rows

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.obj.__arrow_c_stream__()


def sql_type(type_: DuckDBPyType) -> SqlType:
    """Convert one of DuckDB's types to Skipstone's, with its children and its collation."""
    children: list[tuple[str, Any]] = []
    if type_.id in ("list", "array", "map", "struct", "tuple", "union"):
        children = [child for child in type_.children if isinstance(child[1], DuckDBPyType)]
    if type_.id == "union":
        del children[0]  # the tag
    collation = getattr(_duckdb, "_collation")(type_) if type_.id == "varchar" else ""  # noqa: B009
    nested = tuple((name, sql_type(child)) for name, child in children)
    return SqlType(type_.id, str(type_), nested, collation)
