"""The checksums of the catalog's rows, which neither SQLite nor PostgreSQL need verify.

A table that has the column `row_checksum` is verified whenever that column is selected, and must
then be selected whole. The checksum is of the row as it is stored, and so tells nothing of an
encrypted value. It leaves out the columns that are updated later.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import sqlalchemy as sa

from skipstone.errors import CorruptionError

COLUMN = "row_checksum"

_LEFT_OUT = frozenset({COLUMN, "removed", "key_id", "sealed"})


def with_checksum(table: sa.Table, record: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row that is about to be inserted, with its checksum."""
    return {**record, COLUMN: _checksum(record[name] for name in _covered(table))}


def verify(row: Mapping[str, Any]) -> None:
    """Raise CorruptionError unless a whole row, with its columns in order, has its checksum."""
    if _checksum(value for name, value in row.items() if name not in _LEFT_OUT) != row[COLUMN]:
        raise damaged_catalog("a row's checksum has changed")


def total(table: sa.Table) -> sa.ColumnElement[int]:
    """Return SQL for the sum of the checksums of some of the table's rows."""
    return sa.cast(
        sa.func.coalesce(sa.func.sum(table.c[COLUMN]), sa.literal_column("0")), sa.BigInteger
    )


def damaged_catalog(cause: str) -> CorruptionError:
    return CorruptionError(f"The catalog is damaged: {cause}. Restore it from a backup.")


@cache
def _covered(table: sa.Table) -> list[str]:
    return [column.name for column in table.c if column.name not in _LEFT_OUT]


def _checksum(values: Iterable[object]) -> int:
    return zlib.crc32(b"\0".join(map(_encoded, values)))


def _encoded(value: Any) -> bytes:
    """Return a letter for the value's type, and the value. SQLite has booleans as integers."""
    if isinstance(value, str):
        return b"t" + value.encode()
    if isinstance(value, int):
        return b"i%d" % value
    return b"b" + value if isinstance(value, bytes) else b"n"
