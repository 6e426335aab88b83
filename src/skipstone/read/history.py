"""Finds a table's earlier versions, and says why where there is none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from skipstone.catalog.history import History
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.model.definitions import Table
from skipstone.model.namespace import Namespace
from skipstone.model.rights import Rights
from skipstone.model.snapshot import Snapshot
from skipstone.plan.operands import Operand, Values
from skipstone.plan.past import Then
from skipstone.read.veil import refusal
from skipstone.sql.script import parse_name

_MICROSECONDS = "epoch_us(CAST({} AS TIMESTAMPTZ))"


@dataclass
class Versions:
    """Those up to `latest`. `values` are the literals and parameters of the statement that asks."""

    history: History
    latest: int
    namespace: Namespace
    values: Values
    rights: Rights | None

    def at(self, table: Table, unit: str, moment: Operand | None) -> Then:
        version = self._at_time(moment) if unit == "TIMESTAMP" else self._number(moment)
        return self._existing(table, version)

    def changes(self, arguments: Sequence[Operand | None]) -> tuple[Then | None, Then]:
        if len(arguments) not in (2, 3):
            raise ProgrammingError(
                "changes() takes a table's name and two versions, as in changes('t', 12, 15)."
            )
        table = self.namespace.table(parse_name(self._text(arguments[0], "The table's name")))
        first = self._number(arguments[1])
        last = self._number(arguments[2]) if len(arguments) == 3 else self.latest
        if first > last:
            raise ProgrammingError(f"changes() needs the earlier version first, not {first}.")
        return self._find(table, first), self._existing(table, last)

    def _existing(self, table: Table, version: int) -> Then:
        if then := self._find(table, version):
            return then
        raise ProgrammingError(f'Table "{table.name}" did not exist at version {version}.')

    def _find(self, table: Table, version: int) -> Then | None:
        if table.external:
            raise NotSupportedError(
                f'"{table.name}" is external, so the lake has no history of it.'
            )
        snapshot: Snapshot | None = self.history.table_at(table.id, version)
        if snapshot is None:
            raise ProgrammingError(
                f'Table "{table.name}" cannot be read at version {version}: VACUUM has removed '
                f"all before version {self.history.horizon(table.id)}."
            )
        then = snapshot.definitions.table(table.id)
        is_wider = then and not then.columns_by_id.keys() <= table.columns_by_id.keys()
        if is_wider and self.rights and not self.rights.owns(table):
            raise refusal(
                self.rights,
                f'to own "{table.name}", since version {version} has a column that was dropped',
            )
        return Then(then, snapshot) if then else None

    def _number(self, operand: Operand | None) -> int:
        text = self._text(operand, "A version")
        if not (text.isascii() and text.isdecimal()):
            raise ProgrammingError(f"A version is a whole number from 0 up, not {text!r}.")
        if len(text) > 18 or int(text) > self.latest:
            raise ProgrammingError(f"There is no version {text}. The latest is {self.latest}.")
        return int(text)

    def _at_time(self, operand: Operand | None) -> int:
        time = int(self._text(operand, "A time", _MICROSECONDS))
        return min(self.latest, self.history.version_at(time))

    def _text(self, operand: Operand | None, what: str, conversion: str | None = None) -> str:
        if operand is None:
            raise ProgrammingError(f"{what} must be a constant or a parameter.")
        values, operands = self.values, [operand]
        [value] = (
            values.converted(operands, conversion) if conversion else values.constants(operands)
        )
        if value.text is None:
            raise ProgrammingError(f"{what} cannot be NULL or infinite.")
        return value.text
