"""Builds a proposed index or view where nobody sees it, and commits it only if it helps.

It is built in a transaction, and the recorded queries are timed with and without that transaction's
changes. So a proposal that is rejected, or a process that is killed, leaves nothing in the catalog.
"""

from __future__ import annotations

import textwrap
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from skipstone.errors import ConflictError, DataError, Error, ProgrammingError
from skipstone.maintain.advisor.advisor import Advice
from skipstone.maintain.advisor.candidates import Candidate
from skipstone.maintain.advisor.selection import StorageBudget, indexes_and_views_of
from skipstone.model.schema.definitions import Index, Table, View
from skipstone.model.schema.query_history import QueryStats
from skipstone.sql import ast_statements as st
from skipstone.sql.parser.script import parse_script
from skipstone.statements.context.connection_state import ConnectionState
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl import matviews
from skipstone.statements.ddl.indexes import commands
from skipstone.statements.tuning.stopwatch import Stopwatch, Timing
from skipstone.store.interrupts import check_interrupt
from skipstone.write.transaction import Transaction

MakeRoom = Callable[[TransactionContext, Table], bool]
"""Drops one index or view that takes room from the table, or returns False."""

_LEAST_SPEEDUP = 1.25  # of some fingerprint
_MOST_SLOWDOWN, _NOISE_SECONDS = 1.12, 2e-4  # of any fingerprint


class Built(NamedTuple):
    """An index or view in a transaction, with its size and the time that it took to build."""

    definition: Index | View
    bytes: int
    seconds: float


@dataclass
class Outcome:
    """How the proposals of one trial fared.

    Attributes:
        built: What was built for them, in their order, as far as that went.
        is_final: False if another transaction came first, so that nothing was learnt.
        timings: Those of the queries whose plans they change.
    """

    reason: str = ""
    built: list[Built] = field(default_factory=list)
    is_committed: bool = False
    is_final: bool = True
    timings: list[Timing] = field(default_factory=list)

    @property
    def saved_seconds(self) -> float:
        """The time that it would have saved all the recorded runs."""
        return sum(each.query.count * (each.before - each.after) for each in self.timings)

    @property
    def speedup(self) -> float | None:
        after = sum(each.query.count * each.after for each in self.timings)
        return round(1 + self.saved_seconds / after, 2) if after else None


class Applier:
    """Tries the proposals of one design, a few at a time.

    Args:
        connection_state: The connection that builds them.
        timer: Another connection, with the same settings, on which queries are timed.
        is_tuning: Whether what it creates belongs to self-tuning.
    """

    def __init__(
        self,
        connection_state: ConnectionState,
        timer: ConnectionState,
        history: Sequence[QueryStats],
        budget: st.AdviceBudget,
        tables: Sequence[Table],
        is_tuning: bool,
    ) -> None:
        self._state, self._timer = connection_state, timer
        self._history, self._budget, self._tables = history, budget, tables
        self._is_tuning = is_tuning

    def create(
        self, trial: Sequence[Advice], make_room: MakeRoom = lambda context, table: False
    ) -> Outcome:
        """Build and time some CREATE statements, and commit all of them or none."""
        outcome, lake = Outcome(), self._state.lake
        with Transaction(lake) as transaction, Transaction(lake, read_only=True) as without:
            context = TransactionContext(self._state, transaction, is_autocommit=True)
            try:
                for advice in trial:
                    outcome.built.append(self._build(context, advice))
                    while not self._fits(context, advice.table):
                        if not make_room(context, advice.table):
                            outcome.reason = "it turned out larger than the budget allows"
                            return outcome
                without.restart(transaction.base)
                new = [each.definition for each in outcome.built]
                candidates = [each.candidate for each in trial if each.candidate]
                stopwatch = Stopwatch(self._timer, without, transaction, new)
                outcome.timings = _measure(stopwatch, self._history, candidates)
                outcome.reason = _objection(outcome, candidates)
                if not outcome.reason:
                    transaction.commit()
                    outcome.is_committed, outcome.reason = True, _merit(outcome)
            except ConflictError as error:
                outcome.reason, outcome.is_final = str(error), False
            except (DataError, ProgrammingError) as error:
                outcome.reason = f"building it failed: {error}"
            finally:
                cache = lake.shared.scan_cache
                for each in () if outcome.is_committed else outcome.built:
                    cache.remove(file.path for file in cache.files(each.definition.id))
        return outcome

    def _build(self, context: TransactionContext, advice: Advice) -> Built:
        [statement], started = parse_script(advice.statement), time.perf_counter()
        old = context.snapshot.definitions.by_id
        if isinstance(statement, st.CreateIndex):
            index = replace(statement, is_advised=True, is_tuned=self._is_tuning)
            commands.create_index(context, index, None)
            old = context.transaction.base.definitions.by_id  # a flush may have moved it on
        else:
            assert isinstance(statement, st.CreateMaterializedView)
            view = replace(statement, is_advised=True, is_tuned=self._is_tuning)
            matviews.create(context, view, None)
        [built] = (
            Built(each, size, time.perf_counter() - started)
            for table in context.snapshot.definitions.tables
            for each, size in indexes_and_views_of(context.snapshot, table)
            if each.id not in old
        )
        return built

    def _fits(self, context: TransactionContext, table: Table) -> bool:
        room = StorageBudget(self._budget, context.snapshot, self._tables)
        return room.has_room_for([(table, 0)])


def _is_slower(timing: Timing) -> bool:
    return timing.after > timing.before * _MOST_SLOWDOWN + _NOISE_SECONDS


def _is_faster(timing: Timing) -> bool:
    return timing.before >= timing.after * _LEAST_SPEEDUP


def _measure(
    stopwatch: Stopwatch, history: Sequence[QueryStats], candidates: Sequence[Candidate]
) -> list[Timing]:
    """Time the queries that are expected to gain, and then the others, until one objects."""
    expected = {key for each in candidates for key in each.fingerprints}
    timings: list[Timing] = []
    for timing in stopwatch.timings([each for each in history if each.key in expected]):
        is_in_doubt = _is_slower(timing) or not any(map(_is_faster, [timing, *timings]))
        timings.append(_confirmed(stopwatch, timing) if is_in_doubt else timing)
        if _is_slower(timings[-1]):
            return timings
    if any(map(_is_faster, timings)):
        for timing in stopwatch.timings([e for e in history if e.key not in expected]):
            timings.append(_confirmed(stopwatch, timing) if _is_slower(timing) else timing)
            if _is_slower(timings[-1]):
                break
    return timings


def _confirmed(stopwatch: Stopwatch, first: Timing) -> Timing:
    """Return the better times of two tries, since other work may have disturbed one."""
    try:
        second = stopwatch.time(first.query, first.examples)
    except Error:
        check_interrupt()
        return first
    before, after = min(first.before, second.before), min(first.after, second.after)
    return first._replace(before=before, after=after)


def _objection(outcome: Outcome, candidates: Sequence[Candidate]) -> str:
    """Return why the timings speak against a proposal, or "" if they do not."""
    if not outcome.timings:
        return "no recorded query would use it"
    if slower := list(filter(_is_slower, outcome.timings)):
        worst = max(slower, key=lambda each: each.after / each.before)
        return f"it makes a query {worst.after / worst.before:.1f} times slower: {_text(worst)}"
    if not any(map(_is_faster, outcome.timings)):
        return "it makes no query clearly faster"
    if outcome.saved_seconds <= sum(each.maintenance_seconds for each in candidates):
        return "it would cost the writes more time than it saves the queries"
    return ""


def _merit(outcome: Outcome) -> str:
    best = max(outcome.timings, key=lambda each: each.query.count * (each.before - each.after))
    times = f"{best.before * 1000:,.1f} ms to {best.after * 1000:,.1f} ms"
    return f"it takes a query from {times}: {_text(best)}"


def _text(timing: Timing) -> str:
    return textwrap.shorten(timing.query.text, 200, placeholder=" ...")
