"""Formats rows for the console: as a grid on a page, or as a CSV or Parquet download.

For the grid and for CSV, DuckDB casts the values to text, so they read as they do in SQL.
`query_records` runs the statements that the pages themselves need.
"""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from skipstone.common.identifiers import distinct
from skipstone.engine.results import Row, Rows
from skipstone.model.values.sort_keys import TypeFamily, sort_key_codec
from skipstone.model.values.types import SqlType
from skipstone.server.session import ServerSession
from skipstone.sql.codegen.exports import for_other_clients
from skipstone.sql.quoting import identifier, literal

_MAX_CELLS = 20_000
_LONGEST_CELL = 500
_FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r\n])"  # noqa: RUF001
_AS_TEXT = r"'\1"
PAGE_SCOPE = "pages"
"""The transaction scope in which pages run statements, apart from the worksheet's transaction."""


@dataclass(frozen=True)
class Grid:
    """The first rows of a result, as text for a page. Long values are cut short."""

    names: list[str]
    types: list[str]
    are_numbers: list[bool]
    rows: list[Row]
    has_more: bool

    @staticmethod
    def from_rows(rows: Rows, count: int) -> Grid:
        """Return a grid of up to `count` rows, or fewer if there are very many columns."""
        columns = rows.columns
        count = max(1, min(count, _MAX_CELLS // len(columns)))
        items = (
            f"CASE WHEN length({text}) > {_LONGEST_CELL} "
            f"THEN left({text}, {_LONGEST_CELL}) || '…' ELSE {text} END"
            for text in (f"CAST(#{at} AS VARCHAR)" for at in range(1, len(columns) + 1))
        )
        found = rows.head(", ".join(items), count + 1)
        types = [type_ for _, type_ in columns]
        return Grid(
            rows.names, [each.text for each in types], list(map(_is_number, types)), found[:count],
            len(found) > count,
        )  # fmt: skip


def query_records(
    session: ServerSession, sql: str, count: int | None = None, notices: list[str] | None = None
) -> list[dict[str, Any]]:
    """Run a statement that a page needs, and return its first `count` rows as dicts.

    A `count` of None means all rows. The statement's warnings are appended to `notices`.
    """
    with session.serving() as request:
        rows = session.backend.sql(session.scope([PAGE_SCOPE]), sql, None).rows
        if notices is not None:
            notices += request.notices
        return (
            [dict(zip(rows.names, row, strict=True)) for row in rows.tuples(0, count)]
            if rows
            else []
        )


def for_spreadsheets(rows: Rows) -> pa.RecordBatchReader:
    """Return the rows as text, with an apostrophe before any that would pass for a formula."""
    items = (
        f"CAST(#{at} AS VARCHAR)"
        if _is_number(type_)
        else f"regexp_replace(CAST(#{at} AS VARCHAR), {literal(_FORMULA)}, {literal(_AS_TEXT)})"
        for at, (_, type_) in enumerate(rows.columns, 1)
    )
    return rows.project(", ".join(items))


def as_csv(names: list[str], batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
    """Yield the chunks of a CSV file, with the byte order mark by which Excel knows UTF-8."""
    header = pc.replace_substring_regex(pa.array(names), _FORMULA, _AS_TEXT)
    yield codecs.BOM_UTF8
    for batch in chain([pa.record_batch([[name] for name in header.to_pylist()], names)], batches):
        options = pa.csv.WriteOptions(include_header=False)
        pa.csv.write_csv(batch, sink := pa.BufferOutputStream(), options)
        yield sink.getvalue().to_pybytes()


def for_parquet(rows: Rows) -> pa.RecordBatchReader:
    """Return the rows with distinct column names, in types that Parquet keeps exactly."""
    pairs = enumerate(zip(distinct(rows.names), rows.columns, strict=True), 1)
    items = (
        f"CAST(#{at} AS {_parquet_type(type_)}) AS {identifier(name)}"
        for at, (name, (_, type_)) in pairs
    )
    return rows.project(", ".join(items))


def _parquet_type(type_: SqlType) -> str:
    lacks_form = any(
        part.id in ("array", "interval", "union")
        or (part.id in ("struct", "tuple") and not part.children)
        for part in type_.walk()
    )
    return "VARCHAR" if lacks_form else for_other_clients(type_)


def as_parquet(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
    """Yield the chunks of a Parquet file as it is written."""
    with pa.parquet.ParquetWriter(sink := _DrainableBuffer(), schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
            yield sink.take()
    yield sink.take()


class _DrainableBuffer(io.BytesIO):
    """A file in memory, whose contents can be taken out while it is being written."""

    def take(self) -> bytes:
        data = self.getvalue()
        self.seek(0)
        self.truncate()
        return data


def _is_number(type_: SqlType) -> bool:
    space = sort_key_codec(type_)
    return space is not None and space.family in (TypeFamily.NUMBER, TypeFamily.FLOAT)
