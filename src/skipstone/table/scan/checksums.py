"""Verifies files before their rows are rewritten, since a new checksum would hide damage."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.plan.pruning.zone_pruning import RowGroupSelection
from skipstone.table.file_context import FileContext
from skipstone.table.lake import Lake

_MIN_SHARE = 1 / 3
_SMALL_BYTES = 256 << 10


def verify(lake: Lake, engine: Engine, selections: Iterable[RowGroupSelection]) -> None:
    """Raise if a selected file fails its checksum. External files have none, and are skipped."""
    for selection in (s for s in selections if len(s.blocks) and not s.manifest.files[0].external):
        with lake.reading(selection.cube.id):
            list(lake.executor.map_files(lake, engine, _verify, selection.split_by_file()))


def mostly_read(selection: RowGroupSelection, column_ids: tuple[int, ...]) -> RowGroupSelection:
    """Return the selection, narrowed to the files that are cheap to verify.

    Those are the small files, and those of which these columns and blocks make up a third or more.
    """
    manifest, blocks = selection.manifest, selection.blocks
    numbers, file_of_block = np.unique(manifest.block_file[blocks], return_inverse=True)
    read = np.bincount(file_of_block, manifest.block_bytes(column_ids)[blocks])
    sizes = np.array([manifest.files[number].bytes for number in numbers.tolist()])
    is_cheap = (read >= sizes * _MIN_SHARE) | (sizes <= _SMALL_BYTES)
    return selection._replace(blocks=blocks[is_cheap[file_of_block]])


def _verify(file_context: FileContext, cursor: EngineCursor, file: RowGroupSelection) -> None:
    file_context.store.verify(file.files()[0])
