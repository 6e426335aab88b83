"""The rules for rows that share a primary key: merge engines, and INSERT's conflict clauses.

A table's *merge engine* is its declared rule for such rows. Its *sequence field*, if it has one, is
a column that says which row is the later. The rows of a key are ordered by that field, with NULL
first, and then by row id: that is by commit, and by position in the write. Either one of them
survives as it is, or all are merged column by column, or a second row is an error.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from skipstone.model.schema.definitions import SEQUENCES_ID, Column, MergeEngine, Table
from skipstone.model.values.types import INTEGER, SqlType

DEFAULT_FUNCTION = "last_non_null_value"
KEPT = "kept"
"""The pseudo-function for a column that the write did not name, which keeps its old value."""

_OMITTED_NAME = "the columns that this row omits"
OMITTED = Column(
    SEQUENCES_ID + 1,
    _OMITTED_NAME,
    _OMITTED_NAME,
    SqlType("list", "INTEGER[]", (("child", INTEGER),)),
)
"""An extra column of a write whose rows omit different columns. It lists each row's omitted ids.

Such rows are always merged, so this column never reaches the table.
"""


@dataclass(frozen=True)
class MergePolicy:
    """How one write resolves the rows of a key. By default the row with the lowest id survives.

    Attributes:
        keeps_last: The last row wins, and not the first.
        by_sequence: Rows are ordered by the sequence field before their ids.
        functions: The aggregate function of each column outside the key, by its id, if rows are
            merged. None if one row survives whole.
        merges_into_old: New rows are merged even into an old row that wins. Otherwise that row
            stays as it is.
        evicts_old: An old row is deleted whatever it holds, and the new rows meet only one another.
        refuses_duplicates: A second row of a key is an error.
        optional_ids: The columns that only some new rows omit. Those rows list them in OMITTED, and
            leave their values as they were.
    """

    keeps_last: bool = False
    by_sequence: bool = False
    functions: Mapping[int, str] | None = None
    merges_into_old: bool = False
    evicts_old: bool = False
    refuses_duplicates: bool = False
    optional_ids: frozenset[int] = frozenset()

    @property
    def kept_ids(self) -> list[int]:
        """The ids of the columns that the write leaves as they were."""
        return [id_ for id_, function in (self.functions or {}).items() if function == KEPT]

    @property
    def allows_input_nulls(self) -> bool:
        """Whether a new row may have a NULL that never reaches the table."""
        return not self.refuses_duplicates and (self.functions is not None or not self.keeps_last)


UNIQUE = MergePolicy(refuses_duplicates=True)


def with_omitted_column(table: Table) -> Table:
    return replace(table, columns=(*table.columns, OMITTED))


def merge_policy_for(
    table: Table,
    verb: str | None = None,
    given: Collection[Column] | None = None,
    optional: Collection[Column] = (),
) -> MergePolicy | None:
    """Return the policy for a write's rows, or None if the table has no primary key.

    Args:
        verb: REPLACE or IGNORE for INSERT's clauses, UPSERT for that mode of `write`, or None.
        given: The columns that the write names. None means all.
        optional: Those of the given columns that some rows omit.
    """
    if table.primary_key is None:
        return None
    engine, sequence = table.primary_key.engine, table.sequence_column
    if verb == "UPSERT" and engine in (None, MergeEngine.DEDUPLICATE):
        verb = "REPLACE"
    if verb == "IGNORE":
        return MergePolicy()
    if verb is None and engine is None:
        return UNIQUE
    replaces = verb == "REPLACE"
    merges_columns = not replaces and engine is not None and engine.merges_columns
    keeps_last = replaces or engine is not MergeEngine.FIRST_ROW
    whole_rows = MergePolicy(keeps_last, by_sequence=sequence is not None)
    if not (replaces or merges_columns):
        return whole_rows
    named, functions = {column.id for column in given or table.columns}, {}
    optional_ids = set()
    for column in table.columns:
        if column.id in table.primary_key.column_ids:
            continue
        function = (
            table.primary_key.functions.get(column.id, DEFAULT_FUNCTION)
            if merges_columns
            else "last_value"
        )
        if column is sequence:
            function = "last_value"
        elif _stays_if_omitted(column, function, verb):
            function = function if column.id in named else KEPT
            optional_ids |= {column.id} if column in optional else set()
        functions[column.id] = function
    if not (optional_ids or KEPT in functions.values() or (merges_columns and functions)):
        return whole_rows
    return replace(
        whole_rows,
        functions=functions,
        merges_into_old=merges_columns,
        optional_ids=frozenset(optional_ids),
    )


def _stays_if_omitted(column: Column, function: str, verb: str | None) -> bool:
    """Whether the function must pass over the default or NULL that fills an omitted column."""
    if function == DEFAULT_FUNCTION:
        return column.default is not None  # it passes over NULL anyway
    return function == "last_value" and verb is not None
