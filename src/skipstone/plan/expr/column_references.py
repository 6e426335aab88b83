"""Finds where the text of a query refers to columns, or to a macro's parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from skipstone.common.identifiers import fold_case
from skipstone.plan.expr.duckdb_ast import walk
from skipstone.plan.expr.parameterize import Node, SourceText
from skipstone.sql.lexer.tokenizer import tokenize

Parse = Callable[[str], Node | None]
"""Returns DuckDB's syntax tree of a query, or None if it gives none."""


class Reference(NamedTuple):
    """The first part of a column's name in a text. `name` is case-folded."""

    name: str
    start: int
    end: int


def column_references(root: Node, text: str) -> list[Reference]:
    """Return the references in a query's text, in its order. A lambda's parameter is not one."""
    source, found = SourceText(text), set()
    for node in _free_columns(root, frozenset()):
        name = fold_case(node["column_names"][0])
        if (span := source.span(node)) and (token := next(tokenize(text, span[0]), None)):
            found |= (
                {Reference(name, token.start, token.end)}
                if fold_case(token.value) == name
                else set()
            )
    return sorted(found, key=lambda each: each.start)


def _free_columns(value: Any, bound: frozenset[str]) -> Iterator[Node]:
    if isinstance(value, dict):
        if value.get("class") == "COLUMN_REF" and fold_case(value["column_names"][0]) not in bound:
            yield value
        if is_lambda(value):
            names = (
                each["column_names"][0] for each in walk(value["lhs"]) if "column_names" in each
            )
            bound |= set(map(fold_case, names))
        value = list(value.values())
    for child in value if isinstance(value, list) else ():
        yield from _free_columns(child, bound)


def is_lambda(node: Node) -> bool:
    """Whether the node is a lambda, and not JSON's `->`, which has the same syntax."""
    if node.get("class") != "LAMBDA":
        return False
    has_keyword: bool = node.get("syntax_type") == "LAMBDA_KEYWORD"
    return has_keyword or any(each.get("class") == "COLUMN_REF" for each in walk(node["expr"]))
