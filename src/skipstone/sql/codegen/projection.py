"""The select list of a scan."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from skipstone.model.schema.definitions import ROW_ID, Column
from skipstone.sql.codegen.storage_encoding import decode, filling, with_declared_names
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
