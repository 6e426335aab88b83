"""The loader behind `FROM 'file'`, COPY FROM, `db.load` and `skipstone load`.

It turns files into a query whose rows have the files' values unchanged, or it raises an error that
names the file, the line and the cause.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from skipstone.common.formatting import counted
from skipstone.engine.cursor import Columns, EngineCursor
from skipstone.engine.search_paths import resolve_in_search_path
from skipstone.errors import DataError, IntegrityError, ProgrammingError, did_you_mean
from skipstone.interop import paths
from skipstone.interop.load import input_files
from skipstone.interop.load.column_matching import column_for
from skipstone.interop.load.column_types import Conversions, TextColumns
from skipstone.interop.load.formats.base import FormatReader
from skipstone.interop.load.formats.csv_reader import CsvReader
from skipstone.interop.load.formats.json_reader import JsonReader
from skipstone.interop.load.formats.parquet_reader import ParquetReader
from skipstone.interop.load.formats.workbook_reader import WorkbookReader
from skipstone.interop.load.inference.value_profile import ValueKinds
from skipstone.interop.load.input_files import InputFile
from skipstone.interop.load.options import FileOptions, how_to_give
from skipstone.interop.load.rejects import CAUSE, ROW, RejectHandler
from skipstone.model.schema.definitions import Column
from skipstone.model.values.types import SqlType
from skipstone.read.shadow_catalog_sync import FileItem
from skipstone.sql.codegen.exports import TEXT_TYPES
from skipstone.sql.quoting import identifier, literal
from skipstone.store.config import StorageContext
from skipstone.store.temp_files import TempFiles
from skipstone.write.lossless_cast import fits, misfit_message

_log = logging.getLogger("skipstone")
_READERS: dict[str, type[FormatReader]] = {
    **dict.fromkeys(("csv", "tsv"), CsvReader),
    **dict.fromkeys(("json", "jsonl", "ndjson"), JsonReader),
    "parquet": ParquetReader,
    "xlsx": WorkbookReader,
}


@contextmanager
def read_file(
    storage: StorageContext, cursor: EngineCursor, path: str, must_exist: bool
) -> Iterator[FileItem]:
    """Yield the SQL that reads a path in FROM, which can run until the `with` ends.

    The SQL is empty if there is no such file, unless it `must_exist`.
    """
    found = resolve_in_search_path(cursor, path)
    if not must_exist and not paths.exists(storage.external_files, found[0]):
        yield FileItem("", is_copied=False)
        return
    with TempFiles(storage) as temp_files:
        sql = FileLoader(
            cursor, input_files.find(found, FileOptions(), temp_files), FileOptions()
        ).item()
        yield FileItem(sql, temp_files.is_used)


class FileLoader:
    """Builds the queries that read some files of one format.

    The queries can run for as long as the inputs' temporary files last.
    """

    def __init__(
        self, cursor: EngineCursor, found: Sequence[InputFile], options: FileOptions
    ) -> None:
        kinds = {_READERS[each.format]: each for each in found}
        if len(kinds) > 1:
            first, second, *_ = (f'"{each.name}" is {each.format}' for each in kinds.values())
            raise ProgrammingError(f"One load takes one format, but {first} and {second}.")
        if options.sheet is not None and WorkbookReader not in kinds:
            raise ProgrammingError(f'"{found[0].name}" is not a workbook, so it has no sheets.')
        self._new_reader = partial(kinds.popitem()[0], found, options)
        self._cursor, self._options = cursor, options

    def item(self) -> str:
        """Return an item of FROM with the files' rows."""
        if isinstance(reader := self._new_reader(()), ParquetReader):
            reader.inspect_files()
            if call := reader.bare_call():
                return call
        return f"({self.query()})"

    def query(self) -> str:
        """Return a query of the files' rows, with types that fit all their values."""
        reader, rejects, text = self._profile((), lambda _: {})
        conversions = text.inferred_conversions(list(text.kinds))
        if self._options.rejects:
            rejects.write_rejects(None)
        return text.converted(self._rows(reader, text), _names(reader, text), conversions)

    def other_columns(self, columns: Sequence[Column]) -> Columns:
        """Return the files' columns that are not among these, for `add_columns`.

        A column that holds structs is returned too, since the files may have more fields for it.
        """
        nested = [each for each in columns if each.type.has_structs]
        reader, _, text = self._profile(columns, partial(_types, columns, False))
        names = [name for name in _names(reader, text) if not column_for(name, columns)]
        found = self._guessed(reader, text, names) if names and reader.has_names else []
        if nested and not isinstance(reader, CsvReader):
            if not isinstance(reader, JsonReader):  # whose structs have the new fields already
                expected = [each for each in columns if each not in nested]
                reader, _, _ = self._profile(expected, partial(_types, columns, False))
            matches = ((column_for(name, columns), type_) for name, type_ in reader.columns)
            found += [(each.name, type_) for each, type_ in matches if each and each in nested]
        return found

    def _guessed(self, reader: FormatReader, text: TextColumns, names: Sequence[str]) -> Columns:
        """Return the inferred types of these columns."""
        conversions = text.inferred_conversions([name for name in names if name in text.kinds])
        rows = reader.rows(self._cursor, reader.inputs)
        return self._cursor.columns(text.converted(rows, names, conversions)) or []

    @contextmanager
    def query_for(self, columns: Sequence[Column], names_may_differ: bool) -> Iterator[str]:
        """Yield a query of the files' rows for these columns, under their names.

        If the caller fails on a value, the error is raised again with its file and line.

        Args:
            names_may_differ: Match by position if the files have none of the names, as COPY does.
        """
        types = partial(_types, columns, names_may_differ)
        reader, rejects, text = self._profile(columns, types)
        targets = _targets(reader, _names(reader, text), columns, names_may_differ)
        conversions = text.target_conversions()
        if names_may_differ and _has_unmarked_nulls(reader, list(targets.values())):
            reader.skips_empty_rows = False
        checked = partial(_checked, reader, text, targets, conversions)
        rows = self._rows(reader, text)

        def causes(numbered: str) -> str:
            found = checked(_filled(reader, text, numbered), [ROW])
            return f'SELECT "{ROW}", "{CAUSE}" FROM ({found}) WHERE "{CAUSE}" IS NOT NULL'

        if self._options.rejects:
            rejects.write_rejects(causes)
            rows = f'FROM ({checked(rows, [])}) WHERE "{CAUSE}" IS NULL'
        else:
            rows = text.converted(rows, list(targets), conversions)
        items = (f"{identifier(name)} AS {identifier(c.name)}" for name, c in targets.items())
        try:
            yield f"SELECT {', '.join(items)} FROM ({rows})"
        except (DataError, IntegrityError) as error:
            if not self._cursor.in_transaction:  # which the failure has ended
                rejects.raise_first(causes, type(error))
            raise

    def _rows(self, reader: FormatReader, text: TextColumns) -> str:
        """Return a query of the unconverted rows, and warn of empty ones that it leaves out."""
        rows = reader.rows(self._cursor, reader.inputs)
        if is_empty := _emptiness(reader, text):
            [(count,)] = self._cursor.run(f"SELECT count(*) FROM ({rows}) WHERE {is_empty}")
            if count:
                _log.warning(
                    "Left out %s of only delimiters. To load them as NULLs, give %s.",
                    counted(count, "line"),
                    how_to_give("keep_empty_rows"),
                )
        return _filled(reader, text, rows)

    def _profile(
        self, columns: Sequence[Column], types: Callable[[FormatReader], Mapping[str, SqlType]]
    ) -> tuple[FormatReader, RejectHandler, TextColumns]:
        """Read the files once, and drop their malformed lines if that is allowed."""
        cursor, reader = self._cursor, self._new_reader(columns)
        rejects = RejectHandler(cursor, reader)
        reader.inspect_files()
        while True:
            try:
                reader.describe(cursor)
                return reader, rejects, TextColumns(cursor, reader, types(reader))
            except DataError:
                if cursor.in_transaction or not rejects.drop_malformed():
                    raise


def _names(reader: FormatReader, text: TextColumns) -> list[str]:
    """Return the names of the columns, without any that has neither a name nor a value.

    Spreadsheets save such columns.
    """
    return [
        name
        for name, _ in reader.columns
        if not (name in reader.unnamed and text.kinds[name] in ValueKinds.NULL | ValueKinds.EMPTY)
    ]


def _has_unmarked_nulls(reader: FormatReader, columns: Sequence[Column]) -> bool:
    """Whether COPY TO would have written a row of NULLs as a line of bare delimiters."""
    if any(column.not_null for column in columns):
        return False
    is_partitioned = any(each.partition for each in reader.inputs)
    are_texts = all(column.type.id in TEXT_TYPES for column in columns)
    return are_texts or is_partitioned or reader.options.quote == ""


def _emptiness(reader: FormatReader, text: TextColumns) -> str | None:
    """Return the SQL test for a line of only delimiters, if the files may have any to skip."""
    if not (reader.skips_empty_rows and text.may_have_empty_rows):
        return None
    names = [f"CAST({identifier(name)} AS VARCHAR)" for name in reader.file_column_names]
    is_bare = f"coalesce({', '.join(names)}) IS NULL"
    # One "" among bare fields is how COPY TO marks a row of NULLs.
    are_quoted = " AND ".join(f"{name} IS NOT DISTINCT FROM ''" for name in names)
    return f"{is_bare} OR ({are_quoted})" if reader.quotes_all else is_bare


def _filled(reader: FormatReader, text: TextColumns, rows: str) -> str:
    """Return the query `rows` without the lines of only delimiters that are to be skipped."""
    is_empty = _emptiness(reader, text)
    return f"FROM ({rows}) WHERE NOT ({is_empty})" if is_empty else rows


def _matches(
    reader: FormatReader, names: Sequence[str], columns: Sequence[Column], names_may_differ: bool
) -> dict[str, Column | None]:
    """Return the table's column for each of the files' names, or None where it has none.

    As in DuckDB, COPY may match by position. Here it does so if the file has none of the table's
    names.
    """
    found = {name: column_for(name, columns) for name in names}
    own = [name for name in names if name in reader.file_column_names]
    may_differ = names_may_differ and not isinstance(reader, JsonReader)
    if reader.has_names and not (may_differ and not any(found[name] for name in own)):
        return found
    in_folders = [found[name] for name in names if name not in own]
    rest = [column for column in columns if column not in in_folders]
    return found | dict.fromkeys(own) | dict(zip(own, rest, strict=False))


def _types(
    columns: Sequence[Column], names_may_differ: bool, reader: FormatReader
) -> dict[str, SqlType]:
    """Return the type of the table's column for each of the files' names that has one."""
    found = _matches(reader, [name for name, _ in reader.columns], columns, names_may_differ)
    return {name: column.type for name, column in found.items() if column}


def _targets(
    reader: FormatReader, names: Sequence[str], columns: Sequence[Column], names_may_differ: bool
) -> dict[str, Column]:
    """Return the table's column for each of the files' names. Raise if one has none."""
    found = _matches(reader, names, columns, names_may_differ)
    file = f'"{reader.inputs[0].name}"' if len(reader.inputs) == 1 else "One of the files"
    is_named = reader.has_names and all(c is column_for(n, columns) for n, c in found.items())
    if not is_named and len(names) != len(columns):
        raise DataError(f"{file} has {len(names)} columns, and {len(columns)} are to be filled.")
    for name in (name for name, column in found.items() if column is None):
        raise ProgrammingError(
            f'{file} has "{name}", but there is no column "{name}" to fill.'
            f"{did_you_mean(name, (column.name for column in columns))} "
            f"To add it, give {how_to_give('add_columns')}."
        )
    return {name: column for name, column in found.items() if column}


def _checked(
    reader: FormatReader,
    text: TextColumns,
    targets: Mapping[str, Column],
    conversions: Conversions,
    rows: str,
    others: Sequence[str],
) -> str:
    """Return a query of the converted rows, with the CAUSE for each row that does not fit.

    It also keeps the columns named in `others`.
    """
    raw = {name: f"{CAUSE} {at}" for at, name in enumerate(targets)}
    copies = ", ".join(f'{identifier(name)} AS "{copy}"' for name, copy in raw.items())
    names = [*targets, *raw.values(), *others]
    rows = text.converted(f"SELECT *, {copies} FROM ({rows})", names, conversions)
    types, whens = dict(reader.columns), []
    for name, column in targets.items():
        value = identifier(name)
        if column.not_null:
            empty = f'Column "{column.name}" is NOT NULL, and has no value.'
            whens.append(f"WHEN {value} IS NULL THEN {literal(empty)}")
        cause = misfit_message(identifier(raw[name]), types[name], column)
        whens.append(f"WHEN NOT {fits(value, types[name], column.type)} THEN {cause}")
    return f'SELECT *, CASE {" ".join(whens)} END AS "{CAUSE}" FROM ({rows})'
