"""Shortens long lists of literals, for uses in which only a statement's structure matters."""

import re

from skipstone.common.lru import cached_if_short
from skipstone.sql.lexer.tokenizer import tokenize

_STRING = r"'[^']*+(?:''[^']*+)*+'"
_LITERAL = (
    rf"\s*+(?:[-+]?[0-9]++(?:\.[0-9]*+)?(?:e[-+]?[0-9]++)?|(?:[a-z]++\s++)?{_STRING}"
    r"|null|true|false|\$\w++)(?:::\w++)?\s*+"
)
_ROW = rf"\s*+\({_LITERAL}(?:,{_LITERAL})*+\)\s*+"
_ITEM = rf"(?:{_LITERAL}|{_ROW})"
# Two items are kept, so that the result is still a list. The regex group captures the others.
_LIST = rf"{_ITEM},{_ITEM}((?:,{_ITEM}(?=[,)\]]))++)"
_LIST_AFTER = {
    "IN": re.compile(rf"\s*+\({_LIST}", re.IGNORECASE),
    "[": re.compile(_LIST, re.IGNORECASE),
    "VALUES": re.compile(rf"{_ROW},{_ROW}((?:,{_ROW})++)", re.IGNORECASE),
}


@cached_if_short
def with_short_lists(text: str) -> str:
    """Return the text with each IN, `[...]` and VALUES of literals cut to two items.

    For example, `x IN (1, 2, 3, 4)` becomes `x IN (1, 2)`.
    """
    kept, at, tokens = [], 0, tokenize(text)
    while token := next(tokens, None):
        if (pattern := _LIST_AFTER.get(token.keyword)) and (
            found := pattern.match(text, token.end)
        ):
            kept.append(text[at : found.start(1)])
            tokens = tokenize(text, at := found.end(1))
    return "".join([*kept, text[at:]])
