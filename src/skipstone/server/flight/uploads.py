"""Receives the rows that a client uploads.

All the rows arrive before any is written. So a slow client holds up nobody, one that is cut off
writes nothing, and a write that meets a conflict can start again.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from itertools import chain
from typing import Any

import pyarrow as pa
from pyarrow import flight

from skipstone.client.protocol import MARK
from skipstone.errors import DataError, OperationalError
from skipstone.interop.frames.dataframes import readable
from skipstone.server.requests import CancelledError, IsCancelled
from skipstone.server.session import ServerSession
from skipstone.store.backend.file_handles import FileHandle
from skipstone.store.spill.scratch_files import ScratchFile

_IN_MEMORY_BYTES = 32 << 20
_BUFFER_BYTES = 256 << 10


class SpooledUpload:
    """An upload too large for memory, in a scratch file. It can be read any number of times."""

    def __init__(self, file: ScratchFile, schema: pa.Schema, rows: int) -> None:
        self.schema = schema
        self._file, self._rows = file, rows

    def __len__(self) -> int:
        return self._rows

    def __arrow_c_stream__(self, requested_schema: object = None) -> Any:
        reader = pa.ipc.open_stream(io.BufferedReader(FileHandle(self._file), _BUFFER_BYTES))
        return readable(reader).__arrow_c_stream__()


def receive(
    stream: flight.MetadataRecordBatchReader,
    session: ServerSession,
    is_cancelled: IsCancelled,
    has_end_mark: bool = False,
) -> pa.Table | SpooledUpload:
    """Read a whole upload, and return it in memory if it is small, or else spooled to a file.

    Args:
        has_end_mark: Whether the client ends its rows with a mark, as the native protocol does. If
            the mark is then missing, the upload is refused.
    """
    batches = _validated(stream, session.limits.message_bytes, is_cancelled, has_end_mark)
    scratch, in_memory, size = session.tenant.lake.storage.scratch, [], 0
    for batch in batches:
        in_memory.append(batch)
        # The 1024 allows for a batch's overhead, so that many tiny batches count too.
        if (size := size + batch.nbytes + 1024) > _IN_MEMORY_BYTES:
            return _spooled(stream.schema, chain(in_memory, batches), scratch.create_unnamed())
    return pa.Table.from_batches(in_memory, stream.schema)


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


def _spooled(
    schema: pa.Schema, batches: Iterator[pa.RecordBatch], file: ScratchFile
) -> SpooledUpload:
    rows = 0
    with (
        io.BufferedWriter(FileHandle(file), _BUFFER_BYTES) as sink,
        pa.ipc.new_stream(sink, schema) as writer,
    ):
        for batch in batches:
            writer.write_batch(batch)
            rows += batch.num_rows
    return SpooledUpload(file, schema, rows)
