"""Verifies what a scan will read of its files, on several threads if that is much."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from skipstone.model.state.cube import DataFile
from skipstone.store.checksums import Chunks
from skipstone.store.interrupts import check_interrupt
from skipstone.table.file_context import FileContext

_THREADED_BYTES = 8 << 20
_THREADS = min(os.cpu_count() or 1, 4)


class FileRead(NamedTuple):
    """The chunks of one file that can affect a scan's rows."""

    cube_id: str
    file: DataFile
    chunks: tuple[Chunks, ...]


def verify_reads(context: FileContext, reads: Sequence[FileRead]) -> None:
    """Raise CorruptionError if any of these chunks is damaged."""
    store = context.store
    if not (pending := [each for each in reads if store.needs_verifying(each.file, each.chunks)]):
        return
    steps: list[Callable[[], None]] = [
        partial(store.verify_ahead, each.file, each.chunks) for each in pending
    ]
    with ExitStack() as stack:
        if len(pending) > 1 and sum(each.file.bytes for each in pending) > _THREADED_BYTES:
            pool = ThreadPoolExecutor(_THREADS)
            stack.callback(pool.shutdown, cancel_futures=True)
            steps = [pool.submit(step).result for step in steps]
        for read, step in zip(pending, steps, strict=True):
            check_interrupt()
            with context.reading(read.cube_id):
                step()
