"""Which cubes, files and blocks of a layout may hold a match, and what reading them costs."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skipstone.model.cube import BLOCKS_PER_RUN, Cube, CubeSet, DataFile, Manifest
from skipstone.model.zones import Positions
from skipstone.plan.conditions import Condition

LoadManifest = Callable[[Cube], Manifest]

_SAMPLED_RUNS = 2
_IN_A_RUN = np.arange(BLOCKS_PER_RUN)
_FEW_BLOCKS = 32


class Selection(NamedTuple):
    """The blocks of one cube that may match, of which only ids from `first_row` on are wanted.

    With a `scale` above 1, the blocks are a sample that stands for that many times as many.
    """

    cube: Cube
    manifest: Manifest
    blocks: Positions
    first_row: int = 0
    scale: float = 1.0

    def file_numbers(self) -> list[int]:
        return list(dict.fromkeys(self.manifest.block_file[self.blocks].tolist()))

    def files(self) -> list[DataFile]:
        files = self.manifest.files
        return [files[number] for number in self.file_numbers()]

    def spans(self) -> list[tuple[DataFile, range]]:
        """Each file, with its rows from the first selected block to the end of the last."""
        manifest = self.manifest
        numbers = manifest.block_file[self.blocks].tolist()
        ends = manifest.block_ends[self.blocks]
        starts = (ends - manifest.block_rows[self.blocks]).tolist()
        firsts = dict(zip(reversed(numbers), reversed(starts), strict=True))
        spans = []
        for number, end in dict(zip(numbers, ends.tolist(), strict=True)).items():
            file = manifest.files[number]
            spans.append((file, range(firsts[number] - file.offset, end - file.offset)))
        return spans

    def rows(self) -> int:
        return _total(self.manifest.block_rows[self.blocks])

    def bytes(self, column_ids: tuple[int, ...]) -> int:
        return _total(self.manifest.block_bytes(column_ids)[self.blocks])


def _total(values: np.ndarray) -> int:
    # For a few values, NumPy's call costs more than the sum.
    return int(sum(values.tolist()) if len(values) <= _FEW_BLOCKS else values.sum())


def select(
    cubes: CubeSet,
    condition: Condition | None,
    load: LoadManifest,
    first_row: int = 0,
    sampled: bool = False,
) -> list[Selection]:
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
            selections.append(Selection(cube, manifest, blocks, first_row, scale))
    return selections


def _blocks(
    manifest: Manifest, condition: Condition | None, sampled: bool
) -> tuple[Positions, float]:
    count = manifest.blocks.count
    if condition is None:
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
