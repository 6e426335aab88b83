"""Gives commits their times, and finds versions by time, though any writer's clock may be wrong.

Times are in microseconds since 1970. A commit records its writer's own time, adjusted only for a
small skew: when the previous commit seems to lie in the future, a writer cannot tell whose clock is
right. So times need not ascend with versions, and readers must cope. They ignore commits whose
times are still in the future. Of the others, time travel takes a vote (`version_at`), and VACUUM
trusts only those that are in order (`last_version_older_than`).
"""

from __future__ import annotations

import time
from functools import cache

import sqlalchemy as sa

from skipstone.catalog.db import schema
from skipstone.catalog.db.connection import CatalogConnection, parameter

FOREVER = 2**62
"""A number that is later than every time, and than every version."""

_MAX_SKEW = 60 * 10**6

_history = schema.history
_time, _now = parameter("time"), parameter("now")
_past = sa.select(_history.c.version, _history.c.time).where(_history.c.time <= _now)
_commits = _past.distinct().subquery()
_by_version = _commits.c.version

_LAST_NOT_AFTER = sa.select(sa.func.max(_history.c.version)).where(_history.c.time <= _time)
_FIRST_AFTER = _past.with_only_columns(sa.func.min(_history.c.version)).where(
    _history.c.time > _time
)
# The running sum `n` of the votes is, for each version, how many more commits agree with it than
# with version 0. See `version_at`.
_vote = sa.case((_commits.c.time <= _time, 1), else_=-1)
_votes = sa.select(_commits, sa.func.sum(_vote).over(order_by=_by_version).label("n")).subquery()
_MOST_VOTED = (
    sa.select(_votes.c.version)
    .where(_votes.c.n > 0)
    .order_by(_votes.c.n.desc(), _votes.c.time.desc())
    .limit(1)
)


def now() -> int:
    return time.time_ns() // 1000


def next_commit_time(previous: int) -> int:
    """Return the time for a new commit: normally the present, by this machine's clock.

    If that is behind the `previous` commit's time by less than a minute, return `previous + 1`, so
    that ordinary skew does not put commits out of order.
    """
    own = now()
    return previous + 1 if own <= previous < own + _MAX_SKEW else own


def version_at(connection: CatalogConnection, moment: int) -> int:
    """Return the version that was the latest at that moment, or 0 if there was none.

    Normally one version divides the commits: those up to it have times at or before `moment`, and
    those after it have later times. If a wrong clock has left no such version, the commits vote. A
    commit *agrees* with a version if its time puts it on the correct side of that version. The
    version with which the most commits agree wins, and among equals the one whose time is nearest
    to `moment`.

    To count, go through the commits in order of version, adding 1 for a time at or before `moment`
    and -1 for a later one. The highest sum wins, provided that it is above 0:

        times           moment   running sums   result
        10, 99, 12, 13  12       1, 0, 1, 0     the third commit, since 12 is nearer than 10
        10, 11,  2, 13  10       1, 0, 1, 0     the first commit, since 10 is nearer than 2
    """
    values = {"time": moment, "now": max(moment, now())}
    last: int = connection.value(_LAST_NOT_AFTER, **values) or 0
    if last < (connection.value(_FIRST_AFTER, **values) or FOREVER):
        return last
    return connection.value(_MOST_VOTED, **values) or 0


def cutoff(seconds: float) -> int:
    """Return the latest time that is `seconds` old. For 0, return one that no time exceeds."""
    return max(0, now() - int(seconds * 1e6)) if seconds else FOREVER


def last_version_older_than(
    connection: CatalogConnection, seconds: float, commits: sa.Table = schema.history
) -> int:
    """Return the latest version that is certainly `seconds` old, or 0 if there is none.

    VACUUM relies on this, so any doubt keeps history: a commit whose time is before an earlier
    commit's proves nothing. With `seconds` of 0, return FOREVER: every version counts as old.

    Args:
        commits: The catalog table from which to take the versions and their times.
    """
    if not seconds:
        return FOREVER
    return connection.value(_last_surely_old(commits), time=cutoff(seconds), now=now()) or 0


@cache
def _last_surely_old(commits: sa.Table) -> sa.Select[int]:
    highest = sa.func.max(commits.c.time).over(order_by=commits.c.version).label("highest")
    past = sa.select(commits.c.version, commits.c.time, highest).where(commits.c.time <= _now)
    version, time, highest_so_far = past.subquery().c
    return sa.select(sa.func.max(version)).where(time == highest_so_far, time <= _time)
