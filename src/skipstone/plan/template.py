"""The user's text, with holes where tables and varying literals stand.

Splicing into the text, and not printing a changed tree, keeps everything else exactly as written.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath
from typing import NamedTuple

from skipstone.model.names import fold
from skipstone.plan import tree
from skipstone.plan.literals import Node, Slot, SourceText
from skipstone.plan.scopes import Reference
from skipstone.plan.tree import UnclearError
from skipstone.sql.quoting import identifier
from skipstone.sql.tokens import Token, TokenReader, tokenize


class FileName(NamedTuple):
    """A file that stands in FROM."""

    path: str

    @property
    def alias(self) -> str:
        return PurePath(self.path).name.lstrip(".").partition(".")[0] or self.path


Piece = str | Slot | Reference | FileName


class Template:
    def __init__(self, source: SourceText) -> None:
        self._source = source
        self._edits: dict[tuple[int, int], list[Piece]] = {}

    @property
    def edit_count(self) -> int:
        return len(self._edits)

    def references(self) -> Iterator[Reference]:
        for pieces in self._edits.values():
            yield from (piece for piece in pieces if isinstance(piece, Reference))

    def replace_table(self, node: Node, pieces: list[Piece], default_alias: str) -> None:
        name = tree.name_of(node)
        tokens = self._tokens(node, 2 * len(name) + 1)
        if "alias" in node and [token.text for token in tokens[1:2]] == [":"]:  # alias: table
            del tokens[:2]
        _check(tokens, name)
        alias = "" if "alias" in node else f" AS {identifier(default_alias)}"
        self._edits[tokens[0].start, tokens[2 * len(name) - 2].end] = [" ", *pieces, alias + " "]

    def cut_at_clause(self, node: Node, pieces: list[Piece]) -> list[Piece]:
        """Gives the pieces that are to stand for the table."""
        reader = self._reader(node)
        reader.next()
        reader.until("AT ( VERSION", "AT ( TIMESTAMP")
        span, arguments = self._cut_call(reader, "AT")
        self._edits[span] = [" "]
        moment = TokenReader(arguments)
        moment.until(">")
        moment.next()
        return _with_parameters(pieces, node["at_clause"], moment.until())

    def replace_function(self, node: Node, pieces: list[Piece]) -> None:
        name = tree.function_name(node)
        alias = "" if "alias" in node else f" AS {identifier(name)}"
        reader = self._reader(node)
        reader.until(f"{name.upper()} (")
        span, arguments = self._cut_call(reader, name.upper())
        self._edits[span] = [" ", *_with_parameters(pieces, node, arguments), alias + " "]

    def _cut_call(self, reader: TokenReader, word: str) -> tuple[tuple[int, int], str]:
        start = reader.peek().start
        if not reader.accept(f"{word} ("):
            raise UnclearError(f"DuckDB does not say where {word} stands")
        arguments = reader.until(")")
        end = reader.next().end
        self._source.fix_between(start, end)
        return (start, end), arguments

    def _reader(self, node: Node) -> TokenReader:
        span = self._source.span(node)
        return TokenReader(self._source.text, span[0] if span else len(self._source.text))

    def drop_qualifiers(self, column: Node, count: int) -> None:
        tokens = self._tokens(column, 2 * count + 1)
        _check(tokens, tuple(column["column_names"][: count + 1]))
        self._edits[tokens[0].start, tokens[-1].start] = [" "]

    def pieces(self) -> list[Piece]:
        slots: dict[tuple[int, int], list[Piece]] = {
            span: [slot] for slot, span in self._source.freed.items()
        }
        pieces: list[Piece] = []
        at = 0
        for (start, end), edit in sorted((self._edits | slots).items(), key=lambda item: item[0]):
            if start < at:
                raise UnclearError("two of its parts overlap")
            pieces += [self._source.text[at:start], *edit]
            at = end
        return [*pieces, self._source.text[at:]]

    def _tokens(self, node: Node, count: int) -> list[Token]:
        span = self._source.span(node)
        return list(islice(tokenize(self._source.text, span[0]), count)) if span else []


def _with_parameters(table: list[Piece], cut: Node, text: str) -> list[Piece]:
    """The parameters of text that is cut out must stay in their place, though they do nothing."""
    if not any(node.get("class") == "PARAMETER" for node in tree.walk(cut)):
        return table
    return ["(FROM ", *table, f" WHERE true OR row({text}\n) IS NULL)"]


def _check(tokens: list[Token], name: tuple[str, ...]) -> None:
    """The tree's positions are trusted only where the text there spells the name."""
    written = [fold(token.value) for token in tokens[: 2 * len(name) - 1]]
    if written[::2] != list(map(fold, name)) or written[1::2] != ["."] * (len(name) - 1):
        raise UnclearError(f'DuckDB does not say where "{name[-1]}" stands')
