"""Builds a proposed index or view where nobody sees it, and commits it only if it helps.

It is built in a transaction, and the recorded queries are timed with and without that transaction's
changes. So a proposal that is rejected, or a process that is killed, leaves nothing in the catalog.
"""

from __future__ import annotations

import textwrap
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from skipstone.errors import ConflictError, DataError, ProgrammingError
from skipstone.maintain.advisor.advisor import Advice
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
from skipstone.write.transaction import Transaction

_LEAST_SPEEDUP = 1.25  # of some fingerprint
_MOST_SLOWDOWN, _NOISE_SECONDS = 1.12, 2e-4  # of any fingerprint


@dataclass
class Outcome:
    """How one proposal fared.

    Attributes:
        created: The index or view, if it was committed.
        is_final: False if another transaction came first, so that nothing was learnt.
        timings: Those of the queries whose plans it changes.
    """

    reason: str = ""
    created: Index | View | None = None
    is_final: bool = True
    bytes: int = 0
    build_seconds: float = 0.0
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
    """Tries the proposals of one design, each in a commit of its own.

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
        self, advice: Advice, make_room: Callable[[TransactionContext], bool] = lambda _: False
    ) -> Outcome:
        """Build, time and perhaps commit a CREATE statement.

        Args:
            make_room: Drops one other index or view in the same transaction, or returns False.
        """
        outcome, lake = Outcome(), self._state.lake
        with Transaction(lake) as transaction, Transaction(lake, read_only=True) as without:
            context, new = TransactionContext(self._state, transaction, is_autocommit=True), None
            try:
                new = self._build(context, advice, outcome)
                while not (fits := self._fits(context, advice.table)) and make_room(context):
                    pass
                if not fits:
                    outcome.reason = "it turned out larger than the budget allows"
                    return outcome
                without.restart(transaction.base)
                stopwatch = Stopwatch(self._timer, without, transaction)
                outcome.timings = _measure(stopwatch, self._history, new, advice)
                outcome.reason = _objection(outcome, advice)
                if not outcome.reason:
                    transaction.commit()
                    outcome.created, outcome.reason = new, _merit(outcome)
            except ConflictError as error:
                outcome.reason, outcome.is_final = str(error), False
            except (DataError, ProgrammingError) as error:
                outcome.reason = f"building it failed: {error}"
            finally:
                if new and not outcome.created:
                    cache = lake.shared.scan_cache
                    cache.remove(each.path for each in cache.files(new.id))
        return outcome

    def _build(self, context: TransactionContext, advice: Advice, outcome: Outcome) -> Index | View:
        [statement], started = parse_script(advice.statement), time.perf_counter()
        if isinstance(statement, st.CreateIndex):
            index = replace(statement, is_advised=True, is_tuned=self._is_tuning)
            commands.create_index(context, index, None)
        else:
            assert isinstance(statement, st.CreateMaterializedView)
            view = replace(statement, is_advised=True, is_tuned=self._is_tuning)
            matviews.create(context, view, None)
        outcome.build_seconds = time.perf_counter() - started
        old = context.transaction.base.definitions.by_id
        [(new, outcome.bytes)] = (
            (each, size)
            for table in context.snapshot.definitions.tables
            for each, size in indexes_and_views_of(context.snapshot, table)
            if each.id not in old
        )
        return new

    def _fits(self, context: TransactionContext, table: Table) -> bool:
        return StorageBudget(self._budget, context.snapshot, self._tables).has_room_for(
            [(table, 0)]
        )


def _is_slower(timing: Timing) -> bool:
    return timing.after > timing.before * _MOST_SLOWDOWN + _NOISE_SECONDS


def _is_faster(timing: Timing) -> bool:
    return timing.before >= timing.after * _LEAST_SPEEDUP


def _measure(
    stopwatch: Stopwatch, history: Sequence[QueryStats], new: Index | View, advice: Advice
) -> list[Timing]:
    """Time the queries that are expected to gain, and then the others, until one objects."""
    expected = {each.recorded.key for each in advice.candidate.savings} if advice.candidate else ()
    timings: list[Timing] = []
    for timing in stopwatch.timings([each for each in history if each.key in expected], new):
        is_in_doubt = _is_slower(timing) or not any(map(_is_faster, [timing, *timings]))
        timings.append(_confirmed(stopwatch, timing) if is_in_doubt else timing)
        if _is_slower(timings[-1]):
            return timings
    if any(map(_is_faster, timings)):
        for timing in stopwatch.timings([e for e in history if e.key not in expected], new):
            timings.append(_confirmed(stopwatch, timing) if _is_slower(timing) else timing)
            if _is_slower(timings[-1]):
                break
    return timings


def _confirmed(stopwatch: Stopwatch, first: Timing) -> Timing:
    """Return the better times of two tries, since other work may have disturbed one."""
    second = stopwatch.time(first.query, first.examples)
    before, after = min(first.before, second.before), min(first.after, second.after)
    return first._replace(before=before, after=after)


def _objection(outcome: Outcome, advice: Advice) -> str:
    """Return why the timings speak against a proposal, or "" if they do not."""
    if not outcome.timings:
        return "no recorded query would use it"
    if slower := list(filter(_is_slower, outcome.timings)):
        worst = max(slower, key=lambda each: each.after / each.before)
        return f"it makes a query {worst.after / worst.before:.1f} times slower: {_text(worst)}"
    if not any(map(_is_faster, outcome.timings)):
        return "it makes no query clearly faster"
    if advice.candidate and outcome.saved_seconds <= advice.candidate.maintenance_seconds:
        return "it would cost the writes more time than it saves the queries"
    return ""


def _merit(outcome: Outcome) -> str:
    best = max(outcome.timings, key=lambda each: each.query.count * (each.before - each.after))
    times = f"{best.before * 1000:,.1f} ms to {best.after * 1000:,.1f} ms"
    return f"it takes a query from {times}: {_text(best)}"


def _text(timing: Timing) -> str:
    return textwrap.shorten(timing.query.text, 200, placeholder=" ...")
