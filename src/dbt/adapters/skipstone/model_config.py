"""A model's keys, partitions, order and indexes, from its config to SQL.

Names are quoted and values are escaped. Only an index's `expressions` are SQL.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from dbt_common.exceptions import DbtConfigError

from skipstone.sql.quoting import identifier, identifiers, literal

_INDEX_FIELDS = ("columns", "expressions", "type", "unique", "include", "properties")


def table_clauses(config: Mapping[str, Any], contract_key: Sequence[str] = ()) -> str:
    """Return what stands between a table's name and `AS`.

    Args:
        contract_key: The columns of the primary key that the model's contract has, if any.
    """
    key = _texts(config, "primary_key") or list(contract_key)
    if contract_key and [each.lower() for each in key] != [each.lower() for each in contract_key]:
        raise DbtConfigError("The config's primary_key differs from that of the contract.")
    return _clauses([], key, config)


def create_table_sql(table: str, types: Mapping[str, str], config: Mapping[str, Any]) -> str:
    """Return the statement that replaces a table with an empty one, of these columns."""
    columns = [f"{identifier(name)} {type_}" for name, type_ in types.items()]
    clauses = _clauses(columns, _texts(config, "primary_key"), config)
    return f"CREATE OR REPLACE TABLE {table} {clauses}"


def _clauses(columns: Sequence[str], key: Sequence[str], config: Mapping[str, Any]) -> str:
    elements = [*columns, f"PRIMARY KEY ({identifiers(key)})"] if key else columns
    partitions = ", ".join(map(_partition_field, _texts(config, "partition_by")))
    clauses = [
        f"({', '.join(elements)})" if elements else "",
        f"PARTITIONED BY ({partitions})" if partitions else "",
        cluster_clause(config),
        _properties_clause(config),
    ]
    return " ".join(filter(None, clauses))


def cluster_clause(config: Mapping[str, Any]) -> str:
    columns = _texts(config, "cluster_by")
    return f"CLUSTER BY ({identifiers(columns)})" if columns else ""


@dataclass(frozen=True)
class Index:
    """One of a config's `indexes`.

    Attributes:
        name: Ends in a hash of the definition, so an index that is changed is a new one.
        definition: What follows the table's name in CREATE INDEX.
    """

    name: str
    definition: str
    unique: bool

    @classmethod
    def parse(cls, entry: object) -> Self:
        if not isinstance(entry, Mapping) or not set(entry) <= set(_INDEX_FIELDS):
            raise DbtConfigError(
                f"An index is a mapping with some of {', '.join(_INDEX_FIELDS)}, not {entry!r}."
            )
        columns, expressions = _texts(entry, "columns"), _texts(entry, "expressions")
        keys = [*map(identifier, columns), *(f"({each})" for each in expressions)]
        kind, unique = entry.get("type", "sorted"), entry.get("unique", False)
        if not keys:
            raise DbtConfigError(f"An index needs columns or expressions: {entry!r}.")
        if not isinstance(kind, str) or not isinstance(unique, bool):
            raise DbtConfigError(f"An index's type is a name, and unique is a boolean: {entry!r}.")
        included = _texts(entry, "include")
        parts = [
            f"USING {identifier(kind)} ({', '.join(keys)})",
            f"INCLUDE ({identifiers(included)})" if included else "",
            _properties_clause(entry),
        ]
        definition = " ".join(filter(None, parts))
        digest = hashlib.sha256(f"{unique} {definition}".encode()).hexdigest()[:8]
        words = "_".join(re.findall(r"\w+", " ".join(columns + expressions)))[:40]
        return cls(f"dbt_{words}_{digest}", definition, unique)

    def create_sql(self, table: str) -> str:
        unique = "UNIQUE " if self.unique else ""
        return f"CREATE {unique}INDEX {identifier(self.name)} ON {table} {self.definition}"


def indexes(entries: object) -> dict[str, Index]:
    """Return a config's `indexes` by name."""
    if not isinstance(entries, list | tuple):
        raise DbtConfigError(f"indexes is a list, not {entries!r}.")
    return {index.name: index for index in map(Index.parse, entries)}


def is_from_config(index_name: str) -> bool:
    """Whether the index was made for a config, and not by hand."""
    return bool(re.fullmatch(r"dbt_\w*_[0-9a-f]{8}", index_name))


def _texts(config: Mapping[str, Any], name: str) -> list[str]:
    """Return a setting that is one string or a list of them."""
    value = config.get(name) or []
    values = [value] if isinstance(value, str) else value
    if not isinstance(values, list | tuple) or not all(isinstance(each, str) for each in values):
        raise DbtConfigError(f"{name} is a string or a list of strings, not {value!r}.")
    return list(values)


def _partition_field(text: str) -> str:
    period = re.fullmatch(r"(?is)(year|month|day|hour)\((.+)\)", text)
    return f"{period[1]}({identifier(period[2].strip())})" if period else identifier(text)


def _properties_clause(config: Mapping[str, Any]) -> str:
    properties = config.get("properties") or {}
    if not isinstance(properties, Mapping) or not all(
        isinstance(value, str | int | float) for value in properties.values()
    ):
        raise DbtConfigError(f"properties maps names to single values, unlike {properties!r}.")
    pairs = [f"{literal(str(name))} = {literal(properties[name])}" for name in sorted(properties)]
    return f"WITH ({', '.join(pairs)})" if pairs else ""
