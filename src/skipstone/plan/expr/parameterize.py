"""Splits the literals from a query, so that queries that differ only in them share one analysis.

    SELECT * FROM t WHERE a = 5 AND b = 'x'       has the literals 5 and 'x'

A regular expression finds the literals, so that a cached query need not be parsed. It is rough, and
may take part of a comment or a name for a literal. That is safe, because a literal may vary only
once it is *parameterized*: when DuckDB's parser has reported a constant at exactly its position.
Every other literal is *pinned*: the cached analysis serves only queries that have the same text
there.
"""

from __future__ import annotations

import re
from itertools import accumulate
from typing import Any, NamedTuple

Node = dict[str, Any]
"""A node of DuckDB's syntax tree."""

_LITERAL = re.compile(r"('[^']*(?:''[^']*)*'|(?<![\w.$#])[0-9]+(?:\.[0-9]+)?(?![\w.]))")


class LiteralSlot(NamedTuple):
    """A hole for one of the query's literals, which are numbered from 0."""

    number: int


class ParameterizedQuery:
    """A query's text, split into its literals and the rest.

    Attributes:
        parts: The text between the literals and the literals themselves, alternately.
        literals: The text of each literal, with its quotes.
        fingerprint: The key of the plan cache: the text between the literals, and whether each
            literal is a string or a number.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.parts: list[str] = _LITERAL.split(text)
        self.literals = self.parts[1::2]
        self.fingerprint = (*self.parts[::2], *(literal[0] == "'" for literal in self.literals))


def unquote(literal: str) -> str:
    """Return the value of a string literal."""
    return literal[1:-1].replace("''", "'")


class SourceText:
    """The text that a syntax tree came from, and which of its literals are parameterized.

    Args:
        split: The same text, split. It is None for a view, whose literals never vary.

    Attributes:
        slot_spans: The start and the end in the text of each parameterized literal.
    """

    def __init__(self, text: str, split: ParameterizedQuery | None = None) -> None:
        self.text = text
        self.slot_spans: dict[LiteralSlot, tuple[int, int]] = {}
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
        """Return the node's start and end in characters, if known. The tree counts bytes."""
        if "query_location" not in node:
            return None
        start = node["query_location"]
        end = start + node.get("query_location_length", 0)
        if self._char_at is None:
            return start, end
        found = start in self._char_at and end in self._char_at
        return (self._char_at[start], self._char_at[end]) if found else None

    def parameterize(self, constant: Node, typed_literal: Node | None = None) -> None:
        """Let the literal behind a constant node vary, if the text there is exactly that literal.

        Args:
            typed_literal: For `DATE '...'` and the like, the cast around the constant. The tree
                gives a position only for the cast.
        """
        span = self.span(typed_literal or constant)
        if span is None or span[1] not in self._by_end:
            return
        slot, literal = self._by_end[span[1]]
        start, end = span[1] - len(literal), span[1]
        kind, value = constant["literal"]["kind"], constant["literal"].get("text", "")
        if literal[0] == "'":
            # The E of an escaped string, or a string before this one, changes what it means.
            before = self.text[span[0] : start]
            stands_alone = not before or (typed_literal and re.fullmatch(r"[A-Za-z ]+ ", before))
            is_exact = kind == "STRING" and stands_alone and value == unquote(literal)
        else:
            written = self.text[span[0] : end]
            # A chained comparison: `value == written`, and `written` is one of the two.
            is_exact = kind in ("INTEGER", "NUMERIC") and value == written in (
                literal,
                f"-{literal}",
            )
        if is_exact:
            self.slot_spans[slot] = (start, end)
            self._slot_of[id(constant)] = (slot, "-" if self.text[span[0]] == "-" else "")

    def pin_between(self, start: int, end: int) -> None:
        """Pin the literals in this part of the text, since it is cut out or its values matter."""
        self.slot_spans = {
            slot: at for slot, at in self.slot_spans.items() if not start <= at[0] < end
        }

    def slot(self, constant: Node) -> tuple[LiteralSlot, str] | None:
        """Return the slot and sign that `parameterize` gave a constant, or None.

        A constant that has been pinned since then still has them.
        """
        return self._slot_of.get(id(constant))
