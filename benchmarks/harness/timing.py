"""The shared timer: it runs queries on systems in turns, and checks that the answers agree.

A system here is any object with a `name` and a `prepare(query)`, such as an adapter.
"""

import math
import statistics
import time
from collections.abc import Callable

import pyarrow as pa

from harness.workload import CLASSES, Query, queries

_TURNS = 5
_WARM_UP = 4  # Queries at the start of each turn whose times are discarded.


def time_queries(
    system, batch: list[Query], max_seconds: float = math.inf
) -> list[tuple[float, list]]:
    """Return the milliseconds and the sorted rows of each query.

    The queries that have not begun within `max_seconds` are left out.
    """
    timed, deadline = [], time.monotonic() + max_seconds
    for query in batch:
        timed.append(timed_run(system.prepare(query)))
        if time.monotonic() > deadline:
            break
    return [(ms, sorted_rows(table)) for ms, table in timed]


class AnswerChecker:
    """A record of the first answer to each query, which every later answer must equal."""

    def __init__(self) -> None:
        self._first_answers: dict[tuple[Query, int], tuple[str, list]] = {}

    def check(self, name: str, batch: list[Query], timed: list[tuple], version: int = 0) -> None:
        """Stop the run if an answer of the system `name` differs from the first to that query.

        Args:
            timed: What `time_queries` returned for `batch`, which may have been cut short.
            version: Identifies the table's contents. Only answers of one version are compared.
        """
        for query, (_, rows) in zip(batch, timed, strict=False):
            first, expected = self._first_answers.setdefault((query, version), (name, rows))
            if rows != expected:
                raise SystemExit(f"{name} and {first} differ on {query.sql('lineitem')}.")


def time_classes(
    systems: list,
    scale: int,
    runs: int,
    classes: dict = CLASSES,
    timer: Callable = time_queries,
    answers: AnswerChecker | None = None,
) -> dict[str, dict[str, float]]:
    """Return, by system, the median milliseconds of each class and their geometric "mean".

    Args:
        runs: The number of timed queries of each class.
        timer: Runs a batch of queries on a system, as `time_queries` does.
        answers: The checker of an earlier call, if these systems must agree with that call's too.
    """
    times = {system.name: {name: [] for name in classes} for system in systems}
    answers = answers or AnswerChecker()
    for name in classes:
        batch = queries(name, scale, runs + _WARM_UP * _TURNS)
        # Systems take turns, so that a slow spell of the machine falls on all of them.
        for turn in range(_TURNS):
            for system in systems:
                timed = timer(system, batch[turn::_TURNS])
                times[system.name][name] += [ms for ms, _ in timed[_WARM_UP:]]
                answers.check(system.name, batch[turn::_TURNS], timed)
    medians = {
        system: {name: statistics.median(each) for name, each in own.items()}
        for system, own in times.items()
    }
    return {s: m | {"mean": statistics.geometric_mean(m.values())} for s, m in medians.items()}


def timed_run(run) -> tuple[float, object]:
    """Call `run`, and return the milliseconds that it took and its result."""
    started = time.perf_counter()
    result = run()
    return (time.perf_counter() - started) * 1000, result


def sorted_rows(table: pa.Table) -> list[tuple]:
    return sorted(zip(*(column.to_pylist() for column in table.columns), strict=True))
