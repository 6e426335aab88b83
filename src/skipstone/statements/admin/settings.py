"""The handler of SET, RESET and USE. A setting holds for one connection.

Skipstone has a few settings of its own, and ignores Hive's. One of DuckDB's is applied to all of
the connection's cursors if it is known to be safe. Any other may only be set to the value it has,
except that those in `ADVISORY` are accepted and have no effect.

The *session cursor* is the connection's long-lived DuckDB cursor, which holds its temporary
objects. Every new cursor repeats the SETs that have been applied.
"""

import re
from contextlib import suppress
from typing import TypeVar

from skipstone.cluster.warehouse_executor import Distribute
from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.engine.settings import (
    ADVISORY,
    ALIASES,
    CHANGEABLE,
    ERROR_POLICY,
    FIXED,
    HARMLESS_SINKS,
    LOG_SINKS,
)
from skipstone.errors import Error, NotSupportedError, ProgrammingError, did_you_mean
from skipstone.plan.access_path import UseIndexes
from skipstone.sql.ast_statements import Set
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.parser import hive
from skipstone.sql.quoting import identifier, literal
from skipstone.statements.admin import warehouses
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.results import StatementResult
from skipstone.store.config import size_in_bytes
from skipstone.store.memory_budget import MemoryBudget
from skipstone.store.protected_paths import checked_destination

Choice = TypeVar("Choice", UseIndexes, Distribute)

SKIPSTONE_SETTINGS = (
    "use_indexes",
    "direct_lookups",
    "query_history",
    "warehouse",
    "distribute",
    "steal_files",
    "tuning_share",
)
_CANONICAL_VALUES = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), "true"),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), "false"),
    "null": "",
}


def set_option(context: TransactionContext, statement: Set, params: Params) -> StatementResult:
    """Run SET, RESET or USE. Hive's settings are accepted, and have no effect."""
    name, context.connection_state.has_changed_settings = statement.name, True
    if statement.scope == "LOCAL":
        raise NotSupportedError("SET LOCAL is not supported: a setting outlasts its transaction.")
    if name == "use_indexes":
        context.planner_state.use_indexes = _choice(statement, UseIndexes.BY_COST)
    elif name == "direct_lookups":
        context.planner_state.direct_lookups = _is_on(statement)
    elif name == "query_history":
        context.query_log.is_on = _is_on(statement)
    elif name == "tuning_share":
        context.connection_state.tuning_share = _share(statement)
    elif name == "warehouse":
        warehouses.use(context, statement.value)
    elif name == "distribute":
        context.connection_state.warehouse_executor.distribute = _choice(statement, Distribute.AUTO)
    elif name == "steal_files":
        context.connection_state.warehouse_executor.steals_files = _is_on(statement)
    elif ALIASES.get(name, name) == "memory_limit":
        _set_memory_limit(context, statement)
    elif not name.startswith(hive.SETTINGS):
        with context.shadow_catalog.session_cursor(
            ""
        ) as session_cursor:  # USE needs to see the transaction's schemas
            if name in CHANGEABLE or _is_harmless_sink(statement):
                _apply_duckdb_setting(context, session_cursor, statement)
            else:
                _check_unchanged(session_cursor, statement)
    return StatementResult()


def _set_memory_limit(context: TransactionContext, statement: Set) -> None:
    """Divide a new limit as `connect` does. RESET returns to the limit that `connect` had."""
    budget, size = context.lake.storage.memory, statement.value
    if size is not None:
        with context.engine.session_cursor() as cursor:
            if statement.expression:
                [(_, size)] = cursor.evaluate([f"({statement.expression})"], None)
        is_unlimited = str(size).lower() in ("-1", "none", "null")
        budget = MemoryBudget.from_limit(
            None if is_unlimited else size_in_bytes("memory_limit", size)
        )
    context.engine.memory.set_limit(budget.engine_bytes)
    context.lake.shared.caches.allow(budget.cache_bytes)


def _is_harmless_sink(statement: Set) -> bool:
    """Whether the statement sends DuckDB's log to a destination that is allowed."""
    return statement.name in LOG_SINKS and (statement.value or "memory").lower() in HARMLESS_SINKS


def _apply_duckdb_setting(
    context: TransactionContext, session_cursor: EngineCursor, statement: Set
) -> None:
    """Apply one of DuckDB's settings to the connection.

    Every cursor repeats the statement, and must get the same value. So an expression that calls a
    function is evaluated once, here.
    """
    name, text, value = ALIASES.get(statement.name, statement.name), statement.text, statement.value
    is_folder = name == "temp_directory"
    if statement.expression and (is_folder or scan_names(statement.expression).calls):
        [(type_, value)] = session_cursor.evaluate([f"({statement.expression})"], None)
        constant = "NULL" if value is None else f"CAST({literal(value)} AS {type_})"
        text = f"SET {statement.scope} {identifier(name)} = {constant}"
    if is_folder and value:
        folder = checked_destination(value, only_adds=True)
        text = f"SET {statement.scope} {name} = {literal(folder)}"
    is_search_path = name in ("search_path", "schema")
    if is_search_path and context.connection_state.attached & set(
        re.findall(r"[^\s.,\"']+", fold_case(value or ""))
    ):
        raise NotSupportedError("An attached file cannot be on the search path. Name it in FROM.")
    context.engine.apply_setting(name, text, is_reset=statement.value is None)
    if name == ERROR_POLICY:
        policy = _current(session_cursor, name) or ""
        context.connection_state.forgives_mistakes = policy.upper().startswith("SYNTACTIC")
    if name == "warnings_as_errors":
        _check_new_cursors(context.engine, name)
    if not (is_search_path or is_folder):
        _keep_scopes_alike(context.engine, session_cursor, name)
    context.planner_state.reread_settings(session_cursor, is_search_path)


def _check_new_cursors(engine: Engine, name: str) -> None:
    """Undo the setting if no new cursor can be opened under it.

    Each new cursor repeats the earlier settings, and `warnings_as_errors` fails a deprecated one.
    """
    try:
        with engine.cursor():
            pass
    except Error as error:
        engine.apply_setting(name, f"RESET {name}", is_reset=True)
        raise NotSupportedError(f'"{name}" cannot be set just now. {error}') from None


def _keep_scopes_alike(engine: Engine, session_cursor: EngineCursor, name: str) -> None:
    """Give new cursors the value that the session cursor has, if theirs would differ.

    That happens where a SET GLOBAL leaves an earlier SESSION value in force on the session cursor.
    """
    own = _current(session_cursor, name)
    with engine.cursor() as cursor:
        is_alike = _current(cursor, name) == own
    if not is_alike and own is not None:
        engine.apply_setting(name, f"SET SESSION {identifier(name)} = {literal(own)}")


def _check_unchanged(session_cursor: EngineCursor, statement: Set) -> None:
    """Accept RESET, a SET of the value in force, or a well-typed value of an ADVISORY setting."""
    name, value = statement.name, statement.value
    try:
        current = _current(session_cursor, name)
    except ProgrammingError as error:
        if hint := did_you_mean(name, SKIPSTONE_SETTINGS):
            raise ProgrammingError(f'Unknown setting "{name}".{hint}') from error
        raise
    if value is None:
        return
    if statement.expression:
        [(_, value)] = session_cursor.evaluate([f"({statement.expression})"], None)
    if name in ADVISORY:
        session_cursor.run(f"SELECT cast_to_type(?, current_setting({literal(name)}))", [value])
    elif _comparable(value) != _comparable(current):
        raise NotSupportedError(
            f'The setting "{name}" cannot be changed from {literal(current or "")}. '
            + FIXED.get(name, "It is not known to work on a lake.")
        )


def _current(cursor: EngineCursor, name: str) -> str | None:
    query = f"SELECT CAST(current_setting({literal(name)}) AS VARCHAR)"
    value: str | None = cursor.run(query)[0][0]
    return value


def _comparable(value: str | None) -> object:
    """Return one form for equal values, such as `off` and `false`, or `16MiB` and `16.0 MiB`."""
    text = (value or "").lower()
    if text.endswith("b"):
        with suppress(ProgrammingError):
            return size_in_bytes("", text)
    return _CANONICAL_VALUES.get(text, text)


def _is_on(statement: Set) -> bool:
    if (value := (statement.value or "true").lower()) not in ("true", "false"):
        raise ProgrammingError(f"{statement.name} is true or false, not {statement.value}.")
    return value == "true"


def _share(statement: Set) -> float:
    with suppress(ValueError):
        if 0 <= (share := float(statement.value or 1)) <= 1:
            return share
    raise ProgrammingError(f"{statement.name} is a number from 0 to 1, not {statement.value}.")


def _choice(statement: Set, default: Choice) -> Choice:
    try:
        return default if statement.value is None else type(default)(statement.value.lower())
    except ValueError:
        *others, last = (literal(each.value) for each in type(default))
        raise ProgrammingError(
            f"{statement.name} is {', '.join(others)} or {last}, not {statement.value}."
        ) from None
