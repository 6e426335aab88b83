"""Snapshot isolation: a transaction works on a private copy of the version at which it began.

    base ──step──step──> snapshot       what the transaction sees
      └─other commits─> latest ──step──step──> the commit

A step makes a change of a snapshot. To commit, the steps run again on the latest version, under
the write lock, and each refuses if what it relies on is gone. Files are written only once.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any

from skipstone.catalog.db.connection import ConnectionLostError, UnknownOutcomeError
from skipstone.errors import AccessError, ConflictError, Error, ProgrammingError
from skipstone.model.schema.definitions import Table
from skipstone.model.state.change import Change, Commit, HistoryEntry, folder_of, owner_of
from skipstone.model.state.dependencies import cascaded, check_needs
from skipstone.model.state.snapshot import Snapshot
from skipstone.store.interrupts import check_interrupt
from skipstone.table.lake import Lake
from skipstone.write.pending_files import PendingFiles

PendingOp = Callable[[Snapshot], Change | None]

LONGEST_LOCK_SECONDS = 5
_CATCH_UPS = 9


class RetryOutsideLock(ConflictError):
    """A step has to do its work again, and that would hold the write lock for too long."""


class _Progress:
    """Where some steps lead from a snapshot."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.changes: list[Change] = []
        self.events: dict[tuple[str, str], HistoryEntry] = {}

    def take(self, step: PendingOp) -> bool:
        before = self.snapshot
        if (change := step(before)) is None:
            return False
        after = before.after(change, before.version)
        if after.definitions is not before.definitions:
            if (wider := cascaded(before, change, cascades=False)) is not change:
                change, after = wider, before.after(wider, before.version)
            check_needs(after.definitions)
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
    """It is rolled back at the end of a `with` block, unless it has been committed."""

    def __init__(self, lake: Lake, read_only: bool = False) -> None:
        self.base = lake.catalog.snapshot()
        self.holds_lock = False
        self.tables_read: set[str] = set()
        self.last_upserts: dict[str, Any] = {}
        self._onto = self.base
        self._lake = lake
        self._read_only = read_only
        self._progress = _Progress(self.base)
        self._steps: list[PendingOp] = []
        self._guarded: dict[str, Table] = {}
        self._drafts = PendingFiles(lake.store)
        self._maybe_committed: set[str | None] = set()

    def __enter__(self) -> Transaction:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def snapshot(self) -> Snapshot:
        return self._progress.snapshot

    @property
    def has_steps(self) -> bool:
        return bool(self._steps)

    @property
    def events(self) -> Collection[HistoryEntry]:
        return self._progress.events.values()

    def check_writable(self) -> None:
        self._lake.check_writable()
        if self._read_only:
            raise AccessError("This transaction is read-only.")

    @property
    def drafts(self) -> PendingFiles:
        self.check_writable()
        return self._drafts

    def apply(self, step: PendingOp, always: bool = False) -> None:
        """A step that changes nothing now is dropped, unless it is `always` to run."""
        self.check_writable()
        if self._progress.take(step) or always:
            self._steps.append(step)

    def restart(self, base: Snapshot) -> None:
        """Move on to a later version, before any step."""
        self.base, self._onto, self._progress = base, base, _Progress(base)

    def guard(self, table: Table) -> None:
        """Conflict with any other write to the table's rows, which this one would undo."""
        if original := self.base.definitions.table(table.id):
            self._guarded[table.id] = original

    def settled_rows(self, table: Table) -> int:
        """Ids from here on are provisional: they move up if another write commits first."""
        original = self._onto.definitions.table(table.id)
        is_shared = original is not None and original.generation == table.generation
        return (self._onto if is_shared else self.snapshot).table_data(table).next_row

    def commit(self) -> bool:
        """False if, by then, there is nothing to do."""
        if not self._steps:
            return False
        for _ in range(_CATCH_UPS):
            try:
                return self._commit(self._decide)
            except RetryOutsideLock:
                self._redo(self._lake.catalog.snapshot())
            except ConnectionLostError:
                pass
        return self._commit(self._decide)

    def commit_locked(self, work: Callable[[], None]) -> None:
        """Do all the work under the write lock, where nothing can conflict with it."""

        def decide(latest: Snapshot) -> tuple[Commit, Snapshot] | None:
            self.restart(latest)
            work()
            return self._decide(latest)

        self._commit(decide)

    def close(self) -> None:
        self._drafts.discard(but=self._maybe_committed)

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
        check_interrupt()
        progress = self._progress if latest is self.base else self._redo(latest)
        if not progress.changes:
            return None
        change, new_folders = Change.net(progress.changes), self._drafts.for_commit()
        self._maybe_committed = set(map(folder_of, change.add))
        return Commit(change, list(progress.events.values()), new_folders), progress.snapshot

    def _redo(self, latest: Snapshot) -> _Progress:
        self.base.check_ancestor_of(latest)
        for table in self._guarded.values():
            check_unchanged(latest, table)
            then, now = self.base.table_data(table), latest.table_data(table)
            if (then.next_row, then.deleted.count) != (now.next_row, now.deleted.count):
                raise ConflictError(f'Another transaction has written to "{table.name}".')
        self._onto, progress = latest, _Progress(latest)
        try:
            for step in self._steps:
                progress.take(step)
        except ProgrammingError as error:
            raise ConflictError(f"Another transaction has come first. {error}") from None
        return progress


def check_unchanged(snapshot: Snapshot, table: Table) -> None:
    """Rows and ids for the table, as it was, must still fit it."""
    now = snapshot.definitions.table(table.id)
    if now is None or (now.generation, now.columns) != (table.generation, table.columns):
        raise changed_meanwhile(table)


def changed_meanwhile(table: Table) -> ConflictError:
    return ConflictError(f'Another transaction has dropped, replaced or altered "{table.name}".')


def _events(change: Change, before: Snapshot, after: Snapshot) -> Iterator[HistoryEntry]:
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
