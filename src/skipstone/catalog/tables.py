"""The catalog's tables. A row is part of the versions from `added` up to, not with, `removed`."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

FORMAT_VERSION = 1

metadata = MetaData()

lake = Table(
    "lake",
    metadata,
    Column("uuid", Text, primary_key=True),
    Column("format_version", Integer, nullable=False),
    Column("version", BigInteger, nullable=False),
)

commits = Table(
    "commits",
    metadata,
    Column("version", BigInteger, primary_key=True, autoincrement=False),
    Column("time", Double, nullable=False),
    Column("operation", Text, nullable=False),
    Column("table_id", Text),
    Column("rows_added", BigInteger, nullable=False),
)

definitions = Table(
    "definitions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("added", BigInteger, primary_key=True, index=True),
    Column("removed", BigInteger, index=True),
    Column("kind", Text, nullable=False),
    Column("body", Text, nullable=False),
)

cubes = Table(
    "cubes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("added", BigInteger, nullable=False, index=True),
    Column("removed", BigInteger, index=True),
    Column("layout_id", Text, nullable=False),
    Column("first_row", BigInteger, nullable=False),
    Column("end_row", BigInteger, nullable=False),
    Column("built_at", BigInteger, nullable=False),
    Column("stores_ids", Boolean, nullable=False),
    Column("rows", BigInteger, nullable=False),
    Column("bytes", BigInteger, nullable=False),
    Column("files", BigInteger, nullable=False),
    Column("blocks", BigInteger, nullable=False),
    Column("extents", Text, nullable=False),
)

manifests = Table(
    "manifests",
    metadata,
    Column("cube_id", Text, primary_key=True),
    Column("body", LargeBinary, nullable=False),
)

leases = Table(
    "leases",
    metadata,
    Column("table_id", Text, primary_key=True),
    Column("holder", Text, nullable=False),
    Column("expires", Double, nullable=False),
)
