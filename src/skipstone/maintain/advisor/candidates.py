"""An index or view that the advisor might propose, with its costs and savings.

Savings are in "work", the planner's measure of a scan: roughly its bytes, plus one for each row.
`SqlNames` writes the names in the advised statements.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from skipstone.common.identifiers import CATALOG, DEFAULT_SCHEMA, fold_case, new_id
from skipstone.engine.cursor import EngineCursor
from skipstone.maintain.advisor.workload import WorkloadQuery
from skipstone.model.schema.definitions import Table
from skipstone.model.state.name_resolution import Namespace
from skipstone.sql.quoting import identifier

_PLAIN = re.compile("[A-Za-z_][A-Za-z0-9_]*")
_LONGEST_NAME = 60


class Saving(NamedTuple):
    """A cheaper way to run part of a query: `work` replaces the `scans` at these positions.

    Attributes:
        is_lookup: Whether a direct lookup could then find the rows.
    """

    scans: tuple[int, ...]
    work: float
    is_lookup: bool = False


@dataclass(eq=False)
class Candidate:
    """An index or a materialized view that the advisor might propose.

    Attributes:
        table: The table whose budget it counts against.
        stem: A suggestion for its name.
        definition: The SQL that follows the name in its CREATE statement.
        maintenance_seconds: The time that it would have added to the recorded writes.
        first_key: For an index, whether it is a summary, and the id of its first key.
    """

    table: Table
    is_view: bool
    stem: str
    definition: str
    bytes: int
    maintenance_seconds: float
    first_key: tuple[bool, int] | None = None
    savings: dict[WorkloadQuery, list[Saving]] = field(default_factory=dict)

    @property
    def family(self) -> object:
        """What it has in common with the candidates that would fare alike.

        That is an index's table and first key. A view is a family by itself.
        """
        return (self.table.id, self.first_key) if self.first_key else self.definition

    @property
    def fingerprints(self) -> set[object]:
        """The keys of the recorded queries that it is expected to help."""
        return {query.recorded.key for query in self.savings}

    def add_saving(self, query: WorkloadQuery, saving: Saving) -> None:
        """Record the saving, if it is less work than the scans that it replaces."""
        if saving.work < (before := sum(query.scans[at].work for at in saving.scans)):
            if not self.is_view:  # an index leaves the joins and aggregates as they are
                saving = saving._replace(work=before - (before - saving.work) * query.scan_share)
            self.savings.setdefault(query, []).append(saving)


class SqlNames:
    """Writes names as a person would: quoted and qualified only where that is needed.

    Args:
        is_tuning: Whether new names get a prefix and a random ending, to stay out of users' way.
    """

    def __init__(self, cursor: EngineCursor, namespace: Namespace, is_tuning: bool) -> None:
        self.is_tuning = is_tuning
        listed = "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category <> 'unreserved'"
        self._keywords = {word for (word,) in cursor.run(listed)} | {"table", "if"}
        self._namespace = namespace
        definitions = namespace.definitions
        self._taken = {fold_case(each.name) for each in definitions.by_id.values()}
        self._taken |= {
            fold_case(view.index.name) for view in definitions.materialized if view.index
        }
        self._taken |= definitions.relation_names

    def quoted(self, name: str) -> str:
        is_plain = _PLAIN.fullmatch(name) and fold_case(name) not in self._keywords
        return name if is_plain else identifier(name)

    def quoted_list(self, names: Iterable[str]) -> str:
        return ", ".join(map(self.quoted, names))

    def relation(self, schema: str, name: str) -> str:
        """Return a name for a table or view that resolves to it in the namespace."""
        namespace = self._namespace
        is_clear = fold_case(schema) == DEFAULT_SCHEMA and set(namespace.search_path) <= {
            DEFAULT_SCHEMA
        }
        parts: tuple[str, ...] = (name,) if is_clear else (schema, name)
        parts = (CATALOG, schema, name) if namespace.is_temporary(parts) else parts
        return ".".join(map(self.quoted, parts))

    def unused(self, stem: str) -> str:
        """Return a new name, such as `by_day` or else `by_day_2`, and count it as taken."""
        stem = name = re.sub(r"\W+", "_", stem).strip("_")[:_LONGEST_NAME] or "advised"
        if self.is_tuning:
            stem = name = f"auto_{stem[: _LONGEST_NAME - 12]}_{new_id()[:6]}"
        copies = 1
        while fold_case(name) in self._taken:
            name = f"{stem}_{(copies := copies + 1)}"
        self._taken.add(fold_case(name))
        return name
