"""The constants and type constructors that DB-API 2.0 (PEP 249) requires of a module."""

import datetime as dt

apilevel = "2.0"
threadsafety = 2
paramstyle = "qmark"

Binary = bytes
Date = dt.date
Time = dt.time
Timestamp = dt.datetime
DateFromTicks = dt.date.fromtimestamp
TimestampFromTicks = dt.datetime.fromtimestamp


def TimeFromTicks(ticks: float) -> dt.time:
    return dt.datetime.fromtimestamp(ticks).time()
