"""Describes the files of an external table as cubes, from their footers alone.

Consecutive files that are read alike share a cube. They store no row ids: a row's id is the cube's
first id plus the row's position among the cube's files.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby

from skipstone.common.identifiers import fold_case, new_id
from skipstone.engine.cursor import EngineCursor
from skipstone.errors import NotSupportedError
from skipstone.interop.external.field_mapping import SourceField, converted, find
from skipstone.interop.external.file_schemas import FileSchemaCache
from skipstone.interop.external.footer_stats import stats_in
from skipstone.interop.external.listing import SourceFile
from skipstone.interop.parquet_footers import columns_with_unsafe_stats, without_statistics
from skipstone.model.schema.definitions import Column, Table
from skipstone.model.state.cube import ConstantColumn, Cube, DataFile, ExternalFileMapping
from skipstone.model.values.types import VARCHAR
from skipstone.model.values.zone_maps import UNKNOWN_STATS, ColumnStats, FieldId
from skipstone.sql.codegen.storage_encoding import encode, fill_value
from skipstone.sql.quoting import identifier
from skipstone.store.backend.external_files import FileInfo
from skipstone.table.format.column_stats import merge_column_stats, stats_of
from skipstone.table.format.manifest import RowGroupStats, write_manifest
from skipstone.write.lossless_cast import cast_unchanged

FILES_PER_CUBE = 64
"""The most files in a cube. One that loses a file loses its summaries, until the next refresh."""

_ALL_NULL = ColumnStats(None, None, has_nulls=True, has_values=False)


def checksum_of(file: SourceFile) -> int:
    """Return a checksum of a file's partition values, deleted rows and `times`.

    If any changes, the file counts as a new one.
    """
    said = ascii([*sorted(file.constants.items()), *file.times]).encode()
    return zlib.crc32(file.deleted.to_array(), zlib.crc32(said))


def empty_cube(table: Table, first_row: int, end_row: int) -> Cube:
    """Return a cube with no files, which stands for the row ids of files that are gone."""
    return Cube(
        new_id(), table.id, table.id, first_row, end_row, built_at=0, stores_ids=False, rows=0,
        bytes=0, files=0, blocks=0, column_stats={}, rows_written=0,
    )  # fmt: skip


class ExternalCubeBuilder:
    """Makes the cubes and manifests of some files of an external table.

    Args:
        wanted: The source's field for each of the table's columns.
        overriding: The columns whose partition value counts even where the file has the column.
    """

    def __init__(
        self,
        cursor: EngineCursor,
        schemas: FileSchemaCache,
        table: Table,
        wanted: Sequence[SourceField],
        overriding: frozenset[str],
    ) -> None:
        self._overriding = overriding
        self._cursor, self._schemas, self._table, self._wanted = cursor, schemas, table, wanted
        self._constant_stats = cache(self._stats_of_text)

    def cubes(self, files: Sequence[SourceFile], first_row: int) -> Iterator[Cube]:
        """Yield the cubes of those files that have rows, with ids from `first_row` on."""
        for start in range(0, len(files), FILES_PER_CUBE):
            some = files[start : start + FILES_PER_CUBE]
            infos = self._schemas.prefetched([each.info for each in some])
            filled = [f for f, info in zip(some, infos, strict=True) if self._schemas.rows(info)]
            for (_, unsafe, _), alike in groupby(filled, self._kind):
                yield (cube := self._cube(list(alike), unsafe, first_row))
                first_row = cube.end_row

    def _kind(self, file: SourceFile) -> tuple[int, frozenset[int], frozenset[str]]:
        """Return a key that is equal for files that can share a cube."""
        unsafe = columns_with_unsafe_stats(self._schemas.footer(file.info))
        fixed = self._overriding.intersection(file.constants)
        return id(self._schemas.schema_of(file.info)), unsafe, fixed

    def _cube(self, files: Sequence[SourceFile], unsafe: frozenset[int], first_row: int) -> Cube:
        """Return one cube of files that are alike, with the SQL that reads each column.

        `unsafe` has the positions of the files' columns whose statistics may be wrong.
        """
        schema = self._schemas.schema_of(files[0].info)
        positions = [find(wanted, schema.fields) for wanted in self._wanted]
        has_ids = any(each.locator.id is not None for each in schema.fields)
        if not has_ids and not any(wanted.locator.names for wanted in self._wanted):
            raise NotSupportedError(f'"{files[0].path}" has no field ids, and no name mapping.')
        keys = {fold_case(key) for each in files for key in each.constants}
        fixed = self._overriding.intersection(files[0].constants)
        pairs = zip(self._table.columns, positions, strict=True)
        positions = [None if column.name in fixed else at for column, at in pairs]
        items, constant = [], []
        for column, wanted, at in zip(self._table.columns, self._wanted, positions, strict=True):
            if at is None and fold_case(column.name) in keys:
                constant.append(column)
                continue
            value = fill_value(column)
            if at is not None:
                value = without_statistics(f"c{at}") if at in unsafe else f"c{at}"
                value = schema.value(at, value)
                value = encode(converted(value, wanted, schema.fields[at]), column.type)
            items.append(f"{value} AS {identifier(column.stored_name)}")
        data, blocks = [], list[RowGroupStats]()
        for number, file in enumerate(files):
            texts = {fold_case(key): value for key, value in file.constants.items()}
            values = {column: texts.get(fold_case(column.name)) for column in constant}
            constants = tuple(
                ConstantColumn(c.stored_name, c.type.text, v) for c, v in values.items()
            )
            modified, changed = file.info.modified, file.info.changed
            mapping = ExternalFileMapping(
                modified,
                len(schema.fields),
                ", ".join(items),
                constants,
                changed,
                schema.times.splits_int96,
            )
            rows = self._schemas.rows(file.info)
            data.append(DataFile(file.path, rows, file.info.size, 0, checksum_of(file), mapping))
            known = {c.id: self._constant_stats(c, text) for c, text in values.items()}
            blocks += self._blocks(file.info, number, positions, known, unsafe)
        rows = sum(each.rows for each in data)
        return replace(
            empty_cube(self._table, first_row, first_row + rows),
            rows=rows,
            rows_written=rows,
            bytes=sum(each.bytes for each in data),
            files=len(data),
            blocks=len(blocks),
            column_stats={
                column.id: merge_column_stats(block.column_stats[column.id] for block in blocks)
                for column in self._table.columns
            },
            manifest=write_manifest(data, blocks),
        )

    def _blocks(
        self,
        info: FileInfo,
        number: int,
        positions: Sequence[int | None],
        known: dict[int, ColumnStats],
        unsafe: frozenset[int],
    ) -> Iterator[RowGroupStats]:
        """Yield the statistics of each row group with rows, in the cube's file `number`.

        `positions` has each table column's position in the file, or None. `known` has, by column
        id, the statistics of the columns that a partition value fills.
        """
        footer, schema = self._schemas.footer(info), self._schemas.schema_of(info)
        for group in map(footer.row_group, range(footer.num_row_groups)):
            column_stats, sizes = dict[FieldId, ColumnStats](), dict[FieldId, int]()
            for column, at in zip(self._table.columns, positions, strict=True):
                column_stats[column.id] = known.get(column.id, _ALL_NULL)
                if at is not None:
                    chunks, stored = [*map(group.column, schema.chunks[at])], schema.fields[at].type
                    sizes[column.id] = sum(each.total_compressed_size for each in chunks)
                    found = stats_in(chunks, group.num_rows, stored, column.type)
                    is_safe = at not in unsafe and at not in dict(schema.times.types)
                    column_stats[column.id] = found if is_safe else UNKNOWN_STATS
            if group.num_rows:
                yield RowGroupStats(number, group.num_rows, column_stats, sizes)

    def _stats_of_text(self, column: Column, text: str | None) -> ColumnStats:
        """Return the statistics of a column that has one partition value in every row."""
        # A folder's name may have to fit the type that the column has in other files.
        value = "text" if self._schemas.has_schema else cast_unchanged("text", VARCHAR, column)
        given = "SELECT CAST(? AS VARCHAR) AS text"
        values = self._cursor.arrow(
            f"SELECT CAST({value} AS {column.type.text}) FROM ({given})", [text]
        )
        return stats_of(values.column(0), column.type)
