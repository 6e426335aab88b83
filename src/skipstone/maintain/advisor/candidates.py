"""What the advisor may propose, and how it names that."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from skipstone.common.identifiers import CATALOG, DEFAULT_SCHEMA, fold_case
from skipstone.engine.cursor import EngineCursor
from skipstone.maintain.advisor.workload import WorkloadQuery
from skipstone.model.schema.definitions import Table
from skipstone.model.state.name_resolution import Namespace
from skipstone.sql.quoting import identifier

_PLAIN = re.compile("[A-Za-z_][A-Za-z0-9_]*")
_LONGEST_NAME = 60


class Saving(NamedTuple):
    """The `work` that takes the place of those reads of a demand, by their positions."""

    reads: tuple[int, ...]
    work: float


@dataclass(eq=False)
class Candidate:
    """An index of the `table`, or a view that counts against its budget.

    Its statement has a name, of which it suggests the `stem`, and then the `definition`. `upkeep`
    is the time, in seconds, that it would have added to the recorded writes.
    """

    table: Table
    is_view: bool
    stem: str
    definition: str
    bytes: int
    compactor: float
    savings: dict[WorkloadQuery, list[Saving]] = field(default_factory=dict)

    def saves(self, demand: WorkloadQuery, saving: Saving) -> None:
        if saving.work < sum(demand.reads[at].work for at in saving.reads):
            self.savings.setdefault(demand, []).append(saving)


class Names:
    """Names as a person would write them, with quotes only where they are needed."""

    def __init__(self, cursor: EngineCursor, namespace: Namespace) -> None:
        listed = "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category <> 'unreserved'"
        self._keywords = {word for (word,) in cursor.run(listed)} | {"table", "if"}
        self._namespace = namespace
        definitions = namespace.definitions
        self._taken = {fold_case(each.name) for each in definitions.by_id.values()}
        self._taken |= {
            fold_case(view.index.name) for view in definitions.materialized if view.index
        }
        self._taken |= definitions.relation_names

    def one(self, name: str) -> str:
        is_plain = _PLAIN.fullmatch(name) and fold_case(name) not in self._keywords
        return name if is_plain else identifier(name)

    def several(self, names: Iterable[str]) -> str:
        return ", ".join(map(self.one, names))

    def relation(self, schema: str, name: str) -> str:
        namespace = self._namespace
        is_clear = fold_case(schema) == DEFAULT_SCHEMA and set(namespace.search_path) <= {
            DEFAULT_SCHEMA
        }
        parts: tuple[str, ...] = (name,) if is_clear else (schema, name)
        parts = (CATALOG, schema, name) if namespace.is_temporary(parts) else parts
        return ".".join(map(self.one, parts))

    def new(self, stem: str) -> str:
        stem = name = re.sub(r"\W+", "_", stem).strip("_")[:_LONGEST_NAME] or "advised"
        copies = 1
        while fold_case(name) in self._taken:
            name = f"{stem}_{(copies := copies + 1)}"
        self._taken.add(fold_case(name))
        return name
