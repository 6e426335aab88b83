"""What becomes of several rows with one key: the merge engines, and INSERT's conflict clauses.

Rows are ordered by the sequence field, with NULL first, and then by id: that is by commit, and
by position in the write. Either one of them stays as it is, or all are folded column by column.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from skipstone.model.schema.definitions import SEQUENCES_ID, Column, MergeEngine, Table
from skipstone.model.values.types import INTEGER, SqlType

DEFAULT_FUNCTION = "last_non_null_value"
KEPT = "kept"
"""In the place of an aggregate function: a column that the write did not name."""

_OMITTED_NAME = "the columns that this row omits"
OMITTED = Column(
    SEQUENCES_ID + 1,
    _OMITTED_NAME,
    _OMITTED_NAME,
    SqlType("list", "INTEGER[]", (("child", INTEGER),)),
)
"""One more column of raw rows that differ in what they omit: the ids of those columns.

Such rows are always folded, so it is never stored.
"""


@dataclass(frozen=True)
class MergePolicy:
    """With `functions`, which has one for each column but the key's, the rows are folded.

    An old row that wins stays as it is, unless the rule `blends` the losers into it. With `evicts`,
    an old row goes whatever it holds, and the new ones meet only one another. `optional_ids` are
    the columns that only some new rows omit. Those rows list them in OMITTED, and keep their value.
    """

    keeps_last: bool = False
    by_sequence: bool = False
    functions: Mapping[int, str] | None = None
    blends: bool = False
    evicts: bool = False
    refuses: bool = False
    optional_ids: frozenset[int] = frozenset()

    @property
    def kept_ids(self) -> list[int]:
        return [id_ for id_, function in (self.functions or {}).items() if function == KEPT]

    @property
    def takes_nulls(self) -> bool:
        """Whether a new row may well have a NULL that never reaches the table."""
        return not self.refuses and (self.functions is not None or not self.keeps_last)


UNIQUE = MergePolicy(refuses=True)


def with_omitted_column(table: Table) -> Table:
    return replace(table, columns=(*table.columns, OMITTED))


def rule_for(
    table: Table,
    verb: str | None = None,
    given: Collection[Column] | None = None,
    optional: Collection[Column] = (),
) -> MergePolicy | None:
    """Return the rule for a write's rows, or None if the table has no key.

    Args:
        verb: REPLACE or IGNORE for INSERT's clauses, UPSERT for that mode of `write`, or None.
        given: The columns that the write names. None means all.
        optional: Those of the given columns that some rows omit.
    """
    if table.key is None:
        return None
    engine, sequence = table.key.engine, table.sequence_column
    if verb == "UPSERT" and engine in (None, MergeEngine.DEDUPLICATE):
        verb = "REPLACE"
    if verb == "IGNORE":
        return MergePolicy()
    if verb is None and engine is None:
        return UNIQUE
    replaces = verb == "REPLACE"
    blends = not replaces and engine is not None and engine.merges_columns
    keeps_last = replaces or engine is not MergeEngine.FIRST_ROW
    whole_rows = MergePolicy(keeps_last, by_sequence=sequence is not None)
    if not (replaces or blends):
        return whole_rows
    named, functions = {column.id for column in given or table.columns}, {}
    optional_ids = set()
    for column in table.columns:
        if column.id in table.key.column_ids:
            continue
        function = table.key.functions.get(column.id, DEFAULT_FUNCTION) if blends else "last_value"
        if column is sequence:
            function = "last_value"
        elif _stays_if_omitted(column, function, verb):
            function = function if column.id in named else KEPT
            optional_ids |= {column.id} if column in optional else set()
        functions[column.id] = function
    if not (optional_ids or KEPT in functions.values() or (blends and functions)):
        return whole_rows
    return replace(
        whole_rows, functions=functions, blends=blends, optional_ids=frozenset(optional_ids)
    )


def _stays_if_omitted(column: Column, function: str, verb: str | None) -> bool:
    """Whether the function must pass over the default or NULL that fills an omitted column."""
    if function == DEFAULT_FUNCTION:
        return column.default is not None  # it passes over NULL anyway
    return function == "last_value" and verb is not None
