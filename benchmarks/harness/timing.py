"""Times the query classes on each system, in turns, and checks that the answers agree."""

import math
import statistics
import time
from collections.abc import Callable

import pyarrow as pa

from harness.workload import CLASSES, Query, queries

_TURNS = 5
_WARM_UP = 4


def time_queries(
    system, drawn: list[Query], patience: float = math.inf
) -> list[tuple[float, list]]:
    """The milliseconds and the rows of each, or of those that begin within so many seconds."""
    timed, deadline = [], time.monotonic() + patience
    for query in drawn:
        timed.append(timed_run(system.prepare(query)))
        if time.monotonic() > deadline:
            break
    return [(ms, rows_of(table)) for ms, table in timed]


class Answers:
    """Every system must give those of the first that was asked."""

    def __init__(self) -> None:
        self._known: dict[tuple[Query, int], tuple[str, list]] = {}

    def check(self, name: str, drawn: list[Query], timed: list[tuple], version: int = 0) -> None:
        for query, (_, rows) in zip(drawn, timed, strict=False):
            first, expected = self._known.setdefault((query, version), (name, rows))
            if rows != expected:
                raise SystemExit(f"{name} and {first} differ on {query.sql('lineitem')}.")


def time_classes(
    systems: list,
    scale: int,
    runs: int,
    classes: dict = CLASSES,
    timer: Callable = time_queries,
    answers: Answers | None = None,
) -> dict[str, dict[str, float]]:
    """For each system, the median milliseconds of each class, and their geometric mean."""
    times = {system.name: {name: [] for name in classes} for system in systems}
    answers = answers or Answers()
    for name in classes:
        drawn = queries(name, scale, runs + _WARM_UP * _TURNS)
        # Systems take turns, so that a slow spell of the machine falls on all of them.
        for turn in range(_TURNS):
            for system in systems:
                timed = timer(system, drawn[turn::_TURNS])
                times[system.name][name] += [ms for ms, _ in timed[_WARM_UP:]]
                answers.check(system.name, drawn[turn::_TURNS], timed)
    medians = {
        system: {name: statistics.median(each) for name, each in own.items()}
        for system, own in times.items()
    }
    return {s: m | {"mean": statistics.geometric_mean(m.values())} for s, m in medians.items()}


def timed_run(run) -> tuple[float, object]:
    started = time.perf_counter()
    result = run()
    return (time.perf_counter() - started) * 1000, result


def rows_of(table: pa.Table) -> list[tuple]:
    return sorted(zip(*(column.to_pylist() for column in table.columns), strict=True))
