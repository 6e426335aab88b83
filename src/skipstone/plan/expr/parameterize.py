"""Separates a query's literals from the rest, so that queries of one shape share their analysis.

The pattern here is rough: it may take part of a comment or a name for a literal. That is safe,
because a literal may vary only once it is `freed`: when DuckDB's parser has reported a constant
at exactly its place. Every other one is part of the shape.
"""

from __future__ import annotations

import re
from itertools import accumulate
from typing import Any, NamedTuple

Node = dict[str, Any]
"""A node of DuckDB's syntax tree."""

_LITERAL = re.compile(r"('[^']*(?:''[^']*)*'|(?<![\w.$#])[0-9]+(?:\.[0-9]+)?(?![\w.]))")


class LiteralSlot(NamedTuple):
    """The nth literal of the query."""

    number: int


class ParameterizedQuery:
    def __init__(self, text: str) -> None:
        self.text = text
        self.parts: list[str] = _LITERAL.split(text)
        self.literals = self.parts[1::2]
        self.skeleton = (*self.parts[::2], *(literal[0] == "'" for literal in self.literals))


def unquote(literal: str) -> str:
    return literal[1:-1].replace("''", "'")


class SourceText:
    """The text that a syntax tree came from: a query's, or a view's, whose literals are fixed."""

    def __init__(self, text: str, split: ParameterizedQuery | None = None) -> None:
        self.text = text
        self.freed: dict[LiteralSlot, tuple[int, int]] = {}
        self._slot_of: dict[int, tuple[LiteralSlot, str]] = {}
        ends = list(accumulate(map(len, split.parts))) if split else []
        self._by_end = {
            ends[2 * n + 1]: (LiteralSlot(n), literal)
            for n, literal in enumerate(split.literals if split else ())
        }
        self._char_at: dict[int, int] | None = None
        if not text.isascii():
            widths = (len(char.encode(errors="replace")) for char in text)
            self._char_at = {byte: n for n, byte in enumerate(accumulate(widths, initial=0))}

    def span(self, node: Node) -> tuple[int, int] | None:
        """Where the node is, in characters. DuckDB counts bytes."""
        if "query_location" not in node:
            return None
        start = node["query_location"]
        end = start + node.get("query_location_length", 0)
        if self._char_at is None:
            return start, end
        found = start in self._char_at and end in self._char_at
        return (self._char_at[start], self._char_at[end]) if found else None

    def free(self, constant: Node, typed_literal: Node | None = None) -> None:
        """Let the literal behind a constant vary. That of DATE '...' has only its cast's place."""
        span = self.span(typed_literal or constant)
        if span is None or span[1] not in self._by_end:
            return
        slot, literal = self._by_end[span[1]]
        start, end = span[1] - len(literal), span[1]
        kind, value = constant["literal"]["kind"], constant["literal"].get("text", "")
        if literal[0] == "'":
            # The E of an escaped string, or a string before this one, changes what it means.
            before = self.text[span[0] : start]
            alone = not before or (typed_literal and re.fullmatch(r"[A-Za-z ]+ ", before))
            sound = kind == "STRING" and alone and value == unquote(literal)
        else:
            written = self.text[span[0] : end]
            sound = kind in ("INTEGER", "NUMERIC") and value == written in (literal, f"-{literal}")
        if sound:
            self.freed[slot] = (start, end)
            self._slot_of[id(constant)] = (slot, "-" if self.text[span[0]] == "-" else "")

    def fix_between(self, start: int, end: int) -> None:
        """For text that is cut out, with its literals."""
        self.freed = {slot: at for slot, at in self.freed.items() if not start <= at[0] < end}

    def slot(self, constant: Node) -> tuple[LiteralSlot, str] | None:
        """A freed constant's slot, and the sign before it."""
        return self._slot_of.get(id(constant))
