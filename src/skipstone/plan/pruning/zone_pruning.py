"""Which cubes, files and blocks of a layout may hold a match, and what reading them costs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from skipstone.model.state.cube import BLOCKS_PER_RUN, Cube, CubeSet, DataFile, Manifest
from skipstone.model.values.zone_maps import UNKNOWN_STATS, Positions, ZoneMap
from skipstone.plan.pruning.pruning_predicates import PruningCondition

LoadManifest = Callable[[Cube], Manifest]

_SAMPLED_RUNS = 2
_IN_A_RUN = np.arange(BLOCKS_PER_RUN)
_FEW_BLOCKS = 32


class FileSelection(NamedTuple):
    """A file's row groups from the first selected to the last, each with its rows' positions."""

    file: DataFile
    groups: dict[int, range]

    @property
    def rows(self) -> range:
        return range(self.groups[min(self.groups)].start, self.groups[max(self.groups)].stop)


class RowGroupSelection(NamedTuple):
    """The blocks of one cube that may match, of which only ids from `first_row` on are wanted.

    With a `scale` above 1, the blocks are a sample that stands for that many times as many.
    `stretches` has, for some files by number, the only positions that need be read.
    """

    cube: Cube
    manifest: Manifest
    blocks: Positions
    first_row: int = 0
    scale: float = 1.0
    stretches: Mapping[int, Sequence[range]] = MappingProxyType({})

    def file_numbers(self) -> list[int]:
        return list(dict.fromkeys(self.manifest.block_file[self.blocks].tolist()))

    def files(self) -> list[DataFile]:
        files = self.manifest.files
        return [files[number] for number in self.file_numbers()]

    def spans(self) -> list[FileSelection]:
        manifest, blocks = self.manifest, self.blocks.tolist()
        numbers = manifest.block_file[self.blocks].tolist()
        firsts = dict(zip(reversed(numbers), reversed(blocks), strict=True))
        spans = []
        for number, last in dict(zip(numbers, blocks, strict=True)).items():
            file, chosen = manifest.files[number], slice(firsts[number], last + 1)
            ends = (manifest.block_ends[chosen] - file.offset).tolist()
            rows = map(range, [ends[0] - int(manifest.block_rows[chosen.start]), *ends], ends)
            first_group = chosen.start - int(manifest.block_file.searchsorted(number))
            spans.append(FileSelection(file, dict(enumerate(rows, first_group))))
        return spans

    def by_file(self) -> dict[int, Positions]:
        numbers, firsts = np.unique(self.manifest.block_file[self.blocks], return_index=True)
        return dict(zip(numbers.tolist(), np.split(self.blocks, firsts[1:]), strict=False))

    def apart(self) -> list[RowGroupSelection]:
        """One for each file, with no more than a scan needs, so that it is small to send."""
        cube = replace(
            self.cube,
            column_stats=dict.fromkeys(self.cube.column_stats, UNKNOWN_STATS),
            manifest=None,
        )
        manifest, found = self.manifest, []
        for number, blocks in self.by_file().items():
            first, end = manifest.block_file.searchsorted([number, number + 1]).tolist()
            rows, zones = manifest.block_rows[first:end], ZoneMap(end - first, _unknown)
            own = Manifest([manifest.files[number]], zones, np.zeros_like(rows), rows, _unknown)
            stretches = {0: self.stretches[number]} if number in self.stretches else {}
            found.append(
                RowGroupSelection(cube, own, blocks - first, self.first_row, 1.0, stretches)
            )
        return found

    def positions(self, number: int, blocks: Positions) -> list[range]:
        """Those of a file's blocks, in the file."""
        ends = self.manifest.block_ends[blocks] - self.manifest.files[number].offset
        return list(map(range, (ends - self.manifest.block_rows[blocks]).tolist(), ends.tolist()))

    def narrowed(self) -> RowGroupSelection:
        """For blocks that DuckDB would not rule out by itself."""
        if len(self.blocks) == self.manifest.blocks.count:
            return self
        counts = np.bincount(self.manifest.block_file)
        stretches = {
            number: self.positions(number, blocks)
            for number, blocks in self.by_file().items()
            if len(blocks) < counts[number]
        }
        return self._replace(stretches={**stretches, **self.stretches})

    def rows(self) -> int:
        return _total(self.manifest.block_rows[self.blocks])

    def bytes(self, column_ids: tuple[int, ...]) -> int:
        return _total(self.manifest.block_bytes(column_ids)[self.blocks])


def _unknown(_: object) -> Any:
    return None


def _total(values: np.ndarray) -> int:
    # For a few values, NumPy's call costs more than the sum.
    return int(sum(values.tolist()) if len(values) <= _FEW_BLOCKS else values.sum())


def select(
    cubes: CubeSet,
    condition: PruningCondition | None,
    load: LoadManifest,
    first_row: int = 0,
    sampled: bool = False,
) -> list[RowGroupSelection]:
    """A manifest is loaded only if its cube's own bounds survive."""
    survivors = cubes.cubes
    if condition is not None and survivors:
        kept = condition.may_match(cubes.zones).tolist()
        survivors = tuple(cube for cube, keep in zip(survivors, kept, strict=True) if keep)
    selections = []
    for cube in (cube for cube in survivors if cube.files):
        manifest = load(cube)
        blocks, scale = _blocks(manifest, condition, sampled)
        if len(blocks) or scale > 1:
            selections.append(RowGroupSelection(cube, manifest, blocks, first_row, scale))
    return selections


def _blocks(
    manifest: Manifest, condition: PruningCondition | None, sampled: bool
) -> tuple[Positions, float]:
    count = manifest.blocks.count
    if condition is None or count == 1:  # a lone block has its cube's bounds
        return np.arange(count), 1.0
    if count <= 4 * BLOCKS_PER_RUN:
        return condition.may_match(manifest.blocks).nonzero()[0], 1.0
    runs = condition.may_match(manifest.runs).nonzero()[0]
    scale = 1.0
    if sampled and len(runs) > _SAMPLED_RUNS:
        scale = len(runs) / _SAMPLED_RUNS
        runs = runs[((np.arange(_SAMPLED_RUNS) + 0.5) * scale).astype(np.intp)]
    blocks = (runs[:, None] * BLOCKS_PER_RUN + _IN_A_RUN).ravel()
    blocks = blocks[blocks < count]
    return blocks[condition.may_match(manifest.blocks.take(blocks))], scale
