"""The handler of SHOW USAGE: compute time, bytes scanned and bytes stored, by day in UTC."""

from __future__ import annotations

import datetime as dt
import math
import time
from collections import defaultdict
from collections.abc import Iterator

from skipstone.catalog.admin import usage, warehouses
from skipstone.catalog.admin.usage import DAY_SECONDS, Usage
from skipstone.model.values.types import BIGINT, DATE, DOUBLE, VARCHAR
from skipstone.sql.ast_statements import ShowUsage
from skipstone.sql.lexer.parameters import Params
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
    """Report on this account. In the default account, the lake's local owner sees all accounts."""
    context.connection_state.warehouse_executor.record_uptime()
    context.query_log.flush()
    if context.privileges or context.lake.account.id:  # a remote user, or not the default account
        return report(context.engine, _COLUMNS, list(_rows(context.lake.shared)))
    tenancy, rows = Tenancy(context.lake.shared), list[tuple[object, ...]]()
    for account in tenancy.all().values():
        with tenancy.opened(account) as lake:
            rows += _rows(lake)
    return report(context.engine, _COLUMNS, rows)


def _rows(lake: SharedLake) -> Iterator[tuple[object, ...]]:
    """Yield, for each day, a row for each warehouse that ran, and then one for the statements."""
    with lake.catalog.database.connect() as connection:
        uptimes, days = warehouses.uptimes_after(connection, 0), usage.read(connection)
    today = int(time.time() // DAY_SECONDS)
    worker_seconds = defaultdict[tuple[int, str], float](float)
    for uptime in uptimes:
        for day, length in _by_day(uptime.started, min(uptime.ends, time.time())):
            worker_seconds[day, uptime.warehouse] += length
    stored = sum(
        sum(each.sizes.values()) for each in lake.store.backend.list_folders(None).values()
    )
    for day in sorted({today, *days, *(day for day, _ in worker_seconds)}):
        start = lake.account.name, dt.date(1970, 1, 1) + dt.timedelta(day)
        for name in sorted(name for other, name in worker_seconds if other == day):
            yield *start, name, round(worker_seconds[day, name], 3), None, None
        seconds, scanned = days.get(day, Usage())
        yield *start, None, round(seconds, 3), scanned, stored if day == today else None


def _by_day(start: float, end: float) -> Iterator[tuple[int, float]]:
    """Split an interval of Unix time at midnights. Yield each day's number and its seconds."""
    for day in range(int(start // DAY_SECONDS), math.ceil(end / DAY_SECONDS)):
        yield day, max(0, min(end, (day + 1) * DAY_SECONDS) - max(start, day * DAY_SECONDS))
