"""Stores the lake's warehouses (named pools of workers), and the uptime of their workers.

An *uptime* records when one worker started, when it was last seen, and when it was going to stop.
"""

from __future__ import annotations

import time
from collections.abc import Container, Iterable

import sqlalchemy as sa

from skipstone.catalog.db.connection import CatalogConnection, parameter
from skipstone.catalog.db.schema import warehouses, worker_uptimes
from skipstone.common.identifiers import fold_case
from skipstone.common.record_format import RecordFormat
from skipstone.errors import ProgrammingError, did_you_mean
from skipstone.model.schema.warehouse import Warehouse, WorkerUptime

_WAREHOUSE = RecordFormat(Warehouse, "id", "name", "size", "auto_suspend", "threads")
_UPTIME = RecordFormat(WorkerUptime, "id", "warehouse_id", "warehouse", "started", "seen", "ends")

_ALL = sa.select(warehouses).order_by(warehouses.c.key)
_ADD = sa.insert(warehouses)
_REMOVE = sa.delete(warehouses).where(warehouses.c.key == parameter("name"))
_UPTIMES_AFTER = sa.select(worker_uptimes).where(worker_uptimes.c.ends > parameter("time"))
_UPTIME_BY_ID = sa.select(worker_uptimes).where(worker_uptimes.c.id == parameter("id"))
_ADD_UPTIME = sa.insert(worker_uptimes)
_REMOVE_UPTIME = sa.delete(worker_uptimes).where(worker_uptimes.c.id == parameter("id"))


def read(connection: CatalogConnection) -> dict[str, Warehouse]:
    """Return all warehouses, by case-folded name."""
    return {fold_case(row["name"]): _WAREHOUSE.read(row) for row in connection.run(_ALL)}


def named(connection: CatalogConnection, name: str) -> Warehouse:
    """Return the warehouse of this name, or raise ProgrammingError."""
    if (found := (known := read(connection)).get(fold_case(name))) is None:
        hint = did_you_mean(name, (each.name for each in known.values()))
        raise ProgrammingError(f'Warehouse "{name}" does not exist.{hint}')
    return found


def put(connection: CatalogConnection, warehouse: Warehouse) -> None:
    remove(connection, warehouse.name)
    connection.write(_ADD, [_WAREHOUSE.write(warehouse) | {"key": fold_case(warehouse.name)}])


def remove(connection: CatalogConnection, name: str) -> None:
    connection.write(_REMOVE, [{"name": fold_case(name)}])


def uptimes_after(connection: CatalogConnection, moment: float) -> list[WorkerUptime]:
    """Return the uptimes that end after this moment, in seconds since 1970."""
    return [_UPTIME.read(row) for row in connection.run(_UPTIMES_AFTER, time=moment)]


def record_uptimes(connection: CatalogConnection, reports: Iterable[WorkerUptime]) -> None:
    """Store workers' uptimes.

    Several connections report on one worker. The latest report wins, but the earliest start is
    kept.
    """
    for uptime in reports:
        for row in connection.run(_UPTIME_BY_ID, id=uptime.id):
            started = min(uptime.started, row["started"])  # it may have been restarted
            latest = max(uptime, _UPTIME.read(row), key=lambda each: each.seen)
            uptime = latest._replace(started=started)
        connection.write(_REMOVE_UPTIME, [{"id": uptime.id}])
        connection.write(_ADD_UPTIME, [_UPTIME.write(uptime)])


def end_lost_uptimes(
    connection: CatalogConnection, warehouse: Warehouse, except_ids: Container[str]
) -> None:
    """End the uptime of the warehouse's workers at the time when each was last seen.

    This is for workers that cannot be found, and so have gone with their cluster.

    Args:
        except_ids: The ids of the uptimes to leave as they are, since their workers have answered.
    """
    running = uptimes_after(connection, time.time())
    gone = (
        each for each in running if each.warehouse_id == warehouse.id and each.id not in except_ids
    )
    record_uptimes(connection, [each._replace(ends=each.seen) for each in gone])
