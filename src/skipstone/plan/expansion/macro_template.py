"""A macro's body as a text into which the arguments of a call can be put."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from skipstone.common.identifiers import fold_case
from skipstone.model.schema.schema_objects import ObjectKind, SchemaObject
from skipstone.plan.expr.column_references import (
    Parse,
    Reference,
    column_references,
    is_lambda,
)
from skipstone.plan.expr.constants import CLOCK_WORDS
from skipstone.plan.expr.duckdb_ast import walk
from skipstone.sql.ast import QUERY_STARTS
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.text_edits import with_replacements
from skipstone.sql.lexer.tokenizer import TokenReader, tokenize
from skipstone.sql.quoting import subquery

_SELECT = "SELECT "


@dataclass(frozen=True)
class MacroTemplate:
    """The body of a macro that has one form, and no types on its parameters.

    Attributes:
        defaults: For each parameter, in order, the SQL of its default or None.
        uses: The references to parameters in the body.
        binds_names: Whether the body has a query or a lambda, whose names could capture a column of
            an argument.
    """

    defaults: dict[str, str | None]
    body: str
    uses: Sequence[Reference]
    binds_names: bool

    @staticmethod
    def of(macro: SchemaObject, parse: Parse) -> MacroTemplate | None:
        """Return the macro's template, or None if only DuckDB can expand it."""
        reader = TokenReader(macro.sql)
        items = (
            () if reader.accept("( )") else reader.bracketed_list(lambda: reader.until(",", ")"))
        )
        parameters = [
            _named(each) or (fold_case(TokenReader(each).identifier()), None) for each in items
        ]
        is_typed = any(not _named(each) and len(list(tokenize(each))) > 1 for each in items)
        reader.expect("AS")
        is_table = macro.kind is ObjectKind.TABLE_MACRO and reader.accept("TABLE")
        body, prefix = reader.rest(), "" if is_table else _SELECT
        reader.until(", (")
        is_overloaded = not reader.at_end and _starts_another_form(reader)
        if is_typed or is_overloaded or (root := parse(prefix + body)) is None:
            return None
        defaults, shift = dict(parameters), len(prefix)
        uses = [
            Reference(each.name, each.start - shift, each.end - shift)
            for each in column_references(root, prefix + body)
            if each.name in defaults
        ]
        binds_names = is_table or any(
            each.get("class") == "SUBQUERY" or is_lambda(each) for each in walk(root)
        )
        tokens, starts = list(tokenize(body)), {each.start for each in uses}
        for token, after in pairwise(tokens):
            is_qualifier = after.text == "." and fold_case(token.value) in defaults
            if is_qualifier and (binds_names or token.start not in starts):
                return None  # that is a method's call, or may be a table's alias
        return MacroTemplate(defaults, body, uses, binds_names)

    def filled(self, arguments: Sequence[str], parse: Parse) -> str | None:
        """Return the body for a call, in brackets, or None if only DuckDB can tell its meaning."""
        values, names = dict(self.defaults), list(self.defaults)
        named = dict(filter(None, map(_named, arguments)))
        positional = arguments[: len(arguments) - len(named)]
        if len(positional) > len(names) or any(map(_named, positional)):
            return None
        if not named.keys() <= set(names[len(positional) :]):
            return None
        values |= dict(zip(names, positional, strict=False)) | named
        if not all(each and each != "*" for each in values.values()):
            return None
        if self.binds_names and any(_has_column(each or "", parse) for each in values.values()):
            return None
        tokens = list(tokenize(self.body))
        for use in self.uses:
            before = [each.keyword for each in tokens if each.start < use.start]
            if not may_follow(before[-2:], subquery(values[use.name] or "")):
                return None
        edits = [(each.start, each.end, subquery(values[each.name] or "")) for each in self.uses]
        return subquery(with_replacements(self.body, edits))


def may_follow(keywords: Sequence[str], bracketed: str) -> bool:
    """Whether a value in brackets is still read as one value, after the last two of some tokens.

    `x IN (l)` is not `x IN l`, and `ANY ((SELECT ...))` is not `ANY` of a scalar subquery.
    """
    *_, earlier, last = "", "", *keywords
    first = next((each.keyword for each in tokenize(bracketed) if each.text != "("), "")
    takes_query = last == "(" and earlier in ("ALL", "ANY", "ARRAY", "IN", "SOME")
    return last != "IN" and not (takes_query and first in QUERY_STARTS)


def _starts_another_form(reader: TokenReader) -> bool:
    """Whether `, (parameters) AS` occurs from here on, outside of brackets."""
    while reader.accept(", ("):
        reader.until(")")
        if reader.accept(") AS"):
            return True
        reader.accept(")")
        reader.until(", (")
    return False


def _named(item: str) -> tuple[str, str] | None:
    """Return the name and the value of `name := value`."""
    reader = TokenReader(item)
    name = fold_case(reader.next().value)
    return (name, reader.rest()) if reader.accept(": =") or reader.accept("= >") else None


def _has_column(sql: str, parse: Parse) -> bool:
    if all(token.kind not in ("word", "quoted") for token in tokenize(sql)):
        return False
    root = parse(text := _SELECT + sql)
    names = {each.name for each in column_references(root, text)} if root else scan_names(sql).names
    return not names <= CLOCK_WORDS
