"""The history of query shapes, to which every process adds its own counts."""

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
from skipstone.common.record_format import TUPLES, Codec, RecordFormat, Stored, sequence_of
from skipstone.model.schema.query_history import (
    KEPT_SECONDS,
    MAX_SHAPES,
    ObjectUse,
    QuerySample,
    QueryStats,
)

_PATIENCE_SECONDS = 0.25

_SAMPLE = RecordFormat(QuerySample, "sql", "seconds", "work").as_array
_USE = RecordFormat(ObjectUse, "name", "last_used").as_array
_USES = Codec(
    lambda uses: {id_: _USE.write(each) for id_, each in uses.items()},
    lambda stored: {id_: _USE.read(each) for id_, each in stored.items()},
)
_FORMAT = RecordFormat(
    QueryStats,
    "text",
    Stored("search_path", TUPLES),
    "first_seen",
    "last_seen",
    "count",
    "seconds",
    "bytes",
    Stored("sources", _USES),
    Stored("examples", sequence_of(_SAMPLE, list)),
)

_queries = schema.queries
_ALL = sa.select(_queries).where(_queries.c.last_seen > parameter("time"))
_ONE = sa.select(_queries).where(_queries.c.id == parameter("id"))
_DELETE = sa.delete(_queries).where(_queries.c.id == parameter("id"))
_INSERT = sa.insert(_queries)
_EXPIRE = sa.delete(_queries).where(_queries.c.last_seen <= parameter("time"))
_best = sa.select(_queries.c.id).order_by(_queries.c.worth.desc()).limit(MAX_SHAPES)
_TRIM = sa.delete(_queries).where(_queries.c.id.not_in(_best))


def read(database: Database) -> list[QueryStats]:
    with database.connect() as connection:
        found = [_shape(row) for row in connection.run(_ALL, time=cutoff(KEPT_SECONDS))]
    shapes: dict[object, QueryStats] = {}
    for shape in sorted(found, key=lambda each: each.last_seen):  # it has a row for each key
        if (earlier := shapes.setdefault(shape.key, shape)) is not shape:
            earlier.add(shape)
    return list(shapes.values())


def add(database: Database, shapes: Sequence[QueryStats], days: Mapping[int, usage.Usage]) -> None:
    """It does not wait long for the lock."""
    with database.writing(_PATIENCE_SECONDS) as connection:
        usage.add(connection, days)
        if not shapes:
            return
        key = database.keyring and database.keyring.use(connection, QUERIES)
        for shape in shapes:
            text = json.dumps(shape.key).encode()
            id_ = (key.name_for(text) if key else hashlib.sha256(text).hexdigest())[:32]
            for row in connection.run(_ONE, id=id_):
                later, shape = shape, _shape(row)
                shape.add(later)
            record = {"id": id_, "last_seen": shape.last_seen, "worth": shape.worth}
            record["body"] = json.dumps(_FORMAT.write(shape))
            connection.write(_DELETE, [{"id": id_}])
            connection.write(_INSERT, [database.sealed(connection, _queries, record, QUERIES)])
        connection.run(_EXPIRE, time=cutoff(KEPT_SECONDS))
        connection.run(_TRIM)


def forget(database: Database, seconds: float, only: Callable[[QueryStats], bool] | None) -> None:
    """Those that have not run for so long."""
    with database.writing() as connection:
        if only is None:
            connection.run(_EXPIRE, time=cutoff(seconds))
            return
        old = (row for row in connection.run(_ALL, time=0) if row["last_seen"] <= cutoff(seconds))
        if ids := [{"id": row["id"]} for row in old if only(_shape(row))]:
            connection.write(_DELETE, ids)


def _shape(row: Record) -> QueryStats:
    return _FORMAT.read(json.loads(row["body"]))
