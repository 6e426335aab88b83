"""Handlers of the statements on warehouses, the named pools of workers that run large jobs.

The statements take effect at once, and make no version of the lake. Where `privileges` is None, the
caller is the lake's local owner, who may use every warehouse.
"""

from __future__ import annotations

import time
from collections import Counter

from skipstone.catalog.admin import warehouses
from skipstone.catalog.db.connection import CatalogConnection
from skipstone.common.identifiers import fold_case, new_id
from skipstone.errors import ProgrammingError, did_you_mean, require
from skipstone.model.schema.definitions import Option
from skipstone.model.schema.warehouse import SIZES, Warehouse
from skipstone.model.state.privileges import Privilege, UserPrivileges
from skipstone.model.values.types import BIGINT, BOOLEAN, DOUBLE, VARCHAR
from skipstone.read.visibility import refusal
from skipstone.sql import ast_statements as st
from skipstone.sql.lexer.parameters import Params
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.results import StatementResult, report
from skipstone.table.lake import Lake

_MAX_THREADS = 1024
_OPTIONS = {
    "size": f"one of {', '.join(SIZES)}",
    "auto_suspend": "a number of seconds, or 0 for never",
    "threads": f"a whole number from 1 to {_MAX_THREADS}",
}


def create(
    context: TransactionContext, statement: st.CreateWarehouse, params: Params
) -> StatementResult:
    def work(connection: CatalogConnection) -> Warehouse | None:
        old = warehouses.read(connection).get(fold_case(new.name))
        if old and not (statement.or_replace or statement.if_not_exists):
            raise ProgrammingError(f'Warehouse "{new.name}" already exists.')
        if old and statement.if_not_exists:
            return None
        warehouses.put(connection, new)
        return old

    context.check_autocommit("CREATE WAREHOUSE")
    new = _with_options(Warehouse(new_id(), statement.name), statement.options)
    if statement.or_replace and (old := _all_warehouses(context.lake).get(fold_case(new.name))):
        _find_workers(context, old)
    if replaced := context.lake.catalog.database.write(work):
        context.connection_state.warehouse_executor.stop_workers(replaced, 0, is_dropped=True)
    return StatementResult()


def alter(
    context: TransactionContext, statement: st.AlterWarehouse, params: Params
) -> StatementResult:
    """Resume, suspend or resize a warehouse. A running one grows only if the cluster has room."""

    def work(connection: CatalogConnection) -> Warehouse:
        changed = _with_options(warehouses.named(connection, statement.name), statement.options)
        warehouses.put(connection, changed)
        return changed

    compute, warehouse = (
        context.connection_state.warehouse_executor,
        _named(context.lake, statement.name),
    )
    if statement.action == "RESUME":
        compute.resume(warehouse)
        return StatementResult()
    context.check_autocommit("ALTER WAREHOUSE")
    if statement.action == "SUSPEND":
        compute.connect_to_cluster(must=True)
        compute.stop_workers(warehouse, 0)
        return StatementResult()
    wanted = _with_options(warehouse, statement.options)
    is_running = _find_workers(context, warehouse) and compute.has_cluster
    grows = (
        is_running and wanted.workers > warehouse.workers and wanted.threads == warehouse.threads
    )
    if grows:
        compute.check_capacity(wanted)
    warehouse = context.lake.catalog.database.write(work)
    compute.stop_workers(warehouse, warehouse.workers)
    if grows:
        compute.resume(warehouse)
    return StatementResult()


def drop(
    context: TransactionContext, statement: st.DropWarehouse, params: Params
) -> StatementResult:
    context.check_autocommit("DROP WAREHOUSE")
    compute = context.connection_state.warehouse_executor
    if statement.if_exists and fold_case(statement.name) not in _all_warehouses(context.lake):
        return StatementResult()
    warehouse = _named(context.lake, statement.name)
    _find_workers(context, warehouse)
    # The catalog goes first, so that a query that starts the workers again then sees the drop.
    context.lake.catalog.database.write(lambda each: warehouses.remove(each, warehouse.name))
    compute.stop_workers(warehouse, 0, is_dropped=True)
    if fold_case(compute.name or "") == fold_case(warehouse.name):
        compute.name = None
    return StatementResult()


def use(context: TransactionContext, name: str | None) -> None:
    """Make the connection send its large jobs to the warehouse. With None, it runs them itself."""
    if name is not None:
        name = usable(context.lake, context.privileges, name).name
        require("ray")
    context.connection_state.warehouse_executor.name = name


def usable(lake: Lake, privileges: UserPrivileges | None, name: str) -> Warehouse:
    """Return the warehouse of that name, if the user has USAGE of it."""
    if privileges and not privileges.is_admin:  # no hint may reveal other warehouses
        found = _all_warehouses(lake).get(fold_case(name))
        if found is None or not _may_use(privileges, found):
            raise refusal(privileges, f'USAGE of a warehouse "{name}"')
        return found
    return _named(lake, name)


def _may_use(privileges: UserPrivileges | None, warehouse: Warehouse) -> bool:
    """Whether the user may use the warehouse. The lake's local owner (None) may use any."""
    return privileges is None or privileges.holds(Privilege.USAGE, warehouse.id)


def show(
    context: TransactionContext, statement: st.ShowWarehouses, params: Params
) -> StatementResult:
    columns = {
        "name": VARCHAR, "state": VARCHAR, "size": VARCHAR, "workers": BIGINT, "running": BIGINT,
        "threads": BIGINT, "auto_suspend": DOUBLE, "is_current": BOOLEAN,
    }  # fmt: skip
    running = _running_workers(context)
    current = fold_case(context.connection_state.warehouse_executor.name or "")
    rows = [
        (
            each.name, "running" if running[each.id] else "suspended", each.size, each.workers,
            running[each.id], each.threads, each.auto_suspend, key == current,
        )
        for key, each in _all_warehouses(context.lake).items()
        if _may_use(context.privileges, each)
    ]  # fmt: skip
    return report(context.engine, columns, rows)


def _find_workers(context: TransactionContext, warehouse: Warehouse) -> bool:
    """Join the Ray cluster if there is one, and return whether the warehouse is running.

    For a running warehouse, an unreachable cluster fails the statement before anything changes.
    """
    is_running = _running_workers(context)[warehouse.id] > 0
    context.connection_state.warehouse_executor.connect_to_cluster(must=is_running)
    return is_running


def _running_workers(context: TransactionContext) -> Counter[str]:
    """Return the number of running workers, by their warehouse's id."""
    context.connection_state.warehouse_executor.record_uptime()
    with context.lake.catalog.database.connect() as connection:
        uptimes = warehouses.uptimes_after(connection, time.time())
    return Counter(each.warehouse_id for each in uptimes)


def _all_warehouses(lake: Lake) -> dict[str, Warehouse]:
    """Return all warehouses, by their case-folded names."""
    with lake.catalog.database.connect() as connection:
        return warehouses.read(connection)


def _named(lake: Lake, name: str) -> Warehouse:
    with lake.catalog.database.connect() as connection:
        return warehouses.named(connection, name)


def _with_options(warehouse: Warehouse, options: st.Options) -> Warehouse:
    for name, value in options.items():
        if name not in _OPTIONS:
            raise ProgrammingError(
                f'Unknown warehouse option "{name}".{did_you_mean(name, _OPTIONS)} '
                f"The options are {', '.join(_OPTIONS)}."
            )
        warehouse = _with_option(warehouse, name, value)
    return warehouse


def _with_option(warehouse: Warehouse, name: str, value: Option) -> Warehouse:
    text = str(value).lower()
    if name == "size" and (size := text.replace("-", "")) in SIZES:
        return warehouse._replace(size=size)
    if name == "auto_suspend" and text.replace(".", "", 1).isdecimal():
        return warehouse._replace(auto_suspend=float(text))
    if name == "threads" and text.isdecimal() and 0 < int(text) <= _MAX_THREADS:
        return warehouse._replace(threads=int(text))
    raise ProgrammingError(f"{name} must be {_OPTIONS[name]}, not {value!r}.")
