"""Translates DuckDB's exceptions into Skipstone's.

This is the only module that knows how DuckDB words its errors. Where a caller must tell one
failure from another, it catches one of the subclasses defined here, or calls one of the functions.
The subclasses are internal: a server reports each to its clients as the public base class.
"""

import json
import re
from types import TracebackType

import duckdb

from skipstone import errors
from skipstone.common.identifiers import fold_case
from skipstone.engine import sandbox


class ArrowCapacityError(errors.DataError):
    """A column of a result exceeds the 2 GB that one Arrow array can hold."""


class JsonValueTooLongError(errors.DataError):
    """A value in a JSON file exceeds the reader's maximum size, or is never closed."""


class NumericOverflowError(errors.DataError):
    """DuckDB's arithmetic overflowed, as in an addition or a sum."""


class NotNullError(errors.IntegrityError):
    """A NULL was inserted into a NOT NULL column of one of DuckDB's own tables."""

    @property
    def column(self) -> str:
        """The column's name as DuckDB prints it, provided that the table's name has no dot."""
        return str(self).partition(".")[2]


class UnknownCopyFormatError(errors.ProgrammingError):
    """A COPY statement names a file format that DuckDB does not have."""

    @property
    def format(self) -> str:
        match = re.search(_UNKNOWN_COPY_FORMAT, str(self))
        return fold_case(match[1]) if match else ""


class OutOfMemoryError(errors.OperationalError):
    """DuckDB has reached its memory limit, or an allocation has failed."""


# The patterns are compiled at their first use, which keeps them out of every program's start-up.
_UNKNOWN_COPY_FORMAT = r'Copy Function with name "?(\w*)'
# Each subclass replaces its base class if the pattern is found in the message.
_SUBCLASSES: dict[type[errors.Error], str] = {
    ArrowCapacityError: "Arrow Appender: The maximum",
    JsonValueTooLongError: "maximum_object_size",
    NumericOverflowError: r"""^[^"'\n]*[Oo]verflow""",  # not in a user's quoted text
    NotNullError: "^Constraint Error: NOT NULL constraint failed",
    UnknownCopyFormatError: _UNKNOWN_COPY_FORMAT,
    OutOfMemoryError: "Out of Memory",
}
_CLASSES: tuple[tuple[type[Exception], type[errors.Error]], ...] = (
    (duckdb.DataError, errors.DataError),
    (duckdb.InvalidInputException, errors.DataError),
    (duckdb.IntegrityError, errors.IntegrityError),
    (duckdb.NotSupportedError, errors.NotSupportedError),
    (duckdb.ProgrammingError, errors.ProgrammingError),
    (duckdb.DependencyException, errors.ProgrammingError),
    (duckdb.PermissionException, errors.AccessError),
    (duckdb.InternalError, errors.InternalError),
    (duckdb.FatalException, errors.InternalError),
)
# An error in the middle of an Arrow stream arrives as OSError, with only its text.
_DATA_ERRORS = ("Conversion Error", "Invalid Input Error", "Out of Range Error")
_INTERRUPTED_CALLBACK = (
    r"(?s)(executing the UDF|Python exception|failed): KeyboardInterrupt"
    r"|Traceback \(most recent call last\).*(\n|\\n)KeyboardInterrupt"
)
_WRAPPED_IO_ERROR = r'^IO Error: Async .*"exception_message":("(?:[^"\\]|\\.)*")'
_UNPLANNED_TIME_TRAVEL = (
    "Binder Error: Catalog type does not support time travel"
    "|Catalog Error: Table Function with name changes does not exist"
)
# Generated SQL reports a broken constraint with error(), which DuckDB takes for invalid input.
_OWN_CHECK = (
    "(?s)Invalid Input Error: (Constraint Error: (NOT NULL constraint|Merge error|The key) .*)"
)
_EXTENSION_ADVICE = r"(?s)\s*Please try installing and loading .*"
_NO_EXTENSIONS = "\nSkipstone loads no extensions of DuckDB."
_NO_S3 = "s3://.* requires the extension httpfs"
_SANDBOX_REFUSAL = (
    rf"^Binder Error: Macro ({'|'.join(sandbox.SHADOWED_FUNCTIONS)})\(\)"
    "|^Permission Error: Cannot access"
)
# DuckDB passes an error from a Python callback, such as a mount or an Arrow stream, on only as
# text. This gives the class to raise for each of Skipstone's class names in such a text.
_CALLBACK_CLASSES: dict[str, type[errors.Error]] = {
    "NotFoundError": errors.OperationalError,
    "RangeNotSatisfiableError": errors.OperationalError,
    **{
        kind.__name__: kind
        for kind in (
            errors.AccessError, errors.ConflictError, errors.CorruptionError, errors.DataError,
            errors.NotSupportedError, errors.OperationalError, errors.ProgrammingError,
            OutOfMemoryError,
        )
    },
}  # fmt: skip
_CALLBACK_ERROR = (
    r'(?:^|Error: |UDF: |_message":"|Traceback (?s:.*)(?:\n|\\n)(?:[a-z0-9_.]+\.)?)'
    rf"({'|'.join(_CALLBACK_CLASSES)}): (.*?)(?:\n|\\n|$)"
)
_SQL_QUOTATION = r"(?s)(\n\n(LINE \d+:|Stack Trace:)|\. Detail: Python exception).*"
# DuckDB's advice is about options that the loader does not have, or that would lose rows.
_CSV_ADVICE = r"(?s)\s*(?:Possible (?:fixes|Solution).*?)?\n  file = ([^\n]*).*"
_ORDER_ADVICE = r"\n\* Disabling insertion-order preservation.*"
_CSV_STATE_REWORDING = (
    "The CSV Parser state machine reached an invalid state.",
    "The file mixes kinds of line end, or has a stray quote.",
)
_ENCODING_REWORDING = (
    "This file is not utf-8 encoded.",
    "Save the file as UTF-8, or name its encoding, as with --encoding cp1252.",
)
_MISPLACED_EXPRESSION = r'[^"\n]*(not allowed|not supported|cannot contain)'
_MISSING_NAME = r'(?:table|view|schema) (?:with name )?"?(.+?)"? does not exist'


class ErrorTranslator:
    """A context manager that raises DuckDB's exceptions as Skipstone's.

    Args:
        users_sql: Whether the user wrote the SQL that runs in it. If not, the quotation of the SQL
            is cut from the message, since the user would not recognize it.
    """

    def __init__(self, users_sql: bool) -> None:
        self._users_sql = users_sql

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            return
        message = str(error)
        in_callback = isinstance(error, duckdb.Error) and re.search(_INTERRUPTED_CALLBACK, message)
        if in_callback or (isinstance(error, RuntimeError) and message == "Query interrupted"):
            raise KeyboardInterrupt from None
        if isinstance(error, duckdb.Error | OSError) and (
            raised := re.search(_CALLBACK_ERROR, message)
        ):
            text = raised[2].replace('\\"', '"') if "Async" in message else raised[2]
            raise _CALLBACK_CLASSES[raised[1]](text) from None
        if isinstance(error, duckdb.Error) and re.match(_UNPLANNED_TIME_TRAVEL, message):
            raise errors.NotSupportedError(
                "AT and changes() cannot stand in a view, or in a statement that runs over whole "
                "tables, such as one with SUMMARIZE, PIVOT or a macro. Read the rows into a "
                "temporary table first."
            ) from None
        if isinstance(error, duckdb.Error) and re.search(_SANDBOX_REFUSAL, message):
            raise errors.AccessError(sandbox.NO_FILES) from None
        if isinstance(error, duckdb.Error) and re.search(_NO_S3, message):
            errors.require("s3")
        if isinstance(error, duckdb.Error | OSError) and (broken := re.match(_OWN_CHECK, message)):
            raise errors.IntegrityError(re.sub(_SQL_QUOTATION, "", broken[1]).strip()) from None
        if isinstance(error, MemoryError):
            raise OutOfMemoryError("Out of Memory Error: an allocation failed.") from None
        if isinstance(error, duckdb.Error | OSError | OverflowError | UnicodeError):
            shown = message if self._users_sql else re.sub(_SQL_QUOTATION, "", message)
            shown = re.sub(_CSV_ADVICE, r'\nIn the file "\1".', shown).replace(
                *_CSV_STATE_REWORDING
            )
            shown = re.sub(_ORDER_ADVICE, "", shown).replace(*_ENCODING_REWORDING)
            shown = re.sub(_EXTENSION_ADVICE, _NO_EXTENSIONS, shown)
            if wrapped := re.search(_WRAPPED_IO_ERROR, shown):
                shown = f"IO Error: {json.loads(wrapped[1])}"
            raise _class_of(error, message)(shown.strip()) from None


def is_misplaced_expression(error: errors.Error) -> bool:
    """Whether the error refuses an expression for its place, such as an aggregate in WHERE."""
    return bool(re.match(_MISPLACED_EXPRESSION, str(error)))


def missing_name(error: errors.Error) -> str | None:
    """Return the case-folded table, view or schema name that the error says does not exist."""
    match = re.search(_MISSING_NAME, fold_case(str(error).partition("\n")[0]))
    return match[1] if match else None


def without_suggestion(error: errors.Error, column: str) -> str:
    """Return the error's message, without its line of suggested columns if that names `column`."""
    return re.sub(rf"\nCandidate bindings:.*{re.escape(column)}.*", "", str(error))


def _class_of(error: Exception, message: str) -> type[errors.Error]:
    """Return the most specific of Skipstone's classes for an error of DuckDB's."""
    public = _public_class_of(error, message)
    for subclass, pattern in _SUBCLASSES.items():
        if issubclass(subclass, public) and re.search(pattern, message):
            return subclass
    return public


def _public_class_of(error: Exception, message: str) -> type[errors.Error]:
    if "parameter" in message.lower() and isinstance(error, duckdb.InvalidInputException):
        return errors.ProgrammingError
    if message.startswith(_DATA_ERRORS) or isinstance(error, OverflowError | UnicodeError):
        return errors.DataError
    mapped = (own for duckdb_class, own in _CLASSES if isinstance(error, duckdb_class))
    return next(mapped, errors.OperationalError)


translated = ErrorTranslator(users_sql=False)
translated_with_context = ErrorTranslator(users_sql=True)
