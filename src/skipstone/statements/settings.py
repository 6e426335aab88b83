"""SET, RESET and USE. They hold for one connection."""

from typing import TypeVar

from skipstone.cluster.compute import Distribute
from skipstone.engine.native import Params
from skipstone.errors import NotSupportedError, ProgrammingError, did_you_mean
from skipstone.plan.routing import UseIndexes
from skipstone.sql import hive
from skipstone.sql.quoting import literal
from skipstone.sql.statements import Set
from skipstone.statements import warehouses
from skipstone.statements.session import Outcome, Session

Choice = TypeVar("Choice", UseIndexes, Distribute)

OWN = ("use_indexes", "query_history", "warehouse", "distribute", "steal_files")
# Skipstone relies on these: to read its files and its log, to parse, or to stay off the network.
_FIXED = frozenset({
    "active_grammar_extensions", "allow_parser_override_extension", "arrow_lossless_conversion",
    "arrow_output_list_view", "arrow_output_version", "autoinstall_known_extensions",
    "autoload_known_extensions", "binary_as_string", "calendar", "current_dialect",
    "dialect_compatibility_mode", "disabled_filesystems", "enable_external_access",
    "errors_as_json", "lock_configuration", "preserve_identifier_case",
    "produce_arrow_string_view", "python_enable_replacements", "python_scan_all_frames",
})  # fmt: skip


def set_option(session: Session, statement: Set, params: Params) -> Outcome:
    name, session.workspace.has_settings = statement.name, True
    if name == "use_indexes":
        session.outlook.use_indexes = _choice(statement, UseIndexes.BY_COST)
    elif name == "query_history":
        session.query_log.is_on = _is_on(statement)
    elif name == "warehouse":
        warehouses.use(session, statement.value)
    elif name == "distribute":
        session.workspace.compute.distribute = _choice(statement, Distribute.AUTO)
    elif name == "steal_files":
        session.workspace.compute.steals_files = _is_on(statement)
    elif name in _FIXED:
        raise NotSupportedError(f'The setting "{name}" cannot be changed.')
    elif name.startswith(hive.SETTINGS):
        pass
    elif name != "preserve_insertion_order":  # the position of a row decides an upsert
        with session.mirrored.at_home("") as home:  # USE needs to see the transaction's schemas
            is_reset = statement.value is None or statement.value.lower() == "default"
            try:
                session.engine.apply_setting(name, statement.text, is_reset)
            except ProgrammingError as error:
                if hint := did_you_mean(name, OWN):
                    raise ProgrammingError(f'Unknown setting "{name}".{hint}') from error
                raise
            session.outlook.reread_settings(home, is_of_path=name in ("search_path", "schema"))
    return Outcome()


def _is_on(statement: Set) -> bool:
    if (value := (statement.value or "true").lower()) not in ("true", "false"):
        raise ProgrammingError(f"{statement.name} is true or false, not {statement.value}.")
    return value == "true"


def _choice(statement: Set, default: Choice) -> Choice:
    try:
        return default if statement.value is None else type(default)(statement.value.lower())
    except ValueError:
        *others, last = (literal(each.value) for each in type(default))
        raise ProgrammingError(
            f"{statement.name} is {', '.join(others)} or {last}, not {statement.value}."
        ) from None
