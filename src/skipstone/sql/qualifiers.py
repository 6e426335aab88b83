"""Columns that are named with their table's schema, as in `main.t.c`."""

from collections import Counter
from itertools import pairwise

from skipstone.model.names import CATALOG, fold
from skipstone.model.snapshot import Definitions
from skipstone.sql.tokens import tokenize


def without_schemas(text: str, definitions: Definitions) -> tuple[str, bool]:
    """With `t.c` for them where nothing else is called `t`; and whether any had to stay."""
    if text.count(".") < 2:
        return text, False
    tokens = list(tokenize(text))
    followed = pairwise([*tokens, tokens[0]])
    called = Counter(fold(token.value) for token, after in followed if after.text != ".")
    pieces, at, some_stay = [], 0, False
    for i, token in enumerate(tokens):
        path = tokens[i : i + 7]
        if fold(token.value) == CATALOG and len(path) == 7 and path[1].text == path[5].text == ".":
            path = path[2:]
        if len(path) < 5 or not path[1].text == path[3].text == "." or tokens[i - 1].text == ".":
            continue
        if (fold(path[0].value), fold(path[2].value)) in definitions.relations:
            if called[fold(path[2].value)] > 1:
                some_stay = True
            else:
                pieces.append(text[at : token.start])
                at = path[2].start
    return "".join([*pieces, text[at:]]), some_stay
