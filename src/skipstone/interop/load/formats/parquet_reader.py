"""Reads Parquet files for a load.

Their columns have types already, so only those of `key=value` folders are inferred.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import Columns, EngineCursor
from skipstone.errors import NotSupportedError
from skipstone.interop.load.formats.base import FormatReader
from skipstone.interop.load.input_files import InputFile
from skipstone.interop.pandas_metadata import check_pandas_metadata
from skipstone.interop.parquet_footers import (
    check_decimals,
    columns_with_unsafe_stats,
    schema_text,
    without_statistics,
)
from skipstone.interop.parquet_times import TimeColumns, time_columns
from skipstone.model.schema.definitions import Column
from skipstone.model.values.types import SqlType
from skipstone.sql.quoting import exact_path, identifier, literal_list
from skipstone.store.backend.external_files import in_parallel, is_remote
from skipstone.table.format.read_sql import foreign_options
from skipstone.write.lossless_cast import cast_unchanged, part_targets


class _Kind(NamedTuple):
    """What decides how a file is read. Consecutive files of one kind share a read_parquet.

    `doubtful` has the positions of the columns whose statistics may be wrong.
    """

    schema: str
    doubtful: frozenset[int]
    times: TimeColumns = TimeColumns()

    def call(self, paths: Iterable[str]) -> str:
        return read_parquet(paths, by_name=False, splits_int96=self.times.splits_int96)


def read_parquet(paths: Iterable[str], by_name: bool = True, splits_int96: bool = False) -> str:
    """Return SQL that reads exactly these files, with no columns from their folders."""
    options = (
        f"union_by_name = {by_name}, hive_partitioning = false, {foreign_options(splits_int96)}"
    )
    return f"read_parquet({literal_list(map(exact_path, paths))}, {options})"


class ParquetReader(FormatReader):
    """The reader of Parquet files, which may differ in their columns and types.

    Each column gets the type that is common to all the files, and a value that this type would
    change is an error.
    """

    def inspect_files(self) -> None:
        kinds = in_parallel(_kind_of, self.inputs, self.inputs[0].name)
        self._kinds = {each.path: kind for each, kind in zip(self.inputs, kinds, strict=True)}

    def bare_call(self) -> str | None:
        """Return a plain call of read_parquet, if that gives the same rows.

        Such a call keeps DuckDB's hidden columns, such as `filename`.
        """
        kind, *others = set(self._kinds.values())
        is_plain = not (others or kind.doubtful or kind.times.types)
        is_plain &= not any(each.partition for each in self.inputs)
        if not is_plain or any(is_remote(each.name) for each in self.inputs):
            return None  # for one in S3, `filename` would be a URL of Skipstone's own
        return kind.call(self._kinds)

    def _own_columns(self, cursor: EngineCursor) -> Columns:
        common = self._common_columns(cursor)
        if len(self._columns_of) > 1:
            check_zones([each for own in self._columns_of.values() for each in own], common)
        return common

    def _common_columns(self, cursor: EngineCursor) -> Columns:
        examples = {kind: path for path, kind in self._kinds.items()}
        self._stored_columns = {
            kind: cursor.columns(f"FROM {kind.call([path])}") or []
            for kind, path in examples.items()
        }
        self._columns_of = dict(self._stored_columns)
        if not any(kind.times.types for kind in examples):
            return cursor.columns(f"FROM {read_parquet(examples.values())}") or []
        queries = []
        for kind, path in examples.items():
            names = [name for name, _ in self._stored_columns[kind]]
            items = (
                f"{self._own_value(kind, at)} AS {identifier(n)}" for at, n in enumerate(names)
            )
            aliases = ", ".join(f"c{at}" for at in range(len(names)))
            queries.append(f"SELECT {', '.join(items)} FROM {kind.call([path])} AS f({aliases})")
            self._columns_of[kind] = cursor.columns(queries[-1]) or []
        return cursor.columns(" UNION ALL BY NAME ".join(queries)) or []

    def _own_value(self, kind: _Kind, at: int) -> str:
        """Return SQL for a column in its file's own type, with its times converted."""
        value = without_statistics(f"c{at}") if at in kind.doubtful else f"c{at}"
        name, type_ = self._stored_columns[kind][at]
        return kind.times.value(at, value, type_, name)

    def _calls(
        self, cursor: EngineCursor, inputs: Sequence[InputFile]
    ) -> Iterator[tuple[str, Sequence[str], Sequence[InputFile]]]:
        for kind, group in groupby(inputs, lambda each: self._kinds[each.path]):
            alike, names = list(group), [name for name, _ in self._columns_of[kind]]
            yield kind.call(each.path for each in alike), names, alike

    def _value(self, inputs: Sequence[InputFile], at: int) -> str:
        """Return SQL for a file's column, checked against the files' common type."""
        kind = self._kinds[inputs[0].path]
        name, type_ = self._columns_of[kind][at]
        value = self._own_value(kind, at)
        if len(self._columns_of) == 1:
            return value
        common = next(each for own, each in self.columns if fold_case(own) == fold_case(name))
        file = f"{literal_list(each.name for each in inputs)}[CAST(file_index AS BIGINT) + 1]"
        place = f"""format('"{{}}", row {{}}: ', {file}, file_row_number + 1)"""
        return cast_unchanged(value, type_, Column(0, name, name, common), place)


def check_zones(stored: Columns, common: Columns) -> None:
    """Refuse files whose `stored` columns would gain or lose a time zone in the `common` ones."""
    types = {fold_case(name): type_ for name, type_ in common}
    for name, type_ in stored:
        _check_zones(name, type_, types.get(fold_case(name), type_))


def _check_zones(column: str, stored: SqlType, common: SqlType) -> None:
    """Refuse a cast to or from a zoned time, whose result would depend on the session."""
    if stored.id != "null" and _is_zoned(stored) != _is_zoned(common):
        raise NotSupportedError(
            f'Column "{column}" has a time zone in some files, and none in others.'
        )
    targets = part_targets(stored, common) or [common] * len(stored.children)
    for (_, child), target in zip(stored.children, targets, strict=True):
        _check_zones(column, child, target or child)


def _is_zoned(type_: SqlType) -> bool:
    return type_.id.startswith("timestamp") and ("zone" in type_.id or "tz" in type_.id)


def _kind_of(source: InputFile) -> _Kind:
    with source.open() as file, suppress(pa.ArrowException, OSError):
        try:
            opened = pq.ParquetFile(file, pre_buffer=False)
        except pa.ArrowNotImplementedError as error:
            if "more than 64 bits" not in str(error):
                raise
            raise NotSupportedError(  # DuckDB would read their bytes as a BLOB
                f'"{source.name}" has integers of 128 bits, for which Parquet has no type. Read it '
                "with Polars, and give the frame to db.write."
            ) from None
        footer = opened.metadata
        check_decimals(schema := schema_text(footer), source.name)
        check_pandas_metadata(
            opened.schema_arrow, f'"{source.name}"', lambda name: opened.read([name])[name]
        )
        times = time_columns(footer, source.open, source.name)
        return _Kind(schema, columns_with_unsafe_stats(footer), times)
    return _Kind(source.path, frozenset())  # DuckDB reads it, or says what is wrong
