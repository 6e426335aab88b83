"""The select list of a scan."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from skipstone.model.schema.definitions import ROW_ID, Column
from skipstone.model.state.layout import Layout
from skipstone.model.values.types import SqlType
from skipstone.sql.codegen.storage_encoding import decode, encode, filling, with_declared_names
from skipstone.sql.lexer.tokenizer import tokenize
from skipstone.sql.quoting import identifier


@dataclass(frozen=True)
class Projection:
    """Columns in the user's form, or in the stored one, and the ids under each of `id_names`.

    The two `place_names`, in a scan of files alone, are for each row's file and its position there.
    """

    columns: tuple[Column, ...]
    id_names: tuple[str, ...] = ()
    decoded: bool = True
    place_names: tuple[str, ...] = ()

    @staticmethod
    def stored(columns: Iterable[Column]) -> Projection:
        """With the ids, as a merged file has them."""
        return Projection(tuple(columns), (ROW_ID,), decoded=False)

    @cached_property
    def column_ids(self) -> frozenset[int]:
        return frozenset(column.id for column in self.columns)

    def items(self, values: dict[int, str], row_id: str) -> str:
        """`values` stand in for the stored columns with those ids."""
        items = self._columns(values) if values else self._plain
        extras = [(row_id, name) for name in self.id_names]
        extras += zip(("filename", "file_row_number"), self.place_names, strict=False)
        return items + "".join(f", {value} AS {identifier(name)}" for value, name in extras)

    def fillings(self, held: Iterable[object]) -> dict[int, str]:
        """Values for the columns that were added after the rows were stored."""
        lacking = self.column_ids.difference(held)
        return {each.id: filling(each) for each in self.columns if each.id in lacking}

    @cached_property
    def _plain(self) -> str:
        return self._columns({})

    def _columns(self, values: dict[int, str]) -> str:
        def item(column: Column) -> str:
            value = values.get(column.id) or identifier(column.stored_name)
            name = identifier(column.name if self.decoded else column.stored_name)
            value = (decode if self.decoded else with_declared_names)(value, column.type)
            return name if value == name else f"{value} AS {name}"

        return ", ".join(map(item, self.columns))


_FIRST_COMPUTED_ID = 1 << 30  # above every column's, and below that of the row id
_COMPUTED_IDS = 1_000_000_000


def input_name(column_id: int) -> str:
    """By which a stored expression calls a column, whatever that is renamed to."""
    return identifier(f"skipstone column {column_id}")


def computed_column(name: str, type_: SqlType, sql: str, zone: str | None) -> Column:
    """The column in which a copy stores an expression. Equal expressions get the same id."""
    id_ = _FIRST_COMPUTED_ID + zlib.crc32(f"{sql}{zone or ''}".encode()) % _COMPUTED_IDS
    return Column(id_, name, f"_key_{id_}", type_)


def with_other_inputs(sql: str, new_ids: Mapping[int, int]) -> str:
    """A stored expression, for a table in which its columns have other ids."""
    names = {input_name(old): input_name(new) for old, new in new_ids.items()}
    for token in reversed(list(tokenize(sql))):
        sql = sql[: token.start] + names.get(token.text, token.text) + sql[token.end :]
    return sql


def with_computed(layout: Layout, rows: str) -> str:
    """A query of stored columns, with the layout's computed ones after them.

    Where an expression fails its value is NULL, so that no row can stop maintenance.
    """
    if not layout.computed:
        return rows
    inputs = {input_name(column.id): column for column in layout.columns}
    decoded = (f"{decode(identifier(c.stored_name), c.type)} AS {n}" for n, c in inputs.items())
    names = [identifier(each.column.stored_name) for each in layout.computed]
    pairs = list(zip(layout.computed, names, strict=True))
    values = ", ".join(f"TRY({each.sql}) AS {name}" for each, name in pairs)
    stored = ", ".join(f"{encode(name, each.column.type)} AS {name}" for each, name in pairs)
    rows = f"SELECT *, {values} FROM (SELECT *, {', '.join(decoded)} FROM ({rows}))"
    return f"SELECT * EXCLUDE ({', '.join(inputs)}) REPLACE ({stored}) FROM ({rows})"
