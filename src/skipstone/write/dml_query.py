"""Turns UPDATE, DELETE or MERGE into one query of the rows to delete and the rows to add.

The query has a row for each change. Its columns are ACTION (INSERT, UPDATE or DELETE), OLD_ROW_ID
(the id of the row to delete, or NULL), and then the row's values as the action leaves them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from skipstone.common.identifiers import fold_case
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.model.schema.definitions import Column, Table
from skipstone.plan.expr.duckdb_ast import OWN_ROW_ID
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.tokenizer import tokenize
from skipstone.sql.parser.update_delete_merge import Action, MatchKind, Modification
from skipstone.sql.quoting import identifier, identifiers, literal, subquery
from skipstone.write.coercion import columns_to_fill, identity_refusal

ACTION, OLD_ROW_ID = '"the action"', '"the row"'
_PARTNERS = '"the partners"'
_MERGE_ERROR = "Constraint Error: Merge error condition"


def value_name(column: Column) -> str:
    """Return the quoted name that a table's column has in the query of changes."""
    return identifier(f"the value {column.id}")


@dataclass(frozen=True)
class Target:
    """The table that a statement changes, as SQL.

    Attributes:
        item: Its FROM item.
        qualifier: What stands before the names of its columns.
        row_id: The expression for a row's id.
    """

    table: Table
    item: str
    qualifier: str
    row_id: str

    @staticmethod
    def of_query(table: Table, rows: str, alias: str) -> Target:
        """Return the target for a query of some of the table's rows, which has OWN_ROW_ID."""
        name = identifier(alias)
        return Target(table, f"({rows}) AS {name}", name, f"{name}.{identifier(OWN_ROW_ID)}")


@dataclass(frozen=True)
class Source:
    """The other rows that a statement reads, such as MERGE's USING, as SQL.

    Attributes:
        item: Its FROM item.
        ctes: The WITH clause that must begin the query.
        qualifier: What stands before the names of its columns. None for a join.
        columns: The names of its columns. None for a join.
        narrows_target: Whether a MERGE should first read the target's rows that have a partner,
            so that its two joins need only one scan.
    """

    item: str
    ctes: str
    qualifier: str | None = None
    columns: tuple[str, ...] | None = None
    narrows_target: bool = False


def names_whole_row(expressions: str, alias: str) -> bool:
    """Whether the expressions may use the target's row as one value, as `to_json(t)` does.

    In a target from `Target.of_query`, that value would have the row id as a field.
    """
    if fold_case(alias) not in scan_names(expressions).names:
        return False
    texts = [fold_case(token.value) for token in tokenize(f"{expressions}\n, ,")]
    uses = (texts[at + 1 : at + 3] for at, text in enumerate(texts) if text == fold_case(alias))
    return any(after != "." or field == "*" for after, field in uses)


def changes_query(statement: Modification, target: Target, source: Source | None) -> str:
    """Return the query of the statement's changes. A DELETE with no RETURNING has no values."""
    is_bare = statement.verb == "DELETE" and statement.returning is None
    ctes = (source or statement).ctes
    if source and source.narrows_target:
        columns = (f"{target.qualifier}.{identifier(each.name)}" for each in target.table.columns)
        items = f"{', '.join(columns)}, {target.row_id} AS {identifier(OWN_ROW_ID)}"
        rows = f"SELECT {items} FROM {target.item} SEMI JOIN {source.item}\n{_on(statement)}"
        ctes = with_materialized(ctes, _PARTNERS, rows)
        target = Target.of_query(target.table, f"FROM {_PARTNERS}", statement.alias)
    builder = _SelectBuilder(statement, target, source, () if is_bare else target.table.columns)
    actions = sorted(statement.actions, key=lambda action: list(MatchKind).index(action.match))
    selects = (builder.select(m, list(each)) for m, each in groupby(actions, lambda a: a.match))
    return f"{ctes}\n" + "\nUNION ALL ".join(selects)


def with_materialized(ctes: str, name: str, query: str) -> str:
    """Return a WITH clause, which may be empty, with one more CTE that is run only once."""
    opening = f"{ctes}\n," if ctes else "WITH"
    return f"{opening} {name} AS MATERIALIZED ({query}\n)"


def _on(merge: Modification) -> str:
    return (
        f"USING ({identifiers(merge.using)})" if merge.using else f"ON {subquery(merge.condition)}"
    )


@dataclass(frozen=True)
class _SelectBuilder:
    """Writes the SELECT for each kind of match. `columns` are those whose values are wanted."""

    statement: Modification
    target: Target
    source: Source | None
    columns: Sequence[Column]

    def select(self, match: MatchKind, actions: Sequence[Action]) -> str:
        """Return the SELECT for the actions of one kind of match, of which the first to apply wins.

        Each kind has a join of its own, in which only the sides that it has can be named.
        """
        first = actions[0]
        if first.condition is None and first.verb not in ("NOTHING", "ERROR"):
            items = (f"{value} AS {name}" for name, value in self._fields(first).items())
            return f"SELECT {', '.join(items)} FROM {self._rows(match)}"
        # One CASE for all the columns, so that a condition is evaluated once.
        cases = (f"WHEN {subquery(a.condition or 'true')} THEN {self._result(a)}" for a in actions)
        # A branch that is never taken, which gives the CASE its type if no action has one.
        typed = self._result(Action(MatchKind.SOURCE_ONLY, "DELETE"))
        change = f"CASE {' '.join(cases)} WHEN false THEN {typed} END"
        rows = f'SELECT {change} AS "the change" FROM {self._rows(match)}'
        return f'SELECT "the change".* FROM ({rows}) WHERE "the change" IS NOT NULL'

    def _rows(self, match: MatchKind) -> str:
        """Return what follows FROM: the rows that have this kind of match."""
        statement, source = self.statement, self.source
        target = self.target.item
        condition = subquery(statement.condition)
        if source is None:
            return f"{target} WHERE {condition}"
        if statement.verb != "MERGE":
            return f"{target}, {source.item}\nWHERE {condition}"
        on = _on(statement)
        if match is MatchKind.BOTH:
            return f"{source.item}\nJOIN {target} {on}"
        if match is MatchKind.TARGET_ONLY:
            right = source.item if source.qualifier else subquery(source.item)
            return f"{target} ANTI JOIN {right}\n{on}"
        if source.qualifier:
            ours, theirs = self.target.qualifier, source.qualifier
            pairs = (f"{ours}.{key} = {theirs}.{key}" for key in map(identifier, statement.using))
            on = f"ON {' AND '.join([*pairs, condition])}"
        return f"{source.item}\nANTI JOIN {target} {on}"

    def _result(self, action: Action) -> str:
        """Return an expression for the action's change as a struct, which is NULL for no change."""
        if action.verb == "NOTHING":
            return "NULL"
        if action.verb == "ERROR":
            parts = [literal(f"{_MERGE_ERROR} WHEN {action.match.value}")]
            parts += (f"': ', {subquery(message or '')}" for message in action.values or ())
            return f"error(concat({', '.join(parts)}))"
        fields = (f"{name} := {value}" for name, value in self._fields(action).items())
        return f"struct_pack({', '.join(fields)})"

    def _fields(self, action: Action) -> dict[str, str]:
        has_old = action.verb != "INSERT" and action.match is not MatchKind.SOURCE_ONLY
        given = self._given(action)
        fields = {
            ACTION: literal(action.verb),
            OLD_ROW_ID: self.target.row_id if has_old else "CAST(NULL AS BIGINT)",
        }
        for column in self.columns:
            if has_old and column.id not in given:
                value = f"{self.target.qualifier}.{identifier(column.name)}"
            else:
                new = given.get(column.id) or column.default or "NULL"
                value = f"CAST({subquery(new)} AS {column.type.text})"
            fields[value_name(column)] = value
        return fields

    def _given(self, action: Action) -> dict[int, str | None]:
        """Return the expression for each column that the action sets, by id. None is DEFAULT."""
        table, names, values = self.target.table, action.columns, action.values
        if values is None:
            source = self.source
            if source is None or source.qualifier is None or source.columns is None:
                raise NotSupportedError(
                    f"To {action.verb} with all the columns of a join, make it a subquery."
                )
            names = source.columns if action.by_name else None
            values = tuple(f"{source.qualifier}.{identifier(name)}" for name in source.columns)
        columns = columns_to_fill(table, names)
        if len(columns) != len(values):
            raise ProgrammingError(
                f"{action.verb} is to fill {len(columns)} columns, but has {len(values)} values."
            )
        pairs = list(zip(columns, values, strict=True))
        for column, value in pairs:
            if column.identity == "ALWAYS" and value and not action.is_checked:
                raise identity_refusal(column)
        return {column.id: value for column, value in pairs}
