"""Transactions, with snapshot isolation and optimistic commits.

    base ──op──op──> snapshot                  what the transaction sees
      └─other commits─> latest ──op──op──> the commit

A transaction is a list of pending operations, each a function from a snapshot to a change. If
others have committed first, the commit *rebases*: under the write lock it replays the operations on
the latest version, and each raises a conflict if what it relies on is gone. A rebase reuses the
files that were written, unless an upsert's rows turn out differently.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any

from skipstone.catalog.db.connection import ConnectionLostError, DiskFullError, UnknownOutcomeError
from skipstone.errors import AccessError, ConflictError, Error, IntegrityError, ProgrammingError
from skipstone.model.schema.definitions import Table
from skipstone.model.state.change import Change, Commit, HistoryEntry, folder_of, owner_of
from skipstone.model.state.dependencies import check_dependencies, with_cascading_drops
from skipstone.model.state.snapshot import Snapshot
from skipstone.store.interrupts import check_interrupt
from skipstone.table.lake import Lake
from skipstone.write.pending_files import PendingFiles

PendingOp = Callable[[Snapshot], Change | None]
CheckConstraints = Callable[[Snapshot, Snapshot, Snapshot | None], None]
"""Takes the last three arguments of `constraints.check_constraints`."""

LONGEST_LOCK_SECONDS = 5
_MAX_RETRIES = 9


class RetryOutsideLock(ConflictError):
    """An operation must redo its work, and that would hold the write lock for too long."""


class _Progress:
    """The result of applying some operations to a snapshot: a new one, changes, and history."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.changes: list[Change] = []
        self.events: dict[tuple[str, str], HistoryEntry] = {}

    def copy(self) -> _Progress:
        other = _Progress(self.snapshot)
        other.changes, other.events = list(self.changes), dict(self.events)
        return other

    def take(self, operation: PendingOp) -> bool:
        """Apply an operation, and return whether it changed anything."""
        before = self.snapshot
        if (change := operation(before)) is None:
            return False
        after = before.after(change, before.version)
        if after.definitions is not before.definitions:
            if (
                with_cascades := with_cascading_drops(before, change, cascades=False)
            ) is not change:
                change, after = with_cascades, before.after(with_cascades, before.version)
            check_dependencies(after.definitions)
        self.snapshot = after
        self.changes.append(change)
        for event in _events(change, before, self.snapshot):
            if earlier := self.events.get(key := (event.operation, event.owner_id)):
                added, removed = earlier.rows_added, earlier.rows_removed
                event = event._replace(
                    rows_added=event.rows_added + added, rows_removed=event.rows_removed + removed
                )
            self.events[key] = event
        return True


class Transaction:
    """A private line of changes on top of the version `base`, which commits whole or not at all.

    Leaving its `with` block rolls it back, unless it has been committed.

    Attributes:
        holds_lock: Whether a commit is under way, in which operations run under the write lock.
        side_effects: How often it has done what a rollback cannot take back, such as read a stream.
        tables_read: The ids of the tables that its queries have read.
        last_upserts: Its latest upsert into each table, by the table's id.
        constraint_check: Set for a transaction whose operations could break a constraint.
    """

    def __init__(self, lake: Lake, read_only: bool = False) -> None:
        self.base = lake.catalog.snapshot()
        self.holds_lock = False
        self.side_effects = 0
        self.tables_read: set[str] = set()
        self.last_upserts: dict[str, Any] = {}
        self.constraint_check: CheckConstraints | None = None
        self._rebased_onto = self._checked = self.base
        self._lake = lake
        self._read_only = read_only
        self._progress = _Progress(self.base)
        self._operations: list[PendingOp] = []
        self._guarded: dict[str, Table] = {}
        self._pending_files = PendingFiles(lake.store)
        self._maybe_committed: set[str | None] = set()
        lake.catalog.read_leases.hold(self, self.base.version)

    def __enter__(self) -> Transaction:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def snapshot(self) -> Snapshot:
        """The base with this transaction's own changes."""
        return self._progress.snapshot

    @property
    def has_operations(self) -> bool:
        return bool(self._operations)

    @property
    def events(self) -> Collection[HistoryEntry]:
        return self._progress.events.values()

    def check_writable(self) -> None:
        self._lake.check_writable()
        if self._read_only:
            raise AccessError("This transaction is read-only.")

    @property
    def pending_files(self) -> PendingFiles:
        self.check_writable()
        return self._pending_files

    def apply(self, operation: PendingOp, always: bool = False) -> None:
        """Apply an operation now, and keep it for the commit.

        An operation that changes nothing now is dropped, unless `always` says to replay it anyway.
        """
        self.check_writable()
        if self._progress.take(operation) or always:
            self._operations.append(operation)

    def savepoint(self) -> Callable[[], None]:
        """Return a function that takes back all operations after this call. It can be repeated."""
        progress, count, guarded = self._progress.copy(), len(self._operations), {**self._guarded}
        last_upserts = dict(self.last_upserts)

        def roll_back() -> None:
            self._progress, self._guarded = progress.copy(), dict(guarded)
            self._checked, self.last_upserts = progress.snapshot, dict(last_upserts)
            del self._operations[count:]

        return roll_back

    def restart(self, base: Snapshot) -> None:
        """Move to a later base version. No operation may have been applied yet."""
        self.base, self._rebased_onto, self._progress = base, base, _Progress(base)
        self._checked = base

    def check_constraints(self) -> None:
        """Raise IntegrityError if the operations since the last call have broken a constraint."""
        before, after = self._checked, self.snapshot
        if self.constraint_check and after is not before and after.definitions.constrained_tables:
            self.constraint_check(before, after, None)
        self._checked = after

    def guard(self, table: Table) -> None:
        """Make the commit fail if another transaction changes the table's rows or columns.

        This is for an operation that has checked or rewritten all the rows as of `base`, and cannot
        be replayed on other rows.
        """
        if original := self.base.definitions.table(table.id):
            self._guarded[table.id] = original

    def first_provisional_id(self, table: Table) -> int:
        """Return the table's first provisional row id.

        Ids from there on are this transaction's own, and move up if another write commits first.
        """
        original = self._rebased_onto.definitions.table(table.id)
        is_shared = original is not None and original.generation == table.generation
        return (self._rebased_onto if is_shared else self.snapshot).table_data(table).next_row

    def commit(self) -> bool:
        """Commit, rebasing if need be. Return False if, by then, there is nothing to change."""
        if not self._operations:
            return False
        self.check_constraints()
        for _ in range(_MAX_RETRIES):
            try:
                return self._commit(self._decide)
            except RetryOutsideLock:
                self._rebase(self._lake.catalog.snapshot())
            except ConnectionLostError:
                pass
            except DiskFullError:
                adds_rows = any(event.rows_added for event in self.events)
                deletes = any(
                    event.rows_removed or "DROP" in event.operation for event in self.events
                )
                database = self._lake.catalog.database
                if adds_rows or not (deletes and database.release_reserve(is_for_vacuum=False)):
                    raise
        return self._commit(self._decide)

    def commit_locked(self, work: Callable[[], None]) -> None:
        """Do `work` and commit it, all under the write lock, where nothing can conflict."""

        def decide(latest: Snapshot) -> tuple[Commit, Snapshot] | None:
            self.restart(latest)
            work()
            self.check_constraints()
            return self._decide(latest)

        self._commit(decide)

    def close(self) -> None:
        """Remove the pending files, except those that a commit names or may name."""
        self._lake.catalog.read_leases.release(self)
        self._pending_files.discard(but=self._maybe_committed)

    def _commit(self, decide: Callable[[Snapshot], tuple[Commit, Snapshot] | None]) -> bool:
        try:
            self.holds_lock = True
            return self._lake.catalog.commit(decide)
        except Error as error:  # and not Ctrl-C, which leaves the outcome unknown
            if not isinstance(error, UnknownOutcomeError):
                self._maybe_committed = set()
            raise
        finally:
            self.holds_lock = False

    def _decide(self, latest: Snapshot) -> tuple[Commit, Snapshot] | None:
        """Return what to commit on top of `latest`, and the snapshot that results."""
        check_interrupt()
        progress = self._progress if latest is self.base else self._rebase(latest)
        if not progress.changes:
            return None
        change, new_folders = Change.net(progress.changes), self._pending_files.for_commit()
        self._maybe_committed = set(map(folder_of, change.add))
        return Commit(change, list(progress.events.values()), new_folders), progress.snapshot

    def _rebase(self, latest: Snapshot) -> _Progress:
        """Replay the operations on a later version, or raise ConflictError."""
        self.base.check_ancestor_of(latest)
        for table in self._guarded.values():
            check_unchanged(latest, table)
            then, now = self.base.table_data(table), latest.table_data(table)
            if (then.next_row, then.deleted.count) != (now.next_row, now.deleted.count):
                raise ConflictError(f'Another transaction has written to "{table.name}".')
        self._rebased_onto, progress = latest, _Progress(latest)
        try:
            for operation in self._operations:
                progress.take(operation)
        except ProgrammingError as error:
            raise ConflictError(f"Another transaction has come first. {error}") from None
        try:
            if self.constraint_check and progress.snapshot.definitions.constrained_tables:
                self.constraint_check(latest, progress.snapshot, self.base)
        except IntegrityError as error:
            raise ConflictError(f"Another transaction has come first. {error}") from None
        return progress


def check_unchanged(snapshot: Snapshot, table: Table) -> None:
    """Raise ConflictError unless the table still has the same generation and columns.

    Only then do the rows and the ids that were prepared for it still fit. A new generation begins,
    with row ids from 0, whenever all the table's rows are replaced.
    """
    now = snapshot.definitions.table(table.id)
    if now is None or (now.generation, now.columns) != (table.generation, table.columns):
        raise changed_meanwhile(table)


def changed_meanwhile(table: Table) -> ConflictError:
    return ConflictError(f'Another transaction has dropped, replaced or altered "{table.name}".')


def _events(change: Change, before: Snapshot, after: Snapshot) -> Iterator[HistoryEntry]:
    """Yield a history entry, with rows added and removed, for each object that a change touches."""
    for id_ in dict.fromkeys(map(owner_of, (*change.remove, *change.add))):
        old, new = before.definitions.table(id_), after.definitions.table(id_)
        owner = after.definitions.by_id.get(id_) or before.definitions.by_id[id_]
        if not isinstance(owner, Table):
            counts = 0, 0
        elif old and new and old.generation == new.generation:
            then, now = before.table_data(old), after.table_data(new)
            counts = now.next_row - then.next_row, now.deleted.count - then.deleted.count
        else:
            counts = (
                after.table_data(new).live_rows if new else 0,
                before.table_data(old).live_rows if old else 0,
            )
        yield HistoryEntry(change.operation, id_, owner.name, *counts)
