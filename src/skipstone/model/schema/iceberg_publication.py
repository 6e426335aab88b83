"""The catalog's record of a table's publication as Apache Iceberg.

To publish a table is to write Iceberg metadata for its current rows, so that other engines can read
them. Each PUBLISH TABLE makes one record.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

Json = dict[str, Any]


class Publication(NamedTuple):
    """The result of one PUBLISH TABLE: an Iceberg snapshot of the table.

    Attributes:
        number: Counts the table's publications, from 1.
        time: When it was made, in microseconds since 1970.
        table_schema: The name of the lake's schema that holds the table.
        schema: The table's columns, in Iceberg's JSON. `spec`, the partition spec, and `snapshot`
            are in that JSON too.
        rewritten: The path, rows and bytes of each file that had to be written for Iceberg, by a
            digest of what the file was made from.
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
