"""Resolves AT (VERSION => ...), AT (TIMESTAMP => ...) and changes() to versions of a table.

A version is a commit's number, and can be read until VACUUM removes it. To a user who does not own
the table, time travel shows no rows that were gone before their grant, and no dropped column.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from skipstone.catalog.versions.history import History
from skipstone.common.identifiers import fold_case
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.model.schema.definitions import Table
from skipstone.model.state.name_resolution import Namespace
from skipstone.model.state.privileges import UserPrivileges
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.analysis.time_travel import TableVersion
from skipstone.plan.expr.constants import Bindings, ConstantExpr
from skipstone.read.visibility import refusal
from skipstone.sql.parser.script import parse_name

_MICROSECONDS = "epoch_us(CAST({} AS TIMESTAMPTZ))"


@dataclass
class CatalogTimeTravel:
    """Finds a table's earlier versions in the catalog's history, or raises why it cannot.

    Attributes:
        latest: The newest version that the statement may see.
        values: The literals and parameters of the statement.
        privileges: The user's privileges, or None where nothing is restricted.
    """

    history: History
    latest: int
    namespace: Namespace
    values: Bindings
    privileges: UserPrivileges | None

    def at(self, table: Table, unit: str, moment: ConstantExpr | None) -> TableVersion:
        version = (
            self._version_at_time(moment) if unit == "TIMESTAMP" else self._version_number(moment)
        )
        return self._existing(table, version)

    def changes(
        self, arguments: Sequence[ConstantExpr | None]
    ) -> tuple[TableVersion | None, TableVersion]:
        """Return the table before and after, for the arguments of changes(table, first[, last]).

        The table before is None if it did not exist yet at version `first`.
        """
        if len(arguments) not in (2, 3):
            raise ProgrammingError(
                "changes() takes a table's name and two versions, as in changes('t', 12, 15)."
            )
        table = self.namespace.table(parse_name(self._text(arguments[0], "The table's name")))
        first = self._version_number(arguments[1])
        last = self._version_number(arguments[2]) if len(arguments) == 3 else self.latest
        if first > last:
            raise ProgrammingError(f"changes() needs the earlier version first, not {first}.")
        before, after = self._find(table, first), self._find(table, last)
        self._check_name(table, first, before)
        self._check_name(table, last, after)
        return before, after or self._existing(table, last)

    def _existing(self, table: Table, version: int) -> TableVersion:
        if then := self._find(table, version):
            return then
        raise ProgrammingError(f'Table "{table.name}" did not exist at version {version}.')

    def _find(self, table: Table, version: int) -> TableVersion | None:
        """Return the table at a version, or None if it did not exist. Raise if it is unreadable."""
        snapshot: Snapshot | None = self.history.table_at(table.id, version)
        then = snapshot.definitions.table(table.id) if snapshot else None
        if (then or table).external:
            tense = "is" if table.external else "was"
            raise NotSupportedError(
                f'"{table.name}" {tense} external, so the lake has no history of it.'
            )
        if snapshot is None:
            raise ProgrammingError(
                f'Table "{table.name}" cannot be read at version {version}: VACUUM has removed '
                f"all before version {self.history.horizon(table.id)}."
            )
        if then is None:
            return None
        if self.privileges and not self.privileges.owns(table):
            self._check_grant(self.privileges, table, TableVersion(then, snapshot))
        return TableVersion(then, snapshot)

    def _check_grant(self, privileges: UserPrivileges, table: Table, then: TableVersion) -> None:
        """Refuse a version that a grant does not reach.

        A grant reaches no version from before it was made, unless the table was still the same
        when it was made. Nor does it reach a version with a column that has been dropped.
        """
        version = then.snapshot.version
        since = privileges.first_readable_version(table, self.namespace.definitions)
        if since is None:
            raise refusal(privileges, f'SELECT on "{table.name}"')
        if self._has_lost_a_column(table, then.table, version):
            raise refusal(
                privileges,
                f'to own "{table.name}", since version {version} has a column that was dropped',
            )
        if version < since and not self._is_unchanged(then, since):
            raise refusal(
                privileges,
                f'to own "{table.name}" to read version {version}, since SELECT on it was granted '
                f"at version {since}",
            )

    def _is_unchanged(self, then: TableVersion, version: int) -> bool:
        """Whether the table still had exactly the rows and columns of `then` at a later version."""
        later = self.history.table_at(then.table.id, version)
        table = later.definitions.table(then.table.id) if later else None
        if later is None or table is None or table.columns != then.table.columns:
            return False
        return later.state_of(table) == then.snapshot.state_of(then.table)

    def _has_lost_a_column(self, table: Table, then: Table, version: int) -> bool:
        """Whether a column that the table had at `version` has been dropped since.

        Replacing a table passes a column on by its name. DROP and ADD of the same name do not.
        """
        has_all = all(map(table.same_column, then.columns))
        if has_all and (
            then.generation == table.generation or not self._was_cloned_over(table, version)
        ):
            return False
        later = [each for each in self._former_tables(version) if each.id == table.id]
        columns = list(then.columns)
        for old, new in pairwise([*reversed(later), table]):
            is_replaced = old.generation != new.generation
            found = [
                new.same_column(c) or (new.column_named_like(c) if is_replaced else None)
                for c in columns
            ]
            if None in found:
                return True
            columns = list(filter(None, found))
        return not later

    def _was_cloned_over(self, table: Table, version: int) -> bool:
        """Whether a CLONE has replaced the table since `version`.

        If so, a column may have both the id and the name of one that was dropped before.
        """
        lines = self.history.rows(self.latest, table.id)
        return any(line["operation"] == "CLONE" and line["version"] > version for line in lines)

    def _check_name(self, table: Table, version: int, then: TableVersion | None) -> None:
        """Refuse if the table's name meant another table at `version`.

        A consumer of changes() would hold that other table's rows, to which the changes do not
        apply.
        """
        if not version or (then and _has_same_name(then.table, table)):
            return
        namesakes = (each for each in self._former_tables(version) if _has_same_name(each, table))
        for id_ in {each.id for each in namesakes} - {table.id}:
            snapshot = self.history.table_at(id_, version)
            other = snapshot.definitions.table(id_) if snapshot else None
            if snapshot is None or (other and _has_same_name(other, table)):
                raise ProgrammingError(
                    f'"{table.name}" was another table at version {version}, which has been '
                    "dropped or renamed since. Read the whole table again. CREATE OR REPLACE "
                    "TABLE, also with CLONE, keeps the history of a name."
                )
        if version < self.history.expired_version():
            raise ProgrammingError(
                f'This table was not named "{table.name}" at version {version}, and VACUUM has '
                "removed the record of whether another was. Read the whole table again."
            )

    def _former_tables(self, version: int) -> list[Table]:
        """Return the table definitions superseded since this version, the most recent first."""
        former = self.history.former_relations(Snapshot(self.latest))
        recent = takewhile(lambda each: each[1] >= version, former)
        return [each for each, _ in recent if isinstance(each, Table)]

    def _version_number(self, operand: ConstantExpr | None) -> int:
        text = self._text(operand, "A version")
        if not (text.isascii() and text.isdecimal()):
            raise ProgrammingError(f"A version is a whole number from 0 up, not {text!r}.")
        if len(text) > 18 or int(text) > self.latest:
            raise ProgrammingError(f"There is no version {text}. The latest is {self.latest}.")
        return int(text)

    def _version_at_time(self, operand: ConstantExpr | None) -> int:
        time = int(self._text(operand, "A time", _MICROSECONDS))
        return min(self.latest, self.history.version_at(time))

    def _text(self, operand: ConstantExpr | None, what: str, conversion: str | None = None) -> str:
        """Return a constant's value as text. `what` names the constant in errors."""
        if operand is None:
            raise ProgrammingError(f"{what} must be a constant or a parameter.")
        values, operands = self.values, [operand]
        [value] = (
            values.converted(operands, conversion) if conversion else values.constants(operands)
        )
        if value.text is None:
            raise ProgrammingError(f"{what} cannot be NULL or infinite.")
        return value.text


def _has_same_name(one: Table, other: Table) -> bool:
    return (fold_case(one.schema), fold_case(one.name)) == (
        fold_case(other.schema),
        fold_case(other.name),
    )
