"""What becomes of several rows with one key: the merge engines, and INSERT's conflict clauses.

Rows are ordered by the sequence field, with NULL first, and then by id: that is by commit, and
by position in the write. Either one of them stays as it is, or all are folded column by column.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from skipstone.model.definitions import Column, MergeEngine, Table

DEFAULT_FUNCTION = "last_non_null_value"
KEPT = "kept"
"""In the place of an aggregate function: a column that the write did not name."""


@dataclass(frozen=True)
class Rule:
    """With `functions`, which has one for each column but the key's, the rows are folded.

    An old row that wins stays as it is, unless the rule `blends` the losers into it. With `evicts`,
    an old row goes whatever it holds, and the new ones meet only one another.
    """

    keeps_last: bool = False
    by_sequence: bool = False
    functions: Mapping[int, str] | None = None
    blends: bool = False
    evicts: bool = False
    refuses: bool = False

    @property
    def kept_ids(self) -> list[int]:
        return [id_ for id_, function in (self.functions or {}).items() if function == KEPT]

    @property
    def takes_nulls(self) -> bool:
        """Whether a new row may well have a NULL that never reaches the table."""
        return not self.refuses and (self.functions is not None or not self.keeps_last)


UNIQUE = Rule(refuses=True)


def rule_for(
    table: Table, verb: str | None = None, given: Collection[Column] | None = None
) -> Rule | None:
    """None with no key. `verb` is REPLACE or IGNORE, and `given` are the columns that it names."""
    if table.key is None:
        return None
    engine, sequence = table.key.engine, table.sequence_column
    if verb == "IGNORE":
        return Rule()
    if verb is None and engine is None:
        return UNIQUE
    named = {column.id for column in given or table.columns}
    others = [column for column in table.columns if column.id not in table.key.column_ids]
    blends = verb is None and engine is not None and engine.merges_columns
    functions = {}
    if blends:
        for column in others:
            function = table.key.functions.get(column.id, DEFAULT_FUNCTION)
            # A default is for a new row. It must not replace what an earlier write has set.
            stays = function == DEFAULT_FUNCTION and column.default and column.id not in named
            functions[column.id] = KEPT if stays else function
    elif verb and not all(column.id in named for column in others):
        functions = {each.id: "last_value" if each.id in named else KEPT for each in others}
    if functions and sequence:
        functions[sequence.id] = "last_value"
    keeps_last = verb is not None or engine is not MergeEngine.FIRST_ROW
    return Rule(keeps_last, sequence is not None, functions or None, blends and bool(functions))
