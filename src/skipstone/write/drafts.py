"""Files come first, then the commit. They are removed only when it surely did not happen."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from types import TracebackType

from skipstone.catalog.sqlite import UnknownOutcomeError
from skipstone.errors import Error
from skipstone.model.layout import Layout
from skipstone.model.snapshot import Change, Snapshot
from skipstone.table.lake import Lake
from skipstone.table.writer import CubeWriter, Draft

Decide = Callable[[Snapshot], Change | None]


class Drafts:
    """The cubes that one commit is to add."""

    def __init__(self, lake: Lake) -> None:
        lake.check_writable()
        self._lake = lake
        self._writers: list[CubeWriter] = []
        self._manifests: dict[str, bytes] = {}
        self._may_be_committed = False

    def __enter__(self) -> Drafts:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._may_be_committed:
            for writer in self._writers:
                writer.discard()

    def writer(self, layout: Layout, stores_ids: bool) -> CubeWriter:
        self._writers.append(CubeWriter(self._lake.store, layout, stores_ids))
        return self._writers[-1]

    def finish(self, writer: CubeWriter) -> Draft | None:
        """None if no row was written."""
        if not writer.files:
            writer.discard()
            return None
        draft = writer.finish()
        if draft.manifest is not None:
            self._manifests[draft.cube.id] = draft.manifest
        return draft

    def commit(self, decide: Decide) -> bool:
        def with_manifests(snapshot: Snapshot) -> Change | None:
            change = decide(snapshot)
            return change and replace(change, manifests=self._manifests)

        # From here, Ctrl-C leaves the outcome unknown.
        self._may_be_committed = True
        try:
            self._may_be_committed = self._lake.catalog.commit(with_manifests)
        except Error as error:
            self._may_be_committed = isinstance(error, UnknownOutcomeError)
            raise
        return self._may_be_committed
