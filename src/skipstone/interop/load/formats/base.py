"""The interface between the loader and the reader of each format."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import Columns, EngineCursor
from skipstone.interop.load.column_matching import column_for
from skipstone.interop.load.formats.record_offsets import Records
from skipstone.interop.load.inference.value_profile import UntypedColumn
from skipstone.interop.load.input_files import InputFile
from skipstone.interop.load.options import FileOptions
from skipstone.model.schema.definitions import Column
from skipstone.model.values.types import VARCHAR
from skipstone.sql.quoting import identifier, literal
from skipstone.write.lossless_cast import cast_unchanged


class FormatReader:
    """Gives the rows of some files of one format, before any text among them gets a type.

    The loader calls `inspect_files` once, then `describe`, and then asks for `rows`. In the public
    methods, `at` is a position in `inputs`.

    Attributes:
        expected: The columns of the table to fill, if there is one.
        columns: The names and types of the columns of all the files, and of their `key=value`
            folders.
        file_column_names: The names of those that are in the files themselves.
        texts: The columns whose type is still to be inferred, by name.
        unnamed: The columns for which the header has no name.
        has_names: Whether the files name their columns.
        skips_empty_rows: Whether the loader leaves out a line of only delimiters.
        delimiters: The files' delimiters, which hint at the decimal mark of their numbers.
        quotes_all: Whether the files quote even their numbers.
    """

    has_names = True
    skips_empty_rows = False
    delimiters = frozenset({","})
    quotes_all = False

    def __init__(
        self, inputs: Sequence[InputFile], options: FileOptions, expected: Sequence[Column]
    ) -> None:
        self.inputs, self.options, self.expected = list(inputs), options, expected
        self.columns: Columns = []
        self.texts: dict[str, UntypedColumn] = {}
        self.file_column_names: list[str] = []
        self.unnamed: set[str] = set()

    @property
    def has_lone_texts(self) -> bool:
        """Whether each row is one value, as a person or a locale has spelled it."""
        return False

    def inspect_files(self) -> None:
        """Read what the format needs before any query, such as headers."""

    def describe(self, cursor: EngineCursor) -> None:
        """Find the columns. It is called again after malformed lines are dropped."""
        self.texts = {}
        own = self._own_columns(cursor)
        self.file_column_names, taken = (
            [name for name, _ in own],
            {fold_case(name) for name, _ in own},
        )
        keys = {fold_case(key): key for each in self.inputs for key in each.partition}
        partition = [(key, VARCHAR) for folded, key in keys.items() if folded not in taken]
        self.columns = own + partition
        self.texts |= {key: UntypedColumn(identifier(key)) for key, _ in partition}

    def rows(self, cursor: EngineCursor, inputs: Sequence[InputFile]) -> str:
        """Return a query of these files, with the columns of all the files."""
        parts = [self._with_partitions(*each) for each in self._calls(cursor, inputs)]
        if len(parts) == 1 and len(inputs) == len(self.inputs):
            return parts[0]
        nulls = (f"CAST(NULL AS {type_.text}) AS {identifier(n)}" for n, type_ in self.columns)
        parts = [f"SELECT {', '.join(nulls)} WHERE false", *parts]
        return f"FROM ({' UNION ALL BY NAME '.join(parts)})"

    def as_json(self, cursor: EngineCursor, at: int) -> str:
        """Return a query of one input's rows, each as a text in the column `json`."""
        return f"SELECT to_json(_) AS json FROM ({self.rows(cursor, [self.inputs[at]])}) AS _"

    def records(self, cursor: EngineCursor, at: int) -> Records | None:
        """Return the records of one input as it was given, or None if they are not lines."""
        return None

    def check_records(self, at: int) -> None:
        """Raise DataError at an input's first malformed record.

        A format does so only where that is quicker than `records`.
        """

    def line(self, records: Records, at: int, number: int) -> int:
        """Return the line number by which messages name a record of that input."""
        return records.line(number)

    def rejection_cause(self, records: Records, at: int, number: int) -> str:
        """Return why a record of that input is malformed."""
        raise NotImplementedError

    def use_copy(self, at: int, path: str) -> None:
        """From now on, read an input from a file that has only its valid records."""
        raise NotImplementedError

    def _own_columns(self, cursor: EngineCursor) -> Columns:
        """Return the columns in the files themselves, and add the untyped ones to `texts`."""
        raise NotImplementedError

    def _calls(
        self, cursor: EngineCursor, inputs: Sequence[InputFile]
    ) -> Iterator[tuple[str, Sequence[str], Sequence[InputFile]]]:
        """Yield calls of DuckDB's reader, each with its columns' names and its files."""
        raise NotImplementedError

    def _value(self, inputs: Sequence[InputFile], at: int) -> str:
        """Return the SQL of a column, by its position, in one call's files."""
        return f"c{at}"

    def _with_partitions(self, call: str, names: Sequence[str], inputs: Sequence[InputFile]) -> str:
        """Return a query of one call, with a column for each `key=value` folder.

        A file's own column wins over a folder of that name. A column that only other files have
        gets the table's default, if there is one.
        """
        items = [f"{self._value(inputs, at)} AS {identifier(n)}" for at, n in enumerate(names)]
        partitions = [{fold_case(k): v for k, v in each.partition.items()} for each in inputs]
        keys = {key for each in partitions for key in each}.difference(map(fold_case, names))
        for name, type_ in (each for each in self.columns if fold_case(each[0]) in keys):
            values = (each.get(fold_case(name)) for each in partitions)
            listed = ", ".join("NULL" if value is None else literal(value) for value in values)
            value = f"CAST([{listed}] AS VARCHAR[])[CAST(file_index AS BIGINT) + 1]"
            typed = cast_unchanged(value, VARCHAR, Column(0, name, name, type_))
            items.append(f"{typed} AS {identifier(name)}")
        for name, type_ in self.columns:
            is_lacking = len(inputs) < len(self.inputs) and fold_case(name) not in {
                *map(fold_case, names),
                *keys,
            }
            if is_lacking and (column := column_for(name, self.expected)) and column.default:
                value = f"CAST(CAST({column.default} AS {column.type.text}) AS {type_.text})"
                items.append(f"{value} AS {identifier(name)}")
        # Under these aliases, no column of the file can hide DuckDB's `file_index`.
        aliases = ", ".join(f"c{at}" for at in range(len(names)))
        return f"SELECT {', '.join(items)} FROM {call} AS file({aliases})"
