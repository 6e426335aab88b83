"""PostgreSQL's types, and which of them stands for each of DuckDB's."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from skipstone.model.values.sort_keys import decimal_size
from skipstone.model.values.types import SqlType


class PgType(NamedTuple):
    """A type of PostgreSQL.

    Attributes:
        name: Its name in `pg_type`, such as "int4".
        title: Its name in SQL, such as "integer".
        size: The bytes of its binary form, or -1 if they vary.
        category: The letter of `pg_type.typcategory`.
        sql: The type of DuckDB in which a parameter of this type is bound.
        element: For an array, the type of its elements.
    """

    oid: int
    array_oid: int
    name: str
    title: str
    size: int
    category: str
    sql: str
    element: PgType | None = None

    @property
    def array(self) -> PgType:
        title, sql = f"{self.title}[]", f"{self.sql}[]"
        return PgType(self.array_oid, 0, f"_{self.name}", title, -1, "A", sql, self)


BOOL = PgType(16, 1000, "bool", "boolean", 1, "B", "BOOLEAN")
BYTEA = PgType(17, 1001, "bytea", "bytea", -1, "U", "BLOB")
CHAR = PgType(18, 1002, "char", '"char"', 1, "Z", "VARCHAR")
NAME = PgType(19, 1003, "name", "name", 64, "S", "VARCHAR")
INT8 = PgType(20, 1016, "int8", "bigint", 8, "N", "BIGINT")
INT2 = PgType(21, 1005, "int2", "smallint", 2, "N", "SMALLINT")
INT4 = PgType(23, 1007, "int4", "integer", 4, "N", "INTEGER")
TEXT = PgType(25, 1009, "text", "text", -1, "S", "VARCHAR")
OID = PgType(26, 1028, "oid", "oid", 4, "N", "UINTEGER")
JSON = PgType(114, 199, "json", "json", -1, "U", "JSON")
FLOAT4 = PgType(700, 1021, "float4", "real", 4, "N", "FLOAT")
FLOAT8 = PgType(701, 1022, "float8", "double precision", 8, "N", "DOUBLE")
BPCHAR = PgType(1042, 1014, "bpchar", "character", -1, "S", "VARCHAR")
VARCHAR = PgType(1043, 1015, "varchar", "character varying", -1, "S", "VARCHAR")
DATE = PgType(1082, 1182, "date", "date", 4, "D", "DATE")
TIME = PgType(1083, 1183, "time", "time without time zone", 8, "D", "TIME")
TIMESTAMP = PgType(1114, 1115, "timestamp", "timestamp without time zone", 8, "D", "TIMESTAMP")
TIMESTAMPTZ = PgType(1184, 1185, "timestamptz", "timestamp with time zone", 8, "D", "TIMESTAMPTZ")
INTERVAL = PgType(1186, 1187, "interval", "interval", 16, "T", "INTERVAL")
TIMETZ = PgType(1266, 1270, "timetz", "time with time zone", 12, "D", "TIMETZ")
NUMERIC = PgType(1700, 1231, "numeric", "numeric", -1, "N", "")  # each value has its own scale
UUID = PgType(2950, 2951, "uuid", "uuid", 16, "U", "UUID")
JSONB = PgType(3802, 3807, "jsonb", "jsonb", -1, "U", "JSON")

_SCALARS = (
    BOOL, BYTEA, CHAR, NAME, INT8, INT2, INT4, TEXT, OID, JSON, FLOAT4, FLOAT8, BPCHAR, VARCHAR,
    DATE, TIME, TIMESTAMP, TIMESTAMPTZ, INTERVAL, TIMETZ, NUMERIC, UUID, JSONB,
)  # fmt: skip
BY_OID = {each.oid: each for scalar in _SCALARS for each in (scalar, scalar.array)}

EPOCH_DAYS = 10_957
"""The days from 1970 to 2000, from which the binary format counts."""
EPOCH_MICROSECONDS = EPOCH_DAYS * 86_400 * 10**6

_BY_DUCKDB_ID = {
    "boolean": BOOL,
    "oid": OID,  # see `with_oids`
    **dict.fromkeys(("tinyint", "utinyint", "smallint"), INT2),
    **dict.fromkeys(("usmallint", "integer"), INT4),
    **dict.fromkeys(("uinteger", "bigint"), INT8),
    **dict.fromkeys(("ubigint", "hugeint", "uhugeint", "bignum", "decimal"), NUMERIC),
    "float": FLOAT4,
    "double": FLOAT8,
    "blob": BYTEA,
    "uuid": UUID,
    "date": DATE,
    **dict.fromkeys(("time", "time_ns"), TIME),
    "time with time zone": TIMETZ,
    **dict.fromkeys(("timestamp", "timestamp_s", "timestamp_ms", "timestamp_ns"), TIMESTAMP),
    **dict.fromkeys(("timestamp with time zone", "timestamptz_ns"), TIMESTAMPTZ),
    "interval": INTERVAL,
    **dict.fromkeys(("struct", "tuple", "map", "union", "variant", "list", "array"), JSON),
}


@lru_cache(maxsize=1024)
def pg_type_of(type_: SqlType) -> PgType:
    """Return the type in which values are sent. What has no counterpart is JSON, or text."""
    if type_.id in ("list", "array") and not (element := type_.children[0][1]).children:
        return pg_type_of(element).array
    return JSON if type_.text == "JSON" else _BY_DUCKDB_ID.get(type_.id, TEXT)


def with_oids(type_: SqlType) -> SqlType:
    """Return a type of `pg_catalog`'s database, in which each UINTEGER is to be sent as an OID."""
    children = tuple((name, with_oids(child)) for name, child in type_.children)
    return replace(type_, id="oid" if type_.id == "uinteger" else type_.id, children=children)


def modifier_of(type_: SqlType) -> int:
    """Return the *type modifier*, which has a decimal's precision and scale, or else -1."""
    if type_.id != "decimal":
        return -1
    precision, scale = decimal_size(type_.text)
    return (precision << 16 | scale) + 4
