"""Summaries: small data-skipping indexes, such as Bloom filters, over a table's cubes."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Summary:
    """The catalog's record of the file that one summary index has built for one cube.

    A summary stores no rows. It only lets a query rule out files and blocks, so a cube without one
    is simply read. It knows rows by their positions in the cube's files, deleted rows included, so
    no write makes it stale. It is removed together with its cube.

    Attributes:
        id: Also the id of the folder that holds the file.
        size: The length of the file, in bytes.
    """

    id: str
    table_id: str
    index_id: str
    cube_id: str
    size: int
