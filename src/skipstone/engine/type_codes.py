"""DB-API's type objects, which compare equal to the types in a cursor's description."""

from duckdb import BINARY, DATETIME, NUMBER, ROWID, STRING  # type: ignore[attr-defined]

__all__ = ["BINARY", "DATETIME", "NUMBER", "ROWID", "STRING"]
