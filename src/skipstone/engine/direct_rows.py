"""The result of a direct lookup: a few rows of arrays that are already in memory.

Tuples are made straight from those arrays. Any other form first copies the rows into the Arrow
table that DuckDB would have given.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from skipstone.engine import private_api
from skipstone.engine.error_translation import translated
from skipstone.engine.python_values import FEW_VALUES, uuid_texts
from skipstone.engine.results import ArrowRows, Row
from skipstone.sql.codegen.storage_encoding import CAST_FROM_STORED, with_declared_names
from skipstone.sql.quoting import identifier

RowParts = Sequence[Sequence[pa.Array]]
"""Some rows in several parts, each of which has an array for every column."""


class ResultHeader:
    """What DuckDB's result of a query has shown of its columns, for later results of that query.

    Attributes:
        attributes: Those of such a result with no rows. Copying them is quicker than making them.
    """

    def __init__(self, rows: ArrowRows) -> None:
        self.schema = rows.arrow_schema()
        description = list(zip(rows.names, rows.duckdb_types, strict=True))
        no_rows = ArrowRows(description, rows.open_cursor, pa.Table.from_batches([], self.schema))
        self.attributes = vars(no_rows) | {"converters": rows.converters}


class DirectRows(ArrowRows):
    """A result whose arrays are in their stored form.

    Args:
        order: The numbers of the result's rows, through all the parts, in their order. With None,
            the result is all the rows as they come.
        to_table: Joins the parts into one table.
    """

    def __init__(
        self,
        header: ResultHeader,
        parts: RowParts,
        order: Sequence[int] | None,
        to_table: Callable[[RowParts], pa.Table],
    ) -> None:
        vars(self).update(header.attributes)
        self._order, self._to_table = order, to_table
        self._parts: RowParts | None = parts

    def tuples(self, start: int = 0, count: int | None = None) -> list[Row]:
        parts, converters = self._parts, self.converters
        if parts is None or converters is None:
            return super().tuples(start, count)
        if sum(len(part[0]) for part in parts) * len(converters) <= FEW_VALUES:
            with suppress(OverflowError, ValueError):
                rows: list[Row] = []
                for part in parts:
                    rows += zip(
                        *[f(each) for f, each in zip(converters, part, strict=True)], strict=True
                    )
                if self._order is not None:
                    rows = [rows[at] for at in self._order]
                return rows[start : None if count is None else start + count]
        return super().tuples(start, count)

    def _read_up_to(self, rows: int | None) -> pa.Table:
        if parts := self._parts:
            table = self._in_result_types(self._to_table(parts))
            if self._order is not None:
                table = table.take(pa.array(self._order, pa.int64()))
            self._batches, self._parts = table.to_batches(), None
        return pa.Table.from_batches(self._batches, self._schema)

    def _in_result_types(self, stored: pa.Table) -> pa.Table:
        columns: list[Any] = []
        for values, field, type_ in zip(
            stored.columns, self._schema, self.duckdb_types, strict=True
        ):
            if values.type == field.type:
                columns.append(values)
            elif type_.id == "uuid":
                columns.append(uuid_texts(values, field.type))
            elif type_.id in CAST_FROM_STORED or pa.types.is_nested(field.type):
                columns.append(self._cast_by_duckdb(values, type_))
            else:
                columns.append(values.cast(field.type))
        return pa.Table.from_arrays(columns, schema=self._schema)

    def _cast_by_duckdb(self, values: pa.ChunkedArray, type_: Any) -> pa.ChunkedArray:
        with translated:
            handle = private_api.register_object(self._cursor, pa.table({"value": values}))
            value = with_declared_names(f"CAST(value AS {type_})", private_api.sql_type(type_))
            query = f"SELECT {value} FROM {identifier(handle.name)}"
            return private_api.submit(self._cursor, query, None, "arrow").arrow_table()[0]
