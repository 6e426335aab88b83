"""Matches the names of a file's columns to those of a table."""

from collections.abc import Sequence

from skipstone.common.identifiers import fold_case
from skipstone.model.schema.definitions import Column


def normalized_name(name: str) -> str:
    """Return a form that is equal for names such as "Order ID" and "order_id"."""
    return "_".join(name.casefold().replace("_", " ").split())


def column_for(name: str, columns: Sequence[Column]) -> Column | None:
    """Return the table's column for a file's name, if exactly one matches.

    A match that ignores only letter case goes before one that also ignores spaces and underscores.
    """
    for key in (fold_case, normalized_name):
        wanted = key(name)
        if len(found := [each for each in columns if key(each.name) == wanted]) == 1:
            return found[0]
    return None
