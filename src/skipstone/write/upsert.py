"""Adds rows to a keyed table. Their keys are resolved now, so all that is stored is finished.

    raw rows ── contest ──> dead ids + rows that stay, or folded rows ──> an ordinary write

If others commit first, the step looks at what they did to the same keys, and resolves again.
"""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pyroaring import BitMap64

from skipstone.engine.cursor import EngineCursor
from skipstone.errors import ConflictError, DataError, IntegrityError
from skipstone.model.schema.definitions import ROW_ID
from skipstone.model.state.change import Change
from skipstone.model.state.cube import Cube
from skipstone.model.state.deletion_vectors import id_array
from skipstone.model.state.snapshot import Snapshot, TableData
from skipstone.sql.codegen.projection import Projection
from skipstone.table.caches.memtable import MemtableBatch
from skipstone.table.scan.scanner import Scanner
from skipstone.table.upsert.key_resolution import KeyMatches, KeyResolver
from skipstone.table.upsert.merge_policy import MergePolicy
from skipstone.write.coercion import null_failure
from skipstone.write.row_changes import PendingRows, change_of, moved, write
from skipstone.write.row_writer import RowWriter
from skipstone.write.transaction import LONGEST_LOCK_SECONDS, RetryOutsideLock, check_unchanged

_NONE = KeyMatches(BitMap64(), BitMap64(), BitMap64())


class WriteResult(NamedTuple):
    """`given` counts the rows that came, before any lost or were folded."""

    batch: PendingRows
    given: int


def add_rows(operation: str, rows: RowWriter, deleted: BitMap64 | None = None) -> WriteResult:
    """To any table. The rows take the place of the `dead` ones, whose keys are then free."""
    transaction, table = rows.transaction, rows.table
    if rows.rule is None:
        write(transaction, operation, table, batch := rows.finish(), deleted)
        return WriteResult(batch, batch.rows)
    if deleted:
        write(transaction, operation, table, PendingRows(), deleted)
    if (new := rows.staged()) is None:
        return WriteResult(PendingRows(), 0)
    transaction.apply(upsert := _Upsert(operation, rows, new, rows.rule), always=True)
    return WriteResult(upsert.batch, new.end_row)


@dataclass(frozen=True)
class _Resolution:
    """For a table with `next_row` ids, of which `settled` were committed.

    `token` is replaced whenever this batch, or an earlier one of the transaction, is. `after` is
    the token of the previous upsert, whose rows were among the rest.
    """

    matches: KeyMatches
    batch: PendingRows
    settled: int
    next_row: int
    token: object
    after: object


class _Upsert:
    """A step of a transaction."""

    def __init__(
        self, operation: str, rows: RowWriter, new: MemtableBatch | Cube, rule: MergePolicy
    ) -> None:
        self._operation = operation
        self._rows = rows
        self._new = new
        self._rule = rule
        self._table, self._transaction = rows.table, rows.transaction
        self._previous: _Upsert | None = self._transaction.last_upserts.get(rows.table.id)
        self._transaction.last_upserts[rows.table.id] = self
        self._known: _Resolution | None = None
        self._seconds = 0.0

    @property
    def batch(self) -> PendingRows:
        assert self._known
        return self._known.batch

    def __call__(self, snapshot: Snapshot) -> Change | None:
        check_unchanged(snapshot, self._table)
        table_data, started = snapshot.table_data(self._table), time.monotonic()
        with self._rows.engine.cursor() as cursor:
            resolver = KeyResolver(self._rows.lake, cursor, self._table, snapshot, self._new)
            self._known = known = self._resolve(cursor, resolver, table_data)
        self._seconds = self._seconds or time.monotonic() - started
        deleted = known.matches.matched if self._rule.blends else known.matches.superseded
        return change_of(self._operation, self._table, snapshot, known.batch, deleted)

    def _resolve(
        self, cursor: EngineCursor, resolver: KeyResolver, table_data: TableData
    ) -> _Resolution:
        known, earlier = self._known, self._previous and self._previous._known
        after = earlier and earlier.token
        caught_up = (
            self._caught_up(resolver, table_data) if known and known.after is after else None
        )
        if caught_up is None:
            self._check_time()
        matches, is_same = caught_up or (self._matches(resolver, range(table_data.next_row)), False)
        if self._rule.refuses and matches.lost:
            raise IntegrityError(
                f'Constraint Error: Duplicate key "{resolver.key_at(matches.lost.min())}" violates '
                f'the primary key of "{self._table.name}".'
            )
        if known and (is_same or (not self._rule.functions and matches.lost == known.matches.lost)):
            batch = known.batch
        else:
            self._check_time()
            batch = self._batch(cursor, resolver, matches)
            self._check_nulls(cursor, batch)
        settled = self._transaction.settled_rows(self._table)
        token = known.token if known and known.batch is batch and known.after is after else object()
        return _Resolution(matches, batch, settled, table_data.next_row, token, after)

    def _matches(self, resolver: KeyResolver, among: range) -> KeyMatches:
        matches = resolver.matches(self._rule, among)
        if self._rule.evicts and matches.matched and not self._rule.refuses:
            return KeyMatches(
                matches.matched, matches.matched, resolver.matches(self._rule, range(0)).lost
            )
        return matches

    def _caught_up(
        self, resolver: KeyResolver, table_data: TableData
    ) -> tuple[KeyMatches, bool] | None:
        """From what others have done since, and whether that was nothing to these keys."""
        known = self._known
        assert known
        shift = table_data.next_row - known.next_row
        matched, superseded = (moved(ids, known.settled, shift) for ids in known.matches[:2])
        gone = matched - table_data.deleted.live(matched)
        theirs = range(known.settled, known.settled + shift)
        newer = self._matches(resolver, theirs) if theirs else _NONE
        is_same = not (gone or newer.matched)
        if not is_same and self._table.id in self._transaction.tables_read:
            raise ConflictError(
                f'Another transaction has written the same keys of "{self._table.name}".'
            )
        if gone - superseded:
            return None  # A row that had lost may now win.
        lost = known.matches.lost | newer.lost
        return KeyMatches(
            matched - gone | newer.matched, superseded - gone | newer.superseded, lost
        ), is_same

    def _check_time(self) -> None:
        if self._transaction.holds_lock and self._seconds > LONGEST_LOCK_SECONDS:
            raise RetryOutsideLock(
                f'Other writers kept writing the same keys of "{self._table.name}".'
            )

    def _check_nulls(self, cursor: EngineCursor, batch: PendingRows) -> None:
        table = self._table
        columns = tuple(
            each for each in table.columns if each.not_null and each not in table.key_columns
        )
        if columns and self._rule.takes_nulls:
            scanner = Scanner(self._rows.lake, cursor)
            rows = scanner.whole(Projection(columns, decoded=False), batch.parts)
            [counts] = cursor.run(f"SELECT count(COLUMNS(*)) FROM ({rows})")
            for column, count in zip(columns, counts, strict=True):
                if count < batch.rows:
                    raise IntegrityError(null_failure(table, column))

    def _batch(
        self, cursor: EngineCursor, resolver: KeyResolver, matches: KeyMatches
    ) -> PendingRows:
        new, rows = self._new, self._rows.finished()
        count = new.end_row - len(matches.lost)
        if self._rule.optional_ids or (self._rule.functions and (matches.matched or matches.lost)):
            self._fold(cursor, resolver, matches, rows)
        elif isinstance(new, MemtableBatch):
            stays = np.ones(new.end_row, bool)
            stays[id_array(matches.lost)] = False
            rows.hold(new.rows.filter(stays) if matches.lost else new.rows)
        elif not (matches.lost or self._table.partition_by):
            return PendingRows([new])
        elif count:
            rows.write(cursor, resolver.survivors(matches.lost), rows=count, in_order=True)
        return rows.finish()

    def _fold(
        self, cursor: EngineCursor, resolver: KeyResolver, matches: KeyMatches, rows: RowWriter
    ) -> None:
        rule, keys = self._rule, self._new.end_row - len(matches.lost)
        keys += len(matches.matched - matches.superseded) if rule.blends else 0
        folded = resolver.folded(rule, with_old_rows=bool(matches.matched) and not rule.evicts)
        source = f"SELECT * EXCLUDE ({ROW_ID}) FROM ({folded})"
        if isinstance(self._new, MemtableBatch):
            source += f" ORDER BY {ROW_ID} ASC"
        try:
            with resolver.blaming():
                rows.write(cursor, source, rows=keys)
        except DataError as error:
            if "verflow" not in str(error) or "does not fit" in str(error):
                raise
            # A total of over 38 digits fails inside DuckDB's sum, which knows of no key.
            functions = rule.functions or {}
            summed = [each.name for each in self._table.columns if functions.get(each.id) == "sum"]
            names = " or ".join(f'"{name}"' for name in summed)
            raise DataError(f"The sum of column {names} overflows.") from None
