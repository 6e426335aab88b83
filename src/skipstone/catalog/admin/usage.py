"""Stores the time and the bytes that an account's statements have used, by day."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import sqlalchemy as sa

from skipstone.catalog.db.connection import CatalogConnection, parameter
from skipstone.catalog.db.schema import usage
from skipstone.common.record_format import RecordFormat

DAY_SECONDS = 86_400

_ALL = sa.select(usage)
_ONE = _ALL.where(usage.c.day == parameter("day"))
_REMOVE = sa.delete(usage).where(usage.c.day == parameter("day"))
_ADD = sa.insert(usage)


class Usage(NamedTuple):
    """How many seconds statements ran for, and how many bytes they read."""

    seconds: float = 0
    bytes: int = 0

    def plus(self, other: Usage) -> Usage:
        return Usage(self.seconds + other.seconds, self.bytes + other.bytes)


_FORMAT = RecordFormat(Usage, "seconds", "bytes")


def read(connection: CatalogConnection) -> dict[int, Usage]:
    """Return the usage by day. Days count from 1970, in UTC."""
    return {row["day"]: _FORMAT.read(row) for row in connection.run(_ALL)}


def add(connection: CatalogConnection, days: Mapping[int, Usage]) -> None:
    for day, total in days.items():
        for row in connection.run(_ONE, day=day):
            total = total.plus(_FORMAT.read(row))
        connection.write(_REMOVE, [{"day": day}])
        connection.write(_ADD, [{"day": day, **_FORMAT.write(total)}])
