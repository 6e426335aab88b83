"""Splits SQL into tokens as DuckDB does, and provides the reader that the parsers use."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn, TypeVar

from skipstone.common.identifiers import Name
from skipstone.errors import ProgrammingError

T = TypeVar("T")

# DuckDB treats these Unicode characters as spaces, besides the ASCII ones.
_SPACES = r" \t\n\r\f\v\u00a0\u2000-\u200f\u202f\u205f\u2060\u3000\ufeff"
# What can start a word: A-Z, a-z, _, and any character beyond ASCII that is not a space.
_LETTER = rf"[^\x00-\x40\[-^`{{-\x7f{_SPACES}]"
_TOKEN = re.compile(
    rf"""(?P<space>[{_SPACES}]+|--[^\n\r]*)
    |(?P<comment>/\*)
    |(?P<string>'[^']*(?:''[^']*)*'
        |[eE]'[^'\\]*(?:(?:\\.|'')[^'\\]*)*'
        |(?P<tag>\$(?:{_LETTER}\w*)?\$).*?(?P=tag))
    |(?P<quoted>"[^"]*(?:""[^"]*)*"|`[^`]*(?:``[^`]*)*`)
    |(?P<word>{_LETTER}(?:{_LETTER}|[0-9$])*)
    |(?P<number>[0-9][0-9_]*(?:\.[0-9]*)?(?:[eE][+-]?[0-9]+)?|\.[0-9]+)
    |(?P<symbol>.)""",
    re.VERBOSE | re.DOTALL,
)
_NUMBERS = re.compile(r"(?<=[(\[])(?:\s*-?[0-9]+\s*,){16,}+")
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_ESCAPE = re.compile(r"''|\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{4})|(.))", re.DOTALL)
_CONTROLS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_ERROR_CONTEXT_LENGTH = 60


class Token(NamedTuple):
    """One token of SQL, exactly as it is written at offset `start`.

    `kind` is "word", "quoted" (a name in quotes), "string", "number", "symbol" or "end". A symbol
    is one character, so `=>` is two tokens.
    """

    kind: str
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def keyword(self) -> str:
        """The text in upper case for a word or symbol, and "" for any other token.

        So nothing in quotes can be mistaken for a keyword.
        """
        return self.text.upper() if self.kind in ("word", "symbol") else ""

    @property
    def value(self) -> str:
        """The text without its quotes and escapes."""
        quote = self.text[:1]
        if self.kind in ("quoted", "string") and quote in "'\"`":
            return self.text[1:-1].replace(quote * 2, quote)
        if self.kind == "string" and quote == "$":
            tag = self.text.index("$", 1) + 1
            return self.text[tag:-tag]
        if self.kind == "string":
            return unescaped(self.text[2:-1])
        return self.text


def unescaped(text: str) -> str:
    """Return the text with its backslash escapes and doubled single quotes resolved."""
    return _ESCAPE.sub(_unescape, text)


def _unescape(match: re.Match[str]) -> str:
    octal, byte, unicode, other = match.groups()
    if digits := octal or byte or unicode:
        return chr(int(digits, 8 if octal else 16))
    return _CONTROLS.get(other, other or "'")


def tokenize(text: str, at: int = 0, joins_numbers: bool = False) -> Iterator[Token]:
    """Yield the tokens from offset `at` on, without spaces and comments.

    With `joins_numbers`, a long list of integers that follows an opening bracket is one token,
    which makes a huge IN list quick to pass over.
    """
    while match := _TOKEN.match(text, at):
        kind, at = match.lastgroup or "", match.end()
        if kind == "comment":
            at = _end_of_comment(text, at)
        elif kind != "space":
            yield Token(kind, match.group(), match.start())
            if joins_numbers and kind == "symbol" and (numbers := _NUMBERS.match(text, at)):
                at = numbers.end()
                yield Token("number", numbers.group(), numbers.start())


def _end_of_comment(text: str, at: int) -> int:
    """Return the offset after the block comment that is open at `at`. Comments can nest."""
    depth = 1
    for edge in _COMMENT_EDGE.finditer(text, at):
        depth += 1 if edge.group() == "/*" else -1
        if not depth:
            return edge.end()
    raise syntax_error("this comment is never closed", text, at - 2)


def syntax_error(cause: str, text: str, at: int) -> ProgrammingError:
    """Return an error that quotes the line, with a caret under offset `at`."""
    start = max(text.rfind("\n", 0, at) + 1, at - _ERROR_CONTEXT_LENGTH)
    line = text[start : at + _ERROR_CONTEXT_LENGTH].split("\n")[0]
    label = f"LINE {text.count(chr(10), 0, at) + 1}: "
    caret = " " * (len(label) + at - start) + "^"
    return ProgrammingError(f"Syntax error: {cause}.\n\n{label}{line}\n{caret}")


class TokenReader:
    """A position in one statement, from which a recursive-descent parser reads tokens.

    Methods take keywords in upper case, several to a string, as in `accept("IF NOT EXISTS")`. Past
    the last token, the reader gives tokens of the kind "end".
    """

    def __init__(self, text: str, at: int = 0) -> None:
        self.text = text
        self._unread = tokenize(text, at)
        self._ahead: list[Token] = []

    def peek(self, ahead: int = 0) -> Token:
        while len(self._ahead) <= ahead:
            self._ahead.append(next(self._unread, Token("end", "", len(self.text))))
        return self._ahead[ahead]

    def next(self) -> Token:
        self.peek()
        return self._ahead.pop(0)

    @property
    def at_end(self) -> bool:
        return self.peek().kind == "end"

    def sees(self, keywords: str) -> bool:
        """Whether these keywords come next. Nothing is consumed."""
        return all(self.peek(i).keyword == word for i, word in enumerate(keywords.split()))

    def accept(self, keywords: str) -> bool:
        """Consume these keywords if they all come next, and return whether they did."""
        if not self.sees(keywords):
            return False
        del self._ahead[: len(keywords.split())]
        return True

    def expect(self, keywords: str) -> None:
        """Consume these keywords, or raise a syntax error."""
        if not self.accept(keywords):
            self.fail(keywords)

    def finish(self) -> None:
        """Raise a syntax error unless the whole statement has been read."""
        if not self.at_end:
            self.fail("the end of the statement")

    def fail(self, expected: str) -> NoReturn:
        """Raise a syntax error at the next token, which says what was expected instead."""
        token = self.peek()
        found = (
            "the statement ends" if self.at_end else f"found {token.text[:_ERROR_CONTEXT_LENGTH]}"
        )
        raise syntax_error(f"expected {expected}, but {found}", self.text, token.start)

    def identifier(self) -> str:
        if self.peek().kind not in ("word", "quoted", "string") or not self.peek().value:
            self.fail("a name")
        return self.next().value

    def name(self) -> Name:
        """Read a name that may have several parts, such as `schema.table`."""
        parts = [self.identifier()]
        while self.accept("."):
            parts.append(self.identifier())
        return tuple(parts)

    def bracketed_list(self, item: Callable[[], T]) -> tuple[T, ...]:
        """Read `(item, ...)`, calling `item` for each. A trailing comma is allowed."""
        self.expect("(")
        items = [item()]
        while self.accept(",") and not self.sees(")"):
            items.append(item())
        self.expect(")")
        return tuple(items)

    def comma_list(self, item: Callable[[], T]) -> tuple[T, ...]:
        """Read `item, ...`, with at least one item and no parentheses."""
        items = [item()]
        while self.accept(","):
            items.append(item())
        return tuple(items)

    def until(self, *stops: str) -> str:
        """Read and return the text up to the first of the stops, or to the end.

        The stop itself is not consumed. A stop does not count inside brackets or CASE, nor directly
        after a dot, AS or DISTINCT.
        """
        start = end = self.peek().start
        firsts = {stop.split()[0] for stop in stops}
        depth = cases = 0
        names_next = False
        while (token := self.peek()).kind != "end":
            keyword = token.keyword
            if not depth and not names_next:
                if not cases and keyword in firsts and any(map(self.sees, stops)):
                    break
                cases += (keyword == "CASE") - (keyword == "END" and cases > 0)
            depth += (keyword in ("(", "[", "{")) - (keyword in (")", "]", "}"))
            if depth < 0:
                self.fail("an opening bracket before this")
            names_next = keyword in (".", "AS", "DISTINCT")
            end = self.next().end
        return self.text[start:end]

    def expression(self, *stops: str) -> str:
        """Read as `until` does, but raise a syntax error if there is no text."""
        return self.until(*stops) or self.fail("an expression")

    def rest(self) -> str:
        """Return the remaining text without consuming it. Raise a syntax error if there is none."""
        if self.at_end:
            self.fail("a query")
        return self.text[self.peek().start :]
