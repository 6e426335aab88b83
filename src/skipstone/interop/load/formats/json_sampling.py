"""Finds the structure of all the rows of JSON files, without taking each row apart.

Most rows repeat the structure of the first ones. A regular expression that is made from those
recognizes such a row several times faster than DuckDB describes it, and also proves that it has no
key twice. Only the other rows are described, and need checking. If there are few rows, or the first
ones are irregular, all are described.

A *structure* says which kinds of value and which keys occur at each path in the rows.
"""

from __future__ import annotations

import json
import re
from typing import NamedTuple

from skipstone.engine.cursor import EngineCursor
from skipstone.interop.load.formats.json_structure import (
    ARRAY,
    BOOLEAN,
    FRACTION,
    INTEGER,
    NUMBERS,
    OBJECT,
    STRING,
    Structure,
    merged,
    structure_of,
    too_many_keys,
)
from skipstone.sql.codegen.json_numbers import (
    SHORT_NUMBER_PATTERN,
    STRING_PATTERN,
    has_long_number,
    may_have_inexact_number,
)
from skipstone.sql.quoting import literal

_SAMPLE_ROWS = 1024
_MAX_PATHS = 300  # with more, the expression outgrows RE2's memory for its fast matcher
_WITH_SHORT_NUMBERS = {
    STRING: STRING_PATTERN,
    BOOLEAN: "true|false",
    INTEGER: "-?[0-9]{1,15}",
    FRACTION: SHORT_NUMBER_PATTERN,
}
_WITH_LONG_NUMBERS = _WITH_SHORT_NUMBERS | {
    INTEGER: "-?[0-9]{1,19}",
    FRACTION: "-?[0-9][0-9.eE+-]*",
}


class RowProfile(NamedTuple):
    """The structure of the rows, and two items of FROM that have some of those rows as `json`.

    If any row has a fault in its keys or kinds, one of the `representative` rows has it too.
    `with_long_numbers` has every row with a number that a DOUBLE may not hold.
    """

    root: Structure
    representative: str
    with_long_numbers: str


def profile_rows(cursor: EngineCursor, values: str, file: str) -> RowProfile:
    """Read the column `json` of `values` to its end. `file` is for messages."""
    sample = f"(FROM {values} LIMIT {_SAMPLE_ROWS})"
    first, _ = structure_of(cursor, sample, file)
    if first.count < _SAMPLE_ROWS:
        return RowProfile(first, values, _with_long_numbers(values))
    if not _is_regular(first):
        return RowProfile(structure_of(cursor, values, file)[0], values, _with_long_numbers(values))
    has_long = bool(cursor.run(f"SELECT 1 FROM {sample} WHERE {has_long_number('json')} LIMIT 1"))
    pattern = _pattern(first, _WITH_LONG_NUMBERS if has_long else _WITH_SHORT_NUMBERS)
    is_known = f"regexp_full_match(json, {literal(pattern)})"
    unknown = f"(SELECT if({is_known}, NULL, json) AS json FROM {values})"
    others, known = structure_of(cursor, unknown, file)
    # The sample stands for all the rows like it, since maps are told by how rare their keys are.
    weight = max(known // _SAMPLE_ROWS, 1)
    for each in first.walk():
        each.count, each.objects = each.count * weight, each.objects * weight
    root = merged([first, others])
    if root.overflow:
        raise too_many_keys(file)
    if others.count:
        sample = f"(FROM {sample} UNION ALL FROM {values} WHERE NOT {is_known})"
    return RowProfile(root, sample, _with_long_numbers(values if has_long else sample))


def _with_long_numbers(values: str) -> str:
    """Return an item of FROM with the rows that may have a number that a DOUBLE changes."""
    return f"(FROM {values} WHERE {may_have_inexact_number('json')})"


def _is_regular(root: Structure) -> bool:
    """Whether the rows are objects with few paths, one kind at each, and keys that are names."""
    paths = list(root.walk())
    return (
        root.kinds == {OBJECT}
        and len(paths) <= _MAX_PATHS
        and all(
            (len(each.kinds) <= 1 or each.kinds == NUMBERS)
            and each.kinds <= {OBJECT, ARRAY, *_WITH_SHORT_NUMBERS}
            and not each.overflow
            and len(each.by_name()) == len(each.fields)
            and "" not in each.fields
            for each in paths
        )
    )


def _pattern(found: Structure, scalars: dict[str, str]) -> str:
    """Return a pattern for the values that add nothing to a structure, apart from null.

    Each key may be left out, but none may come twice or out of its order. The text is known to be
    JSON, so commas need no care.
    """

    def item(each: Structure) -> str:
        return rf"(?:null|{_pattern(each, scalars)})[\s,]*"

    if ARRAY in found.kinds:
        return rf"\[\s*(?:{item(found.items or Structure())})*\]"
    if OBJECT in found.kinds:
        fields = sorted(found.fields.items(), key=lambda field: field[1].position)
        members = (rf"(?:(?:{_spellings(key)})\s*:\s*{item(each)})?" for key, each in fields)
        return rf"\{{\s*{''.join(members)}\}}"
    return "|".join(scalars[kind] for kind in sorted(found.kinds)) or "null"


def _spellings(key: str) -> str:
    """Return a pattern for a key. Writers differ in whether they escape letters beyond ASCII."""
    spellings = {json.dumps(key), json.dumps(key, ensure_ascii=False)}
    return "|".join(map(re.escape, sorted(spellings)))
