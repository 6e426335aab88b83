"""What a statement runs in, and what it gives back."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skipstone.engine.engine import Engine
from skipstone.engine.rows import Rows
from skipstone.interop import files
from skipstone.maintain.upkeep import Upkeep
from skipstone.model.names import new_id
from skipstone.model.types import BIGINT, SqlType
from skipstone.plan.routing import Route
from skipstone.read.outlook import Outlook
from skipstone.read.reader import Reader
from skipstone.table.lake import Lake
from skipstone.write.drafts import Decide


@dataclass(frozen=True)
class Outcome:
    """`rowcount` is the number of rows written, or -1.

    With `is_text` the rows are prose, and with `is_receipt` they only say what was done.
    """

    rows: Rows | None = None
    routes: Sequence[Route] = ()
    rowcount: int = -1
    is_text: bool = False
    is_receipt: bool = False


class Session:
    def __init__(
        self, root: Path, read_only: bool, memory_limit: str | None, threads: int | None
    ) -> None:
        # Spilling goes beside the data, since the system's temporary folder is often in memory.
        spill_root = Path(tempfile.gettempdir()) if read_only else root.expanduser().resolve()
        self.engine = Engine(str(spill_root / f"spill-{new_id()}"), memory_limit, threads)
        self.lake = Lake(root, read_only)
        self.outlook = Outlook(self.lake, self.engine, files.is_file)
        self.reader = Reader(self.lake, self.engine, self.outlook, files.read_file)
        self.upkeep = Upkeep(self.lake, self.engine)

    def commit(self, decide: Decide) -> None:
        """For a change that adds no file."""
        self.lake.check_writable()
        self.lake.catalog.commit(decide)

    def report(self, columns: Mapping[str, SqlType], rows: Sequence[Sequence[Any]]) -> Outcome:
        return Outcome(self.engine.constant_rows(columns, rows))

    def count(self, rows: int, routes: Sequence[Route] = ()) -> Outcome:
        receipt = self.engine.constant_rows({"Count": BIGINT}, [[rows]])
        return Outcome(receipt, routes, rows, is_receipt=True)
