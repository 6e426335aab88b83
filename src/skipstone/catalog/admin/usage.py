"""What an account's statements have taken, by the day."""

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
    seconds: float = 0
    bytes: int = 0

    def plus(self, other: Usage) -> Usage:
        return Usage(self.seconds + other.seconds, self.bytes + other.bytes)


_FORMAT = RecordFormat(Usage, "seconds", "bytes")


def read(connection: CatalogConnection) -> dict[int, Usage]:
    """Days count from 1970, in UTC."""
    return {row["day"]: _FORMAT.read(row) for row in connection.run(_ALL)}


def add(connection: CatalogConnection, days: Mapping[int, Usage]) -> None:
    for day, spent in days.items():
        for row in connection.run(_ONE, day=day):
            spent = spent.plus(_FORMAT.read(row))
        connection.write(_REMOVE, [{"day": day}])
        connection.write(_ADD, [{"day": day, **_FORMAT.write(spent)}])
