"""Builds a layout's cubes from rows that are already stored.

The work is done with no lock held. It commits only if what it replaces still stands, and is
otherwise thrown away.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from skipstone.engine.engine import Engine
from skipstone.errors import CorruptionError, DatabaseError
from skipstone.model.cube import Cube, CubeSet
from skipstone.model.definitions import ROW_ID
from skipstone.model.layout import Layout
from skipstone.model.snapshot import Change, Snapshot
from skipstone.plan.pruning import select
from skipstone.table.lake import Lake
from skipstone.table.ordering import order_of
from skipstone.table.scan import stored_scan
from skipstone.write.drafts import Drafts


class Rewriter:
    def __init__(self, lake: Lake, engine: Engine) -> None:
        self._lake = lake
        self._engine = engine

    def build(
        self, drafts: Drafts, layout: Layout, inputs: Sequence[Cube], first_row: int, version: int
    ) -> list[Cube]:
        """The inputs' rows from `first_row` on, as a cube of the layout; or none, for no input."""
        if not inputs:
            return []
        store, end_row = self._lake.store, inputs[-1].end_row
        selections = select(CubeSet(inputs), None, self._lake.manifest, first_row)
        source = stored_scan(store, selections, layout.columns)
        writer = drafts.writer(layout, stores_ids=True)
        try:
            with self._engine.link() as link, order_of(link, layout, source) as order:
                # Equal keys stay in the order of writing, which also keeps their ids small.
                ties = [f"{ROW_ID} ASC"] if order else []
                writer.write(link, source, order=order + ties, rows=end_row - first_row)
        except DatabaseError as error:
            self._lake.blame(error, selections)
        draft = drafts.finish(writer)
        if draft is None or draft.cube.rows != end_row - first_row:
            folders = ", ".join(store.locate(each.files()[0].path) for each in selections)
            raise CorruptionError(f"The cubes of {folders} do not hold the rows that they should.")
        return [draft.placed(layout.id, first_row, end_row, version)]

    def extend(self, snapshot: Snapshot, copy: Layout, tail: Sequence[Cube]) -> bool:
        watermark = snapshot.cubes(copy.id).end_row

        def replaced(current: CubeSet) -> Sequence[Cube] | None:
            return () if current.end_row == watermark else None

        return self._replace("EXTEND INDEX", snapshot, copy, tail, watermark, replaced)

    def merge(self, snapshot: Snapshot, layout: Layout, cubes: Sequence[Cube]) -> bool:
        def replaced(current: CubeSet) -> Sequence[Cube] | None:
            standing = {cube.id for cube in current.cubes}
            return cubes if all(cube.id in standing for cube in cubes) else None

        return self._replace("MERGE CUBES", snapshot, layout, cubes, cubes[0].first_row, replaced)

    def rebuild(self, snapshot: Snapshot, copy: Layout) -> bool:
        """From the table, so that it also mends a damaged copy."""
        inputs = snapshot.cubes(copy.table.id).cubes
        return self._replace("REBUILD INDEX", snapshot, copy, inputs, 0, lambda now: now.cubes)

    def _replace(
        self,
        operation: str,
        snapshot: Snapshot,
        layout: Layout,
        inputs: Sequence[Cube],
        first_row: int,
        replaced: Callable[[CubeSet], Sequence[Cube] | None],
    ) -> bool:
        """`replaced` picks from the layout's latest cubes, or gives None if it is too late."""
        with Drafts(self._lake) as drafts:
            cubes = self.build(drafts, layout, inputs, first_row, snapshot.version)

            def decide(latest: Snapshot) -> Change | None:
                gone = replaced(latest.cubes(layout.id))
                if gone is None or layout.id not in latest.definitions.by_id:
                    return None
                return Change(operation, layout.table.id, add_cubes=cubes, remove_cubes=gone)

            return drafts.commit(decide)
