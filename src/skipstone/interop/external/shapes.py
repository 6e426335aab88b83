"""The columns of a source, and what each of its files has of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from skipstone.engine.link import Link
from skipstone.errors import OperationalError
from skipstone.interop.external.fields import Field, field_of, own_key
from skipstone.interop.external.listing import Listing, SourceFile, explained
from skipstone.interop.looks import Looks, survey
from skipstone.interop.parquet_reading import read_parquet
from skipstone.interop.text_types import plain_type
from skipstone.model.names import fold
from skipstone.sql.quoting import identifier
from skipstone.table.footers import chunk_count

_KEPT_FOOTERS = 256


class Shape(NamedTuple):
    """The columns of some files, each with the numbers of its chunks."""

    fields: Sequence[Field]
    chunks: Sequence[range]


class Shapes:
    """DuckDB is asked once for all the files that have one schema."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._known: dict[str, Shape] = {}
        self.footer = lru_cache(_KEPT_FOOTERS)(_footer)

    def of(self, path: str) -> Shape:
        footer = self.footer(path)
        # Its first line is an address. A writer's own notes may make a column a geometry.
        text = f"{str(footer.schema).partition(chr(10))[2]}{b'geo' in (footer.metadata or {})}"
        if text not in self._known:
            with explained(path):
                arrow = footer.schema.to_arrow_schema()
            columns = self._link.columns(f"FROM {read_parquet([path])}") or []
            fields, chunks, at = [], [], 0
            for column, field in zip(columns, arrow, strict=True):
                fields.append(field_of(*column, field, own_key))
                chunks.append(range(at, at := at + chunk_count(field.type)))
            self._known[text] = Shape(fields, chunks)
        return self._known[text]

    def wanted(self, listing: Listing, paths: Iterable[str]) -> list[Field]:
        """The source's columns. `paths` are files that between them have every schema."""
        link = self._link
        if listing.schema is not None:
            loan = link.lend(listing.schema.empty_table())
            pairs = zip(link.columns(f"FROM {loan.name}") or [], listing.schema, strict=True)
            return [field_of(*column, field, listing.key_of) for column, field in pairs]
        examples = {id(self.of(path)): path for path in paths}
        if not examples:
            return []
        columns = link.columns(f"FROM {read_parquet(examples.values())}") or []
        keys = {fold(key): key for file in listing.files for key in file.constants}
        for name, _ in columns:
            keys.pop(fold(name), None)
        for key in keys.values():
            type_ = self._partition_type(key, listing.files)
            columns += link.columns(f"SELECT CAST(NULL AS {type_}) AS {identifier(key)}") or []
        return [field_of(*column, None, listing.key_of) for column in columns]

    def _partition_type(self, key: str, files: Sequence[SourceFile]) -> str:
        values = {v for each in files for k, v in each.constants.items() if fold(k) == fold(key)}
        loan = self._link.lend(pa.table({"value": pa.array(values, pa.string())}))
        looks = survey(self._link, f"FROM {loan.name}", {key: "value"})[key]
        return (not looks & (Looks.MISSING | Looks.EMPTY) and plain_type(looks)) or "VARCHAR"


def _footer(path: str) -> Any:
    try:
        with pa.OSFile(path) as opened:
            return pq.ParquetFile(opened, pre_buffer=False).metadata
    except (OSError, pa.ArrowException) as error:
        raise OperationalError(f'Cannot read "{path}" as Parquet: {error}') from None
