"""The list of an external table's files at one moment, in the same form for every format.

The table's *source* is the Parquet folder, Delta table or Iceberg table that others write. This
module also has the helpers for paths, files and errors that the formats share.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol
from urllib.parse import unquote

import pyarrow as pa
from pyroaring import BitMap64

from skipstone.errors import Error, NotSupportedError, OperationalError
from skipstone.store.backend.external_files import ExternalFiles, FileInfo, is_remote

_SECRETS = ("access_key_id", "secret_access_key", "session_token")


class UnknownStateError(OperationalError):
    """A table was given by its folder, and nothing there says which metadata file is current."""


class FieldLocator(NamedTuple):
    """How a field is found in a file: by its id if the file has ids, and else by a name."""

    id: int | None
    names: Sequence[str]


@dataclass(frozen=True)
class SourceFile:
    """One data file of a source.

    Attributes:
        constants: Its partition values as text, by column.
        deleted: The positions of the rows that the source has deleted.
        times: When it was modified and changed, if `info` leaves that out and it is known.
    """

    info: FileInfo
    constants: Mapping[str, str | None] = field(default_factory=dict)
    deleted: BitMap64 = field(default_factory=BitMap64)
    times: tuple[int, ...] = ()

    @property
    def path(self) -> str:
        return self.info.path


@dataclass(frozen=True)
class Listing:
    """A source's data files and schema.

    Attributes:
        schema: None if the files' own columns are the table's.
        locator_of: Tells how a field of the schema is found in a file.
        overriding: The columns whose partition value counts even where the file has the column.
        folders: Where the source says that it keeps its data files.
    """

    files: Sequence[SourceFile]
    schema: pa.Schema | None = None
    locator_of: Callable[[pa.Field], FieldLocator] = lambda field: FieldLocator(None, [field.name])
    overriding: frozenset[str] = frozenset()
    folders: Sequence[str] = ()


class Format(Protocol):
    """The interface of the module for each table format. Neither function writes anything."""

    def state(self, external_files: ExternalFiles, location: str) -> str:
        """Return a text that is quick to get, and differs whenever the source's rows do."""

    def listing(self, external_files: ExternalFiles, location: str, state: str) -> Listing:
        """Return the files of that state, or of a later one."""


def logged_file(
    path: str, size: int, constants: Mapping[str, str | None], deleted: BitMap64
) -> SourceFile:
    """Return a data file that a Delta or Iceberg table lists with this size.

    The formats forbid replacing a file, so its times are not checked when it is read. On a disk,
    they still tell the next listing if it has been. In S3, they would cost a request for each file.
    """
    if is_remote(path):
        return SourceFile(FileInfo(path, size, 0), constants, deleted)
    stat = os.stat(path)
    times = stat.st_mtime_ns, stat.st_ctime_ns
    return SourceFile(FileInfo(path, stat.st_size, 0), constants, deleted, times)


def read_file(external_files: ExternalFiles, location: str) -> bytes:
    """Return the bytes of a file that a table's metadata names."""
    if (entry := external_files.file_info(plain_path(location, is_encoded=False))) is None:
        raise OperationalError(f'The file "{location}" of an external table is missing.')
    with external_files.reader(entry) as file:
        return file.read()


def blob_text(value: bytes) -> str:
    """Return the text that DuckDB casts to these bytes."""
    return "".join(map(r"\x{:02X}".format, value))


def plain_path(location: str, is_encoded: bool = True) -> str:
    """Return a location as a path on the disk or an s3:// URL. Refuse other schemes.

    `is_encoded` says whether a `file:` URL has escapes such as %20.
    """
    if re.match("s3[an]?://", location):
        return "s3:" + location.partition(":")[2]
    if not location.startswith("file:") and "://" in location:
        scheme = location.partition(":")[0]
        raise NotSupportedError(f"A table is on a local disk or in S3, and not at {scheme}://.")
    if not location.startswith("file:"):
        return location
    path = "/" + location.removeprefix("file:").removeprefix("//localhost").lstrip("/")
    return unquote(path) if is_encoded else path


@contextmanager
def translate_errors(location: str, external_files: ExternalFiles) -> Iterator[None]:
    """Raise any failure of deltalake or PyIceberg as OperationalError, without secrets.

    The libraries raise errors of many classes, and may quote the credentials that they sent to S3.
    """
    try:
        yield
    except Error:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        for secret in filter(None, map(external_files.settings.get, _SECRETS)):
            cause = cause.replace(secret, "...")
        raise OperationalError(f'Cannot read "{location}": {cause.partition("<")[0]}') from None
