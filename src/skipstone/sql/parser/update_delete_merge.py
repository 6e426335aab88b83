"""Parses UPDATE, DELETE and MERGE INTO, all into the form of a MERGE.

The target table is joined to a source, if there is one, and a list of actions says what happens to
each row. An UPDATE or a DELETE has a single action, for the rows that match.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from skipstone.common.identifiers import Name
from skipstone.common.lru import cached_if_short
from skipstone.errors import NotSupportedError
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.parser import clauses

VERBS = ("UPDATE", "DELETE FROM", "MERGE INTO")
_AFTER_A_TARGET = frozenset({"SET", "USING", "WHERE", "RETURNING"})
_AFTER_AN_ACTION = ("WHEN", "RETURNING")


class MatchKind(Enum):
    """The rows that a WHEN clause applies to, by the sides of the join that they come from."""

    BOTH = "MATCHED"
    TARGET_ONLY = "NOT MATCHED BY SOURCE"
    SOURCE_ONLY = "NOT MATCHED"


@dataclass(frozen=True)
class Action:
    """One `WHEN match [AND condition] THEN verb ...` of a MERGE.

    Attributes:
        verb: UPDATE, INSERT, DELETE, NOTHING or ERROR.
        condition: The SQL after AND, or None if the action applies to every such row.
        columns: The columns that get the values. None means all.
        values: An expression for each column, or None for its DEFAULT. If `values` itself is None,
            they are the source's columns, by position unless `by_name`. For ERROR, the only value,
            if any, is the message.
        is_checked: Whether the values are those of an INSERT, with its defaults filled in.
    """

    match: MatchKind
    verb: str
    condition: str | None = None
    columns: tuple[str, ...] | None = ()
    values: tuple[str | None, ...] | None = ()
    by_name: bool = False
    is_checked: bool = False


@dataclass(frozen=True)
class Modification:
    """A fully parsed UPDATE, DELETE or MERGE.

    Attributes:
        verb: UPDATE, DELETE or MERGE.
        ctes: The WITH clause before the verb, or "".
        alias: The target's alias or, unless `has_alias`, its own name.
        source: The FROM of an UPDATE, or the USING of a DELETE or MERGE.
        condition: The WHERE, or the ON of a MERGE. It is "true" if there is none.
        using: The join columns of a MERGE that has `USING (columns)` in the place of ON.
        source_at: The offset at which the source starts in the statement's text.
    """

    verb: str
    ctes: str
    table: Name
    alias: str
    has_alias: bool
    source: str | None
    condition: str
    using: tuple[str, ...]
    actions: tuple[Action, ...]
    returning: str | None
    source_at: int = 0

    @property
    def expressions(self) -> str:
        """The text of all conditions and values, in which the source's columns may be named."""
        parts = (
            each for action in self.actions for each in (action.condition, *(action.values or ()))
        )
        return "\n,".join([self.condition, *filter(None, parts)])


@cached_if_short
def parse_modification(text: str) -> Modification:
    """Parse a whole UPDATE, DELETE or MERGE, including any WITH clause before it."""
    reader = TokenReader(text)
    ctes = reader.until(*VERBS)
    verb = next(filter(reader.sees, VERBS), VERBS[0])
    reader.expect(verb)
    table = reader.name()
    has_alias = reader.accept("AS") or not (
        reader.at_end or reader.peek().keyword in _AFTER_A_TARGET
    )
    alias = reader.identifier() if has_alias else table[-1]
    source: str | None
    using: tuple[str, ...] = ()
    if verb == "MERGE INTO":
        reader.expect("USING")
        source_at = reader.peek().start
        source, condition, using = _merge_join(reader)
        actions = [_action(reader)]
        while reader.sees("WHEN"):
            actions.append(_action(reader))
    else:
        actions = [Action(MatchKind.BOTH, "DELETE")]
        if verb == "UPDATE":
            reader.expect("SET")
            assignments = _assignments(reader, "FROM", "WHERE", "RETURNING")
            actions = [Action(MatchKind.BOTH, verb, None, *assignments)]
        has_source = reader.accept("FROM" if verb == "UPDATE" else "USING")
        source_at = reader.peek().start
        source = reader.expression("WHERE", "RETURNING") if has_source else None
        condition = reader.expression("RETURNING") if reader.accept("WHERE") else "true"
    returning = clauses.returning(reader)
    reader.finish()
    return Modification(
        verb.split()[0],
        ctes,
        table,
        alias,
        has_alias,
        source,
        condition,
        using,
        tuple(actions),
        returning,
        source_at,
    )


@cached_if_short
def parse_do_update(text: str) -> Action:
    """Parse the text after ON CONFLICT DO UPDATE, from SET on."""
    reader = TokenReader(text)
    reader.expect("SET")
    assignments = _assignments(reader, "WHERE")
    condition = reader.expression() if reader.accept("WHERE") else None
    reader.finish()
    return Action(MatchKind.BOTH, "UPDATE", condition, *assignments)


def _merge_join(reader: TokenReader) -> tuple[str, str, tuple[str, ...]]:
    """Read the source of a MERGE, and return it with the join's condition and USING columns.

    A source that is itself a join has ON or USING clauses of its own. The last is the MERGE's.
    """
    start = reader.peek().start
    reader.expression("ON", "USING", "WHEN")
    while True:
        source = reader.text[start : reader.peek().start]
        using = reader.bracketed_list(reader.identifier) if reader.accept("USING") else ()
        if not using:
            reader.expect("ON")
        condition = (reader.until if using else reader.expression)("ON", "USING", "WHEN")
        if not (reader.sees("ON") or reader.sees("USING")):
            return source, condition or "true", using


def _action(reader: TokenReader) -> Action:
    """Read one WHEN clause of a MERGE."""
    reader.expect("WHEN")
    match = next((each for each in MatchKind if reader.accept(each.value)), None)
    if match is None:
        reader.fail("MATCHED or NOT MATCHED")
    if match is MatchKind.SOURCE_ONLY:
        reader.accept("BY TARGET")
    condition = reader.expression("THEN") if reader.accept("AND") else None
    reader.expect("THEN")
    if reader.accept("DO NOTHING"):
        return Action(match, "NOTHING", condition)
    if reader.accept("ERROR"):
        message = reader.until(*_AFTER_AN_ACTION)
        return Action(match, "ERROR", condition, values=(message,) if message else ())
    if match is not MatchKind.SOURCE_ONLY and reader.accept("DELETE"):
        return Action(match, "DELETE", condition)
    if match is not MatchKind.SOURCE_ONLY and reader.accept("UPDATE"):
        if reader.accept("SET") and not reader.accept("*"):
            return Action(match, "UPDATE", condition, *_assignments(reader, *_AFTER_AN_ACTION))
        return Action(match, "UPDATE", condition, None, None, clauses.by_name(reader))
    reader.expect("INSERT")
    if reader.accept("DEFAULT VALUES"):
        return Action(match, "INSERT", condition)
    columns = reader.bracketed_list(reader.identifier) if reader.sees("(") else None
    if columns or reader.sees("VALUES"):
        reader.expect("VALUES")
        return Action(match, "INSERT", condition, columns, _row(reader))
    by_name = clauses.by_name(reader)
    reader.accept("*")
    return Action(match, "INSERT", condition, None, None, by_name)


def _assignments(
    reader: TokenReader, *stops: str
) -> tuple[tuple[str, ...], tuple[str | None, ...]]:
    """Read the list after SET, and return its columns and their values.

    It may assign several columns at once, as in `(a, b) = (1, 2)`.
    """
    columns: list[str] = []
    values: list[str | None] = []
    while not columns or (
        reader.accept(",") and not (reader.at_end or any(map(reader.sees, stops)))
    ):
        is_list = reader.sees("(")
        names = reader.bracketed_list(reader.identifier) if is_list else (reader.identifier(),)
        reader.expect("=")
        columns += names
        if len(names) == 1 and not (is_list and reader.sees("ROW (")):
            values.append(_value(reader, ",", *stops))
            continue
        reader.accept("ROW")
        if not reader.sees("(") or reader.peek(1).keyword in ("SELECT", "FROM", "WITH"):
            raise NotSupportedError("SET (a, b) needs a list of values, such as (1, 2).")
        row = _row(reader)
        if len(row) != len(names):
            raise NotSupportedError(f"{len(names)} columns cannot be set to {len(row)} values.")
        values += row
    return tuple(columns), tuple(values)


def _row(reader: TokenReader) -> tuple[str | None, ...]:
    return reader.bracketed_list(lambda: _value(reader, ",", ")"))


def _value(reader: TokenReader, *stops: str) -> str | None:
    """Read an expression, and return its text, or None if it is DEFAULT."""
    value = reader.expression(*stops)
    return None if value.strip("() \n").upper() == "DEFAULT" else value
