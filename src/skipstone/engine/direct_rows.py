"""The result of a direct lookup: a few rows of arrays that are already in memory.

Tuples are made straight from those arrays. Any other form first copies the rows into the Arrow
table that DuckDB would have given.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import call
from typing import Any

import pyarrow as pa

from skipstone.common.arrays import int64_array, one_array
from skipstone.engine import private_api
from skipstone.engine.error_translation import translated
from skipstone.engine.python_values import FEW_VALUES, uuid_texts
from skipstone.engine.results import ArrowRows, Row
from skipstone.sql.codegen.storage_encoding import CAST_FROM_STORED, with_declared_names
from skipstone.sql.quoting import identifier

RowParts = Sequence[Sequence[pa.Array]]
"""Some rows in several parts, each of which has an array for every column."""


_FEW_PARTS = 4  # more are converted sooner once they are joined


class ResultHeader:
    """What DuckDB's result of a query has shown of its columns, for later results of that query.

    Attributes:
        attributes: Those of such a result with no rows. Copying them is quicker than making them.
    """

    def __init__(self, rows: ArrowRows) -> None:
        self.schema = rows.arrow_schema()
        description = list(zip(rows.names, rows.duckdb_types, strict=True))
        no_rows = ArrowRows(description, rows.open_cursor, pa.Table.from_batches([], self.schema))
        self.attributes = vars(no_rows) | {
            "converters": rows.converters,
            "_arrow_types": self.schema.types,
        }


class DirectRows(ArrowRows):
    """A result whose arrays are in their stored form.

    Args:
        order: The numbers of the result's rows, through all the parts, in their order. With None,
            the result is all the rows as they come.
        join: Joins the parts into one array for each column.
    """

    _arrow_types: Sequence[pa.DataType]

    def __init__(
        self,
        header: ResultHeader,
        parts: RowParts,
        order: Sequence[int] | None,
        join: Callable[[RowParts], list[pa.Array]],
    ) -> None:
        vars(self).update(header.attributes)
        self._order, self._join = order, join
        self._parts: RowParts | None = parts

    def tuples(self, start: int = 0, count: int | None = None) -> list[Row]:
        if self._parts is None or (rows := self.few_tuples()) is None:
            return super().tuples(start, count)
        return rows[start : None if count is None else start + count]

    def few_tuples(self) -> list[Row] | None:
        parts, converters = self._parts, self.converters
        if parts is None or converters is None:
            return super().few_tuples() if converters else None
        rows: list[Row] = []
        try:
            for part in parts if len(parts) <= _FEW_PARTS else [self._join(parts)]:
                if (len(rows) + len(part[0])) * len(part) > FEW_VALUES:
                    return None
                rows += zip(*map(call, converters, part), strict=True)
        except (OverflowError, ValueError):
            return None
        return rows if self._order is None else [rows[at] for at in self._order]

    def _read_up_to(self, rows: int | None) -> pa.Table:
        if parts := self._parts:
            columns = self._join(parts)
            for at, type_ in enumerate(self._arrow_types):
                if not columns[at].type.equals(type_):
                    columns[at] = self._converted(columns[at], type_, self.duckdb_types[at])
            batch = pa.RecordBatch.from_arrays(columns, schema=self._schema)
            if self._order is not None:
                batch = batch.take(int64_array(self._order))
            self._batches, self._parts = [batch], None
        return pa.Table.from_batches(self._batches, self._schema)

    def _converted(self, stored: pa.Array, arrow_type: pa.DataType, type_: Any) -> pa.Array:
        """Return stored values in the Arrow type that DuckDB gives to their own type."""
        if type_.id == "uuid":
            return uuid_texts(stored, arrow_type)
        if type_.id not in CAST_FROM_STORED and not pa.types.is_nested(arrow_type):
            return stored.cast(arrow_type)
        with translated:
            handle = private_api.register_object(self._cursor, pa.table({"value": stored}))
            value = with_declared_names(f"CAST(value AS {type_})", private_api.sql_type(type_))
            query = f"SELECT {value} FROM {identifier(handle.name)}"
            found = private_api.submit(self._cursor, query, None, "arrow").arrow_table()
        return one_array(found[0])
