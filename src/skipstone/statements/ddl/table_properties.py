"""A table's properties, checked. Those of merging are fixed when it is created."""

from __future__ import annotations

import re
from typing import NamedTuple

from skipstone.errors import ProgrammingError, did_you_mean
from skipstone.model.schema.definitions import MergeEngine, Option
from skipstone.sql.ast_statements import Options
from skipstone.sql.parser.time_travel import seconds_in
from skipstone.table.upsert.merge_sql import FUNCTIONS

_CHANGEABLE = {
    "file_rows": "a whole number from 1 to 2,147,483,647",
    "write_only": "true or false",
    "retention": "a period, such as '7 days'",
}
ENGINE, SEQUENCE = "merge_engine", "sequence_field"
NONE = ""
"""The value by which a property of merging says that the table is to have none."""

_FUNCTION = re.compile(r"fields\.(.+)\.aggregate[-_]function", re.DOTALL)
_ALL = (*_CHANGEABLE, ENGINE, SEQUENCE, "fields.COLUMN.aggregate-function")


class MergeProperties(NamedTuple):
    """Columns are named as the user named them."""

    engine: MergeEngine | None
    sequence: str | None
    functions: dict[str, str]


def check_properties(given: Options) -> tuple[dict[str, Option], MergeProperties]:
    """Those that can be changed later, and the rest."""
    named: dict[str, Option] = {}
    for spelling, value in given.items():
        if (name := property_name(spelling)) in named:
            raise ProgrammingError(f'The property "{name}" is given twice.')
        named[name] = value
    named = {name: value for name, value in named.items() if name in _CHANGEABLE or value != NONE}
    functions = {
        match[1]: _one_of(f'aggregate function for column "{match[1]}":', value, FUNCTIONS)
        for name, value in named.items()
        if (match := _FUNCTION.fullmatch(name))
    }
    engine = None
    if ENGINE in named:
        engine = MergeEngine(_one_of("merge engine", named[ENGINE], tuple(MergeEngine)))
    sequence = str(named[SEQUENCE]) if SEQUENCE in named else None
    changeable = {name: _value(name, value) for name, value in named.items() if name in _CHANGEABLE}
    return changeable, MergeProperties(engine, sequence, functions)


def merge_properties(given: Options) -> dict[str, Option]:
    """Those that are fixed when a table is created, by their usual names."""
    named = {property_name(spelling): value for spelling, value in given.items()}
    return {name: value for name, value in named.items() if name not in _CHANGEABLE}


def function_property(column: str) -> str:
    return f"fields.{column}.aggregate-function"


def property_name(spelling: str) -> str:
    if match := _FUNCTION.fullmatch(spelling):
        return function_property(match[1])
    name = spelling.replace("-", "_").replace(".", "_")
    if name not in _ALL:
        raise ProgrammingError(
            f'Unknown table property "{spelling}".{did_you_mean(spelling, _ALL)} '
            f"The properties are {', '.join(_ALL)}."
        )
    return name


def _one_of(what: str, value: Option, choices: tuple[str, ...]) -> str:
    by_letters = {choice.replace("-", "_"): choice for choice in choices}
    if found := by_letters.get(str(value).lower().replace("-", "_")):
        return found
    raise ProgrammingError(
        f'Unknown {what} "{value}".{did_you_mean(str(value), choices)} '
        f"The choices are {', '.join(choices)}."
    )


def _value(name: str, value: Option) -> Option:
    text = str(value).lower()
    if name == "file_rows" and text.isdecimal() and 0 < int(text) < 2**31:
        return int(text)
    if name == "write_only" and text in ("true", "false"):
        return text == "true"
    if name == "retention" and isinstance(value, str):
        return seconds_in(value)
    raise ProgrammingError(f"{name} must be {_CHANGEABLE[name]}, not {value!r}.")
