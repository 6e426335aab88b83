"""The run-time parameters that PostgreSQL's clients set and show.

Most only say how values are sent. Each of those has one value here, and may be set to nothing else.
The time zone and the search path are settings of the lake's connection.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from skipstone.server.postgres.sqlstates import INVALID_PARAMETER_VALUE, ProtocolError

VERSION = "15.0"
"""The version of PostgreSQL that clients are told, which decides what they ask of `pg_catalog`."""

READ_ONLY, TIMEOUT = "default_transaction_read_only", "statement_timeout"
OF_THE_LAKE = ("timezone", "search_path")
SPELLINGS = {"time zone": "timezone", "transaction isolation level": "transaction_isolation"}

_ON, _OFF = "on|true|yes|1", "off|false|no|0"
_DURATION = "([0-9]{1,10}) *(ms|s|min|h|)"
_SECONDS = {"": 0.001, "ms": 0.001, "s": 1, "min": 60, "h": 3600}
_ISOLATION = "repeatable read|read (un)?committed"


class _Parameter(NamedTuple):
    """A parameter. `accepts` is a pattern, and a value that it accepts is stored if `is_stored`."""

    name: str
    default: str
    accepts: str = "(?!)"
    is_stored: bool = False
    is_reported: bool = False


_PARAMETERS = {
    each.name.lower(): each
    for each in (
        _Parameter("application_name", "", ".{0,200}", is_stored=True, is_reported=True),
        _Parameter("bytea_output", "hex", "hex"),
        _Parameter("client_encoding", "UTF8", "'?(utf-?8|unicode|sql_ascii)'?", is_reported=True),
        _Parameter("client_min_messages", "notice", r"\w{1,9}", is_stored=True),
        _Parameter("DateStyle", "ISO, MDY", "iso(, ?[dmy]{3})?", is_reported=True),
        _Parameter("default_transaction_isolation", "repeatable read", _ISOLATION),
        _Parameter(READ_ONLY, "off", f"{_ON}|{_OFF}", is_stored=True, is_reported=True),
        _Parameter("extra_float_digits", "1", "-?[0-9]+"),
        _Parameter("in_hot_standby", "off", is_reported=True),
        _Parameter("integer_datetimes", "on", is_reported=True),
        _Parameter("IntervalStyle", "postgres", "postgres", is_reported=True),
        _Parameter("lock_timeout", "0", _DURATION),  # no statement waits for another's rows
        _Parameter("max_identifier_length", "1024"),
        _Parameter("max_index_keys", "32"),
        _Parameter("jit", "off", f"{_ON}|{_OFF}"),
        _Parameter("server_encoding", "UTF8", is_reported=True),
        _Parameter("server_version", VERSION, is_reported=True),
        _Parameter("server_version_num", "150000"),
        _Parameter("standard_conforming_strings", "on", _ON, is_reported=True),
        _Parameter(TIMEOUT, "0", _DURATION, is_stored=True),
        _Parameter("transaction_isolation", "repeatable read", _ISOLATION),
    )
}


def is_own(name: str) -> bool:
    """Whether a parameter, named in lower case, belongs to this front end and not to the lake."""
    return name in _PARAMETERS


class Settings:
    """One connection's parameters, by their names in lower case.

    Attributes:
        process_id: The number by which the client knows its connection.
        at_login: The values to which RESET returns.
        read_only: Whether a transaction is read-only unless its BEGIN says otherwise.
        timeout: The seconds after which a statement is cancelled, or 0.
    """

    def __init__(self) -> None:
        self.process_id = 0
        self.values = {name: each.default for name, each in _PARAMETERS.items()}
        self.at_login = dict(self.values)
        self.read_only, self.timeout = False, 0.0

    def set(self, name: str, value: str | None) -> None:
        """Change a parameter, or with None reset it. No name means all of them."""
        if not name:
            self.values = dict(self.at_login)
        elif value is None:
            self.values[name] = self.at_login[name]
        elif not re.fullmatch((found := _PARAMETERS[name]).accepts, value, re.IGNORECASE):
            raise ProtocolError(
                INVALID_PARAMETER_VALUE,
                f'"{found.name}" cannot be "{value[:80]}" here. It is "{self.values[name]}".',
            )
        elif found.is_stored:
            self.values[name] = value
        self.read_only = bool(re.fullmatch(_ON, self.values[READ_ONLY].lower()))
        self.values[READ_ONLY] = "on" if self.read_only else "off"
        [(number, unit), *_] = re.findall(_DURATION, self.values[TIMEOUT].lower())
        self.timeout = int(number) * _SECONDS[unit]

    @property
    def shows_warnings(self) -> bool:
        return self.values["client_min_messages"].lower() != "error"

    def reported(self) -> dict[str, str]:
        """Return the parameters of which a client is told unasked, by their proper names."""
        return {e.name: self.values[name] for name, e in _PARAMETERS.items() if e.is_reported}
