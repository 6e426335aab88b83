"""Adds rows to a table, resolving primary keys at write time so that readers never merge.

    raw rows ── key resolution ──> ids to delete + surviving or merged rows ──> an ordinary write

*Key resolution* finds the old and new rows that share a primary key, and decides which of them
lose. If other transactions commit first, the commit replays the upsert, which looks at what they
did to the same keys, and resolves again. If they wrote those keys and this transaction has also
read the table, that is a conflict. Rows for a table with no primary key are just appended.
"""

from __future__ import annotations

import time
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from pyroaring import BitMap64

from skipstone.engine.cursor import EngineCursor
from skipstone.engine.error_translation import NumericOverflowError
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
from skipstone.write.row_changes import PendingRows, apply_row_changes, rebase_ids, row_change
from skipstone.write.row_writer import RowWriter
from skipstone.write.transaction import LONGEST_LOCK_SECONDS, RetryOutsideLock, check_unchanged

_NO_MATCHES = KeyMatches(BitMap64(), BitMap64(), BitMap64())


class WriteResult(NamedTuple):
    """The rows that a write stored, and how many came in before any were discarded or merged."""

    pending_rows: PendingRows
    input_rows: int


def add_rows(operation: str, rows: RowWriter, deleted: BitMap64 | None = None) -> WriteResult:
    """Add the writer's rows to its transaction, whether or not the table has a primary key.

    The rows with the ids `deleted` are deleted first, so their keys are free for the new rows.
    """
    transaction, table = rows.transaction, rows.table
    if rows.policy is None:
        apply_row_changes(transaction, operation, table, pending_rows := rows.finish(), deleted)
        return WriteResult(pending_rows, pending_rows.rows)
    if deleted:
        apply_row_changes(transaction, operation, table, PendingRows(), deleted)
    if (new := rows.unresolved_rows()) is None:
        return WriteResult(PendingRows(), 0)
    transaction.apply(upsert := _Upsert(operation, rows, new, rows.policy), always=True)
    return WriteResult(upsert.pending_rows, new.end_row)


@dataclass(frozen=True)
class _Resolution:
    """The result of resolving an upsert's keys against one version of the table.

    Attributes:
        pending_rows: The rows to append.
        first_provisional: The table's ids below this one were committed.
        next_row: The table's next row id at that version.
        token: An object that is replaced whenever `pending_rows` are written anew, or the rows of
            an earlier upsert into the table are.
        previous_token: The token of the transaction's previous upsert into the table, or None. That
            upsert's rows were among the old rows, so a new token there voids this resolution.
    """

    matches: KeyMatches
    pending_rows: PendingRows
    first_provisional: int
    next_row: int
    token: object
    previous_token: object


class _Upsert:
    """The pending operation of an upsert. A replay reuses what it can of the last resolution."""

    def __init__(
        self, operation: str, rows: RowWriter, new: MemtableBatch | Cube, policy: MergePolicy
    ) -> None:
        self._operation = operation
        self._writer = rows
        self._new = new
        self._policy = policy
        self._table, self._transaction = rows.table, rows.transaction
        self._previous: _Upsert | None = self._transaction.last_upserts.get(rows.table.id)
        self._transaction.last_upserts[rows.table.id] = self
        self._resolution: _Resolution | None = None
        self._first_run_seconds = 0.0

    @property
    def pending_rows(self) -> PendingRows:
        assert self._resolution
        return self._resolution.pending_rows

    def __call__(self, snapshot: Snapshot) -> Change | None:
        check_unchanged(snapshot, self._table)
        table_data, started = snapshot.table_data(self._table), time.monotonic()
        with self._writer.engine.cursor() as cursor:
            resolver = KeyResolver(self._writer.lake, cursor, self._table, snapshot, self._new)
            self._resolution = known = self._resolve(cursor, resolver, table_data)
        self._first_run_seconds = self._first_run_seconds or time.monotonic() - started
        deleted = (
            known.matches.matched if self._policy.merges_into_old else known.matches.superseded
        )
        return row_change(self._operation, self._table, snapshot, known.pending_rows, deleted)

    def _resolve(
        self, cursor: EngineCursor, resolver: KeyResolver, table_data: TableData
    ) -> _Resolution:
        """Resolve the keys against this version. Reuse the rows last stored, if they still do."""
        known, earlier = self._resolution, self._previous and self._previous._resolution
        previous_token = earlier and earlier.token
        rebased = None
        if known and known.previous_token is previous_token:
            rebased = self._rebased_matches(resolver, table_data)
        if rebased is None:
            self._check_time()
        matches, is_same = rebased or (self._matches(resolver, range(table_data.next_row)), False)
        if self._policy.refuses_duplicates and matches.discarded:
            raise IntegrityError(
                f'Constraint Error: Duplicate key "{resolver.key_at(matches.discarded.min())}" '
                f'violates the primary key of "{self._table.name}".'
            )
        if known and (
            is_same or (not self._policy.functions and matches.discarded == known.matches.discarded)
        ):
            pending_rows = known.pending_rows
        else:
            self._check_time()
            pending_rows = self._write_result(cursor, resolver, matches)
            self._check_nulls(cursor, pending_rows)
        first_provisional = self._transaction.first_provisional_id(self._table)
        token = object()
        if known and known.pending_rows is pending_rows and known.previous_token is previous_token:
            token = known.token
        return _Resolution(
            matches, pending_rows, first_provisional, table_data.next_row, token, previous_token
        )

    def _matches(self, resolver: KeyResolver, among: range) -> KeyMatches:
        """Return the matches with the old rows `among` these ids, allowing for `evicts_old`."""
        find = partial(resolver.matches, self._policy, among)
        matches = (
            self._writer.engine.sort_sparingly(find) if isinstance(self._new, Cube) else find()
        )
        if self._policy.evicts_old and matches.matched and not self._policy.refuses_duplicates:
            return KeyMatches(
                matches.matched, matches.matched, resolver.matches(self._policy, range(0)).discarded
            )
        return matches

    def _rebased_matches(
        self, resolver: KeyResolver, table_data: TableData
    ) -> tuple[KeyMatches, bool] | None:
        """Update the last matches by what others have committed since, checking only their rows.

        Return the matches, and whether the others left these keys alone. Return None if the keys
        must be resolved afresh.
        """
        known = self._resolution
        assert known
        shift = table_data.next_row - known.next_row
        matched, superseded = (
            rebase_ids(ids, known.first_provisional, shift) for ids in known.matches[:2]
        )
        gone = matched - table_data.deleted.live(matched)
        theirs = range(known.first_provisional, known.first_provisional + shift)
        newer = self._matches(resolver, theirs) if theirs else _NO_MATCHES
        is_same = not (gone or newer.matched)
        if not is_same and self._table.id in self._transaction.tables_read:
            raise ConflictError(
                f'Another transaction has written the same keys of "{self._table.name}".'
            )
        if gone - superseded:
            return None  # an old row that had won is gone, so a discarded row may now win
        discarded = known.matches.discarded | newer.discarded
        matched = matched - gone | newer.matched
        superseded = superseded - gone | newer.superseded
        return KeyMatches(matched, superseded, discarded), is_same

    def _check_time(self) -> None:
        """Refuse to redo under the write lock what took long the first time."""
        if self._transaction.holds_lock and self._first_run_seconds > LONGEST_LOCK_SECONDS:
            raise RetryOutsideLock(
                f'Other writers kept writing the same keys of "{self._table.name}".'
            )

    def _check_nulls(self, cursor: EngineCursor, pending_rows: PendingRows) -> None:
        """Check the NOT NULL constraints that the raw rows were spared."""
        table = self._table
        columns = tuple(
            each
            for each in table.columns
            if each.not_null and each not in table.primary_key_columns
        )
        if columns and self._policy.allows_input_nulls:
            scanner = Scanner(self._writer.lake, cursor)
            rows = scanner.pending_rows(Projection(columns, decoded=False), pending_rows.parts)
            [counts] = cursor.run(f"SELECT count(COLUMNS(*)) FROM ({rows})")
            for column, count in zip(columns, counts, strict=True):
                if count < pending_rows.rows:
                    raise IntegrityError(null_failure(table, column))

    def _write_result(
        self, cursor: EngineCursor, resolver: KeyResolver, matches: KeyMatches
    ) -> PendingRows:
        """Store the rows to append: the merged rows, or else the new rows that survive."""
        new, rows = self._new, self._writer.for_resolved_rows()
        count = new.end_row - len(matches.discarded)
        if self._policy.optional_ids or (
            self._policy.functions and (matches.matched or matches.discarded)
        ):
            self._merge(cursor, resolver, matches, rows)
        elif isinstance(new, MemtableBatch):
            stays = np.ones(new.end_row, bool)
            stays[id_array(matches.discarded)] = False
            rows.set_rows(new.rows.filter(stays) if matches.discarded else new.rows)
        elif not (matches.discarded or self._table.partition_by):
            return PendingRows([new])
        elif count:
            rows.write(cursor, resolver.survivors(matches.discarded), rows=count, in_order=True)
        return rows.finish()

    def _merge(
        self, cursor: EngineCursor, resolver: KeyResolver, matches: KeyMatches, rows: RowWriter
    ) -> None:
        """Write one merged row for each key to `rows`."""
        policy, keys = self._policy, self._new.end_row - len(matches.discarded)
        keys += len(matches.matched - matches.superseded) if policy.merges_into_old else 0
        merged = resolver.merged_rows(
            policy, with_old_rows=bool(matches.matched) and not policy.evicts_old
        )
        source = f"SELECT * EXCLUDE ({ROW_ID}) FROM ({merged})"
        if isinstance(self._new, MemtableBatch):
            source += f" ORDER BY {ROW_ID} ASC"
        try:
            with resolver.diagnosing():
                rows.write(cursor, source, rows=keys)
        except NumericOverflowError:
            # A total of over 38 digits fails inside DuckDB's sum, which knows of no key.
            functions = policy.functions or {}
            summed = [each.name for each in self._table.columns if functions.get(each.id) == "sum"]
            names = " or ".join(f'"{name}"' for name in summed)
            raise DataError(f"The sum of column {names} overflows.") from None
