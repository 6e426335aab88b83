"""The rules of self-tuning: which of its indexes and views still pay, and what may be tried again.

Nothing here does I/O. To keep a design from flapping, each drop multiplies both the wait before
the like is tried again, and the patience with it once it is back.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from skipstone.catalog.versions.history import WriteCounts
from skipstone.maintain.advisor.selection import indexes_and_views_of
from skipstone.maintain.advisor.view_costing import SECONDS_A_REFRESH, refreshes_for
from skipstone.model.schema.definitions import Index, Table, View
from skipstone.model.schema.query_history import QueryStats
from skipstone.model.schema.tuning import Setback, TunedObject, TuningState, digest
from skipstone.model.state.snapshot import Snapshot

_RECENT_ROUNDS = 3  # only a query that has run within these counts for a design
_LEAST_RUNS = 2
_IDLE_TO_DISPLACE, _IDLE_TO_DROP = 2, 5  # in rounds
_BACKOFF = 4
_ROUNDS_AFTER_REJECTION = 1000
_LONGEST_WAIT = 7 * 86_400_000_000
_LONGEST_PERIOD = 2 * 86_400_000_000  # so that a nightly query keeps its index
_REWRITES = 3  # merges write a row about this often
_GROWTH_TO_STUDY_AGAIN = 4
_MAX_SETBACKS = 2000


class Tuned(NamedTuple):
    """An existing index or view of self-tuning's, with the table whose budget it counts against."""

    table: Table
    definition: Index | View
    bytes: int


def tuned_in(snapshot: Snapshot) -> list[Tuned]:
    return [
        Tuned(table, each, size)
        for table in snapshot.definitions.tables
        for each, size in indexes_and_views_of(snapshot, table)
        if each.is_tuned
    ]


class Review:
    """One round's view of the past. Its methods change `state`, which the caller stores.

    Args:
        is_job: Whether rounds follow one another within seconds, so that their number alone says
            too little of how long something has been idle.
        is_whole: Whether the round is for all tables. If not, no query ceases to be recent by it.

    Attributes:
        recent: The queries that a design should serve.
    """

    def __init__(
        self,
        state: TuningState,
        history: Sequence[QueryStats],
        now: int,
        is_job: bool,
        is_whole: bool,
    ) -> None:
        self._is_job, self._is_whole = is_job, is_whole
        self.state, self._now = state, now
        self.last_round = state.times[-1] if state.times else 0
        self._counts = {digest(each.key): each.count for each in history}
        self._new_runs = [
            # A fingerprint that was forgotten meanwhile has begun to count anew.
            (each, each.count - before if each.count > before else each.count)
            for each in history
            for before in [state.counts.get(digest(each.key), 0)]
            if each.count != before or each.first_seen > self.last_round
        ]
        since = state.times[-_RECENT_ROUNDS] if len(state.times) >= _RECENT_ROUNDS else 0
        self.recent = [e for e in history if e.last_seen > since and e.count >= _LEAST_RUNS]

    def settle(
        self, snapshot: Snapshot, writes: Mapping[str, WriteCounts]
    ) -> Iterator[tuple[Tuned, str]]:
        """Account for the queries and writes since the last round. Yield what to drop, and why."""
        state, existing = self.state, tuned_in(snapshot)
        for id_ in state.objects.keys() - {each.definition.id for each in existing}:
            self._note_gone(id_, sys.maxsize)  # a user has dropped it, and may not want it back
        # One without a record was made by a round that was killed, or has come with a clone.
        state.objects = {
            each.definition.id: state.objects.get(
                each.definition.id, TunedObject(last_used=self._now)
            )
            for each in existing
        }
        for each in existing:
            if reason := self._settle(each, snapshot, writes):
                yield each, reason
        state.rounds += bool(self._new_runs)
        if self._new_runs and (self._is_whole or not state.times):
            state.times = [*state.times, self._now][-_RECENT_ROUNDS:]
        elif state.times:
            state.times[-1] = self._now
        state.counts = self._counts

    def displaceable(self, snapshot: Snapshot) -> list[Tuned]:
        """Return what has been idle for long enough to give its room up, the idlest first."""
        records = self.state.objects
        idle = [
            each
            for each in tuned_in(snapshot)
            if (record := records.get(each.definition.id))
            and record.idle_rounds >= _IDLE_TO_DISPLACE * self._patience(record)
        ]
        return sorted(idle, key=lambda each: -records[each.definition.id].idle_rounds)

    def least_useful_first(self, snapshot: Snapshot) -> list[Tuned]:
        def worth(each: Tuned) -> tuple[int, float]:
            record = self.state.objects.get(each.definition.id, TunedObject())
            runs = sum(self._counts.get(key, 0) for key in record.fingerprints)
            return -record.idle_rounds, runs * record.gain / (each.bytes + 1)

        return sorted(tuned_in(snapshot), key=worth)

    def needs_study(self, circumstances: object) -> bool:
        """Whether a search for a design could find what the last one did not."""
        state = self.state
        counts = ((each.count, state.studied.get(digest(each.key), 0)) for each in self.recent)
        is_due_again = any(each.retry_round == state.rounds for each in state.setbacks.values())
        return bool(self.recent) and (
            digest(circumstances) != state.studied_for
            or (is_due_again and bool(self._new_runs))
            or any(now >= _GROWTH_TO_STUDY_AGAIN * then for now, then in counts)
        )

    def note_studied(self, circumstances: object) -> None:
        self.state.studied = {digest(each.key): each.count for each in self.recent}
        self.state.studied_for = digest(circumstances)

    def must_wait(self, family: object, fingerprint: object, rows: int) -> bool:
        """Whether it is too early to try a family of candidates again, on a table of this size."""
        setbacks = map(self.state.setbacks.get, (digest(family), digest((family, fingerprint))))
        return any(
            self.state.rounds < each.retry_round
            and self._now < each.retry_time
            and rows <= 2 * each.rows
            for each in filter(None, setbacks)
        )

    def note_kept(self, id_: str, record: TunedObject) -> None:
        self.state.objects[id_], record.last_used = record, self._now

    def note_rejected(self, family: object, fingerprints: Iterable[object], rows: int) -> None:
        for each in fingerprints:
            self._set_back(digest((family, each)), _ROUNDS_AFTER_REJECTION, rows)

    def note_dropped(self, dropped: Tuned, rows: int) -> None:
        self._note_gone(dropped.definition.id, rows)

    def _note_gone(self, id_: str, rows: int) -> None:
        record = self.state.objects.pop(id_, TunedObject())
        self._set_back(record.family, self._patience(record) * _BACKOFF // 2, rows).drops += 1

    def _set_back(self, key: str, rounds: int, rows: int) -> Setback:
        setbacks = self.state.setbacks
        drops = setbacks.pop(key, Setback()).drops
        setbacks[key] = Setback(drops, self.state.rounds + rounds, self._now + _LONGEST_WAIT, rows)
        if len(setbacks) > _MAX_SETBACKS:
            del setbacks[next(iter(setbacks))]
        return setbacks[key]

    def _patience(self, record: TunedObject) -> int:
        return int(_BACKOFF ** self.state.setbacks.get(record.family, Setback()).drops)

    def _settle(self, tuned: Tuned, snapshot: Snapshot, writes: Mapping[str, WriteCounts]) -> str:
        """Update the record of one index or view. Return why it is to be dropped, or ""."""
        table, definition, _ = tuned
        record, related = self.state.objects[definition.id], {table.id, *_ids_on(snapshot, table)}

        def runs_using(ids: set[str]) -> int:
            return sum(
                runs
                for query, runs in self._new_runs
                if any(i in ids and e.last_used > self.last_round for i, e in query.sources.items())
            )

        if used := runs_using({definition.id}):
            record.idle_rounds, record.last_used = 0, self._now
        elif runs_using(related):
            record.idle_rounds += 1
        written = writes.get(table.id, WriteCounts())
        share = written.added / max(1, snapshot.table_data(table).live_rows)
        cost = record.build_seconds * share * _REWRITES
        if isinstance(definition, View):
            cost += refreshes_for(written) * SECONDS_A_REFRESH
            for each in definition.dependencies:  # a change of a smaller table reads the largest
                if (other := snapshot.definitions.relations[each.schema, each.name]).id != table.id:
                    cost += (
                        refreshes_for(writes.get(other.id, WriteCounts())) * record.build_seconds
                    )
        # Up to the cost of building it again, a loss is not worth a drop, nor a gain remembered.
        limit = (2 * record.build_seconds + 1) * self._patience(record)
        record.balance = min(limit, record.balance + used * record.gain - cost)
        if record.balance < -limit:
            return "it costs the writes more time than it saves the queries"
        may_be_periodic = self._is_job and self._now < record.last_used + _LONGEST_PERIOD
        if record.idle_rounds >= _IDLE_TO_DROP * self._patience(record) and not may_be_periodic:
            return f"no query has used it for {record.idle_rounds} rounds"
        return ""


def _ids_on(snapshot: Snapshot, table: Table) -> Iterator[str]:
    definitions = snapshot.definitions
    yield from (index.id for index in definitions.indexes(table))
    yield from (view.id for view in definitions.views_of(table))
