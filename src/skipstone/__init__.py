"""Skipstone: a SQL data warehouse on Parquet in which the data is the index.

    import skipstone

    db = skipstone.connect("lake")
    db.sql("CREATE TABLE numbers AS FROM range(10)")
    db.sql("SELECT count(*) FROM numbers").fetchall()

Skipstone keeps tables as ordered Parquet files, and decides which of them a query has to read.
DuckDB runs the query.

The names in `__all__` are the public API: `connect` and what it returns, the errors and other names
of DB-API 2.0, and the interface for index plug-ins. The sub-packages are internal. To read the
code, start with `model`, which defines the terms, and docs/internals/architecture.md.
"""

from skipstone.common.startup import collector_paused

with collector_paused():
    from skipstone.client.connection import Connection, connect  # this imports nearly all the rest

from skipstone.client.cursor import Cursor
from skipstone.client.dbapi import (
    Binary,
    Date,
    DateFromTicks,
    Time,
    TimeFromTicks,
    Timestamp,
    TimestampFromTicks,
    apilevel,
    paramstyle,
    threadsafety,
)
from skipstone.client.result import Result
from skipstone.engine.type_codes import BINARY, DATETIME, NUMBER, ROWID, STRING
from skipstone.errors import (
    AccessError,
    ConflictError,
    CorruptionError,
    DatabaseError,
    DataError,
    Error,
    IntegrityError,
    InterfaceError,
    InternalError,
    NotSupportedError,
    OperationalError,
    ProgrammingError,
    Warning,
)
from skipstone.index.handler import (
    Between,
    Contains,
    CopyHandler,
    Equals,
    IndexSpec,
    SummaryHandler,
)
from skipstone.index.registry import register_index
from skipstone.read.reporting.scan_stats import Scan

__version__ = "0.1.0"

__all__ = [
    "BINARY", "DATETIME", "NUMBER", "ROWID", "STRING", "AccessError", "Between", "Binary",
    "ConflictError", "Connection", "Contains", "CopyHandler", "CorruptionError", "Cursor",
    "DataError", "DatabaseError", "Date", "DateFromTicks", "Equals", "Error", "IndexSpec",
    "IntegrityError", "InterfaceError", "InternalError", "NotSupportedError", "OperationalError",
    "ProgrammingError", "Result", "Scan", "SummaryHandler", "Time", "TimeFromTicks", "Timestamp",
    "TimestampFromTicks", "Warning", "apilevel", "connect", "paramstyle", "register_index",
    "threadsafety",
]  # fmt: skip
