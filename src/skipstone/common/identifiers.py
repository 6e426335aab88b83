"""Names compare as in DuckDB: ASCII letters without case, all else exactly."""

import string
import uuid
from collections.abc import Iterable

CATALOG = "skipstone"
DEFAULT_ACCOUNT = "default"
DEFAULT_SCHEMA = "main"
HIVE_DEFAULT = "default"
"""Hive's name for the default schema."""

TEMP = "temp"
REGISTERED_PREFIX = "__duckdb_"
"""That of the names by which DuckDB reads rows that are held in memory."""

Name = tuple[str, ...]
"""A name as the user wrote it: the last part, after an optional catalog and schema."""

_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def fold_case(name: str) -> str:
    return name.lower() if name.isascii() else name.translate(_ASCII_LOWER)


def distinct(names: Iterable[str]) -> list[str]:
    """Repeated names get numbers, as in DuckDB: a, a_1, a_2."""
    taken: dict[str, str] = {}
    for given in names:
        name, copies = given, 0
        while fold_case(name) in taken:
            copies += 1
            name = f"{given}_{copies}"
        taken[fold_case(name)] = name
    return list(taken.values())


def new_id() -> str:
    return uuid.uuid4().hex
