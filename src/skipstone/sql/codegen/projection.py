"""SQL for the columns of a scan, and for those of an index's expression keys.

`Projection` is the select list that a scan puts over stored columns, which have the names and types
of the Parquet files. An expression key is a sort key such as `lower(name)`. The functions below
`Projection` name its inputs, and compute the column in which a copy stores its values.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from skipstone.model.schema.definitions import ROW_ID, Column
from skipstone.model.state.layout import Layout
from skipstone.model.values.types import SqlType
from skipstone.sql.codegen.storage_encoding import decode, encode, fill_value, with_declared_names
from skipstone.sql.lexer.text_edits import with_replacements
from skipstone.sql.lexer.tokenizer import tokenize
from skipstone.sql.quoting import identifier


@dataclass(frozen=True)
class Projection:
    """The columns that a scan must give, and in which form.

    Attributes:
        id_names: A column of row ids is added under each of these names.
        decoded: Whether the columns have the names and types that users see, or the stored ones.
        position_names: Two names, for a column with each row's file and one with its position in
            that file. Only a scan that reads nothing but files can give those.
    """

    columns: tuple[Column, ...]
    id_names: tuple[str, ...] = ()
    decoded: bool = True
    position_names: tuple[str, ...] = ()

    @staticmethod
    def stored(columns: Iterable[Column]) -> Projection:
        """Return the projection that compaction writes: the stored columns, and the row ids."""
        return Projection(tuple(columns), (ROW_ID,), decoded=False)

    @cached_property
    def column_ids(self) -> frozenset[int]:
        return frozenset(column.id for column in self.columns)

    def items(self, values: dict[int, str], row_id: str) -> str:
        """Return the select list.

        Args:
            values: SQL to use in the place of some stored columns, by column id.
            row_id: SQL for a row's id.
        """
        items = self._columns(values) if values else self._default_items
        extras = [(row_id, name) for name in self.id_names]
        extras += zip(("filename", "file_row_number"), self.position_names, strict=False)
        return items + "".join(f", {value} AS {identifier(name)}" for value, name in extras)

    def fill_values(self, stored_ids: Iterable[object]) -> dict[int, str]:
        """Return SQL, by column id, for the columns that are not among `stored_ids`.

        Those were added to the table after the rows were stored.
        """
        missing = self.column_ids.difference(stored_ids)
        return {each.id: fill_value(each) for each in self.columns if each.id in missing}

    @cached_property
    def _default_items(self) -> str:
        return self._columns({})

    def _columns(self, values: dict[int, str]) -> str:
        def item(column: Column) -> str:
            value = values.get(column.id) or identifier(column.stored_name)
            name = identifier(column.name if self.decoded else column.stored_name)
            value = (decode if self.decoded else with_declared_names)(value, column.type)
            return name if value == name else f"{value} AS {name}"

        return ", ".join(map(item, self.columns))


_FIRST_EXPRESSION_ID = 1 << 30  # above the ids of real columns, and below that of the row id
_EXPRESSION_IDS = 1_000_000_000


def input_name(column_id: int) -> str:
    """Return the name by which an expression key refers to a column, whatever it is renamed to."""
    return identifier(f"skipstone column {column_id}")


def expression_key_column(name: str, type_: SqlType, sql: str, zone: str | None) -> Column:
    """Return the column in which a copy stores an expression key.

    Its id is a hash of the expression and its time zone, so equal expressions get the same id.
    """
    id_ = _FIRST_EXPRESSION_ID + zlib.crc32(f"{sql}{zone or ''}".encode()) % _EXPRESSION_IDS
    return Column(id_, name, f"_key_{id_}", type_)


def with_other_inputs(sql: str, new_ids: Mapping[int, int]) -> str:
    """Return an expression key's SQL for a table in which its columns have other ids."""
    return with_inputs_as(sql, {old: input_name(new) for old, new in new_ids.items()})


def with_inputs_as(sql: str, values: Mapping[int, str]) -> str:
    """Return an expression with other SQL in the place of the columns that it names by id."""
    names = {input_name(id_): value for id_, value in values.items()}
    inputs = (each for each in tokenize(sql) if each.text in names)
    return with_replacements(sql, ((each.start, each.end, names[each.text]) for each in inputs))


def with_expression_keys(layout: Layout, rows: str) -> str:
    """Return `rows`, a query of stored columns, with the layout's expression keys added.

    Where an expression fails, its value is NULL, so that no row can stop compaction.
    """
    if not layout.expression_keys:
        return rows
    inputs = {input_name(column.id): column for column in layout.columns}
    decoded = (f"{decode(identifier(c.stored_name), c.type)} AS {n}" for n, c in inputs.items())
    names = [identifier(each.column.stored_name) for each in layout.expression_keys]
    pairs = list(zip(layout.expression_keys, names, strict=True))
    values = ", ".join(f"TRY({each.sql}) AS {name}" for each, name in pairs)
    stored = ", ".join(f"{encode(name, each.column.type)} AS {name}" for each, name in pairs)
    rows = f"SELECT *, {values} FROM (SELECT *, {', '.join(decoded)} FROM ({rows}))"
    return f"SELECT * EXCLUDE ({', '.join(inputs)}) REPLACE ({stored}) FROM ({rows})"
