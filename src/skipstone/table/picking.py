"""The SQL that reads just the rows with some ids."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from skipstone.engine.link import Link
from skipstone.model.cube import CubeSet
from skipstone.model.deaths import DeadSet, Deaths, id_array
from skipstone.model.keys import INT64_MAX
from skipstone.model.snapshot import Contents
from skipstone.plan.pruning import Selection, select
from skipstone.sql.projection import Projection
from skipstone.sql.quoting import identifier
from skipstone.table.lake import Lake
from skipstone.table.memtable import Memtables
from skipstone.table.scan import Scanner

_ROWS_A_BLOCK = 4  # with more, few blocks are spared


def pick(
    lake: Lake,
    link: Link,
    scanner: Scanner,
    projection: Projection,
    contents: Contents,
    ids: BitMap64,
) -> str:
    """They must all be live, and the `projection` must have the ids."""
    cubes = CubeSet(cube for cube in contents.own.cubes if cube.ids.intersect(ids))
    selections = [_narrowed(lake, each, ids) for each in select(cubes, None, lake.manifest)]
    log = []
    if contents.log and ids.range_cardinality(contents.log[0].first_row, contents.log.end_row):
        # A replay of its own, since this log may be an old one.
        log = [each.whole for each in Memtables(lake.read_entry).segments(contents.log)]
    rows = scanner.scan(projection, DeadSet(), selections, log)
    wanted = scanner.hold(link.lend(pa.table({"id": id_array(ids)})))
    return f"FROM ({rows}) WHERE {identifier(projection.id_names[0])} IN (FROM {wanted})"


def _narrowed(lake: Lake, selection: Selection, ids: BitMap64) -> Selection:
    """The sieve finds where rows are by their ids, so it is given the wanted ones as dead."""
    cube, manifest = selection.cube, selection.manifest
    if len(ids := ids & cube.ids) > _ROWS_A_BLOCK * cube.blocks:
        return selection
    wanted, stretches = DeadSet([Deaths.of(cube.table_id, ids, INT64_MAX)]), {}
    with lake.reading(cube.id):
        for number, span in zip(selection.file_numbers(), selection.spans(), strict=True):
            if places := sorted(lake.sieve.sift(cube, span, wanted, None).dead.tolist()):
                stretches[number] = [range(at, at + 1) for at in places]
    blocks = np.isin(manifest.block_file, list(stretches)).nonzero()[0]
    return selection._replace(blocks=blocks, stretches=stretches)
