"""Serializes Arrow data as an IPC stream, the format of log entries and manifests."""

from __future__ import annotations

import pyarrow as pa

_OPTIONS = pa.ipc.IpcWriteOptions()  # or each write asks the environment for a format


def ipc_bytes(rows: pa.Table | pa.RecordBatch) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema, options=_OPTIONS) as stream:
        stream.write(rows)
    return bytes(sink.getvalue().to_pybytes())
