"""SQL names: the built-in ones, and how names compare. Also makes the ids of a lake's objects.

Names compare as in DuckDB: ASCII letters without regard to case, and all else exactly.
"""

import os
import string
from collections.abc import Container, Iterable

CATALOG = "skipstone"
DEFAULT_ACCOUNT = "default"
DEFAULT_SCHEMA = "main"
HIVE_DEFAULT = "default"
"""Hive's name for the default schema."""

TEMP = "temp"
REGISTERED_PREFIX = "__duckdb_"
"""The prefix of the names under which in-memory data is registered with DuckDB."""

Name = tuple[str, ...]
"""A name as the user wrote it, split at the dots: an optional catalog and schema come first."""

_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def fold_case(name: str) -> str:
    """Return the form in which names are compared: "ÄB" becomes "Äb"."""
    return name.lower() if name.isascii() else name.translate(_ASCII_LOWER)


def distinct(names: Iterable[str]) -> list[str]:
    """Return the names with repeats numbered, as DuckDB does: a, a, a become a, a_1, a_2."""
    taken: dict[str, str] = {}
    for given in names:
        name = unused_name(given, taken)
        taken[fold_case(name)] = name
    return list(taken.values())


def unused_name(given: str, taken: Container[str]) -> str:
    """Return the name, numbered if need be so that it is not among these case-folded ones."""
    name, copies = given, 0
    while fold_case(name) in taken:
        copies += 1
        name = f"{given}_{copies}"
    return name


def new_id() -> str:
    """Return a random id of 32 hexadecimal digits."""
    return os.urandom(16).hex()
