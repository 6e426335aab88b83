"""Collects statistics on a connection's queries, for the lake's query history.

Queries are counted by *fingerprint*: their text without its literals. A few runs of each are kept
as examples, which the index advisor plans again. This module also meters the seconds and bytes that
the connection's account uses.
"""

from __future__ import annotations

import random
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import starmap
from typing import NamedTuple

from skipstone.catalog.admin import query_history
from skipstone.catalog.admin.usage import DAY_SECONDS, Usage
from skipstone.catalog.db import commit_times
from skipstone.errors import Error
from skipstone.model.schema.query_history import (
    MAX_FINGERPRINTS,
    MAX_SAMPLES,
    ObjectUse,
    QuerySample,
    QueryStats,
)
from skipstone.plan.access_path import AccessPath, access_path_work
from skipstone.plan.expr.parameterize import ParameterizedQuery
from skipstone.sql.lexer.parameters import Params, inline_parameters
from skipstone.table.lake import Lake

_DELAY_SECONDS = 5
_NOTHING = Usage()
_LONGEST_EXAMPLE = 16 << 10
_LONGEST_FINGERPRINT = 4 << 10
_LIST = re.compile(r"\?(?:\s*,\s*\?){2,}")


class _Run(NamedTuple):
    """One run of a query, kept as an example for the advisor.

    `work` is the planner's estimate of its cost: see `access_path_work`.
    """

    text: str
    params: Params
    seconds: float
    work: float


class QueryLog:
    """Counts queries by fingerprint in memory, and flushes the counts on a timer's thread.

    It is best effort: counts that cannot be stored wait for the next flush, and a crash loses them.
    """

    def __init__(self, lake: Lake) -> None:
        self.is_on = True
        self._lake = lake
        self._pending: dict[object, tuple[QueryStats, list[_Run]]] = {}
        self._usage_by_day: dict[int, Usage] = {}
        self._lock = threading.RLock()  # garbage collection may close a connection at any point
        self._flush_lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self._random = random.Random()
        # Not `lake.read_only`: a server records the usage of a read-only login too.
        self._may_flush = not lake.storage.options.read_only

    def record(
        self,
        query: ParameterizedQuery,
        statement: str | None,
        params: Params,
        search_path: tuple[str, ...],
        access_paths: Sequence[AccessPath],
        seconds: float,
        can_repeat: bool,
        meters_time: bool = False,
    ) -> None:
        """Count one run of a query.

        Args:
            statement: The statement that the query is a part of, if any.
            can_repeat: Whether the advisor could plan this run again, so that it may be an example.
            meters_time: Whether to add the seconds to the account's usage, which no caller does.
        """
        self.add_usage(Usage(seconds * meters_time, size := bytes_scanned(access_paths)))
        if not self.is_on:
            return
        key, now = (query.fingerprint, search_path), commit_times.now()
        with self._lock:
            if (pending := self._pending.get(key)) is None:
                if len(self._pending) >= MAX_FINGERPRINTS:
                    kept = sorted(self._pending.items(), key=lambda each: each[1][0].eviction_rank)
                    self._pending = dict(kept[MAX_FINGERPRINTS // 10 :])
                text = _fingerprint_text(ParameterizedQuery(statement) if statement else query)
                pending = self._pending[key] = QueryStats(text, search_path, now), []
            stats, runs = pending
            stats.last_seen, stats.count = now, stats.count + 1
            stats.seconds, stats.bytes = stats.seconds + seconds, stats.bytes + size
            for access_path in access_paths:
                for id_, name in access_path.sources.items():
                    stats.sources[id_] = ObjectUse(name, now)
            # Reservoir sampling: each run is as likely as any other to be an example.
            at = len(runs) if len(runs) < MAX_SAMPLES else int(self._random.random() * stats.count)
            if can_repeat and at < MAX_SAMPLES and len(query.text) <= _LONGEST_EXAMPLE:
                runs[at : at + 1] = [
                    _Run(query.text, params, seconds, sum(map(access_path_work, access_paths)))
                ]
            self._flush_soon()

    def add_usage(self, spent: Usage) -> None:
        """Add to the account's usage, which is counted even while the history is off."""
        day = int(time.time() // DAY_SECONDS)
        with self._lock:
            self._usage_by_day[day] = spent.plus(self._usage_by_day.get(day, _NOTHING))
            self._flush_soon()

    def flush(self) -> None:
        """Write the pending counts to the catalog. If that fails, keep them for the next flush."""
        if not self._may_flush:
            return
        with self._flush_lock:
            with self._lock:
                pending, self._pending, timer, self._timer = self._pending, {}, self._timer, None
                days, self._usage_by_day = self._usage_by_day, {}
            if timer:
                timer.cancel()
            try:
                if pending or days:
                    all_stats = list(starmap(_with_examples, pending.values()))
                    query_history.add(self._lake.catalog.database, all_stats, days)
            except Error:
                with self._lock:
                    for key in pending.keys() & self._pending.keys():  # it ran again meanwhile
                        pending[key][0].add(self._pending[key][0])
                    self._pending |= pending
                    for day, spent in days.items():
                        self._usage_by_day[day] = spent.plus(self._usage_by_day.get(day, _NOTHING))
                    self._flush_soon()

    def close(self) -> None:
        self.flush()
        self._may_flush = False

    def _flush_soon(self) -> None:
        if self._timer is None and self._may_flush:
            self._timer = threading.Timer(_DELAY_SECONDS, self.flush)
            self._timer.daemon = True
            with suppress(RuntimeError):  # the program is ending
                self._timer.start()

    def query_stats(self) -> list[QueryStats]:
        """Return the history of all connections, the queries that took the most time first."""
        self.flush()
        found = {each.key: each for each in query_history.read(self._lake.catalog.database)}
        with self._lock:
            own = [_with_examples(*each) for each in self._pending.values()]
        for stats in own:
            if found.setdefault(stats.key, stats) is not stats:
                found[stats.key].add(stats)
        return sorted(found.values(), key=lambda stats: -stats.seconds)

    def forget(self, seconds: float, only: Callable[[QueryStats], bool] | None) -> None:
        """Erase the stored queries that have not run for so many seconds.

        With `only`, erase just those of them for which it is true.
        """
        self.flush()
        query_history.forget(self._lake.catalog.database, seconds, only)


def bytes_scanned(access_paths: Sequence[AccessPath]) -> int:
    """Return the stored size of the needed columns in the blocks that are read."""
    return sum(
        s.bytes(access_path.request.column_ids)
        for access_path in access_paths
        for s in access_path.chosen.selections
    )


def _fingerprint_text(query: ParameterizedQuery) -> str:
    """Return the query with `?` for each literal, and `?, ...` for a list of three or more."""
    text = " ".join("?".join(query.parts[::2])[: 16 * _LONGEST_FINGERPRINT].split())
    return _LIST.sub("?, ...", text)[:_LONGEST_FINGERPRINT]


def _with_examples(stats: QueryStats, runs: Sequence[_Run]) -> QueryStats:
    """Return a copy of the statistics, with the runs as examples that have parameters inlined."""
    examples = []
    for text, params, seconds, work in runs:
        with suppress(Error, ValueError):
            sql = inline_parameters(text, params) if params else text
            if sql and len(sql) <= _LONGEST_EXAMPLE:
                examples.append(QuerySample(sql, seconds, work))
    return replace(stats, sources=dict(stats.sources), samples=examples)
