"""A file of the scan cache: a DuckDB database of one table, followed by a description of it.

The table has some columns of some data files of one layout, in their stored form, file after file.
Each row also has its ID, and its POSITION among all the rows of those files. DuckDB ignores the
description.

The rows that had been deleted at the fill are left out. Those deleted later are marked by IS_LIVE,
in a copy of the file. After DuckDB's own DELETE, ORDER BY with LIMIT can give a wrong row.
"""

from __future__ import annotations

import json
import os
import struct
import time
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from pyroaring import BitMap64

from skipstone.model.schema.definitions import Column
from skipstone.model.state.cube import Cube, DataFile
from skipstone.model.state.deletion_vectors import DeletedRows

TABLE = "main.scan_cache"
HELPER = "skipstone 7c1f9e52b04d"
"""Starts the names of the helper columns. A query can see those, so no user's name may be alike."""
ID, POSITION, IS_LIVE = (f'"{HELPER} {name}"' for name in ("id", "position", "is live"))

_END = struct.Struct("<QI")  # the description's length and CRC-32
_SECOND = 10**9


class Source(NamedTuple):
    """A data file whose rows are cached. Their ids depend on its cube's `first_row`."""

    cube_id: str
    first_row: int
    path: str
    rows: int

    @staticmethod
    def of(cube: Cube, file: DataFile) -> Source:
        return Source(cube.id, cube.first_row, file.path, file.rows)


def column_keys(columns: Iterable[Column]) -> frozenset[str]:
    """Return a text for each column, which changes whenever its stored values could."""
    return frozenset(f"{c.id} {c.stored_name} {c.type.text} {c.fill}" for c in columns)


@dataclass(frozen=True, eq=False)
class Contents:
    """What a cache file holds.

    Attributes:
        columns: As `column_keys` gives them.
        ids: The row ids that the cubes of the `sources` cover.
        deleted: Those of `ids` that the cache file leaves out or marks as deleted.
        has_marks: Whether it marks any.
    """

    sources: Sequence[Source]
    columns: frozenset[str]
    ids: BitMap64
    deleted: BitMap64
    has_marks: bool = False

    @cached_property
    def positions(self) -> dict[Source, int]:
        """The position of each source's first row."""
        starts = accumulate((each.rows for each in self.sources), initial=0)
        return dict(zip(self.sources, starts, strict=False))

    @cached_property
    def rows(self) -> int:
        return sum(each.rows for each in self.sources)

    def append_to(self, path: str) -> None:
        """Finish a cache file, by adding this description to its database."""
        modified = time.time_ns() // _SECOND * _SECOND - _SECOND  # any later write changes it
        bitmaps = (b64encode(each.serialize()).decode() for each in (self.ids, self.deleted))
        fields = modified, self.sources, sorted(self.columns), *bitmaps, self.has_marks
        text = json.dumps(fields).encode()
        with open(path, "ab") as file:
            file.write(text + _END.pack(len(text), zlib.crc32(text)))
            file.flush()
            os.fsync(file.fileno())
        os.utime(path, ns=(time.time_ns(), modified))


class CacheFile:
    """A finished cache file. Constructing one raises OSError or ValueError if it is damaged.

    Attributes:
        database_bytes: The size of the file without its description.
    """

    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            self.path, self.bytes = path, file.seek(-_END.size, os.SEEK_END) + _END.size
            length, checksum = _END.unpack(file.read(_END.size))
            self.database_bytes = self.bytes - _END.size - length
            if self.database_bytes < 0:
                raise ValueError("The description is longer than the file.")
            file.seek(self.database_bytes)
            text = file.read(length)
        if zlib.crc32(text) != checksum:
            raise ValueError("The description is damaged.")
        self._modified, sources, columns, ids, deleted, has_marks = json.loads(text)
        self.contents = Contents(
            [Source(*each) for each in sources],
            frozenset(columns),
            BitMap64.deserialize(b64decode(ids)),
            BitMap64.deserialize(b64decode(deleted)),
            has_marks,
        )
        self._last_deleted: tuple[list[str], BitMap64 | None] | None = None

    def use(self) -> bool:
        """Mark the file as recently read. Return False if it has been removed or written to.

        Damage that leaves the file's time alone is found by DuckDB's own checksums.
        """
        try:
            stat, now = os.stat(self.path), time.time_ns()
            if (stat.st_size, stat.st_mtime_ns) != (self.bytes, self._modified):
                return False
            if stat.st_atime_ns < now - _SECOND:
                os.utime(self.path, ns=(now, self._modified))
        except OSError:
            return False
        return True

    def deleted_since(self, deleted: DeletedRows) -> BitMap64 | None:
        """Return the ids that a scan must leave out, at a version with these deleted rows.

        Return None if the file lacks rows that are live at that version, which is an earlier one.
        """
        key, last = [vector.id for vector in deleted.vectors], self._last_deleted
        if last is None or last[0] != key:
            ids, applied = deleted.ids() & self.contents.ids, self.contents.deleted
            self._last_deleted = last = key, ids - applied if applied.issubset(ids) else None
        return last[1]
