"""Stores the statistics of queries, to which every process adds its own counts.

There is one record for each *fingerprint*: a query's text without its literals, together with the
search path. A record expires RETENTION_SECONDS after its last run, and at most MAX_FINGERPRINTS
rows are kept.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence

import sqlalchemy as sa

from skipstone.catalog.admin import usage
from skipstone.catalog.db import schema
from skipstone.catalog.db.commit_times import cutoff
from skipstone.catalog.db.connection import Record, parameter
from skipstone.catalog.db.database import Database
from skipstone.catalog.db.keyring import QUERIES
from skipstone.common.record_format import (
    TUPLES,
    RecordFormat,
    Stored,
    mapping_of,
    sequence_of,
)
from skipstone.model.schema.query_history import (
    MAX_FINGERPRINTS,
    RETENTION_SECONDS,
    ObjectUse,
    QuerySample,
    QueryStats,
)

_LOCK_WAIT_SECONDS = 0.25

_SAMPLE = RecordFormat(QuerySample, "sql", "seconds", "work").as_array
_USE = RecordFormat(ObjectUse, "name", "last_used").as_array
_FORMAT = RecordFormat(
    QueryStats,
    "text",
    Stored("search_path", TUPLES),
    "first_seen",
    "last_seen",
    "count",
    "seconds",
    "bytes",
    Stored("sources", mapping_of(_USE)),
    Stored("examples", sequence_of(_SAMPLE, list), "samples"),
)

_queries = schema.queries
_ALL = sa.select(_queries).where(_queries.c.last_seen > parameter("time"))
_ONE = sa.select(_queries).where(_queries.c.id == parameter("id"))
_DELETE = sa.delete(_queries).where(_queries.c.id == parameter("id"))
_INSERT = sa.insert(_queries)
_EXPIRE = sa.delete(_queries).where(_queries.c.last_seen <= parameter("time"))
_best = sa.select(_queries.c.id).order_by(_queries.c.worth.desc()).limit(MAX_FINGERPRINTS)
_TRIM = sa.delete(_queries).where(_queries.c.id.not_in(_best))


def read(database: Database) -> list[QueryStats]:
    """Return the statistics of each fingerprint that has not expired."""
    with database.connect() as connection:
        found = [_read_stats(row) for row in connection.run(_ALL, time=cutoff(RETENTION_SECONDS))]
    all_stats: dict[object, QueryStats] = {}
    # A row's id depends on the encryption key, so a fingerprint may have several rows.
    for stats in sorted(found, key=lambda each: each.last_seen):
        if (earlier := all_stats.setdefault(stats.key, stats)) is not stats:
            earlier.add(stats)
    return list(all_stats.values())


def add(
    database: Database, all_stats: Sequence[QueryStats], days: Mapping[int, usage.Usage]
) -> None:
    """Add statistics and daily usage to the stored ones, and drop expired and surplus rows.

    It waits only briefly for the write lock, and raises if it does not get it.
    """
    with database.writing(_LOCK_WAIT_SECONDS) as connection:
        usage.add(connection, days)
        if not all_stats:
            return
        key = database.keyring and database.keyring.use(connection, QUERIES)
        for stats in all_stats:
            text = json.dumps(stats.key).encode()
            id_ = (key.keyed_digest(text) if key else hashlib.sha256(text).hexdigest())[:32]
            for row in connection.run(_ONE, id=id_):
                later, stats = stats, _read_stats(row)
                stats.add(later)
            record = {"id": id_, "last_seen": stats.last_seen, "worth": stats.eviction_rank}
            record["body"] = json.dumps(_FORMAT.write(stats))
            connection.write(_DELETE, [{"id": id_}])
            connection.write(
                _INSERT, [database.stored_record(connection, _queries, record, QUERIES)]
            )
        connection.run(_EXPIRE, time=cutoff(RETENTION_SECONDS))
        connection.run(_TRIM)


def forget(database: Database, seconds: float, only: Callable[[QueryStats], bool] | None) -> None:
    """Delete the fingerprints that have not run for `seconds`, and that `only` accepts if given."""
    with database.writing() as connection:
        if only is None:
            connection.run(_EXPIRE, time=cutoff(seconds))
            return
        old = (row for row in connection.run(_ALL, time=0) if row["last_seen"] <= cutoff(seconds))
        if ids := [{"id": row["id"]} for row in old if only(_read_stats(row))]:
            connection.write(_DELETE, ids)


def _read_stats(row: Record) -> QueryStats:
    return _FORMAT.read(json.loads(row["body"]))
