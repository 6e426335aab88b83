"""The lake's warehouses, and the time for which their workers have run."""

from __future__ import annotations

import time
from collections.abc import Container, Iterable

import sqlalchemy as sa

from skipstone.catalog.db.connection import CatalogConnection, parameter
from skipstone.catalog.db.schema import shifts, warehouses
from skipstone.common.identifiers import fold_case
from skipstone.common.record_format import RecordFormat
from skipstone.errors import ProgrammingError, did_you_mean
from skipstone.model.schema.warehouse import Warehouse, WorkerUptime

_WAREHOUSE = RecordFormat(Warehouse, "id", "name", "size", "auto_suspend", "threads")
_UPTIME = RecordFormat(WorkerUptime, "id", "warehouse_id", "warehouse", "started", "seen", "ends")

_ALL = sa.select(warehouses).order_by(warehouses.c.key)
_ADD = sa.insert(warehouses)
_REMOVE = sa.delete(warehouses).where(warehouses.c.key == parameter("name"))
_SHIFTS = sa.select(shifts).where(shifts.c.ends > parameter("time"))
_SHIFT = sa.select(shifts).where(shifts.c.id == parameter("id"))
_ADD_SHIFT = sa.insert(shifts)
_REMOVE_SHIFT = sa.delete(shifts).where(shifts.c.id == parameter("id"))


def read(connection: CatalogConnection) -> dict[str, Warehouse]:
    """By their folded names."""
    return {fold_case(row["name"]): _WAREHOUSE.read(row) for row in connection.run(_ALL)}


def named(connection: CatalogConnection, name: str) -> Warehouse:
    if (found := (known := read(connection)).get(fold_case(name))) is None:
        hint = did_you_mean(name, (each.name for each in known.values()))
        raise ProgrammingError(f'Warehouse "{name}" does not exist.{hint}')
    return found


def put(connection: CatalogConnection, warehouse: Warehouse) -> None:
    remove(connection, warehouse.name)
    connection.write(_ADD, [_WAREHOUSE.write(warehouse) | {"key": fold_case(warehouse.name)}])


def remove(connection: CatalogConnection, name: str) -> None:
    connection.write(_REMOVE, [{"name": fold_case(name)}])


def shifts_after(connection: CatalogConnection, moment: float) -> list[WorkerUptime]:
    return [_UPTIME.read(row) for row in connection.run(_SHIFTS, time=moment)]


def note(connection: CatalogConnection, reports: Iterable[WorkerUptime]) -> None:
    """Several connections hear from one worker, and its latest word holds."""
    for shift in reports:
        for row in connection.run(_SHIFT, id=shift.id):
            started = min(shift.started, row["started"])  # it may have been restarted
            latest = max(shift, _UPTIME.read(row), key=lambda each: each.seen)
            shift = latest._replace(started=started)
        connection.write(_REMOVE_SHIFT, [{"id": shift.id}])
        connection.write(_ADD_SHIFT, [_UPTIME.write(shift)])


def write_off(connection: CatalogConnection, warehouse: Warehouse, but: Container[str]) -> None:
    """Workers that cannot be found have gone with their cluster, after they were last seen."""
    open_ = shifts_after(connection, time.time())
    gone = (each for each in open_ if each.warehouse_id == warehouse.id and each.id not in but)
    note(connection, [each._replace(ends=each.seen) for each in gone])
