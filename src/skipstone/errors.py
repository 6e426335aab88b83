"""Skipstone's exceptions, in DB-API 2.0's hierarchy, grouped by what the caller can do next."""

from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from importlib.util import find_spec

_LIBRARIES_BY_EXTRA = {
    "crypto": ["boto3", "cryptography", "fsspec"],
    "delta": ["deltalake"],
    "excel": ["python_calamine", "xlsxwriter"],
    "iceberg": ["pyiceberg"],
    "postgres": ["psycopg"],
    "ray": ["ray"],
    "s3": ["obstore", "fsspec"],
    "server": ["argon2", "cheroot", "flask", "prometheus_client", "google.protobuf"],
}


class Warning(Exception):
    """Required by DB-API 2.0. Never raised."""


class Error(Exception):
    """The base of every error that Skipstone raises."""


class InterfaceError(Error):
    """The Python API was misused, as by a call on a closed connection."""


class DatabaseError(Error):
    """The base of the errors that come from a statement or the lake."""


class DataError(DatabaseError):
    """A value does not fit its type, or a file cannot be loaded unchanged. Fix the data."""


class IntegrityError(DatabaseError):
    """A write breaks a constraint. Nothing of it was stored."""


class ProgrammingError(DatabaseError):
    """The statement is wrong, or names something that does not exist. Fix the SQL."""


class NotSupportedError(DatabaseError):
    """The statement is valid, but Skipstone cannot do what it asks."""


class InternalError(DatabaseError):
    """A bug in Skipstone or DuckDB."""


class OperationalError(DatabaseError):
    """Something outside the statement failed, such as a disk, a path or memory."""


class ConflictError(OperationalError):
    """Another commit got in the way. Nothing was stored; try again."""


class CorruptionError(OperationalError):
    """A file of the lake is missing or damaged. The message names it."""


class AccessError(OperationalError):
    """The connection is not allowed to do this."""


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """Return a hint to append to an error about `name`, or "" if no choice is similar."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = get_close_matches(name.lower(), by_lower, n=1)
    return f' Did you mean "{by_lower[near[0]]}"?' if near else ""


def require(extra: str) -> None:
    """Raise NotSupportedError unless the libraries of an extra, such as "s3", are installed."""
    with suppress(ModuleNotFoundError):
        if all(map(find_spec, _LIBRARIES_BY_EXTRA[extra])):
            return
    raise NotSupportedError(f"This needs the extra {extra}: pip install 'skipstone[{extra}]'")
