"""The advisor's design for the classes b to d and Q1, against no design and one made by hand."""

import random
import statistics
from pathlib import Path

from harness.timing import timed_run
from harness.workload import queries

import skipstone
from cases.views import VIEW, check_answer, q1

BY_HAND = f"""
    CREATE INDEX by_part ON lineitem (l_partkey);
    CREATE MATERIALIZED VIEW by_supplier AS
        SELECT l_suppkey, count(*), sum(l_quantity) FROM lineitem GROUP BY ALL;
    CREATE MATERIALIZED VIEW by_day AS
        SELECT l_shipdate, sum(l_extendedprice) FROM lineitem GROUP BY ALL;
    {VIEW}
"""
_ADVISOR_RUNS = 10  # Queries of each class that the advisor sees. They are not timed.
_RUNS = 40


def _draw_queries() -> dict[str, list[str]]:
    """Return the SQL of each class's queries, of which no two have the same literals."""
    found = {
        name: [q.sql("lineitem") for q in queries(name, 1, _ADVISOR_RUNS + _RUNS)] for name in "bcd"
    }
    rng = random.Random(1)
    return found | {"Q1": list(dict.fromkeys(q1(rng) for _ in range(99)))[: _ADVISOR_RUNS + _RUNS]}


class DesignComparison:
    """Three lakes of `lineitem`, one for each design. The constructor builds and times them.

    Attributes:
        times: Median milliseconds, by design and then by query class or "mean".
        advise_seconds: The time of ADVISE without APPLY.
    """

    def __init__(self, source: Path, folder: Path) -> None:
        self.lakes = {
            name: skipstone.connect(folder / name) for name in ("none", "advised", "by hand")
        }
        for db in self.lakes.values():
            db.load("lineitem", source)
        self.lakes["by hand"].sql(BY_HAND)
        advised, self.workload = self.lakes["advised"], _draw_queries()
        for query in (query for each in self.workload.values() for query in each[:_ADVISOR_RUNS]):
            advised.sql(query).fetchall()
        self.advise_seconds = timed_run(lambda: advised.sql("ADVISE BUDGET '4x'"))[0] / 1000
        self.advice = advised.sql("ADVISE BUDGET '4x' APPLY").fetchall()
        self._served_by: dict[str, str] = {}
        self.times = self._measure()

    def _measure(self) -> dict[str, dict[str, float]]:
        times = {design: {name: [] for name in self.workload} for design in self.lakes}
        for name, texts in self.workload.items():
            # A turn has several queries, since another design's scan leaves the CPU's caches cold.
            for turn in (texts[at : at + 10] for at in range(_ADVISOR_RUNS, len(texts), 10)):
                answers = []
                for design, db in self.lakes.items():
                    runs = [timed_run(lambda db=db, q=q: db.sql(q).to_arrow_table()) for q in turn]
                    times[design][name] += (ms for ms, _ in runs)
                    answers.append([table for _, table in runs])
                for query, expected, *others in zip(turn, *answers, strict=True):
                    for other in others:
                        check_answer(query, other, expected)
            self._served_by[name] = self.lakes["advised"].sql(texts[-1]).scans[0].source
        medians = {
            d: {n: statistics.median(ms) for n, ms in each.items()} for d, each in times.items()
        }
        return {d: m | {"mean": statistics.geometric_mean(m.values())} for d, m in medians.items()}

    def estimates(self) -> list[tuple[str, ...]]:
        """Return a row for each advised index or view, to compare its estimates with the facts.

        The columns are its name, the classes that it serves, its expected and measured kilobytes,
        and its expected and measured speedup.
        """
        db, rows = self.lakes["advised"], []
        sizes = {row[0]: row[-2] for row in db.sql("SHOW INDEX ON lineitem")}
        sizes |= {row[0]: row[4] for row in db.sql("SHOW MATERIALIZED VIEWS")}
        for statement, size, _, speedup in self.advice:
            name = next(word for word in statement.split() if word in sizes)
            served = [each for each, source in self._served_by.items() if source == name]
            before, after = (
                sum(self.times[d][each] for each in served) for d in ("none", "advised")
            )
            gain = f"{before / after:.1f}x" if served else "none"
            kilobytes = f"{size / 1000:,.0f}", f"{sizes[name] / 1000:,.0f}"
            rows.append((f"`{name}`", ", ".join(served), *kilobytes, f"{speedup}x", gain))
        return rows
