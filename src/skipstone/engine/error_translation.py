"""DuckDB's exceptions as Skipstone's."""

import json
import re
from types import TracebackType

import duckdb

from skipstone import errors
from skipstone.engine import sandbox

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
_INTERRUPTED_CALLBACK = re.compile(
    r"(executing the UDF|Python exception|failed): KeyboardInterrupt"
    r"|Traceback \(most recent call last\).*(\n|\\n)KeyboardInterrupt",
    re.DOTALL,
)
_WRAPPED_IO_ERROR = re.compile(r'^IO Error: Async .*"exception_message":("(?:[^"\\]|\\.)*")')
_UNPLANNED_HISTORY = re.compile(
    "Binder Error: Catalog type does not support time travel"
    "|Catalog Error: Table Function with name changes does not exist"
)
_NO_S3 = re.compile("s3://.* requires the extension httpfs")
_CONFINED = re.compile(
    rf"^Binder Error: Macro ({'|'.join(sandbox.HIDDEN)})\(\)|^Permission Error: Cannot access"
)
# One that a mount has raised, in the words in which DuckDB passes it on.
_OURS = re.compile(
    r'(?:^|Error: |_message":"|Traceback (?s:.*)(?:\n|\\n)(?:[a-z0-9_.]+\.)?)'
    r"(Access|Conflict|Corruption|NotFound|NotSupported|Operational|Programming)"
    r"Error: (.*?)(?:\n|\\n|$)"
)
_CONTEXT = re.compile(r"(\n\n(LINE \d+:|Stack Trace:)|\. Detail: Python exception).*", re.DOTALL)
# DuckDB's advice is about options that the loader does not have, or that would lose rows.
_CSV_ADVICE = re.compile(r"\s*(?:Possible (?:fixes|Solution).*?)?\n  file = ([^\n]*).*", re.DOTALL)
_ORDER_ADVICE = re.compile(r"\n\* Disabling insertion-order preservation.*")
_CSV_BREAKDOWN = (
    "The CSV Parser state machine reached an invalid state.",
    "The file mixes kinds of line end, or has a stray quote.",
)
_OTHER_ENCODING = (
    "This file is not utf-8 encoded.",
    "Save the file as UTF-8, or name its encoding, as with --encoding cp1252.",
)


class ErrorTranslator:
    """A context in which DuckDB runs. It may quote the SQL only where that is the user's own."""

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
        in_callback = isinstance(error, duckdb.Error) and _INTERRUPTED_CALLBACK.search(message)
        if in_callback or (isinstance(error, RuntimeError) and message == "Query interrupted"):
            raise KeyboardInterrupt from None
        if isinstance(error, duckdb.Error | OSError) and (ours := _OURS.search(message)):
            text = ours[2].replace('\\"', '"') if "Async" in message else ours[2]
            raise getattr(errors, f"{ours[1]}Error", errors.OperationalError)(text) from None
        if isinstance(error, duckdb.Error) and _UNPLANNED_HISTORY.match(message):
            raise errors.NotSupportedError(
                "AT and changes() cannot stand in a view, or in a statement that runs over whole "
                "tables, such as one with SUMMARIZE, PIVOT or a macro. Read the rows into a "
                "temporary table first."
            ) from None
        if isinstance(error, duckdb.Error) and _CONFINED.search(message):
            raise errors.AccessError(sandbox.NO_FILES) from None
        if isinstance(error, duckdb.Error) and _NO_S3.search(message):
            errors.require("s3")
        if isinstance(error, MemoryError):
            raise errors.OperationalError("Out of Memory Error: an allocation failed.") from None
        if isinstance(error, duckdb.Error | OSError | OverflowError | UnicodeError):
            shown = message if self._users_sql else _CONTEXT.sub("", message)
            shown = _CSV_ADVICE.sub(r'\nIn the file "\1".', shown).replace(*_CSV_BREAKDOWN)
            shown = _ORDER_ADVICE.sub("", shown).replace(*_OTHER_ENCODING)
            if wrapped := _WRAPPED_IO_ERROR.search(shown):
                shown = f"IO Error: {json.loads(wrapped[1])}"
            raise _class_of(error, message)(shown.strip()) from None


def _class_of(error: Exception, message: str) -> type[errors.Error]:
    if "parameter" in message.lower() and isinstance(error, duckdb.InvalidInputException):
        return errors.ProgrammingError
    if message.startswith(_DATA_ERRORS) or isinstance(error, OverflowError | UnicodeError):
        return errors.DataError
    mapped = (ours for theirs, ours in _CLASSES if isinstance(error, theirs))
    return next(mapped, errors.OperationalError)


translated = ErrorTranslator(users_sql=False)
translated_with_context = ErrorTranslator(users_sql=True)
