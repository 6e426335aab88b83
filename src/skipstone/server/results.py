"""The query results that a session retains until its client has fetched them.

The client names a result by its *ticket*, a random id. A result is also dropped if it goes unused
for too long, or if the session has more than `MAX_RESULTS`.
"""

from __future__ import annotations

import time
from collections import OrderedDict
from dataclasses import dataclass, field

import pyarrow as pa

from skipstone.common.identifiers import new_id
from skipstone.engine.results import Rows
from skipstone.errors import OperationalError
from skipstone.server.limits import MAX_RESULTS

RESULT_GONE = (
    "The result has been fetched or cancelled, or has waited too long. Run the query again."
)


@dataclass(eq=False)
class PendingResult:
    """A result that waits to be fetched by its ticket.

    Attributes:
        rows: The engine's result, which is retained so that its query stays alive.
        reader: The batches to send. None once dropped, and for the console's result, which gets a
            new reader for each download.
        is_lazy: Whether reading a batch is work for DuckDB, and so needs a request.
        seconds: The time spent on the statement so far, which counts towards its time limit.
        is_streaming_out: Whether a client has begun to fetch it. Its ticket is then used up.
    """

    rows: Rows | None
    reader: pa.RecordBatchReader | None
    is_lazy: bool
    seconds: float
    ticket: str = field(default_factory=new_id)
    last_used: float = field(default_factory=time.monotonic)
    is_streaming_out: bool = False
    is_dropped: bool = False

    def __post_init__(self) -> None:
        self.schema = self.reader and self.reader.schema

    def drop(self) -> None:
        """End the query, even if the stream to a stalled client still refers to this object."""
        self.rows, self.reader, self.is_dropped = None, None, True


class PendingResults:
    """The pending results of one session, by ticket."""

    def __init__(self) -> None:
        self._by_ticket: OrderedDict[str, PendingResult] = OrderedDict()

    def __len__(self) -> int:
        return len(self._by_ticket)

    def add(self, pending: PendingResult) -> PendingResult:
        """Retain a result, and return it.

        If there are now too many, drop the least recently used, preferably one that is not being
        fetched.
        """
        self._by_ticket[pending.ticket] = pending
        if len(everything := list(self._by_ticket.values())) > MAX_RESULTS:
            self.drop(
                min(everything, key=lambda each: (each.is_streaming_out, each.last_used)).ticket
            )
        return pending

    def get(self, ticket: str) -> PendingResult:
        if (pending := self._by_ticket.get(ticket)) is None or pending.is_streaming_out:
            raise OperationalError(RESULT_GONE)
        pending.last_used = time.monotonic()
        return pending

    def drop(self, ticket: str) -> None:
        if pending := self._by_ticket.pop(ticket, None):
            pending.drop()

    def drop_idle(self, seconds: float, spare_streams: bool = False) -> None:
        """Drop the results unused for `seconds`. With `spare_streams`, keep those being fetched."""
        for pending in list(self._by_ticket.values()):
            if time.monotonic() - pending.last_used >= seconds and not (
                spare_streams and pending.is_streaming_out
            ):
                self.drop(pending.ticket)
