"""Finds the names that SQL text may refer to, from its tokens alone.

The result may include names that the text does not refer to, but never misses one that it does.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from skipstone.common.identifiers import fold_case
from skipstone.sql.lexer.size_limits import check_nesting
from skipstone.sql.lexer.tokenizer import Token, tokenize

_BEFORE_A_TABLE = frozenset({
    "FROM", "JOIN", "USING", "TABLE", "PIVOT", "UNPIVOT", "DESCRIBE", "DESC", "SUMMARIZE", "SHOW",
    "PIVOT_WIDER", "PIVOT_LONGER",
})  # fmt: skip
_WRITES = frozenset({"INSERT", "UPDATE", "DELETE", "MERGE", "TRUNCATE", "COPY"})
_CLAUSES = frozenset({"FROM", "SELECT", "WHERE", "GROUP", "ORDER", "VALUES"})


@dataclass
class MentionedNames:
    """The names that occur in some SQL texts.

    Attributes:
        names: Every word, quoted name and string, case-folded. Keywords are among them.
        calls: The case-folded names that an opening bracket follows, which may be functions.
        sources: The quoted names and strings that stand where a table may, as in `FROM 'a.csv'`.
        writes_in_cte: Whether a CTE starts with INSERT, UPDATE or another statement that writes.
    """

    names: set[str] = field(default_factory=set)
    calls: set[str] = field(default_factory=set)
    sources: set[str] = field(default_factory=set)
    writes_in_cte: bool = False

    @property
    def may_name_a_table(self) -> bool:
        """Whether some keyword occurs that a table's name can follow."""
        return any(keyword.lower() in self.names for keyword in _BEFORE_A_TABLE)

    def add(self, text: str) -> MentionedNames:
        """Add the names in `text`, and return this object."""
        previous = earlier = Token("end", "", 0)
        in_from = [False]  # for each level of brackets, whether it is within a FROM clause
        for token in tokenize(text, joins_numbers=True):
            if token.kind in ("word", "quoted", "string"):
                self.names.add(fold_case(token.value))
                if previous.text == "(" and earlier.keyword in ("AS", "MATERIALIZED"):
                    self.writes_in_cte |= token.keyword in _WRITES
                follows = previous.keyword in _BEFORE_A_TABLE or (
                    previous.text == "," and in_from[-1]
                )
                if token.kind != "word" and follows:
                    self.sources.add(token.value)
                elif token.keyword in _CLAUSES:
                    in_from[-1] = token.keyword == "FROM"
            elif token.text in "([{":
                if previous.kind in ("word", "quoted"):
                    self.calls.add(fold_case(previous.value))
                in_from.append(False)
                check_nesting(len(in_from) - 1)
            elif token.text in ")]}" and len(in_from) > 1:
                in_from.pop()
            earlier, previous = previous, token
        return self


def scan_names(text: str) -> MentionedNames:
    return MentionedNames().add(text)
