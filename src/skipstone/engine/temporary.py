"""The temporary tables and views that DuckDB holds for a connection."""

from __future__ import annotations

from typing import NamedTuple

from skipstone.common.identifiers import fold
from skipstone.engine.cursor import Link

_RELATIONS = """
    SELECT table_name, 'TABLE', sql FROM duckdb_tables() WHERE temporary
    UNION ALL SELECT view_name, 'VIEW', sql FROM duckdb_views() WHERE temporary AND NOT internal
"""


class Temporary(NamedTuple):
    name: str
    kind: str
    create: str


def temporaries(home: Link) -> dict[str, Temporary]:
    return {fold(row[0]): Temporary(*row) for row in home.run(_RELATIONS)}
