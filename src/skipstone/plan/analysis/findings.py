"""What the analysis of a statement is given, and what it finds besides the pieces."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from skipstone.common.identifiers import Name
from skipstone.model.schema.definitions import View
from skipstone.model.state.name_resolution import Namespace
from skipstone.plan.analysis.query_block_finder import Blocks
from skipstone.plan.analysis.table_refs import Join
from skipstone.plan.analysis.time_travel import Past
from skipstone.plan.analysis.view_hoisting import Binds
from skipstone.plan.expr.parameterize import Node

Parse = Callable[[str], Node | None]

HeldColumns = Callable[[Name], list[str] | None]
"""The columns of a temporary table, a data frame or a loan."""


@dataclass
class Findings:
    """What holds for the whole statement, its views included.

    `views` has those by id, each with whether its stored rows are read as a table's would be: they
    are if it `is_fresh`. With no `blocks`, none is looked for. `outside_reads` counts the items of
    FROM so far whose columns can change while the namespace stays the same, such as files.
    """

    namespace: Namespace
    parse: Parse
    is_file: Callable[[str], bool]
    is_pure: Callable[[str], bool]
    binds: Binds
    held_columns: HeldColumns
    past: Past
    is_fresh: Callable[[View], bool]
    blocks: Blocks | None
    views: dict[str, tuple[View, bool]] = field(default_factory=dict)
    table_functions: set[str] = field(default_factory=set)
    cte_names: set[str] = field(default_factory=set)
    outside_reads: int = 0
    joins: list[Join] = field(default_factory=list)
    reads_past: bool = False
    changes_names: bool = False
    describes: bool = False
    has_unknown_table: bool = False
    reads_only_lake: bool = True
    clock_words_are_free: bool = True
