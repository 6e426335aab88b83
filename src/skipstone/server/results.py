"""The results that a session keeps for its client to fetch."""

from __future__ import annotations

import time
from collections import OrderedDict
from dataclasses import dataclass, field

import pyarrow as pa

from skipstone.common.identifiers import new_id
from skipstone.engine.results import Rows
from skipstone.errors import OperationalError
from skipstone.server.limits import MAX_RESULTS

GONE = "The result has been fetched or cancelled, or has waited too long. Run the query again."


@dataclass(eq=False)
class PendingResult:
    """`seconds` have gone into it so far. With `is_lazy`, reading it is work for the engine."""

    rows: Rows | None
    reader: pa.RecordBatchReader | None
    is_lazy: bool
    seconds: float
    ticket: str = field(default_factory=new_id)
    used: float = field(default_factory=time.monotonic)
    is_taken: bool = False
    is_dropped: bool = False

    def __post_init__(self) -> None:
        self.schema = self.reader and self.reader.schema

    def drop(self) -> None:
        """That ends its query, even if a stream to a stalled client still refers to this."""
        self.rows, self.reader, self.is_dropped = None, None, True


class Results:
    def __init__(self) -> None:
        self._kept: OrderedDict[str, PendingResult] = OrderedDict()

    def __len__(self) -> int:
        return len(self._kept)

    def add(self, kept: PendingResult) -> PendingResult:
        self._kept[kept.ticket] = kept
        if len(everything := list(self._kept.values())) > MAX_RESULTS:
            self.drop(min(everything, key=lambda each: (each.is_taken, each.used)).ticket)
        return kept

    def get(self, ticket: str) -> PendingResult:
        if (kept := self._kept.get(ticket)) is None or kept.is_taken:
            raise OperationalError(GONE)
        kept.used = time.monotonic()
        return kept

    def drop(self, ticket: str) -> None:
        if kept := self._kept.pop(ticket, None):
            kept.drop()

    def drop_idle(self, seconds: float, but_taken: bool = False) -> None:
        for kept in list(self._kept.values()):
            if time.monotonic() - kept.used >= seconds and not (but_taken and kept.is_taken):
                self.drop(kept.ticket)
