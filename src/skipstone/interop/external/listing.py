"""What a source holds at one moment, whatever its format."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol
from urllib.parse import unquote

import pyarrow as pa
from pyroaring import BitMap64

from skipstone.errors import Error, NotSupportedError, OperationalError


class Key(NamedTuple):
    """How a field is found in a file: by its id if the file has ids, and else by a name."""

    id: int | None
    names: Sequence[str]


@dataclass(frozen=True)
class SourceFile:
    """`constants` has texts for columns that it may lack. `deleted` has positions of rows."""

    path: str
    stat: os.stat_result
    constants: Mapping[str, str | None] = field(default_factory=dict)
    deleted: BitMap64 = field(default_factory=BitMap64)


@dataclass(frozen=True)
class Listing:
    """With no `schema`, the files' own columns are the table's."""

    files: Sequence[SourceFile]
    schema: pa.Schema | None = None
    key_of: Callable[[pa.Field], Key] = lambda field: Key(None, [field.name])


class Format(Protocol):
    """Each is a module. Neither function writes anything."""

    def state(self, location: str) -> str:
        """A text that is quick to get, and differs whenever the rows do."""

    def listing(self, location: str, state: str) -> Listing:
        """Of that state, or of a later one."""


def local_path(location: str, is_encoded: bool = True) -> str:
    if not location.startswith("file:") and "://" in location:
        raise NotSupportedError(f'"{location}" is not on a local disk.')
    if not location.startswith("file:"):
        return location
    path = "/" + location.removeprefix("file:").removeprefix("//localhost").lstrip("/")
    return unquote(path) if is_encoded else path


@contextmanager
def explained(location: str) -> Iterator[None]:
    """The libraries raise errors of many classes."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise OperationalError(f'Cannot read "{location}": {cause}') from None
