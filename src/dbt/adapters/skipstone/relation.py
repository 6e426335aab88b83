"""The name of a table or view, as dbt's macros see it."""

from dataclasses import dataclass

from dbt.adapters.base import BaseRelation


@dataclass(frozen=True, eq=False, repr=False)
class SkipstoneRelation(BaseRelation):
    """A relation that gets no alias when `--empty` or a batch turns it into a subquery.

    DuckDB needs none, and it would clash with the alias that a model gives.
    """

    require_alias: bool = False
