"""PostgreSQL's error codes, or *SQLSTATEs*, for Skipstone's errors."""

from __future__ import annotations

import re

from skipstone import errors
from skipstone.server.requests import CancelledError, StoppingError, TimeLimitError
from skipstone.server.service import LoginError

PROTOCOL_VIOLATION = "08P01"
FEATURE_NOT_SUPPORTED = "0A000"
INVALID_PARAMETER_VALUE = "22023"
BAD_COPY_FORMAT = "22P04"
QUERY_CANCELED = "57014"


class ProtocolError(errors.Error):
    """An error of the protocol itself, which names its SQLSTATE. The connection goes on."""

    def __init__(self, sqlstate: str, message: str) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate


class FatalError(ProtocolError):
    """An error after which the server closes the connection."""


def _missing(noun: str) -> str:
    return rf'{noun} (with name )?("[^"]*"|\S+) (does not exist|not found)'


# The first entry wins whose class fits, and whose pattern is in the message's first line.
_CODES: tuple[tuple[type[errors.Error], str, str], ...] = (
    (LoginError, "", "28P01"),
    (errors.AccessError, "read.only", "25006"),
    (errors.AccessError, "", "42501"),
    (CancelledError, "", QUERY_CANCELED),
    (TimeLimitError, "", QUERY_CANCELED),
    (StoppingError, "", "57P01"),
    (errors.ConflictError, "", "40001"),
    (errors.CorruptionError, "", "XX001"),
    (errors.OperationalError, "^out of memory", "53200"),
    (errors.OperationalError, "no space left", "53100"),
    (errors.OperationalError, "sessions in use", "53300"),
    (errors.OperationalError, "", "58000"),
    (errors.IntegrityError, "NOT NULL constraint", "23502"),
    (errors.IntegrityError, "CHECK constraint", "23514"),
    (errors.IntegrityError, "Duplicate key", "23505"),
    (errors.IntegrityError, "foreign key", "23503"),
    (errors.IntegrityError, "comes twice", "21000"),
    (errors.IntegrityError, "", "23000"),
    (errors.DataError, "division by zero", "22012"),
    (errors.DataError, "more than one row", "21000"),
    (errors.DataError, "^Conversion Error: (invalid )?(date|time)", "22007"),
    (errors.DataError, "out of range|overflow", "22003"),
    (errors.DataError, "^Conversion Error|cannot hold", "22P02"),
    (errors.DataError, "", "22000"),
    (errors.NotSupportedError, "inside a transaction", "25001"),
    (errors.NotSupportedError, "", FEATURE_NOT_SUPPORTED),
    (errors.ProgrammingError, "^(Parser|Syntax) error", "42601"),
    (errors.ProgrammingError, _missing("savepoint"), "3B001"),
    (errors.ProgrammingError, "transaction has failed", "25P02"),
    (errors.ProgrammingError, "read.only", "25006"),
    (errors.ProgrammingError, _missing("schema") + r"\W*$", "3F000"),
    (errors.ProgrammingError, _missing("(table|view|sequence)"), "42P01"),
    (errors.ProgrammingError, _missing("column") + "|(has no|not have a) column", "42703"),
    (errors.ProgrammingError, _missing("function") + "|No function matches", "42883"),
    (errors.ProgrammingError, "does not exist|unrecognized configuration", "42704"),
    (errors.ProgrammingError, "schema .* already exists", "42P06"),
    (errors.ProgrammingError, "already (exists|has an index)", "42P07"),
    (errors.ProgrammingError, "already has a column", "42701"),
    (errors.ProgrammingError, "ambiguous", "42702"),
    (errors.ProgrammingError, "must appear in the GROUP BY", "42803"),
    (errors.ProgrammingError, "", "42000"),
)


def sqlstate_of(error: errors.Error) -> str:
    if isinstance(error, ProtocolError):
        return error.sqlstate
    line = str(error).partition("\n")[0]
    codes = (
        code
        for kind, pattern, code in _CODES
        if isinstance(error, kind) and re.search(pattern, line, re.IGNORECASE)
    )
    return next(codes, "XX000")
