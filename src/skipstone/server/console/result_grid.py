"""Rows as text, for a page and for a download. DuckDB words the values."""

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
from skipstone.model.values.sort_keys import TypeFamily, key_space
from skipstone.model.values.types import SqlType
from skipstone.server.session import ServerSession
from skipstone.sql.codegen.exports import for_other_clients
from skipstone.sql.quoting import identifier, literal

_MAX_CELLS = 20_000
_LONGEST_CELL = 500
_FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r\n])"  # noqa: RUF001
_AS_TEXT = r"'\1"
PAGES = "pages"
"""The scope of their own statements, apart from any transaction of the worksheet."""


@dataclass(frozen=True)
class Grid:
    names: list[str]
    types: list[str]
    are_numbers: list[bool]
    rows: list[Row]
    has_more: bool

    @staticmethod
    def of(rows: Rows, count: int) -> Grid:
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


def records(
    visit: ServerSession, sql: str, count: int | None = None, notices: list[str] | None = None
) -> list[dict[str, Any]]:
    """Of a statement that a page needs. Its warnings are added to the `notices`."""
    with visit.working() as request:
        rows = visit.backend.sql(visit.scope([PAGES]), sql, None).rows
        if notices is not None:
            notices += request.notices
        return (
            [dict(zip(rows.names, row, strict=True)) for row in rows.tuples(0, count)]
            if rows
            else []
        )


def for_spreadsheets(rows: Rows) -> pa.RecordBatchReader:
    """Text that would be taken for a formula gets an apostrophe before it."""
    items = (
        f"CAST(#{at} AS VARCHAR)"
        if _is_number(type_)
        else f"regexp_replace(CAST(#{at} AS VARCHAR), {literal(_FORMULA)}, {literal(_AS_TEXT)})"
        for at, (_, type_) in enumerate(rows.columns, 1)
    )
    return rows.through(", ".join(items))


def as_csv(names: list[str], batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
    """With the mark by which Excel knows UTF-8."""
    header = pc.replace_substring_regex(pa.array(names), _FORMULA, _AS_TEXT)
    yield codecs.BOM_UTF8
    for batch in chain([pa.record_batch([[name] for name in header.to_pylist()], names)], batches):
        options = pa.csv.WriteOptions(include_header=False)
        pa.csv.write_csv(batch, sink := pa.BufferOutputStream(), options)
        yield sink.getvalue().to_pybytes()


def for_parquet(rows: Rows) -> pa.RecordBatchReader:
    """In types that Parquet keeps exactly."""
    pairs = enumerate(zip(distinct(rows.names), rows.columns, strict=True), 1)
    items = (
        f"CAST(#{at} AS {_parquet_type(type_)}) AS {identifier(name)}"
        for at, (name, (_, type_)) in pairs
    )
    return rows.through(", ".join(items))


def _parquet_type(type_: SqlType) -> str:
    lacks_form = any(
        part.id in ("array", "interval", "union")
        or (part.id in ("struct", "tuple") and not part.children)
        for part in type_.walk()
    )
    return "VARCHAR" if lacks_form else for_other_clients(type_)


def as_parquet(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
    with pa.parquet.ParquetWriter(sink := _Pipe(), schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
            yield sink.take()
    yield sink.take()


class _Pipe(io.BytesIO):
    def take(self) -> bytes:
        data = self.getvalue()
        self.seek(0)
        self.truncate()
        return data


def _is_number(type_: SqlType) -> bool:
    space = key_space(type_)
    return space is not None and space.family in (TypeFamily.NUMBER, TypeFamily.FLOAT)
