"""Cuts long lists of literals short, where only a statement's form matters."""

import re

from skipstone.sql.lexer.tokenizer import tokenize

_STRING = r"'[^']*+(?:''[^']*+)*+'"
_LITERAL = (
    rf"\s*+(?:[-+]?[0-9]++(?:\.[0-9]*+)?(?:e[-+]?[0-9]++)?|(?:[a-z]++\s++)?{_STRING}"
    r"|null|true|false|\$\w++)(?:::\w++)?\s*+"
)
_ROW = rf"\s*+\({_LITERAL}(?:,{_LITERAL})*+\)\s*+"
_ITEM = rf"(?:{_LITERAL}|{_ROW})"
# Two items stay, so that a list is still one. The group has the others.
_LIST = rf"{_ITEM},{_ITEM}((?:,{_ITEM}(?=[,)\]]))++)"
_AFTER = {
    "IN": re.compile(rf"\s*+\({_LIST}", re.IGNORECASE),
    "[": re.compile(_LIST, re.IGNORECASE),
    "VALUES": re.compile(rf"{_ROW},{_ROW}((?:,{_ROW})++)", re.IGNORECASE),
}


def with_short_lists(text: str) -> str:
    """Return the text with only two items of each IN, list and VALUES that is made of literals."""
    kept, at, tokens = [], 0, tokenize(text)
    while token := next(tokens, None):
        if (pattern := _AFTER.get(token.keyword)) and (found := pattern.match(text, token.end)):
            kept.append(text[at : found.start(1)])
            tokens = tokenize(text, at := found.end(1))
    return "".join([*kept, text[at:]])
