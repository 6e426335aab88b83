"""Receives and validates the rows that a Flight client uploads."""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa
from pyarrow import flight

from skipstone.client.protocol import MARK
from skipstone.errors import DataError, OperationalError
from skipstone.server.requests import CancelledError, IsCancelled
from skipstone.server.session import ServerSession
from skipstone.server.uploads import Upload, collected


def receive(
    stream: flight.MetadataRecordBatchReader,
    session: ServerSession,
    is_cancelled: IsCancelled,
    has_end_mark: bool = False,
) -> Upload:
    """Read a whole upload, and return it in memory if it is small, or else spooled to a file.

    Args:
        has_end_mark: Whether the client ends its rows with a mark, as the native protocol does. If
            the mark is then missing, the upload is refused.
    """
    batches = _validated(stream, session.limits.message_bytes, is_cancelled, has_end_mark)
    return collected(session, stream.schema, batches)


def _validated(
    stream: flight.MetadataRecordBatchReader,
    limit: int,
    is_cancelled: IsCancelled,
    has_end_mark: bool,
) -> Iterator[pa.RecordBatch]:
    """Yield the batches, fully validated, since DuckDB trusts the offsets in an Arrow array."""
    is_complete = not has_end_mark
    try:
        for chunk in stream:
            if chunk.data is not None:
                # The relay has seen each message, but a dictionary can grow over many.
                if (size := chunk.data.get_total_buffer_size()) > limit:
                    raise OperationalError(
                        f"A batch of {size:,} bytes, with its dictionaries, is "
                        f"over the server's limit of {limit:,}. Send smaller batches."
                    )
                chunk.data.validate(full=True)
                yield chunk.data
            elif chunk.app_metadata is not None and chunk.app_metadata.to_pybytes() == MARK:
                is_complete = True
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"The rows are not valid Arrow: {error}") from None
    if is_cancelled() or not is_complete:  # a stream that is cut off reads as ended
        raise CancelledError("The rows did not all arrive, so none was written.")
