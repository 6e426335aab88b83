"""Reads the schemas of an external table's files, and derives the table's columns.

A Delta or Iceberg table declares its columns. A folder of Parquet files has all the columns of its
files, with the types that a load would give them, and one for each key of its `key=value` folders.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import Columns, EngineCursor
from skipstone.errors import OperationalError
from skipstone.interop.external.field_mapping import SourceField, field_of, own_locator
from skipstone.interop.external.listing import Listing, SourceFile, translate_errors
from skipstone.interop.load.column_types import keeps_folders_apart, plain_type
from skipstone.interop.load.formats.parquet_reader import check_zones, read_parquet
from skipstone.interop.load.inference.numbers import PLAIN_NUMBERS
from skipstone.interop.load.inference.value_profile import ABSENT, ValueKinds, profile_columns
from skipstone.interop.parquet_footers import check_decimals, schema_text
from skipstone.interop.parquet_times import TimeColumns, time_columns
from skipstone.model.schema.definitions import Column
from skipstone.model.values.types import VARCHAR, SqlType
from skipstone.sql.quoting import identifier
from skipstone.store.backend.external_files import ExternalFiles, FileInfo, in_parallel
from skipstone.table.format.footers import chunk_count
from skipstone.table.schema_change import without_null_types
from skipstone.write.lossless_cast import cast_unchanged

_KEPT_FOOTERS = 256


class FileSchema(NamedTuple):
    """The columns of some Parquet files.

    Attributes:
        chunks: For each field, the numbers of its column chunks in a row group.
        stored_types: The types in which DuckDB reads the fields, before `times` converts them.
    """

    fields: Sequence[SourceField]
    chunks: Sequence[range]
    stored_types: Sequence[SqlType]
    times: TimeColumns

    def value(self, at: int, stored: str) -> str:
        """Return SQL for a field's value. `stored` is SQL for what DuckDB reads."""
        return self.times.value(at, stored, self.stored_types[at], self.fields[at].name)


class FileSchemaCache:
    """Reads footers, and asks DuckDB once for all the files that have one schema.

    `has_schema` says whether the source declares its columns' types, as Delta and Iceberg do.
    """

    def __init__(
        self, cursor: EngineCursor, external_files: ExternalFiles, has_schema: bool
    ) -> None:
        self._cursor, self._external_files, self.has_schema = cursor, external_files, has_schema
        self._known: dict[tuple[str, TimeColumns], FileSchema] = {}
        self.footer = lru_cache(_KEPT_FOOTERS)(partial(_footer, external_files))
        self._times: dict[FileInfo, TimeColumns] = {}

    def prefetched(self, entries: Sequence[FileInfo]) -> Iterator[FileInfo]:
        """Yield the same files, with their footers read in parallel ahead of use."""
        for start in range(0, len(entries), _KEPT_FOOTERS // 2):
            some = entries[start : start + _KEPT_FOOTERS // 2]
            in_parallel(self.footer, some, some[0].path)
            yield from some

    def rows(self, entry: FileInfo) -> int:
        """Return a file's number of rows. Some writers leave the footer's total at 0."""
        footer = self.footer(entry)
        return sum(footer.row_group(at).num_rows for at in range(footer.num_row_groups))

    def schema_of(self, entry: FileInfo) -> FileSchema:
        footer = self.footer(entry)
        with translate_errors(entry.path, self._external_files):
            arrow = footer.schema.to_arrow_schema()
        times = TimeColumns() if self.has_schema else self._time_columns(entry)
        key = (text := schema_text(footer)), times
        if key not in self._known:
            check_decimals(text, entry.path)
            call = read_parquet([self._external_files.url(entry)], splits_int96=times.splits_int96)
            columns = self._cursor.columns(f"FROM {call}") or []
            types = [type_ for _, type_ in columns]
            for at, _ in times.types:
                value = times.value(at, f"CAST(NULL AS {types[at].text})", types[at], "")
                [(_, type_)] = self._cursor.columns(f"SELECT {value}") or []
                columns[at] = columns[at][0], type_
            fields, chunks, at = [], [], 0
            for column, field in zip(columns, arrow, strict=True):
                fields.append(field_of(*column, field, own_locator))
                chunks.append(range(at, at := at + chunk_count(field.type)))
            self._known[key] = FileSchema(fields, chunks, types, times)
        return self._known[key]

    def source_columns(self, listing: Listing, entries: Sequence[FileInfo]) -> list[SourceField]:
        """Return the source's columns. `entries` must have a file of each schema."""
        cursor = self._cursor
        if listing.schema is not None:
            registered = cursor.register(listing.schema.empty_table())
            pairs = zip(
                cursor.columns(f"FROM {registered.name}") or [], listing.schema, strict=True
            )
            return [field_of(*column, field, listing.locator_of) for column, field in pairs]
        examples = {id(self.schema_of(each)): each for each in self.prefetched(entries)}
        if not examples:
            return []
        columns = self._common_columns(list(examples.values()))
        keys = {fold_case(key): key for file in listing.files for key in file.constants}
        for name, _ in columns:
            keys.pop(fold_case(name), None)
        for key in keys.values():
            type_ = self._partition_type(key, listing.files)
            columns += cursor.columns(f"SELECT CAST(NULL AS {type_}) AS {identifier(key)}") or []
        return [field_of(*column, None, listing.locator_of) for column in columns]

    def _time_columns(self, entry: FileInfo) -> TimeColumns:
        if entry not in self._times:
            with translate_errors(entry.path, self._external_files):
                open_file = partial(self._external_files.reader, entry)
                self._times[entry] = time_columns(self.footer(entry), open_file, entry.path)
        return self._times[entry]

    def _common_columns(self, examples: Sequence[FileInfo]) -> Columns:
        """Return the columns of all these files, with the types of a load."""
        urls, schemas = (
            list(map(self._external_files.url, examples)),
            list(map(self.schema_of, examples)),
        )
        query = f"FROM {read_parquet(urls)}"
        if any(schema.times.types for schema in schemas):
            query = " UNION ALL BY NAME ".join(map(_query, urls, schemas))
        columns = self._cursor.columns(query) or []
        check_zones(
            [(each.name, each.type) for schema in schemas for each in schema.fields], columns
        )
        return [(name, without_null_types(type_)) for name, type_ in columns]

    def _partition_type(self, key: str, files: Sequence[SourceFile]) -> str:
        """Return the type of a `key=value` column.

        It is the type that a load gives if a cast alone reads the values, and otherwise text.
        """
        values = {
            v for each in files for k, v in each.constants.items() if fold_case(k) == fold_case(key)
        }
        registered = self._cursor.register(pa.table({"value": pa.array(values, pa.string())}))
        kinds = profile_columns(self._cursor, f"FROM {registered.name}", {key: "value"})[key].kinds
        is_number = kinds not in ABSENT and kinds in PLAIN_NUMBERS
        type_ = plain_type(kinds) or (is_number and "DOUBLE")
        if kinds & (ValueKinds.MISSING | ValueKinds.EMPTY) or not type_:
            return "VARCHAR"
        column = Column(0, key, key, self._cursor.type_named(type_))
        typed = f"CAST({cast_unchanged(identifier(key), VARCHAR, column)} AS {type_})"
        return type_ if keeps_folders_apart(self._cursor, key, values, typed) else "VARCHAR"


def _query(url: str, schema: FileSchema) -> str:
    """Return a query of one file, with its times converted."""
    aliases = [f"c{at}" for at in range(len(schema.fields))]
    items = (
        f"{schema.value(at, aliases[at])} AS {identifier(field.name)}"
        for at, field in enumerate(schema.fields)
    )
    call = read_parquet([url], splits_int96=schema.times.splits_int96)
    return f"SELECT {', '.join(items)} FROM {call} AS file({', '.join(aliases)})"


def _footer(external_files: ExternalFiles, entry: FileInfo) -> Any:
    try:
        with external_files.reader(entry) as opened:
            return pq.ParquetFile(opened, pre_buffer=False).metadata
    except (OSError, pa.ArrowException) as error:
        raise OperationalError(f'Cannot read "{entry.path}" as Parquet: {error}') from None
