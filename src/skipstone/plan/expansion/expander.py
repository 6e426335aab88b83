"""Puts into a text what the lake's macros, types and sequences in it stand for.

    SELECT twice(n) FROM t WHERE m = 'low'::mood
    SELECT ((n) * 2) AS "twice(n)" FROM t WHERE m = 'low'::ENUM('low', 'high')

The planner then sees all that a query means, so that it skips as it would without the macro, and a
materialized view's digest changes with it. A call that cannot be expanded with certainty stays. The
statement is then unplannable, and DuckDB expands the call on the shadow catalog.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from skipstone.common.identifiers import DEFAULT_SCHEMA, TEMP, Name, fold_case
from skipstone.common.lru import LruCache
from skipstone.model.schema.definitions import View
from skipstone.model.schema.schema_objects import ObjectKind, SchemaObject
from skipstone.model.state.name_resolution import Namespace
from skipstone.plan.expansion.macro_template import MacroTemplate, may_follow
from skipstone.plan.expr.column_references import Parse
from skipstone.sql.codegen import sequence_calls
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.text_edits import with_replacements
from skipstone.sql.lexer.tokenizer import Token, TokenReader, tokenize
from skipstone.sql.parser.script import parse_name
from skipstone.sql.quoting import identifier

ColumnName = Callable[[str], str | None]
"""Returns the name that DuckDB makes for a select item, or None if it needs none to be made."""

_MAX_DEPTH, _MAX_GROWTH = 16, 1 << 20
_CACHED_TEXTS, _CACHED_LENGTH = 256, 4096
_END = Token("end", "", 0)
_BEFORE_A_VALUE = frozenset({
    "ALL", "AND", "BETWEEN", "BY", "CASE", "DEFAULT", "DISTINCT", "ELSE", "FROM", "GLOB", "HAVING",
    "ILIKE", "IN", "LIKE", "LIMIT", "NOT", "OFFSET", "ON", "OR", "QUALIFY", "RETURNING", "SELECT",
    "THEN", "USING", "WHEN", "WHERE",
})  # fmt: skip
_NOT_AFTER_A_CALL = (
    "AS (",
    "AS MATERIALIZED",
    "AS NOT",
    "USING KEY",
    "OVER",
    "FILTER",
    "WITHIN",
    "WITH ORDINALITY",
)
_CLAUSES = frozenset({
    "EXCEPT", "FROM", "GROUP", "HAVING", "INDEX", "INTERSECT", "LIMIT", "OFFSET", "ORDER",
    "QUALIFY", "RETURNING", "SELECT", "SET", "UNION", "VALUES", "WHERE", "WINDOW",
})  # fmt: skip
_WITH_A_FROM = ("EXTRACT", "OVERLAY", "SUBSTRING", "TRIM")


class Expander:
    """Expands texts in one namespace."""

    def __init__(self, namespace: Namespace, parse: Parse, column_name: ColumnName) -> None:
        self.namespace, self.parse, self.column_name = namespace, parse, column_name
        self._templates: dict[str, MacroTemplate | None] = {}
        self._views: dict[tuple[str, str], View] = {}
        self._texts: LruCache[str, str] = LruCache(_CACHED_TEXTS)

    def may_change(self, text: str) -> bool:
        """Whether the text may have something to expand. This is quick, even for a long one."""
        return bool(self.namespace.definitions.objects and self._suspects.search(text))

    @cached_property
    def _suspects(self) -> re.Pattern[str]:
        definitions = self.namespace.definitions
        calls = [*sequence_calls.FUNCTIONS, *(each.name for each in definitions.macros)]
        patterns = [re.escape(each.replace('"', '""')) + r"\W*\(" for each in calls]
        if types := [name for kind, _, name in definitions.objects if kind is ObjectKind.TYPE]:
            patterns += ["::", r"cast\W*\(", *(re.escape(each) + r"\s*'" for each in types)]
        return re.compile("|".join(patterns), re.IGNORECASE)

    def expand(self, text: str) -> str:
        if not self.may_change(text):
            return text
        if len(text) > _CACHED_LENGTH:
            return self._expand(text)
        return self._texts.get_or_make(text, lambda: self._expand(text))

    def _expand(self, original: str) -> str:
        text = original
        for _ in range(_MAX_DEPTH):
            if len(text) > len(original) + _MAX_GROWTH:
                break
            if not (edits := _Pass(self, text).edits()):
                return text
            text = with_replacements(text, edits)
        return original  # a macro calls itself

    def view(self, view: View) -> View:
        """Return the view with its text expanded. It finds objects in its schema, or in main."""
        if not self.may_change(view.sql):
            return view
        if view.schema == TEMP:
            return replace(view, sql=self.expand(view.sql))
        if (key := (view.id, view.name)) not in self._views:
            own = Namespace(self.namespace.definitions, (fold_case(view.schema),))
            sql = Expander(own, self.parse, self.column_name).expand(view.sql)
            self._views[key] = replace(view, sql=sql)
        return self._views[key]

    def plain_type(self, text: str) -> tuple[str, list[SchemaObject]]:
        """Return a type's SQL without the lake's types, and those that it had."""
        if not self.namespace.definitions.objects:
            return text, []
        found = _Pass(self, text).types_from(0)
        edits = [(start, end, _definition_of(each)) for start, end, each in found]
        return with_replacements(text, edits), [each for _, _, each in found]

    def macro_call(self, macro: SchemaObject, arguments: Sequence[str]) -> str | None:
        if macro.id not in self._templates:
            self._templates[macro.id] = MacroTemplate.of(macro, self.parse)
        template, definitions = self._templates[macro.id], self.namespace.definitions
        if (
            macro.schema != DEFAULT_SCHEMA
            and scan_names(macro.sql).names & definitions.object_names
        ):
            return None  # DuckDB may look such a name up in the macro's schema
        return template.filled(arguments, self.parse) if template else None


def _may_precede_value(token: Token) -> bool:
    return token.keyword in _BEFORE_A_VALUE or (token.kind == "symbol" and token.text not in ")]}")


def _definition_of(type_: SchemaObject) -> str:
    return type_.sql.removeprefix("AS ")


@dataclass
class _Level:
    """What a pass knows of one pair of brackets.

    Attributes:
        opener: The word before the opening bracket.
        item: In a select list, the position of the current item's first token.
        is_edited: Whether something in that item is replaced.
    """

    opener: str = ""
    clause: str = ""
    item: int = 0
    is_edited: bool = False


class _Pass:
    """One pass over a text, which expands the outermost calls."""

    def __init__(self, expander: Expander, text: str) -> None:
        self._expander, self._namespace, self._text = expander, expander.namespace, text
        self._tokens = [*tokenize(text, joins_numbers=True), _END, _END, _END]
        self._levels = [_Level()]
        self._edits: list[tuple[int, int, str]] = []

    def edits(self) -> list[tuple[int, int, str]]:
        at = 0
        while self._tokens[at].kind != "end":
            token, before = self._tokens[at], self._tokens[at - 1]
            if self._starts_type(at):
                for start, end, type_ in self.types_from(at):
                    self._replace(start, end, _definition_of(type_))
            elif token.kind in ("word", "quoted") and (
                after := self._call(at) or self._literal(at)
            ):
                at = after
                continue
            if token.text in "([{":
                self._levels.append(_Level(before.keyword))
            elif token.text in ")]}" and len(self._levels) > 1:
                self._end_item(at)
                self._levels.pop()
            elif token.text == "," or self._starts_clause(at):
                self._end_item(at)
                self._levels[-1].clause = (
                    self._levels[-1].clause if token.text == "," else token.keyword
                )
            at += 1
        self._end_item(at)
        return self._edits

    def _starts_clause(self, at: int) -> bool:
        keyword, before = self._tokens[at].keyword, self._tokens[at - 1].keyword
        if before in (".", "WITHIN") or (keyword == "FROM" and before == "DISTINCT"):
            return False
        if before == "AS" and keyword not in ("SELECT", "FROM"):
            return False
        if keyword == "FROM" and self._levels[-1].opener in _WITH_A_FROM:
            return False
        two_words = f"{keyword} {self._tokens[at + 1].keyword}"
        return keyword in _CLAUSES or two_words in ("ON CONFLICT", "WITH NO", "WITH DATA")

    def _end_item(self, at: int) -> None:
        """Give a select item that was edited the name which DuckDB would have made of its text."""
        level = self._levels[-1]
        if level.is_edited and level.clause in ("SELECT", "RETURNING") and level.item < at:
            end = self._tokens[at - 1].end
            item = TokenReader(self._text[self._tokens[level.item].start : end])
            if item.accept("DISTINCT ON ("):
                item.until(")")
            any(map(item.accept, (")", "DISTINCT", "ALL")))
            if name := self._expander.column_name(item.until()):
                self._edits.append((end, end, f" AS {identifier(name)}"))
        level.item, level.is_edited = at + 1, False

    def _replace(self, start: int, end: int, sql: str) -> None:
        self._edits.append((start, end, sql))
        for level in self._levels:
            level.is_edited = True

    def _starts_type(self, at: int) -> bool:
        if self._tokens[at - 1].keyword == "AS":
            return self._levels[-1].opener in ("CAST", "TRY_CAST")
        return self._tokens[at - 1].text == self._tokens[at - 2].text == ":"

    def types_from(self, at: int) -> list[tuple[int, int, SchemaObject]]:
        """Return the lake's types, with their places, in the type that starts at this token."""
        found, depth = [], 0
        while self._tokens[at].kind != "end":
            start, (name, at) = self._tokens[at].start, self._name_at(at)
            after = self._tokens[at].text
            is_type = name and (after in (",", ")", "[") if depth else after != "(")
            if is_type and (type_ := self._namespace.find_object(ObjectKind.TYPE, name)):
                found.append((start, self._tokens[at - 1].end, type_))
            if not name:
                depth += (self._tokens[at - 1].text == "(") - (self._tokens[at - 1].text == ")")
            if depth <= 0 and not (name and after == "("):
                break
        return found

    def _name_at(self, at: int) -> tuple[Name, int]:
        """Return the name that starts at a token, or () if none does, and the next position."""
        parts: list[str] = []
        while self._tokens[at].kind in ("word", "quoted"):
            parts.append(self._tokens[at].value)
            if self._tokens[at + 1].text != ".":
                return tuple(parts), at + 1
            at += 2
        return (), at + (not parts)

    def _call(self, at: int) -> int | None:
        """Expand the call that starts at this token, if any, and return the position after it."""
        name, opening = self._name_at(at)
        before, level = self._tokens[at - 1], self._levels[-1]
        if not name or self._tokens[opening].text != "(" or before.text == ".":
            return None
        is_table = before.keyword in ("JOIN", "LATERAL") or (
            level.clause == "FROM" and before.keyword in ("FROM", ",")
        )
        word = fold_case(name[-1])
        macro = self._namespace.find_object(
            ObjectKind.TABLE_MACRO if is_table else ObjectKind.MACRO, name
        )
        is_known = macro or (word in sequence_calls.FUNCTIONS and len(name) == 1)
        is_hidden = word in self._namespace.temp_objects.macros or level.clause == "INDEX"
        if is_hidden or not (is_known and (is_table or _may_precede_value(before))):
            return None
        reader = TokenReader(self._text, self._tokens[opening].start)
        arguments = reader.bracketed_list(lambda: reader.until(",", ")"))
        arguments = () if arguments == ("",) else arguments
        if any(map(reader.sees, _NOT_AFTER_A_CALL)):
            return None
        sql = (
            self._expander.macro_call(macro, arguments)
            if macro
            else self._sequence(word, arguments)
        )
        if not sql or (macro and not self._keeps_meaning(at, sql, is_table)):
            return None
        while (
            self._tokens[opening].kind != "end"
            and self._tokens[opening].start < reader.peek().start
        ):
            opening += 1
        self._replace(self._tokens[at].start, self._tokens[opening - 1].end, sql)
        return opening

    def _keeps_meaning(self, at: int, sql: str, is_table: bool) -> bool:
        """Whether a macro's body means at this token what its call does."""
        may_name_an_item = any(
            each.clause in ("ORDER", "GROUP") or each.opener == "ON" for each in self._levels
        )
        if may_name_an_item and sum(each.text not in "()+-" for each in tokenize(sql)) == 1:
            return False  # it would be taken for a select item's alias or position
        return is_table or may_follow([self._tokens[at - n].keyword for n in (2, 1)], sql)

    def _literal(self, at: int) -> int | None:
        """Expand a literal such as `mood 'low'`, if one starts here. Return the next position."""
        name, text = (self._tokens[at].value,), self._tokens[at + 1]
        if text.kind != "string" or not _may_precede_value(self._tokens[at - 1]):
            return None
        if type_ := self._namespace.find_object(ObjectKind.TYPE, name):
            self._replace(
                self._tokens[at].start, text.end, f"CAST({text.text} AS {_definition_of(type_)})"
            )
        return at + 2 if type_ else None

    def _sequence(self, function: str, arguments: Sequence[str]) -> str | None:
        """Return the call with a handle, if its first argument is the name of a sequence."""
        reader = TokenReader(arguments[0] if arguments else "")
        name = reader.next()
        reader.accept(": : REGCLASS")  # as PostgreSQL's dumps have it
        if name.kind != "string" or not name.value or not reader.at_end:
            return None
        sequence = self._namespace.find_object(ObjectKind.SEQUENCE, parse_name(name.value))
        others = [*arguments[1:], *["true"] * (function == "setval" and len(arguments) == 2)]
        return sequence_calls.call(function, sequence, *others) if sequence else None
