"""Counts a connection's queries in memory. Another thread adds that to the lake's history.

It is best effort: counts that cannot be stored wait for the next time, and are lost in a crash.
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
from skipstone.engine.private_api import Params
from skipstone.errors import Error
from skipstone.model.schema.query_history import (
    MAX_EXAMPLES,
    MAX_SHAPES,
    ObjectUse,
    QuerySample,
    QueryStats,
)
from skipstone.plan.access_path import AccessPath, work_of
from skipstone.plan.expr.parameterize import ParameterizedQuery
from skipstone.sql.lexer.parameters import written_in
from skipstone.table.lake import Lake

_DELAY_SECONDS = 5
_NOTHING = Usage()
_LONGEST_EXAMPLE = 16 << 10
_LONGEST_SHAPE = 4 << 10
_LIST = re.compile(r"\?(?:\s*,\s*\?){2,}")


class _Run(NamedTuple):
    text: str
    params: Params
    seconds: float
    work: float


class QueryLog:
    def __init__(self, lake: Lake) -> None:
        self.is_on = True
        self._lake = lake
        self._pending: dict[object, tuple[QueryStats, list[_Run]]] = {}
        self._days: dict[int, Usage] = {}
        self._lock = threading.RLock()  # the collector may close a connection at any point
        self._storing = threading.RLock()
        self._timer: threading.Timer | None = None
        self._draw = random.Random()
        # Not `lake.read_only`: a server records the usage of a read-only login too.
        self._may_store = not lake.storage.settings.read_only

    def record(
        self,
        query: ParameterizedQuery,
        statement: str | None,
        params: Params,
        search_path: tuple[str, ...],
        access_paths: Sequence[AccessPath],
        seconds: float,
        can_repeat: bool,
    ) -> None:
        """The query may be part of a `statement`. The advisor plans it again if it `can_repeat`."""
        self.spend(Usage(bytes=(size := bytes_of(access_paths))))
        if not self.is_on:
            return
        key, now = (query.skeleton, search_path), commit_times.now()
        with self._lock:
            if (pending := self._pending.get(key)) is None:
                if len(self._pending) >= MAX_SHAPES:
                    kept = sorted(self._pending.items(), key=lambda each: each[1][0].worth)
                    self._pending = dict(kept[MAX_SHAPES // 10 :])
                text = _shape_text(ParameterizedQuery(statement) if statement else query)
                pending = self._pending[key] = QueryStats(text, search_path, now), []
            shape, runs = pending
            shape.last_seen, shape.count = now, shape.count + 1
            shape.seconds, shape.bytes = shape.seconds + seconds, shape.bytes + size
            for access_path in access_paths:
                shape.sources.update(
                    (id_, ObjectUse(name, now)) for id_, name in access_path.sources.items()
                )
            # Each run is as likely as any other to be an example.
            at = len(runs) if len(runs) < MAX_EXAMPLES else self._draw.randrange(shape.count)
            if can_repeat and at < MAX_EXAMPLES and len(query.text) <= _LONGEST_EXAMPLE:
                runs[at : at + 1] = [
                    _Run(query.text, params, seconds, sum(map(work_of, access_paths)))
                ]
            self._store_soon()

    def spend(self, spent: Usage) -> None:
        """It goes into the account's usage, also where the history is off."""
        day = int(time.time() // DAY_SECONDS)
        with self._lock:
            self._days[day] = spent.plus(self._days.get(day, _NOTHING))
            self._store_soon()

    def store(self) -> None:
        if not self._may_store:
            return
        with self._storing:
            with self._lock:
                pending, self._pending, timer, self._timer = self._pending, {}, self._timer, None
                days, self._days = self._days, {}
            if timer:
                timer.cancel()
            try:
                if pending or days:
                    shapes = list(starmap(_whole, pending.values()))
                    query_history.add(self._lake.catalog.database, shapes, days)
            except Error:
                with self._lock:
                    self._pending = pending | self._pending
                    for day, spent in days.items():
                        self._days[day] = spent.plus(self._days.get(day, _NOTHING))
                    self._store_soon()

    def close(self) -> None:
        self.store()
        self._may_store = False

    def _store_soon(self) -> None:
        if self._timer is None and self._may_store:
            self._timer = threading.Timer(_DELAY_SECONDS, self.store)
            self._timer.daemon = True
            with suppress(RuntimeError):  # the program is ending
                self._timer.start()

    def shapes(self) -> list[QueryStats]:
        """Those of all connections, the ones that took the most time first."""
        self.store()
        found = {each.key: each for each in query_history.read(self._lake.catalog.database)}
        with self._lock:
            own = [_whole(*each) for each in self._pending.values()]
        for shape in own:
            if found.setdefault(shape.key, shape) is not shape:
                found[shape.key].add(shape)
        return sorted(found.values(), key=lambda shape: -shape.seconds)

    def forget(self, seconds: float, only: Callable[[QueryStats], bool] | None) -> None:
        self.store()
        query_history.forget(self._lake.catalog.database, seconds, only)


def bytes_of(access_paths: Sequence[AccessPath]) -> int:
    """Those of the blocks that are read, in the columns that are needed."""
    return sum(
        s.bytes(access_path.use.column_ids)
        for access_path in access_paths
        for s in access_path.chosen.selections
    )


def _shape_text(query: ParameterizedQuery) -> str:
    text = " ".join("?".join(query.parts[::2])[: 16 * _LONGEST_SHAPE].split())
    return _LIST.sub("?, ...", text)[:_LONGEST_SHAPE]


def _whole(shape: QueryStats, runs: Sequence[_Run]) -> QueryStats:
    examples = []
    for text, params, seconds, work in runs:
        with suppress(Error, ValueError):
            sql = written_in(text, params) if params else text
            if sql and len(sql) <= _LONGEST_EXAMPLE:
                examples.append(QuerySample(sql, seconds, work))
    return replace(shape, sources=dict(shape.sources), examples=examples)
