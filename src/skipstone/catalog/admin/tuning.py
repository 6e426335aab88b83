"""Stores the budget of self-tuning, its state and its log, as rows of one table."""

from __future__ import annotations

import json
from typing import Any

import sqlalchemy as sa

from skipstone.catalog.db import commit_times, schema
from skipstone.catalog.db.connection import CatalogConnection, parameter
from skipstone.catalog.db.database import Database
from skipstone.catalog.db.keyring import QUERIES
from skipstone.common.identifiers import new_id
from skipstone.common.record_format import RecordFormat, Stored, mapping_of
from skipstone.model.schema.tuning import Setback, TunedObject, TuningEvent, TuningState

_BUDGET, _STATE = "budget", "state"  # the ids of two rows; all others are events
_MAX_EVENTS = 1000

_EVENT = RecordFormat(
    TuningEvent,
    *("time", "action", "statement", "bytes", "expected_speedup", "measured_speedup", "reason"),
)
_OBJECT = RecordFormat(
    TunedObject,
    *("family", "fingerprints", "build_seconds", "gain", "balance", "idle_rounds", "last_used"),
)
_SETBACK = RecordFormat(Setback, "drops", "retry_round", "retry_time", "rows")
_FORMAT = RecordFormat(
    TuningState,
    *("rounds", "times", "counts", "studied", "studied_for"),
    Stored("objects", mapping_of(_OBJECT.as_object)),
    Stored("setbacks", mapping_of(_SETBACK.as_object)),
)

_rows = schema.tuning
_is_event = sa.and_(_rows.c.id != _BUDGET, _rows.c.id != _STATE)
_ONE = sa.select(_rows).where(_rows.c.id == parameter("id"))
_EVENTS = sa.select(_rows).where(_is_event).order_by(_rows.c.time)
_DELETE = sa.delete(_rows).where(_rows.c.id == parameter("id"))
_INSERT = sa.insert(_rows)
_newest = sa.select(_rows.c.id).where(_is_event).order_by(_rows.c.time.desc()).limit(_MAX_EVENTS)
_TRIM = sa.delete(_rows).where(_is_event, _rows.c.id.not_in(_newest))
_EXPIRE = sa.delete(_rows).where(_is_event, _rows.c.time <= parameter("time"))
_LAST_QUERY = sa.select(sa.func.max(schema.queries.c.last_seen))


def budget(database: Database) -> str | None:
    """Return the value of `auto_index`, or None if self-tuning is off."""
    found: str | None = _read(database, _BUDGET)
    return found


def set_budget(database: Database, text: str | None) -> None:
    with database.writing() as connection:
        _put(database, connection, _BUDGET, text)


def state(database: Database) -> TuningState:
    return _FORMAT.read(_read(database, _STATE) or {})


def last_query_time(database: Database) -> int:
    """Return when the latest query of the stored history ran, or 0."""
    with database.connect() as connection:
        return int(connection.value(_LAST_QUERY) or 0)


def save(database: Database, new_state: TuningState | None, *events: TuningEvent) -> None:
    """Add events to the log, and store the state if one is given."""
    with database.writing() as connection:
        if new_state:
            _put(database, connection, _STATE, _FORMAT.write(new_state))
        for event in events:
            _put(database, connection, new_id(), _EVENT.write(event))
        connection.run(_TRIM)


def events(database: Database) -> list[TuningEvent]:
    """Return the log, oldest first."""
    with database.connect() as connection:
        return [_EVENT.read(json.loads(row["body"])) for row in connection.run(_EVENTS)]


def forget(database: Database, seconds: float) -> None:
    """Delete the events that are older than this. Their statements may have values of queries."""
    with database.writing() as connection:
        connection.run(_EXPIRE, time=commit_times.cutoff(seconds))


def _read(database: Database, id_: str) -> Any:
    with database.connect() as connection:
        return next((json.loads(row["body"]) for row in connection.run(_ONE, id=id_)), None)


def _put(database: Database, connection: CatalogConnection, id_: str, value: object) -> None:
    record = {"id": id_, "time": commit_times.now(), "body": json.dumps(value)}
    connection.write(_DELETE, [{"id": id_}])
    connection.write(_INSERT, [database.stored_record(connection, _rows, record, QUERIES)])
