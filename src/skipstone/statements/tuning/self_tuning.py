"""Self-tuning: the handlers of ALTER LAKE and SHOW TUNING, and the round that maintenance runs.

A round drops what has stopped paying, asks the advisor for a design, and tries each proposal. It
touches only what an earlier round has made.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest

from skipstone.catalog.admin import leases, tuning
from skipstone.catalog.db import commit_times
from skipstone.catalog.db.database import Database
from skipstone.errors import ConflictError, ProgrammingError, did_you_mean
from skipstone.maintain.advisor.advisor import Advice, Advisor, drop_statement
from skipstone.maintain.advisor.review import Review, Tuned, tuned_in
from skipstone.maintain.advisor.selection import StorageBudget
from skipstone.model.schema.definitions import Index, Table, View
from skipstone.model.schema.tuning import TunedObject, TuningEvent, digest
from skipstone.model.state.change import Change
from skipstone.model.state.name_resolution import Namespace
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.values.types import BIGINT, DOUBLE, TIMESTAMPTZ, VARCHAR
from skipstone.plan.expr.parameterize import ParameterizedQuery
from skipstone.sql import ast_statements as st
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.parser.admin import parse_budget
from skipstone.statements.context.connection_state import ConnectionState
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.results import StatementResult, report
from skipstone.statements.tuning.applier import Applier, Outcome
from skipstone.write.transaction import Transaction

_log = logging.getLogger("skipstone.maintenance")

JOB_SHARE = 0.1
"""The `tuning_share` of a server, and of `skipstone compact --watch`."""

_SETTING = "auto_index"
_WORK, _PAUSE = "tuning", "tuning/pause"
_SHORTEST_PAUSE, _LONGEST_PAUSE = 10, 6 * 3600  # seconds
_PACED_ROUND_SECONDS = 60  # after this, a job starts no further trial, and compacts again
_WAIT_SECONDS = 3600
_COLUMNS = {
    "time": TIMESTAMPTZ,
    **dict.fromkeys(("action", "statement"), VARCHAR),
    "bytes": BIGINT,
    **dict.fromkeys(("expected_speedup", "measured_speedup"), DOUBLE),
    "reason": VARCHAR,
}


def alter_lake(
    context: TransactionContext, statement: st.AlterLake, params: Params
) -> StatementResult:
    """Turn self-tuning on or off. What it has made stays when it is turned off."""
    context.check_autocommit("ALTER LAKE")
    for name, value in statement.settings.items():
        if name != _SETTING:
            hint = did_you_mean(name, [_SETTING]) or f" There is only {_SETTING}."
            raise ProgrammingError(f'A lake has no setting "{name}".{hint}')
        if value is not None:
            parse_budget(str(value))
    for value in statement.settings.values():
        tuning.set_budget(context.lake.catalog.database, None if value is None else str(value))
    return StatementResult()


def show_tuning(
    context: TransactionContext, statement: st.ShowTuning, params: Params
) -> StatementResult:
    return report(context.engine, _COLUMNS, tuning.events(context.lake.catalog.database))


def drop_forgotten(connection_state: ConnectionState) -> None:
    """Drop what self-tuning made with a literal from a query which the history has forgotten."""
    catalog = connection_state.lake.catalog
    if not (with_literals := list(filter(_has_literal, tuned_in(catalog.snapshot())))):
        return
    history, state = connection_state.query_log.query_stats(), tuning.state(catalog.database)
    recorded = {digest(each.key) for each in history}
    with Transaction(connection_state.lake) as transaction:
        for tuned in with_literals:
            record = state.objects.get(tuned.definition.id, TunedObject())
            if not (record.fingerprints and recorded.issuperset(record.fingerprints)):
                transaction.apply(partial(_dropping, tuned=tuned))
        transaction.commit()


def _has_literal(tuned: Tuned) -> bool:
    made = tuned.definition
    texts = [made.sql] if isinstance(made, View) else [each.sql for each in made.expression_keys]
    return any(ParameterizedQuery(each).literals for each in texts)


def is_round_due(database: Database) -> bool:
    """Whether a maintenance job that is otherwise idle should run, for a round of self-tuning."""
    if tuning.budget(database) is None or leases.is_paused(database, _PAUSE, _LONGEST_PAUSE):
        return False
    state = tuning.state(database)
    is_unfinished = bool(state.counts) and not state.studied_for
    return is_unfinished or tuning.last_query_time(database) > max(state.times, default=0)


def run_round(connection_state: ConnectionState, tables: Sequence[Table]) -> int:
    """Tune these tables, if self-tuning is on. Return the number of commits.

    If the connection's `tuning_share` is below 1, the round is a short one. The next then waits for
    so long that rounds take no more than this share of the time.
    """
    database, share = connection_state.lake.catalog.database, connection_state.tuning_share
    is_paced = share < 1
    if not share or (is_paced and leases.is_paused(database, _PAUSE, _LONGEST_PAUSE)):
        return 0
    if (text := tuning.budget(database)) is None:
        return 0
    with leases.lease(database, _WORK, 0 if is_paced else _WAIT_SECONDS) as is_granted:
        if not is_granted:
            return 0
        started = time.monotonic()
        try:
            return _Round(connection_state, parse_budget(text), tables, is_paced).run()
        finally:
            if is_paced:
                rest = (time.monotonic() - started) * (1 / share - 1)
                leases.pause(database, _PAUSE, min(max(rest, _SHORTEST_PAUSE), _LONGEST_PAUSE))


class _Round:
    """One round of self-tuning. Its state is stored after each step, so it may be killed."""

    def __init__(
        self,
        connection_state: ConnectionState,
        budget: st.AdviceBudget,
        tables: Sequence[Table],
        is_paced: bool,
    ) -> None:
        self._state, self._catalog = connection_state, connection_state.lake.catalog
        self._budget = budget
        self._deadline = time.monotonic() + _PACED_ROUND_SECONDS if is_paced else math.inf
        self._table_ids = {table.id for table in tables}
        self._history = connection_state.query_log.query_stats()
        database = self._catalog.database
        is_whole = self._table_ids >= {each.id for each in self._all(self._catalog.snapshot())}
        self._review = Review(
            tuning.state(database), self._history, commit_times.now(), is_paced, is_whole
        )
        self._commits = 0

    def run(self) -> int:
        review, snapshot = self._review, self._catalog.snapshot()
        writes = self._catalog.history.writes_since(review.last_round or commit_times.now())
        for tuned, reason in list(review.settle(snapshot, writes)):
            self._drop(tuned, reason)
        for tuned in review.least_useful_first(self._catalog.snapshot()):
            snapshot = self._catalog.snapshot()
            if StorageBudget(self._budget, snapshot, self._all(snapshot)).is_exceeded(tuned.table):
                self._drop(tuned, "the budget no longer has room for it")
        if review.needs_study(self._circumstances()):
            review.state.studied_for = ""
            self._save()
            is_finished = self._extend_design()
        else:
            is_finished = True
        if is_finished and not review.state.studied_for:
            review.note_studied(self._circumstances())
        self._save()
        return self._commits

    def _all(self, snapshot: Snapshot) -> list[Table]:
        # The files of an external table may change unseen, which only a user should accept.
        return [table for table in snapshot.definitions.tables if not table.external]

    def _circumstances(self) -> object:
        """Return what a design depends on besides the queries. Sizes count by their magnitude."""
        snapshot = self._catalog.snapshot()
        sizes = [snapshot.table_data(each).live_rows.bit_length() for each in self._all(snapshot)]
        idle = [each.definition.id for each in self._review.displaceable(snapshot)]
        return (
            self._budget,
            sorted(self._table_ids),
            sorted(snapshot.definitions.by_id),
            sizes,
            idle,
        )

    def _extend_design(self) -> bool:
        """Try the advisor's proposals, the best first. Return False if some are left."""
        state, review = self._state, self._review
        with Transaction(state.lake, read_only=True) as transaction:
            snapshot = transaction.snapshot
            namespace = Namespace(
                snapshot.definitions, temp_objects=state.planner_state.temp_objects
            )
            advisor = Advisor(state.lake, state.engine, state.planner_state, snapshot, namespace)
            tables = self._all(snapshot)
            study = advisor.study(
                review.recent, [each for each in tables if each.id in self._table_ids], True
            )
        room = StorageBudget(self._budget, snapshot, tables)
        for idle in review.displaceable(snapshot):
            room.spend(idle.table, -idle.bytes)
        rows = {table.id: snapshot.table_data(table).live_rows for table in tables}
        study.rule_out(lambda each, key: review.must_wait(each.family, key, rows[each.table.id]))
        with state.twin() as timer:
            applier = Applier(state, timer, self._history, self._budget, tables, is_tuning=True)
            while trial := study.next_trial(room):
                if tuning.budget(self._catalog.database) is None:
                    return False
                displaced: list[Tuned] = []
                outcome = applier.create(trial, partial(self._displace, displaced))
                self._commits += outcome.is_committed
                for each in displaced if outcome.is_committed else ():
                    self._note_dropped(each, "it was idle, and its room was needed")
                for advice in trial:
                    study.note_tried(advice, outcome.is_committed)
                self._record(trial, outcome)
                if time.monotonic() > self._deadline or not outcome.is_final:
                    return False
        return True

    def _displace(self, displaced: list[Tuned], context: TransactionContext, table: Table) -> bool:
        """Drop an idle index or view that takes room from the table. Return False if none does."""
        for idle in self._review.displaceable(context.snapshot):
            if idle.table.id == table.id or not self._budget.is_factor:
                context.transaction.apply(partial(_dropping, tuned=idle))
                displaced.append(idle)
                return True
        return False

    def _record(self, trial: Sequence[Advice], outcome: Outcome) -> None:
        review, action = self._review, "create" if outcome.is_committed else "reject"
        for advice, built in zip_longest(trial, outcome.built):
            assert advice.candidate is not None
            family, hoped_for = advice.candidate.family, advice.candidate.fingerprints
            if outcome.is_committed:
                runs = sum(each.query.count for each in outcome.timings) * len(trial)
                fingerprints = [digest(each.query.key) for each in outcome.timings]
                gain = outcome.saved_seconds / runs
                record = TunedObject(digest(family), fingerprints, built.seconds, gain)
                review.note_kept(built.definition.id, record)
            elif outcome.is_final:
                review.note_rejected(family, hoped_for, self._rows(advice.table))
            size = built.bytes if built else advice.bytes
            speedups = advice.expected_speedup, outcome.speedup
            now = commit_times.now()
            self._save(TuningEvent(now, action, advice.statement, size, *speedups, outcome.reason))

    def _drop(self, tuned: Tuned, reason: str) -> None:
        if tuned.table.id not in self._table_ids:
            return
        try:
            with Transaction(self._state.lake) as transaction:
                transaction.apply(partial(_dropping, tuned=tuned))
                self._commits += transaction.commit()
        except (ConflictError, ProgrammingError) as error:  # as when a user's view reads it
            _log.info('Self-tuning keeps "%s": %s', tuned.definition.name, error)
        else:
            self._note_dropped(tuned, reason)

    def _note_dropped(self, tuned: Tuned, reason: str) -> None:
        self._review.note_dropped(tuned, self._rows(tuned.table))
        statement = drop_statement(tuned.table, tuned.definition)
        now = commit_times.now()
        self._save(TuningEvent(now, "drop", statement, -tuned.bytes, None, None, reason))

    def _rows(self, table: Table) -> int:
        return self._catalog.snapshot().table_data(table).live_rows

    def _save(self, *events: TuningEvent) -> None:
        tuning.save(self._catalog.database, self._review.state, *events)
        for each in events:
            _log.info("Self-tuning: %s %s, since %s", each.action, each.statement, each.reason)


def _dropping(snapshot: Snapshot, tuned: Tuned) -> Change | None:
    if (current := snapshot.definitions.by_id.get(tuned.definition.id)) is None:
        return None
    if isinstance(current, Index):
        return Change("DROP INDEX", remove=snapshot.entries_of_index(current))
    assert isinstance(current, View)
    return Change("DROP MATERIALIZED VIEW", remove=snapshot.entries_of(current))
