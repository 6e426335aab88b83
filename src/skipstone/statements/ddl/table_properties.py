"""Parses and checks table properties, as in `WITH (retention = '7 days')`.

ALTER TABLE can change `file_rows`, `write_only`, `retention` and `auto_vacuum`. The *merge
properties*, which say how rows with one primary key are merged, are fixed when the table is
created.
"""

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
    "auto_vacuum": "true or false",
    "retention": "a period, such as '7 days'",
}
ENGINE, SEQUENCE = "merge_engine", "sequence_field"
NONE = ""
"""The value by which a merge property says that the table is to have none."""

_FUNCTION = re.compile(r"fields\.(.+)\.aggregate[-_]function", re.DOTALL)
_ALL = (*_CHANGEABLE, ENGINE, SEQUENCE, "fields.COLUMN.aggregate-function")


class MergeProperties(NamedTuple):
    """A table's merge properties, with columns still named as the user named them.

    Attributes:
        sequence: The column that orders the versions of a row.
        functions: The aggregate function for each column that has one.
    """

    engine: MergeEngine | None
    sequence: str | None
    functions: dict[str, str]


def check_properties(given: Options) -> tuple[dict[str, Option], MergeProperties]:
    """Check the properties. Return those that can be changed later, and the merge properties."""
    named: dict[str, Option] = {}
    for given_name, value in given.items():
        if (name := property_name(given_name)) in named:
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


def merge_engine_properties(given: Options) -> dict[str, Option]:
    """Return the merge properties among those given, by their canonical names, values unchecked."""
    named = {property_name(given_name): value for given_name, value in given.items()}
    return {name: value for name, value in named.items() if name not in _CHANGEABLE}


def function_property(column: str) -> str:
    return f"fields.{column}.aggregate-function"


def property_name(given_name: str) -> str:
    """Return a property's canonical name, as `merge_engine` for `merge-engine`, or raise."""
    if match := _FUNCTION.fullmatch(given_name):
        return function_property(match[1])
    name = given_name.replace("-", "_").replace(".", "_")
    if name not in _ALL:
        raise ProgrammingError(
            f'Unknown table property "{given_name}".{did_you_mean(given_name, _ALL)} '
            f"The properties are {', '.join(_ALL)}."
        )
    return name


def _one_of(what: str, value: Option, choices: tuple[str, ...]) -> str:
    """Return the choice that the value names, ignoring case, and taking `-` for `_`."""
    by_normal_form = {choice.replace("-", "_"): choice for choice in choices}
    if found := by_normal_form.get(str(value).lower().replace("-", "_")):
        return found
    raise ProgrammingError(
        f'Unknown {what} "{value}".{did_you_mean(str(value), choices)} '
        f"The choices are {', '.join(choices)}."
    )


def _value(name: str, value: Option) -> Option:
    text = str(value).lower()
    if name == "file_rows" and text.isdecimal() and 0 < int(text) < 2**31:
        return int(text)
    if name in ("write_only", "auto_vacuum") and text in ("true", "false"):
        return text == "true"
    if name == "retention" and isinstance(value, str):
        return seconds_in(value)
    raise ProgrammingError(f"{name} must be {_CHANGEABLE[name]}, not {value!r}.")
