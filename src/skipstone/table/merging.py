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
    """With `functions`, which has one for each column but the key's, the rows are folded."""

    keeps_last: bool = False
    by_sequence: bool = False
    functions: Mapping[int, str] | None = None
    refuses: bool = False


UNIQUE = Rule(refuses=True)
IGNORE = Rule()


def rule_for(
    table: Table, verb: str | None = None, given: Collection[Column] | None = None
) -> Rule | None:
    """None with no key. `verb` is REPLACE or IGNORE, and `given` are the columns that it names."""
    if table.key is None:
        return None
    engine, chosen = table.key.engine, table.key.functions
    sequence, named = table.sequence_column, {column.id for column in given or table.columns}
    others = [column.id for column in table.columns if column.id not in table.key.column_ids]
    functions = None
    if verb == "IGNORE":
        return IGNORE
    if verb == "REPLACE":
        if not named.issuperset(others):
            functions = {id_: "last_value" if id_ in named else KEPT for id_ in others}
    elif engine is None:
        return UNIQUE
    elif engine is MergeEngine.PARTIAL_UPDATE:
        # A default is for a new row. It must not replace what an earlier write has set.
        unnamed = {each.id for each in table.columns if each.default and each.id not in named}
        functions = {id_: KEPT if id_ in unnamed else DEFAULT_FUNCTION for id_ in others}
    elif engine is MergeEngine.AGGREGATION:
        functions = {id_: chosen.get(id_, DEFAULT_FUNCTION) for id_ in others}
    if functions and sequence:
        functions[sequence.id] = "last_value"
    keeps_last = verb == "REPLACE" or engine is not MergeEngine.FIRST_ROW
    return Rule(keeps_last, sequence is not None, functions or None)
