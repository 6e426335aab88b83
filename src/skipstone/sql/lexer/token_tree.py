"""SQL as a tree of tokens, nested by its brackets, for matching and editing it without a parser."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from skipstone.sql.lexer.tokenizer import Token, tokenize


class TokenNode(NamedTuple):
    """One token, or an opening bracket with everything up to its closing bracket.

    Attributes:
        end: The offset in the text after the token, or after the closing bracket.
        inner: What the brackets hold.
    """

    token: Token
    end: int
    inner: TokenTree | None = None


class TokenTree:
    """A sequence of tokens in which each bracketed group counts as one node.

    For example, `f(a, b) + 1` has four nodes: `f`, `(a, b)`, `+` and `1`. A slice is again a tree.
    Methods take keywords in upper case, several to a string, as in `find("GROUP BY")`.

    Args:
        whole: The complete text, to which the offsets of the nodes refer.
    """

    def __init__(self, whole: str, parts: Sequence[TokenNode]) -> None:
        self._whole, self.nodes = whole, parts

    @staticmethod
    def from_text(text: str) -> TokenTree:
        """Return the tree of a text, whose brackets must match."""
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
        return self._whole[self.nodes[0].token.start : self.nodes[-1].end] if self else ""

    @property
    def bare(self) -> TokenTree:
        """The tree without any parentheses that enclose all of it."""
        inner = self.inside(0) if len(self) == 1 else None
        return self if inner is None else inner.bare

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, span: slice) -> TokenTree:
        return TokenTree(self._whole, self.nodes[span])

    def keyword(self, at: int) -> str:
        """Return the keyword of the node at this index, or "" if there is none."""
        return self.nodes[at].token.keyword if -len(self) <= at < len(self) else ""

    def inside(self, at: int) -> TokenTree | None:
        """Return what the parentheses at this index hold, or None if there are none."""
        return self.nodes[at].inner if self.keyword(at) == "(" else None

    def has(self, keywords: str, at: int = 0) -> bool:
        """Whether the nodes from this index on are these keywords."""
        return all(self.keyword(i) == word for i, word in enumerate(keywords.split(), at))

    def find(self, keywords: str) -> int | None:
        """Return the index at which the keywords first occur outside any brackets, or None."""
        return next((at for at in range(len(self)) if self.has(keywords, at)), None)

    def split(self, keyword: str = ",") -> list[TokenTree]:
        """Split the tree at each occurrence of the keyword outside any brackets."""
        cuts = [at for at, node in enumerate(self.nodes) if node.token.keyword == keyword]
        spans = zip([-1, *cuts], [*cuts, len(self)], strict=True)
        return [self[before + 1 : after] for before, after in spans] if self else []

    def walk(self) -> Iterator[tuple[TokenTree, int]]:
        """Yield the tree and the index of each node at every depth, in the order of the text."""
        for at, node in enumerate(self.nodes):
            yield self, at
            if node.inner:
                yield from node.inner.walk()

    def replacing(self, changes: Sequence[tuple[TokenTree, str]]) -> str:
        """Return the tree's text with some of its slices replaced by other text.

        The slices must be in order, and must not overlap.
        """
        texts, at = [], self.nodes[0].token.start
        for old, new in changes:
            texts += [self._whole[at : old.nodes[0].token.start], new]
            at = old.nodes[-1].end
        return "".join([*texts, self._whole[at : self.nodes[-1].end]])
