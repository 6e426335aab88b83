"""Counts a connection's queries in memory. Another thread adds that to the lake's history.

It is best effort: counts that cannot be stored wait for the next time, and are lost in a crash.
"""

from __future__ import annotations

import copy
import re
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from skipstone.catalog import queries
from skipstone.engine.native import Params
from skipstone.errors import Error
from skipstone.model.queries import MOST_EXAMPLES, MOST_SHAPES, Example, QueryShape
from skipstone.plan.literals import SplitQuery
from skipstone.plan.routing import Route, work_of
from skipstone.sql.parameters import written_in
from skipstone.table.lake import Lake

_DELAY_SECONDS = 5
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
        self._pending: dict[object, tuple[QueryShape, deque[_Run]]] = {}
        self._lock = threading.Lock()
        self._storing = threading.Lock()
        self._timer: threading.Timer | None = None

    def record(
        self,
        query: SplitQuery,
        statement: str | None,
        params: Params,
        search_path: tuple[str, ...],
        routes: Sequence[Route],
        seconds: float,
        can_repeat: bool,
    ) -> None:
        """The query may be part of a `statement`. The advisor plans it again if it `can_repeat`."""
        if not self.is_on:
            return
        key, now = (query.skeleton, search_path), time.time_ns() // 1000
        size = sum(
            s.bytes(route.use.column_ids) for route in routes for s in route.chosen.selections
        )
        with self._lock:
            if (pending := self._pending.get(key)) is None:
                if len(self._pending) >= MOST_SHAPES:
                    del self._pending[next(iter(self._pending))]
                text = _shape_text(SplitQuery(statement) if statement else query)
                pending = QueryShape(text, search_path, now), deque(maxlen=MOST_EXAMPLES)
                self._pending[key] = pending
            shape, runs = pending
            shape.last_seen, shape.count = now, shape.count + 1
            shape.seconds, shape.bytes = shape.seconds + seconds, shape.bytes + size
            for route in routes:
                shape.sources |= route.sources
            # Working out the cost takes a while, so of many runs only some become examples.
            is_drawn = shape.count <= MOST_EXAMPLES or shape.count % MOST_EXAMPLES == 0
            if can_repeat and is_drawn and len(query.text) <= _LONGEST_EXAMPLE:
                runs.append(_Run(query.text, params, seconds, sum(map(work_of, routes))))
            if self._timer is None and not self._lake.read_only:
                self._timer = threading.Timer(_DELAY_SECONDS, self.store)
                self._timer.daemon = True
                self._timer.start()

    def store(self) -> None:
        if self._lake.read_only or not self._storing.acquire(timeout=1):
            return
        try:
            with self._lock:
                pending, self._pending, timer, self._timer = self._pending, {}, self._timer, None
            if timer:
                timer.cancel()
            if pending:
                try:
                    queries.add(self._lake.catalog.database, [_whole(*e) for e in pending.values()])
                except Error:
                    with self._lock:
                        self._pending = pending | self._pending
        finally:
            self._storing.release()

    def shapes(self) -> list[QueryShape]:
        """Those of all connections, the ones that took the most time first."""
        self.store()
        found = {each.key: each for each in queries.read(self._lake.catalog.database)}
        with self._lock:
            own = [_whole(*each) for each in self._pending.values()]
        for shape in own:
            if found.setdefault(shape.key, shape) is not shape:
                found[shape.key].add(shape)
        return sorted(found.values(), key=lambda shape: -shape.seconds)

    def forget(self, seconds: float) -> None:
        self.store()
        queries.forget(self._lake.catalog.database, seconds)


def _shape_text(query: SplitQuery) -> str:
    text = " ".join("?".join(query.parts[::2])[: 16 * _LONGEST_SHAPE].split())
    return _LIST.sub("?, ...", text)[:_LONGEST_SHAPE]


def _whole(shape: QueryShape, runs: Sequence[_Run]) -> QueryShape:
    examples = []
    for text, params, seconds, work in runs:
        with suppress(Error):
            if (sql := written_in(text, params) if params else text) and len(
                sql
            ) <= _LONGEST_EXAMPLE:
                examples.append(Example(sql, seconds, work))
    whole = copy.deepcopy(shape)
    whole.keep(examples)
    return whole
