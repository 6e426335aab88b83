"""Access path selection: chooses whether a table reference reads the table or one of its copies.

Each layout that has the needed columns is pruned, and costed by what is left. A copy holds the rows
whose ids are below its *watermark*, and the newer ones (the *tail*) are read from the table's own
cubes. So all layouts give the same rows, and the choice only affects speed and the order of the
rows.

Costs are in bytes. Three blocks in one file, with 100,000 rows and 400,000 bytes in the needed
columns, cost 400,000 + 100,000 * 0.25 + 32,768 for the file.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from skipstone.model.schema.definitions import Table
from skipstone.model.state.cube import CubeSet
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import Snapshot, TableData
from skipstone.plan.analysis.analyzed_query import ScanRequest
from skipstone.plan.pruning.index_pruning import IndexPruner, IndexPruningStats, SummarySource
from skipstone.plan.pruning.pruning_predicates import PruningCondition
from skipstone.plan.pruning.zone_pruning import LoadManifest, RowGroupSelection, select_blocks

FILE_COST = 32 << 10
"""Opening a file takes about as long as reading this many bytes."""

_ROW_COST = 0.25  # a well-compressed column still takes time to decode
# In blocks that average no more rows than this, the page index is taken to save nothing.
_PAGE_ROWS = 2048
_CACHED_SHARE = 0.4  # of its cost, what a layout takes if it is in the scan cache
_COPY_MARGIN = 0.9  # a copy must cost less than this share of the table's cost


Damage = Mapping[str, int]
"""The cubes in which damage has been found, by id. The findings are numbered from 1, in turn."""


class UseIndexes(Enum):
    """The values of the setting `use_indexes`."""

    NEVER = "false"
    BY_COST = "true"
    ALWAYS = "always"


@dataclass
class LayoutOption:
    """One layout that a table reference could be read from.

    Attributes:
        cubes: The layout's cubes.
        tail: For a copy, the table's own cubes that have rows at or above the copy's watermark.
        selections: The blocks of both that are left after pruning.
        is_costed: Whether `cost` was worked out. It is not if there was nothing to compare.
        rejection: Why the layout was ruled out, if that was not for its cost.
    """

    layout: Layout
    cubes: CubeSet
    tail: CubeSet
    selections: list[RowGroupSelection] = field(default_factory=list)
    cost: float = 0
    is_costed: bool = False
    rejection: str = ""

    @property
    def rows_total(self) -> int:
        """The rows that a scan would read with no pruning, counting none of them twice."""
        watermark = self.cubes.end_row
        covered = sum(cube.ids_below(watermark) for cube in self.tail.cubes)
        return self.cubes.rows + self.tail.rows - covered

    def last_damage(self, damage: Damage) -> int:
        return max(last_damage(self.cubes, damage), last_damage(self.tail, damage))


def last_damage(cubes: CubeSet, damage: Damage) -> int:
    """Return the number of the latest finding of damage in any of the cubes, or 0 for none."""
    return max((damage.get(cube.id, 0) for cube in cubes.cubes), default=0) if damage else 0


@dataclass
class AccessPath:
    """The chosen way to scan one table reference, with the options that were rejected.

    Attributes:
        reason: Why `chosen` was chosen, for EXPLAIN.
        index_stats: What index pruning did, if any summary could be probed.
        notes: Further lines for EXPLAIN, each a label and a text.
        best_if_cached: The option that would have been chosen, if the scan cache had it too.
        cached_rows: How many of the rows come from the scan cache, once its SQL is written.
        stands_for: If this scans a materialized view's stored rows, the table that the query
            named.
    """

    request: ScanRequest
    table_data: TableData
    condition: PruningCondition | None
    chosen: LayoutOption
    rejected: list[LayoutOption]
    reason: str
    index_stats: IndexPruningStats | None = None
    notes: list[tuple[str, str]] = field(default_factory=list)
    best_if_cached: LayoutOption | None = None
    cached_rows: int = 0
    stands_for: Table | None = None

    @property
    def cost(self) -> float:
        return (
            self.chosen.cost
            if self.chosen.is_costed
            else _cost(self.chosen, self.request, self.condition)
        )

    @property
    def sources(self) -> dict[str, str]:
        """The names of the chosen layout and of the summary indexes that were probed, by id."""
        layout, index_stats = self.chosen.layout, self.index_stats
        return {layout.id: layout.name, **(index_stats.probed if index_stats else {})}

    @property
    def files(self) -> int:
        return sum(len(each.file_numbers()) for each in self.chosen.selections)


_NO_TAIL = CubeSet()
_NO_DAMAGE: Damage = {}


def choose_access_path(
    request: ScanRequest,
    condition: PruningCondition | None,
    snapshot: Snapshot,
    load_manifest: LoadManifest,
    mode: UseIndexes,
    summaries: SummarySource | None = None,
    damage: Damage = _NO_DAMAGE,
    is_cached: Callable[[LayoutOption, TableData], bool] | None = None,
) -> AccessPath:
    """Prune each layout that can serve the request, and return the cheapest way to scan.

    Args:
        condition: The request's predicate, bound to this execution's constants.
        snapshot: The version to read, unless the request names an earlier one.
        summaries: With None, no summary index is probed.
        is_cached: Whether the scan cache has an option's rows, which makes it cheaper.
    """
    snapshot = request.past_snapshot or snapshot
    table_data = snapshot.table_data(request.table)
    own_layout, *copy_layouts = snapshot.definitions.layouts(request.table)
    own = LayoutOption(own_layout, table_data.own_cubes, _NO_TAIL)
    copies = []
    for layout in copy_layouts:
        cubes = table_data.cubes(layout.id)
        copies.append(LayoutOption(layout, cubes, own.cubes.tail(cubes.end_row)))

    if reason := _why_no_copy(request, condition, mode):
        eligible = []
    else:
        eligible = [copy for copy in copies if _is_eligible(copy, request)]
    if damage and copies and not request.keeps_order:
        sound = _least_damaged([own, *(c for c in copies if _is_eligible(c, request))], damage)
        if sound[0] is not own:
            for option in sound:
                _prune(option, condition, load_manifest, sampled=False)
            best = min(sound, key=lambda option: _cost(option, request, condition))
            others = [option for option in (own, *copies) if option is not best]
            return AccessPath(request, table_data, condition, best, others, "the table is damaged")
        eligible = [copy for copy in eligible if not copy.rejection]
    for option in (own, *eligible):
        _prune(option, condition, load_manifest, sampled=bool(eligible))
        if eligible:
            option.cost, option.is_costed = _cost(option, request, condition), True

    index_stats = None
    if condition and summaries and (indexes := snapshot.definitions.summaries(request.table)):
        pruner = IndexPruner(condition, indexes, table_data.summaries, summaries)
        if pruner.has_probes:
            _prune_by_summaries(pruner, own, eligible, request, condition, load_manifest, mode)
            index_stats = pruner.stats

    chosen, best_if_cached = own, None
    if eligible:
        chosen, reason = _choose(own, eligible, condition, mode)
        if is_cached and mode is UseIndexes.BY_COST:
            near = [
                each
                for each in (own, *eligible)
                if each is not chosen and not each.rejection
                if each.cost * _CACHED_SHARE < chosen.cost and is_cached(each, table_data)
            ]
            if near and not is_cached(chosen, table_data):
                chosen, best_if_cached = min(near, key=lambda each: each.cost), chosen
                reason = "it is in the scan cache, and no other layout has far less to read"
    if any(selection.scale > 1 for selection in chosen.selections):
        _prune(chosen, condition, load_manifest, sampled=False)
    rejected = [option for option in (own, *copies) if option is not chosen]
    reason = reason or "no other layout can serve it"
    return AccessPath(
        request, table_data, condition, chosen, rejected, reason, index_stats, [], best_if_cached
    )


def _least_damaged(options: list[LayoutOption], damage: Damage) -> list[LayoutOption]:
    """Return the options with no known damage, and reject the others.

    If all are damaged, return those that failed longest ago: their damage may be in blocks or
    columns that this query does not read.
    """
    least = min(option.last_damage(damage) for option in options)
    for option in options:
        if option.last_damage(damage) > least:
            option.rejection = "is damaged"
    return [option for option in options if not option.rejection]


def _prune_by_summaries(
    pruner: IndexPruner,
    own: LayoutOption,
    copies: list[LayoutOption],
    request: ScanRequest,
    condition: PruningCondition,
    load_manifest: LoadManifest,
    mode: UseIndexes,
) -> None:
    """Prune the table's own layout further by its summaries. Copies have none.

    Probing can save at most what the best layout costs, so it is given half of that as its budget.
    With `use_indexes` set to 'always', there is no budget.
    """
    if any(selection.scale > 1 for selection in own.selections):
        _prune(own, condition, load_manifest, sampled=False)
    best = min([_cost(own, request, condition), *(copy.cost for copy in copies)])
    own.selections = pruner.prune(own.selections, None if mode is UseIndexes.ALWAYS else best / 2)
    own.cost = _cost(own, request, condition) if copies else 0


def _why_no_copy(request: ScanRequest, condition: PruningCondition | None, mode: UseIndexes) -> str:
    """Return why no copy may be read, or "" if one may."""
    if mode is UseIndexes.NEVER:
        return "use_indexes is false"
    if request.keeps_order:
        return "the query needs the table's own rows in their order"
    if condition is None and mode is not UseIndexes.ALWAYS:
        return "no condition can skip anything"
    return ""


def _is_eligible(copy: LayoutOption, request: ScanRequest) -> bool:
    """Whether the copy can serve the request. If it cannot, record why."""
    if not copy.layout.column_ids.issuperset(request.column_ids):
        missing = (each.name for each in request.columns if each.id not in copy.layout.column_ids)
        copy.rejection = f"lacks {', '.join(missing)}"
    elif not copy.cubes.cubes:
        copy.rejection = "covers no rows yet"
    return not copy.rejection


def _prune(
    option: LayoutOption,
    condition: PruningCondition | None,
    load_manifest: LoadManifest,
    sampled: bool,
) -> None:
    option.selections = select_blocks(option.cubes, condition, load_manifest, sampled=sampled)
    if option.tail.cubes:
        watermark = option.cubes.end_row
        option.selections += select_blocks(
            option.tail, condition, load_manifest, watermark, sampled
        )


def _cost(option: LayoutOption, request: ScanRequest, condition: PruningCondition | None) -> float:
    is_ordered = _is_ordered_for(option.layout, condition)
    return scan_cost(option.selections, request, option.layout.id if is_ordered else "")


def scan_cost(
    selections: Sequence[RowGroupSelection], request: ScanRequest, ordered_id: str = ""
) -> float:
    """Return the cost of reading the request's columns in the selected blocks, in bytes.

    Args:
        ordered_id: The id of a layout that is ordered by a column of the condition. Reading it is
            cheaper, since the matching rows are adjacent within a block. "" means that there is
            none.
    """
    cost = 0.0
    for selection in selections:
        rows, blocks = selection.rows(), len(selection.blocks)
        size = selection.bytes(request.column_ids) + rows * _ROW_COST
        if selection.cube.layout_id == ordered_id and rows > blocks * _PAGE_ROWS:
            # The page index skips about half of the first block and half of the last.
            size -= size / blocks * min(blocks, 2) / 2
        files = len(selection.file_numbers())
        cost += (size + max(files, 1) * FILE_COST) * selection.scale
    return cost


def access_path_work(access_path: AccessPath) -> float:
    """Return the work of a scan, its log included, to weigh a materialized view's use."""
    logged = access_path.table_data.log.rows * (1 + len(access_path.request.columns))
    return scan_work(access_path.chosen.selections, access_path.cost) + logged


def scan_work(selections: Sequence[RowGroupSelection], cost: float) -> float:
    """Return a scan's cost beyond opening one file, plus a unit for processing each row."""
    return max(0, cost - FILE_COST) + sum(each.rows() for each in selections)


def _is_ordered_for(layout: Layout, condition: PruningCondition | None) -> bool:
    """Whether the condition tests a key column of the layout. If sorted, only the first counts."""
    keys = layout.keys[:1] if layout.kind == "sorted" else layout.keys
    return condition is not None and any(key.column_id in condition.column_ids for key in keys)


def _choose(
    own: LayoutOption,
    copies: list[LayoutOption],
    condition: PruningCondition | None,
    mode: UseIndexes,
) -> tuple[LayoutOption, str]:
    """Return the option to read, and the reason."""
    if mode is UseIndexes.ALWAYS:
        best = min(copies, key=lambda c: (c.cost, not _is_ordered_for(c.layout, condition)))
        return best, "use_indexes is 'always', and it is the cheapest copy"
    # A copy changes the order in which rows come, so it is read only if it is clearly cheaper.
    for copy in copies:
        rows = sum(selection.rows() * selection.scale for selection in copy.selections)
        if rows >= copy.rows_total * _COPY_MARGIN and not _is_ordered_for(copy.layout, condition):
            copy.rejection = "skips next to nothing"
    best = min((copy for copy in copies if not copy.rejection), key=lambda c: c.cost, default=own)
    if best.cost < own.cost * _COPY_MARGIN:
        return best, "it has the least to read"
    return own, "no copy has clearly less to read"
