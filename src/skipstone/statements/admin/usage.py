"""SHOW USAGE. Days are those of UTC."""

from __future__ import annotations

import datetime as dt
import math
import time
from collections import defaultdict
from collections.abc import Iterator

from skipstone.catalog.admin import usage, warehouses
from skipstone.catalog.admin.usage import DAY_SECONDS, Usage
from skipstone.engine.private_api import Params
from skipstone.model.values.types import BIGINT, DATE, DOUBLE, VARCHAR
from skipstone.sql.ast_statements import ShowUsage
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.results import StatementResult, report
from skipstone.table.lake import SharedLake
from skipstone.table.tenancy import Tenancy

_COLUMNS = {
    "account": VARCHAR, "day": DATE, "warehouse": VARCHAR, "compute_seconds": DOUBLE,
    "bytes_scanned": BIGINT, "bytes_stored": BIGINT,
}  # fmt: skip


def show_usage(
    context: TransactionContext, statement: ShowUsage, params: Params
) -> StatementResult:
    """In the default account, the lake's owner sees all accounts."""
    context.connection_state.compute.record()
    context.query_log.store()
    if context.privileges or context.lake.account.id:
        return report(context.engine, _COLUMNS, list(_rows(context.lake.shared)))
    tenancy, rows = Tenancy(context.lake.shared), list[tuple[object, ...]]()
    for account in tenancy.all().values():
        with tenancy.visiting(account) as lake:
            rows += _rows(lake)
    return report(context.engine, _COLUMNS, rows)


def _rows(lake: SharedLake) -> Iterator[tuple[object, ...]]:
    """For each day: one for each warehouse, and then one for the statements themselves."""
    with lake.catalog.database.connect() as connection:
        shifts, days = warehouses.shifts_after(connection, 0), usage.read(connection)
    today, working = int(time.time() // DAY_SECONDS), defaultdict[tuple[int, str], float](float)
    for shift in shifts:
        for day, length in _by_day(shift.started, min(shift.ends, time.time())):
            working[day, shift.warehouse] += length
    stored = sum(sum(each.sizes.values()) for each in lake.store.place.folders(None).values())
    for day in sorted({today, *days, *(day for day, _ in working)}):
        start = lake.account.name, dt.date(1970, 1, 1) + dt.timedelta(day)
        for name in sorted(name for other, name in working if other == day):
            yield *start, name, round(working[day, name], 3), None, None
        seconds, scanned = days.get(day, Usage())
        yield *start, None, round(seconds, 3), scanned, stored if day == today else None


def _by_day(start: float, end: float) -> Iterator[tuple[int, float]]:
    for day in range(int(start // DAY_SECONDS), math.ceil(end / DAY_SECONDS)):
        yield day, max(0, min(end, (day + 1) * DAY_SECONDS) - max(start, day * DAY_SECONDS))
