"""The columns of a source, and what each of its files has of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from skipstone.engine.link import Link
from skipstone.errors import NotSupportedError, OperationalError
from skipstone.interop.external.fields import Field, field_of, own_key
from skipstone.interop.external.listing import Listing, SourceFile, explained
from skipstone.interop.looks import Looks, survey
from skipstone.interop.parquet_footers import check_decimals, schema_text
from skipstone.interop.parquet_reading import read_parquet
from skipstone.interop.text_types import keeps_folders_apart, plain_type
from skipstone.model.definitions import Column
from skipstone.model.names import fold
from skipstone.model.types import VARCHAR
from skipstone.sql.quoting import identifier
from skipstone.store.outside import Entry, Outside, side_by_side
from skipstone.table.footers import chunk_count
from skipstone.write.lossless import cast_unchanged

_KEPT_FOOTERS = 256


class Shape(NamedTuple):
    """The columns of some files, each with the numbers of its chunks."""

    fields: Sequence[Field]
    chunks: Sequence[range]


class Shapes:
    """DuckDB is asked once for all the files that have one schema."""

    def __init__(self, link: Link, outside: Outside) -> None:
        self._link, self._outside = link, outside
        self._known: dict[str, Shape] = {}
        self.footer = lru_cache(_KEPT_FOOTERS)(partial(_footer, outside))

    def fetched(self, entries: Sequence[Entry]) -> Iterator[Entry]:
        """The same, with their footers read some at a time."""
        for start in range(0, len(entries), _KEPT_FOOTERS // 2):
            some = entries[start : start + _KEPT_FOOTERS // 2]
            side_by_side(self.footer, some, some[0].path)
            yield from some

    def rows(self, entry: Entry) -> int:
        """Some writers leave the file's total at 0."""
        footer = self.footer(entry)
        return sum(footer.row_group(at).num_rows for at in range(footer.num_row_groups))

    def of(self, entry: Entry) -> Shape:
        footer = self.footer(entry)
        if (text := schema_text(footer)) not in self._known:
            check_decimals(text, entry.path)
            with explained(entry.path, self._outside):
                arrow = footer.schema.to_arrow_schema()
            columns = self._link.columns(f"FROM {read_parquet([self._outside.url(entry)])}") or []
            fields, chunks, at = [], [], 0
            for column, field in zip(columns, arrow, strict=True):
                fields.append(field_of(*column, field, own_key))
                chunks.append(range(at, at := at + chunk_count(field.type)))
            self._known[text] = Shape(fields, chunks)
        return self._known[text]

    def wanted(self, listing: Listing, entries: Sequence[Entry]) -> list[Field]:
        """The source's columns. `entries` are files that between them have every schema."""
        link = self._link
        if listing.schema is not None:
            loan = link.lend(listing.schema.empty_table())
            pairs = zip(link.columns(f"FROM {loan.name}") or [], listing.schema, strict=True)
            return [field_of(*column, field, listing.key_of) for column, field in pairs]
        examples = {id(self.of(each)): self._outside.url(each) for each in self.fetched(entries)}
        if not examples:
            return []
        columns = link.columns(f"FROM {read_parquet(examples.values())}") or []
        _check_zones([each for each in self._known.values() if id(each) in examples])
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
        if looks & (Looks.MISSING | Looks.EMPTY) or not (type_ := plain_type(looks)):
            return "VARCHAR"
        column = Column(0, key, key, self._link.type_named(type_))
        typed = cast_unchanged(identifier(key), VARCHAR, column)
        return type_ if keeps_folders_apart(self._link, key, values, typed) else "VARCHAR"


def _check_zones(shapes: Sequence[Shape]) -> None:
    """A time with no zone would mean another instant to each reader."""
    are_zoned: dict[str, bool] = {}
    for field in (each for shape in shapes for each in shape.fields):
        if field.type.id.startswith("timestamp"):
            is_zoned = "zone" in field.type.id or "tz" in field.type.id
            if are_zoned.setdefault(fold(field.name), is_zoned) != is_zoned:
                raise NotSupportedError(
                    f'Column "{field.name}" has a time zone in some files, and none in others.'
                )


def _footer(outside: Outside, entry: Entry) -> Any:
    try:
        with outside.reader(entry) as opened:
            return pq.ParquetFile(opened, pre_buffer=False).metadata
    except (OSError, pa.ArrowException) as error:
        raise OperationalError(f'Cannot read "{entry.path}" as Parquet: {error}') from None
