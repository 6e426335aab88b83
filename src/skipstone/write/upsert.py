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


def add_rows(operation: str, rows: RowWriter, dead: BitMap64 | None = None) -> WriteResult:
    """To any table. The rows take the place of the `dead` ones, whose keys are then free."""
    transaction, table = rows.transaction, rows.table
    if rows.rule is None:
        write(transaction, operation, table, batch := rows.finish(), dead)
        return WriteResult(batch, batch.rows)
    if dead:
        write(transaction, operation, table, PendingRows(), dead)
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

    rivals: KeyMatches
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
        contents, started = snapshot.contents(self._table), time.monotonic()
        with self._rows.engine.link() as link:
            contest = KeyResolver(self._rows.lake, link, self._table, snapshot, self._new)
            self._known = known = self._resolve(link, contest, contents)
        self._seconds = self._seconds or time.monotonic() - started
        dead = known.rivals.matched if self._rule.blends else known.rivals.beaten
        return change_of(self._operation, self._table, snapshot, known.batch, dead)

    def _resolve(
        self, link: EngineCursor, contest: KeyResolver, contents: TableData
    ) -> _Resolution:
        known, earlier = self._known, self._previous and self._previous._known
        after = earlier and earlier.token
        caught_up = self._caught_up(contest, contents) if known and known.after is after else None
        if caught_up is None:
            self._check_time()
        rivals, is_same = caught_up or (self._rivals(contest, range(contents.next_row)), False)
        if self._rule.refuses and rivals.lost:
            raise IntegrityError(
                f'Constraint Error: Duplicate key "{contest.key_at(rivals.lost.min())}" violates '
                f'the primary key of "{self._table.name}".'
            )
        if known and (is_same or (not self._rule.functions and rivals.lost == known.rivals.lost)):
            batch = known.batch
        else:
            self._check_time()
            batch = self._batch(link, contest, rivals)
            self._check_nulls(link, batch)
        settled = self._transaction.settled_rows(self._table)
        token = known.token if known and known.batch is batch and known.after is after else object()
        return _Resolution(rivals, batch, settled, contents.next_row, token, after)

    def _rivals(self, contest: KeyResolver, among: range) -> KeyMatches:
        rivals = contest.rivals(self._rule, among)
        if self._rule.evicts and rivals.matched and not self._rule.refuses:
            return KeyMatches(
                rivals.matched, rivals.matched, contest.rivals(self._rule, range(0)).lost
            )
        return rivals

    def _caught_up(
        self, contest: KeyResolver, contents: TableData
    ) -> tuple[KeyMatches, bool] | None:
        """From what others have done since, and whether that was nothing to these keys."""
        known = self._known
        assert known
        shift = contents.next_row - known.next_row
        matched, beaten = (moved(ids, known.settled, shift) for ids in known.rivals[:2])
        gone = matched - contents.dead.living(matched)
        theirs = range(known.settled, known.settled + shift)
        newer = self._rivals(contest, theirs) if theirs else _NONE
        is_same = not (gone or newer.matched)
        if not is_same and self._table.id in self._transaction.tables_read:
            raise ConflictError(
                f'Another transaction has written the same keys of "{self._table.name}".'
            )
        if gone - beaten:
            return None  # A row that had lost may now win.
        lost = known.rivals.lost | newer.lost
        return KeyMatches(
            matched - gone | newer.matched, beaten - gone | newer.beaten, lost
        ), is_same

    def _check_time(self) -> None:
        if self._transaction.holds_lock and self._seconds > LONGEST_LOCK_SECONDS:
            raise RetryOutsideLock(
                f'Other writers kept writing the same keys of "{self._table.name}".'
            )

    def _check_nulls(self, link: EngineCursor, batch: PendingRows) -> None:
        table = self._table
        columns = tuple(
            each for each in table.columns if each.not_null and each not in table.key_columns
        )
        if columns and self._rule.takes_nulls:
            scanner = Scanner(self._rows.lake, link)
            rows = scanner.whole(Projection(columns, decoded=False), batch.parts)
            [counts] = link.run(f"SELECT count(COLUMNS(*)) FROM ({rows})")
            for column, count in zip(columns, counts, strict=True):
                if count < batch.rows:
                    raise IntegrityError(null_failure(table, column))

    def _batch(self, link: EngineCursor, contest: KeyResolver, rivals: KeyMatches) -> PendingRows:
        new, rows = self._new, self._rows.finished()
        count = new.end_row - len(rivals.lost)
        if self._rule.optional_ids or (self._rule.functions and (rivals.matched or rivals.lost)):
            self._fold(link, contest, rivals, rows)
        elif isinstance(new, MemtableBatch):
            stays = np.ones(new.end_row, bool)
            stays[id_array(rivals.lost)] = False
            rows.hold(new.rows.filter(stays) if rivals.lost else new.rows)
        elif not (rivals.lost or self._table.partition_by):
            return PendingRows([new])
        elif count:
            rows.write(link, contest.survivors(rivals.lost), rows=count, in_order=True)
        return rows.finish()

    def _fold(
        self, link: EngineCursor, contest: KeyResolver, rivals: KeyMatches, rows: RowWriter
    ) -> None:
        rule, keys = self._rule, self._new.end_row - len(rivals.lost)
        keys += len(rivals.matched - rivals.beaten) if rule.blends else 0
        folded = contest.folded(rule, with_old_rows=bool(rivals.matched) and not rule.evicts)
        source = f"SELECT * EXCLUDE ({ROW_ID}) FROM ({folded})"
        if isinstance(self._new, MemtableBatch):
            source += f" ORDER BY {ROW_ID} ASC"
        try:
            with contest.blaming():
                rows.write(link, source, rows=keys)
        except DataError as error:
            if "verflow" not in str(error) or "does not fit" in str(error):
                raise
            # A total of over 38 digits fails inside DuckDB's sum, which knows of no key.
            functions = rule.functions or {}
            summed = [each.name for each in self._table.columns if functions.get(each.id) == "sum"]
            names = " or ".join(f'"{name}"' for name in summed)
            raise DataError(f"The sum of column {names} overflows.") from None
