"""Makes the advisor's verdicts independent of how fast the machine runs small queries."""

from skipstone.maintain.advisor import workload
from skipstone.plan.access_path import access_path_work
from skipstone.statements.tuning import stopwatch

_FLOOR, _RATE = 1e-3, 1e-7


def time_by_work(monkeypatch, factor=lambda sql, sources: 1):
    """Make a trial run each query, but take its time from the planner's measure of its work.

    Args:
        factor: Scales that time, given the query and the names of what it has read.
    """

    def seconds(self, context, sql):
        _, paths = context.query_runner.run(sql, None, may_look_up=False)
        sources = {name for path in paths for name in path.sources.values()}
        return (_FLOOR + _RATE * sum(map(access_path_work, paths))) * factor(sql, sources)

    monkeypatch.setattr(workload, "_MIN_RATE", _RATE)
    monkeypatch.setattr(workload, "_timing", lambda *_: (_FLOOR, _RATE))
    monkeypatch.setattr(stopwatch.Stopwatch, "_seconds", seconds)
    monkeypatch.setattr(stopwatch, "_MOST_RUNS", 2)
