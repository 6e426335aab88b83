"""Writes the SQL that takes a JSON value apart into the lists, structs and maps of a column.

For a column of an existing table, the innermost values come out as text, which the loader then
checks as it checks CSV. The JSON may have *marked* numbers, which sql/codegen/json_numbers.py has
disguised as strings to keep their digits.

Here `json` is SQL for the value, and `found` describes the kinds and keys that the rows have there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from skipstone.common.identifiers import fold_case
from skipstone.errors import NotSupportedError
from skipstone.interop.load.formats.json_structure import (
    ARRAY,
    BOOLEAN,
    FRACTION,
    INTEGER,
    MIXED,
    NUMBERS,
    OBJECT,
    STRING,
    Structure,
)
from skipstone.model.values.types import SqlType
from skipstone.sql.codegen.json_numbers import MARK, unmarked
from skipstone.sql.quoting import literal, literal_list

# DuckDB binds the body of a lambda twice, so each lambda inside another doubles the planning.
_LAMBDAS_FOR_STRUCTS, _MAX_LAMBDAS = 2, 9
_MAX_NEW_FIELDS = 1000  # checking a struct against another takes quadratic time


class Extraction(NamedTuple):
    """The SQL that makes one value from JSON.

    Attributes:
        value: Right for every row in which `error` is NULL.
        error: SQL for the reason why a row cannot be taken apart, if any can fail.
        fields: How many columns and struct fields the value has.
        needs_digits: Whether the numbers must be marked, to keep their spelling.
    """

    value: str
    error: str | None = None
    fields: int = 1
    needs_digits: bool = False


def extract(json: str, found: Structure, target: SqlType | None, depth: int = 0) -> Extraction:
    """Return the extraction of JSON with this structure, for a column of the type `target`.

    With no target, the value gets the type that the structure shows. `depth` counts the lambdas
    around the SQL.
    """
    kinds = found.kinds
    if depth >= _MAX_LAMBDAS and kinds & {ARRAY, OBJECT}:
        return as_text(json, found) if target and target.text != "JSON" else as_json(json, found)
    is_vector = kinds == {ARRAY} and found.items and FRACTION in found.items.kinds <= NUMBERS
    if is_vector and (target is None or _holds_doubles(target)):
        return Extraction(_doubles(json))
    if target is None:
        if kinds == {ARRAY}:
            return _list(json, found, None, depth)
        if kinds == {OBJECT} and found.is_map:
            return _map(json, found, None, depth)
        if kinds == {OBJECT} and "" not in found.fields:  # a field must have a name
            return _struct(json, found, None, depth)
        if kinds <= {STRING}:  # or only nulls: text takes any later value
            return as_text(json, found)
        if kinds in ({BOOLEAN}, {INTEGER}, {FRACTION}, NUMBERS):
            type_ = FRACTION if FRACTION in kinds else next(iter(kinds))
            return Extraction(f"CAST({as_text(json, found).value} AS {type_})")
        return as_json(json, found)
    if target.text == "JSON" or target.id == "variant":
        return as_json(json, found)
    if not target.children:
        return as_text(json, found, is_rounded=target.id in ("float", "double"))
    takers = {"list": _list, "array": _list, "struct": _struct, "map": _map}
    if target.id not in takers:  # a union, as {tag: value}
        return as_json(json, found)
    wanted = ARRAY if target.id in ("list", "array") else OBJECT
    taken = takers[target.id](json, found, target, depth)
    if kinds <= {wanted}:
        return taken
    cause = literal(f"{target.text} cannot hold a value that is not an {wanted.lower()}")
    other = f"if(json_type({json}) NOT IN ('{wanted}', 'NULL'), {cause}, NULL)"
    return taken._replace(error=first_of([other, taken.error]))


def as_json(json: str, found: Structure) -> Extraction:
    value = f"CAST(nullif({unmarked(json)}, 'null') AS JSON)"
    return Extraction(value, needs_digits=has_numbers(found))


def as_text(json: str, found: Structure, is_rounded: bool = False) -> Extraction:
    """Return the extraction as text. `is_rounded` says that numbers may lose their spelling."""
    if found.kinds <= {STRING, BOOLEAN}:
        value = f"({json} ->> '$')"
    elif found.kinds <= {STRING, BOOLEAN, *NUMBERS}:
        value = f"replace({json} ->> '$', '{MARK}', '')"
    else:
        value = unquoted(f"nullif({unmarked(json)}, 'null')")
    return Extraction(value, needs_digits=has_numbers(found) and not is_rounded)


def unquoted(json: str) -> str:
    """Return SQL for the text of a JSON string, or for any other value as it is spelled."""
    return f"""if(starts_with({json}, '"'), {json} ->> '$', CAST({json} AS VARCHAR))"""


def has_numbers(found: Structure) -> bool:
    return any(each.kinds & {*NUMBERS, MIXED} for each in found.walk())


def first_of(errors: Sequence[str | None]) -> str | None:
    """Return SQL for the first of these errors that is not NULL, or None if there are none."""
    return f"coalesce({', '.join(filter(None, errors))})" if any(errors) else None


class Members:
    """The members of the JSON objects at one position.

    `listed` is the SQL for a list of all their values, which parses each object only once.
    """

    def __init__(self, json: str, found: Structure) -> None:
        self.by_name, self._json = found.by_name(), json
        self._places = {key: at for at, key in enumerate(found.fields, 1)}
        self.listed = f"json_extract({json}, {literal_list(map(_pointer, found.fields or '_'))})"

    def value(self, listed: str | None, keys: Sequence[str]) -> str:
        """Return SQL for the value under any of these spellings of a key.

        `listed` is the name of the list of all values, if the query has made that.
        """
        values = [
            f"{listed}[{self._places[key]}]"
            if listed
            else f"json_extract({self._json}, {literal(_pointer(key))})"
            for key in keys
        ] or ["CAST(NULL AS JSON)"]
        return values[0] if len(values) == 1 else f"coalesce({', '.join(values)})"

    @property
    def error(self) -> str:
        """SQL for a message if the object has two keys that are the same name."""
        names = {key: keys[0] for keys, _ in self.by_name.values() for key in keys[1:]}
        keys = f"json_keys({self._json})"
        if names:
            whens = " ".join(f"WHEN {literal(k)} THEN {literal(n)}" for k, n in names.items())
            keys = f"list_transform({keys}, lambda key: CASE key {whens} ELSE key END)"
        return _repeated(keys)


def _pointer(key: str) -> str:
    """Return the JSON Pointer for a key."""
    return "/" + key.replace("~", "~0").replace("/", "~1")


def _repeated(keys: str) -> str:
    """Return SQL for a message if the list `keys` has one twice, and otherwise for NULL."""
    twice = f"list_filter({keys}, lambda key, place: list_position({keys}, key) < place)[1]"
    cause = f"""'An object has the key "' || {twice} || '" twice, in the same or another case'"""
    return f"if(len({keys}) > list_unique({keys}), {cause}, NULL)"


def _each(items: str, name: str, body: str) -> str:
    return f"list_transform({items}, lambda {name}: {body})"


def _any_error(items: str, name: str, error: str | None) -> str | None:
    return error and f"list_any_value({_each(items, name, error)})"


def _holds_doubles(type_: SqlType) -> bool:
    return type_.id in ("list", "array") and type_.children[0][1].id == "double"


def _doubles(json: str) -> str:
    """Return SQL for a list of numbers. Embeddings are long, and one cast parses each only once."""
    return f"CAST(CAST(replace({json}, '{MARK}', '') AS JSON) AS DOUBLE[])"


def _list(json: str, found: Structure, target: SqlType | None, depth: int) -> Extraction:
    name, items = f"item_{depth}", f"json_extract({json}, '$[*]')"
    item = extract(name, found.items or Structure(), target and target.children[0][1], depth + 1)
    value = f"if(starts_with({json}, '['), {_each(items, name, item.value)}, NULL)"
    return item._replace(value=value, error=_any_error(items, name, item.error))


def _map(json: str, found: Structure, target: SqlType | None, depth: int) -> Extraction:
    name, items, keys = f"item_{depth}", f"json_extract({json}, '$.*')", f"json_keys({json})"
    item = extract(name, found.values(), target and target.children[1][1], depth + 1)
    value = f"if(starts_with({json}, '{{'), map({keys}, {_each(items, name, item.value)}), NULL)"
    error = first_of([_repeated(keys), _any_error(items, name, item.error)])
    return item._replace(value=value, error=error)


def _struct(json: str, found: Structure, target: SqlType | None, depth: int) -> Extraction:
    """Return the extraction of a struct: the target's fields, then those only the files have."""
    members = Members(json, found)
    name = f"members_{depth}" if depth < _LAMBDAS_FOR_STRUCTS and len(found.fields) > 1 else None
    types: dict[str, SqlType | None] = dict(target.children if target else ())
    known = {"", *map(fold_case, types)}
    types |= {keys[0]: None for key, (keys, _) in members.by_name.items() if key not in known}
    if target and (found.overflow or len(types) - len(target.children) > _MAX_NEW_FIELDS):
        raise NotSupportedError(
            f"The objects for {target.text} have over {_MAX_NEW_FIELDS:,} keys that it lacks. "
            "Load them into a MAP or JSON column."
        )
    fields = {}
    for field, type_ in types.items():
        keys, values = members.by_name.get(fold_case(field), ([], Structure()))
        fields[field] = extract(members.value(name, keys), values, type_, depth + bool(name))
    packed = ", ".join(f"{literal(field)}: {each.value}" for field, each in fields.items())
    value, inner = f"{{{packed}}}", first_of([each.error for each in fields.values()])
    if name:
        once = f"[{members.listed}]"
        value, inner = f"{_each(once, name, value)}[1]", _any_error(once, name, inner)
    value, errors = f"if(starts_with({json}, '{{'), {value}, NULL)", [members.error, inner]
    if "" in found.fields:
        cause = "'A struct has no field for an empty key'"
        errors.append(f"if(list_contains(json_keys({json}), ''), {cause}, NULL)")
    count = sum(each.fields for each in fields.values())
    return Extraction(value, first_of(errors), count, any(f.needs_digits for f in fields.values()))
