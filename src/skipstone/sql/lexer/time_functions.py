"""Finds calls of now(), current_query() and the like, whose value belongs to the statement.

One statement of the user's may run as several in DuckDB, at different times and with different
texts. So Skipstone supplies these values itself. `CLOCK_FUNCTIONS` gives the SQL for each function
that reads the clock, with `{}` for the instant that Skipstone supplies.
"""

from collections.abc import Iterable, Set
from functools import lru_cache

from skipstone.model.schema.definitions import Column
from skipstone.sql.lexer.name_scan import scan_names

CURRENT_QUERY = "current_query"
CLOCK_FUNCTIONS = {
    **dict.fromkeys(("now", "get_current_timestamp", "transaction_timestamp"), "{}"),
    **dict.fromkeys(("today", "current_date"), "CAST({} AS DATE)"),
    "get_current_time": "CAST({} AS TIMETZ)",
    "current_localtime": "CAST(CAST({} AS TIMESTAMP) AS TIME)",
    "current_localtimestamp": "CAST({} AS TIMESTAMP)",
}
_FUNCTION_BY_WORD = {name: name for name in (*CLOCK_FUNCTIONS, CURRENT_QUERY)} | {
    "current_timestamp": "get_current_timestamp",
    "ago": "get_current_timestamp",
    "current_time": "get_current_time",
    "localtime": "current_localtime",
    "localtimestamp": "current_localtimestamp",
}


def clock_functions(names: Set[str]) -> frozenset[str]:
    """Return the functions, current_query included, that SQL with these names may call."""
    return frozenset(function for word, function in _FUNCTION_BY_WORD.items() if word in names)


@lru_cache(maxsize=256)
def clock_functions_in(text: str) -> frozenset[str]:
    return clock_functions(scan_names(text).names)


def clock_functions_of(columns: Iterable[Column]) -> frozenset[str]:
    """Return the functions that the defaults of these columns may call."""
    return frozenset().union(
        *(clock_functions_in(each.default) for each in columns if each.default)
    )
