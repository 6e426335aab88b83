"""Chooses the layout that a table reference reads: the one with the fewest bytes after skipping."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

from skipstone.model.schema.definitions import Table
from skipstone.model.state.cube import CubeSet
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import Snapshot, TableData
from skipstone.plan.analysis.plan_cache import ScanRequest
from skipstone.plan.pruning.index_pruning import IndexPruner, IndexPruningStats, SummarySource
from skipstone.plan.pruning.pruning_predicates import PruningCondition
from skipstone.plan.pruning.zone_pruning import LoadManifest, RowGroupSelection, select

FILE_COST = 32 << 10
"""Opening a file takes about as long as reading this many bytes."""

_ROW_COST = 0.25  # a well-compressed column still takes time to decode
_PAGE_ROWS = 2048
_COPY_MARGIN = 0.9


class UseIndexes(Enum):
    NEVER = "false"
    BY_COST = "true"
    ALWAYS = "always"


@dataclass
class LayoutOption:
    """One way to read a reference: a layout's cubes, and for a copy the table's rows after them."""

    layout: Layout
    cubes: CubeSet
    tail: CubeSet
    selections: list[RowGroupSelection] = field(default_factory=list)
    cost: float = 0
    is_costed: bool = False
    verdict: str = ""

    @property
    def rows_total(self) -> int:
        watermark = self.cubes.end_row
        covered = sum(cube.ids_below(watermark) for cube in self.tail.cubes)
        return self.cubes.rows + self.tail.rows - covered


@dataclass
class AccessPath:
    """A loser has a `verdict` if something other than its cost ruled it out.

    `notes` are for EXPLAIN, each with a label. That of a view's store `stands_for` a table.
    """

    use: ScanRequest
    table_data: TableData
    condition: PruningCondition | None
    chosen: LayoutOption
    losers: list[LayoutOption]
    reason: str
    removed: IndexPruningStats | None = None
    notes: list[tuple[str, str]] = field(default_factory=list)
    stands_for: Table | None = None

    @property
    def cost(self) -> float:
        return (
            self.chosen.cost
            if self.chosen.is_costed
            else _cost(self.chosen, self.use, self.condition)
        )

    @property
    def sources(self) -> dict[str, str]:
        """The names of the layout, and of the summaries that were asked, by their ids."""
        layout, removed = self.chosen.layout, self.removed
        return {layout.id: layout.name, **(removed.asked if removed else {})}

    @property
    def files(self) -> int:
        return sum(len(each.file_numbers()) for each in self.chosen.selections)


_NO_TAIL = CubeSet()


def access_path(
    use: ScanRequest,
    condition: PruningCondition | None,
    snapshot: Snapshot,
    load: LoadManifest,
    mode: UseIndexes,
    summaries: SummarySource | None = None,
) -> AccessPath:
    snapshot = use.past or snapshot
    table_data = snapshot.table_data(use.table)
    own_layout, *copy_layouts = snapshot.definitions.layouts(use.table)
    own = LayoutOption(own_layout, table_data.own, _NO_TAIL)
    copies = []
    for layout in copy_layouts:
        cubes = table_data.cubes(layout.id)
        copies.append(LayoutOption(layout, cubes, own.cubes.tail(cubes.end_row)))

    if reason := _why_no_copy(use, condition, mode):
        eligible = []
    else:
        eligible = [copy for copy in copies if _is_eligible(copy, use)]
    for candidate in (own, *eligible):
        _prune(candidate, condition, load, sampled=bool(eligible))
        if eligible:
            candidate.cost, candidate.is_costed = _cost(candidate, use, condition), True

    removed = None
    if condition and summaries and (indexes := snapshot.definitions.summaries(use.table)):
        pruner = IndexPruner(condition, indexes, table_data.summaries, summaries)
        if pruner.has_questions:
            _sift(pruner, own, eligible, use, condition, load, mode)
            removed = pruner.removed

    chosen = own
    if eligible:
        chosen, reason = _choose(own, eligible, condition, mode)
    if any(selection.scale > 1 for selection in chosen.selections):
        _prune(chosen, condition, load, sampled=False)
    losers = [candidate for candidate in (own, *copies) if candidate is not chosen]
    reason = reason or "no other layout can serve it"
    return AccessPath(use, table_data, condition, chosen, losers, reason, removed)


def _sift(
    pruner: IndexPruner,
    own: LayoutOption,
    copies: list[LayoutOption],
    use: ScanRequest,
    condition: PruningCondition,
    load: LoadManifest,
    mode: UseIndexes,
) -> None:
    """Summaries are of the table's own cubes. They can save at most what the best layout costs."""
    if any(selection.scale > 1 for selection in own.selections):
        _prune(own, condition, load, sampled=False)
    best = min([_cost(own, use, condition), *(copy.cost for copy in copies)])
    own.selections = pruner.sift(own.selections, None if mode is UseIndexes.ALWAYS else best / 2)
    own.cost = _cost(own, use, condition) if copies else 0


def _why_no_copy(use: ScanRequest, condition: PruningCondition | None, mode: UseIndexes) -> str:
    if mode is UseIndexes.NEVER:
        return "use_indexes is false"
    if use.keeps_order:
        return "the query needs the table's own rows in their order"
    if condition is None and mode is not UseIndexes.ALWAYS:
        return "no condition can skip anything"
    return ""


def _is_eligible(copy: LayoutOption, use: ScanRequest) -> bool:
    if not copy.layout.column_ids.issuperset(use.column_ids):
        missing = (each.name for each in use.columns if each.id not in copy.layout.column_ids)
        copy.verdict = f"lacks {', '.join(missing)}"
    elif not copy.cubes.cubes:
        copy.verdict = "covers no rows yet"
    return not copy.verdict


def _prune(
    candidate: LayoutOption, condition: PruningCondition | None, load: LoadManifest, sampled: bool
) -> None:
    candidate.selections = select(candidate.cubes, condition, load, sampled=sampled)
    if candidate.tail.cubes:
        watermark = candidate.cubes.end_row
        candidate.selections += select(candidate.tail, condition, load, watermark, sampled)


def _cost(candidate: LayoutOption, use: ScanRequest, condition: PruningCondition | None) -> float:
    is_ordered = _is_ordered_for(candidate.layout, condition)
    return cost_of(candidate.selections, use, candidate.layout.id if is_ordered else "")


def cost_of(
    selections: Sequence[RowGroupSelection], use: ScanRequest, ordered_id: str = ""
) -> float:
    """In bytes. The layout with `ordered_id` has its rows in an order that suits the condition."""
    cost = 0.0
    for selection in selections:
        rows, blocks = selection.rows(), len(selection.blocks)
        size = selection.bytes(use.column_ids) + rows * _ROW_COST
        if selection.cube.layout_id == ordered_id and rows > blocks * _PAGE_ROWS:
            # The page index skips about half of the first block and half of the last.
            size -= size / blocks * min(blocks, 2) / 2
        files = len(selection.file_numbers())
        cost += (size + max(files, 1) * FILE_COST) * selection.scale
    return cost


def work_of(access_path: AccessPath) -> float:
    """To compare a view with its tables: rows also take work once they are read."""
    logged = access_path.table_data.log.rows * (1 + len(access_path.use.columns))
    return work_for(access_path.chosen.selections, access_path.cost) + logged


def work_for(selections: Sequence[RowGroupSelection], cost: float) -> float:
    return max(0, cost - FILE_COST) + sum(each.rows() for each in selections)


def _is_ordered_for(layout: Layout, condition: PruningCondition | None) -> bool:
    keys = layout.keys[:1] if layout.kind == "sorted" else layout.keys
    return condition is not None and any(key.column_id in condition.column_ids for key in keys)


def _choose(
    own: LayoutOption,
    copies: list[LayoutOption],
    condition: PruningCondition | None,
    mode: UseIndexes,
) -> tuple[LayoutOption, str]:
    if mode is UseIndexes.ALWAYS:
        best = min(copies, key=lambda c: (c.cost, not _is_ordered_for(c.layout, condition)))
        return best, "use_indexes is 'always', and it is the cheapest copy"
    # The table gives its rows in the order of writing, so a copy must earn its place.
    for copy in copies:
        rows = sum(selection.rows() * selection.scale for selection in copy.selections)
        if rows >= copy.rows_total * _COPY_MARGIN and not _is_ordered_for(copy.layout, condition):
            copy.verdict = "skips next to nothing"
    best = min((copy for copy in copies if not copy.verdict), key=lambda c: c.cost, default=own)
    if best.cost < own.cost * _COPY_MARGIN:
        return best, "it has the least to read"
    return own, "no copy has clearly less to read"
