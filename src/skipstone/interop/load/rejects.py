"""Handles the rows that a load cannot take.

Without the option `rejects`, the first such row fails the load. With it, they all go to that file.
"""

from __future__ import annotations

import itertools
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from functools import cache
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skipstone.common.formatting import counted
from skipstone.engine.cursor import EngineCursor
from skipstone.errors import DataError, Error, OperationalError
from skipstone.interop.load.formats.base import FormatReader
from skipstone.interop.load.formats.record_offsets import Records, line_message
from skipstone.store.protected_paths import checked_destination

_log = logging.getLogger("skipstone")

ROW, CAUSE = "skipstone row", "skipstone cause"
"""The names of added columns: a row's number in its file, from 0, and why it does not fit."""
_REPORTED = 10
_CHUNK_BYTES = 1 << 20

Causes = Callable[[str], str]
"""Turns a query of raw rows with ROW into one of ROW and CAUSE, for the rows that do not fit."""


class RejectHandler:
    """Finds the bad rows of one load, and reports them or writes them to a file.

    A row is bad if its line is malformed, or if a value does not fit its column. The files are cut
    into lines only once something has gone wrong.
    """

    def __init__(self, cursor: EngineCursor, reader: FormatReader) -> None:
        self._cursor, self._reader, self._temp_files = (
            cursor,
            reader,
            reader.inputs[0].temp_files,
        )
        self._records = cache(lambda at: reader.records(cursor, at))
        self._has_dropped_malformed = False

    def drop_malformed(self) -> bool:
        """Have the reader go on with temporary copies of the files, without malformed lines.

        Raise at the first such line, unless it can go to the rejects. The copies also lack lines of
        spaces and mixed line ends, at which DuckDB stops. Return False if nothing has changed.
        """
        reader, changes = self._reader, False
        for at in range(len(reader.inputs)) if not self._has_dropped_malformed else ():
            if not reader.options.rejects:
                reader.check_records(at)
            if records := self._records(at):
                if records.are_malformed.any() and not reader.options.rejects:
                    raise DataError(self._about_line(at, int(records.are_malformed.argmax())))
                reader.use_copy(at, records.copy_of_valid())
                changes = True
        self._has_dropped_malformed = True
        return changes

    def raise_first(self, causes: Causes, kind: type[Error]) -> None:
        """Raise an error of this kind for the first row that does not fit, if any."""
        for at in range(len(self._reader.inputs)):
            for row, cause in self._cursor.run(f"{causes(self._numbered(at))} LIMIT 1"):
                raise kind(f"{self._location(at, row)}: {cause}")

    def write_rejects(self, causes: Causes | None) -> None:
        """Write every bad row to the file of rejects: as its line, or as JSON if it has none.

        With no `causes`, only malformed lines are bad.
        """
        path = checked_destination(self._reader.options.rejects or "")
        reports, total = list[str](), 0
        with self._temp_files.writer(draft := self._temp_files.new_path()) as kept:
            header = b""
            for at in range(len(self._reader.inputs)):
                unfit = causes(self._numbered(at)) if causes else None
                rows = self._numbers(unfit)
                records = self._records(at) if self._has_dropped_malformed or len(rows) else None
                if records:
                    chosen = records.are_malformed
                    chosen[records.valid[rows]] = True
                    if chosen.any() and header != (header := records.header):
                        kept.write(header.rstrip(b"\r\n") + b"\n")
                    records.write(kept, chosen)
                elif len(rows):
                    self._write_as_json(kept, at, rows)
                count = int(chosen.sum()) if records else len(rows)
                if count and total < _REPORTED:
                    reports += self._reports(at, records, unfit)
                total += count
        try:
            self._keep_earlier(path, draft)
            with self._temp_files.reader(draft) as source, open(path, "wb") as target:
                shutil.copyfileobj(source, target)
        except OSError as error:
            raise OperationalError(f'Cannot write "{path}": {error.strerror}.') from None
        for report in reports[:_REPORTED]:
            _log.warning("%s", report)
        if total:
            _log.warning('Left out %s, now in "%s".', counted(total, "row"), path)

    def _keep_earlier(self, path: str, draft: str) -> None:
        """Move an existing file of rejects aside, unless it has the same content.

        It may be the only copy of an earlier load's bad lines.
        """
        if not (os.path.isfile(path) and os.path.getsize(path)):
            return
        with self._temp_files.reader(draft) as new, open(path, "rb") as old:
            pairs = iter(lambda: (new.read(_CHUNK_BYTES), old.read(_CHUNK_BYTES)), (b"", b""))
            if all(ours == theirs for ours, theirs in pairs):
                return
        root, ending = os.path.splitext(path)
        names = (f"{root}.{number}{ending}" for number in itertools.count(1))
        os.rename(path, free := next(each for each in names if not os.path.lexists(each)))
        _log.warning('What was in "%s" is now in "%s".', path, free)

    def _numbered(self, at: int) -> str:
        rows = self._reader.rows(self._cursor, [self._reader.inputs[at]])
        return f'SELECT *, row_number() OVER () - 1 AS "{ROW}" FROM ({rows})'

    def _numbers(self, unfit: str | None) -> NDArray[np.int64]:
        """Return the row numbers that the query `unfit` gives, or none if there is no query."""
        if unfit is None:
            return np.zeros(0, np.int64)
        return np.asarray(self._cursor.arrow(f'SELECT "{ROW}" FROM ({unfit})').column(0), np.int64)

    def _write_as_json(self, file: IO[bytes], at: int, rows: NDArray[np.int64]) -> None:
        wanted = self._cursor.register(pa.table({"row": rows}))
        objects = self._reader.as_json(self._cursor, at)
        chosen = f"FROM ({objects}) QUALIFY row_number() OVER () - 1 IN (FROM {wanted.name})"
        lines = f"SELECT encode(json || chr(10)) FROM ({chosen})"
        for batch in self._cursor.batches(lines):
            file.writelines(batch.column(0).to_pylist())

    def _reports(self, at: int, records: Records | None, unfit: str | None) -> Iterator[str]:
        for number in np.flatnonzero(records.are_malformed)[:_REPORTED].tolist() if records else ():
            yield self._about_line(at, number)
        for row, cause in self._cursor.run(f"{unfit} LIMIT {_REPORTED}") if unfit else ():
            yield f"{self._location(at, row)}: {cause}"

    def _location(self, at: int, row: int) -> str:
        name, records = self._reader.inputs[at].name, self._records(at)
        if records and row < len(valid := records.valid):
            return f'"{name}", line {self._reader.line(records, at, valid[row])}'
        return f'"{name}", row {row + 1}'

    def _about_line(self, at: int, number: int) -> str:
        name, records = self._reader.inputs[at].name, self._records(at)
        assert records is not None
        cause = self._reader.rejection_cause(records, at, number)
        return line_message(name, records.line(number), cause, records.text(number))
