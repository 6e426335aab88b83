"""One PUBLISH of a table: a snapshot of Iceberg."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Json = dict[str, Any]


class Publication(NamedTuple):
    """Those of a table are numbered from 1. `schema`, `spec` and `snapshot` are in Iceberg's JSON.

    `rewritten` has the path, rows and bytes of each file that was written for Iceberg, by a digest
    of what it was made from.
    """

    table_id: str
    number: int
    time: int
    table_schema: str
    table_name: str
    uuid: str
    schema: Json
    spec: Json
    snapshot: Json
    last_column_id: int
    last_partition_id: int
    rewritten: Mapping[str, tuple[str, int, int]]
