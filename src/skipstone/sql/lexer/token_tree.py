"""SQL as a tree of tokens, in which a bracket and all that it holds are one part."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from skipstone.sql.lexer.tokenizer import Token, tokenize


class TokenNode(NamedTuple):
    token: Token
    end: int
    inner: TokenTree | None = None


class TokenTree:
    """Keywords are given in upper case, several to a string."""

    def __init__(self, whole: str, parts: Sequence[TokenNode]) -> None:
        self._whole, self.parts = whole, parts

    @staticmethod
    def of(text: str) -> TokenTree:
        """Its brackets must match."""
        levels: list[list[TokenNode]] = [[]]
        for token in tokenize(text):
            if token.keyword in (")", "]", "}"):
                inner = TokenTree(text, levels.pop())
                levels[-1][-1] = TokenNode(levels[-1][-1].token, token.end, inner)
                continue
            levels[-1].append(TokenNode(token, token.end))
            if token.keyword in ("(", "[", "{"):
                levels.append([])
        return TokenTree(text, levels[0])

    @property
    def text(self) -> str:
        return self._whole[self.parts[0].token.start : self.parts[-1].end] if self else ""

    @property
    def bare(self) -> TokenTree:
        """Without the parentheses that enclose it."""
        inner = self.inside(0) if len(self) == 1 else None
        return self if inner is None else inner.bare

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, span: slice) -> TokenTree:
        return TokenTree(self._whole, self.parts[span])

    def keyword(self, at: int) -> str:
        return self.parts[at].token.keyword if -len(self) <= at < len(self) else ""

    def inside(self, at: int) -> TokenTree | None:
        """What the parentheses at that place hold."""
        return self.parts[at].inner if self.keyword(at) == "(" else None

    def has(self, keywords: str, at: int = 0) -> bool:
        return all(self.keyword(i) == word for i, word in enumerate(keywords.split(), at))

    def find(self, keywords: str) -> int | None:
        return next((at for at in range(len(self)) if self.has(keywords, at)), None)

    def split(self, keyword: str = ",") -> list[TokenTree]:
        cuts = [at for at, part in enumerate(self.parts) if part.token.keyword == keyword]
        spans = zip([-1, *cuts], [*cuts, len(self)], strict=True)
        return [self[before + 1 : after] for before, after in spans] if self else []

    def walk(self) -> Iterator[tuple[TokenTree, int]]:
        """The place of each part at every depth, in the order of the text."""
        for at, part in enumerate(self.parts):
            yield self, at
            if part.inner:
                yield from part.inner.walk()

    def replacing(self, changes: Sequence[tuple[TokenTree, str]]) -> str:
        """Its text, with others for these phrases of it, which are in order and do not overlap."""
        pieces, at = [], self.parts[0].token.start
        for old, new in changes:
            pieces += [self._whole[at : old.parts[0].token.start], new]
            at = old.parts[-1].end
        return "".join([*pieces, self._whole[at : self.parts[-1].end]])
